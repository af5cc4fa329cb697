"""Models exported to ONNX by PyTorch, beside the same models from `lm.models`."""

from __future__ import annotations

import io
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torchvision
import transformers

import lazyml as lm
from tools.benchmarks.clock import time_ours
from tools.benchmarks.side import Side, Step, as_tuple
from tools.benchmarks.torch_side import check, results_of

#: The most that an imported model may take, in times of the native one.
_TARGET = 1.25
_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}


class Family(NamedTuple):
    title: str
    theirs: Callable[[], torch.nn.Module]
    #: It makes our model with the weights of theirs.
    native: Callable[[Any], lm.nn.Module]
    inputs: Callable[[int], dict[str, torch.Tensor]]
    batches: tuple[int, ...]


def _bert(theirs: transformers.BertModel) -> lm.nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        return lm.models.from_pretrained(folder)


def _resnet(theirs: torch.nn.Module) -> lm.nn.Module:
    ours = lm.models.ResNet(18)
    ours.load_state_dict({name: lm.asarray(x.numpy()) for name, x in theirs.state_dict().items()})
    return ours


def _sentences(batch: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(30522, (batch, 128))
    mask = (torch.arange(128) < torch.randint(64, 128, (batch, 1))).long()
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}


FAMILIES = (
    Family(
        "MiniLM-L6, 128 tokens",
        lambda: transformers.BertModel(transformers.BertConfig(**_MINILM)),
        _bert,
        _sentences,
        (1, 32),
    ),
    Family(
        "ResNet-18, 224x224",
        torchvision.models.resnet18,
        _resnet,
        lambda batch: {"x": torch.randn(batch, 3, 224, 224)},
        (1, 64),
    ),
)


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        output = self.model(**dict(zip(self.names, inputs, strict=True)))
        return output if isinstance(output, torch.Tensor) else output[0]


def _export(model: _FirstOutput, inputs: dict[str, torch.Tensor]) -> bytes:
    """In opset 14, where attention, GELU and layer norm are all spelt out."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            tuple(inputs.values()),
            file,
            input_names=model.names,
            dynamic_axes={name: {0: "batch"} for name in model.names},
            opset_version=14,
            dynamo=False,
        )
    return file.getvalue()


def workloads(family: Family) -> Iterator[tuple[str, list[Step]]]:
    """A title, and the imported and the native model's steps, both checked against PyTorch."""
    torch.manual_seed(0)
    example, batches = family.inputs(2), [family.inputs(size).values() for size in family.batches]
    theirs = _FirstOutput(family.theirs(), list(example)).eval().requires_grad_(False)
    exported = _export(theirs, example)
    expected = [results_of(lambda x=inputs: as_tuple(theirs(*x))) for inputs in batches]
    for dtype, tolerance in ((lm.float32, 1e-4), (lm.float16, 5e-3)):
        imported, native = lm.onnx.load(exported).to(dtype), family.native(theirs.model).to(dtype)
        for size, inputs, reference in zip(family.batches, batches, expected, strict=True):
            tensors = [lm.asarray(x.numpy()) for x in inputs]
            tensors = [x.astype(dtype).realize() if x.dtype.is_float else x for x in tensors]
            for captured in (True, False):
                title = f"{family.title}, {dtype}, batch {size}{', captured' * captured}"
                steps = [Side(captured).inference(model, *tensors) for model in (imported, native)]
                for name, step in zip(("imported", "native"), steps, strict=True):
                    check(f"{title}, {name},", results_of(step), reference, tolerance)
                yield title, steps


def run_imported() -> None:
    print(f"\n| Model | Imported | lm.models | Times as long (at most {_TARGET}) |")
    print("| --- " * 4 + "|")
    for family in FAMILIES:
        for title, steps in workloads(family):
            imported, native = map(time_ours, steps)
            times = f"{imported * 1e3:.4g} ms | {native * 1e3:.4g} ms | {imported / native:.2f}"
            print(f"| {title} | {times} |", flush=True)
