import numpy as np
import pytest
import torch

import lazyml as lm
from lazyml import nn

LEVELS = [0.02, 0.2, 0.5, 0.8, 0.98]


def assert_same_distribution(ours, theirs):
    theirs = theirs.detach().numpy()
    found, expected = np.quantile(ours.numpy(), LEVELS), np.quantile(theirs, LEVELS)
    np.testing.assert_allclose(found, expected, atol=0.08 * theirs.std())


@pytest.fixture(autouse=True)
def seeded():
    lm.random.seed(0)
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("uniform_", (-1, 3)),
        ("normal_", (1, 2)),
        ("trunc_normal_", (0.5, 2, -1, 6)),
        ("trunc_normal_", (0, 0.02)),
        ("xavier_uniform_", (2,)),
        ("xavier_normal_", ()),
        ("kaiming_uniform_", (0.3,)),
        ("kaiming_normal_", (0, "fan_out", "tanh")),
        ("constant_", (3,)),
    ],
)
def test_initial_values_have_the_distribution_of_pytorch(name, arguments):
    ours = nn.Parameter(lm.zeros((200, 50, 4)))
    assert getattr(nn.init, name)(ours, *arguments) is ours and ours.is_leaf
    assert_same_distribution(
        ours, getattr(torch.nn.init, name)(torch.empty(200, 50, 4), *arguments)
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda nn: nn.Linear(400, 100),
        lambda nn: nn.ConvTranspose2d(40, 100, 3),
        lambda nn: nn.Embedding(400, 100),
        lambda nn: nn.GRU(300, 50),
        lambda nn: nn.MultiheadAttention(128, 2),
    ],
)
def test_layers_start_as_those_of_pytorch(build):
    assert_same_distribution(next(build(nn).parameters()), next(build(torch.nn).parameters()))


def test_orthogonal_rows_and_partial_fills():
    rows = nn.init.orthogonal_(lm.zeros((3, 4, 2)), 2).numpy().reshape(3, 8)
    np.testing.assert_allclose(rows @ rows.T, 4 * np.eye(3), atol=1e-5)
    weight = nn.Parameter(lm.zeros((3, 2)))
    nn.init.eye_(weight[1:])
    assert weight.tolist() == [[0, 0], [1, 0], [0, 1]]
