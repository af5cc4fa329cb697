import pytest
import torch
from torch.testing import assert_close

import lazyml.torch  # noqa: F401

NAN = float("nan")


def random(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(dtype)


def ours(*tensors):
    return [x.to("lazyml") for x in tensors]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.addmm, [(3, 4), (4, 2)]),
        (torch.baddbmm, [(2, 3, 4), (2, 4, 2)]),
        (torch.addbmm, [(2, 3, 4), (2, 4, 2)]),
        (torch.addmv, [(2, 4), (4,)]),
        (torch.addr, [(3,), (2,)]),
    ],
)
def test_a_beta_of_zero_ignores_nan(function, shapes):
    operands = torch.full((2,), NAN), *(random(*shape) for shape in shapes)
    assert_close(function(*ours(*operands), beta=0).cpu(), function(*operands, beta=0))


def test_scaled_halves_do_not_overflow_on_the_way(device):
    a = torch.full((2, 16, 32), 100.0, dtype=torch.float16)
    found = torch.baddbmm(*ours(torch.ones(16, dtype=a.dtype), a, a.mT), alpha=1 / 64)
    assert_close(found.cpu(), torch.full((2, 16, 16), 5001.0, dtype=a.dtype), rtol=0, atol=0)


def test_halves_can_give_their_sums_in_float32(device):
    a, b = random(16, 32, dtype=torch.bfloat16), random(32, 24, dtype=torch.bfloat16)
    assert_close(torch.mm(*ours(a, b), out_dtype=torch.float32).cpu(), a.float() @ b.float())


def test_integer_products_are_exact():
    a, b = (random(32, 32) * 30).to(torch.int8), (random(32, 8) * 30).to(torch.int8)
    assert_close(torch._int_mm(*ours(a, b)).cpu(), a.int() @ b.int())
    operands = b.long(), a.long() << 30, b.long()
    found = torch.addmm(*ours(*operands), beta=2, alpha=3)
    assert_close(found.cpu(), torch.addmm(*operands, beta=2, alpha=3))


def test_bad_operands_are_refused_in_the_usual_words():
    a, b = ours(random(2, 3), random(3, 4))
    with pytest.raises(RuntimeError, match=r"cannot be multiplied \(3x4 and 2x3\)"):
        b @ a
    with pytest.raises(RuntimeError, match="must have the same dtype"):
        a @ b.half()
    with pytest.raises(RuntimeError, match="cannot be expanded"):
        torch.addmm(a.new_ones(5, 2, 4), a, b)


def by_groups(a, b, ends):
    spans = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]
    if b.dim() == 3:
        return torch.cat([a[span] @ matrix for span, matrix in zip(spans, b, strict=True)])
    if a.dim() == 3:
        return by_groups(b.mT, a.mT, ends).mT
    return torch.stack([a[:, span] @ b[span] for span in spans])


@pytest.mark.parametrize("shapes", [[(12, 8), (4, 8, 4)], [(4, 4, 8), (8, 12)], [(4, 12), (12, 8)]])
def test_grouped_products_and_their_gradients(shapes):
    ends = [3, 3, 4, 12]
    theirs = [random(*shape).requires_grad_() for shape in shapes]
    operands = [x.detach().to("lazyml").requires_grad_() for x in theirs]
    found = torch._grouped_mm(*operands, torch.tensor(ends, dtype=torch.int32, device="lazyml"))
    expected = by_groups(*theirs, ends)
    for result in found, expected:
        result.square().sum().backward()
    assert_close(found.cpu(), expected)
    assert_close([x.grad.cpu() for x in operands], [x.grad for x in theirs], rtol=1e-5, atol=1e-4)


def test_rows_past_the_last_group_reach_no_gradient():
    rows, weights = random(8, 4), random(2, 4, 4).to("lazyml").requires_grad_()
    rows[6:] = NAN
    ends = torch.tensor([2, 6], dtype=torch.int32, device="lazyml")
    torch._grouped_mm(rows.to("lazyml"), weights, ends).sum().backward()
    sums = torch.stack([rows[:2].sum(0), rows[2:6].sum(0)])
    assert_close(weights.grad.cpu(), sums[..., None].expand(2, 4, 4))
