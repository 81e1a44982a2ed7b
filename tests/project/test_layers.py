"""Imports point one way, and a module keeps to its own private names."""

import ast
import graphlib
from functools import cache
from importlib.util import resolve_name

import pytest
from places import ROOT

PACKAGE = ROOT / "fastai_memsafe"


@cache
def modules(folder):
    """The syntax tree of each module under `folder`, and the package that its relative imports start from."""
    found = {}
    for file in sorted(folder.rglob("*.py")):
        parts = file.relative_to(folder.parent).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        if file.stem != "_modidx":
            found[name] = ast.parse(file.read_text()), ".".join(parts[:-1])
    return found


def imported_names(tree, package):
    """Every dotted name that is imported anywhere in `tree`, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


@cache
def imports(folder):
    known = modules(folder)
    return {
        module: {name if name in known else name.rpartition(".")[0] or name for name in imported_names(*source)}
        for module, source in known.items()
    }


def is_under(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def wrong_way(folder):
    ours, faults = folder.name, []
    for module, names in imports(folder).items():
        for name in names:
            if is_under(module, f"{ours}.core"):
                is_ours_above = is_under(name, ours) and not is_under(name, f"{ours}.core")
                is_wrong = is_ours_above or is_under(name, "fastai", "fasttransform", "plum")
            else:
                is_shared = is_under(name, f"{ours}.core") or not is_under(name, ours)
                is_wrong = not is_shared and is_under(module, f"{ours}.v1") != is_under(name, f"{ours}.v1")
            if is_wrong:
                faults.append((module, name))
    return faults


def check_for_circles(folder):
    graphlib.TopologicalSorter(imports(folder)).prepare()


def test_the_core_imports_only_the_core_and_v1_only_that_too():
    assert len(imports(PACKAGE)) > 100 and wrong_way(PACKAGE) == []


def test_there_is_no_import_circle():
    check_for_circles(PACKAGE)


def test_no_module_imports_a_private_name():
    for module, source in modules(PACKAGE).items():
        private = [name for name in imported_names(*source) if "._" in name and ".__" not in name]
        assert module.endswith(".compat") or not any(
            is_under(name, "fastai_memsafe", "fastai", "plum") for name in private
        )


def test_the_checks_see_relative_imports_subfolders_and_circles(tmp_path):
    sources = {
        "core/deep/low.py": "def late():\n    from ... import high",
        "core/deep/other.py": "import fastai.learner",
        "high.py": "from .core.deep.low import late",
        "v1/old.py": "from ..high import late",
    }
    for name, text in sources.items():
        (tmp_path / "planted" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "planted" / name).write_text(text)
    assert [module for module, _ in wrong_way(tmp_path / "planted")] == [
        "planted.core.deep.low",
        "planted.core.deep.other",
        "planted.v1.old",
    ]
    with pytest.raises(graphlib.CycleError):
        check_for_circles(tmp_path / "planted")


def test_no_loader_reads_the_call_stack_or_builds_a_class():
    readers = {"_getframe", "currentframe", "f_locals", "f_back", "stack_info", "getouterframes"}
    for module, (tree, _) in modules(PACKAGE).items():
        if is_under(module, *(f"fastai_memsafe.{name}" for name in ("core.loader", "data", "applications", "compat"))):
            for node in ast.walk(tree):
                assert getattr(node, "attr", None) not in readers, module
                builds = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "type" and len(node.args) == 3
                assert not builds, module
