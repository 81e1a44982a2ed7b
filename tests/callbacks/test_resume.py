"""Each case kills a real process and must end on the bits of an unbroken run."""

import os
import resource
import shutil
import signal
import time
import warnings
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from doodles import draw, image_block, small_cnn, table
from fastai.vision import all as fa
from resuming import Strike, assert_resumes_exactly, finish, learner, outcome, resume, run, saver
from torch.utils.data import BatchSampler, DataLoader, TensorDataset

from fastai_memsafe import PeriodicSaveCallback, RAMLimitError, RAMTrackerCallback, RandomSamplerWithEpochSize, SafeDL


def one_cycle(strike, workers=0, **options):
    learn = learner(workers=workers)
    learn.fit_one_cycle(3, 0.01, cbs=[saver(**options), strike])
    return outcome(learn)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "at", "steps"),
    [
        (("after_step", 4), (0, 2), 16),
        (("before_validate", 1), (1, 0), 12),
        (("after_epoch", 2), (2, 0), 6),
        (("after_fit", 1), None, 0),
    ],
    ids=str,
)
def test_a_kill_at_any_moment(moment, at, steps):
    assert_resumes_exactly(one_cycle, Strike(*moment), at=at, steps=steps, same_as="one cycle")


@pytest.mark.slow
def test_several_kills_and_another_worker_count(capfd):
    assert_resumes_exactly(
        one_cycle,
        Strike("after_step", 9),
        Strike("after_step", 3),
        at=(1, 4),
        steps=8,
        again={"workers": 2},
        same_as="one cycle",
    )
    output = capfd.readouterr().out
    assert "starting afresh" in output and "Resuming at epoch 1, batch 2," in output
    last_resume = output.split("Resuming at epoch 1, batch 4,")[1].split("Nothing to resume")[0]
    assert [line.split()[0] for line in last_resume.replace("\r", "\n").splitlines() if line[:1].isdigit()] == list(
        "012"
    )


@pytest.mark.slow
def test_saves_by_epoch():
    assert_resumes_exactly(
        partial(one_cycle, every_batches=None, every_epochs=1),
        Strike("after_step", 15),
        at=(2, 0),
        steps=6,
        same_as="one cycle",
    )


FITS = {
    "fit": lambda learn, cbs: learn.fit(3, 0.01, cbs=cbs()),
    "flat_cos": lambda learn, cbs: learn.fit_flat_cos(3, 0.01, cbs=cbs()),
    "sgdr": lambda learn, cbs: learn.fit_sgdr(2, 1, 0.01, cbs=cbs()),
    "fine_tune": lambda learn, cbs: learn.fine_tune(2, cbs=cbs()),
    "the same fit three times": lambda learn, cbs: [learn.fit(1, cbs=cbs()) for _ in range(3)],
    "on the learner": lambda learn, cbs: (learn.add_cbs(cbs()).fit(1), learn.validate(), learn.freeze(), learn.fit(2)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FITS)
def test_every_kind_of_fit(name):
    def script(strike):
        FITS[name](learn := learner(), lambda: [saver(), strike])
        return outcome(learn)

    epoch = 1 if name in ("fit", "flat_cos", "sgdr") else 0  # The others are in their second fit.
    assert_resumes_exactly(script, Strike("after_step", 4), Strike("after_step", 8), at=(epoch, 2), steps=10)


class Averaging(fa.Callback):
    def before_fit(self):
        self.recent, self.epochs_seen = deque(maxlen=3), np.zeros(1, int)

    def before_epoch(self):
        self.epochs_seen += 1

    def after_loss(self):
        self.recent.append(np.float32(self.loss.item()))
        self.learn.loss_grad *= float(sum(self.recent) * self.epochs_seen[0])

    def state_dict(self):
        return {"recent": self.recent, "epochs": self.epochs_seen}

    def load_state_dict(self, state):
        self.recent, self.epochs_seen = state["recent"], state["epochs"]


class CpuMixedPrecision(fa.MixedPrecision):
    """fastai's callback does nothing without CUDA. This one has a live scaler and bfloat16 on the CPU."""

    def before_fit(self):
        super().before_fit()
        self.autocast, self.learn.scaler = torch.autocast("cpu"), torch.amp.GradScaler("cpu", growth_interval=3)


EXTRAS = {
    "transforms": lambda: {
        "block": {"item_tfms": fa.RandomResizedCrop(8), "batch_tfms": [fa.Rotate(), fa.Normalize()]}
    },
    "mixup": lambda: {"cbs": fa.MixUp()},
    "accumulation": lambda: {"cbs": fa.GradientAccumulation(40)},
    "mixed precision": lambda: {"cbs": CpuMixedPrecision()},
    "torch optimizer": lambda: {"opt_func": partial(fa.OptimWrapper, opt=torch.optim.AdamW)},
    "ranger": lambda: {"opt_func": fa.ranger},
    "own callback": lambda: {"cbs": Averaging()},
    "trackers": lambda: {
        "cbs": [
            fa.ReduceLROnPlateau(min_delta=9, patience=1),
            fa.EarlyStoppingCallback(min_delta=9, patience=3),
            fa.SaveModelCallback(min_delta=0.01),
        ]
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXTRAS)
def test_everything_that_has_state(name):
    def script(strike):
        learn = learner(**EXTRAS[name]())
        learn.recorder.train_metrics = name == "accumulation"
        learn.fit(6 if name == "trackers" else 3, 0.01, cbs=[saver(), strike])
        return outcome(learn)

    kills = Strike("before_backward", 9), Strike("before_backward", 8)
    resumed = assert_resumes_exactly(script, *kills, at=(2, 2), steps=10 if name == "trackers" else 4)
    assert len(resumed["values"]) == (4 if name == "trackers" else 3)


@pytest.mark.slow
@pytest.mark.parametrize("append", [False, True])
def test_the_csv_log_keeps_its_rows(append):
    def script(strike):
        learn = learner(cbs=fa.CSVLogger(append=append))
        learn.fine_tune(3, cbs=[saver(every_batches=5), strike])
        return pd.read_csv("history.csv", dtype=str).drop(columns="time").to_numpy().tolist()

    assert len(assert_resumes_exactly(script, Strike("after_step", 20), at=(1, 4), steps=8)) == (5 if append else 3)


@pytest.mark.slow
@pytest.mark.parametrize("splitter", [None, fa.RandomSplitter()], ids=["safe", "fastai"])
def test_an_unseeded_script_gets_its_split_and_order_back(splitter):
    def script(strike, is_same_draw=True):
        warnings.simplefilter("error", UserWarning)
        learn = learner(2**40 if is_same_draw else None, block={"splitter": splitter, "batch_tfms": fa.Normalize()})
        learn.fine_tune(2, cbs=[saver(keep=1), strike])
        return outcome(learn), list(learn.dls.valid.items.index)

    assert_resumes_exactly(script, Strike("after_step", 11), at=(0, 4), steps=8, again={"is_same_draw": False})


class Forget(Strike):
    def __init__(self, loaded):
        self.loaded = loaded

    def __call__(self, event_name):
        if event_name == "before_epoch":
            self.loaded.clear()


@pytest.mark.slow
def test_no_skipped_item_is_loaded():
    def script(strike):
        loaded = []
        learn = learner(block={"get_x": lambda row: loaded.append(row.name) or draw(row)})
        learn.fit(3, cbs=[saver(), strike, Forget(loaded)])
        return len(loaded)

    run(script, Strike("after_step", 17))
    assert resume(script, at=(2, 4), steps=2) == 2 * 8 + 24


@pytest.mark.parametrize(
    ("number", "moment", "place"),
    [
        *((name, ("after_backward", 9), "epoch 1, batch 3") for name in ("TERM", "INT", "HUP", "USR1", "USR2", "XCPU")),
        *((name, ("after_pred", 8), "epoch 0, validation") for name in ("TERM", "INT")),
    ],
)
@pytest.mark.slow
def test_a_signal_to_the_group_saves_then_takes_effect(number, moment, place, capfd):
    def script(strike):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        learn = learner(workers=1, cbs=fa.MixUp())
        learn.fit(2, cbs=[saver(every_batches=1000), strike])
        return outcome(learn)

    at, steps = ((1, 0), 6) if "validation" in place else ((1, 3), 3)
    assert_resumes_exactly(
        script, Strike(*moment, getattr(signal, f"SIG{number}"), group=True), at=at, steps=steps, same_as="signalled"
    )
    assert f"Resuming at {place}," in capfd.readouterr().out


@pytest.mark.slow
def test_a_second_ctrl_c_acts_at_once():
    child = run(one_cycle, Strike("after_backward", 3, (signal.SIGINT, signal.SIGINT)), every_batches=1000)
    assert "KeyboardInterrupt" in child.value and not list(Path("run/models/checkpoint").glob("0*"))


@pytest.mark.parametrize("name", ["fit", "fine_tune", "the same fit three times", "two lines"])
@pytest.mark.slow
def test_the_cell_run_again_after_ctrl_c(name):
    def two_lines(learn, cbs):
        learn.fit(1, cbs=cbs())
        learn.fit(1, cbs=cbs())

    def script(strike):
        learn, cell = learner(cbs=fa.MixUp()), FITS.get(name, two_lines)
        try:
            cell(learn, lambda: [saver(), strike])
        except KeyboardInterrupt:
            warnings.simplefilter("error", UserWarning)
            learn.validate(), torch.rand(5), learn.dls.one_batch()
            again = Strike()
            cell(learn, lambda: [saver(), again])
            Path("again").write_text(str(again.trained))
        return outcome(learn)

    assert finish(script, strike=Strike("after_backward", 9, signal.SIGINT)) == finish(script, folder="unbroken")
    expected = {"fit": ((1, 3), 9), "two lines": ((0, 3), 3)}.get(name, ((0, 3), 9))
    assert Path("run/again").read_text() == str(expected)


@pytest.mark.slow
def test_a_finished_fit_loads_and_can_be_trained_further(capfd):
    def script(strike, fits=1):
        learn = learner()
        for _ in range(fits):
            learn.fit(1, cbs=[saver(), strike])
        return outcome(learn)

    first = finish(script)
    assert resume(script, at=None, steps=0) == first
    assert "To train further" in capfd.readouterr().out
    assert resume(script, at=(0, 0), steps=6, fits=2) == finish(script, fits=2, folder="unbroken") != first


@pytest.mark.slow
def test_kaggle_versions_hand_over_through_read_only_folders():
    class LateInTheDay(Strike):
        __call__ = fa.Callback.__call__

        def after_step(self):
            if self.n_epoch == 2 and self.train_iter == 7:
                self.periodic_save._saver.timer.deadline = 0

    def script(strike, resume=True, late=()):
        learn, callback = learner(cbs=fa.SaveModelCallback()), saver(resume=resume, stop_after_minutes=600)
        learn.fine_tune(2, cbs=[callback, strike, *late])
        learn.fit(1, cbs=(later := saver(resume=resume)))
        return callback.stopped, later.stopped, outcome(learn)

    assert finish(script, late=[LateInTheDay()], folder="v1")[:2] == ("stop_after_minutes",) * 2
    files = {path: path.read_bytes() for path in Path("v1").rglob("*") if path.is_file()}
    unbroken = finish(script, folder="unbroken")
    assert resume(partial(script, resume="../v1"), at=(1, 2), steps=4, folder="v2") == unbroken
    assert files == {path: path.read_bytes() for path in Path("v1").rglob("*") if path.is_file()}
    saved = sorted(Path("v2").rglob("model.pth"))
    assert finish(script, resume="../v1", folder="v2") == unbroken and saved == sorted(Path("v2").rglob("model.pth"))
    shutil.rmtree("v1")
    assert resume(partial(script, resume="../v2/models/checkpoint"), at=None, steps=0, folder="v3") == unbroken


@pytest.mark.slow
def test_time_counts_from_the_start_of_the_process():
    def script(strike):
        learn = learner()
        time.sleep(0.7)
        learn.fine_tune(1, cbs=(callback := saver(stop_after_minutes=0.01)))
        return callback.stopped, len(learn.recorder.losses)

    assert finish(script) == ("stop_after_minutes", 0)


class QuietSaver(PeriodicSaveCallback):
    pass


@pytest.mark.parametrize("kind", [PeriodicSaveCallback, QuietSaver])
@pytest.mark.slow
def test_the_ram_guard_leaves_a_resumable_checkpoint(kind):
    def script(strike, limit=None):
        learn = learner()
        learn.fit(2, cbs=[kind(resume=True), RAMTrackerCallback(limit=limit), strike])
        return outcome(learn)

    assert RAMLimitError.__name__ in run(script, limit="1MB").value
    assert list(Path("run/models/checkpoint").glob("0*"))
    assert resume(script, at=(0, 1), steps=11) == finish(script, folder="unbroken")


@pytest.mark.slow
def test_a_learner_that_overrides_call():
    class Traced(fa.Learner):
        def __call__(self, event_name):
            super().__call__(event_name)

    def script(strike):
        learn = learner()
        learn.__class__ = Traced
        learn.fit(2, cbs=[saver(), strike])
        return outcome(learn)

    assert_resumes_exactly(script, Strike("after_step", 9), at=(1, 2), steps=4)


@pytest.mark.parametrize(
    ("every", "at", "steps"), [({"every_epochs": 1}, (1, 0), 10), ({"every_batches": 4}, (1, 2), 8)]
)
@pytest.mark.slow
def test_a_loader_with_one_more_key_in_its_state(every, at, steps):
    class Marked(SafeDL):
        mark = None

        def state_dict(self):
            return {**super().state_dict(), "offset": "mine"}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.mark = state["offset"]

    def script(strike):
        fa.set_seed(0)
        rows = [(x, 2 * x) for x in torch.rand(100, 1)]
        dls = fa.DataLoaders(Marked(rows, 10, True, 0), Marked(rows, 50, False, 0))
        learn = fa.Learner(dls, torch.nn.Linear(1, 1), torch.nn.MSELoss())
        learn.fit(2, cbs=[PeriodicSaveCallback(resume=True, **every), strike])
        assert dls.train.mark == (None if strike.trained[1] == 20 else "mine")
        return outcome(learn)

    assert_resumes_exactly(script, Strike("after_step", 14), at=at, steps=steps)


@pytest.mark.slow
def test_a_kill_inside_a_save():
    def script(strike, dies_at=None):
        save, calls = torch.save, []

        def torn_save(value, file):
            calls.append(file)
            if len(calls) != dies_at:
                save(value, file)
            else:
                file.write(bytes(2**16))
                os.kill(os.getpid(), signal.SIGKILL)

        torch.save = torn_save
        return one_cycle(strike, keep=1)

    assert run(script, dies_at=5).code == run(script, dies_at=4).code == -signal.SIGKILL
    assert_resumes_exactly(script, at=(1, 0), steps=12, same_as="one cycle")
    assert len([path for path in Path("run/models/checkpoint").iterdir() if path.is_dir()]) == 1


@pytest.mark.parametrize("file", ["model.pth", "state.pt", "checkpoint.json"])
@pytest.mark.slow
def test_a_corrupt_checkpoint_falls_back(file, capfd):
    def script(strike):
        warnings.showwarning = lambda message, *_: print(message)
        return one_cycle(strike)

    def flip_bytes():
        path = sorted(Path("run").rglob(file))[-1]
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    assert_resumes_exactly(
        script, Strike("after_step", 11), at=(1, 2), steps=10, between=flip_bytes, same_as="one cycle"
    )
    output = capfd.readouterr().out
    assert "is corrupt" in output and "Resuming at epoch 1, batch 2," in output


def stock_script(strike, kind, seed=0):
    fa.set_seed(seed)
    if kind == "fastai":
        dls = image_block(splitter=fa.RandomSplitter()).dataloaders(table(), bs=16, num_workers=1)
    else:
        rows = TensorDataset(torch.rand(96, 1, 8, 8), torch.arange(96) % 4)
        batches = BatchSampler(RandomSamplerWithEpochSize(rows, 48), 8, True)
        loaders = DataLoader(rows, batch_sampler=batches, num_workers=1), DataLoader(rows, 48)
        dls = fa.DataLoaders(*loaders)
    model = small_cnn()
    learn = fa.Learner(dls, model, fa.CrossEntropyLossFlat())
    warnings.simplefilter("error", UserWarning)
    learn.fit_one_cycle(3, cbs=[saver(every_batches=1000), strike])
    return outcome(learn)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fastai", "torch"])
def test_stock_loaders_with_workers_resume_exactly(kind):
    script = partial(stock_script, kind=kind)
    assert run(script, Strike("after_backward", 9, signal.SIGTERM, group=True)).code == -signal.SIGTERM
    assert resume(script, at=(1, 3), steps=9) == finish(script, folder="unbroken")


@pytest.mark.slow
def test_stock_loaders_with_another_split_are_refused():
    run(stock_script, Strike("after_backward", 9, signal.SIGTERM), kind="fastai")
    assert "RandomSplitter(seed=42)" in run(stock_script, kind="fastai", seed=1).value
