"""Image files, against stock fastai."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from doodles import epoch_of
from fastai.tabular.all import TabularPandas
from fastai.vision import all as fa
from PIL import Image

from fastai_memsafe import SafeDL, SafeImageDataLoaders, SharedFrame, SharedList, safe_dataloaders

IN_ORDER = {"bs": 4, "shuffle": False, "num_workers": 1}


@pytest.fixture
def files():
    rng = np.random.default_rng(0)
    paths = [
        Path("valid" if i % 5 == 0 else "train", word, f"{word}_{i}.png") for i in range(10) for word in ("a", "b")
    ]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 3, (8, 8, 3), dtype=np.uint8)).save(path)
    return paths


def labels_of(files):
    words = [path.parent.name for path in files]
    return pd.DataFrame({"name": map(str, files), "label": words, "held": ["valid" in path.parts for path in files]})


CONSTRUCTORS = {
    "folder": lambda cls, files, _: cls.from_folder(".", **IN_ORDER),
    "folder at random": lambda cls, files, _: cls.from_folder(".", valid_pct=0.3, seed=1, **IN_ORDER),
    "regex": lambda cls, files, share: cls.from_name_re(".", share(files), r"^(\w)_", seed=1, **IN_ORDER),
    "path regex": lambda cls, files, _: cls.from_path_re(".", files, r"/(\w)/", seed=1, **IN_ORDER),
    "csv": lambda cls, files, _: (
        labels_of(files).to_csv("labels.csv", index=False) or cls.from_csv(".", seed=1, **IN_ORDER)
    ),
    "lists": lambda cls, files, _: cls.from_lists(".", files, [f.name[0] for f in files], seed=1, **IN_ORDER),
    "df": lambda cls, files, share: cls.from_df(share(labels_of(files)), valid_col="held", **IN_ORDER),
    "multi-label df": lambda cls, files, _: cls.from_df(labels_of(files), label_delim=" ", seed=1, **IN_ORDER),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_image_constructors_match_stock(name, files):
    def share(items):
        return SharedList(items) if isinstance(items, list) else SharedFrame(items)

    ours = CONSTRUCTORS[name](SafeImageDataLoaders, files, share)
    stock = CONSTRUCTORS[name](fa.ImageDataLoaders, files, lambda items: items)
    assert isinstance(ours.train, SafeDL) and isinstance(ours.train.items, (SharedList, SharedFrame))
    assert list(ours.vocab) == list(stock.vocab)
    assert [epoch_of(dl) for dl in ours.loaders] == [epoch_of(dl) for dl in stock.loaders]


TARGETS = {
    "masks": lambda: ([fa.MaskBlock(list("xyz"))], [lambda path: np.array(Image.open(path))[..., 0]]),
    "boxes": lambda: (
        [fa.BBoxBlock, fa.BBoxLblBlock],
        [
            lambda path: [[0, 1, 4, 5]] * (1 + int(path.stem[-1]) % 3),
            lambda path: [path.name[0]] * (1 + int(path.stem[-1]) % 3),
        ],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_masks_and_boxes_match_stock(name, files):
    def dblock():
        blocks, getters = TARGETS[name]()
        splitter, resize = fa.RandomSplitter(seed=0), fa.Resize(6, "squish")
        return fa.DataBlock([fa.ImageBlock, *blocks], get_y=getters, n_inp=1, splitter=splitter, item_tfms=resize)

    ours, stock = safe_dataloaders(dblock(), files, **IN_ORDER), dblock().dataloaders(files, **IN_ORDER)
    assert [epoch_of(dl) for dl in ours.loaders] == [epoch_of(dl) for dl in stock.loaders]
    ours.show_batch(max_n=2)


def test_unsupported_pipelines_are_refused_by_name():
    tabular = TabularPandas(pd.DataFrame({"a": [1.0]}), cont_names=["a"])
    for build in (lambda: safe_dataloaders(fa.DataBlock(), tabular), lambda: SafeDL(tabular)):
        with pytest.raises(TypeError, match="TabularPandas"):
            build()
    with pytest.raises(TypeError, match="a stream use SafeDL"):
        safe_dataloaders(fa.DataBlock(), iter([1, 2]))
