"""How these operators enter the table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from lazyml.onnx.graph import Node
from lazyml.onnx.operators.table import Refusal, operator

F = TypeVar("F", bound=Callable[..., Any])


def microsoft(*names: str, refuses: Refusal | None = None) -> Callable[[F], F]:
    return operator(*(f"com.microsoft.{name}" for name in names), refuses=refuses)


def only(*, inputs: int | None = None, outputs: int | None = None, **fixed: Any) -> Refusal:
    """Refuses a node with more inputs or outputs than so many, or other values of attributes."""

    def refuses(node: Node) -> str | None:
        asked = [
            f"{name}={node.attributes[name]}"
            for name, value in fixed.items()
            if node.attributes.get(name, value) != value
        ]
        for what, names, most in (
            ("input", node.inputs, inputs),
            ("output", node.outputs, outputs),
        ):
            if most is not None:
                asked += [f"the {what} {name!r}" for name in names[most:] if name]
        return f"{node.op} with {', '.join(asked)}" if asked else None

    return refuses
