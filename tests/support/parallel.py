"""A small training run, for comparing several devices with one."""

import numpy as np

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn


def classifier(seed):
    """Made on the host, so that no device compiles its initialisation."""
    lm.random.seed(seed)
    with lm.default_device("numpy"):
        model = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 3))
    return model.to(lm.get_device())


def batches(rows=16):
    inputs = np.random.default_rng(0).normal(size=(8, rows, 8)).astype(np.float32)
    return [(x, x[:, :3].argmax(1).astype(np.int32)) for x in inputs]


def trainer(model):
    """SGD, because Adam would hide a wrong scale of the gradients."""
    optimizer = lm.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def losses(step, data):
    return [step(lm.asarray(x), lm.asarray(y)).item() for x, y in data]
