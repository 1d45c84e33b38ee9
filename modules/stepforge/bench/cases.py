"""What is measured: shape sets of real fine-tunes, and optimizer settings. Nothing here imports torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Shapes = list[tuple[int, ...]]


def workloads() -> dict[str, Shapes]:
    listed = json.loads(Path(__file__).with_name("workloads.json").read_text(encoding="utf-8"))
    return {name: [tuple(row["shape"]) for row in rows for _ in range(row["count"])] for name, rows in listed.items()}


@dataclass(frozen=True)
class Case:
    """`class_name` and `arguments` mean the same to stepforge and to adv_optm."""

    class_name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    dtype: str = "bfloat16"
    one_by_one: bool = False  # through step_parameter

    @property
    def is_plain_adamw(self) -> bool:
        return self.class_name == "AdamW_adv" and not self.arguments and not self.one_by_one


CASES = {
    "adamw": Case("AdamW_adv"),
    "adamw-fp32": Case("AdamW_adv", dtype="float32"),
    "step-parameter": Case("AdamW_adv", one_by_one=True),
    "kourkoutas": Case("AdamW_adv", {"kourkoutas_beta": True}),
    "factored": Case("AdamW_adv", {"nnmf_factor": True}),
    "int8": Case("AdamW_adv", {"state_precision": "int8_sr"}),  # needs adv_optm 2.5
    "adopt": Case("Adopt_adv"),
    "prodigy": Case("Prodigy_adv"),
    "lion": Case("Lion_adv"),
    "signsgd": Case("SignSGD_adv"),
    "muon": Case("Muon_adv"),
    "adamuon": Case("AdaMuon_adv"),
}

OURS_COMPILED, OURS_EAGER = "stepforge-compiled", "stepforge-eager"
ADV_COMPILED, ADV_EAGER = "adv_optm-compiled", "adv_optm-eager"
TORCH_FUSED, HEAVYBALL, COPY = "torch-fused", "heavyball", "copy"
CONTENDERS = (OURS_COMPILED, OURS_EAGER, ADV_COMPILED, ADV_EAGER, TORCH_FUSED, HEAVYBALL, COPY)
COMPILING = (OURS_COMPILED, ADV_COMPILED, HEAVYBALL)
