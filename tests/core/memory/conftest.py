import math

import pytest


@pytest.fixture(autouse=True)
def stock_workers(forking):
    """The faults planted here are those of forked workers. A test of another start method sets its own."""


@pytest.fixture(autouse=True)
def no_finding_of_time(request, monkeypatch):
    """The models here are tiny, so on a busy machine any of these runs may wait long for its data."""
    if request.path.name != "test_slowness.py":
        monkeypatch.setattr("fastai_memsafe.core.memory.slowness.LEAST_WAIT", math.inf)
        monkeypatch.setattr("fastai_memsafe.core.memory.slowness.SLOW_BATCH", math.inf)
