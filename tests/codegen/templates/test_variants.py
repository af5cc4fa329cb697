"""Tuning, or a driver that refuses a kernel, may pick any variant. So all must be right."""

import dataclasses
import functools

import numpy as np
import pytest

import lazyml as lm
from lazyml.codegen.lowering import lower
from lazyml.runtime.compiled import CompiledDevice
from lazyml.runtime.plan_cache import plan_cache
from lazyml.runtime.variants import named, variants
from tests.support.devices import variant

WORK = {
    "elementwise": lambda x: x.T * 2 + x.reshape(40, 48),
    "rows": lambda x: x - x.max(axis=1, keepdims=True),
    "columns": lambda x: x.sum(axis=0),
    "matrix by vector": lambda x: x @ x[0],
    "matrix by vectors": lambda x: x[:3] @ x.T,
    "vector by matrix": lambda x: x[:, 0] @ x,
    "matmul": lambda x: x @ x.T,
}
ARRAY = np.random.default_rng(0).integers(-9, 9, (48, 40)).astype(np.float32)


def only_kernel(result):
    (step,) = lm.schedule(result).plan.steps
    return step.kernel


@pytest.mark.parametrize("subgroup_size", [1, 8, 16, 32, 64])
@pytest.mark.parametrize("work", WORK)
def test_variants_can_be_built_for_any_vendors_subgroups(vulkan, work, subgroup_size):
    limits = dataclasses.replace(vulkan.capabilities, subgroup_size=subgroup_size, matrix_units=())
    kernel = only_kernel(WORK[work](lm.asarray(ARRAY)))
    programs = dict(variants(functools.partial(lower, kernel, limits, False)))
    assert len(set(map(vulkan.text_of, programs.values()))) > 1


@pytest.mark.slow
@pytest.mark.parametrize("work", WORK)
def test_every_variant_gives_the_exact_result(work, monkeypatch):
    # One handle serves them all, since NVIDIA's driver gives a process only some dozens.
    device = variant("vulkan", max_workgroup_size=256)
    kernel = only_kernel(WORK[work](lm.asarray(ARRAY, device=device)))
    for name, program in list(variants(functools.partial(device.lower, kernel, False, ()))):
        plan_cache.clear()
        CompiledDevice.__init__(device, device.info, device.capabilities)  # forgets its kernels
        monkeypatch.setattr(device.tuner, "chooser", lambda _, name=name: named(name))
        found = WORK[work](lm.asarray(ARRAY, device=device))
        assert found.tolist() == WORK[work](ARRAY).tolist(), name
        assert device._binaries.get(device.text_of(program)), f"{name} was not what ran"
