"""NumPy's everyday functions. They are made of others, so most run on the NumPy back end alone."""
# ruff: noqa: E501

import io

import numpy as np
import pytest

import lazyml as lm
from tests.support.expressions import assert_like_numpy, assert_refused_like_numpy, lines, run

VALUES = """
# The parts of floats, and special functions
xp.frexp(edge), xp.frexp(d), xp.frexp(k), xp.frexp(m.astype(xp.float16)), xp.modf(edge), xp.modf(k)
xp.ldexp(edge[:, None], xp.asarray([0, 3, -140, 150, 300, -9999])), xp.ldexp(d, i), xp.ldexp(2.0, i)
xp.spacing(edge), xp.spacing(d), xp.fabs(k), xp.fix(m * 3), xp.divmod(k, 7), xp.divmod(m, 0.3)
xp.cbrt(edge), xp.cbrt(d), xp.cbrt(k), xp.sinc(w), xp.sinc(k), xp.sinc(d), xp.sinc(z)
xp.i0(w * 9), xp.i0(d * 15), xp.i0(k), xp.heaviside(edge, 0.25), xp.heaviside(k, v)
xp.isposinf(edge), xp.isneginf(edge), xp.isposinf(k), xp.logaddexp2(edge[:, None], edge)
xp.float_power(abs(m), k), xp.float_power(2, 0.1), xp.degrees(m), xp.radians(k)
# Integers and bits
xp.gcd(k, k[0]), xp.lcm(k, k[0]), xp.gcd(i, 0), xp.lcm(b, b[0]), xp.lcm(0, i), xp.bitwise_not(i)
xp.bitwise_count(k * 3**30), xp.bitwise_count(b), xp.bitwise_count(-i), xp.bitwise_count(m > 0)
xp.packbits(a > 0), xp.packbits(k % 3, 0), xp.packbits(w > 0, bitorder="little"), xp.packbits(e > 0)
xp.unpackbits(b), xp.unpackbits(b, 0, 5, "little"), xp.unpackbits(b, 1, -3), xp.unpackbits(b, 0, 20)
m.view(xp.int32), m.view("uint8"), m.view(xp.float64), b.view(xp.int64), k.view(dtype=xp.int16)
z.view(xp.float32), m.view(xp.complex64), z.view(xp.uint8), (m > 0).view(xp.int32), e.view("int8")
v[0, ...].view(xp.uint32), i.byteswap(), z.byteswap().view("uint8"), z.tobytes(), m.T.tobytes()
# Complex numbers
z.real, z.imag, z.conj(), m.real, m.imag, xp.conjugate(z), xp.iscomplex(z * i[:4]), xp.isreal(m)
xp.iscomplexobj(z), xp.isrealobj(z), xp.real_if_close(z), xp.real_if_close(m + 1e-9j)
xp.sort_complex(z.round()), xp.sort_complex(v)
# Histograms
xp.histogram(w), xp.histogram(a, 7, (-1, 1)), xp.histogram(w, [-1, 0, 0, 0.5]), xp.histogram(e)
xp.histogram(w, 5, density=True), xp.histogram(w, xp.sort(v), weights=u), xp.histogram(v * 0)
xp.histogram(k), xp.histogram(i, 3, weights=i), xp.histogram(i, xp.arange(5)), xp.histogram(d, 4)
xp.histogram(edge, 4, (-1, 1)), xp.histogram(i, [-np.inf, 0.5, 3.0]), xp.histogram(b, 256, (0, 256))
xp.histogram(k + 2**40, 9)[0], xp.histogram(i, xp.asarray([-np.inf, 0.5, 3, np.inf]))
xp.histogram(k * 999 + (2**62 + 511), 3)[0], xp.histogram(xp.asarray([0, 2**64 - 1], "uint64"), 2)[0]
xp.histogram(m, weights=z), xp.histogram(w, np.linspace(-1, 1, 5)), xp.histogram(w, 4, (0, 9), True)
[xp.histogram_bin_edges(w, rule) for rule in "auto doane fd rice scott sqrt sturges".split()]
xp.histogram_bin_edges(i, "auto"), xp.histogram(w, "fd", (0, 1)), xp.histogram(v * 0, "scott")
xp.histogram2d(w, u), xp.histogram2d(w, u, (3, [-1, 0, 2]), density=True, weights=t)
xp.histogram2d(w, u, [-1, 0, 1]), xp.histogram2d(i, i, 2, [(0, 3), (1, 9)]), xp.histogramdd(w)
xp.histogramdd(d.T, (2, 3, 4)), xp.histogramdd([w, u, t], 2, [None, (0, 1), None])
xp.digitize(w, [-1, 0, 1]), xp.digitize(i, xp.asarray([6, 3, 1])), xp.digitize(i, [1, 3], True)
xp.digitize(edge, [1, 1, 0], right=True), xp.digitize(v, []), xp.digitize(i.astype("uint64"), [1, 3]), xp.histogram(i.astype("uint64"), [-1, 2, 3])
# Samples of functions
xp.gradient(w), xp.gradient(a), xp.gradient(m, 2, 0.5, edge_order=2), xp.gradient(k, axis=1)
xp.gradient(w, t), xp.gradient(w, t, edge_order=2), xp.gradient(m, [0, 1, 3], 2), xp.gradient(z)
xp.gradient(v[:2]), xp.gradient(d, [0.1, 0.3, 0.7], axis=0), xp.gradient(b, 3)
xp.gradient(v, xp.asarray([0, 1, 3, 4]) + 2**40), xp.gradient(m, v[0], axis=(1, 0))
xp.trapezoid(w), xp.trapezoid(w, t), xp.trapezoid(a, dx=0.5, axis=1), xp.trapezoid(a, m)
xp.trapezoid(k, [0, 1, 5], axis=0), xp.trapezoid(e), xp.trapezoid(z), xp.trapezoid(v[:1])
xp.interp(u * 40, t, w), xp.interp(t, t, w), xp.interp(m, [-1, 1], [2, 3], -7, 7), xp.interp(2, t, w)
xp.interp(edge, [0, 1, 1, 2], [1, 2, 5, 6]), xp.interp(edge[:-1], [1], [5], 0), xp.interp(e, t, w)
xp.interp(w * 9, [5, 1, -4], [1, 2, 4], period=7), xp.interp(w, [-1, 0, 1, 2], z[0])
xp.interp(xp.arange(7) / 2, [0, 1, 2, 3], [0, np.inf, np.inf, 1]), xp.interp(d, d[0, :1], [0.1])
xp.interp(k + 2**40, xp.asarray([-9, 9]) + 2**40, [0, 1]), xp.interp([0, 1], [0, 1], [2, np.nan])
xp.unwrap(t * 2 % 6.25), xp.unwrap(a * 9, axis=1), xp.unwrap(w * 4, 5), xp.unwrap(k, period=10)
xp.unwrap(k, period=7), xp.unwrap(xp.asarray([0, 2.0, 0, 6, 0]), period=4), xp.unwrap(e)
xp.ediff1d(m), xp.ediff1d(i, [7, 8], 9), xp.ediff1d(e, 1.5)
xp.hanning(8), xp.hamming(1), xp.bartlett(5), xp.blackman(0), xp.kaiser(9, 14)
view = getattr(xp, "sliding_window_view", np.lib.stride_tricks.sliding_window_view); view(m, (2, 3)), view(w, 9).mean(1), view(a, (2, 2), (2, 2)), view(v, 0), view(v, 4)
# Convolutions and polynomials
[f(w[:n], u[:k], mode) for f in (xp.convolve, xp.correlate) for mode in ("full", "same", "valid") for n, k in ((7, 4), (4, 7), (3, 6))]
xp.convolve(i, i), xp.convolve(2, v), xp.correlate(z[0], z[1, :3], "full"), xp.convolve(w > 0, u[:3] > 0), xp.convolve(v, edge[8:10])
xp.polyval(v, m), xp.polyval(i, 2), xp.polyval(e, v), xp.polyval(z[0], v), xp.vander(v), xp.vander(i, 3, True), xp.vander(v, 0)
xp.polyadd(v, w[:2]), xp.polysub(2, i), xp.polymul([0, 1, 2], i), xp.polyder(v, 2), xp.polyder(i), xp.polyder(v, 5), xp.polyder(v, 0)
xp.polyint(v), xp.polyint(i, 2, [1, 2]), xp.polyint(v, 2, 3), xp.polydiv(d[0], d[1, :3]), xp.polydiv([1, 0, -1], [1, 1]), xp.polydiv(v[:2], v), xp.polydiv(v, 2)
xp.poly(v), xp.poly([1j, -1j]), xp.poly(z[0]), xp.poly(d[:, :3]), xp.sort_complex(xp.roots(d[0]).round(9)), xp.sort(xp.roots([0, 1, -3, 2, 0])), xp.roots([3.0])
xp.polyfit(d[0], d[1], 2), xp.polyfit(d[0], d[1:].T, 2, w=d[0] ** 2, cov=True), xp.polyfit(d[0], d[1], 1, cov="unscaled"), xp.polyfit(i + 2000, i * i, 2)
xp.polyfit(d[0], d[1], 3, full=True), xp.polyfit(d[0, :2], d[1, :2], 3, full=True)[:3]
# Statistics
xp.cov(m), xp.cov(w, u), xp.cov(w), xp.cov(d, rowvar=False, bias=True), xp.cov(k, m, ddof=2)
xp.cov(d, fweights=i), xp.cov(d, aweights=i * 0.5, fweights=i + 1, ddof=0), xp.cov(z), xp.cov(v[:1])
xp.corrcoef(m), xp.corrcoef(w, u), xp.corrcoef(d, rowvar=False), xp.corrcoef(z), xp.corrcoef(w)
xp.average(m, 1, v * v, returned=True), xp.average(a, 0, returned=True), xp.average(z, 1, abs(v))
xp.nanprod(gaps, 1), xp.nancumsum(n), xp.nancumprod(n, 0), xp.nansum(n, dtype=xp.float64)
xp.nanvar(gaps, 1), xp.nanstd(gaps, 1, ddof=2), xp.nanstd(k), xp.nanvar(z + n), xp.nanmean(z + n, 0)
xp.nanargmax(n), xp.nanargmin(n, 1, keepdims=True), xp.nanargmax(i), xp.nanmean(i)
xp.nanmedian(gaps, 1), xp.nanmedian(n), xp.nanmedian(k, 0, keepdims=True), xp.nanpercentile(n, 30), xp.median(m[:0], 0), xp.nanmedian(e)
xp.nanquantile(gaps, [[0, 0.3], [0.5, 1]], 1), xp.nanquantile(gaps, 0.4, 0, method="higher")
xp.quantile(d, [0, 0.1, 0.25, 0.5, 0.75, 1], 1, method="nearest"), xp.percentile(w, 5, method="hazen")
xp.partition(w, 50)[50], xp.partition(m, (0, -1), 0)[::2], w[xp.argpartition(w, -3)[-3]]
# Sets and selections
xp.union1d(k, i), xp.intersect1d(k % 7, i, return_indices=True), xp.intersect1d(n, n), xp.setxor1d(n, n)
xp.setdiff1d(k, i), xp.setdiff1d(v, v[:1], True), xp.setxor1d(i, [1, 9]), xp.intersect1d(e, v)
xp.where(m > 0), xp.where(i), xp.select([m > 1, m > 0], [m, 7], -1), xp.select([i > 2], [i])
xp.piecewise(w, [w < 0, w > 1], [lambda x: -x, 5, lambda x: x - x.mean()]), xp.piecewise(v, v > 0, [1])
xp.choose(k % 2, [m, 7]), xp.choose(i, [i, -i, 2], mode="wrap"), xp.choose([1, 0, 9], m.T, mode="clip")
xp.compress([0, 1, 1], m, 1), xp.compress(v > 0, m), xp.extract(m > 0, k), m.compress([1, 0], 0)
# Indices
xp.indices((2, 3)), xp.indices((2, 3), xp.int8, True), xp.indices(()), m[xp.ix_([0, 2], v > 0)]
xp.diag_indices(3, 3), xp.diag_indices_from(s), xp.tril_indices(3, 1, 4), xp.triu_indices(4, 2)
xp.tril_indices_from(m), xp.triu_indices_from(m, -1), xp.mask_indices(4, xp.triu, 1)
xp.unravel_index(i, (2, 4)), xp.unravel_index(22, (3, 4, 2), "F"), xp.unravel_index(i + 2**30, (9, 2**33))
xp.ravel_multi_index((i, 2), (7, 3)), xp.ravel_multi_index((k, k), (5, 6), ("wrap", "clip"), "F")
xp.fromfunction(lambda r, c: r * 9 + c, (2, 3)), xp.mgrid[:2, 1:2:3j], xp.ogrid[:2, 5:1:-2], xp.mgrid[:3]
xp.r_[0, 2:5, i[:2].astype("int64")], xp.r_[m, m], xp.r_[v, 1, 0:1:3j], xp.c_[v, m.T], xp.c_[1:3, 4:6]
xp.logspace(0, 2, 5), xp.logspace([0, 1], 3, 4, False, 2, axis=1), xp.geomspace(-1, -1000, 4)
# Shapes
xp.hsplit(m, 2), xp.hsplit(v, [1]), xp.vsplit(m, [1, 2]), xp.dsplit(a, 4), xp.diagflat(m[:2, :2], 1)
xp.block([[m, m[:, :1]], [v, 7]]), xp.block([v, 1]), xp.block([[[v]], [[v]]]), xp.block(m)
[xp.rot90(a, turns, (2, 1)) for turns in range(-1, 4)], xp.rollaxis(a, 2), xp.rollaxis(a, 0, 3)
xp.matvec(a, v), xp.matvec(m, a[:, 0]), xp.vecmat(z[:, 0], a), xp.resize(m, (5, 3)), xp.resize(e, 2)
xp.apply_along_axis(xp.diag, 1, a), xp.apply_along_axis(xp.sum, 0, m), xp.apply_over_axes(xp.sum, a, [0, 2])
xp.delete(m, 1, 0), xp.delete(m, [0, -1, 0]), xp.delete(m, slice(0, 4, 2), 1), xp.delete(w, i), xp.delete(v, v > 0)
xp.insert(m, 1, 9), xp.insert(m, -1, v, 0), xp.insert(m, 1, m[:, 0], 1), xp.insert(m, [1], m[:, :2], 1)
xp.insert(w, i, i), xp.insert(v, [4, -4, 2, 2], v), xp.insert(v, slice(2), 0), xp.insert(v, [], 1), xp.insert(k, 0, 1.5)
xp.trim_zeros(xp.asarray([0, 0, 1, 0, 2, 0])), xp.trim_zeros(i[3:], "b"), xp.trim_zeros(v * 0, "f"), xp.trim_zeros(xp.pad(m, 2))
xp.pad(m, (2, 3), "linear_ramp", end_values=(1, -2)), xp.pad(k, 4, "linear_ramp"), xp.pad(k, ((0, 1), (2, 0)), "mean")
xp.pad(m, 1, "maximum", stat_length=((1, 2), (3, 9))), xp.pad(k, 2, "minimum"), xp.pad(e, 2, "empty").shape
xp.ascontiguousarray(v[0]), xp.asanyarray(m), xp.asarray_chkfinite(m)
m.repeat(2), m.repeat(2, 0), m.repeat([1, 0, 2], axis=0), a.repeat(2, 1), a.diagonal(1, 1, 2), s.trace()
t.searchsorted(w * 9, "right"), (k % 2).choose([m, v]), w[w.argpartition(7)[7]]
# Writes
m.put([0, -1], 9); xp.put(v, i, [1, 2], "wrap"); xp.put(a.T, [[1, 99]], v, mode="clip"); m, v, a
xp.put_along_axis(m, xp.argsort(m, 1)[:, :2], v[:2], 1); xp.put_along_axis(a, i, 0, None); m, a
xp.putmask(m, m > 0, [1, 2, 3]); xp.place(a, a > 0, [1, 2, 3]); xp.place(v, v > 9, []); m, a, v
xp.copyto(m, v, where=m > 0); xp.copyto(k, v * 9, "unsafe"); xp.copyto(b[0], 3); xp.copyto(w, 2); m, k, b, w
xp.fill_diagonal(m, [1, 2]); xp.fill_diagonal(d.T, 0, True); xp.fill_diagonal(a[:, :2, :2], 5); m, d, a
y = w[1:].reshape(-1, 2); xp.fill_diagonal(y, 0); m.sort(); a[0].sort(0); v.fill(2); i.partition(2); w, m, a, v, i[2]
s.flat[::6] += 1; m.T.flat[i] = i; a[:, 1:].flat = [1, 2, 3]; y = k.T.flat; k[0] = 0; s, m, a, y[2:], xp.asarray(list(v.flat))
y = z.real; z.imag[z.imag > 0] = 0; z[0] = 2j; z[1:].real = v; z.imag *= 2; y, z
y = m.view(xp.uint32); y[0] &= 0x7FFFFFFF; m[1] = 1; m[2].view(xp.uint8)[3::4] ^= 128; y, m
y = b.view(xp.uint32); y.reshape(-1)[1] = 7; m.view(xp.complex64)[0] *= 1j; v.real[0] = 3; b, m, v
# The methods of universal functions
xp.add.at(w, i, i); xp.multiply.at(u, i, w[:7]); xp.maximum.at(t, i, 2); xp.minimum.at(k, (i % 3, 1), i); w, u, t, k
xp.add.at(m, (slice(None), [0, 0]), 1); xp.add.at(a, a > 0, 2); xp.subtract.at(b[0], i, 1); xp.add.at(v, 1, 1); m, a, b, v
y = w > 0; xp.logical_or.at(y, i, i > 2); xp.add.at(y, [9, 9], True); xp.add.at(z, [0, 0], 1j); xp.multiply.at(k, [1, 1], 2); y, z, k
xp.add.reduce(a), xp.add.reduce(b, None), xp.multiply.reduce(a, (0, 2), keepdims=True), xp.add.reduce(m > 0)
xp.maximum.reduce(n, 1), xp.minimum.reduce(e, initial=3), xp.maximum.reduce(m, where=m < 0, initial=-1), xp.add.reduce(v[0])
xp.logical_and.reduce(k), xp.logical_xor.reduce(w > 0), xp.bitwise_and.reduce(b[:0]), xp.bitwise_or.reduce(k, 1)
xp.fmax.reduce(n, 1), xp.gcd.reduce(k * 6, None), xp.hypot.reduce(w), xp.logaddexp.reduce(a, 1), xp.add.reduce(e, initial=2)
xp.maximum.accumulate(w), xp.minimum.accumulate(n, 1), xp.add.accumulate(i), xp.multiply.accumulate(m), xp.maximum.accumulate(e)
xp.logical_or.accumulate(w > 1), xp.bitwise_xor.accumulate(k, 1), xp.logaddexp.accumulate(w), xp.fmin.accumulate(gaps, -1)
xp.add.reduceat(w, [0, 4, 4, 9, 2]), xp.maximum.reduceat(m, i[1:4], 1), xp.add.reduceat(b, [1]), xp.multiply.reduceat(v, [])
xp.subtract.outer(v, m), xp.less.outer(i, i), xp.power.outer(i, i), xp.multiply.outer([1, 2], v), xp.add.identity
# Questions and text
xp.isscalar(v), xp.isscalar(2.0), xp.iterable(v), xp.iterable(v[0, ...]), xp.array_equiv(v, xp.tile(v, (2, 1))), xp.array_equiv(v, i)
xp.issubdtype(m.dtype, np.floating), xp.issubdtype(i.dtype, np.floating), xp.issubdtype(xp.int32, xp.int32), xp.issubdtype(np.int8, xp.int32)
xp.promote_types("int8", "uint8").name, xp.min_scalar_type(-200).name, np.dtype(xp.common_type(m, d)).name
xp.shares_memory(w[::2], w[1::2]), xp.shares_memory(m.T, m[1]), xp.may_share_memory(w[::2], w[1::2]), xp.may_share_memory(w, w + 0)
xp.frombuffer(d.tobytes(), offset=8), xp.frombuffer(b"abcd", xp.int16, 1), xp.fromiter(range(3), xp.int8), xp.fromstring("1 2.5", sep=" ")
xp.array2string(m, precision=2), xp.array_str(k)
"""

REFUSED = """
xp.ldexp(m, m)
xp.gcd(m, 2)
xp.cbrt(z)
xp.packbits(m)
xp.packbits(i, bitorder="middle")
xp.unpackbits(i)
xp.unpackbits(b, count=-999)
i.view(xp.int64)
v[0, ...].view(xp.uint8)
m.imag[0] = 1; m
xp.histogram(n)
xp.histogram(w, 0)
xp.histogram(w, 2.5)
xp.histogram(w, [1, 0])
xp.histogram(w, "best")
xp.histogram(w, t[::-1])
xp.unravel_index(i, (2, 2))
xp.histogram(w, 3, (1, 0))
xp.histogram(w, weights=v)
xp.histogram(w, "auto", weights=w)
xp.histogram(v * 1e-7 + 1, 99)
xp.histogram2d(w, v)
xp.histogramdd(m, (2, 2))
xp.digitize(w, [0, 2, 1])
xp.gradient(v[:2], edge_order=2)
xp.gradient(a, 1, 2)
xp.gradient(v, t)
xp.interp(v, t, v)
xp.interp(v, e, e)
xp.interp(v, t, t, period=0)
xp.ediff1d(i, 0.5)
xp.convolve(v, e)
xp.convolve(m, v)
xp.correlate(v, v, "middle")
xp.polyder(v, -1)
xp.polyint(v, 3, [1, 2])
xp.poly(m)
xp.polyfit(v, w, 1)
xp.polyfit(v, v, 3, cov=True)
xp.cov(a)
xp.cov(m, fweights=[1, 2, 3, 0.5])
xp.cov(m, aweights=[1, 2, 3, -1])
xp.cov(m, aweights=w)
xp.nanargmax(gaps, 1)
xp.nanquantile(n, 2)
xp.quantile(m, 0.5, method="best")
xp.partition(v, 4)
xp.where(m > 0, m)
xp.select([m], [m])
xp.select([m > 0], [m, m])
xp.piecewise(v, [v > 0], [1, 2, 3])
xp.choose([0, 2], [1, 2])
xp.compress([1] * 5, v)
xp.unravel_index(8, (2, 4))
xp.ravel_multi_index(([-1], [0]), (2, 2))
xp.ravel_multi_index((v, v), (2, 2))
xp.diag_indices_from(m)
xp.ix_(k)
xp.geomspace(0, 1)
xp.vsplit(v, 2)
xp.block([[v], v])
xp.block([(v, v)])
xp.rot90(m, 1, (0, 0))
xp.matvec(v, v)
xp.delete(v, 4)
xp.delete(v, i)
xp.insert(v, 5, 0)
xp.insert(v, [1, 2], m)
xp.asarray_chkfinite(n)
xp.put(v, 4, 0)
xp.put([1], 0, 0)
xp.putmask(v, m > 0, 1)
xp.place(v, v < 9, [])
xp.copyto(k, m)
xp.copyto(v, m, where=m > 0)
xp.fill_diagonal(a, 0)
xp.add.at(v, [4], 1)
xp.maximum.reduce(e)
xp.maximum.reduce(v, where=v > 0)
xp.add.accumulate(v[0])
xp.add.reduceat(v, [4])
"""

# What leans on a device's bit operations, scatters or scans.
ON_DEVICES = """
xp.frexp(edge), xp.ldexp(edge, 100), xp.cbrt(edge), xp.i0(w * 9), xp.spacing(v), xp.gcd(i * 6, 9)
m.view(xp.uint8), b.view(xp.int64), z.view(xp.int32), xp.packbits(w > 0), xp.unpackbits(b), xp.bitwise_count(k)
xp.histogram(w, 7, weights=u), xp.histogram2d(i, i, 3), xp.interp(u * 40, t, w), xp.nanmedian(n, 1), xp.convolve(w, v)
xp.add.at(w, i, i); xp.multiply.at(u, i, w[:7]); xp.minimum.at(k, (i % 3, 1), i); w, u, k, xp.maximum.accumulate(n, 1)
"""


@lines(VALUES)
def test_results_are_numpys(text):
    assert_like_numpy(text)


@lines(REFUSED)
def test_errors_are_numpys(text):
    assert_refused_like_numpy(text)


@lines(ON_DEVICES)
def test_devices_agree_with_numpy(device, text):
    assert_like_numpy(text)


def test_most_of_numpys_functions_exist():
    functions = [x for x in np.__all__ if callable(getattr(np, x))]
    functions = [x for x in functions if not isinstance(getattr(np, x), type) and x[0] != "_"]
    assert len(set(functions) & set(lm.__all__)) >= 330


GRADIENTS = """
xp.frexp(d)[0], xp.ldexp(d, i), xp.modf(d)[0], xp.cbrt(d), xp.sinc(d), xp.i0(d * 12), xp.logaddexp2(d, d[0])
xp.interp(d[0], xp.sort(d[1]), d[2]), xp.gradient(d, xp.sort(d[0]), axis=1, edge_order=2), xp.trapezoid(d, d[0])
xp.cov(d, aweights=d[0] ** 2), xp.corrcoef(d), xp.unwrap(d * 4), xp.sliding_window_view(d, (2, 3))
y = xp.where(xp.eye(3, 5), xp.nan, d); xp.nanstd(y, 1), xp.nanmedian(y, 0), xp.nanquantile(y, 0.3), xp.nancumprod(y, 1)
xp.histogram(i, 3, weights=d[0], density=True)[0], xp.insert(d, [1, 1], d[:, :2], 1), xp.choose(i % 3, d)
y = d.copy(); xp.multiply.at(y[0], i, d[1]); xp.maximum.at(y[1], i, d[2]); xp.add.at(y[2], i, d[0]); y
y = d.copy(); xp.multiply.at(y[0], i, d[1] - start[1] * (xp.arange(5) < 3)); y
y = d + 1j; xp.add.at(y[0], i, d[1] + 1j * d[2]); y.imag[1] = d[0]; y.real, y.imag
xp.convolve(d[0], d[1, :3]), xp.polyval(d[0], d[1]), xp.polyfit(d[0], d[1], 2), xp.poly(d[2])
xp.maximum.accumulate(d, 1), xp.logaddexp.accumulate(d, 1), xp.multiply.reduceat(d, [0, 3], 1)
y = d.copy(); xp.place(y, d > 0, d[0]); xp.fill_diagonal(y, d[1]); y.sort(); y
"""


@pytest.mark.slow
@lines(GRADIENTS)
def test_gradients_match_finite_differences(text):
    *statements, last = text.split("; ")
    d, i = run(lm, "d[:, :5], i[:5] % 5")

    def function(x):
        names = {"xp": lm, "d": x, "i": i, "start": d}
        exec("\n".join(statements), names)
        return lm.concat(eval(f"[{last}]", names), None)

    assert lm.gradcheck(function, (d.copy().requires_grad_(),))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_gcd_takes_enough_steps_for_its_slowest_case(dtype):
    pairs, (low, high) = [], (0, 1)
    while high + low <= np.iinfo(dtype).max:  # Pell's numbers
        pairs += [(high + low, high), (low, high)]
        low, high = high, 2 * high + low
    first, second = np.array(pairs, dtype).T
    assert lm.gcd(first, second).tolist() == np.gcd(first, second).tolist()


def test_every_method_of_quantiles_is_numpys(rng):
    methods = (
        "linear lower higher nearest midpoint inverted_cdf averaged_inverted_cdf hazen weibull"
    )
    methods += " closest_observation interpolated_inverted_cdf median_unbiased normal_unbiased"
    for method in methods.split():
        for x in (rng.normal(size=8), rng.normal(size=5), rng.normal(size=1)):
            q = np.arange(17) / 16
            expected = np.quantile(x, q, method=method)
            np.testing.assert_allclose(lm.quantile(x, q, method=method), expected, err_msg=method)


def test_equal_bins_agree_with_their_edges_to_the_last_bit():
    x = np.arange(-100, 101, dtype=np.float32) / 10
    for bins, ends in ((200, None), (50, (-3.3, 1.7)), (7, None)):
        counts, edges = lm.histogram(x, bins, ends)
        assert counts.tolist() == np.histogram(x, edges.numpy())[0].tolist()
        assert counts.tolist() == np.histogram(x, bins, ends)[0].tolist()


@pytest.mark.parametrize("mode", ["full", "same"])
def test_a_long_convolution_keeps_nan_where_it_belongs(rng, mode):
    signal, taps = (rng.normal(size=n).astype(np.float32) for n in (40_000, 2_000))
    signal[20_000] = np.nan
    expected = np.convolve(signal.astype(np.float64), taps, mode)
    np.testing.assert_allclose(lm.convolve(signal, taps, mode), expected, atol=2e-4)


def test_the_functions_work_under_vmap():
    def step(row):
        moved = row.copy()
        lm.add.at(moved, [0, 0], lm.interp(row[:2], [0, 1], [5, 9]))
        counts, _ = lm.histogram(row, 4, (-1, 1))
        return moved, counts, lm.convolve(row, row), row.view(lm.int16), lm.nanmedian(row)

    (m,) = run(lm, "m")
    for together, apart in zip(lm.vmap(step)(m), zip(*map(step, m), strict=True), strict=True):
        np.testing.assert_allclose(together, lm.stack(apart), rtol=1e-6)


def test_a_sliding_window_shows_writes_and_takes_none():
    x = lm.arange(4)
    windows = lm.sliding_window_view(x, 3)
    x[2] = 9
    assert windows.tolist() == [[0, 1, 9], [1, 9, 3]]
    with pytest.raises(ValueError, match="read-only"):
        windows[0] = 0


def test_a_moving_average_is_one_kernel(vulkan):
    x = lm.asarray(np.ones(1000, np.float32))
    assert len(lm.schedule(lm.sliding_window_view(x, 9).mean(-1)).kernels) == 1


def test_a_write_to_the_bits_cannot_cut_a_gradient_unnoticed():
    y = lm.ones(2, requires_grad=True) * 2
    with pytest.raises(RuntimeError, match="no_grad"):
        y.view(lm.int32)[0] = 0


def test_views_in_other_dtypes_write_through_under_capture():
    def step(z, bits):
        z.imag[0] += 1
        bits[1] += 1
        z.real[1].add_(1)
        return z.real

    results = []
    for function in (step, lm.capture(step)):
        z, x = lm.asarray([1j, 2]), lm.ones(2)
        for _ in range(4):
            part = function(z, x.view(lm.int32))
        part[0] = 5
        results.append((z.tolist(), x.tolist()))
    assert results == [([5 + 5j, 6], [1, 1 + 4 * 2**-23])] * 2


def test_a_table_as_a_spreadsheet_saves_it_loads_with_all_its_digits(tmp_path):
    (path := tmp_path / "table.csv").write_bytes(b"\xef\xbb\xbf1700000001,0.1\r\n2,\r\n")
    assert lm.loadtxt(path, delimiter=",", max_rows=1).tolist() == [1700000001, 0.1]
    table = lm.genfromtxt(path, delimiter=",")
    np.testing.assert_array_equal(table, [[1700000001, 0.1], [2, np.nan]])
    lm.savetxt(text := io.StringIO(), table)
    np.testing.assert_array_equal(lm.loadtxt(io.StringIO(text.getvalue())), table)


@pytest.mark.parametrize("dtype", [lm.int16, lm.bfloat16, lm.complex64, lm.posit(8, 1)], ids=str)
def test_raw_bytes_come_back_in_any_dtype(tmp_path, dtype):
    x = lm.asarray([1, -2, 3], dtype)
    x.tofile(tmp_path / "raw")
    assert lm.fromfile(tmp_path / "raw", dtype).tolist() == [1, -2, 3]
    assert lm.frombuffer(x.tobytes(), dtype).tolist() == [1, -2, 3]


def test_a_captured_function_reads_its_file_at_every_call(tmp_path):
    path = str(tmp_path / "number")
    read = lm.capture(lambda x: x + lm.loadtxt(path, lm.float32))
    for number in range(4):
        np.savetxt(path, [number])
        assert read(lm.zeros(1)).item() == number


def test_print_options_hold_for_tensors():
    x, before = lm.asarray([1 / 3]), lm.get_printoptions()
    with lm.printoptions(precision=2):
        assert "[0.33]" in repr(x)
        lm.set_printoptions(3)
        assert "[0.333]" in repr(x)
    assert "[0.3]" in lm.array_repr(x, precision=1)
    assert lm.get_printoptions() == before


def test_pytorchs_keywords_choose_its_meaning_of_sort():
    x = lm.asarray([[3, 1, 2]])
    values, indices = x.sort(dim=1, descending=True)
    assert (values.tolist(), indices.tolist(), x.tolist()) == (
        [[3, 2, 1]],
        [[0, 2, 1]],
        [[3, 1, 2]],
    )
    assert x.sort(-1, False).values.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("counts", [(2, 1), (2, 1, 1)])
def test_a_repeat_that_pytorch_would_read_otherwise_is_refused(counts):
    with pytest.raises(ValueError, match=r"lm\.tile"):
        lm.ones((2, 3)).repeat(*counts)
