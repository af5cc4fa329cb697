"""Tells `transformers` about our device, where it only knows a fixed list of vendors.

Its `Trainer` and pipelines move a model to the first device of that list, or else to the CPU. With
these changes a model that is on our device stays there, and any other goes where it went before.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from lazyml.torch.private import NAME

_RANDOM_STATE = "rng_state_lazyml.pth"


class _AfterImport:
    """A finder that calls a function on one module, once that has run."""

    def __init__(self, name: str, function: Callable[[Any], None]) -> None:
        self._name, self._function, self._is_finding = name, function, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None:
            spec.loader.exec_module = functools.partial(self._run, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]

    def _run(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        if module.__name__ == self._name:  # a loader may serve several
            self._function(module)


def when_imported(name: str, function: Callable[[Any], None]) -> None:
    """Call `function` on a module now, or when it is imported, which this does not cause."""
    if name in sys.modules:
        function(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, function))


def _around(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a method with a function that takes the old one as its first argument."""

    def replace(function: Callable[..., Any]) -> None:
        if old := getattr(owner, name, None):
            setattr(owner, name, functools.wraps(old)(lambda *a, **k: function(old, *a, **k)))
        else:
            warnings.warn(
                f"This release of transformers has no {owner.__name__}.{name}, so lazyml cannot "
                "tell it about its device. Check that models stay on the device.",
                stacklevel=2,
            )

    return replace


def _is_ours(model: torch.nn.Module | None) -> bool:
    return model is not None and any(x.device.type == NAME for x in model.parameters())


def _choose_device(arguments: Any, model: torch.nn.Module | None) -> None:
    """`TrainingArguments` and `accelerate` each keep a device, and only the second knows ours."""
    state, ours = arguments.distributed_state, torch.device(NAME, 0)
    is_named = os.environ.get("ACCELERATE_TORCH_DEVICE", "").startswith(NAME)
    if (is_named or _is_ours(model)) and not arguments.use_cpu:
        if arguments.world_size > 1:
            raise NotImplementedError("Trainer runs in a single process on the lazyml device")
        arguments._setup_devices = state.device = ours
        arguments._n_gpu = 0  # or the batch would grow with the number of CUDA's devices
        return
    if state.device.type == NAME:
        state.device = arguments.device
    is_stranded = model is not None and arguments.device.type == "cpu" and not arguments.use_cpu
    if arguments.bf16 and is_stranded:
        raise ValueError(f'for bf16=True, move the model to "{NAME}", or pass use_cpu=True')


def _adapt_trainer(module: Any) -> None:
    @_around(module.Trainer, "create_accelerator_and_postprocess")
    def follow_model(old: Any, trainer: Any) -> None:
        _choose_device(trainer.args, trainer.model)
        old(trainer)

    @_around(module.Trainer, "call_model_init")
    def follow_new_model(old: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        model = old(trainer, *args, **kwargs)
        if trainer.model is None:  # the first model comes after the accelerator
            trainer.model = model
            trainer.create_accelerator_and_postprocess()
        return model

    # A resumed run must draw the same dropout masks.

    @_around(module.Trainer, "_save_rng_state")
    def save_random_state(old: Any, trainer: Any, folder: str) -> None:
        old(trainer, folder)
        if trainer.args.device.type == NAME:
            torch.save(torch.get_device_module(NAME).get_rng_state(), Path(folder, _RANDOM_STATE))

    @_around(module.Trainer, "_load_rng_state")
    def load_random_state(old: Any, trainer: Any, folder: str | None) -> None:
        old(trainer, folder)
        if folder is not None and (path := Path(folder, _RANDOM_STATE)).is_file():
            torch.get_device_module(NAME).set_rng_state(torch.load(path, weights_only=True))


def _allow_bfloat16(module: Any) -> None:
    """`TrainingArguments(bf16=True)` asks each vendor that it knows. All our back ends have it."""
    module.is_torch_bf16_gpu_available = lambda: True


def _adapt_models(module: Any) -> None:
    @_around(module.PreTrainedModel, "set_use_kernels")
    def keep_layers(old: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        """The hub's compiled kernels are for other devices, and its client raises for ours."""
        if not _is_ours(model):
            old(model, *args, **kwargs)


def _adapt_pipelines(module: Any) -> None:
    @_around(module.Pipeline, "__init__")
    def follow_model(old: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(old).bind(*args, **kwargs)
        model, device = call.arguments["model"], call.arguments.get("device")
        if device is None and _is_ours(model) and getattr(model, "hf_device_map", None) is None:
            call.arguments["device"] = model.device
        old(*call.args, **call.kwargs)


def install() -> None:
    when_imported("transformers.trainer", _adapt_trainer)
    when_imported("transformers.training_args", _allow_bfloat16)
    when_imported("transformers.modeling_utils", _adapt_models)
    when_imported("transformers.pipelines.base", _adapt_pipelines)
