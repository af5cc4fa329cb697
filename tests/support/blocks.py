"""Quantised blocks with random bits, and their values according to the `gguf` package."""

import gguf
import numpy as np

#: For each format, the bytes of a block at which a float16 starts.
_HALVES = {
    **dict.fromkeys(["Q4_0", "Q5_0", "Q8_0"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    "Q6_K": (208,),
}
FORMATS = list(_HALVES)


def random_blocks(rng, format, shape, scale=1e-3):
    size, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    data = rng.integers(256, size=(*shape[:-1], shape[-1] // size, length), dtype=np.uint8)
    for start in _HALVES[format]:
        halves = rng.normal(0, scale, (*data.shape[:-1], 1)).astype(np.float16)
        data[..., start : start + 2] = halves.view(np.uint8)
    return data.reshape(*shape[:-1], -1)


def decoded(data, format):
    return gguf.dequantize(data, gguf.GGMLQuantizationType[format])
