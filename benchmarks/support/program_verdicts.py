"""Stop a drawn program, run it again, and judge the rerun by the tables of docs/resume.md.

To see one program's verdict and keep its files: python -m benchmarks.support.program_verdicts NUMBER

A script without a seed has no single unbroken run. So each process is given its luck, which decides all its draws. A
rerun has other luck than the first run. If it goes on, it must equal an unbroken run with the first run's luck, since
it takes over those draws. If it trains afresh, it must equal one with its own.
"""

from __future__ import annotations

import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks.support.program_runs import Run, run_script
from benchmarks.support.program_texts import files_of
from benchmarks.support.programs import BATCHES, HOPELESS, RECORDED, STEPS, Program, Reach, draw_program

RIGHT = ("resumed", "trained afresh", "refused a change", "went on and printed", "stopped with a fix")
FAULTS = ("wrong", "crashed", "lost steps", "refused", "warned")
DOUBTS = ("Going on with these changes", "Training afresh, since", "Too large")  # Printed, but as bad as a warning


@dataclass(frozen=True)
class Verdict:
    program: Program
    outcome: str  # One of RIGHT or FAULTS
    reason: str = ""

    @property
    def is_right(self) -> bool:
        return self.outcome in RIGHT

    def __str__(self) -> str:
        alone = f"python -m benchmarks.support.program_verdicts {self.program.number}"
        return f"{self.program}\n  {self.outcome}{': ' if self.reason else ''}{self.reason}\n  To run it alone: {alone}"


class _Decided(Exception):
    """Ends a trial with an outcome and its reason."""


class Trial:
    def __init__(self, program: Program, folder: Path) -> None:
        self.program, self.folder = program, folder
        self.first_luck, self.second_luck = 2 * program.number, 2 * program.number + 1
        self.reach = program.change.reach if program.change else Reach.NOTHING
        self.had_finished = program.stop == "finish"
        # A rerun of the same experiment. Any other text is enough for a finished run to train afresh.
        self.is_same = self.reach is Reach.NOTHING or (self.reach is Reach.TEXT and not self.had_finished)

    @cached_property
    def first(self) -> Run:
        files = files_of(self.program, is_changed=False)
        return run_script(files, self.folder / "run", self.first_luck, self.program.stop, self.program.stop_at)

    @cached_property
    def rerun(self) -> Run:
        return run_script(files_of(self.program, is_changed=True), self.folder / "run", self.second_luck)

    @cached_property
    def unbroken(self) -> Run:
        """The second program, with the first run's draws."""
        return self.first if self.had_finished and not self.program.change else self._whole("unbroken", self.first_luck)

    @cached_property
    def afresh(self) -> Run:
        """The second program, with the rerun's draws."""
        return self.unbroken if self.program.is_seeded else self._whole("afresh", self.second_luck)

    def _whole(self, name: str, luck: int) -> Run:
        run = run_script(files_of(self.program, is_changed=True), self.folder / name, luck)
        self._check_hopeless(run)
        if run.result is None or len(run.steps) != STEPS:
            raise _Decided("crashed", f"an unbroken run {_ending(run)}")
        return run

    def verdict(self) -> Verdict:
        try:
            self._check_first_run()
            self._check_rerun_ends()
            outcome = self._compare()
            self._check_progress(outcome)
            self._check_warnings()
        except _Decided as decided:
            return Verdict(self.program, *decided.args)
        return Verdict(self.program, outcome)

    def _check_hopeless(self, run: Run) -> None:
        if any(word in run.error for word in HOPELESS.get(self.program.shape, ())):
            raise _Decided("stopped with a fix")

    def _check_first_run(self) -> None:
        first, stop = self.first, self.program.stop
        self._check_hopeless(first)
        has_ended_as_planned = {
            "SIGKILL": first.exit_code == -9,
            "SIGTERM": first.exit_code == -15,
            "exception": "ConnectionError" in first.error_types,
            "finish": first.result is not None and len(first.steps) == STEPS,
        }[stop]
        if not has_ended_as_planned:
            raise _Decided("crashed", f"the first run {_ending(first)}")

    def _check_rerun_ends(self) -> None:
        rerun = self.rerun
        self._check_hopeless(rerun)
        if "OtherRunError" in rerun.error_types:
            # Another run is trained afresh by default, and always once it has finished.
            may_refuse = not (self.is_same or self.had_finished or "default resume" in self.program.parts)
            raise _Decided("refused a change") if may_refuse else _Decided("refused", rerun.error)
        if rerun.result is None:
            raise _Decided("crashed", f"the rerun {_ending(rerun)}")

    def _compare(self) -> str:
        rerun = self.rerun
        # Steps that were repeated to test a checkpoint may come before a fresh start.
        if len(rerun.steps) >= STEPS and rerun.result == self.afresh.result:
            return "trained afresh"
        if rerun.result == self.unbroken.result:
            return "resumed"
        if not self.program.change and self.first.steps != self.unbroken.steps[: len(self.first.steps)]:
            raise _Decided("wrong", "two first runs with the same draws took other steps")
        objection = self._objection_to_going_on()
        if objection is None:
            return "went on and printed"
        got, right = rerun.result or {}, self.unbroken.result or {}
        differing = ", ".join(name for name in sorted({*got, *right}) if got.get(name) != right.get(name))
        said = " ".join(rerun.printed + rerun.warnings)
        reason = f"after {len(rerun.steps)} steps it differs from an unbroken run in {differing}. {objection}"
        raise _Decided("wrong", f"{reason} It said: {said}")

    def _objection_to_going_on(self) -> str | None:
        """Why the rerun may not mix two programs. It may where only settings can have shown the change."""
        program, rerun = self.program, self.rerun
        if program.change is None or self.is_same:
            return "It is the same experiment."
        if self.had_finished:
            return "A finished run trains afresh after any change."
        if self.reach is Reach.EXPERIMENT:
            return "This change makes another run, with or without a record."
        if self.reach is Reach.EVERY_STEP and self._has_whole_record():
            return "The recorded steps show this change."
        if program.change.named_by not in " ".join(rerun.printed + rerun.warnings).lower():
            return f"It went on, and printed nothing of {program.change.named_by!r}."
        left = STEPS - program.stop_at
        if rerun.rows[-left:] != self.unbroken.rows[-left:]:
            return "It went on with other rows."
        return None

    def _has_whole_record(self) -> bool:
        program = self.program
        steps_in_fit = program.stop_at - 1 - (BATCHES if program.shape == "fine_tune" else 0)
        saves, since_save = divmod(steps_in_fit, program.every)
        return program.stop == "SIGKILL" and saves > 0 and since_save > RECORDED

    def _check_progress(self, outcome: str) -> None:
        """Starting again gives a seeded program the right weights too, but loses the run."""
        program = self.program
        if not self.is_same or program.shape in HOPELESS:
            return
        if self.had_finished:
            is_right = (outcome == "trained afresh") == ("default resume" in program.parts)
            # Without a seed, what lr_find leaves in a layer or the loss is another setting in each run.
            keeps_draws = "lr_find" in program.parts and {"hidden state", "loss with counts"} & {*program.parts}
            if not is_right and not (keeps_draws and not program.is_seeded):
                raise _Decided("wrong" if outcome == "resumed" else "lost steps", f"the finished run {outcome}")
            return
        saves_at_stop = program.stop == "SIGTERM" or (program.stop == "exception" and program.is_fit)
        unsaved = 0 if saves_at_stop else program.every
        fits = 2 if program.shape == "fine_tune" else 1
        repeated = len(self.rerun.steps) - (STEPS - program.stop_at)
        ignored_a_save = outcome == "trained afresh" and fits == 1 and program.stop_at > unsaved
        # The step that was cut short is taken again, and so are the last steps of a fit that had finished.
        if repeated > unsaved + 1 + (fits - 1) * RECORDED or ignored_a_save:
            raise _Decided("lost steps", f"the rerun took {repeated} steps again. It said: {self.rerun.printed}")

    def _check_warnings(self) -> None:
        runs = [self.first, self.rerun] if self.reach is Reach.NOTHING else [self.first]
        warnings = [warning for run in runs for warning in run.warnings]
        warnings += [line for run in runs for line in run.printed if line.startswith(DOUBTS)]
        if warnings:
            raise _Decided("warned", warnings[0])


def _ending(run: Run) -> str:
    how = "\n".join(run.traceback.splitlines()[-12:]) or f"exit code {run.exit_code}"
    return f"ended after {len(run.steps)} steps with:\n{how}"


def judge(number: int, folder: Path) -> Verdict:
    return Trial(draw_program(number), folder / str(number)).verdict()


if __name__ == "__main__":
    kept = Path(tempfile.mkdtemp(prefix="memsafe-programs-"))
    verdicts = [judge(int(number), kept) for number in sys.argv[1:]]
    print(*verdicts, f"The scripts, checkpoints and output are in {kept}", sep="\n")
    sys.exit(not all(verdict.is_right for verdict in verdicts))
