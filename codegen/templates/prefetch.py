"""Loads that a template starts a step early, so that they arrive while it multiplies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from lazyml.codegen.builder import Builder
from lazyml.codegen.program import Memory, Operand, Value
from lazyml.ir import dtypes


@contextlib.contextmanager
def zeros_unless(
    builder: Builder, inside: Value | None, array: Memory, first: Operand, count: int
) -> Iterator[None]:
    """A block that fills `count` elements of `array`. They are zeros where it does not run.

    Selecting between a loaded value and zero would make the thread wait for the load.
    """
    for number in range(0 if inside is None else count):
        builder.store(array, first + number, 0)
    with builder.when(inside):
        yield


def fetch_words(
    array: Memory, first: Operand, count: int, buffer: Memory, vector: Value, inside: Value | None
) -> None:
    """Move a buffer's `vector`th run of `count` words into `array`, or zeros if not `inside`."""
    builder = vector.builder
    with zeros_unless(builder, inside, array, first, count):
        words = builder.load(buffer, vector, count, stored=dtypes.uint32)
        for number in range(count):
            builder.store(array, first + number, builder.lane(words, number))
