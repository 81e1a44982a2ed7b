"""Other people's files fill neither the RAM nor the disk, and private files stay private."""

import bz2
import gzip
import os
import pickle
import resource
import shutil
import stat
import tarfile
import tempfile
from fractions import Fraction
from pathlib import Path

import pandas as pd
import psutil
import pytest
from processes import in_child
from test_read_files import CLEAN, MANY, ROWS, read, save, values, zipped

from fastai_memsafe.core.frame import SharedFrame
from fastai_memsafe.core.reading import room, text_window
from fastai_memsafe.core.storage.encoding import write_series
from fastai_memsafe.core.storage.store import Store, writing_store
from fastai_memsafe.core.storage.table import table_meta
from fastai_memsafe.core.system.arguments import GB, MB

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    "new_rows", [MANY.replace("x", "y"), MANY.replace("x", ","), MANY.replace("1", "z")], ids=range(3)
)
def test_a_file_that_is_written_again_meanwhile_is_refused(new_rows):
    fill = text_window.Text.fill

    def fill_and_rewrite(text, size):
        fill(text, size)
        monkeypatch.undo()
        os.utime(save(path, "a,b\n" + new_rows), (1, 1))

    path = Path(save("a.csv", "a,b\n" + MANY)).absolute()
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(RuntimeError, match=r"a\.csv changed while"):
        monkeypatch.setattr(text_window.Text, "fill", fill_and_rewrite)
        SharedFrame.from_files(path, dtypes={"a": int}, cache="cache")
    assert not list(Path("cache").glob("*.frame"))


def test_a_folder_that_changes_while_it_is_packed_is_refused(monkeypatch):
    save("data/a", "1")
    monkeypatch.setattr(room.Growth, "add", lambda *_: save("data/b", "longer"))
    save("data/b", "2")
    with pytest.raises(RuntimeError, match="files in data changed"):
        SharedFrame.from_archives("data")


def tar_header(name, size):
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf()


def test_a_member_that_the_ram_cannot_hold_is_refused_before_it_is_read():
    save("a.tar.gz", gzip.compress(tar_header("scan.bin", 400 * MB)))

    def with_little_memory():
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + GB, -1))
        with pytest.raises(ValueError, match=r"a\.tar\.gz/scan\.bin has 400.0 MB"):
            SharedFrame.from_archives("a.tar.gz")

    in_child(with_little_memory)


@pytest.fixture
def small_disk(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=5 * MB)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    monkeypatch.setattr(room, "_JUDGED_EVERY", MB)


def test_a_small_file_that_would_fill_the_disk_is_refused_at_its_start(small_disk):
    rows = bz2.compress((b"x" * 1023 + b"\n") * 1024)
    members = bz2.compress(tar_header("zeros", MB) + bytes(MB))
    bombs = [
        (SharedFrame.from_files, "a.csv.bz2", bz2.compress(b"text\n") + rows * 200),
        (SharedFrame.from_files, "a.parquet.bz2", rows * 200),
        (SharedFrame.from_archives, "a.tar.bz2", members * 200),
        (SharedFrame.from_archives, "a.zip", zipped({"zeros": bytes(6 * MB)})),
    ]
    for convert, name, content in bombs:
        with pytest.raises(OSError, match=f"^{name} would take .* has 5.* MB free"):
            convert(save(name, content))
    assert len(SharedFrame.from_files(save("fits.csv.bz2", bz2.compress(b"text\n") + rows * 4))) == 4096


@pytest.mark.parametrize("cache", [None, "cache"])
def test_a_folder_in_ram_takes_only_what_the_ram_holds(cache, monkeypatch):
    monkeypatch.setattr(room, "is_in_ram", lambda folder: True)
    monkeypatch.setattr(room, "_free_ram", lambda: 12 * MB)
    monkeypatch.setattr(room, "_JUDGED_EVERY", MB)
    files = [save(f"parts/{name}.csv", "a,b\n" + MANY) for name in "ab"]
    assert len(SharedFrame.from_files(files[0], cache=cache)) == 25_000
    for convert in (SharedFrame.from_files, SharedFrame.from_archives):
        with pytest.raises(OSError, match=r"is in RAM \(tmpfs\).*folder on a disk"):
            convert("parts", cache=cache)


def test_a_disk_that_fills_after_all_names_the_file():
    save("a.csv", "a,b\n" + MANY)

    def with_little_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MB, -1))
        with pytest.raises(OSError, match=r"no room for a\.csv.*TMPDIR"):
            SharedFrame.from_files("a.csv")

    in_child(with_little_disk)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture
def public():
    """A folder that everybody may enter, which pytest's own are not."""
    usual_mask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)
    os.umask(usual_mask)


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "expected"),
    [(0o755, 0o644, 0o644), (0o755, 0o600, 0o600), (0o700, 0o644, 0o600), (0o750, 0o644, 0o640), (0o755, 0o640, 0o640)],
)
def test_a_cache_is_as_private_as_its_sources(public, folder_mode, file_mode, expected):
    source = save(public / "data/deep/a.csv", CLEAN)
    SharedFrame.from_files(source, cache=public / "before")
    source.chmod(file_mode)
    source.parent.chmod(folder_mode)
    SharedFrame.from_files(source, cache=public / "before")
    SharedFrame.from_files(source, cache=public / "after")
    SharedFrame.from_archives(public / "data", cache=public / "packed")
    assert [mode(store) for store in public.glob("*/*.frame")] == [expected] * 3


def test_a_replaced_file_keeps_its_rights_and_a_link_is_written_through(public, monkeypatch):
    target, link = save(public / "elsewhere/rows.frame", "old"), public / "link.frame"
    target.chmod(0o640)
    link.symlink_to("elsewhere/rows.frame")
    while_written, fsync = [], os.fsync
    frame = SharedFrame.from_files(save("a.csv", CLEAN))
    monkeypatch.setattr(
        os, "fsync", lambda fd: while_written.extend(map(mode, public.rglob(".*.partial"))) or fsync(fd)
    )
    frame.save(link)
    assert link.is_symlink() and values(SharedFrame.open(target)) == ROWS
    assert mode(target) == 0o640 and set(while_written) == {0o600}
    os.mkfifo("pipe")
    with pytest.raises(ValueError, match="pipe is a device or a pipe"):
        frame.save("pipe")


def test_a_cache_with_pickled_cells_is_made_again_unread(monkeypatch):
    read(CLEAN, cache="cache")
    (path,) = Path("cache").glob("*.frame")
    note = Store.open(path).meta["note"]
    with writing_store(path) as writer:
        specs = [write_series(writer, pd.Series([Fraction(1, 3)] * 3), "id")]
        writer.meta = {**table_meta(3, ["id"], specs), "note": note}
    assert specs[0]["kind"] == "pickle"
    monkeypatch.setattr(pickle, "loads", None)
    assert values(SharedFrame.from_files("a.csv", cache="cache")) == ROWS


def test_a_link_in_a_cache_folder_is_not_written_through():
    read(CLEAN, cache="cache")
    (store,) = Path("cache").glob("*.frame")
    store.unlink()
    store.symlink_to(Path(save("thesis.txt", "mine")).absolute())
    assert read(CLEAN, cache="cache") == ROWS and Path("thesis.txt").read_text() == "mine"
