"""New columns, joined frames, Arrow streams and wide rows, each against what pandas or the other library gives."""

import io
import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from fastai.vision.all import CategoryBlock, ColReader, DataBlock, ImageBlock, TransformBlock
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal, assert_series_equal
from PIL import Image
from test_frame import every_kind_of_column

from fastai_memsafe import SafeFoldSplitter, SafeRandomSplitter, SharedFrame, safe_dataloaders
from fastai_memsafe.core.frame import is_table
from fastai_memsafe.core.operations import assigning
from fastai_memsafe.core.storage import access
from fastai_memsafe.core.storage.columns import Column
from fastai_memsafe.core.storage.digests import column_digests
from fastai_memsafe.core.storage.store import StoreError
from fastai_memsafe.core.storage.view import column_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(access, "next_chunk_rows", lambda rows, n_bytes: 7)
    monkeypatch.setattr(assigning, "BLOCK", 7)


def words(n=30):
    return pd.DataFrame({"a": np.arange(n), "word": [f"word {i % 11}" for i in range(n)]}, index=np.arange(n) * 10)


NEW_COLUMNS = {
    "number": lambda n: 3,
    "text": lambda n: "same",
    "nothing": lambda n: None,
    "array": lambda n: np.arange(n, dtype=np.float32),
    "texts": lambda n: np.array([f"t{i}" for i in range(n)], str),
    "list with gaps": lambda n: [None if i >= 7 else i for i in range(n)],
    "vectors": lambda n: [(i, i) for i in range(n)],
    "category": lambda n: pd.Categorical(["b", "a"] * n)[:n],
    "series of more rows": lambda n: words(40).a[::-1] * 2,
    "series of fewer rows": lambda n: words(9).a,
    "series of text": lambda n: words(9).word,
    "function": lambda n: lambda df: df.word.str.len() + df.a,
    "function to an array": lambda n: lambda df: np.where(df.a > 12, "high", "low"),
    "function with blocks of gaps": lambda n: lambda df: df.a.map({3: "three", 29: "last"}),
    "function that widens": lambda n: lambda df: df.a.map(lambda a: a if a < 20 else a + 0.5),
    "function to bins": lambda n: lambda df: pd.cut(df.a, [-1, 10, 100], labels=["few", "many"]),
    "function of the index": lambda n: lambda df: df.index + 1,
}


@pytest.mark.parametrize("name", NEW_COLUMNS)
def test_assign_matches_pandas(name, tiny_blocks):
    df, frame = words(), SharedFrame(words())
    for rows in (slice(None), np.random.default_rng(0).permutation(30)[:23]):
        value = NEW_COLUMNS[name](len(df.iloc[rows]))
        assert_frame_equal(frame.iloc[rows].assign(new=value).to_pandas(), df.iloc[rows].assign(new=value))
        if callable(value):
            assert_frame_equal(frame.iloc[rows].assign_by_block(new=value).to_pandas(), df.iloc[rows].assign(new=value))
    assert list(frame) == ["a", "word"]


def test_assigned_frames_are_frames_like_any_other(tiny_blocks):
    def changed(rows):
        rows = rows.iloc[::-1].assign(b=lambda df: df.a * 2, word=lambda df: df.word + df.b.astype(str))
        return rows[rows.b % 3 > 0].drop(columns="a").assign(one=1).iloc[[5, 0, 9, 5]]

    frame, df = changed(SharedFrame(words())), changed(words())
    frame.save("rows")
    for route in (frame, SharedFrame.open("rows"), pickle.loads(pickle.dumps(frame))):
        assert_frame_equal(route.to_pandas(), df)
    assert frame.iloc[2].to_dict() == df.iloc[2].to_dict() and frame.iloc[2].name == df.index[2]
    assert_series_equal(frame.dtypes, df.dtypes)
    assert frame.head(0).assign(c=lambda df: df.b + 1, d=5).shape == (0, 5)
    dblock = DataBlock((TransformBlock, CategoryBlock), getters=[ColReader("b"), ColReader("word")])
    dls = safe_dataloaders(dblock, frame, splitter=lambda _: ([0, 1, 2, 3], [2, 1]), bs=2, num_workers=1)
    numbers, labels = dls.valid.one_batch()
    assert numbers.tolist() == df.b.iloc[[2, 1]].tolist() and list(dls.vocab[labels]) == df.word.iloc[[2, 1]].tolist()


def test_assign_keeps_the_other_columns_where_they_are():
    frame = SharedFrame(words())
    first, second = (frame.iloc[rows].assign(b=torch.arange(2)) for rows in ([1, 2], [1, 3]))
    assert column_of(first, "word").store is column_of(frame, "word").store
    assert [column_digests(first)[label] == column_digests(second)[label] for label in first] == [False, False, True]


@pytest.mark.slow
def test_assign_by_block_and_concat_take_bounded_ram():
    frame = SharedFrame(pd.DataFrame({"a": np.arange(3_000_000)})).sample(frac=1, random_state=0)
    tracemalloc.start()
    try:
        doubled = frame.assign_by_block(b=lambda df: df.a * 2.0)
        joined = SharedFrame.concat([doubled.drop(columns="a"), frame.head()], ignore_index=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 * 2**20  # Half of one column
    assert len(joined) == 3_000_005 and joined.iloc[2_999_999].b == 2 * frame.iloc[-1].a


@pytest.fixture
def columns_read(monkeypatch):
    read, arrow = set(), Column.arrow
    monkeypatch.setattr(Column, "arrow", lambda column, rows: read.add(column) or arrow(column, rows))
    return read


@pytest.mark.parametrize(
    ("function", "touched"),
    [
        (lambda df: df.a - df["a"].mean(), "a"),
        (lambda df: np.arange(len(df)) % 5 + df.index, ""),
        (lambda df: df.groupby("word").a.transform("size"), "a word"),
        (lambda df: df.groupby(["word"], sort=False).cumcount(), "word"),
        (lambda df: df.groupby(df.a // 4)["b"].cumsum(), "a b"),
        (lambda df: df.groupby(df.loc[:, "a"] // 4).b.cumsum(), "a b word"),
        (lambda df: df[df.a > 9][["a", "b"]].max(axis=1), "a b"),
        (lambda df: df.groupby("word").transform("max").b, "a b word"),
        (lambda df: df.apply(lambda row: row.word * row.b, axis=1), "a b word"),
        (lambda df: (df.insert(0, "c", df.a + 1), df.c)[1], "a b word"),
        (lambda df: pd.concat([df, df], axis=1).count(axis=1) + isinstance(df, pd.DataFrame), "a b word"),
    ],
)
def test_assign_gives_whole_columns_and_loads_only_those_touched(function, touched, tiny_blocks, columns_read):
    df = words().assign(b=2)
    frame = SharedFrame(df)
    new = frame.assign(new=function)
    assert " ".join(label for label in sorted(frame) if column_of(frame, label) in columns_read) == touched
    assert_series_equal(new.to_pandas()["new"], df.assign(new=function)["new"])


def test_assign_by_block_gives_blocks(tiny_blocks):
    frame = SharedFrame(words(16)).assign_by_block(rows=len, more=lambda df: df.rows + 1)
    assert frame["more"].tolist() == [8] * 14 + [3] * 2
    with pytest.raises(TypeError, match="Pass it to `assign`"):
        frame.assign_by_block(one=1)


def test_bad_columns_are_named(tiny_blocks):
    frame = SharedFrame(words())
    for value, message in (
        ([1, 2], "'new' has 2 values, but the frame has 30"),
        (np.zeros((30, 2)), r"list\(array\)"),
        (frame[["a"]], "2 dimensions"),
        (iter(range(30)), "Pass a list"),
        (lambda df: [1, 2], "'new' must return one value for each row"),
        (lambda df: pd.Series(df.a.to_numpy()), "without the index"),
        (pd.Series([1, 2], [0, 0]), "repeated index labels"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            frame.assign(new=value)
    assert frame.assign(new=list(np.ones((30, 2)))).iloc[29].new.tolist() == [1, 1]
    with pytest.raises(KeyError, match="no column 'wrod'"):
        frame.drop(columns=["wrod"])
    with pytest.raises(TypeError, match="columns="):
        frame.drop([0])
    with pytest.raises(TypeError, match="list of frames"):
        SharedFrame.concat(frame)
    assert list(frame.drop(["a", "wrod"], axis=1, errors="ignore")) == ["word"]


def test_a_mask_goes_by_its_index(tiny_blocks):
    frame = SharedFrame(words())
    mask, shuffled = frame.a % 4 == 0, frame.sample(frac=1, random_state=0)
    for view in (shuffled, shuffled.head(12)):
        for chosen in (view[mask], view.iloc[mask], view.iloc[mask, :]):
            assert chosen["a"].tolist() == [a for a in view["a"] if a % 4 == 0]
    assert frame[mask.astype(object).where(frame.a > 20)]["a"].tolist() == [24, 28]
    with pytest.raises(IndexError, match="lacks the label 90"):
        frame[mask[:9]]
    twice = SharedFrame.concat([frame, frame])
    assert twice[twice.a == 1].index.tolist() == [10, 10]


@pytest.mark.parametrize("splitter", [SafeRandomSplitter(0.5, seed=0), SafeFoldSplitter(0, n_folds=2)])
def test_a_split_of_more_rows_does_not_reach_outside_a_view(splitter):
    frame = SharedFrame(words())
    train, valid = splitter(frame)
    with pytest.raises(IndexError, match="out of bounds for 15 rows"):
        frame.head(15).iloc[valid]
    with pytest.raises(IndexError, match="out of bounds for 15 rows"):
        safe_dataloaders(DataBlock(get_x=ColReader("a"), splitter=lambda _: (train, valid)), frame.head(15), bs=2)
    assert len(frame.head(max(valid[:3]) + 1).iloc[valid[:3]]) == 3


def test_columns_by_the_keys_of_a_dict_and_no_rows_by_a_function():
    frame = SharedFrame(words())
    assert list(frame[{"word": 1, "a": 2}.keys()]) == ["word", "a"]
    with pytest.raises(TypeError, match="Pass its mask"):
        frame[lambda df: df.a > 0]


@pytest.mark.parametrize("lists", [[[1, None], [2, 3]], [[True, None], [False, True]], [[1, 2], [3, 4]]])
def test_a_vector_has_pandas_dtype_whatever_is_read_with_it(lists):
    table = pa.table({"e": lists})
    frame, theirs = SharedFrame(table), table.to_pandas().e[1]
    for ours in (frame.iloc[1].e, frame["e"][1]):
        assert ours.dtype == theirs.dtype and ours.tolist() == theirs.tolist()
        assert ours.flags.writeable  # Or torch would warn.


def test_concat_of_numbered_categories_with_a_late_gap():
    codes = ([1] * 40 + [None], [2, 3])
    joined = SharedFrame.concat([pd.DataFrame({"a": pd.Categorical(part)}) for part in codes], ignore_index=True)
    assert_series_equal(joined["a"].astype(float), pd.Series([*codes[0], *codes[1]], dtype=float, name="a"))


def test_dtypes_and_concat_of_every_kind_of_column():
    df = every_kind_of_column()
    frame = SharedFrame(df)
    assert_series_equal(frame.dtypes, df.dtypes)
    assert_frame_equal(SharedFrame.concat([frame, frame.iloc[[2, 0]]]).to_pandas(), pd.concat([df, df.iloc[[2, 0]]]))


COLUMNS = {
    "int": np.array([1, 2]),
    "small": np.array([3, 4], np.int8),
    "float": np.array([0.5, 2], np.float32),
    "masked": pd.array([1, None], dtype="Int64"),
    "text": ["a", "b"],
    "paths": [Path("a"), Path("b")],
    "category": pd.Categorical(["x", "y"]),
    "other category": pd.Categorical(["z", "x"]),
    "time": pd.to_datetime(["2020-01-01", "2021-01-01"]),
}


@given(st.lists(st.sampled_from([None, *COLUMNS]), min_size=1, max_size=3), st.booleans())
def test_concat_matches_pandas(kinds, ignore_index):
    dfs = [pd.DataFrame({"n": [i, i], **({"a": COLUMNS[kind]} if kind else {})}) for i, kind in enumerate(kinds)]
    dfs[0].index = ["p", "q"]
    ours = SharedFrame.concat(map(SharedFrame, dfs), ignore_index).to_pandas()
    theirs = pd.concat(dfs, ignore_index=ignore_index)
    assert ours.dtypes.tolist() == theirs.dtypes.tolist() and ours.index.tolist() == theirs.index.tolist()
    assert_frame_equal(*(df.astype(object).where(df.notna(), None) for df in (ours, theirs)))


def test_a_frame_streams_out_and_back(tiny_blocks):
    df = words().assign(
        kind=pd.Categorical([None, "b", "a"] * 10),
        gaps=[np.nan, 1.5] * 15,
        when=pd.Timestamp("2020-01-01"),
        tags=[["a", "b"], []] * 15,
        ids=[[1, 2], [3]] * 15,
        vector=list(np.ones((30, 2), np.float32)),
    )
    view, df = SharedFrame(df).iloc[::-2], df.iloc[::-2].reset_index(drop=True)
    table = pa.table(view)
    assert table["gaps"].null_count == 0 and table["kind"].null_count == 5 and table["a"].num_chunks == 3
    back = SharedFrame(table)
    assert_frame_equal(back.to_pandas().drop(columns="kind"), df.drop(columns="kind"))
    assert back.iloc[0].ids == [3] and back.iloc[0].vector.dtype == np.float32
    assert pa.table(view.head(0)).shape == (0, 8)
    with pytest.raises(TypeError, match=r"drop\(columns=\['odd'\]\)"):
        pa.table(view.assign(odd=[1, "1", None] * 5))
    assert [is_table(source) for source in (view, table, df, df.a, table["a"], [1])] == [True] * 3 + [False] * 3


def test_a_join_in_duckdb():
    duckdb = pytest.importorskip("duckdb")
    rows = SharedFrame(words(100_000)).sample(frac=0.5, random_state=0)
    labels = SharedFrame(pd.DataFrame({"a": np.arange(0, 100_000, 3), "label": np.arange(0, 100_000, 3) % 7}))
    joined = SharedFrame(duckdb.connect().sql("select * from rows join labels using (a) order by a"))
    assert_frame_equal(
        joined.to_pandas(), rows.to_pandas().merge(labels.to_pandas()).sort_values("a", ignore_index=True)
    )


def test_a_round_trip_through_polars():
    pl = pytest.importorskip("polars")
    lists = pl.DataFrame(SharedFrame(words())).group_by("word", maintain_order=True).agg("a")
    frame = SharedFrame(
        lists.with_columns(kind=pl.col("word").cast(pl.Categorical), both=pl.concat_list("word", "word"))
    )
    row = frame.iloc[1]
    assert (row.word, row.a.tolist(), row.kind, row.both) == ("word 1", [1, 12, 23], "word 1", ["word 1"] * 2)
    assert not is_table(lists["word"])


@pytest.mark.skipif(not hasattr(pa, "json_"), reason="datasets needs a newer pyarrow")
def test_a_hugging_face_dataset():
    datasets = pytest.importorskip("datasets")

    def png(shade):
        Image.new("RGB", (4, 4), (shade, 0, 0)).save(file := io.BytesIO(), "png")
        return file.getvalue()

    Path("1.png").write_bytes(png(1))
    images = [{"bytes": None, "path": "1.png"} if i == 1 else {"bytes": png(i), "path": None} for i in range(40)]
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(40)})
    dataset = datasets.Dataset.from_dict({"image": images, "label": range(40)}, features).shuffle(seed=0)
    frame = SharedFrame(dataset)
    assert frame["label"].tolist() == list(dataset["label"]) and len(SharedFrame(dataset.select([]))) == 0
    dblock = DataBlock((ImageBlock, TransformBlock), getters=[ColReader("image"), ColReader("label")])
    pixels, labels = safe_dataloaders(dblock, frame, bs=32, num_workers=0).one_batch()
    assert (pixels[:, 0, 0, 0] * 255).round().tolist() == labels.tolist()
    os.remove("1.png")
    for source, message in (
        (dataset, r"Column 'image', row \d+: the image 1.png"),
        (dataset.with_transform(lambda rows: rows), "with_format"),
        (datasets.DatasetDict(train=dataset), "Pass one"),
    ):
        with pytest.raises((OSError, TypeError, ValueError), match=message):
            SharedFrame(source)


def test_a_parquet_list_of_floats_batches_as_one_tensor():
    df = pd.DataFrame({"e": list(np.random.default_rng(0).random((20, 8), np.float32)), "y": 0})
    df.to_parquet("rows.parquet")
    dblock = DataBlock(getters=[ColReader("e"), ColReader("y")], splitter=lambda _: (range(10), range(10, 20)))
    ours = safe_dataloaders(dblock, SharedFrame.from_files("rows.parquet"), bs=5, num_workers=0).valid.one_batch()[0]
    assert ours.dtype == torch.float32 and np.array_equal(ours, np.stack(df.e[10:15]))


def wide_table():
    rng = np.random.default_rng(0)
    pixels = pd.DataFrame(rng.integers(0, 256, (9, 50), np.uint8)).add_prefix("p")
    return pixels.assign(x=rng.random(9, np.float32), label="cat", gaps=pd.array([None, 1, 2] * 3, dtype="Int64"))


@pytest.mark.parametrize("route", ["direct", "saved", "assigned"])
def test_rows_of_a_wide_table(route):
    df, frame = wide_table(), SharedFrame(wide_table())
    if route == "saved":
        frame.save("rows")
        frame = SharedFrame.open("rows")
    elif route == "assigned":
        frame, df = (rows.iloc[[8, 1, 3, 0]].assign(p7=lambda df: df.p1) for rows in (frame, df))
    pixels = [f"p{i}" for i in range(50)]
    for i in (0, 3):
        row = frame.iloc[i]
        assert_series_equal(row.to_series(), df.iloc[i])
        assert_series_equal(row[pixels[::-1]], df[pixels[::-1]].iloc[i])
        assert_series_equal(row.iloc[2:51], df.iloc[:, 2:51].iloc[i])
        assert_series_equal(row["x":"label"], df.iloc[i]["x":"label"])
        assert_series_equal(frame[pixels].iloc[i] / 255, df[pixels].iloc[i] / 255)
        assert np.array_equal(frame[pixels].iloc[i], df[pixels].iloc[i]) and type(next(iter(row))) is np.uint8


def test_a_wide_row_notices_damage():
    SharedFrame(wide_table().filter(like="p").drop(columns="gaps")).save("rows.frame")
    content = bytearray(Path("rows.frame").read_bytes())
    content[64] ^= 1
    Path("rows.frame").write_bytes(content)
    with pytest.raises(StoreError, match=r"rows\.frame"):
        np.array(SharedFrame.open("rows.frame").iloc[0])


def test_rows_and_frames_fit_the_screen():
    frame = SharedFrame(wide_table()).assign(text="line\n" * 1000, data=bytes(10_000), strokes=[[[1] * 999] * 9] * 9)
    with pd.option_context("display.max_colwidth", 999, "display.max_columns", 999):  # As fastai sets them
        lines, preview = repr(frame.iloc[1]).splitlines(), repr(frame)
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert lines[0].split() == ["p0", str(wide_table().p0[1])] and lines[-1] == "Row 1, 56 columns"
    assert "p25" not in preview and "strokes" in preview and preview.endswith("9 rows, 56 columns")


def test_periods_in_a_stream_are_not_read_as_bare_counts():
    # Arrow gives them so until pandas has registered the type.
    extension = {"ARROW:extension:name": "pandas.period", "ARROW:extension:metadata": '{"freq": "M"}'}
    months = pa.field("month", pa.int64(), metadata=extension)
    with pytest.raises(TypeError, match=r"'month' has the type pandas\.period"):
        SharedFrame(pa.table([[600, 601]], pa.schema([months])))
