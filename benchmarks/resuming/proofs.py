"""The proof of a resume: generated programs, the rounding of other kernels, and what the start and the record cost."""

from __future__ import annotations

import multiprocessing
import shutil
import statistics
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torchvision
from fastai.vision.all import CategoryBlock, ColReader, DataBlock, TransformBlock

from benchmarks.support.measure import report, workspace
from benchmarks.support.program_runs import Run, run_script, warm_up
from benchmarks.support.program_verdicts import RIGHT, Verdict, judge
from benchmarks.support.programs import RECORDED
from benchmarks.support.rows import dataframe
from fastai_memsafe import SafeRandomSplitter, SharedFrame, safe_dataloaders

torch.set_num_threads(1)  # A fork of a process that has used OpenMP's threads hangs.

DEFAULT_INTERVAL = 600  # Seconds


def _judge_and_tidy(folder: Path, number: int) -> Verdict:
    verdict = judge(number, folder)
    shutil.rmtree(folder / str(number))
    return verdict


def generated_programs(folder: Path, count: int) -> None:
    warm_up()
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        verdicts = list(pool.map(partial(_judge_and_tidy, folder), range(count)))
    outcomes = Counter(verdict.outcome for verdict in verdicts)
    report(f"{count} generated programs", ", ".join(f"{outcomes[name]} {name}" for name in RIGHT))
    for measure, faults in (
        ("Of those: wrong, crashed or lost steps", ("wrong", "crashed", "lost steps")),
        ("Of those: refused or warned without cause", ("refused", "warned")),
    ):
        numbers = [verdict.program.number for verdict in verdicts if verdict.outcome in faults]
        result = f"{len(numbers)}, such as programs {numbers[:10]}" if numbers else "none"
        report(measure, result, "none", not numbers)


# It has the eight blocks of a ResNet-18, since rounding grows with depth, at an eighth of the width.
NARROW_RESNET = """
from fastai.vision.all import *
from fastai_memsafe import Checkpointer, PeriodicSaveCallback, SafeDL

set_seed(0)
labels = torch.arange(320) % 10
images = torch.randn(320, 3, 16, 16) + 0.3 * torch.randn(10, 3, 16, 16)[labels]
data = torch.utils.data.TensorDataset(images, labels)
widths = [8, 8, 8, 16, 16, 32, 32, 64, 64]
blocks = [ResBlock(1, a, b, stride=b // a, norm_type=NormType.Batch) for a, b in zip(widths, widths[1:])]
model = nn.Sequential(ConvLayer(3, 8), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
if Path("other kernels").exists():
    model.to(memory_format=torch.channels_last)
dl = SafeDL(data, batch_size=16, shuffle=True, num_workers=0)
"""
HALF_PRECISION = {
    "a fit": """
class Autocast(Callback):
    def before_batch(self):
        self.context = torch.autocast("cpu", torch.bfloat16)
        self.context.__enter__()
    def after_pred(self):
        self.learn.pred = self.pred.float()
    def after_loss(self):
        self.context.__exit__(None, None, None)
        if self.training:
            print(f"step on {self.y.tolist()} with loss {self.loss.item()}")

valid = SafeDL(torch.utils.data.Subset(data, range(16)), batch_size=16, num_workers=0)
learn = Learner(DataLoaders(dl, valid), model, CrossEntropyLossFlat())
with learn.no_bar(), learn.no_logging():
    learn.fit(100, 1e-3, cbs=[Autocast(), PeriodicSaveCallback(every_batches=10, resume=True)])
""",
    "a plain loop": """
opt = torch.optim.AdamW(model.parameters(), 1e-3)
with Checkpointer("run", {"model": model, "opt": opt, "train": dl}, every_batches=10) as checkpointer:
    for epoch in checkpointer.epochs(100):
        for x, y in dl:
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(model(x), y)
            loss.backward()
            print(f"step on {y.tolist()} with loss {loss.item()}")
            opt.step()
            opt.zero_grad()
            checkpointer.step()
""",
}


def _losses(run: Run) -> np.ndarray:
    return np.array([float(step.rpartition(" ")[2]) for step in run.steps])


def other_kernels(folder: Path, name: str, count: int) -> None:
    """One run is killed again and again, nine steps after a save, and each resume switches the kernels."""
    script = {"train.py": NARROW_RESNET + HALF_PRECISION[name]}
    earlier, noise, fault = run_script(script, folder, stop="SIGKILL", stop_at=20), [], ""
    while len(noise) < count and not fault:
        switch = folder / "other kernels"
        if switch.exists():
            switch.unlink()
        else:
            switch.touch()
        run = run_script(script, folder, stop="SIGKILL", stop_at=20)
        if run.error or run.warnings or run.rows[:10] != earlier.rows[10:]:
            fault = " ".join((run.error or "".join(run.warnings) or "it went on from another step").split())
        else:
            noise.append(np.abs(_losses(run)[:RECORDED] / _losses(earlier)[10 : 10 + RECORDED] - 1).max())
        earlier = run
    if fault:
        result = f"resume {len(noise) + 1} failed: {fault[:300]}"
    else:
        result = f"none refused or warned; repeated losses were off by {min(noise):.0e} to {max(noise):.0e}"
    # Without noise, as on a CPU whose two kernels round alike, nothing has been shown.
    is_met = not fault and min(noise) > 0
    report(f"{count} resumes of a ResNet in bfloat16 with other kernels, {name}", result, "no refusal", is_met)


# The namespace gives `dls`, `make_model`, `saving` (the callback's arguments, or None), and perhaps `table`.
TIMED_FIT = """
import time
from fastai.vision.all import *
from fastai_memsafe import PeriodicSaveCallback

def loss_func(pred, y):
    if pred.isnan().any():
        print(table.describe())  # So the table is among the globals that the fit's own code names.
    return F.cross_entropy(pred, y)

class Clock(Callback):
    def after_loss(self):
        print(f"step on {time.perf_counter()} {time.process_time()} {calls.count}")

class Calls(torch.overrides.TorchFunctionMode):
    count = 0
    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})

set_seed(0)
calls = Calls()
learn = Learner(dls, make_model(), loss_func)
cbs = [Clock()] if saving is None else [Clock(), PeriodicSaveCallback(**saving)]
with learn.no_bar(), CONTEXT:
    print(f"step on {time.perf_counter()} {time.process_time()} 0")
    learn.fit_one_cycle(1, cbs=cbs)
"""


def _readings(folder: Path, steps: int, counts_calls: bool = False, **namespace: Any) -> np.ndarray:
    """From the call of `fit` to the first loss, and from each loss to the next: seconds, CPU seconds, torch's calls."""
    script = TIMED_FIT.replace("CONTEXT", "calls" if counts_calls else "learn.no_logging()")
    files = {"train.py": script}
    run = run_script(files, folder, stop="SIGKILL", stop_at=steps + 1, namespace=namespace)
    shutil.rmtree(folder)
    if len(run.steps) != steps + 1:
        raise RuntimeError(f"The timed fit ended early.\n{run.traceback}")
    readings = [np.array(step.split()[2:], dtype=float) for step in run.steps]
    return np.array([later - earlier for earlier, later in pairwise(readings)])


def _image(shade: float) -> torch.Tensor:
    return torch.linspace(0, float(shade), 224).expand(3, 224, 224)


def _loaders(n: int) -> Any:
    rows = SharedFrame(pd.DataFrame({"shade": np.random.default_rng(0).random(n), "label": np.arange(n) % 10}))
    blocks, splitter = (TransformBlock(_image), CategoryBlock), SafeRandomSplitter(0.01, seed=0)
    block = DataBlock(blocks, get_x=ColReader("shade"), get_y=ColReader("label"), splitter=splitter)
    return safe_dataloaders(block, rows, bs=16, num_workers=0)


def _resnet(depth: int) -> torch.nn.Module:
    """It shrinks the images first. The batches and the weights have their real sizes, and a step is quick on a CPU."""
    return torch.nn.Sequential(torch.nn.AvgPool2d(7), torchvision.models.get_model(f"resnet{depth}", num_classes=10))


def _tiny_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 10))


def start_cost(folder: Path, dls: Any, depth: int, rounds: int, table: pd.DataFrame | None = None) -> None:
    """Each start is the first of its process, so no cache helps it."""
    start = partial(_readings, folder, 1, dls=dls, make_model=partial(_resnet, depth), table=table)
    wall, cpu, _ = np.median([start(saving={})[0] - start(saving=None)[0] for _ in range(rounds)], axis=0)
    measure = f"Added before the first loss of a ResNet-{depth} fit on {len(dls.train_ds) + len(dls.valid_ds):,} rows"
    if table is not None:
        measure += f", beside a DataFrame of {table.memory_usage(deep=True).sum() / 1e9:.2f} GB"
    report(measure, f"{wall:.2f} s ({cpu:.2f} s of CPU)", "under 1 s", max(wall, cpu) < 1)


EVERY = 14
# Reading `i` runs from the loss of step `i` to the next loss. A run may record its first steps too.
SAVE, RECORD = EVERY, slice(EVERY + 1, EVERY + 1 + RECORDED)
QUIET = [*range(RECORDED + 2, EVERY), *range(EVERY + RECORDED + 2, 2 * EVERY)]


def recording_cost(folder: Path, dls: Any, depth: int) -> None:
    saving = {"every_batches": EVERY}
    cpu = _readings(folder, 2 * EVERY, dls=dls, make_model=partial(_resnet, depth), saving=saving)[:, 1]
    extra = cpu - statistics.median(cpu[QUIET])
    # The record's first work cannot be told from the save before it, so the target is held against both.
    share = (extra[SAVE] + extra[RECORD].sum()) / DEFAULT_INTERVAL
    result = f"{extra[SAVE]:.2f} s and {extra[RECORD].sum():.2f} s of CPU, {share:.2%} of the default interval"
    report(f"A save of a ResNet-{depth}, and the record of its next steps", result, "under 1%", share < 0.01)

    count = partial(_readings, folder, 2 * EVERY, counts_calls=True, dls=dls, make_model=_tiny_model)
    added = (count(saving=saving) - count(saving=None))[:, 2]
    result = f"{added[QUIET].max():.0f}, against {added[RECORD].mean():.0f} in a recorded step"
    report("Calls of torch added to a step between the record and the next save", result, "0", added[QUIET].max() <= 0)


def main(quick: bool = False) -> None:
    depth, rounds = (18, 1) if quick else (50, 3)
    with workspace(2) as folder:
        generated_programs(folder / "programs", 10 if quick else 300)
        for name in HALF_PRECISION:
            other_kernels(folder / name, name, 2 if quick else 25)
        dls = _loaders(100_000 if quick else 10_000_000)
        start_cost(folder / "start", dls, depth, rounds)
        recording_cost(folder / "record", dls, depth)
        start_cost(folder / "start", dls, depth, rounds, dataframe(30_000 if quick else 3_500_000))
