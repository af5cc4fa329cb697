"""Decides whether the device's result is the CPU's. All tolerances are here."""

from __future__ import annotations

import contextlib
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from tools.torch_checks.outcomes import Outcome, Verdict

#: Relative and absolute. For float32, PyTorch's `test_compare_cpu` allows CUDA 1e-3 and XPU 1e-4.
#: A half may be off by two units in the last place. Integers are exact.
_TOLERANCES = {
    torch.float64: 1e-7,
    torch.float32: 1e-4,
    torch.float16: 2**-9,
    torch.bfloat16: 2**-6,
}
#: An ill-conditioned result may be this many times as far from float64's as the CPU's own is.
_SLACK = 4


class MismatchError(AssertionError):
    """The device's result is wrong. The arguments are what is wrong, and the details."""


def require(holds: Any, what: str, details: str = "") -> None:
    if not holds:
        raise MismatchError(what, details)


@contextlib.contextmanager
def recorded(outcome: Outcome, place: str, form: str = "") -> Iterator[None]:
    """Turn an exception into a verdict. `place` begins its details, and `form` ends its summary."""
    try:
        yield
    except MismatchError as error:
        outcome.add(Verdict.WRONG, f"{error.args[0]}{form}", f"{place}\n{error.args[1]}")
    except NotImplementedError as error:
        outcome.add(Verdict.RAISES, str(error).partition("\n")[0].partition(" To run")[0], place)
    except Exception as error:
        summary = f"{type(error).__name__}{form}: {error}".partition("\n")[0]
        frames = traceback.extract_tb(error.__traceback__)[-6:]
        lines = [place, *(f"{x.filename}:{x.lineno} in {x.name}" for x in frames)]
        outcome.add(Verdict.ERROR, summary, "\n".join(lines))


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """`x` with `function` applied to all that is not a list, tuple or dict."""
    if isinstance(x, dict):
        return {key: mapped(function, item) for key, item in x.items()}
    if type(x) in (list, tuple):
        return type(x)(mapped(function, item) for item in x)
    if isinstance(x, tuple) and not isinstance(x, torch.Size):
        items = [mapped(function, item) for item in x]
        return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)
    return function(x)


def leaves(x: Any) -> Iterator[Any]:
    if isinstance(x, Mapping | list | tuple):
        for item in x.values() if isinstance(x, Mapping) else x:
            yield from leaves(item)
    else:
        yield x


def tensors(x: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(x) if isinstance(leaf, torch.Tensor)]


def on_cpu(x: Any) -> Any:
    return mapped(lambda y: y.detach().cpu() if isinstance(y, torch.Tensor) else y, x)


def require_alike(actual: Any, expected: Any, what: str) -> None:
    """The same number of results, with the same shapes and dtypes."""
    ours, theirs = (
        [(tuple(y.shape), y.dtype) if isinstance(y, torch.Tensor) else type(y) for y in leaves(x)]
        for x in (actual, expected)
    )
    require(ours == theirs, f"{what}: shapes or dtypes differ", f"{ours}, expected {theirs}")


def require_close(
    actual: Any, expected: Any, what: str, precise: Callable[[], Any] | None = None
) -> None:
    """Compare results that are on the CPU.

    `precise` gives the expected ones computed in float64, and is called only to decide a miss.
    """
    require_alike(actual, expected, what)
    for at, (ours, theirs) in enumerate(zip(leaves(actual), leaves(expected), strict=True)):
        if isinstance(theirs, float | complex):
            ours, theirs = torch.tensor(ours), torch.tensor(theirs)
        if not isinstance(theirs, torch.Tensor):
            require(ours == theirs, f"{what} {at} differs", f"{ours!r}, expected {theirs!r}")
            continue
        if theirs.layout != torch.strided:
            ours, theirs = ours.to_dense(), theirs.to_dense()
        tolerance = _TOLERANCES.get(theirs.dtype.to_real(), 0)
        misses = _misses(ours, theirs, tolerance)
        if misses.any() and tolerance and precise and (truth := precise()) is not None:
            misses &= _far_from(list(leaves(truth))[at], ours, theirs, tolerance)
        if misses.any():
            place = tuple(misses.nonzero()[0].tolist())
            details = f"{int(misses.sum())} of {misses.numel()} elements; at {place}, "
            details += f"{ours[place].item()}, expected {theirs[place].item()}"
            raise MismatchError(f"{what} {at} differs", details)


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def _misses(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> torch.Tensor:
    if not tolerance:
        return ours != theirs
    return ~torch.isclose(_widened(ours), _widened(theirs), tolerance, tolerance, equal_nan=True)


def _far_from(truth: Any, ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> Any:
    if not isinstance(truth, torch.Tensor) or truth.shape != ours.shape:
        return True
    error = (_widened(theirs) - truth).abs().nan_to_num(0, 0, 0).max()
    # A larger error is a jump, as of `floor`, and excuses nothing.
    most = math.sqrt(tolerance) * truth.abs().nan_to_num(0, 0, 0).max()
    is_as_near = (_widened(ours) - truth).abs() <= min(_SLACK * error, most)
    return _misses(ours, truth.to(ours.dtype), tolerance) & ~is_as_near
