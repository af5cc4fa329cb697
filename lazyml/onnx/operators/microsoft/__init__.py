"""The operators that onnxruntime's optimisers and quantisers write, in its `com.microsoft` domain.

Where its documentation leaves something open, they do what its kernels for the CPU do.
"""

from lazyml.onnx.operators.microsoft import (  # noqa: F401
    attention,
    fused,
    normalization,
    packed,
    quantized,
)
