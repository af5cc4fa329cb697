"""LAZYML_CHECK=1: runs a plan one kernel at a time, and compares each with NumPy.

NumPy starts from the very inputs that the device had, so the first kernel to differ is at fault.
"""

from __future__ import annotations

import dataclasses
import functools
import linecache
import warnings
from collections.abc import Sequence

import numpy as np

from lazyml.errors import CheckError
from lazyml.ir import dtypes
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.dtypes import Number
from lazyml.ir.node import Node, Op, source_line
from lazyml.runtime.device import Device, Executable
from lazyml.runtime.host_steps import buffer_at
from lazyml.runtime.memory import Buffer, lose
from lazyml.runtime.numpy.conversion import Array
from lazyml.runtime.numpy.interpreter import Interpreter
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.plan import Place, Plan, Step
from lazyml.schedule.reports.export import describe
from lazyml.schedule.scheduler import make_plan
from lazyml.schedule.snapshot import take_snapshot

_HOST = Capabilities(
    frozenset(dtypes.ALL), parallel=False, max_bindings=256, max_buffer_bytes=1 << 60
)
#: The error allowed, relative to a result's largest element, by the kernel's least precise float.
_TOLERANCES = {"bfloat16": 4e-2, "float16": 1e-2, "float32": 1e-3, "float64": 1e-9}
#: After these, a last-digit difference between two right answers can become a large one.
_STEP_FUNCTIONS = frozenset(
    {"less", "less_equal", "equal", "not_equal", "sign", "signbit", "cast"}
    | {"floor", "ceil", "trunc", "rint", "floor_divide", "remainder", "fmod"}
)
#: The share of the elements that may differ in a kernel that has one of those.
_ALLOWED_AT_STEPS = 1e-3


class CheckedPlan(Executable):
    """Runs each step of a plan by itself, and raises CheckError if NumPy disagrees with it."""

    def __init__(self, plan: Plan, device: Device) -> None:
        self._plan, self._device = plan, device
        self._executables = [
            device.prepare(dataclasses.replace(plan, steps=(step,)), specialise=False)
            for step in plan.steps
        ]

    def run(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> None:
        self._run(slots, scalars, timed=False)

    def run_timed(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> list[float]:
        return self._run(slots, scalars, timed=True)

    def _run(self, slots: Sequence[Buffer], scalars: Sequence[Number], timed: bool) -> list[float]:
        times: list[float] = []
        written: list[Place] = []
        try:
            for number, step in enumerate(self._plan.steps):
                kernel, executable = step.kernel, self._executables[number]
                inputs = self._fetch(kernel.inputs, step.reads, slots)
                written += step.writes
                if timed:
                    times += executable.run_timed(slots, scalars)
                else:
                    executable.run(slots, scalars)
                outputs = self._fetch(kernel.outputs, step.writes, slots)
                with np.errstate(all="ignore"):
                    self._check(number, step, inputs, [scalars[n] for n in step.scalars], outputs)
        except BaseException:
            lose(slots[place.slot] for place in written)
            raise
        return times

    def _fetch(
        self, nodes: Sequence[Node], places: Sequence[Place], slots: Sequence[Buffer]
    ) -> list[Array]:
        arrays = [np.empty(node.shape, node.dtype.storage.dtype) for node in nodes]
        for array, place in zip(arrays, places, strict=True):
            if array.size:
                self._device.download(buffer_at(place, slots), array.reshape(-1).view(np.uint8))
        return arrays

    def _check(
        self,
        number: int,
        step: Step,
        inputs: list[Array],
        scalars: list[Number],
        outputs: list[Array],
    ) -> None:
        kernel = step.kernel
        title = f"kernel {number} ({kernel.name}) on {self._device}"
        if any(node.op is Op.CUSTOM for node in kernel.nodes):
            return  # only its author knows what it should give
        reference = functools.partial(_reference, kernel, inputs, scalars)
        for node, found, wanted in zip(
            kernel.outputs, outputs, reference(kernel.outputs), strict=True
        ):
            whole = node.inputs[0] if node.op is Op.RESULT else node
            if whole.op is Op.ROUTINE and node.arg in whole.arg.arbitrary:
                continue
            wrong = _wrong_elements(kernel, inputs, found, wanted)
            if wrong.sum() > wrong.size * _ALLOWED_AT_STEPS * _has_steps(kernel):
                at = tuple(int(n) for n in np.argwhere(wrong)[0])
                raise CheckError(
                    f"{title} differs from NumPy in {wrong.sum():,} of the {wrong.size:,} elements "
                    f"of its {describe(node)}: at {list(at)} it gave {found[at]}, and NumPy "
                    f"{wanted[at]}. It was built from:\n{_quoted_lines(kernel)}"
                )
        if any(map(_has_nan, outputs)) and not any(map(_has_nan, (*inputs, np.array(scalars)))):
            candidates = (n for n in kernel.nodes if n.inputs and n.dtype.is_float)
            single = (n for n in candidates if n.op is Op.RESULT or n not in _tuples(kernel))
            culprit = next((n for n in single if _has_nan(reference([n])[0])), kernel.outputs[0])
            file, line = source_line(culprit.origin) or ("<unknown>", 0)
            message = f"{culprit.label} in {title} made a NaN from inputs that have none"
            warnings.warn_explicit(message, RuntimeWarning, file, line, registry=_warned)


#: Lets `warnings` show each message once.
_warned: dict[str | tuple[str, type[Warning], int], int] = {}


def _tuples(kernel: Kernel) -> list[Node]:
    """The nodes with several results."""
    return [node.inputs[0] for node in kernel.nodes if node.op is Op.RESULT]


def _reference(
    kernel: Kernel, inputs: Sequence[Array], scalars: Sequence[Number], wanted: Sequence[Node]
) -> list[Array]:
    """Compute some of a kernel's nodes with NumPy.

    They are planned again for the host, which decomposes the operations that NumPy lacks.
    """
    snapshot = take_snapshot(wanted)
    plan, nodes = make_plan(snapshot, _HOST), snapshot.nodes
    slots = [inputs[nodes[at].arg].reshape(-1).view(np.uint8).copy() for at in plan.inputs]
    slots += [np.empty(nbytes, np.uint8) for nbytes in plan.allocations]
    numbers = [scalars[nodes[at].arg] for at in plan.scalars]

    def array(node: Node, place: Place) -> Array:
        return np.ndarray(node.shape, node.dtype.storage.dtype, slots[place.slot], place.offset)

    for step in plan.steps:
        Interpreter().prepare(step.kernel)(
            list(map(array, step.kernel.inputs, step.reads)),
            [numbers[at] for at in step.scalars],
            list(map(array, step.kernel.outputs, step.writes)),
        )
    slot_of = {nodes[at]: slot for at, slot in plan.results}
    return [array(node, Place(slot_of[node], 0, 0)) for node in wanted]


def _is_float(array: Array) -> bool:
    return array.dtype.name in _TOLERANCES


def _has_nan(array: Array) -> bool:
    return _is_float(array) and bool(np.isnan(array).any())


def _has_steps(kernel: Kernel) -> bool:
    """Whether the kernel applies a discontinuous function, such as `floor`, to floats."""
    return any(
        node.op is Op.ELEMENTWISE
        and node.arg in _STEP_FUNCTIONS
        and node.inputs[0].dtype.is_float
        and not (node.arg == "cast" and node.dtype.is_float and not node.dtype.is_format)
        for node in kernel.nodes
    )


def _wrong_elements(kernel: Kernel, inputs: Sequence[Array], found: Array, wanted: Array) -> Array:
    if not _is_float(wanted):
        return np.asarray(found != wanted)
    tolerance = max(_TOLERANCES.get(node.dtype.name, 0) for node in kernel.nodes)
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    scale = np.abs(wanted).max(initial=0, where=np.isfinite(wanted))
    # Terms that cancel leave a rounding error of their own size. The median ignores masks.
    terms = [np.abs(x[np.isfinite(x)].astype(np.float64)) for x in inputs if _is_float(x)]
    scale = max([scale, *(np.median(x) / 100 for x in terms if x.size)])
    # Devices may flush numbers below float32's normal range to zero.
    close = np.isclose(found, wanted, rtol=0, atol=tolerance * scale + 2e-38, equal_nan=True)
    return np.asarray(~close)


def _quoted_lines(kernel: Kernel) -> str:
    places = dict.fromkeys(filter(None, (source_line(node.origin) for node in kernel.nodes)))
    return "\n".join(
        f'  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}'
        for file, line in places
    )
