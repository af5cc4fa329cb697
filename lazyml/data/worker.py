"""What runs in a worker process. It answers each task in order, with a batch or a failure."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import queue
import random
import signal
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import numpy as np

import lazyml.random
from lazyml.data import transport
from lazyml.data.fetching import Fetcher
from lazyml.data.handover import Inherited, Pickled
from lazyml.runtime.registry import default_device, name_host


class WorkerInfo(NamedTuple):
    """What `get_worker_info` tells a worker about itself."""

    id: int
    num_workers: int
    seed: int
    #: This worker's own copy.
    dataset: Any


class Job(NamedTuple):
    fetcher: Fetcher
    initialise: Callable[[int], None] | None


class Task(NamedTuple):
    epoch: int
    indices: Any


class Failure(NamedTuple):
    #: None if it would not survive pickling.
    error: BaseException | None
    traceback: str


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a `DataLoader`'s worker, its `id`, `num_workers`, `seed` and copy of the `dataset`.

    In the main process it returns None.
    """
    return _info


def work(connection: Any, handover: Inherited | Pickled, id: int, count: int, seed: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process answers Ctrl-C, and ends us
    tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
    os.environ["LAZYML_THREADS"] = "1"  # the workers divide the cores among them already
    name_host(handover.backend)
    with default_device("cpu"), contextlib.suppress(ConnectionError):
        try:
            try:
                job: Job = handover.accept(connection)
            finally:
                threading.Thread(target=_listen, args=(connection, tasks), daemon=True).start()
            _prepare(job, WorkerInfo(id, count, seed, job.fetcher.dataset))
            epoch = None
            while (task := tasks.get()) is not None:
                if task.epoch != epoch:
                    epoch, fetch = task.epoch, job.fetcher.epoch()
                transport.send(connection, fetch(task.indices))
        except Exception as error:
            connection.send(_failure(error))
            # The batches before this one are still to be read, so an exit would come too early.
            while tasks.get() is not None:
                pass


def _prepare(job: Job, info: WorkerInfo) -> None:
    global _info
    _info = info
    random.seed(info.seed)
    # Both are Mersenne Twisters, so from one seed they would draw the same numbers.
    np.random.seed(np.random.SeedSequence(info.seed).generate_state(4))
    lazyml.random.seed(info.seed)
    if job.initialise is not None:
        job.initialise(info.id)


def _listen(connection: Any, tasks: queue.SimpleQueue[Task | None]) -> None:
    """Take tasks at once, so that the parent never blocks in sending one. End with the parent."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    try:
        while parent.sentinel not in wait([connection, parent.sentinel]):
            tasks.put(task := connection.recv())
            if task is None:
                return
    except (EOFError, OSError):
        pass
    except Exception:
        traceback.print_exc()
    os._exit(1)


def _failure(error: Exception) -> Failure:
    text = "".join(traceback.format_exception(error))
    try:
        return Failure(pickle.loads(pickle.dumps(error)), text)
    except Exception:
        return Failure(None, text)
