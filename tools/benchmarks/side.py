"""What a workload is written against, so that one definition serves lazyml and PyTorch.

This is lazyml's side, which needs no PyTorch. `torch_side.py` has the other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import lazyml as lm

#: It does the work once, and gives a tuple of the tensors that are checked.
Step = Callable[[], tuple[Any, ...]]
#: `lm.capture` traces up to three calls, so the last of these steps is a replay.
CHECKED_STEPS = 4


class WrongResultError(AssertionError):
    """The sides disagree."""


class Side:
    """Both sides draw their data and weights from lazyml with one seed, so they get the same."""

    library: Any = lm

    def __init__(self, captured: bool = True) -> None:
        self.captured = captured
        self.functional = self.library.nn.functional
        self._bytes_before = self.bytes_in_use()
        lm.random.seed(0)

    def tensor(self, values: lm.Tensor) -> Any:
        return values.realize()

    def normal(self, *shape: int, dtype: str = "float32") -> Any:
        return self.tensor(lm.random.randn(*shape).astype(dtype))

    def integers(self, high: int, *shape: int) -> Any:
        return self.tensor(lm.random.randint(0, high, shape))

    def images(self, *shape: int, dtype: str = "float32") -> Any:
        return self.normal(*shape, dtype=dtype)

    def model(self, make: Callable[[Any], Any]) -> Any:
        """The module that `make(library)` builds."""
        model = make(lm)
        lm.realize(*model.state_dict().values())
        return model

    def optimiser(self, name: str, model: Any, **options: float) -> Any:
        return getattr(lm.optim, name)(model.parameters(), **options)

    def autocast(self) -> Any:
        return lm.amp.autocast(dtype=lm.bfloat16)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Marks the part of a step that `torch.compile` may be given."""
        return function

    def step(self, function: Callable[..., Any], *inputs: Any) -> Step:
        captured = lm.capture(function)

        def plain() -> tuple[Any, ...]:
            lm.realize(*(results := as_tuple(function(*inputs))))
            return results

        def replayed() -> tuple[Any, ...]:
            replays, results = captured.replay_count, as_tuple(captured(*inputs))
            if captured.replay_count == replays:  # its results may be pending, and so cost nothing
                lm.realize(*results)
            return results

        return replayed if self.captured else plain

    def expression(self, function: Callable[..., Any], *inputs: Any) -> Step:
        return self.step(self.compiled(function), *inputs)

    def inference(self, model: Any, *inputs: Any) -> Step:
        return self.expression(model.eval().requires_grad_(False), *inputs)

    def training(
        self, loss_of: Callable[..., Any], optimiser: Any, *inputs: Any, autocast: bool = True
    ) -> Step:
        """Steps on one batch, which give the loss."""
        loss_of = self.compiled(loss_of)

        def in_bfloat16(*batch: Any) -> Any:
            with self.autocast():
                return loss_of(*batch)

        forward = in_bfloat16 if autocast else loss_of

        def train(*batch: Any) -> Any:
            loss = forward(*batch)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            return loss.detach()

        return self.step(train, *inputs)

    def synchronize(self) -> None:
        lm.synchronize()

    def bytes_in_use(self) -> int:
        return lm.stats().bytes_in_use

    def peak_bytes(self, step: Step) -> int:
        """The most memory that this side's tensors take during one more step."""
        lm.reset_peak_bytes()
        step()
        return lm.stats().peak_bytes - self._bytes_before


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)
