import numpy as np
import pytest

import lazyml as lm
from tests.support.comparing import assert_same
from tests.support.devices import EVERY_BACKEND, require, variant
from tests.support.kernels import abstract, axpy, blocks, histogram, vectors

COMPILED = [name for name in EVERY_BACKEND if name not in ("numpy", "cpu")]
OPENCL_C = [name for name in EVERY_BACKEND if name in ("opencl", "cuda")]


@pytest.fixture(params=EVERY_BACKEND)
def device(request):
    with lm.default_device(require(request.param)) as chosen:
        yield chosen


def test_it_is_lazy_and_compiles_once_for_all_sizes_and_numbers(device):
    before = lm.stats().kernels_run
    x = lm.asarray(np.arange(1000.0), lm.float32)
    pending = axpy(2.0, x, x)
    assert lm.stats().kernels_run == before
    assert_same(pending, np.arange(1000, dtype=np.float32) * 3)
    compiled, shorter = lm.stats().kernels_compiled, lm.asarray(np.ones((7, 11)), lm.float32)
    assert_same(axpy(0.5, shorter, shorter), np.full((7, 11), 1.5, np.float32))
    assert lm.stats().kernels_compiled == compiled


def test_views_and_pending_work_reach_it_in_row_major_order(device):
    a = np.arange(12, dtype=np.float32).reshape(3, 4)
    x = lm.asarray(a)
    assert_same(axpy(2.0, x.T, (x + 1)[::-1].T) - 1, 2 * a.T + a[::-1].T)
    assert axpy(2.0, x[:0], x[:0]).numpy().shape == (0, 4)


@pytest.mark.parametrize("first", [0, 1])
def test_filled_outputs_come_from_one_run_whichever_is_read_first(device, first):
    values = np.arange(300, dtype=np.int32) ** 2
    expected = np.bincount(values % 5, minlength=5).astype(np.int32), 2 * values
    for _ in range(2):
        results = histogram(
            lm.asarray(values), shapes=[5, 300], grid=300, constants={"BINS": 5}, fill=0
        )
        assert_same(results[first], expected[first])
        assert "histogram" not in [kernel.name for kernel in lm.schedule(*results).kernels]
        assert_same(results[1 - first], expected[1 - first])


@pytest.mark.parametrize("backend", ["vulkan", *OPENCL_C])
def test_int64_serves_as_a_subscript_and_in_atomics(backend):
    values = lm.arange(7, device=require(backend))
    counts, doubled = histogram(values, shapes=[5, 7], grid=7, constants={"BINS": 5}, fill=0)
    assert counts.tolist() == [2, 2, 1, 1, 1] and doubled.tolist() == list(range(0, 14, 2))


@pytest.mark.parametrize("backend", OPENCL_C)
def test_opencl_c_gets_the_32_bits_that_it_declares(backend):
    with lm.default_device(require(backend)):
        assert_same(axpy(2.0, np.array([0.5, 2]), np.ones(2)), np.float32([2, 5]))
        _, doubled = histogram([2**31], shapes=[5, 1], grid=1, constants={"BINS": 1}, fill=0)
        with pytest.raises(IndexError):
            doubled.tolist()


def test_inputs_and_results_are_not_copied_again(device):
    x = lm.asarray(np.arange(6, dtype=np.float32).reshape(2, 3))
    turned = lm.contiguous(x.T)
    result = axpy(2.0, turned, turned)
    assert [kernel.name for kernel in lm.schedule(result).kernels] == ["copy", "axpy"]
    assert result.tolist() == [[0, 9], [3, 12], [6, 15]]
    values = lm.asarray([1, 6, 7], lm.int32)
    results = histogram(values, shapes=[5, 3], grid=3, constants={"BINS": 5}, fill=0)
    assert lm.schedule(*results).kernels[-1].name == "histogram"
    lm.realize(*results)
    assert [result.tolist() for result in results] == [[0, 2, 1, 0, 0], [2, 12, 14]]


def test_workgroups_share_memory_on_a_grid_of_three_dimensions(device):
    a = np.arange(96, dtype=np.float32).reshape(3, 4, 8)
    expected = a.reshape(3, 4, 2, 4).swapaxes(1, 3).reshape(a.shape)
    assert_same(blocks(lm.asarray(a), grid=(8, 4, 3), workgroup=(4, 4)), expected)


def test_it_has_a_gradient_and_is_captured(device):
    x = lm.asarray([1.0, 2.0], requires_grad=True)

    @lm.capture
    def step(a):
        x.grad = None
        axpy(a, x, x * x).sum().backward()
        return x.grad

    assert [step(float(a)).tolist() for a in range(4)] == [[a + 2, a + 4] for a in range(4)]


def test_it_is_drawn_and_shows_its_source(vulkan):
    plan = lm.schedule(axpy(2.0, lm.asarray([1.0]), lm.asarray([1.0])))
    assert plan.kernels[0].name == "axpy" and "gl_GlobalInvocationID" in plan.kernels[0].source
    assert "axpy" in plan.to_dot()


@pytest.mark.parametrize("backend", ["vulkan", "webgpu"])
def test_a_line_of_workgroups_may_be_longer_than_the_device_allows(backend):
    x = lm.asarray(np.arange(5000.0), lm.float32, device=variant(backend, max_workgroups=7))
    assert_same(axpy(1.0, x, x), np.arange(5000, dtype=np.float32) * 2)


@pytest.mark.parametrize("backend", COMPILED)
def test_a_compile_error_quotes_the_users_line(backend):
    broken = lm.custom_kernel(
        "broken",
        ["x"],
        ["y"],
        glsl="// a comment\nvoid main() {\n y[0] = missing;\n}",
        wgsl="// a comment\nfn main() {\n y[0] = missing;\n}",
        opencl="// a comment\nkernel void k(global float* y) {\n y[0] = missing;\n}",
    )
    with pytest.raises(lm.CompileError, match=r"line 3: y\[0\] = missing;"):
        broken(lm.ones(1, device=require(backend))).numpy()


@pytest.mark.parametrize("backend", COMPILED)
def test_a_kernel_cannot_write_to_its_inputs(backend):
    writer = lm.custom_kernel(
        "writer",
        ["x"],
        ["y"],
        glsl="void main() { x[0] = 1.0; }",
        wgsl="fn main() { x[0] = 1.0; }",
        opencl="kernel void k(global float* x) { x[0] = 1; }",
    )
    with pytest.raises(lm.CompileError):
        writer(lm.ones(1, device=require(backend))).numpy()


@pytest.mark.parametrize("backend", OPENCL_C)
def test_opencl_vectors_mean_the_same_on_cuda(backend):
    x = lm.asarray([[1.0, -2.0, 3.0, 4.0]], device=require(backend))
    assert vectors(x, grid=1).tolist() == [[33, 4, 1, 0]]


@pytest.mark.parametrize("backend", OPENCL_C)
@pytest.mark.parametrize(
    "dtype", [lm.float32, lm.float64, lm.fixed(16, 8), lm.posit(12, 1), lm.posit(32, 2)], ids=str
)
def test_one_source_serves_every_number_type(backend, dtype, rng):
    arrays = rng.normal(size=(2, 200)) * 3
    a, b = (lm.asarray(x, dtype, device="numpy") for x in arrays)
    length = lm.sqrt(a * a + 1.5)
    expected = lm.where(a < b, b / length, abs(b) - length)
    found = abstract(*(x.to_device(require(backend)) for x in (a, b)), constants={"T": dtype})
    assert found.dtype is dtype
    tolerance = 0 if dtype.is_format else 8 * np.finfo(dtype.dtype).eps
    np.testing.assert_allclose(found.numpy(), expected.numpy(), tolerance, tolerance)


def test_operators_on_a_format_do_not_add_bit_patterns():
    source = "kernel void k(global const T* x, global T* y) { y[0] = x[0] + x[0]; }"
    kernel = lm.custom_kernel("k", ["x"], ["y"], opencl=source)
    x = lm.ones(1, lm.posit(8, 0), device=require("opencl"))
    with pytest.raises(lm.CompileError):
        kernel(x, constants={"T": x.dtype}).numpy()
    with pytest.raises(TypeError, match="was given a tensor of posit"):
        kernel(x, constants={"T": lm.posit(8, 1)})


def test_wrong_calls_are_refused_at_their_line():
    x = lm.ones(4, device=require("opencl"))
    for call, error, message in [
        (lambda: axpy(x, x), TypeError, "takes 3 inputs"),
        (lambda: axpy(1.0, x, x.astype(lm.int32)), TypeError, "tensor of int32"),
        (lambda: axpy(1.0, x, x.to_device("numpy")), ValueError, "to_device"),
        (lambda: axpy(1.0, x, x, workgroup=3), ValueError, "multiple of workgroup"),
        (lambda: blocks(x), ValueError, "must give workgroup="),
        (lambda: vectors(x.to_device("numpy")), NotImplementedError, "numpy="),
        (lambda: vectors(x.detach().requires_grad_()).sum().backward(), RuntimeError, "gradient="),
    ]:
        with pytest.raises(error, match=message):
            call()
