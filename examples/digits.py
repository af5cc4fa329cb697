"""The data and the training loop that digits_mlp.py and digits_cnn.py share.

The images are scikit-learn's: 1,797 digits of 8 by 8 pixels, written by hand, from Alpaydin and
Kaynak's set in the UCI repository.
"""

from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import lazyml as lm
import lazyml.nn.functional as F


def load():
    """Images (N, 1, 8, 8) and labels: training images, test images, training and test labels."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype("float32").reshape(-1, 1, 8, 8)
    return train_test_split(images, labels, test_size=0.25, random_state=0)


def train(model, epochs, plot):
    """Train `model`, draw its losses in the file `plot`, and print its accuracy."""
    train_images, test_images, train_labels, test_labels = load()
    dataset = lm.data.TensorDataset(train_images, train_labels)
    batches = lm.data.DataLoader(dataset, batch_size=64, shuffle=True, drop_last=True)
    optimizer = lm.optim.AdamW(model.parameters())
    schedule = lm.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=epochs * len(batches))

    @lm.capture
    def step(images, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    losses = []
    for _ in (progress := tqdm(range(epochs), unit="epoch")):
        for images, labels in batches:
            losses.append(step(images, labels))
            schedule.step()
        progress.set_postfix(loss=f"{losses[-1].item():.3f}")  # the only wait for the device

    figure = Figure(figsize=(6, 3.5), layout="tight")
    figure.add_subplot(xlabel="step", ylabel="loss", yscale="log").plot([*map(float, losses)])
    figure.savefig(plot)

    with lm.no_grad():
        answers = model.eval()(lm.asarray(test_images)).argmax(-1)
    accuracy = (answers.numpy() == test_labels).mean()
    print(f"{accuracy:.1%} right of {len(test_labels)} held-out digits, on {answers.device}")
