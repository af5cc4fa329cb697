import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn
from tests.support.layers import cases, check_module


@cases(
    {
        "linear": (lambda nn: nn.Linear(7, 5), (2, 3, 7)),
        "embedding": (lambda nn: nn.Embedding(6, 4, padding_idx=-1), np.array([[1, 5], [1, 0]])),
    },
    {"vector": (lambda nn: nn.Linear(7, 5, bias=False), (7,))},
)
def test_layers_and_their_gradients_match_pytorch(device, case):
    check_module(*case)


@pytest.mark.parametrize("number", [6, -1])
def test_an_id_out_of_range_is_an_error(device, number):
    with pytest.raises(IndexError):
        F.embedding(lm.asarray([0, number]), np.ones((6, 4))).numpy()


def test_the_padding_row_starts_as_zeros():
    assert nn.Embedding(3, 4, 1).weight.numpy().any(1).tolist() == [True, False, True]


def test_a_pretrained_table_is_frozen():
    layer = nn.Embedding.from_pretrained(np.eye(3))
    assert layer([2]).tolist() == [[0, 0, 1]] and not layer.weight.requires_grad


def test_one_hot(device):
    assert F.one_hot([2, 0]).tolist() == [[0, 0, 1], [1, 0, 0]]
    with pytest.raises(IndexError):
        F.one_hot([2, 0], 2).numpy()


def test_a_wrong_width_names_both_shapes():
    with pytest.raises(ValueError, match=r"\(2, 6\).*\(5, 7\)"):
        nn.Linear(7, 5)(lm.zeros((2, 6)))
