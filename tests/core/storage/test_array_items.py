"""A range, a NumPy array, a mapped file and an HDF5 dataset as the items of a list and of loaders."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from fastai.data.all import DataBlock, IndexSplitter
from torch.utils.data import DataLoader

from fastai_memsafe import SharedList, safe_dataloaders
from fastai_memsafe.core.storage import store
from fastai_memsafe.core.storage.digests import column_digests

KINDS = ["range", "array", "mapped", "part of a mapped", "changed mapping", "hdf5"]


def source_and_values(kind, n=40):
    values = np.arange(n * 6, dtype=np.float32).reshape(n, 2, 3)
    np.save("rows.npy", values)
    if kind == "range":
        return range(3 * n, 0, -3), np.arange(3 * n, 0, -3)
    if kind == "array":
        return np.asfortranarray(values), values
    if kind == "mapped":
        return np.load("rows.npy", mmap_mode="r"), values
    if kind == "part of a mapped":
        return np.asarray(np.load("rows.npy", mmap_mode="r"))[:1:-1, 1], values[:1:-1, 1]
    if kind == "changed mapping":
        changed = np.load("rows.npy", mmap_mode="c")
        changed[1] = values[1] = 7
        return changed, values
    h5py = pytest.importorskip("h5py")
    with h5py.File("rows.h5", "w") as file:
        file.create_dataset("group/rows", data=values, compression="gzip")
    return h5py.File("rows.h5")["group/rows"], values


@pytest.mark.parametrize("kind", KINDS)
def test_items_come_back_by_every_route(kind):
    source, values = source_and_values(kind)
    items, first = SharedList(source), source[0]
    if kind == "hdf5":
        source.file.close()
    assert type(items[0]) in (type(first), np.ndarray) and np.array_equal(list(items), values)
    view = items[[9, 1, 9, 30]]
    view.save("saved")
    for route in (view, SharedList.open("saved"), pickle.loads(pickle.dumps(view))):
        assert np.array_equal(list(route), values[[9, 1, 9, 30]])
    if kind != "range":
        items[1][:] = -1  # As a transform may
        assert np.array_equal(items[1], values[1])


@pytest.mark.parametrize("dtype", ["U3", "M8[s]", ">i2", [("a", "i1"), ("b", "f8")], object])
def test_an_array_of_any_type(dtype):
    array = np.arange(5).astype(dtype)
    assert list(SharedList(array)[::-1]) == list(array[::-1]) and type(SharedList(array)[0]) is type(array[0])
    assert len(SharedList(array[:0])) == 0


@pytest.mark.parametrize("kind", ["range", "mapped", "hdf5"])
def test_loaders_give_the_batches_of_stock(kind):
    source, values = source_and_values(kind)
    block = DataBlock(
        get_x=lambda item: torch.tensor(item),
        get_y=lambda item: float(np.sum(item)),
        splitter=IndexSplitter([7, 3, 20]),
    )
    ours, stock = safe_dataloaders(block, source, bs=2, num_workers=1), block.dataloaders(values, bs=2, num_workers=0)
    torch.testing.assert_close(list(ours.valid), list(stock.valid))
    torch.testing.assert_close(list(ours.test_dl(source)), list(stock.test_dl(values)))


@pytest.mark.parametrize("kind", ["range", "array", "mapped", "hdf5"])
def test_no_object_for_each_row_and_no_copy_of_a_file(kind, monkeypatch):
    source, _ = source_and_values(kind, 500_000)
    sizes, opened = [], store.Store.__init__
    monkeypatch.setattr(store.Store, "__init__", lambda *a, **k: opened(*a, **k) or sizes.append(a[0].file.size))
    tracemalloc.start()
    try:
        safe_dataloaders(
            DataBlock(get_x=lambda item: torch.tensor(item), get_y=lambda item: 1.0), source, num_workers=0
        ).one_batch()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 * 2**20 and (sum(sizes) > 10**6) == (kind == "array")


def test_two_workers_read_an_hdf5_file_that_is_still_open_for_writing():
    h5py = pytest.importorskip("h5py")
    with h5py.File("rows.h5", "w") as file:
        file["numbers"], file["words"] = np.arange(3000 * 500).reshape(3000, 500), ["cat", "guitar"]
        assert list(SharedList(file["words"])[[1, 0]]) == [b"guitar", b"cat"]
        block = DataBlock(get_x=lambda row: row[0], get_y=lambda row: row[-1], splitter=IndexSplitter([0]))
        dls = safe_dataloaders(block, file["numbers"], bs=50, drop_last=False, num_workers=2)
    first, last = map(torch.cat, zip(*dls.train, strict=True))
    assert sorted(first.tolist()) == list(range(500, 3000 * 500, 500)) and (last - first == 499).all()


def test_one_changed_number_changes_the_digest():
    values = np.zeros((100_000, 4))
    np.save("rows.npy", values)
    before = column_digests(SharedList(np.load("rows.npy", mmap_mode="r")))
    assert column_digests(SharedList(values)) == before
    values[54_321, 2] = 1
    assert column_digests(SharedList(values)) != before


@pytest.mark.slow
def test_every_kind_reaches_a_spawned_worker(tmp_path, monkeypatch):
    lists, expected = [], []
    for kind in KINDS:
        (tmp_path / kind).mkdir()
        monkeypatch.chdir(tmp_path / kind)
        source, values = source_and_values(kind)
        lists.append(SharedList(source)[[5, 1]])
        expected += values[[5, 1]].tolist()
    loader = DataLoader(torch.utils.data.ConcatDataset(lists), None, num_workers=1, multiprocessing_context="spawn")
    assert [np.asarray(item).tolist() for item in loader] == expected
