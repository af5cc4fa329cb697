"""Models exported to ONNX by PyTorch, beside the same models from `lm.models`."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import transformers

import lazyml as lm
from lazyml.models import Bert, BertConfig, ResNet
from tools.benchmarks.timing import check, from_torch, time_ours

#: The most that an imported model may take, in times of the native one.
_TARGET = 1.25
_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}


class Family(NamedTuple):
    title: str
    theirs: Callable[[], torch.nn.Module]
    native: Callable[[], lm.nn.Module]
    inputs: Callable[[int], dict[str, torch.Tensor]]
    batches: tuple[int, ...]


class Workload(NamedTuple):
    title: str
    imported: Callable[[], object]
    native: Callable[[], object]


def _sentences(batch: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(30522, (batch, 128))
    mask = (torch.arange(128) < torch.randint(64, 128, (batch, 1))).long()
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}


FAMILIES = (
    Family(
        "MiniLM-L6, 128 tokens",
        lambda: transformers.BertModel(transformers.BertConfig(**_MINILM)),
        lambda: Bert(BertConfig(**_MINILM)),
        _sentences,
        (1, 32),
    ),
    Family(
        "ResNet-18, 224x224",
        lambda: transformers.ResNetForImageClassification(
            transformers.ResNetConfig(
                depths=[2] * 4,
                hidden_sizes=[64, 128, 256, 512],
                layer_type="basic",
                num_labels=1000,
            )
        ),
        lambda: ResNet(18),
        lambda batch: {"pixel_values": torch.randn(batch, 3, 224, 224)},
        (1, 64),
    ),
)


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def _export(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> bytes:
    """In opset 14, where attention, GELU and layer norm are all spelt out."""
    file, names = io.BytesIO(), list(inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _FirstOutput(model, names).eval(),
            tuple(inputs.values()),
            file,
            input_names=names,
            dynamic_axes={name: {0: "batch"} for name in names},
            opset_version=14,
            dynamo=False,
        )
    return file.getvalue()


def workloads(family: Family) -> Iterator[Workload]:
    """Each is checked against PyTorch first. Call them under `lm.no_grad()`."""
    torch.manual_seed(0)
    theirs = family.theirs().eval().requires_grad_(False)
    exported = _export(theirs, family.inputs(2))
    batches = [family.inputs(batch) for batch in family.batches]
    expected = [theirs(**inputs)[0] for inputs in batches]
    for dtype, tolerance in ((lm.float32, 1e-4), (lm.float16, 5e-3)):
        imported, native = lm.onnx.load(exported).to(dtype), family.native().to(dtype).eval()
        for batch, inputs, reference in zip(family.batches, batches, expected, strict=True):
            tensors = [from_torch(x) for x in inputs.values()]
            tensors = [x.astype(dtype).realize() if x.dtype.is_float else x for x in tensors]
            check(imported(*tensors)[0], reference.cuda(), tolerance)
            title = f"{family.title}, {dtype}, batch {batch}"
            yield from _captured_and_not(title, imported, native, tensors)


def _captured_and_not(
    title: str, imported: lm.nn.Module, native: lm.nn.Module, inputs: list[lm.Tensor]
) -> Iterator[Workload]:
    first, second = lm.capture(imported), lm.capture(native)
    yield Workload(f"{title}, captured", lambda: first(*inputs), lambda: second(*inputs))
    yield Workload(title, lambda: imported(*inputs)[0].realize(), lambda: native(*inputs).realize())


def report(workload: Workload) -> None:
    imported, native = time_ours(workload.imported, 5), time_ours(workload.native, 5)
    times = f"{imported * 1e3:.4g} ms | {native * 1e3:.4g} ms | {imported / native:.2f}"
    print(f"| {workload.title} | {times} |", flush=True)


def run_imported() -> None:
    print(f"\n| Model | Imported | lm.models | Times as long (at most {_TARGET}) |")
    print("| --- " * 4 + "|")
    with lm.no_grad():
        for family in FAMILIES:
            for workload in workloads(family):
                report(workload)
