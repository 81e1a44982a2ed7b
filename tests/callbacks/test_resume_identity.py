"""A resume is right, or says that it is not: what counts as the same fit, and how a changed one goes on."""

import os
import random
import re
import time
import tracemalloc
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision import all as fa
from processes import in_child
from resuming import Crash, crash, crash_elsewhere, outcome, saver, trained_by, unseed, working_in
from torch import nn
from torch.utils.data import Subset, TensorDataset

from fastai_memsafe import PeriodicSaveCallback, SafeDL, SafeRandomSplitter, SharedFrame, SharedList, safe_dataloaders
from fastai_memsafe.core.checkpoint.describe_data import data_settings
from fastai_memsafe.core.checkpoint.identity import Identity
from fastai_memsafe.core.state.settings import settings_of
from fastai_memsafe.core.state.walk import Node, Role, Walk

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def describe_object(thing, name="it", **role):
    return settings_of(Walk([Node(name, thing, Role(**role))]))


def describe_dataset(dataset):
    return Identity(data_settings(dataset))


def numbers(rows=40, bs=4, splitter=None, **kwargs):
    """Each row's input is its own number, in hundredths."""
    getters = [lambda row: torch.tensor([row["x"] / 100], dtype=torch.float32)] * 2
    block = fa.DataBlock(getters=getters, splitter=splitter or fa.IndexSplitter(range(8)))
    return safe_dataloaders(block, pd.DataFrame({"x": range(rows)}), bs=bs, num_workers=0, **kwargs)


def small(dls=None, seed=0, dropout=0.1, **kwargs):
    """Eight batches in an epoch."""
    unseed() if seed is None else fa.set_seed(seed)
    model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(dropout), nn.Linear(4, 1))
    groups = lambda model: [fa.params(model[0]), fa.params(model[2])]  # noqa: E731
    learn = fa.Learner(dls() if dls else numbers(), model, nn.MSELoss(), splitter=groups, **kwargs)
    return learn.remove_cb(fa.ProgressCallback)


def fit(watch, epochs=2, lr=0.01, allow=False, cbs=(), **kwargs):
    learn = small(**kwargs)
    learn.fit_one_cycle(epochs, lr, cbs=[saver(allow_changes=allow), watch, *cbs])
    return learn


def test_a_refusal_shows_words_and_no_digest():
    crash_elsewhere(fit, 5)
    with pytest.raises(ValueError, match=r"model\.1\.p: was 0\.1, is now 0\.6") as refusal:
        trained_by(fit, dropout=0.6, lr=0.02, dls=lambda: numbers(41))
    assert "allow_changes=True" in str(refusal.value) and not re.search(r"[0-9a-f]{10}", str(refusal.value))


def test_the_users_code_counts_but_a_start_time_does_not():
    def defined(body):
        scope = {"time": time, "__name__": "__main__"}
        source = (
            f"class Mine:\n def __init__(s, k):\n  s.a = 2 * k\n  s.t = time.time()\n def go(s, x):\n  s.n = {body}"
        )
        exec(source, scope)
        return scope["Mine"]

    def differences(first, second):
        return [one.name for one in describe_object(first, "it").differences_from(describe_object(second, "it"))]

    used = defined("x + 1")(1)
    assert differences(used, defined("x + 1")(1)) == []
    assert differences(used, defined("x + 1")(2)) == ["it.a"]
    assert "the code of Mine.go" in differences(used, defined("x - 1")(1))[0]


def test_settings_that_are_not_plain_attributes_count_too():
    def weighted(weights, log):
        return lambda scores, labels: log.append(1) or (scores * torch.tensor(weights)).sum()

    def with_constant(rate):
        return type("Net", (nn.Module,), {"rate": rate, "__module__": "__main__"})()

    def differ(first, second):
        return bool(describe_object(first).differences_from(describe_object(second)))

    assert differ(weighted([1, 1], []), weighted([1, 9], [])) and not differ(weighted([1], []), weighted([1], []))
    assert differ(with_constant(0.1), with_constant(0.2)) and differ(fa.Rotate(max_deg=5), fa.Rotate(max_deg=40))
    assert differ(nn.CrossEntropyLoss(), nn.CrossEntropyLoss(torch.ones(2)))


def as_class(p):
    return type("CFG", (), {"p": p, "workers": time.time(), "__module__": "__main__"})


def holding(cfg):
    class Net(nn.Module):
        def __init__(self, cfg):
            super().__init__()
            self.cfg = cfg

        def forward(self, x):
            return nn.functional.dropout(x, self.cfg.p)

    return Net(cfg)


CONFIGURED = {
    "a class that a layer holds": lambda p: holding(as_class(p)),
    "an object that a layer holds": lambda p: holding(as_class(p)()),
    "a constant of an object's class": lambda p: (lambda cfg: lambda x: x * cfg.p)(as_class(p)()),
    "a nested entry": lambda p: (lambda cfg: lambda x: x * cfg["loss"].get("p"))({"loss": {"p": p}}),
    "weights of many classes": lambda p: (lambda weights: lambda x: x * weights)(torch.full((340,), p)),
}


@pytest.mark.parametrize("name", CONFIGURED)
def test_what_the_users_code_reads_in_a_configuration_counts(name):
    first, same, other = (describe_object(CONFIGURED[name](p), "it") for p in (0.1, 0.1, 0.6))
    assert not same.differences_from(first) and other.differences_from(first)


@pytest.mark.parametrize("seeds", [(0, 1, 2), (None, None, None)])
@pytest.mark.slow
def test_a_loop_of_learners_trains_each_and_goes_on_in_the_right_one(seeds):
    def loop(kill=None):
        results = []
        for number, seed in enumerate(seeds):
            watch = Crash(5 if number == kill else None)
            try:
                results.append((fit(watch, seed=seed).model[0].weight.sum().item(), watch.trained))
            except InterruptedError:
                break
        return results

    (first,) = in_child(loop, kill=1)
    weights, trained = zip(*in_child(loop), strict=True)
    assert trained == ((None, 0), ((0, 4), 12), ((0, 0), 16)) and weights[0] == first[0] and len(set(weights)) == 3
    assert in_child(loop) == [(each, (None, 0)) for each in weights]


@pytest.mark.slow
def test_a_round_that_is_tried_again_does_not_get_an_earlier_rounds_weights():
    trained_by(fit, seed=None)
    crash(fit, 5, seed=None)
    assert trained_by(fit, seed=None) == ((0, 4), 12)


def fine_tune(watch, lr=0.01, allow=False, cbs=(), learn=None):
    (learn or small()).fine_tune(2, lr, cbs=[saver(allow_changes=allow), watch, *cbs])


@pytest.mark.slow
def test_the_first_half_of_fine_tune_is_part_of_the_unfinished_run(capsys):
    crash_elsewhere(fine_tune, 13)
    with pytest.raises(ValueError, match="opt: lr: was"):
        trained_by(fine_tune, lr=0.001)
    assert trained_by(fine_tune, cbs=[fa.GradientClip(99)]) == ((0, 4), 12)
    assert "callbacks: was [CastToTensor, TrainEvalCallback], is now" in capsys.readouterr().out
    assert in_child(trained_by, fine_tune, cbs=[fa.GradientClip(99)]) == (None, 0)


@pytest.mark.slow
def test_fine_tune_goes_on_in_one_kernel_with_a_lower_rate():
    crash(fine_tune, 13, learn=(learn := small()))
    assert trained_by(fine_tune, learn=learn, lr=0.001, allow=True) == ((0, 4), 12)
    assert max(learn.recorder.lrs[4:]) <= 0.0005


@pytest.mark.slow
def test_what_an_interrupted_fit_has_moved_is_no_difference_in_the_same_kernel():
    class Harder(fa.Callback):
        def before_epoch(self):
            self.model[1].p = 0.1 + self.epoch / 10

    learn = small()

    def script(watch):
        learn.fit(3, cbs=[saver(), Harder(), watch])

    crash(script, 13)
    crash(script, 7)
    assert in_child(trained_by, lambda watch: small().fit(3, cbs=[saver(), Harder(), watch])) == ((2, 2), 6)


@dataclass
class Record:
    number: int
    label: str


def records(order):
    return [Record(number, "ab"[number % 2]) for number in order]


def changed_at(position, n):
    return np.arange(n) == position


SETS = {
    "one label in a store": lambda k: SharedFrame(pd.DataFrame({"y": changed_at(654_321 * k - 1, 10**6)})),
    "one label in a DataFrame": lambda k: pd.DataFrame({"y": np.where(changed_at(4321 * k - 1, 10**4), "a", "b")}),
    "one value in a tensor": lambda k: TensorDataset(torch.from_numpy(changed_at(4321 * k - 1, 10**4))),
    "one record": lambda k: SharedList(records(np.where(changed_at(1234 * k - 1, 3000), -1, range(3000)).tolist())),
    "reshuffled records": lambda k: records(random.Random(k).sample(range(50), 50)),
    "shared tensors": lambda k: SharedList([(torch.tensor([n == 321 * k - 1]), n) for n in range(600)]),
    "behind a Subset": lambda k: Subset(TensorDataset(torch.arange(50).roll(k)), range(40)),
    "one file's folder": lambda k: SharedList(
        [Path(f"/d/{'ab'[n % 2 or n == 4322 * k - 2]}/{n}.png") for n in range(9999)]
    ),
}


@pytest.mark.parametrize("name", SETS)
def test_any_value_in_the_data_is_noticed(name):
    first, same, other = (describe_dataset(SETS[name](k)) for k in (0, 0, 1))
    assert not same.differences_from(first) and any(one.is_hard for one in other.differences_from(first))


@pytest.mark.parametrize("hold", [list, SharedList, lambda files: pd.DataFrame({"file": list(map(str, files))})])
def test_the_root_folder_is_no_difference(hold):
    here, there = (hold([Path(root, "ab"[n % 2], f"{n}.png") for n in range(50)]) for root in ("/a/job1", "/kaggle"))
    assert not describe_dataset(here).differences_from(describe_dataset(there))


def test_describing_large_cells_holds_few_of_them():
    frame = SharedFrame(pd.DataFrame({"photo": [bytes([n]) * 2**20 for n in range(40)]}))
    tracemalloc.start()
    describe_dataset(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2**20


def split_by(splitter, rows=lambda rows: rows, safe=False):
    block = fa.DataBlock(getters=[lambda row: torch.tensor([row["x"] / 100]).float()] * 2, splitter=splitter)
    make = safe_dataloaders if safe else fa.DataBlock.dataloaders
    return make(block, rows(pd.DataFrame({"x": range(60)})), bs=4, num_workers=0)


def subsets(**kwargs):
    parts = torch.utils.data.random_split(TensorDataset(*[torch.arange(60.0)[:, None] / 100] * 2), [48, 12], **kwargs)
    return fa.DataLoaders(*(torch.utils.data.DataLoader(part, 4) for part in parts))


def shuffled(seed):
    return lambda rows: rows.sample(frac=1, random_state=seed)


def held_out(dls):
    return sorted(round(100 * float(x)) for x, _ in dls.valid.dataset)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dls",
    [lambda: split_by(fa.RandomSplitter()), lambda: split_by(fa.TrainTestSplitter(0.2)), subsets],
    ids=["fastai", "sklearn", "torch"],
)
def test_the_commonest_script_takes_over_its_split_and_its_rate(dls):
    def script(watch, luck):
        fa.set_seed(luck), torch.manual_seed(2**40 + luck)
        model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.1), nn.Linear(4, 1))
        learn = fa.Learner(
            dls(), model, nn.MSELoss(), splitter=lambda model: [fa.params(model[0]), fa.params(model[2])]
        )
        with learn.no_bar():
            rate = learn.lr_find(num_it=30, show_plot=False).valley
            learn.fine_tune(1, rate, cbs=[PeriodicSaveCallback(every_batches=4), watch])
        return rate, outcome(learn)["weights"], held_out(learn.dls)

    crash_elsewhere(script, 6, luck=1)
    other_rate, *resumed = script(watch := Crash(), luck=2)
    with working_in("unbroken"):
        rate, *unbroken = script(Crash(), luck=1)
    assert rate != other_rate and resumed == unbroken and watch.trained == ((0, 4), 20)


@pytest.mark.parametrize("splitter", [SafeRandomSplitter, fa.RandomSplitter, fa.TrainTestSplitter])
def test_our_own_split_is_the_same_without_a_seed_and_follows_the_loaders_seed(splitter):
    def split(seed):
        torch.seed(), np.random.set_bit_generator(np.random.MT19937())
        return held_out(numbers(60, splitter=splitter(0.2), seed=seed))

    assert in_child(lambda: split(None) == split(None) != split(1) == split(1) != split(2))


def test_rows_that_were_shuffled_without_a_seed_are_refused_with_the_seed_to_set():
    dls = lambda: split_by(fa.RandomSplitter(seed=1), shuffled(os.getpid()))  # noqa: E731
    crash_elsewhere(fit, 5, dls=dls)
    with pytest.raises(ValueError, match="seed"):
        trained_by(fit, dls=dls)


@pytest.mark.slow
def test_a_folder_that_is_listed_in_another_order_resumes_on_the_same_files():
    def script(watch, step):
        files = [Path(f"/disk {step}/{number % 2}/{number}.png") for number in range(40)][::step]
        block = fa.DataBlock(
            getters=[lambda file: torch.tensor([int(file.stem) / 100])] * 2, splitter=fa.RandomSplitter(seed=1)
        )
        learn = fit(watch, dls=lambda: safe_dataloaders(block, files, bs=4, num_workers=0))
        return outcome(learn), held_out(learn.dls)

    crash_elsewhere(script, 5, step=1)
    resumed = script(watch := Crash(), step=-1)
    with working_in("unbroken"):
        assert watch.trained == ((0, 4), 12) and resumed == script(Crash(), step=1)


@pytest.mark.slow
def test_other_pretrained_weights_are_noticed_without_a_seed():
    def script(watch, pretrained, after_another_fit=False):
        learn = small(seed=None)
        learn.model[0] = nn.Sequential(learn.model[0], nn.BatchNorm1d(4))
        nn.init.constant_(learn.model[0][1].bias, pretrained)
        if after_another_fit:
            learn.fit(1)
        learn.fit(1 + after_another_fit, cbs=[saver(), watch])

    assert in_child(trained_by, script, pretrained=0.1) == ((0, 0), 8)
    assert trained_by(script, pretrained=0.2) == ((0, 0), 8)
    assert trained_by(script, pretrained=0.1) == (None, 0)
    in_child(crash, script, 3, pretrained=0.1, after_another_fit=True)
    assert trained_by(script, pretrained=0.1, after_another_fit=True) == ((0, 2), 14)


def test_a_transform_that_was_added_is_a_difference():
    first, other = (describe_object(fa.Pipeline(steps), by_arguments=True) for steps in ([], [fa.Flip()]))
    assert other.differences_from(first)


def test_what_a_batch_leaves_in_a_transform_is_no_difference():
    (flip,) = fa.setup_aug_tfms([fa.Flip(), fa.Rotate()])
    before = describe_object(flip, by_arguments=True)
    flip(fa.TensorImage(torch.rand(2, 3, 8, 8)), split_idx=1)
    assert not describe_object(flip, by_arguments=True).differences_from(before)


@pytest.mark.parametrize("hold", [pd.DataFrame, SharedFrame])
def test_the_dtypes_that_a_version_of_pandas_chooses_are_no_difference(hold):
    def described(unit, gap, hour=0):
        times = pd.date_range("2020", periods=600).as_unit(unit).to_series(index=range(600))
        times[[0, 301]] = [pd.NaT, pd.Timestamp(2021, 1, 1, hour)]
        texts = pd.Series([gap, "cat", "map"] * 200, dtype=object if gap is None else "string")
        columns = {"time": times, "zoned": times.dt.tz_localize("UTC"), "span": times - times[1], "text": texts}
        return describe_dataset(hold(pd.DataFrame(columns)))

    assert not described("us", pd.NA).differences_from(described("ns", None))
    assert described("us", None, hour=1).differences_from(described("us", None))


class RowLog(Crash):
    def __init__(self, steps=None):
        super().__init__(steps)
        self.rows = []

    def __call__(self, event_name):
        super().__call__(event_name)
        if event_name == "before_batch" and self.learn.training:
            self.rows.append((self.learn.epoch, (self.learn.x.flatten() * 100).round().int().tolist()))


@pytest.mark.parametrize(("bs", "at", "steps"), [(2, (0, 4), 28), (8, (0, 1), 7), (16, (0, 0), 4), (3, (0, 3), 19)])
@pytest.mark.slow
def test_another_batch_size_repeats_and_drops_no_row(bs, at, steps, capsys):
    with pytest.raises(InterruptedError):
        fit(before := RowLog(2), dls=lambda: numbers(drop_last=False))
    learn = fit(after := RowLog(), dls=lambda: numbers(bs=bs, drop_last=False), allow=True)
    assert after.trained == (at, steps) and f"batch size: was 4, is now {bs}" in capsys.readouterr().out
    for epoch in (0, 1):
        rows = [row for number, batch in before.rows + after.rows if number == epoch for row in batch]
        assert sorted(rows) == list(range(8, 40))
    assert learn.pct_train == pytest.approx(1) and learn.opt.state[learn.model[0].weight]["step"] == 2 + steps


def test_going_on_keeps_the_weights_and_takes_the_new_settings():
    def script(watch, eps=1e-5, weight=1.0, frozen=True, **kwargs):
        learn = small(opt_func=lambda groups, lr: fa.Adam(groups, lr, eps=eps))
        learn.loss_func = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([weight]))
        learn.freeze() if frozen else None
        learn.fit(cbs=[saver(allow_changes=True), watch], **kwargs)
        return learn

    crash(script, 5, n_epoch=2, lr=0.1)
    saved = torch.load(sorted(Path().rglob("model.pth"))[-1])["model"]
    learn = script(watch := Crash(), eps=0.01, weight=9.0, frozen=False, n_epoch=3, lr=0.0, wd=0.0)
    assert watch.trained == ((0, 4), 20) and learn.recorder.lrs == [0.1] * 4 + [0.0] * 20
    assert all(torch.equal(value, saved[name]) for name, value in learn.model.state_dict().items())
    assert (learn.opt.hypers[0]["eps"], learn.loss_func.pos_weight.item()) == (0.01, 9)
    assert learn.model[0].weight.requires_grad


def test_other_shapes_are_refused_even_so():
    crash(fit, 5)
    learn = small()
    learn.model[0], learn.model[2] = nn.Linear(1, 5), nn.Linear(5, 1)
    with pytest.raises(ValueError, match="not even allow_changes"):
        learn.fit_one_cycle(2, 0.01, cbs=saver(allow_changes=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "splitter", [partial(SafeRandomSplitter, seed=0), partial(fa.RandomSplitter, seed=0), SafeRandomSplitter]
)
def test_more_rows_are_refused_while_validation_holds_some_that_were_trained_on(splitter):
    def grown(splitter, watch):
        learn = small(lambda: numbers(80, splitter=splitter))
        leaked[:] = set(first.dls.train.items["x"]) & set(learn.dls.valid.items["x"])
        learn.fit(2, cbs=[saver(allow_changes=True), watch])

    first, leaked = small(lambda: numbers(40, splitter=splitter(0.2))), []
    crash(lambda watch: first.fit(2, cbs=[saver(), watch]), 5)
    with pytest.raises(ValueError, match="IndexSplitter") as refusal:
        grown(splitter(0.4), Crash(0))
    assert f"now holds {len(leaked)} rows that the run" in str(refusal.value)
    held_out = fa.IndexSplitter([*first.dls.valid.items["x"], *range(56, 80)])
    assert trained_by(partial(grown, held_out)) == ((0, 4), 20)


def test_an_item_that_cannot_be_read_hides_no_other():
    class Unreadable(list):
        def __iter__(self):
            raise OSError("closed")

    first, second = (describe_dataset([Unreadable(), (label,), (1,)]) for label in (0, 1))
    assert first.differences_from(second) and not first.differences_from(first)


@pytest.mark.slow
def test_more_rows_with_the_same_validation_rows_do_not_warn():
    crash(fit, 5)
    assert trained_by(fit, dls=lambda: numbers(56), allow=True) == ((0, 4), 20)


@pytest.mark.slow
@pytest.mark.parametrize("is_same_kernel", [True, False])
def test_the_line_in_the_nan_warning_goes_on_with_a_lower_rate(is_same_kernel):
    class Diverge(Crash):
        def __call__(self, event_name):
            if event_name == "after_step" and self.learn.train_iter == 4:
                self.learn.model[0].weight.data.fill_(float("nan"))

    def diverged(learn):
        with pytest.warns(UserWarning, match="NaN") as caught:
            learn.fit_one_cycle(2, 0.5, cbs=[saver(), Diverge()])
        return [str(one.message) for one in caught if "NaN" in str(one.message)]

    learn = small()
    (message,) = diverged(learn) if is_same_kernel else in_child(diverged, learn)
    learn.add_cb(watch := Crash())
    exec(message.splitlines()[-1].strip(), {"learn": learn, "PeriodicSaveCallback": PeriodicSaveCallback})
    assert watch.trained == ((0, 4), 12) and learn.model[0].weight.isfinite().all()
    assert max(learn.recorder.lrs[4:]) == pytest.approx(0.05)


def test_odd_settings_and_an_iterable_dataset_stop_no_fit():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((x, x) for x in torch.ones(16, 1))

        def __len__(self):
            return 16

    class Graph(nn.Linear):
        def __init__(self, edges, ragged):
            super().__init__(1, 1)
            self.edges, self.ragged = edges, ragged

    def script(watch):
        dl = torch.utils.data.DataLoader(Stream(), 4)
        model = Graph(torch.eye(3).to_sparse(), np.array([[1], "a"], object))
        fa.Learner(fa.DataLoaders(dl, dl), model, nn.MSELoss()).fit(2, cbs=[saver(), watch])

    unseed()
    crash(script, 3)
    assert trained_by(script) == ((0, 2), 6)


@pytest.mark.slow
def test_an_opaque_dataset_is_judged_by_its_items():
    class Opaque:
        def __init__(self, offset):
            self.read = lambda n: (torch.tensor([n / 100 + offset]),) * 2

        def __len__(self):
            return 32

        def __getitem__(self, n):
            return self.read(n)

    def fold(offset):
        return lambda: fa.DataLoaders(SafeDL(Opaque(0), 4, num_workers=0), SafeDL(Opaque(offset), 4, num_workers=0))

    crash_elsewhere(fit, 5, dls=fold(1))
    with pytest.raises(ValueError, match="validation: part 1 of the first and last items"):
        trained_by(fit, dls=fold(2))
    assert trained_by(fit, dls=fold(1)) == ((0, 4), 12)


def secretly(watch, scale="1", resume=None, folder=".", every=4):
    """Its loss reads a setting from the environment, where only the repeated steps can see it."""
    os.environ["SCALE"] = scale
    Path(folder).mkdir(exist_ok=True)
    learn = small(path=folder, cbs=[fa.CSVLogger(), fa.SaveModelCallback()])
    learn.loss_func = lambda pred, y: (pred - y * float(os.getenv("SCALE"))).square().mean()
    learn.fit_one_cycle(2, 0.01, cbs=[PeriodicSaveCallback(every_batches=every, resume=resume), watch])
    return outcome(learn), len(Path(folder, "history.csv").read_text().splitlines())


@pytest.mark.parametrize(("steps", "resume"), [(14, None), (None, True)])
def test_a_change_that_only_the_steps_show_trains_afresh_and_hides_no_run(steps, resume, capsys):
    in_child(crash, secretly, steps) if steps else in_child(secretly, Crash())
    assert secretly(Crash(), "2", resume) == secretly(Crash(), "2", folder="unbroken")
    assert "is not this one: the loss at step 13 was" in capsys.readouterr().out
    assert in_child(trained_by, secretly, resume=resume) == (((1, 4), 4) if steps else (None, 0))


def test_a_change_that_only_the_steps_show_is_refused_where_a_resume_was_asked_for():
    crash_elsewhere(secretly, 14)
    with pytest.raises(ValueError, match=r"(?s)the loss at step 13 was.*allow_changes=True.*another fname"):
        secretly(Crash(), "2", resume=True)
    assert trained_by(secretly, resume=True) == ((1, 4), 4)


def test_a_cell_that_was_interrupted_and_changed_trains_afresh(capsys):
    crash(fit, 5)
    assert trained_by(fit, lr=0.02) == ((0, 0), 16) and "Training afresh" in capsys.readouterr().out


@pytest.mark.slow
def test_by_default_a_finished_fit_trains_afresh_unless_an_unfinished_one_follows_it():
    def folds(watch):
        for fold in range(2):
            small(seed=fold).fit(1, cbs=[PeriodicSaveCallback(every_batches=2, fname=f"fold {fold}"), watch])

    crash_elsewhere(folds, 13)
    assert in_child(trained_by, folds) == ((0, 4), 4) and in_child(trained_by, folds) == ((0, 0), 16)


@pytest.mark.slow
def test_of_two_checkpoints_of_one_run_the_one_that_is_further_on_wins():
    for steps in (14, 5):
        crash_elsewhere(secretly, steps, resume=False)
    assert trained_by(secretly) == ((1, 4), 4)


@pytest.mark.slow
def test_other_metrics_and_a_compiled_model_are_the_same_run():
    def script(watch, metrics, is_compiled=False):
        learn = small(metrics=metrics)
        learn.model = torch.compile(learn.model, backend="eager") if is_compiled else learn.model
        learn.splitter = fa.trainable_params
        learn.fit(2, cbs=[saver(), watch])
        return [list(row) for row in learn.recorder.values]

    crash_elsewhere(script, 13, metrics=[fa.mae])
    first, _ = script(watch := Crash(), [fa.mse, fa.mae], is_compiled=True)
    assert watch.trained == ((1, 4), 4) and first[2] is None and first[3] > 0
