"""What workers inherit, what ends with them, and how they are shed and shared."""

import io
import logging
import os
import random
import signal
import subprocess
import sys
import tarfile
import threading
import time
import zipfile
from contextlib import ExitStack, suppress
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import psutil
import pytest
from doodles import epoch_of
from items import Numbers, loader, messages
from processes import Child, has_ended, in_child, wait_until
from torch.utils.data import get_worker_info

from fastai_memsafe import SafeDL
from fastai_memsafe.core.workers.relief import WorkerRelief
from fastai_memsafe.core.workers.waiting import while_waiting

SIZE = 9000  # More than Python's buffer


def content(i):
    return bytes([i]) * SIZE


def tar_reader(files):
    with tarfile.open("data", "w") as archive:
        for i in range(40):
            member = tarfile.TarInfo(str(i))
            member.size = SIZE
            archive.addfile(member, io.BytesIO(content(i)))
    archive = files.enter_context(tarfile.open("data"))  # noqa: SIM115
    return lambda i: archive.extractfile(str(i)).read()


def zip_reader(files):
    with zipfile.ZipFile("data", "w") as archive:
        for i in range(40):
            archive.writestr(str(i), content(i))
    archive = files.enter_context(zipfile.ZipFile("data"))
    return lambda i: archive.read(str(i))


def plain_reader(files, mode="rb"):
    Path("data").write_bytes(b"".join(map(content, range(40))))
    file = files.enter_context(open("data", mode))  # noqa: SIM115
    Path("data").unlink()

    def read(i):
        file.seek(i * SIZE)
        time.sleep(0.001)  # Another worker gets its turn.
        return file.read(SIZE)

    return read


@pytest.mark.slow
@pytest.mark.parametrize("reader", [tar_reader, zip_reader, plain_reader, lambda files: plain_reader(files, "r+b")])
def test_a_file_that_was_opened_once_gives_every_item_its_own_bytes(reader, recwarn):
    with ExitStack() as files:
        read = reader(files)
        assert read(3) == content(3)
        dl = SafeDL(list(range(40)) * 5, bs=4, shuffle=True, num_workers=3, after_item=lambda i: read(i) == content(i))
        assert all(batch.all() for batch in dl) and messages(recwarn) == []


def test_a_worker_reads_on_from_the_fork_and_leaves_the_parents_offset():
    Path("data").write_bytes(bytes(range(100)))
    with open("data", "rb", buffering=0) as file:
        file.seek(10)
        assert [int(i) for i in SafeDL(range(4), 1, num_workers=2, after_item=lambda _: file.read(1)[0])] == [
            10,
            10,
            11,
            11,
        ]
        assert file.tell() == 10


@pytest.mark.parametrize("mode", ["w", "w+", "a"])
def test_workers_do_not_overwrite_each_others_lines_in_a_log(mode):
    with open("log", mode, buffering=1) as log:
        list(SafeDL(range(20), 2, num_workers=2, after_item=lambda i: log.write(f"{i}\n")))
    assert sorted(map(int, Path("log").read_text().split())) == list(range(20))


@pytest.mark.parametrize("route", ["print", "logging"])
def test_a_stream_that_another_thread_holds_at_the_fork(route):
    class Stuck(io.FileIO):
        def write(self, data):
            if threading.current_thread() is not threading.main_thread():
                is_held.set()
                time.sleep(600)
            return super().write(data)

    class Stream(io.TextIOWrapper):
        def flush(self):  # The parent flushes before a fork, and the lock has to be taken just after that.
            if get_worker_info():
                super().flush()

    def run():
        stream = Stream(io.BufferedWriter(Stuck("out", "w")), write_through=True)
        threading.Thread(target=stream.buffer.write, args=(bytes(10**6),), daemon=True).start()
        assert is_held.wait(60), "the buffer took it all"
        log = logging.getLogger("items")
        log.addHandler(logging.StreamHandler(stream if route == "logging" else io.StringIO()))
        sys.stdout = stream if route == "print" else sys.stdout
        say = print if route == "print" else log.error
        return len(list(SafeDL(range(2), 1, num_workers=1, stall_seconds=10, after_item=lambda i: say(i) or i)))

    is_held = threading.Event()
    assert in_child(run) == 2 and Path("out").read_text().split() == ["0", "1"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("ending", ["stall", "worker killed", "parent killed", "break"])
def test_a_workers_programs_end_with_it(ending):
    def convert():
        program = subprocess.Popen(["sleep", "600"], start_new_session=ending == "stall")
        Path("pids.partial").write_text(f"{os.getpid()} {program.pid}")
        Path("pids.partial").rename("pids")
        program.wait()

    def run():
        for _ in SafeDL(Numbers(convert), 8, num_workers=1, stall_seconds=1 if ending == "stall" else 300):
            if ending == "break":
                wait_until(Path("pids").exists)
                break
        time.sleep(600)

    main = Child(run)
    wait_until(Path("pids").exists)
    worker, program = map(int, Path("pids").read_text().split())
    try:
        if ending.endswith("killed"):
            os.kill(worker if ending == "worker killed" else main.pid, signal.SIGKILL)
        wait_until(lambda: has_ended(worker) and has_ended(program))
    finally:
        os.kill(main.pid, signal.SIGKILL)
        main.wait()


def test_another_child_of_the_parent_does_not_keep_workers_alive():
    def run():
        batches = iter(loader(Numbers(), 1))
        next(batches)
        (worker,) = psutil.Process().children()
        worker.suspend()
        Path("pids").write_text(f"{worker.pid} {Child(time.sleep, 600).pid}")
        os._exit(0)

    Child(run).wait()
    worker, other = map(int, Path("pids").read_text().split())
    try:
        wait_until(lambda: has_ended(worker))
    finally:
        os.kill(other, signal.SIGKILL)


def test_workers_outlive_the_thread_that_started_them(recwarn):
    batches, first = iter(loader(Numbers())), []
    thread = threading.Thread(target=lambda: first.append(next(batches)))
    thread.start()
    thread.join()
    wait_until(lambda: not Path(f"/proc/self/task/{thread.native_id}").exists())
    assert epoch_of(chain(first, batches)) == epoch_of(loader(Numbers(), 0)) and messages(recwarn) == []


@pytest.mark.slow
def test_relief_replaces_workers_and_then_runs_fewer(recwarn):
    def run():
        dl, undisturbed, relief = loader(Numbers(n=80), 4), loader(Numbers(n=80), 0), WorkerRelief()
        batches, counts = [], []
        for batch in dl:
            batches.append(batch)
            if len(batches) == 2:
                assert relief.replace() == 4 and psutil.Process().children() == []
            if len(batches) in (4, 8):
                counts.append(len(psutil.Process().children()))
                assert relief.run_fewer()
        assert counts == [4, 2] and epoch_of(batches) == epoch_of(undisturbed)
        assert next(relief.running for _ in dl) == 1
        assert [relief.run_fewer() for _ in dl][:2] == [True, False]
        relief.end()
        assert next(relief.running for _ in dl) == 4 and messages(recwarn) == []

    in_child(run)


@pytest.mark.slow
def test_workers_keep_to_an_allowance_with_no_look_from_the_guard(recwarn):
    leaked = []

    def leak(i):
        leaked.append(np.ones(2**20, np.uint8))
        return len(leaked)

    relief = WorkerRelief()
    try:
        relief.allow(2 * 64 * 2**20)
        held = [
            (int(batch.max()), relief.growths()) for batch in SafeDL(range(320), 16, num_workers=2, after_item=leak)
        ]
    finally:
        relief.end()
    assert 16 < max(megabytes for megabytes, _ in held) <= 64 and relief.replaced >= 4 and messages(recwarn) == []
    assert 15 * 2**20 < max(growth for _, growths in held for growth in growths) < 64 * 2**20


def test_relief_during_a_wait(recwarn):
    relief = WorkerRelief()
    try:
        with while_waiting(lambda: Path("struck").exists() and not relief.replaced and relief.run_fewer()):
            assert epoch_of(loader(Numbers(lambda: time.sleep(600)))) == epoch_of(loader(Numbers(), 0))
    finally:
        relief.end()
    assert relief.replaced == 2 and messages(recwarn) == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [0, 1])
def test_several_loaders_with_more_workers_than_cores_through_kills_and_a_hang(seed):
    def run(workers):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        dice, relief = random.Random(seed), WorkerRelief()
        options = [{"prefetch_factor": factor, "stall_seconds": 1} for factor in (1, 2, 3)]
        training = [loader(Numbers(n=n), workers, **more) for n, more in zip((12, 30, 50), options, strict=True)]
        streams, validation, seen = (
            [chain.from_iterable(repeat(dl)) for dl in training],
            loader(Numbers(n=8), workers),
            [],
        )
        for step, batches in enumerate(islice(zip(*streams, strict=False), 20)):
            seen += [batches, *(validation if step % 7 == 6 else ())]
            with suppress(IndexError, psutil.Error):
                if step == 10:
                    relief.replace()
                elif step % 3 == 0:
                    dice.choice(psutil.Process().children()).send_signal(signal.SIGKILL if step else signal.SIGSTOP)
        return epoch_of(seen)

    assert in_child(run, 3) == in_child(run, 0)


@pytest.mark.slow
def test_a_pass_that_is_left_open_ends_quietly():
    code = """
from fastai_memsafe import SafeDataLoader
batches = iter(SafeDataLoader(range(100), 4, num_workers=1, persistent_workers=True))
next(batches)
import torch._dynamo  # As every optimizer does. Python then empties the modules before it closes the pass.
"""
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
