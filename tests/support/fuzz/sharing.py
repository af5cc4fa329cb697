"""Runs a program of tensors that share storage under lazyml and PyTorch. It has these names:

data(seed, shape)        a new tensor of whole numbers
own(x)                   x, which PyTorch copies: lazyml's results are row-major, and its writes
                         allow a source that overlaps the target
Pair(weight, buffer)     a module that shares the storage of both
read(*xs), realize(*xs), backward(loss), deepcopy, no_grad, Parameter, SGD
"""

import copy
import functools
import inspect
import textwrap
import warnings

import lazyml as lm
from tests.support.fuzz.reference import host_data
from tests.support.fuzz.running import InvalidProgramError, _set_up
from tests.support.fuzz.scripts import require_same

#: Variables stay below this, so that no sum of their products rounds.
_LARGEST = 2**9


def _pair_class(library):
    class Pair(library.nn.Module):
        def __init__(self, weight, buffer):
            super().__init__()
            self.weight = library.nn.Parameter(weight.detach())
            self.register_buffer("buffer", buffer.detach())

    return Pair


def _tensors_in(value):
    if hasattr(value, "state_dict") and hasattr(value, "weight"):
        return [value.weight, value.buffer]
    if isinstance(value, dict):
        return list(value.values())
    return [value] if hasattr(value, "requires_grad") else []


def _names(library, reads):
    def read(*values):
        for x in (x for value in values for x in _tensors_in(value)):
            grad = x.grad if x.is_leaf else None
            found = tuple(x.shape), x.tolist(), None if grad is None else grad.tolist()
            reads.append((inspect.currentframe().f_back.f_lineno, found))

    def backward(loss):
        if loss.requires_grad:
            loss.backward(retain_graph=True)

    return {
        "read": read,
        "backward": backward,
        "no_grad": library.no_grad,
        "Parameter": library.nn.Parameter,
        "SGD": library.optim.SGD,
    }


@functools.cache
def _torch_pair():
    import torch

    class Pair(_pair_class(torch)):
        def load_state_dict(self, state, assign=False):
            """lazyml reads all values before it writes any, and assigns to the old handles."""
            if not assign:
                return super().load_state_dict({key: x.clone() for key, x in state.items()})
            sources = {key: x.data for key, x in state.items()}
            for key, source in sources.items():
                if source.shape != getattr(self, key).shape:
                    raise RuntimeError("it does not fit")
                getattr(self, key).data = source
            return None

    return Pair


def _storage(x):
    return x.untyped_storage().data_ptr()


class Oracle:
    """PyTorch, which runs a program a line at a time and refuses what it is no judge of."""

    def __init__(self):
        import torch

        self._torch, self.reads, self._lines = torch, [], 0
        #: Every leaf so far: whether it had a gradient after the last line, and its shape then.
        self._had_grad, self._shapes = {}, {}
        #: Where each view and its base were at first.
        self._layouts = {}
        self.names = _names(torch, self.reads) | {
            "data": lambda seed, shape: torch.tensor(host_data(seed, shape, "float32")),
            "own": lambda x: x.clone(memory_format=torch.contiguous_format),
            "realize": lambda *tensors: None,
            "deepcopy": self._deepcopy,
            "Pair": _torch_pair(),
        }

    def _deepcopy(self, value):
        """PyTorch unties parameters in a copy, and lazyml keeps them tied."""
        parts = value if isinstance(value, list) else [value]
        tensors = {x for part in parts for x in _tensors_in(part)}
        storages = list(map(_storage, tensors))
        for x in tensors:
            if isinstance(x, self._torch.nn.Parameter):
                if storages.count(_storage(x)) > 1 or not x.is_contiguous():
                    raise ValueError("the copies would differ by design")
        return copy.deepcopy(value)

    def run(self, line):
        # A gradient uses a value as it was, in lazyml. These hooks make it so in PyTorch.
        saving = self._torch.autograd.graph.saved_tensors_hooks
        try:
            with saving(lambda x: x.detach().clone(), lambda x: x), warnings.catch_warnings():
                warnings.simplefilter("error")
                exec("\n" * self._lines + line, self.names)
            self._require_sound()
        except Exception as error:
            raise InvalidProgramError(repr(error)) from error
        self._lines += 1

    def _require_sound(self):
        named = (value for name, value in self.names.items() if name[1:].isdigit())
        tensors = {x for value in named for x in _tensors_in(value)}
        for x in tensors:
            _require_small(x)
            if x._base is not None:
                self._require_sound_view(x)
            if x.is_leaf and x.requires_grad:
                self._had_grad.setdefault(x, False)
        for x, had_grad in self._had_grad.items():
            if not x.is_leaf:
                raise ValueError("a leaf has been given a history")
            if self._shapes.get(x, x.shape) != x.shape and not all(y.is_leaf for y in tensors):
                raise ValueError("a result may lead to a leaf that has changed its shape")
            self._had_grad[x], self._shapes[x] = x.grad is not None, x.shape
            if x.grad is None:
                continue
            _require_small(x.grad)
            if x.grad.shape != x.shape:
                raise ValueError("a gradient is left from another shape")
            if not had_grad and not x.grad.any():
                raise ValueError("lazyml gives None where a result has been overwritten whole")
            if x not in tensors and _storage(x.grad) in map(_storage, tensors):
                raise ValueError("lazyml adds nothing to the gradient of a leaf that has died")
            if _storage(x.grad) in map(_storage, self._had_grad):
                raise ValueError("a leaf is part of a gradient, so the order of updates matters")

    def _require_sound_view(self, x):
        """PyTorch derives a view's history again from its first base, but only after a write."""
        if x._base.requires_grad == x.is_leaf:
            raise ValueError("a view disagrees with its base on whether it has a history")
        layout = [(part.data_ptr(), part.shape, part.stride()) for part in (x, x._base)]
        if self._layouts.setdefault(x, layout) != layout:
            self._layouts[x] = None  # it stays a view to PyTorch, even if its storage comes back
        if self._layouts[x] is None and not x.is_leaf:
            raise ValueError("a view with a history, or its base, has been given other storage")


def _require_small(x):
    if x.detach().abs().max() > _LARGEST:
        raise OverflowError("a result could round")


def check(source, backend, setup="plain"):
    """Assert that lazyml runs a program as PyTorch does, with new and then cached plans."""
    source, oracle = textwrap.dedent(source), Oracle()
    for line in source.splitlines():
        oracle.run(line)
    for attempt in ("first", "second"):
        reads = []
        names = _names(lm, reads) | {
            "data": lambda seed, shape: lm.asarray(host_data(seed, shape, "float32")),
            "own": lambda x: x,
            "realize": lm.realize,
            "deepcopy": copy.deepcopy,
            "Pair": _pair_class(lm),
        }
        try:
            with _set_up(backend, setup):
                exec(compile(source, "<program>", "exec"), names)
        finally:
            names.clear()
        require_same(reads, oracle.reads, f"the {attempt} run")
