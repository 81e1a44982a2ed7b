"""Files as people save them give the rows of a clean file, or an error that says where and what to do."""

import bz2
import gzip
import io
import json
import lzma
import os
import signal
import threading
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from processes import in_child

from fastai_memsafe.core.frame import SharedFrame
from fastai_memsafe.core.reading import convert as readers
from fastai_memsafe.core.reading import text_window as text_blocks
from fastai_memsafe.core.reading.paths import File
from fastai_memsafe.core.reading.sources import Request

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = 'id,name,price,ok\n1,Zoë,1.5,True\n2,"a, b",0.25,False\n3,NA,-7,True\n'
ROWS = {"id": [1, 2, 3], "name": ["Zoë", "a, b", "NA"], "price": [1.5, 0.25, -7.0], "ok": [True, False, True]}
SEMICOLONS = "id;name;price;ok\n1;Zoë;1,5;TRUE\n2;a, b;0,25;FALSE\n3;NA;-7;TRUE\n"
RECORDS = [dict(zip(ROWS, values, strict=True)) for values in zip(*ROWS.values(), strict=True)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
MANY = "".join(f"{i},{'x' * 100}\n" for i in range(25_000))  # More than two blocks


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def values(frame):
    def plain(value):
        value = value.item() if isinstance(value, np.generic) else value
        return None if value is pd.NA or value != value else value

    return {name: [plain(row[name]) for row in frame.itertuples()] for name in frame.columns}


def read(content, name="a.csv", **options):
    return values(SharedFrame.from_files(save(name, content), **options))


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def written(write, table, **options):
    write(table, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


PARQUET = written(pa.parquet.write_table, pa.table(ROWS))
SAME_ROWS = {
    "clean.csv": CLEAN,
    "semicolons.csv": SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "tabs.txt": SEMICOLONS.replace(";", "\t"),
    "sep-line.csv": "sep=;\r\n" + SEMICOLONS,
    **{f"{e}.csv": CLEAN.encode(e) for e in ("utf-8-sig", "utf-16", "utf-32")},
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "crcrlf.csv": CLEAN.replace("\n", "\r\r\n"),
    "no-final-newline.csv": CLEAN.rstrip(),
    "blank-rows.csv": "\n" + CLEAN.replace("\n2", "\n\n  \n,,,\n2") + ",,,\n\n",
    "title.csv": "Prices\n\n" + CLEAN,
    "close-title.csv": "Prices\n" + CLEAN,
    "padded-title.csv": "Prices, 2024;;;\n;;;\n" + SEMICOLONS,
    "metadata.csv": "Exported,2024-01-01\nBy,shop\n\n" + CLEAN,
    "header-spaces.csv": CLEAN.replace("id,name,price,ok", ' id , "name",price ,ok '),
    "padded.csv": 'id, name, price, ok\n1, Zoë, 1.5, True\n2, "a, b", 0.25, False\n3, NA, -7, True\n',
    "trailing-separator.csv": CLEAN.replace("\n", ",\n"),
    "UPPER.CSV.GZ": gzip.compress(CLEAN.encode()),
    "a.csv.bz2": bz2.compress(CLEAN.encode()),
    "a.csv.xz": lzma.compress(CLEAN.encode()),
    "a.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "two-frames.jsonl.zst": b"".join(pa.compress(p.encode(), "zstd", asbytes=True) for p in (LINES[:9], LINES[9:])),
    "comments.csv": "# Prices\n\n#\n# id, name, price, ok\n" + CLEAN,
    "a.ZIP": zipped({"README.md": "hello", "data/a.csv": CLEAN, "__MACOSX/data/._a.csv": "junk"}),
    "data [v2]/a [1].csv": CLEAN,
    "a.jsonl": LINES,
    "windows.NDJSON": (LINES.replace("\n", "\r\n\r\n")).encode("utf-16"),
    "lines.txt": LINES,
    "array.json": json.dumps(RECORDS),
    "indented.json.gz": gzip.compress(json.dumps(RECORDS, indent=2).encode("utf-8-sig")),
    "a.parquet": PARQUET,
    "named-by-pandas.parquet.gzip": PARQUET,
    "parquet.zip": zipped({"a.parquet": PARQUET}),
    "a.feather": written(pa.feather.write_feather, pa.table(ROWS)),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_same_rows_as_a_clean_file(name):
    assert repr(read(SAME_ROWS[name], name)) == repr(ROWS)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "", " -2 ", "+3"], [1, None, -2, 3]),
        (["1", "2.5", "", "1e3", "inf"], [1.0, 2.5, None, 1000.0, float("inf")]),
        (["9007199254740993", ""], [9007199254740993, None]),
        (["18446744073709551615", "1"], [2**64 - 1, 1]),
        (["1.000000000000000056e-01", "0.30000000000000004"], [0.1, 0.1 + 0.2]),
        (["0.33333333333333333333", "1e22", "0.000000"], [1 / 3, 1e22, 0.0]),
        (["True", "false", "", "NA"], [True, False, None, None]),
        (["NA", "9007199254740993", "#N/A", " null "], [None, 9007199254740993, None, None]),
        (["None", "", "2.5", "n/a", "nan"], [None, None, 2.5, None, None]),
        (["NA", "", '""', "DE"], ["NA", None, None, "DE"]),
        (["", "NA", "007"], [None, "NA", "007"]),
        (["", "NA"], [None, "NA"]),
        (["", ""], [None, None]),
        *(
            (cells, cells)
            for cells in [
                ["007", "12"],
                ["+4915112345678", "1"],
                ["123456789012345678901234", "1"],
                ["9007199254740993", "0.5"],
                ["18446744073709551615", "-1"],
                ["1e999", "1e-999"],
                ["0x10", "1_0"],
                ["NA", "null", "None", " x "],
                ["nan", "inf"],
                ["True", "maybe"],
                ["2024-01-02", "2024-01-03 10:00:00"],
            ]
        ),
    ],
)
@pytest.mark.parametrize("spread", [False, True])
def test_no_value_changes(cells, expected, spread):
    for i, part in enumerate([[cell] for cell in cells] if spread else [cells]):
        save(f"{i}.csv", "key,a\n" + "".join(f"k,{cell}\n" for cell in part))
    assert repr(values(SharedFrame.from_files("*.csv"))["a"]) == repr(expected)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a,b\n", {"a": [], "b": []}),
        ('a\nx\n""\ny;z\nw\n', {"a": ["x", None, "y;z", "w"]}),
        ("price\n1,5\n2,25\n", {"price": [1.5, 2.25]}),
        (",a\n0,x\n", {"Unnamed: 0": [0], "a": ["x"]}),
        ("a,,c\r\r\nx,y,z\r\r\nu,v,w\r\r\n", {"a": ["x", "u"], "Unnamed: 1": ["y", "v"], "c": ["z", "w"]}),
        ("a,b\nx\0y,1\n", {"a": ["x\0y"], "b": [1]}),
        ("0,1\n5,7\n", {"0": [5], "1": [7]}),
        ("land,2020,2021\nx,1,2\n", {"land": ["x"], "2020": [1], "2021": [2]}),
        ('a,b\n5" nail,"x\r\n\r\ny"\n', {"a": ['5" nail'], "b": ["x\r\n\r\ny"]}),
        ('a\tb\n"Hi" he said\t1\n"no end\t2\n', {"a": ['"Hi" he said', '"no end'], "b": [1, 2]}),
        ("a;b\nx;1,234\ny;0,5\n", {"a": ["x", "y"], "b": [1.234, 0.5]}),
    ],
)
def test_unusual_tables(content, expected):
    assert read(content) == expected


def test_gaps_are_those_of_pandas():
    save("a.csv", "price,label,nothing,n\n1.5,cat,,1\nNA,,,2\n")
    frame, df = SharedFrame.from_files("a.csv"), pd.read_csv("a.csv")
    pd.testing.assert_frame_equal(frame.to_pandas(), df)
    assert np.isnan(frame.iloc[1].label) and len(frame[frame["label"].notna()]) == 1


@pytest.mark.slow
def test_cells_of_several_megabytes():
    cell = 'a "é", b\r\n' * 400_000
    quoted = cell.replace('"', '""')
    assert read(f'a,b\n1,"{quoted}"\n2,5" nail\n') == {"a": [1, 2], "b": [cell, '5" nail']}
    assert read(json.dumps([{"b": cell}, {"b": "x"}]), "a.json") == {"b": [cell, "x"]}


def test_late_changes_of_type_and_key():
    frame = SharedFrame.from_files(save("a.csv", f"a,b\n{MANY}007,é\n"))
    assert (frame.iloc[1].a, frame.iloc[-1].a, frame.iloc[-1].b, len(frame)) == ("1", "007", "é", 25_001)
    frame = SharedFrame.from_files(save("a.jsonl", f'{{"a": 1, "b": "{"x" * 100}"}}\n' * 20_000 + '{"a": [], "c": 1}'))
    assert values(frame.iloc[-2:]) == {"a": [1, []], "b": ["x" * 100, None], "c": [None, 1]}


BROKEN = [
    ("a.csv", "a,b\n1,2\n\n3", "line 4: the file ends in the middle"),
    ("a.csv", "a,b\nx,2\n\nSource: the shop\n", "line 4.*a note below the table"),
    ("a.csv", "a,b\n1,2\n# more\n4,5\n", "line 3.*comment="),
    ("a.csv", "a,b\n1,2\n" + "," * 3_000_000 + "\n", "line 3.*more cells than the limit of 1,000,000"),
    ("a.csv", 'a,b,c\n1,2,3\n"4,5,6"\n', "line 3.*several cells or rows"),
    ("a.csv", CLEAN.encode("utf-16-le"), "line 1.*encoding="),
    ("a.csv", "a\nx\nŁódź\n".encode("cp1250"), "line 3: the text is not utf-8.*encoding="),
    ("a.csv.zst", pa.compress(("a,b\n" + MANY).encode(), "zstd", asbytes=True)[:-200], "truncated or damaged"),
    ("a.csv", "a,b\nx,y,z\nu,v,w\n", "line 2: this row has 3 cells"),
    ("a.csv", f"a,b\n{MANY}1,2,3\n".replace("\n", "\r\n"), "line 25002: this row has 3"),
    ("a.csv", 'a,b\r1,"x\ry"\r2,"open\r3,z\r', "line 4: a quote"),
    ("a.csv", 'a,b\n1,"open\n2,"fine"\n', "line 2: a quote"),
    ("a.csv", 'a,"b\n1,2\n', "line 1: a quote in the header"),
    ("a.csv", "a,a\n1,2\n", "line 1.*more than once.*`columns`"),
    ("a.csv", "cat,5.1\ndog,4.9\n", "line 1.*looks like data.*`columns`"),
    ("a.csv", "a,b;c\nx,y;z\n", "line 1: both commas and semicolons.*`columns`"),
    ("a.csv", "a;b\nx;12\ny;1,234\n", "line 3: '1,234'.*ambiguous.*dtypes"),
    ("a.csv", "a;b\n0,5;1.234\n", "line 2: '1.234'.*ambiguous.*dtypes"),
    ("a.csv", 'a,b\nx,"1,5"\n', "line 2: '1,5'.*ambiguous.*dtypes"),
    ("a.tsv", "a\tb\nx\t7\ny\t3,10\n", "line 3: '3,10'.*ambiguous.*dtypes"),
    ("a.csv", "a\nx\nжизнь\n".encode("cp1251"), "line 3.*Save the file as UTF-8"),
    ("a.csv", "a\ncafé\n".encode() + b"\xff\n", "line 3.*Save the file as UTF-8"),
    ("a.csv", "text\nhello, world\nso long, moon\nhi, sun\n", "line 2.*below a title.*`columns`"),
    ("a.csv", "name,note,\nAl,hi,none\nBo,so,3\nCy,no,4\n", "line 2.*or a row with more cells"),
    ("a.csv", "word,kind,n\ncat,pet,1\neye,part,2\nTotal,,3\n", "line 4.*row of totals.*'word': str"),
    ("a.csv", "a\n1.5\n-\nNA\n", "line 3.*numbers but for '-'.*dtypes"),
    ("a.csv", f"a,b\n{MANY}?,x\n", "line 25002.*numbers but for"),
    ("a.csv", "", "is empty"),
    ("a.csv", ",,\n,,\n", "only blank rows"),
    ("a.csv", "<!DOCTYPE html>\n<p>Sign in", "web page"),
    ("a.csv.gz", gzip.compress(MANY.replace("0,", "n,", 1).encode())[:-2000], "truncated or damaged"),
    ("a.zip", zipped({"a.csv": CLEAN})[:-30], "truncated or damaged"),
    ("a.xlsx", zipped({"[Content_Types].xml": ""}), "Excel"),
    ("a.parquet", PARQUET[:-20], "truncated or damaged"),
    ("a.feather", CLEAN, "truncated or damaged"),
    ("a.jsonl", '{"a": 1}\n\n{"a": }\n{"a": 3}\n', "line 3: this row is not valid JSON"),
    ("a.jsonl", '{"a": 1}\n[1, 2]\n', "line 2.*must be a JSON object"),
    ("a.jsonl", '{"a": ' + "[" * 101 + "]" * 101 + "}", "line 1.*limit of 100 levels"),
    ("a.jsonl", '{"a": ' + "[" * 100_000, "line 1.*limit of 100 levels"),
    ("a.jsonl", "{}\n" + json.dumps(dict.fromkeys(range(10_001))), "line 2.*keys"),
    ("a.json", '[{"a": 1},\n{"a": 2}', "line 2: the file ends before"),
    ("a.json", pd.DataFrame(ROWS).to_json(), "line 1.*one JSON object.*records"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[message for *_, message in BROKEN])
def test_errors_name_the_file_the_line_and_the_fix(name, content, message):
    with pytest.raises(ValueError, match=f"^{name}.*{message}"):
        read(content, name)


def test_options_settle_what_is_ambiguous():
    assert read("a,b;c\nx,y;z\n", columns=["c"]) == {"c": ["z"]}
    assert read("5,9\n1,2\n", columns=["9", "5"]) == {"9": [2], "5": [1]}
    assert read("a;b\nx;1,234\n", dtypes={"b": float})["b"] == [1.234]
    assert read('a,b\n"1,234","1,5"\n', dtypes={"a": int, "b": float}) == {"a": [1234], "b": [1.5]}
    assert read('a,b\nx,"1,5"\n', dtypes={"b": str})["b"] == ["1,5"]
    assert read("a\tb\nx\t7\ny\t3,10\n", dtypes={"b": str})["b"] == ["7", "3,10"]
    assert read("a\tb\nx\t7\ny\t3,10\n", dtypes={"b": float})["b"] == [7, 3.1]
    assert read("a\tb\tc\n7\t7\t1,5\n3,05\t3,1\t2,25\n") == {"a": [7, 3.05], "b": [7, 3.1], "c": [1.5, 2.25]}
    assert read("Prices\n" + CLEAN, columns=list(ROWS)) == ROWS
    for title, options in [("Pets\n", {"columns": ["name", "kind"]}), ("Pets\n\n", {})]:
        assert read(f"{title}name,kind\nTom,cat\nRex,dog\n", **options)["name"] == ["Tom", "Rex"]
    assert read("word,n\ncat,1\neye,2\nTotal,3\n", dtypes={"word": str})["n"] == [1, 2, 3]


def test_prices_with_units_are_text_as_in_pandas():
    assert read("a\n$1.50\n$20\n") == {"a": ["$1.50", "$20"]}


def test_dtypes():
    dtypes = {"a": "Int8", "b": np.float32, "c": str, "d": bool, "e": "datetime64[ms]"}
    frame = SharedFrame.from_files(save("a.csv", "a,b,c,d,e\n007,1.5,1.0,1,2024-01-02\nNA,,,no,\n"), dtypes=dtypes)
    assert values(frame[list("abcd")]) == {"a": [7, None], "b": [1.5, None], "c": ["1.0", None], "d": [True, False]}
    assert (frame["a"].dtype, frame["b"].dtype, frame.iloc[0].e) == ("Int8", np.float32, pd.Timestamp("2024-01-02"))
    assert read('{"a": "12", "b": [1]}\n{"a": 5, "b": "x"}', "a.jsonl", dtypes={"a": int, "b": str}) == {
        "a": [12, 5],
        "b": ["[1]", "x"],
    }
    for cell, dtype in [("300", "int8"), ("1.5", int), ("0x10", int), ("2", bool), ("1e300", "float32")]:
        with pytest.raises(ValueError, match=f"a.csv, line 5: '{cell}' in column 'a'"):
            read(f'a,b\n1,"x\ny"\n\n{cell},z\n0,z\n', dtypes={"a": dtype})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"paths": "*.tsv"}, "No file matches"),
        ({"paths": ["a.csv", "b.csv"]}, "No file matches 'b.csv'"),
        ({"paths": []}, "is empty"),
        ({"paths": "."}, "is a folder with several kinds of table"),
        ({"paths": io.StringIO("a")}, "not a StringIO"),
        ({"columns": "id"}, "list of names"),
        ({"columns": ["nme"]}, "asks for .'nme'., but the columns are"),
        ({"paths": "a.jsonl", "columns": ["nme"]}, "asks for .'nme'."),
        ({"dtypes": {"nme": str}}, "names .'nme'."),
        ({"paths": "a.jsonl", "dtypes": {"nme": str}}, "names .'nme'."),
        ({"dtypes": {"id": "number"}}, "cannot be read as"),
        ({"dtypes": str}, "must map names"),
        ({"path_col": "id"}, "another `path_col`"),
        ({"cache": True}, "path of a folder"),
        ({"cache": "a.csv"}, "writable folder"),
    ],
)
def test_bad_arguments(options, message):
    save("a.jsonl", LINES)
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        SharedFrame.from_files(**{"paths": save("a.csv", CLEAN), **options})


def test_hundreds_of_files(monkeypatch):
    monkeypatch.delattr("gc.get_referrers")  # On Python 3.10 pyarrow can search the heap for each, which takes minutes.
    for i in range(200):
        save(f"in/{i:03}.csv", f"n,word\n{i},w{i}\n" if i % 2 else f"word;n\nw{i};{i}\n")
    assert values(SharedFrame.from_files(Path("in/*.csv"), path_col="file")) == {
        "word": [f"w{i}" for i in range(200)],
        "n": list(range(200)),
        "file": [f"in/{i:03}.csv" for i in range(200)],
    }


def test_files_that_disagree():
    paths = [save("a.csv", "a,b\nx,1\n"), save("b.csv", "a,c\ny,2\n")]
    with pytest.raises(ValueError, match=r"b.csv, line 1.*\['b', 'c'\].*columns=\['a'\]"):
        SharedFrame.from_files(paths)
    assert values(SharedFrame.from_files(paths, columns=["a"])) == {"a": ["x", "y"]}
    pd.DataFrame({"a": [5], "b": [2.5]}).to_parquet("c.parquet")
    with pytest.raises(ValueError, match=r"text in a.csv, int64 in c.parquet.*dtypes"):
        SharedFrame.from_files(["a.csv", "c.parquet"])
    assert values(SharedFrame.from_files(["a.csv", "c.parquet"], dtypes={"a": str})) == {"a": ["x", "5"], "b": [1, 2.5]}


def test_parquet_from_pandas():
    when = pd.to_datetime(["2024-01-02 10:00", "2024-07-02 10:00"]).tz_localize("Europe/Paris")
    df = pd.DataFrame({"word": pd.Categorical(["b", "a"]), "when": when, "n": pd.array([None, 2], "Int8")}, [7, 3])
    df.to_parquet("unnamed.parquet")
    frame = SharedFrame.from_files("unnamed.parquet")
    assert values(frame) == {"word": ["b", "a"], "when": list(when), "n": [None, 2]}
    assert str(frame.iloc[0].when.tz) == "Europe/Paris" and frame["n"].dtype == "Int8"
    for index in (pd.Index(["x", "y"], name="key"), pd.RangeIndex(5, 9, 2, name="key")):
        df.set_axis(index).to_parquet("named.parquet")
        assert values(SharedFrame.from_files("named.parquet"))["key"] == list(index)
        assert values(SharedFrame.from_files("named.parquet", columns=["key"])) == {"key": list(index)}
    maps = {
        "a": pa.array([[("x", 1)], None], pa.map_(pa.string(), pa.int8())),
        "b": pa.array([[(1, "x")], []], pa.map_(pa.int8(), pa.string())),
    }
    expected = {"a": [{"x": 1}, None], "b": [[{"key": 1, "value": "x"}], []]}
    assert read(written(pa.parquet.write_table, pa.table(maps)), "a.parquet") == expected
    pd.DataFrame({"month": pd.period_range("2024-01", periods=2, freq="M")}).to_parquet("a.parquet")
    with pytest.raises(ValueError, match=r"'month' has the type pandas.period"):
        SharedFrame.from_files("a.parquet")


def test_parquet_batches_follow_the_size_of_a_row():
    def sizes(column):
        pa.parquet.write_table(pa.table({"a": column}), "a.parquet")
        return [batch.n for batch, _ in readers._read_file(File("a.parquet"), Request(), {})]

    assert 10_000 < max(sizes(np.arange(300_000))) <= 65_536
    assert max(sizes(["x" * 100_000] * 300)) < 50


def test_real_data(real_data):
    files = sorted(real_data.glob("quickdraw/*.ndjson"))[:4]
    expected = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert values(SharedFrame.from_files(files)) == {key: [row[key] for row in expected] for key in expected[0]}
    path = real_data / "banking77" / "train.csv"
    assert values(SharedFrame.from_files(path)) == pd.read_csv(path, keep_default_na=False).to_dict("list")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "start"), [("a.csv", 'a,b\n1,2\n3,"'), ("a.jsonl", '{"a": 1}\n\n{"a": "')])
def test_an_unclosed_quote_in_a_huge_file_is_refused_early(name, start):
    os.truncate(save(name, start + "x" * (text_blocks.MAX_ROW_BYTES + 3 * 2**20)), 10 * 2**30)  # The rest is a hole.

    def peak_growth():
        def peak():
            return next(
                int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line
            )

        import fastprogress  # noqa: F401

        before = peak()
        with pytest.raises(ValueError, match=r"line 3.*limit of 32 MB.*quote"):
            SharedFrame.from_files(name)
        return (peak() - before) / 1024

    assert in_child(peak_growth) < 250


def test_nothing_is_left_running_or_open():
    SharedFrame.from_files(save("a.csv", CLEAN))
    threads = threading.active_count()
    with pytest.raises(ValueError, match="line 2") as caught:
        read(f"a,b\n{MANY}", dtypes={"b": int})
    assert caught.traceback and threading.active_count() == threads
    assert not [file for file in psutil.Process().open_files() if file.path.endswith("a.csv")]
    assert in_child(read, CLEAN) == ROWS


def test_the_first_fault_is_the_one_named():
    with pytest.raises(ValueError, match="line 2: 'x"):
        read(f"a,b\n{MANY}one,cell,too many\n", dtypes={"b": int})
    with pytest.raises(ValueError, match="line 50002: this row has 3 cells"):
        read(f"a,b\n{MANY}{MANY}one,cell,too many\n")


def test_ctrl_c_ends_a_conversion(monkeypatch):
    fill = text_blocks.Text.fill

    def fill_and_interrupt(text, size):
        if text.line > 1000:
            monkeypatch.setattr(text_blocks.Text, "fill", fill)
            os.kill(os.getpid(), signal.SIGINT)
        fill(text, size)

    def interrupted():
        monkeypatch.setattr(text_blocks.Text, "fill", fill_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            read("a,b\n" + 5 * MANY)
        return read(CLEAN)

    assert in_child(interrupted) == ROWS
