import copy
import datetime
import decimal
import gc
import os
import pickle
import resource
import signal
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import Child, in_child, wait_until
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from fastai_memsafe import SharedFrame, SharedList
from fastai_memsafe.core.storage import pages
from fastai_memsafe.core.storage.store import writing_store


def every_kind_of_column():
    def objects(*values):
        return pd.Series(values, dtype=object)

    return pd.DataFrame(
        {
            "text": ["cat", None, "é\0😀"],
            "objects": objects("a", None, ""),
            "objects_nan": objects("a", np.nan, "nan"),
            "surrogate": objects("\udc80", "a", "b"),
            "string": pd.array(["a", None, "c"], dtype="string"),
            "category": pd.Categorical(["b", None, "a"], categories=["b", "unused", "a"], ordered=True),
            "number_category": pd.Categorical([3, 1, 3]),
            "int8": np.array([-1, 0, 1], np.int8),
            "uint64": np.array([0, 2**64 - 1, 5], np.uint64),
            "float16": np.array([0.5, np.nan, np.inf], np.float16),
            "float": [0.1, np.nan, -0.0],
            "complex": [1j, 2, 3],
            "bool": [True, False, True],
            "Int64": pd.array([2**62 + 1, None, 3], dtype="Int64"),
            "Float32": pd.array([1.5, None, 3], dtype="Float32"),
            "boolean": pd.array([True, None, False], dtype="boolean"),
            "arrow": pd.array([[1], None, []], dtype=pd.ArrowDtype(pa.list_(pa.int32()))),
            "time": pd.to_datetime(["2017-03-08 01:02:03.000000001", None, "2020-01-01 00:00:00.000000000"]),
            "zoned": pd.to_datetime(["2017-03-08", None, "2020-06-01"]).tz_localize("Europe/Paris"),
            "duration": pd.to_timedelta([1, None, 3], unit="s"),
            "period": pd.period_range("2020-01", periods=3, freq="M"),
            "binned": pd.cut([1, 5, 9], 2),
            "bytes": objects(b"\0\xff", None, b""),
            "words": objects(["a", "b"], [], ["c"]),
            "nested": objects([[1, 2], [3.5]], (1, 2), None),
            "array": objects(np.arange(4, dtype=np.float32).reshape(2, 2), np.zeros(0), np.array(["a"])),
            "dict": objects({"a": 1}, {"b": [2]}, {}),
            "path": objects(Path("a/b.png"), Path("/c"), Path(".")),
            "mixed": objects(1, "1", 1.0),
            "huge": objects(2**80, 1, 2),
            "other": objects(decimal.Decimal("1.10"), datetime.date(2020, 1, 2), {1, 2}),
            "nothing": objects(None, None, None),
        }
    )


def assert_same_values(frame, df):
    for label in df.columns:
        for i in range(len(df)):
            ours, theirs = frame.iloc[i][label], df[label].iloc[i]
            if isinstance(df[label].dtype, pd.CategoricalDtype):
                assert str(ours) == str(theirs)
            else:
                assert (type(ours), repr(ours)) == (type(theirs), repr(theirs)), label


@pytest.mark.parametrize("route", ["direct", "saved", "pickled"])
def test_values_and_types_come_back(route):
    df = every_kind_of_column()
    frame = SharedFrame(df)
    if route == "saved":
        frame.save("a.frame")
        frame = SharedFrame.open("a.frame")
    elif route == "pickled":
        frame = pickle.loads(pickle.dumps(frame))
    assert_same_values(frame, df)
    pd.testing.assert_frame_equal(frame.to_pandas(), df)
    pd.testing.assert_frame_equal(frame.iloc[[2, 0]].to_pandas(), df.iloc[[2, 0]])
    pd.testing.assert_frame_equal(frame.iloc[:0].to_pandas(), df.iloc[:0])
    assert all(frame[label].isna().tolist() == df[label].isna().tolist() for label in df.columns)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(10, 1, -3, name="n"),
        pd.Index(["x", "x", "y"], name="key"),
        pd.to_datetime(["2020-01-01", "2019-01-01", "2021-01-05"]),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["one", None]),
    ],
)
def test_any_index_is_kept(index):
    df = pd.DataFrame({"a": [1, 2, 3], 5: list("xyz")}, index=index)
    frame = SharedFrame(df)
    assert frame.iloc[1].name == df.iloc[1].name and frame.iloc[1][5] == "y"
    for key in ([2, 0], slice(1, None), slice(None, None, -1)):
        frame.iloc[key].save("view")
        pd.testing.assert_frame_equal(SharedFrame.open("view").to_pandas(), df.iloc[key])
    pd.testing.assert_frame_equal(frame[frame["a"] > 1].to_pandas(), df[df["a"] > 1])


@given(st.data())
def test_views_of_views_match_pandas(data):
    df = pd.DataFrame({"a": range(30), "b": [f"row {i}" for i in range(30)]})
    frame = SharedFrame(df)
    for _ in range(3):
        n = len(df)
        masks = st.lists(st.booleans(), min_size=n, max_size=n).map(lambda mask: np.array(mask, bool))
        key = data.draw(st.slices(n) | masks | (st.lists(st.integers(-n, n - 1)) if n else st.just([])))
        view, df = frame.iloc[key], df.iloc[key]
        assert view._table is frame._table
        frame = view
        assert [(row.name, row.a, row.b) for row in frame.itertuples()] == list(df.itertuples(name=None))
        assert frame["b"].tolist() == df["b"].tolist()


@given(
    st.lists(st.none() | st.fixed_dictionaries({"on": st.none() | st.booleans(), "tags": st.lists(st.text())})),
    st.integers(1, 9),
)
def test_pieces_join_into_one_array(values, step):
    whole = pa.array(values, pa.struct({"on": pa.bool_(), "tags": pa.list_(pa.string())}))
    with writing_store() as writer:
        array = writer.arrays[writer.new_array(whole.type)]
        for start in range(0, len(whole), step):
            array.append(whole[start : start + step])
    writer.store.array(0).validate(full=True)
    assert writer.store.array(0).to_pylist() == values


def test_a_frame_larger_than_the_write_buffer():
    n = 200_003
    df = pd.DataFrame({"a": np.arange(n), "b": [None if i % 7 == 0 else f"{i:090d}" for i in range(n)]})
    frame = SharedFrame(df)
    pd.testing.assert_frame_equal(frame.to_pandas(), df)
    pd.testing.assert_frame_equal(frame[frame.a % 3 > 0].to_pandas(), df[df.a % 3 > 0])
    assert np.shares_memory(frame["a"].to_numpy(), frame["a"].to_numpy())


def test_rows_read_like_series():
    df = pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5], "word": ["x", "y"]})
    row = SharedFrame(df).iloc[-1]
    assert (row["a"], row.word, row.iloc[0], row.iloc[-1], len(row), "a" in row) == (2, "y", 2, "y", 3, True)
    assert row.to_dict() == df.iloc[-1].to_dict() and row.get("absent", 7) == 7
    assert row[["a", "b"]].values.tolist() == [2, 1.5]
    numbers = SharedFrame(df[["a", "b"]]).iloc[1]
    assert (numbers / 2).tolist() == [1, 0.75] and (numbers == 2).tolist() == [True, False]
    assert pickle.loads(pickle.dumps(row)).equals(df.iloc[-1])
    with pytest.raises(KeyError, match="The columns are"):
        row["wrod"]


def test_sample_is_a_seeded_view_without_repeats():
    frame = SharedFrame(pd.DataFrame({"a": range(10_000)}))
    sample = frame.sample(frac=0.1, random_state=1)
    assert sample._table is frame._table and sample["a"].nunique() == 1000
    assert sample["a"].equals(frame.sample(1000, random_state=1)["a"])
    assert not sample["a"].equals(frame.sample(1000)["a"])


def test_html_is_escaped():
    page = SharedFrame(pd.DataFrame({"<i>": ["<script>x</script>"]}))._repr_html_()
    assert "<script>" not in page and "<i>" not in page and "1 rows" in page


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="Column 'f', row 1: a function"):
        SharedFrame(pd.DataFrame({"f": [1, lambda: 0]}))
    with pytest.raises(ValueError, match=r"\['a'\] are used more than once"):
        SharedFrame(pd.DataFrame([[1, 2]], columns=["a", "a"]))
    with pytest.raises(TypeError, match="from_files"):
        SharedFrame("train.csv")
    frame = SharedFrame(pd.DataFrame({"a": [1, 2]}))
    for key, message in ((2, "out of bounds"), ([0, -3], "out of bounds"), ([True], "mask has 1")):
        with pytest.raises(IndexError, match=message):
            frame.iloc[key]


@pytest.mark.parametrize(
    "write",
    ["f['a'] = 1", "f.a = 1", "del f['a']", "f.iloc[0] = 1", "f.iloc[0]['a'] = 1", "f.iloc[0].a = 1", "l[0] = 1"],
)
def test_writes_are_refused(write):
    with pytest.raises(TypeError, match="read-only"):
        exec(write, {"f": SharedFrame(pd.DataFrame({"a": [1]})), "l": SharedList([1])})


def test_damaged_and_newer_stores_are_refused():
    SharedFrame(pd.DataFrame({"a": range(1000)})).save("good")
    content = Path("good").read_bytes()
    cases = [
        (content[:-1], "truncated"),
        (content[:100], "truncated"),
        (b"", "truncated"),
        (content[:100] + content[200:], "truncated"),
        (content[:8] + b"\x03" + content[9:], "version 3.*Upgrade"),
        (b"a,b\n" * 100, "from_files"),
    ]
    for damaged, message in cases:
        Path("bad").write_bytes(damaged)
        with pytest.raises(ValueError, match=message):
            SharedFrame.open("bad")


def test_a_full_disk_leaves_the_old_store_whole():
    SharedFrame(pd.DataFrame({"a": [1]})).save("store")
    df = pd.DataFrame({"a": range(100_000)})
    large = SharedFrame(df)

    def with_no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        for attempt in (lambda: large.save("store"), lambda: SharedFrame(df)):
            with pytest.raises(OSError, match="disk is full"):
                attempt()

    in_child(with_no_room)
    assert SharedFrame.open("store")["a"].tolist() == [1] and os.listdir() == ["store"]


def test_saving_over_an_open_store():
    SharedFrame(pd.DataFrame({"a": [1, 2, 3]})).save("store")
    opened = SharedFrame.open("store")
    opened.head(1).save("store")
    assert opened["a"].tolist() == [1, 2, 3] and len(SharedFrame.open("store")) == 1


def test_a_temporary_store_goes_with_its_owner_and_a_pickle_does_not(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))

    def own():
        frame = SharedFrame(pd.DataFrame({"a": ["x", "y", "z"]}))
        Path("kept.pkl").write_bytes(pickle.dumps(frame.iloc[1:]))
        Path("ready").touch()
        time.sleep(60)

    owner = Child(own)
    wait_until(Path("ready").exists)
    os.kill(owner.pid, signal.SIGKILL)
    owner.wait()
    assert os.listdir(scratch) == []
    assert pickle.loads(Path("kept.pkl").read_bytes())["a"].tolist() == ["y", "z"]


def test_dropped_frames_hold_no_descriptors():
    before = psutil.Process().num_fds()
    for _ in range(20):
        copy.deepcopy(SharedFrame(pd.DataFrame({"a": ["x"]})).head().iloc[0]["a"])
    assert psutil.Process().num_fds() <= before


@pytest.mark.slow
def test_hundreds_of_frames_fit_in_the_usual_open_files():
    SharedFrame(pd.DataFrame({"a": ["x", "y"]})).save("rows")

    def hold_and_join():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        frames = [SharedFrame.open("rows").iloc[1:] for _ in range(800)]
        frames = [frame.assign(number=number) for number, frame in enumerate(frames)]
        assert SharedFrame.concat(frames)["number"].tolist() == list(range(800))
        assert pickle.loads(pickle.dumps(frames[-1])).iloc[0].to_dict() == {"a": "y", "number": 799}

    in_child(hold_and_join)


def test_a_column_outlives_its_frame_and_then_frees_the_mapping():
    SharedFrame(pd.DataFrame({"a": [1, 2]})).save("rows")
    column = SharedFrame.open("rows")["a"]
    gc.collect()
    assert column.tolist() == [1, 2]
    del column
    gc.collect()
    assert os.path.abspath("rows") not in [part.path for part in psutil.Process().memory_maps()]


class Words(Dataset):
    def __init__(self, frame):
        self.frame = frame

    def __getitem__(self, i):
        return self.frame.iloc[i].word


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_torch_workers_share_every_kind_of_frame(method, monkeypatch):
    frame = SharedFrame(pd.DataFrame({"word": [f"word {i}" for i in range(200_000)]}))
    odd = frame[np.arange(200_000) % 2 == 1]
    assigned = frame.sample(9, random_state=0).assign(word=lambda df: df.word.str.upper())
    monkeypatch.setattr(pages, "_are_files_scarce", lambda descriptor: True)
    without_open_file = SharedFrame(pd.DataFrame({"word": ["cat", "map"]}))
    assert not without_open_file._table.store.file.is_open

    chosen = [(odd, [0, 99_999, 5]), (assigned, [8, 0, 4]), (without_open_file, [1])]
    dataset = ConcatDataset([Subset(Words(rows), positions) for rows, positions in chosen])
    batches = [list(batch) for batch in DataLoader(dataset, 3, num_workers=1, multiprocessing_context=method)]
    assert batches == [["word 1", "word 199999", "word 11"], assigned.word.iloc[[8, 0, 4]].tolist(), ["map"]]
    assert odd.iloc[1].word == "word 3"


@given(st.lists(st.none() | st.text() | st.integers() | st.binary() | st.tuples(st.text(), st.floats(0, 1))))
def test_shared_list_round_trip(items):
    shared = SharedList(items)
    assert list(shared) == items and list(shared[::-2]) == items[::-2]


def test_a_saved_list_opens_as_a_list():
    SharedList([Path("a"), Path("b")])[1:].save("files")
    assert list(SharedList.open("files")) == [Path("b")]
    with pytest.raises(ValueError, match=r"SharedList\.open"):
        SharedFrame.open("files")


@pytest.mark.parametrize("item", [b"x" * 100_000, "x" * 100_000, list(range(100_000))], ids=["bytes", "str", "list"])
def test_a_list_of_large_items_has_a_short_repr(item):
    assert len(repr(SharedList([item] * 9))) < 600


def test_mistakes_get_the_advice_that_fits_them():
    frame = SharedFrame(pd.DataFrame({"a": [1, 2]}))
    with pytest.raises(KeyError, match="iloc"):
        frame[0]
    with pytest.raises(KeyError, match=r"The columns are \['a'\]\.\"$"):
        frame["b"]
    with pytest.raises(TypeError, match=r"whole numbers, not by 1\.5"):
        frame.iloc[1.5]
    with pytest.raises(TypeError, match="not an int"):
        SharedFrame(3)
    with pytest.raises(TypeError, match="Pass 1_000_000"):
        frame.sample(1e6)
    Path("tiny.csv").write_text("a\n1\n")
    with pytest.raises(ValueError, match="is not a saved store"):
        SharedFrame.open("tiny.csv")
