"""Faults injected into real workers. Each run must give the batches of a run without workers."""

import ctypes
import gc
import os
import re
import resource
import signal
import sys
import time
import warnings
from collections import namedtuple
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from doodles import describe, draw, epoch_of, image_block, small_cnn, table
from fastai.vision.all import Callback, Learner, RandomSplitter, SkipItemException, TensorCategory, TensorImage
from items import Numbers, first_time, loader, messages, raise_error
from processes import Child, has_ended, in_child, wait_until

from fastai_memsafe import SafeDL, SafeRandomSplitter, WorkerError, safe_dataloaders
from fastai_memsafe.core.workers import buffers, pool, transport

FAULTS = {
    "kill": (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL.*out-of-memory killer"),
    "segfault": (lambda: ctypes.string_at(0), "(?s)SIGSEGV.*string_at"),
    "exit": (lambda: os._exit(3), "exited with code 3"),
    "sys.exit": (lambda: sys.exit(0), "exited with code 0"),
    "block": (lambda: time.sleep(600), "(?s)no progress.*__getitem__"),
    "spin": (lambda: re.match(r"(a+)+$", "a" * 64 + "b"), "(?s)no progress.*__getitem__"),
    "stop": (lambda: os.kill(os.getpid(), signal.SIGSTOP), "(?s)no progress.*stopped by a signal"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_lost_worker_is_replaced_with_one_warning(name, recwarn):
    fault, expected = FAULTS[name]
    dl = loader(Numbers(fault), stall_seconds=1 if "progress" in expected else 300)
    assert epoch_of(dl) == epoch_of(loader(Numbers(), 0))
    (message,) = messages(recwarn)
    assert re.search(expected, message) and "item 13" in message
    assert "multiprocessing" not in message  # The stack ends where the worker began.


def test_a_death_in_mid_write(monkeypatch):
    write = transport.Slot.write

    def torn_write(slot, value):
        if first_time():
            write(slot, "rubbish")
            os.kill(os.getpid(), signal.SIGKILL)
        return write(slot, value)

    monkeypatch.setattr(transport.Slot, "write", torn_write)
    with pytest.warns(UserWarning, match="SIGKILL"):
        assert epoch_of(loader(Numbers())) == epoch_of(loader(Numbers(), 0))


def test_the_out_of_memory_killer_is_named_when_the_cgroup_counts_a_kill(monkeypatch):
    monkeypatch.setattr(pool, "oom_kill_count", lambda: int(Path("struck").exists() and not first_time("read")))
    with pytest.warns(UserWarning, match="out-of-memory killer is the likely cause"):
        Path("read").touch()
        epoch_of(loader(Numbers(FAULTS["kill"][0])))


def test_kills_during_a_fit_change_no_weight():
    class Killer(Callback):
        def before_step(self):
            for worker in psutil.Process().children() if self.iter % 4 == 1 else ():
                worker.kill()

    def train(workers, cbs):
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        learn = Learner(safe_dataloaders(image_block(), table(), bs=8, num_workers=workers), small_cnn())
        learn.fit_one_cycle(2, cbs=cbs)
        return describe(dict(learn.model.state_dict()))

    assert in_child(train, 2, Killer()) == in_child(train, 0, None)


@pytest.mark.slow
def test_slow_steps_and_slow_batches_are_no_stall(recwarn):
    for _ in loader(Numbers(lambda: time.sleep(0.4), at=range(8), always=True, n=8), 1, stall_seconds=1.2):
        time.sleep(1.3)
    assert messages(recwarn) == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["leak", "copy-on-write"])
def test_a_bloated_worker_is_replaced(kind):
    kept, inherited = [], np.ones((40, 4 * 2**20), np.uint8)

    class Growing(Numbers):
        def __getitem__(self, i):
            kept.append(np.ones(4 * 2**20, np.uint8)) if kind == "leak" else inherited[i].fill(2)
            time.sleep(0.03)
            Path(f"worker-{os.getpid()}").touch()
            return super().__getitem__(i)

    with pytest.warns(UserWarning, match="max_worker_ram") as caught:
        assert epoch_of(loader(Growing(), 1, max_worker_ram="60MB")) == epoch_of(loader(Numbers(), 0))
    assert len(messages(caught)) == 1 and 2 <= len(list(Path().glob("worker-*"))) < 10


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("fault", "workers", "evidence"),
    [
        (raise_error, 0, "raise_error"),
        (raise_error, 2, "raise_error"),
        (FAULTS["segfault"][0], 2, "SIGSEGV"),
        (FAULTS["block"][0], 2, "no progress"),
    ],
)
def test_a_bad_item_is_named_or_skipped(fault, workers, evidence):
    options = {"stall_seconds": 1 if evidence == "no progress" else 300}
    with pytest.raises(WorkerError, match=f"(?s)Item 13.*file_13.png.*{evidence}|{evidence}.*file_13.png") as error:
        epoch_of(loader(Numbers(fault, always=True), workers, **options))
    assert error.value.index == 13
    dl = loader(Numbers(fault, always=True), workers, on_bad_item="skip", **options)
    reference = loader(Numbers(raise_error, always=True), 0, on_bad_item="skip")
    assert [epoch_of(dl), epoch_of(dl)] == [epoch_of(reference), epoch_of(reference)] and dl.skipped == [13]
    assert sorted(int(i) for _, ids in dl for i in ids) == [i for i in range(40) if i != 13]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_item_that_fails_and_then_succeeds_gives_one_warning_with_the_first_error(workers, recwarn):
    def fail_twice():
        for error in (ValueError("the first"), KeyError("the second")):
            if first_time(str(error)):
                raise error

    assert epoch_of(loader(Numbers(fail_twice, always=True), workers)) == epoch_of(loader(Numbers(), 0))
    (message,) = messages(recwarn)
    assert "item 13 failed and then succeeded" in message and "the first" in message and "the second" not in message
    assert "fastai_memsafe" not in Path(recwarn[-1].filename).parent.parts[-3:]


@pytest.mark.slow
@pytest.mark.parametrize("splitter", [SafeRandomSplitter(0.2, seed=1), RandomSplitter(seed=1)])
def test_messages_name_the_row_of_the_frame(splitter):
    frame, bad = table(), splitter(range(120))[0][30]
    block = image_block(get_x=lambda row: 1 / 0 if row.key_id == frame.key_id[bad] else draw(row), splitter=splitter)
    with pytest.raises(WorkerError, match=rf"Item 30 \(row {bad} of your data") as error:
        epoch_of(safe_dataloaders(block, frame, bs=8, num_workers=1).train)
    assert error.value.index == 30 != bad
    dl = safe_dataloaders(block, frame, bs=8, num_workers=1, on_bad_item="skip").train
    with pytest.warns(UserWarning, match=f"row {bad} of your data"):
        epoch_of(dl)
    rows = dl.dataset.items.iloc[dl.skipped].to_pandas()  # as the docs have it
    assert rows.index.tolist() == [bad] and rows.key_id.tolist() == [frame.key_id[bad]]


def test_an_error_in_a_worker_hook_shows_at_once(recwarn):
    with pytest.raises(WorkerError, match=r"(?s)while a worker was set up.*ZeroDivisionError.*lambda"):
        epoch_of(loader(Numbers(), worker_init_fn=lambda _: 1 / 0))
    assert messages(recwarn) == []


@pytest.mark.filterwarnings("ignore")
def test_skipping_stops_at_the_cap():
    dl = loader(Numbers(raise_error, at=range(300), always=True, n=300), on_bad_item="skip")
    with pytest.raises(WorkerError, match="100 items are already left out"):
        epoch_of(dl)
    assert len(dl.skipped) == 100


def test_skip_item_exception():
    def skip():
        raise SkipItemException

    dl = SafeDL(Numbers(skip, at=range(3, 9), always=True), bs=4, num_workers=2)
    assert [int(i) for _, ids in dl for i in ids] == [0, 1, 2, *range(9, 40)] and dl.skipped == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("hook", ["wif", "before_batch"])
def test_deaths_with_no_bad_item_end_in_an_error(hook):
    with pytest.raises(WorkerError, match="no single bad item") as error:
        epoch_of(loader(Numbers(), on_bad_item="skip", **{hook: lambda *_: os._exit(1)}))
    assert error.value.index is None


Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    ids: torch.Tensor
    texts: list


def test_any_structure_arrives():
    image = TensorImage(torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last), img_size=(4, 5))
    batch = {
        "image": image,
        "pair": Pair(TensorCategory(3), ["text", None, b"\0"]),
        "odd": [torch.zeros(0, 3), torch.ones(3).bfloat16(), torch.arange(9).view(3, 3)[:, 1], torch.ones(1).expand(4)],
        "array": np.arange(6).reshape(2, 3).T,
        "record": Record(torch.arange(3), ["caf\u00e9", "\ud800"]),
        "flags": torch.tensor([True, False]),
    }
    (arrived,) = SafeDL([batch], bs=None, num_workers=1, create_batch=lambda b: b, retain=lambda made, _: made)
    assert describe(arrived) == describe(batch)
    assert arrived["image"].img_size == (4, 5) and arrived["image"].stride() == image.stride()


@pytest.mark.slow
def test_large_batches_need_no_dev_shm():
    def collate(samples):
        batch = torch.utils.data.default_collate(samples)
        assert not batch.is_shared()  # As it is in torch's workers
        return batch

    shm_files = set()
    dl = SafeDL(
        range(8), 4, num_workers=1, after_item=lambda i: torch.full((25 * 2**18,), float(i)), create_batch=collate
    )
    for number, batch in enumerate(dl):
        assert batch.nbytes == 100 * 2**20 and batch[:, -1].tolist() == list(range(4 * number, 4 * number + 4))
        for process in (psutil.Process(), *psutil.Process().children()):
            with suppress(psutil.NoSuchProcess):  # The worker leaves after its last batch.
                shm_files |= {m.path for m in process.memory_maps() if m.path.startswith("/dev/shm/torch")}
    assert not shm_files


def test_the_memory_of_a_large_batch_is_reused_only_when_nothing_refers_to_it():
    lend, size = buffers.ReusedBytes(), 2**24
    first = lend(size).fill_(1)
    address, corner = first.data_ptr(), first.view(torch.int32)[5:6].numpy()[:]
    del first
    second = lend(size).fill_(2)
    assert second.data_ptr() != address and corner.view(np.uint8).tolist() == [1] * 4
    del corner
    assert lend(size).data_ptr() == address and second.min() == 2


@pytest.mark.parametrize(
    "sample",
    [
        lambda i: torch.full((3, 200, 200), i / 2),
        lambda i: TensorImage(torch.full((1, 600, 600), i, dtype=torch.uint8), img_size=(600, 600)),
        lambda i: torch.full((200, 200, 3), i / 2).permute(2, 0, 1),
        lambda i: torch.full((300, 300, 1), i / 2).permute(2, 0, 1),
        lambda i: torch.full((3, 200, 200), i, dtype=torch.float64 if i % 2 else torch.int32),
    ],
    ids=["plain", "subclass", "channels last", "grey", "mixed types"],
)
def test_large_stacks_in_a_worker_are_torchs(sample):
    def layout(x):
        return describe(x), x.stride(), vars(x)

    def collate(samples):
        kept.append(torch.utils.data.default_collate(samples))  # As for mixing a batch with the one before
        return [kept[0], kept[-1]]

    kept, samples = [], [sample(i) for i in range(12)]
    wanted = [layout(torch.stack(samples[start : start + 4])) for start in (0, 4, 8)]
    batches = list(SafeDL(samples, batch_size=4, num_workers=1, collate_fn=collate))
    assert [(layout(first), layout(last)) for first, last in batches] == [(wanted[0], last) for last in wanted]


@pytest.mark.slow
def test_kept_batches_hold_no_descriptors():
    def keep_all():
        gc.collect()
        spare = max(0, psutil.Process().num_fds() - 20)  # what earlier tests left open in the forked parent
        resource.setrlimit(resource.RLIMIT_NOFILE, (128 + spare, 128 + spare))
        return [int(i) for _, i in list(SafeDL(Numbers(n=600), bs=1, num_workers=4))]

    assert in_child(keep_all) == list(range(600))


@pytest.mark.parametrize(("factor", "ahead"), [(None, 4), (1, 2), (5, 10)])
def test_prefetch_is_bounded(factor, ahead):
    def note(i):
        Path(f"item-{i}").touch()
        return i

    batches = iter(SafeDL(range(100), 1, num_workers=2, after_item=note, prefetch_factor=factor))
    next(batches)
    wait_until(lambda: len(list(Path().glob("item-*"))) > ahead)
    time.sleep(0.1)
    assert len(list(Path().glob("item-*"))) == 1 + ahead


@pytest.mark.slow
def test_nothing_accumulates():
    def run():
        me, one, other = psutil.Process(), loader(Numbers(n=8)), loader(Numbers(n=8), 1)
        epoch_of(one)
        gc.collect()
        before = me.num_fds(), len(me.memory_maps(grouped=False))
        for _ in range(15):
            for _ in zip(one, other, strict=False):
                break
        for ending in (KeyboardInterrupt, ValueError):
            with pytest.raises(ending):
                for _ in one:
                    raise ending
        assert me.children() == [] and me.num_fds() <= before[0] and len(me.memory_maps(grouped=False)) < before[1] + 10

    in_child(run)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_workers_end_with_the_main_process(ending):
    main = Child(
        epoch_of, loader(Numbers(lambda: Path(f"busy-{os.getpid()}").touch() or time.sleep(600), range(40), True))
    )
    wait_until(lambda: len(list(Path().glob("busy-*"))) == 2)
    workers = psutil.Process(main.pid).children()
    workers[0].suspend()
    os.kill(main.pid, ending)
    assert main.wait() != 0
    wait_until(lambda: all(has_ended(worker.pid) for worker in workers))


@pytest.mark.slow
def test_defaults_follow_the_usable_cores():
    def on_one_core():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        one, other = SafeDL(Numbers(), bs=4), SafeDL(Numbers(), bs=4)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            list(zip(one, other, strict=True))  # Workers that wait for a disk need no core each.
        return one.fake_l.num_workers, caught

    assert in_child(on_one_core) == (1, [])
