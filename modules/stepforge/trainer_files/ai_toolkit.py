"""Reads and edits a job file of ai-toolkit (commit 27a03a9)."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from stepforge import registry
from stepforge.errors import ConfigError
from stepforge.interop.library_class import StateType
from stepforge.notices import note, warn
from stepforge.registry import Entry
from stepforge.registry.library_choice import USE_LIBRARY
from stepforge.trainer_files.common import libraries, own_names
from stepforge.trainer_files.common.automagic import AUTOMAGIC, limit_start
from stepforge.trainer_files.common.class_file import ClassFile, apply_changes, as_name, refuse_name, refuse_unlike
from stepforge.trainer_files.common.optimizer_class import OptimizerClass, is_alike, with_texts_marked
from stepforge.trainer_files.common.rates import Rates
from stepforge.trainer_files.common.tables import one_table, table_at
from stepforge.trainer_files.common.takeover import Keys, Takeover
from stepforge.trainer_files.common.trainer_file import RATE, Counterpart, Reading, Request, Source, in_file, set_by
from stepforge.trainer_files.documents import Document

_LEAST_SELF_TUNED_RATE = 0.1
_OLD_TYPES = ("vae", "esrgan")  # these keep their settings in the process itself
_IDLE_RATES = ("unet_lr", "text_encoder_lr")
# Each of these rates acts only if the process has the part that it maps to.
_PART_RATES = {"embedding_lr": "embedding", "adapter_lr": "adapter"}
_EMA, _DEFAULT_EMA_DECAY = "ema_config", 0.999
_COARSE = "It rounds its averages to 127 steps of each tensor's largest value, which makes some steps far too large."
_UNLIKE = {"adamw8": _COARSE, "adam8": _COARSE, "prodigy8bit": f"{_COARSE} Its step size soon runs away."}


def _takeover_objection(entry_name: str, settings: Mapping[str, Any], keys: Keys) -> str | None:
    is_raised = entry_name == "PRODIGY" and settings[RATE] < _LEAST_SELF_TUNED_RATE
    return "At this rate ai-toolkit trains some groups at 1, and others at that rate." if is_raised else None


TAKEOVER = Takeover("adamw adam adamw8bit adam8bit ademamix8bit lion lion8bit prodigy", _takeover_objection)


@cache
def classes() -> dict[str, OptimizerClass]:
    """The class that ai-toolkit builds for each optimizer name."""
    get = libraries.get
    given_eps = {
        "adamw": get("torch.optim.AdamW"),
        "adam": get("torch.optim.Adam"),
        "adamw8bit": get("bitsandbytes.optim.AdamW8bit"),
        "adam8bit": get("bitsandbytes.optim.Adam8bit"),
        "ademamix8bit": get("bitsandbytes.optim.AdEMAMix8bit"),
        "prodigy": get("prodigyopt.Prodigy"),
        "dadaptation": get("dadaptation.DAdaptAdam"),
    }
    adafactor = get("transformers.optimization.Adafactor").but(scale_parameter=False, relative_step=False)
    return {name: built.forcing(eps=1e-6) for name, built in given_eps.items()} | {
        "lion": get("lion_pytorch.Lion"),
        "lion8bit": get("bitsandbytes.optim.Lion8bit"),
        "automagic": AUTOMAGIC,
        "adagrad": get("torch.optim.Adagrad"),
        "adafactor": replace(
            adafactor,
            arguments={**adafactor.arguments, "stochastic_rounding": "stochastic_rounding"},
            values={"stochastic_rounding": {True: True}},  # without it, 16-bit weights never move at all
            usual={"do_paramiter_swapping": False, "paramiter_swapping_factor": 0.1, "stochastic_accumulation": True},
        ).forcing(relative_step=False),  # the class refuses it beside a rate, which ai-toolkit always passes
    }


class AiToolkitFile(ClassFile):
    format = "ai-toolkit"
    title = trainer_name = "ai-toolkit"
    takeover = TAKEOVER

    @classmethod
    def recognises(cls, document: Document) -> bool:
        config = document.data.get("config")
        return isinstance(config, dict) and isinstance(config.get("process"), list)

    @cached_property
    def processes(self) -> list[dict[str, Any]]:
        every = [process for process in self.data["config"]["process"] if isinstance(process, dict)]
        training = [each for each in every if isinstance(each.get("train"), dict) or each.get("type") in _OLD_TYPES]
        if not training:
            raise ConfigError("it is a job of ai-toolkit that has no train section, and so no optimizer.")
        return training

    @property
    def is_old(self) -> bool:
        return not isinstance(self.processes[0].get("train"), dict)

    @property
    def train(self) -> dict[str, Any]:
        return self.processes[0] if self.is_old else table_at(self.processes[0], "train")

    @property
    def trains_16_bits(self) -> bool:
        """A network is always kept in fp32, so only a full fine-tune can have 16-bit weights."""
        return not self.processes[0].get("network") and "16" in str(self.train.get("dtype"))

    def name(self) -> str:
        return as_name(self.train.get("optimizer", "adam" if self.is_old else "adamw"), "optimizer")

    def set_name(self, name: str) -> None:
        self.train["optimizer"] = name

    def find(self, name: str) -> OptimizerClass:
        folded = name.casefold()
        if folded.startswith("dadaptation") and folded.endswith(("lion", "adam")):
            remark = "ai-toolkit builds DAdaptLion for it, with an eps that dadaptation 3.2 refuses."
            return libraries.get("dadaptation.DAdaptLion").but(remark)
        prefix = next((prefix for prefix in ("prodigy8bit", "prodigy") if folded.startswith(prefix)), folded)
        if prefix != folded:
            cure = f" For stepforge's, write {own_names.PREFIX}{folded}." * registry.has(folded)
            warn(f"ai-toolkit looks only at the start of {name}, and builds {prefix} for it.{cure}")
        if prefix in _UNLIKE:
            refuse_unlike(name, _UNLIKE[prefix])
        return classes().get(prefix) or refuse_name(name, classes(), lacking=("automagic",))

    def names_for(self, entry: Entry) -> list[str]:
        return [name for name, built in classes().items() if built.entry is entry]

    def all_arguments(self) -> dict[str, Any]:
        return with_texts_marked(table_at(self.train, "optimizer_params"))

    def set_arguments(self, changes: Mapping[str, Any]) -> None:
        arguments = self.train["optimizer_params"] = table_at(self.train, "optimizer_params")
        apply_changes(arguments, changes)
        if not arguments:
            del self.train["optimizer_params"]

    def where(self, argument: str) -> str:
        return f"optimizer_params.{argument}"

    def key(self, name: str) -> Any:
        return self.rates().effective if name == RATE else None

    def adjust(self, settings: dict[str, Any], sources: dict[str, Source]) -> None:
        rate = self.rates().effective
        if self.name().casefold().startswith(("prodigy", "dadaptation")) and rate < _LEAST_SELF_TUNED_RATE:
            settings[RATE], sources[RATE] = 1.0, set_by(self.title)
            warn(
                f"ai-toolkit builds {self.name()} with a rate of 1 in place of lr = {rate:g}, but a parameter "
                "group that is handed the file's rate keeps it. Set lr to 1 in the file to be sure."
            )
        if self.name().casefold() == "automagic":
            limit_start(rate, settings, sources, self.title)
        if self.name().casefold() == "adafactor" and settings["stochastic_rounding"] is False and self.trains_16_bits:
            warn("With stochastic_rounding off, the adafactor of ai-toolkit never moves 16-bit weights.")
        self._read_average(settings, sources)
        if idle := [key for key in _IDLE_RATES if self.train.get(key) is not None]:
            note(f"ai-toolkit trains the model and its text encoders at lr, and ignores {' and '.join(idle)}.")

    def state_type(self) -> StateType | None:
        """Its Automagic keeps two bytes a weight whatever their type, as ours does only for 16-bit weights."""
        return "unknown" if self.name().casefold() == "automagic" and not self.trains_16_bits else super().state_type()

    def counterparts(self) -> Mapping[str, Counterpart]:
        return {"clip_grad_norm": Counterpart("max_grad_norm", self.train.get("optimizer") != "adafactor")}

    def has_key_for(self, name: str, setting: str) -> bool:
        return setting == "ema_decay" and not self.is_old

    @property
    def _averages(self) -> bool:
        return not self.is_old and one_table(table_at(self.train, _EMA)).is_on("use_ema")

    def edit_other_keys(self, request: Request) -> Mapping[str, Any]:
        """Write `ema_decay` into ai-toolkit's `ema_config`, unless that is off and our optimizer can keep the EMA."""
        if self.is_ours and not self._averages:
            return request.settings
        if request.wants_library:  # ai-toolkit still keeps the EMA, but it is not read back as ema_decay
            self.derived |= {"ema_decay"}
        if "ema_decay" in request.changed and "ema_decay" in request.required and not self.is_old:
            decay, table = request.settings["ema_decay"], table_at(self.train, _EMA)
            if bool(decay) != one_table(table).is_on("use_ema"):
                table["use_ema"] = bool(decay)
                self.train[_EMA] = table
            if decay and not is_alike(table.get("ema_decay", _DEFAULT_EMA_DECAY), decay):
                table["ema_decay"] = decay
        if self.is_ours and self._averages and request.settings.get("ema_warmup"):
            self.warnings.append(f"ai-toolkit keeps the average, through {_EMA}, so ema_warmup does not act.")
        return {**request.settings, "ema_decay": 0.0} if self.is_ours else request.settings

    def rates(self) -> Rates:
        keys = one_table(self.train)
        parts = [key for key, part in _PART_RATES.items() if self.processes[0].get(part)]
        parts += ["refiner_lr"] if self.train.get("train_refiner", True) else []
        base, others = keys.rate_or("learning_rate" if self.is_old else "lr", 1e-6), keys.rates(*parts)
        # An adapter or embedding without a network is all that trains.
        is_alone = bool(others) and not self.processes[0].get("network") and others[0].key in _PART_RATES
        return Rates(base, others[0], others[1:]) if is_alone else Rates(base, others=others)

    def read(self) -> Reading:
        if self.processes[1:]:
            note(f"The job has {len(self.processes)} training processes, and the first is read.")
        return super().read()

    def edit(self, request: Request) -> list[str]:
        if self.processes[1:]:
            raise ConfigError(f"it has {len(self.processes)} training processes, so it was left as it is.")
        return super().edit(request)

    def _read_average(self, settings: dict[str, Any], sources: dict[str, Source]) -> None:
        """Read ai-toolkit's own EMA as `ema_decay`. If the optimizer has one too, ai-toolkit saves its own."""
        table = {} if self.is_old else table_at(self.train, _EMA)
        keys = one_table(table, f"{_EMA}.{{}}")
        if not keys.is_on("use_ema"):
            return
        if "ema_decay" not in settings or settings.get(USE_LIBRARY):
            note(f"Only our core keeps an average of the weights, and a library builds this, so {_EMA} is left out.")
            return
        if not is_alike(settings["ema_decay"] or 0, 0):
            warn(f"The optimizer's ema_decay reaches no sample or saved model while {_EMA} is on.")
        settings["ema_decay"] = table.get("ema_decay", _DEFAULT_EMA_DECAY)
        sources["ema_decay"] = in_file(keys.where("ema_decay" if "ema_decay" in table else "use_ema"))
        for key, usual in (("use_feedback", False), ("param_multiplier", 1.0)):
            if not is_alike(table.get(key, usual), usual):
                warn(f"stepforge has nothing like {keys.where(key)}={table[key]}, and runs as with {usual}.")
