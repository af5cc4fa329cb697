"""`checkpoint` gives what a plain call gives, in less memory."""

import pytest

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn
from tests.support.transforms import Cube, assert_close, derivatives, normal, peak_of, replayed


def plainly(function, *args, **kwargs):
    return function(*args, **kwargs)


def assert_same_as_plain(work):
    """`work(call)` makes a tree of tensors, with `call` in the place of `checkpoint`."""
    results = []
    for call in (lm.checkpoint, plainly):
        lm.random.seed(0)
        results.append(work(call))
    assert_close(*results)


def test_trees_outer_values_and_second_gradients(rng):
    x, w = normal(rng, 3, 4, requires_grad=True), normal(rng, 4, 4, requires_grad=True)

    def work(call):
        memory = lm.tanh(x @ w)

        def block(pair, *, power):
            h = Cube.apply(lm.sin(pair[0] @ w), w[0, 0]) + memory
            return {"h": lm.imag(h * 1j) ** power, "best": h.argmax(), "same": pair[1], "unused": h}

        found = call(block, (x, x), power=2)
        assert found["same"] is x
        return derivatives([found["h"], found["best"]], [x, w], 2)

    assert_same_as_plain(work)


def test_nested_with_dropout_and_attention(rng):
    layers = [nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True) for _ in range(2)]
    x = normal(rng, 2, 4, 8, requires_grad=True)
    inputs = [x, layers[0].linear1.weight, layers[1].norm1.bias]

    def work(call):
        y = call(lambda x: call(layers[1], layers[0](x)) * 2, x)
        return [*derivatives(y, inputs, 1), lm.random.rand(2)]

    assert_same_as_plain(work)


def test_autocast_and_the_weights_are_those_of_the_call(rng):
    x = normal(rng, 3, 4, requires_grad=True)

    def work(call):
        layer = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh())
        with lm.amp.autocast(dtype=lm.bfloat16):
            y = call(layer, x).astype(lm.float32)
        layer.eval()
        with lm.no_grad():
            layer[0].weight += 1
        return derivatives(y, [x, layer[0].weight], 1)

    assert_same_as_plain(work)


@pytest.mark.parametrize("captured", [False, True])
def test_training_updates_running_statistics_once(rng, captured):
    x = normal(rng, 4, 2, 5, 5)

    def work(call):
        model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout())
        optimizer = lm.optim.SGD(model.parameters(), lr=0.1)

        def step(x):
            optimizer.zero_grad()
            (call(model, x) ** 2).mean().backward()
            optimizer.step()

        if captured:
            replayed(step, x)
        else:
            for _ in range(4):
                step(x)
        assert model[1].num_batches_tracked.item() == 4
        return model.state_dict()

    assert_same_as_plain(work)


@pytest.mark.parametrize("of_the_middle", [False, True])
def test_values_that_leave_by_other_ways_or_are_read_inside(rng, of_the_middle):
    x, w = normal(rng, 3, 4, requires_grad=True), normal(rng, 4, 4, requires_grad=True)

    def work(call):
        extra, total = [], lm.zeros(4)

        def block(x):
            h = lm.tanh(x @ w)
            extra.extend([(h * h).sum(), h])
            total.add_(h[0])
            return (h @ w)[h > 0] * h.max().item()

        loss = call(call, block, x).sum() + extra[0] + total.sum()
        return lm.autograd.grad(loss, [x, w, extra[1]] if of_the_middle else [x, w])

    assert_same_as_plain(work)


def test_history_is_used_up_as_usual():
    x = lm.ones(2, requires_grad=True)
    loss = lm.checkpoint(lm.exp, x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(x.grad, 2 * lm.exp(x))
    with pytest.raises(RuntimeError, match="used up"):
        loss.backward()


class Block(nn.Module):
    def __init__(self, width):
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        return x + F.dropout(self.down(F.gelu(self.up(self.norm(x)))), 0.1)


def check_twelve_blocks(rng, how):
    blocks, x = nn.ModuleList(Block(16) for _ in range(12)), normal(rng, 256, 16)
    weights = list(blocks.parameters())
    lm.realize(*weights)

    def measured(call):
        def gradients(x):
            for block in blocks:
                x = call(block, x)
            loss = (x * x).mean()
            if how == "after reading the loss":
                loss.item()
            return lm.autograd.grad(loss, weights)

        lm.random.seed(0)
        return peak_of(lambda: replayed(gradients, x) if how == "captured" else gradients(x))

    (less, found), (more, expected) = measured(lm.checkpoint), measured(plainly)
    assert less <= more / 2
    assert_close(found, expected)


@pytest.mark.parametrize("how", ["at once", "after reading the loss", "captured"])
def test_twelve_blocks_take_less_than_half_the_memory(rng, how):
    check_twelve_blocks(rng, how)


@pytest.mark.slow
def test_twelve_blocks_on_a_device(device, rng):
    check_twelve_blocks(rng, "captured")


def test_attention_and_its_mask_are_made_again_on_a_device(device, rng):
    x = normal(rng, 1, 2, 4, 8, requires_grad=True)

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.3, is_causal=True)

    assert_same_as_plain(lambda call: derivatives(call(attend, x), [x], 1))
