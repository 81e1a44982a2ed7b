"""Workers stay flat over a pass. The stock control shows that the measurement can see a leak."""

import ast
import gc
import os
import subprocess
import sys
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
import torch
from fastai.vision.all import (
    Callback,
    CancelFitException,
    CategoryBlock,
    ColReader,
    DataBlock,
    DataLoaders,
    Learner,
    TransformBlock,
)
from processes import in_child

from benchmarks.support.measure import proc_mb, tree_memory
from benchmarks.support.rows import dataframe
from fastai_memsafe import SafeDL, SharedFrame, SharedList, safe_dataloaders
from fastai_memsafe.core.loader import engine
from fastai_memsafe.core.system import heap
from fastai_memsafe.core.system.heap import HeapTrimmer, allocated_bytes, trim_heap

BLOCK = {"get_x": ColReader("drawing"), "get_y": ColReader("word")}


def block():
    return DataBlock((TransformBlock(lambda strokes: torch.tensor([len("".join(strokes))])), CategoryBlock), **BLOCK)


def worker_memory(dl):
    """The private MB of the one worker after warm-up, and just before the end."""
    readings = []
    for number, _ in enumerate(dl):
        if number in (len(dl) // 4, len(dl) - 6):
            (worker,) = psutil.Process().children()
            readings.append(proc_mb(worker.pid)["Private_Dirty"])
    return readings


def over_a_table(build, n):
    df = dataframe(n)
    df["drawing"] = pd.Series([strokes.split(",") for strokes in df["drawing"]], dtype=object)
    return worker_memory(build(block(), df, bs=256, num_workers=1).train)


def over_paths(share):
    paths = share([Path(f"train/class {i % 340}/{i}.png") for i in range(150_000)])
    # In order, so that a worker meets new pages all through the pass.
    return worker_memory(SafeDL(paths, 512, num_workers=1, after_item=lambda path: len(str(path))))


def readings():
    return {
        "safe_dataloaders": in_child(over_a_table, safe_dataloaders, 40_000),
        "SharedList": in_child(over_paths, SharedList),
        "stock": in_child(over_a_table, DataBlock.dataloaders, 12_000),
        "list": in_child(over_paths, list),
    }


@pytest.mark.slow
def test_workers_stay_flat_where_stock_ones_do_not():
    # A new interpreter: workers would fill the gaps in the heap that earlier tests have left, and so copy them.
    code = "import test_flat_ram as t; open('readings', 'w').write(repr(t.readings()))"
    subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}, check=True
    )
    found = ast.literal_eval(Path("readings").read_text())
    # `Path` interns its parts, so a worker that makes paths copies Python's table of strings once, about 8 MB.
    allowed = {"safe_dataloaders": 5, "stock": 5, "SharedList": 15, "list": 15}
    flat = [name for name, (warm, late) in found.items() if late <= 40 and late - warm < allowed[name]]
    assert flat == ["safe_dataloaders", "SharedList"], found


@pytest.mark.slow
def test_loaders_cost_no_ram_that_depends_on_the_rows():
    SharedFrame(dataframe(500_000)).save("rows")

    def added_mb():
        next(iter(safe_dataloaders(block(), SharedFrame.open("rows").head(5000), num_workers=0).train))
        trim_heap()
        before = allocated_bytes()
        dls = safe_dataloaders(block(), SharedFrame.open("rows"), num_workers=0)
        next(iter(dls.train))
        trim_heap()
        return (allocated_bytes() - before) / 2**20

    assert in_child(added_mb) < 3  # One 64-bit index for each row would be 3.8.


@pytest.mark.slow
def test_gaps_in_the_heap_are_given_back_during_a_fit():
    def left_mb():
        kept, rows = [], [(torch.ones(1), torch.ones(1))] * 6

        def fragment(callback):
            if callback.train_iter == 1:
                kept.extend(bytearray(60_000) for _ in range(3000))
                kept[:] = kept[::100]
            time.sleep(0.5)

        learn = Learner(DataLoaders(SafeDL(rows, 1, num_workers=0), []), torch.nn.Linear(1, 1), torch.nn.MSELoss())
        engine._trimmer = HeapTrimmer()  # The inherited one may be pausing after an earlier test's trim.
        trim_heap()
        before = allocated_bytes()
        learn.fit(1, cbs=Callback(after_step=fragment))
        return (allocated_bytes() - before) / 2**20

    assert in_child(left_mb) < 60  # 170 MB were freed between pieces that stay.


@pytest.mark.parametrize(
    "readings_mb, trimmed_at",
    [
        ([100, 110, 100, 115], []),
        ([100, 300, 300, 300], [1]),  # Working memory, which each step touches again
        ([100, 130, 300], [1, 2]),  # A burst straight after a trim
        ([100, 300, 100, 200], [1, 3]),
        ([300, 100, 200], [2]),
    ],
)
def test_the_heap_is_trimmed_after_each_growth_and_only_then(monkeypatch, readings_mb, trimmed_at):
    trimmer, trims = HeapTrimmer(), []
    monkeypatch.setattr(heap, "time", SimpleNamespace(monotonic=lambda: float(step)))
    monkeypatch.setattr(heap, "allocated_bytes", lambda: readings_mb[step] * 2**20)
    monkeypatch.setattr(heap, "trim_heap", lambda: trims.append(step))
    for step in range(len(readings_mb)):  # noqa: B007
        trimmer.between_batches()
    assert trims == trimmed_at


def test_recorded_losses_are_regrouped_unchanged():
    seen, rows = [], [(torch.rand(1), torch.ones(1)) for _ in range(130)]
    learn = Learner(DataLoaders(SafeDL(rows, 1, num_workers=0), []), torch.nn.Linear(1, 1), torch.nn.MSELoss())
    (witness := Callback(after_batch=lambda callback: seen.append(callback.smooth_loss))).order = 99
    learn.fit(1, cbs=witness)
    assert learn.recorder.losses == seen
    assert len({loss.untyped_storage().data_ptr() for loss in learn.recorder.losses[:128]}) == 2


class Cycle:
    def __init__(self):
        self.itself = self


def in_first_batch(action):
    rows = [(torch.ones(1), torch.ones(1))] * 10
    learn = Learner(DataLoaders(SafeDL(rows, 1, num_workers=1), []), torch.nn.Linear(1, 1), torch.nn.MSELoss())
    gc.collect()
    learn.fit(1, cbs=Callback(after_step=lambda callback: callback.iter == 0 and action()))


def cause_a_full_collection():
    before, kept = gc.get_stats()[2]["collections"], []
    while gc.get_stats()[2]["collections"] == before:
        kept.extend([] for _ in range(1000))


def test_a_full_collection_at_the_start_of_an_epoch_copies_no_shared_objects():
    def copied_mb(is_thawed):
        readings = []

        def collect():
            if is_thawed:
                gc.unfreeze()
            readings.append(tree_memory(os.getpid())["ram"])
            cause_a_full_collection()
            readings.append(tree_memory(os.getpid())["ram"])

        in_first_batch(collect)
        return readings[1] - readings[0]

    assert in_child(copied_mb, False) < in_child(copied_mb, True) - 40


@pytest.mark.slow
@pytest.mark.parametrize("error", [None, KeyboardInterrupt, CancelFitException])
def test_new_garbage_goes_during_a_long_epoch_and_old_garbage_after_it(error):
    def run():
        heap.COLLECT_AFTER_SECONDS = 0
        held = [Cycle()]
        old = weakref.ref(held[0])

        def drop():
            held.clear()
            new = weakref.ref(Cycle())
            gc.collect()
            assert old() is not None and new() is None
            if error:
                raise error

        try:
            in_first_batch(drop)
        except KeyboardInterrupt as interrupt:
            held.append(interrupt)  # As a notebook keeps it, with its frames
        assert old() is None and gc.get_freeze_count() < 1000

    in_child(run)


def test_the_heap_thaws_although_the_iterator_of_a_pass_is_kept():
    def run():
        rows, kept = [(torch.ones(1), torch.ones(1))] * 10, []
        learn = Learner(DataLoaders(SafeDL(rows, 1, num_workers=1), []), torch.nn.Linear(1, 1), torch.nn.MSELoss())

        def one_batch_only():
            kept.append(iter(learn.dl))
            next(kept[0])
            assert gc.get_freeze_count() > 100_000
            raise CancelFitException

        learn.all_batches = one_batch_only
        learn.fit(1)
        assert kept and gc.get_freeze_count() < 1000

    in_child(run)


@pytest.mark.slow
def test_old_garbage_goes_after_many_short_epochs():
    def run():
        now = [0]
        heap.time, heap._frozen_seconds = SimpleNamespace(monotonic=lambda: now[0]), 0
        model, is_alive = Cycle(), []
        for epoch in range(3):
            with heap.frozen_heap():
                now[0] += 0.4 * heap.COLLECT_AFTER_SECONDS
                model = model if epoch else weakref.ref(model)
            is_alive.append(model() is not None)
        assert is_alive[0] and not is_alive[-1]

    in_child(run)


def test_a_plain_loop_and_the_users_own_freeze_are_left_alone():
    def run():
        assert all(gc.get_freeze_count() < 1000 for _ in SafeDL(range(4), 1, num_workers=1))
        gc.freeze()
        in_first_batch(int)
        assert gc.get_freeze_count() > 100_000

    in_child(run)
