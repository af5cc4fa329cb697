"""A tiny random model of any `transformers` model type, with inputs for it.

The default configuration is shrunk by rules on the names of its fields, and inputs are chosen by
the names of `forward`'s parameters. No rule names a model type.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

Inputs = dict[str, Any]

_MOST_PARAMETERS = 3_000_000
_WIDTH, _VOCABULARY, _IMAGE = 32, 128, 64
_LAYERS = r"(n|num|num_\w+|n_\w+|encoder|decoder)_(layers?|blocks)|depth"
_HEAD = r"\w*(head_(dim|size)|d_head|d_kv|kv_channels|rotary_dim)"
_OUTPUT_LAYERS = r"_?out_features|_?out_indices|stage_names"
#: Some configurations have no default for these.
_NEEDED = r"vocab_size|num_key_value_heads|num_experts_per_tok|n_(routed|shared)_experts"
#: A field, and each number in a list, is at most the limit of the first pattern that it matches.
_LIMITS = {
    r"\w*(vocab|codebook)_size\w*|num_embeddings": _VOCABULARY,
    r"\w*(_per_tok(en)?|top_?k)|moe_k": 2,
    r"(\w+_)?(n|num|num_\w+|n_\w+|attention|key_value)_heads?(_\w+)?|heads": 2,
    r"(\w+_)?n_groups?|num_groups|topk_group|first_k_dense_replace|\w*shared_experts?": 1,
    r"(mamba_)?expand|upsample_groups": 1,
    r"\w*experts": 4,
    r"\w*depths|\w*num_blocks|\w*block_repeats|block_sizes|depth|layers": 1,
    _HEAD + r"|\w*(state_size|d_state|chunk_size|lora_rank)": 16,
    r"\w*(intermediate|expert|ffn|mlp|feed_?forward|inner|ff)(_hidden)?(_size|_dim)?(_mlp)?": 64,
    r"\w*(hidden|embed|embedding|model|projection|proj|output)_sizes?\w*": _WIDTH,
    r"\w*(dims?|dimension|channels|width|embd|filters|units|d_model|d_embed|hidden)": _WIDTH,
    r"\w*max_(\w+_)?(position_embeddings|positions)|n_positions|attention_window": 64,
    r"mamba_d_ssm": _WIDTH,
    r"\w*(num_queries|num_latents|num_proposals)": 8,
}
#: The first of these that a type has is used, since they compute a loss from labels.
_HEADS = {
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES": "AutoModelForSeq2SeqLM",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES": "AutoModelForSpeechSeq2Seq",
    "MODEL_FOR_MASKED_LM_MAPPING_NAMES": "AutoModelForMaskedLM",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES": "AutoModelForImageTextToText",
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES": "AutoModelForCausalLM",
}


def names() -> list[str]:
    tables = [*_HEADS, "MODEL_MAPPING_NAMES"]
    return sorted({name for table in tables for name in getattr(modeling_auto, table)})


def candidates(model_type: str) -> Iterator[tuple[torch.nn.Module, Inputs]]:
    """Models and inputs, the smallest first. Not every one runs."""
    heads = [auto for table, auto in _HEADS.items() if model_type in getattr(modeling_auto, table)]
    auto = getattr(transformers, heads[0] if heads else "AutoModel")
    config_class = CONFIG_MAPPING[model_type]
    default, error = config_class().to_dict(), None
    # Other fields may depend on the size of a head, or of an image.
    for kept in ("", _HEAD, "image_size"):
        fields = _shrunk(default, kept)
        if kept and fields == _shrunk(default, ""):
            continue
        try:
            model = _built(auto, config_class.from_dict(fields))
        except Exception as refusal:
            error = error or refusal
            continue
        for inputs in _inputs(model, has_head=bool(heads)):
            yield model, inputs
    if error:
        raise error


def _built(auto: Any, config: Any) -> torch.nn.Module:
    with torch.device("meta"):
        count = sum(x.numel() for x in auto.from_config(config).state_dict().values())
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    return auto.from_config(config).float()


def _shrunk(fields: dict[str, Any], kept: str) -> dict[str, Any]:
    depths = {x for name, x in fields.items() if re.fullmatch(_LAYERS, name) and type(x) is int}
    has_stages = bool(fields.keys() & {"depths", "hidden_sizes"})
    by_layer = {
        name: value
        for name, value in fields.items()
        if isinstance(value, list | tuple) and len(value) in depths - {0, 1, 2} and not has_stages
    }
    # The first layer, and the first that is of another kind.
    unlike = (i for row in by_layer.values() for i, item in enumerate(row) if item != row[0])
    second = next(unlike, 1)
    small = {}
    for name, value in fields.items():
        if name in by_layer:
            value = [value[0], value[min(second, len(value) - 1)]]
        if name == "per_layer_config" and value:
            by_number = {int(key): layer for key, layer in value.items()}
            value = {"1": _shrunk(by_number.get(second, {}), kept)}
        elif name == "backbone" and fields.get("model_type") == "timm_backbone":
            value = "test_resnet"
        elif isinstance(value, dict) and (name.endswith("config") or "model_type" in value):
            value = _shrunk(value, kept)
        elif re.fullmatch(kept, name):
            pass
        elif value is None and re.fullmatch(_NEEDED, name):
            value = _limit(name)
        elif re.fullmatch(_LAYERS, name) and type(value) is int:
            value = value if has_stages else min(value, 2)
        elif re.fullmatch(r"\w*(token_ids?|token_index|_index|_idx|_id)", name):
            value = _mapped(value, lambda token: token if token < _VOCABULARY else 3)
        elif name == "image_size":
            patch = fields.get("patch_size")
            side = 4 * patch if type(patch) is int and not has_stages else _IMAGE
            value = _mapped(value, lambda _, side=side: side)
        elif limit := _limit(name):
            value = _mapped(value, lambda size, limit=limit: min(size, limit))
        small[name] = value
    if not has_stages and depths:  # these name layers that are gone
        small = {k: v for k, v in small.items() if not re.fullmatch(_OUTPUT_LAYERS, k)}
    return small | {"use_cache": False} if "use_cache" in small else small


def _limit(name: str) -> int | None:
    return next((limit for key, limit in _LIMITS.items() if re.fullmatch(key, name)), None)


def _mapped(value: Any, function: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_mapped(item, function) for item in value)
    return function(value) if type(value) is int else value


def _field(config: Any, names: str, default: Any) -> Any:
    """The first of some fields that a configuration, or one inside it, has."""
    inner = (getattr(config, name, None) for name in ("vision_config", *config.sub_configs))
    found = (getattr(each, name, None) for each in (config, *inner) for name in names.split())
    return next((value for value in found if value), default)


def _inputs(model: Any, has_head: bool) -> Iterator[Inputs]:
    """Sets of arguments. Those that use more of the model come first."""
    parameters, config = inspect.signature(model.forward).parameters, model.config
    ids = torch.randint(4, min(100, _field(config, "vocab_size", 100)), (2, 8))
    mask = torch.tensor([[1] * 8, [1] * 6 + [0] * 2])
    text = {"input_ids": ids, "attention_mask": mask}
    side = _field(config, "image_size", _IMAGE)
    sides = (side, side) if isinstance(side, int) else tuple(side)[-2:]
    image = torch.randn(2, _field(config, "num_channels", 3), *(min(x, 256) for x in sides))
    video = image[:, None].repeat(1, min(_field(config, "num_frames", 2), 16), 1, 1, 1)
    bins = _field(config, "num_mel_bins input_feat_per_channel feature_size", 80)
    spectrum = torch.randn(2, bins, 2 * _field(config, "max_source_positions", 32))
    length = _field(config, "context_length", 32)
    media = [
        {"pixel_values": image},
        {"pixel_values": video},
        {"pixel_values_videos": video},
        {"input_values": torch.randn(2, 1920)},
        {"input_values": torch.randn(2, 1, 1920)},
        {"input_features": spectrum},
        {"input_features": spectrum.mT.contiguous()},
        {"past_values": torch.randn(2, min(length, 512), _field(config, "num_input_channels", 1))},
    ]
    media = [each for each in media if each.keys() <= parameters.keys()]
    targets = {"decoder_input_ids": ids.flip(1)} | ({"labels": ids} if has_head else {})
    choices = [*(text | each for each in media), text] if "input_ids" in parameters else []
    for choice in (*choices, *media):
        yield {name: x for name, x in (choice | targets).items() if name in parameters}
