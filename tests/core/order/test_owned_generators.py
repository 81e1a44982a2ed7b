"""Random draws never repeat between workers or epochs, wherever the generator is kept, and a resume repeats them."""

import os
import random
import types
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from doodles import epoch_of, jitter, table
from fastai.vision.all import CategoryBlock, ColReader, DataBlock, Transform, TransformBlock
from items import first_time
from tabular_data import adult_loaders, adults
from torch.utils.data import ConcatDataset, get_worker_info

from fastai_memsafe import SafeDL, safe_dataloaders
from fastai_memsafe.applications.text.language import SafeLMDL
from fastai_memsafe.core.order import reach
from fastai_memsafe.data.batches.holdings import item_holdings

SHARED = np.random.default_rng(0)
settings = types.ModuleType("settings")
settings.dice = random.Random(0)


class Draws:
    def __init__(self, generator=None, draw=None, n=16):
        self.generator, self.draw, self.n = generator, draw, n

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        return float(self.draw(self.generator))


class InClass(Draws):
    rng = np.random.RandomState(0)

    def __getitem__(self, i):
        return self.rng.randn()


@dataclass(slots=True)
class InSlot:
    rng: random.Random

    def __call__(self, _):
        return self.rng.gauss(0, 1)


class Noise(Transform):
    def encodes(self, x):
        return x + helper()


def helper():
    return next(SHARED.random() for _ in "a")


def closure():
    rng = np.random.default_rng(0)
    return lambda _: rng.random()


def torch_draw(generator):
    return torch.rand((), generator=generator, dtype=torch.float64)


def batch_noise():
    generator = torch.Generator()
    return lambda batch: batch * 0 + torch.rand(len(batch), generator=generator, dtype=torch.float64)


ZEROS = [0.0] * 16
KEPT = {
    "numpy": lambda: {"dataset": Draws(np.random.default_rng(0), np.random.Generator.random)},
    "spawned": lambda: {"dataset": Draws(np.random.default_rng(0), lambda rng: rng.spawn(1)[0].random())},
    "philox": lambda: {"dataset": Draws(np.random.RandomState(np.random.Philox(0)), np.random.RandomState.randn)},
    "python": lambda: {"dataset": Draws(random.Random(0), random.Random.random)},
    "torch": lambda: {"dataset": Draws(torch.Generator().manual_seed(0), torch_draw)},
    "class attribute": lambda: {"dataset": InClass()},
    "bound method": lambda: {"dataset": Draws(random.Random(0).random, lambda method: method())},
    "slot": lambda: {"dataset": ZEROS, "after_item": InSlot(random.Random(0))},
    "closure": lambda: {"dataset": ZEROS, "after_item": closure()},
    "default": lambda: {"dataset": ZEROS, "after_item": lambda _, rng=random.Random(0): rng.random()},  # noqa: B008
    "partial": lambda: {"dataset": ZEROS, "after_item": partial(lambda rng, _: rng.random(), random.Random(0))},
    "global of a helper": lambda: {"dataset": ZEROS, "after_item": Noise()},
    "global of a module": lambda: {"dataset": ZEROS, "after_item": lambda _: settings.dice.random()},
    "batch transform": lambda: {"dataset": ZEROS, "after_batch": batch_noise()},
    "many datasets": lambda: {
        "dataset": ConcatDataset([Draws(random.Random(i), random.Random.random, n=1) for i in range(80)])
    },
}


def values(dl, epochs=1):
    return [value for _ in range(epochs) for batch in dl for value in batch.tolist()]


@pytest.mark.parametrize("place", KEPT)
def test_draws_never_repeat_and_resume_exactly(place):
    def new_loader(workers):
        return SafeDL(**KEPT[place](), bs=4, seed=0, num_workers=workers)

    drawn = values(new_loader(2 if place in ("numpy", "python", "torch") else 1), epochs=2)
    assert len(set(drawn)) == len(drawn)
    stopped, resumed = new_loader(0), new_loader(0)
    seen = values(stopped) + next(iter(stopped)).tolist()
    resumed.load_state_dict(stopped.state_dict())
    assert seen + values(resumed) == drawn


@pytest.mark.slow
def test_a_getter_on_the_fast_path():
    def epochs(workers):
        getter = closure()
        block = DataBlock((TransformBlock, CategoryBlock), get_x=getter, get_y=ColReader("word"))
        dl = safe_dataloaders(block, table(40), bs=4, seed=0, num_workers=workers).train
        return [value for _ in range(2) for x, _ in dl for value in x.tolist()]

    assert epochs(2) == epochs(0) and len(set(epochs(2))) == 64


def with_a_draw(rng):
    return Transform(lambda x: torch.full((1,), rng.random(), dtype=torch.float64))


def table_with(hook, rng, workers):
    return adult_loaders(adults(50), valid_idx=[0, 1], seed=0, num_workers=workers, **{hook: with_a_draw(rng)}).train


def windows_with(hook, rng, workers):
    texts = [torch.arange(25)] * 4
    return SafeLMDL(texts, 2, seq_len=8, seed=0, num_workers=workers, **{hook: with_a_draw(rng)})


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["after_item", "after_batch"])
@pytest.mark.parametrize("new_loader", [table_with, windows_with])
def test_tables_and_language_models(new_loader, hook):
    def epochs(workers):
        dl = new_loader(hook, np.random.default_rng(0), workers)
        return [value for _ in range(2) for batch in dl for value in batch[0].flatten().tolist()]

    drawn = epochs(2)
    assert drawn == epochs(0) and len(set(drawn)) == len(drawn) >= 6


def test_loading_leaves_the_users_own_use_of_a_generator_alone():
    rng = np.random.default_rng(0)
    values(SafeDL(Draws(rng, np.random.Generator.random), bs=4, num_workers=0))
    untouched = np.random.default_rng(0)
    assert rng.random() == untouched.random() and rng.spawn(1)[0].random() == untouched.spawn(1)[0].random()


@pytest.mark.parametrize("normals", [0, 1, 2, 311])
@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_loading_leaves_numpys_global_generator_alone(kind, normals):
    usual, twin = np.random.get_bit_generator(), np.random.RandomState(kind(0))
    np.random.set_bit_generator(kind(0))
    try:
        for _ in SafeDL(Draws(draw=lambda _: np.random.randn(), n=6), bs=1, seed=0, num_workers=0):
            assert np.random.randn(normals).tolist() == twin.randn(normals).tolist()
        assert np.random.randn(3).tolist() == twin.randn(3).tolist()
    finally:
        np.random.set_bit_generator(usual)


def test_generators_with_one_seed_stay_in_step():
    for_image, for_mask, other = np.random.default_rng(7), np.random.default_rng(7), np.random.default_rng(8)
    dl = SafeDL(
        ZEROS, bs=4, num_workers=2, after_item=lambda _: (for_image.random(), for_mask.random(), other.random())
    )
    for image, mask, unrelated in dl:
        assert torch.equal(image, mask) and not torch.equal(image, unrelated)


def test_batches_from_the_global_generators_are_those_of_the_release():
    class Aliases(Draws):
        kept = (np.random.mtrand._rand, random.random, torch.default_generator, random.SystemRandom())

        def __getitem__(self, i):
            return jitter(torch.zeros((), dtype=torch.float64))

    for workers in (0, 2):
        dl = SafeDL(Aliases(n=3), bs=1, seed=0, num_workers=workers, after_batch=jitter)
        assert values(dl) == [2.914598800700743, 3.5298817054262623, 2.4146990829610426]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [None, 137])
def test_albumentations(seed, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    albumentations = pytest.importorskip("albumentations")
    image = np.random.default_rng(0).integers(0, 255, (24, 24, 3), dtype=np.uint8)

    def new_loader(workers):
        either = albumentations.OneOf([albumentations.GaussNoise(p=1), albumentations.Affine(rotate=(-90, 90))], p=1)
        pipeline = albumentations.Compose([albumentations.RandomCrop(8, 8), either], seed=seed)
        return SafeDL(range(16), bs=4, seed=0, num_workers=workers, after_item=lambda _: pipeline(image=image)["image"])

    with_workers, without = new_loader(2), new_loader(0)
    crops = [crop.numpy().tobytes() for _ in range(3) for batch in with_workers for crop in batch]
    assert len(set(crops)) == 48
    assert crops == [crop.numpy().tobytes() for _ in range(3) for batch in without for crop in batch]


def test_the_search_does_not_walk_the_data(monkeypatch):
    @dataclass
    class Item:
        path: str

    class Touchy:
        @property
        def __dict__(self):
            raise RuntimeError("not connected")

        def set_random_state(self, seed):
            raise AssertionError("this is not albumentations")

        def __getattr__(self, name):
            raise AssertionError(f"{name} was looked up")

    visited, attributes = [], reach.attributes_of
    monkeypatch.setattr(reach, "attributes_of", lambda thing: visited.append(1) or attributes(thing))
    data = Draws(random.Random(0))
    data.items, data.by_name, data.touchy = [Item("a")] * 9 + [Item("b") for _ in range(50_000)], {}, Touchy()
    data.by_name.update(enumerate(data.items))
    assert len(item_holdings(SafeDL(data)).generators) == 1 and len(visited) < 300


def test_what_the_hooks_see():
    data = Draws(n=4)

    def wif():
        info = get_worker_info()
        assert info.dataset is data and info.dataset.d is dl and (dl.offs, dl.num_workers) == (info.id, 2)
        assert torch.initial_seed() == info.seed and random.random() == random.Random(info.seed).random()
        assert np.random.rand() == np.random.RandomState(info.seed % (2**32 - 1)).rand()
        data.calls = ["wif"]

    def report(_):
        info = get_worker_info()
        return info.id, info.num_workers, info.seed, info.dataset is data and data.calls == ["wif", info.id]

    init = lambda worker_id: data.calls.append(worker_id)  # noqa: E731
    dl = SafeDL(data, bs=1, num_workers=2, wif=wif, worker_init_fn=init, create_item=report)
    ids, counts, seeds, checks = zip(*[[part.item() for part in batch] for _ in range(2) for batch in dl], strict=True)
    assert ids == (0, 1) * 4 and set(counts) == {2} and len(set(seeds)) == 4 and all(checks)
    assert get_worker_info() is None and not hasattr(data, "d")


@pytest.mark.filterwarnings("ignore")
def test_a_generator_made_in_a_hook_survives_a_workers_death():
    def epoch(dies):
        def draw(generator):
            value = generator.random()
            if dies and value > 0.3 and first_time():
                os._exit(1)
            return value

        def init(_):
            get_worker_info().dataset.generator = np.random.default_rng(get_worker_info().seed)

        return epoch_of(SafeDL(Draws(draw=draw), bs=2, seed=0, num_workers=2, worker_init_fn=init))

    assert epoch(dies=True) == epoch(dies=False) and not first_time()
