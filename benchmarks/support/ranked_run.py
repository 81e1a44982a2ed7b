"""A small training loop for one rank or several. Run as a script, it is a rank under torchrun."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fastai_memsafe import Checkpointer


def built(kind, rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3))
    if kind == "own head":
        model[2].weight.data += rank
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["2.weight", "2.bias"])
    if kind == "FSDP2":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        for part in (model[0], model):
            fully_shard(part, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    elif dist.is_initialized():
        model = DistributedDataParallel(model)
    if kind == "ZeRO":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def note(step):
    """What a run is told comes from the environment, since a variable would be one of its settings."""
    if str(step) == os.getenv("DIES_AT"):
        os._exit(9)
    if str(step) == os.getenv("WAITS_AT"):
        Path("waiting").touch()
        time.sleep(600)


def train(folder, kind="DDP", steps=12, **options):
    """Gives the step that it began with, and this rank's weights. All ranks share the 8 rows of a step."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model, opt = built(kind, rank)
    schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
    parts = {"model": model, "opt": opt, "schedule": schedule}
    with Checkpointer(folder, parts, every_batches=3, **options) as checkpointer:
        first = checkpointer.steps
        Path("training").touch()
        while checkpointer.steps < steps:
            note(checkpointer.steps)
            model(torch.randn(8, 4)[rank::size]).square().mean().backward()
            opt.step(), opt.zero_grad(), schedule.step()
            checkpointer.step()
    whole = [one.full_tensor() if kind == "FSDP2" else one for one in model.parameters()]
    return first, torch.cat([one.detach().flatten() for one in whole]).tolist()


def as_rank(rank, size, meeting, work, *args, **options):
    """`meeting` is the absolute path of a file that does not exist yet."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=size)
    return work(*args, **options)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    Path("result.json").write_text(json.dumps([dist.get_rank(), *train(sys.argv[1])]))
    dist.destroy_process_group()
