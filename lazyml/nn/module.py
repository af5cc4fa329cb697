"""The base class of layers and models.

Parameters, buffers and submodules are ordinary attributes, so reading one costs nothing. Three
dictionaries list them as well, in the order of their first assignment.
"""

from __future__ import annotations

import textwrap
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from lazyml import migration
from lazyml.ambient import module_scope
from lazyml.ir import dtypes
from lazyml.nn import state
from lazyml.nn.hooks import Hooks, RemovableHandle
from lazyml.nn.parameter import Parameter
from lazyml.nn.quantization import quantize_weights
from lazyml.ops.conversion import TensorLike
from lazyml.ops.quantization import encodable_format
from lazyml.tensor import tracing
from lazyml.tensor.tensor import Tensor
from lazyml.tensor.torch_methods import destination

M = TypeVar("M", bound="Module")
Made = TypeVar("Made", bound="_Tables")
T = TypeVar("T")


class _Tables:
    """A module's bookkeeping. `__new__` makes it, so subclasses need no `super().__init__()`."""

    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Module | None]
    #: The buffers that `state_dict` leaves out.
    _transient: set[str]
    _hooks: Hooks | None

    def __new__(cls: type[Made], *args: Any, **kwargs: Any) -> Made:
        module = super().__new__(cls)
        vars(module).update(
            training=True, _parameters={}, _buffers={}, _modules={}, _transient=set(), _hooks=None
        )
        state.remember(module)
        return module

    if not TYPE_CHECKING:
        # Python 3.10 shows these arguments for a layer that inherits its `__init__`, unless
        # `__new__` is a method-wrapper, which `inspect.signature` passes over.
        __new__ = staticmethod(__new__.__call__)


@tracing.watched
class Module(_Tables):
    """The base class of layers and models.

    Subclass it, assign parameters and other modules as attributes, and define `forward`. Calling
    the module runs `forward` with its hooks. Unlike in PyTorch, a subclass need not call
    `super().__init__()`.

        >>> class Residual(nn.Module):
        ...     def __init__(self, width):
        ...         self.linear = nn.Linear(width, width)
        ...
        ...     def forward(self, x):
        ...         return x + F.relu(self.linear(x))
        >>> block = Residual(4)
        >>> block(lm.ones((2, 4))).shape
        (2, 4)
        >>> list(block.state_dict())
        ['linear.weight', 'linear.bias']
    """

    training: bool
    """Whether the module is in training mode, as it is at first. See `train`."""

    def __init__(self) -> None:
        pass

    # Calling

    forward: Callable[..., Any]
    """The computation, which a subclass defines. Call the module itself, so that hooks run."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = module_scope.get()
        try:
            module_scope.set((weakref.ref(self), type(self), outer))
            if (hooks := self._hooks) is None:
                return self.forward(*args, **kwargs)
            args = hooks.run_before(self, args)
            return hooks.run_after(self, args, self.forward(*args, **kwargs))
        finally:
            module_scope.set(outer)

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, args)` before each `forward`, until the handle's `remove()`.

        A result other than None replaces `args`. The hook does not see keyword arguments.
        """
        self._hooks = self._hooks or Hooks()
        return RemovableHandle(self._hooks.before, hook)

    def register_forward_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, args, output)` after each `forward`, until the handle's `remove()`.

        A result other than None replaces the output.
        """
        self._hooks = self._hooks or Hooks()
        return RemovableHandle(self._hooks.after, hook)

    # Registering

    def __getattr__(self, name: str) -> Any:
        if name == "forward":
            raise AttributeError(f"{type(self).__name__} does not define forward()")
        # Python's own lookup again, so that an error from inside a property keeps its message.
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter):
            self._register(self._parameters, name, value)
        elif name in self._parameters:
            self.register_parameter(name, value)
        elif isinstance(value, Module) or name in self._modules:
            self.add_module(name, value)
        elif name in self._buffers:
            self.register_buffer(name, value, persistent=name not in self._transient)
        else:
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        for table in (self._parameters, self._buffers, self._modules):
            table.pop(name, None)
        self._transient.discard(name)

    def _register(self, table: dict[str, Any], name: str, value: Any) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise KeyError(f"{name!r} cannot name a member of a module: use a word with no dots")
        for other in (self._parameters, self._buffers, self._modules):
            if other is not table:
                other.pop(name, None)
        table[name] = vars(self)[name] = value
        if isinstance(value, Tensor):
            _ = value.node  # if its source is gone, it stops being an alias

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter under a name with no dots. None reserves the name for a later one."""
        if param is not None and not isinstance(param, Parameter):
            raise TypeError(
                f"the parameter {name!r} cannot be set to a {type(param).__name__}; "
                "wrap a tensor in nn.Parameter"
            )
        self._register(self._parameters, name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that moves with the module and is saved with it, but is not trained.

        With `persistent=False`, `state_dict` leaves it out.
        """
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(f"the buffer {name!r} must be a tensor, not {type(tensor).__name__}")
        self._register(self._buffers, name, tensor)
        (self._transient.discard if persistent else self._transient.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a submodule under a name with no dots, as assigning it to an attribute would."""
        if module is not None and not isinstance(module, Module):
            raise TypeError(f"the submodule {name!r} must be a Module, not {type(module).__name__}")
        self._register(self._modules, name, module)

    def register_module(self, name: str, module: Module | None) -> None:
        """Another name for `add_module`."""
        self.add_module(name, module)

    # Walking

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The direct submodules with their names. One that has two names comes once."""
        return _distinct((name, child) for name, child in self._modules.items())

    def children(self) -> Iterator[Module]:
        """The direct submodules, each once, in the order of their first assignment."""
        return (child for _, child in self.named_children())

    def named_modules(
        self, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all under it, parents first, each with its dotted path.

        This module's own path is `prefix`. With `remove_duplicate=False`, a shared module comes
        once for each path that leads to it.
        """
        seen = set()
        stack = [(prefix, self)]
        while stack:
            path, module = stack.pop()
            if remove_duplicate and id(module) in seen:
                continue
            seen.add(id(module))
            yield path, module
            for name, child in reversed(module._modules.items()):
                if child is not None:
                    stack.append((_joined(path, name), child))

    def modules(self) -> Iterator[Module]:
        """This module and all under it, parents first, each once."""
        return (module for _, module in self.named_modules())

    def _members(
        self, table: str, prefix: str, recurse: bool, remove_duplicate: bool
    ) -> Iterator[tuple[str, Any]]:
        owners = self.named_modules(prefix, remove_duplicate) if recurse else [(prefix, self)]
        members = (
            (_joined(path, name), member)
            for path, owner in owners
            for name, member in getattr(owner, table).items()
            if member is not None
        )
        return _distinct(members) if remove_duplicate else members

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters with their dotted paths, such as "layers.0.weight".

        `recurse=False` leaves out those of submodules. A tied parameter comes once, under its first
        name, unless `remove_duplicate` is false.
        """
        return self._members("_parameters", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters to give an optimiser, each once. `recurse=False` skips submodules."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers with their dotted paths. The arguments are those of `named_parameters`."""
        return self._members("_buffers", prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers, persistent or not, each once. `recurse=False` skips submodules."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _lookup(self, target: str, kind: type[T]) -> T:
        found: Any = self
        for name in target.split(".") if target else ():
            found = getattr(found, name)
        if not isinstance(found, kind):
            raise AttributeError(f"{target!r} is a {type(found).__name__}, not a {kind.__name__}")
        return found

    def get_submodule(self, target: str) -> Module:
        """The module at a dotted path such as "layers.0". A wrong path raises `AttributeError`."""
        return self._lookup(target, Module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path. A wrong path raises `AttributeError`."""
        return self._lookup(target, Parameter)

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path. A wrong path raises `AttributeError`."""
        return self._lookup(target, Tensor)

    def apply(self: M, fn: Callable[[Module], object]) -> M:
        """Call `fn` on this module and all under it, children first, and return this module."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # Modes and gradients

    def train(self: M, mode: bool = True) -> M:
        """Set `training` on this module and all under it, and return this module.

        The mode matters to layers such as dropout and batch norm. It has no effect on gradients.
        """
        if not isinstance(mode, bool):
            raise ValueError(f"the training mode is True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self: M) -> M:
        """The same as `train(False)`. Use `lm.no_grad` as well to record no gradients."""
        return self.train(False)

    def requires_grad_(self: M, requires_grad: bool = True) -> M:
        """Unfreeze all floating-point parameters, or with False freeze them; return the module."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad and parameter.dtype.is_inexact)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the parameters' gradients, or with `set_to_none=False` fill them with zeros."""
        for parameter in self.parameters():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad[...] = 0

    # State

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        """The parameters and persistent buffers, by dotted path with `prefix` put before it.

        The tensors are detached but share the module's storage: to keep the values of this moment,
        use `copy.deepcopy`. With `keep_vars` they are the module's own tensors, which have
        gradients.
        """
        tensors: dict[str, Tensor] = {}
        for path, module in self.named_modules(remove_duplicate=False):
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and name not in module._transient:
                    tensors[prefix + _joined(path, name)] = tensor if keep_vars else tensor.detach()
        return tensors

    def load_state_dict(
        self, state_dict: Mapping[str, TensorLike], strict: bool = True, assign: bool = False
    ) -> state.IncompatibleKeys:
        """Take new values from tensors or NumPy arrays, by the names that `state_dict` gives.

        Values are converted to the module's dtypes and devices. With `assign` they keep their
        dtype, and the module shares the storage of those that are tensors. Tied weights need a
        value under only one of their names.

        A wrong shape raises `RuntimeError`, as does a missing or unexpected key if `strict`; then
        nothing changes. The result has the lists `missing_keys` and `unexpected_keys`.
        """
        targets, values = self.state_dict(keep_vars=True), migration.upgraded(self, state_dict)
        return state.load(type(self).__name__, targets, values, strict, assign)

    def to(self: M, *args: Any, device: Any = None, dtype: Any = None) -> M:
        """Move the module to a device, convert it to a dtype, or both, in place; return it.

        `args` are the device and the dtype, given by position. Only floating-point tensors change
        dtype. Parameters stay the same objects, so an optimiser that holds them goes on working.
        """
        state.move([*self.parameters(), *self.buffers()], *destination(args, device, dtype))
        return self

    def quantize(self: M, format: str, exclude: Collection[str] = ()) -> M:
        """Quantise and freeze the weights of all `Linear` layers, in place; return the module.

        `format` is a block format such as "Q8_0" or "Q4_0", and `exclude` names submodules to leave
        alone. An embedding that is tied to a layer follows it. A layer whose `in_features` is not a
        multiple of the block size stays as it is, with a warning.

            >>> nn.Linear(32, 4).quantize("Q8_0").weight.quantization
            'Q8_0'
        """
        quantize_weights(self._weights_to_quantize(exclude), encodable_format(format))
        return self

    def _weights_to_quantize(self, exclude: Collection[str]) -> dict[str, Tensor]:
        """By the name of their layer. A weight that an excluded module shares is left out too."""
        modules = dict(self.named_modules(remove_duplicate=False))
        excluded = [exclude] if isinstance(exclude, str) else exclude
        if unknown := [name for name in excluded if name not in modules]:
            raise ValueError(f"cannot exclude {unknown[0]!r}: there is no submodule of that name")
        kept = {id(weight) for name in excluded for weight in modules[name].parameters()}
        offered = _distinct((name, layer._quantizable_weight()) for name, layer in modules.items())
        return {name: weight for name, weight in offered if id(weight) not in kept}

    def _quantizable_weight(self) -> Tensor | None:
        """The weight of this layer itself that `quantize` converts, if it has one."""
        return None

    def cpu(self: M) -> M:
        """Move the module to the host, in place, and return it."""
        return self.to("cpu")

    def float(self: M) -> M:
        """Convert the floating-point tensors to float32, in place, and return the module."""
        return self.to(dtypes.float32)

    def double(self: M) -> M:
        """Convert the floating-point tensors to float64, in place, and return the module."""
        return self.to(dtypes.float64)

    def half(self: M) -> M:
        """Convert the floating-point tensors to float16, in place, and return the module."""
        return self.to(dtypes.float16)

    def bfloat16(self: M) -> M:
        """Convert the floating-point tensors to bfloat16, in place, and return the module."""
        return self.to(dtypes.bfloat16)

    # Printing

    #: The attributes that `repr` shows.
    _shown: tuple[str, ...] = ()

    def extra_repr(self) -> str:
        """The settings that `repr` shows for this module. Override it to show your own."""
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)

    def __repr__(self) -> str:
        lines = self.extra_repr().splitlines()
        lines += [f"({name}): {child!r}" for name, child in self._modules.items()]
        if len(lines) < 2 and not self._modules:
            return f"{type(self).__name__}({''.join(lines)})"
        body = textwrap.indent("\n".join(lines), "  ")
        return f"{type(self).__name__}(\n{body}\n)"


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _distinct(members: Iterator[tuple[str, T | None]]) -> Iterator[tuple[str, T]]:
    seen = set()
    for name, member in members:
        if member is not None and id(member) not in seen:
            seen.add(id(member))
            yield name, member
