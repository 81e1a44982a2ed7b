"""Tensors of two ranks that share one CUDA device. Skipped without one."""

import os

import pytest
import torch
import torch.distributed as dist

from fastai_memsafe.core.system.gathering import gather_tensors
from fastai_memsafe.core.system.ranks import Ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def gathers(rank, meeting):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    own = torch.full((rank + 1,), rank + 5, device="cuda", dtype=torch.bfloat16), torch.tensor(rank)
    found = [(x.is_cuda, x.tolist(), y.is_cuda, y.item()) for x, y in gather_tensors(Ranks(together=True), own)]
    assert found == [(True, [5], False, 0), (True, [6, 6], False, 1)]
    dist.destroy_process_group()


def test_each_tensor_stays_on_its_kind_of_device(tmp_path):
    torch.multiprocessing.spawn(gathers, (tmp_path / "meeting",), nprocs=2)
