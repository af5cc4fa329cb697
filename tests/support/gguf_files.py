"""Writes GGUF files with the `gguf` package."""

import gguf


def write_gguf(path, tensors, settings=(), architecture="llama"):
    """A tensor is an array, or a pair of bytes and the name of their type."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in dict(settings).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def llama_settings(config):
    return {
        "llama.context_length": config.max_position_embeddings,
        "llama.embedding_length": config.hidden_size,
        "llama.block_count": config.num_hidden_layers,
        "llama.feed_forward_length": config.intermediate_size,
        "llama.attention.head_count": config.num_attention_heads,
        "llama.attention.head_count_kv": config.num_key_value_heads,
        "llama.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "llama.rope.dimension_count": config.head_dim,
        "llama.rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }


def llama_tensors(model, format_of=lambda name: None):
    """The weights of a `transformers` Llama, which are rounded in place to what the file holds."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    tensors = {}
    for source, weight in model.named_parameters():
        name, data = names.get_name(source, try_suffixes=(".weight",)), weight.numpy()
        format = format_of(name) if data.ndim == 2 else None
        if format:
            kind = gguf.GGMLQuantizationType[format]
            data = gguf.quantize(data, kind)
            weight.numpy()[...] = gguf.dequantize(data, kind)
        if name.endswith(("attn_q.weight", "attn_k.weight")):  # GGUF rotates neighbours
            halves = data.reshape(-1, 2, model.config.head_dim // 2, data.shape[1])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        tensors[name] = (data, format) if format else data
    return tensors


def byte_level_settings(description, words):
    """The metadata for the contents of a tokenizer.json."""
    vocabulary = description["model"]["vocab"]
    special = {token["content"] for token in description["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    merges = description["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": words,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in special else 1 for token in tokens],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in merges],
    }
