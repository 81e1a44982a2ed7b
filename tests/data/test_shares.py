"""Ranks that validate together gather no more than their metrics need, and score as one process does."""

import pytest
import torch
from fastai.vision import all as fa
from ranks import on_two_ranks, results, together, two_ranks
from torch import nn

from fastai_memsafe import SafeDL
from fastai_memsafe.core.system.gathering import gather_tensors
from fastai_memsafe.core.system.ranks import Ranks

CLASSES, ROWS, BS = 5, 27, 4  # The last step has three rows, so the second rank pads.


def spread(pred, target):
    return pred.std()


def cases():
    """Targets, a loss, metrics and callbacks, and whether the predictions must be gathered for them."""
    tags, floats = torch.randint(CLASSES, (ROWS, 6)), torch.rand(ROWS, CLASSES, 6)
    tags[4:8], tags[8:11] = 0, 0  # One rank has no target that counts, and then few.
    flat, top = fa.CrossEntropyLossFlat(axis=1), fa.partial(fa.accuracy, axis=1)
    weighted = nn.CrossEntropyLoss(torch.rand(CLASSES), ignore_index=0)
    f1 = fa.F1Score(axis=1, average="macro")
    reader = fa.Callback(after_batch=lambda cb: cb.pred.sum())
    yield tags, flat, [top, fa.Perplexity(), f1, fa.DiceMulti(), fa.JaccardCoeff()], [], False
    yield tags, weighted, [fa.partial(fa.error_rate, axis=1)], [fa.TerminateOnNaNCallback()], False
    yield floats.round(), fa.BCEWithLogitsLossFlat(), [fa.accuracy_multi], [], False
    yield floats, fa.MSELossFlat(), [fa.rmse], [], False
    yield tags, flat, [top, spread], [], True
    yield tags, flat, [top], [reader], True
    yield tags, nn.CrossEntropyLoss(reduction="sum"), [], [], True
    yield floats, lambda pred, target: (pred - target).square().mean().sqrt(), [], [], True


def test_scores_are_a_single_processs_and_predictions_travel_only_if_they_must():
    def script(rank, strike):
        torch.manual_seed(0)
        sizes, scores, fill = [], [], Ranks.fill
        Ranks.fill = lambda ranks, tensor, source: sizes.append(tensor.nbytes) or fill(ranks, tensor, source)
        for targets, loss, metrics, callbacks, travels in cases():
            rows = list(zip(torch.randn(ROWS, 3, 6), targets, strict=True))
            train, valid, whole_steps = (SafeDL(rows, bs, num_workers=0) for bs in (BS, BS, 2 * BS))
            model = nn.Conv1d(3, CLASSES, 1)
            learn = fa.Learner(fa.DataLoaders(train, valid), model, loss, metrics=metrics, cbs=callbacks)
            sizes.clear()
            with together(learn):
                scores.append(list(learn.validate()))
            assert scores[-1] == pytest.approx(list(learn.validate(dl=whole_steps)), rel=1e-5)
            is_kept_by_a_metric = fa.rmse in metrics
            assert (BS * CLASSES * 6 * 4 in sizes) == (travels or is_kept_by_a_metric)
        return scores

    first, second = results(on_two_ranks(script))
    assert first == second


def test_tensors_of_any_shape_and_type_are_gathered_as_they_are():
    def value(rank):
        image = fa.TensorImage(torch.arange(6.0 + 6 * rank).view(2, -1).T, img_size=rank)
        return {"image": image, "rest": [torch.tensor(rank == 1), torch.ones(rank, 2).bfloat16(), "name", None]}

    def described(found):
        tensors = [found["image"], *found["rest"][:2]]
        return [(type(x), vars(x), x.dtype, x.shape, x.tolist()) for x in tensors], found["rest"][2:]

    def script():
        torch.distributed.init_process_group("gloo")
        ranks = Ranks(together=True)
        assert [described(one) for one in gather_tensors(ranks, value(ranks.rank))] == [
            described(value(rank)) for rank in range(2)
        ]

    two_ranks(script)
