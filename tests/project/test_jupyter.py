"""Real Jupyter kernels."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from places import ROOT
from processes import wait_until

from fastai_memsafe.demo import generated_doodles

pytestmark = pytest.mark.slow


class Kernel:
    def __init__(self):
        from jupyter_client import KernelManager

        self.manager = KernelManager(kernel_name="python3")
        self.manager.start_kernel(env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)

    def start(self, code):
        self.request = self.client.execute(code, stop_on_error=False)

    def output(self):
        """All that the running cell prints, shows or raises."""
        parts = []
        while True:
            message = self.client.get_iopub_msg(timeout=200)
            content = message["content"]
            if message["parent_header"].get("msg_id") != self.request:
                continue
            if content.get("execution_state") == "idle":
                return "\n".join(parts)
            parts += [content.get("text", ""), *map(str, content.get("data", {}).values())]
            parts += [f"RAISED {content['ename']}: {content['evalue']}"] if "ename" in content else []

    def run(self, code):
        self.start(code)
        output = self.output()
        assert "RAISED" not in output, output[-3000:]
        return output

    def restart(self):
        self.manager.restart_kernel(now=True)
        self.client.wait_for_ready(timeout=120)


@pytest.fixture
def kernel():
    kernel = Kernel()
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


SETUP = """
import time
from pathlib import Path
from fastai.callback.core import Callback
from resuming import learner, outcome, saver
from fastai_memsafe import RAMTrackerCallback

class WaitForTheButton(Callback):
    steps = 0

    def identity(self):
        return {}

    def after_step(self):
        self.steps += 1

    def after_backward(self):
        if self.train_iter == 8 and not Path("waiting").exists():
            Path("waiting").touch()
            while not self.periodic_save._saver.timer.signals.pending:
                time.sleep(0.01)
"""
TRAIN = """
learn = learner(workers=1, path=folder)
learn.fit_one_cycle(3, cbs=[RAMTrackerCallback(), saver(every_batches=1000), button := WaitForTheButton()])
print(f"Trained {button.steps} steps.")
Path(folder, "outcome").write_text(repr(outcome(learn)))
"""


def test_interrupt_restart_and_run_the_cell_again(kernel):
    kernel.run(SETUP + "folder = 'run'")
    kernel.start(TRAIN)
    wait_until(Path("waiting").exists)
    kernel.manager.interrupt_kernel()
    assert "RAISED KeyboardInterrupt" in kernel.output()
    kernel.restart()
    kernel.run(SETUP + "folder = 'run'")
    output = kernel.run(TRAIN)
    assert "Resuming at epoch 1, batch 3," in output and "Trained 9 steps." in output
    last_table = output[output.rindex("<table") :]
    assert "ram_mb" in last_table and last_table.count("<tr") == 4
    kernel.run("folder = 'unbroken'" + TRAIN)
    assert Path("run/outcome").read_text() == Path("unbroken/outcome").read_text()


def test_the_kaggle_notebook_over_two_versions(kernel, tmp_path):
    import nbformat

    doodles = generated_doodles(400).assign(
        countrycode="NA", key_id=9 * 10**15 + np.arange(400), timestamp="2017-03-08"
    )
    doodles = doodles.assign(recognized=np.arange(400) % 11 > 0, word=doodles["word"].replace("wave", "ocean wave"))
    (files := Path("input/quickdraw-doodle-recognition/train_simplified")).mkdir(parents=True)
    for word, rows in doodles.groupby("word"):
        rows.to_csv(files / f"{word}.csv", index=False)
    doodles[["key_id", "countrycode", "drawing"]].head(30).to_csv(files.parent / "test_simplified.csv", index=False)
    cells = [c.source for c in nbformat.read(ROOT / "examples/kaggle_doodles.ipynb", 4).cells if c.cell_type == "code"]
    small = "INPUT, OUTPUT, SCRATCH = Path('input'), Path('working'), Path('temp')\n"
    small += "SIZE, BS, N_FOLDS, EPOCHS, EPOCH_SIZE = 32, 16, 20, 2, 64"
    time_runs_out = """
from fastai.callback.core import Callback
class Clock(Callback):
    steps = 0
    def identity(self): return {}
    def after_step(self):
        self.steps += 1
        if self.train_iter == 5: saver._saver.timer.deadline = 0
learn.add_cb(clock := Clock())
"""

    def version(before_training):
        inputs = {path: path.stat().st_mtime_ns for path in Path("input").rglob("*")}
        output = "".join(map(kernel.run, ["%reset -f", *cells[:2], small, *cells[2:4], before_training, *cells[4:]]))
        assert inputs == {path: path.stat().st_mtime_ns for path in Path("input").rglob("*")}
        submission = pd.read_csv("working/submission.csv")
        assert list(submission) == ["key_id", "word"] and submission["key_id"].equals(doodles["key_id"].head(30))
        assert all(len(set(cell.split(" ")) & {*doodles["word"], "ocean_wave"}) == 3 for cell in submission["word"])
        assert not list(Path("working").rglob("*.frame"))
        return output

    assert "Run another version" in version(time_runs_out)
    Path("working").rename("input/version-1")
    output = version(time_runs_out.replace("== 5", "< 0")) + kernel.run("print(clock.steps, 'steps')")
    assert "Resuming at epoch 1, batch 2," in output and "Training is finished." in output and "2 steps" in output
