import runpy
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import pytest

import fastai_memsafe

DOCS = Path(__file__).parents[2] / "docs"
HAS_FASTAI_1 = version("fastai").startswith("1.")


@pytest.mark.skipif(HAS_FASTAI_1, reason="needs fastai 2")
def test_v1_under_fastai_2_says_what_to_import():
    with pytest.raises(ImportError, match="from fastai_memsafe import safe_dataloaders"):
        import_module("fastai_memsafe.v1")


@pytest.mark.skipif(not HAS_FASTAI_1, reason="needs fastai 1")
@pytest.mark.parametrize("name", ["safe_dataloaders", "SafeDL", "RAMTrackerCallback", "PeriodicSaveCallback"])
def test_fastai_2_names_under_fastai_1_say_what_to_import(name):
    with pytest.raises(ImportError, match=r"from fastai_memsafe\.v1 import \w+") as error:
        getattr(fastai_memsafe, name)
    assert str(error.value).split()[-1].strip("`.") in import_module("fastai_memsafe.v1").__all__


@pytest.mark.skipif(not HAS_FASTAI_1, reason="needs fastai 1")
def test_the_reference_for_fastai_1_is_in_sync_with_the_docstrings():
    written = runpy.run_path(str(DOCS / "write_reference.py"))["reference"]("reference-fastai1.md")
    assert written == (DOCS / "reference-fastai1.md").read_text(encoding="utf-8"), "Run `make export`."
