"""PyTorch's side of a workload, and the check that two sides agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import lazyml as lm
from tools.benchmarks.side import CHECKED_STEPS, Side, Step, WrongResultError, as_tuple


class TorchSide(Side):
    """Eager PyTorch at its fastest: fused optimisers, channels-last images and cuDNN's search."""

    library = torch

    def __init__(self, device: str | None = None) -> None:
        self.device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        self._weights: list[tuple[torch.nn.Module, dict[str, torch.Tensor]]] = []
        self._optimisers: list[torch.optim.Optimizer] = []
        if self.device == "cuda":
            torch.backends.cudnn.benchmark = True
        torch.manual_seed(0)
        super().__init__(captured=False)

    def tensor(self, values: lm.Tensor) -> torch.Tensor:
        return to_torch(values).to(self.device)

    def images(self, *shape: int, dtype: str = "float32") -> torch.Tensor:
        return self.normal(*shape, dtype=dtype).to(memory_format=torch.channels_last)

    def model(self, make: Callable[[Any], Any]) -> torch.nn.Module:
        weights = {name: to_torch(x) for name, x in super().model(make).state_dict().items()}
        with torch.device(self.device):
            model = make(torch).to(memory_format=torch.channels_last)
        model.load_state_dict(weights)
        self._weights.append((model, weights))
        return model

    def optimiser(self, name: str, model: Any, **options: float) -> torch.optim.Optimizer:
        if name != "SGD":
            options["capturable"] = self.device == "cuda"
        optimiser = getattr(torch.optim, name)(model.parameters(), fused=True, **options)
        self._optimisers.append(optimiser)
        return optimiser

    def autocast(self) -> Any:
        return torch.autocast(self.device, torch.bfloat16)

    def step(self, function: Callable[..., Any], *inputs: Any) -> Step:
        return lambda: as_tuple(function(*inputs))

    def graphed(self, step: Step) -> Step:
        """The step as one CUDA graph, which starts again from the first weights."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(graph, stream=stream):
            results = step()
        for model, weights in self._weights:
            model.load_state_dict(weights)
        for optimiser in self._optimisers:
            for state in optimiser.state.values():
                for tensor in state.values():
                    tensor.zero_()

        def replay() -> tuple[Any, ...]:
            graph.replay()
            return results

        return replay

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def bytes_in_use(self) -> int:
        return torch.cuda.memory_allocated()

    def peak_bytes(self, step: Step) -> int:
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() - self._bytes_before


class CompiledSide(TorchSide):
    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # Otherwise a function that an earlier row compiled would get slower, generic kernels.
        return torch.compile(function, dynamic=False)


class FlashSide(TorchSide):
    """Attention is held to FlashAttention-2, which some targets name."""

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return sdpa_kernel(SDPBackend.FLASH_ATTENTION)(function)


def to_torch(tensor: lm.Tensor) -> torch.Tensor:
    """A copy on the CPU. Quantised weights are decoded."""
    if tensor.dtype == lm.bfloat16:
        return to_torch(tensor.astype(lm.float32)).bfloat16()
    return torch.tensor((tensor.dequantize() if tensor.quantization else tensor).numpy())


def results_of(step: Step) -> list[torch.Tensor]:
    """Copies of the results of the first and the last of a few steps."""

    def copies() -> list[torch.Tensor]:
        return [to_torch(x) if isinstance(x, lm.Tensor) else x.detach().clone() for x in step()]

    first = copies()
    for _ in range(CHECKED_STEPS - 2):
        step()
    return first + copies()


def check(
    name: str, results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], tolerance: float
) -> None:
    """Compare with eager PyTorch's results, by the norm of the difference over the norm of its."""
    for got, wanted in zip(results, expected, strict=True):
        if got.shape != wanted.shape:
            raise WrongResultError(f"{name} gives the shape {got.shape}, not {wanted.shape}")
        wanted = wanted.to(torch.promote_types(wanted.dtype, torch.float64))
        error = float((got.to(wanted) - wanted).norm() / wanted.norm())
        if not error <= tolerance:
            raise WrongResultError(f"{name} differs from eager PyTorch by {error:.1e}")


def checked_pair(
    workload: Callable[[Side], Step], tolerance: float, device: str | None = None
) -> tuple[Step, Step]:
    """lazyml's step without capture, and eager PyTorch's, once they have been seen to agree."""
    ours, theirs = workload(Side(captured=False)), workload(TorchSide(device))
    check("lazyml", results_of(ours), results_of(theirs), tolerance)
    return ours, theirs
