"""Recurrent layers. The inputs of all steps are projected by one matmul, and the rest is a loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DTypeLike
from lazyml.nn import functional as F
from lazyml.nn.functional.noise import check_probability
from lazyml.nn.functional.operands import as_input
from lazyml.nn.functional.recurrence import State, step
from lazyml.nn.functional.sweeps import Sweep
from lazyml.nn.layers.linear import blank, fill_uniform
from lazyml.nn.module import Module
from lazyml.ops.autocasting import for_product
from lazyml.ops.conversion import TensorLike, cast
from lazyml.runtime.registry import DeviceLike
from lazyml.tensor.tensor import Tensor


class _Recurrence(Module):
    """The base of cells and layers: it makes the weights of a direction, and checks operands."""

    _gates: int
    _state_count = 1
    input_size: int
    hidden_size: int
    bias: bool
    proj_size = 0

    @property
    def _kind(self) -> str:
        raise NotImplementedError

    def _add_weights(
        self, suffix: str, inputs: int, device: DeviceLike | None, dtype: DTypeLike | None
    ) -> None:
        rows = self._gates * self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (rows, inputs),
            "weight_hh": (rows, self.proj_size or self.hidden_size),
        }
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if self.proj_size:
            shapes["weight_hr"] = (self.proj_size, self.hidden_size)
        for name, shape in shapes.items():
            self.register_parameter(name + suffix, blank(shape, device, dtype))

    def reset_parameters(self) -> None:
        """Draw all weights and biases afresh, uniformly within `±1 / sqrt(hidden_size)`."""
        fill_uniform(self.hidden_size, *self.parameters())

    def _project(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, getattr(self, f"weight_{name}"), getattr(self, f"bias_{name}", None))

    def _promoted(self, state: State, product: Tensor) -> State:
        """A state in the dtypes that the steps give it, which under autocast may be mixed."""
        first, *others = (cast(x, dtypes.promote(x.dtype, product.dtype)) for x in state)
        is_product = self.proj_size or self._gates == 1
        return cast(first, product.dtype) if is_product else first, *others

    def _input(self, input: TensorLike, ranks: tuple[int, int]) -> Tensor:
        x = as_input(input, next(self.parameters()))
        if x.ndim not in ranks or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{type(self).__name__} takes {ranks[0]} or {ranks[1]} axes, the last of extent "
                f"{self.input_size}, and got the shape {x.shape}"
            )
        return x

    def _initial(self, given: Any, leading: Sequence[int], x: Tensor) -> State:
        widths = (self.proj_size or self.hidden_size, self.hidden_size)[: self._state_count]
        shapes = [(*leading, width) for width in widths]
        weight = next(self.parameters())
        if given is None:
            return tuple(ops.zeros(shape, weight.dtype, device=x.device) for shape in shapes)
        parts = given if isinstance(given, tuple | list) and len(shapes) > 1 else (given,)
        state = tuple(as_input(part, weight) for part in parts)
        if (found := [part.shape for part in state]) != shapes:
            raise ValueError(f"the state must have the shapes {shapes}, and has {found}")
        return state


class _Plain(_Recurrence):
    _gates = 1
    nonlinearity: str

    def _choose(self, nonlinearity: str) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"the nonlinearity is 'tanh' or 'relu', not {nonlinearity!r}")
        self.nonlinearity = nonlinearity

    @property
    def _kind(self) -> str:
        return f"rnn_{self.nonlinearity}"


class _LongShortTerm(_Recurrence):
    _gates = 4
    _state_count = 2
    _kind = "lstm"


class _Gated(_Recurrence):
    _gates = 3
    _kind = "gru"


class _Cell(_Recurrence):
    _shown = ("input_size", "hidden_size")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self._add_weights("", input_size, device, dtype)
        self.reset_parameters()

    def forward(self, input: TensorLike, hx: Any = None) -> Any:
        """The next state, from an input (N, input_size) and the state `hx`, zeros by default.

        A state has the shape (N, hidden_size), and an `LSTMCell`'s is a pair `(h, c)` of those. The
        axis N may be left out throughout.
        """
        x = self._input(input, (1, 2))
        from_input, state = self._project(x, "ih"), self._initial(hx, x.shape[:-1], x)
        from_hidden = self._project(state[0], "hh")
        state = step(self._kind, from_input, from_hidden, self._promoted(state, from_input))
        return state if len(state) > 1 else state[0]


class _Layer(_Recurrence):
    _shown = ("input_size", "hidden_size", "num_layers", "batch_first", "bidirectional")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if min(hidden_size, num_layers) < 1:
            raise ValueError(f"{hidden_size=} and {num_layers=} must both be positive")
        if proj_size and not (0 < proj_size < hidden_size and self._state_count > 1):
            raise ValueError(f"{proj_size=} needs an LSTM with a larger hidden_size")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.bidirectional = bias, batch_first, bidirectional
        self.dropout, self.proj_size = check_probability(dropout), proj_size
        outputs = (proj_size or hidden_size) * (1 + bidirectional)
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._add_weights(suffix, outputs if layer else input_size, device, dtype)
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _sweep(self, x: Tensor, state: State, suffix: str) -> tuple[Tensor, State]:
        inputs, reverse = self._project(x, "ih" + suffix), suffix.endswith("reverse")
        weight = for_product(getattr(self, "weight_hh" + suffix))
        bias = cast(getattr(self, "bias_hh" + suffix), inputs.dtype) if self.bias else None
        projections = [for_product(getattr(self, "weight_hr" + suffix))] if self.proj_size else []
        first = self._promoted(state, inputs)
        states = Sweep(self._kind, reverse)(inputs, weight, bias, *first, *projections)
        return states[0], tuple(part[0 if reverse else -1] for part in states)

    def forward(self, input: TensorLike, hx: Any = None) -> tuple[Tensor, Any]:
        """Run over a sequence, and return `(output, state)`.

        `input` is (L, N, input_size), or (N, L, input_size) with `batch_first`. `output` is laid
        out the same way, with the last layer's D * hidden_size features at each step, where D is 2
        if `bidirectional` and otherwise 1.

        `state` is each layer's last state, of shape (D * num_layers, N, hidden_size), and for an
        LSTM a pair `(h, c)` of those. `hx` is the first state in the same form, zeros by default.
        The axis N may be left out throughout. Packed sequences are not supported.
        """
        x = self._input(input, (2, 3))
        swap = self.batch_first and x.ndim == 3
        x = x.swapaxes(0, 1) if swap else x
        if not len(x):
            raise ValueError("a sequence needs at least one step")
        initial = self._initial(hx, (self.num_layers * (1 + self.bidirectional), *x.shape[1:-1]), x)
        finals: list[State] = []
        for layer in range(self.num_layers):
            x = F.dropout(x, self.dropout, self.training and layer > 0)
            outputs = []
            for suffix in self._suffixes(layer):
                output, final = self._sweep(x, tuple(part[len(finals)] for part in initial), suffix)
                outputs.append(output)
                finals.append(final)
            x = ops.concat(outputs, -1) if self.bidirectional else outputs[0]
        state = tuple(ops.stack(parts) for parts in zip(*finals, strict=True))
        return x.swapaxes(0, 1) if swap else x, state if len(state) > 1 else state[0]


class RNN(_Plain, _Layer):
    """A plain recurrent network: each step gives `h = tanh(W_ih x + b_ih + W_hh h + b_hh)`.

    `nonlinearity` is "tanh" or "relu". The other arguments are as in `LSTM`, but `proj_size` must
    stay 0.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._choose(nonlinearity)
        options = (bias, batch_first, dropout, bidirectional, proj_size, device, dtype)
        super().__init__(input_size, hidden_size, num_layers, *options)


class RNNCell(_Plain, _Cell):
    """One step of a one-layer `RNN`, for a loop of your own. `nonlinearity` is "tanh" or "relu"."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._choose(nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)


class LSTM(_LongShortTerm, _Layer):
    """A long short-term memory network of `num_layers` layers, each reading the one before.

    `dropout` acts between layers, in training. `bidirectional` adds a pass from the end to each
    layer, and joins the two outputs. A `proj_size` above 0 projects `h`, and so the output, to that
    width. The weights hold the input, forget, cell and output gates in that order, as PyTorch's do.

        >>> output, (h, c) = nn.LSTM(3, 5, batch_first=True)(lm.ones((2, 7, 3)))
        >>> output.shape, h.shape
        ((2, 7, 5), (1, 2, 5))
    """


class LSTMCell(_LongShortTerm, _Cell):
    """One step of a one-layer `LSTM`, for a loop of your own: `h, c = cell(x, (h, c))`."""


class GRU(_Gated, _Layer):
    """A network of gated recurrent units, with the arguments of `LSTM`; `proj_size` must be 0.

    The weights hold the reset gate, the update gate and the candidate in that order. As in PyTorch,
    the reset gate acts after the product with the hidden state.
    """


class GRUCell(_Gated, _Cell):
    """One step of a one-layer `GRU`, for a loop of your own: `h = cell(x, h)`."""
