"""What is saved, what is kept, and what is refused."""

import json
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from doodles import describe, small_cnn, table
from fastai.vision import all as fa
from processes import Child, in_child, wait_until
from resuming import Crash, Strike, crash_elsewhere, learner, run, saver

from fastai_memsafe import PeriodicSaveCallback, RAMTrackerCallback, SafeDL, SafeRandomSplitter, postmortem


def saved(home="models/checkpoint"):
    abouts = (json.loads(path.read_text()) for path in sorted(Path(home).glob("*/checkpoint.json")))
    return [(about["position"]["epoch"], about["position"]["batch"]) for about in abouts]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"every_batches": 4, "keep": 9}, [(0, 4), (1, 2), (1, 6), (2, 4), (3, 0)]),
        ({"every_batches": 4, "keep": 3}, [(1, 6), (2, 4), (3, 0)]),
        ({"every_batches": 4}, [(3, 0)]),
        ({"every_epochs": 2, "keep": 3}, [(2, 0), (3, 0)]),
        ({}, [(3, 0)]),
    ],
)
@pytest.mark.slow
def test_intervals_and_rotation(options, expected):
    learner().fit(3, cbs=PeriodicSaveCallback(**options))
    assert saved() == expected


@pytest.mark.slow
def test_saves_by_the_clock():
    learner().fit(1, cbs=PeriodicSaveCallback(every_minutes=1e-9, keep=99))
    assert saved()[:6] == [(0, batch) for batch in range(1, 7)]


def test_the_weights_are_a_stock_file():
    learn, callback = learner(), saver()
    learn.fit_one_cycle(1, cbs=callback)
    assert callback.stopped is None
    for path in callback.last_saved_path.parent.glob("*.pt*"):
        assert torch.load(path, weights_only=True)
    other = learner(seed=1)
    other.create_opt()
    fa.load_model(callback.last_saved_path, other.model, other.opt)
    assert describe(dict(other.model.state_dict())) == describe(dict(learn.model.state_dict()))
    other.fit(1)
    assert other.opt.state[next(other.model.parameters())]["step"] == 12


def test_it_stands_down_outside_training_and_exports():
    learn = learner(cbs=saver(every_batches=1))
    learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
    learn.validate(), learn.get_preds(), learn.tta(n=1)
    assert not Path("models/checkpoint").exists()
    learn.fit(1, cbs=fa.FetchPredsCallback())
    learn.export()
    with pytest.warns(UserWarning, match="pickle"):
        assert fa.load_learner("export.pkl").predict(table().iloc[0])[0] in learn.dls.vocab


def test_nan_weights_never_replace_a_good_checkpoint():
    class Diverge(fa.Callback):
        def after_step(self):
            if self.train_iter == 3:
                next(self.model.parameters()).data.fill_(float("nan"))

    with pytest.warns(UserWarning, match="NaN"):
        learner().fit(2, cbs=[saver(keep=1), Diverge()])
    assert saved() == [(0, 2)]


@pytest.mark.slow
def test_a_full_disk_warns_in_mid_run_and_raises_at_the_end():
    class FillDisk(fa.Callback):
        def after_step(self):
            if self.train_iter == 2:
                resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    def script():
        learn = learner()
        with (
            pytest.warns(UserWarning, match="could not be saved.*File too large"),
            pytest.raises(RuntimeError, match=r"has finished, but could not be saved.*still has its weights"),
            learn.no_bar(),
            learn.no_logging(),
        ):
            learn.fit(1, cbs=[saver(keep=1, resume=False), FillDisk()])
        return len(learn.recorder.losses)

    assert in_child(script) == 6
    assert sorted(name[:6] for name in os.listdir("models/checkpoint")) == [".lock", ".note-", "000001"]
    assert torch.load("models/checkpoint/000001/model.pth", weights_only=True)["model"]


def test_a_state_that_cannot_be_saved_is_named():
    class Odd(fa.Callback):
        def state_dict(self):
            return {"thing": object()}

        def load_state_dict(self, state): ...

    with pytest.raises(TypeError, match=r"does not start.*Odd.*thing: an object cannot go"):
        learner().fit(1, cbs=[saver(), Odd(), watch := Crash()])
    assert not watch.batches


def test_a_new_run_leaves_earlier_checkpoints_alone():
    learner().fit(1, cbs=saver())
    before = {path: path.read_bytes() for path in Path("models").rglob("*.p*")}
    learner(seed=1).fit(1, cbs=saver(resume=False, keep=1))
    assert all(path.read_bytes() == content for path, content in before.items()) and len(saved()) == 2


@pytest.mark.slow
def test_two_live_runs_cannot_share_a_name():
    class Linger(fa.Callback):
        def after_batch(self):
            Path("training").touch()
            time.sleep(60)

    first = Child(lambda: learner().fit(1, cbs=[saver(), Linger()]))
    wait_until(Path("training").exists)
    with pytest.raises(RuntimeError, match="Another live run"):
        learner().fit(1, cbs=saver())
    os.kill(first.pid, signal.SIGKILL)
    first.wait()
    learner().fit(1, cbs=saver())
    assert saved()[-1] == (1, 0)


@pytest.fixture(scope="module")
def killed_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    run(lambda strike: learner().fit_one_cycle(2, 0.01, cbs=[saver(), strike]), Strike("after_step", 5), folder=folder)
    return folder / "models"


def other_model():
    learn = learner()
    learn.model = small_cnn(5)
    return learn


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "epochs", "lr", "message"),
    [
        (other_model, 2, 0.01, "model: size: was parameters 628, is now parameters 773"),
        (lambda: learner(rows=table(125)), 2, 0.01, "data: was rows 120, is now rows 125"),
        (lambda: learner(rows=table().assign(score=1)), 2, 0.01, "data: column 'score': changed"),
        (lambda: learner(block={"splitter": SafeRandomSplitter(seed=5)}), 2, 0.01, "validation rows: changed"),
        (
            lambda: learner(loss_func=fa.FocalLossFlat()),
            2,
            0.01,
            "loss: was CrossEntropyLossFlat, is now FocalLossFlat",
        ),
        (lambda: learner(block={"get_y": fa.ColReader("is_valid")}), 2, 0.01, "columns read: was"),
        (lambda: learner(bs=4), 2, 0.01, "batch size: was 8, is now 4"),
        (learner, 3, 0.01, "epochs: was 2, is now 3"),
        (learner, 2, 0.02, r"peaking at \[0.01.*peaking at \[0.02"),
    ],
)
def test_another_unfinished_run_is_refused(killed_run, build, epochs, lr, message):
    shutil.copytree(killed_run, "models")
    with pytest.raises(ValueError, match=f"(?s){message}.*allow_changes=True.*another fname"):
        build().fit_one_cycle(epochs, lr, cbs=saver())
    assert saved() == [(0, 2), (0, 4)]


def test_a_newer_format_is_refused():
    learner().fit(1, cbs=saver(keep=1))
    (about,) = Path("models").rglob("checkpoint.json")
    about.write_text('{"version": 4}')
    with pytest.raises(ValueError, match=r"version 4.*Upgrade"):
        learner().fit(1, cbs=saver())


@pytest.mark.parametrize("event", ["before_fit", "before_epoch", "after_step", "after_epoch", "after_fit", None])
@pytest.mark.slow
def test_signal_handlers_are_restored(event):
    def fail(callback):
        raise ValueError("broken")

    def script():
        signal.signal(signal.SIGTERM, mine := lambda *_: None)
        learn = learner(cbs=[saver(), fa.Callback(**{event: fail} if event else {})])
        try:
            learn.fit(1)
        except ValueError:
            assert event
        return signal.getsignal(signal.SIGTERM) is mine, signal.getsignal(signal.SIGINT) is signal.default_int_handler

    assert in_child(script) == (True, True)


@pytest.mark.slow
def test_an_earlier_handler_that_goes_on_lets_training_finish():
    def script():
        calls, learn = [], learner()
        signal.signal(signal.SIGTERM, lambda *_: calls.append(saved()))
        learn.fit(1, cbs=[saver(every_batches=99), Strike("after_backward", 3, signal.SIGTERM)])
        return calls, len(learn.recorder.losses)

    assert in_child(script) == ([[(0, 3)]], 6)


@pytest.mark.parametrize(
    "argument", [{"every_batches": 0}, {"every_minutes": -1}, {"keep": 0}, {"resume": 1}, {"fname": ""}]
)
def test_bad_arguments_are_refused_at_once(argument):
    with pytest.raises((TypeError, ValueError), match=next(iter(argument))):
        PeriodicSaveCallback(**argument)


def weights(learn):
    return describe(dict(learn.model.state_dict()))


@pytest.mark.slow
def test_no_callback_undoes_the_weights_of_a_finished_fit():
    def script():
        learn, watch = learner(), Crash()
        wipe = fa.Callback(after_fit=lambda _: watch.batches or next(learn.model.parameters()).data.zero_())
        learn.fit(1, cbs=[saver(), wipe, watch])
        return weights(learn), watch.trained

    first, _ = in_child(script)
    assert in_child(script) == (first, (None, 0))


class Arrays(torch.utils.data.Dataset):
    def __init__(self, start):
        self.x = torch.arange(start, start + 8.0)[:, None]

    def __len__(self):
        return 8

    def __getitem__(self, i):
        return self.x[i], self.x[i]


def fold(train, valid):
    dls = fa.DataLoaders(SafeDL(Arrays(train), 2, num_workers=0), SafeDL(Arrays(valid), 2, num_workers=0))
    return fa.Learner(dls, torch.nn.Sequential(torch.nn.LazyLinear(1)), torch.nn.MSELoss())


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "name"), [((1, 8), "data"), ((0, 9), "validation rows")])
def test_another_fold_of_your_own_dataset_is_told_apart(rows, name):
    crash_elsewhere(lambda watch: fold(0, 8).fit(2, cbs=[saver(), watch]), 5)
    with pytest.raises(ValueError, match=f"{name}: .*changed"):
        fold(*rows).fit(2, cbs=saver())
    fold(*rows).fit(2, cbs=(late := saver(stop_after_minutes=1e-9)))
    assert late.stopped == "stop_after_minutes"
    fold(0, 8).fit(2, cbs=[saver(), watch := Crash()])
    assert watch.trained == ((1, 0), 4)


@pytest.mark.slow
def test_a_run_with_other_fits_before_it_is_refused_until_it_is_named():
    def two_fits(watch):
        learn = learner()
        learn.fit(1, cbs=saver(fname="warm", resume=False))
        learn.fit(2, cbs=[saver(), watch])

    crash_elsewhere(two_fits, 9)
    with pytest.raises(ValueError, match=r"other fits came before.*resume='models/checkpoint/000004'"):
        learner().fit(2, cbs=saver())
    with pytest.raises(InterruptedError):
        learner().fit(2, cbs=[saver(resume=False), Crash(3)])
    learner().fit(2, cbs=[saver(resume="models/checkpoint/000004"), watch := Crash()])
    assert watch.trained == ((1, 2), 4)


@pytest.mark.slow
def test_a_new_fit_after_an_interruption_is_not_taken_for_an_old_one():
    learn = learner()
    learn.fit(1, cbs=saver())
    with pytest.raises(InterruptedError):
        learn.fit(2, cbs=[saver(fname="long"), Crash(9)])
    learn.fit(1, cbs=saver())
    assert learn.opt.state[next(learn.model.parameters())]["step"] == 6 + 9 + 6


def test_after_a_timed_stop_later_fits_do_nothing_and_the_logs_say_so():
    learn = learner(cbs=[fa.CSVLogger(), RAMTrackerCallback()])
    late = fa.Callback(after_epoch=lambda callback: setattr(callback.periodic_save._saver.timer, "deadline", 0))
    learn.fit(3, cbs=[saver(stop_after_minutes=600), late])
    assert "stopped early by stop_after_minutes" in str(postmortem("ram.csv"))
    stopped = weights(learn)
    learn.fit(3, cbs=saver())
    learn.fit(1, cbs=saver(resume=False))
    assert weights(learn) == stopped and len(Path("history.csv").read_text().splitlines()) == 2


def test_a_failure_in_after_fit_keeps_the_last_epoch_and_frees_the_name():
    with pytest.raises(ZeroDivisionError):
        learner().fit(1, cbs=[PeriodicSaveCallback(every_epochs=1), fa.Callback(after_fit=lambda _: 1 / 0)])
    assert saved() == [(1, 0)]
    in_child(lambda: learner().fit(1, cbs=saver(resume=False)))
