"""How many kernels an expression becomes on a GPU, and what lies between them."""

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.ir.capabilities import Capabilities

GPU = Capabilities(compute_units=64, subgroup_size=32)


def tensors(*shapes):
    return [lm.asarray(np.zeros(shape, np.float32)) for shape in shapes]


def schedule(*outputs):
    return lm.schedule(*outputs, capabilities=GPU)


def softmax(x, exp=lm.exp):
    weights = exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def add_and_normalise(x, residual, weight, bias):
    x = x + residual
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred * centred).mean(axis=-1, keepdims=True)
    return centred / (variance + 1e-5) ** 0.5 * weight + bias


def gelu(x):
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


ONE_KERNEL = {
    "chain": (
        lambda a, b, c: F.relu(a * b + c) * 2,
        lambda a, b, c: np.maximum(a * b + c, 0) * 2,
        [(256, 512)] * 3,
    ),
    "linear": (
        lambda x, w, b: F.gelu(x @ w.T + b, approximate="tanh"),
        lambda x, w, b: gelu(x @ w.T + b),
        [(128, 256), (192, 256), (192,)],
    ),
    "softmax": (softmax, lambda x: softmax(x, np.exp), [(64, 1000)]),
    "layer norm": (add_and_normalise, add_and_normalise, [(4, 32, 768)] * 2 + [(768,)] * 2),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_it_runs_as_one_kernel(device, rng, name):
    ours, numpys, shapes = ONE_KERNEL[name]
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    result = ours(*map(lm.asarray, arrays))
    assert len(schedule(result).kernels) == 1
    before = lm.stats().kernels_run
    found = result.numpy()
    assert lm.stats().kernels_run == before + 1
    np.testing.assert_allclose(found, numpys(*arrays), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: F.gelu(x @ w.T + b),
        lambda x, w, b: F.linear(x, w, b) + x,
        lambda x, w, b: F.layer_norm(x, (768,), b, b),
        lambda x, w, b: F.log_softmax(x * 2, -1),
        lambda x, w, b: x.argmax(-1),
        lambda x, w, b: x.var(-1),
        lambda x, w, b: lm.concat([x[::2], w.T], axis=0) * b,
    ],
)
def test_library_functions_fuse_like_handwritten_ones(function):
    assert len(schedule(function(*tensors((4096, 768), (768, 768), (768,)))).kernels) == 1


def test_the_residual_sum_is_a_second_output_of_the_norms_kernel():
    x, residual, weight = tensors((128, 768), (128, 768), (768,))
    total = x + residual
    (kernel,) = schedule(total, F.layer_norm(total, (768,), weight)).kernels
    assert kernel.shapes == [(128, 768)] * 2


def test_a_long_sum_has_two_stages():
    (x,) = tensors((1 << 22,))
    first, second = schedule((x * x).sum()).kernels
    assert "multiply" in first.operations and second.operations == ["sum"]


def test_a_deep_product_with_few_tiles_is_split_along_its_depth():
    a, b = tensors((64, 16384), (16384, 64))
    product, total = schedule(a @ b).kernels
    assert product.shapes[0][0] > 1 and total.operations == ["sum"]


@pytest.mark.parametrize(
    ("columns", "depth", "kernels"), [(1, 8192, 2), (1, 4096, 1), (2, 8192, 1)]
)
def test_a_tile_for_each_compute_unit_is_halved_only_if_very_deep(columns, depth, kernels):
    a, b = tensors((1024, depth), (depth, 1024 * columns))
    assert len(schedule(a @ b).kernels) == kernels


def test_independent_products_start_deepest_first():
    gradient, x, w = tensors((1024, 80), (1024, 96), (80, 96))
    plan = schedule(gradient.sum(1), gradient @ w, gradient.T @ x)
    assert [kernel.shapes for kernel in plan.kernels] == [[(80, 96)], [(1024, 96)], [(1024, 1)]]
    assert not any(step.barrier for step in plan.plan.steps)


def test_only_a_kernel_that_needs_another_waits_at_a_barrier():
    x, y, w = tensors((256, 256), (256, 256), (256, 256))
    steps = schedule((x @ w) @ (y @ w)).plan.steps
    assert [step.barrier for step in steps] == [False, False, True]


def test_a_refused_fusion_has_its_reason():
    x, w = tensors((256, 256), (256, 256))
    _, second = schedule((x @ w).sum(-1)).plan.steps
    assert "matmul" in second.refusals[0]


def test_temporaries_share_memory_by_lifetime():
    x, w = tensors((512, 512), (512, 512))
    for _ in range(20):
        x = F.relu(x @ w)
    assert sum(schedule(x).plan.allocations) <= 3 * 512 * 512 * 4


def test_asking_for_another_devices_plan_leaves_this_one_as_it_is(device):
    before = device.capabilities
    assert schedule(lm.ones(3) * 2).kernels[0].source
    assert device.capabilities is before


def written(x):
    x[0] = 7
    return x


STORED_ONCE = {
    "transpose": (lambda x, stored: stored(x.T), 1),
    "product": (lambda x, stored: stored(x @ x.T), 1),
    "reshaped": (lambda x, stored: stored(x.T + 1).reshape(-1), 1),
    "twice": (lambda x, stored: stored(stored(x.T).reshape(4, -1)), 1),
    "twice, then read": (lambda x, stored: stored(stored(x.T)) + 1, 2),
    "written to": (lambda x, stored: written(stored(x.T)), 2),
    "buffer": (lambda x, stored: stored(x), 1),
    "buffer, written to": (lambda x, stored: written(stored(x)), 2),
}


@pytest.mark.parametrize("name", STORED_ONCE)
def test_a_contiguous_value_is_stored_once(device, rng, name):
    function, kernels = STORED_ONCE[name]
    array = rng.integers(9, size=(12, 20)).astype(np.float32)
    x = lm.asarray(array)
    result = function(x, lm.contiguous)
    assert len(schedule(result).kernels) == kernels
    np.testing.assert_array_equal(result.numpy(), function(array, np.array))
    np.testing.assert_array_equal(x.numpy(), array)


@pytest.mark.parametrize("step", [1, -1])
def test_a_value_and_its_contiguous_form_do_not_share_storage(device, step):
    value = lm.arange(6) * 2
    stored = lm.contiguous(value)
    lm.realize(*[value, stored][::step])
    stored += 1
    assert stored.tolist() == [1, 3, 5, 7, 9, 11] and value.tolist() == [0, 2, 4, 6, 8, 10]


def test_independent_chains_do_not_all_run_abreast():
    def chain():
        (x,) = tensors((1, 1024))
        x = lm.broadcast_to(x, (4096, 1024))
        for _ in range(40):
            x = x @ weight
        return x.sum()

    (weight,) = tensors((1024, 1024))
    few, many = (sum(schedule(*(chain() for _ in range(n))).plan.allocations) for n in (30, 60))
    assert many <= 1.1 * few < 600 << 20


def test_a_sum_that_is_padded_to_be_split_does_not_store_its_terms():
    x, y = tensors((12_611, 64), (12_611, 64))
    assert sum(schedule((lm.exp(x) * y).sum(axis=0)).plan.allocations) < x.nbytes / 8
