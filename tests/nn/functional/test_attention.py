"""`scaled_dot_product_attention` as its users call it."""

import numpy as np
import pytest
import torch

import lazyml as lm
import lazyml.nn.functional as F
from tests.support.attention import Case, assert_close, check

attention = F.scaled_dot_product_attention
reference = torch.nn.functional.scaled_dot_product_attention


def _leaves(arrays):
    ours = [lm.asarray(x, lm.float32, requires_grad=True) for x in arrays]
    return ours, [torch.tensor(x, requires_grad=True) for x in arrays]


def _assert_same(output, wanted, ours, theirs):
    """Values, and the gradients of a weighted sum of them."""
    weights = np.cos(np.arange(wanted.numel())).reshape(wanted.shape)
    (output * lm.asarray(weights, lm.float32)).sum().backward()
    (wanted * torch.tensor(weights)).sum().backward()
    lm.realize(output, *(x.grad for x in ours))
    assert_close(output, wanted.detach().numpy())
    for mine, other in zip(ours, theirs, strict=True):
        assert_close(mine.grad, other.grad.numpy())


@pytest.mark.parametrize("dtype", [lm.float64, lm.float32, lm.float16, lm.bfloat16], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        Case(5, 7, value_depth=3),
        Case(5, 9, causal=True, offset=2, heads=4, key_heads=2, batch=2),
        Case(4, 9, causal=True, mask="padding", batch=3),
        Case(9, 4, causal=True, mask="bool"),
        Case(4, 9, mask="additive", scale=0.0),
        Case(4, 9, mask="huge", scale=-0.3),
        Case(3, 9, causal=True, offset=-2),
        Case(3, 9, causal=True, offset=2**31 - 1),
    ],
    ids=str,
)
def test_the_dense_form_matches_pytorch(case, dtype):
    check(case, dtype)


def test_heads_too_deep_for_the_templates_run_densely(vulkan):
    assert "attention" not in check(Case(5, 6, 260, causal=True), lm.float32, gradients=False)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 4), (6, 4), (6, 3)],
        [(2, 3, 2, 5, 4), (3, 1, 6, 4), (2, 1, 1, 6, 3)],
        [(1, 5, 4), (3, 6, 4), (3, 6, 3)],
    ],
)
def test_leading_axes_broadcast(shapes, rng):
    ours, theirs = _leaves([rng.standard_normal(shape) for shape in shapes])
    _assert_same(attention(*ours), reference(*theirs), ours, theirs)


@pytest.mark.parametrize("batch, queries, keys", [(0, 3, 3), (1, 0, 3), (1, 3, 0)])
def test_empty_operands_give_zeros(device, batch, queries, keys):
    ours = [lm.ones((batch, 2, n, 4), requires_grad=True) for n in (queries, keys, keys)]
    output = attention(*ours, is_causal=True)
    output.sum().backward()
    np.testing.assert_array_equal(output.numpy(), np.zeros((batch, 2, queries, 4)))
    for x in ours:
        np.testing.assert_array_equal(x.grad.numpy(), np.zeros(x.shape))


def test_slices_of_one_projection_and_a_learned_bias_get_their_gradients(device, rng):
    ours, theirs = _leaves([rng.standard_normal(s) for s in [(2, 9, 3, 2, 8), (2, 9, 9)]])

    def run(function, fused, bias):
        return function(*(fused[:, :, n].swapaxes(1, 2) for n in range(3)), bias)

    _assert_same(run(attention, *ours), run(reference, *theirs), ours, theirs)


@pytest.mark.parametrize("wanted", range(3))
def test_one_operand_alone_gets_its_gradient(device, wanted, rng):
    ours, theirs = _leaves([rng.standard_normal((1, 1, 6, 4)) for _ in range(3)])
    operands = [x if n == wanted else x.detach() for n, x in enumerate(ours)]
    _assert_same(attention(*operands), reference(*theirs), [ours[wanted]], [theirs[wanted]])


def test_gradients_can_be_differentiated_again(rng):
    arrays = [rng.standard_normal((1, 2, 4, 3)) for _ in range(3)]
    query, key, value = (lm.asarray(x, lm.float64) for x in arrays)

    def loss(q):
        return (attention(q, key * q, value + q, is_causal=True) ** 2).sum()

    second = lm.grad(lambda q: (lm.grad(loss)(q) ** 2).sum())(query)
    q, k, v = (torch.tensor(x, requires_grad=True) for x in arrays)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        total = (reference(q, k * q, v + q, is_causal=True) ** 2).sum()
    (first,) = torch.autograd.grad(total, q, create_graph=True)
    assert_close(second, torch.autograd.grad((first**2).sum(), q)[0].numpy())


@pytest.mark.parametrize("queries", [2, 6])
def test_large_scores_do_not_overflow_and_nan_stays_in_its_row(device, queries):
    query = np.full((queries, 1), 3e7, np.float32)
    query[1] = np.nan
    key, value = np.float32([[900], [900], [-900]]), np.float32([[2], [4], [100]])
    wanted = np.where(np.isnan(query), np.nan, 3)
    np.testing.assert_array_equal(attention(query, key, value, scale=1.7).numpy(), wanted)


def test_an_offset_may_be_an_int_or_any_integer_tensor(rng):
    query, key = (rng.standard_normal((length, 4), np.float32) for length in (2, 7))
    for number, dtype in [(3, lm.uint8), (3, lm.int64), (2**40, lm.int64)]:
        seen = torch.tensor(np.tri(2, 7, min(number, 7), dtype=bool))
        wanted = reference(*map(torch.tensor, (query, key, key)), seen).double().numpy()
        for offset in (min(number, 7), lm.asarray(number, dtype)):
            assert_close(attention(query, key, key, is_causal=True, query_offset=offset), wanted)


HALF = lm.ones((2, 5, 4), lm.float16, device="numpy")


@pytest.mark.parametrize(
    "changes, error, words",
    [
        ({"key": np.ones((2, 5, 3))}, ValueError, r"\(4, 3, 4\), \(2, 5, 3\)"),
        ({"value": np.ones((2, 6, 4))}, ValueError, "shapes"),
        ({"query": np.ones(4)}, ValueError, "shapes"),
        ({"enable_gqa": False}, ValueError, "enable_gqa=True"),
        ({"query": np.ones((3, 3, 4))}, ValueError, "must divide"),
        ({"key": HALF, "value": HALF.float()}, TypeError, "float16 and float32"),
        ({"attn_mask": np.ones((3, 4), bool)}, ValueError, r"\(3, 4\) does not broadcast"),
        ({"attn_mask": np.ones((3, 5), np.int32)}, TypeError, "boolean or floating"),
        ({"dropout_p": 1.5}, ValueError, "1.5"),
        ({"query_offset": 2}, ValueError, "is_causal"),
        ({"query_offset": 2.0, "is_causal": True}, TypeError, "integer"),
    ],
)
def test_bad_arguments_are_refused(changes, error, words):
    cache = np.ones((2, 5, 4))
    arguments = {"query": np.ones((4, 3, 4)), "key": cache, "value": cache, "enable_gqa": True}
    with pytest.raises(error, match=words):
        attention(**arguments | changes)
