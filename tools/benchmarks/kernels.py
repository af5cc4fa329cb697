"""Single kernels."""

from __future__ import annotations

import torch
import torch.nn.functional as TF
from torch.nn.attention import SDPBackend, sdpa_kernel

import lazyml as lm
import lazyml.nn.functional as F
from tools.benchmarks.timing import Result, check, compare, random_pair, time_ours, time_torch


def chain() -> Result:
    return compare(
        lambda a, b, c: F.relu(a * b + c) * 2,
        lambda a, b, c: torch.relu(a * b + c) * 2,
        *(random_pair(1 << 26) for _ in range(3)),
    )


def total() -> Result:
    return compare(lm.sum, torch.sum, random_pair(1 << 26), tolerance=1e-3)


def softmax() -> Result:
    return compare(lambda x: F.softmax(x, -1), lambda x: x.softmax(-1), random_pair(8192, 4096))


def layer_norm() -> Result:
    return compare(
        lambda x, weight, bias: F.layer_norm(x, (4096,), weight, bias),
        lambda x, weight, bias: TF.layer_norm(x, (4096,), weight, bias),
        random_pair(8192, 4096),
        random_pair(4096),
        random_pair(4096),
    )


def matmul(dtype: str) -> Result:
    pairs = [random_pair(4096, 4096, dtype=dtype) for _ in range(2)]
    tolerance = 1e-5 if dtype == "float32" else 1e-3
    result = compare(lambda a, b: a @ b.T, lambda a, b: a @ b.T, *pairs, tolerance=tolerance)
    rates = (2 * 4096**3 / time / 1e12 for time in (result.ours, result.reference))
    result.note = "{:.0f} and {:.0f} TFLOP/s".format(*rates)
    return result


def attention() -> Result:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return compare(
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
            lambda q, k, v: TF.scaled_dot_product_attention(q, k, v, is_causal=True),
            *(random_pair(4, 16, 2048, 64, dtype="float16") for _ in range(3)),
            tolerance=2e-3,
        )


def attention_with_gradients() -> Result:
    pairs = [random_pair(4, 16, 2048, 64, dtype="float16") for _ in range(4)]
    (*mine, my_seed), (*other, other_seed) = zip(*pairs, strict=True)
    for tensor in (*mine, *other):
        tensor.requires_grad_()

    def ours() -> list[lm.Tensor]:
        for tensor in mine:
            tensor.grad = None
        F.scaled_dot_product_attention(*mine, is_causal=True).backward(my_seed)
        gradients = [tensor.grad for tensor in mine]
        lm.realize(*gradients)
        return gradients

    def theirs() -> tuple[torch.Tensor, ...]:
        output = TF.scaled_dot_product_attention(*other, is_causal=True)
        return torch.autograd.grad(output, other, other_seed)

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for got, expected in zip(ours(), theirs(), strict=True):
            check(got, expected, 4e-3)
        return Result(time_ours(ours), time_torch(theirs))
