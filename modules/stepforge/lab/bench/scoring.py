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
from stepforge.lab.bench.targets import TARGETS, SpeedTarget
from stepforge.utils.commands import own_command, pip_command


@dataclass
class Score:
    """The measurement of one speed target, and whether it is met."""

    row: str
    workload: str
    case: str
    at_most: float
    unit: str = ""
    measured: float | None = None
    verdict: str = "skipped"
    why: str | None = None  # the reason, if it was skipped
    backend: str | None = None
    ms: float | None = None
    peer_ms: float | None = None
    copy_ms: float | None = None


class Scorer:
    """Measures speed targets on one device."""

    def __init__(self, device: torch.device, steps: int) -> None:
        self._device, self._steps = device, steps
        self._host_times: dict[str, HostTime] = {}

    def score(self, row: str) -> Score:
        """Measure the target of this name in `TARGETS`."""
        target = TARGETS[row]
        score = Score(row, target.workload, target.case, target.at_most)
        measure = {
            "ratio": self._ratio,
            "state": self._state,
            "first step": self._first_step,
            "launches": self._launches,
            "host": self._host,
            "copies": self._copies,
        }
        score.unit = f"x {target.peer}"
        if is_installed_for(target.peer):
            measure[target.measure](target, score)
        else:
            score.why = f"{target.peer} is not installed. Run: {pip_command(target.peer)}"
        if score.backend == "eager":  # eager code builds nothing, so it would wrongly meet the first-step target
            score.measured, score.why = None, f"It fell back to eager. Run: {own_command('doctor')}"
        if score.measured is not None:
            score.verdict = "met" if score.measured <= target.at_most else "missed"
        return score

    def _ratio(self, target: SpeedTarget, score: Score) -> None:
        ours, peer, copy = self._race(target, [cases.OURS_COMPILED, target.peer, cases.COPY], self._steps)
        score.backend = ours.backend
        score.ms, score.peer_ms, score.copy_ms = ours.median_ms, peer.median_ms, copy.median_ms
        if ours.median_ms and peer.median_ms:
            score.measured = ours.median_ms / peer.median_ms
        else:
            score.why = f"{target.peer} failed. {peer.failure}"

    def _state(self, target: SpeedTarget, score: Score) -> None:
        ours, peer = self._race(target, [cases.OURS_COMPILED, target.peer], 1)
        score.backend = ours.backend
        if ours.state_bytes_per_parameter and peer.state_bytes_per_parameter:
            score.measured = ours.state_bytes_per_parameter / peer.state_bytes_per_parameter
        else:
            score.why = f"{target.peer} failed. {peer.failure}"

    def _first_step(self, target: SpeedTarget, score: Score) -> None:
        score.unit = "s"
        shapes = cases.workloads()[target.workload]
        with tempfile.TemporaryDirectory() as cache:
            try:
                first = cold.first_steps(shapes, target.case, cases.OURS_COMPILED, self._device, 1, cache)
            except ChildProcessError as error:
                score.why = f"Its process failed: {error}"
            else:
                score.measured, score.backend = first.seconds[0], first.backend

    def _launches(self, target: SpeedTarget, score: Score) -> None:
        if target.on_idle_card:
            contender = self._started(target, torch.device("cpu"))
            score.unit, score.backend = "launches", contender.backend
            score.measured = contender.count_launches()
            return
        score.unit = launch_word(self._device)
        (ours,) = self._race(target, [cases.OURS_COMPILED], 1)
        score.measured, score.backend = ours.launches, ours.backend
        if ours.launches is None:
            score.why = f"Only generated kernels are counted. Run: {own_command('doctor')}"

    def _host(self, target: SpeedTarget, score: Score) -> None:
        if score.row not in self._host_times:
            # Reading one optimizer's state makes all of them check theirs, so that row is measured alone.
            rows = {
                row: each for row, each in TARGETS.items() if each.measure == "host" and each.trainer_does != "reading"
            }
            self._host_times |= host_times(rows if score.row in rows else {score.row: target}, self._steps)
        score.ms, score.peer_ms, score.backend = ms, torch_ms, _ = self._host_times[score.row]
        score.unit, score.measured = "x torch's Python", ms / torch_ms

    def _copies(self, target: SpeedTarget, score: Score) -> None:
        score.unit = "copies"
        if self._device.type == "cpu":
            score.why = "Only a card's state can be offloaded."
            return
        contender = self._started(target, self._device)
        score.measured, score.backend = host_copies(contender.step), contender.backend

    def _started(self, target: SpeedTarget, device: torch.device) -> Contender:
        """A contender that has taken its first step, and still has its gradients."""
        case = cases.CASES[target.case]
        tensors = Tensors(cases.workloads()[target.workload], case, device)
        with idle_card(wanted=target.on_idle_card):
            contender = Contender(cases.OURS_COMPILED, case, tensors.params)
        tensors.give_fresh_gradients()
        contender.step()
        return contender

    def _race(self, target: SpeedTarget, names: list[str], steps: int) -> list[Result]:
        shapes = cases.workloads()[target.workload]
        return race(target.workload, shapes, target.case, names, self._device, steps, memory=False)
