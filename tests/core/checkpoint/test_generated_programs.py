"""Programs made of random parts are stopped, perhaps changed, and run again. The benchmark `proofs` runs 300."""

import pytest

from benchmarks.support.program_texts import files_of
from benchmarks.support.program_verdicts import judge
from benchmarks.support.programs import CHANGES, COMMON_PARTS, FIT_PARTS, FITS, LOOP_PARTS, LOOPS, draw_program

QUICK = [*range(10), 14, 38]
# 52 is the first to resume a loop over `cycle`. The later ones hold rare meetings of parts.
NUMBERS = [*range(39), 52, 58, 64, 84, 92, 194]


@pytest.mark.parametrize("number", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in NUMBERS])
def test_a_rerun_equals_an_unbroken_run_or_says_why_not(number, tmp_path):
    verdict = judge(number, tmp_path)
    if not verdict.is_right:
        pytest.fail(f"{verdict}\n  Its scripts and checkpoints are in {tmp_path}", pytrace=False)


def test_these_programs_hold_every_part_and_shape():
    programs = [draw_program(number) for number in NUMBERS]
    assert {part for program in programs for part in program.parts} == {*COMMON_PARTS, *FIT_PARTS, *LOOP_PARTS}
    assert {program.shape for program in programs} == {*FITS, *LOOPS}


def test_the_benchmarks_programs_are_valid_python_and_hold_every_change():
    programs = [draw_program(number) for number in range(300)]
    for program in programs:
        before, after = files_of(program, is_changed=False), files_of(program, is_changed=True)
        assert (before != after) == (program.change is not None), program
        compile(after["train.py"], str(program), "exec")
    assert {program.change for program in programs} == {None, *CHANGES}
