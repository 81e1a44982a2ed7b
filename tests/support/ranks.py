"""Two real gloo ranks on loopback."""

import os
import signal
import socket
from contextlib import suppress

from processes import Child


def two_ranks(script, *args):
    """What `script(*args)` gives on each rank."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def rank_main(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", GROUP_RANK="0")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(TORCHELASTIC_RUN_ID="test")
        return script(*args)

    children = [Child(rank_main, rank) for rank in range(2)]
    try:
        return [child.result(timeout=200) for child in children]
    finally:
        for child in children:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
