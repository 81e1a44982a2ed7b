"""Run a training script in a forked process, stop it at a step, and note all that its user would see.

The script knows nothing of this. It is stopped from inside `print`, so no part of it differs between its runs. It
prints `step on ...` for each step and `epoch done` for each epoch, and leaves what it ends with in a dict `result`.
"""

from __future__ import annotations

import gc
import io
import json
import multiprocessing
import os
import random
import runpy
import signal
import sys
import traceback
import warnings
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

TIME_LIMIT = 240  # Seconds after which a script is taken to hang


@dataclass
class Run:
    exit_code: int | None
    steps: list[str] = field(default_factory=list)  # The script's line for each step: its rows and its loss
    printed: list[str] = field(default_factory=list)  # Every other line
    warnings: list[str] = field(default_factory=list)
    error_types: list[str] = field(default_factory=list)  # The class of the exception and its bases
    error: str = ""
    traceback: str = ""
    result: dict[str, str] | None = None  # What the script ended with, and the files that it wrote

    @property
    def rows(self) -> list[str]:
        return [step.partition(" with ")[0] for step in self.steps]


class _Journal(io.TextIOBase):
    """Stands for the script's output. Each entry is on the disk at once, so a kill loses none."""

    def __init__(self, path: Path, stop: str, stop_at: int) -> None:
        self.file, self.stop, self.stop_at, self.steps = path.open("w", buffering=1), stop, stop_at, 0

    def note(self, name: str, value: Any) -> None:
        self.file.write(json.dumps([name, value]) + "\n")

    def write(self, text: str) -> int:
        if text.startswith("step on "):
            self.note("steps", text)
            self.steps += 1
            if self.steps == self.stop_at and self.stop.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, self.stop))
        elif text == "epoch done":
            if self.steps == self.stop_at and self.stop == "exception":
                raise ConnectionError("the log is out of reach")
        elif text.strip():
            self.note("printed", text)
        return len(text)


def _start_unseeded(luck: int) -> None:
    """Give the generators the states of a new process. The same luck gives the same ones, with no sign of a seed."""
    random.seed(f"luck {luck}")
    np.random.get_bit_generator().state = np.random.MT19937(random.getrandbits(64)).state
    torch.manual_seed(2**62 + random.getrandbits(60))


def _exact_text(value: Any) -> str:
    if isinstance(value, dict):
        return repr({name: _exact_text(inner) for name, inner in value.items()})
    return f"{value.dtype} {value.tolist()}" if isinstance(value, torch.Tensor) else repr(value)


def _be_the_script(folder: Path, luck: int, stop: str, stop_at: int, namespace: dict[str, Any] | None) -> None:
    gc.freeze()  # A collection would copy the parent's whole heap.
    os.chdir(folder)
    torch.set_num_threads(1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.path.insert(0, str(folder))
    sys.modules.pop("config", None)
    sys.dont_write_bytecode = True  # A change within the same second would not be read.
    sys.stdout = journal = _Journal(folder / "journal", stop, stop_at)
    warnings.resetwarnings()
    for category in (DeprecationWarning, PendingDeprecationWarning, FutureWarning, ImportWarning, ResourceWarning):
        warnings.simplefilter("ignore", category)
    warnings.showwarning = lambda message, *_, **__: journal.note("warnings", str(message))
    _start_unseeded(luck)
    try:
        result = runpy.run_path(str(folder / "train.py"), namespace, run_name="__main__")["result"]
    except Exception as error:
        journal.note("error_types", [kind.__name__ for kind in type(error).__mro__])
        journal.note("error", f"{type(error).__name__}: {error}")
        journal.note("traceback", traceback.format_exc())
    else:
        files = {f"the file {path.name}": path.read_text() for path in folder.glob("*.txt")}
        journal.note("result", {name: _exact_text(value) for name, value in result.items()} | files)


@cache
def warm_up() -> None:
    """Do the imports here, late ones too, that each fork would repeat. No saver runs, so none leaves a trace."""
    import fastai.callback.all  # noqa: F401
    import pandas as pd
    from fastai.basics import CategoryBlock, DataBlock, Learner, TransformBlock, accuracy

    from fastai_memsafe import Checkpointer, PeriodicSaveCallback, safe_dataloaders  # noqa: F401

    block = DataBlock((TransformBlock, CategoryBlock), get_x=lambda row: torch.ones(1), get_y=lambda row: row["y"])
    rows, model = pd.DataFrame({"y": [0, 1] * 10}), torch.nn.Linear(1, 2)
    for dls in (block.dataloaders(rows, bs=4, num_workers=0), safe_dataloaders(block, rows, bs=4, num_workers=0)):
        learn = Learner(dls, model, metrics=accuracy)
        with learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(1)
    torch.optim.Adam(model.parameters()).step()
    torch.save(model.state_dict(), saved := io.BytesIO())
    torch.load(io.BytesIO(saved.getvalue()), weights_only=True)


def run_script(
    files: dict[str, str],
    folder: Path,
    luck: int = 0,  # Decides every draw that the script does not seed
    stop: str = "finish",  # Or a signal's name, or "exception" for one at the end of that step's epoch
    stop_at: int = 0,  # The step of this process, counted from 1
    namespace: dict[str, Any] | None = None,  # As the earlier cells of a notebook would leave it
) -> Run:
    """Write the files into the folder, and run `train.py` there."""
    warm_up()
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    arguments = folder.resolve(), luck, stop, stop_at, namespace
    process = multiprocessing.get_context("fork").Process(target=_be_the_script, args=arguments)
    process.start()
    process.join(TIME_LIMIT)
    run = Run(process.exitcode)
    process.kill()
    process.join()
    for name, value in map(json.loads, (folder / "journal").read_text().splitlines()):
        if name in ("steps", "printed", "warnings"):
            getattr(run, name).append(value)
        else:
            setattr(run, name, value)
    return run
