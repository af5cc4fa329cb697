"""The text of one LLVM function.

A pure instruction is written once, outside all the loops that it does not depend on. That leaves
LLVM's optimiser so little to do that most of it can be skipped, which halves the time to compile.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


class Register(NamedTuple):
    """A value in LLVM IR, or a literal. `str` gives it with its type, as an operand is written."""

    text: str
    #: The type of each lane.
    element: str
    #: 1 for a scalar.
    lanes: int = 1
    #: How many loops and branches surround its definition.
    depth: int = 0
    #: Each lane's number, for a literal integer or bool.
    known: tuple[int, ...] | None = None

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    @property
    def suffix(self) -> str:
        """Its type, as the names of intrinsics spell it."""
        element = {"float": "f32", "double": "f64", "half": "f16", "ptr": "p0"}
        return f"v{self.lanes}" * (self.lanes > 1) + element.get(self.element, self.element)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def vector_type(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes > 1 else element


def integers(element: str, *numbers: int) -> Register:
    """A literal, with one number or one for each lane."""
    if len(set(numbers)) == 1:
        text = str(numbers[0]) if len(numbers) == 1 else f"splat ({element} {numbers[0]})"
    else:
        text = f"<{', '.join(f'{element} {number}' for number in numbers)}>"
    return Register(text, element, len(numbers), known=numbers)


@dataclass
class _Scope:
    #: The depth of the outermost scope to which its pure instructions may move.
    floor: int
    is_in_loop: bool = False
    lines: list[str] = field(default_factory=list)
    made: dict[str, Register] = field(default_factory=dict)


class Function:
    """Takes instructions in order, inside nested loops and branches."""

    def __init__(self) -> None:
        self._scopes = [_Scope(0)]
        self._numbers = itertools.count()
        self._allocations: list[str] = []
        self._declarations: dict[str, None] = {}
        #: A word for the next register's name.
        self.hint: str | None = None

    def fresh(self, word: str | None) -> str:
        """A name that nothing else has."""
        return f"{re.sub('[^A-Za-z0-9]', '_', word) if word else 't'}.{next(self._numbers)}"

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(f"  {text}")

    def label(self, name: str) -> None:
        self._scopes[-1].lines.append(f"{name}:")

    def _define(self, text: str, element: str, lanes: int, depth: int) -> Register:
        result = Register(f"%{self.fresh(self.hint)}", element, lanes, depth)
        self._scopes[depth].lines.append(f"  {result.text} = {text}")
        return result

    def effect(self, text: str, element: str, lanes: int = 1) -> Register:
        """An instruction that must run exactly where it is written."""
        return self._define(text, element, lanes, len(self._scopes) - 1)

    def pure(self, text: str, element: str, lanes: int, *operands: Register) -> Register:
        """An instruction that cannot trap, and whose result depends on `operands` alone."""
        for scope in self._scopes:
            if text in scope.made:
                return scope.made[text]
        depth = max(self._scopes[-1].floor, 0, *(operand.depth for operand in operands))
        result = self._scopes[depth].made[text] = self._define(text, element, lanes, depth)
        return result

    def binary(self, name: str, left: Register, right: Register) -> Register:
        """`name` is an opcode, with its predicate if it is a comparison."""
        element = "i1" if name.startswith(("icmp", "fcmp")) else left.element
        return self.pure(f"{name} {left}, {right.text}", element, left.lanes, left, right)

    def cast(self, name: str, value: Register, element: str) -> Register:
        if value.element == element:
            return value
        text = f"{name} {value} to {vector_type(element, value.lanes)}"
        return self.pure(text, element, value.lanes, value)

    def select(self, condition: Register, then: Register, otherwise: Register) -> Register:
        text = f"select {condition}, {then}, {otherwise}"
        return self.pure(text, then.element, then.lanes, condition, then, otherwise)

    def shuffle(self, vector: Register, *order: int) -> Register:
        """The vector of these lanes of another, or the one lane as a scalar."""
        if len(order) == 1:
            text = f"extractelement {vector}, i32 {order[0]}"
        else:
            text = f"shufflevector {vector}, {vector.type} poison, {integers('i32', *order)}"
        return self.pure(text, vector.element, len(order), vector)

    def call(self, result: str, name: str, *operands: Register) -> str:
        """The text of a call to an intrinsic, which this declares."""
        types = ", ".join(operand.type for operand in operands)
        self._declarations[f"declare {result} @llvm.{name}({types})"] = None
        return f"call {result} @llvm.{name}({', '.join(map(str, operands))})"

    def intrinsic(self, name: str, *operands: Register) -> Register:
        """A pure intrinsic whose result has the type of its first operand."""
        first = operands[0]
        text = self.call(first.type, f"{name}.{first.suffix}", *operands)
        return self.pure(text, first.element, first.lanes, *operands)

    def allocate(self, word: str, type: str) -> Register:
        """The address of a variable, which LLVM moves to registers if it can."""
        address = Register(f"%{self.fresh(word)}", "ptr")
        self._allocations.append(f"  {address.text} = alloca {type}")
        return address

    @contextlib.contextmanager
    def scope(self, is_loop: bool) -> Iterator[None]:
        """The body of a loop or a branch. What moves out of it comes before all of its text."""
        outer, depth = self._scopes[-1], len(self._scopes)
        is_in_loop = is_loop or outer.is_in_loop
        self._scopes.append(_Scope(outer.floor if is_in_loop else depth, is_in_loop))
        yield
        outer.lines += self._scopes.pop().lines

    def text(self, header: str) -> str:
        body = (*self._allocations, *self._scopes[0].lines, "  ret void")
        return "\n".join((f"{header} {{", *body, "}", "", *self._declarations, ""))
