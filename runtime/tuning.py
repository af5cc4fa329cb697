"""LAZYML_TUNE=1: times the variants that a template offers, and remembers the fastest.

Winners are kept by device and driver, for kernels that fuse the same operations at about the same
sizes. Later runs use them whether or not the variable is set.
"""

from __future__ import annotations

import hashlib
import json
import statistics
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from lazyml.codegen.kernel_builder import Chooser, take_default
from lazyml.ir.dtypes import Number
from lazyml.ir.node import Node, Op
from lazyml.runtime import disk_cache, settings
from lazyml.runtime.device import Device, Executable
from lazyml.runtime.dispatch import Dispatch
from lazyml.runtime.progress import with_progress
from lazyml.runtime.variants import named
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.plan import Place, Plan, Step

Array = np.ndarray[Any, Any]
_Record = Callable[[Plan, Sequence[Dispatch]], Executable]

#: A variant must beat the default by more than timings vary.
_MARGIN = 0.97
_REPEATS = 7
#: A GPU idles at a low clock.
_WARM_UP_SECONDS = 0.1
#: Variants add in different orders, so results may differ by this share of the largest one. The key
#: is the bytes of the kernel's narrowest float.
_TOLERANCES = {2: 2e-2, 4: 1e-3, 8: 1e-9}
#: The share of results that may fall on the other side of a comparison or a rounding step.
_OUTLIERS = 1e-5
#: Sample inputs repeat with this period, a prime, so that no tile lines up with it.
_PERIOD = 65537


class Tuner:
    """Finds and remembers the fastest variant of each kernel on one device."""

    def __init__(
        self,
        device: Device,
        driver: Hashable,
        build_variants: Callable[[Kernel], dict[str, Dispatch]],
        record: _Record,
    ) -> None:
        """`driver` names the version that results hold for. The functions are the device's own."""
        self._device, self._build_variants, self._record = device, build_variants, record
        self._key = ("tuning", device.info.backend, device.info.model, driver)
        self._winners = self._stored()

    def _stored(self) -> dict[str, str]:
        return dict(json.loads(disk_cache.read(*self._key) or "{}"))

    def winner(self, kernel: Kernel) -> str | None:
        """The name of the kernel's fastest variant, if that is known."""
        return self._winners.get(_bucket(kernel)) if self._winners else None

    def chooser(self, kernel: Kernel) -> Chooser:
        """A chooser that picks the kernel's stored winner, or else the default variant."""
        return named(winner) if (winner := self.winner(kernel)) else take_default

    def tune(self, kernels: Iterable[Kernel]) -> None:
        """Find a winner for each of the kernels that has none."""
        kernels = filter(_can_repeat, kernels)
        new = {b: kernel for kernel in kernels if (b := _bucket(kernel)) not in self._winners}
        self._device.synchronize()
        self._device.faults.collect()  # the program's own, to be kept apart from the samples'
        for bucket, kernel in with_progress(new.items(), len(new), "tuning kernels"):
            dispatches = self._build_variants(kernel)
            if len(dispatches) > 1:
                winner = self._fastest(kernel, dispatches)
                # Read again, to keep what other processes have found meanwhile.
                self._winners = {**self._winners, **self._stored(), bucket: winner}
                disk_cache.write(json.dumps(self._winners).encode(), *self._key)

    def _fastest(self, kernel: Kernel, dispatches: dict[str, Dispatch]) -> str:
        """The name of the fastest variant whose result agrees with the default's."""
        bench = _Bench(self._device, self._record, kernel)
        (default, first), *others = dispatches.items()
        times = {default: bench.time(first, _WARM_UP_SECONDS)}
        expected = bench.results()
        for name, dispatch in others:
            seconds = bench.time(dispatch, 0)
            if all(_agree(kernel, *pair) for pair in zip(bench.results(), expected, strict=True)):
                times[name] = seconds
            else:
                message = f"{name} of {kernel.name} gave another result than {default}: not used"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        self._device.synchronize()
        self._device.clear_faults()
        winner = min(times, key=lambda name: times[name] * (_MARGIN if name == default else 1))
        shapes = " ".join(str(list(node.shape)) for node in kernel.inputs)
        settings.debug(1, f"tuned {kernel.name} {shapes}: {winner}")
        for name in sorted(times, key=times.__getitem__):
            remark = " (the default)" * (name == default)
            settings.debug(1, f"{times[name] * 1e6:10.1f} us  {name}{remark}")
        return winner


def _can_repeat(kernel: Kernel) -> bool:
    """Whether the kernel can be timed repeatedly. Updates and scatters change their input."""
    return kernel.leader is None or kernel.leader.op not in (Op.UPDATE, Op.SCATTER)


def _bucket(kernel: Kernel) -> str:
    """A key that is equal for kernels of one family at about the same sizes.

    Each extent is rounded up to a power of two.
    """
    arguments = (*kernel.inputs, *kernel.outputs)
    sizes = [[(extent - 1).bit_length() for extent in node.shape] for node in arguments]
    return hashlib.sha256(repr((kernel.family, sizes)).encode()).hexdigest()[:20]


class _Bench:
    """Runs one kernel on sample data, in buffers of its own."""

    def __init__(self, device: Device, record: _Record, kernel: Kernel) -> None:
        self._device, self._record, self._kernel = device, record, kernel
        arguments, count = (*kernel.inputs, *kernel.outputs), len(kernel.inputs)
        self._slots = [device.allocate(node.nbytes) for node in arguments]
        generator = np.random.default_rng(0)
        for node, slot in zip(kernel.inputs, self._slots, strict=False):
            device.upload(slot, _sample(kernel, node, generator).view(np.uint8))
        self._scalars: list[Number] = [
            0.5 if node.dtype.is_float else int(not _indexes(kernel)) for node in kernel.scalars
        ]
        places = tuple(Place(at, 0, node.nbytes) for at, node in enumerate(arguments))
        numbers = tuple(range(len(kernel.scalars)))
        step = Step(kernel, places[:count], places[count:], numbers, True, (None,) * count, {})
        self._plan = Plan(
            (step,) * _REPEATS,
            inputs=tuple(range(count)),
            scalars=numbers,
            scalar_dtypes=tuple(node.dtype for node in kernel.scalars),
            allocations=tuple(node.nbytes for node in kernel.outputs),
            results=(),
            overwritten=(),
            dropped=(),
        )

    def time(self, dispatch: Dispatch, warm_up: float) -> float:
        # What the last variant wrote must not pass for this one's result.
        for node, slot in zip(self._kernel.outputs, self._outputs, strict=True):
            self._device.upload(slot, np.full(node.nbytes, 0x55, np.uint8))
        executable = self._record(self._plan, [dispatch] * _REPEATS)
        until = time.perf_counter() + warm_up
        while True:
            times = executable.run_timed(self._slots, self._scalars)
            if time.perf_counter() >= until:
                return statistics.median(times)

    @property
    def _outputs(self) -> list[Any]:
        return self._slots[len(self._kernel.inputs) :]

    def results(self) -> list[Array]:
        arrays = [np.empty(node.size, node.dtype.dtype) for node in self._kernel.outputs]
        for array, slot in zip(arrays, self._outputs, strict=True):
            self._device.download(slot, array.view(np.uint8))
        return arrays


def _indexes(kernel: Kernel) -> bool:
    """Whether the kernel may use integer arguments as indices. Then only 0 is sure to be valid."""
    return any(
        node.op is Op.GATHER
        or node.label == "check_index"
        or (node.op is Op.VIEW and len(node.inputs) > 1)
        or (node.op is Op.MATMUL and len(node.inputs) > 2)
        for node in kernel.nodes
    )


def _sample(kernel: Kernel, node: Node, generator: np.random.Generator) -> Array:
    count = min(node.size, _PERIOD)
    values: Array
    if node.dtype.is_float:
        values = generator.standard_normal(count)
    elif any(user.op is Op.DEQUANTIZE and node in user.inputs for user in kernel.nodes):
        values = generator.integers(1 << 32, size=count) & 0x2FFF2FFF  # scales stay finite
    else:
        values = generator.integers(1 if _indexes(kernel) else 4, size=count)
    return np.resize(values.astype(node.dtype.dtype), node.size)


def _agree(kernel: Kernel, found: Array, expected: Array) -> bool:
    differs = (found.view(np.uint8) != expected.view(np.uint8)).any()
    floats = [node.dtype.itemsize for node in kernel.nodes if node.dtype.is_float]
    if not differs or not floats:
        return not differs
    wide = np.promote_types(np.float32, f"f{max(found.itemsize, 4)}")
    found, expected = found.astype(wide), expected.astype(wide)
    scale = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    close = np.isclose(found, expected, 0, _TOLERANCES[min(floats)] * scale, equal_nan=True)
    return bool(close.size - np.count_nonzero(close) <= _OUTLIERS * close.size)
