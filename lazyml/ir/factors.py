"""The routines of linear algebra, and the sizes in which a device takes them.

A GPU factors a matrix one *panel* at a time: a few columns, of which each thread keeps whole rows.
`linalg/blocked.py` joins the panels with matrix products. Other devices give whole matrices to
LAPACK, as every device does for the routines that run on the host.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from lazyml.ir import dtypes
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.dtypes import DType
from lazyml.ir.node import Node
from lazyml.ir.routine import Routine
from lazyml.ir.sizes import power_of_two_above, power_of_two_below
from lazyml.ir.views import Shape


class Entry(enum.Enum):
    """What a result is made of."""

    #: Complex numbers if the operands are, and otherwise real ones.
    NUMBER = enum.auto()
    REAL = enum.auto()
    COMPLEX = enum.auto()
    INTEGER = enum.auto()


NUMBER, REAL, COMPLEX, INTEGER = Entry
#: For each result, its axes after the batch axes and its entries.
Layout = list[tuple[Shape, Entry]]


@dataclass(frozen=True)
class MatrixRoutine(Routine):
    """A routine whose operands are matrices. A complex number is a last axis of two reals."""

    is_complex: bool

    def layout(self, rows: int, columns: int) -> Layout:
        """The results, given the size of the last operand's matrices."""
        raise NotImplementedError

    def in_pairs(self, entry: Entry) -> bool:
        return entry is COMPLEX or (entry is NUMBER and self.is_complex)

    def sizes(self, operand: Node) -> tuple[Shape, int, int]:
        """The batch axes, the rows and the columns of an operand."""
        *batch, rows, columns = operand.shape[: -1 if self.is_complex else None]
        return tuple(batch), rows, columns

    def results(self, *operands: Node) -> list[tuple[Shape, DType]]:
        batch, rows, columns = self.sizes(operands[-1])
        return [
            (
                (*batch, *shape, *(2,) * self.in_pairs(entry)),
                dtypes.int32 if entry is INTEGER else operands[0].dtype,
            )
            for shape, entry in self.layout(rows, columns)
        ]

    def flops(self, *operands: Node) -> int:
        steps = min(self.sizes(operands[0])[1:])
        return operands[-1].size * steps * (1 + self.is_complex)


@dataclass(frozen=True)
class Substitution(MatrixRoutine):
    """Solves `t @ x = b` for a small triangular `t`. It reads only that triangle."""

    name = "substitution"

    lower: bool
    #: Whether the diagonal counts as ones.
    unit: bool

    def layout(self, rows: int, columns: int) -> Layout:
        return [((rows, columns), NUMBER)]


class LuPanel(MatrixRoutine):
    """Gaussian elimination with partial pivoting.

    Gives L below the diagonal and U in the rest, the old number of each row, and the sign of that
    permutation. One maximum finds both a pivot and its row, since the position takes the last of 32
    bits of the magnitude. So among pivots within 0.2% of the largest, the first may win.
    """

    name = "lu_panel"

    def layout(self, rows: int, columns: int) -> Layout:
        return [((rows, columns), NUMBER), ((rows,), INTEGER), ((), REAL)]


class CholeskyPanel(MatrixRoutine):
    """The first columns of a Cholesky factor. A pivot that is not positive gives NaN."""

    name = "cholesky_panel"

    def layout(self, rows: int, columns: int) -> Layout:
        return [((rows, columns), NUMBER)]


class HouseholderPanel(MatrixRoutine):
    """QR by the reflections `1 - tau v v^H`, chosen as LAPACK chooses them.

    Gives the vectors V, then R, then a matrix with each `tau` on its diagonal and `V^H V` below.
    """

    name = "householder_panel"

    def layout(self, rows: int, columns: int) -> Layout:
        return [((rows, columns), NUMBER), *[((columns, columns), NUMBER)] * 2]


class JacobiEigh(MatrixRoutine):
    """The rising eigenvalues of a small Hermitian matrix, and the vectors.

    The matrix's largest entry must be near 1. The values are NaN if they do not converge.
    """

    name = "jacobi_eigh"
    arbitrary = (1,)

    def layout(self, rows: int, columns: int) -> Layout:
        return [((rows,), REAL), ((rows, rows), NUMBER)]


class JacobiSvd(MatrixRoutine):
    """The falling singular values of a small square matrix, then V, then `U * S`; as above."""

    name = "jacobi_svd"
    arbitrary = (1, 2)

    def layout(self, rows: int, columns: int) -> Layout:
        return [((rows,), REAL), *[((rows, rows), NUMBER)] * 2]


class Lapack(MatrixRoutine):
    """A routine that has no template. Where LAPACK fails on a matrix, its results are NaN."""


class Solve(Lapack):
    """Gives the solution, and 1 for a singular matrix."""

    name = "solve"

    def layout(self, rows: int, columns: int) -> Layout:
        return [((rows, columns), NUMBER), ((), INTEGER)]


class Determinant(Lapack):
    """Gives the determinant, its sign, and the logarithm of its magnitude."""

    name = "determinant"

    def layout(self, rows: int, columns: int) -> Layout:
        return [((), NUMBER), ((), NUMBER), ((), REAL)]


class Adjugate(Lapack):
    name = "adjugate"

    def layout(self, rows: int, columns: int) -> Layout:
        return [((rows, rows), NUMBER)]


class Cholesky(Lapack):
    name = "cholesky"

    def layout(self, rows: int, columns: int) -> Layout:
        return [((rows, rows), NUMBER)]


@dataclass(frozen=True)
class Qr(Lapack):
    name = "qr"

    #: As in `numpy.linalg.qr`.
    mode: str

    def layout(self, rows: int, columns: int) -> Layout:
        inner = rows if self.mode == "complete" else min(rows, columns)
        if self.mode == "raw":
            return [((columns, rows), NUMBER), ((inner,), NUMBER)]
        both: Layout = [((rows, inner), NUMBER), ((inner, columns), NUMBER)]
        return both[self.mode == "r" :]


@dataclass(frozen=True)
class HostEigh(Lapack):
    name = "host_eigh"
    on_host = True

    vectors: bool

    def layout(self, rows: int, columns: int) -> Layout:
        return [((rows,), REAL), ((rows, rows), NUMBER)][: 1 + self.vectors]


@dataclass(frozen=True)
class HostEig(Lapack):
    name = "host_eig"
    on_host = True

    vectors: bool

    def layout(self, rows: int, columns: int) -> Layout:
        return [((rows,), COMPLEX), ((rows, rows), COMPLEX)][: 1 + self.vectors]


@dataclass(frozen=True)
class HostSvd(Lapack):
    """Gives S, and with `vectors` also U and `V^H`."""

    name = "host_svd"
    on_host = True

    vectors: bool
    full: bool

    def layout(self, rows: int, columns: int) -> Layout:
        count = min(rows, columns)
        left, right = (rows, columns) if self.full else (count, count)
        vectors = [((rows, left), NUMBER), ((right, columns), NUMBER)]
        return [((count,), REAL), *vectors * self.vectors]


#: What a panel's thread needs beside its rows, in float32, as `tools/vendors` finds it.
_OTHER_REGISTERS = 48
#: Jacobi's method does several times LAPACK's work, which only pays while it saves the trip.
_LARGEST_JACOBI = 64


def _registers(limits: Capabilities) -> int:
    """Those that a thread of a panel can use."""
    together = (limits.workgroup_registers or 1 << 16) // panel_threads(limits)
    return min(limits.registers or together, together, 256)


def panel_threads(limits: Capabilities) -> int:
    """The most threads that share the rows of one panel."""
    return power_of_two_below(min(64 if limits.emulated else 256, limits.max_workgroup_size))


def panel_width(limits: Capabilities, itemsize: int, widest: int = 32) -> int:
    """The columns of a panel whose entries have `itemsize` bytes. It is a power of two."""
    words = power_of_two_below(min(_registers(limits) // 3, panel_threads(limits) // 2))
    return min(widest, max(4, words * 4 // itemsize))


def spare_rows(limits: Capabilities, itemsize: int, width: int) -> int:
    """How many rows fit a thread's registers, beside one row's worth of sums."""
    free = _registers(limits) - _OTHER_REGISTERS * min(itemsize // 4, 2)
    return free * 4 // (width * itemsize) - 1


def panel_height(limits: Capabilities, itemsize: int, width: int) -> int:
    """The most rows of a panel that one workgroup holds. Reducing it to a square must gain much."""
    turns = max(1, min(4, spare_rows(limits, itemsize, width)))
    return max(4 * width, panel_threads(limits) * turns)


def position_bits(rows: int) -> int:
    """The low bits of a pivot's magnitude that give way to its position; see `LuPanel`."""
    return power_of_two_above(rows).bit_length()


def jacobi_bytes(order: int, itemsize: int) -> int:
    """The shared memory for one matrix: itself, its vectors and its values."""
    return (2 * (order | 1) + 1) * order * itemsize


def fits_jacobi(limits: Capabilities, itemsize: int, order: int) -> bool:
    largest = _LARGEST_JACOBI // (2 if limits.max_loop_iterations else 1)
    return (
        limits.is_gpu
        and order <= min(largest, limits.max_workgroup_size - 1)
        and jacobi_bytes(order, itemsize) + 64 <= limits.max_shared_bytes
    )
