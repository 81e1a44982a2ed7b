"""A plain PyTorch loop: 100 kills, and the cost of `step`."""

from __future__ import annotations

import io
import os
import random
import signal
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset

from benchmarks.support.measure import report, workspace
from fastai_memsafe import Checkpointer, RAMMonitor, SafeDL


class Noisy(Dataset):
    def __init__(self, n: int, shape: tuple[int, ...] = (4,)) -> None:
        self.n, self.shape = n, shape

    def __len__(self) -> int:
        return self.n

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        x = torch.full(self.shape, index / self.n)
        x[0] += random.random()
        return x, index % 2


def train(folder: Path, n_epochs: int, workers: int, has_stepped: Callable[[], object]) -> None:
    """With dropout, BatchNorm, a schedule, a scaler, and gradients that are accumulated over three batches."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 2))
    dl = SafeDL(Noisy(160), batch_size=16, shuffle=True, num_workers=workers)
    opt, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", growth_interval=50)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, n_epochs)
    parts = {"model": model, "opt": opt, "scaler": scaler, "schedule": schedule, "train": dl}
    with Checkpointer(folder, parts, every_batches=2) as checkpointer:
        for _ in checkpointer.epochs(n_epochs):
            for x, y in dl:
                scaler.scale(nn.functional.cross_entropy(model(x), y)).backward()
                if checkpointer.steps % 3 == 2:
                    scaler.step(opt)
                    scaler.update()
                    opt.zero_grad()
                has_stepped()
                checkpointer.step()
            schedule.step()
    torch.save(model.state_dict(), f"{folder}.pth")


def run_and_kill(folder: Path, n_epochs: int, steps: int | None, chance: random.Random) -> int:
    """Train in a child, and kill it a moment after its `steps`-th batch. Gives its exit code."""
    reader, writer = os.pipe()
    workers, pid = chance.randrange(3), os.fork()
    if pid == 0:
        try:
            with redirect_stdout(io.StringIO()):
                train(folder, n_epochs, workers, lambda: os.write(writer, b"."))
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    if steps is not None:
        for _ in range(steps):
            os.read(reader, 1)
        time.sleep(chance.random() * 0.01)
        os.kill(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    os.close(reader)
    return code


def kills(count: int) -> None:
    chance, n_epochs = random.Random(0), count
    with workspace(1) as folder:
        codes = [run_and_kill(folder / "killed", n_epochs, chance.randint(1, 8), chance) for _ in range(count)]
        ends = [run_and_kill(folder / name, n_epochs, None, chance) for name in ("killed", "unbroken")]
        killed, unbroken = (torch.load(folder / f"{name}.pth") for name in ("killed", "unbroken"))
    is_same = ends == [0, 0] and all(torch.equal(killed[name], unbroken[name]) for name in unbroken)
    result = "the weights of an unbroken run" if is_same else "other weights"
    report(f"{codes.count(-signal.SIGKILL)} kills, with 0 to 2 workers", result, "bit-identical", is_same)


def cost_of_step(count: int) -> None:
    for name, ram in (("", None), (", with a RAMMonitor", RAMMonitor(stop_at=0.99))):
        model, dl = nn.Linear(4, 2), SafeDL(Noisy(160), num_workers=0)
        parts = {"model": model, "opt": torch.optim.SGD(model.parameters(), 0.1), "train": dl}
        with workspace(1) as folder, redirect_stdout(io.StringIO()), Checkpointer(folder, parts, ram=ram) as saver:
            for _ in dl:
                started = time.perf_counter()
                for _ in range(count):
                    saver.step()
                micros = (time.perf_counter() - started) / count * 1e6
                break
        report(f"`step` when nothing is due{name}", f"{micros:.1f} µs", "20 µs", micros < 20)


def main(quick: bool = False) -> None:
    torch.set_num_threads(1)
    kills(5 if quick else 100)
    cost_of_step(20_000 if quick else 300_000)
