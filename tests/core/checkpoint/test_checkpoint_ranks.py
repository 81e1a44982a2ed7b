"""Sharded runs, weights of one rank, and machines with their own disks."""

import json
import os
import shutil
import subprocess
import sys
import uuid
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed.fsdp  # Once, and not in each rank
import torch.distributed.optim
from fastai.vision import all as fa
from processes import Child, wait_until
from resuming import Strike, learner, outcome, saver, working_in

from benchmarks.support import ranked_run
from benchmarks.support.ranked_run import as_rank, train
from fastai_memsafe import Checkpointer, RAMTrackerCallback
from fastai_memsafe.core.system.ranks import Ranks

pytestmark = pytest.mark.slow


def launch(machines, work, *args, dies_at="", **options):
    """A rank in the folder of each of `machines`. Gives what each returned, or its error."""
    meeting, children = Path(uuid.uuid4().hex).absolute(), []
    for rank, machine in enumerate(machines):
        settings = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": len(machines), "DIES_AT": dies_at}
        settings |= {"MASTER_ADDR": "127.0.0.1"}
        with working_in(machine), patch.dict(os.environ, {name: str(value) for name, value in settings.items()}):
            children.append(Child(as_rank, rank, len(machines), meeting, work, *args, **options))
    for child in children:
        child.wait(timeout=120)
    return [child.value for child in children]


@pytest.mark.parametrize("kind", ["FSDP2", "ZeRO", "own head"])
def test_a_run_resumes_exactly_on_the_same_disks_in_another_order(kind):
    launch("AB", train, "run", kind, dies_at=8)
    unbroken = launch("UU", train, "run", kind)
    assert [type(one) for one in unbroken] == [tuple] * 2, unbroken
    assert launch("BA", train, "run", kind) == [(6, weights) for _, weights in unbroken]


def test_fsdp2_goes_on_with_another_number_of_ranks():
    launch("AA", train, "run", "FSDP2", dies_at=8)
    assert torch.load("A/run/000002/model.pth")["model"]["0.weight"].shape == (7, 4)
    (resumed,), (unbroken,) = launch("A", train, "run", "FSDP2", allow_changes=True), launch("U", train, "run")
    assert resumed[0] == 6, resumed
    assert resumed[1] == pytest.approx(unbroken[1], abs=1e-5)


def whole(tensors):
    return torch.cat([one.detach().full_tensor().flatten() for one in tensors]).tolist()


def everyday_fsdp2(syncs_each_batch=True, **options):
    """It accumulates two batches, validates in between, and keeps an average and the best weights."""
    warnings.simplefilter("error", RuntimeWarning)
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    model, opt = ranked_run.built("FSDP2", rank)
    average, best = [one.detach().clone() for one in model.parameters()], {}
    with Checkpointer("run", {"model": model, "opt": opt}, every_batches=5, **options) as checkpointer:
        first = checkpointer.steps
        while checkpointer.steps < 12:
            ranked_run.note(checkpointer.steps)
            model.set_requires_gradient_sync(syncs_each_batch or checkpointer.steps % 2 == 1)
            model(torch.randn(8, 4)[rank::size]).square().mean().backward()
            if checkpointer.steps % 2:
                opt.step(), opt.zero_grad()
            for mean, weight in zip(average, model.parameters(), strict=True):
                mean.lerp_(weight.detach(), 0.1)
            if checkpointer.steps == 3:
                best = {name: weight.clone() for name, weight in model.state_dict().items()}
            if checkpointer.steps in (4, 5):
                with torch.no_grad():
                    model(torch.ones(1, 4))
            checkpointer.step()
    return first, whole([*model.parameters(), *average, *best.values()])


@pytest.mark.parametrize(("syncs", "machines", "first"), [(True, "AA", 5), (False, "AA", 6), (True, "A", 5)])
def test_fsdp2_with_accumulation_validation_and_sharded_variables(syncs, machines, first):
    launch("AA", everyday_fsdp2, syncs, dies_at=8)
    resumed = launch(machines, everyday_fsdp2, syncs, allow_changes=len(machines) == 1)[0]
    unbroken = launch("UU", everyday_fsdp2, syncs)[0]
    assert (resumed[0], unbroken[0]) == (first, 0), (resumed, unbroken)
    assert resumed[1] == pytest.approx(unbroken[1], rel=0, abs=1e-5 if len(machines) == 1 else 0)


def test_the_older_fsdp_is_refused_by_name():
    def script():
        model = torch.distributed.fsdp.FullyShardedDataParallel(torch.nn.Linear(2, 2), device_id=torch.device("cpu"))
        with Checkpointer("run", {"model": model}):
            pass

    assert "Shard it with `torch.distributed.fsdp.fully_shard`" in launch("A", script)[0]


def test_weights_of_one_rank_need_the_same_number_of_ranks():
    launch("AA", train, "run", "own head", dies_at=4)
    assert "own model.2.weight, so 1 cannot go on" in str(launch("A", train, "run", "own head", allow_changes=True))


def test_an_error_on_one_rank_is_raised_on_all():
    first, second = launch("AA", lambda: (ranks := Ranks(together=True)).on_each(lambda: 1 / (1 - ranks.rank)))
    assert "Rank 1 has failed with ZeroDivisionError" in str(first) and "ZeroDivisionError" in str(second)


def fit(callbacks, **options):
    import fastai.distributed  # noqa: F401

    learn = learner(**options)
    with learn.distrib_ctx(cpu=True, sync_bn=False):
        learn.fit(4, cbs=callbacks())
    return outcome(learn)["weights"]


@pytest.mark.parametrize("machines", ["AA", "AB"])
def test_the_best_model_and_the_log_are_those_of_an_unbroken_run(machines):
    def callbacks(*more):
        return lambda: [fa.SaveModelCallback(min_delta=1e9), fa.CSVLogger(), saver(), *more]  # The first epoch is best.

    def log(machine):
        return [line.split(",")[:3] for line in Path(machine, "history.csv").read_text().splitlines()]

    pytest.importorskip("accelerate")
    launch(machines, fit, callbacks(Strike("after_step", 8)))
    resumed, unbroken = launch(machines[::-1], fit, callbacks(Strike())), launch("UU", fit, callbacks(Strike()))
    assert isinstance(unbroken[0], dict), unbroken
    assert resumed == unbroken and log(machines[-1]) == log("U") and len(log("U")) == 5


def test_a_learner_with_a_zero_optimizer_resumes_exactly():
    def zero(groups, lr):
        weights = [weight for group in groups for weight in group]
        return fa.OptimWrapper(opt=torch.distributed.optim.ZeroRedundancyOptimizer(weights, torch.optim.Adam, lr=lr))

    pytest.importorskip("accelerate")
    launch("AA", fit, lambda: [saver(), Strike("after_step", 8)], opt_func=zero)
    assert list(Path("A").rglob("checkpoint.json"))
    resumed, unbroken = (launch(one, fit, lambda: [saver(), Strike()], opt_func=zero) for one in ("AA", "UU"))
    assert isinstance(unbroken[0], dict) and resumed == unbroken, resumed


@pytest.mark.parametrize("kind", [saver, RAMTrackerCallback])
def test_a_callback_of_the_first_rank_alone_is_refused(kind, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.setattr(Ranks, "call_roll", lambda self, name, patience, usual=Ranks.call_roll: usual(self, name, 1))
    first, _ = launch("AA", fit, lambda: [kind()] if os.environ["RANK"] == "0" else [])
    assert f"has a {type(kind()).__name__}, and rank 1" in str(first) and "every rank" in str(first)


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a cable whose ends are both called `cable`."""
    names = [f"memsafe-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    with ExitStack() as stack:
        for name in names:
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("network namespaces need iproute2 and root")
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        commands = [f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}"]
        for name, numbers in zip(names, ([2], [1, 3]), strict=True):
            commands += [f"-n {name} addr add 10.23.0.{number}/24 dev cable" for number in numbers]
            commands += [f"-n {name} link set {device} up" for device in ("cable", "lo")]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names


def test_torchrun_goes_on_after_the_node_with_the_checkpoints_is_killed(hosts):
    def start(machine, number, **settings):
        # torchrun numbers the nodes by their addresses. The one with the second holds the rendezvous.
        options = "--nnodes=2 --max-restarts=3 --rdzv-backend=c10d --rdzv-endpoint=10.23.0.2:29400 --rdzv-id=run"
        options += f" --local-addr=10.23.0.{number} --rdzv-conf=is_host={int(number == 2)},keep_alive_interval=2"
        command = ["ip", "netns", "exec", hosts[machine == "B"], sys.executable, "-m", "torch.distributed.run"]
        settings |= {"GLOO_SOCKET_IFNAME": "cable", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        Path(machine).mkdir(exist_ok=True)
        command += [*options.split(), ranked_run.__file__, "run"]
        nodes.append(psutil.Popen(command, cwd=machine, env=os.environ | settings))
        return nodes[-1]

    def kill(node):
        with suppress(psutil.NoSuchProcess):
            for process in [node, *node.children(recursive=True)]:
                process.kill()
        node.wait()

    nodes = []
    try:
        survivor, doomed = start("A", 2), start("B", 1, WAITS_AT="8")
        wait_until(Path("B/waiting").exists, timeout=240)
        kill(doomed)
        assert list(Path("B/run").glob("*/checkpoint.json")) and not Path("A/run").exists()
        assert start("B", 3).wait(timeout=240) == 0 and survivor.wait(timeout=60) == 0
    finally:
        for node in nodes:
            kill(node)
    assert json.loads(Path("A/result.json").read_text()) == [0, 6, launch("UU", train, "run")[0][1]]
