"""Runs the workloads of `tools/vendors` on the software driver, as each chip would build them.

Each is planned at its real size, to learn the variants that the chip chooses. It then runs with
those variants on a smaller shape, and is compared with the NumPy back end.
"""

import contextlib
import dataclasses
import fnmatch
import functools
import math
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np

import lazyml as lm
from lazyml.codegen.lowering import lower
from lazyml.runtime.lru import LruCache
from lazyml.runtime.vulkan.device import VulkanDevice
from lazyml.schedule.rewrites import alignment
from tests.support.blocks import random_blocks
from tests.support.subgroups import narrowed
from tools.vendor_checks import workloads
from tools.vendor_checks.chips import CHIPS
from tools.vendor_checks.unplugged import kernels_of

#: The error allowed, over the largest value expected: a few roundings of the dtype.
_TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 3e-3, "bfloat16": 2.4e-2}


def _cut(size, least=256):
    """A smaller size that is as ragged as before."""
    return min(size, least + size % (least // 4))


def _fewer(count, axis=0):
    """Cuts the number of a large matrix's lines, and leaves their length."""

    def smaller(shape):
        is_large = len(shape) == 2 and shape[0] > 8 and math.prod(shape) >= 1 << 21
        return tuple(count if is_large and at == axis else n for at, n in enumerate(shape))

    return smaller


def _fewer_heads(shape):
    """Keys that have fewer heads than their queries still do."""
    _, heads, *sizes = shape
    return (1, {16: 2, 4: 1}.get(heads, heads), *map(_cut, sizes))


def _smaller_images(shape):
    """They keep enough pixels for the weights' gradient to be summed in pieces."""
    first, channels, *pixels = shape
    is_weight = pixels[0] <= 7
    return (_cut(first, 16) if is_weight else 3, _cut(channels, 16), *(_cut(n, 48) for n in pixels))


class _Smaller(NamedTuple):
    shape: Callable = tuple
    #: Whether it is planned for the chip's compute units, so that it is split up as at the real
    #: size. Otherwise it is planned for one, which a small shape fills as the real one does all.
    splits: bool = False


#: The first pattern that a workload's name matches says how its operands shrink. A result's
#: gradient is an operand too, so a shape that has shrunk must stay as it is.
_SMALLER = {
    "*matmul-*": _Smaller(lambda shape: tuple(map(_cut, shape))),
    "*attention-*": _Smaller(_fewer_heads),
    "*decode-*": _Smaller(splits=True),
    "conv-depthwise-*": _Smaller(lambda shape: (3, *shape[1:]) if shape[1] > 1 else shape, True),
    "conv-*": _Smaller(_smaller_images, splits=True),
    "cross-entropy-*": _Smaller(lambda shape: shape and (16, *shape[1:])),
    "layer-norm-16384-*": _Smaller(_fewer(64)),
    "*layer-norm-*": _Smaller(_fewer(576), splits=True),
    "matvec-norm-*": _Smaller(splits=True),
    "generic-matvec-*": _Smaller(splits=True),
    "matvec*-nn-*": _Smaller(_fewer(64, axis=1)),
    "sum-columns-*": _Smaller(_fewer(64, axis=1)),
    "fft-columns-*": _Smaller(_fewer(9, axis=1)),
    "fft-*": _Smaller(_fewer(5)),
    "*": _Smaller(_fewer(64)),
}


class _ChosenError(Exception):
    """Ends a lowering as soon as its variant is known."""


def _role(kernel, variant):
    """What a kernel of the real plan has in common with its counterpart in the smaller one."""
    leader = kernel.leader
    return leader and (leader.op, getattr(leader.arg, "computes", None), type(variant).__module__)


def _chosen(work, capabilities, generic):
    """The variants of a workload's kernels at its real size, in order, by their roles."""

    def stop(default, others):
        raise _ChosenError(default)

    chosen = defaultdict(deque)
    for kernel in {x.signature: x for x in kernels_of(work, capabilities)}.values():
        try:
            lower(kernel, capabilities, generic, stop)
        except _ChosenError as error:
            chosen[_role(kernel, *error.args)].extend(error.args)
    return chosen


class _Impostor(VulkanDevice):
    """The software driver in the role of one chip after another. They share equal binaries."""

    def __init__(self, physical):
        super().__init__(physical)
        self._subgroup_size = self.capabilities.subgroup_size

    def become(self, capabilities, variants, generic):
        self.capabilities, self.variants, self._generic = capabilities, variants, generic
        self._exact = LruCache(1000)
        lm.empty_cache()

    def lower(self, kernel, generic=False, aliases=(), chooser=None):
        def choose(default, others):
            waiting = self.variants[_role(kernel, default)]
            return waiting.popleft() if waiting else default

        program = lower(kernel, self.capabilities, self._generic, choose)
        return narrowed(program, self.capabilities, self._subgroup_size)

    def allocate(self, nbytes):
        """Or what an earlier chip left there could pass for a result that this one never wrote."""
        buffer = super().allocate(nbytes)
        self.upload(buffer, np.full(nbytes, 0xFF, np.uint8))
        return buffer


@contextlib.contextmanager
def _random_operands(smaller):
    """Give the workloads random operands, of smaller shapes. Yields a function that runs one."""
    arrays, counter = {}, [0]

    def once(make):
        counter[0] += 1
        if counter[0] not in arrays:
            arrays[counter[0]] = make(np.random.default_rng(counter[0]))
        return arrays[counter[0]]

    def given(dtype, *shape):
        def make(rng):
            if dtype.is_float:
                return rng.standard_normal(smaller(shape), np.float32).astype(dtype.dtype)
            return rng.integers(0, 100, smaller(shape)).astype(dtype.dtype)

        return lm.asarray(once(make), requires_grad=dtype.is_float)

    def weight(dtype, format, lines=4096):
        if format is None:
            return given(dtype, lines, 4096) / 64
        blocks = once(lambda rng: random_blocks(rng, format.name, smaller((lines, 4096)), 1e-4))
        return lm.from_blocks(blocks, format.name, dtype)

    def run(work, device):
        counter[0] = 0
        lm.random.seed(0)
        with (
            lm.default_device(device),
            mock.patch.multiple(workloads, _given=given, _weight=weight),
        ):
            results = list(work())
        with mock.patch.object(alignment, "_MIN_MATRIX", 64 * 4096):  # as `_fewer` leaves a matrix
            lm.realize(*results)
        return [result.numpy() for result in results]

    yield run


def _differences(found, wanted):
    for number, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        if tolerance := _TOLERANCES.get(theirs.dtype.name):
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            assert np.isfinite(theirs).all() and theirs.any()
            wrong = ~(np.abs(ours - theirs) <= tolerance * np.abs(theirs).max())
        else:
            wrong = ours != theirs
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            yield (
                f"result {number} is wrong in {wrong.sum()} of {wrong.size} elements: "
                f"{ours[at]} for {theirs[at]} at {at}"
            )


@functools.cache
def _impostor():
    return _Impostor(lm.get_device("vulkan").physical)


def faults(name, chips):
    """What goes wrong in a workload, with the chip on which it does."""
    work, dtype, generic = workloads.WORKLOADS[name]
    smaller = next(cut for pattern, cut in _SMALLER.items() if fnmatch.fnmatch(name, pattern))
    device = _impostor()
    with _random_operands(smaller.shape) as run:
        wanted = run(work, "numpy")
        for chip in chips:
            capabilities = CHIPS[chip].capabilities
            if dtype not in capabilities.dtypes:
                continue
            variants = _chosen(work, capabilities, generic)
            if not smaller.splits:
                capabilities = dataclasses.replace(capabilities, compute_units=1)
            device.become(capabilities, variants, generic)
            for difference in _differences(run(work, device), wanted):
                yield f"{name} on {chip}: {difference}"
            if unused := [left for role, left in variants.items() if role and left]:
                yield f"{name} on {chip}: the smaller shapes have no kernel for {unused}"
