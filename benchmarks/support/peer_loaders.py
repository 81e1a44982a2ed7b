"""Five libraries' ways to the same shuffled batches, the lengths of drawings, each from its own storage.

Imports lie in the functions: grain and litdata spawn processes, which should not pay for the others' libraries.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

BATCH_SIZE, WORKERS = 256, 2

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"


class Peer(NamedTuple):
    modules: tuple[str, ...]  # Imported before RAM is counted
    write: Callable[[str, str], None]  # From a Parquet file to the library's storage
    open: Callable[[str], Any]  # From there to a loader with `state_dict` and `load_state_dict`


def length(row: Mapping[str, Any]) -> int:
    return len(row["drawing"])


def lengths(rows: list[Mapping[str, Any]]) -> Any:
    import torch

    return torch.tensor([length(row) for row in rows])


def rows_of(parquet: str) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet as pq

    for block in pq.ParquetFile(parquet).iter_batches():
        yield from block.to_pylist()


TORCH_OPTIONS = {"batch_size": BATCH_SIZE, "shuffle": True, "num_workers": WORKERS, "collate_fn": lengths}


def write_ours(parquet: str, path: str) -> None:
    from fastai_memsafe import SharedFrame

    SharedFrame.from_files(parquet).save(path)


def open_ours(path: str) -> Any:
    from fastai_memsafe import SafeDataLoader, SharedFrame

    return SafeDataLoader(SharedFrame.open(path), seed=0, **TORCH_OPTIONS)


def open_torchdata(path: str) -> Any:
    """It has no storage of its own, so its rows are a list."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(list(rows_of(path)), **TORCH_OPTIONS)


def write_datasets(parquet: str, path: str) -> None:
    from datasets import Dataset

    Dataset.from_parquet(parquet, cache_dir=f"{path}.cache").save_to_disk(path)


def open_datasets(path: str) -> Any:
    """It has no loader of its own, and one that resumes is torchdata's."""
    from datasets import load_from_disk
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(load_from_disk(path), **TORCH_OPTIONS)


def write_grain(parquet: str, path: str) -> None:
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(path, "group_size:1,uncompressed")  # The quickest to read at random
    for row in rows_of(parquet):
        writer.write(pickle.dumps(row))
    writer.close()


class GrainLoader:
    def __init__(self, path: str) -> None:
        import grain

        rows = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(path)).shuffle(seed=0)
        batches = rows.map(pickle.loads).map(length).batch(BATCH_SIZE)
        # Its threads only compete for the interpreter when the rows are in the page cache.
        unthreaded = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        self.batches = iter(unthreaded.mp_prefetch(grain.MultiprocessingOptions(num_workers=WORKERS)))
        self.state_dict, self.load_state_dict = self.batches.get_state, self.batches.set_state

    def __iter__(self) -> Iterator[Any]:
        return self.batches


def write_litdata(parquet: str, path: str) -> None:
    from litdata import optimize

    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = f"{path}.cache"
    optimize(rows_of, [parquet], path, chunk_bytes="16MB", num_workers=1, verbose=False)


def open_litdata(path: str) -> Any:
    from litdata import StreamingDataLoader, StreamingDataset

    return StreamingDataLoader(StreamingDataset(path), **TORCH_OPTIONS)


STATEFUL = "torchdata.stateful_dataloader"
OURS = ("fastai_memsafe.core.frame", "fastai_memsafe.core.loader.torch_loader")
PEERS = {
    "fastai_memsafe": Peer(OURS, write_ours, open_ours),
    "torchdata": Peer(
        (STATEFUL, "pyarrow.parquet"), lambda parquet, path: Path(path).symlink_to(parquet), open_torchdata
    ),
    "datasets": Peer((STATEFUL, "datasets"), write_datasets, open_datasets),
    "grain": Peer(("grain",), write_grain, GrainLoader),
    "litdata": Peer(("litdata",), write_litdata, open_litdata),
}
