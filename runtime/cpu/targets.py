"""The processors that kernels are compiled for, and what each offers."""

from __future__ import annotations

from typing import NamedTuple

import llvmlite.binding as llvm

from lazyml.errors import NoDeviceError

#: With these, as with NEON, each operation of a kernel is an instruction, and calls no library.
_NEEDED_ON_X86 = ("avx2", "fma", "f16c")


class Target(NamedTuple):
    """A processor, in LLVM's terms."""

    triple: str
    processor: str
    #: Those that it has beyond what its name says, and lacks, as in "+avx2,-avx512f".
    features: str = ""

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def vectors(self) -> tuple[int, int]:
        """The bytes of a vector register, and how many there are."""
        if self.architecture == "aarch64":
            return 16, 32
        return (64, 32) if "+avx512bw" in self.features.split(",") else (32, 16)


def host() -> Target:
    """This processor. Raises NoDeviceError if it is of another kind than kernels need."""
    target = Target(llvm.get_process_triple(), llvm.get_host_cpu_name())
    if target.architecture == "aarch64":
        return target._replace(features="-sve")  # which a system can turn off, whatever the chip
    if target.architecture != "x86_64":
        raise NoDeviceError(f"kernels are compiled for x86-64 and Arm, not {target.architecture}")
    features = llvm.get_host_cpu_features()
    if missing := [name for name in _NEEDED_ON_X86 if not features.get(name)]:
        raise NoDeviceError(f"this processor has no {', '.join(missing).upper()}")
    return target._replace(features=features.flatten())
