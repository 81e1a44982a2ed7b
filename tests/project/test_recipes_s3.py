"""The recipe that saves to a bucket, on a real S3 server. `make test-s3` runs this."""

import signal
from pathlib import Path

import fsspec
import pytest
from processes import Child, in_child
from resuming import Strike, working_in
from test_recipes import run_with

from benchmarks.support.s3 import s3_server

pytest.importorskip("s3fs")
pytest.importorskip("moto")


@pytest.mark.slow
def test_a_preempted_job_ends_on_another_machine_as_an_unbroken_one_does():
    url = "s3://bucket/run"
    with working_in("unbroken"):
        unbroken_weights, all_batches = in_child(run_with, Strike(), "preemptible", "memory://run")
    with s3_server():
        with working_in("preempted"):
            preempted = Child(run_with, Strike("after_step", 20, signal.SIGTERM), "preemptible", url)
        assert preempted.wait() == -signal.SIGTERM, preempted.value
        with working_in("empty"):
            weights, batches = in_child(run_with, Strike(), "preemptible", url)
        submission = in_child(lambda: fsspec.filesystem("s3").cat(f"{url}/submission.csv"))
    assert batches == all_batches[20:] and weights == unbroken_weights
    assert submission == Path("unbroken/submission.csv").read_bytes()
