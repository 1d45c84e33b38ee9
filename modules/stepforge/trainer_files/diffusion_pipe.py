"""Reads and edits a config of diffusion-pipe (commit 8f83dbf)."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from stepforge.errors import ConfigError
from stepforge.interop.library_class import StateType
from stepforge.notices import note, silenced
from stepforge.options import OPTIONS
from stepforge.registry import Entry
from stepforge.registry.library_choice import outside_core
from stepforge.trainer_files.common import libraries
from stepforge.trainer_files.common.automagic import AUTOMAGIC, limit_start
from stepforge.trainer_files.common.class_file import ClassFile, apply_changes, as_name, refuse_name
from stepforge.trainer_files.common.optimizer_class import OptimizerClass, is_alike, with_texts_marked
from stepforge.trainer_files.common.rates import Rates, count_from
from stepforge.trainer_files.common.tables import one_table, table_at
from stepforge.trainer_files.common.takeover import Takeover
from stepforge.trainer_files.common.trainer_file import Counterpart, Request, Source, in_file
from stepforge.trainer_files.documents import Document

RELEASE, HALF_LIFE = "gradient_release", "beta2_half_life"
_NOT_ARGUMENTS = ("type", "lr", RELEASE, HALF_LIFE)
TAKEOVER = Takeover("adamw adamw8bit")
_PART_RATES = """text_encoder_1_lr text_encoder_2_lr self_attn_lr cross_attn_lr mlp_lr mod_lr llm_adapter_lr"""


@cache
def classes() -> dict[str, OptimizerClass]:
    """The class that diffusion-pipe builds for each name: its own names first, then pytorch_optimizer's."""
    adamw, package = libraries.get("torch.optim.AdamW"), "pytorch_optimizer."
    eight_bit = libraries.get("bitsandbytes.optim.AdamW8bit")
    kahan = replace(
        eight_bit.without(outside_core(eight_bit.entry)),
        defaults={"kahan_sum": True},
        usual={"stabilize": False, "amsgrad": False, "percentile_clipping": 100, "block_wise": True},
        ignored={"weight_decay": 0.0},  # it decays the compensation in place of the weight
        is_library=False,
    )
    own = {
        "adamw": adamw,
        "adamw8bit": eight_bit,
        "adamw_optimi": libraries.get("optimi.AdamW"),
        "sgd": libraries.get("torch.optim.SGD"),
        "AdamW8bitKahan": kahan,
        "automagic": AUTOMAGIC.but(kahan_sum=True),
        "offload": adamw.but("It is AdamW with its state in RAM.", offload_state=True),
    }
    theirs = {
        path.removeprefix(package): each for path, each in libraries.classes().items() if path.startswith(package)
    }
    return own | {name: each for name, each in theirs.items() if name.casefold() not in own}


def arguments_in(table: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of an `optimizer` table that diffusion-pipe passes to the class."""
    return with_texts_marked({key: value for key, value in table.items() if key not in _NOT_ARGUMENTS})


class DiffusionPipeFile(ClassFile):
    format = "diffusion-pipe"
    title = trainer_name = "diffusion-pipe"
    takeover = TAKEOVER

    @classmethod
    def recognises(cls, document: Document) -> bool:
        table = document.data.get("optimizer")
        return document.syntax == "toml" and isinstance(table, dict) and "type" in table

    @property
    def table(self) -> dict[str, Any]:
        return table_at(self.data, "optimizer")

    @property
    def releases(self) -> bool:
        return one_table(self.table).is_on(RELEASE)

    @property
    def accumulation(self) -> int:
        return count_from("gradient_accumulation_steps", self.data.get("gradient_accumulation_steps"))

    @property
    def trains_16_bits(self) -> bool:
        return (table_at(self.data, "adapter").get("dtype") or table_at(self.data, "model").get("dtype")) != "float32"

    def name(self) -> str:
        return as_name(self.table["type"], "optimizer.type")

    def set_name(self, name: str) -> None:
        self.table["type"] = name

    def find(self, name: str) -> OptimizerClass:
        found = {each.casefold(): built for each, built in classes().items()}.get(name.casefold())
        return found or refuse_name(name, classes(), lacking=("genericoptim", "stableadamw"))

    def names_for(self, entry: Entry) -> list[str]:
        return [name for name, built in classes().items() if built.entry is entry]

    def all_arguments(self) -> dict[str, Any]:
        return arguments_in(self.table)

    def set_arguments(self, changes: Mapping[str, Any]) -> None:
        worded = {key: "none" for key, value in changes.items() if value is None and self.is_ours}  # TOML has no null
        apply_changes(self.table, {**changes, **worded})

    def where(self, argument: str) -> str:
        return f"optimizer.{argument}"

    def adjust(self, settings: dict[str, Any], sources: dict[str, Source]) -> None:
        built = self.built
        options = built.entry.options
        if "lr" not in self.table and built.rate is None:
            raise ConfigError(f"optimizer.lr is missing, and {self.name()} has no default for it.")
        if self.name().casefold() == "automagic":
            limit_start(self.rates().effective, settings, sources, self.title)
        if self.table.get(HALF_LIFE) and "beta2" in settings:
            examples = OPTIONS["d0"].check(self.table[HALF_LIFE], HALF_LIFE)
            settings["beta2"], sources["beta2"] = 0.5 ** (self._batch_size() / examples), in_file(HALF_LIFE)
            note(f"beta2 comes from {HALF_LIFE} and the batch size on one GPU.")
        if "fused_back_pass" in settings:
            settings["fused_back_pass"] = self.releases
            sources["fused_back_pass"] = in_file(RELEASE) if RELEASE in self.table else self.by_default
        elif self.releases:
            note(f"This entry has no fused back pass, so {RELEASE} is left out.")
        if self.releases and self.accumulation > 1:
            for name in self._rooted():
                settings[name] = options[name].check(settings[name]) ** (1 / self.accumulation)
            note(f"With {RELEASE} it steps at every micro-batch, and takes root {self.accumulation} of the betas.")
        if (
            not self.releases
            and options.get("weight_decay")
            and options["weight_decay"].check(settings["weight_decay"])
        ):
            note("diffusion-pipe applies weight_decay to no bias or other vector. Use wd_ban_list for that here.")

    def state_type(self) -> StateType | None:
        """Its own classes keep a remainder even for fp32 weights, which ours never do."""
        is_own = self.name().casefold() in ("automagic", "adamw8bitkahan")
        return "unknown" if is_own and not self.trains_16_bits else super().state_type()

    def counterparts(self) -> Mapping[str, Counterpart]:
        is_off = self.releases or is_alike(self.data.get("gradient_clipping"), 0)
        return {"clip_grad_norm": Counterpart("gradient_clipping", not is_off)}

    def has_key_for(self, name: str, setting: str) -> bool:
        return setting == "fused_back_pass"

    def edit_other_keys(self, request: Request) -> Mapping[str, Any]:
        if request.settings.get("fused_back_pass", self.releases) != self.releases:
            self.table[RELEASE] = not self.releases
            if self.accumulation > 1 and not request.is_switch and {*request.changed}.isdisjoint(self._rooted()):
                self.derived |= {*self._rooted()}
                self.warnings.append(f"With {RELEASE} on, diffusion-pipe takes root {self.accumulation} of the betas.")
        if "beta2" in request.changed or request.is_switch:
            self.table.pop(HALF_LIFE, None)
        if not self.releases or self.accumulation == 1:
            return request.settings
        built = self.built
        bare, raised = built.bare_settings(), dict[str, float]()
        for key in ("betas", "momentum"):
            names = built.settings_in(key) if key in built.arguments else ()
            if (key in self.table and not request.is_switch) or any(
                request.settings[name] != bare[name] for name in names
            ):
                raised |= {name: round(request.settings[name] ** self.accumulation, 14) for name in names}
        return {**request.settings, **raised}

    def rates(self) -> Rates:
        default = None
        with silenced(), suppress(ConfigError):  # an unknown optimizer can still be replaced
            default = self.built.rate
        base = one_table(self.table, "optimizer.{}").rate_or("lr", default or 0.0)
        if constant := one_table(self.data).rate("force_constant_lr"):
            return Rates(base, constant)
        model = one_table(table_at(self.data, "model"), "model.{}")
        unet = model.rate("unet_lr") if model.get("type") == "sdxl" else None
        others = model.rates(*_PART_RATES.split())
        return Rates(base, unet, others, shares_base=len(others) < 2)

    def _rooted(self) -> list[str]:
        """The betas and momentum that the file gives. Gradient release takes a root of these, and not of defaults."""
        built = self.built
        given = [key for key in ("betas", "momentum") if key in self.table and key in built.arguments]
        return [name for key in given for name in built.settings_in(key)]

    def _batch_size(self) -> int:
        micro = self.data.get("micro_batch_size_per_gpu")
        if isinstance(micro, list) and micro and isinstance(micro[0], list) and micro[0][1:]:  # by resolution
            micro = micro[0][1]
        return count_from("micro_batch_size_per_gpu", micro) * self.accumulation
