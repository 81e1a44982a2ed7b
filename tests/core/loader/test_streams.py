"""An `IterableDataset` loses and repeats no sample, whatever happens to its workers or its run."""

import errno
import io
import os
import random
import tarfile
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.basics import Callback, DataLoaders, Learner
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset
from torch_items import Counted, Lagging, Resumable, Shares, batches, first_time, strike

from fastai_memsafe import SafeDataLoader, SafeDL, WorkerError, write_preds

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Loader worker")


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.slow
@given(drawn=st.data())
def test_faults_and_resumes_change_no_batch(drawn):
    def draw(*choices):
        return drawn.draw(st.sampled_from(choices))

    build = draw(
        Lagging,
        Counted,
        Shares,
        lambda *args: Shares(*args, sizes=(3, 9)),
        Resumable,
        lambda *args: Resumable(*args, buffer=5),
    )
    kind, workers = draw(SafeDataLoader, SafeDL), draw(0, 1, 2, 3)
    options = {"batch_size": draw(1, 3), "epoch_size": draw(None, 9), "drop_last": draw(False, True)}
    options |= {"persistent_workers": workers > 0 and draw(False, True), "num_workers": workers}
    faults = dict.fromkeys(drawn.draw(st.lists(st.integers(0, 19), max_size=2)), "kill")
    for mark in Path().glob("struck-*"):
        mark.unlink()
    unbroken = kind(build(20, {}), seed=0, **options)
    expected = [batches(unbroken) for _ in range(3)]
    dl, restored = kind(build(20, faults), seed=0, **options), kind(build(20, faults), seed=1, **options)
    stop = drawn.draw(st.integers(1, max(1, len(expected[1]) - 1)))
    seen = [batches(dl), batches(islice(dl, stop))]
    restored.load_state_dict(through_a_file(dl.state_dict()))
    assert [seen[0], seen[1] + batches(restored), batches(restored)] == expected


def test_a_state_spares_reading_forward(monkeypatch):
    monkeypatch.setattr("fastai_memsafe.core.loader.stream_job._ANCHOR_SHARE", 1e9)
    dl, restored = (SafeDataLoader(Resumable(100), 4, num_workers=workers) for workers in (2, 0))
    seen = [int(index) for batch in islice(dl, 20) for index in batch[0]]
    restored.load_state_dict(dl.state_dict())
    Path("reads").unlink()
    assert sorted(seen + [int(index) for batch in restored for index in batch[0]]) == list(range(100))
    assert len(Path("reads").read_text().split()) == 20 + 2 * 4
    assert sum(len(batch[0]) for batch in restored) == 100


def test_lasting_workers_agree_on_a_new_shuffle_for_each_pass():
    dl = SafeDataLoader(Shares(), 4, num_workers=2, persistent_workers=True)
    first, second = (torch.cat(list(dl)).tolist() for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(24))


class Stream(IterableDataset):
    def __init__(self, read, n=12):
        self.read, self.n = read, n

    def __iter__(self):
        return map(self.read, range(self.n)) if self.n else iter(())


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_an_outage_is_waited_out_and_a_bug_is_raised_at_once(workers):
    def read(index):
        if index == 7 and (first_time("a") or first_time("b")):
            raise OSError(errno.EIO, "Input/output error")
        return index

    with pytest.warns(UserWarning, match="waits for up to 300"):
        assert torch.cat(list(SafeDataLoader(Stream(read), 3, num_workers=workers))).tolist() == list(range(12))
    with pytest.raises(ZeroDivisionError) as caught:
        list(SafeDataLoader(Stream(lambda index: 1 / (index - 7)), 3, num_workers=workers))
    assert isinstance(caught.value, WorkerError)
    with pytest.raises(WorkerError, match="exited with code 1"):
        list(SafeDataLoader(Stream(lambda index: index == 7 and os._exit(1)), num_workers=1))


@pytest.mark.parametrize("build", [Lagging, Counted, Resumable])
def test_an_outage_leaves_no_trace_in_the_dataset(build):
    def flaky(samples):
        if len(seen) in (3, 6) and first_time(f"away-{len(seen)}"):
            raise OSError(errno.EIO, "Input/output error")
        return len(samples)

    dl, seen = SafeDataLoader(build(20), 3, collate_fn=flaky), []
    with pytest.warns(UserWarning, match="Reading the stream failed"):
        for size in chain(dl, dl):
            seen.append(size)
    assert sum(seen) == 40 and Path("away-6").exists()


@pytest.mark.slow
def test_a_hung_or_bloated_worker_is_replaced():
    def leak(index):
        leaked.append(np.ones(2**22, np.uint8))
        Path(f"worker-{os.getpid()}").touch()
        return index

    leaked, hanging = [], Shares(faults={5: "hang"})
    expected = batches(SafeDataLoader(Shares(), 2, num_workers=2))
    assert batches(SafeDataLoader(hanging, 2, num_workers=2, stall_seconds=1)) == expected
    with pytest.warns(UserWarning, match="max_worker_ram"):
        assert list(SafeDataLoader(Stream(leak, 40), None, num_workers=1, max_worker_ram="50MB")) == list(range(40))
    assert 2 <= len(list(Path().glob("worker-*"))) <= 5


def test_a_stream_that_cannot_be_repeated_says_so():
    dl, restored = (SafeDataLoader(Stream(lambda _: random.SystemRandom().random()), 2) for _ in range(2))
    next(iter(dl))
    restored.load_state_dict(dl.state_dict())
    with pytest.warns(UserWarning, match="other samples"):
        assert len(list(restored)) == 5


def test_a_dataset_may_be_its_own_iterator():
    class Restarting(IterableDataset):
        def __iter__(self):
            self.rest = iter(range(5))
            return self

        def __next__(self):
            return next(self.rest)

    assert [batch.tolist() for batch in islice(SafeDataLoader(Restarting(), 2), 9)] == [[0, 1], [2, 3], [4]]


def test_a_resumed_stream_is_told_its_lap():
    class Lapped(Shares):
        def set_epoch(self, epoch):
            self.rng = random.Random(epoch)

    dl, restored = (
        SafeDataLoader(Lapped(12), 2, num_workers=2, epoch_size=14, persistent_workers=True) for _ in range(2)
    )
    first = batches(dl)
    assert first[6] != first[0]
    restored.load_state_dict(dl.state_dict())
    assert batches(restored) == batches(dl)


def test_without_workers_a_stream_shuffles_as_in_torch_and_still_resumes():
    class Shuffled(IterableDataset):
        def __iter__(self):
            return iter(random.sample(range(12), 12))

    dl, restored = (SafeDataLoader(Shuffled(), 3) for _ in range(2))
    random.seed(0)
    expected = [batches(DataLoader(Shuffled(), 3)) for _ in range(2)]
    random.seed(0)
    seen = [batches(dl), batches(islice(dl, 2))]
    restored.load_state_dict(dl.state_dict())
    assert [seen[0], seen[1] + batches(restored)] == expected


def test_set_epoch_finds_its_place_in_a_stream_that_is_cut():
    dl, other = (SafeDataLoader(Stream(int, 10), 2, epoch_size=4) for _ in range(2))
    other.set_epoch(3)
    assert [batches(dl) for _ in range(4)][3] == batches(other)


@pytest.mark.parametrize(
    "options, message",
    [({"shuffle": True}, "shuffle=False"), ({"weights": [1]}, "weights"), ({"on_bad_item": "skip"}, "on_bad_item")],
)
@pytest.mark.parametrize("kind", [SafeDataLoader, SafeDL])
def test_what_needs_an_index_is_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(Shares(), **options)
    with pytest.raises(ValueError, match="gives no batch"):
        list(kind(Stream(int, 0), epoch_size=4))


def pair(index):
    return torch.tensor([float(index)]), torch.zeros(1)


class Rows(Callback):
    def __init__(self):
        self.seen = []

    def after_step(self):
        self.seen += self.x.flatten().int().tolist()


def learner(train, valid, **options):
    dls = DataLoaders.from_dsets(train, valid, bs=4, dl_type=SafeDL, shuffle=False, **options)
    return Learner(dls, torch.nn.Linear(1, 1), torch.nn.MSELoss(), lr=0)


def test_a_learner_takes_its_length_from_epoch_size():
    learn = learner(Stream(pair, 20), Stream(pair, 10), epoch_size=8, val_epoch_size=4)
    learn.fit(3, cbs=(rows := Rows()))
    assert rows.seen == [*range(20), *range(4)]
    assert learn.get_preds(with_input=True)[0].flatten().tolist() == list(range(10))
    with pytest.raises(TypeError, match="stream has no row numbers"):
        write_preds(learn, learn.dls.valid, "out.csv")
    with pytest.raises(TypeError, match="Pass epoch_size"):
        learner(Stream(pair), []).fit(1)


def test_a_stream_that_cannot_be_repeated_gives_no_wrong_scores():
    def unrepeatable(index):
        strike({25: "kill"}, index)
        return pair(random.SystemRandom().random())

    learn = learner(Stream(pair, 20), Stream(unrepeatable, 40), epoch_size=8, val_epoch_size=4, num_workers=1)
    with pytest.raises(WorkerError, match="scores would be wrong"):
        learn.get_preds()
    assert len(learn.get_preds()[0]) == 40


def hugging_face(faults):
    datasets = pytest.importorskip("datasets")
    for part in range(4):
        Path(f"part-{part}.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(12 * part, 12 * part + 12)))
    files = [f"part-{part}.jsonl" for part in range(4)]
    rows = datasets.IterableDataset.from_json(files, cache_dir="cache")
    return rows.map(lambda row: strike(faults, row["n"]) or row)


def webdataset(faults):
    wds = pytest.importorskip("webdataset")
    for part in range(4):
        with tarfile.open(f"part-{part}.tar", "w") as archive:
            for n in range(12 * part, 12 * part + 12):
                member = tarfile.TarInfo(f"{n}.cls")
                member.size = len(str(n))
                archive.addfile(member, io.BytesIO(str(n).encode()))
    rows = wds.WebDataset("part-{0..3}.tar", shardshuffle=4, detshuffle=True, seed=0).shuffle(6, seed=0).decode()
    return rows.map(lambda row: strike(faults, row["cls"]) or {"n": row["cls"]})


LIBRARIES = {
    "datasets": hugging_face,
    "datasets, shuffled": lambda faults: hugging_face(faults).shuffle(seed=0, buffer_size=6),
    "webdataset": webdataset,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("library", LIBRARIES)
def test_real_streams_through_a_kill_and_a_resume(library, workers, forking):
    def loader(kind, faults=()):
        return kind(LIBRARIES[library](faults), 3, num_workers=workers)

    stock = loader(DataLoader)
    expected = [batches(stock) for _ in range(2)]
    dl, restored = loader(SafeDataLoader, {20: "kill", 30: "exit"}), loader(SafeDataLoader, {20: "kill", 30: "exit"})
    seen = batches(islice(dl, 9))
    restored.load_state_dict(through_a_file(dl.state_dict()))
    assert [seen + batches(restored), batches(restored)] == expected
    learn = learner(
        LIBRARIES[library](()), [{"n": 0}], epoch_size=24, num_workers=workers, after_item=lambda row: pair(row["n"])
    )
    learn.fit(2, cbs=(rows := Rows()))
    assert sorted(rows.seen) == list(range(48))
