"""Keeps PyTorch from using a storage's address, or the allocator that we cannot give it.

Each patch leaves the storages and tensors of other devices to the original.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.utils.dlpack
from torch.multiprocessing.reductions import reduce_storage
from torch.utils.dlpack import DLDeviceType

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.tensor.aliasing import reshaped
from lazyml.torch import storages
from lazyml.torch.dtypes import theirs
from lazyml.torch.private import NAME, replace_everywhere
from lazyml.torch.storages import Storage

_C: Any = torch._C
_Storage: Any = torch.UntypedStorage
_HOST = (DLDeviceType.kDLCPU, 0)
Function = Callable[..., Any]


def _is_ours(x: Any) -> bool:
    return isinstance(x, torch.Tensor | _Storage) and x.device.type == NAME


def _for_ours(original: Function, ours: Function) -> Function:
    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        is_ours = any(map(_is_ours, (*args, *kwargs.values())))
        return ours(original, *args, **kwargs) if is_ours else original(*args, **kwargs)

    return either


# Storages


def _new(cls: type, *args: Any, **kwargs: Any) -> Storage:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != NAME:
        return _C.StorageBase.__new__(cls, *args, **kwargs)
    storages.require_our_device(kwargs.pop("device"))
    if args and isinstance(args[0], int):
        return storages.holding(ops.zeros(args[0], dtypes.uint8))
    return _from_host(_Storage(*args, **kwargs))


def _tensor_on_host(storage: Storage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _from_host(storage: Storage) -> Storage:
    return storages.holding(storages.upload(_tensor_on_host(storage)))


def _to_host(storage: Storage) -> Storage:
    """The bytes are moved in the dtype that they have, which needs no kernel."""
    return storages.download(storages.new_tensor(storages.whole_value(storage))).untyped_storage()


def _copy(original: Function, target: Storage, source: Any, non_blocking: Any = None) -> Storage:
    source = source.untyped()
    if target.nbytes() != source.nbytes():
        raise RuntimeError(f"cannot copy {source.nbytes()} bytes to a storage of {target.nbytes()}")
    if not _is_ours(target):
        original(target, _to_host(source))
    elif _is_ours(source):
        storages.assign(target, storages.whole_value(source))
    elif source.nbytes():
        old = storages.whole_value(target)
        dtype = torch.uint8 if old.dtype is dtypes.bool else theirs(old.dtype)
        new = storages.upload(_tensor_on_host(source.cpu()).view(dtype), old.device)
        storages.assign(target, reshaped(new, old.shape))
    return target


def _read_on_host(original: Function, storage: Storage, *args: Any) -> Any:
    if args and isinstance(args[0], slice):
        raise NotImplementedError("a storage on lazyml has no slices; slice its tensor")
    return original(_to_host(storage), *args)


def _write_on_host(original: Function, storage: Storage, *args: Any) -> Any:
    result = original(copy := _to_host(storage), *args)
    storage.copy_(copy)
    return storage if result is copy else result


def _move(original: Function, storage: Storage, *, device: Any, non_blocking: bool = False) -> Any:
    """To go on without waiting, PyTorch would ask us for pinned memory."""
    return original(storage, device=device)


def _resize(original: Function, storage: Storage, nbytes: int) -> Storage:
    if nbytes != storage.nbytes():
        raise NotImplementedError("a storage on lazyml keeps its size; resize its tensor")
    return storage


def _refuse_to_share(original: Function, storage: Storage, *args: Any) -> None:
    raise RuntimeError("processes cannot share memory on lazyml; share tensors on the CPU")


_STORAGE_METHODS: dict[str, Function] = {
    "copy_": _copy,
    "resize_": _resize,
    "cpu": lambda _, storage: _to_host(storage),
    "to": _move,
    "clone": lambda _, storage: storages.holding(storages.whole_value(storage)),
    "new": lambda _, storage: _Storage(device=NAME),
    "__repr__": lambda _, storage: f"[UntypedStorage of {len(storage)} bytes on {NAME}]",
    **dict.fromkeys(("__getitem__", "__iter__", "_write_file"), _read_on_host),
    **dict.fromkeys(("__setitem__", "fill_", "_byteswap", "_set_from_file"), _write_on_host),
    **dict.fromkeys(("share_memory_", "_share_fd_cpu_", "_share_filename_cpu_"), _refuse_to_share),
}


def _send(storage: Storage) -> Any:
    """Another process gets a copy, through the host."""
    if _is_ours(storage):
        return _from_host, (_to_host(storage),)
    return reduce_storage(storage)


# DLPack


def _export(original: Function, tensor: torch.Tensor, **options: Any) -> Any:
    if tuple(options.get("dl_device") or ()) != _HOST or options.get("copy") is False:
        raise BufferError(
            "a tensor on lazyml has no address that another library can use; export its cpu(), "
            "or use lazyml.torch.as_lazyml"
        )
    return original(tensor.cpu(), **options)


def install() -> None:
    _Storage.__new__ = staticmethod(_new)
    for name, ours in _STORAGE_METHODS.items():
        setattr(_Storage, name, _for_ours(getattr(_Storage, name), ours))
    ForkingPickler.register(_Storage, _send)
    for name in ("_to_dlpack", "_to_dlpack_versioned"):
        original = getattr(_C, name)
        replace_everywhere(original, _for_ours(original, _export), name, "to_dlpack")
    # This table of C functions exports any address. Without it, libraries ask `__dlpack__`.
    del torch.Tensor.__dlpack_c_exchange_api__
    torch.Tensor.__dlpack_device__ = _for_ours(  # type: ignore[method-assign]
        torch.Tensor.__dlpack_device__, lambda *_: (DLDeviceType.kDLExtDev, 0)
    )
