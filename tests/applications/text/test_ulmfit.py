"""A language model, then a classifier on its encoder: killed and resumed, on two ranks, and from an export."""

import warnings
from pathlib import Path

import pandas as pd
import pytest
import torch
from doodles import describe
from fastai.text import all as text
from places import FORMATS
from ranks import on_two_ranks, results, together
from resuming import Strike, finish, outcome, run, saver, unseed
from texts import SPACES, classifier, language_learner, queries

from fastai_memsafe import SafeTextDataLoaders, SharedFrame


def ulmfit(strike, rows, sizes, workers=0, **options):
    """It sets no seed for its splits or its loaders. Only a first run draws the same numbers each time."""
    warnings.filterwarnings("error", category=UserWarning, module="test_ulmfit")
    if Path("models").exists():
        unseed()
    else:
        text.set_seed(0)
        torch.manual_seed(2**40)  # As large as a seed that torch draws by itself
    options = {"text_col": "text", "bs": 8, "num_workers": workers, **options}
    dls_lm = SafeTextDataLoaders.from_df(rows, is_lm=True, seq_len=14, epoch_size=sizes[0], **options)
    language_model = language_learner(dls_lm)
    language_model.fit_one_cycle(2, 0.01, cbs=[saver(fname="language"), strike])
    language_model.save_encoder("encoder")
    first = outcome(language_model)
    dls = SafeTextDataLoaders.from_df(
        rows, label_col="category", text_vocab=dls_lm.vocab, epoch_size=sizes[1], **options
    )
    learn = classifier(dls).load_encoder("encoder")
    learn.unfreeze()
    learn.fit_one_cycle(2, 0.01, cbs=[saver(fname="classifier"), strike])
    return first["weights"], outcome(learn), strike.batches


def assert_each_stage_resumes(**kwargs):
    *expected, steps = finish(ulmfit, folder="unbroken", **kwargs)
    in_first_stage = steps.index((0, 0), 1)
    # Each kill comes one step after a checkpoint in mid-epoch, so that the hidden state matters.
    for folder, taken in (("language", 3), ("classifier", in_first_stage + 3)):
        assert run(ulmfit, Strike("after_step", taken), folder, **kwargs).code < 0
        *resumed, resumed_steps = finish(ulmfit, folder=folder, workers=1, **kwargs)
        assert resumed_steps == steps[taken - 1 :] and resumed_steps[0] == (0, 2)
        assert resumed == expected


@pytest.mark.slow
def test_each_stage_resumes_exactly():
    assert_each_stage_resumes(rows=queries(30), sizes=(None, None), tok_tfm=SPACES, bs=6)


@pytest.mark.slow
def test_each_stage_resumes_exactly_on_banking77(real_data):
    rows = SharedFrame.from_files(real_data / "banking77" / "train.csv")
    # Every eighth query keeps all 77 classes. A small validation set keeps the test short.
    assert_each_stage_resumes(rows=rows[::8], sizes=(40, 32), valid_pct=0.01, tok_tfm=SPACES)


def test_two_ranks_continue_their_own_strips_and_validate_as_one_process():
    def script(rank, strike):
        text.set_seed(rank)  # The ranks draw different splits, and take over the first one's.
        options = {"is_lm": True, "tok_tfm": SPACES, "bs": 2, "seq_len": 20, "num_workers": 0}
        learn = language_learner(SafeTextDataLoaders.from_df(queries(30), **options), metrics=text.accuracy)
        seen = []
        record = text.Callback(after_step=lambda cb: seen.append((cb.x.tolist(), cb.y.tolist())))
        with together(learn):
            learn.fit(1, cbs=record)
            of_both = learn.validate()
        whole_steps = learn.dls.train.new(bs=4)
        whole_steps.load_state_dict({**whole_steps.state_dict(), "epoch": 0, "row": 0})
        own = slice(2 * rank, 2 * rank + 2)
        assert seen == [(x[own].tolist(), y[own].tolist()) for x, y in whole_steps] and len(seen) > 3
        assert list(of_both) == pytest.approx(list(learn.validate(dl=learn.dls.valid.new(bs=4))), abs=1e-5)
        return describe(dict(learn.model.named_parameters()))

    first, second = results(on_two_ranks(script))
    assert first == second


@pytest.mark.slow
def test_two_ranks_resume_with_their_own_hidden_states():
    def script(rank, strike):
        text.set_seed(0)
        options = {"is_lm": True, "tok_tfm": SPACES, "seed": 0, "bs": 2, "seq_len": 20, "num_workers": 0}
        learn = language_learner(SafeTextDataLoaders.from_df(queries(30), epoch_size=16, **options))
        with together(learn):
            learn.fit(2, cbs=[saver(), strike])
        return outcome(learn), strike.batches

    killed = on_two_ranks(script, Strike("after_step", 7), Strike("after_step", 7))
    assert all(child.code for child in killed)
    resumed, unbroken = (results(on_two_ranks(script, folder=folder)) for folder in ("run", "unbroken"))
    for (result, batches), (expected, _) in zip(resumed, unbroken, strict=True):
        assert result == expected and batches == [(1, 2), (1, 3)]


@pytest.mark.filterwarnings("ignore:.*pickle")
def test_a_language_model_export_of_version_1():
    learn = text.load_learner(FORMATS / "export-language-v1.pkl")
    torch.manual_seed(0)
    assert learn.predict("a b", 4, temperature=0.01, no_bar=True) == "a b c d a b"
    test_dl = learn.dls.test_dl(pd.DataFrame({"text": ["a b c d"] * 3}))
    assert [tuple(x.shape) for x, _ in test_dl] == [(2, 4), (2, 3)]
