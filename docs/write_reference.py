"""Writes a reference from the docstrings and parameter comments, with nbdev's `show_doc`.

The two versions of fastai cannot be imported together, so `make export` runs this once for each page.
"""

from __future__ import annotations

import inspect
import re
import sys
import textwrap
from collections.abc import Collection, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from fastcore.docments import docments
from nbdev.showdoc import show_doc

import fastai_memsafe
from fastai_memsafe.core.order.place import Placed

SECTIONS = {
    ("Frames and lists", "frames.md"): ["SharedFrame", "SharedList"],
    ("DataBlocks", "data.md"): ["safe_dataloaders"],
    ("Splits", "splits.md"): ["SafeRandomSplitter", "SafeColSplitter", "SafeFoldSplitter"],
    ("Loaders and workers", "workers.md"): ["SafeDL", "WorkerError"],
    ("Choosing the rows", "sampling.md"): ["RandomSamplerWithEpochSize"],
    ("Hard mining", "hard-mining.md"): ["HardMiningCallback"],
    ("Images", "images.md"): ["SafeImageDataLoaders"],
    ("Tables", "tabular.md"): ["SafeTabularDataLoaders", "SafeCollabDataLoaders"],
    ("Text", "text.md"): ["SafeTextDataLoaders"],
    ("Predictions", "predictions.md"): ["iter_preds", "write_preds", "SafeInterpretation"],
    ("Saving and resuming", "resume.md"): ["PeriodicSaveCallback"],
    ("Torch's loader", "dataloader.md"): ["SafeDataLoader"],
    ("Plain PyTorch", "pytorch.md"): ["Checkpointer"],
    ("RAM", "memory.md"): ["RAMTrackerCallback", "RAMMonitor", "RAMLimitError", "diagnose", "postmortem"],
    ("Runs", "runs.md"): ["list_runs"],
}

# fastai's own docstrings would speak of its loaders, so these methods are only named.
INHERITED = {
    "SafeImageDataLoaders": [
        *("from_folder", "from_df", "from_csv", "from_lists"),
        *("from_name_func", "from_name_re", "from_path_func", "from_path_re"),
    ],
    "SafeTextDataLoaders": ["from_df"],
    "SafeInterpretation": ["show_results"],
}

# A loader's other methods are for savers, callbacks and adapters.
OF_A_LOADER = {"state_dict", "load_state_dict", "set_epoch", "set_weights", "skipped", "pass_time"}
OF_A_LOADER |= {"new", "items", "sampler", "get_idxs", "one_batch", "decode"}

# A name is taught in the notebook that defines it, unless it is listed here.
LESSONS = {"RAMLimitError": "core.memory.monitor"}

NOTICE = """<!-- Written by write_reference.py from the docstrings. Edit those, then run `make export`. -->
<!-- fmt:off -->"""

OPENING = f"""# Reference

{NOTICE}

These names, imported from `fastai_memsafe`, and those of [`fastai_memsafe.v1`](reference-fastai1.md) are the public
interface. They keep working in every later release. The modules behind them, and names that start with `_`, may
change.

Sizes are bytes or strings such as `"12GB"`, in binary units. Importing the package sets no option of pandas, and
patches nothing in fastai, torch or pandas. The names that need fastai import it, with its own patches. The first
`SafeDL` wraps three of fastai's methods, so that it is [told who reads it](how-it-works.md#the-loader). The first
`SharedFrame` wraps `Tokenizer.setup`, so that a stock `TextBlock` [takes a frame](frames.md#sharedframe)."""

FASTAI_1_OPENING = f"""# Reference for fastai 1

{NOTICE}

These names are imported from `fastai_memsafe.v1`, and explained in [the manual](fastai1.md). It also offers
[`SharedFrame`](reference.md#sharedframe), which is the same class as with fastai 2."""

CLOSING = """## The demo

`python -m fastai_memsafe.demo` trains a small CNN on doodles. With `make demo`, pass options as `ARGS="..."`.

| Option | Meaning |
|---|---|
| `--data GLOB` | Quick, Draw! ndjson or Kaggle CSV files. By default the doodles are generated. |
| `--epochs N` | Epochs of 12,800 rows. The default is 4. |
| `--out FOLDER` | For the checkpoints, the RAM log and the plot. The default is `demo_output`. |"""


def is_ours(thing: object) -> bool:
    return getattr(thing, "__module__", "").startswith("fastai_memsafe")


def code(text: object) -> str:
    return f"`{text}`"


class Entry:
    """A renderer for `show_doc`: the call, the docstring, and a table of the parameters' comments."""

    def __init__(self, thing: Any, name: str, title_level: int) -> None:
        self.thing, self.name, self.level = thing, name, title_level
        self.function = thing.__init__ if inspect.isclass(thing) else thing

    def parameters(self) -> list[inspect.Parameter]:
        return [one for one in inspect.signature(self.function).parameters.values() if one.name != "self"]

    def signature(self) -> str:
        bare = inspect.Signature([one.replace(annotation=one.empty) for one in self.parameters()])
        return self.name + re.sub(r"<class '[\w.]+\.(\w+)'>", r"\1", str(bare))

    def call(self) -> str:
        wrapped = textwrap.fill(self.signature(), 88, subsequent_indent="    ", break_long_words=False)
        return f"```python\n{wrapped}\n```"

    def row(self) -> str:
        """The short form, for a table of methods. The lesson's page on the site also describes their parameters."""
        shown = self.name if isinstance(self.thing, property) else self.signature()
        return f"| {code(shown)} | {' '.join((inspect.getdoc(self.thing) or '').split())} |"

    def table(self) -> str:
        comments = docments(self.function, returns=False, args_kwargs=True)
        rows = [f"| {code(one.name)} | {comments[one.name]} |" for one in self.parameters() if comments.get(one.name)]
        return "\n".join(["| Parameter | Meaning |", "|---|---|", *rows]) if rows else ""

    def __str__(self) -> str:
        title, text = f"{'#' * self.level} {self.name}", inspect.getdoc(self.thing) or ""
        # A property is not called, and a class with a constructor of fastai's is built by its class methods.
        pieces = [title, self.call(), text, self.table()] if is_ours(self.function) else [title, text]
        return "\n\n".join(piece for piece in pieces if piece)


def methods(cls: type, events: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The methods that this package defines and describes. A callback's `events` are fastai's to call."""
    for name in dict.fromkeys(name for base in cls.__mro__ if is_ours(base) for name in vars(base)):
        if name.startswith("_") or name in events or (issubclass(cls, Placed) and name not in OF_A_LOADER):
            continue
        member = getattr(cls, name)
        function = member.fget if isinstance(member, property) else member
        if inspect.isroutine(function) and is_ours(function) and function.__doc__:
            yield name, member


def method_entries(cls: type, events: Collection[str], level: int) -> Iterator[str]:
    """A table of the methods, and then a whole entry for each constructor."""
    constructors = {name: member for name, member in methods(cls, events) if name.startswith("from_")}
    rows = [Entry(member, name, level).row() for name, member in methods(cls, events) if name not in constructors]
    if rows:
        yield "\n".join(["| Member | Meaning |", "|---|---|", *rows])
    for name, member in constructors.items():
        yield str(show_doc(member, Entry, f"{cls.__name__}.{name}", level))


def entries(name: str) -> Iterator[str]:
    thing = getattr(fastai_memsafe, name)
    yield str(show_doc(thing, Entry, name, 3))
    if name in INHERITED:
        names = ", ".join(code(method) for method in INHERITED[name] if getattr(thing, method))
        yield f"As in fastai, it also has {names}."
    module = LESSONS.get(name, thing.__module__.removeprefix("fastai_memsafe."))
    yield f"Lesson: [{module}](../nbs/{module.replace('.', '/')}.ipynb)"
    if inspect.isclass(thing):
        yield from method_entries(thing, dir(import_module("fastai.callback.core").event), 4)


def parts() -> Iterator[str]:
    yield OPENING
    for (title, page), names in SECTIONS.items():
        yield f"## {title}\n\nExplained in [the manual]({page})."
        for name in names:
            yield from entries(name)
    yield CLOSING


def fastai_1_parts() -> Iterator[str]:
    package = import_module("fastai_memsafe.v1")
    yield FASTAI_1_OPENING
    for name in package.__all__:
        thing = getattr(package, name)
        if thing is not fastai_memsafe.SharedFrame:
            yield str(show_doc(thing, Entry, name, 2))
            yield from method_entries(thing, dir(import_module("fastai.callback").Callback), 3)


PAGES = {"reference.md": parts, "reference-fastai1.md": fastai_1_parts}


def reference(page: str) -> str:
    return "\n\n".join(PAGES[page]()) + "\n"


if __name__ == "__main__":
    page = sys.argv[1]
    Path(__file__).with_name(page).write_text(reference(page), encoding="utf-8")
