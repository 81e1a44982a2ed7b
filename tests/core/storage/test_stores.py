"""Stores that are damaged, replaced, cold or large, and the digests of their columns."""

import itertools
import os
import pickle
import shutil
import signal
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
from fastai.data.all import ColReader, DataBlock, TransformBlock
from hypothesis import given
from hypothesis import strategies as st
from places import FORMATS
from processes import Child, in_child, wait_until
from torch.utils.data import DataLoader

from fastai_memsafe import SafeDataLoader, SafeRandomSplitter, SharedFrame, SharedList, WorkerError, safe_dataloaders
from fastai_memsafe.core.storage import pages
from fastai_memsafe.core.storage.digests import column_digests
from fastai_memsafe.core.storage.selection import Listed
from fastai_memsafe.core.storage.store import Store, StoreError, writing_store
from fastai_memsafe.core.storage.table import Table, write_batches
from fastai_memsafe.core.storage.view import parts_of, view_of
from fastai_memsafe.core.system.files import atomic_file


def notes(n=3000, sign=1):
    return pd.DataFrame({"number": sign * np.arange(n, dtype=float), "text": [f"{i:0100d}" for i in range(n)]})


def flip(path, at, bits=0x40):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, at)[0]
        os.pwrite(file.fileno(), bytes([byte ^ bits]), at)


def buffer_start(frame, label, buffer):
    column = parts_of(frame).table.column(label)
    return column.store.layout(column.spec["array"])["buffers"][buffer][0]


def loader(frame, **options):
    getters = [ColReader("number"), ColReader("text")]
    dblock = DataBlock((TransformBlock, TransformBlock), getters=getters, splitter=SafeRandomSplitter(0.01, seed=0))
    return safe_dataloaders(dblock, frame, **{"bs": 64, "seed": 0, "num_workers": 0, **options}).train


@pytest.fixture
def every_store_is_large(monkeypatch):
    monkeypatch.setattr(pages, "LARGE_STORE", 0)


NESTED = pa.struct(
    {"on": pa.bool_(), "tags": pa.list_(pa.string()), "grid": pa.list_(pa.list_(pa.int16())), "none": pa.null()}
)
nested_values = st.none() | st.fixed_dictionaries(
    {
        "on": st.none() | st.booleans(),
        "tags": st.none() | st.lists(st.none() | st.text(max_size=20), max_size=4),
        "grid": st.lists(st.lists(st.none() | st.integers(-9, 9), max_size=11), max_size=3),
        "none": st.none(),
    }
)


@given(st.lists(nested_values, min_size=1, max_size=25), st.sampled_from([0, 2**30]), st.data())
def test_rows_read_with_care_are_the_same_rows(values, most_mapped, data):
    positions = data.draw(st.lists(st.integers(0, len(values) - 1), max_size=30))
    write_batches(pa.schema({"a": NESTED}), [pa.table({"a": pa.array(values, NESTED)})], "store")
    with patch.object(pages, "MOST_MAPPED", most_mapped):
        unverified = parts_of(SharedFrame.open("store")).table.column("a").arrow(np.array(positions, np.int64))
    unverified.validate(full=True)
    assert unverified.to_pylist() == [values[i] for i in positions]


def test_any_flipped_bit_is_named_or_harmless():
    df = notes(300)
    SharedFrame(df).save("good")
    rng, refused = np.random.default_rng(0), 0
    size = os.path.getsize("good")
    for at in [0, 8, size - 1, size - 12, size - 20, *rng.integers(0, size, 60)]:
        shutil.copy("good", "bad.frame")
        flip("bad.frame", at, 1 << rng.integers(8))
        order = rng.permutation(300) if at % 2 else slice(None)
        try:
            pd.testing.assert_frame_equal(SharedFrame.open("bad.frame").iloc[order].to_pandas(), df.iloc[order])
        except ValueError as error:
            assert "bad.frame" in str(error)
            refused += 1
    assert refused > 60


@pytest.mark.parametrize(("is_large", "most_mapped"), [(False, 2**30), (True, 2**30), (True, 0)])
def test_only_the_pages_that_are_read_are_verified(is_large, most_mapped, request, monkeypatch):
    monkeypatch.setattr(pages, "MOST_MAPPED", most_mapped)
    if is_large:
        request.getfixturevalue("every_store_is_large")
    df = notes(30_000)
    SharedFrame(df).save("rows.frame")
    flip("rows.frame", buffer_start(SharedFrame.open("rows.frame"), "text", 2) + 100 * 20_000)
    frame = SharedFrame.open("rows.frame")
    assert frame.iloc[5].text == df.text[5] and frame.head().to_pandas().equals(df.head())
    for read in (lambda: frame.iloc[20_000].text, lambda: frame["text"], lambda: frame.save("copy")):
        with pytest.raises(StoreError, match=r"rows\.frame is truncated or damaged"):
            read()


def test_a_damaged_pickle_is_refused():
    content = bytearray(pickle.dumps(SharedFrame(notes())))
    content[len(content) // 2] ^= 1
    with pytest.raises(StoreError, match="in a pickle"):
        pickle.loads(content).to_pandas()


def test_a_damaged_offset_of_version_1_is_not_followed():
    shutil.copy(FORMATS / "frame-v1.frame", "old.frame")
    flip("old.frame", buffer_start(SharedFrame.open("old.frame"), "word", 1) + 8 + 4)

    def read():
        for rows in (slice(None), [1, 0]):
            with pytest.raises(StoreError, match=r"old\.frame"):
                SharedFrame.open("old.frame").iloc[rows]["word"]

    in_child(read)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("harm", ["flip", "copy over", "truncate"])
def test_harm_between_epochs_ends_the_run_with_the_name(harm, workers):
    def run():
        SharedFrame(notes()).save("rows.frame")
        SharedFrame(notes(sign=-1)).save("other.frame")
        frame = SharedFrame.open("rows.frame")
        dl = loader(frame, num_workers=workers, on_bad_item="skip")
        assert len(list(dl)) == len(dl)
        if harm == "flip":
            flip("rows.frame", buffer_start(frame, "text", 1) + 8 * 1001 + 4)
        elif harm == "copy over":
            shutil.copyfile("other.frame", "rows.frame")
        else:
            os.truncate("rows.frame", 1000)
        with pytest.raises((StoreError, WorkerError)) as caught:
            list(dl)
        assert "rows.frame" in str(caught.value).splitlines()[0]

    in_child(run)


def test_touching_moving_or_deleting_an_open_store_is_no_harm():
    df = notes()
    SharedFrame(df).save("rows.frame")
    shutil.copy("rows.frame", "same.frame")
    frame = SharedFrame.open("rows.frame")
    for act in (
        lambda: os.utime("rows.frame", (1, 1)),
        lambda: shutil.copyfile("same.frame", "rows.frame"),
        lambda: os.rename("rows.frame", "moved"),
        lambda: os.remove("moved"),
    ):
        act()
        assert frame.iloc[::-3].to_pandas().equals(df.iloc[::-3])


def test_a_copy_in_pandas_outlives_the_file():
    def run():
        SharedFrame(notes()).save("rows.frame")
        df = SharedFrame.open("rows.frame").to_pandas()
        os.truncate("rows.frame", 0)
        assert df.equals(notes())

    in_child(run)


def test_listed_rows_outlive_their_file():
    def run():
        with writing_store("split.store") as writer:
            writer.arrays[writer.new_array(pa.int64())].append(pa.array(np.arange(50_000)[::-1]))
        rows = Listed(Store.open("split.store"))
        os.truncate("split.store", 0)
        assert (len(rows), rows[0], rows[-1]) == (50_000, 49_999, 0)

    in_child(run)


def mapped_kb(path):
    return sum(part.rss for part in psutil.Process().memory_maps() if part.path == os.path.abspath(path)) // 1024


def test_the_long_values_of_a_large_store_are_not_mapped(every_store_is_large):
    df = pd.DataFrame({"number": np.arange(5000.0), "text": [f"{i:04000d}" for i in range(5000)]})
    SharedFrame(df).save("rows.frame")
    frame = SharedFrame.open("rows.frame")
    for numbers, texts in loader(frame):
        assert [int(text) for text in texts] == numbers.tolist()
    assert [row.text for row in frame.itertuples()] == df.text.tolist()
    assert mapped_kb("rows.frame") < 8000  # Of 20,000. The kernel may map 2 MB at a time.


def test_short_values_are_mapped_only_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(pages, "MOST_MAPPED", 9_000_000)
    numbers = np.arange(1_000_000)
    df = pd.DataFrame({"a": numbers, "b": numbers / 2, "c": pd.array(numbers, "Int64"), "d": -numbers})
    df.loc[::3, "c"] = None
    SharedFrame(df).save("rows.frame")
    frame = SharedFrame.open("rows.frame")
    for positions in np.random.default_rng(0).integers(0, len(df), (5, 2000)):
        pd.testing.assert_frame_equal(frame.iloc[positions].to_pandas(), df.iloc[positions])
    pd.testing.assert_frame_equal(frame[["b", "c", "d"]].to_pandas(), df[["b", "c", "d"]])
    assert 4000 < mapped_kb("rows.frame") < 20_000  # Of 32,000. The kernel may map 2 MB at a time.


def test_a_cold_store_gives_the_same_batches_and_is_asked_ahead(monkeypatch):
    SharedFrame(notes()).save("rows.frame")
    dls = [loader(SharedFrame.open("rows.frame")) for _ in range(2)]
    warm = [(numbers.tolist(), texts) for numbers, texts in dls[0]]
    text_start, asked = buffer_start(SharedFrame.open("rows.frame"), "text", 2), set()
    ask_for = pages.StoreFile.ask_for

    def note(file, starts, stops):
        asked.update(starts.tolist())
        ask_for(file, starts, stops)

    monkeypatch.setattr(pages.StoreFile, "ask_for", note)
    monkeypatch.setattr(
        pages.DiskWatch, "_pages_read", itertools.count(step=10**6).__next__
    )  # A disk that is always busy
    for number, (numbers, texts) in enumerate(dls[1]):
        assert (numbers.tolist(), texts) == warm[number]
        if 2 <= number < len(warm) - 1:
            assert {text_start + 100 * int(row) for row in warm[number + 1][0]} <= asked


def test_a_frame_is_a_dataset_of_rows_as_it_is_for_torch():
    def texts(rows):
        return [row.text for row in rows]

    frame = SharedFrame(notes(5))
    assert list(SafeDataLoader(frame, 2, collate_fn=texts)) == list(DataLoader(frame, 2, collate_fn=texts))


def test_reads_from_the_disk_are_noticed():
    Path("file").write_bytes(bytes(2**20))
    with open("file", "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        watch, other, before = pages.DiskWatch(), pages.DiskWatch(), psutil.Process().io_counters().read_bytes
        with watch:
            file.read()
        if psutil.Process().io_counters().read_bytes == before:
            pytest.skip("this folder is not on a disk")
        assert watch.is_cold(256)
        with watch, other:
            os.pread(file.fileno(), 2**20, 0)
        assert not watch.is_cold(256) and not other.is_cold(256)


def digests_in_pieces(table, step):
    batches = (table.slice(start, step) for start in range(0, len(table), step))
    return column_digests(view_of(SharedFrame, Table(write_batches(table.schema, batches))))


@given(st.lists(nested_values, min_size=1, max_size=25), st.integers(1, 9))
def test_digests_do_not_depend_on_the_pieces(values, step):
    paths = [None if value is None else f"/data/{len(value['grid'])}/{i}.png" for i, value in enumerate(values)]
    table = pa.table({"a": pa.array(values, NESTED), "path": pa.array(paths, pa.string())})
    assert digests_in_pieces(table, step) == digests_in_pieces(table, len(table))


def test_digests_of_large_columns_notice_one_change():
    df = notes(100_000).assign(kind=pd.Categorical(["a", "b"] * 50_000), pair=[(1, 2)] * 100_000)
    before = column_digests(SharedFrame(df))
    from_arrow = digests_in_pieces(pa.table(df[["number", "text"]]), 777)
    assert from_arrow == {label: before[label] for label in ("number", "text")}
    assert [label for label in df if before[label].is_pickled] == ["pair"]
    df.loc[54_321, ["number", "text"]] = [-54_321, "other"]
    df["kind"] = df.kind.cat.rename_categories(["a", "c"])
    after = column_digests(SharedFrame(df))
    assert [label for label in df if before[label] != after[label]] == ["number", "text", "kind"]
    assert set(column_digests(SharedFrame.open(FORMATS / "frame-v1.frame")).values()) == {None}


def test_what_lies_under_a_gap_is_not_in_the_digest():
    tables = [pa.table({"a": pa.array(np.array([1, hidden]), mask=np.array([False, True]))}) for hidden in (2, 3)]
    assert digests_in_pieces(tables[0], 2) == digests_in_pieces(tables[1], 2)


@pytest.mark.parametrize("kind", [Path, str])
def test_the_same_files_under_another_root(kind):
    def digest(root, names):
        return column_digests(SharedList(kind(root + name) for name in names))["item"]

    names = [f"{word}/{i}.png" for word in ("cat", "map") for i in range(100)]
    here, there, relative = (digest(root, names) for root in ("/data/train/", "/mnt/é/copy/v2/", ""))
    assert (here.root, there.root, relative.root) == ("/data/train/", "/mnt/é/copy/v2/", "")
    assert here.values != there.values and here.below_root == there.below_root == relative.below_root
    for others in (names[::-1], [*names[:-1], "cat/99.png"]):
        assert digest("/data/train/", others).below_root != here.below_root
    assert column_digests(SharedList(["2017/03/08", "2017/03/09"]))["item"].root is None


def test_a_file_is_closed_before_it_is_renamed(monkeypatch):
    replace, renamed = os.replace, []

    def as_on_windows(source, target):
        me = psutil.Process()
        assert os.path.abspath(source) not in [part.path for part in me.open_files() + me.memory_maps()]
        renamed.append(replace(source, target))

    monkeypatch.setattr(os, "replace", as_on_windows)
    SharedFrame(notes(3)).save("rows.frame")
    assert len(renamed) == 1 and len(SharedFrame.open("rows.frame")) == 3


def test_only_the_leftovers_of_dead_writers_are_removed():
    def write(name):
        with writing_store(name):
            Path(f"{name} begun").touch()
            time.sleep(60)

    def partials():
        return sorted(path.name.split(".")[1] for path in Path().glob(".*.partial"))

    dead, alive = Child(write, "dead"), Child(write, "alive")
    wait_until(lambda: Path("dead begun").exists() and Path("alive begun").exists())
    os.kill(dead.pid, signal.SIGKILL)
    dead.wait()
    # In a container, the last run had our process id, and a writer in the next container has one that we cannot see.
    (leftover,) = Path().glob(".dead.*.partial")
    Path(leftover.name.replace("dead", "same id", 1).replace(f".{dead.pid}.", f".{os.getpid()}.")).touch()
    (unseen,) = Path().glob(".alive.*.partial")
    unseen.rename(unseen.name.replace(f".{alive.pid}.", f".{dead.pid}."))
    Path(".notes.partial").touch()
    with atomic_file("outer"):
        SharedFrame(notes(3)).save("rows.frame")
        assert partials() == ["alive", "notes", "outer"]
    os.kill(alive.pid, signal.SIGKILL)
    alive.wait()
