"""A small multilayer perceptron learns to read digits. It needs `pip install ".[examples]"`."""

import digits

import lazyml as lm
from lazyml import nn

if __name__ == "__main__":
    lm.random.seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    digits.train(model, epochs=15, plot="mlp_loss.png")
