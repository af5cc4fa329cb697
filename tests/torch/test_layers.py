"""What PyTorch's databases do not reach in convolutions, pools, norms, tables and losses."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lazyml as lm
import lazyml.torch
from lazyml.torch import storages
from tests.torch.layers import agree, observed, random


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def block():
    layers = (
        nn.Conv2d(3, 8, 3, 1, 1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
    )
    return nn.Sequential(*layers, nn.Conv2d(8, 8, 1))


@pytest.mark.slow
def test_a_block_of_a_convolutional_network(device):
    agree(block(), random(2, 3, 6, 6))


@pytest.mark.parametrize("last", ["input", "weight", "neither"])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_convolution_has_the_strides_of_the_cpu(kind, last):
    layer, x = kind(3, 4, 2), random(2, 3, 4, 5)
    if last == "weight":
        layer.to(memory_format=torch.channels_last)
    x = x.to(memory_format=torch.channels_last) if last == "input" else x
    agree(layer, x)
    assert layer(x).stride() == layer.to("lazyml")(x.to("lazyml")).stride()


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_training_step_keeps_its_channels_last(form, vulkan):
    model, x = block().to("lazyml", memory_format=form), random(4, 3, 32, 32).to("lazyml")
    with torch.autocast("lazyml", torch.bfloat16):
        model(x).sum().backward()
    results = (*(p.grad for p in model.parameters()), *model.buffers())
    plan = str(lm.schedule(*map(storages.value_of, results)))
    assert "bfloat16[4, 32, 32, 8]" in plan
    for unwanted in (
        "[4, 8, 32, 32]",
        "[4, 8, 16, 16]",
        "float32[4, 32, 32, 8]",
        "int64[4",
        "scatter",
    ):
        assert unwanted not in plan


def test_cross_entropy_stores_nothing_as_large_as_the_logits_but_their_gradient(vulkan):
    logits = random(64, 1000).to("lazyml").requires_grad_()
    F.cross_entropy(logits, torch.arange(64).to("lazyml")).backward()
    assert str(lm.schedule(storages.value_of(logits.grad))).count("[64, 1000]") == 1


@pytest.mark.parametrize(
    "pool",
    [
        lambda x, **options: F.max_pool2d(x, 3, 2, 1, **options),
        lambda x, **options: F.max_pool2d(x, 2, 1, dilation=2, ceil_mode=True, **options),
        lambda x, **options: F.adaptive_max_pool2d(x, (4, 2), **options),
    ],
    ids=["padded", "dilated", "adaptive"],
)
def test_ties_and_nan_go_where_pytorch_puts_them(pool, device):
    x = random(3, 7, 5).round().relu()
    x[1, 2, 1:3], x[2] = math.nan, -math.inf
    agree(pool, x)
    assert_close(
        pool(x.to("lazyml"), return_indices=True)[1].cpu(), pool(x, return_indices=True)[1]
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_of_halves_keeps_its_statistics_in_float32(dtype, training):
    layer, x = nn.BatchNorm2d(3).train(training), (random(4, 3, 5, 5) + 20).to(dtype)
    ours = observed(layer, [x], "lazyml")
    expected = observed(nn.Sequential(layer), [x], "cpu")
    assert_close(ours[:2], expected[:2], rtol=2**-7, atol=2**-7)
    assert_close(ours[2:], expected[2:], rtol=1e-4, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
def test_compiled_layers(training):
    model = nn.Sequential(
        block(), nn.GroupNorm(2, 8), nn.Upsample(5), nn.LayerNorm(5), nn.RMSNorm(5)
    )
    x = random(2, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    expected = observed(model.train(training), [x], "cpu")
    found = observed(torch.compile(model, backend="lazyml"), [x], "lazyml")
    assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "make",
    [
        block,
        lambda: nn.ConvTranspose2d(3, 6, 3, 2, 1, 1, groups=3),
        lambda: nn.GroupNorm(1, 3),
        lambda: nn.LayerNorm(6),
        lambda: nn.RMSNorm(6),
        lambda: nn.AdaptiveAvgPool2d(4),
        lambda: nn.Upsample(9, mode="bicubic"),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 2)),
    ],
)
def test_second_derivatives(make):
    layer = make()

    def penalty(x):
        output = layer.to(x.device)(x).sin().sum()
        (slope,) = torch.autograd.grad(output, x, create_graph=True)
        return torch.autograd.grad((slope * slope).sum(), x)[0].cpu()

    x = random(2, 3, 6, 6)
    found = penalty(x.to("lazyml").requires_grad_())
    assert_close(found, penalty(x.requires_grad_()), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_a_grid_on_the_pixels_has_its_gradient(mode, padding):
    grid = F.affine_grid(torch.eye(2, 3)[None], (1, 2, 5, 5), align_corners=True)
    agree(lambda *xs: F.grid_sample(*xs, mode, padding, True), random(1, 2, 5, 5), grid)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing_over_many_pixels(mode, device):
    agree(lambda x: F.interpolate(x, (3, 9), mode=mode, antialias=True), random(1, 2, 100, 7))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_that_are_empty_or_all_padding(mode, device):
    ids, offsets = torch.tensor([1, 2, 0, 0, 3, 3, 0]), torch.tensor([0, 2, 2, 4, 7])
    agree(nn.EmbeddingBag(4, 3, mode=mode, padding_idx=0), ids, offsets)


@pytest.mark.slow
def test_connectionist_loss_with_repeats_and_an_impossible_target(device):
    def loss(x, targets):
        return F.ctc_loss(x.log_softmax(2), targets, (6, 2, 4), (3, 2, 0), 0, "none", True)

    agree(loss, random(6, 3, 4), torch.tensor([1, 1, 3, 2, 2]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "loss", [F.huber_loss, F.smooth_l1_loss, F.mse_loss, F.l1_loss, F.soft_margin_loss]
)
def test_losses_of_halves_have_gradients(loss, dtype):
    x, target = random(2, 8).to(dtype)
    agree(lambda x: loss(x, target.to(x.device)), x, rtol=2**-6, atol=2**-9)


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (IndexError, lambda x, ids: F.embedding(ids * 3, x)),
        (IndexError, lambda x, ids: F.embedding(-ids, x)),
        (IndexError, lambda x, ids: F.nll_loss(x, ids * 3)),
        (IndexError, lambda x, ids: F.max_unpool1d(x[:1], ids[None] * 9, 2)),
        (ValueError, lambda x, ids: F.embedding_bag(ids, x, ids.flip(0))),
        (ValueError, lambda x, ids: F.binary_cross_entropy(x * 9, x.sigmoid())),
        (RuntimeError, lambda x, ids: F.conv1d(x[None], x[None].half())),
        (RuntimeError, lambda x, ids: F.conv1d(x[None], x[:, None])),
        (RuntimeError, lambda x, ids: F.ctc_loss(x[:, None], ids, (4,), (3,))),
    ],
)
def test_bad_arguments_raise(error, call):
    with pytest.raises(error):
        call(random(3, 3).to("lazyml"), torch.arange(3).to("lazyml")).cpu()


@pytest.mark.parametrize("mask_type, shape", [(0, (3, 3)), (1, (2, 3)), (2, (2, 2, 3, 3))])
def test_a_masked_softmax(mask_type, shape):
    x, mask = random(2, 2, 3, 3), (random(*shape, seed=1) > 0) & (torch.arange(3) > 0)

    def softmax(x):
        return torch.ops.aten._masked_softmax(x, mask.to(x.device), 3, mask_type)

    assert_close(softmax(x.to("lazyml")).cpu(), softmax(x))
    if mask_type == 2:
        agree(softmax, x)


def test_updating_running_statistics_alone():
    def statistics(device):
        running = torch.ones(3, device=device), torch.ones(3, device=device)
        return *torch.batch_norm_update_stats(random(4, 3, 2).to(device), *running, 0.3), *running

    assert_close(statistics("lazyml"), statistics("cpu"), check_device=False)


@pytest.mark.parametrize("zeros", [torch.tensor([1, 0, 3]).int(), torch.tensor([1, 0.25, 2.5])])
def test_fake_quantisation(zeros):
    x, scales = torch.arange(-12, 24).reshape(12, 3) / 8, torch.tensor([0.25, 0.3, 0.5])

    def parameters(x):
        return scales.to(x.device), zeros.to(x.device)

    per_tensor = torch.fake_quantize_per_tensor_affine
    agree(lambda x: per_tensor(x, 0.25, 1, -2, 7), x)
    agree(lambda x: per_tensor(x, *(line[:1] for line in parameters(x)), -2, 7), x)
    agree(lambda x: torch.fake_quantize_per_channel_affine(x, *parameters(x), 1, -2, 7), x)


@pytest.mark.filterwarnings("ignore:.*(performance drop|torch.jit.script)")
def test_forward_mode_through_a_gated_unit_and_its_gradient():
    hessian, x = torch.func.hessian(lambda x: F.glu(x).square().sum()), random(4)
    assert_close(hessian(x.to("lazyml")).cpu(), hessian(x))
