"""Runs the lessons in a kernel, and stores their output in them. Name notebooks to run only those."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
import tempfile
from pathlib import Path

import nbformat
import yaml
from nbclient import NotebookClient
from nbformat import NotebookNode

NOTEBOOKS = Path(__file__).resolve().parents[1] / "nbs"
SCRATCH_FOLDER = re.compile(re.escape(tempfile.gettempdir()) + r"/tmp\w{8}/?")
NOTEBOOK_CELL = re.compile(re.escape(tempfile.gettempdir()) + r"/ipykernel_\d+/\d+\.py")
# What is left of a bar, or of fastprogress's styles, says nothing once the work is done.
LEFTOVER = re.compile(r"<style>.*?</style>|<progress.*?</progress>", re.DOTALL)
# Importing fastai gives the first warning, and tqdm the second where Jupyter has no widgets.
QUIET = "import warnings; warnings.filterwarnings('ignore', '.*torch.jit.script|IProgress not found')"


def lessons() -> list[Path]:
    """The notebooks that the site lists as lessons."""
    sidebar = yaml.safe_load((NOTEBOOKS / "_quarto.yml").read_text())["website"]["sidebar"]["contents"]
    (section,) = (entry for entry in sidebar if isinstance(entry, dict) and entry.get("section") == "Lessons")
    return [NOTEBOOKS / entry["href"] for entry in section["contents"]]


def without_paths(text: str) -> str:
    text = SCRATCH_FOLDER.sub("./", NOTEBOOK_CELL.sub("<cell>", text))
    return text.replace(sysconfig.get_path("purelib") + "/", "").replace(f"{NOTEBOOKS.parent}/", "")


def tidy(output: NotebookNode) -> bool:
    """Takes this machine's paths out of `output`, and says whether it shows anything."""
    if "text" in output:
        output.text = without_paths(output.text)
        return bool(output.text.strip())
    data = output.data
    for kind in data.keys() & {"text/plain", "text/html"}:
        data[kind] = without_paths(data[kind])
    if "execution_count" in output:
        output.execution_count = None
    return "text/html" not in data or bool(re.sub(r"<.*?>", "", LEFTOVER.sub("", data["text/html"])).strip())


def run(lesson: Path) -> None:
    notebook = nbformat.read(lesson, as_version=nbformat.NO_CONVERT)
    metadata = dict(notebook.metadata)
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--IPKernelApp.exec_lines={QUIET}"]
        client = NotebookClient(notebook, record_timing=False, coalesce_streams=True, extra_arguments=options)
        client.execute(cwd=folder, env={**os.environ, "MPLBACKEND": "module://matplotlib_inline.backend_inline"})
    notebook.metadata = nbformat.from_dict(metadata)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.execution_count = None
            cell.outputs = [output for output in cell.outputs if tidy(output)]
    nbformat.write(notebook, lesson)


if __name__ == "__main__":
    for lesson in map(Path, sys.argv[1:] or lessons()):
        run(lesson)
