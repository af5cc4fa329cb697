"""The migration for pickles of earlier releases.

A pickle names a function or a class by the file that defined it, so a saved module that holds
`lm.matmul` asks for that in a file of its day. `pickle.load` has no hook but the import system.
When a released name moves to another file, it needs an entry here.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

#: By the module that had them in 0.1.0, the names that have moved, as users write them after `lm.`.
_MOVED = {
    "distributed.world": "distributed.CollectiveError distributed.barrier distributed.init "
    "distributed.is_initialized distributed.local_rank distributed.rank distributed.world_size",
    "ops.creation": "asarray astype copy",
    "ops.elementwise": "logaddexp logical_and logical_not logical_or logical_xor",
    "ops.everyday": "allclose array array_equal conj deg2rad fliplr flipud fmax fmin imag isclose "
    "nan_to_num ndim rad2deg ravel real shape size",
    "ops.linalg": "dot matmul",
    "ops.matrices": "cross inner kron outer tensordot vdot vecdot linalg.matrix_norm "
    "linalg.matrix_power linalg.norm linalg.vector_norm",
    "ops.movement": "pad",
    "ops.quantization": "from_blocks to_blocks",
    "ops.statistics": "median nanmax nanmean nanmin nansum percentile quantile",
    "tensor.capture.captured": "capture",
    "tensor.function": "autograd.Function",
    "tensor.grad_mode": "enable_grad is_grad_enabled no_grad",
    "tensor.gradcheck": "autograd.GradcheckError gradcheck",
    "tensor.transforms": "grad value_and_grad",
}


def _finder(package: types.ModuleType, module: str, paths: str) -> Callable[[str], Any]:
    def find(name: str) -> Any:
        for path in (path.split(".") for path in paths.split()):
            if path[-1] == name:
                return functools.reduce(getattr, path, package)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def register(package: types.ModuleType) -> None:
    """Let `pickle` find the moved names in `package`, which is `lazyml` once it has loaded."""
    for place, paths in _MOVED.items():
        name = f"{package.__name__}.{place}"
        module = sys.modules.setdefault(name, types.ModuleType(name))
        vars(module)["__getattr__"] = _finder(package, name, paths)
