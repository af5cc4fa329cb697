import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lazyml as lm
from tests.support.blocks import FORMATS, decoded, random_blocks
from tests.support.gguf_files import write_gguf


def test_every_type_loads_and_blocks_stay_blocks(tmp_path, rng):
    values = rng.normal(size=(2, 3))
    plain = {str(d): values.astype(d.dtype) for d in (lm.float32, lm.float16, lm.int32)}
    brain = values.astype(lm.bfloat16.dtype)
    blocks = {format: (random_blocks(rng, format, (2, 3, 256)), format) for format in FORMATS}
    tensors = plain | blocks | {"bfloat16": (brain.view(np.uint8), "BF16")}
    loaded = lm.load(write_gguf(tmp_path / "a.gguf", tensors, {"words": ["a", "é"], "n": [1, 2]}))
    assert list(loaded) == list(tensors)
    for name, array in (plain | {"bfloat16": brain}).items():
        assert loaded[name].dtype == array.dtype and (loaded[name].numpy() == array).all()
    for name, (data, format) in blocks.items():
        assert loaded[name].quantization == format
        assert_array_equal(loaded[name].numpy(), decoded(data, format))


def test_other_block_formats_are_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match=r"a\.gguf: 'w' is Q2_K"):
        lm.load(write_gguf(tmp_path / "a.gguf", {"w": (np.zeros((1, 84), np.uint8), "Q2_K")}))


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {"w": np.ones(16, np.float32)}, {"n": [1, 2, 3]})
    whole = path.read_bytes()
    for length in range(1, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"a\.gguf: it is truncated"):
            lm.load(path)


def header(tensors, settings):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, settings)


@pytest.mark.parametrize(
    "content",
    [
        header(1 << 60, 0),
        header(0, 1) + struct.pack("<Q", 1 << 50),
        header(0, 1) + struct.pack("<QsIIQ", 1, b"a", 9, 0, 1 << 40),
        header(1, 0) + struct.pack("<QsI", 1, b"w", 1 << 30),
        header(1, 0) + struct.pack("<QsIQQIQ", 1, b"w", 2, 1 << 32, 1 << 32, 0, 0),
    ],
    ids=["tensors", "string", "array", "rank", "shape"],
)
def test_absurd_claims_are_refused(tmp_path, content):
    (tmp_path / "a.gguf").write_bytes(content + bytes(64))
    with pytest.raises(ValueError, match=r"a\.gguf: .*claims"):
        lm.load(tmp_path / "a.gguf")
