"""What a device can do. Scheduling and lowering know a device by this record alone."""

from __future__ import annotations

from dataclasses import dataclass

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType


@dataclass(frozen=True)
class MatrixUnit:
    """A subgroup-wide multiply-accumulate of `dtype` tiles into a float32 tile."""

    dtype: DType
    rows: int
    columns: int
    depth: int


@dataclass(frozen=True)
class Processor:
    """A CPU that runs compiled kernels, with a workgroup's threads as the lanes of its vectors."""

    cores: int
    vector_bytes: int
    #: Its vector registers: 16 or 32.
    registers: int


@dataclass(frozen=True)
class Capabilities:
    """The defaults are what any GPU offers."""

    dtypes: frozenset[DType] = frozenset(dtypes.ALL) - {dtypes.float64}
    #: False where kernels are interpreted, so that splitting work among threads gains nothing.
    parallel: bool = True
    #: None for a GPU, and for a software driver that acts as one.
    processor: Processor | None = None
    #: Whether a software driver stands in for the GPU. It gets small kernels, which compile quickly
    #: (`codegen/templates/sets.py`), and elementary functions that avoid Mesa's faults.
    emulated: bool = False
    #: How many workgroups run at once, roughly: streaming multiprocessors, compute units or cores.
    compute_units: int = 32

    max_workgroup_size: int = 256
    max_workgroups: int = 65535
    max_shared_bytes: int = 16384
    #: The 32-bit values that a thread can keep before the compiler spills them to memory, and
    #: those of a workgroup's threads together. None sets no bound on the templates' sizes.
    registers: int | None = None
    workgroup_registers: int | None = None
    #: Buffers that one kernel may read or write, the word for index faults included.
    max_bindings: int = 32
    max_buffer_bytes: int = 1 << 30
    #: Loop iterations of one thread, in all, after which the driver stops its loops silently.
    max_loop_iterations: int | None = None
    #: The alignment of every buffer's start.
    alignment: int = 256

    #: What kernels can do by themselves. The rest is emulated with 32-bit words.
    narrow_storage: bool = True
    half_conversion: bool = True
    wide_integers: bool = True
    #: Whether the device's own conversions may take a subnormal float16 for zero.
    flushes_halves: bool = False

    #: Consecutive threads that can exchange registers. 1 means no subgroup operations.
    subgroup_size: int = 1
    float_atomics: bool = False
    wide_atomics: bool = False
    #: Whether bytes can move from a buffer to shared memory while a thread goes on computing.
    asynchronous_copies: bool = False
    #: Only those that are faster than plain arithmetic.
    matrix_units: tuple[MatrixUnit, ...] = ()
    #: Whether a subgroup's tiles can be any multiple of a unit's, and be mapped, reduced along
    #: rows, and turned from an accumulator into an operand.
    tile_functions: bool = False
    #: Whether rows are reduced correctly in a tile that is taller than a unit's.
    tall_reductions: bool = True
    #: The dtypes of tiles that a whole workgroup can hold and load straight from buffers.
    workgroup_tiles: frozenset[DType] = frozenset()

    @property
    def is_gpu(self) -> bool:
        """Whether it has a GPU's many threads, even if a software driver supplies them."""
        return self.parallel and self.processor is None

    def holds(self, registers: int, threads: int) -> bool:
        """Whether each of a workgroup's threads can have this many registers."""
        return (self.registers is None or registers <= self.registers) and (
            self.workgroup_registers is None or registers * threads <= self.workgroup_registers
        )

    def matrix_unit(self, dtype: DType) -> MatrixUnit | None:
        return next((unit for unit in self.matrix_units if unit.dtype is dtype), None)
