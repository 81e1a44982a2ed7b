"""`write_preds(resume=True)` after a kill, after a change, and after it has finished."""

import os
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from doodles import draw, table
from fastai.vision import all as fa
from places import FORMATS
from predicting import learner, scores_in
from processes import Child

from fastai_memsafe import SafeRandomSplitter, safe_dataloaders, write_preds
from fastai_memsafe.applications.predictions.identity import settings_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


CHECK = 1  # The first batch is predicted again.


class Batches(fa.Callback):
    """Counts them, and dies at one."""

    def __init__(self, die_at=None, die=None):
        self.count, self.die_at, self.die = 0, die_at, die

    def before_batch(self):
        if self.count == self.die_at:
            self.die()
        self.count += 1


def sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    raise KeyboardInterrupt


def predict(path, die_at=None, die=interrupt, seed=0, rows=None, bs=4, block=None, dl_seed=None, cbs=(), **options):
    batches = Batches(die_at, die)
    learn = learner(seed, cbs=[batches, *cbs], **{"batch_tfms": fa.Brightness(p=1), **(block or {})})
    dl = learn.dls.test_dl(table(90) if rows is None else rows, bs=bs, seed=dl_seed)
    write_preds(learn, dl, path, **{"id_col": "key_id", "resume": True, **options})
    return batches.count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "die_at", "row", "batches_left"),
    [
        ("out.parquet", {}, 9, 36, 14),
        ("out.csv.gz", {"top_k": 2}, 22, 88, 1),
        ("out.csv", {"tta": 1}, 21, 20, 36),
        ("out.parquet", {"decode": lambda p: {"best": p.argmax(1), "all": p}}, 9, 36, 14),
    ],
)
def test_a_killed_call_goes_on_to_the_same_file(name, options, die_at, row, batches_left, capsys):
    predict(f"unbroken/{name}", resume=False, dl_seed=1, **options)
    assert Child(predict, name, die_at, sigkill, dl_seed=1, **options).wait() == -signal.SIGKILL
    assert not Path(name).exists()
    assert predict(name, dl_seed=2, **options) == batches_left + CHECK  # Another seed, as in a script that sets none
    assert f"at row {row} of 90" in capsys.readouterr().out
    assert Path(name).read_bytes() == Path("unbroken", name).read_bytes()
    assert sorted(os.listdir()) == [name, f"{name}.resume", "unbroken"]


def test_a_torn_record_and_a_smaller_batch():
    predict("unbroken.csv")
    with pytest.raises(KeyboardInterrupt):
        predict("out.csv", die_at=6)
    record = Path("out.csv.resume")
    record.write_bytes(record.read_bytes()[:-9] + bytes(500))
    assert predict("out.csv", bs=3) == 24 + CHECK  # The batches from that of row 20
    assert np.allclose(scores_in("out.csv"), scores_in("unbroken.csv"), atol=1e-6)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "weights"),
        ({"rows": table(90).assign(key_id=lambda df: df["key_id"].mask(df.index == 1, 5))}, "rows"),
        ({"block": {"batch_tfms": fa.Normalize.from_stats([0.5], [0.3], cuda=False)}}, "inputs"),
        ({"top_k": 1}, "arguments"),
        ({"cbs": [fa.Callback(after_pred=lambda cb: cb.pred.mul_(-9))]}, "layers, callbacks or activations"),
    ],
)
def test_another_call_starts_again(change, named):
    with pytest.raises(KeyboardInterrupt):
        predict("out.csv", die_at=2, bs=32)
    with pytest.warns(UserWarning, match=f"made with other {named}, so every row"):
        assert predict("out.csv", bs=32, **change) == 3 + 2 * CHECK * ("cbs" in change)


def test_other_augmentations_start_again():
    options = {"rows": table(8), "tta": 1, "resume": True}
    with pytest.raises(KeyboardInterrupt):
        predict("out.csv", die_at=3, **options)
    with pytest.warns(UserWarning, match="made with other inputs"):
        assert predict("out.csv", block={"batch_tfms": fa.Contrast(p=1)}, **options) == 4


def test_the_record_is_as_private_as_the_output():
    Path("out.csv").touch(0o600)
    with pytest.raises(KeyboardInterrupt):
        predict("out.csv", die_at=1)
    assert os.stat("out.csv.resume").st_mode & 0o777 == 0o600


def test_a_file_that_is_no_record_is_left_alone():
    record = Path("out.csv.resume")
    for content, message in (
        ("notes", "something else"),
        ('{"format": "fastai_memsafe predictions", "version": 3}', "newer"),
    ):
        record.write_text(content)
        with pytest.raises(ValueError, match=message):
            predict("out.csv")
        predict("out.csv", resume=False, bs=90)
        assert record.read_text() == content


def stored_call(die_at=None):
    """The call that wrote formats/predictions-v1.resume, when it died at batch 2. Do not change it."""
    rows = pd.DataFrame({"id": range(10), "x": np.arange(10) / 4, "y": np.arange(10) / 2})
    blocks = (fa.RegressionBlock, fa.RegressionBlock)
    dblock = fa.DataBlock(
        blocks, get_x=lambda row: [row.x], get_y=fa.ColReader("y"), splitter=SafeRandomSplitter(seed=0)
    )
    model, batches = torch.nn.Linear(1, 1, bias=False), Batches(die_at, interrupt)
    torch.nn.init.constant_(model.weight, 2)
    learn = fa.Learner(safe_dataloaders(dblock, rows, bs=4, num_workers=0, seed=0), model, cbs=batches)
    write_preds(learn, learn.dls.test_dl(rows), "out.csv", id_col="id", resume=True)
    return batches.count, rows[["id", "y"]]


def test_one_changed_value_among_many_rows_is_noticed():
    rows = table(3000)
    with pytest.raises(KeyboardInterrupt):
        predict("out.csv", die_at=1, rows=rows)
    rows.loc[1, "key_id"] = 5
    with pytest.warns(UserWarning, match="made with other rows"), pytest.raises(KeyboardInterrupt):
        predict("out.csv", die_at=0, rows=rows)


def test_the_stored_record_resumes():
    shutil.copy(FORMATS / "predictions-v1.resume", "out.csv.resume")
    batches, expected = stored_call()
    assert batches == 1 and pd.read_csv("out.csv").equals(expected)


def test_the_stored_record_of_version_2_resumes():
    shutil.copy(FORMATS / "predictions-v2.resume", "out.csv.resume")
    batches, expected = stored_call()
    assert batches == 1 + CHECK and pd.read_csv("out.csv").equals(expected)


def stored_classifier(path, die_at=None, **options):
    """The calls that wrote formats/predictions-*-v1.resume, when they died at batch 2. Do not change it."""
    rows = pd.DataFrame({"x": np.arange(10) / 4 - 1, "word": ["a b", "c"] * 5})
    blocks, splitter = (fa.RegressionBlock, fa.CategoryBlock), SafeRandomSplitter(seed=0)
    dblock = fa.DataBlock(blocks, get_x=lambda row: [row.x], get_y=fa.ColReader("word"), splitter=splitter)
    model, batches = torch.nn.Linear(1, 2, bias=False), Batches(die_at, interrupt)
    model.weight.data = torch.tensor([[1.0], [-2.0]])
    dls = safe_dataloaders(dblock, rows, bs=4, num_workers=0, seed=0)
    learn = fa.Learner(dls, model, loss_func=torch.nn.CrossEntropyLoss(), cbs=batches)
    write_preds(learn, dls.test_dl(rows), path, resume=True, **options)
    return batches.count


@pytest.mark.parametrize(("name", "options"), [("logits", {}), ("labels", {"top_k": 2}), ("cut", {"thresh": 0.5})])
def test_version_1_with_a_torch_loss_ends_as_an_unbroken_call_does(name, options):
    shutil.copy(FORMATS / f"predictions-{name}-v1.resume", "out.csv.resume")
    if name == "cut":  # Its labels were picked from raw outputs.
        with pytest.warns(UserWarning, match="had not given their activation"):
            assert stored_classifier("out.csv", **options) == 3
    else:
        with pytest.raises(KeyboardInterrupt):
            stored_classifier("out.csv", die_at=0, **options)
        assert stored_classifier("out.csv", **options) == 1
    stored_classifier("unbroken.csv", **options)
    assert Path("out.csv").read_text() == Path("unbroken.csv").read_text()


def sure(scores, above):
    return {"sure": (scores > above).any(1), "scores": scores}


class Reverse(fa.Callback):
    def after_pred(self):
        self.learn.pred = self.pred.flip(1)


class Noise(fa.Callback):
    def after_pred(self):
        self.learn.pred = self.pred + 3 * torch.randn_like(self.pred)


@pytest.mark.slow
def test_a_finished_output_is_kept_only_while_nothing_differs(capsys):
    call = partial(predict, "out.csv", rows=table(12), decode=partial(sure, above=2))
    assert call() == 3
    made = os.stat("out.csv")
    assert call() == CHECK and os.stat("out.csv").st_ino == made.st_ino and os.path.getsize("out.csv.resume") < 5000
    assert "already holds" in capsys.readouterr().out
    for change in (
        {"seed": 1},
        {"verbatim": True},
        {"id_col": "score"},
        {"cbs": [Reverse()]},
        {"decode": partial(sure, above=3)},  # It gives the same for every row that was tried.
        {"resume": False},
    ):
        assert call(**change) >= 3 and call() >= 3 and call() == CHECK
    whole = Path("out.csv").read_bytes()
    for spoil in (Path("out.csv").unlink, lambda: Path("out.csv").write_bytes(whole.replace(b"9", b"8"))):
        spoil()
        assert call() == 3 and Path("out.csv").read_bytes() == whole


def test_an_output_with_skipped_items_is_made_again():
    def fussy(row):
        if row.name == 5:
            raise fa.SkipItemException
        return draw(row)

    with pytest.warns(UserWarning, match="1 of 8 items were skipped"):
        predict("out.csv", rows=table(8), block={"get_x": fussy})
    assert os.listdir() == ["out.csv"]


def test_a_model_that_draws_as_it_predicts_goes_on():
    with pytest.raises(KeyboardInterrupt):
        predict("out.csv", die_at=2, bs=32, cbs=[Noise()])
    assert predict("out.csv", bs=32, cbs=[Noise(), fa.Callback(before_fit=lambda cb: torch.rand(99))]) == 1 + 2 * CHECK


def test_what_decode_counts_is_no_setting():
    calls = []

    def decode(scores):
        calls.append(len(scores))
        return {"best": scores.argmax(1)}

    with pytest.raises(KeyboardInterrupt):
        predict("out.csv", die_at=2, bs=32, decode=decode)
    assert predict("out.csv", bs=32, decode=decode) == 1 + CHECK
    assert predict("out.csv", bs=32, decode=decode) == CHECK and calls == [32, 32, 26]


def test_settings_are_the_values_that_a_function_names():
    class Config:
        started, cuts = 1, (0.5, 0.5)

    class Decoder:
        def __init__(self):
            self.least, self.unused = np.ones(2), 1

        def __call__(self, scores):
            return {"kept": self.keep(scores)}

        def keep(self, scores):
            return [score > self.least * Config.cuts[0] for score in scores]

    decode = Decoder()
    for owner, name, value, matters in (
        (Config, "started", 2, False),
        (decode, "unused", 2, False),
        (Config, "cuts", (0.4, 0.5), True),
        (decode, "least", np.zeros(2), True),
        (Decoder, "keep", lambda self, scores: scores, True),
    ):
        before = settings_of(decode)
        setattr(owner, name, value)
        assert (settings_of(decode) != before) == matters, name
