"""Fits PyTorch's backward pass to a device that is written in Python."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
import threading
from typing import Any

import torch

from lazyml.torch.private import neighbour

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

    def run_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        _start_threads()
        is_theirs = neighbour.is_in_use() and _first_accelerator(tensors) == neighbour.device.type
        mode = (
            neighbour.as_accelerator()
            if is_theirs
            else torch.autograd.set_multithreading_enabled(False)
        )
        try:
            with mode:
                return _run_backward(tensors, *args, **kwargs)
        except Exception as error:
            if "opt_ready_stream && opt_parent_stream" in str(error):
                raise RuntimeError(
                    f"PyTorch cannot run this backward pass on {neighbour.device} in a process "
                    "that has imported lazyml.torch. Use one of the two devices."
                ) from error
            if not hasattr(_taken, "error"):
                raise
        raise vars(_taken).pop("error")


def _first_accelerator(roots: Any) -> str | None:
    """The kind of device that a backward pass meets first, besides the CPU."""
    steps = [x.grad_fn if isinstance(x, torch.Tensor) else x.node for x in roots]
    devices, seen = [x.device for x in roots if isinstance(x, torch.Tensor)], set()
    while not (found := [x.type for x in devices if x.type != "cpu"]) and steps:
        if (step := steps.pop()) is not None and step not in seen:
            seen.add(step)
            steps += [following for following, _ in step.next_functions]
            devices = [x.device for x in step._input_metadata]
    return found[0] if found else None


_run_backward = torch.autograd.Variable._execution_engine.run_backward


@functools.cache
def _start_threads() -> None:
    """The first backward pass starts a thread for each device, and then none can run after a fork.

    We need no thread, so an empty pass comes first, during which our device poses as a CPU.
    """
    _answers[_NO_EXCEPTION] = _DeviceType.CPU
    try:
        _run_backward((), (), False, False, (), True, True)
    finally:
        _answers[_NO_EXCEPTION] = _DeviceType.PrivateUse1


def install() -> None:
    torch.autograd.Variable._execution_engine = _Engine()
