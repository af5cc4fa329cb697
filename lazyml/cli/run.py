"""Run an ONNX model on arrays from .npy or .npz files."""

from __future__ import annotations

import argparse
import statistics
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import lazyml as lm
from lazyml.tensor.realize import Array

if TYPE_CHECKING:
    from lazyml.onnx import Model

#: A GPU idles at a low clock, and takes about this long to leave it.
_WARM_UP_SECONDS = 0.25


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL.onnx")
    add("inputs", metavar="INPUT", nargs="*", help="FILE.npy in order, NAME=FILE.npy or FILE.npz")
    add("-o", "--output", metavar="FILE", help="a .npz file, or .npy for a model with one output")
    add("--time", type=int, nargs="?", const=20, metavar="RUNS", help="time it (default: 20 runs)")
    add("--compare", action="store_true", help="fail if onnxruntime's outputs differ")
    add("--tolerance", type=float, default=1e-4, help="absolute and relative (default: 1e-4)")
    add("--device", help="as listed by `lazyml devices`")


def run(arguments: argparse.Namespace) -> int:
    from lazyml.onnx import UnsupportedError, load

    if arguments.time is not None and arguments.time < 1:
        raise ValueError(f"cannot time {arguments.time} runs")
    try:
        with lm.default_device(lm.get_device(arguments.device)), lm.no_grad():
            return _run(load(arguments.model), arguments)
    except (UnsupportedError, TypeError, IndexError) as error:
        raise ValueError(error) from None


def _run(model: Model, arguments: argparse.Namespace) -> int:
    if any(port.is_sequence or port.is_optional for port in (*model.inputs, *model.outputs)):
        raise ValueError("files cannot hold sequences or optional values; use lm.onnx.load")
    target = arguments.output and Path(arguments.output)
    if target and target.suffix not in (".npz", ".npy")[: 1 + (len(model.outputs) == 1)]:
        raise ValueError(f"cannot write {len(model.outputs)} output(s) to {target}; use .npz")
    inputs = _read(arguments.inputs, [port.name for port in model.inputs])
    results = model(**inputs)
    lm.realize(*results)
    outputs = {port.name: x.numpy() for port, x in zip(model.outputs, results, strict=True)}
    for name, array in outputs.items():
        print(f"{name}: {array.dtype}{list(array.shape)}")
        if not target:
            print(np.array2string(array, threshold=24, precision=5))
    if target:
        _write(target, outputs)
    if arguments.time:
        print(_timing(model, inputs, arguments.time))
    return _compare(model, inputs, outputs, arguments) if arguments.compare else 0


def _read(specifications: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    inputs: dict[str, Array] = {}
    unnamed = []
    for text in specifications:
        name, _, path = ("", "", text) if Path(text).exists() else text.rpartition("=")
        try:
            loaded = np.load(path)
            found = {name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise ValueError(f"{path} is damaged, or is no .npy or .npz file of numbers") from None
        if name and name not in found:
            raise ValueError(f"{path} names its own arrays, so it cannot follow {name}=")
        if twice := sorted(found.keys() & inputs.keys()):
            raise ValueError(f"the input {twice[0]!r} is given twice")
        unnamed += [found.pop("")] if "" in found else []
        inputs |= found
    free = [name for name in names if name not in inputs]
    if len(unnamed) > len(free):
        raise ValueError(f"too many inputs: the model has {', '.join(names) or 'none'}")
    return inputs | dict(zip(free, unnamed, strict=False))


def _write(target: Path, outputs: dict[str, Array]) -> None:
    # NumPy's format has no bfloat16, and float32 holds it exactly.
    arrays = {k: x.astype(np.float32) if lm.bfloat16 == x.dtype else x for k, x in outputs.items()}
    if target.suffix == ".npy":
        np.save(target, next(iter(arrays.values())))
        return
    with zipfile.ZipFile(target, "w") as archive:  # savez would take "file" for its own argument
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _milliseconds(call: Callable[[], Any], runs: int) -> str:
    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    once(), once()
    until = time.perf_counter() + _WARM_UP_SECONDS
    while time.perf_counter() < until:
        once()
    return f"{statistics.median(once() for _ in range(runs)) * 1e3:.3f} ms (median of {runs})"


def _timing(model: Model, inputs: dict[str, Array], runs: int) -> str:
    tensors = {port.name: lm.asarray(inputs[port.name], port.dtype) for port in model.inputs}

    def timed(function: Callable[..., Any]) -> str:
        def call() -> None:
            lm.realize(*function(**tensors))
            lm.synchronize()

        return _milliseconds(call, runs)

    captured = lm.capture(model)
    for _ in range(4):
        captured(**tensors)
    if captured.replay_count:
        return f"{lm.get_device()}, captured: {timed(captured)}"
    return f"{lm.get_device()}, not captured as the model reads its own data: {timed(model)}"


def _compare(
    model: Model, inputs: dict[str, Array], outputs: dict[str, Array], arguments: argparse.Namespace
) -> int:
    try:
        import onnxruntime
    except ImportError:
        raise ImportError("--compare needs onnxruntime: pip install onnxruntime") from None
    feeds = {port.name: np.asarray(inputs[port.name], port.dtype) for port in model.inputs}
    try:
        session = onnxruntime.InferenceSession(arguments.model, providers=["CPUExecutionProvider"])
        references = session.run(list(outputs), feeds)
    except Exception as error:  # its errors share no other base
        raise ValueError(f"onnxruntime cannot run the model: {error}") from None
    status, tolerance = 0, arguments.tolerance
    for (name, ours), theirs in zip(outputs.items(), references, strict=True):
        if ours.shape != theirs.shape:
            agrees, detail = False, f"its shape is {list(theirs.shape)}"
        else:
            slack = tolerance * lm.isdtype(ours.dtype, "real floating")
            agrees = np.allclose(ours, theirs, slack, slack, equal_nan=True)
            gaps = np.abs(ours[ours != theirs].astype(np.float64) - theirs[ours != theirs])
            detail = f"largest difference {np.nanmax(gaps, initial=0):.2g}"
        print(f"{name} {'matches' if agrees else 'DIFFERS from'} onnxruntime: {detail}")
        status |= not agrees
    if arguments.time:
        print(
            f"onnxruntime, CPU: {_milliseconds(lambda: session.run(None, feeds), arguments.time)}"
        )
    return status
