import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from tests.support.layers import cases, check_function, check_module, kernel_count, normal

#: Kinks, and magnitudes at which a careless formula overflows.
POINTS = np.float32([-200, -60, -7, -3, -1, -0.3, 0, 1e-4, 0.5, 1, 2.5, 3, 6, 19, 21, 60, 200, 0])


@cases(
    {
        "relu": lambda nn: nn.ReLU(),
        "gelu": lambda nn: nn.GELU(),
        "gelu_tanh": lambda nn: nn.GELU("tanh"),
        "silu": lambda nn: nn.SiLU(),
        "softmax": lambda nn: nn.Softmax(dim=-1),
        "log_softmax": lambda nn: nn.LogSoftmax(0),
    },
    {
        "leaky_relu": lambda nn: nn.LeakyReLU(0.2),
        "prelu": lambda nn: nn.PReLU(6),
        "one_prelu": lambda nn: nn.PReLU(),
        "hardtanh": lambda nn: nn.Hardtanh(-3, 2.5),
        "elu": lambda nn: nn.ELU(0.7),
        **{
            name: lambda nn, name=name: getattr(nn, name)()
            for name in "ReLU6 SELU Mish Sigmoid LogSigmoid Tanh Softplus Softsign GLU".split()
        },
        "hardsigmoid": lambda nn: nn.Hardsigmoid(),
        "hardswish": lambda nn: nn.Hardswish(),
    },
)
def test_activations_and_their_gradients_match_pytorch(device, case):
    check_module(case, POINTS.reshape(3, 6), tolerance=1e-6)


def test_relu_keeps_nan(device):
    np.testing.assert_array_equal(F.relu([np.nan, -1.0, 2.0]).numpy(), [np.nan, 0, 2])


def test_tanh_gelu_and_its_gradient_stay_finite(device):
    x = lm.asarray([-60.0, 60.0], requires_grad=True)
    y = F.gelu(x, approximate="tanh")
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0, 60], [0, 1])


def test_softmax_takes_large_and_masked_scores(device):
    assert F.softmax([900, 900, -np.inf]).tolist() == [0.5, 0.5, 0]


def test_softmax_does_not_guess_among_many_axes():
    with pytest.raises(ValueError, match="needs a dim"):
        F.softmax(lm.ones((2, 3, 4)))


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "gelu", "silu"])
def test_half_precision_is_rounded_once(name):
    x = lm.asarray(normal(4, 300) * 4, lm.float16)
    function = getattr(F, name)
    assert function(x).dtype is lm.float16
    np.testing.assert_array_equal(function(x).numpy(), function(x.float()).half().numpy())


def test_an_in_place_activation_changes_its_input_and_keeps_the_gradient():
    def function(f, x):
        hidden = x * 2
        f.relu(hidden, inplace=True)
        return hidden

    check_function(function, (5,))


@pytest.mark.parametrize("name", ["sigmoid", "softmax", "relu"])
def test_hand_written_gradients_can_be_differentiated_again(name):
    x = lm.asarray(normal(2, 3), lm.float64, requires_grad=True)
    first = lm.grad(lambda x: (getattr(F, name)(x) ** 2).sum())
    assert lm.gradcheck(first, [x])


@pytest.mark.parametrize("dtype", [lm.float32, lm.float16])
def test_row_functions_are_one_kernel(dtype):
    x, w = lm.asarray(normal(64, 256), dtype), lm.asarray(normal(256), dtype)
    labels = lm.asarray(np.arange(64))
    assert kernel_count(F.softmax(x, -1)) == 1
    assert kernel_count(F.log_softmax(x, -1)) == 1
    assert kernel_count(F.layer_norm(x + x, 256, w, w)) == 1
    assert kernel_count(F.rms_norm(x, 256, w)) == 1
    assert kernel_count(F.cross_entropy(x, labels, reduction="none")) == 1
    assert kernel_count(F.gelu(F.linear(x, x, w[:64]))) == 1


def test_dropout_keeps_the_mean_and_masks_the_gradient_alike(device):
    lm.random.seed(0)
    x = lm.ones(20_000, requires_grad=True)
    y = F.dropout(x, 0.25)
    y.sum().backward()
    np.testing.assert_allclose(np.unique(y.numpy()), [0, 4 / 3])
    assert abs(y.numpy().mean() - 1) < 0.02
    np.testing.assert_array_equal(x.grad.numpy(), y.numpy())


def test_dropout_at_its_limits_and_in_evaluation():
    x = lm.ones((4, 50, 2, 2))
    assert F.dropout(x, 1.0).numpy().max() == 0
    assert lm.nn.Dropout(0.9).eval()(x) is x
    assert not np.array_equal(F.dropout(x).numpy(), F.dropout(x).numpy())
    channels = lm.nn.Dropout2d()(x).numpy().reshape(200, 4)
    assert (channels == channels[:, :1]).all() and set(channels[:, 0]) == {0, 2}
    with pytest.raises(ValueError, match="between 0 and 1"):
        lm.nn.Dropout(1.5)
