"""How long a pass took, and how much of it was a wait, on a clock that only the test moves."""

import pickle

import pytest

from fastai_memsafe import SafeDataLoader, SafeDL
from fastai_memsafe.core.loader import engine


class Slow:
    now = 100.0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.now += 1
        return index


@pytest.mark.parametrize("kind", [SafeDataLoader, SafeDL])
def test_each_pass_tells_its_wait_from_its_steps(kind, monkeypatch):
    dataset = Slow()
    monkeypatch.setattr(engine, "perf_counter", lambda: dataset.now)
    dl = kind(dataset, batch_size=2, num_workers=0, seed=0)
    assert dl.pass_time == (0, 0)
    for _ in range(2):
        batches, seen = iter(dl), []
        dataset.now += 1000  # A pass begins at its first batch.
        for _ in batches:
            seen.append(dl.pass_time)
            dataset.now += 10
        assert seen == [(2, 2), (4, 14), (6, 26)]
        assert (dl.pass_time.waited, dl.pass_time.seconds) == (6, 36)
    assert pickle.loads(pickle.dumps(dl)).pass_time == (0, 0)
