"""Training runs for tests. It imports no PyTorch, so that a new process starts quickly."""

import lazyml as lm
from lazyml import nn


def training_step(library, model, optimiser):
    def step(inputs, labels):
        optimiser.zero_grad()
        loss = library.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimiser.step()
        return loss.detach()

    return step


class Run:
    """It has every kind of state that a checkpoint holds."""

    def __init__(self, seed, captured=False):
        lm.random.seed(seed)
        self.model = nn.Sequential(
            nn.Embedding(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.25), nn.Linear(8, 6)
        )
        self.optimiser = lm.optim.AdamW(self.model.parameters(), lr=0.05)
        self.scheduler = lm.optim.lr_scheduler.CosineAnnealingLR(self.optimiser, 10)
        self.scaler = lm.amp.GradScaler(init_scale=4.0, growth_interval=3)
        self.step = lm.capture(self._step) if captured else self._step

    def _step(self, ids):
        self.optimiser.zero_grad()
        loss = nn.functional.cross_entropy(self.model(ids), ids)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.scheduler.step()
        return loss.detach()

    def batch(self):
        return (lm.random.randint(0, 6, 64),)

    def train(self, steps):
        return [self.step(*self.batch()).item() for _ in range(steps)]

    def _parts(self):
        return {name: getattr(self, name) for name in ("model", "optimiser", "scheduler", "scaler")}

    def save(self, path):
        states = {name: part.state_dict() for name, part in self._parts().items()}
        lm.save(path, {**states, "random": lm.random.get_state()})

    def load(self, path):
        states = lm.load(path)
        for name, part in self._parts().items():
            part.load_state_dict(states[name])
        lm.random.set_state(states["random"])
