"""Runs a program with `capture`, and again with the plain functions. It has these names:

lm, nn, np, capture, and the modules that `states.py` uses
data(seed, shape)        a new tensor of whole numbers
call(f, *arguments)      calls it, and keeps its result or what it raises in the list `results`
read(*values)            notes values, with all that they hold
"""

import array
import collections
import contextvars
import dataclasses
import enum
import fractions
import functools
import inspect
import itertools
import operator
import random
import textwrap
import threading
import types
import warnings
import weakref

import numpy as np

import lazyml as lm
from tests.support.fuzz.reference import InexactError, host_data
from tests.support.fuzz.running import InvalidProgramError, _set_up
from tests.support.fuzz.scripts import require_same

_MODULES = (
    *(array, collections, contextvars, dataclasses, enum, fractions, functools, itertools),
    *(operator, random, threading, types, weakref),
)
#: Tensors hold quarters below this, so that no way of fusing their arithmetic rounds.
_LARGEST = 2**18


class ChosenError(Exception):
    """What a captured function raises on purpose."""


def _described(value, is_oracle):
    """Plain data that is equal for equal values of one type."""
    if isinstance(value, lm.Tensor):
        host = value.numpy()
        if is_oracle and not ((np.abs(host) < _LARGEST) & (host * 4 % 1 == 0)).all():
            raise InexactError
        grad = _described(value.grad, is_oracle) if value.is_leaf else "a history"
        return str(value.dtype), host.tolist(), value.requires_grad, grad
    if isinstance(value, dict):
        parts = [_described(pair, is_oracle) for pair in value.items()]
    elif isinstance(value, list | tuple | collections.deque):
        parts = [_described(item, is_oracle) for item in value]
    elif isinstance(value, ChosenError):
        parts = _described(value.args, is_oracle)
    else:
        parts = value.tolist() if isinstance(value, np.ndarray) else value
    return type(value).__name__, parts


def _run(code, capture, is_oracle):
    reads, results = [], []

    def read(*values):
        line = inspect.currentframe().f_back.f_lineno
        reads.extend((line, _described(value, is_oracle)) for value in values)

    def call(function, *arguments):
        try:
            results.append(function(*arguments))
        except ChosenError as error:
            results.append(error.with_traceback(None))

    names = {module.__name__: module for module in _MODULES} | {
        "__name__": "program",
        "lm": lm,
        "nn": lm.nn,
        "np": np,
        "capture": capture,
        "data": lambda seed, shape: lm.asarray(host_data(seed, shape, "float32")),
        "ChosenError": ChosenError,
        "call": call,
        "results": results,
        "read": read,
    }
    outer = random.getstate(), np.random.get_state()
    try:
        for seed in (random.seed, np.random.seed, lm.random.seed):
            seed(0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* has been recorded")
            contextvars.copy_context().run(exec, code, names)
        return reads, len(results)
    finally:
        names.clear()
        random.setstate(outer[0])
        np.random.set_state(outer[1])


def check(source, backend, setup="plain"):
    """Assert that capturing changes nothing that a program reads. Count its calls and replays."""
    captured = []

    def capture(function):
        captured.append(lm.capture(function))
        return captured[-1]

    with _set_up(backend, setup):
        try:
            code = compile(textwrap.dedent(source), "<program>", "exec", dont_inherit=True)
            wanted, calls = _run(code, lambda function: function, is_oracle=True)
        except Exception as error:
            raise InvalidProgramError(repr(error)) from error
        require_same(_run(code, capture, is_oracle=False)[0], wanted, "the captured run")
    return {"calls": calls, "replays": sum(function.replay_count for function in captured)}
