"""A small training run with everything random in it, for the benchmarks that disturb one."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
from fastai.vision.all import Learner, MixUp, Rotate, set_seed

from fastai_memsafe import SafeRandomSplitter, safe_dataloaders
from fastai_memsafe.demo import doodle_block, generated_doodles, small_cnn


def noisy_learner(path: Any = ".", **loader_options: Any) -> Learner:
    torch.set_num_threads(1)
    set_seed(0)
    dblock = doodle_block(SafeRandomSplitter(0.05, seed=0)).new(batch_tfms=Rotate())
    dls = safe_dataloaders(dblock, generated_doodles(1000), path=path, bs=16, epoch_size=1600, **loader_options)
    model = small_cnn(dls.c)
    model.insert(len(model) - 1, torch.nn.Dropout(0.2))
    return Learner(dls, model, cbs=MixUp())


def fit_and_digest(learn: Learner, epochs: int, cbs: list[Any]) -> str:
    """A hash of the final weights and of every recorded loss."""
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(epochs, 0.01, cbs=cbs)
    tensors = [*learn.model.state_dict().values(), *learn.recorder.losses]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()
