"""The speed targets. Nothing here imports torch."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from stepforge.lab.bench import cases


@dataclass(frozen=True)
class SpeedTarget:
    """An upper limit on one measurement of the compiled step.

    `measure` says which: "ratio" and "state" are its time and its state's bytes over the peer's, and "first step" is in
    seconds. "host" is its host time over that of the Python in torch's fused AdamW. "launches" and "copies" count
    kernel launches and copies within host memory.
    """

    at_most: float
    case: str = "adamw"
    workload: str = "sdxl-lora-r16"
    peer: str = cases.TORCH_FUSED
    measure: Literal["ratio", "state", "first step", "launches", "host", "copies"] = "ratio"
    on_idle_card: bool = False  # through the CUDA launch code, to a driver that does nothing
    # For the host's time
    entry: str = "ADAMW"
    by_hooks: bool = False
    trainer_does: Literal["", "dropout", "swapping", "reading"] = ""  # before each step


_host = partial(SpeedTarget, measure="host", workload="tiny-tensors")

TARGETS = {
    "adamw-sdxl": SpeedTarget(1.0),
    "adamw-flux": SpeedTarget(1.0, workload="flux-lora-r16"),
    "adamw-sd15": SpeedTarget(1.0, workload="sd15-down-full"),
    "tiny-tensors": SpeedTarget(1.0, workload="tiny-tensors"),
    "adamw-fp32": SpeedTarget(1.15, "adamw-fp32"),
    "step-parameter": SpeedTarget(2.0, "step-parameter"),
    "kourkoutas": SpeedTarget(1.2, "kourkoutas"),
    "prodigy": SpeedTarget(1.6, "prodigy"),
    "int8": SpeedTarget(2.0, "int8"),
    "factored": SpeedTarget(2.5, "factored"),
    "adafactor": SpeedTarget(0.25, "adafactor", peer=cases.TRANSFORMERS),
    "adamw-8bit": SpeedTarget(0.2, "adamw-8bit", peer=cases.BITSANDBYTES),
    "schedule-free": SpeedTarget(0.5, "schedule-free", peer=cases.SCHEDULEFREE),
    "prodigy-plus": SpeedTarget(0.2, "prodigy-plus", peer=cases.PRODIGY_PLUS),
    "polora": SpeedTarget(1.5, "polora", peer=cases.OUR_MUON),
    "polora-state": SpeedTarget(0.55, "polora", peer=cases.OUR_ADAMW, measure="state"),
    "adamw-8bit-state": SpeedTarget(1.05, "adamw-8bit", peer=cases.BITSANDBYTES, measure="state"),
    "schedule-free-state": SpeedTarget(1.05, "schedule-free", peer=cases.SCHEDULEFREE, measure="state"),
    "prodigy-plus-state": SpeedTarget(1.05, "prodigy-plus", peer=cases.PRODIGY_PLUS, measure="state"),
    "first-step": SpeedTarget(2.0, measure="first step"),
    "launches": SpeedTarget(3, measure="launches"),
    "launches-int8": SpeedTarget(12, "int8", measure="launches", on_idle_card=True),
    "launches-adafactor": SpeedTarget(22, "adafactor", measure="launches", on_idle_card=True),
    "clipping": SpeedTarget(0.6, "clipping"),
    "offload-copies": SpeedTarget(0, "offload", measure="copies"),
    "host-step": _host(1.0),
    "host-prodigy": _host(1.5, "prodigy", entry="PRODIGY"),
    "host-dropout": _host(1.5, trainer_does="dropout"),
    "host-swapping": _host(2.0, trainer_does="swapping"),
    "host-state-read": _host(2.0, trainer_does="reading"),
    "host-hooks": _host(5.0, by_hooks=True),
    "host-hooks-adafactor": _host(5.0, "adafactor", entry="ADAFACTOR", by_hooks=True),
    "host-step-cuda": SpeedTarget(1.1, measure="host", on_idle_card=True),
    "host-hooks-cuda": SpeedTarget(7.0, measure="host", on_idle_card=True, by_hooks=True),
}
