"""What a device reaches on a large copy and a large matmul: the measure of a profiled kernel.

No API reports a GPU's bandwidth or arithmetic, so they are measured, once in a process.
"""

from __future__ import annotations

import functools

import numpy as np

from lazyml.errors import OutOfMemoryError
from lazyml.ir import build, dtypes
from lazyml.ir.dtypes import DType
from lazyml.ir.node import Node, Op
from lazyml.runtime.device import Device
from lazyml.runtime.lock import lock
from lazyml.schedule import cost
from lazyml.schedule.scheduler import make_plan
from lazyml.schedule.snapshot import take_snapshot

HALVES = ("float16", "bfloat16")
#: The sides of the matrix that is copied, and of those that are multiplied.
_SIDES = {"discrete": (8192, 4096), "software": (2048, 256)}
_OTHER_SIDES = (4096, 1024)


def measure(device: Device, halves: bool) -> dict[str, float | None]:
    """Bytes a second, and operations a second in float32 and, if asked, in half precision."""
    return {
        "bytes": _rate(device, dtypes.float32, product=False),
        "flops": _rate(device, dtypes.float32, product=True),
        "half_flops": _rate(device, dtypes.float16, product=True) if halves else None,
    }


@functools.cache
def _rate(device: Device, dtype: DType, product: bool) -> float | None:
    """None where there is no room. It bypasses the launcher, so no profile or dump sees it."""
    side = _SIDES.get(device.info.kind, _OTHER_SIDES)[product]
    shape = (side, side)
    x = Node(Op.BUFFER, (), shape, dtype)
    result = Node(Op.MATMUL, (x, x), shape, dtype) if product else build.boundary(x)
    plan = make_plan(take_snapshot([result]), device.capabilities)
    work = sum((cost.flops if product else cost.bytes_moved)(step.kernel) for step in plan.steps)
    with lock:
        try:
            slots = [device.allocate(nbytes) for nbytes in (x.nbytes, *plan.allocations)]
        except OutOfMemoryError:
            return None
        device.upload(slots[0], np.full(x.size, 1 / side, dtype.dtype).view(np.uint8))
        executable = device.prepare(plan, specialise=True)
        seconds = min(sum(executable.run_timed(slots, ())) for _ in range(4))
    return work / max(seconds, 1e-9)
