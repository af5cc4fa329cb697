"""Makes kernels wrong on purpose, as a faulty driver would."""

import dataclasses

from lazyml.ir.node import Op
from lazyml.runtime import compiled


def miscompile(monkeypatch, function, instead="add"):
    """Kernels that are built from now on compute `instead` in place of `function`.

    Use a device handle that no other test does, since it keeps what it builds.
    """
    lower = compiled.lower

    def lower_wrongly(kernel, *arguments, **options):
        copies = {}
        for node in kernel.nodes:
            copies[node] = node.with_inputs(tuple(copies[source] for source in node.inputs))
            if node.op is Op.ELEMENTWISE and node.arg == function:
                copies[node].arg = instead
        parts = ("nodes", "inputs", "scalars", "outputs")
        changed = {part: tuple(copies[node] for node in getattr(kernel, part)) for part in parts}
        return lower(dataclasses.replace(kernel, **changed), *arguments, **options)

    monkeypatch.setattr(compiled, "lower", lower_wrongly)
