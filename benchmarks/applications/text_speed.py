"""Batches of text beside torch's loader over stored token ids, and a second start beside Hugging Face's cached `map`.

All times are CPU time. The texts are those of `language`.
"""

from __future__ import annotations

import resource
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastai.text.all import BaseTokenizer, CategoryBlock, ColReader, DataBlock, TextBlock, compose, defaults
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from benchmarks.applications.language import write_texts
from benchmarks.support.measure import mark, report, report_batches, watch, workspace
from fastai_memsafe import SafeRandomSplitter, SharedFrame, safe_dataloaders

BATCH, SEQ_LEN, CLASSES = 64, 72, 77


def loaders(rows: Any, is_lm: bool, **options: Any) -> Any:
    text = TextBlock.from_df("text", is_lm=is_lm, tok=BaseTokenizer(), n_workers=0, **options)
    getters = [ColReader("text")] if is_lm else [ColReader("text"), ColReader("label")]
    block = DataBlock(text if is_lm else (text, CategoryBlock), getters=getters)
    return safe_dataloaders(block, rows, splitter=SafeRandomSplitter(0.05, seed=0), bs=BATCH, num_workers=0)


class StoredIds(Dataset):
    """The token ids of a dataset, end to end in a mapped file."""

    def __init__(self, dataset: Any, path: Path) -> None:
        texts = [sample[0].numpy() for sample in dataset]
        np.save(path, np.concatenate(texts))
        self.ids = np.asarray(np.load(path, mmap_mode="c"))
        self.bounds = list(pairwise(np.cumsum([0, *map(len, texts)]).tolist()))


class Windows(StoredIds):
    def __len__(self) -> int:
        return (len(self.ids) - 1) // SEQ_LEN

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        ids = torch.from_numpy(self.ids[index * SEQ_LEN : (index + 1) * SEQ_LEN + 1])
        return ids[:-1], ids[1:]


class Queries(StoredIds):
    def __len__(self) -> int:
        return len(self.bounds)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        start, stop = self.bounds[index]
        return torch.from_numpy(self.ids[start:stop]), index % CLASSES


def pad(samples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    return pad_sequence([x for x, _ in samples], True, 1), torch.tensor([y for _, y in samples])


def batches(folder: Path, megabytes: int) -> None:
    write_texts(folder / "reviews.parquet", megabytes)
    reviews = pd.read_parquet(folder / "reviews.parquet")
    ours = loaders(reviews, is_lm=True, rules=[]).train
    peer = DataLoader(Windows(ours.dataset, folder / "reviews.npy"), BATCH, shuffle=True, drop_last=True)
    report_batches(f"A language model's batch, {BATCH} x {SEQ_LEN}", ours, peer, "torch's loader", at_most=0.5)

    chance = np.random.default_rng(0)
    queries = pd.DataFrame({"text": [" ".join(text.split()[: chance.integers(3, 25)]) for text in reviews["text"]]})
    queries["label"] = [f"topic {number}" for number in chance.integers(0, CLASSES, len(queries))]
    ours = loaders(queries, is_lm=False, rules=[]).train
    peer = DataLoader(Queries(ours.dataset, folder / "queries.npy"), BATCH, True, collate_fn=pad, drop_last=True)
    report_batches(f"A classifier's batch of {BATCH} queries", ours, peer, "torch's loader", at_most=1)


def our_start(folder: Path) -> Callable[[], object]:
    rows = SharedFrame.from_files(folder / "corpus.parquet", cache=folder / "ours")
    return lambda: next(iter(loaders(rows, is_lm=True).train))


def with_tokens(block: dict[str, list[str]]) -> dict[str, list[list[str]]]:
    return {"tokens": list(BaseTokenizer()(map(compose(*defaults.text_proc_rules), block["text"])))}


def hugging_faces_start(folder: Path) -> Callable[[], object]:
    import datasets

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_parquet(str(folder / "corpus.parquet"), cache_dir=str(folder / "theirs"))
    return lambda: rows.map(with_tokens, batched=True)


def start(folder: str, is_ours: bool) -> None:
    run = (our_start if is_ours else hugging_faces_start)(Path(folder))
    mark("read")
    before = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
    run()
    mark("started", seconds=sum(resource.getrusage(resource.RUSAGE_SELF)[:2]) - before)


def starts(folder: Path, megabytes: int) -> None:
    """Each is a process of its own, as after a kill, and uses fastai's default rules."""
    write_texts(folder / "corpus.parquet", megabytes)
    for name, is_ours in (("ours, to the first batch", True), ("Hugging Face's map", False)):
        runs = (watch(__name__, "start", str(folder), is_ours, every=1)[0] for _ in range(2))
        first, second = (marks["started"]["seconds"] for marks in runs)
        report(
            f"A second start on {megabytes} MB of text: {name}",
            f"{second:.2f} s of CPU after {first:.1f} s, {second / first:.1%}",
            *(("under 5%", second < 0.05 * first) if is_ours else ()),
        )


def main(quick: bool = False) -> None:
    torch.set_num_threads(1)  # Idle threads spin, which would count as CPU time.
    with workspace(0.1 if quick else 1.5) as folder:
        batches(folder, 1 if quick else 10)
        starts(folder, 1 if quick else 100)
