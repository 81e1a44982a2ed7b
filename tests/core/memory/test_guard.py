"""The guard heals before it stops, and counts what the kernel counts."""

import mmap
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from fastai.torch_core import set_seed
from processes import in_child
from torch.utils.data import get_worker_info

from benchmarks.support import planted
from benchmarks.support.measure import tree_memory
from benchmarks.support.planted import KB, EachBatch, Rows, Run, filled
from fastai_memsafe import RAMLimitError, RAMMonitor, RAMTrackerCallback, SafeDL, postmortem
from fastai_memsafe.core.system import limits, probes
from fastai_memsafe.core.system.arguments import MB
from fastai_memsafe.core.workers.relief import most_workers

pytestmark = pytest.mark.usefixtures("frozen_heap")


def limit_with_room(megabytes):
    """Workers raise the level by taking a share of the pages that pytest holds, so it is found with workers."""
    read = EachBatch(lambda cb: cb.kept.append(tree_memory(os.getpid())["ram"]))
    Run(Rows(96), "safe", callbacks=[read]).fit(fname=None)
    return int((max(read.kept) + megabytes) * MB)


def train(run, limit=None):
    set_seed(0)
    learn, ram = run.learner(), RAMTrackerCallback(limit)
    with learn.no_bar(), learn.no_logging(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        learn.fit(run.epochs, cbs=ram)
    said = [(str(warning.message), warning.filename) for warning in caught if warning.category is RuntimeWarning]
    return learn.model[0].weight.tolist(), ram, said


def cgroup(monkeypatch, **files):
    """A folder shaped as a cgroup, which the package reads in place of the machine's."""
    Path("proc/self").mkdir(parents=True)
    Path("proc/self/cgroup").write_text("0::/\n")
    Path("proc/self/mountinfo").write_text("1 1 0:1 / / rw - cgroup2 cgroup2 rw\n")
    for name, number in files.items():
        Path(f"memory.{name}").write_text(str(number))
    monkeypatch.setattr(limits, "SYSTEM_ROOT", Path.cwd())


def fit_with_leaking_workers():
    limit = limit_with_room(200)
    sound = train(Run(Rows(400), "safe", bs=8, epochs=2))[0]
    cgroup(pytest.MonkeyPatch(), max=limit)
    weights, ram, said = train(planted.worker_leak(KB, 400, loader="safe", bs=8, epochs=2))
    assert weights == sound and ram.peak_mb < limit / MB, (ram.peak_mb, limit / MB)
    ((message, filename),), report = said, ram.report()
    assert "workers are replaced" in message and filename == __file__
    assert report.findings[0].cause == "worker-leak" and "the guard replaced" in str(report)


@pytest.mark.slow
def test_leaking_workers_are_replaced_and_the_weights_are_the_same():
    # In a fork of pytest, the run's share of pytest's own pages would change with each worker that comes or goes.
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        [sys.executable, "-c", "import test_guard; test_guard.fit_with_leaking_workers()"], env=env, check=True
    )
    assert "finished normally" in str(postmortem("ram.csv"))


@pytest.mark.slow
def test_workers_that_do_not_fit_become_fewer_for_the_rest_of_the_fit():
    def fits():
        counts = []
        count = EachBatch(lambda cb: counts.append(len(psutil.Process().children())))
        hungry = Rows(
            480, lambda rows, index: get_worker_info() and not rows.kept and rows.kept.append(filled(80 * KB))
        )
        sound = train(Run(Rows(480), "safe", epochs=2))[0]
        run = Run(hungry, "safe", epochs=2, callbacks=[count])
        weights, ram, said = train(run, limit_with_room(130))
        assert weights == sound and most_workers(8) == 8
        return counts, said, str(ram.report())

    counts, said, report = in_child(fits)
    assert max(counts[30:]) == 1 and "number of workers to 1" in report
    assert sum("fewer loader workers" in message for message, _ in said) == 1


@pytest.mark.slow
def test_a_leak_in_the_training_process_is_still_stopped_and_blamed():
    def fit():
        limit = limit_with_room(200)
        with pytest.raises(RAMLimitError) as raised:
            train(planted.main_leak(lambda cb: filled(4 * KB), loader="safe"), limit)
        return raised.value.report

    assert [finding.cause for finding in in_child(fit).findings] == ["main-leak"]


@pytest.mark.slow
def test_a_healthy_fit_with_room_is_left_alone():
    def fit():
        _, ram, said = train(Run(Rows(800), "safe"), limit_with_room(80))
        return str(ram.report()), said

    report, said = in_child(fit)
    assert not said and "guard" not in report


@pytest.mark.slow
def test_a_plain_loop_is_healed_too():
    def loop():
        leaking = Rows(400, lambda rows, index: rows.kept.append(filled(KB)))
        with pytest.warns(RuntimeWarning, match="replaced"), RAMMonitor(limit_with_room(200), stop_at=0.95) as ram:
            return torch.cat([(x[:, 0], ram.step())[0] for x, _ in SafeDL(leaking, bs=8, num_workers=2)]).tolist()

    assert in_child(loop) == [index % 7 for index in range(400)]


def test_page_tables_count_towards_the_limit():
    def loop():
        with RAMMonitor(int((tree_memory(os.getpid())["ram"] + 40) * MB), "ram.csv", stop_at=1) as ram:
            ram.step()
            # Each read maps the kernel's one page of zeros, and takes a new page of the table for it.
            sparse = mmap.mmap(-1, 2**35, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
            sparse.madvise(mmap.MADV_NOHUGEPAGE)
            assert not any(sparse[:: 2 * MB])
            with pytest.raises(RAMLimitError) as raised:
                ram.step()
        return str(raised.value), ram.peak_mb - ram.history.total_mb[0]

    message, grown = in_child(loop)
    assert re.search(r"with 6\d\.\d MB of page tables", message) and "Page tables took" in message and grown < 10


@pytest.mark.parametrize("source", ["cgroup", "machine"])
def test_where_every_page_looks_private_the_usage_decides(source, monkeypatch):
    def use(megabytes):
        machine = SimpleNamespace(total=9000 * MB, available=(9000 - (megabytes if source == "machine" else 0)) * MB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
        Path("memory.current").write_text(str(megabytes * MB if source == "cgroup" else 0))

    def read():
        monkeypatch.setattr(psutil.Process, "memory_full_info", lambda p: SimpleNamespace(uss=p.memory_info().rss))
        use(2000)
        probe = probes.Probe(os.getpid())
        alone = probe.read()
        batches = iter(SafeDL(range(100), bs=2, num_workers=2))
        next(batches)
        use(2030)
        return alone, probe.read(), probe.label

    cgroup(monkeypatch)
    alone, with_workers, label = in_child(read)
    assert with_workers.children == 2 and (with_workers.total - alone.total) / MB == pytest.approx(30)
    assert "every page private" in label
