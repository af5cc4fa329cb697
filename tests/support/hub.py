"""Real models for tests."""

import os

import pytest

_FILES = ["*.json", "model.safetensors", "vocab.txt", "merges.txt"]


def model_folder(name, variable=None):
    """The folder that an environment variable names, or the hub's. CI may not skip."""
    if variable and os.environ.get(variable):
        return os.environ[variable]
    import huggingface_hub

    try:
        return huggingface_hub.snapshot_download(
            name, allow_patterns=_FILES, ignore_patterns=["*/*"]
        )
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{name} cannot be downloaded: {error}")
