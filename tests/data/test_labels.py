"""Vocabularies, and labels that are empty or missing."""

from contextlib import nullcontext

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fastai.vision import all as fa
from hypothesis import given
from hypothesis import strategies as st

from fastai_memsafe import SharedFrame, WorkerError, safe_dataloaders
from fastai_memsafe.data.lists import SafeLists


def block(kind, get_y, held_out=(0,)):
    return fa.DataBlock(
        (fa.RegressionBlock, kind), getters=[lambda row: 1.0, get_y], splitter=fa.IndexSplitter(held_out)
    )


def vocab(dblock, rows, **kwargs):
    return list(safe_dataloaders(dblock, rows, bs=1, num_workers=0, **kwargs).vocab)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Couldn't infer")
@given(
    st.lists(st.lists(st.sampled_from(["a", "b", "é", "c d", "", ";"]), max_size=3), min_size=2, max_size=9),
    st.sampled_from([" ", ";", "; ", None]),
    st.sampled_from([object, "category", "str"]),
)
def test_a_multi_label_vocabulary_is_stocks(cells, delimiter, dtype):
    df = pd.DataFrame({"y": cells if delimiter is None else pd.Series(map(delimiter.join, cells), dtype=dtype)})
    ours, stock = (block(fa.MultiCategoryBlock, fa.ColReader("y", label_delim=delimiter)) for _ in range(2))
    expected = list(stock.datasets(df).vocab)
    with pytest.raises(ValueError, match="empty label") if "" in expected else nullcontext():
        assert vocab(ours, df) == expected


@pytest.mark.parametrize("column, delimiter", [("text", " "), ("lists", None)])
def test_a_multi_label_vocabulary_reads_no_row_and_only_training_labels(column, delimiter, monkeypatch):
    monkeypatch.delattr(SafeLists, "_scan")
    lists = [["held"], *([f"t{i % 7}", f"u{i % 3}"] for i in range(40_000)), ["last"]]
    rows = SharedFrame(pd.DataFrame({"lists": lists, "text": map(" ".join, lists)}))
    found = vocab(block(fa.MultiCategoryBlock, fa.ColReader(column, label_delim=delimiter)), rows)
    assert found == ["last", *(f"t{i}" for i in range(7)), "u0", "u1", "u2"]


@pytest.mark.filterwarnings("ignore:Item")
@pytest.mark.parametrize(
    "get_y", [fa.ColReader("lists"), fa.ColReader("text", label_delim=" "), lambda row: row["lists"]]
)
def test_a_missing_list_names_its_row(get_y):
    columns = {"lists": [["a"], ["a", "b"], [], None, ["c"]], "text": ["a", "a b", "", None, "c"]}
    pq.write_table(pa.table(columns), "rows.parquet")
    rows = SharedFrame.from_files("rows.parquet")
    with pytest.raises(ValueError, match=r"list of labels is missing.* item 2 \(row 3 of the source\)"):
        vocab(block(fa.MultiCategoryBlock, get_y), rows)
    dls = safe_dataloaders(block(fa.MultiCategoryBlock, get_y), rows, bs=1, num_workers=0, on_bad_item="skip")
    assert list(dls.vocab) == ["a", "b", "c"] and len(list(dls.train)) == 3


def test_a_missing_label_in_a_list_names_its_row():
    rows = SharedFrame(pa.table({"y": [["a"], ["a", "b"], ["b", None], ["c"]]}))
    with pytest.raises(ValueError, match=r"holds a missing one.* item 1 \(row 2 of the source\)"):
        vocab(block(fa.MultiCategoryBlock, fa.ColReader("y")), rows)
    assert vocab(block(fa.MultiCategoryBlock, fa.ColReader("y")), rows, on_bad_item="skip") == ["a", "b", "c"]


def test_a_missing_label_is_no_class_and_names_its_row():
    pq.write_table(pa.table({"y": ["a", "a", None, "b"]}), "rows.parquet")
    dls = safe_dataloaders(block(fa.CategoryBlock, fa.ColReader("y")), SharedFrame.from_files("rows.parquet"), bs=1)
    assert list(dls.vocab) == ["a", "b"]
    with pytest.raises(WorkerError, match="y=None"):
        list(dls.train.new(num_workers=0))


@pytest.mark.parametrize("get_y", [fa.ColReader("label"), lambda row: row["label"]])
@pytest.mark.filterwarnings("error::UserWarning")
def test_an_empty_label_is_refused_with_advice_that_works(get_y):
    rows = SharedFrame(pa.table({"label": ["cat", "dog", "", "cat"]}))
    with pytest.raises(ValueError, match="empty label '' would become a class"):
        vocab(block(fa.CategoryBlock, get_y), rows)
    assert vocab(block(fa.CategoryBlock, get_y), rows[rows["label"] != ""]) == ["cat", "dog"]
    assert vocab(block(fa.CategoryBlock(vocab=["", "cat", "dog"]), get_y), rows) == ["", "cat", "dog"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_doubled_delimiter_is_refused_and_an_empty_cell_is_not():
    def tags(*cells):
        return vocab(block(fa.MultiCategoryBlock, fa.ColReader("y", label_delim=" ")), pd.DataFrame({"y": cells}))

    assert tags("a", "a b", "") == ["a", "b"]
    with pytest.raises(ValueError, match="delimiter that is doubled"):
        tags("a", "a  b")
