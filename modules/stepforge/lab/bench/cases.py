"""What is measured: sets of shapes, most from real fine-tunes, and optimizer settings. Nothing here imports torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Shapes = list[tuple[int, ...]]


def workloads() -> dict[str, Shapes]:
    listed = json.loads(Path(__file__).with_name("workloads.json").read_text(encoding="utf-8"))
    return {name: [tuple(row["shape"]) for row in rows for _ in range(row["count"])] for name, rows in listed.items()}


def lora_pairs(shapes: Shapes) -> list[tuple[int, int]]:
    """The place of each wide matrix with that of a tall one. Empty unless these are all the shapes of one LoRA."""
    downs = [place for place, shape in enumerate(shapes) if len(shape) == 2 and shape[0] < shape[1]]
    ups = [place for place, shape in enumerate(shapes) if len(shape) == 2 and shape[0] > shape[1]]
    is_lora = 2 * len(downs) == 2 * len(ups) == len(shapes) and len(set(map(min, shapes))) == 1
    return list(zip(downs, ups, strict=True)) if is_lora else []


def lora_names(shapes: Shapes) -> dict[str, int]:
    """The place of each of `lora_pairs`' matrices, by a name that marks it as an A or a B."""
    pairs = enumerate(lora_pairs(shapes))
    return {f"{layer}.lora_{side}": place for layer, pair in pairs for side, place in zip("AB", pair, strict=True)}


@dataclass(frozen=True)
class Case:
    """`class_name` and `arguments` mean the same to stepforge and to adv_optm, where it has the class."""

    class_name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    dtype: str = "bfloat16"
    one_by_one: bool = False  # through step_parameter
    library: str = ""  # the contender that has a class of the same name and arguments
    takes_pairs: bool = False  # it runs only on a LoRA, beside the contenders in `OTHER_RULES`

    @property
    def is_plain_adamw(self) -> bool:
        return self.class_name == "AdamW_adv" and not self.arguments and not self.one_by_one


BITSANDBYTES, SCHEDULEFREE, PRODIGY_PLUS = "bitsandbytes", "schedulefree", "prodigy-plus-schedule-free"
LIBRARIES = (BITSANDBYTES, SCHEDULEFREE, PRODIGY_PLUS)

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
    "polora": Case("PoLoRA", {"adapter_scale": 1.0}, takes_pairs=True),
    "adafactor": Case("Adafactor"),
    "adamw-8bit": Case("AdamW8bit", library=BITSANDBYTES),
    "schedule-free": Case("AdamWScheduleFree", library=SCHEDULEFREE),
    "prodigy-plus": Case("ProdigyPlusScheduleFree", library=PRODIGY_PLUS),
    "automagic": Case("Automagic"),
    "ema": Case("AdamW", {"ema_decay": 0.99, "stochastic_rounding": True}),
    "clipping": Case("AdamW", {"clip_grad_norm": 1.0, "stochastic_rounding": True}),
    "offload": Case("AdamW", {"offload_state": True, "stochastic_rounding": True}),
}

OURS_COMPILED, OURS_INDUCTOR, OURS_EAGER = "stepforge-compiled", "stepforge-inductor", "stepforge-eager"
ADV_COMPILED, ADV_EAGER = "adv_optm-compiled", "adv_optm-eager"
TORCH_FUSED, HEAVYBALL, TRANSFORMERS, COPY = "torch-fused", "heavyball", "transformers", "copy"
OURS = (OURS_COMPILED, OURS_INDUCTOR, OURS_EAGER)
OUR_MUON, OUR_ADAMW = "stepforge-muon", "stepforge-adamw"
OTHER_RULES = {OUR_MUON: CASES["muon"], OUR_ADAMW: CASES["adamw"]}  # compiled, and each with a case of its own
CONTENDERS = (*OURS, *OTHER_RULES, ADV_COMPILED, ADV_EAGER, TORCH_FUSED, HEAVYBALL, TRANSFORMERS, *LIBRARIES, COPY)
COMPILING = (OURS_COMPILED, OURS_INDUCTOR, ADV_COMPILED, HEAVYBALL)


def enters(name: str, case: Case) -> bool:
    """torch's fused AdamW is the yardstick of every case. The other peers enter those that they have."""
    if name in (ADV_COMPILED, ADV_EAGER):
        return case.class_name.endswith("_adv")
    if name in OTHER_RULES:
        return case.takes_pairs
    if name in LIBRARIES:
        return name == case.library
    if name == TRANSFORMERS:
        return case.class_name == "Adafactor"
    return case.is_plain_adamw or name != HEAVYBALL
