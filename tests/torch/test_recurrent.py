import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close

import lazyml as lm
import lazyml.torch
from lazyml.torch import storages
from tests.torch.layers import agree, observed, random


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Packed(nn.Module):
    def __init__(self, layer, lengths):
        super().__init__()
        self.layer, self.lengths = layer, lengths

    def forward(self, x):
        output, state = self.layer(rnn.pack_padded_sequence(x, self.lengths, enforce_sorted=False))
        parts = rnn.pad_packed_sequence(output)[0], *state
        return torch.cat([part.flatten() for part in parts])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options"), [(nn.LSTM, {"proj_size": 2}), (nn.GRU, {"bias": False}), (nn.RNN, {})]
)
def test_packed_sequences(kind, options):
    agree(Packed(kind(3, 4, 2, bidirectional=True, **options), [2, 4, 1]), random(4, 3, 3))


@pytest.mark.slow
def test_on_each_back_end(device):
    agree(Packed(nn.LSTM(3, 4), [2, 3]), random(3, 2, 3))


def test_dropout_lies_between_layers():
    layer, x = nn.GRU(3, 4, 2, dropout=1.0), random(4, 2, 3)
    expected = layer(x)
    assert_close(layer.to("lazyml")(x.to("lazyml")), expected, check_device=False)


def test_a_step_has_one_product_in_each_pass():
    def products(steps):
        layer = nn.LSTM(3, 4).to("lazyml")
        output = layer(random(steps, 2, 3).to("lazyml"))[0].sum()
        output.backward()
        results = output.detach(), *(x.grad for x in layer.parameters())
        return str(lm.schedule(*map(storages.value_of, results))).count("matmul")

    assert products(5) - products(4) == 2


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell])
def test_second_derivatives(kind):
    layer = kind(3, 4)

    def penalty(x):
        (slope,) = torch.autograd.grad(layer.to(x.device)(x)[0].sum(), x, create_graph=True)
        return slope * slope

    agree(penalty, random(3, 3))


def test_function_transforms():
    layer, x = nn.LSTM(3, 4), random(3, 2, 3)
    expected = torch.autograd.functional.jacobian(lambda x: layer(x)[0].sum(), x)
    layer.to("lazyml")
    slope = torch.func.grad(lambda x: layer(x)[0].sum())
    assert_close(slope(x.to("lazyml")).cpu(), expected)


@pytest.mark.slow
def test_a_compiled_cell():
    cell, x = nn.GRUCell(3, 4), random(2, 3)
    found = observed(torch.compile(cell, backend="lazyml"), [x], "lazyml")
    assert_close(found, observed(cell, [x], "cpu"))
