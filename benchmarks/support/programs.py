"""Training programs drawn from a number: what each is made of, how it is stopped, and what is changed afterwards.

`program_texts` writes a program as a script, `program_runs` runs that, and `program_verdicts` judges the runs.
"""

from __future__ import annotations

import random
from dataclasses import dataclass, replace
from enum import Enum

BATCHES = 10  # In an epoch
STEPS = 3 * BATCHES  # In every program
RECORDED = 8  # The steps that a run notes after a save, and that a resume may repeat


class Reach(Enum):
    """What a change does to the training, which decides what its rerun may do."""

    NOTHING = "no part of the experiment"
    TEXT = "the source text, and no step"
    SOME_STEPS = "the first or the last steps"
    EVERY_STEP = "every step's loss and gradient"
    EXPERIMENT = "the batches, the layers or the schedule"


@dataclass(frozen=True)
class Change:
    name: str
    reach: Reach
    old: str  # This piece of the program's text
    new: str  # gives way to this one.
    named_by: str = ""  # A rerun that goes on in spite of the change must print this word.


CHANGES = (
    Change("a global", Reach.EVERY_STEP, "SMOOTHING = 0.0", "SMOOTHING = 0.4", "smoothing"),
    Change("a config attribute", Reach.EVERY_STEP, "PENALTY = 0.01", "PENALTY = 2.0", "penalty"),
    Change("a value in a closure", Reach.EVERY_STEP, '{"entropy": 1.0}', '{"entropy": 3.0}', "shares"),
    Change("the teacher", Reach.EVERY_STEP, "linspace(-1, 1, 6)", "linspace(4, -2, 6)", "teacher"),
    Change("the code of the loss", Reach.EVERY_STEP, "return entropy + size", "return 3 * entropy + size", "loss"),
    Change("the first steps", Reach.SOME_STEPS, "OPENING = 0.5", "OPENING = 0.1", "opening"),
    Change("the last steps", Reach.SOME_STEPS, "CLOSING = 0.5", "CLOSING = 0.1", "closing"),
    Change("the label getter", Reach.EXPERIMENT, 'int(row["a"] > row["b"])', 'int(row["a"] <= row["b"])'),
    Change("the data", Reach.EXPERIMENT, "default_rng(0)", "default_rng(1)"),
    Change("the rate", Reach.EXPERIMENT, "rate = 0.01", "rate = 0.02"),
    Change("the width", Reach.EXPERIMENT, "WIDTH = 8", "WIDTH = 6"),
    Change("a comment", Reach.TEXT, "# Keeps the outputs small", "# Large outputs cost more"),
    Change("the workers", Reach.NOTHING, "SafeDL(train, num_workers=0", "SafeDL(train, num_workers=1"),
    Change("the workers", Reach.NOTHING, "block, rows, num_workers=0", "block, rows, num_workers=1"),
    Change("the metrics", Reach.NOTHING, "metrics=accuracy", "metrics=[error_rate, accuracy]"),
    Change("the columns", Reach.NOTHING, 'rows[["id", "a", "b"]]', 'rows[["b", "id", "a"]].assign(note=1)'),
    Change("the checkpoints kept", Reach.NOTHING, "keep=3", "keep=2"),
)

# How the training is called, and how often each way is drawn
FITS = {"fit": 3, "fit_one_cycle": 3, "fine_tune": 3}
LOOPS = {"epochs": 4, "enumerate": 2, "range": 1, "while": 1, "built-in range": 0.4, "cycle": 0.4}
# A loop that cannot go on may be stopped, by an error with one of these words.
HOPELESS = {"built-in range": (".epochs", ".range"), "cycle": ("cycle",)}

COMMON_PARTS = (
    *("dropout", "batch norm", "growing buffer", "hidden state", "loss with counts", "optimizer with state"),
    *("noisy items", "read ahead", "accumulation", "epoch switch", "teacher", "weighted ends"),
    *("warm-up", "average", "own generator", "best file", "epoch files"),
)
FIT_PARTS = ("lr_find", "SaveModelCallback", "swapped layer", "default resume")
LOOP_PARTS = ("scheduler", "added group", "own sampler", "running loss", "in a function")


@dataclass(frozen=True)
class Program:
    number: int
    shape: str  # One of FITS or LOOPS
    parts: tuple[str, ...]
    has_safe_loaders: bool
    is_seeded: bool
    every: int  # Batches between saves
    stop: str  # "SIGKILL", "SIGTERM", "exception" (at an epoch's end) or "finish"
    stop_at: int  # The step, counted from 1
    change: Change | None = None

    @property
    def is_fit(self) -> bool:
        return self.shape in FITS

    def __str__(self) -> str:
        loaders, seed = "safe" if self.has_safe_loaders else "stock", "seeded" if self.is_seeded else "unseeded"
        change = f"changes {self.change.name}" if self.change else "unchanged"
        return (
            f"program {self.number}: {seed} {self.shape} over {loaders} loaders, with [{', '.join(self.parts)}]; "
            f"saves every {self.every}; {self.stop} at step {self.stop_at}; {change}"
        )


def _draw_parts(chance: random.Random, shape: str, has_safe_loaders: bool) -> tuple[str, ...]:
    share = chance.choice((0.08, 0.2, 0.4))  # Few parts show which is at fault, and many show how they meet.
    parts = {part for part in COMMON_PARTS + (FIT_PARTS if shape in FITS else LOOP_PARTS) if chance.random() < share}
    if shape == "fine_tune" and chance.random() < 0.5:
        parts |= {"lr_find", "default resume"}  # The commonest script of all
    if "read ahead" in parts and not has_safe_loaders:
        parts.discard("noisy items")  # The waiting batch took its noise from generators that have moved on since.
    if parts & {"lr_find", "SaveModelCallback"}:
        parts.discard("growing buffer")  # Stock fastai cannot load the earlier weights.
    if "swapped layer" in parts:
        parts.discard("epoch files")  # Only the earlier epochs' events can swap it again, and they write the files.
    return tuple(sorted(parts))


def _can_take(program: Program, change: Change) -> bool:
    if change.name == "the workers":
        return program.has_safe_loaders and program.is_fit == change.old.startswith("block")
    if change.name == "the rate":
        return "lr_find" not in program.parts
    return program.is_fit or change.name != "the metrics"


def _with_change(chance: random.Random, program: Program) -> Program:
    change = chance.choice([change for change in CHANGES if _can_take(program, change)])
    needed = {"the teacher": "teacher", "the first steps": "weighted ends", "the last steps": "weighted ends"}
    parts = {*program.parts, needed[change.name]} if change.name in needed else program.parts
    program = replace(program, change=change, parts=tuple(sorted(parts)))
    if change.reach is Reach.EVERY_STEP and program.stop == "SIGKILL" and chance.random() < 0.6:
        # Long enough after a save for its record to be whole, which a random step seldom is
        return replace(program, every=13, stop_at=chance.randint(23, 26))
    return program


def draw_program(number: int) -> Program:
    """The same program for the same number, on every Python."""
    chance, shapes = random.Random(number), FITS | LOOPS
    shape = chance.choices(list(shapes), list(shapes.values()))[0]
    has_safe_loaders, is_seeded = chance.random() < 0.55, chance.random() < 0.55
    parts, every = _draw_parts(chance, shape, has_safe_loaders), chance.choice((3, 4, 5, 7, 13))
    has_epochs = shape not in ("range", "while", "cycle")
    stop = chance.choices(("SIGKILL", "SIGTERM", "exception", "finish"), (6, 1, has_epochs, 2))[0]
    steps = list(range(2, STEPS))
    if shape == "fine_tune" and not is_seeded:
        # Before the second fit's first save, a rerun rightly mixes the first run's draws with its own.
        steps = [step for step in steps if not BATCHES <= step <= BATCHES + every]
    stop_at = {"finish": STEPS, "exception": 2 * BATCHES}.get(stop) or chance.choice(steps)
    program = Program(number, shape, parts, has_safe_loaders, is_seeded, every, stop, stop_at)
    return _with_change(chance, program) if shape not in HOPELESS and chance.random() < 0.5 else program
