"""A resume is right, or says that it is not: what counts as the same fit, and how a changed one goes on."""

import json
import random
import re
import time
import tracemalloc
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision import all as fa
from processes import in_child
from resuming import Crash, crash, saver, trained_by, unseed
from torch import nn
from torch.utils.data import Subset, TensorDataset

from benchmarks.support import experiments
from fastai_memsafe import PeriodicSaveCallback, SafeDL, SafeRandomSplitter, SharedFrame, SharedList, safe_dataloaders
from fastai_memsafe.core.checkpoint.describe import describe_loss, describe_object
from fastai_memsafe.core.checkpoint.describe_data import describe_dataset
from fastai_memsafe.core.order import randomness

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 18))])
def test_one_change_to_a_generated_experiment_has_the_outcome_in_the_table(seed):
    rng, kind, is_finished = random.Random(seed), list(experiments.KINDS)[seed % 3], seed % 6 > 2
    chosen = {name: rng.randrange(len(values)) for name, values in experiments.VALUES.items()} | {"every_batches": 0}
    name = rng.choice(list(experiments.KINDS[kind]))
    other = rng.choice([number for number in range(len(experiments.VALUES[name])) if number != chosen[name]])
    in_child(experiments.run, Path(), chosen, kill=not is_finished)
    assert experiments.run(Path(), {**chosen, name: other}) == experiments.expected(kind, is_finished), name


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
    crash(fit, 5)
    with pytest.raises(ValueError, match=r"Dropout\.p: was 0\.1, is now 0\.6") as refusal:
        trained_by(fit, dropout=0.6, lr=0.02, dls=lambda: numbers(41))
    assert "allow_changes=True" in str(refusal.value) and not re.search(r"[0-9a-f]{10}", str(refusal.value))


def test_the_users_code_counts_but_a_start_time_or_a_count_does_not():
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
    used.go(5)
    assert differences(used, defined("x + 1")(1)) == []
    assert differences(used, defined("x + 1")(2)) == ["it: Mine.a"]
    assert "its code" in differences(used, defined("x - 1")(1))[0]


def test_settings_that_are_not_plain_attributes_count_too():
    def weighted(weights, log):
        return lambda scores, labels: log.append(1) or (scores * torch.tensor(weights)).sum()

    def with_constant(rate):
        return type("Net", (nn.Module,), {"rate": rate, "__module__": "__main__"})()

    def differ(first, second):
        return bool(describe_loss(first, nn.Identity()).differences_from(describe_loss(second, nn.Identity())))

    assert differ(weighted([1, 1], []), weighted([1, 9], [])) and not differ(weighted([1], [1]), weighted([1], [1, 1]))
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
def test_the_first_half_of_fine_tune_is_part_of_the_unfinished_run():
    crash(fine_tune, 13)
    with pytest.raises(ValueError, match="optimizer: lr: was"):
        trained_by(fine_tune, lr=0.001)
    with pytest.warns(UserWarning, match="callback GradientClip: was absent"):
        assert trained_by(fine_tune, cbs=[fa.GradientClip()]) == ((0, 4), 12)
    assert in_child(trained_by, fine_tune, cbs=[fa.GradientClip()]) == (None, 0)


def test_fine_tune_goes_on_in_one_kernel_with_a_lower_rate():
    crash(fine_tune, 13, learn=(learn := small()))
    assert trained_by(fine_tune, learn=learn, lr=0.001, allow=True) == ((0, 4), 12)
    assert max(learn.recorder.lrs[4:]) <= 0.0005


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
    parts = torch.utils.data.random_split(TensorDataset(*[torch.ones(60, 1)] * 2), [48, 12], **kwargs)
    return fa.DataLoaders(*(torch.utils.data.DataLoader(part, 4) for part in parts))


def shuffled(seed):
    return lambda rows: rows.sample(frac=1, random_state=seed)


@pytest.mark.parametrize(
    ("dls", "advice"),
    [
        (lambda: split_by(fa.RandomSplitter()), "RandomSplitter(seed=42)"),
        (subsets, "RandomSplitter(seed=42)"),
        (lambda: split_by(fa.TrainTestSplitter()), "random_state=42"),
        (lambda: split_by(fa.RandomSplitter(seed=42), shuffled(None)), "random_state=42"),
        (lambda: split_by(fa.RandomSplitter(), shuffled(None), safe=True), "random_state=42"),
        (lambda: split_by(fa.RandomSplitter(), shuffled(42), safe=True), None),
        (lambda: split_by(fa.RandomSplitter(seed=42), lambda rows: [rows.sample(5), rows][1]), None),
        (lambda: split_by(fa.TrainTestSplitter(random_state=42)), None),
        (lambda: subsets(generator=torch.Generator().manual_seed(42)), None),
    ],
)
def test_only_rows_that_were_drawn_without_a_seed_are_warned_of_at_the_first_save(dls, advice, monkeypatch):
    def in_a_new_process():
        monkeypatch.setattr(randomness, "NUMPYS_OWN_SEED", np.random.SeedSequence())
        np.random.set_state(np.random.MT19937(randomness.NUMPYS_OWN_SEED).state)
        return dls()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        crash(fit, 3, seed=None, dls=in_a_new_process)
    messages = [str(one.message) for one in caught if one.category is UserWarning]
    assert [advice in message for message in messages] == [True] if advice else not messages


def test_other_pretrained_weights_are_noticed_without_a_seed(capsys):
    def script(watch, pretrained, after_another_fit=False):
        learn = small(seed=None)
        learn.model[0] = nn.Sequential(learn.model[0], nn.BatchNorm1d(4))
        nn.init.constant_(learn.model[0][1].bias, pretrained)
        if after_another_fit:
            learn.fit(1)
        learn.fit(1 + after_another_fit, cbs=[saver(), watch])

    assert in_child(trained_by, script, pretrained=0.1) == ((0, 0), 8)
    assert trained_by(script, pretrained=0.2) == ((0, 0), 8)
    assert trained_by(script, pretrained=0.1) == (None, 0) and "No seed is set" in capsys.readouterr().out
    in_child(crash, script, 3, pretrained=0.1, after_another_fit=True)
    assert trained_by(script, pretrained=0.1, after_another_fit=True) == ((0, 2), 14)


def test_what_a_batch_leaves_in_a_transform_is_no_difference():
    (flip,) = fa.setup_aug_tfms([fa.Flip(), fa.Rotate()])
    before = describe_object(flip, "it")
    flip(fa.TensorImage(torch.rand(2, 3, 8, 8)), split_idx=1)
    assert not describe_object(flip, "it").differences_from(before)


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


@pytest.mark.parametrize(
    "splitter", [partial(SafeRandomSplitter, seed=0), partial(fa.RandomSplitter, seed=0), SafeRandomSplitter]
)
def test_more_rows_warn_of_the_validation_rows_that_were_trained_on(splitter):
    first, grown = (
        small(lambda: numbers(40, splitter=splitter(0.2))),
        small(lambda: numbers(80, splitter=splitter(0.4))),
    )
    leaked = set(first.dls.train.items["x"]) & set(grown.dls.valid.items["x"])
    crash(lambda watch: first.fit(2, cbs=[saver(), watch]), 5)
    with pytest.warns(UserWarning, match=f"now holds {len(leaked)} rows that were trained on"):
        assert trained_by(lambda watch: grown.fit(2, cbs=[saver(allow_changes=True), watch])) == ((0, 4), 20)


def test_more_rows_with_the_same_validation_rows_do_not_warn():
    crash(fit, 5)
    assert trained_by(fit, dls=lambda: numbers(56), allow=True) == ((0, 4), 20)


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
    with pytest.warns(UserWarning, match="not exact"), pytest.warns(UserWarning, match="only its length"):
        assert trained_by(script) == ((0, 2), 6)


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

    crash(fit, 5, dls=fold(1))
    crash(fit, 2, dls=fold(1))
    with pytest.warns(UserWarning, match="validation items"):
        assert trained_by(fit, dls=fold(2)) == ((0, 6), 10)
    assert json.loads(sorted(Path().rglob("checkpoint.json"))[-1].read_text())["continues"]
