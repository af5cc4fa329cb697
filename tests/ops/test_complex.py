"""Complex tensors: making them, moving them, and their sums and products."""

import json
import pickle

import numpy as np
import pytest
import safetensors

import lazyml as lm
from lazyml.ops.complex_numbers import as_pairs, complex_of, from_pairs
from lazyml.tensor import filling
from tests.support.comparing import assert_like_numpy, assert_same, each_dtype, needs
from tests.support.devices import without_doubles

COMPLEX = [lm.complex64, lm.complex128]


def gaussian_integers(rng, shape, dtype=lm.complex64, largest=3):
    """Small enough for sums and products to be exact in any order."""
    real, imag = rng.integers(-largest, largest + 1, (2, *shape))
    return np.asarray(real + 1j * imag).astype(dtype.dtype)


def written(m, x, key, value):
    x = m.copy(x)
    x[key] = value
    return x


def test_python_numbers_are_weak_and_exact():
    third = 1 / 3 + 2j / 3
    single, double = lm.ones(1), lm.ones(1, lm.float64)
    for made in (lm.asarray(third), lm.asarray([1, third]), lm.full(2, third), single * third):
        assert made.dtype is lm.complex64
    for made in (lm.arange(2) * 1j, lm.ones(1, lm.float16) * 1j, single * np.complex128(1j)):
        assert made.dtype is lm.complex64
    exact = [
        double * third,
        double * [third],
        lm.where(double < 0, double, third),
        lm.asarray([third], complex),
        lm.asarray([np.complex128(third)]),
        lm.astype([third], lm.complex128),
        lm.concat([lm.zeros(0, lm.complex128), [third]]),
        lm.linspace(third, 1, 1, dtype=lm.complex128),
        lm.zeros(1, lm.complex128) + [1 / 3] + 2j / 3,
    ]
    assert [x.tolist() for x in exact] == [[third]] * len(exact)
    assert lm.result_type(lm.complex64, lm.float64) is lm.complex128
    assert lm.result_type(lm.int64, lm.complex64) is lm.result_type(lm.int8, 1j) is lm.complex64
    assert lm.finfo(lm.complex64) == lm.finfo(lm.float32)


def test_another_number_needs_no_other_kernel(device):
    x = lm.asarray([1 + 2j, 3j])
    assert (x * (2 + 1j)).tolist() == [5j, -3 + 6j]
    before = lm.stats().kernels_compiled
    assert (x * 1j).tolist() == [-2 + 1j, -3]
    assert lm.stats().kernels_compiled == before


@each_dtype(COMPLEX)
def test_values_come_back(device, dtype):
    z = np.array([[1 + 2j, complex(-0.0, np.inf)]], dtype.dtype)
    x = lm.asarray(z)
    for copy in (
        x,
        pickle.loads(pickle.dumps(x)),
        lm.from_dlpack(z),
        x.T.T,
        from_pairs(as_pairs(x)),
    ):
        assert copy.numpy().tobytes() == z.tobytes()
    assert np.from_dlpack(x).tobytes() == z.tobytes()
    assert x[0, 0].item() == complex(x[0, 0]) == 1 + 2j
    assert repr(x[0, :1]) == f"Tensor([1.+2.j], dtype={dtype}, device={device})"


MOVES = [
    lambda m, x: (
        m.permute_dims(x, (2, 0, 1))[::-1, 1:] if m is lm else x.transpose(2, 0, 1)[::-1, 1:]
    ),
    lambda m, x: m.broadcast_to(x[:, :1], (2, 3, 4, 5)) * 1j,
    lambda m, x: x[[2, 0, 0], :, [1, 1, -1]],
    lambda m, x: (x * x)[:, [3, 0]],
    lambda m, x: m.concatenate([x, x[:, :1] + 1, m.real(x)], 1),
    lambda m, x: m.stack([x[..., 0], x[..., 1]], -1),
    lambda m, x: m.stack([m.imag(x), m.real(x)], -1),
    lambda m, x: m.pad(x, 1, constant_values=2j),
    lambda m, x: m.where(m.real(x) > 0, x, 1j),
    lambda m, x: written(m, x, (1, slice(1, 3)), 5 - 1j),
    lambda m, x: written(m, x, ([0, 2, 0], [1, 1, 1]), x[:, 0] * 2),
    lambda m, x: written(m, x, m.imag(x) > 0, 7),
]
SUMS = [
    lambda m, x: m.sum(x * m.conj(x[0]), (0, 2)),
    lambda m, x: m.prod(x, 2),
    lambda m, x: m.cumsum(x, 1),
    lambda m, x: m.cumprod(x, 2),
    lambda m, x: x @ m.swapaxes(x, 1, 2),
    lambda m, x: x[0, :1] @ x[1].T,
]
OTHERS = [
    lambda m, x: x[:0] * 2,
    lambda m, x: m.prod(x[:0], 0),
    lambda m, x: m.prod(x[:0], 1),
    lambda m, x: m.prod(x[:2, :3], (0, 1), keepdims=True),
    lambda m, x: m.cumprod(x[:0], 1),
    lambda m, x: x[:, :, :0] @ x[0].T[:0],
    lambda m, x: x[:, :0] @ x[0].T,
    lambda m, x: m.mean(x, 1),
    lambda m, x: m.var(x, 1),
    lambda m, x: m.any(x, 1),
    lambda m, x: m.vdot(x, x[::-1]),
    lambda m, x: m.einsum("abc,dbc->da", x, x),
    lambda m, x: m.einsum("aab->b", x[:, :3]),
    lambda m, x: m.kron(x[0], x[1]),
    lambda m, x: m.tril(x),
    lambda m, x: m.roll(x, 2, 2),
    lambda m, x: m.diff(x),
    lambda m, x: m.count_nonzero(x, 1),
    lambda m, x: x[x != 0],
    lambda m, x: m.eye(3, dtype=x.dtype),
    lambda m, x: m.ones_like(x),
    lambda m, x: x.astype(np.complex128).astype(np.complex64),
    lambda m, x: m.isclose(x, x[0]),
]


@each_dtype(COMPLEX)
def test_operations_agree_with_numpy(rng, dtype):
    assert_like_numpy(MOVES + SUMS + OTHERS, gaussian_integers(rng, (3, 4, 5), dtype))


def test_moves_and_sums_in_kernels(device, rng):
    assert_like_numpy(MOVES[::2] + SUMS[::2], gaussian_integers(rng, (3, 4, 5)))


@pytest.mark.slow
def test_all_in_kernels_of_doubles(device, rng):
    needs(device, lm.float64)
    assert_like_numpy(MOVES + SUMS, gaussian_integers(rng, (3, 4, 5), lm.complex128))


@pytest.mark.parametrize("length", [1, 2, 3, 6, 7, 8, 37, 1000])
def test_products_of_any_length(rng, length):
    z = np.array([1, 1j, -1, -1j], np.complex64)[rng.integers(0, 4, (length, 2))]
    assert_same(lm.prod(z, 0), z.prod(0))
    assert_same(lm.cumprod(z, 0), z.cumprod(0))


@pytest.mark.parametrize(
    "shapes",
    [
        ((7, 3), (3, 2)),
        ((2, 9), (9, 5)),
        ((9,), (9, 4)),
        ((2, 1, 2, 6), (3, 6, 5)),
        ((4, 3), (2, 3, 1)),
    ],
)
def test_matrix_products_of_either_operand_and_of_real_ones(rng, shapes):
    cases = [
        lambda m, a, b: a @ b,
        lambda m, a, b: m.real(a) @ b,
        lambda m, a, b: m.conj(a) @ m.imag(b),
        lambda m, a, b: a @ m.broadcast_to(b[..., :1], b.shape),
    ]
    assert_like_numpy(cases, *(gaussian_integers(rng, shape) for shape in shapes))


def test_a_device_without_doubles_only_moves_complex128():
    z = np.array([1 / 3 + 1e300j, 0, 2j])
    with lm.default_device(without_doubles("numpy", True)):
        x = lm.asarray(z)
        assert_same(lm.where(x == 0, 5j, x[::-1]), np.where(z == 0, 5j, z[::-1]))
        assert_same(x[1:].astype(lm.complex64) * 2, np.complex64([0, 4j]))
        for work in (lm.abs, lm.exp, lm.sum, lm.conj):
            with pytest.raises(TypeError, match="needs float64"):
                work(x)


def test_convolutions(rng):
    x, w = gaussian_integers(rng, (9,)), gaussian_integers(rng, (3,))
    result = lm.nn.functional.conv1d(lm.asarray(x[None, None]), lm.asarray(w[None, None, ::-1]))
    assert_same(result[0, 0], np.convolve(x, w, "valid"))


def test_arithmetic_is_one_kernel_and_is_checked(device, rng, monkeypatch):
    monkeypatch.setenv("LAZYML_CHECK", "1")
    arrays = [gaussian_integers(rng, (6, 10)) for _ in range(3)]

    def chain(a, b, c):
        return (a * b * c + a) * b[0] - 2j

    result = chain(*map(lm.asarray, arrays))
    assert len(lm.schedule(result).kernels) == 1
    assert_same(result, chain(*arrays))


def test_the_parts_of_a_sum_share_one_pass(vulkan):
    z = lm.ones((64, 64), lm.complex64).realize()
    total = (z * z).sum(1)
    assert sum("sum" in kernel.operations for kernel in lm.schedule(total).kernels) == 1


def test_profiles_and_drawings_show_the_work(tmp_path):
    z = lm.asarray([[1j, 2], [3, 4j]])
    result = lm.exp(z * 0.5j) @ z
    lm.visualize(result, path=tmp_path / "plan.html")
    assert "exp(z * 0.5j)" in (tmp_path / "plan.html").read_text(encoding="utf-8")
    with lm.profile() as profile:
        result.realize()
    assert "matmul" in str(profile)


def test_a_captured_function_takes_any_complex_number():
    def step(x, rate, angle):
        return x * rate + lm.conj(rate) * (1j * angle) + rate.imag

    x, captured = lm.asarray([1 + 2j, 3j]), lm.capture(step)
    for n in range(8):
        assert (
            captured(x, complex(n, 1 - n), n / 2).tolist()
            == step(x, complex(n, 1 - n), n / 2).tolist()
        )
    assert captured.replay_count >= 4


def test_saving_and_loading(tmp_path):
    z = np.array([[1 + 2j, complex(-0.0, np.inf), 1 / 3]])
    x = lm.asarray(z, lm.complex64)
    tree = {"x": x, "tied": x, "double": lm.asarray(z).T, "one": x[0, 0], "none": x[:0]}
    plain = {"array": z.T, "number": z[0, 0].astype(np.complex64), "python": complex(-0.0, np.inf)}
    lm.save(tmp_path / "tree.safetensors", tree | plain)
    np.savez(tmp_path / "arrays.npz", z=z)
    loaded = lm.load(tmp_path / "tree.safetensors")
    for name, tensor in tree.items():
        assert_same(loaded[name], tensor.numpy())
    assert repr([loaded[name] for name in plain]) == repr(list(plain.values()))
    assert_same(lm.load(tmp_path / "arrays.npz")["z"], z)


def test_other_writers_complex_arrays_load_in_pieces(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(filling, "PIECE_SIZES", (8, 16))
    z = gaussian_integers(rng, (5, 9))
    header = {"z": {"dtype": "C64", "shape": z.shape, "data_offsets": [0, z.nbytes]}}
    text = json.dumps(header).encode().ljust(128)
    (tmp_path / "z.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + z.tobytes())
    if np.lib.NumpyVersion(safetensors.__version__) < "0.7.0":
        pytest.skip("this safetensors has no C64")
    assert_same(lm.load(tmp_path / "z.safetensors")["z"], z)


def test_pairs_and_parts_take_no_copies():
    z, w = lm.ones((8, 8), lm.complex64).realize(), lm.ones((16, 4)).realize()
    result = from_pairs((as_pairs(z).reshape(8, 16) @ w).reshape(8, 2, 2))
    assert len(lm.schedule(result).kernels) == 1
    assert_same(complex_of(-0.0, lm.asarray([np.inf])), np.complex64([complex(-0.0, np.inf)]))


@pytest.mark.parametrize(
    "work",
    [
        *(lm.floor, lm.erf, lm.signbit, lm.max, lm.argmin, lm.bitwise_invert, float, int),
        lambda x: x < 1,
        lambda x: lm.real(x) >= 1j,
        lambda x: x % 2,
        lambda x: lm.maximum(x, x),
        lambda x: lm.clip(x, 0, 1),
        lambda x: lm.logaddexp(x, x),
        lambda x: x.astype(lm.float32),
        lambda x: lm.asarray([1j], lm.float32),
        lambda x: lm.asarray(np.array([1j]), lm.int32),
        lambda x: lm.full(2, 1j, lm.float32),
        lambda x: written(lm, lm.ones(1), 0, 1j),
        lambda x: written(lm, lm.ones(1), slice(None), x),
        lambda x: lm.ones(1).__imul__(x),
        lambda x: lm.mean(x, dtype=lm.float32),
        lambda x: lm.nn.functional.softmax(x, -1),
        lambda x: lm.nn.functional.relu(x),
    ],
)
def test_what_needs_real_numbers_refuses_at_once(work):
    with pytest.raises(TypeError, match="complex"):
        work(lm.asarray([1j]))
