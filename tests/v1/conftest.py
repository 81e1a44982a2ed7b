from importlib.metadata import version

import pytest

if not version("fastai").startswith("1."):
    collect_ignore = ["test_v1_formats.py", "test_v1_lists.py", "test_v1_resume.py", "test_v1_ram.py"]


@pytest.fixture(autouse=True)
def stock_workers(forking):
    """fastai 1 loads with torch's workers, and was written for forked ones."""


@pytest.fixture
def stock_loading(monkeypatch):
    """fastai 1's own `load_learner`, `load` and `lr_find` need torch's old way of loading."""
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
