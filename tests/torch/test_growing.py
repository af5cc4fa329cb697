"""Tensors that grow through `cat` have the CPU's values, and need no plan for each length."""

import copy

import pytest
import torch
import torch.nn.functional as F

import lazyml as lm
import lazyml.torch
from lazyml.torch import growing, pending
from tests.support.plans import counting_plans


def rounds(use, first, axis, count, device):
    """What `use` makes of a tensor after each extension, and the plans that each round made."""
    torch.manual_seed(0)
    shape = [1 if at == axis else n for at, n in enumerate(first.shape)]
    x, results, plans = first.to(device), [], []
    with counting_plans() as made:
        for _ in range(count):
            x = torch.cat([x, (torch.randn(shape) * 3).to(device, x.dtype)], axis)
            result = use(x)
            made.clear()
            torch.lazyml.synchronize()
            plans.append(len(made))
            results.append(result)
    return [result.cpu() for result in results], plans


def check(use, first, axis, count=7):
    found, plans = rounds(use, first, axis, count, "lazyml")
    torch.testing.assert_close(found, rounds(use, first, axis, count, "cpu")[0], equal_nan=True)
    return plans


def attend(x, rows=1, mask=None):
    return F.scaled_dot_product_attention(x[:, :, :rows] + 1, x, x * 2, mask)


def positions(x):
    return torch.arange(x.shape[2], device=x.device)


def penalised(x):
    scores, seen = x[:, 0, 0].repeat(1, 4), (x[:, 0, :, 0].abs() * 2).long() % 16
    return scores.scatter(1, seen, scores.gather(1, seen) * 2)


def looked_up(x):
    rows = torch.arange(2, device=x.device)[:, None]
    return x[:, 0, :, 0][rows, -1 - positions(x)[None]].sum()


STEADY = {
    "last": lambda x: x[:, :, -1] * 2,
    "window": lambda x: x[1, :, -3:, 1::2].clone(),
    "elementwise": lambda x: ((x.log() + x[:, :1]).to(torch.float16) * 2).transpose(1, 2),
    "all but the last": lambda x: x[:, :, :-1].sum(2),
    "extremes": lambda x: x.amax(2) - x.min() + (x - 99).max(),
    "truth": lambda x: (x.abs() > 0).all() & ~(x == 0).any(2),
    "running total": lambda x: x.cumsum(2)[:, :, -1].clone(),
    "attention": attend,
    "attention of several queries": lambda x: attend(x, 3, x[:, :1, None, :, 0] > -1),
    "attention written out": lambda x: (x[:, :, :1] @ x.mT).softmax(-1) @ x,
    "repeated heads": lambda x: attend(x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)),
    "reordered": lambda x: x.index_select(0, torch.tensor([1, 1, 0], device=x.device)),
    "positions": lambda x: (x[0, 0, :, 0] * positions(x)).sum(),
    "penalty": penalised,
    "lookup": looked_up,
}
OTHERS = {
    "mean": lambda x: x.mean(2),
    "flattened": lambda x: x.flatten() + 1,
    "another axis": lambda x: x.sum(1),
    "bits": lambda x: x.view(torch.int32) + 1,
    "written": lambda x: x[0].add_(1).clone(),
    "causal": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "beside an exact tensor": lambda x: x + torch.ones(x.shape, device=x.device),
    "with itself": lambda x: x[0, 0, :, :1] * x[0, 0, :, 0],
}


@pytest.mark.parametrize("name", STEADY)
def test_rules_need_no_plan_for_each_length(name):
    assert not any(check(STEADY[name], torch.randn(2, 3, 5, 4), 2)[-3:])


@pytest.mark.parametrize("name", OTHERS)
def test_other_operators_see_the_true_length(name):
    check(OTHERS[name], torch.randn(2, 3, 5, 4), 2, 4)


def test_growth_past_the_capacity(device):
    plans = check(attend, torch.randn(1, 2, 251, 8), 2, 9)
    assert not any(plans[-2:])


def test_an_index_past_the_length_is_out_of_range():
    def use(x):
        return x[positions(x[None, None]) + (x.shape[0] > 7)]

    with pytest.raises(IndexError):
        rounds(use, torch.randn(5), 0, 3, "lazyml")


def test_earlier_lengths_keep_their_values():
    found, _ = rounds(lambda x: x, torch.zeros(2, 3), 1, 5, "lazyml")
    branches = [torch.cat([found[-1].to("lazyml"), torch.full((2, 1), 1.0, device="lazyml")], 1)]
    for _ in range(2):
        branches[0].cpu()
        branches = [torch.cat([branches[0], branches[0][:, -1:] + n], 1) for n in (1, 2)]
    assert [x[0, -3:].tolist() for x in branches] == [[1, 2, 3], [1, 2, 4]]
    assert all(torch.equal(x, found[-1][:, : x.shape[1]]) for x in found)


def test_gradients_pass_through_growth():
    def gradient(device):
        piece = torch.ones(2, 1, device=device, requires_grad=True)
        x = piece.repeat(1, 3)
        for number in range(4):
            x = torch.cat([x, piece * number], 1)
            x.sum().item()
        return torch.autograd.grad((x * x).sum(), piece)[0].cpu()

    torch.testing.assert_close(gradient("lazyml"), gradient("cpu"))


@pytest.mark.parametrize("length", [2, 255, 257, 5000, 100_000])
@pytest.mark.parametrize("bytes_each", [1, 4096, 1 << 24])
def test_padding_wastes_little(length, bytes_each):
    spare = growing.capacity_for(length, bytes_each) - length
    assert 0 <= spare and (spare <= length / 4 or spare * bytes_each <= 4 << 20)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"repetition_penalty": 1.3}, marks=pytest.mark.slow),
        pytest.param({"num_beams": 2}, marks=pytest.mark.slow),
    ],
)
def test_generate_makes_no_plan_for_each_token(options):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=99, num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()
    ids, mask, counts = torch.randint(3, 99, (2, 5)), torch.ones(2, 5).long(), []
    mask[0, :2] = 0
    options = dict(options, max_new_tokens=10, eos_token_id=99, pad_token_id=0)
    lm.empty_cache()
    with counting_plans() as made:
        found = (
            copy.deepcopy(model)
            .to("lazyml")
            .generate(
                ids.to("lazyml"),
                attention_mask=mask.to("lazyml"),
                logits_processor=[lambda _, scores: (counts.append(len(made)), scores)[1]],
                **options,
            )
        )
    assert torch.equal(found.cpu(), model.generate(ids, attention_mask=mask, **options))
    assert counts[4] == counts[-1]


def test_reading_all_of_it_makes_no_plan_for_each_length():
    x = torch.zeros(2, 3, device="lazyml")
    with counting_plans() as made:
        for number in range(1, 9):
            made.clear()
            x = torch.cat([x, x[:, -1:] + 1], 1)
            assert x.T.tolist()[2:] == [[n, n] for n in range(number + 1)]
    assert not made


def test_a_loop_without_reads_runs_in_pieces_that_are_alike(monkeypatch):
    monkeypatch.setattr(pending, "LIMIT", 40)
    monkeypatch.setattr(pending, "PIECE", 20)
    x = torch.ones(1, 4, device="lazyml")
    with counting_plans() as made:
        for _ in range(200):
            x = torch.cat([x, x[:, -3:].amax(1, keepdim=True) + 1], 1)
    assert len(made) <= 4
    assert x[0, -1].item() == 201
