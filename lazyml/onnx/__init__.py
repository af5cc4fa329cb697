"""ONNX models as ordinary modules.

`reader` turns a file into the plain `graph`, after `upgrading` an early one. `patterns` finds
attention in it, and `repacking` its quantised weights. `interpreter` then calls one function of
`operators` per node. Those only build tensors, so fusion, capture and gradients work as for any
other code. Shape arithmetic stays on the host, in `folding`.
"""

try:
    import onnx as _  # noqa: F401
except ImportError as error:
    raise ImportError("lazyml.onnx needs the onnx package: pip install onnx") from error

from lazyml.onnx.backend_api import LazymlBackend
from lazyml.onnx.graph import UnsupportedError
from lazyml.onnx.model import Model, load
from lazyml.onnx.operators import supported_operators

backend = LazymlBackend

__all__ = ["Model", "UnsupportedError", "backend", "load", "supported_operators"]
