"""ResNet-18 on 128 images of 224x224. PyTorch gets its fastest eager settings."""

from __future__ import annotations

import torch
import torchvision

import lazyml as lm
from lazyml.models import ResNet
from tools.benchmarks.timing import (
    Result,
    check,
    copy_weights,
    from_torch,
    random_pair,
    time_ours,
    time_torch,
)


def _models() -> tuple[lm.nn.Module, torch.nn.Module]:
    torch.backends.cudnn.benchmark = True
    mine, other = ResNet(18), torchvision.models.resnet18().cuda()
    copy_weights(mine, other)
    return mine, other.to(memory_format=torch.channels_last)


def infer() -> Result:
    mine, other = (model.half().eval() for model in _models())
    images, other_images = random_pair(128, 3, 224, 224, dtype="float16")
    other_images = other_images.to(memory_format=torch.channels_last)
    with lm.no_grad(), torch.no_grad():
        ours = lm.capture(mine)
        check(ours(images), other(other_images), 5e-3)
        return Result(
            time_ours(lambda: ours(images), 5), time_torch(lambda: other(other_images), 5)
        )


def train() -> Result:
    mine, other = _models()
    images, other_images = random_pair(128, 3, 224, 224)
    other_images = other_images.to(memory_format=torch.channels_last)
    other_labels = torch.randint(1000, (128,), device="cuda")
    labels = from_torch(other_labels)
    my_sgd = lm.optim.SGD(mine.parameters(), lr=0.01, momentum=0.9)
    other_sgd = torch.optim.SGD(other.parameters(), lr=0.01, momentum=0.9)

    @lm.capture
    def ours() -> lm.Tensor:
        with lm.amp.autocast(dtype=lm.bfloat16):
            loss = lm.nn.functional.cross_entropy(mine(images), labels)
        loss.backward()
        my_sgd.step()
        my_sgd.zero_grad()
        return loss.detach()

    def theirs() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(other(other_images), other_labels)
        loss.backward()
        other_sgd.step()
        other_sgd.zero_grad()
        return loss

    for _ in range(3):
        check(ours(), theirs(), 1e-2)
    return Result(time_ours(ours, 3), time_torch(theirs, 3))
