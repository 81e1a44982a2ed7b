"""The package as it is shipped: its names, its layers, its notebooks, its docs and its wheel."""

import configparser
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pandas as pd
import pytest
from packaging.requirements import Requirement
from places import ROOT
from processes import in_child

import fastai_memsafe
from fastai_memsafe import demo

SETTINGS = configparser.ConfigParser()
SETTINGS.read(ROOT / "settings.ini")


def python(*arguments, **kwargs):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **kwargs)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_project():
    skipped = shutil.ignore_patterns(".*", "_proc", "_docs", "build", "*.egg-info", "__pycache__", "demo_output")
    return shutil.copytree(ROOT, Path("project").absolute(), ignore=skipped, symlinks=True)


def test_the_version_and_the_public_names():
    assert fastai_memsafe.__version__ == SETTINGS["DEFAULT"]["version"]
    reference = (ROOT / "docs" / "reference.md").read_text()
    for name in fastai_memsafe.__all__:
        assert getattr(fastai_memsafe, name).__name__ == name and f"### {name}\n" in reference


@pytest.mark.slow
def test_the_reference_is_in_sync_with_the_docstrings():
    written = runpy.run_path(str(ROOT / "docs" / "write_reference.py"))["reference"]("reference.md")
    assert written == (ROOT / "docs" / "reference.md").read_text(encoding="utf-8"), "Run `make export`."


def test_installing_here_would_upgrade_nothing():
    for requirement in map(Requirement, SETTINGS["DEFAULT"]["requirements"].split()):
        assert requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)


@pytest.mark.parametrize("version", ["2.0.19", "2.7.18"])
def test_an_older_fastai_2_is_told_to_upgrade(version, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: version)
    with pytest.raises(ImportError, match=rf"needs fastai 2\.8, and {version} is installed.*pip install"):
        fastai_memsafe.SafeDL  # noqa: B018
    assert fastai_memsafe.SharedFrame.__name__ == "SharedFrame"


@pytest.mark.slow
def test_importing_changes_nothing_in_fastai_torch_or_pandas():
    code = """
import fastai.vision.all as fa, fastai.text.data, pandas, torch
owners = [fa.Learner, fa.DataLoaders, fa.TfmdDL, fa.DataBlock, fa.L, fa.defaults, torch.Tensor, pandas.DataFrame]
owners += [torch.utils.data.DataLoader, fa.ImageDataLoaders, fa.TfmdLists]
before = [{name: id(value) for name, value in vars(owner).items()} for owner in owners]
from fastai_memsafe import *
assert before == [{name: id(value) for name, value in vars(owner).items()} for owner in owners]
print(safe_dataloaders.__name__)
"""
    assert python("-c", code, cwd=ROOT).strip() == "safe_dataloaders"


@pytest.mark.slow
def test_importing_before_fastai_sets_no_option_of_pandas():
    code = """
import sys, pandas
from pandas._config.config import _registered_options as names
before = [pandas.get_option(name) for name in names]
from fastai_memsafe import *
print("fastai.tabular.core" in sys.modules, [n for n, value in zip(names, before) if pandas.get_option(n) != value])
"""
    assert python("-c", code, cwd=ROOT).strip() == "True []"


@pytest.mark.slow
def test_the_modules_are_in_sync_with_the_notebooks():
    def modules(root):
        return {str(path.relative_to(root)): path.read_text() for path in (root / "fastai_memsafe").rglob("*.py")}

    project = copy_of_project()
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=project, check=True)
    exported, committed = modules(project), modules(ROOT)
    assert [name for name in exported | committed if exported.get(name) != committed.get(name)] == []


@pytest.mark.slow
def test_the_demo_runs_from_an_installed_wheel():
    drawings = ROOT.parent / "shared" / "data" / "quickdraw"
    options = ["--epochs", "1", *(["--data", f"{drawings}/*.ndjson"] if drawings.is_dir() else [])]
    python("-m", "build", "--outdir", "dist", copy_of_project())
    python("-m", "pip", "install", "--no-deps", "--target", "site", *Path("dist").glob("*.whl"))
    code = f"import fastai_memsafe.demo as demo; print(demo.__file__); demo.main({options})"
    output = python("-c", code, env={**os.environ, "PYTHONPATH": "site"})
    assert str(Path("site").absolute()) in output and "ram_mb" in output
    assert len(output.splitlines()) < 10 and "█" not in output
    (row,) = (line.split() for line in output.splitlines() if line.startswith("0 "))
    assert float(row[3]) > 0.55 and ("7,500 drawings" if drawings.is_dir() else "generated doodles") in output
    assert Path("demo_output/ram.png").exists() and list(Path("demo_output/models/checkpoint").glob("*/model.pth"))


@pytest.mark.slow
def test_the_demo_needs_no_data(capfd):
    in_child(demo.main, ["--epochs", "1"])
    assert "generated doodles" in capfd.readouterr().out and Path("demo_output/ram.png").exists()


def run_code_of(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    in_child(lambda: exec(code, {}))


@pytest.mark.slow
def test_the_job_in_the_readme_runs_and_is_listed():
    run_code_of("README.md")
    (run,) = fastai_memsafe.list_runs(".").itertuples()
    assert run.state == "finished" and run.metrics["accuracy"] > 0.7  # It has no seed, and reaches about 0.9.


@pytest.mark.slow
def test_the_tutorial_runs():
    run_code_of("docs/tutorial.md")
    assert list(pd.read_csv("submission.csv")) == ["key_id", "word"]


def test_every_recipe_and_page_is_listed():
    recipes, readme = (ROOT / "docs" / "recipes.md").read_text(), (ROOT / "README.md").read_text()
    for recipe in (ROOT / "examples" / "recipes").glob("*.py"):
        assert f"(../examples/recipes/{recipe.name})" in recipes
    for page in (ROOT / "docs").glob("*.md"):
        assert f"(docs/{page.name})" in readme


def anchors_in(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors_in(target)), (page.name, file, anchor)


def test_every_page_is_on_the_site():
    sidebar = (ROOT / "nbs" / "_quarto.yml").read_text()
    for page in (ROOT / "docs").glob("*.md"):
        assert (ROOT / "nbs" / "docs" / page.name).resolve() == page and f"docs/{page.name}" in sidebar


def test_every_public_name_has_a_lesson_that_shows_its_output():
    lessons = runpy.run_path(str(ROOT / "docs" / "run_lessons.py"))["lessons"]()
    linked = re.findall(r"Lesson: .*\(\.\./(.*)\)", (ROOT / "docs" / "reference.md").read_text())
    assert len(linked) == len(fastai_memsafe.__all__) and {ROOT / path for path in linked} <= set(lessons)
    for notebook in (ROOT / "nbs").rglob("[!.]*.ipynb"):
        outputs = [output for cell in json.loads(notebook.read_text())["cells"] for output in cell.get("outputs", [])]
        assert len(outputs) >= 3 if notebook in lessons else not outputs, f"{notebook.name}: run `make lessons`."
        assert not re.search(r"/tmp/|/site-packages/|Warning:", json.dumps(outputs)), notebook.name
