"""`--cpu-models`: published models on the CPU, beside transformers and onnxruntime."""

from __future__ import annotations

import functools
import itertools
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import torch
import transformers

import lazyml as lm
from tools.benchmarks import llama_files
from tools.benchmarks.clock import Result, in_turns

_PROMPT, _NEW = 16, 64


def _prompts():
    """No two neighbours begin alike, so that no call can reuse the last one's cache."""
    return itertools.cycle(np.arange(2 * _PROMPT).reshape(2, 1, _PROMPT) + 100)


def _generating(model: lm.nn.Module, count: int):
    prompts = _prompts()
    return lambda: model.generate(next(prompts), count, eos_token_id=()).numpy()


def gpt2() -> Result:
    name, prompts = "openai-community/gpt2", _prompts()
    other = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    options = {"min_new_tokens": _NEW, "max_new_tokens": _NEW, "pad_token_id": 0}

    def theirs() -> np.ndarray:
        return other.generate(torch.tensor(next(prompts)), do_sample=False, **options).numpy()

    ours = _generating(lm.models.from_pretrained(name), _NEW)
    np.testing.assert_array_equal(ours(), theirs())
    return in_turns(ours, theirs, turns=3)


def quantised() -> Result:
    """Llama 3.2 1B's shapes with random weights, against the same weights in float32."""

    def loaded(path: Path, expand: bool) -> tuple[lm.nn.Module, int]:
        before = lm.stats().bytes_in_use
        model = lm.models.from_pretrained(path)
        for weight in model.parameters() if expand else ():
            weight.data = weight.dequantize().realize()
        return model, lm.stats().bytes_in_use - before

    with tempfile.TemporaryDirectory() as folder:
        llama_files.write(path := Path(folder, "1B.gguf"), llama_files.SIZES["1B"], "Q4_K_M")
        (packed, small), (plain, large) = loaded(path, False), loaded(path, True)
    ours, theirs = _generating(packed, _NEW // 2), _generating(plain, _NEW // 2)
    np.testing.assert_array_equal(ours(), theirs())
    result = in_turns(ours, theirs, turns=3)
    result.note = f"{small / 1e9:.2f} GB against {large / 1e9:.2f}"
    return result


def minilm(file: str, *shape: int) -> Result:
    """Both sides are checked against the float32 file, since int8 magnifies any last bit."""
    exact, path = (
        huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
        for name in ("model", file)
    )
    ids = np.random.default_rng(0).integers(1000, 20_000, shape)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
    session, model = onnxruntime.InferenceSession(path), lm.onnx.load(path)

    @lm.no_grad()
    def ours() -> np.ndarray:
        return model(**inputs)[0].numpy()

    def theirs() -> np.ndarray:
        return session.run(None, inputs)[0]

    expected = onnxruntime.InferenceSession(exact).run(None, inputs)[0]
    mine, other = (
        np.linalg.norm(run() - expected) / np.linalg.norm(expected) for run in (ours, theirs)
    )
    if not mine <= 1.25 * other + 1e-5:
        raise AssertionError(f"the error is {mine:.1e}, and onnxruntime's {other:.1e}")
    return in_turns(ours, theirs)


ROWS = {
    f"GPT-2, {_NEW} tokens": ("transformers", gpt2),
    f"1B Q4_K_M, {_NEW // 2} tokens": ("our float32", quantised),
    **{
        f"ONNX MiniLM {name}, {batch}x{length}": (
            "onnxruntime",
            functools.partial(minilm, file, batch, length),
        )
        for name, file in (("float32", "model"), ("int8", "model_quantized"))
        for batch, length in ((1, 16), (1, 128), (8, 128))
    },
}


def run_cpu_models() -> None:
    print("\n| Model | Reference | lazyml | Reference | Ratio | |\n" + "| --- " * 6 + "|")
    for title, (reference, measure) in ROWS.items():
        result = measure()
        cells = title, reference, result.milliseconds, f"{result.ratio:.2f}", result.note
        print(f"| {' | '.join(cells)} |", flush=True)
        lm.empty_cache()
