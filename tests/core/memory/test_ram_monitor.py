import mmap
import multiprocessing
import os
import sys
import threading
import time
import warnings
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from processes import Child, in_child, wait_until
from torch.utils.data import DataLoader

from benchmarks.support.measure import tree_memory
from benchmarks.support.planted import Rows, filled
from fastai_memsafe import RAMLimitError, RAMMonitor, postmortem
from fastai_memsafe.core.memory.causes import find_causes, main_growth
from fastai_memsafe.core.memory.facts import Facts
from fastai_memsafe.core.memory.history import History, steady_growth
from fastai_memsafe.core.memory.monitor import guarded_by
from fastai_memsafe.core.memory.report import Finding, Report
from fastai_memsafe.core.system import gpu, probes
from fastai_memsafe.core.system.arguments import MB
from fastai_memsafe.core.system.heap import trim_heap
from fastai_memsafe.core.system.ranks import Ranks

pytestmark = pytest.mark.usefixtures("frozen_heap")


@pytest.mark.slow
def test_the_probe_agrees_with_an_independent_reading_and_leaves_mapped_files_out():
    def read():
        Path("store").write_bytes(bytes(64 * MB))
        with open("store", "rb") as file:
            store = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
        store.sum()
        dataset = Rows(400, lambda rows, index: rows.kept.append(filled(200)))
        loader = DataLoader(dataset, 20, num_workers=2, persistent_workers=True)
        probe = probes.probe_for(os.getpid())
        list(loader)
        probe.calibrate()
        exact, outside = probe.read(), tree_memory(os.getpid())["ram"]
        list(loader)
        return exact, outside, probe.read(), tree_memory(os.getpid())["ram"]

    exact, outside, followed, later = in_child(read)
    assert exact.total / MB == pytest.approx(outside, rel=0.05) and exact.mapped >= 64 * MB
    assert (followed.total - exact.total) / MB == pytest.approx(later - outside, abs=15) and later - outside > 60


@pytest.mark.slow
def test_a_plain_loop_is_sampled_while_stuck_and_its_leak_is_named():
    def loop():
        kept = []
        with warnings.catch_warnings(), RAMMonitor(fname="logs/ram.csv") as ram:
            warnings.simplefilter("ignore")
            started = time.monotonic()
            while len(ram.history) < 25:  # Nothing here tells the monitor to sample
                while len(kept) < min(400, 40 * (time.monotonic() - started)):
                    kept.append(filled(1024))
                time.sleep(0.01)
        assert "memsafe-ram" not in [thread.name for thread in threading.enumerate()]
        # The GPU's thread is told to stop but not waited for, since nvidia-smi may hang.
        wait_until(lambda: "memsafe-gpu" not in [thread.name for thread in threading.enumerate()])
        return ram.report(), ram.peak_mb, ram.history

    report, peak, history = in_child(loop)
    assert [finding.cause for finding in report.findings] == ["main-leak"] and "`kept`" in report.findings[0].evidence
    assert peak == history.total_mb.max() and np.allclose(history.total_mb, history.main_mb + history.workers_mb)
    assert list(pd.read_csv("logs/ram.csv").event.iloc[[0, -1]]) == ["start", "end"]


def test_without_smaps_rollup_the_figure_is_labelled(monkeypatch):
    monkeypatch.setattr(probes, "has_pss", lambda: False)
    with RAMMonitor() as ram:
        block = filled(50 * 1024)
    assert ram.peak_mb - ram.history.total_mb[0] > 0.8 * block.nbytes / MB and "approximate" in str(ram.report())


def test_gpu_memory_comes_from_nvidia_smi(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    apps = f"GPU-a, {os.getpid()}, 700\\nGPU-a, 1, 300\\nGPU-b, 2, [N/A]\\n"
    program.write_text(
        f'#!/bin/sh\ncase $1 in *apps*) printf "{apps}";; *) printf "GPU-a, 1000\\nGPU-b, 50\\n";; esac\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with RAMMonitor() as ram:
        wait_until(lambda: ram.history.gpu_mb.any())
    assert "GPU: 700.0 MB ours, 300.0 MB held by others" in str(ram.report())
    program.write_text("#!/bin/sh\necho driver mismatch, 1; exit 1\n")
    assert gpu.gpu_memory() == (0, 0)


@pytest.mark.parametrize("is_started, expected", [(False, 0), (True, 5 * MB)])
def test_cuda_is_only_asked_once_it_is_started(monkeypatch, is_started, expected):
    cuda = SimpleNamespace(is_initialized=lambda: is_started, device_count=lambda: 1)
    cuda.memory_reserved, cuda.get_device_properties = lambda _: 5 * MB, lambda _: SimpleNamespace(uuid="a")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    assert gpu.gpu_memory() == (expected, 0)


def test_a_long_history_is_bounded_and_keeps_its_peak_and_its_spread():
    history = History()
    for second in range(60_000):
        history.append({"seconds": second, "total_mb": 900 if second == 777 else 500 + second % 7})
    assert history.rows.nbytes < MB and history.rows["total_mb"].max() == 900
    assert history.rows["seconds"][0] == 0 and 0 < np.diff(history.rows["seconds"]).max() < 600


@given(st.integers(0, 2**16), st.integers(30, 600), st.floats(0.01, 0.99), st.floats(30, 5000))
def test_only_a_leak_is_steady_growth(seed, n, where, size):
    x, noise = np.arange(float(n)), np.random.default_rng(seed).normal(0, 0.5, n)
    assert steady_growth(x, size * x / n + noise, 12).rate == pytest.approx(size / n, rel=0.15)
    assert not steady_growth(x, size * (x > where * n) + noise, 12)
    assert not steady_growth(x, size * np.minimum(1, x / (0.6 * where * n)) + noise, 12)


@pytest.mark.parametrize("per_batch_mb, free_share", [(1 / 1024, 0), (0.01, 1)])
def test_the_recorder_and_freed_memory_are_no_leak(per_batch_mb, free_share):
    history = History()
    for step in range(0, 500_000, 1000):
        grown = per_batch_mb * step
        history.append({"step": step, "train_step": step, "main_mb": 500 + grown, "free_heap_mb": free_share * grown})
    assert not find_causes(history.rows, Facts(has_recorder=True))


def test_the_html_is_escaped():
    html = Report("<i>", ["<script>"], [Finding("<u>", "`df['<img>']`", "a < b")])._repr_html_()
    assert not any(tag in html for tag in ("<i>", "<script>", "<u>", "<img>", "a < b"))


@pytest.mark.parametrize(
    "options", [{"limit": "lots"}, {"limit": 12}, {"limit": -1}, {"fname": ""}, {"fname": 3}, {"stop_at": 95}]
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        RAMMonitor(**options)


def test_a_file_that_is_not_a_log_is_left_alone():
    Path("ram.csv").write_text("my,own\n1,2\n")
    with pytest.raises(ValueError, match="not a RAM log"), RAMMonitor(fname="ram.csv"):
        pass
    assert Path("ram.csv").read_text() == "my,own\n1,2\n"


def test_the_monitor_keeps_none_of_the_callers_objects_alive():
    block = np.ones(10)
    alive = weakref.ref(block)
    with RAMMonitor():
        del block
        assert alive() is None


def test_two_exact_readings_in_a_row_do_not_hide_later_copies():
    def guessed_mb():
        blocks = [np.ones(40 * MB, np.uint8) for _ in range(2)]
        ours, theirs = multiprocessing.Pipe()

        def copy_on_request():
            while (number := theirs.recv()) is not None:
                theirs.send(blocks[number][::4096].fill(2))

        worker = multiprocessing.get_context("fork").Process(target=copy_on_request, daemon=True)
        worker.start()
        probe = probes.PssProbe(os.getpid())
        probe.read(), probe.calibrate()
        ours.send(0), ours.recv()
        probe.calibrate()
        with mmap.mmap(-1, MB // 2) as scratch:  # A few faults that are no copies
            np.frombuffer(scratch, np.uint8).fill(1)
        probe.calibrate()
        ours.send(1), ours.recv()
        unseen = probe.read().unseen
        ours.send(None), worker.join()
        return unseen / MB

    assert in_child(guessed_mb) > 20


def test_memory_that_was_given_back_is_not_reported_as_held():
    def held_mb():
        probe = probes.probe_for(os.getpid())
        probe.read()
        pins = [b"x" * (50_000 + n % 2) for n in range(5000)][::-50]
        assert probe.read().main > 200 * MB
        trim_heap()
        return probe.read().free_heap / MB, len(pins)

    assert in_child(held_mb)[0] < 5


def test_a_callers_locals_are_neither_emptied_nor_added_to():
    def train(lr=0.1):
        config = locals()
        with RAMMonitor() as ram:
            ram.report()
        return config

    def train_with_helper(lr=0.1):
        config = (lambda: sys._getframe(1).f_locals)()
        with RAMMonitor():
            return config["lr"]

    assert train() == {"lr": 0.1} and train_with_helper() == 0.1


def test_step_gives_rates_for_each_batch_and_raises_before_the_limit():
    def leak(kept, ram):
        for _ in range(200):
            kept.append(filled(2048))
            ram.step()

    def loop():
        kept, limit = [], tree_memory(os.getpid())["ram"] + 200
        ram = RAMMonitor(int(limit * MB), "ram.csv", stop_at=0.95)
        with pytest.warns(RuntimeWarning, match="reaches the limit") as caught, ram:
            with pytest.raises(RAMLimitError) as raised:
                leak(kept, ram)
            with pytest.raises(RAMLimitError):  # Catching it does not switch the guard off
                ram.step()
            assert ram.history.step.max() == len(kept) + 1 and 0.9 * limit < ram.peak_mb < limit
            kept.clear()
            trim_heap()
            ram.step()
        return raised.value.report.findings[0], caught[0].filename

    finding, filename = in_child(loop)
    assert "2.0 MB a batch" in finding.evidence and "`kept`" in finding.evidence and filename == __file__
    assert "finished normally" in str(postmortem("ram.csv"))


def test_step_needs_the_block():
    with pytest.raises(RuntimeError, match="not running"):
        RAMMonitor().step()
    with RAMMonitor("2MB") as ram:
        ram.step()


def test_stop_at_also_stops_a_block_without_steps():
    with pytest.raises(RAMLimitError, match=r"stop_at=0\.9") as raised, RAMMonitor("2MB", "ram.csv", stop_at=0.9):
        wait_until(lambda: False, timeout=20)
    assert type(raised.value) is RAMLimitError and "RAM report" in str(raised.value.report)
    assert "The guard ended" in str(postmortem("ram.csv"))


def test_a_checkpointer_is_not_interrupted_before_it_can_save():
    ram = RAMMonitor("2MB", stop_at=0.9)
    with guarded_by(ram, Ranks()) as tracker, ram:
        wait_until(lambda: len(ram.history) > 3)
        assert isinstance(tracker.step(), RAMLimitError)


def test_a_guarded_monitor_gives_every_rank_the_error_instead_of_raising(tmp_path):
    def loop(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=rank, world_size=2)
        ram = RAMMonitor("2MB" if rank else None, "ram.csv", stop_at=0.95)
        with guarded_by(ram, Ranks(together=True)) as tracker, ram:
            ram.step()
            return str(tracker.step()), ram.history.step.max()

    first, second = (child.result() for child in [Child(loop, 0), Child(loop, 1)])
    assert first[0] == second[0] and "on rank 1" in first[0] and second[1] == 1
    assert all("The guard ended" in str(postmortem(name)) for name in ("ram.csv", "ram.rank1.csv"))


def test_a_late_reading_of_freed_memory_does_not_hide_a_leak():
    history = History()
    for step in [*range(21), 22, 24, 26, 28, 30, 33, 36, 39, 42, 46, 50, 55, 60, 66, 72, 79, 81, 81, 81]:
        freed = {46: 7, 50: 7, 81: 7}.get(step, 0)
        history.append({"step": step, "train_step": step, "main_mb": 320 + 0.6 * step, "free_heap_mb": freed})
    assert main_growth(history.rows, Facts()).rate == pytest.approx(0.6)
