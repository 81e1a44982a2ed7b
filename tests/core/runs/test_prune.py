"""What `prune` deletes, and that every run goes on after it."""

import json
import shutil
import sys
import uuid
from pathlib import Path

import pytest
import torch
from places import ROOT
from processes import in_child
from resuming import Crash, Strike, assert_resumes_exactly, crash_elsewhere, interrupted, learner, loop, outcome, saver

from fastai_memsafe import Checkpointer, list_runs
from fastai_memsafe.core.runs.command import main
from fastai_memsafe.core.system.arguments import format_size

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks")


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def kept(home):
    return sorted(int(path.name) for path in Path(home).glob("0*"))


def prune(folder="."):
    return main(["prune", folder, "--yes"])


def test_it_deletes_only_with_yes_and_frees_what_it_said(capsys):
    finished = in_child(lambda: loop("finished", keep=9)[1])
    interrupted("stopped", 7)
    Path("stopped/000004").mkdir()
    Path("stopped/000004/.unfinished").touch()
    Path("stopped/000004/model.pth").write_text("half")
    for foreign in ("stopped/best.pth", "labels/000001/checkpoint.json", "labels/000002/.unfinished"):
        Path(foreign).parent.mkdir(parents=True, exist_ok=True)
        Path(foreign).write_text("{}")
    before = files()
    assert main(["prune", "."]) == 0 and files() == before
    promised = capsys.readouterr().out
    assert prune() == 0 and (kept("finished"), kept("stopped"), kept("labels")) == ([5], [3], [1, 2])
    after = files()
    assert after.items() <= before.items() and Path("stopped/best.pth") in after
    freed = format_size(sum(len(before[path]) for path in before.keys() - after.keys()))
    assert f"would free {freed}" in promised and f"Freed {freed}" in capsys.readouterr().out
    assert loop("stopped")[:2] == (6, finished) and loop("finished", keep=9)[1] == finished
    assert "already finished" in capsys.readouterr().out


@pytest.mark.slow
def test_fine_tune_goes_on_exactly():
    def script(strike):
        learn = learner()
        learn.fine_tune(2, cbs=[saver(keep=9), strike])
        return outcome(learn)

    def between():
        assert prune() == 0 and list(list_runs(".").checkpoints) == [1, 1]

    assert_resumes_exactly(script, Strike("after_step", 15), at=(1, 2), steps=4, between=between)


def test_frozen_weights_stay_while_a_checkpoint_needs_them():
    def model():
        torch.manual_seed(0)
        linear = torch.nn.Linear(2, 2)
        linear.body = torch.nn.Parameter(torch.rand(2**19), requires_grad=False)
        return linear

    in_child(interrupted, "run", 7, model=model())
    needed = sorted(Path("run").glob("frozen-*"))
    orphan = Path(shutil.copy(needed[1], str(needed[1])[:-11] + "00000000.pt"))
    assert (
        prune() == 0 and kept("run") == [3] and not orphan.exists() and sorted(Path("run").glob("frozen-*")) == needed
    )
    assert loop("run", model())[:2] == (6, loop("unbroken", model())[1])


@pytest.mark.parametrize("fault", ["flipped", "missing", "manifest", "later version"])
def test_the_older_ones_stay_if_the_newest_cannot_be_trusted(fault, capsys):
    interrupted("run", 7)
    weights, manifest = Path("run/000003/model.pth"), Path("run/000003/checkpoint.json")
    if fault == "flipped":
        weights.write_bytes(weights.read_bytes()[::-1])
    elif fault == "missing":
        weights.unlink()
    else:
        manifest.write_text("{" if fault == "manifest" else json.dumps({"version": 99}))
    before = files()
    prune()
    assert (
        files() == before
        and ("is damaged" if fault in ("flipped", "missing") else "cannot be read") in capsys.readouterr().out
    )


def test_the_users_files_links_and_a_named_checkpoint_stay():
    interrupted("runs/a", 7)
    Path("runs/a/000001/export.pkl").write_text("mine")
    Path("runs/a/000002").rename("elsewhere")
    Path("runs/a/000002").symlink_to(Path("elsewhere").absolute())
    interrupted("outside", 7)
    Path("runs/link").symlink_to(Path("outside").absolute())
    before = files()
    assert prune("runs") == prune("outside/000001") == 0 and files() == before


def test_a_final_checkpoint_stays_when_its_fit_is_given_more_to_do():
    def train(rounds):
        with Checkpointer("run", {"model": torch.nn.Identity()}, every_batches=1, keep=9) as checkpointer:
            for number in checkpointer.range(rounds):
                if number == 5:
                    raise InterruptedError
                checkpointer.step()

    in_child(train, 2)
    (final,) = list_runs(".").latest
    with pytest.raises(InterruptedError):
        train(9)
    assert prune() == 0 and Path(final).exists()
    assert list_runs(".")[["state", "checkpoints", "epochs"]].values.tolist() == [["stopped", 2, 9]]


@pytest.mark.slow
def test_a_checkpoint_that_a_changed_run_names_stays():
    def script(strike, rate=0.01, **options):
        learner().fit(2, rate, cbs=[saver(**options), strike])

    crash_elsewhere(script, 7, fname="first")
    changed = {
        "rate": 0.001,
        "fname": "second",
        "allow_changes": True,
        "resume": f"models/first/{kept('models/first')[0]:06}",
    }
    crash_elsewhere(script, 5, **changed)
    before = kept("models/first"), kept("models/second")
    assert prune() == 0 and kept("models/first") == before[0] and len(kept("models/second")) < len(before[1])
    script(watch := Crash(), **changed)
    assert watch.trained == ((1, 0), 6)
    assert list_runs(".").why[0].endswith("(continued as models/second#2)")


def test_at_a_url_and_in_older_formats():
    url = f"memory://{uuid.uuid4().hex}"
    interrupted(f"{url}/run", 7)
    assert prune(url) == 0 and list(list_runs(url).checkpoints) == [1]
    assert loop(f"{url}/run")[:2] == (6, loop("unbroken")[1])
    for version in ("v1", "v2"):
        shutil.copytree(ROOT / f"tests/formats/fine-tune-{version}", version)
        shutil.copytree(f"{version}/000006", f"{version}/000005")
        assert prune(version) == 0 and kept(version) == [3, 6]
