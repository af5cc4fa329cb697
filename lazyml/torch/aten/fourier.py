"""Fourier transforms. PyTorch writes all of `torch.fft`, `stft` and `istft` with these three."""

from __future__ import annotations

from lazyml import fft
from lazyml.tensor.tensor import Tensor
from lazyml.torch.table import lowers

#: By `normalization`, the `norm` under which a forward transform is divided by 1, √n and n.
_FORWARD: tuple[fft.Norm, ...] = ("backward", "ortho", "forward")
_INVERSE = _FORWARD[::-1]


@lowers("_fft_c2c")
def complex_to_complex(x: Tensor, axes: list[int], normalization: int, forward: bool) -> Tensor:
    if forward:
        return fft.fftn(x, None, axes, _FORWARD[normalization])
    return fft.ifftn(x, None, axes, _INVERSE[normalization])


@lowers("_fft_r2c")
def real_to_complex(x: Tensor, axes: list[int], normalization: int, one_sided: bool) -> Tensor:
    return (fft.rfftn if one_sided else fft.fftn)(x, None, axes, _FORWARD[normalization])


@lowers("_fft_c2r")
def complex_to_real(x: Tensor, axes: list[int], normalization: int, length: int) -> Tensor:
    return fft.irfftn(x, [*(-1 for _ in axes[1:]), length], axes, _INVERSE[normalization])
