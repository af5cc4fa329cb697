"""A few small programs that reach each kind of kernel, run on a device and on NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.runtime.device import Device

Program = Callable[[lm.Tensor, lm.Tensor], lm.Tensor]


def _special_values(x: lm.Tensor, y: lm.Tensor) -> lm.Tensor:
    odd = lm.asarray([np.nan, np.inf, -np.inf, 200.0, -200.0, 1.0, 3.0, 0.0])
    return lm.stack([odd * 0, F.relu(odd), lm.tanh(odd), odd + 1e8 - 1e8])


def _half_rounding(x: lm.Tensor, y: lm.Tensor) -> lm.Tensor:
    return x.astype(lm.float16) + 2048 - 2048


def _integers(x: lm.Tensor, y: lm.Tensor) -> lm.Tensor:
    return ((x * 16).astype(lm.int64) * (2**40 + 5) // -7 % 1001).astype(lm.int32)


def _writes(x: lm.Tensor, y: lm.Tensor) -> lm.Tensor:
    z = x[:, :48] * 2
    z[lm.asarray([5, 1])] = 7
    z += z.T
    return z


def _attention(x: lm.Tensor, y: lm.Tensor) -> lm.Tensor:
    query, key = (z.reshape(1, 2, -1, 16).astype(lm.float16) for z in (x[:16], y[:16]))
    return F.scaled_dot_product_attention(query, key, key, is_causal=True)


def _gradient(x: lm.Tensor, y: lm.Tensor) -> lm.Tensor:
    gradient: lm.Tensor = lm.grad(lambda z: (F.layer_norm(z, (64,)) * y).sum())(x)
    return gradient


#: Each with its tolerance, relative and absolute.
PROGRAMS: dict[str, tuple[Program, float]] = {
    "elementary functions": (lambda x, y: lm.exp(x) * lm.sin(y) - lm.sqrt(abs(x)) / 3, 1e-5),
    "NaN and infinities": (_special_values, 1e-6),
    "half-precision rounding": (_half_rounding, 0),
    "64-bit integers": (_integers, 0),
    "writes": (_writes, 0),
    "softmax": (lambda x, y: F.softmax(x, -1), 1e-5),
    "a long sum": (lambda x, y: (x[:, None] * y).sum(), 1e-3),
    "float32 matmul": (lambda x, y: F.relu(x @ y.T + 1), 1e-4),
    "float16 matmul": (lambda x, y: x.astype(lm.float16) @ y.astype(lm.float16).T, 4e-3),
    "attention": (_attention, 4e-3),
    "a gradient": (_gradient, 1e-4),
}


def self_test(device: Device) -> Iterator[tuple[str, str | None]]:
    """Each program's name, with what went wrong if anything did."""
    arrays = np.random.default_rng(0).normal(size=(2, 48, 64)).astype(np.float32)

    def result(program: Program, where: Device | str) -> np.typing.NDArray[np.float64]:
        with lm.default_device(where):
            return program(*map(lm.asarray, arrays)).numpy().astype(np.float64)

    for name, (program, tolerance) in PROGRAMS.items():
        try:
            found = result(program, device)
        except (lm.DeviceError, lm.CompileError, lm.CheckError, MemoryError) as error:
            yield name, f"{type(error).__name__}: {error}"
            continue
        expected = result(program, "numpy")
        wrong = ~np.isclose(found, expected, tolerance, tolerance, equal_nan=True)
        if wrong.any():
            first = f"the first is {found[wrong][0]:.7g}, not {expected[wrong][0]:.7g}"
            yield name, f"{wrong.sum()} of {wrong.size} values differ from NumPy's; {first}"
        else:
            yield name, None
