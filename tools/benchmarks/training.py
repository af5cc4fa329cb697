"""Training steps of small networks of several kinds, each written once for both libraries."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from tools.benchmarks.side import Side, Step

#: For each stage of inverted residual blocks: the expansion, channels, blocks and first stride.
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 2, 2),
    (6, 64, 2, 2),
    (6, 96, 1, 1),
    (6, 160, 2, 2),
)


def classifying(side: Side, model: Any) -> Callable[[Any, Any], Any]:
    """The loss of a model that gives logits."""
    return lambda x, labels: side.functional.cross_entropy(model(x).flatten(0, -2), labels)


def mlp(side: Side, batch: int) -> Step:
    def make(library: Any) -> Any:
        nn = library.nn
        hidden = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(128, 10))

    model, data = side.model(make), (side.normal(batch, 784), side.integers(10, batch))
    adam = side.optimiser("Adam", model)
    return side.training(classifying(side, model), adam, *data, autocast=False)


def encoder_layers(
    side: Side, batch: int, length: int, width: int, layers: int, dropout: float = 0.0
) -> Step:
    def make(library: Any) -> Any:
        sizes, options = (width, width // 64, 4 * width), {"batch_first": True, "norm_first": True}
        layer = library.nn.TransformerEncoderLayer
        return library.nn.Sequential(
            *(layer(*sizes, dropout, "gelu", **options) for _ in range(layers))
        )

    model, x = side.model(make), side.normal(batch, length, width)
    adam = side.optimiser("AdamW", model, lr=1e-5)
    # With the input as its target, the loss is all the layers' doing, and so checks them.
    return side.training(lambda x: side.functional.mse_loss(model(x), x), adam, x)


def _mobile_net(library: Any, stages: int) -> Any:
    nn = library.nn

    def convolution(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> Any:
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        return layer, nn.BatchNorm2d(outputs)

    class InvertedResidual(nn.Module):
        def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
            super().__init__()
            wide = inputs * expansion
            layers = [*convolution(inputs, wide, 1), nn.ReLU6()] if expansion > 1 else []
            layers += *convolution(wide, wide, 3, stride, groups=wide), nn.ReLU6()
            self.layers = nn.Sequential(*layers, *convolution(wide, outputs, 1))
            self.has_shortcut = inputs == outputs and stride == 1

        def forward(self, x: Any) -> Any:
            return x + self.layers(x) if self.has_shortcut else self.layers(x)

    layers, channels = [*convolution(3, 32, 3, 2), nn.ReLU6()], 32
    for expansion, outputs, blocks, stride in _STAGES[:stages]:
        for block in range(blocks):
            layers.append(InvertedResidual(channels, outputs, expansion, 1 if block else stride))
            channels = outputs
    layers += *convolution(channels, 1280, 1), nn.ReLU6(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1280, 1000))


def mobile_net(side: Side, batch: int, size: int, stages: int) -> Step:
    model = side.model(lambda library: _mobile_net(library, stages))
    data = side.images(batch, 3, size, size), side.integers(1000, batch)
    sgd = side.optimiser("SGD", model, lr=0.002, momentum=0.9)
    return side.training(classifying(side, model), sgd, *data)


def _u_net(library: Any, widths: tuple[int, ...]) -> Any:
    nn, functional = library.nn, library.nn.functional

    def convolution(inputs: int, outputs: int) -> Any:
        layers = nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(*layers)

    class Block(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            self.first, self.second = convolution(inputs, outputs), convolution(outputs, outputs)
            self.time = nn.Linear(widths[0], outputs)
            self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

        def forward(self, x: Any, time: Any) -> Any:
            hidden = self.first(x) + self.time(time)[:, :, None, None]
            return self.shortcut(x) + self.second(hidden)

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            pairs = list(itertools.pairwise(widths))
            self.start, self.end = nn.Conv2d(4, widths[0], 3, padding=1), convolution(widths[0], 4)
            self.down = nn.ModuleList([Block(narrow, narrow) for narrow, _ in pairs])
            self.halve = nn.ModuleList([nn.Conv2d(*pair, 3, 2, 1) for pair in pairs])
            self.middle = Block(widths[-1], widths[-1])
            self.up = nn.ModuleList([Block(sum(pair), pair[0]) for pair in reversed(pairs)])

        def forward(self, x: Any, time: Any) -> Any:
            x, skipped = self.start(x), []
            for block, halve in zip(self.down, self.halve, strict=True):
                skipped.append(block(x, time))
                x = halve(skipped[-1])
            x = self.middle(x, time)
            for block in self.up:
                doubled = functional.interpolate(x, scale_factor=2)
                x = block(library.concatenate([doubled, skipped.pop()], 1), time)
            return self.end(x)

    return UNet()


def u_net(side: Side, batch: int, size: int, *widths: int) -> Step:
    """It predicts the noise in an image, given an embedding of the time step."""
    model = side.model(lambda library: _u_net(library, widths))
    images, noise = (side.images(batch, 4, size, size) for _ in range(2))

    def loss_of(images: Any, noise: Any, time: Any) -> Any:
        return side.functional.mse_loss(model(images + noise, time), noise)

    adam = side.optimiser("AdamW", model, lr=1e-4)
    return side.training(loss_of, adam, images, noise, side.normal(batch, widths[0]))


def lstm(side: Side, batch: int, length: int, width: int) -> Step:
    model = side.model(lambda library: library.nn.LSTM(width, width, 2, batch_first=True))
    x = side.normal(batch, length, width)
    target = x / 16  # about as large as the first outputs, so that the loss checks them

    def loss_of(x: Any, target: Any) -> Any:
        # Under any autocast cuDNN's LSTM runs in float16, where a mean's gradients would underflow.
        return side.functional.mse_loss(model(x)[0], target, reduction="sum") / batch

    return side.training(loss_of, side.optimiser("AdamW", model, lr=1e-3), x, target)
