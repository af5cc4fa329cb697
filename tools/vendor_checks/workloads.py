"""The work whose kernels are compiled, at the sizes of real models."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.ir.blocks import FORMATS, WIDE_FORMATS, BlockFormat
from lazyml.ir.dtypes import DType
from lazyml.ir.totals import Compact
from lazyml.models import GPT2, GPT2Config
from lazyml.ops.complex_numbers import as_pairs, from_pairs
from lazyml.ops.routines import run_routine

Tensors = Iterable[lm.Tensor]


class Workload(NamedTuple):
    #: Builds the results on the default device.
    work: Callable[[], Tensors]
    #: It is left out on a chip that lacks this.
    dtype: DType
    #: Whether its kernels take their sizes as arguments.
    generic: bool = False


def _given(dtype: DType, *shape: int) -> lm.Tensor:
    return lm.asarray(np.zeros(shape, dtype.dtype), requires_grad=dtype.is_float)


def _with_gradients(function: Callable[..., lm.Tensor], *operands: lm.Tensor) -> Tensors:
    result = function(*operands)
    return result, *lm.autograd.grad(result, operands, _given(result.dtype, *result.shape))


def _product(dtype: DType, rows: int, columns: int, depth: int, transposed: str = "") -> Tensors:
    a = _given(dtype, depth, rows).T if transposed == "left" else _given(dtype, rows, depth)
    b = _given(dtype, columns, depth).T if transposed == "right" else _given(dtype, depth, columns)
    return [a @ b]


def _layer(dtype: DType, rows: int) -> Tensors:
    x, weight, bias = _given(dtype, rows, 768), _given(dtype, 3072, 768), _given(dtype, 3072)
    return [F.gelu(F.linear(x, weight, bias))]


def _blocks(dtype: DType, format: BlockFormat, rows: int, device: str | None = None) -> lm.Tensor:
    blocks = np.zeros((rows, 4096 // format.block_size * format.block_bytes), np.uint8)
    return lm.from_blocks(blocks, format.name, dtype, device=device)


def _weight(dtype: DType, format: BlockFormat | None, lines: int = 4096) -> lm.Tensor:
    if format is None:
        return _given(dtype, lines, 4096)
    return _blocks(dtype, format, lines, "numpy").to_device(lm.get_device())


def _repacked(dtype: DType, format: BlockFormat) -> Tensors:
    """The kernels that move a file's blocks into planes."""
    return [_blocks(dtype, format, 2048)]


def _quantised(dtype: DType, format: BlockFormat, rows: int) -> Tensors:
    return [F.linear(_given(dtype, rows, 4096), _weight(dtype, format))]


def _normed_vector(dtype: DType) -> Tensors:
    x = F.layer_norm(_given(dtype, 1, 768), (768,), _given(dtype, 768), _given(dtype, 768))
    return [F.linear(x, _given(dtype, 2304, 768), _given(dtype, 2304))]


@lm.no_grad
def _gated(dtype: DType, format: BlockFormat | None) -> Tensors:
    """A step of a language model's feed-forward layer, whose two products share a kernel."""
    x = F.rms_norm(_given(dtype, 1, 4096), (4096,), _given(dtype, 4096))
    gate, up = (F.linear(x, _weight(dtype, format)) for _ in range(2))
    return [F.silu(gate) * up]


@lm.no_grad
def _siblings(dtype: DType) -> Tensors:
    """Queries, keys and values in the formats of a Q4_K_M file. They share a launch."""
    x, kinds = _given(dtype, 1, 4096), (("Q4_K", 4096), ("Q4_K", 1024), ("Q6_K", 1024))
    return [F.linear(x, _weight(dtype, FORMATS[name], lines)) for name, lines in kinds]


@lm.no_grad
def _experts(dtype: DType, rows: int, format: BlockFormat | None) -> Tensors:
    x = _given(dtype, rows, 4096)
    experts = _weight(dtype, format).reshape(4, -1, x.shape[1])
    return [lm.grouped_matmul(x, experts.mT, lm.arange(len(x)) % 3)]


def _attention(
    dtype: DType, size: int, length: int = 1024, gradients: bool = False, **options: Any
) -> Tensors:
    attend = functools.partial(F.scaled_dot_product_attention, **{"is_causal": True} | options)
    operands = [_given(dtype, 2, 16, length, size) for _ in range(3)]
    if gradients:
        return _with_gradients(attend, *operands)
    with lm.no_grad():
        return [attend(*operands)]


@lm.no_grad
def _masked_attention(dtype: DType) -> Tensors:
    """Grouped heads, a bias and ragged lengths at once."""
    query, bias = _given(dtype, 2, 16, 777, 128), _given(dtype, 2, 1, 777, 777)
    keys, values = (_given(dtype, 2, 4, 777, 128) for _ in range(2))
    return [F.scaled_dot_product_attention(query, keys, values, bias, enable_gqa=True)]


@lm.no_grad
def _decode(dtype: DType, size: int, groups: int = 32) -> Tensors:
    query, cache = _given(dtype, 1, 32, 1, size), (1, groups, 2048, size)
    keys, values = _given(dtype, *cache), _given(dtype, *cache)
    return [F.scaled_dot_product_attention(query, keys, values, enable_gqa=groups < 32)]


@lm.no_grad
def _decode_batch(dtype: DType, size: int, **options: Any) -> Tensors:
    """Sequences that have each reached a position of their own."""
    query, cache = _given(dtype, 3, 8, 1, size), (3, 2, 2048, size)
    keys, values = _given(dtype, *cache), _given(dtype, *cache)
    options |= {"is_causal": True, "query_offset": _given(lm.int32, 3) + 1500}
    return [F.scaled_dot_product_attention(query, keys, values, enable_gqa=True, **options)]


def _convolution(
    dtype: DType, image: Sequence[int], weight: Sequence[int], **options: int
) -> Tensors:
    convolve = functools.partial(F.conv2d, padding=weight[-1] // 2, **options)
    return _with_gradients(convolve, _given(dtype, *image), _given(dtype, *weight))


def _softmax(dtype: DType, width: int) -> Tensors:
    return _with_gradients(lambda x: F.softmax(x, -1), _given(dtype, 1024, width))


def _layer_norm(dtype: DType, width: int) -> Tensors:
    operands = _given(dtype, 4096, width), _given(dtype, width), _given(dtype, width)
    return _with_gradients(lambda x, *affine: F.layer_norm(x, (width,), *affine), *operands)


def _group_norm(dtype: DType) -> Tensors:
    operands = _given(dtype, 8, 320, 32, 32), _given(dtype, 320), _given(dtype, 320)
    return _with_gradients(lambda x, *affine: F.silu(F.group_norm(x, 32, *affine)), *operands)


def _cross_entropy(dtype: DType) -> Tensors:
    labels = _given(lm.int64, 512)
    return _with_gradients(lambda x: F.cross_entropy(x, labels), _given(dtype, 512, 50257))


def _of_matrix(dtype: DType, function: Callable[[lm.Tensor], lm.Tensor], *shape: int) -> Tensors:
    with lm.no_grad():
        return [function(_given(dtype, *shape))]


def _training(dtype: DType) -> Tensors:
    """Two steps, since the first one also makes the optimiser's state."""
    model = GPT2(GPT2Config(n_layer=2))
    lm.realize(*model.parameters())
    optimiser = lm.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(2):
        with lm.amp.autocast(dtype=dtype):
            logits = model(_given(lm.int64, 4, 1024))
            loss = F.cross_entropy(logits.flatten(0, 1), _given(lm.int64, 4 * 1024))
        del logits
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return [loss]


def _fourier(
    dtype: DType, function: Callable[..., lm.Tensor], shape: Sequence[int], axis: int = 1
) -> Tensors:
    return [as_pairs(function(_given(dtype, *shape).detach(), axis=axis))]


def _factored(dtype: DType, function: Callable[..., Any], *shape: int) -> Tensors:
    with lm.no_grad():
        found = function(_given(dtype, *shape) + shape[-1] * lm.eye(*shape[-2:], dtype=dtype))
    return found if isinstance(found, tuple) else [found]


def _complex(dtype: DType, function: Callable[[lm.Tensor], lm.Tensor]) -> Tensors:
    return [as_pairs(function(from_pairs(_given(dtype, 1024, 1024, 2))))]


def _workloads() -> Iterator[tuple[str, Workload]]:
    def case(
        name: str, function: Callable[..., Tensors], dtype: DType, *arguments: Any, **options: Any
    ) -> tuple[str, Workload]:
        work = functools.partial(function, dtype, *arguments, **options)
        return f"{name}-{dtype.name}", Workload(work, dtype, name.startswith("generic"))

    half, single = common = lm.float16, lm.float32
    floats = (*common, lm.bfloat16)
    for dtype in (*floats, lm.float64, lm.int32, lm.int64, lm.int8):
        yield case("matmul", _product, dtype, 2048, 2048, 2048)
        yield case("matmul-nt", _product, dtype, 2048, 2048, 2048, "right")
        yield case("matmul-ragged", _product, dtype, 1001, 1515, 771)
        yield case("matvec", _product, dtype, 1, 4096, 4096, "right")
    for dtype in floats:
        yield case("matmul-tn", _product, dtype, 2048, 2048, 2048, "left")
        yield case("matmul-gelu", _layer, dtype, 4096)
    for dtype in common:
        yield case("matmul-short", _layer, dtype, 128)
        yield case("matmul-logits", _product, dtype, 20, 50257, 768)
        yield case("matvec-nn", _product, dtype, 1, 4096, 4096)
        yield case("matvec-8", _product, dtype, 8, 4096, 4096, "right")
        yield case("matvec-8-nn", _product, dtype, 8, 4096, 4096)
        yield case("matvec-norm", _normed_vector, dtype)
        yield case("matvec-gated", _gated, dtype, None)
    for name, format in FORMATS.items():
        yield case(f"matmul-{name}", _quantised, half, format, 512)
        yield case(f"matvec-{name}", _quantised, half, format, 1)
        yield case(f"matvec-8-{name}", _quantised, half, format, 8)
    for rows in (1, 512):
        yield case(f"product-{rows}-Q5_F", _quantised, half, WIDE_FORMATS["Q5_F"], rows)
    for name in ("Q3_K", "Q4_K", "MXFP4"):  # their blocks are multiples of 2, 16 and 1 bytes
        yield case(f"repack-{name}", _repacked, half, FORMATS[name])
    yield case("matvec-gated-Q4_K", _gated, half, FORMATS["Q4_K"])
    yield case("matvec-siblings", _siblings, half)
    yield case("matvec-experts-Q4_K", _experts, half, 2, FORMATS["Q4_K"])
    yield case("matmul-experts-Q4_K", _experts, half, 1024, FORMATS["Q4_K"])
    yield case("matmul-experts", _experts, half, 1024, None)

    for dtype in common:
        for size in (64, 128):
            yield case(f"attention-{size}", _attention, dtype, size)
            yield case(f"decode-{size}", _decode, dtype, size)
            yield case(f"attention-gradient-{size}", _attention, dtype, size, gradients=True)
    yield case("attention-ragged-64", _attention, half, 64, 333)
    yield case("attention-full-64", _attention, half, 64, is_causal=False)
    yield case("attention-masked-128", _masked_attention, half)
    yield case("decode-256", _decode, half, 256, 8)
    yield case("decode-grouped-128", _decode, half, 128, 8)
    # The window and the cap are small enough to matter on the shapes whose values are tested.
    capped = {"window": 200, "softcap": 5.0}
    yield case("attention-window-256", _attention, half, 256, query_offset=40, **capped)
    yield case("attention-gradient-window-64", _attention, half, 64, gradients=True, **capped)
    yield case("attention-gradient-dropout-64", _attention, half, 64, gradients=True, dropout_p=0.1)
    yield case("decode-window-256", _decode_batch, half, 256, window=1024, softcap=5.0)

    for dtype in common:
        yield case("conv-3x3", _convolution, dtype, (32, 128, 28, 28), (128, 128, 3, 3))
    yield case("conv-7x7", _convolution, half, (32, 3, 224, 224), (64, 3, 7, 7), stride=2)
    yield case("conv-ragged", _convolution, single, (8, 64, 57, 57), (130, 64, 5, 5), stride=2)
    yield case("conv-depthwise", _convolution, half, (32, 96, 56, 56), (96, 1, 3, 3), groups=96)

    for dtype in common:
        yield case("softmax-4096", _softmax, dtype, 4096)
        yield case("softmax-32000", _softmax, dtype, 32000)
        yield case("layer-norm-768", _layer_norm, dtype, 768)
        yield case("layer-norm-4096", _layer_norm, dtype, 4096)
        yield case("layer-norm-16384", _layer_norm, dtype, 16384)
        yield case("cross-entropy", _cross_entropy, dtype)
    yield case("softmax-128", _softmax, single, 128)
    yield case("layer-norm-1001", _layer_norm, single, 1001)
    yield case("group-norm", _group_norm, half)
    for name, function, shape in (
        ("sum-all", lambda x: x.sum(), (4096, 4096)),
        ("sum-rows", lambda x: x.sum(1), (4096, 4096)),
        ("sum-columns", lambda x: x.sum(0), (4096, 4096)),
        ("argmax", lambda x: x.argmax(1), (64, 50257)),
        ("transpose", lambda x: x.T + 1, (4096, 4096)),
        ("scan-rows", lambda x: lm.cumsum(x, 1), (4096, 1000)),
        ("scan-long", lambda x: lm.cumsum(x, 0), (1 << 22,)),
        ("sort-rows", lm.sort, (4096, 1000)),
        ("sort-long", lm.argsort, (50257,)),
        ("sort-first", lambda x: lm.topk(x, 50).values, (64, 50257)),
        ("scan-odd", lambda x: lm.cumsum(x, 1), (4096, 1001)),
        ("compact", lambda x: run_routine(Compact(), x > 0)[0], (64, 50257)),
        ("stencil", lambda x: x[1:-1, :-2] + x[1:-1, 2:] + x[2:, 1:-1], (4096, 4096)),
    ):
        yield case(name, _of_matrix, single, function, *shape)

    yield case("fft-rows", _fourier, single, lm.fft.fft, (512, 8192))
    yield case("fft-rows", _fourier, lm.float64, lm.fft.rfft, (4096, 1000))
    yield case("fft-columns", _fourier, single, lm.fft.ifft, (1024, 4096), axis=0)
    yield case("fft-prime-factor", _fourier, single, lm.fft.ihfft, (8192, 31 * 16))

    for dtype in (single, lm.float64):
        yield case("inverse-16", _factored, dtype, lm.linalg.inv, 1000, 16, 16)
        yield case("svd-16", _factored, dtype, lm.linalg.svd, 100, 16, 16)
        yield case("qr-tall", _factored, dtype, lm.linalg.qr, 5000, 32)
    yield case("inverse-64", _factored, single, lm.linalg.inv, 64, 64)
    yield case("cholesky", _factored, single, lm.linalg.cholesky, 192, 192)
    yield case("eigh-31", _factored, single, lm.linalg.eigh, 100, 31, 31)
    yield case("complex-arithmetic", _complex, single, lambda z: lm.exp(z * z[0]) / (z * z + 9))

    yield case("gpt2", _training, lm.bfloat16)

    for dtype in common:
        yield case("generic-matmul", _layer, dtype, 1000)
    yield case("generic-matvec", _layer, half, 1)
    yield case("generic-attention-64", _attention, half, 64, 1000)
    yield case("generic-decode-128", _decode, half, 128)
    yield case("generic-layer-norm", _layer_norm, single, 768)


WORKLOADS = dict(_workloads())
