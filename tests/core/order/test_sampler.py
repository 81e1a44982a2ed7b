import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from torch.utils.data import BatchSampler, DataLoader

from fastai_memsafe import RandomSamplerWithEpochSize as Sampler
from fastai_memsafe import SafeColSplitter, SafeRandomSplitter, SharedFrame
from fastai_memsafe.core.storage.permutation import Permutation


@given(st.integers(1, 40) | st.integers(4090, 40_000), st.floats(0.01, 3), st.integers(0, 2**64))
def test_epochs_are_a_chain_of_permutations(n, share, seed):
    size = max(1, int(n * share))
    sampler, drawn = Sampler(range(n), size, seed), []
    while len(drawn) < 2 * n:
        epoch = list(sampler)
        assert len(epoch) == len(sampler) == size
        drawn += epoch
    assert sorted(drawn[:n]) == sorted(drawn[n : 2 * n]) == list(range(n))
    assert n < 20 or drawn[:n] != drawn[n : 2 * n]


@pytest.mark.parametrize("children", [[], ["a worker of some other loader"]])
def test_ten_billion_items_take_no_memory(children, monkeypatch):
    monkeypatch.setattr("multiprocessing.active_children", lambda: children)
    _a_programs_own_objects = [[] for _ in range(600_000 * len(children))]
    tracemalloc.start()
    first = list(islice(Sampler(range(10**10), 10**10, seed=0), 1000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2**20 and len(set(first)) == 1000 and 9.9e9 < max(first) < 1e10


@pytest.mark.parametrize("n", [2, 3, 4])
def test_every_order_of_a_tiny_set_is_as_likely(n):
    over_seeds = Counter(tuple(Sampler(range(n), n, seed)) for seed in range(2400))
    over_laps = Counter(map(tuple, np.reshape(list(Sampler(range(n), 2400 * n, 0)), (-1, n))))
    for counts in (over_seeds, over_laps):
        assert len(counts) == np.prod(range(1, n + 1)) and chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("n", [4097, 1_000_003])
def test_large_shuffles_are_even(n):
    order = Permutation(n, 0)(np.arange(n)) * 10 // n
    firsts = np.array([Permutation(n, seed)(np.arange(2)) for seed in range(2000)]) * 10 // n
    for cells in (order[:-1] * 10 + order[1:], np.arange(n) * 10 // n * 10 + order, firsts @ [10, 1]):
        assert chisquare(np.bincount(cells, minlength=100)).pvalue > 1e-3


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.usefixtures("forking")
def test_each_pass_of_a_torch_loader_is_the_next_epoch(workers):
    loader = DataLoader(range(90), batch_sampler=BatchSampler(Sampler(range(90), 30, 0), 10, True), num_workers=workers)
    assert [int(i) for _ in range(3) for batch in loader for i in batch] == list(Sampler(range(90), 90, 0))


@given(st.integers(1, 50), st.integers(0, 120))
def test_state_continues_the_stream(size, drawn):
    sampler = Sampler(range(37), size, seed=1)
    stream = (index for _ in range(500) for index in sampler)
    list(islice(stream, drawn))
    restored = Sampler(range(37), size)
    restored.load_state_dict(state := sampler.state_dict())
    restored.set_epoch(state["epoch"])
    assert list(islice((index for _ in range(500) for index in restored), 60)) == list(islice(stream, 60))


def test_set_epoch_and_global_seed():
    torch.manual_seed(3)
    sampler = Sampler(range(1000), 10)
    epochs = [list(sampler) for _ in range(3)]
    sampler.set_epoch(1)
    iter(sampler)
    assert list(sampler) == epochs[1]
    torch.manual_seed(3)
    assert list(Sampler(range(1000), 10)) == epochs[0] != list(Sampler(range(1000), 10))


def test_ranks_share_each_epoch():
    ranks = [Sampler(range(99), 34, seed=0, rank=rank, world_size=3) for rank in range(3)]
    assert [len(sampler) for sampler in ranks] == [11] * 3
    assert sorted(index for _ in range(3) for sampler in ranks for index in sampler) == list(range(99))


@pytest.mark.parametrize(
    "args", [([], 1), ([1], 0), ([1], -5), ([1], 0.5), ([1], True), ([1], None), (iter([1]), 1), ([1], 4, 0, 2, 2)]
)
def test_bad_arguments_are_refused_at_once(args):
    with pytest.raises((TypeError, ValueError), match=r"data_source|epoch_size|rank"):
        Sampler(*args)


def test_another_samplers_state_is_refused():
    with pytest.raises(ValueError, match=r"items=5.*items=6"):
        Sampler(range(6), 2).load_state_dict(Sampler(range(5), 2).state_dict())


@given(st.integers(0, 6000), st.floats(0, 1))
def test_random_split_is_a_partition(n, share):
    train, valid = SafeRandomSplitter(share, seed=0)(range(n))
    assert len(valid) == int(share * n) and sorted([*train, *valid]) == list(range(n))


@pytest.mark.parametrize("as_frame", [pd.DataFrame, SharedFrame])
@pytest.mark.parametrize(
    "flags", [["False", "True"], pd.Categorical(["False", "True"]), [False, "False", True], [False, None, True]]
)
def test_col_splitter_refuses_ambiguous_flags(flags, as_frame):
    with pytest.raises(ValueError, match="on="):
        SafeColSplitter()(as_frame(pd.DataFrame({"is_valid": flags})))
