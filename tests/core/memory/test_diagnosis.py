import multiprocessing
import os
import random
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from fastai.data.core import DataLoaders, TfmdDL
from processes import in_child
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.support import planted
from benchmarks.support.planted import RUNS, EachBatch, Rows, Run
from fastai_memsafe import SafeDL, diagnose
from fastai_memsafe.core.memory import diagnose as diagnosis
from fastai_memsafe.core.memory import loader_facts

pytestmark = pytest.mark.usefixtures("frozen_heap")


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(loader_facts, "usable_cpus", lambda: 2)
    monkeypatch.setattr(planted, "usable_cpus", lambda: 2)


def examine(name, tool):
    run = RUNS[name][2]()
    return diagnose(run.loaders(), seconds=120) if tool == "diagnose" else run.fit().report()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, tool, words",
    [
        ("object column, 1 worker", "diagnose", "dls.train.dataset.df['drawing']"),
        ("list of 100k strings", "report", "dls.train.dataset.texts"),
        ("Subset of 2M indices", "diagnose", "dataset.indices"),
        ("fastai shuffle of 500k", "report", "500,000"),
        ("SafeDL workers keep 50 KB", "diagnose", "a batch"),
        ("workers leak in 3 epochs", "report", "a batch"),
        ("callback keeps graphs", "report", "`each_batch.kept` has gained 150 tensors"),
        ("16 MB batches", "diagnose", "5 batches of 16.0 MB"),
        ("workers leave files open", "diagnose", "1,024"),
        ("main leaves files open", "report", "512"),
        ("one worker too many", "diagnose", "3 workers share 2"),
    ],
)
def test_a_planted_fault_is_named(name, tool, words):
    (finding,) = in_child(examine, name, tool).findings
    assert finding.cause == RUNS[name][0] and words in finding.evidence and finding.fix


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, tool",
    [
        ("plain SafeDL, 2 epochs", "report"),
        ("a list that is never read", "diagnose"),
        ("workers fill a bounded cache", "diagnose"),
        ("one step in the main process", "report"),
    ],
)
def test_a_healthy_run_has_no_finding(name, tool):
    assert in_child(examine, name, tool).findings == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, tool",
    [
        ("workers leak in 3 epochs", "report"),
        ("workers leak in 3 epochs", "diagnose"),
        ("callback keeps 150 KB", "report"),
    ],
)
def test_freed_memory_does_not_hide_a_leak(name, tool):
    def after_freeing_100_mb():
        pins = [b"x" * 100_000 + bytes(n % 2) for n in range(1000)][::20]  # These keep glibc from giving it back.
        return examine(name, tool), len(pins)

    (finding,) = in_child(after_freeing_100_mb)[0].findings
    assert finding.cause == RUNS[name][0]


@pytest.mark.slow
def test_a_running_sum_of_losses_is_named():
    def add(cb):
        cb.total = vars(cb).get("total", 0) + cb.model(cb.x).mean()

    report = in_child(lambda: Run(Rows(2400), workers=0, hidden=8192, callbacks=[EachBatch(add)]).fit().report())
    assert "`each_batch.total` keeps an autograd graph" in report.findings[0].evidence


@pytest.mark.slow
def test_a_leak_is_projected_to_the_end_of_the_epoch(monkeypatch):
    monkeypatch.setattr(diagnosis, "GB", 2**26)  # Ends the trial at 128 MB
    report = diagnose(planted.worker_leak(100, n=10**9, loader="safe").loaders().train, seconds=120)
    assert "stopped early" in str(report) and "over the limit" in str(report)
    projected = float(str(report).partition("projected to be ")[2].split(" GB")[0])
    assert projected == pytest.approx(100 * 10**9 / 2**20, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fastai", "torch", "safe"])
def test_the_loader_and_the_generators_are_untouched(kind):
    def epochs(look):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        loader = Run(Rows(64), kind).loaders().train
        first = [x.tolist() for x, _ in loader]
        look(loader)
        return first, [x.tolist() for x, _ in loader], random.random(), np.random.rand(), torch.rand(1).item()

    assert epochs(lambda loader: diagnose(loader, seconds=60)) == epochs(len)


@pytest.mark.slow
def test_persistent_workers_and_an_open_file_are_untouched():
    class Lines(IterableDataset):
        def __iter__(self):
            return map(int, file)

    loader = DataLoader(range(8), 4, num_workers=1, persistent_workers=True)
    before = [batch.tolist() for batch in loader]
    assert "a whole epoch" in str(diagnose(loader, seconds=60)) and [batch.tolist() for batch in loader] == before
    Path("lines").write_text("7\n" * 100)
    with open("lines") as file:
        assert "no length" in str(diagnose(DataLoader(Lines(), 2), seconds=60)) and len(file.readlines()) == 100


@pytest.mark.slow
def test_a_stuck_loader_is_given_up_and_leaves_no_process():
    def stuck():
        loader = DataLoader(
            Rows(64, lambda rows, i: (Path(f"{os.getpid()}.pid").touch(), time.sleep(600))), num_workers=1
        )
        return diagnose(loader, seconds=0.5), psutil.Process().children(recursive=True)

    report, children = in_child(stuck)
    assert "still waiting" in str(report) and "too few batches" in str(report) and not children
    workers = [psutil.Process(int(path.stem)) for path in Path().glob("*.pid") if psutil.pid_exists(int(path.stem))]
    assert all(worker.status() == "zombie" for worker in psutil.wait_procs(workers, 2)[1])


@pytest.mark.parametrize("fault, words", [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(3), "exit code 3")])
def test_a_failing_loader_is_an_error_not_a_clean_report(fault, words):
    with pytest.raises(RuntimeError, match=words):
        diagnose(DataLoader(Rows(64, lambda rows, index: fault())), seconds=60)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="not list"):
        diagnose([1, 2])
    learn = planted.Run(planted.Rows(32)).learner()
    learn.dl = learn.dls.valid  # As after a prediction
    with pytest.raises(TypeError, match=r"Pass `learn\.dls`"):
        diagnose(learn)
    with pytest.raises(ValueError, match="seconds"):
        diagnose(DataLoader(range(4)), seconds=0)


@pytest.mark.slow
def test_copies_are_projected_from_the_start_of_a_long_epoch():
    def start_of_epoch():
        loader = planted.copied_list(400_000, loader="torch").loaders().train
        inspected = loader_facts.LoaderFacts("dl", loader, samples=20_000)
        inspected.batches = 15
        trial = diagnosis.try_loader(
            DataLoader(loader.dataset, 16, sampler=range(240), num_workers=2), inspected, 120, 2**30
        )
        inspected.batches = len(loader)
        return diagnosis._projected_copies(trial, inspected)

    (held,) = in_child(start_of_epoch)
    assert held["share"] < 0.15 and 0.25 < held["final_share"] < 0.6  # Each of two workers reads half


@pytest.mark.slow
def test_other_start_methods_are_tried_by_forking_and_count_whole_copies(method="forkserver"):
    def reports():
        multiprocessing.set_start_method(method, force=True)
        # The lambdas cannot be pickled, so workers that were not forked would fail.
        runs = [planted.unread_list(loader=kind) for kind in ("fastai", "safe")]
        loaders = [run.loaders().train for run in [*runs, planted.worker_leak(50, 800, loader="torch")]]
        found = [diagnose(loader, seconds=120) for loader in loaders]
        return found, multiprocessing.get_start_method()

    (stock, safe, leaking), still = in_child(reports)
    assert f"each worker that {method} starts is sent a whole copy" in stock.findings[0].evidence
    assert safe.findings == [] and [finding.cause for finding in leaking.findings] == ["worker-leak"]
    assert still == method and "a whole epoch" in str(leaking)


@pytest.mark.slow
def test_a_loaders_own_context_counts_and_the_default_is_left_open():
    def look():
        multiprocessing.set_start_method(None, force=True)
        diagnose(DataLoader(range(8), num_workers=1), seconds=60)
        report = diagnose(DataLoader(range(8), num_workers=1, multiprocessing_context="forkserver"), seconds=60)
        return str(report), multiprocessing.get_start_method(allow_none=True)

    report, default = in_child(look)
    assert "Started by forkserver" in report and default is None


@pytest.mark.parametrize("valid_rows, causes", [(2000, ["long-validation"]), (300, [])])
def test_validation_that_dwarfs_a_short_epoch_is_reported(valid_rows, causes):
    train = SafeDL(Rows(10_000), bs=20, shuffle=True, epoch_size=100, num_workers=0)
    findings = diagnose(DataLoaders(train, SafeDL(Rows(valid_rows), bs=100, num_workers=0)), seconds=120).findings
    assert [finding.cause for finding in findings] == causes
    assert all("about 100 rows, and then validates on about 2,000" in finding.evidence for finding in findings)


def test_an_index_list_is_judged_by_what_the_loader_does_not_by_where_its_class_lives():
    class Inherits(TfmdDL):
        pass

    class Draws(TfmdDL):
        def get_idxs(self):
            return range(64)

    class Shuffles(torch.utils.data.RandomSampler):
        pass

    rows = Rows(1000)
    loaders = Inherits(rows, num_workers=0), Draws(rows, num_workers=0), DataLoader(rows, sampler=Shuffles(rows))
    assert [len(loader_facts.LoaderFacts("dl", loader).facts.index_lists) for loader in loaders] == [1, 0, 1]
