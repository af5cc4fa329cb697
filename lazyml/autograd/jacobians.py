"""Forward mode, Jacobians and Hessians, all from the rules of reverse mode.

A backward pass is linear in the gradient that it starts from: it is the transposed Jacobian. A
backward pass through that one is therefore the Jacobian itself. None of the first pass is run.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

from lazyml import trees
from lazyml.ambient import enable_grad
from lazyml.ambient.region import Region
from lazyml.autograd.mapping import vmap
from lazyml.autograd.rewriting import entered, newer, walk
from lazyml.autograd.transforms import Differentiated, fitting, gradients_of, variable
from lazyml.ir.node import Node
from lazyml.ops.conversion import cast, copy
from lazyml.ops.creation import iota, zeros_like
from lazyml.ops.movement import reshape
from lazyml.tensor.history import History, Record, clock
from lazyml.tensor.tensor import Tensor

Mode = Literal["forward", "reverse"]
Linear = Callable[[Sequence[Any]], list[Tensor]]

_ADVICE = "Write it in lazyml's operations, or use vjp, or jacobian with mode='reverse'"


class _Transposing(Region):
    """The first backward pass. What it leaves out of history would be missing from the result."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        self._given = [x.node for x in given]

    def withholds(self, node: Node) -> str | None:
        if node in _depending(self._given, [node]):
            return f"forward mode cannot pass through a gradient rule that reads values. {_ADVICE}"
        return None

    def differentiated(self, name: str, given: Sequence[Tensor], shares: Sequence[Tensor]) -> None:
        sources = [x.node for x in given if x.requires_grad]
        since = min((node.born for node in sources), default=clock())

        def parents(history: History | None) -> Sequence[History | None]:
            return history.parents if type(history) is Record and history.born > since else ()

        untracked = [x.node for x in shares if not x.requires_grad]
        for record in walk((x._history for x in shares), parents):
            operands = zip(getattr(record, "inputs", ()), parents(record), strict=False)
            untracked += [x for x, parent in operands if parent is None and x.dtype.is_inexact]
        if not _depending(sources, untracked).isdisjoint(untracked):
            raise RuntimeError(
                f"forward mode differentiates {name}.backward, which detaches its gradient or uses "
                f"no_grad. {_ADVICE}"
            )


def _depending(sources: Sequence[Node], roots: Sequence[Node]) -> set[Node]:
    """`sources`, and the nodes under `roots` whose floating-point values are made of theirs."""
    found = set(sources)
    for node in newer(roots, min((node.born for node in sources), default=clock())):
        if node.dtype.is_inexact and not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _push_forward(call: Differentiated) -> Linear:
    """The map from a tangent for each variable to the tangent of each output."""
    given = [variable(zeros_like(y)) for y in call.outputs]
    with enable_grad(), entered(_Transposing(given)):
        transposed = call.pull_back(given)
    return functools.partial(
        gradients_of, transposed, variables=given, since=call.since, is_nested=call.is_nested
    )


def jvp(
    function: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """`function(*primals)`, and its derivative in the direction `tangents`.

    Both are tuples with an item for each argument, nested and shaped alike. With `has_aux`,
    `function` returns a pair, whose second item is not differentiated and comes third.

    >>> x, direction = lm.asarray([1.0, 2.0]), lm.asarray([1.0, 10.0])
    >>> value, slope = lm.jvp(lambda x: x * x, (x,), (direction,))
    >>> slope.tolist()
    [2.0, 40.0]
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes primals and tangents as tuples, such as (x,) and (v,)")
    call = Differentiated(function, primals, {}, range(len(primals)), has_aux)
    given = fitting(tangents, call.variable_layout, call.variables, "tangents")
    slopes = trees.unflatten(call.output_layout, iter(_push_forward(call)(given)))
    returned = call.returned()
    return (returned[0], slopes, returned[1]) if has_aux else (returned, slopes)


def _on_basis(linear: Linear, space: Sequence[Tensor], axis: int) -> list[list[Tensor]]:
    """For each tensor of `space`: the results of `linear` for each of its unit vectors.

    They are stacked along `axis`, the first or the last, which is then given that tensor's shape.
    """
    starts = list(itertools.accumulate((x.size for x in space), initial=0))
    device = space[0].device

    def for_unit(number: Tensor) -> list[Tensor]:
        pairs = zip(space, starts, strict=False)
        flat = [iota((x.size,), 0, device) == number - start for x, start in pairs]
        return linear(
            [reshape(cast(y, x.dtype), x.shape) for x, y in zip(space, flat, strict=True)]
        )

    def part(stack: Tensor, start: int, x: Tensor) -> Tensor:
        if axis:
            return reshape(stack[..., start : start + x.size], stack.shape[:-1] + x.shape)
        return reshape(stack[start : start + x.size], x.shape + stack.shape[1:])

    stacks = vmap(for_unit, out_axes=axis, randomness="same")(iota((starts[-1],), 0, device))
    return [[part(stack, at, x) for stack in stacks] for x, at in zip(space, starts, strict=False)]


def jacobian(
    function: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    mode: Mode | None = None,
) -> Callable[..., Any]:
    """A function that returns the Jacobian of `function`, or (Jacobian, aux) with `has_aux`.

    Its axes are those of the result, then those of the argument `argnums`. Nested results and
    arguments are nested in that order too. Both must be real.

    The work is that of one derivative for each element of the result with `mode="reverse"`, and of
    the arguments with "forward". By default it is whichever has fewer.

    >>> lm.jacobian(lambda x: x * x[0])(lm.asarray([2.0, 3.0])).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """
    if mode not in (None, "forward", "reverse"):
        raise ValueError(f"mode is 'forward', 'reverse' or None, not {mode!r}")

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        call = Differentiated(function, args, kwargs, argnums, has_aux)
        variables, outputs = call.variables, call.outputs
        if any(x.dtype.is_complex for x in (*variables, *outputs)):
            raise TypeError("a Jacobian needs real arguments and results; take their parts")
        is_tall = sum(x.size for x in outputs) > sum(x.size for x in variables)
        rows: Sequence[Sequence[Tensor]]
        if not variables or not outputs:
            rows = [[] for _ in outputs]
        elif mode == "forward" or (mode is None and is_tall):
            rows = list(zip(*_on_basis(_push_forward(call), variables, -1), strict=True))
        else:
            rows = _on_basis(call.pull_back, outputs, 0)
        blocks = (
            call.like_variables(copy(cast(y, x.dtype)) for y, x in zip(row, variables, strict=True))
            for row in rows
        )
        result = trees.unflatten(call.output_layout, blocks)
        return (result, call.returned()[1]) if has_aux else result

    return differentiated


def hessian(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that returns the second derivatives of `function`: its Jacobian's Jacobian.

    >>> lm.hessian(lambda x: x[0] ** 2 * x[1])(lm.asarray([1.0, 3.0])).tolist()
    [[6.0, 2.0], [2.0, 0.0]]
    """
    return jacobian(jacobian(function, argnums, has_aux), argnums, has_aux)
