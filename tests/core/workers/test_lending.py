"""Large batches, which stay where their workers wrote them."""

import os
import socket
from collections import deque
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from fastai_memsafe import SafeDataLoader
from fastai_memsafe.core.workers import gauge, loans

pytestmark = [pytest.mark.skipif(not loans.CAN_LEND, reason="others copy"), pytest.mark.filterwarnings("ignore")]
WIDTH = 2**18  # A megabyte of float32


class Large:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.full((WIDTH + index % 5 * 999,), float(index)), np.full(WIDTH, index, "f4"), torch.tensor(index)


def loader(workers=1, **options):
    return SafeDataLoader(Large(), None, num_workers=workers, collate_fn=tuple, **options)


def slot_files():
    """The address ranges of the slots that this process has mapped, and their files."""
    with open("/proc/self/maps") as maps:
        rows = [line.split() for line in maps if " rw-s " in line and "(deleted)" in line]
    files = {range(*(int(end, 16) for end in row[0].split("-"))): row[4] for row in rows}
    return {addresses: file for addresses, file in files.items() if len(addresses) >= 4 * WIDTH}


def file_of(tensor):
    return next((file for addresses, file in slot_files().items() if tensor.data_ptr() in addresses), None)


@pytest.mark.parametrize(("workers", "most_files"), [(1, 4), (2, 6), (4, 8)])
def test_large_parts_are_not_copied_and_their_memory_is_reused(workers, most_files):
    before, files = set(slot_files().values()), set()
    for number, (tensor, array, label) in enumerate(loader(workers)):
        assert (tensor == number).all() and (array == number).all() and label == number
        assert file_of(tensor) == file_of(torch.from_numpy(array)) and file_of(label) is None
        assert tensor.data_ptr() % 64 == 0
        files.add(file_of(tensor))
    del tensor, array
    assert None not in files and len(files) <= most_files and not set(slot_files().values()) - before


@pytest.mark.slow
@pytest.mark.parametrize(
    "view",
    [lambda x, _: x, lambda x, _: x[5:9].numpy()[1:], lambda _, a: a[::7].T, lambda _, a: memoryview(a[:9])],
    ids=["tensor", "array of a tensor", "array", "buffer"],
)
def test_whatever_is_kept_stays_whole_and_holds_no_descriptor(view):
    dl, kept = loader(), []
    deque(dl, maxlen=0)
    descriptors = psutil.Process().num_fds()
    for number, (tensor, array, _) in enumerate(dl):
        if number % 5 < 3:
            kept.append((number, view(tensor, array)))
    assert all((np.asarray(part) == number).all() for number, part in kept)
    assert psutil.Process().num_fds() <= descriptors


@pytest.mark.slow
def test_kept_batches_outlive_their_workers_and_changes_in_place_go_no_further():
    kept, others = [], set(psutil.Process().children())
    for number, (tensor, _, _) in enumerate(loader(2)):
        kept.append(tensor.neg_())
        for worker in set(psutil.Process().children()) - others if number in (5, 14) else ():
            worker.kill()
    assert [tensor.unique().tolist() for tensor in kept] == [[-number] for number in range(24)]


def test_a_batch_stays_whole_in_a_process_that_was_forked_with_it():
    batches, (wait, go) = iter(loader()), os.pipe()
    tensor, _, _ = next(batches)
    if not (child := os.fork()):
        os.close(go), os.read(wait, 1)
        os._exit(int(tensor.numpy().max()))
    del tensor, _
    try:
        assert [int(batch[0][0]) for batch in batches] == list(range(1, 24))
    finally:
        os.close(go), os.close(wait)
    assert os.waitpid(child, 0)[1] == 0


def test_a_default_timeout_for_sockets_does_not_reach_the_workers(recwarn):
    socket.setdefaulttimeout(5)
    try:
        assert [int(tensor[-1]) for tensor, _, _ in list(loader())] == list(range(24))
    finally:
        socket.setdefaulttimeout(None)
    assert not [warning for warning in recwarn if "replaced" in str(warning.message)]


@pytest.mark.slow
def test_spawned_workers_leave_the_batches_of_earlier_passes_alone():
    items = [torch.full((WIDTH,), float(number)) for number in range(8)]
    dl = SafeDataLoader(items, 1, num_workers=1, multiprocessing_context="spawn")
    kept = [*dl, next(iter(dl)), *dl]
    assert [batch.unique().item() for batch in kept] == [*range(8), 0, *range(8)] and all(map(file_of, kept))


def test_where_a_slot_cannot_be_mapped_its_batch_is_copied(monkeypatch):
    def refuse(*args, **options):
        raise RuntimeError("unable to mmap")

    monkeypatch.setattr(loans.torch, "from_file", refuse)
    kept = [tensor for tensor, _, _ in loader()]
    assert [tensor.unique().item() for tensor in kept] == list(range(24)) and not any(map(file_of, kept))


@pytest.mark.parametrize(("shared", "in_ram"), [(0, True), (30, True), (80, True), (0, False)])
def test_a_workers_memory_leaves_out_its_slots_whoever_maps_them(shared, in_ram, monkeypatch):
    monkeypatch.setattr(gauge, "os", SimpleNamespace(memfd_create=None) if in_ram else SimpleNamespace())
    shmem = 80 - shared // 2 if in_ram else 0
    rollup = f"00-ff ---p 0 00:00 0 [rollup]\nPss_Shmem: {shmem} kB\nPrivate_Dirty: {500 + 80 - shared} kB\n"
    monkeypatch.setattr(gauge, "read_text", lambda path: rollup)
    over, within = (gauge.MemoryGauge().after_batch(size * 1024, 2**50, slot_bytes=80 * 1024) for size in (499, 500))
    assert (over, within) == (gauge.Leaving.PAST_BOUND, gauge.Leaving.NO)
