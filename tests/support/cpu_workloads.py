"""Computations that are large enough for the CPU's templates to tile, unroll and use threads."""

import numpy as np

import lazyml as lm
import lazyml.nn.functional as F
from tests.support.blocks import random_blocks


def _data(*shapes, dtype=lm.float32):
    rng = np.random.default_rng(0)
    if dtype.is_integer:
        return [lm.asarray(rng.integers(dtype.lowest, dtype.highest, s), dtype) for s in shapes]
    return [lm.asarray(rng.standard_normal(shape), dtype) for shape in shapes]


def _with_gradients(function, *shapes):
    def run():
        leaves = [x.requires_grad_() for x in _data(*shapes)]
        result = function(*leaves)
        (result * _data(result.shape)[0]).sum().backward()
        return [result.detach(), *(x.grad for x in leaves)]

    return run


def _product(rows, depth, columns, layout, dtype=lm.float32):
    def run():
        left, right, bias = _data((rows, depth), (depth, columns), (columns,), dtype=dtype)
        if layout[0] == "t":
            left = lm.asarray(left.T.numpy()).T
        if layout[1] == "t":
            right = lm.asarray(right.T.numpy()).T
        return [lm.maximum(left @ right + bias, 0)]

    return run


def _widened_product(rows, depth, columns, left_dtype, right_dtype):
    def run():
        (left,), (right,) = (
            _data((rows, depth), dtype=left_dtype),
            _data((depth, columns), dtype=right_dtype),
        )
        return [left.astype(lm.int32) @ right.astype(lm.int32)]

    return run


def _quantised(format, rows, depth):
    def run():
        blocks = random_blocks(np.random.default_rng(0), format, (203, depth))
        return [F.linear(*_data((rows, depth)), lm.from_blocks(blocks, format))]

    return run


def _attention(queries, keys, depth, **options):
    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, enable_gqa=True, **options)

    return _with_gradients(attend, (2, 4, queries, depth), *[(2, 2, keys, depth)] * 2)


def _of(function, *shapes, dtype=lm.float32):
    return lambda: [function(*_data(*shapes, dtype=dtype))]


def _block(x, weight, scale):
    y = F.batch_norm(F.conv2d(x, weight, padding=1), None, None, scale, training=True)
    return F.avg_pool2d(F.silu(y), 2)


def _scattered(values):
    rows = np.random.default_rng(0).integers(50, size=len(values))
    return F.embedding(lm.asarray(rows), values[:50]) * values


WORKLOADS = {
    "broadcast": _of(lambda x, y: F.gelu(x * y), (301, 1003), (1003,)),
    "stencil": _of(lambda x: x[2:, 1:-1] + x[1:-1, :-2] - x[::-1, ::-1][2:, 2:], (203, 307)),
    "padding": _of(lambda x: lm.pad(x, ((3, 2), (21, 40))) + 1, (203, 307)),
    "concatenation": _of(lambda x, y: lm.concatenate([x, y[:, ::2]], 1), (300, 77), (300, 90)),
    "transpose": _of(lambda x: x.transpose((2, 0, 1)) * 2, (50, 33, 70), dtype=lm.float16),
    "bytes": _of(lambda x, y: lm.where(x > y, x, y // 3), (70_001,), (70_001,), dtype=lm.int8),
    "softmax": _with_gradients(lambda x: F.softmax(x, -1), (300, 1001)),
    "softmax of columns": _of(lambda x: F.softmax(x, 0), (300, 1001)),
    "short rows": _of(lambda x: x.max(-1), (20_001, 3)),
    "sum": _of(lambda x: (x * x).sum(), (300_007,)),
    "alternate axes": _of(lambda x: x.sum((0, 2)), (31, 45, 50), dtype=lm.float64),
    "running totals": _of(lambda x: x.cumsum(0) + x.cumsum(1), (300, 201)),
    "sort between kernels": _of(lambda x: lm.sort(x * 2) + 1, (30, 2001)),
    "scatter": _with_gradients(_scattered, (500, 77)),
    **{f"product {layout}": _product(203, 790, 301, layout) for layout in ("nn", "nt", "tn", "tt")},
    **{f"thin product {layout}": _product(19, 500, 1003, layout) for layout in ("nn", "nt")},
    "narrow product": _product(3001, 100, 13, "tn"),
    "deep product": _product(20, 20_001, 30, "nn"),
    "half product": _product(70, 400, 90, "nt", lm.float16),
    "double product": _product(70, 400, 90, "nn", lm.float64),
    "int64 product": _product(70, 400, 90, "nn", lm.int64),
    "int8 product": _product(70, 400, 90, "tt", lm.int8),
    "pairs": _widened_product(130, 802, 101, lm.uint8, lm.int8),
    "thin pairs": _widened_product(17, 802, 301, lm.int16, lm.int16),
    "odd depth": _widened_product(130, 401, 101, lm.uint8, lm.uint8),
    "too wide for pairs": _widened_product(130, 400, 101, lm.uint16, lm.int8),
    **{f"vectors {layout}": _product(3, 9001, 203, layout) for layout in ("nn", "nt")},
    "bfloat16 vector": _product(1, 1000, 503, "nt", lm.bfloat16),
    "columns": _product(5003, 70, 5, "nn"),
    **{f"{format} vector": _quantised(format, 1, 768) for format in ("Q4_K", "Q6_K", "IQ4_XS")},
    "Q5_0 vectors": _quantised("Q5_0", 3, 96 * 87),
    "Q8_0 product": _quantised("Q8_0", 40, 800),
    "first convolution": _with_gradients(_block, (4, 3, 30, 30), (20, 3, 3, 3), (20,)),
    "convolution": _with_gradients(_block, (4, 48, 14, 14), (40, 48, 3, 3), (40,)),
    "causal attention": _attention(131, 131, 40, is_causal=True),
    "window": _attention(100, 230, 64, is_causal=True, query_offset=110, window=70, softcap=5.0),
    "decoding": _attention(2, 333, 72),
}
