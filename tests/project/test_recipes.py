"""Every recipe runs as it is written, without a warning, and does what it says."""

import re
import runpy
import signal
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision import all as fa
from places import ROOT
from processes import Child, in_child
from resuming import Strike

from fastai_memsafe import SharedFrame

RECIPES = ROOT / "examples" / "recipes"
slow = pytest.mark.slow


def run(name, *arguments):
    """The script's variables. It changes this process, so call it in a child."""
    sys.argv[1:] = arguments
    fa.set_seed(0)  # For the scripts that set none
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for hidden_by_default in (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning):
            warnings.simplefilter("ignore", hidden_by_default)
        variables = runpy.run_path(str(RECIPES / f"{name}.py"), run_name="__main__")
    assert [str(one.message) for one in caught] == []
    return SimpleNamespace(**variables)


def after(name):
    """Makes a test that runs the recipe in a child, and then there the check, with its variables and its output."""

    def as_test(check):
        def run_and_check(capfd):
            script = run(name)
            printed, logged = capfd.readouterr()
            assert "warn" not in (printed + logged).lower()
            print(printed)  # For the report of a failure
            check(script, printed)

        @slow
        def test(capfd):
            in_child(run_and_check, capfd)

        return test

    return as_test


def weights(model):
    return {name: value.tolist() for name, value in model.state_dict().items()}


def run_with(strike, name, *arguments):
    """The final weights, and the batches trained, with `strike` in each of the script's learners."""
    fa.defaults.callbacks.append(strike)
    return weights(run(name, *arguments).learn.model), strike.batches


def figures(pattern, printed):
    return [float(figure) for figure in re.findall(pattern, printed)]


def test_every_recipe_is_tested():
    tests = Path(__file__).read_text() + Path(__file__).with_name("test_recipes_s3.py").read_text()
    assert [recipe.name for recipe in RECIPES.glob("*.py") if f'"{recipe.stem}"' not in tests] == []


@after("photographs")
def test_the_test_photographs_get_their_labels(script, printed):
    submission = pd.read_csv("submission.csv")
    assert sorted(submission.id) == sorted(path.stem for path in Path("photos/test").iterdir())
    assert (submission.label == submission.id.str.split("_").str[0]).mean() >= 0.7
    assert script.interp.confusion_matrix().sum() == len(script.dls.valid_ds)


@after("table")
def test_the_test_trips_get_their_labels(script, printed):
    submission, test = pd.read_csv("submission.csv"), pd.read_parquet("test.parquet")
    assert list(submission.id) == list(test.id)
    assert (submission.tipped == script.trips.tipped[test.id].to_numpy()).mean() > 0.9


@after("ulmfit")
def test_the_classifier_has_the_language_models_tokens_and_knows_the_topics(script, printed):
    assert list(script.dls.vocab[0]) == list(script.dls_lm.vocab)
    assert figures(r"Accuracy: (\S+)", printed)[0] > 0.7 and printed.endswith("is about: fees\n")


@after("five_folds")
def test_each_row_is_predicted_out_of_fold_and_the_submission_is_the_average(script, printed):
    assert sorted(script.guesses.index) == list(script.train["key_id"]) and script.is_right.mean() > 0.8
    for fold, learn in enumerate(script.learners):
        assert set(pd.read_csv(f"out_of_fold_{fold}.csv").key_id).isdisjoint(learn.dls.train_ds.items["key_id"])
    measures = torch.tensor(pd.read_csv("test.csv")[["width", "height"]].to_numpy("float32"))
    average = sum(learn.model(measures).softmax(1) for learn in script.learners)
    assert list(pd.read_csv("submission.csv").word) == [script.WORDS[best] for best in average.argmax(1)]


@after("imbalanced_classes")
def test_balanced_epochs_find_more_rare_rows_for_more_false_alarms(script, printed):
    shuffled, balanced, _ = figures(r"finds (\d+)%", printed)
    assert balanced > shuffled + 20
    shuffled, balanced, _ = figures(r"(\d+)% of its alarms", printed)
    assert balanced < shuffled


@after("hugging_face_and_archives")
def test_the_archive_and_the_dataset_both_teach_the_colours(script, printed):
    assert printed.count("classes ['blue', 'green', 'red'], accuracy 1.00") == 2
    assert not list(Path().rglob("*.jpg"))


@slow
def test_progressive_resizing_goes_on_at_the_size_where_it_was_killed(capfd):
    steps_at_a_size, saved_at = 6, 4
    killed = Child(run_with, Strike("after_step", steps_at_a_size + saved_at + 1), "progressive_resizing")
    assert killed.wait() == -signal.SIGKILL, killed.value
    _, batches = in_child(run_with, Strike(), "progressive_resizing")
    assert len(batches) == 2 * steps_at_a_size - saved_at
    assert figures(r"Accuracy at 32 px: (\S+)", capfd.readouterr().out)[0] > 0.9


@after("lower_the_rate")
def test_the_lower_rate_goes_on_from_the_stopped_step(script, printed):
    stopped, resumed = re.findall(r"at (epoch \d+, batch \d+)", printed)
    assert stopped == resumed and script.learn.train_iter == 5 * len(script.learn.dls.train)
    assert script.learn.final_record[1] < figures(r"training loss of (\S+)", printed)[0] / 10


@after("plain_pytorch")
def test_the_plain_loop_saves_the_weights_that_it_scored(script, printed):
    assert figures(r"Final accuracy (\S+),", printed)[0] > 0.9
    saved = torch.load(script.checkpointer.last_saved_path)["model"]
    torch.testing.assert_close(saved, script.model.state_dict(), rtol=0, atol=0)


def hub_is_away():
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "config.json")
    except errors.LocalEntryNotFoundError as error:
        return not isinstance(error.__cause__, errors.HfHubHTTPError)  # A refusal is an answer, and fails the test.
    return False


@pytest.fixture
def hub():
    if in_child(hub_is_away):
        pytest.skip("the Hugging Face hub cannot be reached")


@pytest.mark.usefixtures("hub")
@after("transformer")
def test_the_transformer_is_fine_tuned_and_knows_words_that_it_was_not_trained_on(script, printed):
    submission, test = pd.read_csv("submission.csv"), pd.read_csv("test.csv")
    assert list(submission.id) == list(test.id)
    assert list(submission.topic == "food") == list(test.text.str.contains("pasta|sandwich"))

    (final,) = Path("models/transformer").glob("*/model.pth")
    saved = torch.load(final)["model"]
    pretrained = script.AutoModel.from_pretrained(script.CHECKPOINT).state_dict()
    changed = [name for name, value in pretrained.items() if not torch.equal(value, saved[f"body.{name}"])]
    assert {name.split(".")[2] for name in changed} == {"4", "5"}

    short, long = (script.token_ids(SimpleNamespace(text=text)) for text in ("Soup", "The soup was too dear"))
    (padded,), _ = script.pad([(short,), (long,)])
    torch.testing.assert_close(script.model.eval()(padded[None]), script.model(short[None]), atol=1e-4, rtol=0)


def decoded(run_lengths, height, width):
    mask = np.zeros((height, width), int)
    numbers = list(map(int, run_lengths.split()))
    for start, length in zip(numbers[::2], numbers[1::2], strict=True):
        for pixel in range(start - 1, start - 1 + length):
            mask[pixel % height, pixel // height] = 1
    return mask


@after("segmentation")
def test_the_run_lengths_decode_to_the_masks_that_stock_fastai_predicts(script, printed):
    train, test = pd.read_csv("train.csv").eval("has_ship = rle.notna()"), pd.read_csv("test.csv")
    block = fa.DataBlock((fa.ImageBlock, fa.MaskBlock(["sea", "ship"])), getters=script.dblock.getters)
    stock = fa.Learner(block.dataloaders(train, bs=4, num_workers=0), script.learn.model)
    *_, masks = stock.get_preds(dl=stock.dls.test_dl(test), with_decoded=True)
    submission = pd.read_csv("submission.csv", keep_default_na=False)
    assert list(submission.image_id) == list(test.image_id)
    assert [decoded(rle, *masks[0].shape).tolist() for rle in submission.rle] == masks.tolist()
    assert script.learn.validate()[1] > 0.7


@after("sliding_windows")
def test_the_windows_are_all_those_within_one_series_and_one_side_of_the_split(script, printed):
    sold = pd.read_csv("sales.csv").set_index(["store", "day"]).sold.to_dict()
    expected = {"train": [], "valid": []}
    for store, first in sorted(sold):
        days = range(first, first + script.PAST + script.FUTURE)
        window = [sold.get((store, day)) for day in days]
        if None not in window and days[-1] < script.FIRST_VALID_DAY:
            expected["train"].append(window)
        if None not in window and days[script.PAST] >= script.FIRST_VALID_DAY:
            expected["valid"].append(window)
    for name, windows in expected.items():
        assert windows and [torch.cat(item).tolist() for item in getattr(script.dls, name).dataset] == windows

    last_days = range(script.LAST_DAY + 1 - script.PAST, script.LAST_DAY + 1)
    forecast = pd.read_csv("forecast.csv", index_col="store")
    known = torch.tensor([[sold[store, day] for day in last_days] for store in range(6)]).float()
    np.testing.assert_allclose(forecast.loc[range(6)], script.learn.model(known).detach(), rtol=1e-5)
    assert np.abs(forecast - known[:, -7:].numpy()).to_numpy().mean() < 0.1 * known.mean()


@after("duckdb_features")
def test_no_feature_knows_the_future_its_own_label_or_a_validation_label(script, printed):
    payments, labels = pd.read_csv("payments.csv"), pd.read_csv("labels.csv")
    day_of_label = payments.day[labels.id].to_numpy()

    def features(payments, flipped_from):
        flipped = labels.assign(fraud=labels.fraud ^ (day_of_label >= flipped_from))
        return script.with_features(SharedFrame(payments), SharedFrame(flipped)).to_pandas().drop(columns="fraud")

    rows = script.rows.to_pandas()
    assert dict(rows.set_index("id").fraud.dropna()) == dict(labels.set_index("id").fraud)
    rows = rows.drop(columns="fraud")
    pd.testing.assert_frame_equal(features(payments, script.FIRST_VALID_DAY), rows)
    without_future = features(payments[payments.day <= 20], flipped_from=20)
    pd.testing.assert_frame_equal(without_future, rows[rows.day <= 20].reset_index(drop=True))
    assert not features(payments, flipped_from=20).equals(rows)

    assert script.dls.train_ds.items["day"].max() < script.dls.valid_ds.items["day"].min()
    assert script.learn.validate()[1] > 0.9
    assert list(pd.read_csv("submission.csv").id) == sorted(set(payments.id) - set(labels.id))


@after("pseudo_labels")
def test_pseudo_labels_are_trained_on_and_stay_out_of_validation(script, printed):
    (teacher_train, teacher_valid), (student_train, student_valid) = (
        [dl.dataset.items.to_pandas().set_index("id").kind.to_dict() for dl in learn.dls.loaders]
        for learn in (script.teacher, script.student)
    )
    assert student_valid == teacher_valid and student_valid.keys().isdisjoint(teacher_train | student_train)
    assert teacher_train | teacher_valid == pd.read_csv("train.csv", index_col="id").kind.to_dict()

    test = pd.read_csv("test.csv", index_col="id")
    confidence, best = script.teacher.model(torch.tensor(test.to_numpy("float32"))).detach().softmax(1).max(1)
    pseudo = pd.Series(script.KINDS[best.numpy()], test.index)[confidence.numpy() > 0.9].to_dict()
    assert 0 < len(pseudo) < len(test) and student_train == teacher_train | pseudo
    assert script.student.validate()[1] > 0.8
