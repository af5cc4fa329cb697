"""Indexing, creation and sets on PyTorch's device, where OpInfo's samples do not reach."""

import pytest
import torch
import torch.nn.functional as F

import lazyml.torch  # noqa: F401
from lazyml.tensor.tensor import Tensor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

X = torch.arange(24.0).view(2, 3, 4) * 7 % 11
NAN = torch.nan


def on(x, values, dtype=None):
    return torch.tensor(values, dtype=dtype).to(x.device)


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def assert_as_on_cpu(function, x):
    expected = function(x)
    torch.testing.assert_close(
        function(x.to("lazyml")), expected, check_device=False, equal_nan=True, rtol=0, atol=0
    )


MOVES = {
    "apart": lambda x: x[on(x, [1, -2]), :, [0, -1]],
    "host mask": lambda x: x[:, torch.tensor([True, False, True]), None, 1:],
    "mask and index": lambda x: x[on(x, [True, False]), on(x, [2, 0, 1], torch.int32)],
    "true": lambda x: x[True, on(x, 1)],
    "no rows": lambda x: x[on(x, [False, False])],
    "last write stays": lambda x: assigned(x, (0, on(x, [1, 1, 1])), x[1]),
    "a row for a mask": lambda x: assigned(x, x[..., 0] != 0, x[0, 1]),
    "rows for a mask": lambda x: assigned(x, (slice(None), on(x, [True, False, True])), x[:, :1]),
    "a host value for a mask": lambda x: assigned(x, x != 0, torch.tensor([2])),
    "accumulate": lambda x: x.index_put((on(x, [1, 1, -1]),), x[0], accumulate=True),
    "accumulate by mask": lambda x: x.index_put((x != 0,), x[0, 0, 1], accumulate=True),
    "short gather": lambda x: x.gather(1, on(x, [[[2, 0], [1, 1]]])),
    "short scatter": lambda x: x.scatter(1, on(x, [[[2, 0], [1, 0]]]), x.flip(0)),
    "masked_scatter": lambda x: x.masked_scatter(x != 0, x.flip(2)),
    "legacy empty": lambda x: torch.cat([on(x, [], torch.float32), x], 2),
    "mirror and crop": lambda x: F.pad(
        x.double() if x.dtype is torch.bool else x, (3, -2), "reflect"
    ),
    "nonzero_static": lambda x: x.nonzero_static(size=30),
    "consecutive": lambda x: x.repeat_interleave(2, 1).unique_consecutive(True, True, 1),
}


@pytest.mark.parametrize("name", MOVES)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.complex64])
def test_other_dtypes(name, dtype):
    if (name, dtype) == ("consecutive", torch.complex64):
        dtype = torch.float16  # the CPU has no such kernel
    assert_as_on_cpu(MOVES[name], X.to(dtype))


@pytest.mark.slow
def test_on_each_back_end(device):
    for function in MOVES.values():
        assert_as_on_cpu(function, X.half())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: on(x, [NAN, 1, NAN, -0.0, 1]).unique(return_counts=True),
        lambda x: torch.isin(x, torch.arange(5, 105, device=x.device), invert=True),
        lambda x: x.flatten().long().bincount(x.flatten().half(), 13),
        lambda x: x.long().sub(5).index_reduce(0, on(x, [1, 1]), -x.long(), "mean"),
        lambda x: x[0, 0].scatter_reduce(0, on(x, [0, 0, 2]), on(x, [1, NAN, 3]), "amax"),
        lambda x: x.repeat_interleave(on(x, [2, 0, 1]), 1, output_size=3),
        lambda x: torch.arange(2**40, 2**40 + 9, 4, device=x.device),
        lambda x: torch.arange(1000, device=x.device, dtype=torch.float16),
        lambda x: torch.logspace(0, 15, 16, device=x.device, dtype=torch.int64),
        lambda x: torch.tril_indices(2**30, 2**30, 3 - 2**30, device=x.device),
        lambda x: torch.triu_indices(2**30, 4, -1, device=x.device),
        lambda x: x.new_full((2,), -1, dtype=torch.uint8),
        lambda x: F.pad(x, (1, 0), value=-0.0).signbit(),
        lambda x: x.tril(-(2**40)),
        lambda x: torch.func.jvp(lambda a: a * x, (x + 1,), (x,)),
    ],
)
def test_edges(function):
    assert_as_on_cpu(function, X)


def test_a_factory_obeys_its_device():
    x = X.to("lazyml")
    assert torch.ones_like(x, device="cpu").is_cpu and x.new_zeros(2, device="cpu").is_cpu
    assert torch.full_like(X, 2, device="lazyml").device == x.device


def test_a_result_has_the_strides_that_pytorch_gives():
    def function(x):
        return x.permute(2, 1, 0)[on(x, [0, 2])]

    assert function(X.to("lazyml")).stride() == function(X).stride()
    assert X.to("lazyml").nonzero().stride() == X.nonzero().stride()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[on(x, [2])],
        lambda x: x[on(x, [2**32])],
        lambda x: assigned(x, on(x, [-3]), 1),
        lambda x: x.take(on(x, [24])),
        lambda x: x.index_select(0, on(x, [-1])),
        lambda x: x.gather(0, on(x, [[[-1]]])),
        lambda x: x.scatter(0, on(x, [[[-1]]]), 1),
        lambda x: x.index_add(0, on(x, [-1]), x[:1]),
        lambda x: x.index_copy(0, on(x, [-1]), x[:1]),
    ],
)
def test_an_index_out_of_range_raises_at_the_read(function):
    with pytest.raises((IndexError, RuntimeError)):
        function(X)
    result = function(X.to("lazyml"))
    with pytest.raises(IndexError, match=r"out of range .* in aten\..*test_indexing\.py"):
        result.cpu()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[[2]],
        lambda x: x[on(x, [1.0])],
        lambda x: x[on(x, [True])],
        lambda x: assigned(x, on(x, [0]), x),
        lambda x: assigned(x, x > 3, x[0, 0]),
        lambda x: x.index_put((on(x, [0]),), on(x, 1)),
        lambda x: x.masked_scatter(x > 3, x[0, 0]),
        lambda x: x.repeat_interleave(on(x, [1, -1]), 0),
        lambda x: x.repeat_interleave(on(x, [1, 2]), 0, output_size=4),
        lambda x: x.index_add(0, on(x, [0]), x),
        lambda x: x.byte().fill_(300),
        lambda x: on(x, [-1]).bincount(),
    ],
)
def test_refusals_have_pytorchs_types(function):
    with pytest.raises((IndexError, RuntimeError)) as expected:
        function(X)
    with pytest.raises(expected.type):
        function(X.to("lazyml")).cpu()


def test_masks_with_one_value_and_assertions_read_nothing(monkeypatch):
    def function(x):
        x = assigned(assigned(x, x > 8, 0.5), x[..., 0] < 1, x[1, 1])
        torch._assert_async(x.min() >= 0)
        source = x.flip(0).requires_grad_()
        x.masked_scatter(x > 3, source).backward(x)
        return x, source.grad, x.nonzero_static(size=3)

    x = X.to("lazyml")
    with monkeypatch.context() as patch:
        for read in ("numpy", "item", "tolist", "__int__", "__bool__"):
            patch.setattr(Tensor, read, None)
        results = function(x)
    torch.testing.assert_close(results, function(X), check_device=False)


def test_a_failed_assertion_raises_at_the_next_read_and_only_then():
    x = X.to("lazyml")
    for _ in range(2):
        torch._assert_async(x.max() < 5, "too large")
        with pytest.raises(RuntimeError, match=r"too large .*test_indexing\.py"):
            x.cpu()
        assert torch.equal(x.cpu(), X)


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("sparse", lambda x: X.to_sparse().to(x.device)),
        ("sparse", lambda x: x.to_sparse()),
        ("sparse", lambda x: X[0].to_sparse_csr().to(x.device) @ x[0].T),
        (
            "sparse",
            lambda x: x.requires_grad_().gather(0, x.long() % 2, sparse_grad=True).backward(x),
        ),
        ("quantized", lambda x: x.to(torch.qint8)),
        ("(?i:nested)", lambda x: torch.nested.as_nested_tensor([x, x[:1]]).sin()),
    ],
)
def test_other_kinds_of_tensor_are_refused(kind, function):
    with pytest.raises(NotImplementedError, match=f"lazyml.*{kind}|{kind}.*lazyml"):
        function(X.to("lazyml"))
