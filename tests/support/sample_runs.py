"""The scripts that wrote the plain loop and the states in `formats/`. A change makes a sample another experiment."""

import numpy as np
import torch
from fastai.vision import all as fa
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, TensorDataset

from fastai_memsafe import Checkpointer, RandomSamplerWithEpochSize, SafeDataLoader, SafeDL

POINTS = TensorDataset(torch.arange(24.0).reshape(12, 2) / 8, torch.arange(12) % 2)


def plain_loop(crashes):
    """Three epochs of three steps, with gradients pending between them. Gives the steps taken, and the weights."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(2, 2))
    opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
    dl, taken = SafeDL(POINTS, 4, shuffle=True, num_workers=0), []
    parts = {"model": model, "opt": opt, "schedule": schedule, "train": dl}
    with Checkpointer("run", parts, every_batches=5, keep=1) as checkpointer:
        for _ in checkpointer.epochs(3):
            for x, y in dl:
                if checkpointer.steps in crashes:
                    raise OSError("The lights go out.")
                torch.nn.functional.cross_entropy(model(x), y).backward()
                if checkpointer.steps % 2:
                    opt.step()
                    opt.zero_grad()
                taken.append(checkpointer.steps)
                checkpointer.step()
            schedule.step()
    return taken, model[1].weight.flatten().tolist()


def weighted_loader(seed):
    return SafeDL(range(12), 3, num_workers=0, epoch_size=6, seed=seed, weights=np.arange(12) < 6)


def sampled_loader(seed):
    sampler = RandomSampler(range(6), generator=torch.Generator().manual_seed(seed))
    return SafeDL(range(6), 3, num_workers=0, seed=seed, sampler=sampler)


def two_passes(dl):
    return [[batch.tolist() for batch in dl] for _ in range(2)]


class Rows(fa.Callback):
    """Lists the training rows, and cancels the fit after `most` batches."""

    run_valid = False

    def __init__(self, most=None):
        self.seen, self.most = [], most

    def after_batch(self):
        self.seen.append((self.x[:, 0] * 4).int().tolist())
        if len(self.seen) == self.most:
            raise fa.CancelFitException


def mining_learner(miner):
    """It learns nothing, so that each row's loss depends on no checkpoint."""
    fa.set_seed(0)
    dls = fa.DataLoaders(SafeDL(POINTS, 4, shuffle=True, num_workers=0), SafeDL(POINTS, num_workers=0))
    return fa.Learner(dls, torch.nn.Linear(2, 2), fa.CrossEntropyLossFlat(), lr=0.0, cbs=miner)


def loop_with_adam(crashes):
    """Two epochs of three steps, over torch's loader and our sampler. Gives the last layer's weights."""
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    opt = torch.optim.AdamW(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=6)
    dl = DataLoader(POINTS, 4, sampler=RandomSamplerWithEpochSize(POINTS, 12, seed=0))
    with Checkpointer(
        "run", {"model": model, "opt": opt, "schedule": schedule, "train": dl}, 4, keep=1
    ) as checkpointer:
        for _ in checkpointer.epochs(2):
            for x, y in dl:
                if checkpointer.steps in crashes:
                    raise OSError("The lights go out.")
                torch.nn.functional.cross_entropy(model(x), y).backward()
                opt.step(), opt.zero_grad(), schedule.step()
                checkpointer.step()
    return model.weight.flatten().tolist()


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(7))


def torch_loader(seed):
    return SafeDataLoader(range(6), 2, shuffle=True, generator=torch.Generator().manual_seed(seed))


def stream_loader(seed):
    return SafeDataLoader(Numbers(), 2, seed=seed)
