"""Generated tables come back unchanged through every format, wherever the blocks are cut."""

import csv
import gzip
import io
import json
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_read_files import read, save, values, written, zipped

from fastai_memsafe.core.frame import SharedFrame
from fastai_memsafe.core.reading import json_files as read_json_files
from fastai_memsafe.core.reading import json_values
from fastai_memsafe.core.reading import text_window as text_blocks
from fastai_memsafe.core.reading.cells.parsing import stray_cell
from fastai_memsafe.core.reading.delimited import blocks, quotes
from fastai_memsafe.core.reading.delimited import files as read_csv_files
from fastai_memsafe.core.reading.delimited.dialect import Dialect
from fastai_memsafe.core.reading.delimited.records import parse_records
from fastai_memsafe.core.storage.digests import column_digests

WESTERN = st.text(st.sampled_from([*"ab1 ,;\t|\"'\r\n\\.-", "é"]), max_size=8)
ANY_TEXT = WESTERN | st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=6)
INTEGERS = st.integers(-(2**63), 2**63 - 1)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | FLOATS | st.text(st.characters(), max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=5,
)
BLOCKS = st.sampled_from([3, 17, 64, 2**20])


@st.composite
def tables(draw, text, more=()):
    """Columns of one type each. The first row says which type that is, and no row is blank."""
    n = draw(st.integers(1, 12))
    table = {"key": [f"k{i}" for i in range(n)]}
    for i in range(draw(st.integers(1, 4))):
        first, cells = draw(
            st.sampled_from([("word", text), (1, INTEGERS), (0.5, FLOATS), (True, st.booleans()), *more])
        )
        cells = cells if first == "word" else st.none() | cells
        table[f"c{i}"] = [first, *draw(st.lists(cells, min_size=n - 1, max_size=n - 1))]
    return table


def with_gaps(table):
    return {name: [None if cell == "" else cell for cell in cells] for name, cells in table.items()}


def has_lines_like_rows(table, separator):
    """Whether a cell has both a line break and a separator, without which its lines cannot pass for rows."""
    cells = [cell for cells in table.values() for cell in cells if isinstance(cell, str)]
    return any(separator in cell and ("\n" in cell or "\r" in cell) for cell in cells)


def like_numbers(table):
    """`dtypes` for the columns of text that have so many numbers that their one word would be refused."""
    texts = {name: cells for name, cells in table.items() if cells[0] == "word"}
    return {
        name: str for name, cells in texts.items() if stray_cell(pa.array(cells, pa.large_string()), False) is not None
    }


def blocks_of(size):
    stack = ExitStack()
    for module in (text_blocks, read_csv_files, read_json_files, json_values, quotes):
        stack.enter_context(patch.object(module, "BLOCK_BYTES", size))
    return stack


def as_csv(table, separator=",", ending="\r\n", quoting=csv.QUOTE_MINIMAL, mark="."):
    lines = []
    for row in [list(table), *zip(*table.values(), strict=True)]:
        cells = [repr(cell).replace(".", mark) if isinstance(cell, float) else cell for cell in row]
        csv.writer(line := io.StringIO(), delimiter=separator, quoting=quoting).writerow(cells)
        lines.append(line.getvalue().removesuffix("\r\n"))
    return ending.join(lines)


@settings(max_examples=150)
@given(st.data(), st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n", "\r"]), BLOCKS)
def test_csv(data, separator, ending, block):
    encoding = data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    table = data.draw(tables(WESTERN if encoding == "cp1252" else ANY_TEXT))
    quoting = data.draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    mark = "." if separator == "," else data.draw(st.sampled_from(".,"))
    content = (as_csv(table, separator, ending, quoting, mark) + data.draw(st.sampled_from(["", ending]))).encode(
        encoding
    )
    pack = data.draw(st.sampled_from([bytes, gzip.compress, lambda content: zipped({"a.csv": content})]))
    with blocks_of(block):
        told = {"encoding": encoding} if encoding == "cp1252" else {}
        if has_lines_like_rows(table, separator):
            told["quoting"] = quoting
        assert read(pack(content), dtypes=like_numbers(table), **told) == with_gaps(table)


@given(tables(ANY_TEXT), st.randoms())
def test_the_csv_parsers_agree(table, random):
    content = as_csv(table, ending=random.choice(["\n", "\r\n", "\r", "\n\n"])) + random.choice(["", "\n"])
    told = {"dtypes": dict.fromkeys(table, str), "quoting": csv.QUOTE_MINIMAL}
    quick = read(content, **told)
    for long_cell in (0, 10**9):
        with patch.object(blocks, "_LONG_CELL", long_cell):
            assert read(content, **told) == quick
    with patch.object(read_csv_files, "parse_tidy", return_value=None):
        assert read(content, **told) == quick


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONE])
@pytest.mark.parametrize("long_cell", [0, 10**9])
def test_a_block_that_passes_for_tidy_has_the_cells_of_the_csv_module(quoting, long_cell, monkeypatch):
    monkeypatch.setattr(blocks, "_LONG_CELL", long_cell)
    rng, options, tidy = np.random.default_rng(0), {"delimiter": ",", "quoting": quoting, "strict": True}, 0
    cells = ["", " ", "é", "x" * 61, '""', '"a,b"', '"a""b"', '""""', '"a\r\nb"', f'"{"," * 70}"'] * 5
    cells += ['"', 'a"b', '"a"b', ' "a"', ",", "\n"]
    for width in rng.integers(1, 4, 400).tolist():
        lines = [",".join(rng.choice(cells, width)) + rng.choice(["\n", "\r\n", "\r", "\n\n"]) for _ in range(3)]
        data = "".join([*lines, rng.choice(cells)]).encode()
        dialect = Dialect(list("abc"[:width]), "", options, 0)
        if (rows := blocks.parse_tidy(data, len(data), dialect, list(range(width)))) and rows.n:
            records, _, problem = parse_records(data, rows.length, options)
            found = [list(row) for row in zip(*(column.to_pylist() for column in rows.columns), strict=True)]
            assert found == [record.cells for record in records] and problem is None, data
            assert rows.lines in (None, text_blocks.count_lines(data, rows.length))
            tidy += 1
    assert tidy > 30


@settings(max_examples=80)
@given(
    st.lists(st.dictionaries(st.sampled_from("abc"), JSON_VALUES), max_size=10), st.sampled_from([0, None, 2]), BLOCKS
)
def test_json(rows, indent, block):
    rows = [*rows, {"a": None}]
    content = "\n".join(map(json.dumps, rows)) if indent == 0 else json.dumps(rows, indent=indent)
    rows = json.loads(json.dumps(rows))
    with blocks_of(block):
        assert read(content, "a.jsonl") == {key: [r.get(key) for r in rows] for row in rows for key in row}


LISTS = st.lists(st.lists(st.integers(-3, 300) | st.none(), max_size=2), max_size=2)
USUAL = {"text": ANY_TEXT, "whole": INTEGERS, "real": st.floats(-9, 9) | st.integers(0, 9), "lists": LISTS}
SURPRISES = [
    *("null", "[]", "{}", '{"new": 1}', '{"text": 1}', '{"text": "\\udc00"}', '{"text": "a", "text": "b"}'),
    *('{"whole": 1.0}', '{"whole": "1"}', '{"whole": 9223372036854775808}', '{"whole": true}', '{"whole": 01}'),
    *('{"real": 9007199254740993}', '{"real": NaN}', '{"real": Inf}', '{"real": 1e999}', '{"real": "1.5"}'),
    *('{"lists": [[-0]]}', '{"lists": [[1.50]]}', '{"lists": [1]}', '{"lists": [[1,]]}', '{"l\\u0069sts": [[7]]}'),
    *(
        '{"new": {"lists": [[5]]}}',
        '{"text": "\\"lists\\": [[5]]"}',
        '{"whole": 1} {"whole": 2}',
        '{"whole":\n1}',
        '{"text": "\t"}',
    ),
]


@pytest.mark.parametrize("columns", [None, ["lists", "real"]])
@settings(max_examples=5)
@given(st.lists(st.fixed_dictionaries({}, optional=USUAL), max_size=4), st.booleans())
def test_the_two_json_parsers_agree(columns, rows, as_ascii):
    def outcome():
        try:
            frame = SharedFrame.from_files("a.jsonl", columns=columns)
        except ValueError as error:
            return str(error)
        return repr(values(frame)), column_digests(frame)

    first = {"text": "2024-01-02", "whole": 1, "real": 0.5, "lists": [[1]]}
    lines = [json.dumps(row, ensure_ascii=as_ascii) for row in [first, *rows, first]]
    with patch.object(read_json_files, "_FIRST_ROWS", 1):
        for surprise in ["", *SURPRISES]:
            save("a.jsonl", "\n".join([*lines, surprise, lines[0]]))
            quick = outcome()
            with patch.object(read_json_files, "parse_tidy", return_value=None):
                assert outcome() == quick, surprise


def test_tidy_rows_do_not_go_through_python(monkeypatch):
    rows = [{"id": i, "day": "2024-01-02", "size": i / 2, "drawing": [[i, 0], []]} for i in range(300)]
    decoded, decode = [], json_values._decode
    monkeypatch.setattr(json_values, "_decode", lambda *args: decoded.append(1) or decode(*args))
    monkeypatch.setattr(read_csv_files, "_parse_carefully", None)
    table = {key: [row[key] for row in rows] for key in rows[0]}
    assert read("".join(json.dumps(row) + "\n" for row in rows), "a.jsonl") == table and len(decoded) == 100
    assert read(as_csv(table) + "\r\n") == {**table, "drawing": list(map(str, table["drawing"]))}


NESTED = [([[1]], st.lists(st.lists(INTEGERS, max_size=3), max_size=3)), (b"x", st.binary(max_size=4))]


@given(tables(st.none() | ANY_TEXT, NESTED), st.integers(1, 20))
def test_parquet_and_feather(table, rows):
    for content in (
        written(pa.parquet.write_table, pa.table(table), row_group_size=rows),
        written(pa.feather.write_feather, pa.table(table), chunksize=rows),
    ):
        assert repr(read(content, "table")) == repr(table)


@given(tables(ANY_TEXT))
def test_formats_mix(table):
    backwards = dict(reversed(table.items()))
    rows = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    paths = [
        save("a.csv", as_csv(table)),
        save("b.json", json.dumps(rows)),
        save("c.parquet", written(pa.parquet.write_table, pa.table(backwards))),
    ]
    expected = {name: with_gaps(table)[name] + 2 * cells for name, cells in table.items()}
    assert values(SharedFrame.from_files(paths, dtypes=like_numbers(table))) == expected
