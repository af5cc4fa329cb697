"""What number formats do to a model's accuracy.

Trains a small network on scikit-learn's digits in float32, then runs it in each format.

    pip install scikit-learn
    python examples/number_formats.py
"""

import copy

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn

FORMATS = [
    lm.float32,
    lm.float16,
    "Q8_0",
    lm.posit(16, 1),
    lm.posit(8, 2),
    lm.fixed(16, 8),
    lm.fixed(8, 4),
]


def train(images: lm.Tensor, labels: lm.Tensor) -> nn.Module:
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = lm.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(150):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def logits_in(format: lm.DType | str, model: nn.Module, images: lm.Tensor) -> lm.Tensor:
    model = copy.deepcopy(model)
    if isinstance(format, str):  # blocks hold only the weights; the arithmetic stays float32
        return model.quantize(format)(images)
    return model.to(format)(images.astype(format)).astype(lm.float32)


def main() -> None:
    lm.random.seed(0)
    pixels, digits = load_digits(return_X_y=True)
    parts = train_test_split(pixels / 16, digits.astype("int32"), test_size=0.3, random_state=0)
    train_images, images, train_labels, labels = map(lm.asarray, parts)
    model = train(train_images, train_labels)
    reference = model(images)

    print(f"{len(labels)} test images on {images.device}")
    print(f"{'format':<12}{'accuracy':>10}{'same answer':>14}{'mean logit error':>19}")
    for format in FORMATS:
        logits = logits_in(format, model, images)
        answers = logits.argmax(-1)
        accuracy = (answers == labels).mean().item()
        agreement = (answers == reference.argmax(-1)).mean().item()
        error = abs(logits - reference).mean().item()
        print(f"{format!s:<12}{accuracy:>10.1%}{agreement:>14.1%}{error:>19.4f}")


if __name__ == "__main__":
    main()
