"""Batches on their way to a CUDA device. Skipped without one."""

import pytest
import torch
from fastai.vision.all import IntToFloatTensor, TensorImage

from fastai_memsafe import SafeDL

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def pictures(**options):
    def picture(i):
        return TensorImage(torch.full((3, 256, 256), i, dtype=torch.uint8)), i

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
