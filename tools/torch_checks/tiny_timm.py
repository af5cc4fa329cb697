"""A small random model of each of some `timm` families, with an image for it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import timm
import torch

_IMAGE = 64
_FLAT = {"img_size": _IMAGE, "embed_dim": 32, "depth": 2, "num_heads": 2}
_ONES = (1, 1, 1, 1)
_WIDTHS = (8, 16, 16, 32)
_SWIN = {
    "img_size": _IMAGE,
    "embed_dim": 8,
    "depths": (2, 2),
    "num_heads": (1, 2),
    "window_size": 4,
}

#: For each of timm's modules, its smallest model or its class, and the arguments that shrink it.
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "beit": ("beit_base_patch16_224", _FLAT),
    "byobnet": ("test_byobnet", {}),
    "cait": ("cait_xxs24_224", _FLAT),
    "convit": ("convit_tiny", _FLAT | {"local_up_to_layer": 1}),
    "convmixer": ("ConvMixer", {"dim": 16, "depth": 2}),
    "convnext": ("test_convnext", {}),
    "davit": ("davit_tiny", {"depths": _ONES, "embed_dims": _WIDTHS, "num_heads": (1, 2, 2, 2)}),
    "deit": ("deit_tiny_distilled_patch16_224", _FLAT),
    "densenet": ("densenet121", {"growth_rate": 4, "block_config": (2, 2)}),
    "edgenext": ("edgenext_xx_small", {"depths": (1, 2, 2, 2), "dims": (8, 16, 16, 32)}),
    "efficientnet": ("test_efficientnet", {}),
    "eva": ("eva02_tiny_patch14_224", _FLAT | {"img_size": 56}),
    "fasternet": ("fasternet_t0", {"embed_dim": 8, "depths": _ONES, "feature_dim": 32}),
    "focalnet": ("FocalNet", {"embed_dim": 8, "depths": _ONES}),
    "hiera": ("hiera_tiny_224", {"img_size": _IMAGE, "embed_dim": 8, "stages": _ONES}),
    "inception_next": ("inception_next_atto", {"depths": _ONES, "dims": _WIDTHS}),
    "mambaout": ("test_mambaout", {}),
    "metaformer": ("MetaFormer", {"depths": _ONES, "dims": _WIDTHS}),
    "mlp_mixer": ("MlpMixer", {"img_size": _IMAGE, "embed_dim": 32, "num_blocks": 2}),
    "mobilenetv3": ("mobilenetv3_small_050", {}),
    "nest": ("Nest", {"img_size": _IMAGE, "embed_dims": (16, 16, 32), "depths": (1, 1, 1)}),
    "nfnet": ("test_nfnet", {}),
    "pit": ("pit_ti_224", {"img_size": _IMAGE, "base_dims": [4, 4, 4], "depth": [1, 1, 1]}),
    "pvt_v2": ("pvt_v2_b0", {"depths": _ONES, "embed_dims": (8, 16, 20, 32)}),
    "regnet": ("regnety_002", {}),
    "res2net": ("res2net50_26w_4s", {"layers": _ONES, "channels": _WIDTHS}),
    "resnest": ("resnest14d", {"channels": _WIDTHS}),
    "resnet": ("test_resnet", {}),
    "resnetv2": ("resnetv2_50", {"layers": _ONES, "channels": (32, 32, 64, 64)}),
    "sequencer": ("sequencer2d_s", {"layers": (1, 1, 1, 1), "embed_dims": _WIDTHS}),
    "sknet": ("skresnet18", {"layers": _ONES, "channels": (16, 16, 32, 32)}),
    "starnet": ("starnet_s050", {"depths": _ONES}),
    "swin_transformer": ("swin_tiny_patch4_window7_224", _SWIN),
    "swin_transformer_v2": ("swinv2_tiny_window8_256", _SWIN),
    "twins": ("twins_svt_small", {"depths": (2, 1, 1, 1), "embed_dims": (8, 16, 16, 32)}),
    "vision_transformer": ("vit_tiny_patch16_224", _FLAT),
    "xcit": ("xcit_nano_12_p16_224", _FLAT),
}


def names() -> list[str]:
    return list(_FAMILIES)


def candidates(family: str) -> Iterator[tuple[torch.nn.Module, dict[str, Any]]]:
    name, sizes = _FAMILIES[family]
    side = sizes.get("img_size", _IMAGE)
    create = functools.partial(timm.create_model, name)
    create = create if timm.is_model(name) else getattr(timm.models, name)
    yield create(num_classes=10, **sizes), {"x": torch.randn(2, 3, side, side)}
