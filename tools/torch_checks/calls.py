"""One of OpInfo's samples, as a call that can be made on any device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from tools.torch_checks.comparing import mapped, on_cpu, require, require_close, tensors

DEVICE = "lazyml"
_WIDE = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
_WIDE[torch.complex64] = torch.complex128


class Observed(NamedTuple):
    """What a call did, on the CPU."""

    results: Any
    #: Of the inputs that require one, under the same random gradient of each result.
    gradients: list[torch.Tensor]
    #: All elements of the inputs' storages afterwards.
    storages: list[torch.Tensor]


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Makes the results unique for their gradient, as by dropping the signs of eigenvectors.
    canonical: Callable[[Any], Any] = field(default=lambda results: results)

    def changed(self, **kwargs: Any) -> Call:
        return replace(self, kwargs=self.kwargs | kwargs)

    def observe(self, device: str, *, wide: bool = False, gradients: bool = True) -> Observed:
        """Make the call on copies of the arguments, which are in float64 if `wide`."""
        copier = _Copier(device, wide, gradients)
        args, kwargs = mapped(copier, (self.args, self.kwargs))
        with contextlib.nullcontext() if copier.storages else torch.device(device):
            results = self.function(*args, **kwargs)
        places = {x.device.type for x in tensors(results)}
        require(places <= {device}, "a result is on another device")
        found = _gradients(self.canonical(results), copier.variables) if copier.variables else []
        return Observed(*on_cpu((results, found, list(copier.storages.values()))))

    def precisely(self, gradients: bool = True) -> Observed | None:
        try:
            return self.observe("cpu", wide=True, gradients=gradients)
        except (RuntimeError, TypeError):
            return None

    def compare(self, ours: Observed, theirs: Observed, parts: tuple[str, ...] = ()) -> None:
        """Require that these fields, or all, are close."""
        for part in parts or Observed._fields:
            require_close(
                getattr(ours, part),
                getattr(theirs, part),
                part.removesuffix("s"),
                lambda part=part: getattr(self.precisely(bool(theirs.gradients)), part, None),
            )


class _Copier:
    """Copies arguments to a device with their strides and offsets. Aliases stay aliases."""

    def __init__(self, device: str, wide: bool, gradients: bool) -> None:
        self._device, self._gradients = device, gradients
        self._dtypes = _WIDE if wide else {}
        self._copies: dict[int, torch.Tensor] = {}
        self.storages: dict[Any, torch.Tensor] = {}
        self.variables: list[torch.Tensor] = []

    def __call__(self, x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return self._dtypes.get(x, x)
        if isinstance(x, str | torch.device) and str(x) == "cpu":
            return type(x)(self._device)
        if not isinstance(x, torch.Tensor):
            return x
        if id(x) not in self._copies:
            self._copies[id(x)] = copy = self._copy(x.detach())
            if x.requires_grad and self._gradients:
                self.variables.append(copy.requires_grad_())
        return self._copies[id(x)]

    def _copy(self, x: torch.Tensor) -> torch.Tensor:
        if x.layout != torch.strided or x.is_conj() or x.is_neg():
            return x.to(self._device, self(x.dtype), copy=True)
        storage = x.untyped_storage()
        key = storage.data_ptr() or object(), x.dtype
        if key not in self.storages:
            is_whole = x.is_contiguous() and x.nbytes == storage.nbytes()
            whole = x if is_whole else torch.empty(0, dtype=x.dtype).set_(storage)
            self.storages[key] = whole.to(self._device, self(x.dtype), copy=True)
        return self.storages[key].as_strided(x.shape, x.stride(), x.storage_offset()).detach()


def _gradients(results: Any, variables: list[torch.Tensor]) -> list[torch.Tensor]:
    outputs = [x for x in tensors(results) if x.requires_grad]
    if not outputs:
        return []
    found = torch.autograd.grad(outputs, variables, upstream(outputs), allow_unused=True)
    pairs = zip(found, variables, strict=True)
    return [torch.zeros(x.shape, dtype=x.dtype) if grad is None else grad for grad, x in pairs]


def upstream(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Random gradients of results. They are the same in every dtype, as bfloat16 holds them."""
    generator = torch.Generator().manual_seed(0)

    def draw(like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape, generator=generator).bfloat16().float()

    drawn = [torch.complex(draw(x), draw(x)) if x.is_complex() else draw(x) for x in outputs]
    return [values.to(x.device, x.dtype) for values, x in zip(drawn, outputs, strict=True)]
