"""GPT-2, a BERT-like encoder and ResNet-18, with random weights."""

from __future__ import annotations

from typing import Any

import lazyml as lm
from lazyml.models import GPT2, GPT2Config, KVCache, ResNet
from tools.benchmarks.side import Side, Step
from tools.benchmarks.training import classifying

_HEAD_SIZE = 64


def _gpt(library: Any, width: int, layers: int, vocabulary: int) -> Any:
    heads = width // _HEAD_SIZE
    if library is lm:
        return GPT2(GPT2Config(vocabulary, n_embd=width, n_layer=layers, n_head=heads))
    from tools.benchmarks.torch_gpt import GPT

    return GPT(vocabulary, width, layers, heads)


def gpt_decoding(
    side: Side, position: int, width: int, layers: int, vocabulary: int, format: str = ""
) -> Step:
    """One token at a position that stays where it is. PyTorch gets the decoded weights."""

    def make(library: Any) -> Any:
        model = _gpt(library, width, layers, vocabulary).half()
        if format and library is lm:
            model.quantize(format)
        return model

    model, token = side.model(make).eval().requires_grad_(False), side.integers(vocabulary, 1, 1)
    shape = 1, width // _HEAD_SIZE, 2 * position, _HEAD_SIZE
    contents = [side.normal(2, *shape, dtype="float16") for _ in range(layers)]
    if side.library is lm:
        cache = KVCache(layers, *shape, dtype=lm.float16)
        cache.layers, cache.position[...] = contents, position
    else:
        cache = [[part.clone() for part in layer] for layer in contents], position

    def decode() -> tuple[Any, Any]:
        logits = model.lm_head(model.hidden_states(token, cache))
        return logits, logits.argmax(-1)

    return side.expression(decode)


def gpt_training(
    side: Side, batch: int, length: int, width: int, layers: int, vocabulary: int
) -> Step:
    model = side.model(lambda library: _gpt(library, width, layers, vocabulary))
    data = side.integers(vocabulary, batch, length), side.integers(vocabulary, batch * length)
    return side.training(classifying(side, model), side.optimiser("AdamW", model, lr=1e-4), *data)


def _encoder(library: Any, width: int, layers: int, vocabulary: int) -> Any:
    nn, functional = library.nn, library.nn.functional

    class Layer(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
            self.fused, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x: Any) -> Any:
            fused = self.fused(self.first(x)).reshape(*x.shape[:2], 3, -1, _HEAD_SIZE)
            mixed = functional.scaled_dot_product_attention(*fused.permute(2, 0, 3, 1, 4))
            x = x + self.out(mixed.swapaxes(1, 2).reshape(x.shape))
            return x + self.down(functional.gelu(self.up(self.second(x)), approximate="tanh"))

    blocks = (Layer() for _ in range(layers))
    return nn.Sequential(nn.Embedding(vocabulary, width), *blocks, nn.LayerNorm(width))


def encoding(side: Side, batch: int, length: int, width: int, layers: int, vocabulary: int) -> Step:
    model = side.model(lambda library: _encoder(library, width, layers, vocabulary).half())
    return side.inference(model, side.integers(vocabulary, batch, length))


def _resnet(library: Any) -> Any:
    if library is lm:
        return ResNet(18)
    import torchvision

    return torchvision.models.resnet18()


def resnet_inference(side: Side, batch: int, size: int) -> Step:
    model = side.model(lambda library: _resnet(library).half())
    return side.inference(model, side.images(batch, 3, size, size, dtype="float16"))


def resnet_training(side: Side, batch: int, size: int, lr: float = 0.01) -> Step:
    """Tiny images need a lower rate, or rounding alone makes even PyTorch's own losses part."""
    model = side.model(_resnet)
    data = side.images(batch, 3, size, size), side.integers(1000, batch)
    sgd = side.optimiser("SGD", model, lr=lr, momentum=0.9)
    return side.training(classifying(side, model), sgd, *data)
