"""Calls a function of our tensors for one of ATen's operators."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lazyml import ambient
from lazyml.ambient.modes import Mode
from lazyml.ir.dtypes import DType
from lazyml.ir.views import Shape
from lazyml.runtime.device import Device
from lazyml.runtime.registry import get_device
from lazyml.tensor.building import scalar
from lazyml.tensor.tensor import Tensor
from lazyml.torch import private, storages
from lazyml.torch.dtypes import ours
from lazyml.torch.generators import Keyed, new_key
from lazyml.torch.private import Operator

#: Arguments that only concern where results go and how they lie.
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking")
#: The operators that may write to an expanded tensor, since all its elements get one value.
_FILLS = ("aten::fill_", "aten::zero_")


@functools.lru_cache(maxsize=4096)
def _pointwise_results(*signature: Any) -> list[Any]:
    """Empty, or the results on the meta device."""
    return []


@dataclass(frozen=True)
class Result:
    """What PyTorch says that a result is like."""

    shape: Shape
    dtype: DType


@dataclass(frozen=True, eq=False)
class Lowering:
    """An entry of the table that is written in our operations.

    `function` takes every argument of the operator's schema, defaults too, less `_PLACEMENT`.
    Tensors and dtypes are ours, and a CPU tensor without axes is one of ours too. A `generator` is
    an `lm.random.Generator`. Where the schema has a tensor, PyTorch may pass a Python number.
    Writes to an argument reach PyTorch's tensor.

    With `meta`, PyTorch's meta kernel runs first. It refuses bad arguments in PyTorch's words, and
    decides the dtype and strides of each result, to which ours is brought. A function with a
    parameter `result` is told these, and the `dtype` of a factory is never None.
    """

    op: Operator
    function: Callable[..., Any]
    meta: bool
    #: The arguments that may be on the CPU, as indices may.
    host: tuple[str, ...]
    wants_result: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        schema = private.schema(self.op)
        if kwargs.get("layout") not in (None, torch.strided):
            raise NotImplementedError(f"the lazyml device has no {kwargs['layout']} tensors")
        if (named_device := kwargs.get("device")) and named_device.index:
            storages.require_our_device(named_device)
        given = dict(zip((x.name for x in schema.arguments), args, strict=False)) | kwargs
        tensors = [x for x in _tensors([*given.values()]) if storages.is_ours(x)]
        device = storages.content_of(tensors[0].untyped_storage())[1] if tensors else get_device()
        converter = _Converter(device)
        with building(device):
            positional, named = [], {}
            for argument in schema.arguments:
                if argument.name not in _PLACEMENT:
                    value = given.get(argument.name, argument.default_value)
                    if "Generator" in str(argument.type):
                        value = Keyed(*new_key(value, device))
                    value = converter.convert(value, may_be_host=argument.name in self.host)
                    if argument.kwarg_only:
                        named[argument.name] = value
                    else:
                        positional.append(value)
            expected = self._expected(args, kwargs) if self.meta else None
            if self.meta and _is_factory(self.op):
                named["dtype"] = ours(next(_tensors([expected])).dtype)
            if self.wants_result:
                named["result"] = _described(expected)
            returned = self.function(*positional, **named)
            converter.write_back(may_repeat=schema.name in _FILLS)
            if schema.returns and schema.returns[0].alias_info:
                sets = {frozenset(x.alias_info.before_set): x.name for x in _aliased(schema)}
                own = [given[sets[frozenset(x.alias_info.before_set)]] for x in schema.returns]
                return own[0] if len(own) == 1 else tuple(own)
            return self._wrapped(returned, expected) if schema.returns else None

    def _expected(self, args: Any, kwargs: Any) -> Any:
        """The results on the meta device."""
        known: list[Any] = []
        if torch.Tag.pointwise in self.op.tags:  # an optimiser's numbers change at every step
            kinds = map(_kind, (*args, *kwargs.values()))
            if known := _pointwise_results(self.op, torch.get_default_dtype(), *kwargs, *kinds):
                return known[0]
        options = {name: _on_meta(value) for name, value in kwargs.items()}
        if _is_factory(self.op):
            options.update(device="meta", pin_memory=None)
        known.append(self.op(*map(_on_meta, args), **options))
        return known[0]

    def _wrapped(self, value: Any, like: Any) -> Any:
        if isinstance(value, list | tuple):
            pairs = zip(value, like or [None] * len(value), strict=True)
            return type(value)(self._wrapped(*pair) for pair in pairs)
        if not isinstance(value, Tensor):
            return value
        if like is None:
            return storages.new_tensor(value)
        if value.shape != like.shape:
            raise AssertionError(f"{self.op} gave shape {value.shape}, not {tuple(like.shape)}")
        return storages.new_tensor(storages.converted(value, like.dtype), like.stride())


class _Converter:
    """Turns a call's arguments into ours, and passes on what is written to them."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._handed: list[tuple[torch.Tensor, Tensor, object]] = []

    def convert(self, x: Any, may_be_host: bool) -> Any:
        if isinstance(x, list | tuple):
            return [self.convert(item, may_be_host) for item in x]
        if isinstance(x, torch.dtype):
            return ours(x)
        if not isinstance(x, torch.Tensor):
            return x
        if x.is_cpu and not x.dim():
            dtype = ours(x.dtype)
            if dtype.real not in self._device.capabilities.dtypes and dtype.is_inexact:
                dtype = ours(torch.complex64 if dtype.is_complex else torch.float32)
            return scalar(x.item(), dtype, self._device)
        if x.is_cpu and may_be_host:
            return storages.upload(x, self._device)
        value = storages.value_of(x)
        self._handed.append((x, value, value.node))
        return value

    def write_back(self, may_repeat: bool) -> None:
        for tensor, value, before in self._handed:
            if value.node is not before:
                if not may_repeat:
                    require_writable(tensor)
                storages.write(tensor, value._snapshot())


class building:  # noqa: N801
    """The settings that our operations run under here, whatever the caller's are."""

    def __init__(self, device: Device) -> None:
        self._modes = (
            Mode(ambient.device, device),
            Mode(ambient.keep_pending, True),
            ambient.without_autocast(),
            ambient.enable_grad(),
        )

    def __enter__(self) -> None:
        for mode in self._modes:
            mode.__enter__()

    def __exit__(self, *exception: object) -> None:
        for mode in self._modes:
            mode.__exit__()


def _aliased(schema: Any) -> list[Any]:
    return [argument for argument in schema.arguments if argument.alias_info]


@functools.cache
def _is_factory(op: Operator) -> bool:
    return any(argument.name == "pin_memory" for argument in private.schema(op).arguments)


def _tensors(items: Any) -> Iterator[torch.Tensor]:
    for x in items:
        if isinstance(x, list | tuple):
            yield from _tensors(x)
        elif isinstance(x, torch.Tensor):
            yield x


def _kind(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return x.shape, x.stride(), x.dtype, x.is_cpu
    return float if type(x) is float else repr(x)


def _on_meta(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [_on_meta(item) for item in x]
    if isinstance(x, torch.Tensor):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return None if isinstance(x, torch.Generator) else x


def _described(like: Any) -> Any:
    if isinstance(like, list | tuple):
        return [_described(item) for item in like]
    return Result(tuple(like.shape), ours(like.dtype)) if isinstance(like, torch.Tensor) else like


def require_writable(target: torch.Tensor) -> None:
    if storages.layout_of(target).repeats and target.numel():
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location. Please clone() the tensor before performing the operation."
        )


def assign_self(target: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Write an operator's result to its first argument, under PyTorch's conditions."""
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(
            f"result type {result.dtype} can't be cast to the desired output type {target.dtype}"
        )
    if result.shape != target.shape:
        raise RuntimeError(
            f"output with shape {list(target.shape)} doesn't match the broadcast shape "
            f"{list(result.shape)}"
        )
    storages.content_of(target.untyped_storage())  # which refuses a CPU tensor
    return target.copy_(result)


def assign_out(target: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """The same for an `out=` argument, which is resized to fit."""
    if result.shape != target.shape and storages.is_ours(target):
        if target.numel():
            warnings.warn(
                f"An output with one or more elements was resized since it had shape "
                f"{list(target.shape)}, which does not match the required output shape "
                f"{list(result.shape)}.",
                stacklevel=3,
            )
        offset = int(target.storage_offset())
        storages.resize(target, storages.layout_of(result)._replace(offset=offset))
    return assign_self(target, result)
