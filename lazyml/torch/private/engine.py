"""Fits PyTorch's backward pass to a device that is written in Python."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
import threading
from collections.abc import Callable
from typing import Any

import torch

from lazyml.torch.private import NAME

_C: Any = torch._C
_DeviceType = _C._autograd.DeviceType

# C++ asks the device guard for its type about ten times in each step of a backward pass, also from
# destructors, where an exception aborts the process. So the answer runs no Python code, which
# Ctrl-C could interrupt. And it first takes away an exception that is on its way out of a hook, as
# no call can succeed while one is set. `_Engine` raises that again.

_Address = ctypes.c_void_p
_fetch = ctypes.PYFUNCTYPE(None)(("PyErr_Fetch", ctypes.pythonapi))
_fetch.argtypes = None  # type: ignore[assignment]
_restore = ctypes.PYFUNCTYPE(None, *[_Address] * 3)(("PyErr_Restore", ctypes.pythonapi))
#: The type, value and traceback that `_fetch` last found.
_found = (_Address * 3)()
_places = tuple(ctypes.byref(_found, at * ctypes.sizeof(_Address)) for at in range(3))
_NO_EXCEPTION = None, bytes(_found)
_taken = threading.local()


class _Answers(dict[tuple[None, bytes], Any]):
    def __missing__(self, key: tuple[None, bytes]) -> Any:
        try:
            _restore(*struct.unpack("3P", key[1]))
        except BaseException as error:
            _taken.error = error
        return self[_NO_EXCEPTION]


_answers = _Answers({_NO_EXCEPTION: _DeviceType.PrivateUse1})
_fetches = itertools.starmap(_fetch, itertools.repeat(_places))
_keys = zip(_fetches, map(bytes, itertools.repeat(_found)), strict=False)


class Guard(_C._acc.DeviceGuard):  # type: ignore[misc]
    __slots__ = ()
    type_ = map(_answers.__getitem__, _keys).__next__


class _Engine(_C._ImperativeEngine):  # type: ignore[misc]
    """Runs our backward passes on the calling thread, which has the caller's lazyml settings."""

    def run_backward(self, roots: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(super().run_backward, roots, *args, **kwargs)
        _start_threads(_run_backward)
        if any(isinstance(x, torch.Tensor) and x.device.type not in ("cpu", NAME) for x in roots):
            return run()
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return run()
        except Exception:
            if not hasattr(_taken, "error"):
                raise
        raise vars(_taken).pop("error")


_run_backward = torch.autograd.Variable._execution_engine.run_backward


@functools.cache
def _start_threads(run_backward: Callable[..., Any]) -> None:
    """The first backward pass starts a thread for each device, and then none can run after a fork.

    We need no thread, so an empty pass comes first, during which our device poses as a CPU.
    """
    _answers[_NO_EXCEPTION] = _DeviceType.CPU
    try:
        run_backward((), (), False, False, (), True, True)
    finally:
        _answers[_NO_EXCEPTION] = _DeviceType.PrivateUse1


def install() -> None:
    torch.autograd.Variable._execution_engine = _Engine()
