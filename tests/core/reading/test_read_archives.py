"""`from_archives` gives each file's name and bytes, from every kind of source, or says what is wrong."""

import io
import os
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from test_read_files import save, values, zipped

from fastai_memsafe.core.frame import SharedFrame
from fastai_memsafe.core.reading import archives

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FILES = {
    "cat/1.jpg": b"\xff\0one",
    "cat/empty": b"",
    "café/2.jpg": np.random.default_rng(0).bytes(3000),
    "x.zip": b"PK",
}
CLUTTER = dict.fromkeys([".DS_Store", "__MACOSX/cat/._1.jpg", "cat/.ipynb_checkpoints/1.jpg", "cat/Thumbs.db"], b"junk")


def tarred(members, mode="w", **facts):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, content in members.items():
            archive.addfile(member(name, content, **facts), io.BytesIO(content))
    return buffer.getvalue()


def member(name, content, **facts):
    info = tarfile.TarInfo(f"./{name}")
    for fact, value in {"size": len(content), **facts}.items():
        setattr(info, fact, value)
    return info


def folder(path, members):
    for name, content in members.items():
        save(f"{path}/{name}", content)
    return path


def rows(paths, **options):
    return [(row["name"], row["data"]) for row in SharedFrame.from_archives(paths, **options).itertuples()]


def test_every_kind_of_source_gives_the_same_files():
    members = {**CLUTTER, **FILES}
    packed = [zipped({"cat/": b"", **members}), *(tarred(members, f"w:{kind}") for kind in ("", "gz", "bz2", "xz"))]
    packed.append(pa.compress(tarred(members), "zstd", asbytes=True))
    paths = [save(f"archives/{i}", content) for i, content in enumerate(packed)]
    assert rows("archives/*") == rows(paths) == list(FILES.items()) * 6
    assert rows(Path(folder("data [v2]", members))) == sorted(FILES.items())


@pytest.mark.parametrize("pattern", ["train/*", "train/*/", "./train/c*", "train/**", "train/"])
def test_folders_found_by_a_glob_stay_in_the_names(pattern):
    members = {"cat/1.jpg": b"1", "cow/1.jpg": b"2"}
    folder("train", members)
    assert rows(pattern) == list(members.items())


def test_names_as_other_systems_write_them():
    content = zipped({"cafXX\\a.jpg": b"1"}).replace(b"cafXX", "café".encode())
    assert rows(save("mac.zip", content)) == [("café/a.jpg", b"1")]
    assert rows(save("old.tar", tarred({"caf\udce9": b"1"}))) == [("caf\\xe9", b"1")]


def test_links_in_a_folder_are_followed_but_not_in_a_circle():
    folder("real", {"a": b"1"})
    os.mkdir("data")
    os.symlink("../real", "data/linked")
    os.symlink("../data", "real/back")
    os.mkfifo("data/pipe")
    assert rows("data") == [("linked/a", b"1")]
    os.symlink("moved", "data/broken")
    with pytest.raises(FileNotFoundError, match="broken is a link to moved, which is missing"):
        rows("data")


def test_many_files_and_large_ones_with_a_progress_bar(monkeypatch):
    shown = []
    monkeypatch.setattr("fastai_memsafe.core.system.progress.Bar.show", lambda bar, done: shown.append(int(done)))
    members = {f"{i}": bytes([i]) * (3 * 2**20 if i % 50 == 0 else i) for i in range(200)}
    assert rows(save("a.tar", tarred(members))) == list(members.items())
    assert list(dict.fromkeys(shown)) == [3, 6, 9, 12]


TAR = tarred({"a": b"1" * 600, "b": b"2" * 600})
ZIP = zipped(FILES)
BROKEN = {
    "cut in a file": (TAR[:800], "truncated or damaged"),
    "cut between files": (TAR[:1536], "truncated or damaged"),
    "cut in a header": (TAR[:1600], "truncated or damaged"),
    "damaged header": (TAR[:1536] + b"x" * 200 + TAR[1736:], "truncated or damaged"),
    "wrong checksum": (tarred(FILES, "w:gz")[:-8] + bytes(8), "truncated or damaged"),
    "cut zip": (ZIP[:-30], "truncated or damaged"),
    "damaged zip": (ZIP[:1000] + b"xxxx" + ZIP[1004:], "truncated or damaged"),
    "link": (tarred({"a": b""}, type=tarfile.LNKTYPE, linkname="b"), "as a link.*pass its folder"),
    "web page": (b"<html>Sign in", "not a zip archive.*from_files"),
    "nothing": (zipped(CLUTTER), "no files"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_archive_is_named_and_leaves_nothing(case):
    content, message = BROKEN[case]
    with pytest.raises(ValueError, match=message) as caught:
        rows(save("broken", content), cache="cache")
    assert "broken" in str(caught.value) and [path.suffix for path in Path("cache").iterdir()] in ([".lock"], [])


def test_the_cache_packs_once_and_notices_changes(monkeypatch):
    packs, write = [], archives.write_rows
    monkeypatch.setattr(archives, "write_rows", lambda *args: packs.append(1) or write(*args))

    def load():
        return dict(rows([folder("data", {}), "a.zip"], cache="data/cache"))

    save("data/deep/a", "1")
    save("a.zip", zipped({"z": "1"}))
    assert load() == load() == {"deep/a": b"1", "z": b"1"} and len(packs) == 1
    os.rename("data/deep/a", "data/deep/b")
    assert load() == {"deep/b": b"1", "z": b"1"}
    save("data/deep/b", "22")
    assert load() == {"deep/b": b"22", "z": b"1"}
    save("a.zip", zipped({"z": "3"}))
    assert load() == load() == {"deep/b": b"22", "z": b"3"} and len(packs) == 4


def test_samples_have_a_column_for_each_extension():
    first = {"a.b/1.jpg": b"1", "a.b/1.cls": b"0", "README": b"", "a.b/2.JPG": b"2" * 5 * 2**20}
    paths = [save("0.tar", tarred(first)), save("1.tar", tarred({"a.b/2.jpg": b"3", "a.b/2.seg.png": b"m"}))]
    assert len(SharedFrame.from_archives(paths, cache="cache")) == 6
    assert values(SharedFrame.from_archives(paths, cache="cache", samples=True)) == {
        "name": ["a.b/1", "a.b/2", "a.b/2"],
        "jpg": [b"1", first["a.b/2.JPG"], b"3"],
        "cls": [b"0", None, None],
        "seg.png": [None, None, b"m"],
    }
    for members in ({"1.jpg": b"", "1.JPG": b""}, {"1.name": b""}, {f"shot.{i}.jpg": b"" for i in range(101)}):
        with pytest.raises(ValueError, match=r"cannot be part of a sample.*Leave out `samples`"):
            SharedFrame.from_archives(save("bad.tar", tarred(members)), samples=True)


def test_an_image_block_trains_on_the_pixels_of_the_files():
    import fastai.vision.all as fa

    from fastai_memsafe import safe_dataloaders

    rng = np.random.default_rng(0)
    with zipfile.ZipFile("train.zip", "w") as archive:
        for i in range(48):
            path = Path(save(f"train/{['dark', 'light'][i % 2]}/{i:02}.png", ""))
            Image.fromarray((rng.integers(0, 100, (10, 12, 3)) + 150 * (i % 2)).astype("uint8")).save(path)
            archive.write(path)
    common = {"blocks": (fa.ImageBlock, fa.CategoryBlock), "splitter": fa.EndSplitter(0.25), "item_tfms": fa.Resize(8)}
    block = fa.DataBlock(get_x=fa.ColReader("data"), get_y=lambda row: row["name"].split("/")[-2], **common)
    dls = safe_dataloaders(block, SharedFrame.from_archives("train.zip"), bs=6, num_workers=0, seed=0)
    paths = sorted(Path("train").glob("*/*"), key=lambda path: path.name)
    stock = fa.DataBlock(get_y=fa.parent_label, **common).dataloaders(paths, bs=6, num_workers=0)
    assert all(map(fa.torch.equal, dls.valid.one_batch(), stock.valid.one_batch()))
    fa.torch.manual_seed(0)
    learn = fa.Learner(dls, fa.nn.Sequential(fa.nn.Flatten(), fa.nn.Linear(192, 2)), metrics=fa.accuracy)
    with learn.no_bar(), learn.no_logging():
        learn.fit(8, 0.03)
    assert learn.recorder.values[-1][-1] == 1
