"""Data in the forms that it is published in: folders of parts, URLs, comments, loose quotes, and arrays inside JSON."""

import csv
import gzip
import io
import json
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_read_files import CLEAN, LINES, PARQUET, ROWS, read, save, values, zipped
from test_read_round_trips import BLOCKS, JSON_VALUES, blocks_of

from fastai_memsafe.core.frame import SharedFrame

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def load(paths, **options):
    return values(SharedFrame.from_files(paths, **options))


def by_pandas(content, **options):
    return values(SharedFrame(pd.read_csv(io.StringIO(content), **options)))


PARTS = {"n": [0, 1, 2, 3], "year": [2023, 2023, 2024, 2024], "word": ["a/b c", "cat", "007", None]}


@pytest.fixture
def parts():
    pd.DataFrame(PARTS).to_parquet("run=7/rows", partition_cols=["year", "word"])
    for name in ("_SUCCESS", "_temporary/0/left.parquet", ".part.crc", "README.md"):
        save(f"run=7/rows/{name}", "no table")
    return "run=7/rows"


def test_a_folder_of_parts_has_its_partition_columns(parts):
    shutil.make_archive("rows", "zip", parts, "year=2023")
    assert load(parts) == load(f"{parts}/y*/*/*.parquet") == load(sorted(Path(parts).glob("year*"))) == PARTS
    assert load(parts, columns=["word"]) == {"word": PARTS["word"]}
    assert load(parts, columns=["year", "n"], dtypes={"year": str})["year"] == ["2023", "2023", "2024", "2024"]
    assert load(f"{parts}/year=2023") == {"n": [0, 1], "word": ["a/b c", "cat"]}
    assert load("rows.zip") == {name: cells[:2] for name, cells in PARTS.items()}
    with pytest.raises(ValueError, match="Delta table"):
        load(Path(save(f"{parts}/_delta_log/0.json", "{}")).parents[1])


@pytest.mark.parametrize(("suffix", "content"), [("csv", "n\n" + "1\n" * 150), ("jsonl", '{"n": 1}\n' * 150)])
def test_text_parts_have_partition_columns_too(suffix, content):
    save(f"rows/word=cat/0.{suffix}", content)
    save(f"rows/word=eye/0.{suffix}", content)
    words = ["cat"] * 150 + ["eye"] * 150
    assert load("rows") == {"n": [1] * 300, "word": words} and load("rows", columns=["word"]) == {"word": words}
    save(f"own/n=5/0.{suffix}", content)
    assert load("own") == load("own", columns=["n"]) == {"n": [1] * 150}


def test_empty_shards_are_skipped():
    empty = {"0.csv": "", "1.csv": "\ufeff\r\n", "2.jsonl": " \n", "3.jsonl.gz": gzip.compress(b""), "4.parquet": ""}
    for name, content in {**empty, "_SUCCESS": '{"committer": "magic"}'}.items():
        save(f"job/{name}", content)
    with pytest.raises(ValueError, match=r"0\.csv is empty, and no other file has rows"):
        load("job/*")
    save("job/5.csv", CLEAN)
    assert load("job/*") == ROWS


@pytest.fixture
def memory():
    system = fsspec.filesystem("memory")
    yield system
    system.rm("/", recursive=True)


def test_urls(parts, memory):
    memory.put(parts, "/bucket/rows", recursive=True)
    memory.pipe({"/bucket/a.csv.gz": gzip.compress(CLEAN.encode()), "/bucket/a.zip": zipped({"a.jsonl": LINES})})
    assert load("memory://bucket/rows") == load("memory://bucket/rows/y*/*/*") == PARTS
    assert load("memory://bucket/*.gz") == load("zip://*.jsonl::memory://bucket/a.zip") == ROWS
    assert load(Path(save("a.csv", CLEAN)).absolute().as_uri()) == ROWS
    assert SharedFrame.from_archives("memory://bucket/*.zip").iloc[0]["data"] == LINES.encode()
    with pytest.raises(FileNotFoundError, match="No file matches 'memory://bucket/b"):
        load("memory://bucket/b.csv")


def test_the_cache_of_a_url_follows_it_without_a_download(memory, monkeypatch):
    for content, expected in [(b"a\n1\n", [1]), (b"a\n2\n", [2])]:
        memory.pipe("/secret/a.csv", content)
        assert load("memory://secret/a.csv", cache="cache") == {"a": expected}
    monkeypatch.setattr(type(memory), "_open", None)
    assert load("memory://secret/a.csv", cache="cache") == {"a": [2]}
    (store,) = Path("cache").glob("*.frame")
    assert b"secret" not in store.read_bytes()


def test_the_cache_of_a_url_without_a_time_or_a_tag_follows_its_content(memory, monkeypatch):
    info = type(memory).info
    monkeypatch.setattr(
        type(memory), "info", lambda *args, **_: {key: info(*args)[key] for key in ("name", "size", "type")}
    )
    for content, expected in [(b"a\n1\n", [1]), (b"a\n2\n", [2])]:
        memory.pipe("/a.csv", content)
        assert load("memory://a.csv", cache="cache") == {"a": expected}


def test_a_web_server_without_ranges(tmp_path):
    pytest.importorskip("aiohttp")
    save(tmp_path / "a.parquet", PARQUET)
    save(tmp_path / "a.jsonl", LINES)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            for name in ("a.parquet?key=a/b", "a.jsonl"):
                assert load(f"http://127.0.0.1:{server.server_port}/{name}", cache="cache") == ROWS
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a,b,c\n1,x\n2,y,z\n3\n", {}),
        ("1\tx\n2\ty\tz\n3\tw", {"sep": "\t", "names": ["a", "b", "c"]}),
        ('1::"Big, or: not::7\n2::x::8\n', {"sep": "::", "names": ["id", "title", "stars"]}),
        ('a§b\n"x§y"§1\n', {"sep": "§"}),
        ('a,b\n"x,1\n"y",2\n', {"quoting": csv.QUOTE_NONE}),
        ('% first\na,b\n1,x% rest, "open\n% 2,y\n3,"100%\n% more"\n4,5" nail%"', {"comment": "%"}),
        ("#,name\n1,cat\n2,eye\n", {}),
        ("#\tname\n1\tcat\n2\teye\n", {"sep": "\t"}),
        ("# x,y\n1,2\n3,4\n", {}),
        ("#id,name\nab,cat\ncd,eye\n", {}),
        ("#f00,red\nnone,clear\n#0f0,green\n", {"names": ["code", "name"]}),
    ],
)
@pytest.mark.parametrize("block", [5, 2**20])
def test_as_in_pandas(content, options, block):
    engine = "python" if len(options.get("sep", "").encode()) > 1 else "c"
    expected = {"a": ["x§y"], "b": [1]} if "§" in content else by_pandas(content, engine=engine, **options)
    with blocks_of(block if "#" not in content else 2**20):
        assert read(content, **options) == expected


@pytest.mark.parametrize("sep", ["::", "~~", "\x01"])
@pytest.mark.parametrize(
    "rows",
    [
        [("1", "Boats (1995)", "Drama|Comedy|Sea"), ("2", "Rain (1990)", "Drama")],
        [("1", "Boats (1995)", "Drama|Comedy|Sea")],
        [("1", "Red, Green, and Blue", "Art")],
        [("1", "Red, Green, and Blue", "Art"), *[("2", "Rain", "Drama")] * 100],
    ],
)
def test_a_separator_inside_the_cells_is_not_taken_for_the_files(rows, sep):
    content, names = "".join(sep.join(row) + "\n" for row in rows), ["id", "title", "genres"]
    with pytest.raises(ValueError, match=re.escape(f"Pass sep={sep!r}")):
        read(content, names=names)
    assert read(content, names=names, sep=sep)["genres"] == [row[2] for row in rows]


def test_cells_may_hold_what_separates_those_of_other_files():
    names = ["test", "result"]
    assert read("a.py::b,passed\n" * 10, names=names)["test"] == ["a.py::b"] * 10
    assert read("a.py::b,passed\nc.py,failed\n", names=names)["test"] == ["a.py::b", "c.py"]
    assert read("a.py::b,passed\n", names=names, sep=",")["test"] == ["a.py::b"]


def test_comments_that_are_as_wide_as_the_table_are_refused_until_settled():
    rows, names = "c1,10\nc2,20\n", ["clip", "start"]
    content = "# Clips\n# clips=2, kinds=1\n# clip, start\n" + rows
    for options in ({}, {"names": names}):
        with pytest.raises(ValueError, match=r'line 2: this line may be a comment.*comment="#"'):
            read(content, **options)
    assert (
        read(content, names=names, comment="#") == read("# Clips\n" + rows, names=names) == by_pandas(rows, names=names)
    )
    assert read("# of clips,5\n" + rows, names=names, comment="")["clip"] == ["# of clips", "c1", "c2"]
    with pytest.raises(ValueError, match="line 1: this line may be a comment"):
        read("# By Ann, in May\nfirst,last\nBo,Li\n")
    assert read("# By Ann, in May\nfirst,last\nBo,Li\n", columns=["last"]) == {"last": ["Li"]}


@pytest.mark.parametrize(
    "odd",
    [
        {5: '"It was late.', 45: 'So we left."'},
        {1: '"Hi"', 48: '"Go" he said'},
        {1: '"Hi"', 48: 'a 5" nail'},
        {49: '"Never closed'},
    ],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda content: zipped({"a.tsv": content})])
def test_tsv_without_quoting_wherever_its_first_quote_stands(odd, pack):
    texts = [odd.get(i, f"plain sentence {i}") for i in range(50)]
    content = "text\tlabel\n" + "".join(f"{text}\t{i}\n" for i, text in enumerate(texts))
    with blocks_of(64):
        assert read(pack(content.encode()), "a.tsv") == {"text": texts, "label": list(range(50))}


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_stray_quote_swallows_no_rows_of_a_lone_column(name):
    content = 'text\nfine\n"It was late.\nbetween\nSo we left."\n'
    with pytest.raises(ValueError, match=r"line 3: the quotes here enclose.*QUOTE_NONE.*QUOTE_MINIMAL"):
        read(content, name)
    assert len(read(content, name, quoting=csv.QUOTE_NONE)["text"]) == 4
    assert read(content, name, quoting=csv.QUOTE_MINIMAL) == by_pandas(content)
    quoted = content.replace("between", 'a ""b""')
    assert read(quoted, name) == by_pandas(quoted)


def test_a_stray_quote_swallows_no_rows_of_a_csv_file():
    content = 'id,text\n1,fine\n2,"It was late.\n3,between\n4,So we left."\n'
    with pytest.raises(ValueError, match=r"line 3: the quotes here enclose.*QUOTE_NONE.*QUOTE_MINIMAL"):
        read(content)
    assert read(content, quoting=csv.QUOTE_NONE)["id"] == [1, 2, 3, 4]
    assert read(content, quoting=csv.QUOTE_MINIMAL) == by_pandas(content)
    for prose in ('id,text\n1,"Hello\nWell,bye"\n', 'mood,text\nglad,"Hello\nWell, bye"\n'):
        assert read(prose) == by_pandas(prose)


@settings(max_examples=40)
@given(JSON_VALUES, st.lists(st.integers(0, 3), min_size=1, max_size=3), st.sampled_from([None, 1]), BLOCKS)
def test_records_at_a_path(clutter, counts, indent, block):
    articles = [{"a": clutter, "paragraphs": [{"n": n, "qas": [{"i": i}]} for i in range(n)]} for n in [*counts, 1]]
    rows = [row for article in articles for row in article["paragraphs"]]
    content = json.dumps({"before": [clutter, 1.5e300], "data": articles, "x.y": rows, "after": clutter}, indent=indent)
    with blocks_of(block):
        for path in ("data.paragraphs", "x.y"):
            assert read(content, "a.json", records=path) == {key: [row[key] for row in rows] for key in ("n", "qas")}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"images": [], "annotation": []}', r"no array at records='annotations'. It has \['images', 'annotation'\]"),
        ('{"annotations": {"1": {}}}', "line 1.*not an array"),
        ('{"annotations": [{"a": 1},\n5]}', "line 2.*must be a JSON object"),
        ('{"annotations": [{"a": 1}],\n"images": [{"a": 1}', "line 2: the file ends before"),
        ('{"images": [\n{"a" 1}], "annotations": []}', "line 2.*colon"),
        ('{"images": ' + "[" * 2000, "limit of 100 levels"),
    ],
    ids=range(6),
)
def test_faults_round_records_are_named(content, message):
    with pytest.raises(ValueError, match=message):
        read(content, "a.json", records="annotations")
