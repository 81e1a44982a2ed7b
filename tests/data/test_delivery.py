"""The way to the device, as far as it can be followed without one. tests/devices has the rest."""

import gc
import weakref
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from fastai.vision.all import IntToFloatTensor, Normalize, RandomErasing, TensorCategory, TensorImage

from fastai_memsafe import SafeDL
from fastai_memsafe.core.workers import pool
from fastai_memsafe.data.batches import delivery

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    ids: torch.Tensor
    text: str


def as_it_is(batch, **options):
    return SafeDL([batch], bs=None, create_batch=lambda b: b, retain=lambda made, _: made, **options)


@pytest.fixture
def pinned(monkeypatch):
    tensors = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: tensors.append(x) or x.as_subclass(torch.Tensor))
    return tensors


def test_pinning_keeps_types(pinned):
    (batch,) = SafeDL([(TensorImage([1]), TensorCategory(0))], bs=1, num_workers=1, pin_memory=True)
    assert len(pinned) == 2 and [type(part) for part in batch] == [TensorImage, TensorCategory]


def test_a_workers_tensors_are_read_straight_into_the_pinned_blocks(pinned, monkeypatch):
    blocks = []

    def allocate(size):
        blocks.append(torch.empty(size, dtype=torch.uint8))
        return blocks[-1]

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(pool, "pinned_bytes", allocate)
    sent = (TensorImage(torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last)), np.arange(3), torch.arange(5))
    ((image, array, ids),) = as_it_is(sent, num_workers=1, pin_memory=True)
    assert [image.untyped_storage(), ids.untyped_storage()] == [block.untyped_storage() for block in blocks]
    assert torch.equal(image, sent[0]) and image.stride() == sent[0].stride() and torch.equal(ids, sent[2])
    assert array.tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_tensor_comes_from_a_worker(layout):
    ((edges,),) = as_it_is((torch.eye(3).to_sparse(layout=layout),), num_workers=1)
    assert edges.layout == layout and torch.equal(edges.to_dense(), torch.eye(3))
    kept = weakref.ref(edges)
    del edges
    gc.collect()
    assert kept() is None


def test_every_kind_of_batch_reaches_the_device():
    x = torch.zeros(2)
    (batch,) = as_it_is(
        OrderedDict(pair=Pair(TensorImage(x), [x]), record=Record(x, "a")), num_workers=0, device="meta"
    )
    assert type(batch) is OrderedDict and type(batch["pair"].left) is TensorImage and batch["record"].text == "a"
    assert batch["pair"].left.is_meta and batch["pair"].right[0].is_meta and batch["record"].ids.is_meta


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    sequences = [torch.ones(3), torch.ones(2)]
    (packed,) = SafeDL(sequences, bs=2, num_workers=0, device="meta", collate_fn=torch.nn.utils.rnn.pack_sequence)
    assert packed.data.is_meta and packed.batch_sizes.tolist() == [2, 2, 1]


@pytest.mark.parametrize("pin_memory", [False, True])
def test_only_a_pinned_batch_is_copied_without_blocking(pin_memory, pinned, monkeypatch):
    copies = []
    monkeypatch.setattr(delivery, "to_device", lambda x, device, non_blocking: copies.append(non_blocking) or x)
    list(as_it_is((torch.zeros(1), torch.ones(1)), num_workers=0, device="cuda", pin_memory=pin_memory))
    assert copies == [pin_memory] * 2


@pytest.mark.parametrize(
    ("extra", "is_seeded"),
    [([], False), ([RandomErasing()], True), ([lambda x: x], True)],
    ids=["plain", "fastai", "own"],
)
def test_generators_are_set_only_where_a_batch_transform_may_draw(extra, is_seeded, monkeypatch):
    seeded, real = [], delivery.own_randomness
    tfms = [IntToFloatTensor(), Normalize.from_stats([0.5], [0.5], cuda=False), *extra]
    dl = SafeDL([(TensorImage(torch.full((1, 4, 4), 255, dtype=torch.uint8)),)], bs=1, num_workers=0, after_batch=tfms)
    monkeypatch.setattr(delivery, "own_randomness", lambda *args: seeded.append(1) or real(*args))
    ((images,),) = dl
    assert bool(seeded) == is_seeded and images.median() == 1
