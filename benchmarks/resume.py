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
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from fastai.vision.all import Callback, CrossEntropyLossFlat, DataLoaders, Learner, resnet18, resnet50, set_seed

from benchmarks import experiments
from benchmarks.chaos import fit_and_digest, noisy_learner
from benchmarks.measure import interleaved, median_ratio, report, workspace
from benchmarks.pipelines import our_loaders, tiny_model
from benchmarks.rows import write_csvs
from fastai_memsafe import PeriodicSaveCallback, SafeDL, SharedFrame


def _in_new_process(function: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def changed_reruns(folder: Path, stride: int) -> None:
    run, wrong, changes = partial(_in_new_process, experiments.run), [], experiments.changes()[::stride]
    experiments.run(folder / "warm", {})  # Each process would otherwise repeat torch's late imports.
    for number, (kind, name, before, after) in enumerate(changes):
        for is_finished in (False, True):
            first = folder / f"{name if before else 'usual'}-{before}-{is_finished}"
            if not first.exists():
                run(first, {name: before}, kill=not is_finished)
            outcome = run(shutil.copytree(first, folder / f"{number}-{is_finished}"), {name: after})
            if outcome != experiments.expected(kind, is_finished):
                wrong.append(f"{name} {after}: {outcome}")
    real = sum(kind != "none" for kind, *_ in changes)
    measure = f"{real} changes and {len(changes) - real} harmless ones, after a finished and an unfinished run"
    report(measure, "; ".join(wrong) or "all as in the table", "no silent wrong resume", not wrong)


def _rerun_all(folder: str, count: int, kill: bool) -> None:
    """Each with other random settings. Every other one has no seed, and every other pair had finished."""
    outcomes = []
    for number in range(count):
        rng = random.Random(number)
        chosen = {name: rng.randrange(len(values)) for name, values in experiments.VALUES.items()}
        chosen["every_batches"], is_finished = 0, number % 4 > 1
        arguments = Path(folder, str(number)), chosen, kill and not is_finished, number % 2 == 0
        outcome = _in_new_process(experiments.run, *arguments)
        outcomes += [] if kill or outcome == experiments.expected("none", is_finished) else [f"{number}: {outcome}"]
    Path(folder, "false alarms").write_text("; ".join(outcomes))


def unchanged_reruns(folder: Path, count: int) -> None:
    _rerun_all(str(folder), count, kill=True)
    # Another interpreter has other addresses and another order in its sets.
    code = f"from benchmarks.resume import _rerun_all; _rerun_all({str(folder)!r}, {count}, kill=False)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)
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
    rng, fork, epochs, killed, in_saves = random.Random(0), multiprocessing.get_context("fork"), count // 6 + 1, 0, 0
    while not (folder / "digest").exists():
        started, training = fork.Pipe(duplex=False)
        process = fork.Process(target=_train, args=(folder, epochs, rng.randrange(3), training))
        process.start()
        training.close()
        if killed < count:
            if rng.random() < 0.9:  # The rest are killed while they start or resume.
                started.recv()
            time.sleep(rng.uniform(0, 0.2))
            process.kill()
        with suppress(EOFError):
            while True:
                started.recv()
        process.join()
        assert process.exitcode in (0, -9)
        killed += process.exitcode == -9
        in_saves += (folder / "models" / "checkpoint" / ".partial").exists() and process.exitcode == -9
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


def main(quick: bool = False) -> None:
    n = 100_000 if quick else 10_000_000
    with workspace(1 + n * 800 / 2**30) as folder:
        changed_reruns(folder / "changed", 12 if quick else 1)
        unchanged_reruns(folder / "unchanged", 4 if quick else 20)
        kills(folder, 10 if quick else 100)
        save_cost(folder)
        dls = our_loaders(SharedFrame.from_files(write_csvs(folder / "csv", n)), num_workers=1, path=folder)
        start_cost(dls)
        late_resume(dls, n)
