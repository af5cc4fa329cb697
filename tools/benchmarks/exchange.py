"""The cost of an exchange of gradients: `mpiexec -n 2 python -m tools.benchmarks.exchange`."""

from __future__ import annotations

import statistics
import time

import lazyml as lm


def main() -> None:
    lm.distributed.init()
    for megabytes in (1, 25, 100):
        gradients = lm.zeros(megabytes << 18).realize()
        exchange, times = lm.capture(lm.distributed.all_reduce), []
        for _ in range(12):
            lm.distributed.barrier()
            start = time.perf_counter()
            exchange(gradients)
            lm.synchronize()
            times.append(time.perf_counter() - start)
        if not lm.distributed.rank():
            where = f"{lm.distributed.world_size()} ranks on {gradients.device.info.model}"
            print(f"{megabytes:4} MiB: {statistics.median(times[3:]) * 1e3:7.2f} ms, {where}")


if __name__ == "__main__":
    main()
