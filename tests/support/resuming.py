"""The one way resume is tested: kill a real process, run its script again, and compare with an unbroken run."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from doodles import describe, image_block, small_cnn, table
from fastai.vision.all import Callback, Learner, accuracy, params, set_seed
from processes import Child, in_child

from fastai_memsafe import Checkpointer, PeriodicSaveCallback, safe_dataloaders
from fastai_memsafe.core.checkpoint.saver import Phase


class Strike(Callback):
    """Signals its own process (or group) at the `count`-th `event` of the process, and notes each batch trained."""

    def __init__(self, event=None, count=0, number=signal.SIGKILL, group=False):
        self.plan, self.seen, self.batches, self.checked = (event, count, number, group), 0, [], 0

    def identity(self):
        return {}

    @property
    def trained(self):
        """The epoch and number of the first batch that was trained, and how many were."""
        return self.batches[0] if self.batches else None, len(self.batches)

    @property
    def is_checking(self):
        """Whether the last steps of a finished fit are being repeated. Those are counted apart, in `checked`."""
        savers = [cb._saver for cb in self.learn.cbs if isinstance(cb, PeriodicSaveCallback)]
        return any(one is not None and one.phase is Phase.CHECKING for one in savers)

    def __call__(self, event_name):
        if self.is_checking:
            self.checked += event_name == "before_batch"
            return
        event, count, number, group = self.plan
        if event_name == "before_batch" and self.learn.training:
            self.batches.append((self.learn.epoch, self.learn.iter))
        self.seen += event_name == event
        if event_name == event and self.seen == count:
            for each in number if isinstance(number, tuple) else [number]:
                (os.killpg if group else os.kill)(os.getpid(), each)


class Crash(Strike):
    """Raises in the training step after `steps` of them. With None it only takes notes."""

    def __init__(self, steps=None):
        super().__init__()
        self.steps = steps

    def __call__(self, event_name):
        is_step = event_name == "before_batch" and self.learn.training and not self.is_checking
        if is_step and len(self.batches) == self.steps:
            raise InterruptedError("crashed")
        super().__call__(event_name)


class At(Crash):
    """Calls `action` after the training step `step`, and is no part of the experiment."""

    def __init__(self, step, action):
        super().__init__()
        self.step_and_action = step, action

    def __call__(self, event_name):
        if event_name == "after_step" and self.learn.train_iter + 1 == self.step_and_action[0]:
            self.step_and_action[1]()


def unseed():
    """As in a new process without `set_seed`. A forked child would otherwise share its parent's state."""
    set_seed(int.from_bytes(os.urandom(4), "big"))
    torch.manual_seed(2**40 + int.from_bytes(os.urandom(7), "big"))


def learner(seed=0, workers=0, block=None, rows=None, bs=8, **kwargs):
    """Has 6 training batches and 3 validation batches in an epoch, with dropout and BatchNorm."""
    if seed is None:
        unseed()
    else:
        set_seed(seed)
    dblock = image_block(**block or {})
    dls = safe_dataloaders(dblock, table() if rows is None else rows, bs=bs, epoch_size=48, num_workers=workers)
    settings = {"metrics": accuracy, "splitter": lambda model: [params(part) for part in model], **kwargs}
    return Learner(dls, small_cnn(), **settings)


def saver(**kwargs):
    return PeriodicSaveCallback(**{"every_batches": 2, "resume": True, **kwargs})


def outcome(learn):
    recorder = learn.recorder
    return {
        "weights": describe(dict(learn.model.state_dict())),
        "losses": [float(loss) for loss in recorder.losses],
        "lrs": list(map(float, recorder.lrs)),
        "values": [list(row)[:3] for row in recorder.values],
        "next random number": torch.rand(1).item(),
    }


@contextmanager
def working_in(folder):
    before = Path.cwd()
    Path(folder).mkdir(exist_ok=True)
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def run(script, strike=None, folder="run", **kwargs):
    """Run `script(strike, **kwargs)` in a new process, in `folder`, and wait for it."""
    with working_in(folder):
        child = Child(script, strike or Strike(), **kwargs)
    child.wait()
    return child


def finish(script, **kwargs):
    child = run(script, **kwargs)
    assert child.code == 0, child.value
    return child.value


def resume(script, at, steps, **kwargs):
    """Finish `script`, which must start with the batch `at`, as (epoch, number), and train `steps` batches."""
    value, trained = finish(lambda strike, **options: (script(strike, **options), strike.trained), **kwargs)
    assert trained == (at, steps), trained
    return value


_unbroken = {}


def assert_resumes_exactly(script, *strikes, at, steps, between=lambda: None, again=None, same_as=None):
    """`script(strike)` trains with `strike` among its callbacks. `again` holds arguments for the last run.

    Tests that give the same name as `same_as` share one unbroken run.
    """
    for strike in strikes:
        child = run(script, strike)
        assert child.code < 0 or "KeyboardInterrupt" in str(child.value), child.value
        between()
    resumed = resume(script, at, steps, **again or {})
    if same_as is None or same_as not in _unbroken:
        _unbroken[same_as] = finish(script, folder="unbroken")
    assert resumed == _unbroken[same_as]
    return resumed


def crash(script, steps, **kwargs):
    """In this process, run `script` until it has trained `steps` batches."""
    with pytest.raises(InterruptedError):
        script(Crash(steps), **kwargs)


def crash_elsewhere(script, steps, **kwargs):
    """The same in another process. A run that this one has interrupted is never refused."""
    in_child(crash, script, steps, **kwargs)


def trained_by(script, **kwargs):
    """In this process: the first batch that `script` trains, and how many."""
    script(watch := Crash(), **kwargs)
    return watch.trained


def loop(folder, model=None, each_step=lambda: None, **options):
    """Gives the step that it began with, the last bias, and the Checkpointer."""
    torch.manual_seed(0)
    model = model or torch.nn.Linear(2, 2)
    opt = torch.optim.Adam([one for one in model.parameters() if one.requires_grad])
    with Checkpointer(folder, {"model": model, "opt": opt}, every_batches=2, **options) as checkpointer:
        first = checkpointer.steps
        while checkpointer.steps < 9:
            if str(checkpointer.steps) == os.getenv("DIES_AT"):  # As a variable, it would be a setting of the run.
                raise InterruptedError
            model(torch.randn(4, 2)).square().mean().backward()
            opt.step(), opt.zero_grad(), each_step()
            checkpointer.step()
    return first, model.bias.tolist(), checkpointer


def interrupted(folder, at, **options):
    with pytest.raises(InterruptedError), patch.dict(os.environ, DIES_AT=str(at)):
        loop(folder, **options)
