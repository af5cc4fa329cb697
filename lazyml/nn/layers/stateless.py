"""The base of layers that only remember the arguments of one function."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from lazyml.nn.module import Module
from lazyml.tensor.tensor import Tensor


class FunctionLayer(Module):
    """`class ELU(FunctionLayer, function=F.elu)` takes the arguments of `elu` after its input.

    Each becomes an attribute of the same name, which is read at every call. A tensor among them
    is a buffer, and moves with the layer.
    """

    _function: ClassVar[Callable[..., Any]]
    _options: ClassVar[inspect.Signature]

    def __init_subclass__(
        cls, function: Callable[..., Any] | None = None, keywords: tuple[str, ...] = ()
    ) -> None:
        """`keywords` are the last options, where PyTorch's layer and function order them apart."""
        if function is None:
            return
        options = [
            option.replace(kind=option.KEYWORD_ONLY) if name in keywords else option
            for name, option in inspect.signature(function).parameters.items()
            if name not in ("input", "target")
        ]
        cls._function = staticmethod(function)
        cls._options = inspect.Signature(options)
        cls._shown = tuple(option.name for option in options)
        cls.__doc__ = f"`functional.{function.__name__}` as a layer, with its options."

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        try:
            options = self._options.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}: {error}") from None
        options.apply_defaults()
        for name, value in options.arguments.items():
            (self.register_buffer if isinstance(value, Tensor) else self.__setattr__)(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        options = vars(self)
        return self._function(*args, **kwargs, **{name: options[name] for name in self._shown})
