"""`cache=` converts once, whatever the processes do."""

import errno
import gc
import os
import signal
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
from places import FORMATS
from processes import Child, wait_until
from test_read_files import CLEAN, MANY, ROWS, read, save, values

from fastai_memsafe.core.frame import SharedFrame
from fastai_memsafe.core.reading import cache as conversion_cache
from fastai_memsafe.core.reading import convert as readers
from fastai_memsafe.core.reading.paths import File
from fastai_memsafe.core.storage.store import Store

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def load(**options):
    return values(SharedFrame.from_files("*.csv", cache="cache", **options))


@pytest.fixture
def reads(monkeypatch):
    """How many files all processes have read."""
    log, read_file = Path(save("reads.log", "")), readers._read_file

    def logged(*args):
        with log.open("a") as file:
            file.write("x")
        return read_file(*args)

    monkeypatch.setattr(readers, "_read_file", logged)
    return lambda: log.stat().st_size


def test_converts_once_for_each_request(reads):
    save("a.csv", CLEAN)
    for _ in range(2):
        assert load() == ROWS
        assert load(columns=["id"]) == {"id": [1, 2, 3]}
        assert load(dtypes={"id": str})["id"] == ["1", "2", "3"]
        assert load(path_col="file")["file"] == ["a.csv"] * 3
    assert reads() == 4


def test_notices_changed_sources_and_keeps_other_files():
    others = [Path(save(f"cache/{name}", "mine")) for name in ("notes.txt", "my.frame", ".my.frame.1.2.partial")]
    save("a.csv", "a\n1\n")
    before = SharedFrame.from_files("*.csv", cache="cache")
    facts = os.stat("a.csv")
    os.utime(save("a.csv", "a\n2\n"), ns=(facts.st_atime_ns, facts.st_mtime_ns))
    assert load() == {"a": [2]}
    save("b.csv", "a\n3\n")
    assert load() == {"a": [2, 3]}
    os.remove("a.csv")
    assert load() == {"a": [3]}
    assert values(before) == {"a": [1]}
    assert all(other.read_text() == "mine" for other in others) and len(os.listdir("cache")) == len(others) + 2


def test_a_damaged_store_is_rebuilt_and_a_broken_source_loses_nothing():
    save("a.csv", CLEAN)
    load()
    (store,) = Path("cache").glob("*.frame")
    os.truncate(store, 100)
    assert load() == ROWS
    save("a.csv", CLEAN + "one,cell,too,many,here\n")
    with pytest.raises(ValueError, match="line 5"):
        load()
    assert values(SharedFrame.open(store)) == ROWS


def test_the_cache_may_be_the_data_folder():
    save("data/a.csv", CLEAN)
    assert [values(SharedFrame.from_files("data/*", cache="data")) for _ in range(2)] == [ROWS, ROWS]


def test_a_read_only_cache(monkeypatch):
    save("a.csv", CLEAN)
    load()
    real_open = os.open

    # Permissions do not stop root, and tests may run as root.
    def read_only(path, flags, *args, **kwargs):
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, "Read-only file system")
        return real_open(path, flags, *args, **kwargs)

    monkeypatch.setattr(os, "open", read_only)
    assert load() == ROWS
    save("a.csv", CLEAN + "4,x,1,True\n")
    with pytest.raises(OSError, match=r"no up-to-date conversion.*writable folder"):
        load()


def count_rows():
    return len(SharedFrame.from_files("a.csv", cache="cache"))


def test_waiting_processes_share_one_conversion_after_a_kill(reads):
    save("a.csv", f"a,b\n{MANY}")

    def hang_in_mid_conversion():
        write = readers.write_batches

        def hanging(batches):
            yield next(batches)
            save("hanging", "")
            time.sleep(200)

        readers.write_batches = lambda schema, batches, *rest: write(schema, hanging(batches), *rest)
        count_rows()

    first = Child(hang_in_mid_conversion)
    try:
        wait_until(Path("hanging").exists)
        assert list(Path("cache").glob(".*.partial"))
        others = [Child(count_rows) for _ in range(3)]
    finally:
        os.kill(first.pid, signal.SIGKILL)
    assert [child.result() for child in others] == [25_000] * 3
    assert first.wait() == -signal.SIGKILL
    assert reads() == 2 and sorted(path.suffix for path in Path("cache").iterdir()) == [".frame", ".lock"]


def test_a_nullable_column_is_converted_once(reads):
    pd.DataFrame({"a": pd.array([1, None], "Int8")}).to_parquet("a.parquet")
    for _ in range(2):
        assert SharedFrame.from_files("a.parquet", cache="cache")["a"].dtype == "Int8"
    assert reads() == 1


def as_released(monkeypatch, sample, request_key, source):
    """Put a cache that a release wrote where it put it, and let `source` pass for the file that it was made of."""
    path = save(f"cache/rows-{request_key}.frame", (FORMATS / sample).read_bytes())
    (noted,) = Store.open(path).meta["note"]["sources"]
    monkeypatch.setattr(File, "fingerprint", lambda file: noted)
    monkeypatch.setattr(readers, "find_tables", lambda pattern: [File(source)])
    return noted[0]


def test_a_released_cache_of_a_csv_file_opens_and_is_replaced(monkeypatch, reads):
    assert values(SharedFrame.open(FORMATS / "conversion-v1.frame")) == ROWS
    source = as_released(monkeypatch, "conversion-v1.frame", "26e4642d807f3d93141e", save("a.csv", "a,b\n1,\n2,x\n"))
    for _ in range(2):
        assert values(SharedFrame.from_files(source, cache="cache")) == {"a": [1, 2], "b": [None, "x"]}
    assert reads() == 1 and len(list(Path("cache").glob("*.frame"))) == 1


def test_a_cache_of_version_2_is_used(monkeypatch, reads):
    source = as_released(monkeypatch, "conversion-v2.frame", "26e4642d807f3d93141e", save("a.csv", "a,b\n3,y\n"))
    assert values(SharedFrame.from_files(source, cache="cache")) == {"a": [1, 2], "b": [None, "x"]} and reads() == 0


def test_a_released_cache_that_has_lost_an_order_is_made_again(monkeypatch):
    pd.DataFrame({"a": pd.Categorical(["low", "high"], ["low", "high"], ordered=True)}).to_parquet("a.parquet")
    with monkeypatch.context() as released:
        released.setattr(readers.CategoryOrders, "add", lambda *_: None)
        released.setattr(conversion_cache, "CACHE_VERSION", 1)
        assert SharedFrame.from_files("a.parquet", cache="cache")["a"].max() == "low"
    assert SharedFrame.from_files("a.parquet", cache="cache")["a"].max() == "high"


def test_a_released_cache_of_a_parquet_file_is_used(monkeypatch, reads):
    pd.DataFrame({"e": [np.ones(2, np.float32)]}).to_parquet("a.parquet")
    with monkeypatch.context() as released:
        released.setattr(readers, "_field", lambda name, kind, *_: pa.field(name, kind))
        released.setattr(conversion_cache, "CACHE_VERSION", 1)
        assert SharedFrame.from_files("a.parquet", cache="cache").iloc[0].e == [1, 1]
    assert SharedFrame.from_files("a.parquet", cache="cache").iloc[0].e.dtype == np.float32 and reads() == 1


@pytest.mark.slow
def test_no_open_file_is_renamed_which_windows_refuses(monkeypatch):
    renamed, replace = [], os.replace

    def as_on_windows(source, target):
        process = psutil.Process()
        in_use = {file.path for file in [*process.open_files(), *process.memory_maps()]}
        assert not in_use & {os.path.realpath(source), os.path.realpath(target)}
        renamed.append(target)
        replace(source, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    save("a.csv", "a\n1\n")
    assert load() == {"a": [1]}
    gc.collect()
    save("a.csv", "a\n22\n")
    assert load() == {"a": [22]} and len(renamed) == 2


def test_files_are_converted_where_there_are_no_locks(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    assert read(CLEAN, cache="cache") == ROWS
