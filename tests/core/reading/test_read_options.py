"""`sep`, `names` and `encoding` settle what the errors name them for, and wide files read as narrow ones do."""

import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_read_files import CLEAN, LINES, PARQUET, ROWS, SEMICOLONS, read, save, values

from fastai_memsafe.core.frame import SharedFrame
from fastai_memsafe.core.reading.cells.column_types import GivenType, InferredType
from fastai_memsafe.core.reading.cells.guessing import guess_columns
from fastai_memsafe.core.reading.delimited import files as csv_files
from fastai_memsafe.core.reading.sources import Batch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    ("content", "named", "options", "expected"),
    [
        ("a,b;c\nx,y;z\n", "sep=", {"sep": ";"}, {"a,b": ["x,y"], "c": ["z"]}),
        ("a,b:c\nx:y\n", "`sep`", {"sep": ":"}, {"a,b": ["x"], "c": ["y"]}),
        ("a,b§c\nx§1\n", "`sep`", {"sep": "§"}, {"a,b": ["x"], "c": [1]}),
        ("cat,5.1\ndog,4.9\n", "`names`", {"names": ["a", "b"]}, {"a": ["cat", "dog"], "b": [5.1, 4.9]}),
        ("x\tup\ny\tdown\nz\tup\n", "`names`", {"names": ["a", "b"]}, {"a": [*"xyz"], "b": ["up", "down", "up"]}),
        ("a\nжизнь\n".encode("cp1251"), "encoding=", {"encoding": "windows-1251"}, {"a": ["жизнь"]}),
        ("a\n東京の表\n".encode("shift_jis"), "encoding=", {"encoding": "shift_jis"}, {"a": ["東京の表"]}),
    ],
)
def test_the_argument_that_an_error_names_settles_it(content, named, options, expected):
    with pytest.raises(ValueError, match=named):
        read(content)
    assert read(content, **options) == expected


@pytest.mark.parametrize(
    "content",
    [
        "What a fine film it was,good\nI left after ten minutes,bad\n",
        "cat.jpg,cat\ndog.jpg,dog\n",
        "img_1,cat\nimg_22,dog\n",
        "2024-01-02,rain\n2024-01-03,sun\n",
        "Go.\tVas y !\nRun!\tCours vite !\n",
    ],
)
def test_a_first_row_like_the_others_is_refused(content):
    with pytest.raises(ValueError, match=r"line 1.*looks like data.*`names`.*`columns`"):
        read(content)
    lost_one = read(content, columns=re.split("[,\t]", content.partition("\n")[0]))
    whole = read(content, names=["a", "b"])
    assert list(whole.values()) == [[name, *cells] for name, cells in lost_one.items()]


@pytest.mark.parametrize(
    "content",
    [
        "text,label\nWhat a fine film it was,good\nI left after ten minutes,bad\n",
        "word,count\nthe,9\nword,2\n",
        "file1,file2\na.jpg,b.jpg\nc.jpg,d.jpg\n",
        "id,What did you think of it?\nr_1,It was a fine film\nr_2,I left after ten minutes\n",
        "How did you get here?,Why\nbus,work\ncar,fun\n",
    ],
)
def test_ordinary_headers_pass_in_silence(content):
    assert list(read(content)) == content.partition("\n")[0].split(",")


@pytest.mark.parametrize("content", [CLEAN, SEMICOLONS, "\ufeff" + CLEAN.replace("\n", ",\r\n")])
def test_names(content):
    body = content[:1].strip("i") + content.partition("\n")[2]
    assert read(body, names=list(ROWS)) == ROWS
    assert read(body, names=list(ROWS), columns=["ok", "id"]) == {"ok": ROWS["ok"], "id": ROWS["id"]}
    with pytest.raises(ValueError, match=r"line 1: this row has [45] cells, but `names` has 3"):
        read(body.replace("a, b", "a"), names=["a", "b", "c"])


def test_text_options_go_to_the_files_that_they_are_for():
    paths = [save("a.csv", SEMICOLONS.encode("cp850")), save("b.jsonl", LINES.encode("cp850")), save("c.pq", PARQUET)]
    frame = SharedFrame.from_files(paths, sep=";", encoding="cp850")
    assert values(frame) == {name: 3 * cells for name, cells in ROWS.items()}
    for encoding, told in [
        ("utf-8-sig", "utf8"),
        ("utf-16", "utf-16"),
        ("utf-16", "utf-16-le"),
        ("utf-8", "utf-8-sig"),
    ]:
        assert read(CLEAN.encode(encoding), encoding=told) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", CLEAN, {"sep": r"\s+"}, "no quote, line end or pattern"),
        ("a.csv", CLEAN, {"quoting": 2}, "`quoting` must be"),
        ("a.csv", CLEAN, {"comment": "//"}, "one character"),
        ("a.csv", CLEAN, {"records": "data"}, "`records` is for JSON files"),
        ("a.csv", CLEAN, {"sep": '"'}, "no quote"),
        ("a.csv", CLEAN, {"names": "id"}, "`names` must be a list"),
        ("a.csv", CLEAN, {"names": ["a", "a"]}, "none twice"),
        ("a.csv", CLEAN, {"names": list(ROWS)}, "line 1 is a header"),
        ("a.csv", CLEAN, {"encoding": "base64"}, "`encoding` must be a name"),
        ("a.csv", CLEAN, {"encoding": "ascii"}, "line 2: the text is not ascii"),
        ("a.csv", CLEAN.encode("cp1252"), {"encoding": "utf-8"}, "line 2: the text is not utf-8"),
        ("a.csv", CLEAN.encode("utf-8-sig"), {"encoding": "cp1252"}, "says that it is utf-8"),
        ("a.csv", "x,y;z\n", {"names": ["a", "b"]}, "both commas and semicolons"),
        ("a.jsonl", LINES, {"names": ["a"]}, "`names` is for CSV files"),
        ("a.parquet", PARQUET, {"encoding": "utf-8"}, "`encoding` is for CSV and JSON files"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_options(name, content, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read(content, name, **options)


def test_the_cache_tells_the_options_apart():
    save("a.csv", "é;b\nx;y\n")
    requests = [{}, {"sep": ","}, {"names": ["c", "d"]}, {"encoding": "cp1252"}]
    found = [list(SharedFrame.from_files("a.csv", cache="cache", **options).columns) for options in requests * 2]
    assert found == [["é", "b"], ["é;b"], ["c", "d"], ["Ã©", "b"]] * 2


@pytest.mark.parametrize("levels", [2, 3])
@pytest.mark.parametrize(
    "columns", [{"a": [1, 2, 3]}, {"a": [*"uvw"]}, {"a": [*"uvw"], "b": [1, 2, 3]}, {"0": [5, 7, 9], "1": [2, 4, 6]}]
)
def test_pandas_files_with_an_unnamed_index_of_several_levels(levels, columns):
    index = [[*"xxy"], [*"pqp"], [7, 8, 9]][:levels]
    content = pd.DataFrame(columns, pd.MultiIndex.from_arrays(index)).to_csv()
    assert read(content) == {**{f"Unnamed: {i}": level for i, level in enumerate(index)}, **columns}


def test_feather_from_polars():
    pl = pytest.importorskip("polars")
    words = ["cat", "a text too long to lie in its view", None] * 10
    df = pl.DataFrame({"text": words, "list": [[word] for word in words]}).with_columns(
        category=pl.col("text").cast(pl.Categorical),
        categories=pl.col("list").cast(pl.List(pl.Categorical)),
        binary=pl.col("text").cast(pl.Binary),
        struct=pl.struct("text"),
    )
    for write in (df.write_ipc, df.write_ipc_stream, df.write_parquet):
        write("table")
        frame = SharedFrame.from_files("table")
        assert {name: [row[name] for row in frame.itertuples()] for name in df.columns} == df.to_dict(as_series=False)


SHORT = [
    "",
    " ",
    "0",
    "7",
    "-3",
    "+4",
    "007",
    "1.5",
    "1,5",
    "1.234",
    "1,234",
    "1e3",
    "nan",
    "True",
    "false",
    "x",
    "300",
]
LONG = ["+49151123456", "9007199254740993", "18446744073709551615", "0.1234567890123456789012", "1e999", "1e300"]
CELLS = st.sampled_from(SHORT + LONG)


@pytest.mark.slow
@given(st.lists(st.lists(CELLS, min_size=2, max_size=2), min_size=1, max_size=30))
def test_a_column_is_guessed_among_others_as_it_is_alone(cells):
    def facts(guess):
        return guess and repr((guess.values.type, guess.values.to_pylist(), *guess[1:]))

    columns = [pa.array(column, pa.large_string()) for column in cells]
    assert list(map(facts, guess_columns(columns))) == [facts(*guess_columns([column])) for column in columns]


@given(st.lists(st.lists(CELLS, min_size=2, max_size=2), min_size=1, max_size=8))
def test_a_guess_only_speeds_up_a_given_type(columns):
    def outcome(kind, batch, guess):
        try:
            return GivenType("a", kind).convert(batch, guess)
        except ValueError as error:
            return str(error)

    for cells in (pa.array(column, pa.large_string()) for column in columns):
        batch = Batch("a.csv", "csv", len(cells), {"a": cells}, str, 0)
        for kind in (pa.uint8(), pa.int64(), pa.float32()):
            assert outcome(kind, batch, *guess_columns([cells])) == outcome(kind, batch, None)


def test_a_wide_table_in_several_batches(monkeypatch):
    monkeypatch.setattr(csv_files, "_WIDE_BATCH_CELLS", 1000)
    rng = np.random.default_rng(0)
    kinds = [lambda: rng.integers(-5, 256, 700), lambda: rng.normal(size=700).round(5), lambda: rng.random(700) < 0.5]
    df = pd.DataFrame({f"c{i}": kinds[i % 3]() for i in range(400)})
    df["c0"] = [*range(699), 0.5]
    save("a.csv", df.to_csv(index=False).replace(".0,", ","))
    pd.testing.assert_frame_equal(SharedFrame.from_files("a.csv").to_pandas(), df)


@pytest.mark.slow
def test_a_column_for_each_pixel():
    pixels = np.random.default_rng(0).integers(0, 256, (3, 32_332))
    np.savetxt("a.csv", pixels, "%d", ",", header=",".join(f"p{i}" for i in range(32_332)), comments="")
    frame = SharedFrame.from_files("a.csv")
    assert frame.shape == pixels.shape
    assert all(list(frame[f"p{i}"]) == list(pixels[:, i]) for i in range(32_331, 0, -999))


def test_too_many_columns_are_refused_unless_some_are_chosen():
    content = ",".join(f"c{i}" for i in range(100_001)) + "\n" + "7," * 100_000 + "8\n"
    with pytest.raises(ValueError, match=r"line 1: 100,001 columns are more than the limit of 100,000.*`columns`"):
        read(content)
    assert read(content, columns=["c100000"]) == {"c100000": [8]}


def test_too_many_json_keys_are_refused_before_more_than_the_first_rows_are_converted(monkeypatch):
    converted, convert = [], InferredType.convert
    monkeypatch.setattr(InferredType, "convert", lambda *args: converted.append(1) or convert(*args))
    content = "".join(json.dumps({f"k{i}": i}) + "\n" for i in range(10_001))
    with pytest.raises(ValueError, match="line 10001: the rows have over 10,000 keys"):
        read(content, "a.jsonl")
    assert len(converted) == 100


def test_json_rows_that_share_no_keys():
    save("a.jsonl", "".join(json.dumps({f"k{i}": f"v{i}"}) + "\n" for i in range(500)))
    frame = SharedFrame.from_files("a.jsonl")
    assert frame.shape == (500, 500) and (frame.iloc[499].k499, frame.iloc[499].k0) == ("v499", None)
    with pytest.raises(ValueError, match="line 490: 'v489'"):
        SharedFrame.from_files("a.jsonl", dtypes={"k489": int})


def test_many_columns_with_one_fault_are_named_at_once():
    with pytest.raises(ValueError, match=r"line 3: the column 'c0'.* 49 more columns need `dtypes` too: \['c1', 'c2'"):
        read(",".join(f"c{i}" for i in range(50)) + "\n" + "1," * 49 + "1\n" + "?," * 49 + "?\n")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n", "\n\n"])
def test_lines_are_counted_across_tidy_blocks(ending):
    lines = ["a,b", *[f"1,{'x' * 1000}"] * 3200, "1,2,3"]
    line = 3201 * len(ending.replace("\r\n", "\n")) + 1
    with pytest.raises(ValueError, match=f"line {line}: this row has 3"):
        read(ending.join(lines))


@pytest.mark.parametrize(
    ("cell", "number"),
    [("1,234.5", 1234.5), ("\N{MINUS SIGN}7.5", -7.5), ("?", None), ("$7", "mend"), ("Total", "mend")],
)
def test_the_advice_for_a_stray_cell_works(cell, number):
    content = f'a\n1.5\n2\n3\n"{cell}"\n'
    with pytest.raises(ValueError, match="line 5.*mend or remove" if number == "mend" else "line 5.*'a': float"):
        read(content)
    assert read(content, dtypes={"a": str}) == {"a": ["1.5", "2", "3", cell]}
    if number != "mend":
        assert read(content, dtypes={"a": float}) == {"a": [1.5, 2, 3, number]}
