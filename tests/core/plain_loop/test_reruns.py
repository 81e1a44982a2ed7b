"""What a plain loop's settings do not show: the content of a stream, a slice's count, and its globals."""

import gc
import os
import random
import signal
from itertools import islice
from pathlib import Path

import psutil
import pytest
import torch
from processes import Child, in_child
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from fastai_memsafe import Checkpointer, SafeDataLoader

NUMBERS = list(range(24))


def write(numbers=NUMBERS):
    Path("numbers.txt").write_text("".join(f"{number}\n" for number in numbers))


def read(path):
    return [torch.tensor([float(line) / 24]) for line in Path(path).read_text().split()]


class Lines(IterableDataset):
    """No value names its file, so only its batches can show a change."""

    def __init__(self, noise=0.0):
        self.noise, self.offset = noise, 0

    def __iter__(self):
        rows = read("numbers.txt")
        random.shuffle(rows)
        return (row + self.offset + (self.noise * torch.randn(1) if self.noise else 0) for row in rows)


class NamedLines(IterableDataset):
    def __init__(self, path):
        self.path = path

    def __iter__(self):
        return iter(read(self.path))


class Run:
    def __init__(self, killed_at=None):
        torch.manual_seed(0), random.seed(0)
        self.model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.2), nn.Linear(4, 1))
        self.opt = torch.optim.SGD(self.model.parameters(), 0.1)
        self.parts, self.killed_at, self.trained = {"model": self.model, "opt": self.opt}, killed_at, 0

    def identity(self):
        return {}

    def train(self, x):
        if self.trained == self.killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        self.trained += 1
        self.opt.zero_grad()
        (self.model(x) - x).square().mean().backward()
        self.opt.step()

    def outcome(self):
        return self.trained, self.model[0].weight.flatten().tolist()


def streamed(make, folder="run", killed_at=None):
    run = Run(killed_at)
    dl = make()
    with Checkpointer(folder, {**run.parts, "train": dl}, 2) as saver:
        for epoch in saver.epochs(2):
            dl.dataset.offset = epoch + 1
            for x in dl:
                run.train(x)
                saver.step()
    return run.outcome()


LOADERS = {
    "ours": lambda: SafeDataLoader(Lines(noise=0.1), 4),
    "torch's": lambda: DataLoader(Lines(), 4),
    "ours with a worker": lambda: SafeDataLoader(Lines(noise=0.1), 4, num_workers=1, multiprocessing_context="fork"),
    "epochs shorter than the file": lambda: SafeDataLoader(NamedLines("numbers.txt"), 2, epoch_size=12),
}


@pytest.mark.parametrize(
    "name", [*list(LOADERS)[:2], *(pytest.param(n, marks=pytest.mark.slow) for n in list(LOADERS)[2:])]
)
def test_a_finished_loop_over_a_stream_is_loaded_only_for_the_same_batches(name):
    make = LOADERS[name]
    write()
    trained, weights = in_child(streamed, make)
    assert trained == 12 and in_child(streamed, make) == (0, weights)
    write([*NUMBERS[:-1], 99])
    afresh = in_child(streamed, make)
    assert afresh == in_child(streamed, make, "unbroken") and afresh[1] != weights
    write()
    assert in_child(streamed, make) == (0, weights)


@pytest.mark.slow
def test_a_first_pass_that_was_resumed_is_checked_to_its_end(monkeypatch):
    monkeypatch.setattr(random, "shuffle", list)
    make = LOADERS["ours"]
    write()
    assert Child(streamed, make, killed_at=3).wait() == -signal.SIGKILL
    assert [in_child(streamed, make)[0] for _ in range(2)] == [10, 0]
    write([*NUMBERS, 24])
    assert in_child(streamed, make)[0] == 14


@pytest.mark.slow
def test_a_stream_that_shares_a_generator_with_dropout_is_still_loaded():
    def make():
        return DataLoader(Lines(noise=0.1), 4)

    write()
    assert [in_child(streamed, make)[0] for _ in range(2)] == [12, 0]
    write([number + 1 for number in NUMBERS])
    assert in_child(streamed, make)[0] == 12


def test_a_finished_loop_without_a_loader_goes_by_the_files_that_it_names():
    def script(path, log="log.txt"):
        run = Run()
        with Checkpointer("run", run.parts) as saver:
            for _, x in saver.enumerate(read(path)):
                run.train(x)
                saver.step()
            Path(log).write_text(str(os.getpid()))
        return run.trained

    write([1, 2])
    Path("log.txt").touch()
    assert [in_child(script, "numbers.txt") for _ in range(2)] == [2, 0]
    write([1, 3])
    assert in_child(script, "numbers.txt") == 2


def doubled(batches):
    for batch in batches:
        yield 2 * batch


def for_ever(batches):
    while True:
        yield from batches


def sliced(batches_of, folder="run", killed_at=None, epochs=3):
    run = Run(killed_at)
    dl = SafeDataLoader(torch.arange(24.0)[:, None] / 48, 4, shuffle=True)
    stream = for_ever(dl)
    with Checkpointer(folder, {**run.parts, "train": dl}, 1) as saver:
        for _ in saver.epochs(epochs):
            for x in batches_of(dl, stream):
                run.train(x)
                saver.step()
    return run.outcome()


CUTTING = {
    "a loader": lambda dl, _: islice(dl, 4),
    "a generator": lambda dl, _: islice(doubled(dl), 4),
    "a generator round a slice": lambda dl, _: doubled(islice(map(abs, dl), 4)),
    "one whole pass of many": lambda dl, _: islice(for_ever(dl), 6),
    "two passes": lambda dl, _: islice(for_ever(dl), 12),
}


@pytest.mark.parametrize("name", CUTTING)
def test_a_slice_that_cuts_is_stopped_before_anything_is_saved(name):
    for epochs in (1, 3):
        with pytest.raises(RuntimeError, match=r"itertools\.islice"):
            sliced(CUTTING[name], f"run of {epochs}", epochs=epochs)
    assert not list(Path().glob("run*/*/checkpoint.json"))


@pytest.mark.slow
@pytest.mark.parametrize("batches_of", [lambda dl, _: islice(doubled(dl), 100), lambda _, stream: islice(stream, 4)])
def test_a_harmless_slice_resumes_exactly(batches_of):
    for killed_at in (2, 9):
        assert Child(sliced, batches_of, killed_at=killed_at).wait() == -signal.SIGKILL
    (trained, weights), unbroken = in_child(sliced, batches_of), in_child(sliced, batches_of, "unbroken")
    assert weights == unbroken[1] and trained < unbroken[0] - 7


HISTORY = []


def remembered(x):
    HISTORY.append(x)
    return x / len(HISTORY)


def with_globals(scale, every, folder="run", killed_at=None):
    run = Run(killed_at)
    with Checkpointer(folder, run.parts, every) as saver:
        for step in saver.range(8):
            run.train(scale(torch.tensor([step / 8])))
            saver.step()
    return run.outcome()


def test_a_lost_global_that_changes_the_next_steps_is_refused_by_name():
    assert Child(with_globals, remembered, 4, killed_at=5).wait() == -signal.SIGKILL
    child = Child(with_globals, remembered, 4)
    assert child.wait() == 1 and "did not come back: remembered.HISTORY" in child.value


@pytest.mark.slow
def test_the_first_steps_do_not_copy_the_heap_that_workers_share():
    def copied_mb():
        gc.disable()  # A full collection would copy it too.
        run, process = Run(None), psutil.Process()
        with Checkpointer("run", run.parts) as saver:
            for _ in saver.epochs(1):
                for x in SafeDataLoader(torch.ones(8, 1), 4):
                    run.train(x[0])
                    before = process.memory_full_info().uss
                    saver.step()
                    return (process.memory_full_info().uss - before) / 2**20

    heap = [[] for _ in range(10**6)]  # 60 MB, which the child shares with this process
    assert in_child(copied_mb) < 30 and heap
