"""`SafeDL` in place of torch's `DataLoader`, and our sampler inside it."""

import dataclasses
import random
from collections import OrderedDict, namedtuple
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler

from fastai_memsafe import RandomSamplerWithEpochSize, SafeDL, WorkerError

Pair = namedtuple("Pair", "x name")
SHAPES = {
    "number": lambda i: i,
    "text": lambda i: f"row {i}",
    "tuple": lambda i: (torch.full((2,), i), i / 2, str(i), str(i).encode(), i % 2 == 0),
    "array": lambda i: [np.full(3, i, np.float32), np.int16(i)],
    "dict": lambda i: {"x": torch.tensor(i), "about": OrderedDict(name=str(i), box=(i, i + 1))},
    "named tuple": lambda i: Pair(torch.tensor([i]), str(i)),
    "nested": lambda i: (Pair([i, i], "a"), {"pair": Pair(i, "b")}),
}


def seeded():
    return torch.Generator().manual_seed(0)


ORDERS = {
    "in turn": lambda n: {},
    "list": lambda n: {"sampler": [n - 1, 0, -1]},
    "random": lambda n: {"sampler": RandomSampler(range(n), generator=seeded())},
    "weighted": lambda n: {"sampler": WeightedRandomSampler([1] * n, 2 * n, generator=seeded())},
    "distributed": lambda n: {"sampler": DistributedSampler(range(n), 2, 1)},
    "ours": lambda n: {"sampler": RandomSamplerWithEpochSize(range(n), 7, seed=0)},
    "batches": lambda n: {"batch_sampler": BatchSampler(RandomSampler(range(n), generator=seeded()), 3, False)},
    "uneven batches": lambda n: {"batch_sampler": [[0], list(range(n)), [n - 1, 0]]},
}


def plain(batch):
    """fastai keeps a tuple where torch makes a list. Nothing else may differ."""
    if isinstance(batch, torch.Tensor):
        return str(batch.dtype), batch.tolist()
    if isinstance(batch, dict):
        return type(batch), {key: plain(value) for key, value in batch.items()}
    if isinstance(batch, (tuple, list)):
        return getattr(batch, "_fields", None), [plain(part) for part in batch]
    return batch


def epochs_of(dl, numbers=range(3)):
    for epoch in numbers:
        if hasattr(dl.sampler, "set_epoch"):
            dl.sampler.set_epoch(epoch)
        yield len(dl), [plain(batch) for batch in dl]


@pytest.mark.slow
@given(st.data(), st.sampled_from(sorted(SHAPES)), st.sampled_from(sorted(ORDERS)), st.integers(2, 12))
def test_batches_are_torchs(data, shape, order, n):
    dataset = [SHAPES[shape](i) for i in range(n)]
    arguments = {"collate_fn": data.draw(st.sampled_from([None, None, repr]))}
    if "batches" not in order:
        arguments["batch_size"] = data.draw(st.integers(1, 5))
        arguments["drop_last"] = data.draw(st.booleans())
    ours = SafeDL(dataset, num_workers=data.draw(st.sampled_from([0, 0, 0, 2])), **arguments, **ORDERS[order](n))
    assert list(epochs_of(ours)) == list(epochs_of(DataLoader(dataset, **arguments, **ORDERS[order](n))))


def test_items_without_batching_and_torchs_other_arguments():
    dataset = [SHAPES["array"](i) for i in range(3)]
    arguments = {"batch_size": None, "num_workers": 1, "persistent_workers": True, "prefetch_factor": 3}
    arguments |= {"shuffle": None, "timeout": 0, "multiprocessing_context": "fork", "in_order": True}
    assert plain(list(SafeDL(dataset, **arguments))) == plain(list(DataLoader(dataset, **arguments)))


@dataclasses.dataclass(frozen=True)
class Example:
    x: torch.Tensor
    name: str

    def __post_init__(self):
        assert self.x.ndim == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_dataclasses_collate_by_field(workers):
    (batch,) = SafeDL([Example(torch.ones(3), "a"), Example(torch.zeros(3), "b")], num_workers=workers)
    assert type(batch) is Example and batch.x.shape == (2, 3) and batch.name == ["a", "b"]


def test_ragged_lists_are_refused_as_in_torch():
    with pytest.raises((ValueError, WorkerError), match="different lengths"):
        list(SafeDL([([1, 2], 0), ([1], 0)], num_workers=0))


def test_the_generator_decides_the_shuffle():
    orders = [plain(list(SafeDL(range(30), shuffle=True, num_workers=0, generator=seeded()))) for _ in range(2)]
    assert orders[0] == orders[1] != plain(list(SafeDL(range(30), shuffle=True, num_workers=0)))


class Fetching(data.Dataset):
    def __init__(self, bad=None):
        self.bad, self.calls = bad, []

    def __len__(self):
        return 6

    def __getitems__(self, indices):
        self.calls.append(indices)
        assert self.bad not in indices
        return [index * 10 for index in indices]


def test_getitems_fetches_a_batch_and_a_bad_item_is_still_named():
    dataset = Fetching()
    assert [batch.tolist() for batch in SafeDL(data.Subset(dataset, [5, 4, 3]), 2, num_workers=0)] == [[50, 40], [30]]
    assert dataset.calls == [[5, 4], [3]]
    dl = SafeDL(Fetching(bad=4), 3, num_workers=0, on_bad_item="skip")
    with pytest.warns(UserWarning, match="could not be loaded"):
        assert [batch.tolist() for batch in dl] == [[0, 10, 20], [30, 50]] and dl.skipped == [4]


def test_an_inherited_getitems_does_not_bypass_a_subclass():
    class Negated(Fetching):
        def __getitem__(self, index):
            return -index

    assert next(iter(SafeDL(Negated(), 3, num_workers=0))).tolist() == [0, -1, -2]


def test_a_collate_fn_sees_items_that_are_none():
    assert list(SafeDL([1, None, 3], 3, num_workers=0, collate_fn=list)) == [[1, None, 3]]


class Counting(data.Sampler):
    """Its order depends on a count and on two generators of its own, and on the global one."""

    def __init__(self):
        self.passes, self.numpy, self.python = 0, np.random.default_rng(), random.Random()

    def __len__(self):
        return 12

    def __iter__(self):
        self.passes += 1
        shift = self.passes + self.python.randrange(12) + random.randrange(12)
        return iter((self.numpy.permutation(12) + shift) % 12)


RESUMED = {**ORDERS, "own": lambda n: {"sampler": Counting()}}
RESUMED["own, in batches"] = lambda n: {"batch_sampler": BatchSampler(Counting(), 5, False)}


@pytest.mark.parametrize("order", sorted(RESUMED))
@pytest.mark.parametrize("served", [0, 1])
def test_a_sampler_resumes_exactly(order, served):
    def loader():
        return SafeDL(range(12), num_workers=0, **({} if "batches" in order else {"bs": 2}), **RESUMED[order](12))

    dl, restored = loader(), loader()
    list(epochs_of(dl, [0]))
    dl.one_batch()
    if hasattr(dl.sampler, "set_epoch"):
        dl.sampler.set_epoch(1)
    batches = iter(dl)
    list(islice(batches, served))
    restored.load_state_dict(dl.state_dict())
    expected = [[plain(batch) for batch in batches], *(batches for _, batches in epochs_of(dl, [2, 3]))]
    assert [batches for _, batches in epochs_of(restored, [1, 2, 3])] == expected


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("epochs", [0, 2])
@pytest.mark.parametrize("is_long", [False, True])
def test_a_sampler_that_shuffles_its_own_list_resumes(epochs, is_long, monkeypatch):
    monkeypatch.setattr("fastai_memsafe.core.order.user_samplers._MOST_COPIED", 10 if is_long else 100)

    class Reshuffle:
        def __init__(self):
            self.order, self.chance = list(range(20)), random.Random(3)

        def __iter__(self):
            self.chance.shuffle(self.order)
            return iter(self.order)

    def rows(batches):
        return [batch.tolist() for batch in batches]

    dl, restored = (SafeDL(range(20), 2, num_workers=0, sampler=Reshuffle()) for _ in range(2))
    for _ in range(epochs):
        rows(dl)
    next(batches := iter(dl))
    if not is_long:  # A look cannot be undone in a list that was not copied.
        restored.one_batch()
    restored.load_state_dict(dl.state_dict())
    assert [rows(restored), rows(restored)] == [rows(batches), rows(dl)]


def test_a_sampler_that_cannot_resume_says_so():
    class InPlace(data.Sampler):
        def __init__(self):
            self.order = list(range(20))

        def __len__(self):
            return 20

        def __iter__(self):
            random.Random(next(seeds)).shuffle(self.order)
            return iter(self.order)

    seeds = iter(range(9))  # Out of the loader's reach, as the system's are
    dl, restored = (SafeDL(range(20), 2, num_workers=0, sampler=InPlace()) for _ in range(2))
    next(iter(dl))
    restored.load_state_dict(dl.state_dict())
    with pytest.warns(UserWarning, match="another order"):
        list(restored)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"sampler": [0], "shuffle": True}, "shuffle=False"),
        ({"sampler": [0], "batch_sampler": [[0]]}, "only one"),
        ({"sampler": [0], "epoch_size": 5}, "only one"),
        ({"batch_sampler": [[0]], "batch_size": 8}, "no batch size"),
        ({"batch_sampler": [[0]], "drop_last": True}, "drop_last=False"),
        ({"batch_sampler": [0]}, "Pass it as sampler"),
        ({"sampler": ["key"], "create_item": abs}, "whole numbers"),
        ({"sampler": ["key"], "on_bad_item": "skip"}, "by their number"),
        ({"timeout": 5}, "num_workers is 0"),
        ({"multiprocessing_context": "thread"}, "must be one of"),
        ({"sampler": [7]}, "index 7"),
        ({"seed": 0, "generator": seeded()}, "only one"),
        ({"collate_fn": list, "create_batch": list}, "cannot honour collate_fn"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(arguments, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        list(SafeDL(range(5), num_workers=0, **arguments))


@pytest.mark.parametrize("served, drop_last", [(1, False), (5, False), (6, False), (5, True)])
@pytest.mark.usefixtures("forking")
def test_with_torchs_workers_a_resume_loses_no_row(served, drop_last):
    def loader(workers):
        sampler = RandomSamplerWithEpochSize(range(100), 22, seed=0)
        return DataLoader(range(100), 4, sampler=sampler, num_workers=workers, drop_last=drop_last)

    unbroken, dl, restored = loader(0), loader(2), loader(0)
    others = set(psutil.Process().children())
    seen = [batch.tolist() for batch in islice(dl, served)]
    assert set(psutil.Process().children()) <= others  # Nothing keeps the workers after a break.
    restored.sampler.load_state_dict(dl.sampler.state_dict())
    seen += [batch.tolist() for _ in range(2) for batch in restored]
    assert seen[:10] == [batch.tolist() for _ in range(2) for batch in unbroken][:10]


class Growing:
    """Batches of 1, 2, 3 and so on. With `pool`, it draws for so many batches at a time."""

    def __init__(self, sampler, pool):
        self.sampler, self.pool = sampler, pool

    def __iter__(self):
        indices = iter(self.sampler)
        for size in range(1, 100):
            if not (rows := list(islice(indices, size * self.pool))):
                return
            yield from (rows[start : start + size] for start in range(0, len(rows), size))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("pool, served, repeated", [(1, 2, 0), (1, 5, 0), (1, 6, 0), (3, 3, 0), (3, 4, 2)])
@pytest.mark.usefixtures("forking")
def test_behind_a_batch_sampler_of_the_users_a_resume_loses_no_row(pool, served, repeated):
    unbroken, sampler, restored = (RandomSamplerWithEpochSize(range(100), 21, seed=0) for _ in range(3))
    dl = DataLoader(range(100), batch_sampler=Growing(sampler, pool), num_workers=1)
    seen = torch.cat(list(islice(dl, served))).tolist()
    restored.load_state_dict(sampler.state_dict())
    rows = [*seen[: len(seen) - repeated], *restored, *restored]
    assert rows[:42] == [*unbroken, *unbroken]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_script_for_a_gpu_runs_quietly_without_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert torch.cat(list(SafeDL(range(4), 2, num_workers=0, pin_memory=True))).tolist() == [0, 1, 2, 3]
