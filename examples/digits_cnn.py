"""A convolutional network learns to read digits. It needs `pip install ".[examples]"`."""

import digits

import lazyml as lm
from lazyml import nn


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


if __name__ == "__main__":
    lm.random.seed(0)
    head = nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)
    model = nn.Sequential(block(1, 16), block(16, 32), nn.MaxPool2d(2), *head)
    digits.train(model, epochs=8, plot="cnn_loss.png")
