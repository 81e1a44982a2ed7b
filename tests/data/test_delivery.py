"""The way to the device, as far as it can be followed without one. tests/devices has the rest."""

import gc
import threading
import time
import weakref
from collections import OrderedDict, namedtuple
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from fastai.vision.all import IntToFloatTensor, Normalize, RandomErasing, TensorCategory, TensorImage
from processes import in_child

from fastai_memsafe import SafeDataLoader, SafeDL
from fastai_memsafe.core.loader import delivery as core_delivery
from fastai_memsafe.core.workers import pool
from fastai_memsafe.core.workers.courier import courier
from fastai_memsafe.core.workers.worker import Worker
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


@pytest.fixture
def blocks(pinned, monkeypatch):
    """The pinned memory that is given out, with the thread that asked for each block."""
    given = []

    def allocate(size):
        given.append(torch.empty(size, dtype=torch.uint8))
        given[-1].thread = threading.current_thread()
        return given[-1]

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(pool, "pinned_bytes", allocate)
    return given


@pytest.fixture
def quick_workers(monkeypatch):
    """Whenever the loader looks, the next batch has been made."""
    notice = Worker.notice
    monkeypatch.setattr(Worker, "notice", lambda worker, timeout: notice(worker, timeout or 60))


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(12))


@pytest.mark.parametrize("kind", [SafeDL, SafeDataLoader])
@pytest.mark.parametrize("dataset", [torch.arange(12), Counting()], ids=["rows", "stream"])
def test_the_next_batch_is_pinned_by_another_thread(kind, dataset, blocks, quick_workers):
    dl = kind(dataset, batch_size=2, num_workers=1, pin_memory=True)
    for number, batch in enumerate(dl):
        assert batch.tolist() == [2 * number, 2 * number + 1] and batch.data_ptr() == blocks[number].data_ptr()
        assert number == 5 or dl.state_dict()["batch"] == number + 1  # One that is on its way has not been served.
    assert [block.thread is threading.current_thread() for block in blocks] == [True] + [False] * 5


def test_a_batch_is_sent_on_a_side_stream_and_then_claimed_for_the_loops(blocks, quick_workers, monkeypatch):
    events, main = [], threading.current_thread()

    class OnDevice(torch.Tensor):
        is_cuda = True

        def record_stream(self, stream):
            events.append(f"claimed for {stream}")

    def to_device(tensor, device, non_blocking):
        events.append("copied here" if threading.current_thread() is main else "copied ahead")
        return tensor.clone().as_subclass(OnDevice)

    def twice(rows):
        return (batch := torch.tensor(rows)), {"again": batch}

    side = SimpleNamespace(synchronize=lambda: events.append("arrived"))
    monkeypatch.setattr(delivery, "to_device", to_device)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(core_delivery, "_side_stream", lambda device: side)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: "the loop")
    batches = list(SafeDL(range(2), 1, num_workers=1, pin_memory=True, device="cuda", collate_fn=twice))
    assert [(x.add_(5).item(), rest["again"].item(), x.is_cuda) for x, rest in batches] == [(5, 0, True), (6, 1, True)]
    assert events == ["copied here"] * 2 + ["copied ahead", "arrived", "claimed for the loop", "copied here"]


@pytest.mark.filterwarnings("ignore")
def test_faults_and_breaks_change_no_batch_that_is_pinned_ahead(blocks, quick_workers):
    def item(index):
        return torch.tensor(index + 0 // (index - 9))

    options = {"num_workers": 2, "pin_memory": True, "persistent_workers": True, "on_bad_item": "skip"}
    dl, seen, others = SafeDL(range(24), 2, after_item=item, **options), [], set(psutil.Process().children())
    assert [batch.tolist() for batch in islice(dl, 3)] == [[0, 1], [2, 3], [4, 5]]
    for number, batch in enumerate(dl):
        seen += batch.tolist()
        for worker in set(psutil.Process().children()) - others if number in (1, 7) else ():
            worker.kill()
    assert seen == [*range(9), *range(10, 24)]


def test_a_fork_waits_until_the_couriers_thread_has_ended():
    lock, has_begun = threading.Lock(), threading.Event()

    def errand():
        with lock:
            has_begun.set()
            time.sleep(0.2)
        return threading.current_thread()

    done = courier.run(errand)
    has_begun.wait()
    assert in_child(lambda: (lock.locked(), courier.run(int, "7").result())) == (False, 7)
    assert not done.result().is_alive() and courier.run(int, "8").result() == 8


def test_a_workers_tensors_are_read_straight_into_the_pinned_blocks(blocks):
    sent = (TensorImage(torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last)), np.arange(3), torch.arange(5))
    ((image, array, ids),) = as_it_is(sent, num_workers=1, pin_memory=True)
    assert [image.untyped_storage(), ids.untyped_storage()] == [block.untyped_storage() for block in blocks]
    assert torch.equal(image, sent[0]) and image.stride() == sent[0].stride() and torch.equal(ids, sent[2])
    assert array.tolist() == [0, 1, 2]


@pytest.mark.slow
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
