"""Two things that only a change to PyTorch's memory achieves. They are done on Linux on x86-64."""

from __future__ import annotations

import ctypes
import functools
import mmap
import platform
from pathlib import Path

import torch

_Address = ctypes.c_void_p
_OUR_TYPE = 20  # `DeviceType::PrivateUse1`

IS_POSSIBLE = (platform.system(), platform.machine()) == ("Linux", "x86_64")


def _symbol(name: str) -> int:
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    return ctypes.addressof(ctypes.c_char.in_dll(library, name))


@functools.cache
def accelerator_flag() -> ctypes.c_bool | None:
    """The flag that makes us the accelerator. Nothing clears it, and only its getter is exported.

    The getter starts by loading a byte, at an offset from the next instruction.
    """
    if not IS_POSSIBLE:
        return None
    start = _symbol("_ZN3c1033is_privateuse1_backend_registeredEv")
    code = ctypes.string_at(start, 7)
    if not code.startswith(b"\x0f\xb6\x05"):  # movzx eax, byte [rip + offset]
        return None
    return ctypes.c_bool.from_address(start + 7 + int.from_bytes(code[3:], "little", signed=True))


#: endbr64; mov eax, our type; xor edx, edx; ret. As a C++ result, that is our `DeviceType`, its
#: `Device` 0, and that device's `Stream` 0.
_ANSWER = b"\xf3\x0f\x1e\xfa\xb8" + _OUR_TYPE.to_bytes(4, "little") + b"\x31\xd2\xc3"
#: The places of type, exchangeDevice, getDevice, getStream, getNewStream and exchangeStream.
_QUESTIONS = (0, 1, 2, 5, 8, 9)
#: A table of virtual functions has two words before the first. A guard's has fewer than 32.
_HEADER, _FUNCTIONS = 2, 32


class _Guard:
    """A copy of the registered device guard that answers without entering Python."""

    def __init__(self) -> None:
        word = ctypes.sizeof(_Address)
        registry = _symbol("_ZN3c104impl26device_guard_impl_registryE")
        self.registered = _Address.from_address(registry + _OUR_TYPE * word)
        self.original = self.registered.value or 0
        rights = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
        self._code = mmap.mmap(-1, len(_ANSWER), mmap.MAP_PRIVATE, rights)
        self._code.write(_ANSWER)
        start = (_Address.from_address(self.original).value or 0) - _HEADER * word
        words = _Address * (_HEADER + _FUNCTIONS)
        self._table = words.from_buffer_copy(words.from_address(start))
        for at in _QUESTIONS:
            self._table[_HEADER + at] = ctypes.addressof(ctypes.c_char.from_buffer(self._code))
        self.copy = _Address(ctypes.addressof(self._table) + _HEADER * word)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # C++ may ask while Python shuts down


@functools.cache
def _guard() -> _Guard | None:
    try:
        return _Guard() if IS_POSSIBLE else None
    except PermissionError:  # the system forbids new code
        return None


def answer_natively(enabled: bool) -> None:
    """Switch between this guard and the one in Python.

    On its way into Python, PyTorch's guard runs signal handlers, in functions that must not throw.
    So Ctrl-C could abort the process. It also takes a microsecond, several times for each operator.
    """
    if guard := _guard():
        guard.registered.value = ctypes.addressof(guard.copy) if enabled else guard.original
