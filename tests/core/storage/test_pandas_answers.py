"""A frame gives the answer that pandas gives, or an error."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal
from test_frame import every_kind_of_column

from benchmarks.support.chains import ROUTES, run_chain
from fastai_memsafe import SharedFrame
from fastai_memsafe.core.operations import advice
from fastai_memsafe.core.storage import access

LONG_IDS = [2**60 + 1, 2**60 + 2]
ASKS_FOR_A_COPY = np.lib.NumpyVersion(np.__version__) >= "2.1.0"  # Before, `np.array` asks as `pd.DataFrame` does.
REFUSALS = "SharedFrame has no|Compare one column|used more than once" + ("" if ASKS_FOR_A_COPY else "|lie apart")


@pytest.mark.parametrize("route", ROUTES)
def test_generated_chains(route, tmp_path):
    outcomes = [run_chain(seed, tmp_path, route) for seed in range(ROUTES.index(route), 150, len(ROUTES))]
    for verdict, _, story in outcomes:
        assert verdict != "different", story
        assert verdict == "same" or re.search(REFUSALS, story), story
    assert sum(outcome.steps for outcome in outcomes) > 3 * len(outcomes)


def sizes(values=("large", None, "small", "medium"), order=("small", "medium", "unused", "large")):
    return pd.DataFrame({"size": pd.Categorical(list(values) * 10, list(order), ordered=True), "n": range(40)})


@pytest.mark.parametrize("route", ["parquet", "cached", "feather", "stream", "written again", "numbers"])
def test_ordered_categories_keep_their_order(route):
    df = sizes([1, None, 3, 2], [3, 2, 0, 1]) if route == "numbers" else sizes()
    df.to_feather("a") if route in ("feather", "numbers") else df.to_parquet("a", row_group_size=15)
    for _ in range(2):
        rows = SharedFrame.from_files("a", cache="cache" if route == "cached" else None)
    if route == "written again":
        rows.to_parquet("b")
        rows = SharedFrame.from_files("b")
    rows = SharedFrame(pa.table(df)) if route == "stream" else rows
    middle = df["size"][3]
    for chain in (
        lambda rows: rows[rows["size"] > middle],
        lambda rows: rows.sort_values("size", kind="stable"),
        lambda rows: rows.assign(code=lambda rows: rows["size"].cat.codes).dropna(),
    ):
        assert_frame_equal(chain(rows).to_pandas(), chain(df), check_index_type=False)
    assert rows.iloc[3]["size"] == middle and SharedFrame.concat([rows] * 2)["size"].max() == df["size"].max()


def test_an_order_gives_way_to_dtypes_and_to_a_file_without_one():
    sizes().to_parquet("a.parquet")
    sizes().astype({"size": object}).to_parquet("b.parquet")
    assert SharedFrame.from_files("a.parquet", dtypes={"size": str})["size"].max() == "small"
    assert SharedFrame.from_files("*.parquet")["size"].max() == "small"


def test_pandas_is_not_given_an_array_without_labels():
    rows = SharedFrame(sizes())
    for function in (pd.DataFrame, pd.isna):
        with pytest.raises(ValueError, match=r"frame\.to_pandas\(\)"):
            function(rows)
    assert np.asarray(rows[["n"]], int).tolist() == [[n] for n in range(40)]
    assert not ASKS_FOR_A_COPY or np.array(rows[["n"]]).tolist() == [[n] for n in range(40)]


def test_gaps_compare_as_nan_unless_the_type_was_nullable():
    Path("a.csv").write_text(f"id,flag,ok\n{LONG_IDS[0]},1,True\nNA,,\n{LONG_IDS[1]},0,False\n")
    rows = SharedFrame.from_files("a.csv")
    assert rows.dtypes.tolist() == rows.to_pandas().dtypes.tolist() == [object, float, object]
    for mask in (rows.id != LONG_IDS[0], rows.flag != 1, ~(rows.flag > 0), rows.ok != True):  # noqa: E712
        assert rows[mask].index.tolist() == [1, 2]
    assert rows.dropna()["id"].tolist() == LONG_IDS
    SharedFrame.concat([rows.dropna()] * 2).save("whole")
    assert SharedFrame.open("whole").dtypes.tolist() == [object, float, object]
    assert [f"{row.flag}" for row in rows.itertuples()] == ["1", "nan", "0"]
    nullable = SharedFrame(pd.DataFrame({"flag": pd.array([1, None, 0])}))
    for rows in (nullable, SharedFrame(pa.table(nullable))):
        assert rows[rows.flag != 1].index.tolist() == [2]


@pytest.mark.parametrize("other", [{"y": [1]}, {"id": [0.5]}, {"id": np.array([1], np.uint64)}])
def test_concat_and_parquet_keep_long_ids(other):
    with_gap = SharedFrame(pa.table({"id": [*range(20), None, *LONG_IDS]}))
    for ids in (pd.DataFrame({"id": LONG_IDS}), with_gap):
        joined = SharedFrame.concat([pd.DataFrame(other), ids])
        assert [int(value) for value in joined["id"].iloc[-2:]] == LONG_IDS
    with_gap.to_parquet("ids.parquet")
    assert SharedFrame.from_files("ids.parquet")["id"].tolist()[-2:] == LONG_IDS


def test_dropna_knows_the_gaps_of_every_kind_of_column():
    df = every_kind_of_column()
    frame = SharedFrame(df)
    for label in df:
        assert frame.dropna(subset=label).index.equals(df.dropna(subset=label).index), label
    assert list(frame.dropna(axis=1, subset=[1])) == list(df.dropna(axis=1, subset=[1]))


def test_loc_goes_by_labels():
    df = pd.DataFrame({"a": [1, 2, 3], "b": list("xyz")}, index=pd.to_datetime(["2020-01", "2020-02", "2021-01"]))
    frame = SharedFrame(df)
    for key in ("2020", slice("2020-02", None), ["2021-01-01"], ([True, False, True], [False, True])):
        assert_frame_equal(frame.loc[key].to_pandas(), df.loc[key])
    assert frame.loc["2021-01-01"].b == "z" and frame.loc["2021-01-01", ["a"]].tolist() == [3]
    numbered = SharedFrame(pd.DataFrame({"a": range(5)})).iloc[2:]
    for key in (0, [2, 0], (2, 0)):
        with pytest.raises(KeyError):
            numbered.loc[key]
    with pytest.raises(TypeError, match="several levels"):
        SharedFrame(df.set_index("b", append=True)).loc["2020"]


@pytest.mark.parametrize("index", [["text"], ["text", "int8"], []])
def test_parquet_reads_back_as_pandas_own(index, monkeypatch):
    monkeypatch.setattr(access, "next_chunk_rows", lambda rows, n_bytes: 2)
    kinds = ["text", "int8", "category", "float", "Int64", "boolean", "time", "zoned", "bytes", "words"]
    df = every_kind_of_column()[kinds]
    df = df.set_index(index) if index else df
    for rows in (slice(None, None, -1), [2, 0, 1], slice(1, 2)):
        SharedFrame(df).iloc[rows].to_parquet("ours.parquet", compression="zstd", row_group_size=1)
        df.iloc[rows].to_parquet("theirs.parquet")
        assert_frame_equal(pd.read_parquet("ours.parquet"), pd.read_parquet("theirs.parquet"))


def test_json_goes_to_parquet_as_lists():
    Path("a.jsonl").write_text('{"box": [1, 2], "tags": {"a": 1}}\n{"box": [3], "tags": {"a": 2}}\n')
    SharedFrame.from_files("a.jsonl").to_parquet("a.parquet")
    row = pd.read_parquet("a.parquet").iloc[1]
    assert (list(row.box), row.tags) == ([3], {"a": 2})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rows.dropna(inplace=True)", r"frame = frame\.dropna"),
        ("rows.dropna(how='all', thresh=1)", "not both"),
        ("rows.rename(columns={'a': 'size'})", "more than once"),
        ("rows.rename(columns={'b': 'c'}, errors='raise')", "not found"),
        ("rows.rename({0: 1})", "Name the columns"),
        ("rows.sort_values('b')", "no column 'b'"),
        ("rows.to_parquet('a', partition_cols=['a'])", "one file"),
        ("rows[[]].to_parquet('a')", "no columns"),
        ("np.isnan(rows)", "does not support ufuncs"),
        ("rows.size", r"frame\['size'\]"),
        ("rows.values", "to_numpy"),
        ("rows.b", "The columns are"),
        ("rows != 1", "Compare one column"),
        ("rows.loc[0, 'a'] = 1", "read-only"),
    ],
)
def test_what_is_not_offered_says_what_to_do(line, message):
    with pytest.raises((TypeError, ValueError, KeyError, AttributeError), match=message):
        exec(line, {"np": np, "rows": SharedFrame(pd.DataFrame({"a": [1], "size": [2]}))})


def test_the_lines_of_duckdb_run_as_they_stand():
    pytest.importorskip("duckdb")
    key = 'it\'s "key"'
    df = pd.DataFrame({key: [2, 1, 2, 2], "word": ["cat", "map", "cat", "eye"]})
    other = pd.DataFrame({key: [2, 3], "label": [7, 8]})

    def advised(name):
        with pytest.raises(AttributeError, match="DuckDB") as refusal:
            getattr(SharedFrame(df), name)
        lines = [line.strip() for line in str(refusal.value).splitlines()[1:]]
        names = {"SharedFrame": SharedFrame, "rows": SharedFrame(df), "other": SharedFrame(other)}
        exec("\n".join(lines), names)
        assert len(lines) == 2
        return names["result"].to_numpy().tolist()

    answers = {names.split()[0]: advised(names.split()[0]) for names in advice._QUERIES}
    assert answers["groupby"] == df.groupby(key).size().reset_index().to_numpy().tolist()
    assert answers["merge"] == sorted(df.merge(other).to_numpy().tolist())
    assert answers["drop_duplicates"] == sorted(df.drop_duplicates().to_numpy().tolist())
    assert answers["nunique"] == [df.nunique().tolist()]
    assert answers["pivot"] == pd.crosstab(df[key], df.word).reset_index().to_numpy().tolist()
    assert len(answers["describe"]) == 2 and len(answers["melt"]) == len(df.melt(key))
