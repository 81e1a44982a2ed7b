"""How many generated chains of operations give another answer on a SharedFrame than in pandas."""

from __future__ import annotations

import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.support.chains import run_chain
from benchmarks.support.measure import report


def main(quick: bool = False) -> None:
    n = 50 if quick else 2000
    with tempfile.TemporaryDirectory() as folder:
        outcomes = [run_chain(seed, Path(folder)) for seed in range(1000, 1000 + n)]  # The tests use the first seeds.
    counts = Counter(outcome.verdict for outcome in outcomes)
    steps = sum(outcome.steps for outcome in outcomes)
    result = f"{counts['different']} differ, {counts['refused']} end in an error, {steps:,} steps agree"
    report(f"{n:,} generated chains against pandas", result, "none differs", not counts["different"])
    for outcome in outcomes:
        if outcome.verdict == "different":
            print(outcome.story)
