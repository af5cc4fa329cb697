"""Tells the user's code from libraries, and lists the compiled functions that are pure.

These are lists of what is allowed. Whatever they leave out only costs a function its replays.
"""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import os
import re
import sysconfig
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NUMPY = os.path.dirname(np.__file__) + os.sep
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.__file__) + os.sep)
#: The parts of lazyml that are programs like any other, and those that read objects of the user's.
_PROGRAMS = ("models", "data", "io", "inspect", "cli")
_LAYERS = ("nn", "optim", "amp", "distributed", "onnx")

_PURE_MODULES = frozenset({"abc", "contextlib", "enum", "typing"})
_PURE_COMPILED_MODULES = frozenset(
    "math cmath _operator operator itertools _functools functools _collections collections _abc "
    "_bisect _heapq _struct _warnings types typing _typing ml_dtypes".split()
)
_IMPURE_BUILTINS = frozenset(
    "open input eval exec compile globals locals id breakpoint __import__ __build_class__ "
    "__reduce__ __reduce_ex__ __getstate__ __subclasses__".split()
)
_BUILT_IN_TYPES = {x for x in (vars(builtins) | vars(types)).values() if isinstance(x, type)}
_IMPURE_IN_NUMPY = re.compile(
    r"load.*|save.*|genfromtxt|fromfile|fromregex|tofile|dump|.*memmap|datetime64|set(err.*|_.*)"
)

#: Compiled types whose instances never change.
VALUES = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)),
    *(np.number, np.bool_, np.dtype, re.Pattern, types.CodeType, types.GenericAlias),
    types.UnionType,
)
CONTAINERS = (tuple, list, dict, set, frozenset, collections.deque)


class Owner(enum.Enum):
    """Who a module belongs to, which decides how a trace treats its code."""

    USER = enum.auto()  # all that it can name is guarded
    STANDARD = enum.auto()  # Python's library: the user's code, unless lazyml called it
    PURE = enum.auto()  # depends on its arguments alone
    CORE = enum.auto()  # lazyml's, which reads nothing of the user's but tensors and plain data
    LAYER = enum.auto()  # lazyml's, which reads the attributes of watched objects


def owner_of(namespace: Mapping[str, Any]) -> Owner:
    """The owner of the module that has these globals."""
    return _owner(str(namespace.get("__name__")), str(namespace.get("__file__")))


@functools.lru_cache(maxsize=4096)
def _owner(name: str, file: str) -> Owner:
    if file.startswith(_PACKAGE):
        part = file[len(_PACKAGE) :].partition(os.sep)[0]
        if part in _PROGRAMS:
            return Owner.USER
        return Owner.LAYER if part in _LAYERS else Owner.CORE
    if name.partition(".")[0] == "einops" and not name.startswith("einops.layers"):
        return Owner.PURE  # its caches change no result
    if file.startswith(_NUMPY):
        return Owner.STANDARD if name.startswith("numpy.random") else Owner.PURE
    if file.startswith(_STANDARD) and "-packages" not in file:
        return Owner.PURE if name in _PURE_MODULES else Owner.STANDARD
    return Owner.PURE if name.startswith("namedtuple_") else Owner.USER


def is_pure(function: Any) -> bool:
    """Whether a compiled function, method or type depends on its arguments alone.

    It may change those arguments, since guards will notice that.
    """
    name = getattr(function, "__name__", "")
    receiver = None if isinstance(function, type) else getattr(function, "__self__", None)
    if receiver is None or isinstance(receiver, types.ModuleType):
        home = getattr(function, "__objclass__", function)
        module = getattr(home, "__module__", None) or getattr(receiver, "__name__", "")
        if module == "builtins" and isinstance(home, type) and home not in _BUILT_IN_TYPES:
            return False  # an extension's type that names no module
    else:
        kinds = (*(receiver.__mro__ if isinstance(receiver, type) else ()), *type(receiver).__mro__)
        module = next((x.__module__ for x in kinds if name in vars(x) and is_compiled(x)), "")
    if isinstance(function, np.ufunc) or module.partition(".")[0] == "numpy":
        return not module.startswith("numpy.random") and not _IMPURE_IN_NUMPY.fullmatch(name)
    if module == "_contextvars":
        return name == "get"
    if module == "builtins":
        return name not in _IMPURE_BUILTINS
    return module == "re" or module in _PURE_COMPILED_MODULES


@functools.lru_cache(maxsize=1024)
def is_compiled(kind: Any) -> bool:
    """Whether a class is not written in Python, so that its instances can have hidden state."""
    heap_type = 1 << 9
    return not kind.__flags__ & heap_type or any(
        member.__self__ is kind
        if type(member) is types.BuiltinFunctionType
        else type(member) in (types.WrapperDescriptorType, types.MethodDescriptorType)
        and member.__objclass__ is kind
        for member in vars(kind).values()
    )
