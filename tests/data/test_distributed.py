"""Two real gloo ranks on loopback."""

import copy
import os
import signal
import subprocess
import sys
import textwrap
import warnings
from contextlib import nullcontext
from itertools import chain
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
from doodles import draw, table
from fastai.vision import all as fa
from ranks import free_port, on_two_ranks, results, together
from resuming import Strike, learner, outcome, run, saver, working_in

from fastai_memsafe import HardMiningCallback, RAMTrackerCallback, RandomSamplerWithEpochSize, SafeDL, write_preds

pytest.importorskip("accelerate")


def test_ranks_share_each_epoch_of_an_unseeded_script():
    def script(rank, strike):
        seen = []
        learn = learner(
            None, block={"splitter": fa.RandomSplitter(), "get_x": lambda row: seen.append(row.name) or draw(row)}
        )
        seen.clear()
        with together(learn):
            learn.fit(2, cbs=fa.Callback(before_validate=skip_validation))
        return seen, len(learn.recorder.losses), list(learn.dls.valid.items.index)

    def skip_validation(callback):
        raise fa.CancelValidException

    (first, steps, valid), (second, other_steps, other_valid) = results(on_two_ranks(script))
    assert steps == other_steps == 6 and valid == other_valid
    assert sorted(first + second + valid) == list(range(120))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [85, 105])
def test_validation_equals_a_single_process(rows):
    def script(rank, strike):
        learn = learner(rows=table(rows), workers=1, metrics=[fa.accuracy, fa.F1Score(average="macro")])
        with together(learn):
            learn.fit(1)
            shared = list(learn.final_record[1:]), learn.get_preds(with_input=True)
            write_preds(learn, learn.dls.valid, "out.csv", id_col="key_id")
        if rank == 0:
            learn.export()
            alone = learn.validate(), learn.get_preds(with_input=True)
            assert shared[0] == pytest.approx(list(alone[0]), abs=1e-6)
            assert all(torch.allclose(a, b, atol=1e-6) for a, b in zip(shared[1], alone[1], strict=True))
            assert pd.read_csv("out.csv")["key_id"].tolist() == learn.dls.valid.items["key_id"].tolist()
        return shared[0]

    first, second = results(on_two_ranks(script))
    assert first == second and b"fastai.distributed" not in Path("run/export.pkl").read_bytes()


def test_a_loss_with_a_hook_is_taken_over_the_whole_step():
    def script(rank, strike):
        torch.manual_seed(0)
        rows, loss = [(torch.randn(2), number % 3) for number in range(17)], torch.nn.CrossEntropyLoss()
        loss.register_forward_hook(lambda layer, inputs, output: output**2)
        train, valid, whole_steps = (SafeDL(rows, bs, num_workers=0) for bs in (4, 4, 8))
        learn = fa.Learner(fa.DataLoaders(train, valid), torch.nn.Linear(2, 3), loss_func=loss)
        with together(learn):
            (shared,) = learn.validate()
        assert [shared] == pytest.approx(list(learn.validate(dl=whole_steps)), abs=1e-5)

    results(on_two_ranks(script))


def test_an_output_that_cannot_be_joined_is_refused_only_if_a_score_uses_it():
    class WithState(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x), x.T

    def loss(output, y):
        return (output[0] - y).square().mean()

    def script(rank, strike):
        torch.manual_seed(0)
        rows = list(zip(torch.randn(16, 2), torch.randn(16, 1), strict=True))
        train, valid, whole_steps = (SafeDL(rows, bs, num_workers=0) for bs in (4, 4, 8))
        learn = fa.Learner(fa.DataLoaders(train, valid), WithState(2, 1), loss_func=loss)
        with together(learn):
            (shared,) = learn.validate()
        assert [shared] == pytest.approx(list(learn.validate(dl=whole_steps)), abs=1e-5)
        for use in (lambda state: state.sum(), torch.sum, lambda state: state[0]):
            learn.loss_func = lambda output, y, use=use: use(output[1])
            with pytest.raises(AttributeError, match="differs between ranks"), together(learn):
                learn.validate()

    results(on_two_ranks(script))


def test_padded_targets_and_outputs_that_are_not_rows_give_a_single_processs_loss():
    class Tagger(torch.nn.Embedding):
        def forward(self, tokens):
            return super().forward(tokens), self.weight * 1, None

    class Loss(torch.nn.CrossEntropyLoss):
        def forward(self, output, tags):
            return super().forward(output[0].transpose(1, 2), tags) + output[1].square().sum()

    def padded(rows):
        width, pad = max(len(x) for x, _ in rows), torch.nn.functional.pad
        return [(pad(x, (0, width - len(x))), pad(y, (0, width - len(y)), value=-100)) for x, y in rows]

    def script(rank, strike):
        torch.manual_seed(0)
        rows = [(x := torch.randint(9, (n,)), x % 2 + 1) for n in torch.randint(2, 30, (29,)).tolist()]
        train, valid, whole_steps = (SafeDL(rows, bs, num_workers=0, before_batch=padded) for bs in (4, 4, 8))
        learn = fa.Learner(fa.DataLoaders(train, valid), Tagger(9, 3), loss_func=Loss())
        with together(learn):
            (shared,) = learn.validate()
        assert [shared] == pytest.approx(list(learn.validate(dl=whole_steps)), abs=1e-5)

    results(on_two_ranks(script))


def test_a_copy_of_unseeded_loaders_is_shared_but_each_ranks_own_test_rows_are_refused():
    def script(rank, strike):
        learn = learner(None, block={"splitter": fa.RandomSplitter()})
        learn.dls = copy.deepcopy(learn.dls)
        with together(learn):
            shared = learn.get_preds()
            with pytest.raises(ValueError, match="different rows"):
                learn.get_preds(dl=learn.dls.test_dl(table().iloc[8 * rank : 8 * rank + 8]))
        assert all(torch.allclose(a, b, atol=1e-6) for a, b in zip(shared, learn.get_preds(), strict=True))

    results(on_two_ranks(script))


def training(rank, strike, limits=(None, None), **options):
    class KillWorker(Strike):
        __call__ = fa.Callback.__call__

        def before_step(self):
            for worker in psutil.Process().children() if (rank, self.train_iter) == (1, 0) else ():
                worker.kill()

    learn = learner(rank, workers=1, bs=4)
    with together(learn):
        learn.fit_one_cycle(3, cbs=[saver(**options), strike, KillWorker(), RAMTrackerCallback(limits[rank])])
    return outcome(learn), strike.trained


def assert_goes_on(unbroken, at, steps, **options):
    assert results(on_two_ranks(training, **options)) == [(each, (at, steps)) for each, _ in unbroken]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return results(on_two_ranks(training, folder=tmp_path_factory.mktemp("unbroken")))


@pytest.mark.slow
def test_a_killed_rank_resumes_exactly(unbroken):
    assert on_two_ranks(training, Strike(), Strike("after_step", 9))[1].code == -signal.SIGKILL
    with working_in("run"), pytest.raises(ValueError, match="batch size: was 8, is now 4"):
        learner(bs=4).fit_one_cycle(3, cbs=saver())
    assert_goes_on(unbroken, (1, 2), 10)


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_both(unbroken, capfd):
    children = on_two_ranks(training, Strike(), Strike("after_backward", 9, signal.SIGTERM), every_batches=999)
    assert [child.code for child in children] == [-signal.SIGTERM] * 2
    assert_goes_on(unbroken, (1, 3), 9, every_minutes=0.001)
    assert capfd.readouterr().out.count("Resuming at epoch 1, batch 3,") == 1


@pytest.mark.slow
def test_a_ram_stop_on_one_rank_stops_both(unbroken):
    assert all("RAMLimitError" in child.value for child in on_two_ranks(training, limits=(None, "1MB")))
    assert_goes_on(unbroken, (0, 1), 17)


def rows_of_each_step(rank, strike, bs, together_with_others=True):
    """Trains on rows that hold their own number, with a callback whose state is large."""

    class Rows(Strike):
        def __call__(self, event_name):
            if event_name == "before_batch" and self.training:
                self.batches.append(self.learn.x.flatten().int().tolist())

        def state_dict(self):
            return {"same": torch.ones(2**19), "own": torch.full((2**19,), rank)}

        def load_state_dict(self, state):
            self.loaded = int(state["same"].sum()), int(state["own"][0])

    warnings.simplefilter("error", UserWarning)
    fa.set_seed(0)
    rows, seen = [(x, x) for x in torch.arange(48.0)[:, None]], Rows()
    dls = fa.DataLoaders(SafeDL(rows, bs, True, 0), SafeDL(rows[:8], bs, False, 0))
    learn = fa.Learner(dls, torch.nn.Linear(1, 1), torch.nn.MSELoss())
    with together(learn) if together_with_others else nullcontext():
        learn.fit_one_cycle(2, cbs=[saver(), strike, seen])
    return seen.batches, strike.trained, learn.model.weight.item(), vars(seen).get("loaded")


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2), (2, 2)])
def test_another_number_of_processes_gives_the_same_rows_in_the_same_steps(before, after):
    def launch(processes, kill=(), folder="run"):
        if processes == 2:
            return on_two_ranks(rows_of_each_step, Strike(*kill), Strike(*kill), bs=4, folder=folder)
        return [run(lambda strike: rows_of_each_step(0, strike, 8, False), Strike(*kill), folder)]

    (whole,) = launch(1, folder="unbroken")
    assert launch(before, ("after_step", 5))[0].code == -signal.SIGKILL
    children = launch(after)
    assert [child.code for child in children] == [0] * after, children[0].value
    batches, trained, weights, loaded = zip(*(child.value for child in children), strict=True)
    assert [list(chain(*shares)) for shares in zip(*batches, strict=True)] == whole.value[0][4:]
    assert set(trained) == {((0, 4), 8)} and weights[0] == pytest.approx(whole.value[2], abs=1e-6)
    assert list(loaded) == [(2**19, rank % before) for rank in range(after)]


def test_the_sampler_agrees_on_a_seed_in_a_plain_loop():
    def script(rank, strike):
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(rank)
        return list(RandomSamplerWithEpochSize(range(50), 50, rank=rank, world_size=2))

    first, second = results(on_two_ranks(script))
    assert len(first) == 25 and sorted(first + second) == list(range(50))


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate launch"])
def test_a_launcher_with_one_cache_for_both_ranks(launcher):
    table().to_csv("rows.csv", index=False)
    script = """
        import os
        from fastai.torch_core import rank_distrib
        from resuming import learner, saver
        from fastai_memsafe import SharedFrame

        rows = SharedFrame.from_files("rows.csv", cache="cache")
        learn = learner(rows=rows, workers=1)
        with learn.distrib_ctx(cpu=True, sync_bn=False):
            learn.fit(1, cbs=saver())
        with open(f"rank{rank_distrib()}", "w") as file:
            print(os.fstat(rows._table.store.descriptor).st_ino, learn.final_record, file=file)
    """
    Path("train.py").write_text(textwrap.dedent(script))
    if launcher == "torchrun":
        launch = "torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
        launch += " --local-addr=127.0.0.1"
    else:  # Without MPI, only --multi_gpu makes it start several processes. The script still picks the CPU.
        launch = "accelerate.commands.launch --multi_gpu --num_processes=2 --main_process_ip=127.0.0.1"
        launch += f" --main_process_port={free_port()}"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-m", *launch.split(), "train.py"], env=environment, check=True)
    assert Path("rank0").read_text() == Path("rank1").read_text() and list(Path("models/checkpoint").glob("0*"))


def test_ranks_draw_the_weighted_and_hard_mined_rows_of_one_process():
    def script(rank, strike):
        rows, seen = [(torch.tensor([float(i)]), torch.tensor([float(i)])) for i in range(40)], []
        train = SafeDL(rows, 8 if rank is None else 4, num_workers=0, seed=0, weights=[i % 3 for i in range(40)])
        model = torch.nn.Linear(1, 1)
        model.weight.data.zero_(), model.bias.data.zero_()
        learn = fa.Learner(fa.DataLoaders(train, SafeDL(rows, num_workers=0)), model, fa.MSELossFlat(), lr=0, wd=0)
        note = fa.Callback(after_step=lambda cb: seen.append(cb.x.flatten().tolist()))
        with nullcontext() if rank is None else together(learn):
            learn.fit(1, cbs=note)
            learn.fit(2, cbs=[note, HardMiningCallback()])
        return seen

    first, second = results(on_two_ranks(script))
    alone = script(None, None)
    assert [a + b for a, b in zip(first, second, strict=True)] == alone and len(alone) == 15
    assert all(row % 3 for step in alone for row in step)
