"""A newcomer's first mistakes get a message that fits the screen and names a fix that works."""

import os
from functools import partial
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
from fastai.vision.all import CategoryBlock, ColReader, DataBlock, RegressionBlock
from PIL import Image

from fastai_memsafe import (
    RAMMonitor,
    SafeDL,
    SafeImageDataLoaders,
    SafeTabularDataLoaders,
    SharedFrame,
    safe_dataloaders,
    write_preds,
)


def block():
    return DataBlock((RegressionBlock, CategoryBlock), get_x=ColReader("size"), get_y=ColReader("word"))


ROWS = pd.DataFrame({"size": np.arange(20.0), "word": ["cat", "map"] * 10})


def test_a_files_name_as_the_source_is_told_of_from_files():
    ROWS.to_csv("rows.csv", index=False)
    with pytest.raises(TypeError, match=r"'rows.csv' names them.*SharedFrame.from_files"):
        safe_dataloaders(block(), "rows.csv")
    assert list(safe_dataloaders(block(), SharedFrame.from_files("rows.csv"), num_workers=0).vocab) == ["cat", "map"]


def test_a_folder_without_train_and_valid_is_told_of_valid_pct():
    for number in range(10):
        folder = Path("photos", "ab"[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(folder / f"{number}.png")
    with pytest.raises(ValueError, match=r"No items were found in photos.*valid_pct="):
        SafeImageDataLoaders.from_folder("photos")
    assert len(SafeImageDataLoaders.from_folder("photos", valid_pct=0.2, num_workers=0).train_ds) == 8


def test_too_few_rows_for_a_batch_are_counted():
    with pytest.raises(ValueError, match=r"it has 5 rows, and bs=16.*drop_last=False"):
        SafeDL(range(5), 16, drop_last=True, num_workers=0).one_batch()
    assert len(SafeDL(range(5), 16, drop_last=False, num_workers=0).one_batch()) == 5


def test_a_getters_error_reads_as_one_sentence_with_its_item():
    dblock = DataBlock((RegressionBlock, CategoryBlock), get_x=ColReader("size"), get_y=lambda row: int(row.word))
    with pytest.raises(ValueError, match=r"^invalid literal .* \(at item 0.*word='(cat|map)'\)$"):
        safe_dataloaders(dblock, ROWS)


def test_the_columns_of_a_wide_table_are_not_all_listed():
    wide = pd.DataFrame(np.zeros((10, 1000))).add_prefix("feature_")
    with pytest.raises(KeyError, match="There is no column 'typo'") as error:
        SafeTabularDataLoaders.from_df(wide, cont_names=["typo"], y_names="feature_0")
    assert len(str(error.value)) < 400


@pytest.mark.parametrize("url", ["memory://bucket/out.parquet", Path("s3://bucket/out.parquet")])
def test_a_url_never_becomes_a_local_folder(url):
    ROWS.to_csv("rows.csv", index=False)
    rows = SharedFrame(ROWS)
    uses = [rows.save, rows.to_parquet, SharedFrame.open, partial(write_preds, None, None)]
    uses += [lambda url: SharedFrame.from_files("rows.csv", cache=url), lambda url: RAMMonitor(fname=url)]
    for use in uses:
        with pytest.raises(ValueError, match=r"must be on a local disk.*\.put\(path, url\)"):
            use(url)
    assert os.listdir() == ["rows.csv"]
    rows.to_parquet("out.parquet")
    fsspec.filesystem("memory").put("out.parquet", "memory://bucket/out.parquet")
    assert len(SharedFrame.from_files("memory://bucket/out.parquet")) == len(ROWS)
