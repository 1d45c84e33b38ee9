"""The speed targets. Nothing here imports torch."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from stepforge.lab.bench import cases


@dataclass(frozen=True)
class Goal:
    """A "ratio" is the compiled step's time over the peer's, and "state" its bytes. A "first step" is in seconds.

    "host" is the host's time over that of the Python in torch's fused AdamW. "copies" are those in host memory.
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


_host = partial(Goal, measure="host", workload="tiny-tensors")

TARGETS = {
    "adamw-sdxl": Goal(1.0),
    "adamw-flux": Goal(1.0, workload="flux-lora-r16"),
    "adamw-sd15": Goal(1.0, workload="sd15-down-full"),
    "tiny-tensors": Goal(1.0, workload="tiny-tensors"),
    "adamw-fp32": Goal(1.15, "adamw-fp32"),
    "step-parameter": Goal(2.0, "step-parameter"),
    "kourkoutas": Goal(1.2, "kourkoutas"),
    "prodigy": Goal(1.6, "prodigy"),
    "int8": Goal(2.0, "int8"),
    "factored": Goal(2.5, "factored"),
    "adafactor": Goal(0.25, "adafactor", peer=cases.TRANSFORMERS),
    "adamw-8bit": Goal(0.2, "adamw-8bit", peer=cases.BITSANDBYTES),
    "schedule-free": Goal(0.5, "schedule-free", peer=cases.SCHEDULEFREE),
    "prodigy-plus": Goal(0.2, "prodigy-plus", peer=cases.PRODIGY_PLUS),
    "adamw-8bit-state": Goal(1.05, "adamw-8bit", peer=cases.BITSANDBYTES, measure="state"),
    "schedule-free-state": Goal(1.05, "schedule-free", peer=cases.SCHEDULEFREE, measure="state"),
    "prodigy-plus-state": Goal(1.05, "prodigy-plus", peer=cases.PRODIGY_PLUS, measure="state"),
    "first-step": Goal(2.0, measure="first step"),
    "launches": Goal(3, measure="launches"),
    "launches-int8": Goal(12, "int8", measure="launches", on_idle_card=True),
    "launches-adafactor": Goal(22, "adafactor", measure="launches", on_idle_card=True),
    "clipping": Goal(0.6, "clipping"),
    "offload-copies": Goal(0, "offload", measure="copies"),
    "host-step": _host(1.0),
    "host-prodigy": _host(1.5, "prodigy", entry="PRODIGY"),
    "host-dropout": _host(1.5, trainer_does="dropout"),
    "host-swapping": _host(2.0, trainer_does="swapping"),
    "host-state-read": _host(2.0, trainer_does="reading"),
    "host-hooks": _host(5.0, by_hooks=True),
    "host-hooks-adafactor": _host(5.0, "adafactor", entry="ADAFACTOR", by_hooks=True),
    "host-step-cuda": Goal(1.1, measure="host", on_idle_card=True),
    "host-hooks-cuda": Goal(7.0, measure="host", on_idle_card=True, by_hooks=True),
}
