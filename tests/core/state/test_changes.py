"""State is what changed: each kind of value comes back with its own type, and what did not change is left alone."""

import io
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from fastai_memsafe.core.checkpoint.identity import Identity
from fastai_memsafe.core.checkpoint.plain import from_plain, to_plain
from fastai_memsafe.core.state import bookmark
from fastai_memsafe.core.state.changes import Changes, Ledger
from fastai_memsafe.core.state.settings import settings_of
from fastai_memsafe.core.state.walk import Node, Walk
from fastai_memsafe.core.state.weights import restore_optimizer

Pair = namedtuple("Pair", "score epoch")
Stage = Enum("Stage", "WARM HOT")


class Holder:
    def __init__(self, **values):
        vars(self).update(values)

    def __repr__(self):
        return repr(vars(self))


def through_a_file(value):
    torch.save(to_plain(value), file := io.BytesIO())
    return from_plain(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def resumed(build, change):
    """A changed object, and a new one that has been given its state."""
    first, second = build(), build()
    ledger = Ledger(Walk([Node("it", first)]))
    change(first)
    Ledger(Walk([Node("it", second)])).restore(Changes(**through_a_file(vars(ledger.changes()))))
    return first, second


def test_every_kind_of_value_comes_back_as_itself():
    values = [
        *(None, True, 2**70, float("inf"), "é", b"\0", 1j, np.float16(0.5), Path("a"), range(3), Stage.HOT, torch.half),
        *(Pair(0.5, 2), {3}, deque([1], 4), Counter("aab"), OrderedDict(b=1), defaultdict(list, {(1, 2): [3]})),
        *(np.arange(3, dtype="u1"), torch.ones(2, 0).half(), torch.nn.Parameter(torch.ones(1)), torch.Size([2])),
        *([0.5] * 999, list(torch.arange(999.0)), list(np.arange(999.0)), Holder(inner=[torch.nn.PReLU(init=0.5)])),
    ]
    first, second = resumed(
        lambda: Holder(value=0, gone=1), lambda it: (delattr(it, "gone"), setattr(it, "value", values))
    )
    assert repr(second) == repr(first)


def test_two_names_for_one_thing_stay_so_and_a_long_average_is_followed():
    def build():
        average = [torch.zeros(2) for _ in range(1000)]
        return Holder(average=average, last=average[-1], chance=random.Random(), best=None)

    def change(it):
        it.last.add_(1)
        it.best = it.again = [it.average[3]]

    first, second = resumed(build, change)
    assert second.average[-1].tolist() == [1, 1] and second.last is second.average[-1]
    assert second.best is second.again and second.best[0] is second.average[3]
    assert second.chance.random() == first.chance.random()


def test_a_checkpoint_builds_no_object_that_the_walker_would_not_look_into():
    it = Holder(value=0)
    ledger = Ledger(Walk([Node("it", it)]))
    ledger.restore(Changes([("it", ("value",), ("object", 0, "subprocess:Popen", [("args", "ls")]))]))
    assert it.value == 0 and list(ledger.unrestored) == ["it.value"]


def test_a_secret_is_compared_and_not_stored():
    first, other = (settings_of(Walk([Node("it", Holder(api_key=key))])) for key in ("hunter2", "hunter3"))
    assert "hunter" not in str(first) and other.differences_from(first)


def test_only_what_follows_the_machine_is_no_setting():
    first, other = (settings_of(Walk([Node("it", Holder(num_workers=n, local_rank=n, lora_rank=n))])) for n in (1, 2))
    assert [one.name for one in other.differences_from(first)] == ["it.lora_rank"]


def test_another_draw_of_weights_is_told_from_other_weights():
    def described(layer):
        return settings_of(Walk([Node("it", layer)])) | Identity(soft={"seed": None})

    first, redrawn, tuned = (torch.nn.Linear(64, 64) for _ in range(3))
    tuned.weight.data = first.weight.data + 1e-3 * torch.randn(64, 64)
    assert not described(redrawn).differences_from(described(first))
    assert [one.name for one in described(tuned).differences_from(described(first))] == ["it.weight"]


def test_an_optimizer_keeps_its_kernel_flags_and_the_type_of_its_state():
    weights = [torch.nn.Parameter(torch.ones(2).bfloat16()) for _ in range(2)]
    first, second = torch.optim.SGD(weights[:1], 0.1, 0.9), torch.optim.SGD(weights[1:], 0.1, 0.9, foreach=True)
    first.state[weights[0]]["momentum_buffer"] = torch.full((2,), 1.001)
    restore_optimizer(second, first.state_dict())
    assert second.param_groups[0]["foreach"] and torch.equal(
        second.state[weights[1]]["momentum_buffer"], torch.full((2,), 1.001)
    )


@pytest.mark.parametrize("kind", ["torch", "fastai"])
def test_late_in_a_long_pass_a_stock_loader_skips_its_used_rows_without_loading_them(kind, monkeypatch):
    from fastai.data.load import DataLoader as FastaiLoader

    class Rows(list):
        def __getitem__(self, index):
            loaded.append(index)
            return index + torch.rand(()).double()

    loaded = []
    monkeypatch.setattr(bookmark, "LOADED_AGAIN_SECONDS", 0)
    make = DataLoader if kind == "torch" else FastaiLoader
    first, second = (bookmark.Bookmark(make(Rows(range(40)), batch_size=4, shuffle=True)) for _ in range(2))
    opening, batches = first.open(), iter(first.loader)
    for _ in range(7):
        next(batches)
    second.load(through_a_file(first.state(opening, used=7)))
    with torch.random.fork_rng():
        left = torch.cat(list(batches))
    loaded.clear()
    assert torch.equal(torch.cat(list(second.rest(second.loader.__iter__)[1])), left) and len(loaded) == 16
