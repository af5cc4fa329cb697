"""Weights that reach a device in pieces, and are repacked or converted there."""

import itertools
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lazyml as lm
from lazyml.io.stored import are_equal, to_tensor
from lazyml.ir.blocks import WIDE_FORMATS, as_format
from lazyml.tensor import filling
from tests.support.blocks import FORMATS, decoded, random_blocks
from tests.support.devices import EVERY_BACKEND, reopened, require, variant
from tests.support.gguf_files import write_gguf
from tests.support.processes import run_script

slow = pytest.mark.slow
FLOATS = [lm.float32, lm.float16, lm.bfloat16]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(filling, "PIECE_SIZES", (4096, 16384))


def check_repacking(device, rng, format, rows):
    length = 256 // as_format(format).block_size * as_format(format).block_bytes
    data = rng.integers(256, size=(rows, length), dtype=np.uint8)
    before = lm.stats().kernels_run
    w = lm.from_blocks(data, format, device=device)
    assert (lm.stats().kernels_run > before) == device.capabilities.parallel
    assert_array_equal(lm.to_blocks(w), data)


@pytest.mark.parametrize("format", [*FORMATS, *WIDE_FORMATS])
def test_the_host_repacks_every_format_in_pieces(small_pieces, rng, format):
    check_repacking(require("numpy"), rng, format, 2 * 64 + 16 + 3)


@pytest.mark.parametrize(
    "format",
    [f if f in ("Q4_K", "MXFP4") else pytest.param(f, marks=slow) for f in [*FORMATS, "Q5_F"]],
)
def test_a_gpu_repacks_every_format_itself(small_pieces, vulkan, rng, format):
    check_repacking(vulkan, rng, format, 2 * 16 + 3)


@slow
@pytest.mark.parametrize("backend", [*EVERY_BACKEND, "limited", "words only"])
def test_every_back_end_takes_pieces(small_pieces, rng, backend):
    is_variant = backend == "words only"
    device = variant("vulkan", narrow_storage=False) if is_variant else require(backend)
    check_repacking(device, rng, "Q3_K", 2 * 16 + 3)
    values = rng.normal(size=2 * 4096 + 3).astype(lm.bfloat16.dtype)
    assert_array_equal(to_tensor(values, device, lm.float16).numpy(), values.astype(np.float16))


def test_tensors_of_other_sizes_share_kernels_and_little_spare_memory(small_pieces, rng):
    vulkan = reopened("vulkan")  # what earlier tests have compiled does not count
    blocks = random_blocks(rng, "Q8_0", (4096 + 16, 256))
    lm.from_blocks(blocks[:80], "Q8_0", device=vulkan)
    before = lm.stats()
    lm.reset_peak_bytes()
    w = lm.from_blocks(blocks[:-1], "Q8_0", device=vulkan)
    assert lm.stats().kernels_compiled == before.kernels_compiled
    assert lm.stats().peak_bytes - before.bytes_in_use < 1.25 * w.nbytes
    assert_array_equal(lm.to_blocks(w), blocks[:-1])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy meets signalling NaNs
@pytest.mark.parametrize(("source", "target"), list(itertools.product(FLOATS, FLOATS)), ids=str)
def test_pieces_convert_as_a_whole_array_does(small_pieces, device, rng, source, target):
    values = np.frombuffer(rng.bytes(3 * 11_001 * source.itemsize), source.dtype).reshape(3, -1)
    found = to_tensor(values, device, target).numpy()
    expected = lm.asarray(values, target, device="numpy").numpy()
    compared = ~np.isnan(expected) | (source is target)  # a copy keeps even the bits of a NaN
    assert_array_equal(np.isnan(found), np.isnan(expected))
    assert found[compared].tobytes() == expected[compared].tobytes()


@pytest.mark.parametrize("dtype", ["?", "i1", ">i4", ">f4", "f8"])
def test_strided_arrays_of_other_dtypes_arrive_whole(small_pieces, device, rng, dtype):
    values = rng.integers(3, size=(71, 131)).astype(dtype).T
    assert_array_equal(to_tensor(values, device).numpy(), values)
    assert_array_equal(to_tensor(values, device, lm.float16).numpy(), values)


def test_a_captured_function_can_make_a_large_quantised_tensor(small_pieces, device, rng):
    data = random_blocks(rng, "Q8_0", (32, 256))
    scaled = lm.capture(lambda x: lm.from_blocks(data, "Q8_0") * x)
    for factor in (1.0, 2.0, 4.0, 8.0):
        assert_array_equal(scaled(lm.asarray([factor])).numpy(), decoded(data, "Q8_0") * factor)


def test_arrays_are_compared_in_every_piece(small_pieces):
    first, second = np.zeros((2, 3, 7001))
    assert are_equal(first, second) and not are_equal(first, second.reshape(-1))
    second[-1, -1] = 1
    assert not are_equal(first, second)


def test_changes_to_a_users_own_mapped_array_are_kept(small_pieces, tmp_path):
    np.zeros((256, 34), np.uint8).tofile(tmp_path / "blocks")
    data = np.memmap(tmp_path / "blocks", np.uint8, "c", shape=(256, 34))
    data[...] = 7
    assert (lm.to_blocks(lm.from_blocks(data, "Q8_0", device="numpy")) == 7).all()
    assert (data == 7).all()


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's count of mapped pages")
@pytest.mark.parametrize("name", ["blocks.gguf", "halves.gguf", "halves.safetensors"])
def test_a_load_holds_little_of_the_file_in_memory(tmp_path, name):
    """Half of the file is one tensor, and half is many that are too small for pieces."""
    path, arrays = tmp_path / name, {"large": np.ones((1 << 21, 34), np.uint8)}
    arrays |= {f"small{n}": arrays["large"][: 1 << 14] for n in range(128)}
    if name == "halves.safetensors":
        lm.save(path, {key: lm.asarray(x.view("f2"), device="numpy") for key, x in arrays.items()})
    else:
        kind = "Q8_0" if name == "blocks.gguf" else "F16"
        write_gguf(path, {key: (x, kind) for key, x in arrays.items()})
    output, _ = run_script(f"""
        from tools.vendor_checks.chips import CHIPS
        from tools.vendor_checks.unplugged import kernels_of, Unplugged

        def peak():
            return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])

        Unplugged._upload = lambda device, buffer, data: data.max()  # it reads, and keeps nothing
        before = peak()
        kernels_of(lambda: lm.load({str(path)!r}).values(), CHIPS["rdna2"].capabilities)
        print(peak() - before)
    """)
    assert 0 < int(output) < path.stat().st_size / 4
