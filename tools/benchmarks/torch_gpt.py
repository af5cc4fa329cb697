"""GPT-2 in PyTorch, with the parameter names of `lazyml.models.GPT2`."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn

#: Each layer's keys and values, and how many tokens they hold.
Cache = tuple[list[list[Tensor]], int]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict(
            {"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)}
        )
        self.mlp = nn.ModuleDict(
            {"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)}
        )

    def forward(self, x: Tensor, stored: list[Tensor] | None, position: int) -> Tensor:
        """With stored keys and values, `x` is one token, which attends up to its own place."""
        parts = self.attn.c_attn(self.ln_1(x)).chunk(3, -1)
        query, key, value = (p.unflatten(-1, (self.heads, -1)).transpose(1, 2) for p in parts)
        if stored:
            key_store, value_store = stored
            end = position + 1
            key_store[:, :, position:end], value_store[:, :, position:end] = key, value
            key, value = key_store[:, :, :end], value_store[:, :, :end]
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=not stored)
        x = x + self.attn.c_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp.c_proj(F.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, vocabulary: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(1024, width)
        self.h = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.ln_f, self.lm_head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.lm_head.weight = self.wte.weight

    def hidden_states(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        layers, position = cache or ([None] * len(self.h), 0)
        x = self.wte(ids) + self.wpe.weight[position : position + ids.shape[1]]
        for block, stored in zip(self.h, layers, strict=True):
            x = block(x, stored, position)
        return self.ln_f(x)

    def forward(self, ids: Tensor) -> Tensor:
        return self.lm_head(self.hidden_states(ids))
