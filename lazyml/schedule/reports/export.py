"""A plan as plain values for JSON, and as DOT with a box around the nodes of each kernel."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from lazyml.ir import dtypes
from lazyml.ir.node import Node, Op, source_line
from lazyml.ir.scope import ModuleNames
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.plan import Place, Plan, Step
from lazyml.schedule.reports.attribution import Owner, function_of, origins_in, owners_of
from lazyml.schedule.reports.cost import bytes_moved, flops
from lazyml.schedule.reports.statements import statements_at

#: Marks a record, and changes when the viewer can no longer read older ones.
FORMAT = "lazyml-plan-1"
Record = dict[str, Any]
#: For each of some runs, the values of a plan's scalars. The plan itself holds none, since it
#: serves every graph of its structure.
ScalarValues = Sequence[Sequence[Any]]


class LaunchSize(NamedTuple):
    """How many workgroups a kernel starts along each axis, and the threads in each."""

    workgroups: tuple[int, ...]
    threads: int


def describe(node: Node) -> str:
    """A node's dtype and shape, as in `float32[32, 64]`."""
    return f"{node.dtype}{list(node.shape)}"


def describe_outputs(kernel: Kernel) -> str:
    """The dtype and shape of each output."""
    return " ".join(map(describe, kernel.outputs))


def _describe_scalars(plan: Plan, runs: ScalarValues) -> list[str]:
    checks, texts = set(plan.lineage.checks), []
    for place, values in enumerate(zip(*runs, strict=True)):
        if place in checks:
            texts.append("index check")
            continue
        dtype = plan.scalar_dtypes[place]
        spec = ".7g" if dtype.is_float and dtype is not dtypes.float64 else ""
        spelt = [format(value, spec) for value in values]
        texts.append(spelt[0] if len(set(spelt)) == 1 else f"{spelt[0]} at first, then others")
    return texts


def _scalars_of(step: Step, scalars: Sequence[str]) -> dict[Node, str]:
    pairs = zip(step.kernel.scalars, step.scalars, strict=True)
    return {node: scalars[place] for node, place in pairs} if scalars else {}


def add_scalars(record: Record, plan: Plan, runs: ScalarValues) -> None:
    """Give the scalars in a plan's record their values."""
    scalars = _describe_scalars(plan, runs)
    for step, kernel in zip(plan.steps, record["kernels"], strict=True):
        values = _scalars_of(step, scalars)
        for node, entry in zip(step.kernel.nodes, kernel["nodes"], strict=True):
            if node in values:
                entry["value"] = values[node]


def _step_record(step: Step, source: str, owner: Owner) -> Record:
    kernel, origins = step.kernel, origins_in(step.kernel)
    position = {node: at for at, node in enumerate(kernel.nodes)}
    arithmetic = kernel.leader.inputs[0] if kernel.leader else kernel.outputs[0]
    return {
        "name": kernel.name,
        **owner._asdict(),
        "nodes": [
            {
                "op": node.label,
                "dtype": node.dtype.name,
                "shape": node.shape,
                "inputs": [position[source] for source in node.inputs],
                "line": source_line(origins.get(node)),
                **({"value": node.arg} if node.op is Op.CONSTANT else {}),
                **({"function": name} if node in origins and (name := function_of(node)) else {}),
            }
            for node in kernel.nodes
        ],
        "inputs": [
            {"node": position[node], "producer": producer, **place._asdict()}
            for node, producer, place in zip(kernel.inputs, step.producers, step.reads, strict=True)
        ],
        "outputs": [
            {"node": position[node], **place._asdict()}
            for node, place in zip(kernel.outputs, step.writes, strict=True)
        ],
        "barrier": step.barrier,
        "not_fused": [{"kernel": at, "reason": why} for at, why in step.refusals.items()],
        "bytes": bytes_moved(kernel),
        "flops": flops(kernel),
        "dtype": arithmetic.dtype.name,
        "source": source,
    }


def memory_record(plan: Plan) -> Record:
    """The bytes of the inputs, and for each step those of results and temporaries that are live."""
    inputs: dict[int, int] = {}
    spans: list[tuple[Place, int]] = []
    last_use: dict[tuple[Place, int], int] = {}
    current: dict[tuple[int, int], tuple[Place, int]] = {}
    for number, step in enumerate(plan.steps):
        for place in dict.fromkeys((*step.reads, *step.writes)):
            if place.slot < len(plan.inputs):
                inputs[place.slot] = place.nbytes
                continue
            if place not in step.reads:  # otherwise it is updated in place
                spans.append((place, number))
                current[place[:2]] = spans[-1]
            offset, end = place.offset, place.offset + place.nbytes
            while offset < end and (span := current.get((place.slot, offset))):  # a join's pieces
                last_use[span] = number
                offset += span[0].nbytes
    kept = {slot for _, slot in plan.results}
    changes = {kind: [0] * (len(plan.steps) + 1) for kind in ("results", "temporaries")}
    for place, first in spans:
        kind, last = (
            ("results", -2) if place.slot in kept else ("temporaries", last_use[place, first])
        )
        changes[kind][first] += place.nbytes
        changes[kind][last + 1] -= place.nbytes
    live = {kind: list(itertools.accumulate(change[:-1])) for kind, change in changes.items()}
    return {"inputs": sum(inputs.values()), **live}


def plan_record(
    plan: Plan, sources: Sequence[str], launches: Sequence[LaunchSize | None], device: str
) -> Record:
    """All that is known of a plan, as plain values. The viewer needs nothing else."""
    owners = owners_of(plan, ModuleNames())
    kernels = [
        {**_step_record(step, source, owner), "launch": launch and launch._asdict()}
        for step, source, owner, launch in zip(plan.steps, sources, owners, launches, strict=True)
    ]
    places = {node["line"] for kernel in kernels for node in kernel["nodes"] if node["line"]}
    return {
        "format": FORMAT,
        "device": device,
        "allocations": plan.allocations,
        "memory": memory_record(plan),
        "lines": statements_at(places),
        "kernels": kernels,
    }


def _text(label: str) -> str:
    """Graphviz reads backslashes, entities and a label in angle brackets as markup."""
    printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in label)
    return printable.replace("\\", "\\\\").replace("&", "&amp;").replace("<", "&lt;")


def to_dot(plan: Plan, runs: ScalarValues = ()) -> str:
    """The plan in Graphviz's language."""
    import graphviz  # slow to import, and only drawings need it

    font = {"fontname": "Helvetica", "fontsize": "11"}
    graph = graphviz.Digraph("plan", graph_attr=font, node_attr={**font, "shape": "box"})
    holder: dict[tuple[int | None, int, int], str] = {}
    owners, scalars = owners_of(plan, ModuleNames()), _describe_scalars(plan, runs)
    for number, step in enumerate(plan.steps):
        kernel, values = step.kernel, _scalars_of(step, scalars)
        names = {node: f"k{number}_{at}" for at, node in enumerate(kernel.nodes)}
        for node, producer, place in zip(kernel.inputs, step.producers, step.reads, strict=True):
            key = (producer, place.slot, place.offset)
            if key not in holder:
                holder[key] = f"input{place.slot}"
                graph.node(holder[key], f"input\\n{describe(node)}", shape="cylinder")
            names[node] = holder[key]
        with graph.subgraph(name=f"cluster_{number}") as box:
            title = _text(f"kernel {number}: {kernel.name}")
            if owner := str(owners[number]):
                title += f"\\n{_text(owner)}"
            box.attr(label=title, style="rounded,filled", fillcolor="#eef3fb", color="#5b7fb8")
            for node in kernel.nodes:
                if node.op is not Op.BUFFER:
                    fill = "#ffe9b3" if node in kernel.outputs else "white"
                    value = node.arg if node.op is Op.CONSTANT else values.get(node)
                    word = f"{node.label} {value}" if value else node.label
                    label = f"{_text(word)}\\n{describe(node)}"
                    box.node(names[node], label, style="filled", fillcolor=fill)
        for node in kernel.nodes:
            graph.edges((names[source], names[node]) for source in node.inputs)
        for node, place in zip(kernel.outputs, step.writes, strict=True):
            holder[number, place.slot, place.offset] = names[node]
    return str(graph.source)
