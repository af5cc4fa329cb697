"""Trains a small GPT from scratch on the bytes of a text file, in mixed precision.

pip install ".[examples]"
python examples/train_gpt.py book.txt
"""

import argparse
from pathlib import Path

import numpy as np
from tqdm import tqdm

import lazyml as lm
import lazyml.nn.functional as F


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    for name, default in {
        "steps": 2000,
        "batch": 32,
        "length": 256,
        "layers": 4,
        "heads": 4,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--save", type=Path, help="a .safetensors file for the weights")
    arguments = parser.parse_args()
    if arguments.text.stat().st_size <= arguments.length + 1:
        parser.error(f"the text must be longer than --length, {arguments.length} bytes")
    return arguments


def main():
    arguments = parse_arguments()
    text, length = np.fromfile(arguments.text, np.uint8).astype(np.int32), arguments.length
    lm.random.seed(0)
    config = lm.models.GPT2Config(
        256, length, 64 * arguments.heads, arguments.layers, arguments.heads
    )
    model = lm.models.GPT2(config)
    optimizer = lm.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    schedule = lm.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=arguments.steps)
    scaler = lm.amp.GradScaler()

    @lm.capture
    def step(windows):
        with lm.amp.autocast():
            logits = model(windows[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        lm.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    generator = np.random.default_rng(0)
    for number in (progress := tqdm(range(arguments.steps))):
        starts = generator.integers(len(text) - length, size=(arguments.batch, 1))
        loss = step(text[starts + np.arange(length + 1)])
        schedule.step()
        if number % 20 == 0:
            progress.set_postfix(loss=f"{loss.item():.3f}")
    print(f"loss {loss.item():.3f} after {arguments.steps} steps on {loss.device}")

    if arguments.save:
        lm.save(arguments.save, model.state_dict())
    prompt = text[: length // 8 + 1]
    written = model.eval().generate(prompt, length - len(prompt), temperature=0.8)
    print(bytes(written.tolist()).decode(errors="replace"))


if __name__ == "__main__":
    main()
