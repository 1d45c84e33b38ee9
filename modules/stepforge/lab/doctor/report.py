"""The content of `stepforge doctor --report`: the machine's checks, agreement with eager, and a short race."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from stepforge.lab.bench.report import describe_machine
from stepforge.lab.bench.scoring import Score, Scorer
from stepforge.lab.doctor.agreement import Agreement, compare_with_eager
from stepforge.lab.doctor.checks import describe_error
from stepforge.lab.doctor.privacy import anonymous
from stepforge.notices import note, silenced
from stepforge.utils.check import Check

# Cases to check and targets to race, by back end. Inductor takes ten seconds a kernel, and eager has no claims.
_PLANS = {
    "generated": (
        ("adamw-fp32", "step-parameter", "kourkoutas", "prodigy", "int8", "factored", "adafactor"),
        ("adamw-sdxl", "tiny-tensors", "adamw-fp32", "step-parameter", "first-step", "launches"),
    ),
    "inductor": ((), ("adamw-sdxl", "tiny-tensors")),
}
_TIMED_STEPS = 9


@dataclass
class Report:
    device: torch.device
    machine_checks: Sequence[Check]
    agreements: list[Agreement] = field(default_factory=list)
    race: list[Score] = field(default_factory=list)
    error: str | None = None

    def measure(self) -> None:
        try:
            self._compare("adamw")
            more_cases, rows = _PLANS.get(self.agreements[0].backend or "", ((), ()))
            for case in more_cases:
                self._compare(case)
            for row in rows:
                note(f"Measuring {row}")
                with silenced():
                    self.race.append(Scorer(self.device, _TIMED_STEPS).score(row))
        except Exception as error:  # the report of a crash is the one most worth having
            self.error = describe_error(error)

    def _compare(self, case: str) -> None:
        note(f"Checking {case} against eager")
        with silenced():
            self.agreements.append(compare_with_eager(case, self.device))

    @property
    def failed(self) -> bool:
        """Whether a comparison failed or crashed. A missed speed target does not count."""
        return self.error is not None or not all(each.passed for each in self.agreements)

    def shareable(self) -> dict[str, Any]:
        """The report as JSON data, without the user's name or home folder."""
        return {
            "report_format": 1,
            "machine": describe_machine(self.device),
            "device": str(self.device),
            "backend": self.agreements[0].backend if self.agreements else None,
            "findings": [asdict(replace(each, text=anonymous(each.text))) for each in self.machine_checks],
            "checks": list(map(asdict, self.agreements)),
            "steps": _TIMED_STEPS,
            "race": [asdict(replace(each, why=each.why and anonymous(each.why))) for each in self.race],
            "error": self.error and anonymous(self.error),
        }
