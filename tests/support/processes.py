"""Real child processes for tests. They are forked, which spares each one the seconds that importing fastai takes."""

import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress

import psutil
import pytest
import torch._dynamo  # noqa: F401  # The first optimizer imports it, which would take each child three seconds.


class Child:
    """Runs `function(*args, **kwargs)` in a new process, which leads its own process group."""

    def __init__(self, function, *args, **kwargs):
        if sys.platform != "linux":
            pytest.skip("forking is safe only on Linux")
        self._result = tempfile.TemporaryFile()  # noqa: SIM115
        sys.stdout.flush()
        sys.stderr.flush()
        self.pid = os.fork()
        if self.pid == 0:
            self._run(function, args, kwargs)

    def _run(self, function, args, kwargs):
        code = 1
        try:
            os.setpgid(0, 0)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGHUP, signal.SIG_DFL)  # `nohup` would have it ignored.
            pickle.dump(function(*args, **kwargs), self._result)
            code = 0
        except BaseException:
            pickle.dump(traceback.format_exc(), self._result)
        finally:
            self._result.flush()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code)

    def wait(self, timeout=240):
        """The exit code, negative for a signal. `value` is then the result, or the traceback of an exception."""
        try:
            self.code = int(psutil.Process(self.pid).wait(timeout))
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            raise
        with self._result:
            self._result.seek(0)
            content = self._result.read()
        self.value = pickle.loads(content) if content else None
        return self.code

    def result(self, timeout=240):
        assert self.wait(timeout) == 0, f"exit code {self.code}\n{self.value}"
        return self.value


def in_child(function, *args, **kwargs):
    return Child(function, *args, **kwargs).result()


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
