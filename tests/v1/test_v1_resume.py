import os
import shutil
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
import v1_doodles
from fastai.callbacks import EarlyStoppingCallback, SaveModelCallback
from fastai.vision import AccumulateScheduler, Callback, DataBunch, LabelSmoothingCrossEntropy, load_learner
from processes import Child, in_child
from v1_doodles import learner, quiet, table

from fastai_memsafe.core.checkpoint.saver import Phase, Saver
from fastai_memsafe.v1 import PeriodicSaveCallback

pytestmark = quiet


@pytest.fixture(autouse=True, scope="module")
def warm_optimizer():
    """torch imports its compiler with the first optimizer, which each child would repeat."""
    torch.optim.Adam([torch.zeros(1)]).zero_grad()


SAVERS = []


@pytest.fixture(autouse=True)
def note_savers(monkeypatch):
    begin = Saver.begin
    monkeypatch.setattr(Saver, "begin", lambda saver: (SAVERS.append(saver), begin(saver)))
    yield
    SAVERS.clear()


class Signal(Callback):
    """Signals this process, or its group, in the training step `step`, or in the validation after it."""

    def __init__(self, step, number=signal.SIGKILL, validating=False, group=False):
        self.when, self.number, self.send = (step, not validating), number, os.killpg if group else os.kill

    def identity(self):
        return {}

    def on_loss_begin(self, iteration, train, **kwargs):
        if (iteration, train) == self.when:
            self.when = None
            self.send(os.getpid(), self.number)


class Steps(Callback):
    count, first = 0, None

    def identity(self):
        return {}

    def on_step_end(self, epoch, num_batch, **kwargs):
        if any(one.phase is Phase.CHECKING for one in SAVERS[-1:]):
            return  # The last steps of a finished fit are repeated.
        self.count += 1
        self.first = self.first or (epoch, num_batch)

    @property
    def trained(self):
        """The epoch and number of the first batch that was trained, and how many were."""
        return self.first, self.count


def last(steps, of=15):
    """What is trained when `steps` are left of a fit with five batches in an epoch."""
    return divmod(of - steps, 5) if steps else None, steps


def outcome(learn):
    record = learn.recorder
    return {
        "weights": {name: value.tolist() for name, value in learn.model.state_dict().items()},
        "optimizer": [{k: v.tolist() for k, v in state.items()} for state in learn.opt.state_dict()["state"].values()],
        "series": [record.lrs, record.moms, record.val_losses, record.nb_batches, list(map(float, record.losses))],
        "metrics": [list(map(float, row)) for row in record.metrics],
        "sampler": learn.data.train_dl.batch_sampler.sampler.state_dict(),
    }


def one_cycle(learn, callbacks):
    learn.fit_one_cycle(3, 0.05, callbacks=callbacks)


def accumulating(learn, callbacks):
    learn.fit_fc(3, 0.05, callbacks=[*callbacks, AccumulateScheduler(learn, n_step=3)])


def tracking(learn, callbacks):
    trackers = [SaveModelCallback(learn), EarlyStoppingCallback(learn, min_delta=9, patience=1)]
    learn.fit(9, 0.05, callbacks=callbacks + trackers)


def half_precision(learn, callbacks):
    one_cycle(learn.to_fp16(max_noskip=3, loss_scale=64), callbacks)


def two_fits(learn, callbacks):
    learn.split([learn.model[3]]).freeze()
    learn.fit_one_cycle(1, 0.05, callbacks=list(callbacks))
    learn.unfreeze()
    learn.fit_one_cycle(2, slice(0.01, 0.05), callbacks=list(callbacks))


def train(path, *others, fit=one_cycle, every=None, **kwargs):
    saving = partial(PeriodicSaveCallback, resume=True, **(every or {"every_batches": 1}))
    learn, steps = learner(path, callback_fns=[saving], **kwargs), Steps()
    fit(learn, [steps, *others])
    return outcome(learn), steps.trained


@pytest.mark.filterwarnings("ignore:For better gradients")
@pytest.mark.parametrize(
    ("kill", "settings", "steps_left"),
    [
        (Signal(7), {}, 8),
        (Signal(7), {"workers": 2}, 8),
        (Signal(8), {"workers": 2, "classic": True}, 7),
        (Signal(10, validating=True), {}, 5),
        (Signal(15, validating=True), {"classic": True}, 0),
        (Signal(8), {"every": {"every_epochs": 1}}, 10),
        (Signal(7), {"fit": accumulating}, 8),
        (Signal(12), {"fit": tracking}, 3),
        (Signal(7), {"fit": half_precision}, 8),
        (Signal(7), {"fit": two_fits}, 3),
    ],
)
def test_a_killed_run_ends_as_an_unbroken_one(kill, settings, steps_left, stock_loading):
    expected, _ = train("unbroken", **settings)
    child = Child(train, "broken", kill, **settings)
    assert child.wait() == -signal.SIGKILL, child.value
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)  # Its orphaned workers
    # Another seed: the shuffle, the statistics and the generators must all come from the checkpoint.
    resumed = train("broken", seed=1, **settings)
    assert resumed == (expected, last(steps_left, of=10 if settings.get("fit") is two_fits else 15))


@pytest.mark.parametrize(
    ("stop", "workers", "code", "steps_left"),
    [
        (Signal(6, signal.SIGTERM), 0, -signal.SIGTERM, 8),
        (Signal(5, signal.SIGINT, validating=True), 0, 1, 10),
        (Signal(6, signal.SIGINT, group=True), 1, 1, 8),
        (Signal(6, signal.SIGTERM, group=True), 2, -signal.SIGTERM, 8),
    ],
)
def test_a_signal_saves_first(stop, workers, code, steps_left):
    settings = {"every": {"every_minutes": 60}, "workers": workers}
    child = Child(train, "broken", stop, **settings)
    assert child.wait() == code and (code < 0 or "KeyboardInterrupt" in child.value), child.value
    assert train("broken", **settings) == (train("unbroken", **settings)[0], last(steps_left))


def test_a_run_may_be_killed_again_after_resuming():
    for kill in (Signal(2), Signal(4), Signal(5, validating=True), Signal(5), Signal(11)):
        assert Child(train, "broken", kill).wait() == -signal.SIGKILL
    assert train("broken") == (train("unbroken")[0], last(4))


def test_saving_changes_nothing_and_a_finished_fit_is_not_repeated():
    plain = learner()
    one_cycle(plain, [])
    assert in_child(train, ".") == (outcome(plain), last(15))
    assert train(".") == (outcome(plain), last(0))
    assert len(list(Path("models/checkpoint").glob("0*"))) == 1


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_an_older_format_still_resumes(version):
    learn, steps = learner(), Steps()
    one_cycle(
        learn, [PeriodicSaveCallback(learn, resume=Path(__file__).parent / "formats" / f"checkpoint-v{version}"), steps]
    )
    assert steps.trained == last(8) and learn.recorder.lrs == pytest.approx(train("unbroken")[0]["series"][0])


def test_another_split_is_refused():
    Child(train, ".", Signal(7)).wait()
    with pytest.raises(ValueError, match=r"data: .*changed"):
        train(".", split_seed=1)


def test_other_labels_or_another_loss_are_refused(monkeypatch):
    Child(train, ".", Signal(7)).wait()
    with pytest.raises(ValueError, match="loss: was"):
        train(".", loss_func=LabelSmoothingCrossEntropy())
    corrected = table().assign(word=table()["word"].to_numpy()[::-1])
    monkeypatch.setattr(v1_doodles, "table", lambda: corrected)
    with pytest.raises(ValueError, match=r"labels: .*changed"):
        train(".")


def test_a_changed_layer_is_refused_and_trains_afresh_once_the_run_has_finished():
    def with_dropout(learn, callbacks):
        learn.model[3].p = 0.6
        one_cycle(learn, callbacks)

    Child(train, ".", Signal(7)).wait()
    with pytest.raises(ValueError, match=r"model.3.p: was 0.3, is now 0.6") as refusal:
        train(".", fit=with_dropout)
    assert "allow_changes" not in str(refusal.value)  # fastai 1's callback has no such argument.
    assert in_child(train, ".")[1] == last(8) and train(".", fit=with_dropout)[1] == last(15)


def test_a_finished_fold_keeps_its_own_best_model(stock_loading):
    def fold(number):
        learn = learner(seed=number, split_seed=number)
        saving = PeriodicSaveCallback(learn, fname=f"fold{number}", resume=True)
        learn.fit(2, 0.05, callbacks=[SaveModelCallback(learn), saving, steps := Steps()])
        return outcome(learn)["weights"], steps.count

    trained = in_child(lambda: [fold(0), fold(1)])
    assert [fold(0), fold(1)] == [(weights, 0) for weights, _ in trained]


def test_the_best_model_comes_along_from_another_folder(stock_loading):
    def run(path, *others, resume=True):
        learn = learner(path)
        worst = SaveModelCallback(learn, mode="max")  # The first epoch, from before the kill
        learn.fit(4, 0.05, callbacks=[worst, PeriodicSaveCallback(learn, every_batches=2, resume=resume), *others])
        return outcome(learn)["weights"], learn.recorder.val_losses

    weights, losses = run("unbroken")
    Child(run, "first", Signal(18)).wait()
    assert max(losses) != losses[-1] and run("second", steps := Steps(), resume="first") == (weights, losses)
    assert steps.trained == last(2, of=20)


def test_the_weights_open_in_stock_fastai():
    learn, other = learner(), learner(seed=1)
    saving = PeriodicSaveCallback(learn)
    learn.fit(1, callbacks=[saving])
    with saving.last_saved_path.open("rb") as file:
        other.load(file)
    assert torch.equal(other.model[1].weight, learn.model[1].weight) and other.opt.state_dict()["state"]
    assert saving.stopped is None


def test_when_time_is_up_the_fit_is_left_for_the_next_run():
    learn, steps = learner(), Steps()
    saving = PeriodicSaveCallback(learn, stop_after_minutes=1e-6)
    learn.fit(1, callbacks=[saving, steps])
    assert (saving.stopped, steps.count) == ("stop_after_minutes", 0)


def test_a_stock_loader_resumes_exactly():
    def run(*others):
        learn, steps = learner(), Steps()
        learn.data = DataBunch.create(learn.data.train_ds, learn.data.valid_ds, bs=16, num_workers=0)
        one_cycle(learn, [PeriodicSaveCallback(learn, every_batches=2, resume=True), steps, *others])
        return steps.trained, list(map(float, learn.recorder.losses))

    Child(run, Signal(7)).wait()
    trained, losses = run()
    shutil.rmtree("models")
    assert trained == last(9) and run() == (last(15), losses)


def test_by_default_a_run_whose_steps_do_not_repeat_trains_afresh(monkeypatch):
    def run(path, *others):
        learn = learner(
            path, loss_func=lambda out, y: torch.nn.functional.cross_entropy(out * float(os.getenv("HEAT")), y)
        )
        one_cycle(learn, [PeriodicSaveCallback(learn, every_batches=4), *others])
        return outcome(learn)

    monkeypatch.setenv("HEAT", "1")
    Child(run, ".", Signal(7)).wait()
    monkeypatch.setenv("HEAT", "2")
    assert run(".") == run("unbroken")


def test_it_stands_down_outside_a_fit_and_can_be_exported(stock_loading):
    learn = learner()
    learn.callbacks.append(PeriodicSaveCallback(learn, every_batches=1, keep=99))
    learn.lr_find(num_it=7)
    learn.validate()
    learn.get_preds()
    assert not Path("models/checkpoint").exists()

    class Validate(Callback):
        def on_epoch_end(self, **kwargs):
            learn.validate()

    learn.fit(1, callbacks=[Validate()])
    assert len(list(Path("models/checkpoint").glob("0*"))) == 6
    learn.export()
    assert "keep=99" in repr(load_learner(".").callbacks[0])


def test_misuse_is_named():
    learn = learner(callback_fns=[PeriodicSaveCallback])
    with pytest.raises(TypeError, match="the learner comes first"):
        PeriodicSaveCallback(100)
    with pytest.raises(ValueError, match="two PeriodicSaveCallbacks"):
        learn.fit(1, callbacks=[PeriodicSaveCallback(learn)])
