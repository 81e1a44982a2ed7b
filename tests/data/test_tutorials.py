"""The data pipelines of fastai's vision, text, DataBlock and mid-level tutorials, on small data, against stock.

Each pipeline is a function of the data's folder and of a route, which is stock fastai's calls or ours.
"""

from operator import attrgetter
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from doodles import describe, epoch_of
from fastai.text import all as text
from fastai.vision import all as fa
from PIL import Image
from texts import SPACES, queries, write_folder

from fastai_memsafe import SafeDL, SafeImageDataLoaders, SafeTextDataLoaders, safe_dataloaders

STOCK = SimpleNamespace(
    loaders=lambda thing, *source, **kwargs: thing.dataloaders(*source, **kwargs),
    images=fa.ImageDataLoaders,
    texts=text.TextDataLoaders,
    dl_type=fa.TfmdDL,
)
OURS = SimpleNamespace(loaders=safe_dataloaders, images=SafeImageDataLoaders, texts=SafeTextDataLoaders, dl_type=SafeDL)
SMALL = {"bs": 4, "num_workers": 0}
BREED = r"^(.*)_\d+.jpg$"
PIPELINES = []


def pipeline(function):
    PIPELINES.append(function)
    return function


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("tutorials"), np.random.default_rng(0)
    rows = []
    for i in range(16):
        breed, part = ("Bengal", "beagle", "pug", "Persian")[i % 4], "valid" if i >= 12 else "train"
        name = f"{breed}_{i}.jpg"
        photo = Image.fromarray(rng.integers(0, 255, (20 + i % 3, 24, 3), dtype=np.uint8))
        mask = Image.fromarray(rng.integers(0, 3, photo.size[::-1], dtype=np.uint8))
        files = {
            f"images/{name}": photo,
            f"labels/{i}.png": mask,
            f"digits/{part}/{i % 2}/{i}.png": mask.resize((8, 8)),
        }
        for file, image in files.items():
            (path / file).parent.mkdir(parents=True, exist_ok=True)
            image.save(path / file)
        rows.append({"fname": name, "labels": ("chair", "car person", "person chair")[i % 3], "is_valid": i >= 12})
    pd.DataFrame(rows).to_csv(path / "train.csv", index=False)
    write_folder(root=path)
    text.tokenize_folder(path / "reviews", tok=SPACES, n_workers=0)
    return path


def number(file):
    return int(file.stem.split("_")[-1])


def is_held_out(file):
    return number(file) >= 12


def augmented():
    return {"item_tfms": fa.Resize(16), "batch_tfms": fa.aug_transforms(size=12)}


# Vision


@pipeline
def cats_and_dogs(data, route):
    files = fa.get_image_files(data / "images")
    return route.images.from_name_func(data, files, lambda name: name[0].isupper(), item_tfms=fa.Resize(16), **SMALL)


@pipeline
def breeds(data, route):
    return route.images.from_name_re(data, fa.get_image_files(data / "images"), BREED, **augmented(), **SMALL)


@pipeline
def several_labels(data, route):
    df = pd.read_csv(data / "train.csv")
    return route.images.from_df(
        df, data, folder="images", valid_col="is_valid", label_delim=" ", **augmented(), **SMALL
    )


@pipeline
def segmentation(data, route):
    dblock = fa.DataBlock(
        (fa.ImageBlock, fa.MaskBlock(["sky", "road", "car"])),
        get_items=fa.get_image_files,
        get_y=lambda file: data / "labels" / f"{number(file)}.png",
        splitter=fa.RandomSplitter(),
        **augmented(),
    )
    return route.loaders(dblock, data / "images", path=data, **SMALL)


@pipeline
def segmentation_shortcut(data, route):
    return fa.SegmentationDataLoaders.from_label_func(
        data,
        fa.get_image_files(data / "images"),
        lambda file: data / "labels" / f"{number(file)}.png",
        codes=np.array(["sky", "road", "car"]),
        item_tfms=fa.Resize(16),
        dl_type=route.dl_type,
        **SMALL,
    )


@pipeline
def imagenette(data, route):
    normalize = fa.Normalize.from_stats([0.5] * 3, [0.2] * 3, cuda=False)
    crop = fa.RandomResizedCrop(6, min_scale=0.35)
    return route.images.from_folder(data / "digits", valid="valid", item_tfms=crop, batch_tfms=normalize, **SMALL)


@pipeline
def points(data, route):
    dblock = fa.DataBlock(
        (fa.ImageBlock, fa.PointBlock),
        get_items=fa.get_image_files,
        get_y=lambda file: fa.tensor([float(number(file)), 5.0]),
        splitter=fa.FuncSplitter(is_held_out),
        item_tfms=fa.Resize(16),
        batch_tfms=[*fa.aug_transforms(size=(12, 16)), fa.Normalize.from_stats(*fa.imagenet_stats, cuda=False)],
    )
    return route.loaders(dblock, data / "images", **SMALL)


# DataBlock


@pipeline
def digits(data, route):
    blocks = (fa.ImageBlock(cls=fa.PILImageBW), fa.CategoryBlock)
    dblock = fa.DataBlock(
        blocks, get_items=fa.get_image_files, splitter=fa.GrandparentSplitter(), get_y=fa.parent_label
    )
    return route.loaders(dblock, data / "digits", **SMALL)


@pipeline
def pets(data, route):
    dblock = fa.DataBlock(
        (fa.ImageBlock, fa.CategoryBlock),
        get_items=fa.get_image_files,
        splitter=fa.RandomSplitter(),
        get_y=fa.Pipeline([attrgetter("name"), fa.RegexLabeller(BREED)]),
        **augmented(),
    )
    return route.loaders(dblock, data / "images", **SMALL)


def multi_label(data, route, **getters):
    dblock = fa.DataBlock((fa.ImageBlock, fa.MultiCategoryBlock), splitter=fa.ColSplitter(), **getters, **augmented())
    return route.loaders(dblock, pd.read_csv(data / "train.csv"), **SMALL)


@pipeline
def columns_by_position(data, route):
    return multi_label(data, route, get_x=fa.ColReader(0, pref=data / "images"), get_y=fa.ColReader(1, label_delim=" "))


@pipeline
def columns_by_lambda(data, route):
    return multi_label(data, route, get_x=lambda o: f"{data}/images/{o.fname}", get_y=lambda o: o.labels.split())


@pipeline
def cells_by_position(data, route):
    if pd.__version__ >= "3":
        pytest.skip("The tutorial's `row[0]` is an error in pandas 3.")
    return multi_label(data, route, get_x=lambda o: data / "images" / o[0], get_y=lambda o: o[1].split(" "))


@pipeline
def from_columns(data, route):
    dblock = fa.DataBlock.from_columns(
        (fa.ImageBlock, fa.MultiCategoryBlock),
        get_items=lambda df: (f"{data}/images/" + df.fname, df.labels.str.split()),
        splitter=fa.IndexSplitter([12, 13, 14, 15]),
        **augmented(),
    )
    return route.loaders(dblock, pd.read_csv(data / "train.csv"), **SMALL)


@pipeline
def bounding_boxes(data, route):
    def boxes(file):
        return [[1, 2, 10 + k, 12] for k in range(1 + number(file) % 3)]

    dblock = fa.DataBlock(
        (fa.ImageBlock, fa.BBoxBlock, fa.BBoxLblBlock),
        get_items=fa.get_image_files,
        splitter=fa.RandomSplitter(),
        get_y=[boxes, lambda file: ["tv", "book", "vase"][: len(boxes(file))]],
        n_inp=1,
        **augmented(),
    )
    return route.loaders(dblock, data / "images", **SMALL)


# Text


def reviews():
    return queries(24)[["category", "text"]].assign(is_valid=np.arange(24) % 4 == 0)


@pipeline
def classifier_from_a_folder(data, route):
    return route.texts.from_folder(data / "reviews", valid="test", tok_tfm=SPACES, **SMALL)


@pipeline
def language_model_from_a_folder(data, route):
    return route.texts.from_folder(data / "reviews", is_lm=True, valid_pct=0.1, tok_tfm=SPACES, **SMALL)


@pipeline
def language_model_block(data, route):
    block = text.TextBlock.from_df("text", is_lm=True, tok=SPACES, n_workers=0)
    dblock = fa.DataBlock(block, get_x=fa.ColReader("text"), splitter=fa.ColSplitter())
    return route.loaders(dblock, reviews(), seq_len=9, **SMALL)


@pipeline
def classifier_block(data, route):
    vocab = language_model_block(data, route).vocab
    blocks = (text.TextBlock.from_df("text", seq_len=9, vocab=vocab, tok=SPACES, n_workers=0), fa.CategoryBlock)
    dblock = fa.DataBlock(blocks, get_x=fa.ColReader("text"), get_y=fa.ColReader("category"), splitter=fa.ColSplitter())
    return route.loaders(dblock, reviews(), **SMALL)


@pipeline
def classifier_block_from_a_folder(data, route):
    dblock = fa.DataBlock(
        (text.TextBlock.from_folder(data / "reviews", tok=SPACES), fa.CategoryBlock),
        get_y=fa.parent_label,
        get_items=fa.partial(fa.get_text_files, folders=["train", "test"]),
        splitter=fa.GrandparentSplitter(valid_name="test"),
    )
    return route.loaders(dblock, data / "reviews", path=data, seq_len=72, **SMALL)


# The mid-level API


def image_steps():
    return {"after_item": [fa.Resize(16), fa.ToTensor], "after_batch": [fa.IntToFloatTensor]}


class PetTfm(fa.ItemTransform):
    def setups(self, items):
        self.labeller = fa.using_attr(fa.RegexLabeller(BREED), "name")
        self.vocab, self.o2i = fa.uniqueify(list(map(self.labeller, items)), sort=True, bidir=True)

    def encodes(self, file):
        return fa.PILImage.create(file), self.o2i[self.labeller(file)]

    def decodes(self, sample):
        return sample[0], fa.Category(self.vocab[sample[1]])


@pipeline
def one_transform_for_a_sample(data, route):
    files = fa.get_image_files(data / "images")
    return route.loaders(fa.TfmdLists(files, PetTfm(), splits=fa.RandomSplitter()(files)), **image_steps(), **SMALL)


@pipeline
def datasets(data, route):
    files = fa.get_image_files(data / "images")
    tfms = [[fa.PILImage.create], [fa.using_attr(fa.RegexLabeller(BREED), "name"), fa.Categorize()]]
    return route.loaders(fa.Datasets(files, tfms, splits=fa.RandomSplitter()(files)), **image_steps(), **SMALL)


class Pair(fa.fastuple):
    @classmethod
    def create(cls, files):
        return cls(tuple(fa.PILImage.create(file) for file in files))

    def show(self, ctx=None, **kwargs):
        return fa.show_image(torch.cat(self[:2], dim=2), ctx=ctx, **kwargs)


@pipeline
def siamese_lists(data, route):
    files = fa.get_image_files(data / "images")
    pair_up = fa.Transform(lambda i: Pair(*Pair.create([files[i], files[i - 1]]), i % 2 == 0))
    halves = [fa.TfmdLists(rows, pair_up, split_idx=i) for i, rows in enumerate((range(12), range(12, 16)))]
    return fa.DataLoaders.from_dsets(*halves, dl_type=route.dl_type, **image_steps(), **SMALL)


class FindPartner(fa.Transform):
    def __init__(self, files):
        self.partners = dict(zip(files, reversed(files), strict=True))

    def encodes(self, file):
        return Pair(*Pair.create([file, self.partners[file]]), number(file) % 2)


@pipeline
def siamese_lists_with_splits(data, route):
    files = fa.get_image_files(data / "images")
    lists = fa.TfmdLists(files, FindPartner(files), splits=fa.RandomSplitter()(files))
    return route.loaders(lists, **image_steps(), **SMALL)


@pipeline
def siamese_block(data, route):
    dblock = fa.DataBlock(
        (fa.TransformBlock(type_tfms=Pair.create, batch_tfms=fa.IntToFloatTensor), fa.CategoryBlock),
        get_items=lambda files: [[file, files[i - 1], i % 2 == 0] for i, file in enumerate(files)],
        get_x=lambda item: item[:2],
        get_y=lambda item: item[2],
        splitter=fa.EndSplitter(),
        item_tfms=fa.Resize(16),
    )
    return route.loaders(dblock, fa.get_image_files(data / "images"), **SMALL)


@pipeline
def wikitext(data, route):
    tfms = [attrgetter("text"), text.Tokenizer.from_df(1, tok=SPACES, n_workers=0), text.Numericalize()]
    dsets = fa.Datasets(reviews(), [tfms], splits=[range(18), range(18, 24)], dl_type=text.LMDataLoader)
    return route.loaders(dsets, seq_len=9, **SMALL)


@pipeline
def sorted_datasets(data, route):
    files = fa.get_text_files(data / "reviews", folders=["train", "test"])
    x_tfms = [text.Tokenizer.from_folder(data / "reviews", tok=SPACES), text.Numericalize]
    splits = fa.GrandparentSplitter(valid_name="test")(files)
    dsets = fa.Datasets(files, [x_tfms, [fa.parent_label, fa.Categorize]], splits=splits)
    return route.loaders(dsets, dl_type=text.SortedDL, before_batch=text.pad_input_chunk, **SMALL)


class OtherTokenizer(fa.Transform):
    def encodes(self, sentence):
        return sentence if isinstance(sentence, torch.Tensor) else fa.tensor(list(sentence.encode()))

    def decodes(self, ids):
        return fa.TitledStr(bytes(ids.tolist()).decode())


@pipeline
def transformers(data, route):
    sentences = reviews()["text"].to_numpy(object)
    tls = fa.TfmdLists(sentences, OtherTokenizer(), splits=[range(18), range(18, 24)], dl_type=text.LMDataLoader)
    return route.loaders(tls, seq_len=32, **SMALL)


@pipeline
def transformers_tokenized_beforehand(data, route):
    ids = [OtherTokenizer()(sentence) for sentence in reviews()["text"]]
    tls = fa.TfmdLists(ids, OtherTokenizer(), splits=[range(18), range(18, 24)], dl_type=text.LMDataLoader)
    return route.loaders(tls, seq_len=32, **SMALL)


def kinds(batch):
    return [kinds(part) if isinstance(part, tuple) else (type(part), part.dtype, len(part)) for part in batch]


@pytest.mark.filterwarnings("ignore:Series.__getitem__ treating keys")
@pytest.mark.parametrize("build", PIPELINES)
def test_a_tutorial_gives_what_stock_gives(build, data):
    def seeded(route):
        fa.set_seed(0)
        return build(data, route)

    ours, stock = seeded(OURS), seeded(STOCK)
    assert all(isinstance(dl, SafeDL) for dl in ours.loaders)
    assert [len(dl) for dl in ours.loaders] == [len(dl) for dl in stock.loaders]
    assert repr(getattr(ours, "vocab", None)) == repr(getattr(stock, "vocab", None)) and ours.n_inp == stock.n_inp
    assert describe(list(ours.train_ds)) == describe(list(stock.train_ds))
    assert epoch_of(ours.valid) == epoch_of(stock.valid) != []
    assert kinds(ours.one_batch()) == kinds(stock.one_batch())
    shown = [describe(dls.valid.show_batch(max_n=2, show=False)[:2]) for dls in (ours, stock)]
    decoded = [describe(list(dls.valid.decode_batch(dls.valid.one_batch(), max_n=2))) for dls in (ours, stock)]
    assert shown[0] == shown[1] and decoded[0] == decoded[1]


def test_loaders_without_a_counterpart_are_refused_by_name(data):
    class Mine(text.LMDataLoader):
        pass

    dblock = fa.DataBlock((fa.ImageBlock, fa.CategoryBlock), get_items=fa.get_image_files, get_y=fa.parent_label)
    for dl_type in (fa.PartialDL, Mine, type("SortedDL", (fa.TfmdDL,), {"__module__": "fastai.text.data"})):
        with pytest.raises(TypeError, match=f"{dl_type.__name__} are not supported.*epoch_size="):
            safe_dataloaders(dblock, data / "digits", dl_type=dl_type)
