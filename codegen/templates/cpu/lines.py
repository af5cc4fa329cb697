"""Chooses the length of the lines along which a loop's lanes run.

A vector loads quickly only if its lanes' addresses are neighbours. Where a view wraps around, as a
broadcast does at the end of each row, they are not. So a loop is cut into lines at such places. The
divisors in the addresses tell which lengths are worth trying.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from lazyml.codegen.evaluate import Coordinates, trace_views
from lazyml.ir import index
from lazyml.ir.elementwise import FUNCTIONS
from lazyml.ir.index import ZERO, Index, Quotient, Remainder, ravel, unravel
from lazyml.ir.node import Node, Op
from lazyml.ir.sizes import ceil_div

#: In additions: a gather, finding addresses that are no fixed distance apart, starting a line, and
#: ending one with a part of a vector.
_GATHER, _DIVIDING, _LINE, _MASKING = 20, 6, 6, 8
#: Lanes that are up to this far apart are loaded as whole vectors.
_NEAR = 4

#: The addresses and bounds that are computed for the element at a position.
Probe = Callable[[Index], Iterable[Index]]


class Line(NamedTuple):
    #: Of each element, in additions of vectors.
    cost: float
    length: int


def accesses(requests: Iterable[tuple[Node, Coordinates]]) -> set[Index]:
    """The addresses and bounds that evaluating some nodes would compute."""
    found: set[Index] = set()
    pending, seen = list(requests), set()
    while pending:
        if (request := pending.pop()) in seen:
            continue
        seen.add(request)
        node, at, conditions = trace_views(*request)
        found.update(conditions)
        match node.op:
            case Op.BUFFER | Op.DEQUANTIZE:
                found.add(ravel(at, node.shape))
            case Op.ELEMENTWISE:
                pending += [(source, at) for source in node.inputs if source.shape]
            case Op.GATHER:
                pending += [(source, at) for source in node.inputs[1:]]
                inner = tuple(ZERO if axis is None else at[axis] for axis in node.arg.axes)
                pending.append((node.inputs[0], inner))
            case Op.CONCAT:
                found.add(at[node.arg])
                pending += [(source, at) for source in node.inputs]
            case _:
                pass
    return found


def reading(nodes: Iterable[Node], position: Index) -> set[Index]:
    """The `accesses` of some nodes at one row-major position."""
    return accesses((node, unravel(position, node.shape)) for node in nodes)


def arithmetic(nodes: Iterable[Node]) -> int:
    """Roughly how many additions the functions among some nodes cost."""
    return sum(FUNCTIONS[node.arg].cost for node in nodes if node.op is Op.ELEMENTWISE)


def _divisors(expression: Index) -> Iterator[int]:
    for atom, _ in expression.terms:
        if isinstance(atom, Quotient | Remainder) and "element" in atom.names:
            yield from _divisors(atom.numerator)
            if atom.numerator.stride("element") is not None:
                yield atom.divisor


def _cost_of_loading(stride: int | None) -> int:
    if stride is None:
        return _GATHER + _DIVIDING
    return abs(stride) if abs(stride) <= _NEAR else _GATHER


def best_line(extent: int, lanes: int, probe: Probe, work: int = 0) -> Line:
    """The cheapest way through `extent` elements, each of which also takes `work` additions."""
    addresses = {x for x in probe(index.variable("element", extent)) if "element" in x.names}

    def cut_into(length: int) -> Line:
        position = index.variable("line", extent // length) * length + index.variable("at", length)
        strides = (x.substitute({"element": position}).stride("at") for x in addresses)
        loads = sum(map(_cost_of_loading, strides))
        starting = _LINE + _MASKING * (length % lanes > 0)
        return Line((ceil_div(length, lanes) * (loads + work + 1) + starting) / length, length)

    lengths = {extent, *(math.gcd(n, extent) for x in addresses for n in _divisors(x))}
    return min(map(cut_into, lengths))


def has_gathers(line: Line, lanes: int, work: int) -> bool:
    return line.cost * min(lanes, line.length) - work >= _GATHER
