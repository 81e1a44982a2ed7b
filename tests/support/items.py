"""Small datasets and faults for the tests of workers."""

from pathlib import Path

import torch
from doodles import jitter

from fastai_memsafe import SafeDL


def first_time(name="struck"):
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def raise_error():
    raise OSError("truncated image")


class Numbers:
    def __init__(self, fault=None, at=(13,), always=False, n=40):
        self.fault, self.at, self.always = fault, at, always
        self.items = [f"file_{i}.png" for i in range(n)]

    def __len__(self):
        return len(self.items)

    def __getitem__(self, i):
        if self.fault and i in self.at and (self.always or first_time()):
            self.fault()
        return jitter(torch.tensor([float(i)])), i


def loader(dataset, workers=2, **kwargs):
    return SafeDL(dataset, bs=4, shuffle=True, seed=0, num_workers=workers, **kwargs)


def messages(caught):
    return [str(warning.message) for warning in caught if warning.category is UserWarning]
