"""Datasets and streams that a spawned worker can import without fastai."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info


def first_time(name):
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: os._exit(3),
    "hang": lambda: time.sleep(600),
}


def strike(faults, index):
    """`faults` maps items to the names of faults. Each strikes once, and only in a worker."""
    if index in faults and get_worker_info() and first_time(f"struck-{index}"):
        FAULTS[faults[index]]()


def plain(batch):
    if isinstance(batch, (torch.Tensor, np.ndarray)):
        return str(batch.dtype), batch.tolist()
    if isinstance(batch, dict):
        return type(batch), {key: plain(value) for key, value in batch.items()}
    if isinstance(batch, (tuple, list)):
        return type(batch), [plain(part) for part in batch]
    return batch


def batches(dl):
    return [plain(batch) for batch in dl]


class Noisy:
    """Draws from the three global generators and from one of its own."""

    def __init__(self, n=24, faults=()):
        self.n, self.faults, self.rng, self.shift = n, faults, np.random.default_rng(0), 0

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        strike(self.faults, index)
        return index + self.shift, random.random(), np.random.rand(), torch.rand(()), self.rng.random()


class Shares(IterableDataset):
    """Each worker keeps its own of a shuffled range, whose order all must agree on."""

    def __init__(self, n=24, faults=(), sizes=None):
        self.n, self.faults, self.sizes, self.rng = n, faults, sizes, random.Random(0)

    def __iter__(self):
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        own = self.rng.sample(range(self.n), self.n)[worker::workers]
        for index in own if self.sizes is None else own[: self.sizes[worker % len(self.sizes)]]:
            strike(self.faults, index)
            yield index


class Resumable(IterableDataset):
    """Has a state, and logs each item that it reads. With `buffer`, the state lacks the items that wait in it."""

    def __init__(self, n=40, faults=(), buffer=1):
        self.n, self.faults, self.buffer, self.start, self.read = n, faults, buffer, 0, 0

    def __iter__(self):
        info = get_worker_info()
        own, waiting = range(self.n)[info.id :: info.num_workers] if info else range(self.n), []
        for self.read, index in enumerate(own[self.start :], self.start + 1):  # noqa: B020
            strike(self.faults, index)
            with open("reads", "a") as log:
                print(index, file=log)
            waiting.append((index, random.random()))
            if len(waiting) == self.buffer:
                yield waiting.pop(0)
        yield from waiting

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.start = state["read"]


class Lagging(IterableDataset):
    """Counts a sample only once the next is asked for, in a dict that it hands out."""

    def __init__(self, n=20, faults=()):
        self.n, self.faults, self.place = n, faults, {"next": 0}

    def __iter__(self):
        while self.place["next"] < self.n:
            strike(self.faults, self.place["next"])
            yield self.place["next"]
            self.place["next"] += 1
        self.place["next"] = 0

    def state_dict(self):
        return self.place

    def load_state_dict(self, state):
        self.place = state


class Counted(IterableDataset):
    """Goes on from a count that its class starts."""

    done = 0

    def __init__(self, n=20, faults=()):
        self.n, self.faults = n, faults

    def __iter__(self):
        while self.done < self.n:
            strike(self.faults, self.done)
            self.done += 1
            yield self.done
        self.done = 0
