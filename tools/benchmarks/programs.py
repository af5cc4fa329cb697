"""`--pytorch`: unmodified PyTorch programs on our device, beside eager PyTorch on CUDA.

Both sides run the same function, each in a process of its own, since PyTorch has one accelerator.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tools.benchmarks.clock import Result, seconds
from tools.benchmarks.workers import new_worker

_TOKENS = 64

#: A step, and how many of the row's units it stands for.
Program = tuple[Callable[[], torch.Tensor], int]


def _llama() -> torch.nn.Module:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def _training(
    model: torch.nn.Module,
    loss_of: Callable[[Any], torch.Tensor],
    optimizer: torch.optim.Optimizer,
    device: str,
    compiled: bool,
) -> Program:
    run = torch.compile(model, backend="lazyml") if compiled else model

    def step() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            loss = loss_of(run)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, 1


def llama(device: str, compiled: bool) -> Program:
    model, tokens = _llama().to(device), torch.randint(49152, (8, 512)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def loss_of(run: Any) -> torch.Tensor:
        return run(input_ids=tokens, labels=tokens, use_cache=False).loss

    return _training(model, loss_of, optimizer, device, compiled)


def _images(device: str) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(64, 3, 224, 224).to(device), torch.randint(1000, (64,)).to(device)


def vit(device: str, compiled: bool) -> Program:
    import transformers

    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
    model, (images, labels) = model.to(device), _images(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def loss_of(run: Any) -> torch.Tensor:
        return run(pixel_values=images, labels=labels).loss

    return _training(model, loss_of, optimizer, device, compiled)


def resnet(device: str, compiled: bool) -> Program:
    """Channels-last and with cuDNN's search, which is eager PyTorch's fastest."""
    import torchvision

    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    images, labels = _images(device)
    images = images.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=True)

    def loss_of(run: Any) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(run(images), labels)

    return _training(model, loss_of, optimizer, device, compiled)


def generate(device: str, compiled: bool) -> Program:
    """Its figure is the mean of the greatest logits, since random weights leave near ties."""
    model: Any = _llama().to(device, torch.bfloat16).eval()
    prompt = torch.randint(49152, (1, 16)).to(device)

    def step() -> torch.Tensor:
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=_TOKENS,
            eos_token_id=49152,  # it is looked for at each token, and never comes
            pad_token_id=0,
            return_dict_in_generate=True,
            output_logits=True,
        )
        return torch.stack(output.logits[:4]).amax(-1).mean()

    return step, _TOKENS


class Row(NamedTuple):
    title: str
    program: Callable[[str, bool], Program]
    compiled: bool
    target: float


ROWS = {
    "T1": Row("Llama 135M training step, 8x512, compiled", llama, True, 0.75),
    "T2": Row("The same, eager", llama, False, 0.3),
    "T3": Row("ViT-B/16 training step, batch 64, compiled", vit, True, 0.75),
    "T4": Row("The same, eager", vit, False, 0.3),
    "T5": Row("ResNet-50 training step, batch 64, compiled", resnet, True, 0.75),
    "T6": Row("The same, eager", resnet, False, 0.3),
    "T7": Row("generate on that Llama in bfloat16, a token", generate, False, 0.5),
}


class _Run(NamedTuple):
    figures: list[float]
    seconds: float


def _measure(program: Callable[[str, bool], Program], device: str, compiled: bool) -> _Run:
    if device == "lazyml":
        import lazyml.torch  # noqa: F401
    torch.manual_seed(0)
    step, units = program(device, compiled)
    figures = [step().item() for _ in range(3 if units == 1 else 1)]
    synchronize = torch.get_device_module(device).synchronize
    return _Run(figures, seconds(step, synchronize, least_calls=20 if units == 1 else 1) / units)


def run_programs(names: list[str], backend: str) -> None:
    @functools.cache
    def run(*arguments: Any) -> _Run:
        with new_worker({"LAZYML_BACKEND": backend}) as worker:
            return worker.submit(_measure, *arguments).result()

    print("| # | Workload | lazyml | Eager CUDA | Ratio | Target |\n" + "| --- " * 6 + "|")
    for name in names:
        title, program, compiled, target = ROWS[name]
        theirs, ours = run(program, "cuda", False), run(program, "lazyml", compiled)
        torch.testing.assert_close(ours.figures, theirs.figures, rtol=2e-2, atol=0)
        result = Result(ours.seconds, theirs.seconds)
        print(
            f"| {name} | {title} | {result.milliseconds} | {result.ratio:.2f} | {target} |",
            flush=True,
        )
