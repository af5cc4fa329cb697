"""A kernel with its launch size: as source text, and compiled, as the back ends receive it."""

from __future__ import annotations

from typing import Any, NamedTuple

from lazyml.codegen.custom import CustomProgram

#: The workgroups, and the threads of each, in three dimensions.
Extents = tuple[tuple[int, ...], tuple[int, ...]]


class Source(NamedTuple):
    """All that is used of a program once it has been printed."""

    name: str
    text: str
    #: What `CompiledDevice.needs` returned.
    needs: Any
    extents: Extents
    checks_indices: bool
    sizes: tuple[int, ...]
    #: For a user's kernel, whose errors quote the text as it was written.
    custom: CustomProgram | None = None


class Dispatch(NamedTuple):
    """How to launch one step of a plan.

    Its arguments are, in order: inputs, outputs, the fault table if it checks indices, scalars, and
    sizes.
    """

    #: What `CompiledDevice.compile` returned.
    binary: Any
    extents: Extents
    checks_indices: bool
    sizes: tuple[int, ...]
