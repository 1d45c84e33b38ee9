"""Measures a target, and says whether it is met."""

import tempfile
from dataclasses import dataclass

import torch

from stepforge.bench import cases, cold
from stepforge.bench.contenders import is_installed_for
from stepforge.bench.meters import launch_word
from stepforge.bench.race import Result, race
from stepforge.bench.targets import TARGETS, Target


@dataclass
class Outcome:
    row: str
    workload: str
    case: str
    at_most: float
    unit: str = ""
    measured: float | None = None
    verdict: str = "skipped"
    why: str | None = None  # it was skipped
    backend: str | None = None
    ms: float | None = None
    peer_ms: float | None = None
    copy_ms: float | None = None


class Scorer:
    def __init__(self, device: torch.device, steps: int) -> None:
        self._device, self._steps = device, steps

    def score(self, row: str) -> Outcome:
        target = TARGETS[row]
        outcome = Outcome(row, target.workload, target.case, target.at_most)
        measure = {
            "ratio": self._ratio,
            "state": self._state,
            "first step": self._first_step,
            "launches": self._launches,
        }
        outcome.unit = f"x {target.peer}"
        if is_installed_for(target.peer):
            measure[target.measure](target, outcome)
        else:
            outcome.why = f"{target.peer} is not installed. Run: pip install {target.peer}"
        if outcome.backend == "eager":  # which builds nothing, and so would meet the first step's target
            outcome.measured, outcome.why = None, "It fell back to eager. Run: stepforge doctor"
        if outcome.measured is not None:
            outcome.verdict = "met" if outcome.measured <= target.at_most else "missed"
        return outcome

    def _ratio(self, target: Target, outcome: Outcome) -> None:
        ours, peer, copy = self._race(target, [cases.OURS_COMPILED, target.peer, cases.COPY], self._steps)
        outcome.backend = ours.backend
        outcome.ms, outcome.peer_ms, outcome.copy_ms = ours.median_ms, peer.median_ms, copy.median_ms
        if ours.median_ms and peer.median_ms:
            outcome.measured = ours.median_ms / peer.median_ms
        else:
            outcome.why = f"{target.peer} failed. {peer.failure}"

    def _state(self, target: Target, outcome: Outcome) -> None:
        ours, peer = self._race(target, [cases.OURS_COMPILED, target.peer], 1)
        outcome.backend = ours.backend
        if ours.state_bytes_per_parameter and peer.state_bytes_per_parameter:
            outcome.measured = ours.state_bytes_per_parameter / peer.state_bytes_per_parameter
        else:
            outcome.why = f"{target.peer} failed. {peer.failure}"

    def _first_step(self, target: Target, outcome: Outcome) -> None:
        outcome.unit = "s"
        shapes = cases.workloads()[target.workload]
        with tempfile.TemporaryDirectory() as cache:
            try:
                first = cold.first_steps(shapes, target.case, cases.OURS_COMPILED, self._device, 1, cache)
            except ChildProcessError as error:
                outcome.why = f"Its process failed: {error}"
            else:
                outcome.measured, outcome.backend = first.seconds[0], first.backend

    def _launches(self, target: Target, outcome: Outcome) -> None:
        outcome.unit = launch_word(self._device)
        (ours,) = self._race(target, [cases.OURS_COMPILED], 1)
        outcome.measured, outcome.backend = ours.launches, ours.backend
        if ours.launches is None:
            outcome.why = "Only generated kernels are counted. Run: stepforge doctor"

    def _race(self, target: Target, names: list[str], steps: int) -> list[Result]:
        shapes = cases.workloads()[target.workload]
        return race(target.workload, shapes, target.case, names, self._device, steps, memory=False)
