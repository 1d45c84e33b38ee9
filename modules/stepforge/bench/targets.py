"""The speed targets. Nothing here imports torch."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from stepforge.bench import cases


@dataclass(frozen=True)
class Target:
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


_host = partial(Target, measure="host", workload="tiny-tensors")

TARGETS = {
    "adamw-sdxl": Target(1.0),
    "adamw-flux": Target(1.0, workload="flux-lora-r16"),
    "adamw-sd15": Target(1.0, workload="sd15-down-full"),
    "tiny-tensors": Target(1.0, workload="tiny-tensors"),
    "adamw-fp32": Target(1.15, "adamw-fp32"),
    "step-parameter": Target(2.0, "step-parameter"),
    "kourkoutas": Target(1.2, "kourkoutas"),
    "prodigy": Target(1.6, "prodigy"),
    "int8": Target(2.0, "int8"),
    "factored": Target(2.5, "factored"),
    "adafactor": Target(0.25, "adafactor", peer=cases.TRANSFORMERS),
    "adamw-8bit": Target(0.2, "adamw-8bit", peer=cases.BITSANDBYTES),
    "schedule-free": Target(0.5, "schedule-free", peer=cases.SCHEDULEFREE),
    "prodigy-plus": Target(0.2, "prodigy-plus", peer=cases.PRODIGY_PLUS),
    "adamw-8bit-state": Target(1.05, "adamw-8bit", peer=cases.BITSANDBYTES, measure="state"),
    "schedule-free-state": Target(1.05, "schedule-free", peer=cases.SCHEDULEFREE, measure="state"),
    "prodigy-plus-state": Target(1.05, "prodigy-plus", peer=cases.PRODIGY_PLUS, measure="state"),
    "first-step": Target(2.0, measure="first step"),
    "launches": Target(3, measure="launches"),
    "launches-int8": Target(12, "int8", measure="launches", on_idle_card=True),
    "launches-adafactor": Target(22, "adafactor", measure="launches", on_idle_card=True),
    "clipping": Target(0.6, "clipping"),
    "offload-copies": Target(0, "offload", measure="copies"),
    "host-step": _host(1.0),
    "host-prodigy": _host(1.5, "prodigy", entry="PRODIGY"),
    "host-dropout": _host(1.5, trainer_does="dropout"),
    "host-swapping": _host(2.0, trainer_does="swapping"),
    "host-state-read": _host(2.0, trainer_does="reading"),
    "host-hooks": _host(5.0, by_hooks=True),
    "host-hooks-adafactor": _host(5.0, "adafactor", entry="ADAFACTOR", by_hooks=True),
    "host-step-cuda": Target(1.1, measure="host", on_idle_card=True),
    "host-hooks-cuda": Target(7.0, measure="host", on_idle_card=True, by_hooks=True),
}
