"""Storage that goes away for a while, and forks that are refused. No sound row may be lost to either."""

import errno
import math
import os
import random
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from doodles import epoch_of
from items import Numbers, loader, messages, raise_error
from processes import in_child

from fastai_memsafe import SafeDL, WorkerError
from fastai_memsafe.core.storage.store import StoreError
from fastai_memsafe.core.workers import crew, faults, outages
from fastai_memsafe.core.workers.waiting import while_waiting

AWAY = Path("away")


def wrapped():
    raise RuntimeError("the download failed") from ConnectionResetError()


ERRORS = {
    "EIO": OSError(errno.EIO, "Input/output error"),
    "ESTALE": OSError(errno.ESTALE, "Stale file handle"),
    "timeout": TimeoutError("timed out"),
    "wrapped": wrapped,
    "missing": FileNotFoundError(errno.ENOENT, "No such file or directory"),
    "None from imread": TypeError("'NoneType' object is not subscriptable"),
}


def on_storage(error, at=range(40)):
    def read():
        if AWAY.exists():
            raise error() if callable(error) else error

    return Numbers(read, at, always=True)


@pytest.fixture
def pauses(monkeypatch):
    """The pauses of the loader, which take no time. Storage comes back at every fourth."""
    taken = []

    def pause(seconds):
        taken.append(seconds)
        if len(taken) % 4 == 0:
            AWAY.unlink()

    monkeypatch.setattr(outages, "pause", pause)
    return taken


@pytest.mark.parametrize(("name", "workers"), [*((name, 0) for name in ERRORS), ("EIO", 2), ("missing", 2)])
def test_an_outage_is_waited_out_with_one_warning(name, workers, pauses, recwarn):
    dl, batches = loader(on_storage(ERRORS[name]), workers, on_bad_item="skip"), []
    for batch in dl:
        batches.append(batch)
        if len(batches) == 2:
            AWAY.touch()
    assert epoch_of(batches) == epoch_of(loader(Numbers(), 0)) and dl.skipped == []
    (message,) = messages(recwarn)
    assert "waits for up to 300 seconds" in message
    assert len(pauses) == 4 and pauses == sorted(set(pauses))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(8))
def test_errors_that_move_from_item_to_item_are_an_outage(seed, pauses):
    luck = iter(random.Random(seed).random, None)  # The loader would reseed a generator that it could see.

    def read():
        if AWAY.exists() and next(luck) < 0.1:
            raise ValueError("a garbled reply")

    AWAY.touch()
    dl = SafeDL(Numbers(read, range(128), always=True, n=128), bs=64, num_workers=0, on_bad_item="skip")
    assert sum(len(ids) for _, ids in dl) == 128 and len(pauses) == 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "epoch"), [("EIO", 0), ("missing", 0), ("missing", 1), ("None from imread", 1)])
def test_an_outage_before_the_first_batch(name, epoch, pauses):
    dl = loader(on_storage(ERRORS[name]), on_bad_item="raise" if name == "EIO" else "skip")
    undisturbed = loader(Numbers(), 0)
    for number in range(2):
        if number == epoch:
            AWAY.touch()
        assert epoch_of(dl) == epoch_of(undisturbed)
    assert dl.skipped == [] and len(pauses) == 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "at"), [("EIO", range(40)), ("EIO", range(8, 12)), ("missing", range(40))])
def test_an_outage_that_lasts_raises_and_skips_nothing(name, at):
    dl = loader(on_storage(ERRORS[name], at), on_bad_item="skip", stall_seconds=0.3, workers=0)
    epoch_of(dl)
    AWAY.touch()
    started = time.monotonic()
    with pytest.raises(WorkerError, match=r"(?s)no single item is at fault.*Errno.*raise stall_seconds") as error:
        epoch_of(dl)
    assert time.monotonic() - started >= 0.3 and error.value.index is None and dl.skipped == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_storage_that_hangs_skips_nothing():
    dl = loader(
        Numbers(lambda: AWAY.exists() and time.sleep(600), range(40), True), 1, on_bad_item="skip", stall_seconds=0.5
    )
    with pytest.raises(WorkerError, match=r"no single item is at fault.*no progress"):
        for _ in dl:
            AWAY.touch()
    assert dl.skipped == []


@pytest.fixture
def clock(monkeypatch):
    """The loader's pauses pass on a clock of their own. Storage comes back at `back_at`."""
    clock = SimpleNamespace(seconds=0.0, back_at=math.inf)

    def pause(seconds):
        clock.seconds += seconds
        if clock.seconds >= clock.back_at:
            AWAY.unlink(missing_ok=True)

    monkeypatch.setattr(outages, "pause", pause)
    monkeypatch.setattr(outages.Outage, "seconds", property(lambda outage: clock.seconds - outage._began))
    monkeypatch.setattr(faults, "Outage", lambda _, real=outages.Outage: real(clock.seconds))
    AWAY.touch()
    return clock


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 2])
def test_one_dead_url_is_named_after_the_wait_for_an_outage(workers, clock):
    with pytest.raises(WorkerError, match=r"Item 13 could not be loaded in .* while others loaded.*timed out") as error:
        epoch_of(loader(on_storage(ERRORS["timeout"], at=[13]), workers))
    assert error.value.index == 13 and 300 <= clock.seconds < 303


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_many_dead_urls_cost_one_long_wait_in_all(clock):
    dead = [3, 4, 50, 77, 120, 150, 151, 199]
    data = on_storage(ERRORS["timeout"], dead)
    data.items *= 5
    dl = loader(data, 0, on_bad_item="skip", epoch_size=100)
    assert sum(len(ids) for _ in range(2) for _, ids in dl) == 192 and sorted(dl.skipped) == dead
    assert 300 <= clock.seconds < 315


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("at", "seconds"), [([13], 200), (range(7, 400, 25), 200), (range(400), 200)], ids=["a row", "a shard", "all"]
)
def test_rows_that_are_away_are_not_taken_for_dead(at, seconds, clock):
    clock.back_at, data = seconds, on_storage(ERRORS["EIO"], at)
    data.items *= 10
    dl = loader(data, 0, on_bad_item="skip")
    assert sum(len(ids) for _, ids in dl) == 400 and clock.seconds >= seconds


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_an_outage_is_still_waited_out_after_a_dead_url(clock):
    failing = {13}
    dl = loader(on_storage(ERRORS["EIO"], failing), 0, on_bad_item="skip")
    epoch_of(dl)
    failing.update(range(40))
    assert dl.skipped == [13]
    clock.back_at = clock.seconds + 200
    assert sum(len(ids) for _, ids in dl) == 40 and dl.skipped == [] and clock.seconds >= clock.back_at


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_row_that_was_away_for_too_long_comes_back(workers, clock):
    def rows(dl):
        return sum(len(ids) for _, ids in dl)

    dl, restored = (loader(on_storage(ERRORS["EIO"], [13]), workers, on_bad_item="skip", stall_seconds=1) for _ in "ab")
    assert rows(dl) == 39
    restored.load_state_dict(dl.state_dict())
    waited = clock.seconds
    assert rows(restored) == 39 and restored.skipped == [13] and clock.seconds == waited
    AWAY.unlink()
    assert rows(dl) == rows(restored) == 40 and dl.skipped == restored.skipped == []


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("name", "at"), [("missing", [13]), ("missing", range(40)), ("None from imread", range(40))], ids=str
)
def test_a_bad_item_or_a_bug_fails_fast(name, at, workers, pauses, recwarn):
    AWAY.touch()
    with pytest.raises(WorkerError, match="could not be loaded in 3 tries"):
        epoch_of(loader(on_storage(ERRORS[name], at), workers))
    assert pauses == [] and messages(recwarn) == []


@pytest.mark.filterwarnings("ignore")
def test_a_bug_made_between_epochs_is_not_waited_out_for_long(monkeypatch):
    monkeypatch.setattr(faults, "_DOUBTFUL_SECONDS", 0.1)
    dl = loader(on_storage(NameError("name 'sise' is not defined")), 0)
    epoch_of(dl)
    AWAY.touch()
    with pytest.raises(WorkerError, match="NameError"):
        epoch_of(dl)


@pytest.mark.filterwarnings("ignore")
def test_a_bad_item_is_still_found_after_an_outage(pauses):
    class Both(Numbers):
        def __getitem__(self, i):
            return raise_error() if i == 13 else on_storage(ERRORS["missing"])[i]

    dl = loader(Both(), on_bad_item="skip")
    for number, _ in enumerate(dl):
        if number == 0:
            AWAY.touch()
    assert dl.skipped == [13] and len(pauses) == 4


@pytest.mark.parametrize("workers", [0, 2])
def test_a_damaged_store_is_neither_skipped_nor_waited_for(workers, pauses):
    def read():
        raise KeyError("wrapped by a getter") from StoreError("rows.store is damaged.")

    dl = loader(Numbers(read), workers, on_bad_item="skip")  # It would not even fail a second time.
    with pytest.raises(WorkerError, match=r"^rows.store is damaged"):
        epoch_of(dl)
    assert dl.skipped == [] and pauses == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trouble", ["outage", "hang"])
def test_the_loop_can_act_during_a_wait(trouble):
    def stop():
        if Path("waiting").exists():
            raise KeyboardInterrupt

    def read():
        Path("waiting").touch()
        time.sleep(600 if trouble == "hang" else 0)
        raise ERRORS["EIO"]

    dl, seen = loader(Numbers(read, always=True), 1), 0
    with pytest.raises(KeyboardInterrupt), while_waiting(stop):
        for _ in dl:
            seen += 1
    assert dl.state_dict()["batch"] == seen


@pytest.mark.parametrize(
    ("is_refused", "warning"),
    [
        (lambda call: call in (2, 3), None),
        (lambda call: call > 1, "goes on with 1 of them"),
        (lambda call: True, "goes on without workers"),
    ],
)
def test_a_refused_fork(is_refused, warning, monkeypatch, recwarn):
    calls, real_fork = [], os.fork

    def fork():
        calls.append(1)
        if is_refused(len(calls)):
            raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")
        return real_fork()

    def run():
        monkeypatch.setattr(os, "fork", fork)
        monkeypatch.setattr(crew, "pause", lambda seconds: None)
        dl, undisturbed = loader(Numbers()), loader(Numbers(), 0)
        assert epoch_of(dl) == epoch_of(undisturbed)
        first_warnings, descriptors = messages(recwarn), psutil.Process().num_fds()
        assert epoch_of(dl) == epoch_of(undisturbed) and psutil.Process().num_fds() <= descriptors
        return first_warnings

    assert [warning in message for message in in_child(run)] == ([True] if warning else [])


@pytest.mark.filterwarnings("ignore")
def test_a_dead_worker_that_cannot_be_replaced(monkeypatch):
    def refuse():
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    def run():
        monkeypatch.setattr(crew, "pause", lambda seconds: None)
        batches = []
        for batch in loader(Numbers(n=80), 3):
            batches.append(batch)
            monkeypatch.setattr(os, "fork", refuse)
            if len(batches) % 4 == 1:
                for worker in psutil.Process().children()[:1]:
                    worker.kill()
        return epoch_of(batches)

    assert in_child(run) == epoch_of(loader(Numbers(n=80), 0))
