"""What the entries on our own core have in common."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from stepforge.options.arguments import ARGUMENT_NAMES, AUXILIARY, as_arguments
from stepforge.options.defaults import EXECUTION_DEFAULTS
from stepforge.registry.entry import Entry

if TYPE_CHECKING:
    from torch.optim import Optimizer

# `create_optimizer` acts on these before the factory is called.
ROUTING = {
    "MuonWithAuxAdam": True,
    "muon_hidden_layers": None,
    "muon_adam_regex": False,
    "muon_adam_lr": 1e-6,
    "muon_te1_adam_lr": None,
    "muon_te2_adam_lr": None,
}


@dataclass(frozen=True)
class CoreFactory:
    class_name: str

    def __call__(self, groups: list[dict[str, Any]], settings: dict[str, Any]) -> "Optimizer":
        optimizer: Optimizer = resolve_name(f"stepforge.optimizers:{self.class_name}")(
            groups, **self.arguments(settings)
        )
        return optimizer

    @property
    def path(self) -> str:
        return f"stepforge.{self.class_name}"

    def arguments(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        arguments = {ARGUMENT_NAMES.get(key, key): value for key, value in settings.items() if key not in ROUTING}
        arguments |= {AUXILIARY + key: value for key, value in arguments.pop("muon_adam_config", {}).items()}
        return as_arguments(arguments)


def off(*switches: str) -> dict[str, Any]:
    return dict.fromkeys(switches, False)


EVERY = {
    "weight_decay": 0.0,
    "stochastic_rounding": True,
    "state_precision": "auto",
    "compile": False,
    **EXECUTION_DEFAULTS,
}
DISTANCE = {
    "learning_rate": 1.0,
    "beta3": None,
    "d0": 1e-6,
    "d_coef": 1.0,
    "growth_rate": math.inf,
    "slice_p": 11,
    **off("safeguard_warmup", "fsdp_in_use"),
}
SELF_TUNING: dict[str, Any] = {"learning_rate_free": True, "plausible_rates": (0.01, 10.0)}


def core_entry(
    name: str,
    class_name: str,
    family: str,
    summary: str,
    defaults: Mapping[str, Any],
    *,
    without: tuple[str, ...] = (),
    **rest: Any,
) -> Entry:
    settings = {name: value for name, value in {**EVERY, **defaults}.items() if name not in without}
    return Entry(name, family, summary, CoreFactory(class_name), settings, **{"sharding": True, **rest})
