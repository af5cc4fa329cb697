"""Splits a tree of tensors and plain values into named arrays and a JSON outline, and joins them.

In the outline JSON's own values stand for themselves, and each object is a tagged value. Saved
files depend on these tags: add to them, and never change what one means.
"""

from __future__ import annotations

import base64
import contextlib
import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from lazyml.io.stored import to_tensor
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ops.conversion import bitcast
from lazyml.runtime.device import Device
from lazyml.tensor.aliasing import location
from lazyml.tensor.quantized import from_blocks
from lazyml.tensor.realize import Array
from lazyml.tensor.tensor import Tensor

MAX_DEPTH = 64


def is_numeric(array: Array | np.generic) -> bool:
    return any(array.dtype.name == dtype.name for dtype in (*dtypes.ALL, *dtypes.COMPLEX))


class Splitter:
    """Gathers the leaves that `outline` meets, each named by its dotted path."""

    def __init__(self) -> None:
        self.leaves: dict[str, Tensor | Array] = {}
        self._names: dict[Hashable, str] = {}

    def outline(self, value: Any, path: tuple[Hashable, ...] = ()) -> Any:
        if len(path) > MAX_DEPTH:
            raise ValueError(
                f"cannot save a tree that is nested more than {MAX_DEPTH} deep, or holds itself"
            )
        match value:
            case Tensor():
                if (key := location(value)) not in self._names:  # tied weights are stored once
                    self._names[key] = self._add(value, path)
                name = self._names[key]
                if value.quantization:
                    return {"blocks": name, "format": value.quantization, "as": value.dtype.name}
                if value.dtype.is_format:
                    return {"patterns": name, "as": value.dtype.name}
                return self._named("tensor", name)
            case np.ndarray() if is_numeric(value) and not isinstance(value, np.ma.MaskedArray):
                return self._named("array", self._add(value, path))
            case np.generic() if is_numeric(value):
                return self._named("number", self._add(np.asarray(value), path))
            case complex():
                return {"complex": [self.outline(value.real), self.outline(value.imag)]}
            case float() if not math.isfinite(value):
                return {"float": repr(float(value))}
            case None | bool() | int() | float() | str():
                return value
            case bytes():
                return {"bytes": base64.b64encode(value).decode()}
            case DType():
                return {"dtype": value.name}
            case list() | tuple():
                items = [self.outline(item, (*path, at)) for at, item in enumerate(value)]
                return items if isinstance(value, list) else {"tuple": items}
            case Mapping():
                pairs = value.items()
                return {"dict": [[self.outline(x, (*path, k)) for x in (k, v)] for k, v in pairs]}
        what = type(value).__name__
        if isinstance(value, np.ndarray):
            what += f" of {value.dtype}"
        advice = (
            "save its state_dict()"
            if hasattr(value, "state_dict")
            else "use tensors, numeric arrays, numbers, strings, None, dicts, lists and tuples"
        )
        place = "".join(f"[{key!r}]" for key in path)
        raise TypeError(f"cannot save tree{place}, which is a {what}; {advice}")

    def _named(self, form: str, name: str) -> dict[str, str]:
        """A leaf's outline. Safetensors has no complex128, so complex ones are saved as pairs."""
        return (
            {"pairs": name, "as": form} if self.leaves[name].dtype.kind[0] == "c" else {form: name}
        )

    def _add(self, leaf: Tensor | Array, path: tuple[Hashable, ...]) -> str:
        name = stem = ".".join(map(str, path)).encode(errors="replace").decode() or "value"
        count = 1
        while name in self.leaves or name == "__metadata__":
            count += 1
            name = f"{stem}#{count}"
        self.leaves[name] = leaf
        return name


class OutlineError(ValueError):
    """An outline that `Splitter` cannot have made."""


def _named_dtype(name: str) -> DType:
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        if (dtype := dtypes.as_dtype(name)).name == name:
            return dtype
    raise OutlineError(f"the dtype {name[:40]!r} is no value that lazyml writes")


class Joiner:
    def __init__(self, arrays: Mapping[str, Array], device: Device) -> None:
        self._arrays = arrays
        self._device = device
        self._tensors: dict[str, Tensor] = {}
        self._complex: dict[str, Array] = {}

    def tree(self, outline: Any, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise OutlineError(f"it is nested more than {MAX_DEPTH} deep")
        match outline:
            case None | bool() | int() | float() | str():
                return outline
            case list():
                return [self.tree(item, depth + 1) for item in outline]
            case {"tuple": list(items)}:
                return tuple(self.tree(items, depth))
            case {"dict": list(pairs)}:
                return dict(self._pair(pair, depth) for pair in pairs)
            case {"tensor": str(name)}:
                if name not in self._tensors:
                    self._tensors[name] = to_tensor(self._array(name), self._device)
                return self._tensors[name]._snapshot()
            case {"blocks": str(name), "format": str(format), "as": str(dtype)}:
                if name not in self._tensors:
                    self._tensors[name] = self._quantized(name, format, dtype)
                return self._tensors[name]._snapshot()
            case {"patterns": str(name), "as": str(dtype)}:
                if name not in self._tensors:
                    self._tensors[name] = self._in_format(name, _named_dtype(dtype))
                return self._tensors[name]._snapshot()
            case {"pairs": str(name), "as": "tensor" | "array" | "number" as form}:
                if name not in self._complex:
                    self._complex[name] = self._from_pairs(name)
                return self.tree({form: name}, depth)
            case {"complex": list(parts)} if len(parts) == 2:
                real, imag = self.tree(parts, depth)
                if isinstance(real, float) and isinstance(imag, float):
                    return complex(real, imag)
            case {"array": str(name)}:
                return np.array(self._array(name))
            case {"number": str(name)}:
                return self._array(name)[()]
            case {"float": "nan" | "inf" | "-inf" as text}:
                return float(text)
            case {"bytes": str(text)}:
                try:
                    return base64.b64decode(text, validate=True)
                except ValueError:
                    raise OutlineError(f"{text[:40]!r} is not base64") from None
            case {"dtype": str(name)}:
                return _named_dtype(name)
        raise OutlineError(f"{str(outline)[:80]} is no value that lazyml writes")

    def _pair(self, pair: Any, depth: int) -> tuple[Hashable, Any]:
        try:
            key, value = pair
            hash(key := self.tree(key, depth + 1))
        except (TypeError, ValueError):
            raise OutlineError(f"{str(pair)[:80]} is not a key and a value") from None
        return key, self.tree(value, depth + 1)

    def _from_pairs(self, name: str) -> Array:
        pairs = self._array(name)
        if pairs.shape[-1:] != (2,) or pairs.dtype not in (np.float32, np.float64):
            raise OutlineError(
                f"{name!r} is {pairs.dtype}{list(pairs.shape)}, which holds no pairs"
            )
        return pairs.view(dtypes.as_dtype(pairs.dtype).complex.dtype)[..., 0]

    def _in_format(self, name: str, format: DType) -> Tensor:
        patterns = self._array(name)
        if not format.is_format or patterns.dtype != format.storage.dtype:
            raise OutlineError(f"{name!r} is {patterns.dtype}, which does not hold {format}")
        return bitcast(to_tensor(patterns, self._device), format).realize()

    def _quantized(self, name: str, format: str, dtype: str) -> Tensor:
        data = self._array(name)
        try:
            return from_blocks(data, format, dtype, device=self._device)
        except (TypeError, ValueError) as error:
            raise OutlineError(f"{name!r}: {error}") from None

    def _array(self, name: str) -> Array:
        if name not in self._arrays:
            raise OutlineError(f"it refers to {name!r}, which is not in the file")
        return self._complex[name] if name in self._complex else self._arrays[name]
