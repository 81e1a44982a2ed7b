"""Checkpoints in a bucket, on a real S3 server. `make test-s3` runs these."""

import os
import signal
import threading
from pathlib import Path

import pytest
import torch
from fastai.vision import all as fa
from processes import Child, in_child, wait_until
from resuming import At, Strike, finish, learner, outcome, resume, run, saver, working_in

from benchmarks.support.s3 import s3_server
from fastai_memsafe import list_runs
from fastai_memsafe.core.checkpoint.folder import list_checkpoints, numbered
from fastai_memsafe.core.checkpoint.location import Url
from fastai_memsafe.core.runs.command import main

pytest.importorskip("s3fs")
pytest.importorskip("moto")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with s3_server() as server:
        yield server


def fit(watch, cbs=(), **options):
    learn = learner(block={"splitter": fa.RandomSplitter()})
    learn.fit(2, cbs=[callback := saver(**options), watch, *cbs])
    return outcome(learn), torch.load(callback.last_saved_path)["model"][next(iter(learn.model.state_dict()))].tolist()


def test_a_kill_during_an_upload_leaves_the_checkpoint_before_it(server):
    url = "s3://bucket/killed"
    server.hold.write_text("000003/state.pt")
    with working_in("one machine"):
        child = Child(fit, Strike(), fname=url)
    wait_until(server.held.exists)
    os.kill(child.pid, signal.SIGKILL)
    child.wait()
    server.hold.unlink()
    assert in_child(lambda: (len(numbered(Url(url))), len(list_checkpoints(Url(url))))) == (3, 2)
    assert in_child(main, ["prune", "s3://bucket", "--yes"]) == 0
    (row,) = in_child(list_runs, url).itertuples()
    assert (row.state, row.why[:6], row.checkpoints) == ("stopped", "killed", 1) and row.bytes > 10_000
    assert resume(fit, at=(0, 4), steps=8, folder="another", fname=url) == finish(fit, folder="unbroken")
    assert in_child(lambda: len(numbered(Url(url))) == len(list_checkpoints(Url(url))))
    assert not list(Path("another").rglob("*.pth"))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_server_that_goes_away_is_waited_for(server):
    def go_away():
        server.away.touch()
        threading.Timer(6, server.away.unlink).start()

    url = "s3://bucket/away"
    stopped = run(fit, Strike("after_step", 6, signal.SIGTERM), fname=url, cbs=[At(3, go_away)])
    assert stopped.code == -signal.SIGTERM, stopped.value
    go_away()
    assert resume(fit, at=(1, 0), steps=6, folder="local", resume=url, fname="away") == finish(fit, folder="unbroken")


def test_a_missing_bucket_or_folder_is_refused_before_the_first_step(server):
    assert "cannot be written in s3://absent/run" in str(
        run(fit, Strike("before_batch", 1), fname="s3://absent/run").value
    )
    assert "does not exist" in str(run(fit, Strike("before_batch", 1), resume="s3://bucket/absent").value)
