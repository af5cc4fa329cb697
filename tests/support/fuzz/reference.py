"""The oracles: NumPy for values, and PyTorch for gradients.

Programs keep to whole numbers that their dtypes hold exactly, so that neither the order of a sum
nor a fused multiply-add changes a result, and values are compared with no tolerance at all. The
NumPy side raises `InexactError` for a program that leaves those bounds. Gradients are not whole, so
they have a tolerance, and the same error refuses a program for which PyTorch's float32 misses it.
"""

import types

import ml_dtypes  # noqa: F401 (it teaches NumPy the name "bfloat16")
import numpy as np

#: Up to here a dtype holds every whole number.
_EXACT = {"float16": 2**11, "bfloat16": 2**8, "float32": 2**24, "float64": 2**53}
#: A variable stays below this, so that the product of two fits float32. float64 uses its range.
_LARGEST = 2**11


class InexactError(ArithmeticError):
    """The program's result would depend on rounding."""


def host_data(seed, shape, dtype, low=-3, high=4):
    if dtype == "bool":
        low, high = 0, 2
    elif dtype.startswith("u"):
        low = max(low, 0)
    return np.asarray(np.random.default_rng(seed).integers(low, high, shape)).astype(dtype)


def wide_data(seed, shape, dtype):
    """A NumPy array of whole numbers that need more than 32 bits."""
    rng = np.random.default_rng(seed)
    sizes = rng.choice([2**24, 2**31, 2**40, 2**50 if dtype == "float64" else 2**62], shape)
    return np.asarray(sizes * rng.choice([-1, 1], shape) + rng.integers(-3, 4, shape), dtype)


def fine_data(seed, shape, scale=1.0):
    """A NumPy array of float64 that uses every digit."""
    return np.asarray(np.random.default_rng(seed).uniform(-scale, scale, shape))


#: Host data, which is the same for every library.
HOST_NAMES = {"np": np, "wide": wide_data, "fine": fine_data}


def require_exact(x):
    if x.dtype.name in _EXACT:
        wide = x.astype(np.float64)
        largest = _EXACT[x.dtype.name]
        small = np.abs(wide) < (largest if x.dtype == np.float64 else min(_LARGEST, largest))
        if not (small & (wide == np.rint(wide))).all():
            raise InexactError
    return x


def _bounded(function):
    """`function`, for operands with which no partial result can round."""

    def guarded(*operands, **options):
        name = operands[0].dtype.name
        if name in _EXACT:
            floor = function in (np.prod, np.cumprod)
            sizes = [np.maximum(np.abs(x.astype(np.float64)), floor) for x in operands]
            if not (function(*sizes, **options) < _EXACT[name]).all():
                raise InexactError
        result = function(*operands, **options)
        return result.astype(name) if name in _EXACT else result

    return guarded


def _round(x):
    """Makes an approximate function's result whole, unless some element is nearly a tie."""
    if not (np.abs(np.abs(x - np.rint(x)) - 0.5) > 1e-3 + 1e-5 * np.abs(x)).all():
        raise InexactError
    return np.rint(x)


def _astype(x, dtype):
    if x.dtype.name in _EXACT and dtype.startswith(("int", "uint")) and x.size:
        limits = np.iinfo(dtype)
        if float(x.min()) < limits.min or float(x.max()) > limits.max:
            raise InexactError  # undefined in C
    return require_exact(np.asarray(x).astype(dtype))


class _GuardedNumpy:
    sum, prod, cumsum, cumprod, matmul = (
        staticmethod(_bounded(f)) for f in (np.sum, np.prod, np.cumsum, np.cumprod, np.matmul)
    )
    round, astype = staticmethod(_round), staticmethod(_astype)
    concat, permute_dims = staticmethod(np.concatenate), staticmethod(np.transpose)
    contiguous = staticmethod(np.copy)

    def __getattr__(self, name):
        return getattr(np, name)


def numpy_names(read):
    return {
        **HOST_NAMES,
        "xp": _GuardedNumpy(),
        "data": host_data,
        "own": lambda x: require_exact(np.array(x, order="C")),
        "read": lambda x: read(require_exact(np.array(x))),
        "realize": lambda *_: None,
        "capture": lambda function: function,
        "leaf": lambda x: x,
        "gradients": lambda *_: [],
        "compare": lambda _: None,
    }


def gradient_tolerance(gradients):
    return 1e-4 * max([1, *(np.abs(gradient).max(initial=0) for gradient in gradients)])


def torch_gradients(code):
    """The gradients of a program in float64, unless cancellation puts them beyond float32."""
    wide, narrow = _run_torch(code, "float64"), _run_torch(code, "float32")
    tolerance = gradient_tolerance(wide)
    if any((np.abs(a - b) > tolerance).any() for a, b in zip(wide, narrow, strict=True)):
        raise InexactError
    return wide


def _run_torch(code, precision):
    import torch

    def kind(dtype):
        return getattr(torch, {"float32": precision, "bool": "bool"}.get(dtype, "int64"))

    def reduction(function):
        return lambda x, axis=None, keepdims=False: function(
            x, dim=tuple(range(x.ndim)) if axis is None else axis, keepdim=keepdims
        )

    def pad(x, widths, constant_values=0):
        flat = [width for pair in reversed(widths) for width in pair]
        return torch.nn.functional.pad(x, flat, value=constant_values)

    def take(x, index, axis):
        return x[(slice(None),) * axis + (index,)]

    shared = "abs broadcast_to concat cumsum maximum minimum reshape square stack where"
    shared += " exp log sin sqrt tanh"
    xp = types.SimpleNamespace(
        **{name: getattr(torch, name) for name in shared.split()},
        sum=reduction(torch.sum),
        max=reduction(torch.amax),
        min=reduction(torch.amin),
        matmul=torch.matmul,
        permute_dims=torch.permute,
        flip=torch.flip,
        contiguous=torch.clone,
        copy=torch.clone,
        astype=lambda x, dtype: x.to(kind(dtype), copy=True),
        pad=pad,
        take=take,
        take_along_axis=lambda x, index, axis: torch.gather(x, axis, index % x.shape[axis]),
    )
    gradients = []

    def backward(loss, *leaves):
        if loss.requires_grad:
            loss.backward()
        return [np.zeros(x.shape) if x.grad is None else x.grad.numpy() for x in leaves]

    def data(seed, shape, dtype, *bounds):
        return torch.tensor(host_data(seed, shape, dtype, *bounds)).to(kind(dtype))

    names = {
        "xp": xp,
        "data": data,
        "own": lambda x: x.clone(memory_format=torch.contiguous_format),
        "read": lambda _: None,
        "realize": lambda *_: None,
        "leaf": torch.Tensor.requires_grad_,
        "capture": lambda function: function,
        "gradients": backward,
        "compare": gradients.extend,
    }
    # Saving copies lets a program write to what an earlier operation needs, as lazyml does.
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        exec(code, names)
    return gradients
