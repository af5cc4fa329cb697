"""Data sets for the DataLoader's tests. Spawned workers import them from here."""

import os
import random
import signal
import time

import numpy as np

import lazyml as lm
from lazyml import data


class Images(data.Dataset):
    """Sample `i` is an image full of `i`, large enough for shared memory. One may misbehave."""

    def __init__(self, length=10, fault=None, at=5):
        self.length, self.fault, self.at = length, fault, at

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.fault and index == self.at:
            self.fault()
        return np.full((64, 64), index, np.float32), index


class StubbornError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def raises():
    raise KeyError("no such image")


def raises_unpicklable():
    raise StubbornError("cannot", "travel")


def stops_iteration():
    raise StopIteration


def is_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def exits():
    raise SystemExit(3)


def hangs():
    time.sleep(600)


class Noise(data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return [random.random(), np.random.random(), lm.random.random().item()], os.getpid()


class Scaled(data.Dataset):
    """Holds tensors on the default device, and counts its reads in a shared value."""

    def __init__(self, reads):
        self.parts, self.reads = {"x": [lm.arange(6) * 2]}, reads

    def __len__(self):
        return 6

    def __getitem__(self, index):
        with self.reads.get_lock():
            self.reads.value += 1
        sample = self.parts["x"][0][index] + 1
        return sample, str(sample.device)


class Sharded(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return iter(range(7) if worker is None else range(worker.id, 7, worker.num_workers))
