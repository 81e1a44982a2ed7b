import pytest


@pytest.fixture(autouse=True)
def stock_workers(forking):
    """The faults planted here are those of forked workers. A test of another start method sets its own."""
