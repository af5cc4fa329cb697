"""`save` and `load`."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from lazyml.io.detection import detect, unreadable
from lazyml.io.gguf_file import GGUFFile
from lazyml.io.npz_file import read_npz
from lazyml.io.safetensors_file import SafetensorsFile, write_safetensors
from lazyml.io.stored import to_tensor
from lazyml.io.tree import Joiner, OutlineError, Splitter, is_numeric
from lazyml.ops.conversion import bitcast
from lazyml.runtime.device import Device
from lazyml.runtime.registry import DeviceLike, get_device
from lazyml.tensor.control import realize
from lazyml.tensor.copying import to_host
from lazyml.tensor.realize import Array
from lazyml.tensor.tensor import Tensor

#: Raised only by a change that earlier releases would misread. Old versions stay readable.
FORMAT_VERSION = 1
_VERSION_KEY = "lazyml.format"
_TREE_KEY = "lazyml.tree"


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write nested dicts, lists and tuples of tensors and plain values as a safetensors file.

    The path comes first, unlike in PyTorch, and nothing is pickled: save a module's `state_dict()`.
    An earlier file at `path` stays whole until the new one is complete and on the disk.

        >>> lm.save("run.safetensors", {"weights": lm.ones(2), "epoch": 3})
        >>> saved = lm.load("run.safetensors")
        >>> saved["weights"].tolist(), saved["epoch"]
        ([1.0, 1.0], 3)
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"the path comes first, as in save(path, tree); got {type(path).__name__}")
    target = Path(path)
    if target.suffix.lower() in (".npz", ".gguf"):
        raise ValueError(f"save writes safetensors, so {target} would be misnamed")
    splitter = Splitter()
    outline = json.dumps(splitter.outline(tree), separators=(",", ":"))
    realize(*(leaf for leaf in splitter.leaves.values() if isinstance(leaf, Tensor)))
    arrays = {name: _on_host(leaf) for name, leaf in splitter.leaves.items()}
    write_safetensors(target, arrays, {_VERSION_KEY: str(FORMAT_VERSION), _TREE_KEY: outline})


def _on_host(leaf: Tensor | Array) -> Array:
    if isinstance(leaf, Tensor):
        leaf = bitcast(leaf, leaf.dtype.storage).numpy() if leaf.dtype.is_format else to_host(leaf)
    return leaf[..., None].view(leaf.real.dtype) if leaf.dtype.kind == "c" else leaf


def load(path: str | os.PathLike[str], *, device: DeviceLike | None = None) -> Any:
    """Read the tree that `save` wrote, or any safetensors, .npz or GGUF file as a dict.

    The tensors go to `device`, or else to the default device. The contents decide the format, and
    not the name. A file that is broken or of another kind raises `ValueError`.
    """
    source, home = Path(path), get_device(device)
    kind = detect(source)
    if kind == "gguf":
        return {name: to_tensor(value, home) for name, value in GGUFFile(source).items()}
    if kind == "npz":
        return {
            name: to_tensor(array, home) if is_numeric(array) else array
            for name, array in read_npz(source)
        }
    return _load_safetensors(SafetensorsFile(source), home)


def _load_safetensors(file: SafetensorsFile, device: Device) -> Any:
    version = file.metadata.get(_VERSION_KEY)
    if version is None:
        return {name: to_tensor(array, device) for name, array in file.items()}
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise unreadable(
            file.path,
            f"it is in version {version} of lazyml's format, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade lazyml",
        )
    try:
        return Joiner(file, device).tree(json.loads(file.metadata.get(_TREE_KEY, "")))
    except (OutlineError, json.JSONDecodeError, RecursionError) as error:
        raise unreadable(file.path, f"the outline of its tree is damaged: {error}") from None
