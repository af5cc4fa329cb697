"""The threads that run kernels. They run machine code alone, and never hold the GIL.

The calling thread posts one job after another. Each thread gets an even share of a job's
workgroups, so that it meets the same data as in the last kernel, and when it has run those it takes
from the others' shares. So nothing waits for a worker that is still waking up. A worker that has
had no job for about half a millisecond sleeps.

Threads and locks are those of Python's C interface, which are the same on every system.
"""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path

import numpy as np

from lazyml.runtime import settings
from lazyml.runtime.cpu.compiler import Compiler
from lazyml.runtime.cpu.memory import allocate

#: Each thread's memory for shared arrays. Pages that no kernel touches take none.
SCRATCH_BYTES = 4 << 20
#: The words of a `%Pool` or a `%Thread` in `workers.ll`, with padding, and those set here.
_WORDS, _POOL_FIELDS, _THREAD_FIELDS = 48, slice(33, 35), slice(17, 21)
#: By architecture: an instruction that idles for some tens of nanoseconds.
_PAUSES = {"x86_64": ("x86.sse2.pause()", "()"), "aarch64": ("aarch64.isb(i32)", "(i32 15)")}
_SPINS = 12_000

#: Functions of our own, so that setting their types changes nobody else's.
_python = functools.cache(ctypes.pythonapi.__getitem__)


def source(architecture: str) -> str:
    """The pool's LLVM IR."""
    declaration, arguments = _PAUSES[architecture]
    return f"""{Path(__file__).with_suffix(".ll").read_text()}
declare void @llvm.{declaration}
define internal i1 @relax(i64 %spins) nounwind {{
  call void @llvm.{declaration.partition("(")[0]}{arguments}
  %goes.on = icmp ult i64 %spins, {_SPINS}
  ret i1 %goes.on
}}
"""


def _held_lock() -> int:
    _python("PyThread_allocate_lock").restype = ctypes.c_void_p
    lock: int = _python("PyThread_allocate_lock")()
    _python("PyThread_acquire_lock")(ctypes.c_void_p(lock), 0)
    return lock


class Workers:
    """A ring of threads, of which the first is whichever calls `run`. One may do so at a time."""

    def __init__(self, compiler: Compiler, count: int) -> None:
        self.count = count
        imports = {
            name: ctypes.cast(_python(name), ctypes.c_void_p).value or 0
            for name in ("PyThread_acquire_lock_timed", "PyThread_release_lock")
        }
        self._code = compiler.load(source(compiler.target.architecture), ("work", "run"), imports)
        self._run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(self._code["run"])
        self._scratch = [allocate(SCRATCH_BYTES) for _ in range(count)]
        #: The process that the threads are in. A forked child has none of them, and starts its own.
        self._process = self._first = 0

    def _start(self) -> None:
        count = min(self.count, settings.level("THREADS") or self.count)  # a child may lower it
        state = allocate(8 * _WORDS * (1 + count))
        state[:] = 0
        pool, *threads = state.view(np.uint64).reshape(-1, _WORDS)
        addresses = [thread.ctypes.data for thread in threads]
        pool[_POOL_FIELDS] = count, _held_lock()
        for number, thread in enumerate(threads):
            scratch, following = self._scratch[number].address, addresses[(number + 1) % count]
            thread[_THREAD_FIELDS] = _held_lock(), scratch, following, state.address
        # Workers never end, so their code and state must outlive even Python's shutdown.
        _python("Py_IncRef")(ctypes.py_object((state, self._code)))
        for address in addresses[1:]:  # if the system refuses one, the others take its share
            _python("PyThread_start_new_thread")(
                *map(ctypes.c_void_p, (self._code["work"], address))
            )
        self._first, self._process = addresses[0], os.getpid()

    def run(self, begin: int, stop: int) -> None:
        """Run the jobs between two addresses. Each is a kernel, its arguments, and two counts."""
        if self._process != os.getpid():
            self._start()
        self._run(self._first, begin, stop)
