"""Decides whether stepforge or OneTrainer builds a run's optimizer, or whether the run is refused."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from stepforge import registry
from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.notices import note, silenced
from stepforge.options.auxiliary import NESTED, auxiliary_part, has_auxiliary
from stepforge.plugins.leaving.finding import is_ours
from stepforge.plugins.leaving.guard import convert_command
from stepforge.plugins.onetrainer import fields
from stepforge.plugins.onetrainer.attachment import Plugin, Seam
from stepforge.registry import Entry
from stepforge.trainer_files.onetrainer.block import is_newer, settings_from, with_newer_meanings
from stepforge.trainer_files.onetrainer.keys import (
    ACCUMULATION,
    BLANKS,
    OWNERS,
    ROUNDING,
    SWITCH,
    WARM_UP,
    can_take_over,
)
from stepforge.trainer_files.onetrainer.parts import averages_16_bits, offloads_layers
from stepforge.trainer_files.onetrainer.takeover import settings_on_core, switched

_ASYNCHRONOUS = ("async_offloading", "enable_async_offloading")  # the second before config version 11

Backup = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """One training run. `data` is its config, as OneTrainer would save it."""

    plugin: Plugin
    data: Mapping[str, Any]

    @property
    def block(self) -> Mapping[str, Any]:
        block: Mapping[str, Any] = self.data["optimizer"]
        return block

    @property
    def name(self) -> str:
        return str(self.block["optimizer"])

    @property
    def entry(self) -> Entry:
        return registry.get(self.name)

    @property
    def is_wanted(self) -> bool:
        """Whether the config, or the default, has our core run the entry."""
        entry, switch = self.plugin.entry(self.name), switched(self.block)
        return bool(switch) if entry is None else self.plugin.builds(entry, switch)

    @property
    def follows_share(self) -> bool:
        """Whether Kourkoutas-beta takes the schedule's warm-up, and that is a share of the run."""
        follows = self.block.get("kourkoutas_beta") and self.block.get("k_warmup_steps") is None
        return bool(follows and "k_warmup_steps" in self.entry.options and 0 < (self.data.get(WARM_UP) or 0) <= 1)

    @property
    def must_fuse(self) -> bool:
        """Whether the run needs a fused back pass, as a fine-tune with layer offloading does."""
        return self.data.get("training_method") == "FINE_TUNE" and offloads_layers(dict(self.data))

    @property
    def fuses_only_in_window(self) -> bool:
        """Whether a needed fused back pass is on only in `optimizer_defaults`, as in OneTrainer's own presets."""
        remembered = (self.data.get("optimizer_defaults") or {}).get(self.name) or {}
        return bool(remembered.get("fused_back_pass")) and not self.block.get("fused_back_pass") and self.must_fuse

    def settings(self) -> dict[str, Any]:
        """The block's settings, unchecked, and without those that come from the rest of the config."""
        entry, known = self.entry, self.plugin.known_keys(self.entry)
        values = {key: value for key, value in self.block.items() if key in known or key in BLANKS}
        if auxiliary := values.get(NESTED):
            own = {*auxiliary_part(entry.defaults), *BLANKS, *known} - {"stochastic_rounding"}
            values[NESTED] = {key: value for key, value in auxiliary.items() if key in own}
        if can_take_over(entry):
            return settings_on_core(entry, values)
        settings = settings_from(entry, values)
        return with_newer_meanings(entry, settings) if is_newer(self.block) else settings

    def keeps_nearest(self, backup: Backup | None) -> bool:
        """Whether the backup rounded to nearest, and the user has asked for no change with either switch."""
        has_ours = ROUNDING in self.plugin.our_keys(self.entry)
        if not has_ours or switched(self.block, ROUNDING) is not None or self.block.get("stochastic_rounding"):
            return False
        return any(not group.get("stochastic_rounding") for group in self.saved_groups(backup))

    def config(self, backup: Backup | None = None) -> OptimizerConfig:
        """The optimizer's config, with the rate and warm-up from the rest of OneTrainer's."""
        settings, warm_up = self.settings(), max(self.data.get(WARM_UP) or 0, 0)
        if self.keeps_nearest(backup):
            settings["stochastic_rounding"] = False
        if "k_warmup_steps" in self.entry.options and settings.get("k_warmup_steps") is None:
            adapts = settings.get("kourkoutas_beta") and warm_up > 1
            settings["k_warmup_steps"] = warm_up / (self.data.get(ACCUMULATION) or 1) if adapts else 0
        if "warmup_steps" in self.entry.options:
            settings["warmup_steps"] = round(warm_up) if warm_up > 1 else 0
            if 0 < warm_up <= 1:
                note(f"{self.name} takes its warm-up as a number of steps, so {warm_up:g} gives it none.")
        return OptimizerConfig.from_settings(self.name, {**settings, "learning_rate": self.data["learning_rate"]})

    def objections(self, backup: Backup | None = None) -> list[str]:
        """The reasons why we cannot build the run as its config means it."""
        entry, plugin, block = self.plugin.entry(self.name), self.plugin, self.block
        if entry is None:
            return [f"stepforge's core cannot stand in for OneTrainer's {self.name}"]
        needed = {
            Seam.FACTORY: True,
            Seam.DEFAULTS: entry.name in plugin.added,
            Seam.MUON_SPLIT: has_auxiliary(entry.defaults),
            Seam.FUSED_BACK_PASS: block.get("fused_back_pass") and "fused_back_pass" in plugin.our_keys(entry),
            Seam.SCHEDULE: self.follows_share,
            Seam.EMA: Seam.EMA in plugin.faults and averages_16_bits(dict(self.data)),
            Seam.STATE_PLACEMENT: backup is not None and (block.get("offload_state") or block.get("is_paged")),
        }
        found = [f"{plugin.faults[seam]}, so {seam.value}" for seam in needed if needed[seam] and seam in plugin.faults]
        found += [f"it does not know OneTrainer's setting {key}" for key in self._unknown_in_use(entry)]
        moved = {*plugin.vanished_numbers(entry), *(key for key in plugin.vanished_keys(entry) if key in self.data)}
        found += [f"it does not know where OneTrainer now takes {key} from" for key in sorted(moved)]
        if "percentile_clipping" in entry.options and block.get("percentile_clipping") not in (None, 100):
            found.append("only bitsandbytes has percentile_clipping")
        if is_newer(block) and "eps" in plugin.own_window(entry) and not can_take_over(entry) and block["eps"] is None:
            found.append("an empty eps asks for one that follows each tensor's size, which stepforge does not have")
        if any("centered_wd" in group and not is_ours(group) for group in self.saved_groups(backup)):
            found.append("the backup is from adv_optm 2.5, whose state stepforge does not read")
        return found + [f"the config has no {key}" for key in ("learning_rate", WARM_UP) if key not in self.data]

    def cannot_build(self, objections: Iterable[str]) -> str:
        return f"stepforge cannot build {self.name} here: {'; '.join(objections)}."

    def saved_groups(self, backup: Backup | None) -> list[dict[str, Any]]:
        """The backup's groups that belong to this run's optimizer."""
        groups = (backup or {}).get("param_groups", [])
        owners = (backup or {}).get(OWNERS, [self.name] * len(groups))
        return [group for group, owner in zip(groups, owners, strict=False) if owner == self.name]

    def is_ours_to_build(self, backup: Backup | None, more_objections: Iterable[str] = ()) -> bool:
        """Whether we build the optimizer. Raises `ConfigError` if the run needs our build and we cannot make it."""
        entry = self.plugin.entry(self.name)
        chosen = fields.chosen(self.plugin, entry, self.block) if entry else []
        if not self.is_wanted:
            if chosen:
                note(f"{SWITCH} is off, so OneTrainer's own {self.name} runs without {', '.join(chosen)}.")
            elif entry is None and self.plugin.takes_all:
                note(f"{self.name} is not on stepforge's core, so OneTrainer builds it.")
            return False
        objections = [*self.objections(backup), *more_objections]
        if not objections:
            self._refuse_what_would_go_wrong()
            return True
        cause = self.cannot_build(objections)
        if self.name in self.plugin.added:
            raise ConfigError(f"{cause} Upgrade stepforge, or choose another optimizer.")
        if any(map(is_ours, self.saved_groups(backup))):
            cure = f"Upgrade stepforge, or switch {SWITCH} off and convert the backup with: {convert_command()}"
            raise ConfigError(f"{cause} The backup holds stepforge's state. {cure}")
        if chosen or entry is None or can_take_over(entry) or switched(self.block):
            lost = f", which does without {', '.join(chosen)}" if chosen else ""
            raise ConfigError(f"{cause} Switch {SWITCH} off to train with OneTrainer's own{lost}.")
        note(f"{cause} This run needs nothing that only stepforge has, so OneTrainer builds its own.")
        return False

    def check_early(self) -> None:
        """Refuse now what would be refused once the model has loaded."""
        with silenced():
            if self.is_ours_to_build(None):
                self.config()

    def _unknown_in_use(self, entry: Entry) -> list[str]:
        """The settings that we do not know, and that are on or on by default. Others cannot change the update."""
        plugin, blocks = self.plugin, [(entry, self.block, "")]
        if has_auxiliary(entry.defaults) and not can_take_over(entry) and self.block.get("MuonWithAuxAdam"):
            blocks.append((registry.get("ADAMW_ADV"), self.block.get(NESTED) or {}, f"{NESTED}."))
        return [
            prefix + key
            for owner, block, prefix in blocks
            for key in plugin.unknown_keys(owner)
            if key in block and (block[key] or plugin.own_window(owner).get(key, plugin.blanks.get(key)))
        ]

    def _refuse_what_would_go_wrong(self) -> None:
        data, fuses = self.data, self.block.get("fused_back_pass")
        if self.name.startswith("SCHEDULE_FREE") and str(data.get("model_type")).startswith(("WUERST", "STABLE_CASC")):
            raise ConfigError(f"OneTrainer cannot train {data['model_type']} with {self.name}.")
        if not self.must_fuse:
            return
        if not fuses:
            raise ConfigError("A fine-tune with layer offloading needs the optimizer's fused back pass.")
        key = next((key for key in _ASYNCHRONOUS if key in data), _ASYNCHRONOUS[0])
        if (fault := self.plugin.faults.get(Seam.LAYER_OFFLOADING)) and data.get(key, True):
            raise ConfigError(
                f"With {key} on, a layer may leave the card before its fused step is done, and lose that update. "
                f"stepforge cannot prevent that here: {fault}. Switch {key} off."
            )
