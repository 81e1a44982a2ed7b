"""RAM from the files to the end of a pass with 4 workers, against stock fastai. Also draws the README's figure."""

from __future__ import annotations

import glob
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from fastai.vision.all import CategoryBlock, DataBlock, RandomSplitter, TransformBlock, parent_label

from benchmarks.support.measure import ROOT, mark, report, watch, workspace
from benchmarks.support.pipelines import light, our_loaders, stock_loaders
from benchmarks.support.rows import CLASSES, linked_csvs
from fastai_memsafe import SafeRandomSplitter, SharedFrame, SharedList, safe_dataloaders


def _one_pass(dls: Any) -> None:
    mark("loaders")
    warm, last = len(dls.train) // 10, len(dls.train) - 20
    for number, _ in enumerate(dls.train):
        if number in (warm, last):
            mark("warm" if number == warm else "late")
    mark("end")


def from_files(pattern: str, stock: bool) -> None:
    mark("imported")
    if stock:
        df = pd.concat(map(pd.read_csv, sorted(glob.glob(pattern))), ignore_index=True)
        _one_pass(stock_loaders(df, num_workers=4))
    else:
        _one_pass(our_loaders(SharedFrame.from_files(pattern), num_workers=4))


def from_paths(n: int, stock: bool) -> None:
    mark("imported")
    paths = (Path(f"train/class {i % CLASSES}/{i}.png") for i in range(n))
    blocks = (TransformBlock(lambda path: light(str(path))), CategoryBlock)
    dblock = DataBlock(blocks, get_y=parent_label, splitter=(RandomSplitter if stock else SafeRandomSplitter)(0.01, 0))
    options = {"bs": 256, "num_workers": 2}
    _one_pass(
        dblock.dataloaders(list(paths), **options) if stock else safe_dataloaders(dblock, SharedList(paths), **options)
    )


def _report_workers(label: str, marks: dict[str, Any], stock: bool) -> None:
    warm, late = marks["warm"]["private"], marks["late"]["private"]
    largest, growth = max(late.values()), max(late[pid] - warm[pid] for pid in late)
    result = f"{largest:.0f} MB, {growth:+.1f} MB after warm-up"
    target = () if stock else ("at most 40 MB, under +5 MB", largest <= 40 and growth < 5)
    report(f"Private memory of a worker, {label}", result, *target)


def _draw(peaks: dict[bool, dict[int, float]], file: Path) -> None:
    figure, ax = plt.subplots(figsize=(7, 3), layout="constrained")
    for stock, label, colour in ((True, "stock fastai", "#c44e52"), (False, "fastai_memsafe", "#4c72b0")):
        ax.plot(list(peaks[stock]), list(peaks[stock].values()), "o-", label=label, color=colour)
        for n, peak in peaks[stock].items():
            side = "right" if stock else "left"
            ax.annotate(f"{peak:,.0f} MB", (n, peak), (0, 5), textcoords="offset points", ha=side, color=colour)
    sizes = sorted({*peaks[True], *peaks[False]})
    ax.set(xscale="log", xlabel="Rows, from CSV files through one epoch with 4 workers")
    ax.set(ylabel="Peak RAM and page tables (MB)", ylim=(0, 1.15 * max(peaks[True].values())))
    ax.set_xticks(sizes, [f"{n:,}" for n in sizes])
    ax.minorticks_off()
    ax.margins(x=0.12)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, loc="upper right")
    figure.savefig(file, dpi=110)


def _measure_pass(n: int, stock: bool) -> float:
    """The peak of RAM plus page tables, above the imports."""
    with workspace(n * 800 / 2**30) as folder:
        marks, readings = watch(__name__, "from_files", linked_csvs(folder, n), stock)
    label = f"{'stock fastai' if stock else 'fastai_memsafe'}, {n:,} rows"
    peak = max([*readings, *marks.values()], key=lambda reading: reading["extra"] + reading["page_tables"])
    page_tables = peak["page_tables"] - marks["imported"]["page_tables"]
    total = peak["extra"] + page_tables
    target = () if stock else ("at most 200 MB", total <= 200)
    result = f"{total:,.0f} MB, of which page tables {page_tables:.0f} MB"
    report(f"Peak extra RAM plus page tables, {label}", result, *target)
    _report_workers(label, marks, stock)
    return total


def main(quick: bool = False) -> None:
    small = 50_000 if quick else 1_000_000
    sizes = {True: [small // 10, 3 * small // 10, small], False: [small // 10, small, 10 * small]}
    peaks = {stock: {n: _measure_pass(n, stock) for n in sizes[stock] if n >= 50_000} for stock in sizes}
    if not quick:
        _draw(peaks, ROOT / "docs" / "ram.png")
    for stock in (True, False):
        marks, _ = watch(__name__, "from_paths", small, stock)
        _report_workers(f"{'stock fastai' if stock else 'fastai_memsafe'}, {small:,} paths", marks, stock)
