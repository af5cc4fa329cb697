"""Operators whose kernel for all devices reads its operands as host memory, and would crash."""

from __future__ import annotations

import functools

from lazyml.torch.table import kernel, lacking, operators

READ_HOST_MEMORY = """
    _reshape_from_tensor _saturate_weight_to_fp16 _rowwise_prune choose_qparams_optimized
    _sobol_engine_draw _sobol_engine_ff_ _sobol_engine_scramble_ _sobol_engine_initialize_state_
    fbgemm_linear_quantize_weight? fbgemm_pack_gemm_matrix_fp16?
    fbgemm_pack_quantized_matrix? fbgemm_pack_quantized_matrix.KN?
    fbgemm_linear_int8_weight? fbgemm_linear_int8_weight_fp32_activation?
    fbgemm_linear_fp16_weight? fbgemm_linear_fp16_weight_fp32_activation?
"""

for _op in operators(READ_HOST_MEMORY):
    kernel(_op.__name__)(functools.partial(lacking, _op))
