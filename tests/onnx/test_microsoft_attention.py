"""onnxruntime's attention operators, each against its own kernel."""

import numpy as np
import pytest
from onnx import parser

import lazyml as lm
from tests.support.onnx_peer import assert_agrees, assert_close, one_node, ours, session

MS = "com.microsoft."
i32 = np.int32
#: For two sequences of three queries and five keys.
MASKS = {
    "none": None,
    "ends": i32([4, 5]),
    "ends and starts": i32([4, 5, 0, 2]),
    "keys": i32([[1, 0, 1, 1, 0], [0, 1, 1, 1, 1]]),
    "pairs": i32(np.arange(30).reshape(2, 3, 5) % 4 > 0),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention_with_a_past(floats, mask, unidirectional):
    inputs = [floats(2, 3, 6), floats(6, 24), floats(24), MASKS[mask], floats(2, 2, 2, 2, 4)]
    assert_agrees(MS + "Attention", inputs, "yp", num_heads=2, unidirectional=unidirectional)


def test_attention_with_wider_values_and_a_bias(floats):
    inputs = [floats(2, 5, 6), floats(6, 28), floats(28), MASKS["keys"], None, floats(1, 2, 5, 5)]
    options = {"qkv_hidden_sizes": [8, 8, 12], "scale": 0.2, "mask_filter_value": -3.0}
    assert_agrees(MS + "Attention", inputs, num_heads=2, **options)


def test_attention_with_integer_weights(floats, codes):
    inputs = [codes(2, 5, 6), codes(6, 24), floats(24), np.float32(0.01), abs(floats(24)) / 100]
    inputs += [MASKS["ends"], np.uint8(120), codes(24)]
    assert_agrees(MS + "QAttention", inputs, num_heads=2, constant=[1])


@pytest.mark.parametrize("mask", ["none", "ends", "keys", "pairs"])
def test_multi_head_attention(floats, mask):
    op, query, bias = MS + "MultiHeadAttention", floats(2, 3, 8), floats(2, 1, 3, 5)
    across = [query, floats(2, 5, 8), floats(2, 5, 12), floats(28), MASKS[mask], bias]
    assert_agrees(op, across, num_heads=2, scale=0.3)
    assert_agrees(op, [query, *floats(2, 2, 2, 5, 4), floats(24), MASKS[mask]], num_heads=2)
    inputs = [*floats(3, 2, 3, 8), floats(24), MASKS[mask], None, *floats(2, 2, 2, 2, 4)]
    assert_agrees(op, inputs, "ykv", num_heads=2, unidirectional=1)


def test_packed_operands_are_as_separate_ones(floats):
    op, packed = MS + "MultiHeadAttention", floats(2, 5, 2, 3, 4)
    model, feed = one_node(
        op, [packed[:, :, :, at].reshape(2, 5, 8) for at in range(3)], num_heads=2
    )
    expected = session(model).run(None, feed)
    assert_close(ours(*one_node(op, [packed], num_heads=2)), expected)
    assert_close(ours(*one_node(op, [feed["x0"], packed[:, :, :, 1:]], num_heads=2)), expected)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embeddings(floats, rng, interleaved):
    op, tables, places = MS + "RotaryEmbedding", floats(2, 9, 4), rng.integers(0, 9, (2, 3))
    assert_agrees(op, [floats(2, 3, 16), places, *tables], interleaved=interleaved)
    assert_agrees(op, [floats(2, 2, 3, 8), [4], *tables], interleaved=interleaved)
    partly = {"num_heads": 2, "rotary_embedding_dim": 8, "interleaved": interleaved}
    assert_agrees(op, [floats(2, 3, 24), places, *tables], **partly)


#: The number of queries, the cache's room before, and each sequence's length after.
STEPS = {
    "prompt": (4, 0, [4, 4]),
    "padded prompt": (4, 0, [2, 4]),
    "prompt into a cache": (4, 9, [4, 3]),
    "token": (1, 5, [4, 6]),
    "token into a cache": (1, 9, [6, 3]),
    "second prompt": (3, 4, [7]),
}
OPTIONS = {
    "plain": {},
    "rotary": {"do_rotary": 1},
    "interleaved": {"do_rotary": 1, "rotary_interleaved": 1, "packed": True},
    "positions": {"do_rotary": 1, "positions": True},
    "window": {"local_window_size": 2, "softcap": 1.5, "scale": 0.4},
    "bias": {"bias": True},
    "sinks": {"sinks": True, "local_window_size": 3, "bias": True},
    "smooth": {"smooth_softmax": 1},
    "both ways": {"causal": 0},
}


def check_grouped(floats, step, *, packed=0, positions=0, bias=0, sinks=0, **attributes):
    queries, room, lengths = STEPS[step]
    batch, total = len(lengths), max(lengths)
    operands = [floats(batch, queries, 32 * heads) for heads in (4, 2, 2)]
    inputs = [np.concatenate(operands, -1), None, None] if packed else operands
    inputs += [*floats(2, batch, 2, room, 32), i32(lengths) - 1, i32(total)]
    inputs += list(floats(2, 20, 8)) if "do_rotary" in attributes else [None, None]
    inputs += [
        np.arange(batch * queries).reshape(batch, queries) * 2 + 1 if positions else None,
        floats(batch, 1, queries, total) if bias else None,
        floats(4) if sinks else None,
    ]
    op = MS + "GroupQueryAttention"
    model, feed = one_node(op, inputs, "ykv", num_heads=4, kv_num_heads=2, **attributes)
    results, expected = ours(model, feed), session(model).run(None, feed)
    assert [x.shape for x in results] == [x.shape for x in expected]
    for at, length in enumerate(lengths):  # what lies past a sequence's end is not specified
        assert_close(*([x[at, ..., :length, :] for x in xs] for xs in (results, expected)))


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("options", OPTIONS)
def test_grouped_query_attention(floats, step, options):
    check_grouped(floats, step, **OPTIONS[options])


@pytest.mark.parametrize("options", ["rotary", "sinks"])
def test_grouped_query_attention_on_devices(device, floats, options):
    check_grouped(floats, "token", **OPTIONS[options])


@pytest.mark.parametrize("penalty", [-1e4, float(np.finfo(np.float32).min)])
def test_a_sequence_that_is_all_padding(device, floats, penalty):
    inputs = [*floats(3, 2, 3, 8), None, i32([[0, 0, 0], [1, 1, 0]])]
    # Beside -1e4, float32 keeps only three decimals of a score.
    options = {"mask_filter_value": penalty, "atol": 2e-3 if penalty == -1e4 else 1e-5}
    assert_agrees(MS + "MultiHeadAttention", inputs, num_heads=2, **options)


def test_a_decoder_feeds_its_cache_back_without_reading_from_the_device(floats):
    """The lengths come from a mask, as in the models that onnxruntime's builder writes."""
    model = parser.parse_model("""<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>
        g (float[1, S, 32] x, float[1, 1, P, 8] k, float[1, 1, P, 8] v, int32[1, T] mask)
            => (float[1, S, 16] y, float[1, 1, Q, 8] keys, float[1, 1, Q, 8] values)
            <int32 one = {1}, int64[1] axes = {1}, int64 axis = {1}> {
            count = ReduceSum<keepdims = 0>(mask, axes)
            last = Sub(count, one)
            shape = Shape(mask)
            length = Gather(shape, axis)
            total = Cast<to = 6>(length)
            y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
                x, "", "", k, v, last, total)
        }""")
    peer, module = session(model), lm.onnx.load(model)
    empty = np.zeros((1, 1, 0, 8), np.float32)
    for _ in range(3):  # later rounds take the short cuts
        theirs = mine = [empty, empty]
        for count, total in ((3, 3), (1, 4), (1, 5)):
            x, mask = floats(1, count, 32), np.ones((1, total), i32)
            expected, *theirs = peer.run(
                None, dict(zip(("x", "k", "v", "mask"), (x, *theirs, mask), strict=True))
            )
            before = lm.stats().kernels_run
            result, *mine = module(x, *mine, mask)
            assert lm.stats().kernels_run == before
            assert_close([result.numpy()], [expected])
