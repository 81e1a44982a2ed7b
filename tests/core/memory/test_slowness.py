"""Where the time goes. What is planted here outweighs all else many times, so a busy machine changes no verdict."""

import time
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch
from fastai.data.all import DataBlock, RegressionBlock, Transform, TransformBlock
from fastai.learner import Learner
from fastai.vision.all import TensorImage, aug_transforms
from torch.utils.data import DataLoader

from fastai_memsafe import (
    RAMMonitor,
    RAMTrackerCallback,
    SafeDataLoader,
    SharedFrame,
    diagnose,
    postmortem,
    safe_dataloaders,
)
from fastai_memsafe.core.memory import loader_facts, slowness


def compute(seconds):
    until = time.process_time() + seconds
    while time.process_time() < until: ...  # fmt: skip


def download(row):
    time.sleep(0.01)
    return torch.tensor([row["x"]])


def prepare(row):
    compute(0.02)
    return row["x"]


def x_of(row):
    return torch.tensor([row["x"]])


def loaders(get_x, rows=None, batch_tfms=None, item_tfms=None, **options):
    block = DataBlock(
        (TransformBlock, RegressionBlock),
        get_x=get_x,
        get_y=lambda row: [1.0],
        splitter=lambda rows: (list(range(32)), [32]),
        batch_tfms=batch_tfms,
        item_tfms=item_tfms,
    )
    return safe_dataloaders(block, table() if rows is None else rows, **{"bs": 8, "num_workers": 0, **options})


def table():
    return SharedFrame(pd.DataFrame({"x": pd.array(range(33), "float32")}))


@pytest.fixture
def clock(monkeypatch):
    """The loader's clock, which only the test moves."""
    now = [0.0]
    monkeypatch.setattr("fastai_memsafe.core.loader.engine.perf_counter", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def test_the_share_of_each_epoch_is_in_the_report_the_plot_and_the_log(clock):
    cost = [1 / 8]
    dls = loaders(lambda row: (clock(cost[0]), torch.tensor([row["x"]]))[1])

    def loss(output, target):
        clock(1)
        cost[0] = cost[0] if learn.training else 9 / 8
        return output.sum() * 0

    learn, ram = Learner(dls, torch.nn.Linear(1, 1), loss), RAMTrackerCallback()
    learn.fit(3, cbs=ram)
    report = ram.report()
    assert "last 3 epochs: 57%, 92%, 92%" in str(report) and [one.cause for one in report.findings] == ["data-wait"]
    assert "Waiting for data: 92%" in str(postmortem("ram.csv"))
    ax = ram.plot()
    (bars,) = (one for one in ax.collections if one.get_label() == "waiting for data")
    heights = [125 * bar[0][1] / ax.get_ylim()[1] for bar in bars.get_segments()]
    assert heights == pytest.approx([57, 92, 92], abs=1)
    plt.close(ax.figure)


def test_a_monitor_times_the_loader_that_feeds_its_steps(clock):
    train = SafeDataLoader(range(100), collate_fn=lambda rows: clock(1))
    valid = SafeDataLoader(range(2), collate_fn=lambda rows: clock(0))
    with RAMMonitor() as ram:
        for _ in range(2):
            for _ in train:
                clock(9)
                ram.step()
                list(valid)
    assert "last 2 epochs: 10%, 10%" in str(ram.report()) and not ram.report().findings
    with RAMMonitor() as ram:
        for _ in DataLoader(range(3)):
            ram.step()
    assert "Waiting" not in str(ram.report())


def diagnosed(dls, cores, monkeypatch):
    monkeypatch.setattr(loader_facts, "usable_cpus", lambda: cores)
    return [one for one in diagnose(dls, seconds=60).findings if one.cause != "long-validation"]


@pytest.mark.slow
def test_a_getter_that_waits_is_named_and_given_workers(monkeypatch):
    (finding,) = diagnosed(loaders(download), 2, monkeypatch)
    assert finding.cause == "slow-storage" and "`download` (test_slowness.py, line" in finding.evidence
    assert diagnosed(loaders(download, **eval(f"dict({finding.fix}\n)")), 2, monkeypatch) == []


@pytest.mark.slow
def test_a_getter_that_computes_gets_the_idle_cores_or_is_done_once(monkeypatch):
    slow = loaders(lambda row: torch.tensor([prepare(row)]))
    (finding,) = diagnosed(slow, 4, monkeypatch)
    assert (finding.cause, finding.fix[:13]) == ("few-workers", "num_workers=4") and "`compute`" in finding.evidence
    (finding,) = diagnosed(slow, 1, monkeypatch)
    exec(finding.fix, names := {"rows": table(), "prepare": prepare})
    cured = loaders(lambda row: torch.tensor([row["ready"]]), names["rows"])
    assert finding.cause == "slow-step" and diagnosed(cured, 1, monkeypatch) == []


def share_waited(dls, clock):
    """By the test's clock, with a second for each step of the model."""
    with RAMMonitor() as ram:
        for _ in dls.train:
            clock(1)
            ram.step()
    return int(str(ram.report()).partition("Waiting for data: ")[2].partition("%")[0])


@pytest.mark.slow
def test_the_share_falls_once_slow_files_are_packed(clock, monkeypatch):
    def read(path):
        time.sleep(0.005), clock(1)
        return torch.tensor([float(Path(path).read_text())])

    monkeypatch.setattr(slowness, "_MOST_WORKERS", 0)
    Path("files").mkdir()
    for number in range(33):
        Path(f"files/{number}").write_text("1")
    slow = loaders(read, sorted(Path("files").iterdir()))
    assert share_waited(slow, clock) > 85
    (finding,) = diagnosed(slow, 2, monkeypatch)
    exec(finding.fix, names := {"SharedFrame": SharedFrame, "folder": "files"})
    assert share_waited(loaders(lambda row: torch.tensor([float(row["data"])]), names["rows"]), clock) == 0


@pytest.mark.slow
def test_the_share_falls_once_a_batch_transform_is_left_to_the_workers(clock, monkeypatch):
    def sharpen(x: torch.Tensor):
        compute(0.005 * len(x)), clock(len(x))  # A worker moves only its own copy of the clock.
        return x

    slow = loaders(x_of, batch_tfms=Transform(sharpen), num_workers=1)
    assert share_waited(slow, clock) > 85
    (finding,) = diagnosed(slow, 4, monkeypatch)
    assert finding.cause == "slow-step" and finding.fix.startswith("item_tfms")
    assert share_waited(loaders(x_of, item_tfms=Transform(sharpen), num_workers=1), clock) == 0


@pytest.mark.slow
def test_fastais_batch_transforms_are_not_sent_to_the_items_which_they_fail_on(monkeypatch):
    picture = TensorImage(torch.rand(3, 8, 8))
    monkeypatch.setattr(slowness, "SLOW_BATCH", 0.001)
    (finding,) = diagnosed(loaders(lambda row: picture, batch_tfms=aug_transforms(size=256)), 4, monkeypatch)
    assert finding.cause == "slow-step" and finding.fix.startswith("batch_tfms")


@pytest.mark.slow
def test_a_loader_that_the_loop_did_not_wait_for_is_not_blamed(clock, monkeypatch):
    class Files:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            time.sleep(2 * slowness.SLOW_BATCH)
            clock(1)
            return len(Path(torch.__file__).read_bytes())

    dl, verdicts = SafeDataLoader(Files()), []
    for step in (20, 0.1):
        for _ in dl:
            clock(step)
        verdicts.append(diagnosed(dl, 2, monkeypatch))
    assert verdicts[0] == [] and "91% of its last pass" in verdicts[1][0].evidence
    assert "`Files.__getitem__`" in verdicts[1][0].evidence
