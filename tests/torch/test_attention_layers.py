import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lazyml as lm
import lazyml.torch
from lazyml.torch import storages
from tests.torch.layers import agree, random

attention = F.scaled_dot_product_attention


def variables(*shapes):
    return [
        random(*shape, seed=at).to("lazyml").requires_grad_() for at, shape in enumerate(shapes)
    ]


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(5, 4), (6, 4), (6, 3)], {"is_causal": True}),
        ([(2, 7, 4), (2, 3, 4), (2, 3, 4)], {"is_causal": True, "scale": -0.5}),
        ([(2, 3, 2, 5, 4), (3, 1, 6, 4), (1, 2, 6, 3)], {}),
        ([(2, 4, 5, 4), (2, 2, 6, 4), (2, 2, 6, 4)], {"enable_gqa": True}),
        ([(2, 4, 5, 4), (2, 2, 6, 4), (2, 1, 6, 4)], {"enable_gqa": True}),
        ([(2, 2, 5, 4), (2, 2, 6, 4), (2, 2, 6, 4), (2, 1, 1, 6)], {"scale": 0.0}),
        ([(2, 2, 0, 4), (2, 2, 6, 4), (2, 2, 6, 4)], {}),
    ],
)
def test_ranks_and_broadcasting(shapes, options):
    operands = [random(*shape, seed=at) for at, shape in enumerate(shapes)]
    agree(lambda *xs: attention(*xs, **options), *operands)


@pytest.mark.parametrize("hidden", [False, -math.inf, -1e9])
def test_a_row_that_sees_no_key(hidden, device):
    seen = torch.ones(5, 5, dtype=torch.bool).tril(-1)
    mask = seen if hidden is False else torch.where(seen, 0, hidden)
    operands = [random(2, 5, 8, seed=at) for at in range(3)]
    agree(lambda *xs: attention(*xs, mask.to(xs[0].device)), *operands)


def test_the_backward_pass_runs_no_forward_pass(vulkan):
    operands = variables(*[(1, 2, 8, 16)] * 3)
    output = attention(*operands, is_causal=True)
    output.cpu()
    gradients = torch.autograd.grad(output, operands, output.detach())
    names = [x.name for x in lm.schedule(*map(storages.value_of, gradients)).kernels]
    assert [name for name in names if "attention" in name or "matmul" in name] == [
        "attention_grad"
    ] * 2


@pytest.mark.parametrize("heads_first", [False, True])
def test_the_output_lies_as_the_query_does(heads_first):
    x = random(2, 5, 3, 4).transpose(1, 2)
    x = x.contiguous() if heads_first else x
    assert attention(*[x.to("lazyml")] * 3).stride() == x.stride()


@pytest.mark.parametrize("way", ["plain", "checkpoint", "offloaded", "differentiable"])
def test_dropout_has_the_same_weights_in_both_passes(way):
    query, key = variables((2, 16, 4), (2, 16, 4))
    identity = torch.eye(16, device="lazyml").requires_grad_()
    call = (
        (lambda *xs: checkpoint(attention, *xs, use_reentrant=False))
        if way == "checkpoint"
        else attention
    )
    with torch.autograd.graph.save_on_cpu() if way == "offloaded" else contextlib.nullcontext():
        weights = call(query, key, identity, None, 0.25)
    kept = weights.detach().cpu() != 0
    assert 0.65 < kept.float().mean() < 0.85
    assert not torch.equal(kept, attention(query, key, identity, None, 0.25).cpu() != 0)

    operands, upstream = (query, key, identity), random(2, 16, 16)
    found = torch.autograd.grad(
        weights, operands, upstream.to("lazyml"), create_graph=way == "differentiable"
    )
    q, k, v = (x.detach().cpu().requires_grad_() for x in operands)
    expected = ((q @ k.mT / 2).softmax(-1) * kept / 0.75) @ v
    assert_close(weights.cpu(), expected)
    assert_close([x.cpu() for x in found], torch.autograd.grad(expected, (q, k, v), upstream))


def test_second_derivatives():
    def penalty(x):
        (slope,) = torch.autograd.grad(
            attention(x, x, x, is_causal=True).sum(), x, create_graph=True
        )
        return slope * slope

    agree(penalty, random(2, 5, 4))


@pytest.mark.parametrize(
    "transform",
    [torch.func.grad, torch.func.jacfwd, lambda f: torch.func.vmap(torch.func.grad(f))],
    ids=["grad", "jacfwd", "vmap"],
)
def test_function_transforms(transform):
    function, x = transform(lambda x: attention(x, x, x, is_causal=True).sum()), random(2, 3, 4)
    assert_close(function(x.to("lazyml")).cpu(), function(x))


def test_forward_mode():
    def tangent(x):
        with torch.autograd.forward_ad.dual_level():
            x = torch.autograd.forward_ad.make_dual(x, x.cos())
            return torch.autograd.forward_ad.unpack_dual(attention(x, x, x)).tangent

    x = random(2, 3, 4)
    assert_close(tangent(x.to("lazyml")).cpu(), tangent(x))


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_compiled_attention_is_our_kernel(mode, vulkan):
    def layer(x):
        heads = x.view(2, 8, 2, 16).transpose(1, 2)
        return attention(heads, heads, heads, is_causal=True).transpose(1, 2).reshape(2, 8, 32)

    (x,) = variables((2, 8, 32))
    with mode():
        output = torch.compile(layer, backend="lazyml")(x)
    assert "attention" in [x.name for x in lm.schedule(storages.value_of(output)).kernels]
    assert_close(output.cpu(), layer(x.cpu()))


def test_bad_operands_are_refused():
    x = random(2, 3, 4).to("lazyml")
    with pytest.raises(RuntimeError, match="same floating-point dtype"):
        attention(x, x.half(), x)
    with pytest.raises(RuntimeError, match="must have the shapes"):
        attention(x, x[..., :2], x)
    with pytest.raises(RuntimeError, match="same device"):
        attention(x, x, x, torch.ones(3, 3))


@pytest.mark.parametrize("mask_check", [True, False])
@pytest.mark.parametrize("padding", [[[0, 0, 0, 1], [0, 1, 1, 1]], [[0, 1, 0, 0], [0, 0, 0, 0]]])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_in_inference_treats_padding_as_on_the_cpu(padding, mask_check):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, mask_check=mask_check).eval()
    x, padding = random(2, 4, 8), torch.tensor(padding).bool()
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        found = encoder.to("lazyml")(x.to("lazyml"), src_key_padding_mask=padding.to("lazyml"))
    assert_close(found.cpu(), expected)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.filterwarnings("ignore:.*nested.tensor")
def test_an_encoder_with_hooks_keeps_its_padding(norm_first):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    x, padding, seen = random(2, 4, 8), torch.arange(4) >= torch.tensor([[3], [1]]), []
    encoder.eval().layers[1].norm_first = norm_first
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        encoder.to("lazyml").layers[1].register_forward_hook(lambda *call: seen.append(call[2]))
        found = encoder(x.to("lazyml"), src_key_padding_mask=padding.to("lazyml"))
    assert type(found) is torch.Tensor
    assert_close(found.cpu(), expected)
    assert_close(seen[0].cpu()[~padding], expected[~padding])


def test_an_encoder_that_loses_its_padding_says_so():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    layer = encoder.to("lazyml").eval().layers[0]
    layer.register_forward_hook(lambda _, inputs, y: y + y.mean(1, keepdim=True))
    x, padding = random(1, 2, 8).to("lazyml"), torch.tensor([[False, True]], device="lazyml")
    with torch.no_grad(), pytest.raises(NotImplementedError, match="enable_nested_tensor=False"):
        encoder(x, src_key_padding_mask=padding)


def test_many_gradients_go_through_attention_at_once():
    def jacobians(x):
        x = x.requires_grad_()
        y, rows = attention(x, 2 * x, x), torch.eye(6, device=x.device).view(6, 1, 3, 2)
        mapped = torch.vmap(lambda row: torch.autograd.grad(y, x, row, retain_graph=True))(rows)
        return mapped, torch.autograd.grad(y, x, rows, is_grads_batched=True)

    x = random(1, 3, 2)
    assert_close(jacobians(x.to("lazyml")), jacobians(x), check_device=False)
