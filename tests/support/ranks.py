"""Two real gloo ranks on loopback."""

import os
import signal
import socket
from contextlib import suppress

import pytest
from processes import Child
from resuming import Strike, working_in


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _launched(script):
    """The two processes that ran `script(rank)` as torchrun would start them, once both have ended."""
    port = free_port()

    def rank_main(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", GROUP_RANK="0")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(TORCHELASTIC_RUN_ID="test")
        return script(rank)

    children = [Child(rank_main, rank) for rank in range(2)]
    try:
        for child in children:
            child.wait(timeout=200)
    finally:
        for child in children:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    return children


def results(children):
    assert [child.code for child in children] == [0, 0], "\n".join(str(child.value) for child in children)
    return [child.value for child in children]


def two_ranks(script, *args):
    """What `script(*args)` gives on each rank."""
    return results(_launched(lambda rank: script(*args)))


def on_two_ranks(script, *strikes, folder="run", **kwargs):
    """The ended processes of a fastai `script(rank, strike)`, which may be killed."""
    pytest.importorskip("accelerate")
    strikes = strikes or (Strike(), Strike())
    with working_in(folder):
        return _launched(lambda rank: script(rank, strikes[rank], **kwargs))


def together(learn):
    return learn.distrib_ctx(cpu=True, sync_bn=False)
