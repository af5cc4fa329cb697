"""lazyml: lazy tensors that compile to any GPU.

The top level reads like NumPy. `nn`, `optim`, `amp` and `data` read like PyTorch.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

# Git on Windows checks out the links to codegen/ and runtime/ as plain files, so the folders are
# looked for above this one. The ".." stays: a file is taken for lazyml's by how its path starts.
if os.path.isfile(os.path.join(__path__[0], "runtime")):
    __path__.append(os.path.join(__path__[0], os.pardir))

from lazyml import edition  # noqa: F401  # before the files that it looks at are read

# isort: split
from lazyml import autograd, fft, linalg, numerics, old_pickles, ops, random
from lazyml.ambient import enable_grad, is_grad_enabled, no_grad
from lazyml.autograd.checking import gradcheck
from lazyml.autograd.jacobians import hessian, jacobian, jvp
from lazyml.autograd.mapping import vmap
from lazyml.autograd.recomputing import checkpoint
from lazyml.autograd.transforms import grad, value_and_grad, vjp
from lazyml.capturing.captured import capture
from lazyml.errors import (
    CaptureError,
    CheckError,
    CompileError,
    DeviceError,
    DeviceLimitError,
    NoDeviceError,
    OutOfMemoryError,
)
from lazyml.inspect import profile, schedule, timeline, visualize
from lazyml.ir.dtypes import (
    DType,
    bfloat16,
    bool,
    complex64,
    complex128,
    fixed,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    posit,
    uint8,
    uint16,
    uint32,
    uint64,
)
from lazyml.numerics import *  # noqa: F403
from lazyml.ops import *  # noqa: F403
from lazyml.runtime.device import Device
from lazyml.runtime.registry import default_device, devices, get_device
from lazyml.tensor.control import empty_cache, realize, reset_peak_bytes, stats, synchronize
from lazyml.tensor.tensor import Tensor

if TYPE_CHECKING:
    # `models` is left out: it is a program that imports this package.
    from lazyml import amp as amp
    from lazyml import data as data
    from lazyml import distributed as distributed
    from lazyml import io as io
    from lazyml import nn as nn
    from lazyml import onnx as onnx
    from lazyml import optim as optim
    from lazyml.io import load, save
    from lazyml.ops.custom import custom_kernel

__version__ = "0.2.0"
__array_api_version__ = ops.namespace.VERSIONS[-1]
__array_namespace_info__ = ops.namespace.Info

#: Packages that are imported at their first use, which keeps `import lazyml` quick.
_PACKAGES = ("amp", "data", "distributed", "io", "models", "nn", "onnx", "optim")
#: Functions that are too, each with its module.
_FUNCTIONS = {"custom_kernel": "ops.custom", "load": "io", "save": "io"}
#: What stands for some of PyTorch's names.
_IN_PYTORCH = {
    "as_tensor": "lm.asarray(data)",
    "cat": "lm.concat(tensors, axis=...)",
    "compile": "lm.capture(function)",
    "from_numpy": "lm.asarray(array)",
    "manual_seed": "lm.random.seed(seed)",
    "rand": "lm.random.rand(...)",
    "randn": "lm.random.randn(...)",
}

__all__ = [
    "CaptureError",
    "CheckError",
    "CompileError",
    "DType",
    "Device",
    "DeviceError",
    "DeviceLimitError",
    "NoDeviceError",
    "OutOfMemoryError",
    "Tensor",
    "autograd",
    "bfloat16",
    "bool",
    "capture",
    "checkpoint",
    "complex64",
    "complex128",
    "custom_kernel",
    "default_device",
    "devices",
    "empty_cache",
    "enable_grad",
    "fft",
    "fixed",
    "float16",
    "float32",
    "float64",
    "get_device",
    "grad",
    "gradcheck",
    "hessian",
    "int8",
    "int16",
    "int32",
    "int64",
    "is_grad_enabled",
    "jacobian",
    "jvp",
    "linalg",
    "load",
    "no_grad",
    "posit",
    "profile",
    "random",
    "realize",
    "reset_peak_bytes",
    "save",
    "schedule",
    "stats",
    "synchronize",
    "timeline",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "value_and_grad",
    "visualize",
    "vjp",
    "vmap",
]
__all__ += ops.__all__
__all__ += numerics.__all__

old_pickles.register(sys.modules[__name__])


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"lazyml.{name}")
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(f"lazyml.{_FUNCTIONS[name]}"), name)
    advice = f"; write {_IN_PYTORCH[name]}" if name in _IN_PYTORCH else ""
    raise AttributeError(f"module 'lazyml' has no attribute {name!r}{advice}")


def __dir__() -> list[str]:
    """Packages that can need an extra are left out, so that `help` does not import them."""
    return sorted({*globals(), *_FUNCTIONS, "io"})
