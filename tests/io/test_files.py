import errno
import json
import os
import pickle
import signal
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import lazyml as lm
from lazyml.ir import dtypes
from tests.support.processes import run_script

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals, modes and links")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my wéights.safetensors"


def refusal(path):
    with pytest.raises(ValueError) as caught:
        lm.load(path)
    assert str(path) in str(caught.value)
    return str(caught.value).replace(str(path), "")


def write_header(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_every_dtype_keeps_its_bits(device, path, rng):
    arrays = {
        f"{dtype}{shape}": rng.uniform(0, 100, shape).astype(dtype.dtype)
        for dtype in dtypes.ALL
        if dtype in device.capabilities.dtypes
        for shape in ((3, 5), (0, 2))
    }
    lm.save(path, {name: lm.asarray(array, array.dtype) for name, array in arrays.items()})
    loaded = lm.load(path)
    assert list(loaded) == list(arrays)
    for name, array in arrays.items():
        assert loaded[name].device is device
        assert (loaded[name].dtype, loaded[name].shape) == (array.dtype, array.shape)
        assert loaded[name].numpy().tobytes() == array.tobytes()


plain_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers() | st.tuples(st.integers()), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(plain_values)
def test_plain_values_keep_their_types(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "plain.safetensors"
    lm.save(path, tree)
    assert repr(lm.load(path)) == repr(tree)


def test_a_checkpoint_keeps_its_structure(path):
    x = lm.arange(6.0).reshape(2, 3)
    strided = np.arange(12, dtype=">f8").reshape(3, 4).T
    tree = {
        "state": {0: {"step": lm.asarray(7), "average": x.T * 2}},
        "groups": [{"betas": (0.9, 0.999), "dtype": lm.bfloat16}],
        "host": strided,
        "best": np.float32(0.1),
    }
    lm.save(path, tree)
    loaded = lm.load(path)
    assert loaded["state"][0]["step"].shape == () and loaded["state"][0]["step"].item() == 7
    assert loaded["state"][0]["average"].tolist() == [[0, 6], [2, 8], [4, 10]]
    assert loaded["groups"] == tree["groups"]
    assert loaded["host"].dtype == np.float64 and np.array_equal(loaded["host"], strided)
    assert type(loaded["best"]) is np.float32 and loaded["best"] == tree["best"]


def test_paths_that_spell_one_name_stay_apart(path):
    one, two, three, four = (lm.full(2, n) for n in (1, 2, 3, 4))
    lm.save(path, {"a.b": one, "a": {"b": two}, "__metadata__": three, "\udc80": four})
    loaded = lm.load(path)
    found = [loaded["a.b"], loaded["a"]["b"], loaded["__metadata__"], loaded["\udc80"]]
    assert [x.tolist() for x in found] == [[1, 1], [2, 2], [3, 3], [4, 4]]


def test_tied_tensors_are_stored_once_and_load_without_sharing_writes(path):
    weight = lm.asarray(np.ones(1000, np.float32))
    lm.save(path, {"a": weight, "b": weight})
    assert path.stat().st_size < 5000
    loaded = lm.load(path)
    loaded["a"] += 1
    assert (loaded["a"].numpy() == 2).all() and (loaded["b"].numpy() == 1).all()


def test_other_programs_read_our_weights_and_we_read_theirs(path):
    lm.save(path, {"layer.weight": lm.eye(2)})
    assert safetensors.numpy.load_file(path)["layer.weight"].tolist() == [[1, 0], [0, 1]]
    safetensors.numpy.save_file({"w": np.arange(3, dtype=np.int64)}, path)
    assert lm.load(path)["w"].dtype is lm.int64 and lm.load(path)["w"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz_files_load(tmp_path, rng, write):
    w = np.asfortranarray(rng.normal(size=(3, 4)))
    write(tmp_path / "a.npz", w=w, zeros=np.zeros(1 << 20, np.uint8), names=np.array(["x", "y"]))
    loaded = lm.load(tmp_path / "a.npz")
    assert np.array_equal(loaded["w"].numpy(), w) and loaded["zeros"].shape == (1 << 20,)
    assert loaded["names"].tolist() == ["x", "y"]


def test_what_cannot_be_saved_is_named_and_leaves_the_old_file(path):
    lm.save(path, 1)
    with pytest.raises(TypeError, match=r"tree\['a'\]\[1\], which is a set"):
        lm.save(path, {"a": [0, {1}]})
    with pytest.raises(TypeError, match="path comes first"):
        lm.save({}, path)
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="holds itself"):
        lm.save(path, loop)
    with pytest.raises(FileNotFoundError, match="absent"):
        lm.save(path.parent / "absent" / "w", 1)
    assert lm.load(path) == 1 and os.listdir(path.parent) == [path.name]


def test_a_truncated_file_is_named_with_the_cause(path):
    lm.save(path, {"w": lm.ones(5000)})
    whole = path.read_bytes()
    path.write_bytes(whole[:-4000])
    assert "truncated" in refusal(path) and "4,000 are missing" in refusal(path)
    for length in (3, 8, 20):
        path.write_bytes(whole[:length])
        assert "truncated" in refusal(path)
    path.write_bytes(whole + b"\n")
    assert "1 bytes more" in refusal(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (pickle.dumps({"w": [1.0]}), "pickle"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"PK\x03\x04" + bytes(100), "truncated or damaged"),
        (b"some other kind of file", "not a safetensors"),
    ],
)
def test_a_foreign_file_is_named_with_the_cause(path, content, cause):
    path.write_bytes(content)
    assert cause in refusal(path)


def test_pickles_inside_archives_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(1))
    np.savez(tmp_path / "a.npz", w=np.array([{}], object))
    assert "pickle" in refusal(tmp_path / "model.pt") and "pickle" in refusal(tmp_path / "a.npz")


def test_absurd_sizes_are_refused_without_allocating(path):
    def entry(shape, end):
        return {"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, end]}}

    tracemalloc.start()
    try:
        path.write_bytes((1 << 60).to_bytes(8, "little") + b"{}")
        assert "claims a header" in refusal(path)
        write_header(path, entry([1 << 28], 1 << 30), bytes(4))
        assert "claims" in refusal(path)
        write_header(path, entry([1 << 40, 1 << 40], 4), bytes(4))
        assert "claims the shape" in refusal(path)
        for shape in ([0, 1 << 62, 8], [0] * 100):
            write_header(path, entry(shape, 0))
            assert "shape" in refusal(path)
        with zipfile.ZipFile(path, "w") as archive, archive.open("w.npy", "w") as member:
            header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 28,)}
            np.lib.format.write_array_header_1_0(member, header)
        assert "claims the shape" in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("version", "tree", "cause"),
    [
        ("2", "1", "upgrade lazyml"),
        ("1", "{", "damaged"),
        ("1", '{"tensor":"w"}', "not in the file"),
        ("1", '{"dict":[[[],1]]}', "not a key"),
        ("1", '{"call":"exit"}', "no value"),
        ("1", "[" * 100 + "]" * 100, "nested"),
        ("1", "[" * 100_000, "damaged"),
    ],
    ids=range(7),
)
def test_a_later_version_or_a_damaged_outline_is_refused(path, version, tree, cause):
    write_header(path, {"__metadata__": {"lazyml.format": version, "lazyml.tree": tree}})
    assert cause in refusal(path)


_SAVE_PAST_A_SIZE_LIMIT = """
import resource, signal, sys
import lazyml as lm, lazyml.io
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    lm.save(sys.argv[1], {"w": lm.zeros(1 << 18)})
except OSError as error:
    assert error.filename == sys.argv[1]
    sys.exit(error.errno)
"""


@posix_only
@pytest.mark.parametrize("killed", [True, False], ids=["killed", "disk full"])
def test_an_interrupted_save_leaves_the_earlier_file_whole(path, killed):
    lm.save(path, {"w": lm.arange(4)})
    action = "SIG_DFL" if killed else "SIG_IGN"
    done = subprocess.run([sys.executable, "-c", _SAVE_PAST_A_SIZE_LIMIT, path, action], timeout=60)
    assert done.returncode == (-signal.SIGXFSZ if killed else errno.EFBIG)
    assert lm.load(path)["w"].tolist() == [0, 1, 2, 3]
    assert (killed and sys.platform != "linux") or os.listdir(path.parent) == [path.name]


@posix_only
def test_saving_keeps_modes_and_links(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("latest")
    ordinary.touch()
    lm.save(path, 1)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    lm.save(link, 2)
    assert link.is_symlink() and lm.load(path) == 2 and path.stat().st_mode & 0o777 == 0o640


def test_bfloat16_loads_in_a_process_that_has_not_used_it(tmp_path):
    lm.save(tmp_path / "x", {"x": lm.asarray([1.5], lm.bfloat16)})
    assert run_script(f"print(lm.load({str(tmp_path / 'x')!r})['x'].tolist())")[0] == "[1.5]\n"
