"""Small models with random weights, built and saved by `transformers`, which is their oracle."""

import functools

import numpy as np
import torch
import transformers

VOCABULARY = 96
_SHARED = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None}
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 300,
}


def _build(kind, settings):
    if kind == "bert":
        config = transformers.BertConfig(**_SHARED | _SIZES | settings)
        return transformers.BertForPreTraining(config)
    if kind == "gpt2":
        sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 300}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**_SHARED | sizes | settings))
    config = transformers.LlamaConfig(**_SHARED | _SIZES | {"num_key_value_heads": 2} | settings)
    return transformers.LlamaForCausalLM(config)


def build(kind, **settings):
    """Every weight is random, biases and norms too, and exact in both half precisions."""
    torch.manual_seed(0)
    model = _build(kind, settings).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        is_gain = weight.ndim == 1 and name.endswith("weight")
        weight.copy_((torch.randn_like(weight) * 10).round() / 64 + is_gain)
    return model


reference = functools.cache(build)


def outputs(model, ids, **inputs):
    """Hidden states for BERT, and logits for the others."""
    inputs = {name: torch.as_tensor(np.asarray(x)) for name, x in inputs.items()}
    with torch.no_grad():
        return getattr(model, "bert", model)(torch.as_tensor(np.asarray(ids)), **inputs)[0].numpy()


def greedy(model, ids, count):
    ids = torch.as_tensor(np.asarray(ids))
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False).tolist()
