"""Writes reference.md from the docstrings and parameter comments, with nbdev's `show_doc`. `make export` runs it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from pathlib import Path

from fastai.callback.core import event
from nbdev.showdoc import BasicMarkdownRenderer, show_doc

import fastai_memsafe

SECTIONS = {
    "[Frames and lists](frames.md)": ["SharedFrame", "SharedList"],
    "[DataBlocks](data.md)": ["safe_dataloaders"],
    "[Splits](splits.md)": ["SafeRandomSplitter", "SafeColSplitter", "SafeFoldSplitter"],
    "[Loaders and workers](workers.md)": ["SafeDL", "WorkerError"],
    "[Choosing the rows](sampling.md)": ["RandomSamplerWithEpochSize", "HardMiningCallback"],
    "[Images](images.md)": ["SafeImageDataLoaders"],
    "[Tables](tabular.md)": ["SafeTabularDataLoaders", "SafeCollabDataLoaders"],
    "[Text](text.md)": ["SafeTextDataLoaders"],
    "[Predictions](predictions.md)": ["write_preds", "SafeInterpretation"],
    "[Saving and resuming](resume.md)": ["PeriodicSaveCallback"],
    "[Plain PyTorch](pytorch.md)": ["Checkpointer"],
    "[RAM](memory.md)": ["RAMTrackerCallback", "RAMMonitor", "RAMLimitError", "diagnose", "postmortem"],
}

OPENING = """# Reference

<!-- Written by write_reference.py from the docstrings. Edit those, then run `make export`. -->

These names, imported from `fastai_memsafe`, and those of [`fastai_memsafe.v1`](fastai1.md) are the public interface.
They keep working in every later release. The modules behind them, and names that start with `_`, may change.

Sizes are bytes or strings such as `"12GB"`, in binary units. Importing the package changes nothing in fastai, torch or
pandas."""

CLOSING = """## The demo

`python -m fastai_memsafe.demo` trains a small CNN on doodles. With `make demo`, pass options as `ARGS="..."`.

| Option | Meaning |
|---|---|
| `--data GLOB` | Quick, Draw! ndjson or Kaggle CSV files. By default the doodles are generated. |
| `--epochs N` | Epochs of 12,800 rows. The default is 4. |
| `--out FOLDER` | For the checkpoints, the RAM log and the plot. The default is `demo_output`. |"""


def entry(thing: object, name: str, level: int) -> str:
    return show_doc(thing, BasicMarkdownRenderer, name, level)._repr_markdown_().removeprefix("---").strip()


def methods_of(cls: type) -> Iterator[str]:
    """Those that this package defines and describes. A callback's events are fastai's to call."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("fastai_memsafe")]
    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        member = inspect.getattr_static(cls, name)
        is_method = isinstance(member, (property, classmethod)) or inspect.isfunction(member)
        if is_method and not name.startswith("_") and not hasattr(event, name) and getattr(cls, name).__doc__:
            yield name


def parts() -> Iterator[str]:
    yield OPENING
    for title, names in SECTIONS.items():
        yield f"## {title}"
        for name in names:
            thing = getattr(fastai_memsafe, name)
            yield entry(thing, name, 3)
            for method in methods_of(thing) if inspect.isclass(thing) else ():
                yield entry(getattr(thing, method), f"{name}.{method}", 4)
    yield CLOSING


def reference() -> str:
    return "\n\n".join(parts()) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference(), encoding="utf-8")
