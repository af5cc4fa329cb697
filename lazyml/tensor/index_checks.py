"""The front end's part in index faults: naming each check, and rescuing a model from one."""

from __future__ import annotations

from collections.abc import Iterable

from lazyml.ir import dtypes
from lazyml.ir.node import INDEX_CHECK, IndexCheck, Node, Op, topological, under_reshapes
from lazyml.runtime.device import Device
from lazyml.runtime.faults import Fault, FaultLog
from lazyml.tensor import tracing
from lazyml.tensor.aliasing import holder
from lazyml.tensor.building import user_call
from lazyml.tensor.launching import run_unasked
from lazyml.tensor.tensor import Tensor

_SPELLINGS = {"get_item": "indexing", "set_item": "an assignment by index"}


def new_check(extent: int, device: Device, operation: str = "indexing") -> Tensor:
    """The operand of `check_index` that names the user's call, for the error message."""
    name, code, offset = user_call()
    check = IndexCheck(_SPELLINGS.get(name or operation, name or operation), extent, code, offset)
    return _as_scalar(check, device)


def new_value_check(problem: str, error: type[Exception], device: Device) -> Tensor:
    """The same for an index into one place that is 1 if a value has this problem; see `unless`."""
    name, code, offset = user_call()
    return _as_scalar(IndexCheck(name or "an operation", 1, code, offset, problem, error), device)


def _as_scalar(check: IndexCheck, device: Device) -> Tensor:
    return Tensor(Node(Op.SCALAR, (), (), dtypes.int32, INDEX_CHECK, check), device)


def rescue(tensors: Iterable[Tensor], log: FaultLog, fault: Fault) -> None:
    """Compute the tensors that depend on an index fault, and clear their taint.

    Otherwise a model's weights would raise `fault` at every later read.
    """
    with tracing.outside():
        tensors = [x for x in tensors if x._device.faults is log]
        if not tensors:
            return
        nodes = [holder(x).node for x in tensors]
        affected: set[Node] = set()
        for node in topological(nodes):
            if node.op is Op.BUFFER:
                is_source = getattr(node.value, "reference", None) in log.tainted
            else:
                is_source = node.arg is INDEX_CHECK and node.value == fault.check
            if is_source or not affected.isdisjoint(node.inputs):
                affected.add(node)
        nodes = [node for node in nodes if node in affected]
        affected.clear()
        run_unasked(nodes, tensors[0]._device)
        stored = [node for node in map(under_reshapes, nodes) if node.op is Op.BUFFER]
        log.pardon([node.value for node in stored], fault.check)
