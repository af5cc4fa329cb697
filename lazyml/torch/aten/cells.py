"""The gates of `LSTMCell` and `GRUCell`. A *workspace* holds what their backward passes read."""

from __future__ import annotations

from typing import Any

import torch

from lazyml import ops
from lazyml.nn.functional.recurrence import gru_gates, gru_step, lstm_gates, lstm_step
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.defining import describes
from lazyml.torch.aten.promotion import wide
from lazyml.torch.table import lowers


def _or_zero(x: Tensor | None) -> Any:
    return 0 if x is None else wide(x)


@lowers("_thnn_fused_lstm_cell")
def lstm_cell(new: Tensor, old: Tensor, cell: Tensor, new_bias: Any, old_bias: Any) -> Any:
    products = wide(new) + _or_zero(new_bias), wide(old) + _or_zero(old_bias)
    return *lstm_step(*products, (wide(cell),)), ops.concat(lstm_gates(*products), -1)


@lowers("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    of_output: Any, of_cell: Any, before: Tensor, after: Tensor, workspace: Tensor, has_bias: bool
) -> Any:
    if of_output is None and of_cell is None:
        return None, None, None
    enter, keep, candidate, show = ops.split(wide(workspace), 4, -1)
    of_output, shown = _or_zero(of_output), ops.tanh(wide(after))
    of_cell = _or_zero(of_cell) + of_output * show * (1 - shown * shown)
    parts = (
        of_cell * candidate * enter * (1 - enter),
        of_cell * wide(before) * keep * (1 - keep),
        of_cell * enter * (1 - candidate * candidate),
        of_output * shown * show * (1 - show),
    )
    of_gates = ops.concat(parts, -1)
    return of_gates, of_cell * keep, of_gates.sum(0) if has_bias else None


@lowers("_thnn_fused_gru_cell")
def gru_cell(new: Tensor, old: Tensor, state: Tensor, new_bias: Any, old_bias: Any) -> Any:
    new, old, state = wide(new) + _or_zero(new_bias), wide(old) + _or_zero(old_bias), wide(state)
    workspace = *gru_gates(new, old), state, ops.split(old, 3, -1)[2]
    return *gru_step(new, old, (state,)), ops.concat(workspace, -1)


@lowers("_thnn_fused_gru_cell_backward")
def gru_cell_backward(gradient: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    gradient = wide(gradient)
    reset, keep, candidate, state, old = ops.split(wide(workspace), 5, -1)
    of_candidate = gradient * (1 - keep) * (1 - candidate * candidate)
    of_reset = of_candidate * old * reset * (1 - reset)
    of_keep = gradient * (state - candidate) * keep * (1 - keep)
    of_gates = [
        ops.concat((of_reset, of_keep, x), -1) for x in (of_candidate, of_candidate * reset)
    ]
    return *of_gates, gradient * keep, *(x.sum(0) if has_bias else None for x in of_gates)


@describes("_thnn_fused_gru_cell")
def _gru_cell_on_meta(new: Any, old: Any, state: torch.Tensor, *biases: Any) -> Any:
    return state.new_empty(state.shape), state.new_empty(state.shape[0], 5 * state.shape[1])


@describes("_thnn_fused_gru_cell_backward")
def _gru_cell_backward_on_meta(gradient: torch.Tensor, workspace: Any, has_bias: bool) -> Any:
    batch, width = gradient.shape
    of_gates = [gradient.new_empty(batch, 3 * width) for _ in range(2)]
    of_biases = [gradient.new_empty(3 * width) if has_bias else None for _ in range(2)]
    return *of_gates, gradient.new_empty(batch, width), *of_biases
