"""A step is planned once, although the first finds its weights and state still pending."""

import numpy as np
import pytest

import lazyml as lm
from lazyml import nn
from tests.support.plans import counting_plans

OPTIMISERS = {
    "adam": lm.optim.Adam,
    "sgd": lambda params: lm.optim.SGD(params, 0.1),
    "momentum": lambda params: lm.optim.SGD(params, 0.1, momentum=0.9),
}


@pytest.mark.parametrize("wrap", [lambda step: step, lm.capture], ids=["plain", "captured"])
@pytest.mark.parametrize("name", OPTIMISERS)
def test_later_steps_find_the_plan_of_the_first(name, wrap, rng):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 2))
    optimiser = OPTIMISERS[name](model.parameters())
    images = lm.asarray(rng.standard_normal((4, 2, 4, 4), np.float32))

    @wrap
    def step():
        optimiser.zero_grad()
        (loss := model(images).square().mean()).backward()
        optimiser.step()
        return loss.detach()

    lm.empty_cache()
    first = step().item()
    with counting_plans() as plans:
        later = [step().item() for _ in range(3)]
    assert not plans and later[-1] < first
    assert model[1].num_batches_tracked.item() == 4
