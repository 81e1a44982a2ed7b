"""What people have to read: an error in their getter, and the progress of long work."""

import json
import traceback

import pandas as pd
import pytest
import torch
from fastai.data.all import DataBlock, RegressionBlock, TransformBlock
from fastai.learner import Learner
from processes import wait_until

from fastai_memsafe import PeriodicSaveCallback, RAMTrackerCallback, SharedFrame, WorkerError, safe_dataloaders
from fastai_memsafe.core.system import progress


def parse(text):
    return json.loads(text)


def get_x(row):
    return torch.tensor([float(parse(row["x"]))])


def loaders(bad_row, workers=0):
    rows = pd.DataFrame({"x": ["oops" if row == bad_row else "1" for row in range(20)]})
    halves = lambda rows: (list(range(16)), [16])  # noqa: E731
    block = DataBlock((TransformBlock, RegressionBlock), get_x=get_x, get_y=lambda row: [1.0], splitter=halves)
    return safe_dataloaders(block, rows, bs=4, num_workers=workers)


def frames_in(error):
    text = "".join(traceback.format_exception(error))
    return text, [line.rpartition(" ")[2] for line in text.splitlines() if line.startswith("  File ")]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_a_getter_shows_its_frames_and_few_others(workers):
    learn = Learner(loaders(7, workers), torch.nn.Linear(1, 1), torch.nn.MSELoss())
    with pytest.raises(WorkerError, match=r"(?s)Item 7.*in get_x.*in parse") as raised:
        learn.fit(1, cbs=[RAMTrackerCallback(), PeriodicSaveCallback()])
    text, frames = frames_in(raised.value)
    assert isinstance(raised.value.__cause__, json.JSONDecodeError)
    assert len([name for name in frames if name not in ("get_x", "parse")]) <= 9, text


def test_so_does_one_as_the_loaders_are_made():
    with pytest.raises(json.JSONDecodeError) as raised:
        loaders(0)
    text, frames = frames_in(raised.value)
    assert "get_x" in frames and len([name for name in frames if name not in ("get_x", "parse")]) <= 6, text


def test_an_hour_of_work_is_a_few_plain_lines_and_quick_work_none(monkeypatch, capsys):
    now = [0]
    with monkeypatch.context() as patched:
        patched.setattr(progress, "time", type("Clock", (), {"monotonic": staticmethod(lambda: now[0])}))
        assert len(list(progress.counted(range(5), 5, "rows read"))) == 5 and capsys.readouterr() == ("", "")
        for now[0] in progress.counted(range(1, 3601), 3600, "rows read"):
            pass
    out, error = capsys.readouterr()
    lines = error.splitlines()
    assert out == "" and len(lines) == 12 and "\r" not in error
    assert lines[-2:] == ["2,048 of 3,600 rows read, about 1,552 s left", "3,600 rows read in 3,600 s"]


def test_a_terminal_gets_a_bar(monkeypatch):
    shown = []
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "is_watched", lambda: True)
    monkeypatch.setattr("fastprogress.fastprogress.ProgressBar.update_bar", lambda bar, done: shown.append(done))
    list(progress.counted("abcd", 4, "letters"))
    assert shown == [0, 1, 2, 3]


def test_assign_shows_progress(monkeypatch):
    said = []
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1e-9)
    monkeypatch.setattr(progress, "is_watched", lambda: False)
    monkeypatch.setattr(progress, "_say", said.append)
    frame = SharedFrame(pd.DataFrame({"x": range(300_000)}))
    frame.assign(y=lambda df: (wait_until(lambda: said), df.x)[1])
    assert said[0].startswith("Still computing 'y'")
    frame.assign_by_block(z=lambda df: df.x)
    assert said[-1].startswith("300,000 rows of 'z' computed in") and "of 300,000 rows of 'z'" in said[-2]
