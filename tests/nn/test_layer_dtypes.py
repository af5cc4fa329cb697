"""Layers compute in their parameters' dtype, and losses in their prediction's."""

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn
from lazyml.models import ResNet
from tests.support.devices import BACKENDS, without_doubles


def first(result):
    return first(result[0]) if isinstance(result, tuple) else result


#: Each layer, and its call on inputs of shape (2, 4, 4).
LAYERS = {
    "linear": (lambda: nn.Linear(4, 3), lambda f, x: f(x)),
    "conv": (lambda: nn.Conv1d(4, 2, 3, padding=1, padding_mode="reflect"), lambda f, x: f(x)),
    "transposed": (lambda: nn.ConvTranspose1d(4, 2, 3), lambda f, x: f(x)),
    "layer_norm": (lambda: nn.LayerNorm(4), lambda f, x: f(x)),
    "rms_norm": (lambda: nn.RMSNorm(4), lambda f, x: f(x)),
    "group_norm": (lambda: nn.GroupNorm(2, 4), lambda f, x: f(x)),
    "batch_norm": (lambda: nn.BatchNorm1d(4), lambda f, x: f(x)),
    "statistics": (lambda: nn.BatchNorm1d(4, affine=False).eval(), lambda f, x: f(x)),
    "prelu": (nn.PReLU, lambda f, x: f(x)),
    "lstm": (lambda: nn.LSTM(4, 4), lambda f, x: f(x, (x[:1], x[1:]))),
    "gru_cell": (lambda: nn.GRUCell(4, 4), lambda f, x: f(x[0], x[1])),
    "attention": (lambda: nn.MultiheadAttention(4, 2), lambda f, x: f(x, x, x, x[0, :, :2])),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0, norm_first=True), lambda f, x: f(x)),
    "decoder": (lambda: nn.TransformerDecoderLayer(4, 2, 8, 0), lambda f, x: f(x, x)),
    "resnet": (lambda: ResNet(18, 2, 1, width=2).eval(), lambda f, x: f(x[:, None])),
}


@pytest.fixture
def lacking():
    with lm.default_device(without_doubles("numpy")) as chosen:
        yield chosen


@pytest.mark.parametrize("name", LAYERS)
def test_float64_input_gives_what_float32_input_does_without_any_doubles(lacking, rng, name):
    make, call = LAYERS[name]
    layer, x = make(), rng.normal(size=(2, 4, 4))
    expected = first(call(layer, lm.asarray(x, lm.float32))).numpy()
    for given in (x, lm.asarray(x)):
        np.testing.assert_array_equal(first(call(layer, given)).numpy(), expected, strict=True)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("parameters", "given"),
    [(lm.float32, lm.float64), (lm.float16, lm.float32), (lm.float64, lm.float32)],
    ids=str,
)
def test_the_result_has_the_parameters_dtype(name, parameters, given):
    make, call = LAYERS[name]
    assert first(call(make().to(parameters), lm.ones((2, 4, 4), given))).dtype is parameters


@pytest.mark.parametrize("name", LAYERS)
def test_under_autocast_float64_input_goes_as_float32_does(name):
    make, call = LAYERS[name]
    layer = make()
    with lm.amp.autocast(dtype=lm.bfloat16):
        wide, narrow = (first(call(layer, lm.ones((2, 4, 4), d))) for d in (lm.float64, lm.float32))
    assert wide.dtype is narrow.dtype


def test_half_precision_stays_so_through_a_float32_norm():
    x = lm.ones((2, 4), lm.float16)
    assert nn.BatchNorm1d(4)(x).dtype is nn.LayerNorm(4)(x).dtype is lm.float16


def test_quantised_and_format_layers_take_float64(rng):
    x, posit = rng.normal(size=(3, 32)), lm.posit(16, 1)
    for layer, dtype in (
        (nn.Linear(32, 2).quantize("Q8_0"), lm.float32),
        (nn.Linear(32, 2).to(posit), posit),
    ):
        result = layer(lm.asarray(x))
        assert result.dtype is dtype and result.tolist() == layer(lm.asarray(x, dtype)).tolist()


@pytest.mark.parametrize(
    "loss",
    [
        *(F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss, F.kl_div, F.cross_entropy),
        *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
    ],
)
def test_a_loss_is_in_its_predictions_dtype(lacking, rng, loss):
    x, target = lm.asarray(rng.random((3, 4)), lm.float32), rng.random((3, 4))
    expected = loss(x, target.astype(np.float32)).numpy()
    for given in (target, lm.asarray(target)):
        np.testing.assert_array_equal(loss(x, given).numpy(), expected, strict=True)


@pytest.mark.parametrize(
    "layer",
    [
        *(nn.Flatten(), nn.Dropout(), nn.Dropout2d(), nn.MaxPool2d(2), nn.AvgPool2d(2), nn.GLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.AdaptiveMaxPool2d(3), nn.ReflectionPad2d(1), nn.ZeroPad2d(1)),
        *(nn.ReLU(), nn.LeakyReLU(), nn.Tanh(), nn.GELU(), nn.ReLU6(), nn.Softmax(1)),
        *(nn.Upsample(5), nn.Upsample(5, mode="bilinear"), nn.LayerNorm(4, 1e-5, False)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_layer_without_parameters_takes_float64_on_a_device_without_doubles(lacking, rng, layer):
    x = rng.normal(size=(2, 2, 4, 4))

    def run(dtype):
        lm.random.seed(0)
        return layer(lm.asarray(x, dtype)).float().tolist()

    assert run(lm.float64) == run(lm.float32)


@pytest.mark.parametrize("backend", BACKENDS)
def test_float64_batches_train_a_captured_model_on_a_device_without_doubles(backend, rng):
    x, y = rng.normal(size=(16, 2, 3)), rng.normal(size=(16, 1))

    def losses(dtype):
        lm.random.seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(6, 1))
        optimizer = lm.optim.SGD(model.parameters(), lr=0.1)

        @lm.capture
        def step(inputs, targets):
            optimizer.zero_grad()
            loss = F.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            return loss.detach()

        dataset = lm.data.TensorDataset(x.astype(dtype), y.astype(dtype))
        batches = [*lm.data.DataLoader(dataset, 4), dataset[:4]]
        return [step(*batch).item() for batch in batches]

    with lm.default_device(without_doubles(backend)):
        assert losses(np.float64) == pytest.approx(losses(np.float32), rel=1e-6)
