import os
import random
import threading
import time
import warnings
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from fastai.callback.all import Callback, CancelFitException, CancelValidException, CSVLogger, SaveModelCallback
from fastai.data.core import Datasets
from fastai.learner import Learner, load_learner
from fastai.metrics import mae
from fastai.test_utils import synth_learner
from processes import Child, in_child, wait_until

from benchmarks.support import planted
from benchmarks.support.measure import tree_memory
from benchmarks.support.planted import EachBatch, Rows, Run, filled
from fastai_memsafe import PeriodicSaveCallback, RAMLimitError, RAMTrackerCallback, postmortem
from fastai_memsafe.core.system import limits
from fastai_memsafe.core.system.arguments import MB

pytestmark = pytest.mark.usefixtures("frozen_heap")


def ram_now():
    return tree_memory(os.getpid())["ram"]


def is_tracking():
    return any(thread.name == "memsafe-ram" for thread in threading.enumerate())


def test_the_column_leaves_the_other_metrics_and_monitors_right():
    ram, best = RAMTrackerCallback(), SaveModelCallback(monitor="mae")
    learn = synth_learner(metrics=mae)
    learn.fit(3, cbs=[CSVLogger(), ram, best])
    table = pd.read_csv("history.csv")
    assert list(table) == ["epoch", "train_loss", "valid_loss", "mae", "ram_mb", "time"]
    assert np.allclose(table.iloc[:, 1:-2], [list(row) for row in learn.recorder.values])
    assert learn.final_record[-1] == pytest.approx(table.mae.iloc[-1])
    assert best.best == pytest.approx(table.mae.max()) and table.ram_mb.max() == pytest.approx(ram.peak_mb, abs=5)
    assert set(ram.history.epoch) == {0, 1, 2} and not is_tracking()


def test_a_learner_that_overrides_call_is_sampled_and_stopped():
    class Mine(Learner):
        def __call__(self, event):
            super().__call__(event)

    def learner():
        return Mine(Run(Rows(160), workers=0).loaders(), torch.nn.Linear(8, 1), torch.nn.MSELoss())

    ram = RAMTrackerCallback()
    learner().fit(2, cbs=ram)
    assert ram.history.train_step.max() == 20 and set(ram.history.epoch) == {0, 1}
    with pytest.raises(RAMLimitError):
        learner().fit(1, cbs=RAMTrackerCallback("2MB"))


def test_a_cancelled_validation_keeps_the_column_in_place():
    def cancel(cb):
        raise CancelValidException

    learn = synth_learner(cbs=[RAMTrackerCallback(), type("Skip", (Callback,), {"before_validate": cancel})()])
    learn.fit(1)
    assert learn.recorder.log[2] is None and learn.recorder.log[3] > 10 and len(learn.recorder.values[0]) == 1


def test_it_stands_down_outside_fits_and_lasts_over_several():
    ram = RAMTrackerCallback(limit="2MB")
    learn = synth_learner(cbs=ram)
    learn.lr_find(num_it=5, show_plot=False, suggest_funcs=None)
    learn.get_preds()
    assert len(learn.validate()) == 1 and ram.history.empty and not Path("ram.csv").exists()
    ram = RAMTrackerCallback()
    learn = synth_learner(cbs=ram)
    learn.fine_tune(2)
    assert ram.history.step.max() == 36 and ram.history.seconds.is_monotonic_increasing
    assert pd.read_csv("ram.csv").run.nunique() == 2


def test_validating_and_exporting_in_mid_fit():
    class Busy(Callback):
        order, is_busy = 100, False

        def after_epoch(self):
            if not self.is_busy:
                self.is_busy = True
                assert len(self.learn.validate()) == 1
                torch.save(self.learn.ram_tracker, "callback.pkl", pickle_module=cloudpickle)
                self.is_busy = False

    ram = RAMTrackerCallback()
    numbers = Datasets(list(torch.rand(64, 1)), [[], []], splits=[range(48), range(48, 64)])
    learn = synth_learner(data=numbers.dataloaders(bs=8, num_workers=0), cbs=ram)
    with learn.no_bar(), learn.no_logging():
        learn.fit(2, cbs=Busy())
    assert ram.history.step.max() == 16 and pd.read_csv("ram.csv").run.nunique() == 1 and not is_tracking()
    learn.export()
    assert load_learner("export.pkl").ram_tracker.history.empty and len(ram.history)


@pytest.mark.parametrize("error, outcome", [(KeyError("x"), "KeyError"), (KeyboardInterrupt(), "KeyboardInterrupt")])
def test_a_failed_fit_ends_the_thread_and_the_log(error, outcome):
    def fail(cb):
        raise error

    with pytest.raises(type(error)):
        synth_learner().fit(2, cbs=[RAMTrackerCallback(), EachBatch(fail)])
    assert not is_tracking() and outcome in str(postmortem("ram.csv"))


def test_a_cancelled_fit_is_no_failure():
    def cancel(cb):
        raise CancelFitException

    synth_learner().fit(2, cbs=[RAMTrackerCallback(), EachBatch(cancel)])
    assert not is_tracking() and "finished normally" in str(postmortem("ram.csv"))


def test_no_random_number_is_drawn():
    def train(*cbs):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        learn = Run(Rows(160)).learner()
        learn.fit(2, cbs=list(cbs))
        return learn.model[0].weight.tolist(), random.random(), np.random.rand(), torch.rand(1).item()

    assert train() == train(RAMTrackerCallback())


def pacing(seconds):
    """Makes each batch last `seconds` by the clock, in a child. The sampling thread keeps up, as it would in a sleep.

    A forecast of copied pages needs four exact readings, which are rationed by the time that has passed.
    """
    skipped, monotonic = [0.0], time.monotonic
    time.monotonic = lambda: monotonic() + skipped[0]

    def pause(cb):
        wait_until(lambda: not cb.ram_tracker._tracker._watch._wake.is_set())
        skipped[0] += seconds

    return EachBatch(pause)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: planted.main_leak(lambda cb: filled(6 * 1024), workers=0), "main-leak"),
        (lambda: planted.worker_leak(150, 4800, workers=1), "worker-leak"),
        (lambda: planted.copied_list(200_000, 1500, workers=1), "copy-on-write"),
    ],
)
def test_the_guard_warns_once_then_saves_and_stops_before_the_limit(make, cause):
    def train():
        Path("models").mkdir()
        Path("models/ram_limit.pth").write_text("mine")
        run, seen, comments = make(), [], []
        # Workers raise the level by taking a share of the pages that pytest holds, so find it with workers.
        Run(Rows(160), workers=run.workers, callbacks=[EachBatch(lambda cb: seen.append(ram_now()))]).learner().fit(1)
        limit = max(seen) + 250
        if cause == "copy-on-write":
            run.callbacks.append(pacing(0.2))
        run.callbacks.append(EachBatch(lambda cb: comments.append(cb.progress.pbar.comment)))
        run.callbacks[-1].order = RAMTrackerCallback.order + 0.5  # Before the bar's own callback resets the comment
        learn, ram = run.learner(), RAMTrackerCallback(limit=int(limit * MB))
        with warnings.catch_warnings(record=True) as caught, pytest.raises(RAMLimitError) as raised:
            warnings.simplefilter("always")
            learn.fit(1, cbs=ram)
        learn.load("ram_limit_1")
        assert ram.peak_mb < limit and any("full in" in comment for comment in comments)
        assert sum("reaches the limit" in str(warning.message) for warning in caught) == 1
        return raised.value

    error = in_child(train)
    assert error.report.findings[0].cause == cause and "ram_limit_1.pth" in str(error)
    assert Path("models/ram_limit.pth").read_text() == "mine"
    assert "The guard ended the run" in str(postmortem("ram.csv"))


def test_the_guard_obeys_a_cgroup_and_stop_at_none_only_tracks(tmp_path, monkeypatch):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    (tmp_path / "proc/self/mountinfo").write_text("1 1 0:1 / / rw - cgroup2 cgroup2 rw\n")
    (tmp_path / "memory.max").write_text(str(20 * MB))
    monkeypatch.setattr(limits, "SYSTEM_ROOT", tmp_path)
    with pytest.raises(RAMLimitError, match="set by cgroup v2"):
        synth_learner().fit(1, cbs=RAMTrackerCallback())
    ram = RAMTrackerCallback(stop_at=None)
    synth_learner().fit(1, cbs=ram)
    assert ram.peak_mb > ram.history.limit_mb.max() == 20


@pytest.mark.slow
def test_a_guarded_run_resumes_to_the_same_weights():
    def train(folder, limit):
        random.seed(0), torch.manual_seed(0)
        learn = Run(Rows(160), "safe", workers=0).learner(folder)
        ram = RAMTrackerCallback(limit)
        learn.fit_one_cycle(2, cbs=[ram, PeriodicSaveCallback(resume=True)])
        return learn.model[0].weight.tolist(), ram

    with pytest.raises(RAMLimitError):
        train("stopped", "2MB")
    assert not Path("stopped/models/ram_limit.pth").exists() and not is_tracking()
    weights, ram = train("stopped", None)
    assert weights == train("whole", None)[0] and ram.history.train_step.max() == 19
    assert train("stopped", None)[0] == weights and not is_tracking()  # Nothing is left to do


def among_ranks():
    """What `distrib_ctx` adds to a learner, less the launcher's work."""
    from fastai.distributed import DistributedTrainer

    trainer = DistributedTrainer.__new__(DistributedTrainer)
    trainer.before_fit = trainer.before_train = trainer.before_validate = trainer.after_fit = lambda: None
    return trainer


def test_all_ranks_stop_when_one_is_over(tmp_path):
    def train(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=rank, world_size=2)
        learn = synth_learner()
        learn.add_cb(among_ranks())
        with pytest.raises(RAMLimitError, match="on rank 1") as raised:
            learn.fit(2, cbs=RAMTrackerCallback(limit="2MB" if rank else None))
        return learn.train_iter, str(raised.value)

    first, second = (child.result() for child in [Child(train, 0), Child(train, 1)])
    assert first == second and first[0] == 1 and os.listdir("models") == ["ram_limit.pth"]
    assert [pd.read_csv(name).run.nunique() for name in ("ram.csv", "ram.rank1.csv")] == [1, 1]


@pytest.mark.slow
def test_the_plot_has_both_parts_the_limit_and_the_epochs():
    ax = Run(Rows(160), epochs=3).fit(limit="64GB").plot()
    assert [text.get_text()[:5] for text in ax.get_legend().get_texts()] == ["main", "worke", "limit"]
    assert [label.get_text() for label in ax.child_axes[0].get_xticklabels()] == ["0", "1", "2"]


@pytest.mark.parametrize("stop_at", [0, 95, "0.9", True])
def test_a_bad_stop_at_is_refused(stop_at):
    with pytest.raises(ValueError, match="stop_at"):
        RAMTrackerCallback(stop_at=stop_at)
