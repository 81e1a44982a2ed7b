"""The route for images against fastai's own transforms, and `fast_images` against the default."""

import hashlib
import io
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from doodles import describe, epoch_of
from fastai.vision import all as fa
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile
from processes import in_child

from fastai_memsafe import PeriodicSaveCallback, SafeDL, SharedFrame, WorkerError, safe_dataloaders
from fastai_memsafe.applications.images import pixels as image_pixels
from fastai_memsafe.applications.images.route import ImageRoute
from fastai_memsafe.data.batches.fast_path import default_maker
from fastai_memsafe.data.batches.plain import PlainMaker

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class PlainDL(SafeDL):
    """The same seeds, and every item through fastai's own code."""

    def _batch_maker(self):
        return PlainMaker(self)


def photo(width, height, seed=0):
    """Smooth, as photographs are, and different everywhere."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def photos(*sizes):
    return [encoded(photo(*size, seed)) for seed, size in enumerate(sizes)]


def loaders(images, item_tfms=None, cls=fa.PILImage, target=None, make=safe_dataloaders, **options):
    """Every image is in both splits."""
    rows = pd.DataFrame({"image": images, "label": np.resize(["a", "b"], len(images))})
    blocks, getters = target or ([fa.CategoryBlock], [fa.ColReader("label")])
    dblock = fa.DataBlock(
        (fa.ImageBlock(cls), *blocks),
        getters=[lambda row: row["image"], *getters],
        n_inp=1,
        item_tfms=item_tfms,
        splitter=lambda rows: [list(range(len(rows)))] * 2,
    )
    seed = {"seed": 0} if make is safe_dataloaders else {}
    return make(dblock, rows, **{"bs": len(images), "num_workers": 0, **seed, **options})


def takes_the_route(dl):
    return isinstance(getattr(default_maker(dl), "route", None), ImageRoute)


def batches(dls):
    """With each tensor's layout, on which a convolution's rounding depends, and its attributes."""
    return [[(describe(x), x.stride(), describe(vars(x))) for x in batch] for dl in dls.loaders for batch in dl]


def pixels(dl):
    return torch.cat([batch[0].as_subclass(torch.Tensor) for batch in dl]).mul(255).round()


SIDES = st.integers(3, 40)
SIZES = st.tuples(SIDES, SIDES)
PAD_MODES = st.sampled_from(["zeros", "border", "reflection"])
RESAMPLES = st.tuples(st.sampled_from(list(Image.Resampling)), st.sampled_from([0, 2]))
TRANSFORMS = st.one_of(
    st.builds(fa.Resize, SIZES, st.sampled_from(["crop", "pad", "squish"]), PAD_MODES, RESAMPLES),
    st.builds(fa.RandomResizedCrop, SIZES, st.sampled_from([0.3, 0.9]), resamples=RESAMPLES),
    st.builds(fa.CropPad, SIZES, PAD_MODES),
    st.builds(fa.RandomCrop, SIZES),
)


def mask_of(row):
    return np.array(Image.open(io.BytesIO(row["image"])))[..., 0] // 64


TARGETS = {
    "label": None,
    "label from a getter": ([fa.CategoryBlock], [lambda row: row["label"]]),
    "mask": ([fa.MaskBlock(list("abcd"))], [mask_of]),
    "mask file": ([fa.MaskBlock()], [lambda row: row["image"]]),
    "smaller mask": ([fa.MaskBlock()], [lambda row: mask_of(row)[1:]]),
    "points": ([fa.PointBlock], [lambda row: [[1, 2], [3, 1]]]),
    "boxes": ([fa.BBoxBlock, fa.BBoxLblBlock], [lambda row: [[0, 1, 3, 3]], lambda row: [row["label"]]]),
    "image": ([fa.ImageBlock(fa.PILImageBW)], [lambda row: row["image"]]),
}


def outcome(*args, **options):
    try:
        return batches(loaders(*args, **options))
    except (WorkerError, RuntimeError) as error:  # fastai itself fails on a crop of no pixels, or CropPad with boxes.
        return type(error)


@pytest.mark.slow
@settings(phases=[Phase.generate])  # Shrinking would take minutes.
@given(
    st.lists(SIZES, min_size=1, max_size=3),
    st.lists(TRANSFORMS, min_size=1, max_size=2),
    st.sampled_from(list(TARGETS)),
)
def test_any_crop_is_fastais_bit_for_bit(sizes, tfms, target):
    options = {"images": photos(*sizes), "item_tfms": tfms, "target": TARGETS[target]}
    assert outcome(**options) == outcome(**options, dl_type=PlainDL)


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_takes_the_route(target):
    tfms = [fa.Resize((30, 20), "pad"), fa.RandomResizedCrop(12, min_scale=0.5)]
    options = {"images": photos((41, 23), (20, 36)), "item_tfms": tfms, "target": TARGETS[target]}
    dls = loaders(**options)
    assert takes_the_route(dls.train) and batches(dls) == batches(loaders(**options, dl_type=PlainDL))
    assert epoch_of(dls.valid) == epoch_of(loaders(**options, make=fa.DataBlock.dataloaders).valid)


def odd_files():
    image = photo(45, 31)
    sideways = Image.Exif()
    sideways[0x0112] = 6
    translucent = image.convert("RGBA")
    translucent.putalpha(image.convert("L"))
    return {
        "grey.jpg": encoded(image.convert("L")),
        "cmyk.jpg": encoded(image.convert("CMYK")),
        "progressive.jpg": encoded(image, progressive=True),
        "rgb.jpg": encoded(image, keep_rgb=True),
        "rotated.jpg": encoded(image, exif=sideways),
        "with a tail.jpg": encoded(image) + b"more",
        "padded header.jpg": b"\xff\xd8\xff" + encoded(image)[2:],
        "two frames.jpg": encoded(image, "MPO", save_all=True, append_images=[photo(9, 9)]),
        "really a png.jpg": encoded(image, "PNG"),
        "palette.png": encoded(image.quantize(16), "PNG"),
        "palette.gif": encoded(image.quantize(16), "GIF", transparency=3),
        "alpha.png": encoded(translucent, "PNG"),
        "16 bits.png": encoded(Image.fromarray(np.array(image)[..., 0].astype(np.uint16) * 2), "PNG"),
        "1 bit.png": encoded(image.convert("1"), "PNG"),
        "float.tiff": encoded(image.convert("F"), "TIFF"),
        "é.webp": encoded(image, "WEBP"),
    }


@pytest.mark.parametrize("cls", [fa.PILImage, fa.PILImageBW])
def test_odd_files_match_stock(cls):
    files = odd_files()
    for name, content in files.items():
        Path(name).write_bytes(content)
    stock = loaders(list(files), fa.Resize(24), cls, make=fa.DataBlock.dataloaders).valid
    for images in (list(files), list(map(Path, files)), list(files.values())):
        assert epoch_of(loaders(images, fa.Resize(24), cls).valid) == epoch_of(stock)
    assert (pixels(loaders(list(files), fa.Resize(24), cls, fast_images=True).valid) - pixels(stock)).abs().max() <= 2
    small = loaders(list(files), fa.Resize(12), cls, fast_images=True).valid
    differences = pixels(small) - pixels(loaders(list(files), fa.Resize(12), cls).valid)
    assert differences.abs().mean((1, 2, 3)).max() < 12


@pytest.mark.parametrize("get_y", [fa.parent_label, lambda path: path.suffix])
def test_a_list_of_paths_matches_stock(get_y):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (500, 600, 3), np.uint8))
    files = {
        "b/../top.jpg": photo(9, 9),
        "a/long.jpg": noise,
        "b/deep er/é.png": photo(7, 9),
        "./a//c.jpg": photo(8, 8),
    }
    paths = [*map(Path, files), Path("top.jpg").absolute()]
    for path, image in zip(paths, files.values(), strict=False):
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, quality=95)
    assert paths[1].stat().st_size > 2**18  # It takes several reads.
    blocks, both = (fa.ImageBlock, fa.CategoryBlock), lambda items: [list(range(len(items)))] * 2
    dblock = fa.DataBlock(blocks, get_y=get_y, splitter=both, item_tfms=fa.Resize(8))
    ours, stock = (make(dblock, paths, bs=5, num_workers=0) for make in (safe_dataloaders, fa.DataBlock.dataloaders))
    assert takes_the_route(ours.valid) and epoch_of(ours.valid) == epoch_of(stock.valid)


def test_arrays_in_other_modes_stay_with_fastai():
    rng = np.random.default_rng(0)
    for shape, dtype in (((9, 7, 4), np.uint8), ((9, 7), np.float32), ((9, 7), np.uint8)):
        options = {"images": [rng.integers(0, 255, shape).astype(dtype) for _ in range(2)], "item_tfms": fa.Resize(5)}
        assert batches(loaders(**options)) == batches(loaders(**options, dl_type=PlainDL))


@pytest.mark.parametrize("fast_images", [False, True])
@pytest.mark.parametrize("size", [12, 48])
def test_a_truncated_file_fails_or_loads_as_in_stock(fast_images, size, monkeypatch):
    whole = encoded(photo(64, 64), quality=95)
    images = [whole, whole[: len(whole) * 2 // 3]]
    with pytest.raises(WorkerError, match="image file is truncated"):
        list(loaders(images, fa.Resize(size), fast_images=fast_images).valid)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    stock = pixels(loaders(images, fa.Resize(size), make=fa.DataBlock.dataloaders).valid)
    ours = pixels(loaders(images, fa.Resize(size), fast_images=fast_images).valid)
    assert (ours - stock).abs().mean() <= (3 if fast_images else 0)


def test_bad_files_are_skipped_and_named(monkeypatch):
    good = photos((20, 20), (21, 20))
    dl = loaders([good[0], b"", good[0][:300], good[1]], fa.Resize(8), on_bad_item="skip").valid
    with pytest.warns(UserWarning, match="could not be loaded"):
        x, y = next(iter(dl))
    expected = pixels(loaders(good, fa.Resize(8)).valid)
    assert dl.skipped == [1, 2] and y.tolist() == [0, 1] and torch.equal(pixels([(x, y)]), expected)
    with pytest.raises(WorkerError, match="not the same size"):
        list(loaders(good).valid)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
    with pytest.raises(WorkerError, match="decompression bomb"):
        list(loaders([good[0], *photos((40, 40))], fa.Resize(8), fast_images=True).valid)


@pytest.mark.parametrize(
    "tfm", [fa.Resize(24), fa.Resize((20, 30), "pad"), fa.Resize(24, "squish"), fa.RandomResizedCrop(24, min_scale=0.5)]
)
def test_fast_images_are_close_with_the_same_crops(tfm):
    near, large = photos((40, 33), (29, 31)), photos((403, 301), (130, 171))
    # A reduced JPEG is cut to the nearest half pixel, and these small pictures change by up to 80 levels a pixel.
    for images, mean, most in ((near, 0.3, 2), (large, 4, 60)):
        fast, exact = loaders(images, tfm, fast_images=True), loaders(images, tfm)
        differences = torch.cat([pixels(a) - pixels(b) for a, b in zip(fast.loaders, exact.loaders, strict=True)]).abs()
        assert differences.mean() < mean and 0 < differences.max() <= most


def test_nearest_resampling_blends_no_pixels():
    options = {"images": photos((130, 171)), "item_tfms": fa.Resize(16, resamples=(0, 0))}
    assert torch.equal(pixels(loaders(**options, fast_images=True).valid), pixels(loaders(**options).valid))


def test_a_large_jpeg_is_decoded_small_and_its_targets_stay_aligned(monkeypatch):
    canvas = np.zeros((300, 401, 3), np.uint8)
    canvas[100:200, 150:290] = 255
    box = [[150, 100, 290, 200]]
    blocks = [fa.MaskBlock(), fa.PointBlock]
    target = blocks, [lambda row: canvas[..., 0] // 255, lambda row: box]
    options = {"images": [encoded(Image.fromarray(canvas))] * 4, "item_tfms": fa.Resize(32), "target": target}
    cut, sizes = image_pixels._cut, set()
    monkeypatch.setattr(image_pixels, "_cut", lambda array, window: sizes.add(array.shape) or cut(array, window))
    (x, mask, points), exact = (
        next(iter(loaders(**options, fast_images=True).train)),
        next(iter(loaders(**options).train)),
    )
    assert sizes == {(38, 50, 3)} and describe((mask, points)) == describe(exact[1:])
    x, mask = x.as_subclass(torch.Tensor)[:, 0], mask.as_subclass(torch.Tensor)
    assert x[mask == 1].min() > 0.1 and x[mask == 0].max() < 0.9 and ((x > 0.5) != mask).float().mean() < 0.03


def test_fast_images_need_no_decoder_from_torchvision(monkeypatch):
    def epoch():
        return epoch_of(loaders(photos((40, 33)), fa.Resize(24), fast_images=True).train)

    expected = epoch()
    monkeypatch.setattr(image_pixels, "_torchvision_decodes", lambda: False)
    assert epoch() == expected


def test_fast_images_reach_every_loader_of_a_learner():
    images = photos((130, 171), (99, 120))
    dls = loaders(images, fa.Resize(16), fast_images=True)
    expected, rows = pixels(dls.valid), pd.DataFrame({"image": images})
    for items in (rows, SharedFrame(rows), [rows.iloc[0], rows.iloc[1]]):
        assert torch.equal(pixels(dls.test_dl(items, num_workers=1)), expected)
    assert not torch.equal(pixels(dls.test_dl(rows, fast_images=False)), expected)
    fa.Learner(dls, torch.nn.PReLU()).export("learner.pkl")
    loaded = torch.load("learner.pkl", weights_only=False)
    assert torch.equal(pixels(loaded.dls.test_dl(rows)), expected)
    stock_sets = fa.Datasets(images, [[fa.PILImage.create]])
    dl = SafeDL(stock_sets, num_workers=0, after_item=[fa.Resize(16, "squish"), fa.ToTensor()], fast_images=True)
    assert torch.equal(
        dl.one_batch()[0].float(), pixels(loaders(images, fa.Resize(16, "squish"), fast_images=True).valid)
    )


class Invert(fa.Transform):
    def encodes(self, x: fa.PILImage):
        return x.point(lambda value: 255 - value)


class InvertTensor(fa.Transform):
    order = 6

    def encodes(self, x: fa.TensorImage):
        return 255 - x


class MyResize(fa.Resize):
    def before_call(self, b, split_idx):
        self.pcts = (0, 0)


@pytest.mark.parametrize(
    ("tfms", "named"),
    [
        ([Invert(), fa.Resize(8)], "Invert"),
        ([MyResize(8)], "MyResize"),
        ([fa.Resize(8), fa.DihedralItem()], "Dihedral"),
    ],
)
def test_an_unknown_transform_takes_the_plain_path_and_says_so(tfms, named):
    images = photos((40, 33), (29, 31))
    expected = batches(loaders(images, tfms, dl_type=PlainDL))
    assert batches(loaders(images, tfms)) == expected
    with pytest.warns(UserWarning, match=f"fast_images=True has no effect, since the item transform {named}") as caught:
        assert batches(loaders(images, tfms, fast_images=True)) == expected
    assert [each.filename for each in caught] == [__file__]


def test_the_loader_chooses_its_maker_whatever_the_names():
    class Resize(fa.Transform):
        def encodes(self, x: fa.PILImage):
            return x.crop((0, 0, 3, 3))

    class Backwards(SafeDL):
        def create_item(self, index):
            return super().create_item(len(self.dataset) - 1 - (index or 0))

    class Renamed(SafeDL):
        pass

    images = photos((40, 33), (29, 31))
    assert pixels(loaders(images, Resize()).valid).shape == (2, 3, 3, 3)
    renamed, backwards = (loaders(images, fa.Resize(8), dl_type=cls).valid for cls in (Renamed, Backwards))
    assert takes_the_route(renamed) and torch.equal(pixels(backwards), pixels(renamed).flip(0))


def test_transforms_on_tensors_follow_the_route():
    options = {"images": photos((40, 33), (29, 31)), "item_tfms": [fa.Resize(8), InvertTensor()]}
    dls = loaders(**options)
    assert takes_the_route(dls.train) and batches(dls) == batches(loaders(**options, dl_type=PlainDL))


def test_fast_images_without_images_say_so():
    with pytest.warns(UserWarning, match="fast_images=True has no effect") as caught:
        dl = SafeDL([1, 2], num_workers=0, fast_images=True)
        assert epoch_of(dl) == epoch_of(dl)
    assert len(caught) == 1


def test_a_users_patch_of_fastai_is_honoured(monkeypatch):
    import fastai.vision.core

    options = {"images": photos((40, 33)), "item_tfms": fa.Resize(8)}
    before, load_image = batches(loaders(**options)), fastai.vision.core.load_image
    monkeypatch.setattr(fastai.vision.core, "load_image", lambda *args, **kw: load_image(*args, **kw).rotate(90))
    rotated = batches(loaders(**options))
    assert before != rotated == batches(loaders(**options, dl_type=PlainDL))
    monkeypatch.setattr(Image.Image, "crop_pad", lambda image, *args, **kwargs: image.resize((5, 5)))
    assert rotated != batches(loaders(**options)) == batches(loaders(**options, dl_type=PlainDL))


def _move_a_name(which):
    import fasttransform.transform as transform
    import plum

    from fastai_memsafe import compat
    from fastai_memsafe.applications.images import route as image_route

    if which == "fasttransform":
        # As a release that renames `_do_call` would be
        do_call = transform.Transform._do_call
        del transform.Transform._do_call
        transform.Transform._run = lambda self, name, x, **kw: (
            tuple(self._run(name, part, **kw) for part in x) if type(x) is tuple else do_call(self, name, x, **kw)
        )
        transform.Transform._call = lambda self, name, x, split_idx=None, **kw: (
            self._run(name, x, **kw) if self.split_idx in (None, split_idx) and hasattr(self, name) else x
        )
    elif which == "plum":
        # fasttransform has followed the move, and only we ask for the old name.
        resolve = plum.Function._resolve_method_with_cache

        def moved(self, *args, **kwargs):
            if sys._getframe(1).f_globals["__name__"] == compat.__name__:
                raise AttributeError("_resolve_method_with_cache")
            return resolve(self, *args, **kwargs)

        plum.Function._resolve_method_with_cache = moved
    else:
        image_route.tensor_class_of = lambda cls: cls._tensor_class
    compat.can_resolve_dispatch.cache_clear()
    image_route._agrees_with_fastai.cache_clear()


@pytest.mark.parametrize("which", ["fasttransform", "plum", "fastai"])
def test_a_moved_private_name_gives_one_warning_and_the_same_batches(which):
    options = {"images": photos((40, 33), (29, 31)), "item_tfms": fa.RandomResizedCrop(8)}

    def after_the_move():
        _move_a_name(which)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dls = loaders(**options)
            return batches(dls), takes_the_route(dls.train), [str(each.message) for each in caught]

    found, is_fast, said = in_child(after_the_move)
    assert found == batches(loaders(**options)) and not is_fast
    assert len(said) == 1 and "Batches are the same" in said[0]


@pytest.mark.slow
def test_fast_images_resume_exactly():
    class Stop(fa.Callback):
        steps = 0

        def after_step(self):
            self.steps += 1
            if self.steps == 5 and Path("stop").exists():
                Path("stop").unlink()
                raise RuntimeError("stopped")

    def fit(folder, workers=0):
        dls = loaders(photos(*[(70, 50)] * 8), fa.RandomResizedCrop(8), bs=2, fast_images=True, num_workers=workers)
        torch.manual_seed(0)
        learn = fa.Learner(dls, torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2)), path=folder)
        stop = Stop()
        learn.fit(2, cbs=[stop, PeriodicSaveCallback(every_batches=3, resume=True)])
        return describe(learn.model[1].weight.detach()), stop.steps

    weights, steps = fit("unbroken")
    Path("stop").touch()
    with pytest.raises(RuntimeError, match="stopped"):
        fit("broken")
    assert fit("broken", workers=2) == (weights, 8) and steps == 8  # The count has come back too.


def test_a_transforms_own_generator_is_reseeded_on_the_route():
    class Noise(fa.Transform):
        order = 6

        def __init__(self):
            self.rng = np.random.default_rng()

        def encodes(self, x: fa.TensorImage):
            return x + int(self.rng.integers(256))

    def two_epochs(num_workers):
        dl = loaders(photos((9, 9)) * 6, [fa.Resize(8), Noise()], bs=3, num_workers=num_workers).train
        assert takes_the_route(dl)
        return epoch_of(dl) + epoch_of(dl)

    in_workers = two_epochs(2)
    assert in_workers == two_epochs(0) and len(set(map(str, in_workers))) == 4


def ramp(row):
    y, x = np.mgrid[: row["height"], : row["width"]]
    return np.stack([5 * x, 5 * y, x * y % 251], axis=-1).astype(np.uint8)


@pytest.mark.parametrize(
    ("tfm", "released"),
    [
        (fa.Resize(12), "1c775157da3faf91"),
        (fa.Resize((10, 14), "pad"), "6e71064351b221ce"),
        (fa.RandomResizedCrop(12, resamples=(0, 0)), "6b19b66a5d678cfe"),  # Pillow 12 and 13 interpolate differently.
        (fa.RandomCrop(12), "bfadaaa7e6cf1c84"),
    ],
)
def test_a_seed_gives_the_crops_of_the_release(tfm, released):
    """The released code made these digests of two epochs. Arrays keep the JPEG library out of them."""
    rows = pd.DataFrame({"width": [40, 17, 29, 33] * 2, "height": [23, 41, 29, 14] * 2, "label": list("ab") * 4})
    blocks, splitter = (fa.ImageBlock, fa.CategoryBlock), fa.IndexSplitter([7])
    dblock = fa.DataBlock(blocks, get_x=ramp, get_y=fa.ColReader("label"), item_tfms=tfm, splitter=splitter)
    dl = safe_dataloaders(dblock, rows, bs=3, num_workers=0, seed=5).train
    crops = torch.cat([pixels(dl), pixels(dl)]).byte().contiguous()
    assert takes_the_route(dl) and hashlib.sha1(crops.numpy()).hexdigest()[:16] == released
