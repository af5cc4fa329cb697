import numpy as np
import pytest

import lazyml as lm
from lazyml import nn
from lazyml.ir.capabilities import Capabilities
from tests.support.layers import cases, check_module, normal


def with_two_states(layer, x, hidden, cell):
    return layer(x, (hidden, cell))


@cases(
    {"lstm": (lambda nn: nn.LSTM(3, 4), (3, 2, 3))},
    {
        "gru": (lambda nn: nn.GRU(3, 4, batch_first=True), (2, 3, 3), (1, 2, 4)),
        "deep": (lambda nn: nn.RNN(3, 4, 2, "relu", False, bidirectional=True), (2, 3)),
        "cell": (lambda nn: nn.GRUCell(3, 4), (2, 3), (2, 4)),
    },
)
def test_recurrent_layers_and_their_gradients_match_pytorch(device, case):
    check_module(*case)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_lstms_take_a_state_in_both_directions():
    build = lambda nn: nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2)  # noqa: E731
    check_module(build, (4, 2, 3), (4, 2, 2), (4, 2, 5), call=with_two_states)
    check_module(lambda nn: nn.LSTMCell(3, 4), (3,), (4,), (4,), call=with_two_states)
    check_module(lambda nn: nn.RNNCell(3, 4), (2, 3))


def test_the_steps_of_a_sequence_share_their_kernels(vulkan):
    def sources(steps):
        layer = nn.LSTM(8, 8)
        lm.realize(*layer.parameters())
        layer(lm.asarray(normal(steps, 2, 8)))[0].square().sum().backward()
        plan = lm.schedule(*(parameter.grad for parameter in layer.parameters()))
        return len({kernel.source for kernel in plan.kernels})

    assert sources(24) <= sources(12) + 4


@cases(
    {"lstm": (lambda nn: nn.LSTM(3, 8), (9, 16, 3))},
    {
        "gru": (lambda nn: nn.GRU(3, 8, bidirectional=True), (9, 16, 3)),
        "rnn": (lambda nn: nn.RNN(3, 16, 2, bias=False), (9, 12, 3)),
    },
)
def test_a_batch_of_long_sequences_matches_pytorch(device, case):
    check_module(*case)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_step_is_one_kernel_in_each_pass(kind):
    def kernels(steps):
        layer = kind(16, 16)
        lm.realize(*layer.parameters())
        layer(lm.asarray(normal(steps, 16, 16)))[0].square().sum().backward()
        gradients = (parameter.grad for parameter in layer.parameters())
        return len(lm.schedule(*gradients, capabilities=Capabilities()).kernels)

    assert kernels(20) - kernels(10) == 2 * 10


@pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:Using backward")
@pytest.mark.parametrize(
    "build", [lambda nn: nn.LSTM(3, 5, bidirectional=True, proj_size=2), lambda nn: nn.GRU(3, 4, 2)]
)
def test_recurrent_layers_have_gradients_of_gradients(build):
    def penalty(layer, x):
        output, state = layer(x)
        ((output * output).sum() + (state[1] * state[1]).sum()).backward(create_graph=True)
        tensors = x, *layer.parameters()
        gradients = [tensor.grad for tensor in tensors]
        for tensor in tensors:
            tensor.grad = None
        return gradients

    check_module(build, (3, 2, 3), call=penalty, tolerance=1e-4)


def test_recurrent_layers_can_be_mapped_and_pushed_forward():
    layer, x = nn.LSTM(3, 4), lm.asarray(normal(2, 5, 3))
    gradient = lm.grad(lambda x: layer(x)[0].square().sum())
    each = lm.stack([gradient(row) for row in x])
    np.testing.assert_allclose(lm.vmap(gradient)(x).numpy(), each.numpy(), atol=1e-6)
    _, tangent = lm.jvp(lambda x: layer(x)[0].square().sum(), (x[0],), (x[1],))
    assert float(tangent) == pytest.approx(float((gradient(x[0]) * x[1]).sum()), rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "dtype"), [(nn.RNN, lm.bfloat16), (nn.GRU, lm.float32), (nn.LSTM, lm.float32)]
)
def test_under_autocast_a_gated_state_keeps_its_precision(kind, dtype):
    def gradient(enabled):
        x = lm.asarray(normal(5, 2, 3)).requires_grad_()
        with lm.amp.autocast(dtype=lm.bfloat16, enabled=enabled):
            output = layer(x)[0]
        assert output.dtype is (dtype if enabled else lm.float32)
        output.sum().backward()
        return x.grad.numpy()

    layer = kind(3, 4)
    np.testing.assert_allclose(gradient(True), gradient(False), atol=0.02)


def test_a_state_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"\(1, 2, 4\)"):
        nn.GRU(3, 4)(lm.zeros((5, 2, 3)), lm.zeros((2, 4)))


PADDING = np.array([[False, False, False, True], [False, True, True, True]])
FUTURE = np.triu(np.ones((4, 4), bool), 1)


def attention(**options):
    return lambda nn: nn.MultiheadAttention(8, 2, **options)


@cases(
    {"padded": (attention(batch_first=True), lambda m, x, p: m(x, x, x, p), (2, 4, 8), PADDING)},
    {
        "cross": (attention(), lambda m, q, k: m(q, k, k), (3, 2, 8), (4, 2, 8)),
        "widths": (
            attention(kdim=3, vdim=5, bias=False),
            lambda m, q, k, v: m(q, k, v, average_attn_weights=False),
            *[(3, 8), (4, 3), (4, 5)],
        ),
        "learnt_mask": (attention(), lambda m, x, b: m(x, x, x, attn_mask=b), (3, 2, 8), (4, 3, 3)),
        "causal_and_padded": (
            attention(),
            lambda m, x, p, f: m(x, x, x, p, attn_mask=f, is_causal=True),
            *[(4, 2, 8), PADDING, FUTURE],
        ),
    },
)
def test_multihead_attention_matches_pytorch(device, case):
    build, call, *arrays = case
    check_module(build, *arrays, call=call)


def test_attention_weights_cost_nothing_unless_they_are_read():
    layer, x = nn.MultiheadAttention(8, 2), lm.asarray(normal(4, 2, 8))
    lm.realize(*layer.parameters())
    asked, not_asked = (layer(x, x, x, need_weights=need)[0] for need in (True, False))
    assert len(lm.schedule(asked).kernels) == len(lm.schedule(not_asked).kernels)


def test_a_query_that_sees_no_key_gets_zeros():
    x = lm.asarray(normal(2, 8))
    output, weights = nn.MultiheadAttention(8, 2)(x, x, x, np.array([True, True]))
    assert not output.numpy().any() and not weights.numpy().any()


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_stacks_match_pytorch(norm_first):
    options = (8, 2, 16, 0.0, "gelu", 1e-5, True, norm_first)
    check_module(
        lambda nn: nn.TransformerEncoder(nn.TransformerEncoderLayer(*options), 2, nn.LayerNorm(8)),
        *[(2, 4, 8), FUTURE, PADDING],
    )
    check_module(
        lambda nn: nn.TransformerDecoder(nn.TransformerDecoderLayer(*options), 2),
        *[(2, 4, 8), (2, 3, 8), FUTURE],
    )
