"""Each fix that a finding prints is pasted into a script with that fault, and the fault is then gone.

A script has a line that ends in `# HERE`, and the fix takes its place. A fix that is an argument goes to `ARGUMENT`.
"""

import collections
import functools
import re
import textwrap
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.collab import CollabDataLoaders
from fastai.data.all import DataBlock, DataLoaders, RandomSplitter, TfmdDL
from fastai.learner import Learner
from fastai.metrics import AccumMetric
from fastai.tabular.all import TabularDataLoaders
from fastai.text.all import BaseTokenizer, TextDataLoaders
from processes import in_child
from torch.utils.data import DataLoader, Subset

import fastai_memsafe
from benchmarks.support import planted
from benchmarks.support.planted import EachBatch, Rows, Run, filled
from fastai_memsafe.core.memory import diagnose as diagnosis
from fastai_memsafe.core.memory import loader_facts

pytestmark = pytest.mark.usefixtures("frozen_heap")

NAMES = {
    **{name: getattr(fastai_memsafe, name) for name in fastai_memsafe.__all__},
    **{"np": np, "pd": pd, "torch": torch, "collections": collections, "functools": functools, "planted": planted},
    **{kind.__name__: kind for kind in (DataBlock, DataLoaders, RandomSplitter, TfmdDL, Learner, AccumMetric)},
    **{kind.__name__: kind for kind in (TabularDataLoaders, CollabDataLoaders, TextDataLoaders, DataLoader, Subset)},
    **{thing.__name__: thing for thing in (EachBatch, Rows, Run, filled, BaseTokenizer)},
}


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    monkeypatch.setattr(loader_facts, "usable_cpus", lambda: 2)
    monkeypatch.setattr(loader_facts, "_LISTED_INT", 400)  # So that a tenth of the rows will do


def run(script):
    """The findings of the script's `report`, and its `result`."""
    warnings.simplefilter("ignore")
    names = {**NAMES, "__name__": "__main__"}
    exec(script, names)
    return names["report"].findings, names.get("result")


def pasted(script, fix):
    if "ARGUMENT" in script:
        return re.sub(r"\S+  # ARGUMENT", lambda _: fix, script)
    return re.sub(r"(?m)^( *)\S.*# HERE$", lambda line: line[1] + fix, script)


def before_and_after(script, cause, words):
    script = textwrap.dedent(script)
    findings, result = in_child(run, script)
    assert [finding.cause for finding in findings] == [cause] and words in findings[0].fix
    return result, *in_child(run, pasted(script, findings[0].fix))


def each_batch(line, start="each_batch.kept = []", more="pass", hidden=16):
    return f"""
        def action(self):
            loss, kept = self.model(self.x).mean(), self.kept
            {more}
            {line}  # HERE
        each_batch = EachBatch(action)
        {start}
        report = Run(Rows(1280), workers=0, hidden={hidden}, callbacks=[each_batch]).fit().report()
    """


def cached(workers):
    return f"""
        cache = {{}}
        def load(index):
            return filled(30)
        load = lambda index, make=load: cache.setdefault(index, make(index))  # HERE
        report = diagnose(DataLoader(Rows(3200, lambda rows, i: load(i)), 16, num_workers={workers}), 120)
    """


METRIC = """
    class Masks(Rows):
        def __getitem__(self, index):
            return torch.ones(1, 96, 96), torch.ones(1, 96, 96)
    dls = DataLoaders(SafeDL(Masks(8), 8, num_workers=0), SafeDL(Masks(640), 8, num_workers=0))
    learn = Learner(dls, torch.nn.Conv2d(1, 1, 1), torch.nn.MSELoss())
    learn.metrics = [AccumMetric(lambda predictions, targets: len(targets), flatten=False)]
    pass  # HERE
    ram = RAMTrackerCallback()
    learn.fit(1, cbs=ram)
    report = ram.report()
"""
SCRIPTS = {
    "kept graphs": ("main-leak", ".append(loss.item())", each_batch("self.kept.append(loss)", hidden=4096 * 2)),
    "summed losses": (
        "main-leak",
        "+= loss.item()",
        each_batch("self.total += loss", "each_batch.total = 0", hidden=8192),
    ),
    "kept tensors": ("main-leak", "write_preds", each_batch("pass", more="kept.append(torch.ones(2**17))")),
    "kept arrays": ("main-leak", "[:-10]", each_batch("pass", more="kept.append(filled(512))")),
    "a growing dictionary": (
        "main-leak",
        ".clear()",
        each_batch("pass", "each_batch.kept = {}", more="kept[self.iter] = filled(512)"),
    ),
    "a keeper out of sight": (
        "main-leak",
        "keep numbers",
        """
        _kept = []  # A private name, which is not looked at
        with RAMMonitor() as ram:
            for _ in range(80):
                kept, loss = _kept, torch.ones(2**17, requires_grad=True).sum()
                kept.append(loss)  # HERE
                del kept, loss
                ram.step()
        report = ram.report()
        """,
    ),
    "a metric that keeps every batch": ("main-leak", "del learn.metrics[0]", METRIC),
    "the same in a variable": (
        "main-leak",
        ".remove(metric)",
        METRIC.replace("pass", "metric = learn.metrics[0]\n    pass"),
    ),
    "a cache without workers": ("main-leak", "lru_cache", cached(0)),
    "a cache in workers": ("worker-leak", "lru_cache", cached(1)),
    "a list of strings": (
        "copy-on-write",
        "SharedList(items)",
        """
        items = [f"{n:0300d}" for n in range(64_000)]
        pass  # HERE
        dataset = Rows(640, lambda rows, i: [rows.items[100 * i + n] for n in range(0, 100, 5)], items=items)
        report = diagnose(DataLoader(dataset, 16, num_workers=1), 120)
        """,
    ),
    "a column of strings": (
        "copy-on-write",
        "SharedFrame(df)",
        """
        df = pd.DataFrame({"text": pd.Series([f"{n:0300d}" for n in range(64_000)], dtype=object)})
        pass  # HERE
        dataset = Rows(640, lambda rows, i: [rows.df["text"].iloc[100 * i + n] for n in range(0, 100, 5)], df=df)
        report = diagnose(DataLoader(dataset, 16, num_workers=1), 120)
        """,
    ),
    "torch's shuffle": (
        "index-list",
        "RandomSamplerWithEpochSize",
        """
        dataset = Rows(100_000)
        sampler = torch.utils.data.RandomSampler(dataset)  # HERE
        report = diagnose(DataLoader(dataset, 16, sampler=sampler), 0.1)
        """,
    ),
    "fastai's shuffle": (
        "index-list",
        "dl = SafeDL(",
        """
        dataset, bs = Rows(100_000), 16
        dl = TfmdDL(dataset, bs=bs, shuffle=True, num_workers=0)  # HERE
        report = diagnose(dl, 0.1)
        """,
    ),
    "a Subset": (
        "index-list",
        "dl.dataset.indices = ",
        """
        dl = DataLoader(Subset(Rows(100_000), list(range(100_000))), 16)
        pass  # HERE
        report = diagnose(dl, 0.1)
        """,
    ),
    "a dataset's own indices": (
        "index-list",
        "indices = np.asarray(indices)",
        """
        indices = list(range(100_000))
        pass  # HERE
        report = diagnose(DataLoader(Rows(64, idxs=indices), 16), 0.1)
        """,
    ),
    "a DataBlock": (
        "index-list",
        "safe_dataloaders",
        """
        rows = np.arange(120_000, dtype=np.float32)
        dblock = DataBlock(get_x=lambda row: float(row), get_y=lambda row: float(row), splitter=RandomSplitter())
        dls = dblock.dataloaders(rows, num_workers=0)  # HERE
        report = diagnose(dls, 0.2)
        """,
    ),
    "open files": (
        "descriptors",
        "with open(path)",
        """
        planted.open_files(1, limit=512)
        def touch(rows, index, path="/dev/null"):
            rows.kept.append(open(path, "rb", buffering=0))  # HERE
        report = diagnose(DataLoader(Rows(320, touch), 4), 120)
        """,
    ),
    "too many workers": (
        "oversubscribed",
        "num_workers=2",
        """
        loader = DataLoader(Rows(64), 16,
            num_workers=3  # ARGUMENT
        )
        report = diagnose(loader, 120)
        """,
    ),
    "long validation": (
        "long-validation",
        "valid_pct=0.01,",
        """
        dblock = DataBlock(get_x=lambda row: float(row), get_y=lambda row: float(row),
            splitter=SafeRandomSplitter(0.2)  # ARGUMENT
        )
        report = diagnose(safe_dataloaders(dblock, np.arange(10_000.0), bs=20, epoch_size=100, num_workers=0), 120)
        """,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_the_printed_fix_cures_the_fault(name):
    cause, words, script = SCRIPTS[name]
    assert before_and_after(script, cause, words)[1] == []


@pytest.mark.slow
@pytest.mark.parametrize("stock, ours", [("DataLoader", "SafeDataLoader"), ("TfmdDL", "SafeDL")])
def test_the_fix_for_shared_memory(stock, ours, monkeypatch):
    monkeypatch.setattr(diagnosis, "shm_free", lambda: 2**20)
    script = f"""
        pass  # HERE
        report = diagnose({stock}(Rows(32, width=2**15), batch_size=8, num_workers=1), 120)
    """
    assert before_and_after(script, "shared-memory", f"{stock} = {ours}")[1] == []


@pytest.mark.slow
def test_the_fix_for_leaking_workers_of_a_safe_loader_bounds_them():
    script = """
        with RAMMonitor() as ram:
            limit = int(ram.peak_mb + 100) * 2**20
        loader = SafeDL(Rows(400, lambda rows, index: rows.kept.append(filled(500))), 8, num_workers=1,
            max_worker_ram=None  # ARGUMENT
        )
        learn, ram = Run(Rows(8)).learner(), RAMTrackerCallback(limit, stop_at=None)
        learn.dls.train = loader
        learn.fit(1, cbs=ram)
        report, result = ram.report(), ram.history.allocated_mb.max()
    """
    before, _, after = before_and_after(script, "worker-leak", "max_worker_ram=")
    assert after < 70 < 150 < before


TABLE = "df = pd.DataFrame({'user': np.arange(400) % 9, 'item': np.arange(400) % 7, 'y': np.float32(1)})"
APPLICATIONS = {
    "Tabular": (TABLE, "from_df(df, cat_names=['user'], cont_names=['item'], y_names='y', num_workers=0)"),
    "Text": (
        "df = pd.DataFrame({'text': ['a cat', 'a big dog'] * 200, 'label': ['cat', 'dog'] * 200})",
        "from_df(df, text_col='text', label_col='label', tok_tfm=BaseTokenizer(), num_workers=0)",
    ),
    "Collab": (TABLE, "from_df(df, num_workers=0)"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", APPLICATIONS)
def test_an_application_is_advised_its_own_loaders(kind, monkeypatch):
    monkeypatch.setattr(loader_facts, "_LISTED_INT", 200_000)  # So that a small table will do
    table, call = APPLICATIONS[kind]
    script = f"""
        {table}
        pass  # HERE
        report = diagnose({kind}DataLoaders.{call}, 0.2)
    """
    assert before_and_after(script, "index-list", f"= Safe{kind}DataLoaders")[1] == []
