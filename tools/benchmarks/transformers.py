"""GPT-2 124M and a BERT-sized encoder, with seeded random weights."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.models import GPT2, GPT2Config, KVCache
from tools.benchmarks import torch_gpt
from tools.benchmarks.timing import (
    Result,
    check,
    copy_weights,
    from_torch,
    graphed,
    random_pair,
    time_ours,
    time_torch,
)
from tools.benchmarks.torch_gpt import HEADS, LAYERS, VOCABULARY, WIDTH

_POSITION, _CAPACITY = 128, 256
_CACHE_SHAPE = (1, HEADS, _CAPACITY, WIDTH // HEADS)


def _models() -> tuple[GPT2, torch_gpt.GPT]:
    with torch.device("cuda"):
        mine, other = GPT2(GPT2Config(vocab_size=VOCABULARY)), torch_gpt.GPT()
    copy_weights(mine, other)
    return mine, other


def _decoders(quantised: bool) -> tuple[Callable, Callable]:
    """Functions that give the logits of one token, at a position that stays where it is."""
    mine, other = (model.half().eval() for model in _models())
    if quantised:
        mine.quantize("Q4_0")
        decoded = {n: w.dequantize() if w.quantization else w for n, w in mine.state_dict().items()}
        other.load_state_dict({name: torch.from_numpy(w.numpy()) for name, w in decoded.items()})
    cache, caches = KVCache(LAYERS, *_CACHE_SHAPE, dtype=lm.float16), []
    for layer in cache.layers:
        layer[...], contents = random_pair(*layer.shape, dtype="float16")
        caches.append([part.clone() for part in contents])
    token, position = (
        torch.tensor([[1234]], device="cuda"),
        torch.tensor([_POSITION], device="cuda"),
    )
    my_token = from_torch(token)
    cache.position[...] = _POSITION

    def ours() -> lm.Tensor:
        return mine.lm_head(mine.hidden_states(my_token, cache))

    def theirs() -> torch.Tensor:
        return other(token, caches, position)

    check(ours(), theirs(), 1e-2)
    return lm.capture(lambda: ours().argmax(-1)), lambda: theirs().argmax(-1)


def decode() -> Result:
    with lm.no_grad(), torch.no_grad():
        ours, theirs = _decoders(quantised=False)
        return Result(time_ours(ours), time_torch(graphed(torch.compile(theirs))))


def decode_quantised() -> Result:
    with lm.no_grad(), torch.no_grad():
        return Result(*(time_ours(_decoders(quantised)[0]) for quantised in (True, False)))


def _encoder(nn, functional, swap: Callable):
    """The same pre-norm encoder in either library."""

    class Layer(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
            self.fused, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
            self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

        def forward(self, x):
            fused = self.fused(self.first(x)).reshape(*x.shape[:2], 3, HEADS, -1)
            mixed = functional.scaled_dot_product_attention(*swap(fused))
            x = x + self.out(mixed.swapaxes(1, 2).reshape(x.shape))
            return x + self.down(functional.gelu(self.up(self.second(x)), approximate="tanh"))

    layers = (Layer() for _ in range(LAYERS))
    return nn.Sequential(nn.Embedding(30522, WIDTH), *layers, nn.LayerNorm(WIDTH))


def encode(batch: int) -> Result:
    mine = _encoder(
        lm.nn, F, lambda x: [part.squeeze(0) for part in lm.split(x.permute(2, 0, 3, 1, 4), 3)]
    )
    with torch.device("cuda"):
        other = _encoder(torch.nn, torch.nn.functional, lambda x: x.permute(2, 0, 3, 1, 4))
    copy_weights(mine, other)
    mine, other = mine.half(), other.half()
    other_ids = torch.randint(30522, (batch, 128), device="cuda")
    ids = from_torch(other_ids)
    with lm.no_grad(), torch.no_grad():
        ours = lm.capture(mine)
        check(ours(ids), other(other_ids), 5e-3)
        return Result(time_ours(lambda: ours(ids)), time_torch(graphed(lambda: other(other_ids))))


def _trainers(compile: bool = False) -> tuple[Callable, Callable]:
    mine, other = _models()
    other_ids = torch.randint(50257, (8, 1024), device="cuda")
    other_labels = other_ids.roll(-1, 1).flatten()
    ids, labels = from_torch(other_ids), from_torch(other_labels)
    my_adam = lm.optim.AdamW(mine.parameters(), lr=1e-4)
    other_adam = torch.optim.AdamW(other.parameters(), lr=1e-4, fused=True)
    other_loss = torch.compile(torch_gpt.Loss(other)) if compile else torch_gpt.Loss(other)

    @lm.capture
    def ours() -> lm.Tensor:
        with lm.amp.autocast(dtype=lm.bfloat16):
            loss = F.cross_entropy(mine(ids).flatten(0, 1), labels)
        loss.backward()
        my_adam.step()
        my_adam.zero_grad()
        return loss.detach()

    def theirs() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            loss = other_loss(other_ids, other_labels)
        loss.backward()
        other_adam.step()
        other_adam.zero_grad()
        return loss.detach()

    return ours, theirs


def train() -> Result:
    ours, theirs = _trainers()
    for _ in range(3):
        check(ours(), theirs(), 2e-3)
    lm.reset_peak_bytes()
    torch.cuda.reset_peak_memory_stats()
    result = Result(time_ours(ours, 2), time_torch(theirs, 2))
    peaks = (lm.stats().peak_bytes / 2**30, torch.cuda.max_memory_allocated() / 2**30)
    result.note = "peak {:.1f} and {:.1f} GiB".format(*peaks)
    return result


def first_step() -> Result:
    """Each side runs in a new process, with its own caches and the driver's pointed elsewhere."""
    times = []
    for side in ("0", "1"):
        with tempfile.TemporaryDirectory() as empty:
            names = ("LAZYML_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
            names += ("CUDA_CACHE_PATH", "__GL_SHADER_DISK_CACHE_PATH")
            settings = {**dict.fromkeys(names, empty), "PYTHONPATH": os.pathsep.join(sys.path)}
            settings["LAZYML_BACKEND"] = str(lm.get_device())
            command = [sys.executable, "-m", __name__, side]
            times.append(float(subprocess.check_output(command, env=os.environ | settings)))
    return Result(*times)


if __name__ == "__main__":
    step = _trainers(compile=True)[int(sys.argv[1])]
    start = time.perf_counter()
    float(step())
    print(time.perf_counter() - start)
