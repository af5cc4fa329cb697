"""How a driver needs its kernels spelt, so that their arithmetic is what we promise."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Literal

from lazyml.codegen.kernel_ir.program import Program
from lazyml.codegen.passes.unrolling import unroll_loops
from lazyml.codegen.printers.glsl import FloatMode, print_glsl, print_glsl_for_metal

if TYPE_CHECKING:  # kernels can be printed where Vulkan is missing
    from lazyml.runtime.vulkan.api import Handle

#: Values of VkDriverId.
NVIDIA, LLVMPIPE, MOLTENVK = 4, 13, 14
#: Values of VkShaderFloatControlsIndependence: which widths of float can have a mode of their own.
ONLY_32, ALL, NONE = range(3)
#: The widths of float that must have the same mode (VUID-RuntimeSpirv 06289 to 06292).
_SET_TOGETHER: dict[int, list[tuple[int, ...]]] = {
    ALL: [(16,), (32,), (64,)],
    ONLY_32: [(16, 64), (32,)],
    NONE: [(16, 32, 64)],
}

#: Their conversions of float16 are exact, whatever they report. Kernels do no arithmetic in it.
_EXACT_HALVES = {
    MOLTENVK,  # Metal Shading Language Specification, section 8.6
    LLVMPIPE,  # the tests convert every float16 on it
    NVIDIA,  # old versions report less of the same cards
}
#: Longer loops, such as a matmul's over the depth of a slab, gain little from unrolling them here,
#: and would take most of a second to print and translate.
_LONGEST = 2000

#: How a driver converts from and to float16. A flushing one is right but for subnormal numbers.
Halves = Literal["exact", "flushing", "none"]


def printer(properties12: Handle, can_be_safe: bool) -> Callable[[Program], str]:
    """The function that prints a program for a driver with these Vulkan 1.2 properties.

    With `can_be_safe`, MoltenVK is certain to give safe math to a kernel that preserves NaN.
    """
    modes = _float_modes(properties12)
    if properties12.driverID != MOLTENVK:
        return lambda program: print_glsl(program, modes)
    # SPIRV-Cross drops `[[unroll]]` on the way to Metal.
    return lambda program: print_glsl_for_metal(unroll_loops(program, _LONGEST), modes, can_be_safe)


def summary(properties12: Handle, can_be_safe: bool) -> Hashable:
    """All that decides what `printer` does."""
    return properties12.driverID, can_be_safe, *_float_modes(properties12)


def halves(properties12: Handle, features12: Handle) -> Halves:
    if not features12.shaderFloat16:
        return "none"
    if properties12.driverID in _EXACT_HALVES:
        return "exact"
    granted = {mode.name for mode in _float_modes(properties12) if mode.bits == 16}
    if not granted >= {"special_values", "nearest"}:
        return "none"
    return "exact" if "denormals" in granted else "flushing"


def _float_modes(twelve: Handle) -> list[FloatMode]:
    """The floating-point execution modes that kernels ask for.

    Without them, a driver may assume that there is no NaN, or round towards zero.
    """
    # Float32 rounds to nearest anyway. Asking for it makes NVIDIA's division branch, which
    # doubled the time of a matmul with a GELU.
    rounded = {16, 64}
    # We promise no float32 subnormals. Keeping them doubles the instructions of a multiply-add on
    # an RX 580, and lengthens the reciprocals, roots and exponentials of later Radeons.
    subnormal = {16, 32, 64} if twelve.driverID == NVIDIA else {16, 64}
    modes = []
    for name, field, wanted, independence in (
        ("special_values", "SignedZeroInfNanPreserve", {16, 32, 64}, ALL),
        ("nearest", "RoundingModeRTE", rounded, twelve.roundingModeIndependence),
        ("denormals", "DenormPreserve", subnormal, twelve.denormBehaviorIndependence),
    ):
        for widths in _SET_TOGETHER[independence]:
            if all(getattr(twelve, f"shader{field}Float{bits}") for bits in widths):
                wanted_by = frozenset(wanted.intersection(widths))
                modes += [FloatMode(name, bits, wanted_by) for bits in widths if wanted_by]
    return modes
