"""The back end of `torch.compile`.

PyTorch hands over a graph of ATen calls for the forward pass, and one for the backward pass. Each
is run on the device once, as one `repeatable` call. Later calls add one node to our graph, so both
passes and the optimiser's step still end up in one plan.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lazyml.torch import private
from lazyml.torch.pending import work
from lazyml.torch.recipes import repeatable


def compile_graph(graph: torch.fx.GraphModule, examples: Any) -> Callable[[list[Any]], Any]:
    _cut_before_recomputing(graph)
    function: Callable[..., Any] = graph.forward
    nodes = graph.graph.nodes
    if all(map(_can_be_skipped, nodes)) and not any(map(_extends_an_input, nodes)):
        function = repeatable(function, "a compiled graph")

    def run(arguments: list[Any]) -> Any:
        work.before_graph()
        with private.below_autograd():
            results = function(*arguments)
        arguments.clear()
        return results

    return run


def _cut_before_recomputing(graph: torch.fx.GraphModule) -> None:
    """Start pending work before each checkpointed block; `private/checkpointing.py` says why."""
    if not any(
        node.name.startswith("tangents") for node in graph.graph.find_nodes(op="placeholder")
    ):
        return
    blocks = set()
    for node in list(graph.graph.nodes):
        block = node.meta.get("ac_graph_id")
        if node.op == "call_function" and block is not None and block not in blocks:
            blocks.add(block)
            with graph.graph.inserting_before(node):
                graph.graph.call_function(_start_pending_work)
    if blocks:
        graph.recompile()


def _start_pending_work() -> None:
    work.run_unasked()


def _can_be_skipped(node: torch.fx.Node) -> bool:
    """Whether a step has no effect on the host. A user's own operator may have any."""
    if node.op != "call_function":
        return node.op != "call_module"
    op: Any = node.target
    if not private.is_operator(op):
        return getattr(op, "__module__", None) in ("_operator", "builtins", "math", "torch")
    if op.namespace not in ("aten", "prims", private.NAME) or not private.schema(op).returns:
        return False
    result = node.meta.get("val")
    result = result[0] if isinstance(result, list | tuple) and result else result
    is_on_host = isinstance(result, torch.Tensor) and result.is_cpu
    return not (is_on_host and torch.Tag.nondeterministic_seeded in op.tags)


def _extends_an_input(node: torch.fx.Node) -> bool:
    """Whether a step may grow a cache. No two calls are then alike, and `caches.py` sees each."""
    if node.target is not torch.ops.aten.cat.default:
        return False
    first = node.all_input_nodes[0]
    return first.op == "placeholder" and isinstance(first.meta["val"].numel(), torch.SymInt)
