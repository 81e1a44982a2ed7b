import os

# One thread: tests fork, run two at a time, and compare results bit for bit.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
os.environ["MPLBACKEND"] = "Agg"

import gc
import multiprocessing
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Workers, signals and /proc are these folders' subject. Elsewhere, a test skips when it comes to fork a child.
if sys.platform != "linux":
    collect_ignore = ["core/checkpoint", "core/memory", "core/system", "core/workers", "data/test_flat_ram.py"]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def stock_workers(monkeypatch):
    """Stock fastai's loaders, which tests compare with, fork their workers, since many of them cannot be pickled.

    All else meets this Python's own default, which is not `fork` from 3.14 on.
    """
    if sys.platform == "linux" and "fastai.data.load" in sys.modules:
        monkeypatch.setattr("fastai.data.load._FakeLoader.multiprocessing_context", multiprocessing.get_context("fork"))


@pytest.fixture
def forking():
    """For a test of torch's own workers. If not forked, each would import everything anew and need its data pickled."""
    if sys.platform != "linux":
        pytest.skip("forking is safe only on Linux")
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture
def frozen_heap():
    """For tests that plant a growth of RAM. Earlier tests' garbage would hide it, if collected meanwhile."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def real_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data is not beside the checkout")
    return folder
