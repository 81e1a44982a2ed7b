"""URLs, network mounts and read errors, and runs that must not train unprotected."""

import errno
import os
import re
import shutil
import signal
import subprocess
import time
import uuid
import warnings
from pathlib import Path

import pytest
import torch
from fastai.vision import all as fa
from processes import in_child
from resuming import At, Strike, crash, finish, interrupted, learner, loop, outcome, resume, run, saver, trained_by

from fastai_memsafe.core.checkpoint import home, location, spare
from fastai_memsafe.core.checkpoint.home import Home
from fastai_memsafe.core.checkpoint.timing import process_age

HOME = Path("models/checkpoint")


def fit(watch, cbs=(), **options):
    learn = learner()
    learn.fit(2, cbs=[saver(**options), watch, *cbs])
    return outcome(learn)


def test_a_url_is_all_that_a_resume_needs():
    interrupted(url := f"memory://{uuid.uuid4()}/run", 5)
    first, bias, checkpointer = loop(url)
    assert os.listdir() == [] and (first, bias) == (4, loop("unbroken")[1])
    assert torch.load(checkpointer.last_saved_path)["model"]["bias"].tolist() == bias
    with pytest.raises(ValueError, match="Give the URL as a string"):
        loop(Path(url))


def test_a_place_that_could_not_be_resumed_from_is_refused(tmp_path):
    with pytest.raises(OSError, match="not listed afterwards"):
        loop(f"dir::local://{tmp_path}/run", each_step=pytest.fail)
    with pytest.raises(ValueError, match="Give the URL as a string"):
        location.location_of(Path("s3://bucket/run"), parent=Path("models"))


@pytest.mark.slow
def test_finished_fits_bring_the_last_best_model_to_another_machine(tmp_path):
    def script(watch):
        learn = learner()
        for rate in (1e-3, 1e-2):
            learn.fit(1, rate, cbs=[saver(fname=f"local://{tmp_path}/run"), fa.SaveModelCallback(), watch])
        return Path("models/model.pth").read_bytes(), watch.trained[1]

    best, steps = finish(script, folder="first")
    assert steps == 12 and finish(script, folder="second") == finish(script, folder="first") == (best, 0)


def test_a_run_stops_once_another_has_taken_its_url():
    url = f"memory://{uuid.uuid4()}/run"
    with pytest.raises(RuntimeError, match="Another run has begun"):
        loop(url, each_step=lambda: Home(location.Url(url)))


def test_no_folder_is_renamed_and_no_file_linked(monkeypatch):
    def replace(source, target, usual=os.replace):
        assert not os.path.isdir(source)
        usual(source, target)

    monkeypatch.setattr(os, "replace", replace), monkeypatch.setattr(os, "rename", replace)
    monkeypatch.delattr(os, "link")
    interrupted("run", 7, keep=1)
    assert loop("run", keep=1)[0] == 6 and len(list(Path("run").glob("0*"))) == 1


def test_only_our_own_leftovers_are_swept():
    interrupted("run", 3)
    for name in ("000002/.unfinished", "000002/state.pt", "2024/photo.png"):
        location.put_text(Path("run", name), "half")
    assert loop("run")[0] == 2
    assert not Path("run/000002").exists() and Path("run/2024/photo.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.pth", "checkpoint.json", "record.json"])
def test_a_read_error_is_waited_out_or_raised(name, monkeypatch):
    def failing(place, mode, usual=location._open):
        if place.name == name and mode == "rb" and next(errors, None):
            raise OSError(errno.EIO, "Input/output error")
        return usual(place, mode)

    interrupted("run", 5)
    monkeypatch.setattr(location, "_open", failing), monkeypatch.setattr(location, "PATIENCE", 0.5)
    errors = iter(lambda: True, False)
    with pytest.raises(OSError, match=f"{name} has failed.*Input/output"):
        loop("run")
    errors = iter([True, True])
    assert loop("run")[0] == 4


@pytest.mark.parametrize("name", ["state.pt", "checkpoint.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")])
@pytest.mark.filterwarnings("ignore:.*is corrupt")
def test_damage_costs_one_checkpoint_and_never_starts_the_run_again(name, damage):
    interrupted("run", 5)
    damage(Path("run/000002", name))
    steps = []
    interrupted("run", 3, each_step=lambda: steps.append(1))
    assert len(steps) == 1
    damage(Path("run/000001", name))
    with pytest.raises(ValueError, match=r"no whole one left.*resume=False"):
        loop("run")
    assert loop("run", resume=False)[0] == 0


def test_a_missing_resume_folder_is_refused():
    with pytest.raises(FileNotFoundError, match=r"'last-verison' does not exist"):
        loop("run", resume="last-verison", each_step=pytest.fail)


def test_a_resume_folder_without_these_checkpoints_is_refused_unless_it_has_others():
    Path("empty").mkdir()
    with pytest.raises(FileNotFoundError, match="'empty' holds no checkpoints"):
        loop("run", resume="empty", each_step=pytest.fail)
    interrupted("input/version-1/run", 5)
    with pytest.raises(FileNotFoundError, match="resume='input/version-1/run'"):
        loop("run", resume="input", each_step=pytest.fail)
    assert loop("run", resume="input/version-1/run")[0] == 4
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert loop("second stage", resume="input/version-1")[0] == loop("new/run", resume="new")[0] == 0


def test_a_run_that_has_its_own_checkpoint_needs_its_resume_folder_no_more(capsys):
    interrupted("earlier", 5)
    in_child(interrupted, "run", 7, resume="earlier")
    shutil.rmtree("earlier")
    assert in_child(lambda: [loop(name, resume="earlier")[0] for name in ("run", "second stage")]) == [6, 0]
    loop("run", resume="earlier")
    assert "already finished" in capsys.readouterr().out


@pytest.fixture
def refused(monkeypatch, tmp_path):
    """Gives the numbers of the checkpoints that the folder `run` is to refuse. Spare ones go to `scratch`."""

    def put(place, write, usual=home.put):
        if place.parent.parent.name == "run" and int(place.parent.name) in numbers:
            raise PermissionError("The token has expired")
        return usual(place, write)

    numbers = set()
    Path("scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch")), monkeypatch.setattr(home, "put", put)
    return numbers


@pytest.mark.filterwarnings("ignore:.*could not be saved")
@pytest.mark.parametrize("is_url", [False, True])
@pytest.mark.parametrize(
    ("minutes", "message", "then"),
    [(0, "Training stops", "Resuming at epoch 0, batch [68]"), (30, "has finished", "already finished")],
)
def test_a_run_whose_saves_keep_failing_ends_and_goes_on_from_a_spare(
    refused, monkeypatch, capsys, is_url, minutes, message, then
):
    folder = f"memory://{uuid.uuid4()}/run" if is_url else "run"
    monkeypatch.setattr(spare, "FAILING_MINUTES", minutes), refused.update(range(2, 9))
    with pytest.raises(RuntimeError, match=f"{message}.*token has expired") as failure:
        loop(folder)
    refused.clear()
    _, bias, _ = loop(folder, resume=re.search("resume='(.*?)'", str(failure.value))[1])
    assert re.search(then, capsys.readouterr().out) and bias == loop("unbroken")[1]


def test_a_save_that_works_again_takes_the_spare_away(refused, monkeypatch):
    monkeypatch.setattr(spare, "FAILING_MINUTES", 0), refused.update([2, 4])
    with pytest.warns(UserWarning, match="could not be saved.*spare copy") as caught:
        assert loop("run")[1] == loop("unbroken")[1]
    assert len(caught) == 2 and not list(Path("scratch").glob("unsaved*"))


def test_where_nothing_can_be_locked_the_later_run_has_the_folder(monkeypatch):
    def no_locks(file):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(home, "_lock", no_locks)
    with pytest.raises(RuntimeError, match="Another run has begun"):
        loop("run", each_step=lambda: Home(Path("run")))
    assert loop("run")[1] == loop("unbroken")[1]


def test_constant_infinities_and_nans_are_not_divergence():
    def model():
        layer = torch.nn.Linear(2, 2)
        layer.mask = torch.nn.Parameter(torch.tensor([0, -torch.inf]), requires_grad=False)
        layer.register_buffer("threshold", torch.tensor([torch.nan, 1]))
        return layer

    assert loop("run", model=model())[2].last_saved_path.exists()
    with pytest.warns(UserWarning, match="NaN or infinite"):
        spoilt = model()
        assert (
            loop("spoilt", model=spoilt, each_step=lambda: spoilt.threshold.fill_(torch.nan))[2].last_saved_path is None
        )


@pytest.mark.slow
def test_the_files_of_a_split_are_not_shared():
    def script(watch):
        learner(block={"splitter": fa.RandomSplitter()}).fit(2, cbs=[saver(), watch])

    crash(script, 5)
    next((HOME / "000002").glob("rows-*")).write_text("damaged")
    with pytest.warns(UserWarning, match="is corrupt"):
        assert trained_by(script) == ((0, 2), 10)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGQUIT])
def test_a_signal_that_also_ends_tee_saves(number):
    def script(strike):
        signal.signal(signal.SIGQUIT, signal.SIG_DFL)
        tee = subprocess.Popen(["tee"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        os.dup2(tee.stdin.fileno(), 1)

        def stop():
            os.killpg(0, number)
            tee.wait()
            os.write(1, b"a progress bar")

        fit(strike, every_batches=99, cbs=[At(3, stop)])

    assert run(script, Strike()).code == -number
    resume(fit, at=(0, 3), steps=9)


def test_the_time_limit_counts_from_the_launchers_start(monkeypatch):
    before = process_age()
    assert in_child(process_age) >= before

    def as_restarted_rank():
        os.environ["TORCHELASTIC_RUN_ID"] = "run"
        monkeypatch.setattr("fastai_memsafe.core.checkpoint.timing._started", time.monotonic())
        return process_age()

    assert in_child(as_restarted_rank) >= before - 0.1


@pytest.mark.slow
def test_changes_go_on_from_a_named_checkpoint_of_a_fit_that_has_since_finished():
    def script(watch, rate=1e-3, **options):
        learner().fit(2, rate, cbs=[saver(keep=9, **options), watch])

    finish(script)
    resume(script, at=(0, 4), steps=8, rate=1e-2, fname="lower", resume=str(HOME / "000002"), allow_changes=True)
