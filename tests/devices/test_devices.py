"""Resume off the CPU: on CUDA and MPS where there is one, and always on torch's `lazy` backend.

Like a GPU, that backend refuses tensors of mixed devices. It cannot be started twice or undone, so each test forks.
"""

import os
import warnings

import pytest
import torch
from fastai.vision import all as fa
from processes import in_child
from resuming import Crash, crash, saver, working_in
from torch import nn

from fastai_memsafe import SafeDL

os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # The usual check would spoil CUDA for forked children.
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")
DEVICES = ["lazy", pytest.param("cuda", marks=needs_cuda), pytest.param("mps", marks=needs_mps)]


def on(device, script):
    def started():
        warnings.simplefilter("error", UserWarning)
        if device == "lazy":
            import torch._lazy.ts_backend

            torch._lazy.ts_backend.init()
        return script()

    return started() if device == "mps" else in_child(started)  # Metal does not survive a fork.


class Moving(fa.Callback):
    def before_fit(self):
        self.average, self.count = [p.detach().clone() for p in self.learn.model.parameters()], torch.zeros(1)

    def after_step(self):
        self.average = [
            0.9 * a + 0.1 * p.detach() for a, p in zip(self.average, self.learn.model.parameters(), strict=True)
        ]
        self.count += torch.ones(1)
        if self.average[0].device.type == "lazy":
            torch._lazy.mark_step()

    def state_dict(self):
        return {"average": self.average, "count": self.count}

    def load_state_dict(self, state):
        self.average, self.count = state["average"], state["count"]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.hidden = nn.Linear(4, 1), 0

    def forward(self, x):
        output = self.layer(x) + self.hidden / 2
        self.hidden = output.detach()
        return output


def train(watch, device, prepare=fa.noop):
    fa.set_seed(0)
    rows = [(x, x.sum(0, keepdim=True)) for x in torch.randn(24, 4)]
    dls = fa.DataLoaders(SafeDL(rows[:16], 4, True, 0), SafeDL(rows[16:], 4, False, 0), device=torch.device(device))
    learn = prepare(fa.Learner(dls, Recurrent().to(device), nn.MSELoss()).remove_cb(fa.ProgressCallback))
    learn.fit_one_cycle(2, 0.01, cbs=[saver(every_batches=5), average := Moving(), watch])
    assert (average.average[0].device.type, average.count.device.type) == (device, "cpu")
    return [*learn.model.layer.weight.cpu().flatten().tolist(), *average.average[0].cpu().flatten().tolist()]


def resumed_and_unbroken(device, prepare=fa.noop):
    crash(train, 6, device=device, prepare=prepare)
    resumed = train(watch := Crash(), device, prepare)
    assert watch.trained == ((1, 1), 3)
    with working_in("unbroken"):
        return resumed, train(Crash(), device, prepare)


@pytest.mark.parametrize("device", DEVICES)
def test_state_comes_back_on_its_device(device):
    resumed, unbroken = on(device, lambda: resumed_and_unbroken(device))
    assert resumed == unbroken


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("step", [1, -1], ids=["to the CPU", "from the CPU"])
def test_a_checkpoint_moves_between_devices(device, step):
    class AtTheSave(Crash):
        def __call__(self, event_name):
            if event_name == "before_batch" and self.learn.training and self.learn.train_iter == 5:
                model = self.learn.model
                optimizer = self.learn.opt.state[model.layer.weight]["grad_avg"]
                tensors = [model.layer.weight, model.hidden, optimizer, *self.learn.moving.average]
                self.found = [one.tolist() for one in tensors], {one.device.type for one in tensors}
            super().__call__(event_name)

    def script():
        with pytest.raises(InterruptedError):
            train(first := AtTheSave(6), before)
        train(second := AtTheSave(), after)
        return first.found[0], second.found, second.trained

    before, after = [device, "cpu"][::step]
    saved, found, trained = on(device, script)
    assert found == (saved, {after}) and trained == ((1, 1), 3)


@needs_cuda
@pytest.mark.parametrize("method", ["to_fp16", "to_bf16", "to_non_native_fp16"])
def test_mixed_precision(method):
    resumed, unbroken = on("cuda", lambda: resumed_and_unbroken("cuda", getattr(fa.Learner, method)))
    assert resumed == unbroken


@pytest.mark.parametrize("device", DEVICES)
def test_a_ranks_loader_follows_its_model(device):
    pytest.importorskip("accelerate")

    def script():
        os.environ["WORLD_SIZE"] = "1"

        def note(batch):
            seen.append(batch[0].device.type)
            return batch

        seen, rows = [], [(x, x) for x in torch.randn(8, 1)]
        dl = SafeDL(rows, 4, num_workers=0, after_batch=fa.ItemTransform(note))
        learn = fa.Learner(fa.DataLoaders(dl, dl, device="cpu"), nn.Linear(1, 1), nn.MSELoss())
        seen.clear()
        learn.validate(cbs=fa.Callback(before_fit=lambda callback: callback.learn.model.to(device)))
        return seen[-2:]

    assert on(device, script) == [device] * 2
