"""Makes a notebook fit to publish. nbdev runs it on each one, as `doc_procs` in pyproject.toml says."""

from __future__ import annotations

import re
import warnings

from fastcore.nbio import mk_cell, read_nb
from nbdev.process import Processor

import fastai_memsafe

ENTRY_TITLE = re.compile(r"^#+ (\w+)", re.MULTILINE)

# Importing fastai gives this warning, in whichever lesson comes first.
warnings.filterwarnings("ignore", ".*torch.jit.script")


def is_private_entry(cell: dict) -> bool:
    """Whether this is nbdev's entry for a name that is not public, such as a function of the lesson itself."""
    texts = ["".join(output.get("data", {}).get("text/markdown", "")) for output in cell.get("outputs", [])]
    title = ENTRY_TITLE.search("".join(texts))
    return title is not None and title[1] not in fastai_memsafe.__all__


def without_empty_sections(cells: list[dict]) -> list[dict]:
    """A section with no code left only speaks of code that the page does not show."""
    sections: list[list[dict]] = [[]]
    for cell in cells:
        if cell["cell_type"] == "markdown" and cell["source"].startswith("## "):
            sections.append([])
        sections[-1].append(cell)
    opening, *later = sections
    kept = [section for section in later if any(cell["cell_type"] == "code" for cell in section)]
    return [cell for section in [opening, *kept] for cell in section]


def introduction(path: str) -> str:
    """What the title cell says below its summary. nbdev drops that, though a lesson states its problem there."""
    paragraphs = read_nb(path).cells[0].source.split("\n\n")
    return "\n\n".join(paragraphs[2:])


class TidyPage(Processor):
    def begin(self) -> None:
        is_lesson = any(cell.get("outputs") for cell in read_nb(self.nb.path_).cells)
        if is_lesson:
            self.nb.cells = without_empty_sections([cell for cell in self.nb.cells if not is_private_entry(cell)])
        if text := introduction(self.nb.path_):
            self.nb.cells.insert(1, mk_cell(text, "markdown"))  # After the front matter
