"""Every use of PyTorch's private interfaces, each with its reason.

This file has those that the table needs, and its siblings patch PyTorch. `self_test.py` tries
them on a release that is not known to have them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

NAME = "lazyml"
#: The dispatch key that PyTorch keeps for a device of another package.
KEY = "PrivateUse1"

_C: Any = torch._C
_aten = torch.ops.aten


def replace_everywhere(old: Any, new: Any, *names: str) -> None:
    """Patch a function in each module that has it by one of these names, whoever imported first."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            members = object.__getattribute__(module, "__dict__")  # a lazy module stays asleep
            members.update({name: new for name in names if members.get(name) is old})


# Operators. The public `torch.ops` has no name for their type, nor for their schemas.

if TYPE_CHECKING:
    Operator = Any
else:
    Operator = torch._ops.OpOverload


def is_operator(x: object) -> bool:
    return isinstance(x, torch._ops.OpOverload)


def schema(op: Operator) -> Any:
    return op._schema


def caller(op: Operator) -> Callable[..., Any]:
    """What calling an operator calls, without a frame of Python on the way."""
    return op._op  # type: ignore[no-any-return]


def has_kernel(op: Operator, key: str) -> bool:
    """Whether something is registered for this very dispatch key. Nothing public tells."""
    name = op.name()
    return bool(
        _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def decompositions() -> Iterator[tuple[Operator, Callable[..., Any]]]:
    """PyTorch's own spellings of operators in simpler ones. The public table has only a part."""
    from torch._decomp import decomposition_table

    return ((op, how) for op, how in decomposition_table.items() if is_operator(op))


# Kernels last as long as the library that has registered them.
_Library: Any = torch.library.Library
_libraries = _Library("aten", "IMPL"), _Library("_", "IMPL")
register_kernel: Callable[[Operator | str, Callable[..., Any], str], None] = _libraries[0].impl
register_fallback: Callable[[Callable[..., Any], str], None] = _libraries[1].fallback


def composite_kernel(op: Operator) -> Callable[..., Any]:
    """PyTorch's kernel for all devices, which can no longer be reached once we have our own."""
    key = "CompositeExplicitAutograd"
    key += "NonFunctional" if has_kernel(op, f"{key}NonFunctional") else ""
    return functools.partial(op._op_dk, getattr(_C.DispatchKey, key))


# Autocast. A kernel of its dispatch key must leave that key out of the calls that it makes.

AUTOCAST_KEY = "AutocastPrivateUse1"
without_autocast = functools.partial(
    _C._ExcludeDispatchKeyGuard, _C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1)
)


# Making tensors. Python cannot give PyTorch an allocator, so storages are made around an address.

_blank_tensor = _C._acc.create_empty_tensor
_as_strided_ = _C.TensorBase.as_strided_
_detach, _set_, _view = _C.TensorBase.detach, _C.TensorBase.set_, _C.TensorBase.view
#: Sends calls to the meta device's kernels, which touch no data. Naming a dispatch key does the
#: same, but takes five times as long, and this is done for every result and view.
_use_meta_kernels = _C._set_meta_in_tls_dispatch_include

storage_at: Callable[[int, torch.device, int], Any] = _C._construct_storage_from_data_pointer


#: Storages can exchange their addresses and sizes from 2.13, if one of them is empty.
swap_extents = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)


def tensor_on(
    storage: Any, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int
) -> torch.Tensor:
    """A new tensor of our device on a storage. A layout that exceeds the storage is refused."""
    tensor: torch.Tensor = _blank_tensor((0,), dtype)
    try:
        _use_meta_kernels(True)
        _set_(tensor, storage, 0, (0,), (1,))  # with any element, it would try to grow the storage
    finally:
        _use_meta_kernels(False)
    _as_strided_(tensor, shape, strides, offset)
    return tensor


def as_strided(
    tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> torch.Tensor:
    """The kernel of `as_strided`, which most other views are made of."""
    return _as_strided_(_detach(tensor), shape, strides, offset)  # type: ignore[no-any-return]


def view(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    try:
        _use_meta_kernels(True)
        return _view(tensor, shape)  # type: ignore[no-any-return]
    finally:
        _use_meta_kernels(False)


def host_kernel(op: Operator) -> Callable[..., Any]:
    """The CPU's kernel of an operator. One that touches only sizes and strides serves us too."""
    return functools.partial(op._op_dk, _C.DispatchKey.CPU)


set_storage = host_kernel(_aten.set_.source_Storage_storage_offset)

#: A context that hides our own calls from autograd.
below_autograd = _C._AutoDispatchBelowADInplaceOrView


#: Whether a gradient stands for many, under `is_grads_batched`. That is older than `torch.func`.
is_batched_gradient: Callable[[torch.Tensor], bool] = _C._functorch.is_legacy_batchedtensor


def mark_lazily(tensor: torch.Tensor, conjugated: bool, negated: bool) -> None:
    """Set the bits of a lazy `conj` and `neg` without making another view."""
    _C._set_conj(tensor, conjugated)
    _C._set_neg(tensor, negated)


# torch.compile. Its manual shows these two for custom back ends, under a private name.


def register_compiler(compile_graph: Callable[..., Callable[[list[Any]], Any]]) -> None:
    """Have `backend="lazyml"` hand its forward and backward graphs of ATen calls to a function."""
    from torch._dynamo import register_backend
    from torch._dynamo.backends.common import aot_autograd

    def boxed(*arguments: Any) -> Any:
        function: Any = compile_graph(*arguments)
        function._boxed_call = True  # it takes one list, and empties it to free the saved tensors
        return function

    backend = aot_autograd(fw_compiler=boxed, keep_inference_input_mutations=True)
    register_backend(backend, name=NAME)
