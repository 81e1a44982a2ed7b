"""Spawned workers give the batches of forked ones. Each costs seconds to start, so a test does much with a few."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
from doodles import epoch_of, image_block, table
from fastai.tabular.all import Categorify, Normalize
from fastai.text.all import DataBlock, TextBlock
from places import ROOT
from processes import Child, has_ended, in_child, wait_until
from texts import SPACES
from torch_items import Noisy, Resumable, batches

from fastai_memsafe import SafeDataLoader, SafeTabularDataLoaders, SharedFrame, safe_dataloaders
from fastai_memsafe.core.system.handover import handing_over

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Loader worker")


@pytest.fixture
def without_fastai(monkeypatch):
    """A spawned worker imports the modules of fastai that its parent has, which takes seconds."""
    for name in [name for name in sys.modules if name.startswith("fastai.")]:
        monkeypatch.delitem(sys.modules, name)


def script(code, timeout=200):
    Path("script.py").write_text(textwrap.dedent(code))
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests" / "support"), os.environ.get("PYTHONPATH", "")])
    options = {"env": {**os.environ, "PYTHONPATH": paths}, "capture_output": True, "text": True, "timeout": timeout}
    return subprocess.run([sys.executable, "script.py"], **options)


@pytest.mark.usefixtures("without_fastai")
def test_a_spawned_worker_lasts_and_sees_the_datasets_changes():
    def loader(method):
        def collate(items):
            return items, scale, len(rows[:1]) and rows.iloc[1]["word"], os.getpid()

        return SafeDataLoader(
            Noisy(), 4, True, num_workers=1, collate_fn=collate, multiprocessing_context=method, seed=0
        )

    rows, pids = SharedFrame(pd.DataFrame({"word": ["a", "b"]})), set()
    spawned, forked = loader("spawn"), loader("fork")
    for scale in (1, 2, 3):
        spawned.dataset.shift = forked.dataset.shift = 100 * scale
        if scale == 2:
            next(iter(spawned)), next(iter(forked))  # What the worker had begun is thrown away.
        made = list(spawned)
        assert batches(batch[:3] for batch in made) == batches(batch[:3] for batch in forked) and made[0][1] == scale
        pids |= {batch[3] for batch in made}
    assert len(pids) == 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.usefixtures("without_fastai")
def test_faults_change_no_batch(method):
    def run():
        multiprocessing.set_forkserver_preload(["torch"])  # Or each of its five workers would import that again.
        for build, faults in ((Noisy, {3: "kill", 17: "hang"}), (Resumable, {9: "exit"})):
            options = {"batch_size": 4, "num_workers": 1, "seed": 0, "stall_seconds": 1.5}
            struck = SafeDataLoader(build(24, faults), multiprocessing_context=method, **options)
            assert batches(struck) == batches(SafeDataLoader(build(24), **options))
            assert all(Path(f"struck-{index}").exists() for index in faults)

    in_child(run)


@pytest.mark.slow
@pytest.mark.usefixtures("without_fastai")
def test_a_spawned_worker_ends_with_its_parent():
    def run():
        list(SafeDataLoader(Noisy(faults={0: "hang"}), num_workers=1, multiprocessing_context="spawn"))

    main = Child(run)
    wait_until(Path("struck-0").exists)
    children = psutil.Process(main.pid).children()
    os.kill(main.pid, 9)
    main.wait()
    wait_until(lambda: all(has_ended(child.pid) for child in children))


@pytest.mark.slow
@pytest.mark.usefixtures("without_fastai")
def test_a_shared_value_is_sent_and_a_lock_is_refused_by_name():
    def count(items):
        with counted.get_lock():
            counted.value += len(items)

    counted, lock = multiprocessing.get_context("spawn").Value("i", 0), threading.Lock()
    dl = SafeDataLoader(range(6), 2, num_workers=1, collate_fn=count, multiprocessing_context="spawn")
    assert list(dl) == list(dl) == [None] * 3 and counted.value == 12
    with pytest.raises(TypeError, match=r"cannot be sent to a spawned worker.*worker_init_fn"):
        list(SafeDataLoader(range(6), num_workers=1, collate_fn=lambda _: lock, multiprocessing_context="spawn"))


def test_a_saved_store_is_sent_by_its_path_while_that_holds_it():
    SharedFrame(table(2000)).save("rows.frame")
    rows = SharedFrame.open("rows.frame")
    with handing_over():
        by_path = pickle.dumps(rows)
    assert len(by_path) < 2000 and pickle.loads(by_path).iloc[7]["key_id"] == rows.iloc[7]["key_id"]
    rows[:5].save("rows.frame")
    with pytest.raises(ValueError, match="was replaced"):
        pickle.loads(by_path)


def applications():
    numbers = pd.DataFrame({"kind": list("abc") * 20, "size": range(60), "y": list("pq") * 30})
    texts = pd.DataFrame({"text": [" ".join("abcde"[: 1 + i % 5]) for i in range(60)]})
    words = DataBlock(TextBlock.from_df("text", is_lm=True, tok=SPACES, min_freq=1), get_x=lambda row: row["text"])
    table_options = {"procs": [Categorify, Normalize], "cat_names": ["kind"], "y_names": "y"}
    return {
        "images": lambda **options: safe_dataloaders(image_block(), table(), **options),
        "table": lambda **options: SafeTabularDataLoaders.from_df(numbers, **table_options, **options),
        "language": lambda **options: safe_dataloaders(words, texts, seq_len=4, **options),
    }


@pytest.mark.slow
def test_fastais_applications():
    def loader(build, method):
        torch.manual_seed(0)
        return build(bs=8, seed=0, num_workers=1, multiprocessing_context=method).train

    crew = None  # One worker serves them all, since it takes seconds to import fastai.
    for name, build in applications().items():
        spawned, forked = loader(build, "spawn"), loader(build, "fork")
        spawned._idle_crew = crew
        assert [epoch_of(spawned) for _ in range(2)] == [epoch_of(forked) for _ in range(2)], name
        crew = spawned._idle_crew


OTHER_SYSTEM = """
    import os, select, signal, sys, collections, warnings, multiprocessing.connection, torch, pyarrow, psutil
    from torch_items import Noisy, batches
    from fastai_memsafe import SafeDataLoader
    sys.platform = "darwin"
    del os.posix_fallocate, os.memfd_create, os.pread, os.preadv, select.poll, signal.SIGUSR2
    Pair = collections.namedtuple("Pair", "items pid")
    def collate(items):
        return Pair(items, os.getpid())
"""


@pytest.mark.slow
def test_without_linuxs_calls_a_script_gets_workers_and_its_own_classes_back():
    done = script(
        OTHER_SYSTEM
        + """
    if __name__ == "__main__":
        options = {"collate_fn": collate, "seed": 0, "stall_seconds": 1}
        made = list(SafeDataLoader(Noisy(faults={9: "hang"}), 4, num_workers=1, **options))
        alone = list(SafeDataLoader(Noisy(), 4, **options))
        assert type(made[0]) is Pair and len({batch.pid for batch in made} - {os.getpid()}) == 2
        assert batches(batch.items for batch in made) == batches(batch.items for batch in alone)
    """
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_script_without_a_main_guard_is_told_so():
    done = script("""
    from fastai_memsafe import SafeDataLoader
    list(SafeDataLoader(list(range(10**5)), num_workers=1, multiprocessing_context="spawn"))
    """)
    assert done.returncode == 1 and "A spawned worker exited with code 1 as it started" in done.stderr


@pytest.mark.slow
def test_a_script_that_never_asked_for_workers_needs_no_guard_and_keeps_its_patches():
    done = script("""
    import math, sys
    from fastai_memsafe import SafeDL
    print("started", flush=True)
    sys.platform = "darwin"
    dl = SafeDL(range(1, 7), 2, num_workers=1, collate_fn=lambda items: (math.floor(items[0]),))
    print(*(batch[0] for batch in dl), len(dl._idle_crew.workers))
    math.floor = lambda number: -number
    print(*(batch[0] for batch in dl))
    """)
    assert done.stdout.split() == ["started", "1", "3", "5", "1", "-1", "-3", "-5"], done.stderr
    assert done.stderr.count("A spawned worker makes other batches") == 1
