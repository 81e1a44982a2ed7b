"""Resume: changed and unchanged reruns, a run killed again and again, and the cost of a start, save and resume."""

from __future__ import annotations

import io
import multiprocessing
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from fastai.vision.all import Callback, CrossEntropyLossFlat, DataLoaders, Learner, resnet18, resnet50, set_seed

from benchmarks.support import experiments
from benchmarks.support.chaos import fit_and_digest, noisy_learner
from benchmarks.support.measure import interleaved, median_ratio, report, workspace
from benchmarks.support.pipelines import our_loaders, tiny_model
from benchmarks.support.rows import CLASSES, class_table
from fastai_memsafe import PeriodicSaveCallback, SafeDL, SharedFrame

torch.set_num_threads(1)  # A fork of a process that has used OpenMP's threads hangs.


def _in_new_process(function: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def _two_at_a_time(function: Callable[[Any], list[str]], cases: Iterable[Any]) -> list[str]:
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        return [fault for faults in pool.map(function, cases) for fault in faults]


def _try_change(folder: Path, change: tuple[str, str, int, int]) -> list[str]:
    (kind, name, before, after), run, wrong = change, partial(_in_new_process, experiments.run), []
    for is_finished in (False, True):
        own = folder / f"{name}-{after}-{is_finished}"
        if before:
            run(own, {name: before}, kill=not is_finished)
        else:
            shutil.copytree(folder / f"usual-{is_finished}", own)
        outcome = run(own, {name: after})
        if outcome not in experiments.expected(kind, is_finished):
            wrong.append(f"{name} {after}: {outcome}")
    return wrong


def changed_reruns(folder: Path, stride: int) -> None:
    changes = experiments.changes()[::stride]
    experiments.run(folder / "warm", {})  # Each process would otherwise repeat torch's late imports.
    for is_finished in (False, True):
        _in_new_process(experiments.run, folder / f"usual-{is_finished}", {}, kill=not is_finished)
    wrong = _two_at_a_time(partial(_try_change, folder), changes)
    real = sum(kind != "none" for kind, *_ in changes)
    measure = f"{real} changes and {len(changes) - real} harmless ones, after a finished and an unfinished run"
    report(measure, "; ".join(wrong) or "all as in the table", "no silent wrong resume", not wrong)


def _rerun(folder: str, is_first: bool, number: int) -> list[str]:
    """Each number has other random settings. Every other one has no seed, and every other pair had finished."""
    rng, is_finished = random.Random(number), number % 4 > 1
    chosen = {name: rng.randrange(len(values)) for name, values in experiments.VALUES.items()} | {"every_batches": 0}
    if is_finished and number % 2:
        chosen["frozen"] = 0  # A random layer that was never trained cannot be told from other pretrained weights.
    arguments = Path(folder, str(number)), chosen, is_first and not is_finished, number % 2 == 0
    outcome = _in_new_process(experiments.run, *arguments)
    return [] if is_first or outcome in experiments.expected("none", is_finished) else [f"{number}: {outcome}"]


def _rerun_all(folder: str, count: int, is_first: bool) -> None:
    experiments.run(Path(folder, f"warm-{is_first}"), {"batch_tfms": -1})
    alarms = _two_at_a_time(partial(_rerun, folder, is_first), range(count))
    Path(folder, "false alarms").write_text("; ".join(alarms))


def unchanged_reruns(folder: Path, count: int) -> None:
    _rerun_all(str(folder), count, is_first=True)
    # Another interpreter has other addresses and another order in its sets.
    code = f"from benchmarks.resuming.resume import _rerun_all; _rerun_all({str(folder)!r}, {count}, is_first=False)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
    alarms = (folder / "false alarms").read_text()
    report(f"{count} unchanged reruns in new processes", alarms or "no refusal or warning", "none", not alarms)


def start_cost(dls: Any) -> None:
    learn = Learner(dls, resnet50())

    def start(*callbacks: Any) -> None:
        with suppress(_Enough), redirect_stdout(io.StringIO()), learn.no_bar():
            learn.fit_one_cycle(1, cbs=[*callbacks, Callback(before_epoch=_enough)])

    set_seed(0)  # With a seed, the starting weights are digested too.
    start()
    started = time.perf_counter()
    start(PeriodicSaveCallback(fname="start", resume=True))
    ours = time.perf_counter() - started
    added = ours - statistics.median(interleaved({"stock": start}, 3)["stock"])
    rows = len(dls.train_ds) + len(dls.valid_ds)
    report(f"Added to the start of a ResNet-50 fit on {rows:,} rows", f"{added:.2f} s", "under 1 s", added < 1)


class _Beat(Callback):
    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe

    def before_batch(self) -> None:
        self.pipe.send(None)


def _train(folder: Path, epochs: int, workers: int, training: Any) -> None:
    cbs = [PeriodicSaveCallback(every_batches=3, resume=True), _Beat(training)]
    with redirect_stdout(io.StringIO()):
        (folder / "digest").write_text(fit_and_digest(noisy_learner(folder, num_workers=workers), epochs, cbs))


def kills(folder: Path, count: int) -> None:
    rng, fork, epochs, killed, in_saves = random.Random(0), multiprocessing.get_context("fork"), count // 12 + 1, 0, 0
    while not (folder / "digest").exists():
        started, training = fork.Pipe(duplex=False)
        process = fork.Process(target=_train, args=(folder, epochs, rng.randrange(3), training))
        process.start()
        training.close()
        if killed < count:
            is_early = rng.random() < 0.1  # Killed while it starts or resumes
            for _ in range(0 if is_early else rng.randint(1, 8)):
                started.recv()
            time.sleep(rng.uniform(0, 0.2 if is_early else 0.03))
            process.kill()
        with suppress(EOFError):
            while True:
                started.recv()
        process.join()
        assert process.exitcode in (0, -9)
        killed += process.exitcode == -9
        in_saves += any(folder.glob("models/checkpoint/*/.unfinished")) and process.exitcode == -9
    same = (folder / "digest").read_text() == fit_and_digest(noisy_learner(num_workers=0), epochs, [])
    result = f"{'identical' if same else 'different'} weights and losses"
    report(
        f"{killed} kills of one run, {in_saves} with a save unfinished", result, "identical", same and killed >= count
    )


class _Enough(Exception):
    pass


def _enough(callback: Any) -> None:
    raise _Enough("enough")


class _Stop(Callback):
    def identity(self) -> dict[str, str]:
        return {}


def _fit_until(dls: Any, fname: str, event: str, step: int, every: int) -> None:
    def stop(callback: Any) -> None:
        if callback.train_iter >= step:
            _enough(callback)

    set_seed(0)
    learn = Learner(dls, tiny_model())
    with suppress(_Enough), redirect_stdout(io.StringIO()), learn.no_bar():
        learn.fit_one_cycle(1, cbs=[PeriodicSaveCallback(every, fname=fname, resume=True), _Stop(**{event: stop})])


def late_resume(dls: Any, n: int) -> None:
    steps = {"first": 1, "last": len(dls.train) - 1}
    fresh = dls.train.state_dict()
    for name, step in steps.items():
        dls.train.load_state_dict(fresh)
        _fit_until(dls, name, "before_batch", step, step)
    seconds = interleaved({name: lambda name=name: _fit_until(dls, name, "after_step", 0, 10**9) for name in steps}, 9)
    ratio, late = median_ratio(seconds["last"], seconds["first"]), statistics.median(seconds["last"])
    result = f"{late:.2f} s to the first step, {ratio:.2f}x resuming at the first batch"
    report(f"Resuming at the last batch of {n:,} rows", result, "at most 2x", ratio <= 2)


def save_cost(folder: Path) -> None:
    rows = [(torch.rand(3, 32, 32), 0)] * 4
    dls = DataLoaders(SafeDL(rows, 2, num_workers=0), SafeDL(rows, 2, num_workers=0), path=folder)
    learn = Learner(dls, resnet18(), CrossEntropyLossFlat())

    def stock_save() -> None:
        with open(learn.save("stock"), "rb") as file:
            os.fsync(file.fileno())

    def measure(callback: Any) -> None:
        if not (callback.training and callback.iter):
            return
        seconds = interleaved({"ours": learn.periodic_save._fit._save, "stock": stock_save}, 11)
        ratio = median_ratio(seconds["ours"], seconds["stock"])
        result = f"{statistics.median(seconds['ours']):.2f} s, {ratio:.2f}x learn.save and an fsync"
        report("A save of ResNet-18 with Adam", result, "at most 1.5x", ratio <= 1.5)

    with learn.no_bar(), learn.no_logging():
        learn.fit(
            1,
            cbs=[
                PeriodicSaveCallback(fname="cost"),
                Callback(after_batch=measure),
            ],
        )


def _rows(n: int) -> pa.RecordBatchReader:
    """With short drawings, which are quick to store. A start and a resume read the same few rows of any store."""

    def batch(number: int) -> pa.RecordBatch:
        size = n // CLASSES + (number < n % CLASSES)
        table = class_table(number, size).drop_columns(["drawing", "timestamp"])
        return table.append_column("drawing", pa.repeat("[[[0, 9], [0, 9]]]", size)).to_batches()[0]

    return pa.RecordBatchReader.from_batches(batch(0).schema, map(batch, range(CLASSES)))


def main(quick: bool = False) -> None:
    n = 100_000 if quick else 10_000_000
    with workspace(2) as folder:
        changed_reruns(folder / "changed", 12 if quick else 1)
        unchanged_reruns(folder / "unchanged", 4 if quick else 20)
        kills(folder, 10 if quick else 100)
        save_cost(folder)
        dls = our_loaders(SharedFrame(_rows(n)), num_workers=1, path=folder)
        start_cost(dls)
        late_resume(dls, n)
