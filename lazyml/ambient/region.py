"""What the lower layers tell a transform, such as `vmap`, of the function that it is running.

Tensors are `Any` here, since their class stands above this module.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazyml.ir.node import Node


class Region:
    """One call whose graph a transform rewrites. By default it allows everything."""

    def withholds(self, node: Node) -> str | None:
        """Why a node has no value that could be read, if that is so."""
        return None

    def writing(self, tensor: Any, node: Node) -> None:
        """A holder is about to get a new value."""

    def accumulating(self) -> None:
        """A backward pass is about to add to the `grad` of leaves."""

    def differentiated(self, name: str, given: Sequence[Any], shares: Sequence[Any]) -> None:
        """A user's gradient rule has made the tensors `shares` from the gradients `given`."""

    def drawing(self) -> tuple[Node, int] | None:
        """If samples draw random numbers of their own: the number of a sample, and their count."""
        return None
