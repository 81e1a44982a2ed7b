"""Whole runs as people make them on a GPU, where kernels do not repeat bit for bit. Skipped without CUDA."""

import os
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision import all as fa
from processes import in_child
from resuming import Crash, crash, saver
from torch import nn

from fastai_memsafe import (
    Checkpointer,
    RAMTrackerCallback,
    SafeDataLoader,
    iter_preds,
    safe_dataloaders,
    write_preds,
)

os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # The usual check would spoil CUDA for forked children.
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

PICTURES = np.random.default_rng(0).integers(0, 256, (160, 64, 64, 3), dtype=np.uint8)


def resnet(precision=None, seed=0, **options):
    """Has 8 training batches in an epoch, augmented on the GPU."""
    if seed is not None:
        fa.set_seed(seed)
    block = fa.DataBlock(
        (fa.ImageBlock, fa.CategoryBlock),
        get_x=lambda row: PICTURES[row["number"]],
        get_y=lambda row: row["number"] % 4,
        splitter=fa.RandomSplitter(0.2, seed=seed),
        batch_tfms=[*fa.aug_transforms(), fa.Normalize.from_stats(*fa.imagenet_stats)],
    )
    dls = safe_dataloaders(block, pd.DataFrame({"number": range(160)}), bs=16, num_workers=2)
    learn = fa.vision_learner(dls, fa.resnet18, pretrained=False, metrics=fa.accuracy, **options)
    return (getattr(learn, precision)() if precision else learn).remove_cb(fa.ProgressCallback)


def fit(watch, **options):
    warnings.simplefilter("error", UserWarning)
    learn = resnet(**options)
    learn.fit_one_cycle(3, 1e-3, cbs=[saver(every_batches=5), RAMTrackerCallback(), watch])
    assert next(learn.model.parameters()).is_cuda
    return watch.trained, sum(one.double().sum().item() for one in learn.model.parameters())


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("precision", [None, "to_fp16", "to_bf16"])
def test_a_fit_resumes_and_its_rerun_loads_the_weights(precision, seed):
    in_child(crash, fit, 14, precision=precision, seed=seed)
    trained, weights = in_child(fit, Crash(), precision=precision, seed=seed)
    assert trained == ((1, 2), 14)
    assert in_child(fit, Crash(), precision=precision, seed=seed) == ((None, 0), weights)


def test_another_loss_is_another_run():
    in_child(crash, fit, 14, precision="to_fp16")
    with pytest.raises(AssertionError, match="OtherRunError"):
        in_child(fit, Crash(), precision="to_fp16", loss_func=fa.LabelSmoothingCrossEntropy())


def test_written_predictions_are_those_of_get_preds():
    def script():
        learn = resnet("to_fp16")
        learn.fit(1)
        streamed = torch.cat([preds for _, preds in iter_preds(learn, learn.dls.valid)])
        write_preds(learn, learn.dls.valid, "preds.csv")
        assert len(pd.read_csv("preds.csv")) == 32
        return streamed.numpy(), learn.get_preds()[0].numpy()

    np.testing.assert_allclose(*in_child(script), atol=1e-3)


def plain_loop(dies_at, dtype, is_compiled):
    warnings.simplefilter("error", UserWarning)
    torch.manual_seed(0)
    rows = [(torch.from_numpy(one).permute(2, 0, 1) / 255, number % 4) for number, one in enumerate(PICTURES)]
    dl = SafeDataLoader(rows, 16, shuffle=True, num_workers=2, pin_memory=True)
    model = nn.Sequential(fa.resnet18(num_classes=32), nn.Dropout(), nn.Linear(32, 4)).cuda()
    model = torch.compile(model, backend="aot_eager") if is_compiled else model
    opt = torch.optim.AdamW(model.parameters(), fused=True)
    scaler, schedule = torch.amp.GradScaler(), torch.optim.lr_scheduler.CosineAnnealingLR(opt, 30)
    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler")
    with Checkpointer("run", {"model": model, "opt": opt, "train": dl}, every_batches=6) as checkpointer:
        first = checkpointer.steps
        for _ in checkpointer.epochs(3):
            for x, y in dl:
                if checkpointer.steps == dies_at:
                    raise InterruptedError
                with torch.autocast("cuda", dtype):
                    loss = nn.functional.cross_entropy(model(x.cuda(non_blocking=True)), y.cuda(non_blocking=True))
                opt.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(opt)
                scaler.update()
                schedule.step()
                checkpointer.step()
    return first, checkpointer.steps, schedule.last_epoch


@pytest.mark.parametrize(("dtype", "is_compiled"), [(torch.float16, False), (torch.bfloat16, True)])
def test_a_plain_loop_with_a_scaler_and_a_fused_optimizer(dtype, is_compiled):
    with pytest.raises(AssertionError, match="InterruptedError"):
        in_child(plain_loop, 16, dtype, is_compiled)
    assert in_child(plain_loop, None, dtype, is_compiled) == (12, 30, 30)


def sharded_loop(dies_at, folder):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3)).cuda())
    opt, average = torch.optim.Adam(model.parameters()), [one.detach().clone() for one in model.parameters()]
    with Checkpointer(folder, {"model": model, "opt": opt}, every_batches=3) as checkpointer:
        first = checkpointer.steps
        for step in checkpointer.range(8):
            if step == dies_at:
                raise InterruptedError
            model(torch.randn(8, 4).cuda()).square().mean().backward()
            if step % 2:
                opt.step(), opt.zero_grad()
            for mean, weight in zip(average, model.parameters(), strict=True):
                mean.lerp_(weight.detach(), 0.1)
            checkpointer.step()
    return first, [one.full_tensor().tolist() for one in (*model.parameters(), *average)]


def test_fsdp2_over_nccl_on_one_rank():
    with pytest.raises(AssertionError, match="InterruptedError"):
        in_child(sharded_loop, 5, "run")
    assert in_child(sharded_loop, None, "run") == (3, in_child(sharded_loop, None, "unbroken")[1])
