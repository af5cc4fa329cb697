"""How results are judged that need not equal the CPU's: random ones, and those with a choice."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from scipy import stats

from tools.torch_checks.calls import DEVICE, Call, Observed, upstream
from tools.torch_checks.comparing import require, require_alike, require_close, tensors

Judge = Callable[[Call, Observed, Observed], None]

#: By name, for the samples that draw random numbers on the CPU, and for the others.
RANDOM: dict[str, Judge] = {}
NOT_UNIQUE: dict[str, Judge] = {}


def _judges(table: dict[str, Judge], names: str, prefix: str = "") -> Callable[[Judge], Judge]:
    def enter(judge: Judge) -> Judge:
        table.update({prefix + name: judge for name in names.split()})
        return judge

    return enter


def prepared(name: str, call: Call) -> Call:
    """The call, changed where a device needs that."""
    if name == "tensor_split" and isinstance(call.args[1], torch.Tensor):  # it must be on the CPU
        x, places, *rest = call.args
        return replace(
            call, function=lambda x, **named: call.function(x, places, *rest, **named), args=(x,)
        )
    if name == "histogramdd" and isinstance(call.args[1], list):
        # Its manual requires edges that ascend, and our device refuses the samples' random ones.
        edges = [x.sort().values if isinstance(x, torch.Tensor) else x for x in call.args[1]]
        return replace(call, args=(call.args[0], edges))
    if "fractional_max_pool" in name or name.endswith("_lowrank"):
        return replace(call, function=functools.partial(_with_the_same_draws, call.function))
    return call


def _with_the_same_draws(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a Python function of PyTorch, giving it the same random numbers on every device."""
    generator = torch.Generator().manual_seed(0)

    def draw(original: Callable[..., Any], *size: int, dtype: Any, device: Any) -> Any:
        return original(*size, generator=generator).to(device, dtype)

    same = {name: functools.partial(draw, getattr(torch, name)) for name in ("rand", "randn")}
    with mock.patch.multiple(torch, **same):
        return function(*args, **kwargs)


# Random results


@_judges(RANDOM, "bernoulli cauchy exponential geometric log_normal multinomial normal uniform")
@_judges(RANDOM, "rand_like randint randint_like randn randn_like")
def _same_distribution(call: Call, ours: Observed, theirs: Observed) -> None:
    """A Kolmogorov-Smirnov test, on the elements of a few calls."""
    require_alike(ours.results, theirs.results, "result")
    call.compare(ours, theirs, ("gradients",))
    if not (size := theirs.results.numel()):
        return

    def pooled(device: str, count: int) -> torch.Tensor:
        calls = range(min(math.ceil(count / size), count // 16))
        drawn = torch.stack([call.observe(device, gradients=False).results for _ in calls])
        return (torch.view_as_real(drawn) if drawn.is_complex() else drawn).double().flatten()

    found, expected = pooled(DEVICE, 256), pooled("cpu", 1024)
    require(found.isfinite().all() or not expected.isfinite().all(), "a draw is not finite")
    require(found.frac().any() <= expected.frac().any(), "a draw is not whole")
    chance = stats.ks_2samp(found, expected, method="asymp").pvalue
    require(chance > 1e-6, "the distribution differs", f"p = {chance}")


@_judges(RANDOM, "dropout dropout2d dropout3d", "nn.functional.")
@_judges(RANDOM, "alpha_dropout feature_alpha_dropout", "nn.functional.")
def _dropped_or_kept(call: Call, ours: Observed, theirs: Observed) -> None:
    """Each element and its gradient are together as in one of many calls on the CPU."""
    require_alike(ours[:2], theirs[:2], "result")

    def pairs(observed: Observed) -> torch.Tensor:
        return torch.stack([observed.results, *observed.gradients]).double()

    gradients = bool(theirs.gradients)
    drawn = torch.stack([pairs(call.observe("cpu", gradients=gradients)) for _ in range(40)])
    nearest = (drawn - pairs(ours)).abs().sum(1, keepdim=True).argmin(0, keepdim=True)
    expected = drawn.take_along_dim(nearest, 0)[0].to(theirs.results.dtype)
    require_close([ours.results, *ours.gradients], list(expected), "result or gradient")


@_judges(RANDOM, "nn.functional.rrelu")
def _slopes_in_range(call: Call, ours: Observed, theirs: Observed) -> None:
    require_alike(ours[:2], theirs[:2], "result")
    x = call.args[0].detach()
    slopes = torch.where(x == 0, 1, ours.results / x)
    lower, upper = call.kwargs.get("lower", 1 / 8), call.kwargs.get("upper", 1 / 3)
    require_close(slopes, torch.where(x >= 0, 1, slopes.clamp(lower, upper)), "slope")
    for gradient in ours.gradients:
        require_close(gradient[x != 0], (upstream([x])[0] * slopes)[x != 0], "gradient")


@_judges(RANDOM, "scaled_dot_product_attention multi_head_attention_forward", "nn.functional.")
def _equal_without_dropout(call: Call, ours: Observed, theirs: Observed) -> None:
    """With dropout, the results are only held to be finite."""
    require_alike(ours[:2], theirs[:2], "result")
    for found, expected in zip(tensors(ours), tensors(theirs), strict=True):
        require(found.isfinite().all() or not expected.isfinite().all(), "a result is not finite")
    if "dropout_p" in call.kwargs:
        call = call.changed(dropout_p=0.0)
    else:
        names = inspect.signature(torch.nn.functional.multi_head_attention_forward).parameters
        at = list(names).index("dropout_p")
        call = replace(call, args=(*call.args[:at], 0.0, *call.args[at + 1 :]))
    call.compare(call.observe(DEVICE), call.observe("cpu"))


# Results with a choice


@_judges(NOT_UNIQUE, "empty empty_like empty_permuted empty_strided new_empty new_empty_strided")
def _any_values(call: Call, ours: Observed, theirs: Observed) -> None:
    require_alike(ours.results, theirs.results, "result")
    strides = replace(call, function=lambda *a, **k: call.function(*a, **k).stride())
    require(strides.observe(DEVICE).results == strides.observe("cpu").results, "strides differ")


def _any_of_equals(at: int, call: Call, ours: Observed, theirs: Observed) -> None:
    """Indices along the axis `args[at]` may differ where they pick equal elements."""
    x = torch.atleast_1d(call.args[0].detach())
    if call.kwargs.get("stable") or x.unique().numel() == x.numel():
        call.compare(ours, theirs)
        return
    require_alike(ours[:2], theirs[:2], "result")
    axis = call.args[at] if len(call.args) > at else call.kwargs.get("dim", -1)
    found, expected = tensors(ours.results), tensors(theirs.results)
    if len(found) == 2 or call.function is torch.argsort:
        pair = found.pop(), expected.pop()
        indices, others = (y if y.dim() == x.dim() else y.unsqueeze(axis) for y in pair)
        require(((indices >= 0) & (indices < x.shape[axis])).all(), "an index is out of range")
        require(indices.sort(axis).values.diff(dim=axis).all(), "an index repeats")
        require_close(x.gather(axis, indices), x.gather(axis, others), "indexed element")
    require_close(found, expected, "result")
    values, groups = x.unique(return_inverse=True)

    def by_value(gradient: torch.Tensor) -> torch.Tensor:
        return groups.flatten().bincount(gradient.flatten().double(), len(values)).float()

    require_close(*(list(map(by_value, y.gradients)) for y in (ours, theirs)), "gradient")


_judges(NOT_UNIQUE, "argsort median mode msort nanmedian sort")(
    functools.partial(_any_of_equals, 1)
)
_judges(NOT_UNIQUE, "kthvalue topk")(functools.partial(_any_of_equals, 2))


def _require_orthonormal(columns: torch.Tensor) -> None:
    products = columns.mH @ columns
    identity = torch.eye(products.shape[-1], dtype=products.dtype)
    require_close(products, identity.expand_as(products), "product of the vectors")


@_judges(NOT_UNIQUE, "svd svd_lowrank pca_lowrank")
def _singular_vectors(call: Call, ours: Observed, theirs: Observed) -> None:
    """The same values, with orthonormal vectors that give the same matrix."""
    require_alike(ours.results, theirs.results, "result")
    require_close(ours.results[1], theirs.results[1], "singular values")
    call.compare(ours, theirs, ("gradients",))

    def matrix(u: torch.Tensor, s: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return (u[..., : s.shape[-1]] * s[..., None, :]) @ v[..., : s.shape[-1]].mH

    require_close(matrix(*ours.results), matrix(*theirs.results), "product of the factors")
    _require_orthonormal(ours.results[0])
    _require_orthonormal(ours.results[2])


@_judges(NOT_UNIQUE, "linalg.svd")
def _singular_vectors_as_rows(call: Call, *both: Observed) -> None:
    turned = (x._replace(results=(*x.results[:2], x.results[2].mH)) for x in both)
    _singular_vectors(call, *turned)


@_judges(NOT_UNIQUE, "linalg.eigh linalg.eig")
def _eigenvectors(call: Call, ours: Observed, theirs: Observed) -> None:
    """The same values, and the same vectors but for a factor of magnitude 1."""
    require_alike(ours.results, theirs.results, "result")
    (values, vectors), (expected_values, expected) = ours.results, theirs.results
    phases = (vectors.conj() * expected).sum(-2, keepdim=True).sgn()
    require_close((values, vectors * phases), (expected_values, expected), "result")
    call.compare(ours, theirs, ("gradients",))
