"""`grad`, `value_and_grad` and `vjp`: differentiation as a map from functions to functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lazyml import trees
from lazyml.ambient import enable_grad, grad_enabled
from lazyml.autograd.reverse import ancestry, propagate, seed_for
from lazyml.ops.conversion import TensorLike, as_tensor, copy
from lazyml.ops.creation import zeros_like
from lazyml.tensor.history import Leaf, clock
from lazyml.tensor.tensor import Tensor


def variable(value: Any) -> Tensor:
    """A handle whose history is new, so that other uses of `value` count as constants."""
    tensor = as_tensor(value)
    if not tensor.dtype.is_inexact:
        raise TypeError(f"cannot differentiate with respect to a value of {tensor.dtype}")
    return copy(tensor).requires_grad_()


def gradients_of(
    outputs: Sequence[Tensor],
    given: Sequence[TensorLike | None],
    variables: Sequence[Tensor],
    since: float,
    is_nested: bool,
) -> list[Tensor]:
    """One backward pass, which leaves the history whole. What it does not reach gets zeros.

    The variables were made at the time `since`. If it `is_nested`, the results have history.
    """
    seeds = [seed_for(y, x) for y, x in zip(outputs, given, strict=True) if y.requires_grad]
    is_nested = grad_enabled.get() and (is_nested or any(x.requires_grad for _, x in seeds))
    sources: list[Any] = [x._history for x in variables]
    found = propagate(seeds, set(sources), retain_graph=True, create_graph=is_nested, since=since)
    pairs = zip(sources, variables, strict=True)
    return [copy(found[source]) if source in found else zeros_like(x) for source, x in pairs]


class Differentiated:
    """One call of a function, with the history that leads from some arguments to its results."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: int | Sequence[int],
        has_aux: bool,
    ) -> None:
        chosen = [argnums] if isinstance(argnums, int) else list(argnums)
        if not all(-len(args) <= at < len(args) for at in chosen):
            raise TypeError(f"argnums is {argnums}, with {len(args)} positional argument(s)")
        if len({at % len(args) for at in chosen}) != len(chosen):
            raise ValueError(f"an argument is repeated in argnums={argnums}")
        leaves: list[Any] = []
        layout = trees.flatten(tuple(args[at] for at in chosen), leaves)
        assert layout is not None
        self.variable_layout = layout[2][0] if isinstance(argnums, int) else layout
        self.variables = list(map(variable, leaves))
        arguments, self.since = list(args), clock()
        with enable_grad():
            copies = map(copy, self.variables)  # which the function may write to
            for at, tree in zip(chosen, trees.unflatten(layout, copies), strict=True):
                arguments[at] = tree
            self._returned = returned = function(*arguments, **kwargs)
            if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
                raise TypeError(
                    "with has_aux=True, the function must return a pair (value, anything)"
                )
            leaves = []
            self.output_layout = trees.flatten(returned[0] if has_aux else returned, leaves)
            for leaf in leaves:
                if not isinstance(leaf, Tensor) or not leaf.dtype.is_inexact:
                    found = leaf.dtype if isinstance(leaf, Tensor) else type(leaf).__name__
                    raise TypeError(
                        f"the function must return a floating-point tensor, and returned {found}"
                    )
            self.outputs = list(map(copy, leaves))  # which the caller's writes do not reach
        #: Whether something else could be differentiated through it. Only then is history kept.
        self.is_nested = grad_enabled.get() and self._has_other_leaves()

    def _has_other_leaves(self) -> bool:
        own = {x._history for x in self.variables}
        reached = ancestry(x._history for x in self.outputs if x._history is not None)
        return any(isinstance(history, Leaf) and history not in own for history in reached)

    def returned(self) -> Any:
        """What the function has returned, as its caller should see it."""
        if self.is_nested:
            return self._returned
        leaves: list[Any] = []
        layout = trees.flatten(self._returned, leaves)
        bare = (x._snapshot() if isinstance(x, Tensor) else x for x in leaves)
        return trees.unflatten(layout, bare)

    def pull_back(self, given: Sequence[TensorLike | None]) -> list[Tensor]:
        """The gradient of each variable, given that of each output."""
        return gradients_of(self.outputs, given, self.variables, self.since, self.is_nested)

    def like_variables(self, leaves: Iterable[Any]) -> Any:
        return trees.unflatten(self.variable_layout, iter(leaves))


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns what `function` does, and its gradient for the arguments `argnums`.

    Those may be nested lists, tuples and dicts, and their gradients are nested alike. With
    `has_aux`, `function` returns a pair, of which only the first item is differentiated.
    """

    @functools.wraps(function)
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call = Differentiated(function, args, kwargs, argnums, has_aux)
        layout = call.output_layout
        if layout is not None or not call.outputs[0].dtype.is_float:
            found = layout[0].__name__ if layout else call.outputs[0].dtype
            raise TypeError(
                f"the function must return a floating-point tensor, and returned {found}"
            )
        if (loss := call.outputs[0]).size != 1:
            raise ValueError(f"the function must return a single number, not shape {loss.shape}")
        return call.returned(), call.like_variables(call.pull_back([None]))

    return differentiated


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that returns the gradient of `function`, or (gradient, aux) with `has_aux`."""
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        output, gradients = both(*args, **kwargs)
        return (gradients, output[1]) if has_aux else gradients

    return gradient


def fitting(tree: Any, layout: trees.Layout, tensors: Sequence[Tensor], name: str) -> list[Any]:
    """The leaves of a tree that must be nested as `layout` says, with the shapes of `tensors`."""
    leaves = list(trees.aligned(tree, layout, name))
    for leaf, x in zip(leaves, tensors, strict=True):
        if (shape := getattr(leaf, "shape", ())) != x.shape or leaf is None:
            found = "None" if leaf is None else f"the shape {shape}"
            raise ValueError(f"{name} has {found} for a tensor of shape {x.shape}")
    return leaves


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`function(*primals)`, and a function that multiplies vectors by its Jacobian from the left.

    That one takes a gradient for the result, nested like it, and returns a tuple with the gradient
    for each of `primals`. With `has_aux`, `function` returns a pair, whose second item comes third.

    >>> value, pull_back = lm.vjp(lambda x: x * x, lm.asarray([1.0, 2.0]))
    >>> pull_back(lm.asarray([1.0, 10.0]))[0].tolist()
    [2.0, 40.0]
    """
    call = Differentiated(function, primals, {}, range(len(primals)), has_aux)

    def pull_back(gradient: Any) -> Any:
        given = fitting(gradient, call.output_layout, call.outputs, "the gradient")
        return call.like_variables(call.pull_back(given))

    returned = call.returned()
    return (returned[0], pull_back, returned[1]) if has_aux else (returned, pull_back)
