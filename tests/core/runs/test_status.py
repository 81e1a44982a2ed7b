"""`list_runs` and the command, on real runs that are live, stopped, killed or finished."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.callback.tracker import EarlyStoppingCallback
from places import ROOT
from processes import Child, in_child, wait_until
from resuming import At, Crash, Strike, interrupted, learner, loop, run, saver

from fastai_memsafe import Checkpointer, RAMMonitor, SafeDataLoader, list_runs
from fastai_memsafe.core.runs import reporter
from fastai_memsafe.core.runs.command import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and signals")


@pytest.fixture
def every_step(monkeypatch):
    monkeypatch.setattr(reporter.Reporter, "_pause", lambda *_: 0)


def rows(folder="."):
    return list_runs(folder).to_dict("records")


def fit(strike, epochs=3, rate=0.01, **options):
    learn = learner()
    learn.fit(epochs, rate, cbs=[saver(**options), strike])
    return [list(row) for row in learn.recorder.values]


@pytest.mark.slow
def test_a_finished_and_a_failed_fit_in_one_folder(capsys):
    scores = np.array(fit(Crash()))
    with pytest.raises(InterruptedError):
        fit(Crash(9), rate=0.02, resume=None)
    done, failed = rows()
    assert (done["name"], done["state"], done["steps"], done["epoch"]) == ("models/checkpoint#1", "finished", 18, 3)
    assert list(done["metrics"].values()) == pytest.approx(scores[-1])
    assert (done["best"]["valid_loss"], done["best"]["accuracy"]) == (scores[:, 1].min(), scores[:, 2].max())
    assert (failed["state"], failed["why"]) == ("stopped", "InterruptedError: crashed")
    assert [failed[name] for name in ("steps", "planned_steps", "epoch", "epochs", "checkpoints")] == [9, 18, 1, 3, 3]
    assert failed["seconds_left"] == pytest.approx(9 / failed["steps_per_second"])
    assert (done["settings"], failed["settings"]) == ({"opt: lr": "0.01"}, {"opt: lr": "0.02"})
    assert done["bytes"] + failed["bytes"] == sum(path.stat().st_size for path in Path().glob("models/*/0*/*"))
    assert list(done["data_wait_by_epoch"]) == [0, 1, 2] and 0 < done["data_wait"] < 1

    capsys.readouterr()
    assert main(["status", "."]) == 0
    text = capsys.readouterr().out
    assert text.isascii() and "\x1b" not in text and len(lines := text.splitlines()) == 3
    assert "stopped, InterruptedError: crashed" in lines[2] and "epoch 1/3, step 9/18" in lines[2]
    assert main(["status", ".", "--json"]) == 0
    assert [row["metrics"] for row in json.loads(capsys.readouterr().out)] == [done["metrics"], failed["metrics"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "why"),
    [(signal.SIGKILL, "killed"), (signal.SIGTERM, "SIGTERM"), (signal.SIGINT, "Ctrl-C (SIGINT)")],
)
def test_a_signal_is_named_until_the_fit_has_finished(number, why, every_step):
    run(fit, Strike("after_step", 8, number), epochs=2)
    (row,) = rows()
    assert row["state"] == "stopped" and row["why"].startswith(why)
    assert row["steps"] == (7 if number == signal.SIGKILL else 10) and "accuracy" in row["metrics"]
    scores = run(fit, epochs=2).value
    (row,) = rows()
    assert row["state"] == "finished" and row["best"]["valid_loss"] == min(row[1] for row in scores)
    assert list(row["data_wait_by_epoch"]) == [0, 1] and not list(Path().rglob(".note*"))


def test_a_fit_that_ends_early_or_with_nan():
    learner().fit(5, cbs=[saver(fname="a"), EarlyStoppingCallback(min_delta=100)])
    learn = learner()
    with pytest.warns(UserWarning, match="NaN"):
        learn.fit(1, cbs=[saver(fname="b"), At(3, lambda: next(learn.model.parameters()).data.fill_(np.nan))])
    early, diverged = rows()
    assert (early["state"], early["epoch"], early["epochs"]) == ("finished", 2, 5)
    assert diverged["state"] == "stopped" and "NaN" in diverged["why"] and np.isnan(diverged["metrics"]["valid_loss"])


@pytest.mark.slow
def test_a_live_run_is_seen_from_outside_and_inside_and_keeps_its_lock(every_step, capsys):
    def wait():
        Path("seen inside").write_text(rows()[0]["state"])
        Path("waiting").touch()
        wait_until(Path("go on").exists)

    child = Child(fit, At(10, wait), every_batches=2)
    try:
        wait_until(Path("waiting").exists)
        (row,) = rows()
        assert main(["prune", ".", "--yes"]) == 0 and "a fit is running there" in capsys.readouterr().out
        assert len(list(Path().glob("models/*/0*"))) == 3
        with pytest.raises(RuntimeError, match="Another live run"):
            fit(Crash())
    finally:
        Path("go on").touch()
        child.result()
    assert (row["state"], row["steps"], Path("seen inside").read_text()) == ("running", 9, "running")
    assert rows()[0]["state"] == "finished"


def test_a_plain_loop_has_its_plan_its_loss_and_its_time_limit():
    def train(**options):
        model, dl = torch.nn.Linear(2, 1), SafeDataLoader(torch.ones(20, 2), batch_size=2)
        with Checkpointer("run", {"model": model, "dl": dl}, **options) as checkpointer:
            for _ in checkpointer.epochs(3):
                for number, x in checkpointer.enumerate(dl):
                    loss = x.sum() * (1 + number)  # noqa: F841
                    if number % 2:
                        checkpointer.step()
                    if checkpointer.steps == 2:
                        checkpointer._block.saver.timer.deadline = 0

    train()
    (row,) = rows()
    assert (row["why"], row["epochs"], row["planned_steps"]) == ("stop_after_minutes", 3, 15)
    assert row["metrics"] == {"loss": 8 * row["steps"]} and row["data_wait"] > 0


def test_a_kill_for_memory_is_told_from_the_ram_log_also_in_a_copy(every_step, frozen_heap):
    def leak():
        with RAMMonitor() as idle:
            kept = []

        def grow():
            kept.append(np.ones(2**24, np.uint8))
            if len(kept) == 7:
                ram._tracker._watch.sample()
                os.kill(os.getpid(), signal.SIGKILL)

        with RAMMonitor(f"{idle.peak_mb + 100:.0f}MB", fname="first/ram.csv") as ram:
            loop("first/run", each_step=grow)

    assert Child(leak).wait() == -signal.SIGKILL
    os.rename("first", "copy")
    assert rows()[0]["why"].startswith("killed: out of memory")


def test_tries_that_die_before_a_save_leave_one_row_and_another_run_leaves_the_note_alone():
    for _ in range(2):
        interrupted("run", 1)
    (row,) = rows()
    assert (row["why"], row["steps"], row["checkpoints"]) == ("InterruptedError", 1, 0)
    in_child(interrupted, "other", 7)
    before = rows("other")
    with pytest.raises(ValueError, match="is not this one"):
        torch.manual_seed(0)
        loop("other", model := torch.nn.Linear(2, 2), each_step=lambda: model.bias.data.add_(1))
    assert str(rows("other")) == str(before)


def test_a_url_and_a_machine_that_falls_silent(every_step, monkeypatch):
    url, seen = f"memory://{uuid.uuid4().hex}", []
    loop(f"{url}/a")
    monkeypatch.setattr(reporter, "this_process", lambda: (1, 0.0, "another boot"))
    monkeypatch.setattr(reporter.platform, "node", lambda: "node-7")
    monkeypatch.setattr(
        reporter.Reporter, "close", lambda self, _: self._fit and self._leave(self._note(self._fit, None))
    )
    interrupted(f"{url}/b", 5)
    monkeypatch.setattr(reporter.platform, "node", lambda: "node-1")
    monkeypatch.setattr("fastai_memsafe.core.runs.fate._has_counted_a_kill", lambda _: False)
    monkeypatch.setattr("fastai_memsafe.core.runs.fate._CLOSE", 2)
    now = time.time()
    for later in (60, 7200):
        monkeypatch.setattr(time, "time", lambda later=later: now + later)
        seen.append(rows(url)[1])
    assert [(row["name"], row["state"], row["steps"]) for row in seen] == [("b", "running", 5), ("b", "stopped", 5)]
    assert "no word from node-7" in seen[1]["why"] and rows(f"{url}/a")[0]["steps"] == 9


@pytest.mark.parametrize("broken", ["put_note", "memory_in_use", "names_in"])
def test_a_note_that_fails_changes_nothing(broken, every_step, monkeypatch, recwarn):
    unbroken = loop("unbroken")[1]
    monkeypatch.setattr(reporter, broken, lambda *_: 1 / 0)
    interrupted("run", 5)
    assert rows("run")[0]["state"] == "stopped"
    assert loop("run")[:2] == (4, unbroken) and not [one for one in recwarn if one.category is UserWarning]


def test_older_checkpoints_and_a_note_of_each_version():
    found = {row["name"]: row for row in rows(ROOT / "tests" / "formats")}
    for version in (1, 2, 3):
        first, second = (found[f"fine-tune-v{version}#{number}"] for number in (1, 2))
        assert [(row["state"], row["steps"], row["epochs"]) for row in (first, second)] == [
            ("finished", 4, 1),
            ("stopped", 6, 3),
        ]
        assert version == 3 or first["metrics"] == pytest.approx({"train_loss": 0.7461, "valid_loss": 0.7034}, abs=1e-4)
    assert (found["plain-loop-v1"]["steps"], found["plain-loop-v1"]["epochs"]) == (5, 3)
    assert (found["note-v1"]["why"], found["note-v1"]["steps"]) == ("InterruptedError", 1)
    assert [(row["steps"], row["epochs"]) for row in rows(ROOT / "tests" / "v1" / "formats")] == [(7, 3), (7, 3)]


def test_folders_of_data_are_not_listed(monkeypatch):
    for folder in ("images", "more/cats", "more/dogs"):
        os.makedirs(folder)
        for number in range(300):
            Path(folder, f"a-picture-of-a-pet-{number}.jpg").touch()
    if os.stat("more").st_nlink != 4 or os.stat("images").st_size <= 4096:
        pytest.skip("this file system does not tell what a folder holds")
    interrupted("images/models/run", 3)
    interrupted("more/cats/run", 3)
    listed, scandir = set(), os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: (listed.add(Path(folder).name), scandir(folder))[1])
    assert list(list_runs(".").name) == ["images/models/run", "more/cats/run"] and not listed & {"images", "dogs"}
    interrupted("more/dogs", 1)  # It leaves only a note, among the pictures.
    assert list(list_runs("more").name) == ["cats/run", "dogs"]


def test_bad_input_and_damage(capsys):
    Path("file").touch()
    for arguments, message in (
        (["status", "nowhere"], "does not exist"),
        (["prune", "file", "--yes"], "is a file"),
        (["status", "memory://nowhere"], "does not exist"),
        (["postmortem", "nowhere.csv"], "no RAM log"),
    ):
        assert main(arguments) == 1 and message in capsys.readouterr().err
    assert main(["status", "."]) == 0 and "no runs" in capsys.readouterr().out and "state" in list_runs(".")
    interrupted(odd := "[red]a\x1b[2J b", 7)
    Path(odd, "000003", "checkpoint.json").write_text("{")
    next(Path(odd).glob(".note-*")).write_text("")
    assert main(["status", "."]) == 0
    out, error = capsys.readouterr()
    assert "[red]a [2J b" in out and "step 4" in out and "000003 is left out" in error


@pytest.mark.slow
def test_the_command_imports_nothing_heavy():
    shutil.copytree(ROOT / "tests/formats/fine-tune-v2", "old")
    interrupted("run", 7)
    for arguments in (["status", "."], ["prune", ".", "--yes"], ["postmortem", ROOT / "tests/formats/ram_log_v1.csv"]):
        command = [sys.executable, "-X", "importtime", "-m", "fastai_memsafe", *arguments]
        done = subprocess.run(
            command, capture_output=True, text=True, check=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
        )
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "rich" in imported and not imported & {"torch", "fastai", "pandas", "pyarrow"} and done.stdout
