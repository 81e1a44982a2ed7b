import json
import os
import resource
import signal
from pathlib import Path

import pandas as pd
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from places import FORMATS
from processes import Child

from benchmarks.support.measure import tree_memory
from benchmarks.support.planted import EachBatch, Rows, Run, filled
from fastai_memsafe import PeriodicSaveCallback, RAMMonitor, postmortem
from fastai_memsafe.core.memory.facts import Facts
from fastai_memsafe.core.memory.log import LogWriter, read_run
from fastai_memsafe.core.system import limits
from fastai_memsafe.core.system.arguments import MB

pytestmark = pytest.mark.usefixtures("frozen_heap")

SAMPLE = FORMATS / "ram_log_v1.csv"


@pytest.fixture
def counter(tmp_path, monkeypatch):
    """The file in which a made-up cgroup counts its kills."""
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    (tmp_path / "proc/self/mountinfo").write_text("1 1 0:1 / / rw - cgroup2 cgroup2 rw\n")
    (tmp_path / "memory.events").write_text("oom_kill 4\n")
    monkeypatch.setattr(limits, "SYSTEM_ROOT", tmp_path)
    return tmp_path / "memory.events"


def killed_run(leak_mb):
    """Killed at batch 39. A leaking run is then at its limit."""

    def leak(cb):
        cb.kept.append(filled(leak_mb * 1024))
        if cb.train_iter == 39:
            os.kill(os.getpid(), signal.SIGKILL)

    def train():
        limit = int((tree_memory(os.getpid())["ram"] + 170) * MB) if leak_mb else None
        Run(Rows(1600), workers=0, callbacks=[EachBatch(leak)]).fit(limit=limit, stop_at=None)

    assert Child(train).wait() == -signal.SIGKILL


@pytest.mark.slow
def test_a_kill_for_memory_is_told_from_any_other(counter):
    killed_run(leak_mb=4)
    counter.write_text("oom_kill 5\n")
    assert "counted 1 out-of-memory kill" in str(postmortem("ram.csv"))
    killed_run(leak_mb=0)
    leaky, healthy = postmortem("ram.csv", run=0), postmortem("ram.csv")
    for words in ("ran out of memory", "counted 1 out-of-memory kill", "Likely cause: main-leak", "training batch 3"):
        assert words in str(leaky)
    assert "Memory was not the cause:" in str(healthy) and "counted no" in str(healthy) and not healthy.findings


def signalled_run(*names):
    """Sends itself the first signal at batch 5, and the next at batch 15."""
    signals = {batch: signal.Signals[name] for batch, name in zip((5, 15), names, strict=False)}
    send = EachBatch(lambda cb: cb.train_iter in signals and signal.raise_signal(signals[cb.train_iter]))
    Run(Rows(320), "safe", workers=0, callbacks=[send, PeriodicSaveCallback()]).fit()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"])
def test_the_signal_that_stopped_a_run_is_named(name):
    assert Child(signalled_run, name).wait() != 0
    assert f"stopped early by {name}. Memory did not end it" in str(postmortem("ram.csv"))


def test_a_signal_that_the_run_survived_is_not_blamed_for_a_later_kill():
    def train():
        signal.signal(signal.SIGTERM, lambda *_: None)
        signalled_run("SIGTERM", "SIGKILL")

    assert Child(train).wait() == -signal.SIGKILL
    assert "was killed, or crashed" in str(postmortem("ram.csv"))


def test_the_facts_write_what_the_release_wrote(monkeypatch):
    # Large page tables are a fact of their own, and earlier tests may have left this process with them.
    monkeypatch.setattr("fastai_memsafe.core.memory.sampling._LARGE_PAGE_TABLES", 2**50)
    Run(Rows(32), workers=0).fit()
    stored, written = (json.loads(pd.read_csv(path).facts[0]) for path in (SAMPLE, "ram.csv"))
    facts = Facts()
    facts.learn(stored | {"from_a_later_version": 1})
    assert json.dumps(facts.news_since({})) == json.dumps(stored)
    assert set(stored) - {"oom_counter", "oom_kills_before", "oom_kills"} <= set(written) <= set(stored)


def test_an_address_space_limit_is_reported():
    def allocate():
        size = psutil.Process().memory_info().vms + 500 * MB
        resource.setrlimit(resource.RLIMIT_AS, (size, size))
        with RAMMonitor(fname="ram.csv"):
            bytes(1000 * MB)

    assert Child(allocate).wait() == 1
    assert "An allocation failed" in str(postmortem("ram.csv")) and "RLIMIT_AS" in str(postmortem("ram.csv"))


@pytest.mark.parametrize(
    "message, words",
    [
        ('a "bad",\nlabel', "Memory was not the cause"),
        ("CUDA out of memory", "GPU memory ran out"),
        ("DataLoader worker (pid 7) is killed by signal: Bus error.", "/dev/shm was full"),
    ],
)
def test_an_exception_is_explained(message, words):
    with pytest.raises(RuntimeError), RAMMonitor(fname="ram.csv"):
        assert "still going" in str(postmortem("ram.csv"))
        raise RuntimeError(message)
    assert words in str(postmortem("ram.csv"))


def test_the_stored_format_still_opens():
    report = postmortem(SAMPLE, run=0)
    assert [finding.cause for finding in report.findings] == ["main-leak"] and "ran out of memory" in str(report)
    assert "counted 1 out-of-memory kill" in str(report) and "finished normally" in str(postmortem(SAMPLE))


@given(st.integers(0, SAMPLE.stat().st_size))
def test_a_log_torn_anywhere_can_be_appended_to_and_read(size):
    path, torn = Path("torn.csv"), SAMPLE.read_bytes()[:size]
    path.write_bytes(torn)
    log = LogWriter(path)
    log.write("start", {"total_mb": 123, "limit_mb": 1000})
    log.close()
    last = read_run(path, -1)
    assert path.read_bytes().startswith(torn) and list(last.history.rows["total_mb"]) == [123]
    if last.runs > 1:
        rows = read_run(path, 0).history.rows
        assert (rows == read_run(SAMPLE, 0).history.rows[: len(rows)]).all() and postmortem(path, 0)


def test_a_full_disk_does_not_end_the_run():
    def run():
        with pytest.warns(UserWarning, match="Lines are missing"), RAMMonitor(fname="ram.csv") as ram:
            size = Path("ram.csv").stat().st_size
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        return ram.peak_mb

    assert Child(run).result() > 0


def test_bad_logs_get_clear_errors():
    with pytest.raises(FileNotFoundError, match="no RAM log"):
        postmortem("missing.csv")
    with pytest.raises(IndexError, match="runs 0 to 1"):
        postmortem(SAMPLE, run=2)
    for text, words in [
        ("a,b\n", "not a RAM log"),
        ("", "no run"),
        (SAMPLE.read_text().replace("\n1,", "\n2,"), "Upgrade"),
    ]:
        Path("bad.csv").write_text(text)
        with pytest.raises(ValueError, match=words):
            postmortem("bad.csv")
