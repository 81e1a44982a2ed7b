"""Batches on their way to a CUDA device. Skipped without one."""

import threading
import time

import pytest
import torch
from fastai.vision.all import IntToFloatTensor, TensorImage

from fastai_memsafe import SafeDataLoader, SafeDL
from fastai_memsafe.data.batches import delivery

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def pictures(size=256, **options):
    def picture(i):
        return TensorImage(torch.full((3, size, size), i, dtype=torch.uint8)), i

    return SafeDL(range(128), bs=4, seed=0, after_item=picture, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_pinned(workers):
    torch.cuda.init()
    assert all(
        x.is_pinned() and y.is_pinned() and type(x) is TensorImage
        for x, y in pictures(num_workers=workers, pin_memory=True)
    )


def test_pinned_memory_is_not_reused_while_its_copy_waits_behind_other_work():
    work, kept = torch.rand(4096, 4096, device="cuda"), []
    for batch in pictures(num_workers=2, pin_memory=True, device="cuda"):
        kept.append(batch)
        for _ in range(10):
            work @ work
    for number, (x, y) in enumerate(kept):
        wanted = list(range(4 * number, 4 * number + 4))
        assert x.is_cuda and x.amin((1, 2, 3)).tolist() == x.amax((1, 2, 3)).tolist() == y.tolist() == wanted


@pytest.mark.parametrize("pin_memory", [False, True])
def test_a_batch_is_not_overwritten_while_a_queued_step_has_yet_to_read_it(pin_memory, monkeypatch):
    senders, to_device = set(), delivery.to_device
    monkeypatch.setattr(delivery, "to_device", lambda *a, **k: senders.add(threading.get_ident()) or to_device(*a, **k))
    work, seen = torch.rand(8192, 8192, device="cuda"), []
    for x, y in pictures(num_workers=2, pin_memory=pin_memory, device="cuda", size=512):
        for _ in range(3):
            work @ work
        seen.append(torch.stack([x.amin((1, 2, 3)), x.amax((1, 2, 3)), y]))
        assert type(x) is TensorImage
        time.sleep(0.01)
    assert torch.cat(seen, 1).tolist() == [list(range(128))] * 3 and len(senders) == 1 + pin_memory


def test_a_tensor_that_is_in_a_batch_twice_arrives_twice():
    def twice(rows):
        return (batch := torch.tensor(rows)), batch, {"sparse": torch.eye(2).to_sparse()}

    for x, y, rest in SafeDL(range(16), 1, num_workers=1, pin_memory=True, device="cuda", collate_fn=twice):
        assert (x.add_(1) - y).item() == 1 and rest["sparse"].is_cuda
        time.sleep(0.02)


def test_a_plain_loop_gets_pinned_batches_to_send_itself():
    items, kept = [torch.full((2**18,), float(number)) for number in range(32)], []
    for batch in SafeDataLoader(items, 2, num_workers=2, pin_memory=True):
        assert batch.is_pinned()
        kept.append(batch.cuda(non_blocking=True))
        time.sleep(0.01)
    assert torch.equal(torch.cat(kept).cpu(), torch.stack(items))


def test_the_cuda_generator_is_not_set_for_transforms_that_do_not_draw(monkeypatch):
    settings = []
    dl = pictures(num_workers=0, device="cuda", after_batch=IntToFloatTensor())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda *args: settings.append(args))
    assert len(list(dl)) == 32 and settings == []


def test_random_batch_transforms_repeat_and_leave_the_models_stream_alone():
    def noise(x: TensorImage):
        return x + torch.rand(x.shape, device=x.device)

    before = torch.cuda.get_rng_state()
    first, second = (
        [x.sum().item() for x, _ in pictures(num_workers=n, device="cuda", after_batch=noise)] for n in (0, 2)
    )
    assert first == second and torch.equal(torch.cuda.get_rng_state(), before)
