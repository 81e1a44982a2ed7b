"""`Checkpointer`: kill a real process in a plain loop, run its script again, and compare with an unbroken run."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
import warnings
from itertools import count, cycle, islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from doodles import describe
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from places import ROOT
from processes import Child, in_child, wait_until
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

from fastai_memsafe import Checkpointer, RAMLimitError, RAMMonitor, RandomSamplerWithEpochSize, SafeDataLoader, SafeDL


class Rows:
    def __init__(self, n=24, noise=0.1, label=0.0):
        self.x, self.noise = torch.arange(n * 2.0).reshape(n, 2) / n, noise
        self.x[-1, 0] += label

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + self.noise * torch.randn(2), self.x[index].sum(0, keepdim=True)


class Meter:
    total = 0.0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Run:
    """A model and what trains it. Its process gets `number` as it is about to train its `at`-th batch."""

    def __init__(self, at=None, number=signal.SIGKILL, workers=0, dropout=0.2, lr=0.05, seed=0):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        self.model = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Linear(8, 1))
        self.opt = torch.optim.Adam(self.model.parameters(), lr)
        self.at, self.number, self.workers, self.trained = at, number, workers, 0

    def identity(self):
        return {}  # Or its count of this process's batches would come back too.

    def loader(self, rows=None, **kwargs):
        return SafeDL(rows or Rows(), **{"batch_size": 4, "shuffle": True, "num_workers": self.workers, **kwargs})

    def loss(self, x, y):
        if self.trained == self.at:
            os.kill(os.getpid(), self.number)
        self.trained += 1
        return nn.functional.mse_loss(self.model(x), y) * (1 + random.random() * np.random.rand())

    def train(self, x, y):
        self.opt.zero_grad()
        self.loss(x, y).backward()
        self.opt.step()

    def checkpointer(self, folder, every_batches=1, parts=None, **kwargs):
        return Checkpointer(folder, {"model": self.model, "opt": self.opt, **parts}, every_batches, **kwargs)

    def outcome(self):
        return describe(dict(self.model.state_dict())), torch.rand(1).item(), self.trained


def simple(run, folder="run", n_epochs=3, rows=None, **kwargs):
    dl = run.loader(rows)
    with run.checkpointer(folder, parts={"train": dl}, **kwargs) as run.saver:
        for _ in run.saver.epochs(n_epochs):
            for x, y in dl:
                run.train(x, y)
                run.saver.step()


def accumulating(run, folder):
    """With a scaler, two schedules, and an epoch whose top and tail both change the state."""
    dl, meter, own = run.loader(), Meter(), torch.Generator().manual_seed(1)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    steps = [lr_scheduler.LinearLR(run.opt, total_iters=1), lr_scheduler.MultiStepLR(run.opt, [1], 0.5)]
    schedule = lr_scheduler.SequentialLR(run.opt, steps, [1])
    parts = {"train": dl, "scaler": scaler, "schedule": schedule, "meter": meter, "own": own}
    with run.checkpointer(folder, parts=parts) as saver:
        for _ in saver.epochs(3):
            run.model.train()
            run.opt.zero_grad()
            meter.total = random.random()
            for x, y in dl:
                loss = run.loss(x + torch.rand(1, generator=own), y)
                scaler.scale(loss).backward()
                meter.total += loss.item()
                if saver.steps % 3 == 2:
                    scaler.step(run.opt)
                    scaler.update()
                    run.opt.zero_grad()
                saver.step()
            schedule.step()
            run.model.eval()
            run.model[0].bias.data += meter.total / 100


def one_after_another(run, folder):
    first, second = run.loader(Rows(12)), run.loader(Rows(12), weights=np.arange(12))
    with run.checkpointer(folder, parts={"first": first, "second": second}) as saver:
        for epoch in saver.epochs(3):
            for dl in (first, second):
                for x, y in dl:
                    run.train(x, y)
                    saver.step()
            second.set_weights(np.arange(12) > epoch + 5)


def zipped(run, folder):
    short, long = run.loader(Rows(24)), run.loader(Rows(40))
    with run.checkpointer(folder, parts={"short": short, "long": long}) as saver:
        for _ in saver.epochs(3):
            for (x, y), (other, _) in zip(short, long, strict=False):
                run.train(x + other, y)
                saver.step()


def two_phases(run, folder):
    dl = run.loader()
    with run.checkpointer(folder, parts={"train": dl}) as saver:
        for phase, n_epochs in enumerate([5, 2]):
            run.opt.param_groups[0]["lr"] /= 2
            for _ in saver.epochs(n_epochs):
                for x, y in dl:
                    run.train(x, y)
                    saver.step()
                if phase == 0:
                    break


def for_ever(dl):
    while True:
        yield from dl


def by_steps(run, folder, rows=Rows):
    """Three loaders that each start again when they run out, and a validation every few steps."""
    loaders = {f"train {n}": run.loader(rows(n), stall_seconds=1) for n in (8, 12, 20)}
    valid, streams = run.loader(Rows(8), shuffle=False), [for_ever(dl) for dl in loaders.values()]
    with run.checkpointer(folder, parts={**loaders, "valid": valid}) as saver:
        for _ in saver.epochs(1):
            while saver.steps < 18:
                run.opt.zero_grad()
                (x, y), (other, _) = [next(stream) for stream in random.sample(streams, 2)]
                run.loss(x + other, y).backward()
                run.opt.step()
                if saver.steps % 4 == 3:
                    run.opt.param_groups[0]["lr"] *= 0.9 + sum(x.mean().item() for x, _ in valid) / 100
                saver.step()


def torchs_loader(run, folder):
    sampler = RandomSamplerWithEpochSize(range(24), 22)
    start = "fork" if run.workers else None
    dl = DataLoader(Rows(noise=0), 4, sampler=sampler, num_workers=run.workers, multiprocessing_context=start)
    with run.checkpointer(folder, parts={"train": dl}) as saver:
        for epoch in saver.epochs(3):
            sampler.set_epoch(epoch)
            run.opt.param_groups[0]["lr"] /= 2
            for x, y in dl:
                run.train(x, y)
                saver.step()


def own_sampler(run, folder):
    dl = run.loader(shuffle=False, sampler=DistributedSampler(range(48), 2, 0), rows=Rows(48))
    with run.checkpointer(folder, parts={"train": dl}) as saver:
        for epoch in saver.epochs(3):
            dl.sampler.set_epoch(epoch)
            for x, y in dl:
                run.train(x, y)
                saver.step()


def finished(loop, folder="run", **kwargs):
    """The outcome of `loop`, which must not warn."""
    run = Run(**kwargs)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module="test_checkpointer")
        warnings.filterwarnings("ignore", ".* loader workers are running")
        loop(run, folder)
    return run.outcome()


def killed(loop, folder="run", **kwargs):
    child = Child(finished, loop, folder, **kwargs)
    assert child.wait() == -kwargs.get("number", signal.SIGKILL), child.value


_unbroken = {}


def assert_goes_on(loop, after, folder="run", **kwargs):
    """The run in `folder` has trained `after` of its 18 batches, trains the rest, and ends as an unbroken one."""
    *resumed, trained = in_child(finished, loop, folder, **kwargs)
    if loop not in _unbroken:
        _unbroken[loop] = list(in_child(finished, loop, f"{folder} unbroken"))
    assert [*resumed, trained + after] == _unbroken[loop] and trained == 18 - after


def one_ahead(batches):
    waiting = []
    for batch in batches:
        waiting.append([part.clone() for part in batch])
        if len(waiting) > 1:
            yield waiting.pop(0)
    yield from waiting


def stock_and_wrapped(run, folder):
    """torch's shuffled loaders, of which `parts` has none."""
    first, second = (DataLoader(Rows(noise=0), 4, shuffle=True, num_workers=run.workers) for _ in range(2))
    with run.checkpointer(folder, parts={}) as saver:
        for _ in saver.epochs(3):
            for (x, y), (other, _) in zip(one_ahead(first), second, strict=False):
                run.train(x + other, y)
                saver.step()


def made_in_the_loop(run, folder):
    """A new loader and a new meter for each epoch, and a layer that is unfrozen into a new group."""
    run.opt = torch.optim.Adam(run.model[3].parameters())
    with run.checkpointer(folder, parts={}) as saver:
        schedule = lr_scheduler.LambdaLR(run.opt, lambda step: 1 / (1 + step))
        for epoch in saver.epochs(3):
            meter = Meter()
            if epoch == 1:
                run.opt.add_param_group({"params": run.model[0].parameters(), "initial_lr": 0.1})
                schedule.base_lrs.append(0.1), schedule.lr_lambdas.append(schedule.lr_lambdas[0])
            for x, y in DataLoader(Rows(noise=0.1 * epoch), 4, shuffle=True):
                meter.total += y.mean().item()
                run.train(x + meter.total, y)
                schedule.step()
                saver.step()


def counted(run, folder):
    """Over tensors in the first epochs, and then by steps over the line that is advised for `itertools.cycle`."""
    x, dl = Rows().x, run.loader()
    batches = (batch for _ in count() for batch in dl)
    with run.checkpointer(folder, parts={"train": dl}) as saver:
        for _ in saver.epochs(2):
            order = torch.randperm(24)
            for start in saver.range(0, 24, 4):
                run.train(x[order[start : start + 4]], x[start : start + 4, :1])
                saver.step()
        for step in saver.range(6):
            run.opt.param_groups[0]["lr"] = 0.1 / (1 + step)
            run.train(*next(batches))
            saver.step()


LOOPS = [stock_and_wrapped, made_in_the_loop]  # The draws of these depend on the number of workers.
LOOPS += [counted]
LOOPS += [simple, accumulating, one_after_another, zipped, two_phases, by_steps, torchs_loader, own_sampler]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_resumes_exactly_in_mid_epoch_and_after_a_last_batch(loop):
    for trained in (4, 2, 4, 2):  # It saves after steps 4, 6, 10 and 12. An epoch has 6.
        killed(loop, at=trained)
    assert_goes_on(loop, after=12)


@pytest.mark.parametrize("loop", [accumulating, one_after_another, zipped])
def test_a_loop_that_is_stopped_at_a_last_batch_trains_no_extra_epoch(loop):
    killed(loop, at=5, number=signal.SIGTERM)
    assert_goes_on(loop, after=6)


def crash_then_resume(loop, crash_at):
    """The warnings of `loop(run, dl, saver)` when it resumes, and whether it ends as an unbroken run."""

    def script(folder, at=None):
        run = Run(at=at, number=signal.SIGINT)
        dl = run.loader()
        with run.checkpointer(folder, parts={"train": dl}) as saver:
            loop(run, dl, saver)
        return run.outcome()[0]

    def both():
        with pytest.raises(KeyboardInterrupt):
            script("run", crash_at)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            resumed = script("run")
        return " ".join(str(warning.message) for warning in caught), resumed == script("unbroken")

    return in_child(both)


def train_one_epoch(run, dl, saver):
    total, n = 0.0, 0
    for number, (x, y) in saver.enumerate(dl):
        run.train(x * (number % 2), y)
        total += y.sum().item()
        n += 1
        saver.step()
        run.opt.param_groups[0]["lr"] *= len(dl) / 7
    return total / n


def test_the_variables_of_the_block_and_of_the_functions_that_it_calls_come_back():
    def unlisted(run, dl, saver):
        best = 0
        for _ in saver.epochs(3):
            best = max(best, train_one_epoch(run, dl, saver))
            run.opt.param_groups[0]["lr"] = best / 1000

    assert crash_then_resume(unlisted, crash_at=8) == ("", True)


def own_range(run, dl, saver):
    for _ in range(2):
        for x, y in dl:
            run.train(x, y)
            saver.step()


def own_range_of_epochs(run, dl, saver):
    for epoch in range(2):
        for x, y in dl:
            run.train(x + epoch, y)
            saver.step()


def own_range_of_steps(run, dl, saver):
    batches = for_ever(dl)
    for _ in range(12):
        run.train(*next(batches))
        saver.step()


def sliced(run, dl, saver, n=4):
    for _ in saver.epochs(2):
        for x, y in islice(dl, n):
            run.train(x, y)
            saver.step()


@pytest.mark.parametrize("n", [None, 6])
def test_a_slice_that_takes_every_batch_resumes(n):
    assert crash_then_resume(lambda *parts: sliced(*parts, n), crash_at=2) == ("", True)


def test_a_finished_run_takes_the_length_of_an_inner_loop_for_a_setting():
    def script(rounds, steps):
        run = Run()
        with run.checkpointer("run", 100, parts={}) as saver:
            for _ in saver.range(rounds):
                for _ in saver.range(steps):
                    run.train(torch.randn(4, 2), torch.randn(4, 1))
                    saver.step()
        return run.trained

    assert [in_child(script, *lengths) for lengths in [(1, 2), (2, 2), (2, 3)]] == [2, 2, 6]


def cycling(run, dl, saver):
    for _, (x, y) in zip(saver.range(12), cycle(dl), strict=False):
        run.train(x, y)
        saver.step()


@pytest.mark.parametrize(
    ("loop", "fix", "steps"),
    [
        (own_range_of_epochs, "for epoch in checkpointer.epochs", 1),
        (own_range, "for _ in checkpointer.epochs", 7),
        (own_range_of_steps, "for _ in checkpointer.range", 2),
        (cycling, "itertools.cycle", 1),
        (sliced, "itertools.islice", 4),
    ],
)
def test_a_loop_that_could_not_go_on_is_stopped_with_its_fix(loop, fix, steps):
    run = Run()
    dl = run.loader()
    with pytest.raises(RuntimeError, match=fix), run.checkpointer("run", parts={"train": dl}) as saver:
        loop(run, dl, saver)
    assert run.trained == steps


def test_printouts_and_a_look_at_a_batch_leave_a_resume_exact_and_quiet():
    def chatty(run, dl, saver):
        print(next(iter(dl)))
        for _ in saver.epochs(2):
            total = 0
            for number, (x, y) in enumerate(dl):
                run.train(x, y)
                total += y.sum()
                saver.step()
                if number % 2:
                    print(number, total, len(dl))

    assert crash_then_resume(chatty, crash_at=5) == ("", True)


@pytest.mark.parametrize("start", [0, 1])
def test_pythons_enumerate_goes_on_with_its_count(start):
    def counting(run, dl, saver):
        for _ in saver.epochs(2):
            for number, (x, y) in enumerate(dl, start):
                if number == 5:
                    break
                run.train(x * number, y)
                saver.step()

    assert crash_then_resume(counting, crash_at=2) == ("", True)


def test_an_iterator_from_before_the_epochs_goes_on_from_a_last_batch():
    def restarting(run, dl, saver):
        batches = iter(dl)
        for _ in saver.epochs(1):
            while saver.steps < 14:
                batch = next(batches, None)
                if batch is None:
                    batches = iter(dl)
                    batch = next(batches)
                run.train(*batch)
                saver.step()

    assert crash_then_resume(restarting, crash_at=5) == ("", True)


def test_an_exception_after_an_epochs_last_step_saves_that_step():
    def loop(run, folder):
        dl, schedule = run.loader(), lr_scheduler.ExponentialLR(run.opt, 0.5)
        with run.checkpointer(folder, 1000, {"train": dl}) as saver:
            for epoch in saver.epochs(3):
                for x, y in dl:
                    run.train(x, y)
                    saver.step()
                schedule.step()
                if os.getenv("LOGGER") and epoch == 1:
                    raise ConnectionError

    def failing():
        run = Run()
        os.environ["LOGGER"] = "away"
        with pytest.raises(ConnectionError):
            loop(run, "run")

    in_child(failing)
    assert_goes_on(loop, after=12)


def test_the_code_after_the_loop_of_a_finished_run_has_no_second_effect():
    def loop(run, folder):
        with run.checkpointer(folder, parts={}) as saver:
            for _ in saver.epochs(1):
                saver.step()
            run.model[0].bias.data *= 2

    assert in_child(finished, loop) == in_child(finished, loop)


def test_an_iterator_that_it_cannot_follow_is_named():
    run = Run()
    dl = run.loader()
    batches = iter(dl)
    with pytest.raises(RuntimeError, match="inside the block"), run.checkpointer("run", parts={"train": dl}) as saver:
        next(batches)
        saver.step()


@pytest.mark.slow
@settings(max_examples=6, phases=[Phase.generate])  # Shrinking a failure would take minutes.
@given(st.sampled_from(LOOPS[2:]), st.lists(st.integers(0, 5), min_size=1, max_size=3), st.integers(0, 2))
def test_any_kills_with_any_workers(tmp_path_factory, loop, kills, workers):
    folder = tmp_path_factory.mktemp("kills") / "run"
    for trained in kills:
        killed(loop, folder, at=trained, workers=workers)
    resumed, unbroken = in_child(finished, loop, folder, workers=2 - workers), in_child(finished, loop, f"{folder} 2")
    assert resumed[:2] == unbroken[:2] and resumed[2] <= 18 - sum(kills) + len(kills)  # A last batch may come again.


@pytest.mark.parametrize("number, after", [(signal.SIGKILL, 7), (signal.SIGTERM, 8)])
def test_an_epoch_of_one_step_is_not_taken_twice(number, after):
    def full_batch(run, folder):
        x = Rows().x
        with run.checkpointer(folder, parts={}) as saver:
            for _ in saver.epochs(18):
                run.train(x, x[:, :1])
                saver.step()

    killed(full_batch, at=7, number=number)
    assert_goes_on(full_batch, after)


class Hanging(Rows):
    def __getitem__(self, index):
        if len(self) == 20 and index == 7 and Path("hang").exists() and os.getpgid(0) == os.getpid():
            os.rename("hang", "hung")
            time.sleep(600)
        return super().__getitem__(index)


@pytest.mark.slow
def test_four_loaders_with_more_workers_than_cores_through_kills_and_a_hang():
    def loop(run, folder):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Loader worker")
            by_steps(run, folder, Hanging)

    workers = min(os.cpu_count() + 1, 5)
    Path("hang").touch()
    killed(loop, at=9, workers=workers)
    killed(loop, at=4, workers=workers)
    assert Path("hung").exists()
    assert_goes_on(loop, after=13, workers=workers)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_at_the_end_of_the_step(number):
    def loop(run, folder):
        simple(run, folder, every_batches=1000)

    killed(loop, at=7, number=number)
    assert_goes_on(loop, after=8)


def test_a_signal_saves_while_a_worker_is_stuck():
    class Stuck(Rows):
        def __getitem__(self, index):
            info = torch.utils.data.get_worker_info()
            while info is not None and Path("stuck").exists() and index == 9:
                Path("waiting").touch()
                time.sleep(0.05)
            return super().__getitem__(index)

    def loop(run, folder):
        dl = run.loader(Stuck(), shuffle=False)
        with run.checkpointer(folder, 1000, {"train": dl}) as saver:
            for _ in saver.epochs(3):
                for x, y in dl:
                    run.train(x, y)
                    saver.step()
                    Path(f"step {saver.steps}").touch()

    Path("stuck").touch()
    child = Child(finished, loop, workers=1)
    wait_until(lambda: Path("waiting").exists() and Path("step 2").exists())
    os.kill(child.pid, signal.SIGTERM)
    assert child.wait() == -signal.SIGTERM
    Path("stuck").unlink()
    assert_goes_on(loop, after=2)


def test_after_ctrl_c_the_same_objects_go_on():
    def twice():
        run = Run(at=7, number=signal.SIGINT)
        dl, schedule = run.loader(), lr_scheduler.ExponentialLR(run.opt, 0.9)

        def cell(folder):
            with run.checkpointer(folder, 1000, {"train": dl, "schedule": schedule}) as saver:
                for _ in saver.epochs(3):
                    for x, y in dl:
                        run.train(x, y)
                        schedule.step()
                        saver.step()

        if not Path("run").exists():
            with pytest.raises(KeyboardInterrupt):
                cell("run")
            cell("run")
        else:
            run.at = None
            cell("unbroken")
        return run.outcome()[:2], run.trained - 2 * (run.at is not None)  # A stop takes two more steps, for the record.

    assert in_child(twice) == in_child(twice)


def test_the_time_limit_leaves_the_block_and_the_next_run_goes_on(monkeypatch):
    def limited():
        run, clock = Run(), time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: clock() + (10**7 if run.trained >= 5 else 0))
        simple(run, every_batches=1000, stop_after_minutes=10**5)
        return run.saver.stopped, run.trained

    assert in_child(limited) == ("stop_after_minutes", 6)  # It saves, and takes the epoch's last step for the record.
    assert_goes_on(simple, after=5)


def test_past_the_ram_limit_it_saves_and_then_raises():
    def over():
        run = Run()
        with pytest.raises(RAMLimitError):
            simple(run, every_batches=1000, ram=RAMMonitor(limit="2MB", stop_at=0.9))
        return run.saver.stopped, run.trained

    stopped, trained = in_child(over)
    assert stopped == "RAM limit" and trained < 18
    assert_goes_on(simple, after=trained)


def test_a_ram_limit_at_the_first_step_of_an_epoch_without_a_for_is_not_forgotten():
    def over():
        run = Run()
        with pytest.raises(RAMLimitError):
            ram = RAMMonitor(limit="2MB", stop_at=0.9)
            with run.checkpointer("run", 1000, parts={}, ram=ram) as saver:
                for _ in saver.epochs(1):
                    while saver.steps < 18:
                        run.train(Rows().x, Rows().x[:, :1])
                        saver.step()
        return saver.stopped, saver.steps, saver.last_saved_path.exists()

    assert in_child(over) == ("RAM limit", 2, True)


def test_it_starts_with_more_files_open_than_select_can_watch():
    def crowded():
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2048), hard))
        for _ in range(1024):
            os.open(os.devnull, os.O_RDONLY)
        return finished(simple)

    assert in_child(crowded) == in_child(finished, simple, "other")


def test_a_folder_that_is_refused_is_not_left_locked():
    Path("run/000001").mkdir(parents=True)
    Path("run/000001/checkpoint.json").write_text('{"version": 4}')
    with pytest.raises(ValueError, match="version 4"):
        simple(Run())
    shutil.rmtree("run/000001")
    assert in_child(finished, simple)[-1] == 18


def test_a_finished_run_goes_on_whatever_a_variable_named_epochs_and_a_hidden_global_hold():
    def script(epochs):
        globals()["_"] = f"result {epochs}"
        run = Run()
        dl = run.loader()
        with run.checkpointer("run", 99, {"train": dl}) as saver:
            for _ in saver.epochs(epochs):
                for x, y in dl:
                    run.train(x, y)
                    saver.step()
        return run.trained

    assert [in_child(script, epochs) for epochs in (2, 3)] == [12, 6]


def test_a_finished_run_is_loaded_and_can_be_given_more_epochs(capfd):
    weights, _, trained = in_child(finished, simple)
    assert trained == 18 and in_child(finished, simple)[::2] == (weights, 0)
    saved = torch.load(sorted(Path("run").glob("*/model.pth"))[-1], weights_only=True)
    assert describe(dict(saved["model"])) == weights

    def longer(folder):
        simple(run := Run(), folder, n_epochs=4)
        return run.outcome()

    more, _, trained = in_child(longer, "run")
    assert trained == 6 and more == in_child(longer, "unbroken")[0]
    assert "had 3 epochs, and goes on to 4" in capfd.readouterr().out


CHANGES = {
    "model.2.p: was 0.2, is now 0.5": lambda: simple(Run(dropout=0.5)),
    "opt: lr: was [0.05], is now [0.01]": lambda: simple(Run(lr=0.01)),
    "train's data": lambda: simple(Run(), rows=Rows(label=1)),
    "parts: was [model, opt, train], is now [long, model, opt, short]": lambda: zipped(Run(), "run"),
}


@pytest.mark.parametrize("message", CHANGES)
def test_another_experiment_is_refused_in_the_place_of_an_unfinished_one(message):
    killed(simple, at=3)
    child = Child(CHANGES[message])
    assert child.wait() == 1 and message in child.value and "another folder or resume=False" in child.value


def test_another_loss_in_the_loop_trains_afresh_after_a_finished_run():
    def trained_with(scale, criterion):
        run = Run()
        dl = run.loader()
        with run.checkpointer("run", 1000, {"train": dl}) as saver:
            for _ in saver.epochs(1):
                for x, y in dl:
                    (scale * criterion(run.model(x), y) + run.loss(x, y)).backward()
                    saver.step()
        return run.trained

    experiments = [(1, nn.HuberLoss()), (1, nn.HuberLoss()), (2, nn.HuberLoss()), (1, nn.HuberLoss(delta=0.5))]
    assert [in_child(trained_with, *experiment) for experiment in experiments] == [6, 0, 6, 6]


def test_a_damaged_checkpoint_gives_way_to_the_one_before():
    killed(simple, at=5)
    newest = sorted(Path("run").glob("*/model.pth"))[-1]
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 1
    newest.write_bytes(content)

    def loop(run, folder):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            simple(run, folder)

    assert_goes_on(loop, after=4)


def test_nan_weights_are_not_saved_and_a_second_run_is_locked_out():
    run = Run()
    with pytest.warns(UserWarning, match="NaN"), run.checkpointer("run", parts={}) as saver:
        saver.step()
        child = Child(simple, Run())
        run.model[0].bias.data[0] = torch.nan
        saver.step()
        assert child.wait() == 1 and "run" in child.value and "OtherRunError" not in child.value
    assert not torch.load(saver.last_saved_path)["model"]["0.bias"].isnan().any()


def hidden(run, folder="run", scale="1", **options):
    """Its setting is in the environment, where only the repeated steps can see it."""
    os.environ["SCALE"], dl = scale, run.loader()
    with run.checkpointer(folder, 4, {"train": dl}, **options) as saver:
        schedule = lr_scheduler.ExponentialLR(run.opt, 0.9)
        for _ in saver.epochs(3):
            for x, y in dl:
                run.train(x * float(os.getenv("SCALE")), y)
                schedule.step()
                saver.step()
    return run.outcome()


def test_a_run_that_does_not_repeat_its_steps_is_refused_until_changes_are_allowed():
    def refused():
        run = Run()
        before = run.outcome()[0]
        with pytest.raises(
            ValueError, match=r"(?s)the (gradient|update) at step 9 was.*allow_changes=True.*another folder"
        ):
            hidden(run, scale="1.1")
        return run.outcome()[0] == before

    killed(hidden, at=10)
    assert in_child(refused) and in_child(hidden, Run(), scale="1.1", allow_changes=True)[-1] == 10


def test_a_run_that_this_process_interrupted_trains_afresh_after_a_change():
    def cell_run_twice():
        with pytest.raises(KeyboardInterrupt):
            hidden(Run(at=8, number=signal.SIGINT))
        return hidden(Run(), scale="1.1")[:2]

    assert in_child(cell_run_twice) == in_child(lambda: hidden(Run(), "unbroken", "1.1")[:2])


def test_what_the_run_changed_in_a_closure_is_named_and_a_stream_needs_no_length(capfd):
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (Rows(noise=0)[number % 24] for number in count())

    def noting():
        scores = []
        return lambda score: scores.append(score)

    def loop(run, folder):
        dl, note = SafeDataLoader(Endless(), 4), noting()
        with run.checkpointer(folder, parts={"train": dl}) as saver:
            for _, (x, y) in zip(saver.range(18), dl, strict=False):
                note(run.train(x, y))
                saver.step()

    killed(loop, at=7)
    assert_goes_on(loop, after=7)
    assert "which the run had changed: <lambda>.scores." in capfd.readouterr().out


class Unsavable(Meter):
    total = object()


@pytest.mark.parametrize(
    "parts, message",
    [
        ({"best": 0.5}, "no state_dict"),
        ({"meter": Unsavable()}, "'meter'.* cannot be saved"),
        ([nn.Linear(1, 1)], "maps names"),
    ],
)
def test_bad_parts_are_refused_at_the_start(parts, message):
    with pytest.raises(TypeError, match=message), Checkpointer("run", parts):
        pytest.fail("It trained.")


def test_it_works_only_inside_its_block():
    with pytest.raises(RuntimeError, match="inside its block"):
        Checkpointer("run", {"meter": Meter()}).step()


def ddp_rank(rank, group, folder, at):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{Path(group).absolute()}", rank=rank, world_size=2)
    run = Run(at=at if rank == 1 else None, number=signal.SIGTERM, seed=rank)
    run.model = nn.parallel.DistributedDataParallel(run.model, broadcast_buffers=False)
    dl = run.loader(Rows(48), shuffle=False, sampler=DistributedSampler(range(48)))
    with run.checkpointer(folder, 1000, {"train": dl}) as saver:
        for epoch in saver.epochs(3):
            dl.sampler.set_epoch(epoch)
            for x, y in dl:
                run.train(x, y)
                saver.step()
    return run.outcome()


def test_ranks_stop_and_resume_together():
    def launch(group, folder, at=None):
        ranks = [Child(ddp_rank, rank, group, folder, at) for rank in range(2)]
        return [(child.wait(), child.value) for child in ranks]

    assert [code for code, _ in launch("first", "run", at=7)] == [-signal.SIGTERM] * 2
    assert len(list(Path("run").glob("*/model.pth"))) == 1
    for (code, resumed), (_, unbroken) in zip(launch("second", "run"), launch("third", "unbroken"), strict=True):
        assert code == 0, resumed
        assert resumed[:2] == unbroken[:2] and (resumed[2], unbroken[2]) == (10, 18)


@pytest.mark.slow
def test_it_imports_neither_fastai_nor_pandas():
    code = """
import sys, torch
from fastai_memsafe import Checkpointer
dl = torch.utils.data.DataLoader(range(4))
with Checkpointer("plain", {"model": torch.nn.Linear(1, 1), "train": dl}) as checkpointer:
    for _ in checkpointer.enumerate(dl):
        checkpointer.step()
assert "pandas" not in sys.modules
from fastai_memsafe import RAMMonitor
with Checkpointer("run", {"model": torch.nn.Linear(1, 1)}, ram=RAMMonitor()) as checkpointer:
    checkpointer.step()
assert checkpointer.last_saved_path.exists() and "fastai" not in sys.modules
"""
    root = str(ROOT)
    subprocess.run([sys.executable, "-c", code], check=True, env={**os.environ, "PYTHONPATH": root})
