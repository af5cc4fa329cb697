"""What all optimisers share: groups, state, and a step that is one plan and reads nothing back."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from lazyml import ambient, migration
from lazyml.ambient import autocast, enable_grad, grad_enabled
from lazyml.ambient.modes import restorer
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ir.node import Node, Op
from lazyml.ops.creation import zeros_like
from lazyml.ops.elementwise import where
from lazyml.optim import state as saved_state
from lazyml.optim.group import ParamGroup
from lazyml.optim.update import Rule, Update, update_all
from lazyml.runtime.device import Device
from lazyml.runtime.interrupts import Uninterrupted
from lazyml.tensor import tracing
from lazyml.tensor.aliasing import holder, write
from lazyml.tensor.building import apply, constant, scalar
from lazyml.tensor.control import realize
from lazyml.tensor.deferred import pending_starts, take_waiting
from lazyml.tensor.history import Leaf
from lazyml.tensor.realize import realize_nodes
from lazyml.tensor.tensor import Tensor

Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Mapping[str, Any]]

#: How many backward passes' losses a step computes along with the update.
_MAX_LOSSES = 64


@tracing.watched
class Optimizer:
    """The base class of optimisers. One of your own overrides `step`, as in PyTorch.

    `params` is tensors, (name, tensor) pairs, or groups: dicts with the tensors under "params" and
    any settings that differ from `defaults`. The groups become `param_groups`, where settings can
    be changed at any time. `state` maps each parameter to a dict of what is kept for it.
    """

    def __init__(self, params: Params, defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor | set | Mapping):
            raise TypeError(
                "an optimiser takes tensors, or groups of them, in a list or another ordered "
                f"iterable, and got a {type(params).__name__}"
            )
        self.defaults = dict(defaults)
        self.param_groups: list[ParamGroup] = []
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        self._losses: dict[Device, deque[Node]] = {}
        groups: list[Any] = list(params)
        if not groups:
            raise ValueError("the optimiser got no parameters")
        for group in groups if isinstance(groups[0], Mapping) else [{"params": groups}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add a dict with new tensors under "params", and settings that differ from `defaults`."""
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("a set has no order that a checkpoint could rely on; use a list")
        params = [given] if isinstance(given, Tensor) else list(given)
        params = [item[1] if isinstance(item, tuple) else item for item in params]
        known = {param for group in self.param_groups for param in group["params"]}
        for param in params:
            if not isinstance(param, Tensor):
                raise TypeError(f"only tensors can be optimised, not {type(param).__name__}")
            if not param.is_leaf:
                raise ValueError("the result of an operation cannot be optimised; detach() it")
            if param in known:
                raise ValueError(f"a parameter of shape {param.shape} is given more than once")
            known.add(param)
        group = ParamGroup({**self.defaults, **param_group, "params": params})
        self._check(group)
        self.param_groups.append(group)
        self._collect_losses(params)

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets that of every group."""
        return self.param_groups[0]["lr"]  # type: ignore[no-any-return]

    @lr.setter
    def lr(self, value: float) -> None:
        if not value >= 0:
            raise ValueError(f"lr must not be negative, and is {value}")
        for group in self.param_groups:
            group["lr"] = value if isinstance(value, float) else float(value)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the parameters' gradients, or with `set_to_none=False` fill them with zeros."""
        for losses in self._losses.values():
            losses.clear()
        for group in self.param_groups:
            self._collect_losses(group["params"])
            for param in group["params"]:
                if set_to_none:
                    param.grad = None
                elif (grad := param.grad) is not None:
                    if grad.requires_grad:
                        param.grad = grad = grad.detach()
                    write(grad, zeros_like(grad))

    def _collect_losses(self, params: Iterable[Tensor]) -> None:
        """A loss that was left pending would keep the forward pass alive until it is read."""
        with tracing.outside():
            for param in params:
                if type(leaf := param._history) is Leaf:
                    if param._device not in self._losses:
                        self._losses[param._device] = deque(maxlen=_MAX_LOSSES)
                    leaf.losses = self._losses[param._device]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, in place.

        It starts the work, with the forward and backward passes that are still pending, and does
        not wait for it. `closure` is called first, with gradients enabled, and its result is
        returned.
        """
        loss = enable_grad(closure)() if closure is not None else None
        self.step_unless(None)
        return loss

    def step_unless(self, skip: Tensor | None, *others: Tensor) -> None:
        """Take a step that changes nothing if the boolean tensor `skip` is true.

        The device decides, so `skip` is not read. `others` are tensors to compute in the same plan.
        `GradScaler` skips steps in this way.
        """
        roots: dict[Device, list[Node]] = defaultdict(list)
        restore = restorer(grad_enabled.variable, autocast.variable)
        with Uninterrupted():  # so that all parameters move, or none
            try:
                grad_enabled.set(False)
                autocast.set(None)
                changed, starts = self._build_step(skip)
            finally:
                restore()
        if ambient.trace.get() is not None:
            return  # a traced call runs as one plan, when it ends
        if starts:
            realize(*starts)
            starts.clear()  # or they could not be overwritten
        for tensor in (*changed, *others, *take_waiting()):
            roots[tensor._device].append((holder(tensor) if tensor._alias else tensor)._node)
        for device, nodes in roots.items():
            if losses := self._losses.get(device):
                nodes += losses
                losses.clear()
            realize_nodes(nodes, device)

    def _build_step(self, skip: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
        """Write the new parameters and state, and return all tensors that have to be computed.

        A first step also returns the values that it starts from. With those stored beforehand, it
        has the same plan and kernels as the later steps.
        """
        active = [
            (group, self._state_names(group), [p for p in group["params"] if p.grad is not None])
            for group in self.param_groups
        ]
        state, changed, starts, known = self.state, list[Tensor](), list[Tensor](), len(self.state)
        saved_state.prepare(state, [(names, params) for _, names, params in active])
        if len(state) > known and ambient.trace.get() is None:
            for _, names, params in active:
                written = (
                    x for p in params for x in (holder(p), *map(state[p].__getitem__, names))
                )
                starts += (Tensor(x._node, x._device) for x in written)
            starts += pending_starts()
        counts: dict[Tensor, Tensor] = {}
        for group, names, params in active:
            switches = frozenset(key for key in self._switches if group.is_set(key))
            numbers = self._numbers(group)
            batches: dict[tuple[Tensor | None, DType, Device], list[Tensor]] = defaultdict(list)
            for param in params:
                counter = state[param]["step"] if "step" in names else None
                wide = dtypes.accumulator(param._node.dtype.real)
                batches[counter, wide, param._device].append(param)
            for (counter, wide, device), batch in batches.items():
                shared = {key: scalar(value, wide, device) for key, value in numbers.items()}
                there = None if skip is None else skip.to_device(device)
                if counter is not None:
                    if counter not in counts:
                        count = counts[counter] = _next(counter)
                        write(counter, count if there is None else where(there, counter, count))
                        changed.append(counter)
                    shared["step"] = counts[counter]
                rule = Rule(self._update, switches, tuple(n for n in names if n != "step"), wide)
                changed += update_all(rule, batch, state, shared, there)
        return changed, starts

    def state_dict(self) -> dict[str, Any]:
        """A dict of "state" and "param_groups", laid out as PyTorch's, for `lm.save`.

        Parameters are named by their position. The tensors share the state's storage. A third key,
        "version", tells later releases what the positions mean.
        """
        return saved_state.export(self.param_groups, self.state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the settings and state of a `state_dict`. If it does not fit, none changes."""
        saved = migration.upgraded(self, state_dict)
        saved_state.load(self.param_groups, self.state, saved, self.defaults)

    def __setstate__(self, attributes: Any) -> None:
        migration.restore(self, attributes)
        migration.remember(self)

    def __repr__(self) -> str:
        groups = (
            ", ".join(
                f"{len(value)} parameters" if key == "params" else f"{key}={value}"
                for key, value in group.items()
            )
            for group in self.param_groups
        )
        return f"{type(self).__name__}({'; '.join(groups)})"

    # What an algorithm defines

    #: The settings that decide what the update computes, by being true or not zero.
    _switches: tuple[str, ...] = ()

    def _check(self, group: ParamGroup) -> None:
        """Raise ValueError for settings that make no sense."""

    def _state_names(self, group: ParamGroup) -> tuple[str, ...]:
        """The state of each parameter, which starts as zeros. "step" is the count of steps."""
        return ()

    def _numbers(self, group: ParamGroup) -> dict[str, float]:
        """What `_update` needs of the settings. The values reach kernels at run time."""
        raise NotImplementedError(f"{type(self).__name__} does not define step()")

    @classmethod
    def _update(cls, on: Collection[str], shared: Mapping[str, Tensor]) -> Update:
        """A pure function. `on` has the switches that are set; `shared`, the numbers and "step"."""
        raise NotImplementedError


def _next(counter: Tensor) -> Tensor:
    one = constant(1, counter.dtype, counter.device)
    return apply(Op.ELEMENTWISE, (counter, one), (), counter.dtype, "add")
