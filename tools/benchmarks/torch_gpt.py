"""The reference transformer, with the parameter names of `lazyml.models.GPT2`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

#: GPT-2's vocabulary, rounded up as is usual for training.
VOCABULARY = 50304
WIDTH, HEADS, LAYERS = 768, 12, 12


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn = nn.ModuleDict(
            {"c_attn": nn.Linear(WIDTH, 3 * WIDTH), "c_proj": nn.Linear(WIDTH, WIDTH)}
        )
        self.mlp = nn.ModuleDict(
            {"c_fc": nn.Linear(WIDTH, 4 * WIDTH), "c_proj": nn.Linear(4 * WIDTH, WIDTH)}
        )

    def forward(self, x, cache, position):
        fused = self.attn.c_attn(self.ln_1(x)).unflatten(-1, (3, HEADS, -1))
        query, key, value = fused.permute(2, 0, 3, 1, 4)
        if cache is None:
            mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            cache[0].index_copy_(2, position, key)
            cache[1].index_copy_(2, position, value)
            visible = torch.arange(cache[0].shape[2], device=x.device) <= position
            mixed = F.scaled_dot_product_attention(query, *cache, attn_mask=visible[None])
        x = x + self.attn.c_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp.c_proj(F.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(1024, WIDTH)
        self.h = nn.ModuleList(Block() for _ in range(LAYERS))
        self.ln_f, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.lm_head.weight = self.wte.weight
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, ids, caches=None, position=None):
        x = self.wte(ids) + (
            self.wpe.weight[: ids.shape[1]] if caches is None else self.wpe(position)
        )
        for number, block in enumerate(self.h):
            x = block(x, caches and caches[number], position)
        return self.lm_head(self.ln_f(x))


class Loss(nn.Module):
    """The model with its loss, so that `torch.compile` sees both."""

    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids, labels):
        return F.cross_entropy(self.model(ids).flatten(0, 1), labels)
