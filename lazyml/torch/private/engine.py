"""Fits PyTorch's backward pass to a device that is written in Python."""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import Any

import torch

from lazyml.torch.pending import work
from lazyml.torch.private import native, neighbour

_C: Any = torch._C
_DeviceType = _C._autograd.DeviceType

_taken = threading.local()


class Guard(_C._acc.DeviceGuard):  # type: ignore[misc]
    """Tells C++ the device's type, where `native.py` cannot."""

    __slots__ = ()
    answer = _DeviceType.PrivateUse1

    def type_(self) -> Any:
        """Destructors ask while a hook's exception is on its way out. No call can succeed then, and
        one that fails there aborts the process. So it is taken away, and `_Engine` raises it again.
        """
        try:
            _raise_pending()
        except BaseException as error:
            _taken.error = error
        return Guard.answer


#: After a call of Python's own library, ctypes raises whatever exception is set.
_raise_pending = ctypes.pythonapi.PyErr_Occurred


class _Engine(_C._ImperativeEngine):  # type: ignore[misc]
    """Runs our backward passes on the calling thread, which has the caller's lazyml settings."""

    def run_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        _start_threads()
        had_threads = _C._is_multithreading_enabled()
        try:
            if neighbour.is_in_use() and _first_accelerator(tensors) == neighbour.device.type:
                with neighbour.as_accelerator():
                    return _run_backward(tensors, *args, **kwargs)
            _C._set_multithreading_enabled(False)
            return _run_backward(tensors, *args, **kwargs)
        except Exception as error:
            if "opt_ready_stream && opt_parent_stream" in str(error):
                raise RuntimeError(
                    f"PyTorch cannot run this backward pass on {neighbour.device} in a process "
                    "that has imported lazyml.torch. Use one of the two devices."
                ) from error
            if not hasattr(_taken, "error"):
                raise
        finally:
            _C._set_multithreading_enabled(had_threads)
            work.after_backward()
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
    Guard.answer = _DeviceType.CPU
    native.answer_natively(False)
    try:
        _run_backward((), (), False, False, (), True, True)
    finally:
        Guard.answer = _DeviceType.PrivateUse1
        native.answer_natively(True)


def install() -> None:
    native.answer_natively(True)
    torch.autograd.Variable._execution_engine = _Engine()
