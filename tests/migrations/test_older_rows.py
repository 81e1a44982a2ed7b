"""Unfinished runs of version 2 whose unchanged scripts read or split their rows in another way today."""

import os
import shutil
import signal

import pytest
import released_tables as scripts
import torch
from fastai.callback.core import Callback
from places import FORMATS
from processes import Child, in_child

from fastai_memsafe.core.checkpoint.choice import OtherRunError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# What the release gave without a stop. Each sample has taken 2 of its 8 steps.
UNBROKEN = {
    "rare_ids": [0.014387, 0.001007, 0.011093, -0.015544],
    "ratings": [0.13791, -0.099562, -0.229445, -0.226054],
    "empty_category": [0.382587, -0.468558, -0.1617, -0.503662],
    "part_of_a_frame": [0.216367, 0.117537],
    "ordered_category": [-0.422707, -0.346483, -0.421101, -0.389334],
    "plain_loop": [-0.494187, 0.037315],
}
QUICK = ("rare_ids", "part_of_a_frame")


class Steps(Callback):
    """Counts them, and sends its process a signal at the `last`."""

    def __init__(self, last=None, number=signal.SIGKILL):
        self.count, self.last, self.number = 0, last, number

    def identity(self):
        return {}

    def after_step(self):
        self.count += 1
        if self.count == self.last:
            os.kill(os.getpid(), self.number)


def unpacked(name):
    shutil.copytree(FORMATS / "tables-v2" / name, "models/checkpoint")
    return getattr(scripts, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in UNBROKEN]
)
def test_the_unchanged_script_goes_on_also_after_another_kill(name, capfd):
    script = unpacked(name)
    assert Child(script, Steps(last=4)).wait() == -signal.SIGKILL
    weights, count = in_child(lambda: (script(steps := Steps()), steps.count))
    assert weights == pytest.approx(UNBROKEN[name], abs=1e-4) and count == 4
    printed = capfd.readouterr().out
    assert printed.count("Resuming at") == 2 and "afresh" not in printed and "changes" not in printed


@pytest.mark.slow
def test_a_resized_model_goes_on_after_ctrl_c_and_is_loaded_once_finished():
    def cell_run_twice():
        learn = scripts.rare_ids_learner()
        kept_graph = learn.model.embeds[0](torch.tensor([0]))  # As `lr_find` leaves one
        with pytest.raises(KeyboardInterrupt):
            scripts.trained(learn, Steps(last=1, number=signal.SIGINT))
        weights, embedding = scripts.trained(learn, Steps()), learn.model.embeds[0]
        return weights, embedding.num_embeddings, len(learn.dls.classes["user"]), kept_graph.requires_grad

    script, unbroken = unpacked("rare_ids"), pytest.approx(UNBROKEN["rare_ids"], abs=1e-4)
    assert in_child(cell_run_twice) == (unbroken, 20, 20, True)
    assert in_child(lambda: (script(steps := Steps(), resume=True), steps.count)) == (unbroken, 4)


@pytest.mark.slow
def test_other_layers_train_afresh_on_todays_rows():
    unpacked("rare_ids")
    afresh = in_child(lambda: scripts.trained(scripts.rare_ids_learner(layers=[3]), Steps()))
    assert afresh == in_child(lambda: scripts.trained(scripts.rare_ids_learner(layers=[3]), Steps(), resume=False))


@pytest.mark.slow
def test_a_failed_proof_gives_todays_rows_and_shapes_back(monkeypatch):
    def with_another_loss(**options):
        monkeypatch.setattr(torch.nn.functional, "mse_loss", lambda x, y, **_: (x - y).abs().mean())
        return script(Steps(), **options)

    script = unpacked("empty_category")
    assert Child(script, Steps(last=4)).wait() == -signal.SIGKILL
    assert in_child(with_another_loss) == in_child(with_another_loss, resume=False)


def test_a_run_that_filtered_by_empty_cells_is_refused_with_its_step():
    script = unpacked("filtered")
    with pytest.raises(OtherRunError) as refusal:
        script(Steps())
    step = next(part for part in str(refusal.value).split("`") if part.startswith("rows.assign"))
    weights = script(steps := Steps(), upgrade=lambda rows: eval(step))
    assert weights == pytest.approx([-0.132254, 0.100834], abs=1e-5) and steps.count == 4
