"""Damage, a full disk, a deleted folder, stuck or failing workers, and a terminal that goes away."""

import errno
import os
import pty
import shutil
import signal
import time
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from doodles import draw
from fastai.vision import all as fa
from processes import Child, wait_until
from resuming import (
    At,
    Crash,
    Strike,
    crash,
    crash_elsewhere,
    finish,
    learner,
    outcome,
    resume,
    run,
    saver,
    trained_by,
    working_in,
)

from fastai_memsafe import WorkerError
from fastai_memsafe.core.checkpoint import home
from fastai_memsafe.core.checkpoint.folder import list_checkpoints

HOME = Path("models/checkpoint")

pytestmark = pytest.mark.slow


def fit(watch, block=None, workers=0, cbs=(), **options):
    learn = learner(block=block, workers=workers)
    learn.fit(2, cbs=[saver(**options), watch, *cbs])
    return outcome(learn)


def test_no_flipped_bit_in_any_file_goes_unnoticed():
    crash(fit, 3, block={"splitter": fa.RandomSplitter()})
    (checkpoint,) = list_checkpoints(HOME)
    record = checkpoint.folder / "record.json"
    assert checkpoint.record()["steps"] and len(list(checkpoint.folder.glob("rows-*.npy"))) == 2
    record.write_text(record.read_text().replace('"first": 2', '"first": 3'))
    assert checkpoint.record() is None  # It then proves nothing, and refuses nothing.
    for path in set(checkpoint.folder.iterdir()) - {record}:
        content = path.read_bytes()
        places = [*range(1, len(content), len(content) // 40), content.find(b'"version": 3') + 11]
        for place in (place for place in places if content[place : place + 1].strip()):
            path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
            with pytest.warns(UserWarning, match="is corrupt"):
                assert not any(one.is_whole() for one in list_checkpoints(HOME))
        path.write_bytes(content)
    assert list_checkpoints(HOME)[0].is_whole()


@pytest.mark.parametrize("keep", [1, 3])
def test_saving_goes_on_after_the_folder_is_deleted(keep):
    crash(fit, 9, keep=keep, cbs=[At(7, lambda: shutil.rmtree("models"))], block={"splitter": fa.RandomSplitter()})
    assert trained_by(fit, block={"splitter": fa.RandomSplitter()}) == ((1, 2), 4)


def test_a_full_disk_costs_a_fit_its_older_checkpoints_and_never_its_last(monkeypatch):
    def disk_that_holds(count):
        def save(content, file, save=real_save):
            if len(list(HOME.glob("0*/checkpoint.json"))) >= count:
                raise OSError(errno.ENOSPC, "No space left on device")
            save(content, file)

        monkeypatch.setattr(torch, "save", save)

    real_save = torch.save
    with pytest.warns(UserWarning, match="could not be saved") as caught:
        crash(fit, 11, cbs=[At(7, lambda: disk_that_holds(2)), At(9, lambda: disk_that_holds(1))])
    monkeypatch.setattr(torch, "save", real_save)
    assert "batch 4" in str(caught[0].message) and len(list(HOME.glob("0*"))) == 1
    assert trained_by(fit) == ((1, 2), 4)


def test_on_a_full_disk_an_earlier_fit_shrinks_to_its_weights_before_this_one_gives_up_anything(monkeypatch):
    def stages(watch):
        learn = learner()
        learn.fit(1, cbs=saver())
        between = outcome(learn)["weights"]
        learn.fit(2, 0.01, cbs=[saver(), watch])
        return between, outcome(learn)["weights"]

    def put(place, write, usual=home.put):
        there = list_checkpoints(HOME) if place.name == "state.pt" else []
        is_second_fits = place.name == "state.pt" and torch.load(place.parent / "model.pth")["opt"] is not None
        if is_second_fits and sum(bool(one.about["earlier_fits"]) for one in there) == 2 and first_fits_optimizer():
            raise OSError(errno.ENOSPC, "No space left on device")
        return usual(place, write)

    def first_fits_optimizer():
        return next(one for one in list_checkpoints(HOME) if one.is_finished).load("model.pth")["opt"]

    with monkeypatch.context() as patch:
        patch.setattr(home, "put", put)
        crash_elsewhere(stages, 7)
    assert sorted(one.about["steps"] for one in list_checkpoints(HOME) if not one.is_finished) == [2, 4, 6]
    assert first_fits_optimizer() is None and not list(HOME.glob("*/closing.pt"))
    assert resume(stages, at=(1, 0), steps=6, folder=".") == finish(stages, folder="unbroken")


def test_earlier_runs_that_crowd_the_disk_are_warned_of_once(monkeypatch):
    crash(fit, 3)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1000))
    with pytest.warns(UserWarning, match="Earlier runs' checkpoints take") as caught:
        fit(Crash(), resume=False), fit(Crash(), resume=False)
    assert len(caught) == 1


def test_rotation_empties_a_file_before_it_goes_but_not_one_that_is_linked():
    def hold():
        held.append(os.open(HOME / "000001/model.pth", os.O_RDONLY))
        os.link(HOME / "000001/state.pt", "mine.pt")

    held = []
    fit(Crash(), keep=1, cbs=[At(3, hold)])
    size = os.fstat(held[0]).st_size
    os.close(held[0])
    assert size == 0 and torch.load("mine.pt")


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    crash(fit, 5, fname="~/saves/checkpoint")
    assert trained_by(fit, resume="~/saves") == ((0, 4), 8) and not list(Path().rglob("~"))


def test_large_state_outlasts_its_checkpoint_and_keeps_no_file_mapped():
    class PerRow(Crash):
        def state_dict(self):
            return {"losses": vars(self).get("losses", torch.ones(5 * 2**20))}

        def load_state_dict(self, state):
            self.losses = state["losses"]

    def script(strike):
        fit(strike, keep=1, every_batches=5, cbs=[rows := PerRow()])
        return "state.pt (deleted)" in Path("/proc/self/maps").read_text(), int(rows.losses.sum())

    run(script, Strike("after_step", 7))
    assert resume(script, at=(0, 5), steps=7) == (False, 5 * 2**20)


def failing_while(flag, fail):
    def get_x(row):
        if flag.exists():
            fail()
        return draw(row)

    return {"get_x": get_x}


def test_a_signal_saves_while_the_loop_waits_for_a_stuck_worker(tmp_path):
    def hang():
        (tmp_path / "hanging").touch()
        time.sleep(600)

    def script(strike, cbs=()):
        return fit(strike, failing_while(tmp_path / "stuck", hang), workers=1, cbs=cbs, every_batches=99)

    class SecondEpoch(Crash):
        def __call__(self, event_name):
            if event_name == "before_train" and self.learn.epoch == 1:
                (tmp_path / "stuck").touch()

    with working_in("run"):
        child = Child(script, Strike(), [SecondEpoch()])
    wait_until((tmp_path / "hanging").exists)
    os.kill(child.pid, signal.SIGTERM)
    assert child.wait(timeout=60) == -signal.SIGTERM
    (tmp_path / "stuck").unlink()
    assert resume(script, at=(1, 0), steps=6) == finish(script, folder="unbroken")


def test_a_worker_error_is_raised_after_a_save(tmp_path):
    def read(row):
        if (tmp_path / "broken").exists() and row.name == bad_row:
            raise ValueError("not an image")
        return draw(row)

    first = learner()
    bad_row = first.dls.train.items.index[list(first.dls.train.get_idxs())[3 * 8]]
    with pytest.raises(WorkerError, match="not an image"):
        fit(Crash(), {"get_x": read}, every_batches=99, cbs=[At(1, (tmp_path / "broken").touch)])
    (tmp_path / "broken").unlink()
    resumed = fit(watch := Crash(), {"get_x": read})
    assert watch.trained == ((0, 3), 9) and resumed == fit(Crash(), {"get_x": read}, resume=False)


def test_a_closed_terminal_still_gets_its_save():
    def script(strike):
        main, terminal = pty.openpty()
        os.dup2(terminal, 1)

        def hang_up():
            os.close(main)
            os.kill(os.getpid(), signal.SIGHUP)
            os.write(1, b"a progress bar")

        return fit(strike, every_batches=99, cbs=[At(3, hang_up)])

    assert run(script).code == -signal.SIGHUP
    resume(fit, at=(0, 3), steps=9)


def test_a_signal_that_has_a_handler_is_left_to_it():
    def script(strike):
        calls = []
        signal.signal(signal.SIGUSR1, lambda *_: calls.append(len(strike.batches)))
        crash(fit, 5, every_batches=99, cbs=[strike])
        return calls, list(HOME.glob("0*"))

    assert finish(script, strike=Strike("after_step", 3, signal.SIGUSR1)) == ([3], [])
