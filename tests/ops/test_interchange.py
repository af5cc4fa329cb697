import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from einops import array_api as einops

import lazyml as lm


@pytest.mark.parametrize("dtype", ["bool", "int64", "float16", "bfloat16", "float32"])
def test_dlpack_goes_to_pytorch_and_back_in_the_same_dtype(device, dtype):
    theirs = torch.arange(6).reshape(2, 3).T.to(getattr(torch, dtype))
    ours = lm.from_dlpack(theirs)
    assert (ours.dtype.name, ours.device, ours.tolist()) == (dtype, device, theirs.tolist())
    torch.testing.assert_close(torch.from_dlpack(ours), theirs)


def test_dlpack_with_numpy_copies_and_says_so_when_told_not_to():
    array = np.arange(3.0)
    x = lm.from_dlpack(array)
    array[0] = 9
    assert x.dtype is lm.float64
    np.testing.assert_array_equal(np.from_dlpack(x), [0, 1, 2])
    with pytest.raises(BufferError, match="copy"):
        lm.from_dlpack(array, copy=False)
    with pytest.raises(BufferError, match="copy"):
        x.__dlpack__(copy=False)


def test_numpy_functions_read_tensors_and_refuse_to_write_them():
    x = lm.asarray([[1.0, 2.0], [3.0, 4.0]])
    assert (np.mean(x), np.shape(x)) == (2.5, (2, 2))
    np.testing.assert_array_equal(np.concatenate([x, x[:1]]).sum(1), [3, 7, 3])
    with pytest.raises(ValueError, match="read-only"):
        np.fill_diagonal(x, 0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_device_and_gradient_and_shares_no_writes(device, clone):
    x = lm.asarray([1.0, 2.0], lm.bfloat16, requires_grad=True)
    (x * x).sum().backward()
    y, again, home = clone([x, x, device])
    assert y is again and y.device is home is device and y.dtype is lm.bfloat16
    y.sum().backward()
    with lm.no_grad():
        y += 1
    assert (x.tolist(), x.grad.tolist()) == ([1, 2], [2, 4])
    assert (y.tolist(), y.grad.tolist()) == ([2, 3], [3, 5])


def test_a_deep_copy_does_not_drop_gradient_history_silently():
    with pytest.raises(RuntimeError, match="detach"):
        copy.deepcopy(lm.ones(2, requires_grad=True) * 2)


def test_a_pickle_from_a_missing_device_loads_with_a_warning():
    data = pickle.dumps(lm.asarray([1, 2])).replace(b"numpy:0", b"numpy:7")
    with pytest.warns(UserWarning, match="numpy:7"):
        assert pickle.loads(data).tolist() == [1, 2]


def test_einops_runs_on_tensors(device, rng):
    a = rng.normal(size=(2, 4, 6)).astype(np.float32)
    for function, *arguments in [
        (einops.rearrange, "b h (w k) -> (k b) w h"),
        (einops.reduce, "b (h k) w -> b w h", "max"),
        (einops.repeat, "b h w -> b (h k) w"),
    ]:
        result = function(lm.asarray(a), *arguments, k=2)
        assert result.device is device
        np.testing.assert_array_equal(result.numpy(), function(a, *arguments, k=2))


SKLEARN = """
import os, sys
os.environ["SCIPY_ARRAY_API"] = "1"  # read when SciPy is first imported
import numpy as np, sklearn, lazyml as lm
from sklearn.metrics import accuracy_score, r2_score
from sklearn.metrics.pairwise import cosine_similarity, rbf_kernel
from sklearn.preprocessing import MinMaxScaler

a = np.random.default_rng(0).normal(size=(20, 5)).astype(np.float32)
for function in (cosine_similarity, rbf_kernel, MinMaxScaler().fit_transform):
    with sklearn.config_context(array_api_dispatch=True):
        result = function(lm.asarray(a, device=sys.argv[1]))
    assert result.device == sys.argv[1]
    np.testing.assert_allclose(result.numpy(), function(a), atol=1e-5)
for score, data in ((r2_score, a), (accuracy_score, (a > 0).astype(np.int32))):
    x = lm.asarray(data, device=sys.argv[1])
    with sklearn.config_context(array_api_dispatch=True):
        result = score(x[:, 0], x[:, 1])
    np.testing.assert_allclose(result, score(data[:, 0], data[:, 1]), rtol=1e-5)
"""


@pytest.mark.slow
def test_scikit_learn_dispatches_to_tensors(device):
    subprocess.run([sys.executable, "-c", SKLEARN, str(device)], check=True, timeout=300)


def test_the_inspection_api_lists_what_the_device_has(device):
    info = lm.zeros(1).__array_namespace__().__array_namespace_info__()
    assert info.default_device() is device
    assert list(info.dtypes(kind="unsigned integer")) == ["uint8", "uint16", "uint32", "uint64"]
    assert info.default_dtypes()["indexing"] is lm.argsort(lm.zeros(1)).dtype
    assert lm.finfo(lm.bfloat16).eps == torch.finfo(torch.bfloat16).eps
    assert lm.result_type(lm.int8, lm.uint8, 1) is lm.int16
    assert not lm.can_cast(lm.uint64, lm.int64)
