"""`SafeDataLoader` in place of torch's `DataLoader`."""

import gc
import inspect
import io
import itertools
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import time
from collections import namedtuple
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from places import ROOT
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, get_worker_info
from torch_items import Noisy, Shares, batches, plain

from fastai_memsafe import SafeDataLoader, WorkerError

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will")
Pair = namedtuple("Pair", "x name")


class ByKey:
    def __init__(self, shape):
        self.shape = shape

    def __getitem__(self, key):
        return self.shape(len(repr(key))), repr(key)


class Fetching(ByKey):
    def __getitems__(self, keys):
        return [(*self[key], type(keys).__name__) for key in keys]


class Unsized:
    def __init__(self, entries):
        self.entries = entries

    def __iter__(self):
        yield from self.entries


class NumpyShuffle:
    def __iter__(self):
        return iter(np.random.permutation(7))


SHAPES = [
    lambda i: i,
    lambda i: (torch.full((2,), i), i / 2, str(i), i % 2 == 0),
    lambda i: {"x": np.full(3, i, np.float32), "about": Pair([i, i], "a")},
]
SAMPLERS = [
    lambda: [6, 0, -1],
    lambda: ["a", ("b", 2), 3.5],
    lambda: torch.tensor([3, 1, 2]),
    lambda: Unsized(range(5)),
    lambda: Unsized(itertools.cycle(range(3))),
    lambda: BatchSampler(range(7), 2, False),
    NumpyShuffle,
    lambda: data.RandomSampler(range(7)),
    lambda: data.RandomSampler(range(7), True, 11, torch.Generator().manual_seed(0)),
    lambda: data.WeightedRandomSampler([1, 2, 3], 8),
    lambda: data.DistributedSampler(range(7), 2, 1),
]
BATCH_SAMPLERS = [
    lambda: [[0], [(1, 8), (2, 8)], (4, 5)],
    lambda: Unsized([[0, 1, 2], [3]]),
    lambda: BatchSampler(data.RandomSampler(range(7)), 3, False),
]


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def outcome(kind, build):
    """The length and the batches of two passes, or else the kind of error."""
    seed_all(0)
    try:
        dl = kind(**build())
        length = len(dl) if hasattr(dl.sampler, "__len__") and not isinstance(dl.batch_sampler, Unsized) else None
        return length, dl.batch_size, dl.drop_last, [batches(islice(dl, 20)) for _ in range(2)]
    except (TypeError, ValueError) as error:
        return isinstance(error, TypeError)


@pytest.mark.slow
@settings(max_examples=150)
@given(drawn=st.data())
def test_generated_loaders_give_torchs_batches(forking, drawn):
    def draw(*choices):
        return drawn.draw(st.sampled_from(choices))

    kind, shape, workers = (
        draw("list", "noisy", "stream", "keys", "keys", "batches"),
        draw(*SHAPES),
        draw(0, 0, 0, 1, 3),
    )
    n, sizes, dataset = draw(0, 1, 7, 12), draw(None, (1, 5), (0, 2, 9)), draw(ByKey, Fetching)
    sampler, batch_sampler = draw(*SAMPLERS), draw(*BATCH_SAMPLERS)
    options = {"num_workers": workers if kind != "noisy" else 0, "collate_fn": draw(None, None, repr, lambda _: None)}
    options |= {"batch_size": draw(None, 1, 2, 5), "drop_last": draw(False, True)} if kind != "batches" else {}
    if options["num_workers"]:
        options |= {"prefetch_factor": draw(None, 1, 3), "persistent_workers": kind == "list" and draw(False, True)}

    def build():
        return (
            options
            | {
                "list": {"dataset": [shape(i) for i in range(n)]},
                "noisy": {"dataset": Noisy(n)},
                "stream": {"dataset": Shares(n, sizes=sizes)},
                "keys": {"dataset": dataset(shape), "sampler": sampler()},
                "batches": {"dataset": dataset(shape), "batch_sampler": batch_sampler()},
            }[kind]
        )

    assert outcome(SafeDataLoader, build) == outcome(DataLoader, build)


def test_it_has_torchs_signature_and_attributes():
    ours, theirs = (inspect.signature(kind).parameters for kind in (SafeDataLoader, DataLoader))
    assert [(p.name, p.default, p.kind) for p in theirs.values()] == [
        (p.name, p.default, p.kind) for p in list(ours.values())[: len(theirs)]
    ]
    dl, stock = (kind(range(9), 2, True, num_workers=1) for kind in (SafeDataLoader, DataLoader))
    for name in theirs.keys() - {"shuffle", "sampler", "batch_sampler"}:
        assert getattr(dl, name) == getattr(stock, name)
    assert isinstance(dl.sampler, data.RandomSampler) and sorted(dl.sampler) == list(range(9))
    assert list(map(len, dl.batch_sampler)) == [2, 2, 2, 2, 1] and len(iter(dl)) == 5
    dl.batch_sampler.batch_size, dl.batch_sampler.sampler = 3, [8, 7, 6, 5]
    assert len(dl) == 2 and [batch.tolist() for batch in dl] == [[8, 7, 6], [5]]
    dl.batch_sampler.drop_last = True
    assert len(dl) == 1 and [batch.tolist() for batch in dl] == [[8, 7, 6]]


@pytest.mark.slow
def test_it_imports_neither_fastai_nor_pandas():
    code = """
import sys
from fastai_memsafe import Checkpointer, SafeDataLoader
print(len(list(SafeDataLoader(range(9), 2, True, num_workers=1))), "fastai" in sys.modules, "pandas" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split() == ["5", "False", "False"]


@pytest.mark.parametrize("workers", [0, 2])
def test_seeding_before_a_pass_repeats_it(workers):
    dl, passes = SafeDataLoader(Noisy(), 4, True, num_workers=workers), []
    for seed in (0, 0, 1):
        seed_all(seed)
        dl.dataset.rng = np.random.default_rng(seed)
        passes.append(batches(dl))
    assert passes[0] == passes[1] != passes[2] != batches(dl)


def test_seeding_repeats_the_shuffle_of_a_loader_that_is_built_round_our_sampler():
    dl = DataLoader(range(24), 4, sampler=SafeDataLoader(range(24), shuffle=True).sampler)
    first, second, third = (seed_all(seed) or batches(dl) for seed in (0, 0, 1))
    assert first == second != third


def test_seeding_in_worker_init_fn_repeats_those_draws_alone():
    dl = SafeDataLoader(Noisy(), 4, num_workers=2, worker_init_fn=np.random.seed)
    first, second = ([torch.cat(column).tolist() for column in zip(*dl, strict=True)] for _ in range(2))
    assert [one == other for one, other in zip(first, second, strict=True)] == [True, False, True, False, False]
    assert len(set(first[2])) == 24


def test_workers_seeds_are_torchs(forking):
    def seeds(kind):
        torch.manual_seed(0)
        return list(kind(range(4), num_workers=2, collate_fn=lambda _: (get_worker_info().seed, get_worker_info().id)))

    assert seeds(SafeDataLoader) == seeds(DataLoader)


@pytest.mark.parametrize("options", [{"seed": 0}, {}])
def test_an_epoch_that_is_named_is_the_same_whatever_came_before(options):
    def loader(workers):
        torch.manual_seed(0)
        return SafeDataLoader(Noisy(), 4, True, num_workers=workers, epoch_size=8, **options)

    def epoch(dl, number):
        dl.sampler.set_epoch(number)
        return batches(dl)

    unbroken = loader(0)
    epochs = [epoch(unbroken, number) for number in range(3)]
    assert epoch(loader(2), 2) == epochs[2] and epoch(unbroken, 1) == epochs[1]
    assert sorted(index for each in epochs for batch in each for index in batch[1][0][1]) == list(range(24))


class Lazy:
    def __iter__(self):
        while True:
            yield random.randrange(24) if torch.rand(()) < 0.5 else 0


ORDERS = {
    "shuffled": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(random.getrandbits(9))},
    "sampler": lambda: {"sampler": data.RandomSampler(range(24))},
    "endless": lambda: {"sampler": Lazy()},
    "out of order": lambda: {"shuffle": True, "in_order": False},
}


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
def test_an_unseeded_pass_resumes_through_a_saved_file(order):
    dl, restored = (SafeDataLoader(Noisy(), 4, num_workers=n, **ORDERS[order]()) for n in (2, 1))
    rest = iter(dl)
    next(rest), torch.rand(3), next(rest)
    torch.save(dl.state_dict(), file := io.BytesIO())
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    arrange = sorted if order == "out of order" else list
    assert arrange(map(repr, batches(islice(restored, 4)))) == arrange(map(repr, batches(islice(rest, 4))))
    if order == "generator":
        assert batches(restored) == batches(dl)


@pytest.mark.slow
def test_out_of_order_batches_pass_a_slow_one_and_resume():
    def slow_at_first(items):
        while items == [0] and not Path("go").exists():
            time.sleep(0.01)
        return items[0]

    dl, restored = (
        SafeDataLoader(range(12), num_workers=2, in_order=False, collate_fn=slow_at_first) for _ in range(2)
    )
    seen = list(islice(dl, 6))
    Path("go").touch()
    restored.load_state_dict(dl.state_dict())
    assert 0 not in seen and sorted([*seen, *restored]) == list(range(12)) == sorted(restored)


@pytest.mark.parametrize("order", ["shuffled", "sampler", "stream"])
def test_a_look_inside_the_loop_disturbs_neither_the_pass_nor_its_state(order):
    def loader():
        return SafeDataLoader(Shares(), 4) if order == "stream" else SafeDataLoader(range(24), 4, **ORDERS[order]())

    dl, restored, seen = loader(), loader(), []
    for number, batch in enumerate(islice(dl, 3)):
        seen += batch.tolist()
        if number == 1:
            next(iter(dl))
    restored.load_state_dict(dl.state_dict())
    assert sorted(seen + torch.cat(list(restored)).tolist()) == list(range(24))


def test_a_subclass_may_put_an_endless_batch_sampler_in_place():
    class Repeating:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    dl = SafeDataLoader(range(6), 4, True, num_workers=1)
    object.__setattr__(dl, "batch_sampler", Repeating(dl.batch_sampler))
    rows = torch.cat(list(islice(dl, 4))).tolist()
    assert sorted(rows[:6]) == sorted(rows[6:]) == list(range(6)) and rows[:6] != rows[6:]


def test_a_sampler_can_react_to_each_batch():
    class Following:
        def __iter__(self):
            while len(seen) < 4:
                yield seen[-1] * 2

    seen = [1]
    seen.extend(int(batch) for batch in SafeDataLoader(range(99), sampler=Following()))
    assert seen == [1, 2, 4, 8]


@pytest.mark.parametrize("persistent", [False, True])
def test_the_length_is_read_at_each_pass(persistent):
    dl = SafeDataLoader(Noisy(100), 4, True, num_workers=1, persistent_workers=persistent, seed=0)
    for dl.dataset.n in (10, 25, 7):
        assert len(dl) == -(-dl.dataset.n // 4) and sorted(i for batch in dl for i in batch[0]) == [
            *range(dl.dataset.n)
        ]


class Rare(KeyError):
    pass


@pytest.mark.parametrize("workers", [0, 2])
def test_an_items_error_has_its_own_type_and_the_pass_goes_on(workers):
    class Partial:
        def __getitem__(self, key):
            if key == "b":
                raise Rare(key)
            return key

    rest = iter(SafeDataLoader(Partial(), None, sampler=iter("abcd"), num_workers=workers))
    assert next(rest) == "a"
    with pytest.raises(Rare, match="Item 'b' could not be loaded") as caught:
        next(rest)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), WorkerError) and list(rest) == ["c", "d"]
    with pytest.raises(FileNotFoundError) as missing:
        list(SafeDataLoader(["gone"], None, num_workers=workers, collate_fn=open))
    assert missing.value.filename == "gone"
    with pytest.raises(TypeError, match="NoneType"):
        list(SafeDataLoader([torch.ones(1), None], 2, num_workers=workers))


def test_the_bad_row_of_a_finished_batch_is_named_also_inside_a_handler():
    class Finished:
        def __getitems__(self, keys):
            return {"x": [1 / (key - 2) for key in keys]}

    try:
        raise TimeoutError
    except TimeoutError:
        with pytest.raises(ZeroDivisionError, match="Item 2 could not be loaded in 3 tries"):
            list(SafeDataLoader(Finished(), 4, sampler=range(4), collate_fn=dict, stall_seconds=1))


def test_timeout_raises_as_in_torch():
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        list(SafeDataLoader(Noisy(faults={5: "hang"}), num_workers=1, timeout=0.2))


def test_persistent_workers_keep_their_state_and_end_with_the_loader():
    class Cached:
        def __init__(self):
            self.kept = set()

        def __len__(self):
            return 12

        def __getitem__(self, index):
            with loads.get_lock():
                loads.value += index not in self.kept
            self.kept.add(index)
            return index, os.getpid()

    gc.collect()  # An earlier test's pass that is collected during ours would keep our frames.
    loads = multiprocessing.get_context("fork").Value("i", 0)
    dl = SafeDataLoader(Cached(), 2, num_workers=2, persistent_workers=True)
    first = batches(dl)
    assert [plain(next(iter(dl))), *batches(dl)] == [first[0], *first] and loads.value == 12
    pids = {int(pid) for _, pids in dl for pid in pids}
    gc.disable()
    try:
        del dl
        assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))
    finally:
        gc.enable()
