"""`lm.custom_kernel`: the user's own kernel as an operation."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lazyml.codegen import custom
from lazyml.codegen.custom.signature import pointer_types
from lazyml.ir import dtypes
from lazyml.ir.custom import Argument, Constant, CustomCall, Definition, Extent
from lazyml.ir.dtypes import DType, DTypeLike, Number, as_dtype
from lazyml.ir.node import Op
from lazyml.ops.arguments import ShapeLike, as_shape
from lazyml.ops.conversion import asarray, cast
from lazyml.ops.creation import full, zeros
from lazyml.ops.custom_gradients import Function
from lazyml.ops.lossless import exactly
from lazyml.ops.movement import reshape
from lazyml.runtime.device import Device
from lazyml.runtime.registry import DeviceLike, get_device
from lazyml.tensor.building import apply, scalar
from lazyml.tensor.support import require_doubles
from lazyml.tensor.tensor import Tensor

#: From the inputs, the outputs and their gradients, to a gradient or None for each input.
Gradient = Callable[[Sequence[Any], Sequence[Tensor], Sequence[Tensor]], Any]
_NAME = re.compile(r"(?!lm_|gl_)[A-Za-z]\w*", re.ASCII)


def custom_kernel(
    name: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    *,
    glsl: str | None = None,
    wgsl: str | None = None,
    opencl: str | None = None,
    numpy: Callable[..., Any] | None = None,
    gradient: Gradient | None = None,
) -> CustomKernel:
    """An operation from source: GLSL for Vulkan, WGSL for WebGPU, OpenCL C for OpenCL and CUDA.

    `inputs` and `outputs` are the names by which the source knows its arguments. `numpy` is a
    function of arrays for `cpu` and `numpy`. `gradient(inputs, outputs, gradients)` returns a
    gradient or None for each input.
    """
    for label, names in (("inputs", inputs), ("outputs", outputs)):
        if isinstance(names, str):
            raise TypeError(f"{label} is a list of names, such as [{names!r}]")
    _check_names([name])
    _check_names([*inputs, *outputs])
    if not outputs:
        raise ValueError(f"kernel {name} needs at least one output")
    sources = [source for source in (glsl, wgsl, opencl) if source is not None]
    if not sources and numpy is None:
        raise ValueError(f"kernel {name} needs at least one of glsl=, wgsl=, opencl= and numpy=")
    if not all(isinstance(source, str) for source in sources):
        raise TypeError(f"the sources of kernel {name} must be strings")
    definition = Definition(name, tuple(inputs), tuple(outputs), glsl, wgsl, opencl, numpy)
    return CustomKernel(definition, gradient)


def _check_names(names: Sequence[str]) -> None:
    for name in names:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(
                f"{name!r} cannot be a name in a kernel: use letters, digits and underscores, "
                "starting with a letter and not with lm_ or gl_"
            )
        if names.count(name) > 1:
            raise ValueError(f"the name {name} stands for two things in one kernel")


class CustomKernel:
    """An operation that `lm.custom_kernel` has defined. Call it on tensors and numbers."""

    # Pickles name this class, so it must keep its place.

    def __init__(self, definition: Definition, gradient: Gradient | None) -> None:
        self._definition = definition
        self.name = definition.name
        self.gradient = gradient

    def __repr__(self) -> str:
        inputs, outputs = map(", ".join, (self._definition.inputs, self._definition.outputs))
        return f"<custom kernel {self.name}({inputs}) -> {outputs}>"

    def __call__(
        self,
        *inputs: Any,
        shapes: Sequence[ShapeLike] | None = None,
        dtypes: Sequence[DTypeLike] | None = None,
        grid: ShapeLike | None = None,
        workgroup: ShapeLike | None = None,
        constants: Mapping[str, Number | DType] | None = None,
        fill: Number | None = None,
        device: DeviceLike | None = None,
    ) -> Any:
        """A pending tensor, or a tuple of them for several outputs.

        `shapes` and `dtypes` have an entry per output, and default to the first tensor's. `grid`
        counts threads along up to three axes, by default one per element of the first output.
        `workgroup` must divide it. `constants` are numbers and types that are fixed in the source.
        Outputs start as `fill`, and without it as whatever the memory held.
        """
        definition = self._definition
        if len(inputs) != len(definition.inputs):
            raise TypeError(f"{self!r} takes {len(definition.inputs)} inputs, not {len(inputs)}")
        given = [x for x in inputs if isinstance(x, Tensor)]
        home = given[0].device if given and device is None else get_device(device)
        if stray := next((x.device for x in given if x.device is not home), None):
            raise ValueError(
                f"kernel {self.name} is to run on {home} and got a tensor on {stray}; "
                "move it with to_device"
            )
        values = [x if _is_number(x) else asarray(x, device=home) for x in inputs]
        values = _as_declared(definition, values, home)
        tensors = [x for x in values if isinstance(x, Tensor)]
        outputs = self._outputs(shapes, dtypes, tensors)
        wide = "float64" in {x.dtype.name for x in tensors} | {x.dtype.name for x in outputs}
        call = CustomCall(
            definition,
            tuple(_argument(*pair, wide) for pair in zip(definition.inputs, values, strict=True)),
            outputs,
            _extent("grid", outputs[0].size if grid is None else grid, least=0),
            None if workgroup is None else _extent("workgroup", workgroup, least=1),
            tuple(_constant(*item, wide) for item in sorted((constants or {}).items())),
            None if fill is None else _fill_text(fill, outputs),
        )
        _check(call, home)
        results = _Run.apply(self, call, home, *values)
        return results if len(results) > 1 else results[0]

    def _outputs(
        self, shapes: Sequence[Any] | None, types: Sequence[Any] | None, tensors: list[Tensor]
    ) -> tuple[Argument, ...]:
        names = self._definition.outputs
        if shapes is None and not tensors:
            raise TypeError(f"kernel {self.name} got no tensor, so it needs shapes=")
        shapes = [tensors[0].shape] * len(names) if shapes is None else shapes
        if types is None:
            types = [tensors[0].dtype if tensors else dtypes.float32] * len(names)
        for label, entries in (("shapes", shapes), ("dtypes", types)):
            if not isinstance(entries, list | tuple) or len(entries) != len(names):
                raise ValueError(
                    f"{label}= must list one entry for each of {list(names)}, and is {entries}"
                )
        return tuple(map(Argument, names, map(as_dtype, types), map(as_shape, shapes)))


def _language(device: Device) -> str:
    backend = device.info.backend
    return custom.TARGETS[backend].language if backend in custom.TARGETS else "numpy"


def _as_declared(definition: Definition, values: list[Any], device: Device) -> list[Any]:
    """OpenCL C names its own types. Where it takes 32 bits, 64-bit inputs are converted."""
    is_wide = any(isinstance(x, Tensor) and x.itemsize == 8 for x in values)
    if not is_wide or definition.opencl is None or _language(device) != "opencl":
        return values
    declared = pointer_types(definition.opencl, definition.name)

    def converted(name: str, x: Any) -> Any:
        match declared.get(name), x.dtype.name if isinstance(x, Tensor) else None:
            case "int", "int64":
                return exactly(x, dtypes.int32)
            case "float", "float64":
                return cast(x, dtypes.float32)
        return x

    return list(map(converted, definition.inputs, values))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.bool_)


def _number_dtype(value: Any, wide: bool) -> DType:
    """Python's floats are as precise as the kernel's tensors. NumPy's integers keep their type."""
    if isinstance(value, float | np.floating):
        return dtypes.float64 if wide else dtypes.float32
    if isinstance(value, np.integer) and value.itemsize >= 4:
        return as_dtype(value.dtype)
    return dtypes.int32 if dtypes.int32.lowest <= value <= dtypes.int32.highest else dtypes.int64


def _argument(name: str, value: Any, wide: bool) -> Argument:
    if isinstance(value, Tensor):
        return Argument(name, value.dtype, value.shape)
    return Argument(name, _number_dtype(value, wide), None)


def _constant(name: str, value: Any, wide: bool) -> Constant:
    if isinstance(value, DType):
        return Constant(name, value, None)
    if not _is_number(value) or not math.isfinite(value):
        raise TypeError(f"the constant {name} must be a finite number or a dtype, not {value!r}")
    if isinstance(value, bool | np.bool_):
        return Constant(name, dtypes.bool, repr(bool(value)))
    number = float(value) if isinstance(value, float | np.floating) else int(value)
    return Constant(name, _number_dtype(number, wide), repr(number))


def _fill_text(fill: Number, outputs: Sequence[Argument]) -> str:
    for output in outputs:
        dtype = output.dtype
        low, high = (dtype.lowest, dtype.highest) if dtype.is_integer else (0, 1)
        if not dtype.is_float and not (low <= fill <= high and fill == int(fill)):
            raise ValueError(f"fill={fill} is no value of {output.name}, which is {dtype}")
    return repr(float(fill) if all(x.dtype.is_float for x in outputs) else int(fill))


def _extent(label: str, value: Any, least: int) -> Extent:
    sizes = list(map(operator.index, value if isinstance(value, tuple | list) else [value]))
    if not 1 <= len(sizes) <= 3 or min(sizes) < least:
        raise ValueError(f"{label}= must be one to three integers from {least} up, not {value}")
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z


def _check(call: CustomCall, device: Device) -> None:
    name, backend = call.definition.name, device.info.backend
    arguments = [*call.inputs, *call.outputs]
    sizes = [f"{x.name}_size" for x in call.tensors]
    _check_names([*(x.name for x in arguments), *sizes, *(x.name for x in call.constants)])
    for argument in arguments:
        if argument.dtype.is_complex:
            raise TypeError(f"{argument.name} is complex; pass kernel {name} its two real parts")
        device.require(argument.dtype)
        if argument.dtype is dtypes.float64:
            require_doubles(device, f"kernel {name}")
    if call.workgroup and any(n % size for n, size in zip(call.grid, call.workgroup, strict=True)):
        raise ValueError(
            f"grid={call.grid} counts threads, and must be a multiple of workgroup="
            f"{call.workgroup}. Round it up, and let the kernel pass over the extra threads"
        )
    language = _language(device)
    if getattr(call.definition, language) is None:
        raise NotImplementedError(
            f"kernel {name} cannot run on {device}: give custom_kernel {language}=, "
            "or move the inputs to a device whose language it has"
        )
    if language != "numpy" and min(call.grid):
        custom.check(call, backend, device.capabilities)


def _results(call: CustomCall, device: Device, values: Sequence[Any]) -> tuple[Tensor, ...]:
    if not min(call.grid):
        fill = float(call.fill or 0)
        return tuple(full(x.shape or (), fill, x.dtype, device=device) for x in call.outputs)
    # Every buffer must exist, so one element stands in for an empty tensor.
    operands = [
        scalar(value, given.dtype, device)
        if given.shape is None
        else (value if given.size else zeros(1, given.dtype, device=device))
        for given, value in zip(call.inputs, values, strict=True)
    ]
    types = [((max(x.size, 1),), x.dtype) for x in call.outputs]
    # A node without inputs would pass for a leaf.
    whole = apply(Op.CUSTOM, operands or [zeros(1, device=device)], *types[0], call)
    results = [apply(Op.RESULT, (whole,), *type, number) for number, type in enumerate(types)]
    if len(results) > 1:
        # Whichever is read first, the others are kept from the same run.
        results = [apply(Op.BOUNDARY, (x, *results), x.shape, x.dtype) for x in results]
    return tuple(
        reshape(result if x.size else result[:0], x.shape or ())
        for result, x in zip(results, call.outputs, strict=True)
    )


class _Run(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.kernel, call, device, *values = args
        outputs = _results(call, device, values)
        ctx.numbers = [None if isinstance(x, Tensor) else x for x in values]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in values), *outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        kernel, count = ctx.kernel, len(ctx.numbers)
        if kernel.gradient is None:
            raise RuntimeError(
                f"kernel {kernel.name} has no gradient. Give custom_kernel gradient=, "
                "or detach the kernel's inputs"
            )
        saved = ctx.saved_tensors
        inputs = tuple(n if x is None else x for x, n in zip(saved, ctx.numbers, strict=False))
        returned = kernel.gradient(inputs, saved[count:], gradients)
        shares = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(shares) != count:
            raise ValueError(
                f"the gradient of kernel {kernel.name} returned {len(shares)} value(s) for "
                f"{count} input(s); return None for those that have none"
            )
        for name, x, share in zip(kernel._definition.inputs, saved, shares, strict=False):
            if x is not None and share is not None and np.shape(share) != x.shape:
                raise ValueError(
                    f"the gradient of kernel {kernel.name} has shape {np.shape(share)} "
                    f"for {name}, which has shape {x.shape}"
                )
        return None, None, None, *shares
