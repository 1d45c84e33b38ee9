"""A run of kohya's scripts on our optimizers, of which it may have one for each block."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepforge import registry
from stepforge.core.fused import TrainerHookedPass
from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.sharding.replicas import AveragingHooks
from stepforge.errors import ConfigError
from stepforge.notices import warn
from stepforge.plugins.attaching.averages import has_average
from stepforge.plugins.kohya.averages import LazyAverages
from stepforge.registry import Entry
from stepforge.trainer_files.kohya.names import FUSED
from stepforge.wrappers import innermost


class Run:
    """The optimizers that were built for one `args`, with their averages and their fused pass."""

    def __init__(self, args: Any, context: Any) -> None:
        self.args, self.context = args, context
        self.optimizers: list[Any] = []
        self.averages = LazyAverages()
        self.averaging = AveragingHooks()  # under DDP, if the script steps in its gradient hooks
        self.resumes_from: Path | None = None  # until every block's state has been loaded
        self._awaits_hooks = bool(getattr(args, FUSED, False))

    def add(self, optimizer: Any) -> None:
        """Take in an optimizer that the script has just built, and refuse it if the script would misuse it."""
        if self._awaits_hooks:
            if not isinstance(innermost(optimizer), CoreOptimizer):
                kind = type(innermost(optimizer))
                raise ConfigError(f"--{FUSED} needs an entry on stepforge's core, and {kind.__name__} is a library's.")
            optimizer.register_step_pre_hook(self._on_whole_step)
        if (entry := _entry_of(optimizer)) is not None:  # `stepforge.Optimizer` has done this for its own
            rates = [group["lr"] for group in optimizer.param_groups]
            for group in optimizer.param_groups:  # each has its own d_coef, while pairs need only one high rate
                entry.refuse_idle_rates(rates if entry.takes_pairs else [group["lr"]], group)
        self.optimizers.append(optimizer)
        if self.context.splits_model:
            self.averaging.add(_params_of(optimizer))
        if "textual_inversion" not in Path(sys.argv[0]).name:
            self.averages.add(optimizer)
        elif has_average(optimizer):  # those scripts read the weights directly
            raise ConfigError(
                "The textual inversion scripts would sample and save the training weights, and not their average. "
                "Use an optimizer that keeps none, such as the preset lora-adamw."
            )

    def fuse(self, prepared: Any) -> None:
        """Give `prepared`, accelerate's wrapper of the optimizer, the `step_param` that the scripts' hooks call."""
        self._awaits_hooks = False
        self.averaging.add(_params_of(self.optimizers[-1]))
        prepared.step_param = TrainerHookedPass(self.optimizers[-1], 1).step_param

    def with_step_sizes(self, logs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Add each group's d*lr to the logs, as for kohya's Prodigy. The scripts log rates in the groups' order."""
        names = [key[2:] for key in logs if key == "lr" or (key.startswith("lr/") and not key.startswith("lr/d*"))]
        groups = zip(names, self.optimizers[0].param_groups, strict=False)
        return {**{f"lr/d*lr{name}": group["d"] * group["lr"] for name, group in groups if "d" in group}, **logs}

    def _on_whole_step(self, *_: object) -> None:
        if self._awaits_hooks:
            self._awaits_hooks = False
            warn(f"This script takes --{FUSED} but has no such pass, so it saves no memory.")


def _params_of(optimizer: Any) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _entry_of(optimizer: Any) -> Entry | None:
    is_core = isinstance(optimizer, CoreOptimizer)
    return registry.get(optimizer.declaration.entries[0].name) if is_core else None
