"""Quantises the weights of a module's linear layers."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping

from lazyml.ir.blocks import BlockFormat
from lazyml.nn.layers.linear import Linear
from lazyml.nn.module import Module
from lazyml.ops.quantization import encodable_format
from lazyml.tensor.aliasing import replace
from lazyml.tensor.tensor import Tensor


def quantize_linear_layers(module: Module, format: str, exclude: Collection[str]) -> None:
    kind = encodable_format(format)
    modules = dict(module.named_modules(remove_duplicate=False))
    excluded = [exclude] if isinstance(exclude, str) else exclude
    if unknown := [name for name in excluded if name not in modules]:
        raise ValueError(f"cannot exclude {unknown[0]!r}: there is no submodule of that name")
    settled = {id(weight) for name in excluded for weight in modules[name].parameters()}
    weights = {}
    for name, layer in modules.items():
        if isinstance(layer, Linear) and id(layer.weight) not in settled:
            settled.add(id(layer.weight))
            weights[name] = layer.weight
    quantize_weights(weights, kind)


def quantize_weights(weights: Mapping[str, Tensor], kind: BlockFormat) -> None:
    """Every new weight is ready before any changes."""
    ready, misfits = [], []
    for name, weight in weights.items():
        if weight.shape[-1] % kind.block_size:
            misfits.append(name)
        elif weight.quantization != kind.name:
            ready.append((weight, weight._snapshot().quantize(kind.name)))
    if misfits:
        warnings.warn(
            f"{kind} needs a multiple of {kind.block_size} inputs, so these layers stay as they "
            f"are: {', '.join(map(repr, misfits))}",
            stacklevel=4,
        )
    for weight, value in ready:
        weight.requires_grad_(False).grad = None
        replace(weight, value)
