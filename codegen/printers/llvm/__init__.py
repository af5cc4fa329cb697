"""Spells kernel IR as LLVM IR for a CPU. A workgroup is one call, and its threads are vector lanes.

A kernel is `void @kernel(ptr arguments, i64 workgroup, ptr scratch)`. Shared arrays lie in the
scratch memory. Threads run in lockstep, so they need no barriers, and a branch that only some take
becomes a mask. They must agree on the counts of loops, and on the indices of local arrays.

- `function.py` collects instructions, each once, and as far outside loops as it can.
- `lanes.py` knows which values differ among the lanes, and how indices do.
- `arithmetic.py` and `memory.py` spell operations, and `statements.py` walks the program.
"""

from lazyml.codegen.printers.llvm.memory import MARGIN
from lazyml.codegen.printers.llvm.statements import ENTRY_POINT, print_llvm

__all__ = ["ENTRY_POINT", "MARGIN", "print_llvm"]
