"""Work for Oclgrind, an OpenCL simulator that reports races and accesses out of bounds.

Shapes are ragged, and just large enough for each template's loops to come round again.
"""

import dataclasses
import os

import numpy as np

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.ir.sizes import round_up
from lazyml.runtime import compiled, memory
from tests.support.gradients import with_gradients

attend = F.scaled_dot_product_attention


def given(*shape, dtype=lm.float32):
    return lm.asarray(np.random.default_rng(shape).normal(size=shape), dtype, requires_grad=True)


def windowed(*operands):
    offsets = lm.asarray([20, -3], lm.int32)
    return attend(*operands, is_causal=True, query_offset=offsets, window=11, softcap=2.0)


WORK = {
    "matmul": lambda: [given(19, 53) @ given(53, 21), given(18, 40) @ given(20, 40).T],
    "matrix_vector": lambda: [
        given(3, 203) @ given(203, 9),
        F.layer_norm(given(1, 96), (96,)) @ given(11, 96).T,
        given(2, 64) @ given(9, 64).detach().quantize("Q4_0").T,
        *(x @ given(lines, 70).T for x in [F.layer_norm(given(2, 70), (70,))] for lines in (9, 14)),
        lm.grouped_matmul(given(2, 20), given(3, 20, 9), [2, 1]),
    ],
    "attention": lambda: with_gradients(attend, *(given(1, 1, n, 6) for n in (33, 35, 35))),
    "decoding": lambda: [attend(*(given(1, 1, n, 20) for n in (1, 150, 150)))],
    "window": lambda: [
        *with_gradients(windowed, *(given(2, 1, n, 4) for n in (9, 35, 35))),
        windowed(*(given(2, 1, n, 4) for n in (1, 35, 35))),
    ],
    "rows": lambda: [
        *with_gradients(lambda x: F.layer_norm(x, (301,)), given(3, 301)),
        F.softmax(given(130, 5), 0),
        lm.argmax(given(2, 1500), 1),
    ],
    "scans": lambda: [lm.cumsum(given(2500)), lm.cumsum(given(101, 3), 0)],
    "sorts": lambda: [lm.sort(given(300)), lm.argsort(given(3, 37), 1)],
    "radix": lambda: [lm.argsort((given(1100) * 30).astype(lm.int8)), lm.topk(given(1100), 2)[1]],
    "counts": lambda: [
        lm.flatnonzero(given(4200) > 0),
        lm.bincount((given(16_400) > 0).astype(lm.int32)),
    ],
    "fourier": lambda: [
        lm.fft.rfft(given(3, 60)),
        lm.fft.irfft2(given(1100, 3), (1100, 3)),
        lm.fft.fft(given(37, 4)),
    ],
    "factors": lambda: [
        lm.linalg.solve(given(7, 5, 5) + 4 * lm.eye(5), given(7, 5, 2)),
        lm.linalg.cholesky(given(37, 37) + 40 * lm.eye(37)),
        lm.linalg.qr(given(67, 3).detach(), "r"),
        *map(abs, (*lm.linalg.eigh(given(3, 5, 5)), *lm.linalg.svd(given(2, 3, 3)))),
    ],
    "narrow": lambda: [
        given(7, 3).astype(lm.int8) + 1,
        given(5) > 0,
        lm.pad(given(3, 5, dtype=lm.float16), 1),
    ],
}


def simulator():
    """Changes the process: every buffer gets an allocation of its own, with nothing to spare."""
    os.cpu_count = lambda: 1  # Oclgrind cannot compile in several threads
    memory.block_size = lambda nbytes, alignment, largest: round_up(nbytes, 4) or 4
    device = lm.get_device("opencl")
    assert "Oclgrind" in device.info.model
    device.pool._slab_bytes = 0
    device.capabilities = dataclasses.replace(
        device.capabilities, emulated=False, max_workgroup_size=64
    )
    return device


def run(name, generic):
    if generic:
        compiled._EXACT_SIZES = 0
    with lm.default_device(simulator()):
        found = WORK[name]()
        lm.realize(*found)
    with lm.default_device("numpy"):
        for ours, theirs in zip(found, WORK[name](), strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-4, atol=1e-4)
