"""`torch.autocast("lazyml")`, with the dtypes that each operator has under CUDA's.

Casts of weights are not cached. They are pending work, which their readers can take in.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch

from lazyml.torch import private
from lazyml.torch.private import NAME
from lazyml.torch.recipes import Function
from lazyml.torch.table import operators

LOWER = """
    linear matmul mm bmm mv addmm addmv addr addbmm baddbmm einsum chain_matmul linalg_multi_dot
    linalg_vecdot prelu scaled_dot_product_attention _scaled_dot_product_flash_attention
    convolution _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc
    conv_transpose1d conv_transpose2d.input conv_transpose3d.input
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell
"""
#: CUDA has one operator of cuDNN's for all of these.
RECURRENT = """
    lstm.input lstm.data gru.input gru.data
    rnn_tanh.input rnn_tanh.data rnn_relu.input rnn_relu.data
"""
FLOAT32 = """
    exp expm1 log log2 log10 log1p logsumexp softplus reciprocal rsqrt erfinv
    acos asin tan cosh sinh pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor
    layer_norm native_layer_norm group_norm rms_norm renorm frobenius_norm.dim
    nuclear_norm nuclear_norm.dim dist pdist cdist cosine_similarity
    l1_loss mse_loss smooth_l1_loss huber_loss nll_loss nll_loss2d poisson_nll_loss kl_div
    binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss soft_margin_loss
    margin_ranking_loss multi_margin_loss multilabel_margin_loss triplet_margin_loss
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
#: These give float32 unless the caller names a dtype.
FLOAT32_BY_DEFAULT = """
    softmax.int log_softmax.int sum sum.dim_IntList prod prod.dim_int cumsum cumprod
    linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord
"""
#: These work in the widest dtype among their operands.
WIDEST = (
    "addcdiv addcmul atan2 bilinear cross dot vdot tensordot grid_sampler index_put scatter_add"
)

#: The dtypes that autocast changes. These methods parse their arguments faster than `to` does.
_CONVERSIONS = {
    torch.float16: torch.Tensor.half,
    torch.bfloat16: torch.Tensor.bfloat16,
    torch.float32: torch.Tensor.float,
}


def _is_castable(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in _CONVERSIONS and not x.is_cpu


def _cast(items: Iterable[Any], dtype: torch.dtype) -> list[Any]:
    cast, convert = [], _CONVERSIONS[dtype]
    for x in items:
        if isinstance(x, torch.Tensor):
            if (own := x.dtype) is not dtype and own in _CONVERSIONS and not x.is_cpu:
                x = convert(x)
        elif type(x) is list:
            x = _cast(x, dtype)
        cast.append(x)
    return cast


def _in_dtype(dtype: torch.dtype | None, op: Function, *args: Any, **kwargs: Any) -> Any:
    with private.without_autocast():
        return op(*_cast(args, dtype or torch.get_autocast_dtype(NAME)), **kwargs)


def _in_widest(op: Function, *args: Any, **kwargs: Any) -> Any:
    dtypes = {x.dtype for x in args if _is_castable(x)}
    is_lower = dtypes <= {torch.get_autocast_dtype(NAME)}
    return _in_dtype(None if is_lower else torch.float32, op, *args, **kwargs)


def _float32_by_default(op: Function, *args: Any, **kwargs: Any) -> Any:
    if _is_castable(args[0]) and not any(type(x) is torch.dtype for x in (*args, *kwargs.values())):
        kwargs["dtype"] = torch.float32
    with private.without_autocast():
        return op(*args, **kwargs)


def _norm(op: Function, x: torch.Tensor, p: Any = 2, dim: Any = (), keepdim: bool = False) -> Any:
    dtype = torch.float32 if _is_castable(x) else x.dtype
    with private.without_autocast():
        return torch.ops.aten.norm.ScalarOpt_dim_dtype(x, p, dim, keepdim, dtype=dtype)


def _refuse(op: Function, *args: Any, **kwargs: Any) -> Any:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast, as their gradients overflow in "
        "half precision. Use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    )


POLICIES: dict[str, Function] = {
    LOWER + RECURRENT: functools.partial(_in_dtype, None),
    FLOAT32: functools.partial(_in_dtype, torch.float32),
    FLOAT32_BY_DEFAULT: _float32_by_default,
    WIDEST: _in_widest,
    "norm.Scalar norm.ScalarOpt_dim": _norm,
    "binary_cross_entropy": _refuse,
}


def install() -> None:
    for names, policy in POLICIES.items():
        for op in operators(names):
            private.register_kernel(
                op, functools.partial(policy, private.caller(op)), private.AUTOCAST_KEY
            )
    private.register_fallback(torch.library.fallthrough_kernel, private.AUTOCAST_KEY)
