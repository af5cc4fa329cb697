"""The two networks of a latent diffusion model from `diffusers`, tiny and random, with inputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import diffusers
import torch

_BLOCKS = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}


def names() -> list[str]:
    return ["unet", "vae"]


def candidates(name: str) -> Iterator[tuple[torch.nn.Module, dict[str, Any]]]:
    if name == "unet":
        unet = diffusers.UNet2DConditionModel(
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=24,
            attention_head_dim=2,
            **_BLOCKS,
        )
        latents, text, steps = torch.randn(2, 4, 8, 8), torch.randn(2, 5, 24), torch.tensor([3, 40])
        yield unet, {"sample": latents, "timestep": steps, "encoder_hidden_states": text}
    else:
        vae = diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            **_BLOCKS,
        )
        yield vae, {"sample": torch.randn(2, 3, 16, 16)}
