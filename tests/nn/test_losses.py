import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn
from tests.support.layers import cases, check_function, normal

LABELS = np.array([2, 0, -100, 4, 1, 4])
SHARES = np.random.default_rng(0).dirichlet(np.ones(5), 6).astype(np.float32)
WEIGHTS = np.float32([0.5, 2, 1, 3, 0.1])


def entropy(weighted=False, name="cross_entropy", **options):
    def loss(f, x, target, weights):
        return getattr(f, name)(x, target, weights.detach() if weighted else None, **options)

    return loss


@cases(
    {
        "indices": (entropy(), (6, 5), LABELS),
        "probabilities": (entropy(True, label_smoothing=0.1), (6, 5), SHARES),
        "many_classes": (entropy(), (2, 50_000), np.array([49_999, 7])),
    },
    {
        "smoothed": (entropy(True, label_smoothing=0.2), (6, 5), LABELS),
        "ignored_class": (entropy(ignore_index=4, reduction="sum"), (6, 5), abs(LABELS) % 5),
        "images": (entropy(True, reduction="none"), (2, 5, 3), LABELS.reshape(2, 3)),
        "one_sample": (entropy(), (5,), np.array(3)),
        "bytes": (entropy(), (2, 5), np.uint8([4, 1])),
        "masked": (entropy(), np.float32([[0, -np.inf, 900, 899, 1]]), np.array([3])),
        "nll": (entropy(True, "nll_loss"), (6, 5), LABELS),
    },
)
def test_classification_losses_match_pytorch(device, case):
    check_function(*case, WEIGHTS)


def pair(name, **options):
    return lambda f, x, y: getattr(f, name)(x, y, **options)


@cases(
    {
        "mse": (pair("mse_loss"), normal(6, 5)),
        "logits": (pair("binary_cross_entropy_with_logits"), np.round(normal(6, 5)) * 90),
    },
    {
        "l1": (pair("l1_loss", reduction="sum"), normal(6, 5)),
        "huber": (pair("huber_loss", delta=0.7, reduction="none"), normal(6, 5)),
        "smooth_l1": (pair("smooth_l1_loss", beta=0.5), normal(6, 5)),
        "bce": (pair("binary_cross_entropy"), SHARES[::-1].copy()),
        "kl": (pair("kl_div", reduction="batchmean"), normal(6, 5)),
        "log_kl": (pair("kl_div", reduction="sum", log_target=True), normal(6, 5)),
    },
)
def test_elementwise_losses_match_pytorch(device, case):
    check_function(*case, SHARES)


def test_binary_losses_take_weights_and_certain_inputs():
    def weighted(f, x, y, w):
        return f.binary_cross_entropy_with_logits(x, y, w.detach(), pos_weight=w.detach() + 1)

    check_function(weighted, (6, 5), SHARES, WEIGHTS)
    certain = np.float32([0, 0, 1, 1]), np.float32([0, 1, 0, 1])
    check_function(lambda f, x, y: f.binary_cross_entropy(x, y.detach()), *certain)


@pytest.mark.parametrize("label", [5, -1])
def test_a_label_out_of_range_is_an_error(device, label):
    with pytest.raises(IndexError):
        F.cross_entropy(normal(2, 5), lm.asarray([0, label])).item()


def test_the_gradient_of_cross_entropy_is_one_kernel_with_the_loss():
    x = lm.asarray(normal(64, 1000), requires_grad=True)
    losses = F.cross_entropy(x, lm.asarray(np.arange(64)), reduction="none")
    losses.sum().backward()
    assert len(lm.schedule(losses, x.grad).kernels) == 1


def test_half_precision_logits_give_a_float32_loss():
    assert F.cross_entropy(lm.ones((2, 3), lm.float16), [0, 1]).dtype is lm.float32


def test_a_loss_layer_keeps_its_weights_as_a_buffer():
    layer = nn.CrossEntropyLoss(lm.asarray(WEIGHTS), reduction="sum")
    assert list(layer.state_dict()) == ["weight"]
    expected = F.cross_entropy(normal(6, 5), LABELS, WEIGHTS, reduction="sum")
    assert layer(normal(6, 5), LABELS).item() == expected.item()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: F.mse_loss(normal(4, 1), normal(4)), ValueError, r"\(4, 1\).*\(4,\)"),
        (lambda: F.cross_entropy(normal(4, 3), normal(4)), TypeError, "integers"),
        (lambda: F.cross_entropy(normal(4, 3), np.eye(4, 3, dtype=int)), ValueError, r"\(4,\)"),
        (lambda: F.cross_entropy(normal(1, 3), [0], normal(4)), ValueError, "3 classes"),
        (lambda: F.l1_loss(normal(4), normal(4), reduction="max"), ValueError, "reduction"),
        (lambda: nn.MSELoss(size_average=False), TypeError, "MSELoss.*size_average"),
    ],
)
def test_targets_of_the_wrong_form_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
