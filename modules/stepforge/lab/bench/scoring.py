"""Measures a target, and says whether it is met."""

import tempfile
from dataclasses import dataclass

import torch

from stepforge.lab.bench import cases, cold
from stepforge.lab.bench.contenders import Contender, Tensors, is_installed_for
from stepforge.lab.bench.host import HostTime, host_times
from stepforge.lab.bench.idle_card import idle_card
from stepforge.lab.bench.meters import host_copies, launch_word
from stepforge.lab.bench.race import Result, race
from stepforge.lab.bench.targets import TARGETS, Goal


@dataclass
class Score:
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
        self._host_times: dict[str, HostTime] = {}

    def score(self, row: str) -> Score:
        target = TARGETS[row]
        outcome = Score(row, target.workload, target.case, target.at_most)
        measure = {
            "ratio": self._ratio,
            "state": self._state,
            "first step": self._first_step,
            "launches": self._launches,
            "host": self._host,
            "copies": self._copies,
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

    def _ratio(self, target: Goal, outcome: Score) -> None:
        ours, peer, copy = self._race(target, [cases.OURS_COMPILED, target.peer, cases.COPY], self._steps)
        outcome.backend = ours.backend
        outcome.ms, outcome.peer_ms, outcome.copy_ms = ours.median_ms, peer.median_ms, copy.median_ms
        if ours.median_ms and peer.median_ms:
            outcome.measured = ours.median_ms / peer.median_ms
        else:
            outcome.why = f"{target.peer} failed. {peer.failure}"

    def _state(self, target: Goal, outcome: Score) -> None:
        ours, peer = self._race(target, [cases.OURS_COMPILED, target.peer], 1)
        outcome.backend = ours.backend
        if ours.state_bytes_per_parameter and peer.state_bytes_per_parameter:
            outcome.measured = ours.state_bytes_per_parameter / peer.state_bytes_per_parameter
        else:
            outcome.why = f"{target.peer} failed. {peer.failure}"

    def _first_step(self, target: Goal, outcome: Score) -> None:
        outcome.unit = "s"
        shapes = cases.workloads()[target.workload]
        with tempfile.TemporaryDirectory() as cache:
            try:
                first = cold.first_steps(shapes, target.case, cases.OURS_COMPILED, self._device, 1, cache)
            except ChildProcessError as error:
                outcome.why = f"Its process failed: {error}"
            else:
                outcome.measured, outcome.backend = first.seconds[0], first.backend

    def _launches(self, target: Goal, outcome: Score) -> None:
        if target.on_idle_card:
            contender = self._started(target, torch.device("cpu"))
            outcome.unit, outcome.backend = "launches", contender.backend
            outcome.measured = contender.count_launches()
            return
        outcome.unit = launch_word(self._device)
        (ours,) = self._race(target, [cases.OURS_COMPILED], 1)
        outcome.measured, outcome.backend = ours.launches, ours.backend
        if ours.launches is None:
            outcome.why = "Only generated kernels are counted. Run: stepforge doctor"

    def _host(self, target: Goal, outcome: Score) -> None:
        if outcome.row not in self._host_times:
            # Reading one optimizer's state makes all of them check theirs, so that row takes its turns apart.
            rows = {
                row: each for row, each in TARGETS.items() if each.measure == "host" and each.trainer_does != "reading"
            }
            self._host_times |= host_times(rows if outcome.row in rows else {outcome.row: target}, self._steps)
        outcome.ms, outcome.peer_ms, outcome.backend = ms, torch_ms, _ = self._host_times[outcome.row]
        outcome.unit, outcome.measured = "x torch's Python", ms / torch_ms

    def _copies(self, target: Goal, outcome: Score) -> None:
        outcome.unit = "copies"
        if self._device.type == "cpu":
            outcome.why = "Only a card's state can be offloaded."
            return
        contender = self._started(target, self._device)
        outcome.measured, outcome.backend = host_copies(contender.step), contender.backend

    def _started(self, target: Goal, device: torch.device) -> Contender:
        """After its first step, with the gradients still there."""
        case = cases.CASES[target.case]
        tensors = Tensors(cases.workloads()[target.workload], case, device)
        with idle_card(wanted=target.on_idle_card):
            contender = Contender(cases.OURS_COMPILED, case, tensors.params)
        tensors.give_fresh_gradients()
        contender.step()
        return contender

    def _race(self, target: Goal, names: list[str], steps: int) -> list[Result]:
        shapes = cases.workloads()[target.workload]
        return race(target.workload, shapes, target.case, names, self._device, steps, memory=False)
