"""A drawn program as the files that a user would write.

No class here has `state_dict` or `identity`, and `parts` lists only the model, the optimizer and the loader. A script
prints a line for each step and each epoch, and leaves what it ends with in `result`.

In the templates, a line that ends in `#? name` is kept only in a program that has that part or trait, and one that ends
in `#? not name` only in the others. Several conditions are joined by commas. Lines indented below a dropped one go too.
"""

from __future__ import annotations

from textwrap import indent

from benchmarks.support.programs import BATCHES, STEPS, Program

CONFIG = "PENALTY = 0.01\n"

COMMON = """
import itertools, random
from collections import deque
from copy import deepcopy
from pathlib import Path

import numpy as np, pandas as pd, torch
import torch.nn.functional as F
from torch import nn
from fastai.basics import *  #? fit
from fastai.callback.all import *  #? fit
from torch.utils.data import DataLoader, Dataset, random_split  #? not fit

import config
from fastai_memsafe import PeriodicSaveCallback, SafeRandomSplitter, safe_dataloaders  #? fit
from fastai_memsafe import Checkpointer, SafeDL  #? not fit

SMOOTHING = 0.0
WIDTH = 8
OPENING = 0.5  #? weighted ends
CLOSING = 0.5  #? weighted ends
random.seed(1); np.random.seed(1); torch.manual_seed(1)  #? seeded

rows = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["a", "b"]).assign(id=range(50))
rows = rows[["id", "a", "b"]]

def get_x(row):
    x = torch.tensor([row["id"] / 100, row["a"], row["b"]], dtype=torch.float32)
    x[1:] += 0.1 * random.random() + 0.1 * torch.rand(2)  #? noisy items
    return x

def get_y(row):
    return int(row["a"] > row["b"])

def log_step(x, loss):
    print(f"step on {(x[:, 0] * 100).round().long().tolist()} with loss {loss.item()}")

def size_of(model):
    return sum(weight.abs().sum().item() for weight in model.parameters())

def weigh(step):  #? weighted ends
    return OPENING if step < 4 else CLOSING if step >= LAST_STEPS else 1.0

class Centre(nn.Module):  #? growing buffer
    def __init__(self):
        super().__init__()
        self.register_buffer("means", torch.zeros(1, WIDTH))
    def forward(self, x):
        if self.training:
            self.means = torch.cat([self.means, x.detach().mean(0, keepdim=True)])
        return x - self.means.mean(0)

class Echo(nn.Module):  #? hidden state
    def __init__(self):
        super().__init__()
        self.last, self.calls = None, 0
    def forward(self, x):
        if self.last is not None:
            x = x + self.last[0] / (2 + self.calls % 3)
        if self.training:
            self.last, self.calls = (x.detach().mean(0), len(x)), self.calls + 1
        return x

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(3, WIDTH),
            nn.BatchNorm1d(WIDTH),  #? batch norm
            Centre(),  #? growing buffer
            Echo(),  #? hidden state
        )
        self.act, self.gain = nn.ELU(), 1.0
        self.drop = nn.Dropout(0.2)  #? dropout
        self.head = nn.Linear(WIDTH, 2)
    def forward(self, x):
        x = self.act(self.body(x)) * self.gain
        x = self.drop(x)  #? dropout
        return self.head(x)

def make_loss(shares):
    def smooth_loss(pred, y):
        entropy = shares["entropy"] * F.cross_entropy(pred, y, label_smoothing=SMOOTHING)
        size = config.PENALTY * pred.square().mean()  # Keeps the outputs small
        return entropy + size
    return smooth_loss

class Balanced(nn.Module):  #? loss with counts
    def __init__(self, loss):
        super().__init__()
        self.loss, self.counts = loss, np.ones(2)
    def forward(self, pred, y):
        if pred.requires_grad:
            self.counts += np.bincount(y.tolist(), minlength=2)
        return self.loss(pred + torch.tensor(np.log(self.counts / self.counts.sum())).float(), y)

def make_teacher():  #? teacher
    teacher = nn.Linear(3, 2, bias=False).requires_grad_(False)
    teacher.weight.copy_(torch.linspace(-1, 1, 6).view(2, 3))
    return teacher

class ReadAhead:  #? read ahead
    def __init__(self, loader):
        self.loader = loader
    def __len__(self):
        return len(self.loader)
    def __getattr__(self, name):  #? fit
        if name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)
    def __iter__(self):
        waiting = []
        for batch in self.loader:
            waiting.append(batch)
            if len(waiting) > 1:
                yield waiting.pop(0)
        yield from waiting
"""

FIT = """
class Report(Callback):
    def after_loss(self):
        if self.training:
            log_step(self.xb[0], self.loss_grad)
    def after_epoch(self):
        print("epoch done")

class Distil(Callback):  #? teacher
    def __init__(self, teacher):
        self.teacher = teacher
    def after_loss(self):
        if self.training:
            self.learn.loss_grad = self.loss_grad + F.mse_loss(self.pred, self.teacher(self.xb[0]))
            self.learn.loss = self.loss_grad.clone()

class Ends(Callback):  #? weighted ends
    def after_loss(self):
        if self.training:
            self.learn.loss_grad = self.loss_grad * weigh(self.train_iter)

class WarmUp(Callback):  #? warm-up
    def before_fit(self):
        self.seen = 0
    def after_loss(self):
        if self.training:
            self.seen += 1
            self.learn.loss_grad = self.loss_grad * min(1, self.seen / 25)

class Average(Callback):  #? average
    def before_fit(self):
        self.slow = deepcopy(self.model.head)
    def after_batch(self):
        if self.training:
            self.slow.weight.data.lerp_(self.model.head.weight.data, 0.1)

class Jitter(Callback):  #? own generator
    def __init__(self):
        self.chance, self.recent = np.random.default_rng(5), deque([0.0], maxlen=3)
    def before_batch(self):
        if self.training:
            self.recent.append(self.chance.normal())
            self.shift = torch.tensor([0, 0.1, 0.1]) * float(sum(self.recent))
            self.learn.xb = (self.xb[0] + self.shift,)

class Switch(Callback):  #? epoch switch
    def before_epoch(self):
        if self.epoch == 1:
            self.model.gain = 0.7

class Swap(Callback):  #? swapped layer
    def before_epoch(self):
        if self.epoch == 1:
            self.model.act = nn.Tanh()

class KeepBest(Callback):  #? best file
    def before_fit(self):
        self.best = None
    def after_epoch(self):
        score = (0.9, 0.5, 0.7)[self.epoch]
        if self.best is None or score > self.best:
            self.best = score
            Path("best.txt").write_text(f"{score} {size_of(self.model)}")

class Snapshots(Callback):  #? epoch files
    def before_fit(self):
        self.sizes = []
    def before_epoch(self):
        start = Path(f"start of {self.epoch} of {self.n_epoch}.txt")
        start.write_text(str(size_of(self.model)))
    def after_epoch(self):
        self.sizes.append(size_of(self.model))
        Path(f"epoch {self.epoch} of {self.n_epoch}.txt").write_text(str(self.sizes))

block = DataBlock(
    (TransformBlock, CategoryBlock), get_x=get_x, get_y=get_y,
    splitter=SafeRandomSplitter(),  #? safe
)
dls = safe_dataloaders(block, rows, num_workers=0, bs=4)  #? safe
held_out = sorted(int(row) for row in dls.valid_ds.items["id"])  #? safe
dls = block.dataloaders(rows, bs=4, num_workers=0)  #? not safe
dls.loaders[0] = ReadAhead(dls.train)  #? read ahead
loss_func = make_loss({"entropy": 1.0})
loss_func = Balanced(loss_func)  #? loss with counts
learn = Learner(
    dls, Net(), loss_func, metrics=accuracy, splitter=lambda model: [params(model.body), params(model.head)],
    opt_func=ranger,  #? optimizer with state
)
learn.remove_cb(ProgressCallback)
learn.logger = noop
average = Average()  #? average
cbs = [
    Distil(make_teacher()),  #? teacher
    Ends(),  #? weighted ends
    WarmUp(),  #? warm-up
    average,  #? average
    Jitter(),  #? own generator
    Switch(),  #? epoch switch
    Swap(),  #? swapped layer
    KeepBest(),  #? best file
    Snapshots(),  #? epoch files
    GradientAccumulation(12),  #? accumulation
    SaveModelCallback(min_delta=0.05),  #? SaveModelCallback
    Report(),
    PeriodicSaveCallback(every_batches=EVERY, keep=3),  #? default resume
    PeriodicSaveCallback(every_batches=EVERY, keep=3, resume=True),  #? not default resume
]
rate = 0.01  #? not lr_find
rate = learn.lr_find(1e-4, 0.3, num_it=20, stop_div=False, show_plot=False).valley  #? lr_find
learn.fit(3, rate, cbs=cbs)  #? shape fit
learn.fit_one_cycle(3, rate, cbs=cbs)  #? shape fit_one_cycle
learn.fine_tune(2, rate, cbs=cbs)  #? shape fine_tune
result = {
    "weights": learn.model.state_dict(),
    "losses": [float(loss) for loss in learn.recorder.losses],
    "validation losses": [values[1] for values in learn.recorder.values],
    "average": average.slow.weight,  #? average
    "rows held out": held_out,  #? safe
}
"""

LOOP_CLASSES = """
class Rows(Dataset):
    def __init__(self, rows):
        self.rows, self.scale = rows.to_dict("records"), 1.0
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        x = get_x(self.rows[index])
        x[1:] *= self.scale
        return x, get_y(self.rows[index])

class Reshuffle:  #? own sampler
    def __init__(self, n):
        self.order, self.chance = list(range(n)), random.Random(3)
    def __len__(self):
        return len(self.order)
    def __iter__(self):
        self.chance.shuffle(self.order)
        return iter(list(self.order))

class Clipped:  #? optimizer with state
    "Keeps the gradient near its usual size."
    def __init__(self, model):
        self.model, self.usual = model, 1.0
    def step(self, opt):
        size = float(nn.utils.clip_grad_norm_(self.model.parameters(), self.usual))
        self.usual = 0.8 * self.usual + 0.2 * size
        opt.step()

class Outer(torch.optim.Optimizer):  #? optimizer with state, not added group
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})
        self.inner = torch.optim.Adam(self.param_groups)
    def step(self):
        self.inner.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        self.inner.step()

def for_ever(loader):
    while True:
        yield from loader
"""

LOOP_START = """
data = Rows(rows)
train, valid = random_split(data, [40, 10])
order = {"shuffle": True}  #? not own sampler
order = {"sampler": Reshuffle(40)}  #? own sampler
dl = SafeDL(train, num_workers=0, batch_size=4, **order)  #? safe
dl = DataLoader(train, batch_size=4, **order)  #? not safe
loader = dl  #? not read ahead
loader = ReadAhead(dl)  #? read ahead
model = Net()
rate = 0.01
model.body.requires_grad_(False)  #? added group
opt = torch.optim.Adam(model.head.parameters(), rate)  #? added group
opt = torch.optim.Adam(model.parameters(), rate)  #? not added group, not optimizer with state
opt = Outer(model.parameters(), rate)  #? not added group, optimizer with state
clipped = Clipped(model)  #? optimizer with state
schedule = torch.optim.lr_scheduler.StepLR(opt, 2, 0.5)  #? scheduler
loss_func = make_loss({"entropy": 1.0})
loss_func = Balanced(loss_func)  #? loss with counts
teacher = make_teacher()  #? teacher
average = deepcopy(model.head)  #? average
chance, recent = np.random.default_rng(5), deque([0.0], maxlen=3)  #? own generator
seen = 0  #? warm-up
best = None  #? best file
history = []  #? running loss
batches = for_ever(loader)  #? by steps, not shape cycle
batches = itertools.cycle(loader)  #? shape cycle
with Checkpointer("run", {"model": model, "opt": opt, "train": dl}, every_batches=EVERY, keep=3) as checkpointer:
"""

BEFORE_EPOCH = """
if epoch == 1:  #? epoch switch
    model.gain = 0.7
    data.scale = 0.8  #? not by steps
if epoch == 1 and len(opt.param_groups) == 1:  #? added group
    model.body.requires_grad_(True)
    opt.add_param_group({"params": model.body.parameters(), "lr": 0.003})
total = 0.0  #? running loss
model.train()
"""

STEP = """
recent.append(chance.normal())  #? own generator
x = x + torch.tensor([0, 0.1, 0.1]) * float(sum(recent))  #? own generator
pred = model(x)
loss = loss_func(pred, y)
loss = loss + F.mse_loss(pred, teacher(x))  #? teacher
loss = loss * weigh(checkpointer.steps)  #? weighted ends
seen += 1  #? warm-up
loss = loss * min(1, seen / 25)  #? warm-up
loss.backward()
log_step(x, loss)
total += loss.item()  #? running loss
if IS_DUE:
    clipped.step(opt)  #? optimizer with state
    opt.step()  #? not optimizer with state
    opt.zero_grad()
    average.weight.data.lerp_(model.head.weight.data, 0.1)  #? average
"""

AFTER_EPOCH = """
schedule.step()  #? scheduler
model.eval()  #? running loss
with torch.no_grad():  #? running loss
    history.append((total, sum(model(item[None])[0, label].item() for item, label in valid)))
if best is None or (0.9, 0.5, 0.7)[epoch] > best:  #? best file
    best = (0.9, 0.5, 0.7)[epoch]
    Path("best.txt").write_text(f"{best} {size_of(model)}")
Path(f"epoch {epoch}.txt").write_text(str(size_of(model)))  #? epoch files
print("epoch done")
"""

LOOP_END = """
result = {
    "weights": model.state_dict(),
    "steps": checkpointer.steps,
    "rates": [group["lr"] for group in opt.param_groups],
    "average": average.weight,  #? average
    "history": history,  #? running loss
    "best": best,  #? best file
}
"""


def _under(header: str, *bodies: str) -> str:
    return f"{header}\n" + "".join(indent(body.strip("\n") + "\n", "    ") for body in bodies)


def _loop(program: Program) -> str:
    """The block of the `with`."""
    count = "i" if program.shape == "enumerate" else "checkpointer.steps"
    step = STEP.replace("IS_DUE", f"{count} % 3 == 2" if "accumulation" in program.parts else "loss.isfinite()")
    if "by steps" not in _traits(program):
        epochs = "range(3)" if program.shape == "built-in range" else "checkpointer.epochs(3)"
        batches = "i, (x, y) in checkpointer.enumerate(loader)" if program.shape == "enumerate" else "x, y in loader"
        inner = _under(f"for {batches}:", step, "checkpointer.step()")
        return _under(f"for epoch in {epochs}:", BEFORE_EPOCH, inner, AFTER_EPOCH)
    is_range = program.shape == "range"
    return _under(
        f"for step in checkpointer.range({STEPS}):" if is_range else f"while checkpointer.steps < {STEPS}:",
        f"epoch, place = divmod({'step' if is_range else 'checkpointer.steps'}, {BATCHES})",
        _under("if place == 0:", BEFORE_EPOCH),
        "x, y = next(batches)",
        step,
        _under(f"if place == {BATCHES - 1}:", AFTER_EPOCH, "model.train()"),
        "checkpointer.step()",
    )


def _plain_script(program: Program) -> str:
    body = _under(LOOP_START.strip("\n"), _loop(program)) + LOOP_END
    if "in a function" in program.parts:
        body = _under("def main():", body, "return result") + "\nresult = main()\n"
    return f"{LOOP_CLASSES}\n{body}"


def _traits(program: Program) -> set[str]:
    traits = {
        "fit": program.is_fit,
        "safe": program.has_safe_loaders,
        "seeded": program.is_seeded,
        "by steps": program.shape in ("range", "while", "cycle"),
    }
    return {*program.parts, f"shape {program.shape}", *(name for name, holds in traits.items() if holds)}


def _chosen_lines(template: str, traits: set[str]) -> str:
    kept, dropped_depth = [], None
    for line in template.splitlines():
        code, _, conditions = line.partition("  #? ")
        depth = len(code) - len(code.lstrip())
        if dropped_depth is not None and (depth > dropped_depth or not code.strip()):
            continue
        wanted = conditions.split(", ") if conditions else []
        is_kept = all((one.removeprefix("not ") in traits) != one.startswith("not ") for one in wanted)
        dropped_depth = None if is_kept else depth
        if is_kept:
            kept.append(code)
    return "\n".join(kept).strip() + "\n"


def files_of(program: Program, is_changed: bool) -> dict[str, str]:
    """The text of each file, before or after the program's change."""
    script = _chosen_lines(COMMON + (FIT if program.is_fit else _plain_script(program)), _traits(program))
    longest_fit = STEPS - BATCHES if program.shape == "fine_tune" else STEPS
    script = script.replace("EVERY", str(program.every)).replace("LAST_STEPS", str(longest_fit - 4))
    files = {"train.py": script, "config.py": CONFIG}
    if not (is_changed and program.change):
        return files
    assert sum(text.count(program.change.old) for text in files.values()) == 1, f"nothing to change in {program}"
    return {name: text.replace(program.change.old, program.change.new) for name, text in files.items()}
