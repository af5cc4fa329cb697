"""Finds the lines that are closest in meaning to a question, with all-MiniLM-L6-v2.

pip install ".[models]"
python examples/sentence_search.py "How do I keep bread fresh?" [--lines FILE]
"""

import argparse
from pathlib import Path

import numpy as np

import lazyml as lm
import lazyml.nn.functional as F

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS, BATCH = 256, 64
LINES = [
    "A loaf stays soft for days if it is wrapped in a cloth.",
    "The night train to Vienna leaves from platform four.",
    "Tomatoes want sun, and water at their roots.",
    "A graphics card runs thousands of threads at once.",
    "The goalkeeper saved two penalties in the final.",
    "Interest is added to the account at the end of each month.",
    "Owls hunt by ear, and fly without a sound.",
    "Loosen the wheel nuts before you jack up the car.",
]


def embed(model, tokenizer, lines):
    """A unit vector for each line: the mean of its tokens' hidden states."""
    encoded = [tokenizer.encode(line)[:MAX_TOKENS] for line in lines]
    lengths = np.array([len(ids) for ids in encoded])
    ids = np.array([ids + [0] * (lengths.max() - len(ids)) for ids in encoded])
    mask = lm.asarray(np.arange(lengths.max()) < lengths[:, None])
    hidden = model(ids, attention_mask=mask)
    return F.normalize(lm.where(mask[..., None], hidden, 0).sum(axis=1)).realize()


@lm.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?", default="How do I keep bread fresh?")
    parser.add_argument("--lines", type=Path, help="a text file to search, line by line")
    arguments = parser.parse_args()
    lines = arguments.lines.read_text(encoding="utf-8").splitlines() if arguments.lines else LINES
    if not (lines := [line for line in lines if line.strip()]):
        parser.error(f"{arguments.lines} is empty")

    model, tokenizer = lm.models.from_pretrained(MODEL), lm.models.load_tokenizer(MODEL)
    batches = (lines[start : start + BATCH] for start in range(0, len(lines), BATCH))
    vectors = lm.concat([embed(model, tokenizer, batch) for batch in batches])
    scores = vectors @ embed(model, tokenizer, [arguments.question])[0]
    best, numbers = lm.topk(scores, min(3, len(lines)))
    for score, number in zip(best.tolist(), numbers.tolist(), strict=True):
        print(f"{score:5.2f}  {lines[number]}")


if __name__ == "__main__":
    main()
