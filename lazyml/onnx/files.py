"""Reading a model's file, and the files of external data beside it."""

from __future__ import annotations

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

Source = str | os.PathLike[str] | bytes | onnx.ModelProto


def read_model(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """The model without its external data, and its path if it has one."""
    if not isinstance(source, str | os.PathLike | bytes | onnx.ModelProto):
        raise TypeError(f"expected a path, bytes or a ModelProto, not {type(source).__name__}")
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    try:
        if isinstance(source, onnx.ModelProto):
            model = source
        else:
            model = onnx.ModelProto.FromString(path.read_bytes() if path else source)
    except DecodeError as error:
        raise ValueError(f"it is cut short, damaged or not an ONNX file ({error})") from None
    if not model.graph.output or not model.opset_import:
        raise ValueError("it has no graph or no opset, so it is cut short or not an ONNX file")
    return model, path


def external_bytes(tensor: onnx.TensorProto, model: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    what = f"the data of {tensor.name!r}, in {location!r},"
    if model is None:
        raise ValueError(f"{what} can only be found if the model is loaded by its path")
    path = (model.parent / location).resolve()
    # A model hub's cache links both files into one other folder.
    linked = path.parent == model.resolve().parent and ".." not in Path(location).parts
    if os.path.isabs(location) or not (path.is_relative_to(model.parent.resolve()) or linked):
        raise ValueError(f"{what} lies outside the model's folder")
    if not path.is_file():
        raise ValueError(f"{what} is missing")
    size, offset = path.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if min(offset, length) < 0 or offset + length > size:
        raise ValueError(f"{what} is cut short: {length} bytes from {offset}, in a file of {size}")
    with path.open("rb") as file:
        file.seek(offset)
        return bytes(file.read(length))
