"""Traces a kernel back to the lines, modules and functions that built its operations."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from lazyml.ir.node import Node, Op, Origin, source_line
from lazyml.ir.scope import ModuleNames, ModulePath
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.plan import Plan
from lazyml.schedule.reports.cost import effort

_CONVOLUTIONS = (Op.CONV, Op.CONV_INPUT_GRAD, Op.CONV_WEIGHT_GRAD)


class Owner(NamedTuple):
    """The one module and line that a kernel is filed under."""

    module: ModulePath
    #: Whether it belongs to a backward pass. The module and line are then the forward pass's.
    gradient: bool
    line: tuple[str, int] | None

    def __str__(self) -> str:
        name = ".".join(name for name, _ in self.module)
        return f"{name} (backward)".lstrip() if self.gradient else name


def origins_in(kernel: Kernel) -> dict[Node, Origin]:
    """Where the kernel's nodes were built, for those that say something about this kernel.

    A plan has one node for all its uses of a constant, with the line of whichever came first.
    """
    shared: set[Node] = set()
    for node in kernel.nodes:
        if node.op in (Op.CONSTANT, Op.IOTA) or (node.op is Op.VIEW and node.inputs[0] in shared):
            shared.add(node)
    shared.difference_update(kernel.outputs)
    return {node: node.origin for node in kernel.nodes if node.origin and node not in shared}


def lines_of(kernel: Kernel) -> list[str]:
    """The user's lines that built a kernel's operations, as `file:line`."""
    found = map(source_line, origins_in(kernel).values())
    return list(dict.fromkeys(f"{place[0]}:{place[1]}" for place in found if place))


def owners_of(plan: Plan, names: ModuleNames) -> list[Owner]:
    """The owner of each of a plan's steps."""
    owners = [_owner_of(step.kernel, names) for step in plan.steps]
    # A composite's gradient repeats part of its forward pass, and the plan keeps either copy.
    # What the forward pass reads is forward work, whichever it was.
    for number in reversed(range(len(owners))):
        reader = owners[number]
        for at in plan.steps[number].producers:
            if at is not None and owners[at] == reader._replace(gradient=True):
                owners[at] = reader
    return owners


def _owner_of(kernel: Kernel, names: ModuleNames) -> Owner:
    """The module and line of the kernel's product or reduction, or else of most of its arithmetic.

    Small independent pieces of work share a kernel, so counting results would file a draw of
    random weights under the line that zeroes two biases. Results decide only among plain copies.
    """
    owners = {
        node: Owner(names.path(origin[2]), origin[3], source_line(origin))
        for node, origin in origins_in(kernel).items()
    }
    if kernel.leader is not None and kernel.leader in owners:
        return owners[kernel.leader]
    sizes = {node: node.size for node in kernel.outputs}
    for weights in (effort(kernel), sizes, dict.fromkeys(owners, 1)):
        shares: Counter[Owner] = Counter()
        for node, owner in owners.items():
            shares[owner] += weights.get(node, 0)
        if shares.total():
            served = (owners[node].module for node in kernel.outputs if node in owners)
            return _widened(shares.most_common(1)[0][0], set(served) - {()})
    return Owner((), False, None)


def _widened(owner: Owner, served: set[ModulePath]) -> Owner:
    """A kernel with results for several modules belongs to the module that has them all."""
    module = owner.module
    while len(served) > 1 and len(module) > 1 and any(m[: len(module)] != module for m in served):
        module = module[:-1]
    return owner._replace(module=module)


class _FunctionOrigin(Origin):
    """The origin of a node that planning breaks up, which all its parts share."""

    function: str


def mark_origins(nodes: Sequence[Node]) -> None:
    """Give each node an origin object of its own, so that a plan made afterwards leads back to it.

    The origins stay equal to what they were.
    """
    for node in nodes:
        if node.origin and (function := _function_name(node)):
            node.origin = origin = _FunctionOrigin(node.origin)
            origin.function = function
        elif node.origin:
            node.origin = (*node.origin,)  # a third of the size


def _function_name(node: Node) -> str | None:
    whole = node.inputs[0] if node.op is Op.RESULT else node
    if whole.op is Op.COMPOSITE:
        return str(whole.arg.name).lstrip("_").replace("_gradient", "")
    return whole.label if whole.op in (*_CONVOLUTIONS, Op.ATTENTION, Op.ATTENTION_GRAD) else None


def function_of(node: Node) -> str | None:
    """The function, such as gelu or conv, that planning broke up into this node and others."""
    return node.origin.function if isinstance(node.origin, _FunctionOrigin) else None


class Origins:
    """Makes a cached plan show the lines and modules of a later graph that reuses it."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        """`nodes` are those of the first graph, before its plan is made."""
        mark_origins(nodes)
        self._origins = [node.origin for node in nodes]
        #: A profile tells plans apart by identity, so the same lines give the same plan.
        self._plans: WeakValueDictionary[Hashable, Plan] = WeakValueDictionary()
        #: Keeps alive what the keys name by `id`.
        self._named: WeakKeyDictionary[Plan, object] = WeakKeyDictionary()

    def applied(self, plan: Plan, nodes: Sequence[Node]) -> Plan:
        """`plan`, which was made for the first graph, with the origins of `nodes`."""
        key = tuple(_identity(node.origin) for node in nodes)
        if (found := self._plans.get(key)) is None:
            mark_origins(nodes)
            found, origins = plan, [node.origin for node in nodes]
            if key != tuple(map(_identity, self._origins)):
                table = {
                    id(old): new for old, new in zip(self._origins, origins, strict=True) if old
                }
                steps = (replace(s, kernel=_with_origins(s.kernel, table)) for s in plan.steps)
                found = replace(plan, steps=tuple(steps))
            self._plans[key], self._named[found] = found, origins
        return found


def _identity(origin: Origin | None) -> Hashable:
    """Equal for origins at the same instruction, within calls of the same modules."""
    if origin is None:
        return None
    found, scope = [id(origin[0]), origin[1], origin[3]], origin[2]
    while scope is not None:
        found.append(id(scope[0]))  # a module has one weak reference, which all scopes share
        scope = scope[2]
    return tuple(found)


def _with_origins(kernel: Kernel, table: dict[int, Origin | None]) -> Kernel:
    return kernel.with_origins(table.get(id(node.origin)) for node in kernel.nodes)
