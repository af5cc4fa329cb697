"""Work on the host that every replay does again.

Floats and NumPy arrays that differ between calls are `Live` inside a trace. Arithmetic on them goes
on a tape, which a replay evaluates, so kernels get the very numbers that the plain function would
give. Any other use, a comparison or `math.exp` say, goes on the tape with its outcome, and a
recording only serves the calls in which that outcome is the same.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyml.tensor import tracing
from lazyml.tensor.live import Live, LiveArray, is_stand_in

_ANY = object()


def same(first: Any, second: Any) -> bool:
    """Whether two host values are interchangeable. Mutable objects must be identical."""
    if first is second:
        return True
    kind = type(first)
    if kind is not type(second):
        return False
    if kind is float:
        return float.hex(first) == float.hex(second)
    if kind is complex:
        return repr(first) == repr(second)
    if kind is tuple:
        return len(first) == len(second) and all(map(same, first, second))
    if issubclass(kind, np.number | np.bool_):
        return bool(first.tobytes() == second.tobytes())
    is_value = kind in (int, str, bytes, types.MethodType) or issubclass(kind, np.dtype)
    return is_value and bool(first == second)


class Entry(NamedTuple):
    """One call on the tape. Its operands and its result are in registers."""

    function: Callable[..., Any]
    operands: tuple[int, ...]
    target: int
    expected: Any


class Tape:
    """A list of host calls that is being recorded. Its first registers hold the call's arguments.

    *Early* entries change nothing, so a replay can run them to find out whether it fits. *Late*
    ones are effects, and whatever depends on an effect.
    """

    def __init__(self, values: Sequence[Any], give_up: Callable[[str], None]) -> None:
        self.registers: list[Any] = list(values)
        self.early: list[Entry] = []
        self.late: list[Entry] = []
        self.open = True
        #: Ends the trace, for a reason.
        self.give_up = give_up
        #: Every stand-in that was made.
        self.lent: list[Live] = []
        #: The arrays that `asarray` has opened and not yet uploaded.
        self.converting: list[LiveArray] = []
        self._constants: set[int] = set()

    def stand_in(self, register: int, late: bool = False) -> Live:
        kind = LiveArray if type(self.registers[register]) is np.ndarray else Live
        self.lent.append(kind(self, register, late))
        return self.lent[-1]

    def _enter(
        self, function: Callable[..., Any], args: Sequence[Any], late: bool, checked: bool
    ) -> Any:
        operands, values = [], [arg.value if is_stand_in(arg) else arg for arg in args]
        for arg, value in zip(args, values, strict=True):
            if is_stand_in(arg) and arg.tape is self:
                late |= arg.late
                operands.append(arg.register)
            else:
                operands.append(len(self.registers))
                self._constants.add(operands[-1])
                self.registers.append(value.copy() if type(value) is np.ndarray else value)
        if late and checked:
            self.give_up("it changes an optimiser's setting, and then decides something by it")
        try:
            with tracing.outside():
                value = function(*values)
        except Exception as error:
            self.give_up(f"work on the host raised {type(error).__name__}")
            raise
        if not self.open:
            return value
        entry = Entry(function, tuple(operands), len(self.registers), value if checked else _ANY)
        (self.late if late else self.early).append(entry)
        self.registers.append(value)
        return value if checked else self.stand_in(entry.target, late)

    def compute(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._enter(function, args, late=False, checked=False)

    def read(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._enter(function, args, late=bool(self.late), checked=False)

    def assume(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._enter(function, args, late=False, checked=True)

    def effect(self, function: Callable[..., Any], *args: Any) -> None:
        self._enter(function, args, late=True, checked=False)

    def program(self, needed: Iterable[int]) -> Program:
        """The tape without this call's values. A plan reads the registers in `needed`."""
        last = max(needed, default=-1)
        return Program(
            [x if at in self._constants else None for at, x in enumerate(self.registers)],
            list(map(_prepared, self.early)),
            [_prepared(entry) for entry in self.late if entry.target <= last],
            [_prepared(entry) for entry in self.late if entry.target > last],
        )


#: An entry whose operands have become a function that gets them all from the registers.
Instruction = tuple[Callable[..., Any], Callable[[list[Any]], Any], int, Any]


def _prepared(entry: Entry) -> Instruction:
    return entry.function, getter(entry.operands), entry.target, entry.expected


def getter(places: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """A quick function from a list to its items at these places."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Program(NamedTuple):
    """A finished tape, ready to be run by replays."""

    constants: list[Any]
    early: list[Instruction]
    #: Effects wait until the plan has been submitted, unless it depends on them.
    before: list[Instruction]
    after: list[Instruction]

    def start(self, values: Sequence[Any]) -> list[Any] | None:
        """The registers of a new call, or None if it would take another path."""
        registers = self.constants.copy()
        registers[: len(values)] = values
        try:
            for function, operands, target, expected in self.early:
                value = registers[target] = function(*operands(registers))
                if expected is not _ANY and value is not expected and not same(value, expected):
                    return None
        except Exception:  # the function itself will raise this, at its own line
            return None
        return registers


def run(instructions: list[Instruction], registers: list[Any]) -> None:
    for function, operands, target, _ in instructions:
        registers[target] = function(*operands(registers))
