"""Writes to a single element that has been taken from a tensor, such as `x[0]` of a vector.

It is a copy, as NumPy's scalars are, so `x[0], x[1] = x[1], x[0]` swaps and `total = x[0]` can be
added to. But `x[0].add_(1)` can only be PyTorch's, so such a write must reach `x` too.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

from lazyml.ir.node import Node
from lazyml.tensor.aliasing import alias_of, holder, steps_from_holder, steps_of, write
from lazyml.tensor.lens import Lens
from lazyml.tensor.tensor import Place, Tensor


def note_place(element: Tensor, view: Tensor) -> Tensor:
    """Let `element`, a copy of `view`, remember where it came from."""
    if (alias := view._alias) is not None:
        if view.requires_grad or alias.base._alias is None:
            place = Place(weakref.ref(alias.base), steps_of(alias.path), alias.tracked)
        else:  # the base of `p.data[0]` is about to be dropped
            place = Place(weakref.ref(holder(view)), steps_from_holder(view), False)
        element._place = place
    return element


def write_in_place(tensor: Tensor, action: Callable[[Tensor], object]) -> Tensor:
    """Do a write of PyTorch's kind to `tensor`, and to its source if it is an element."""
    place: Place | None = getattr(tensor, "_place", None)
    base = place and place.base()
    if place is None or base is None or not _still_fits(place, base._node, tensor._node):
        action(tensor)
        return tensor
    view = base if place.tracked else base.detach()
    for step in place.steps:
        view = alias_of(view, step.view, *step.offsets)
    action(view)
    write(tensor, view)
    return tensor


def _still_fits(place: Place, base: Node, element: Node) -> bool:
    lenses = (step.view for step in place.steps if isinstance(step.view, Lens))
    dtype = next((lens.source_dtype for lens in lenses), element.dtype)
    return base.shape == place.steps[0].view.source_shape and base.dtype is dtype
