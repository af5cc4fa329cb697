"""Finds a model's files, on the disk or on the Hugging Face hub, and reads its JSON."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lazyml.io.detection import PICKLE, detect, refuse_lfs_pointer, unreadable
from lazyml.io.extras import require
from lazyml.io.gguf_file import GGUFFile

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
WEIGHT_PATTERNS = (CONFIG, GENERATION_CONFIG, _WEIGHTS, _INDEX, "model-*-of-*.safetensors")


def open_model(name_or_path: str | os.PathLike[str], patterns: Sequence[str]) -> Path | GGUFFile:
    """A GGUF file, a local folder, or a folder with the hub's files that match `patterns`."""
    path = Path(name_or_path).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        if path.name == CONFIG or detect(path) != "gguf":
            raise ValueError(f"{path} is not a whole model: give its folder, or a GGUF file")
        return GGUFFile(path)
    if (
        not isinstance(name_or_path, str)
        or not _HUB_NAME.fullmatch(name_or_path)
        or path.suffix.lower() in (".gguf", ".safetensors")
    ):
        raise FileNotFoundError(f"there is no model folder or file at {path}")
    hub = require("huggingface_hub", f"{name_or_path!r} is no local folder, and downloading it")
    try:
        return Path(hub.snapshot_download(name_or_path, allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        raise OSError(
            f"{name_or_path!r} is no local folder, and the hub did not provide it: {error}"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    data = path.read_bytes()
    refuse_lfs_pointer(path, data)
    try:
        value = json.loads(data, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise unreadable(path, f"it is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise unreadable(path, f"it holds a {type(value).__name__}, and not a JSON object")
    return value


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if (first := result.setdefault(key, value)) is not value and first != value:
            raise ValueError(f"{key!r} is given twice, as {first!r} and as {value!r}")
    return result


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that together hold a folder's weights."""
    if (folder / _WEIGHTS).exists():
        return [folder / _WEIGHTS]
    if (folder / _INDEX).exists():
        return _indexed_shards(folder / _INDEX)
    files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    if found := [path for path in files if path.suffix.lower() == ".safetensors"]:
        return found
    if pickles := [path for path in files if path.suffix.lower() in _PICKLES]:
        raise unreadable(pickles[0], PICKLE)
    hint = "; for a GGUF file, give its own path" if any(folder.glob("*.gguf")) else ""
    raise FileNotFoundError(
        f"{folder} has no {_WEIGHTS}. Weights must be safetensors: lazyml does not read pickles "
        f"such as pytorch_model.bin{hint}"
    )


def _indexed_shards(index: Path) -> list[Path]:
    table = read_json(index).get("weight_map")
    if not isinstance(table, dict) or not all(isinstance(name, str) for name in table.values()):
        raise unreadable(index, "it has no weight_map from tensor names to file names")
    names = sorted(set(table.values()))
    if outside := [name for name in names if Path(name).name != name]:
        raise unreadable(index, f"it names {outside[0]!r}, which is not a file of its folder")
    if absent := [name for name in names if not index.with_name(name).is_file()]:
        raise FileNotFoundError(f"{index} lists shards that are missing: {', '.join(absent)}")
    return [index.with_name(name) for name in names]
