"""Is the right cause named, is the RAM figure right, and what does tracking cost?"""

from __future__ import annotations

import mmap
import multiprocessing
import os
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.support import planted
from benchmarks.support.measure import interleaved, mark, median_ratio, report, tree_memory, watch, workspace
from benchmarks.support.planted import RUNS, EachBatch, Rows, Run
from fastai_memsafe import RAMTrackerCallback, diagnose


def _in_fork(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def causes_found(name: str, tool: str, folder: Path) -> list[str]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    cause, _, make = RUNS[name]
    run = make()
    if cause != "oversubscribed":
        run.workers = min(run.workers, planted.usable_cpus())
    result = diagnose(run.loaders().train, seconds=2) if tool == "diagnose" else run.fit(folder).report()
    return [finding.cause for finding in result.findings]


def confusion(folder: Path, quick: bool) -> None:
    """A planted run counts as right if its cause is the only finding, and a healthy one if there is none."""
    for tool in ("report", "diagnose"):
        table: dict[str | None, Counter[str]] = {}
        for name, (cause, tools, _) in list(RUNS.items())[:: 4 if quick else 1]:
            if tools in (tool, "both"):
                found = " + ".join(_in_fork(causes_found, name, tool, folder)) or "nothing"
                table.setdefault(cause, Counter())[found] += 1
                if found != (cause or "nothing"):
                    report(f"{tool}: wrong on {name!r}", found)
        for cause, counts in table.items():
            report(f"{tool}: {cause or 'healthy'} runs named as", ", ".join(f"{n} {c}" for c, n in counts.items()))
        healthy = table.pop(None)
        right, runs = sum(counts[cause] for cause, counts in table.items()), sum(c.total() for c in table.values())
        report(f"{tool}: planted runs named rightly", f"{right} of {runs}", "90%", right >= 0.9 * runs)
        false = healthy.total() - healthy["nothing"]
        report(f"{tool}: healthy runs with a finding", f"{false} of {healthy.total()}", "none", not false)


def tracked_runs(folder: str, quick: bool) -> None:
    """Runs in a new interpreter, which `watch` reads from outside."""
    torch.set_num_threads(1)
    mark("start")
    makers = {
        "no fault": lambda: Run(Rows(2400)),
        "copy-on-write": lambda: planted.copied_list(400_000),
        "worker leak": lambda: planted.worker_leak(150, loader="torch"),
        "main leak": lambda: planted.main_leak(lambda cb: planted.filled(2048)),
    }
    for name, make in list(makers.items())[: 2 if quick else None]:
        run, started = planted.paced(make(), 0.02), time.time()
        # A leak peaks as its workers end, which readings from outside are too sparse to catch. So read there too.
        run.callbacks.append(
            EachBatch(lambda cb: cb.iter >= cb.n_iter - 8 and cb.kept.append(tree_memory(os.getpid())))
        )
        peak = run.fit(folder).peak_mb
        mark(name, peak=peak, started=started, at_end=max(reading["ram"] for reading in run.callbacks[-1].kept))


def accuracy(folder: Path, quick: bool) -> None:
    marks, readings = watch("benchmarks.memory.diagnosis", "tracked_runs", str(folder), quick, every=0.02)
    for name, run in list(marks.items())[1:]:
        outside = max(r["ram"] for r in [*readings, run] if run["started"] <= r["time"] <= run["time"])
        outside = max(outside, run["at_end"])
        error = run["peak"] / outside - 1
        result = f"{run['peak']:.0f} MB against {outside:.0f} MB, {error:+.1%}"
        report(f"Peak RAM against an independent reading: {name}", result, "within 5%", abs(error) <= 0.05)


def _mapped_store(path: Path, gigabytes: float) -> np.ndarray:
    """A file that is wholly resident in this process, which is what makes `smaps_rollup` slow."""
    with open(path, "w+b") as file:
        for _ in range(int(gigabytes * 64)):
            file.write(bytes(2**24))
        file.flush()
        os.fsync(file.fileno())
        store = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    store[:: mmap.PAGESIZE].sum()
    return store


def _fill_batch_to_5_ms() -> EachBatch:
    """A fixed amount of arithmetic, which with fastai's own loop makes a batch of about 5 ms."""
    matrix = torch.ones(128, 128)
    once = min(interleaved({"product": lambda: [matrix @ matrix for _ in range(50)]})["product"]) / 50
    repeats = int(0.003 / once)
    return EachBatch(lambda cb: [matrix @ matrix for _ in range(repeats)])


def overhead(folder: Path, quick: bool) -> None:
    torch.set_num_threads(1)
    gigabytes, batches = (0.25, 200) if quick else (3, 800)
    store = _mapped_store(folder / "store", gigabytes)
    rows = Rows(16 * batches, lambda rows, index: store[index * 2_654_435_761 % len(store)])
    learn = Run(rows, "torch", callbacks=[_fill_batch_to_5_ms()]).learner(folder)
    own_seconds = []

    def tracked() -> None:
        """Also adds up the CPU time of the callback, and of every other thread: only the tracker has any at work."""
        ram, spent = RAMTrackerCallback(), [0.0]
        for name in ("start", "begin_epoch", "after_batch", "end_epoch", "finish"):
            setattr(ram._tracker, name, _timed(getattr(ram._tracker, name), spent))
        threads = time.process_time() - time.thread_time()
        learn.fit(1, cbs=ram)
        own_seconds.append(spent[0] + time.process_time() - time.thread_time() - threads)

    def untracked() -> None:
        threads = time.process_time() - time.thread_time()
        learn.fit(1)
        own_seconds.append(threads + time.thread_time() - time.process_time())  # torch's feeder threads, taken off

    with learn.no_bar(), learn.no_logging():
        seconds = interleaved({"tracked": tracked, "untracked": untracked}, rounds=1 if quick else 3)
    case = f"{1000 * statistics.median(seconds['untracked']) / batches:.1f} ms batches, {gigabytes} GB mapped"
    extra = median_ratio(seconds["tracked"], seconds["untracked"]) - 1
    ratios = [a / b - 1 for a, b in zip(seconds["tracked"], seconds["untracked"], strict=True)]
    result = f"{extra:+.1%} (rounds from {min(ratios):+.1%} to {max(ratios):+.1%})"
    report(f"Longer fit with tracking: {case}", result, "under 2%", extra < 0.02)
    share = sum(own_seconds[2:]) / sum(seconds["tracked"])
    report(f"CPU time in the tracker, as a share of the fit: {case}", f"{share:.1%}", "under 2%", share < 0.02)


def _timed(function: Callable[..., Any], spent: list[float]) -> Callable[..., Any]:
    def timed(*args: Any) -> Any:
        started = time.thread_time()
        result = function(*args)
        spent[0] += time.thread_time() - started
        return result

    return timed


def main(quick: bool = False) -> None:
    with workspace(0.5 if quick else 3) as folder:
        confusion(folder, quick)
        accuracy(folder, quick)
        overhead(folder, quick)


if __name__ == "__main__":
    main()
