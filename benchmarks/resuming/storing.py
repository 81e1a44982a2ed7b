"""What a save costs in time, RAM and space, and whether runs outlast kills on a disk, on S3 and on two machines."""

import os
import random
import signal
import statistics
import time
import uuid
from contextlib import redirect_stdout
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import torch
import torch._dynamo  # Every optimizer imports it, and each forked run would do so again.
from torch import nn

from benchmarks.support.measure import mark, median_ratio, report, watch, workspace
from benchmarks.support.ranked_run import as_rank, train
from benchmarks.support.s3 import s3_server
from fastai_memsafe import Checkpointer


class Heavy(nn.Module):
    def __init__(self, megabytes, trained=1.0):
        super().__init__()
        self.blocks = nn.ParameterList(torch.ones(int(megabytes * 2**18 / 100)) for _ in range(100))
        for block in self.blocks[round(100 * trained) :]:
            block.requires_grad_(False)

    def forward(self, x):
        return x + sum(block[0] for block in self.blocks)


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def hold(folder, megabytes, rounds):
    from torch.distributed.checkpoint import async_save

    model, ours, stock, theirs = Heavy(megabytes), [], [], []
    with Checkpointer(folder / "hold", {"model": model}, every_batches=1, keep=1) as checkpointer:
        while checkpointer.steps < rounds:  # Here `step` itself saves. In a `range`, the end of the round does.
            stock.append(timed(lambda: torch.save(model.state_dict(), folder / "stock.pth"))[0])
            (folder / "stock.pth").unlink()
            seconds, future = timed(lambda: async_save(model.state_dict(), checkpoint_id=folder / "theirs"))
            future.result()
            theirs.append(seconds)
            ours.append(timed(checkpointer.step)[0])
            assert checkpointer.last_saved_path.exists()
    held = f"A save of {megabytes:,} MB holds the loop for {statistics.median(ours):.2f} s"
    for name, others, most in (("torch.save", stock, 1 / 3), ("async_save", theirs, 1)):
        ratio = median_ratio(ours, others)
        report(f"{held}: against `{name}`", f"{ratio:.2f}", f"at most {most:.2f}", ratio <= most)


def heavy_run(folder, megabytes, steps):
    """It saves only at its end, and without a copy. A second call with more `steps` goes on from there."""
    mark("start")
    model = Heavy(megabytes)
    opt = torch.optim.Adam(model.parameters())
    with Checkpointer(folder, {"model": model, "opt": opt}, every_minutes=600) as checkpointer:
        for _ in checkpointer.range(steps):
            model(0).backward()
            opt.step(), opt.zero_grad()
            checkpointer.step()
    mark("end")


def resume_peak(folder, megabytes):
    peaks = []
    for steps in (3, 6):
        _, readings = watch(__name__, "heavy_run", str(folder / "peak"), megabytes, steps, every=0.01)
        peaks.append(max(reading["extra"] for reading in readings))
    ratio = peaks[1] / peaks[0]
    report("Peak RAM of a resume, against the first run's", f"{ratio:.2f}", "at most 1.15", ratio <= 1.15)


def space(folder):
    from fastai.basics import DataLoaders, Learner, params

    from fastai_memsafe import PeriodicSaveCallback, SafeDL

    rows = [(torch.zeros(1), torch.zeros(1))] * 8
    dls = DataLoaders(*(SafeDL(rows, 1, num_workers=0) for _ in range(2)), path=folder / "finished")
    learn = Learner(dls, Heavy(10), nn.MSELoss(), splitter=params)
    with learn.no_logging():
        learn.fit(1, cbs=PeriodicSaveCallback(every_batches=3))
    ratio = size_of(folder / "finished") / 10 / 2**20
    report("A finished fit with Adam, against its weights", f"{ratio:.2f}", "at most 4.5", ratio <= 4.5)

    model, sizes = Heavy(50, trained=0.01), []
    opt = torch.optim.Adam([model.blocks[0]])
    with Checkpointer(folder / "frozen", {"model": model, "opt": opt}, every_batches=1, keep=9) as checkpointer:
        while checkpointer.steps < 4:
            model(0).backward()
            opt.step(), opt.zero_grad()
            checkpointer.step()
            sizes.append(size_of(folder / "frozen"))
    share = (sizes[-1] - sizes[0]) / 3 / 50 / 2**20
    report("A later save where 1% of the weights train, against all", f"{share:.1%}", "under 5%", share < 0.05)


def _rank(rank, machines, meeting, home, steps):
    os.chdir(machines[rank])
    with redirect_stdout(None):
        job = (train, home, "DDP", steps)
        _, weights = as_rank(rank, 2, meeting, *job) if len(machines) == 2 else train(*job[1:])
    torch.save(weights, "weights.pt")


def _launch(machines, home, steps, lifetime=None):
    """With `lifetime`, one machine is killed so long after the first step. Says whether the run was still going."""
    for machine in machines:
        machine.mkdir(parents=True, exist_ok=True)
        (machine / "training").unlink(missing_ok=True)
    meeting = machines[0].parent / uuid.uuid4().hex
    ranks = [
        get_context("fork").Process(target=_rank, args=(rank, machines, meeting, home, steps))
        for rank in range(len(machines))
    ]
    for rank in ranks:
        rank.start()
    if lifetime is not None:
        while ranks[0].is_alive() and not (machines[0] / "training").exists():
            time.sleep(0.002)
        time.sleep(lifetime)
        for rank in random.sample(ranks, len(ranks)):  # The launcher ends the other.
            rank.kill()
    for rank in ranks:
        rank.join()
    return any(rank.exitcode == -signal.SIGKILL for rank in ranks)


def kills(folder, name, count, machines, home=lambda: "run"):
    """Each run is killed within half its length until it gets through, with its machines in a new order each time."""
    steps, done, runs, wrong = 60, 0, 0, 0
    unbroken = [folder / name / "unbroken" / machine for machine in machines]
    _launch(unbroken, home(), steps)
    seconds = (unbroken[0] / "weights.pt").stat().st_mtime - (unbroken[0] / "training").stat().st_mtime
    while done < count:
        places, where = [folder / name / str(runs) / machine for machine in machines], home()
        while done < count and _launch(
            random.sample(places, len(places)), where, steps, random.uniform(0, seconds / 2)
        ):
            done += 1
        _launch(places, where, steps)
        runs += 1
        wrong += torch.load(places[0] / "weights.pt") != torch.load(unbroken[0] / "weights.pt")
    report(
        f"Runs with other weights than an unbroken one, after {done} kills {name}", f"{wrong} of {runs}", "0", not wrong
    )


def all_kills(folder, quick):
    random.seed(0)
    torch.set_num_threads(1)
    kills(folder, "on a disk", 3 if quick else 50, "A")
    kills(folder, "on two machines with their own disks", 2 if quick else 25, "AB")
    if not (find_spec("s3fs") and find_spec("moto")):
        return report("Kills on S3", "not run: it needs the packages of requirements/s3.txt")
    import s3fs  # noqa: F401  # Once, and not in each run

    with s3_server():
        kills(folder, "on S3", 2 if quick else 25, "A", lambda: f"s3://bucket/{uuid.uuid4().hex}")


def main(quick=False):
    with workspace(0.5 if quick else 5) as folder:
        all_kills(folder, quick)
        space(folder)
        resume_peak(folder, 20 if quick else 100)
        hold(folder, 80 if quick else 1024, 1 if quick else 3)
