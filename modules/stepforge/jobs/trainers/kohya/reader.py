"""What the jobs of sd-scripts and musubi-tuner have in common."""

import re
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from stepforge.errors import ConfigError, Problem
from stepforge.jobs.contents import Contents
from stepforge.jobs.job import Job, Part, Source, Weight
from stepforge.jobs.reader import (
    EIGHT_BIT_STATE,
    FACTORED_STATE,
    FUSED_BACK_PASS,
    OFFLOADED_STATE,
    Edit,
    Fatal,
    Hazard,
    JobReader,
)
from stepforge.jobs.sources import read_header
from stepforge.jobs.trainers.kohya.arguments import CACHE_TEXT, WARM_UP, Arguments, arguments_of
from stepforge.jobs.trainers.kohya.weights import Blocks
from stepforge.trainer_files.kohya.names import FUSED
from stepforge.trainer_files.kohya.sd_scripts import SdScriptsFile

SWAP = "blocks_to_swap"
BF16_PRICE = "bf16 needs an RTX 30 card or newer."
FP8_PRICE = "The frozen model is less exact in fp8."
_PRECISIONS = {"no": "fp32", "fp16": "fp16", "bf16": "bf16"}
_LENGTHS = {"max_train_steps", "max_train_epochs"}
_OFTEN_IDLE = ("full_bf16", "full_fp16", "fp8_base", SWAP, FUSED, CACHE_TEXT)


def stops(why: str, **cure: Any) -> Hazard:
    return Fatal(Problem(None, f"The run will stop, since {why}."), [Edit(cure)])


class KohyaReader(JobReader[SdScriptsFile]):
    """A script ignores the keys of a config that it does not have, so each reader says which ones its script takes."""

    @property
    @abstractmethod
    def script(self) -> str:
        """Its name without .py, or nothing if that is not known."""

    @property
    @abstractmethod
    def takes(self) -> Collection[str]:
        """Those of the keys that only some scripts have."""

    @property
    @abstractmethod
    def blocks(self) -> Blocks | None: ...

    @property
    def counts_epochs(self) -> bool:
        """Whether max_train_epochs sets the script's length."""
        return True

    @cached_property
    def arguments(self) -> Arguments[Any]:
        return arguments_of(self.file)

    def set(self, key: str, value: Any) -> None:
        self.arguments.set(key, value)

    def is_on(self, key: str) -> bool:
        return key in self.takes and self.arguments.is_on(key)

    @cached_property
    def mixed(self) -> str:
        if (name := self.arguments.text("mixed_precision", "no")) not in _PRECISIONS:
            raise ConfigError(f"mixed_precision must be no, fp16 or bf16, not {name!r}.")
        return _PRECISIONS[name]

    @property
    def trained_type(self) -> str:
        return "fp16" if self.is_on("full_fp16") else "bf16" if self.is_on("full_bf16") else "fp32"

    def told_by_header(self, source: Source, signs: Mapping[str, str]) -> str:
        """The first of the models whose regex is found in a name of the header, if that can be read."""
        with suppress(ConfigError):  # sizing the job will say why
            names = "\n".join(read_header(source._replace(name=self.model or source.name), self.lookup))
            return next((model for model, sign in signs.items() if re.search(sign, names, re.MULTILINE)), "")
        return ""

    def why_untold(self, source: Source) -> str:
        try:
            read_header(source._replace(name=self.model or source.name), self.lookup)
        except ConfigError as error:
            return str(error)
        return f"stepforge does not know how {self.file.trainer_name} trains this kind of model."

    def held_gradients(self, weights: Sequence[Weight]) -> int:
        return sum(each.nbytes for each in weights)

    def job_of(self, parts: Sequence[Part], unknown: Sequence[str]) -> Job:
        arguments, epochs = self.arguments, self.arguments.whole("max_train_epochs") * self.counts_epochs
        steps = arguments.whole("max_train_steps", 1600)
        steps = 0 if epochs or arguments.hidden.keys() & _LENGTHS else steps
        warm_up = arguments.warm_up if self._has_scheduler else 0
        idle = (*_LENGTHS, WARM_UP, *[parts[0].source.key] * bool(self.model))
        return Job(
            self.file.title,
            parts,
            self.reading.config,
            self.lookup,
            accumulation=arguments.whole("gradient_accumulation_steps", 1, least=1),
            steps=steps or None,
            epochs=epochs or None,
            warmup_steps=warm_up if isinstance(warm_up, int) else int(warm_up * steps),
            is_continued=self.file.has("network_weights") or self.file.has("resume"),
            held_gradients=None if self.is_on(FUSED) else self.held_gradients,
            unknown=[why for key, why in arguments.hidden.items() if key not in idle] or unknown,
        )

    @property
    def _has_scheduler(self) -> bool:
        is_free = self.file.name().casefold().endswith("schedulefree")
        return not (is_free or any(map(self.reading.settings.get, ("no_schedule", "relative_step"))))

    def hazards(self, job: Job) -> Iterable[Hazard]:
        """None is sure while a variable hides a value that it may depend on."""
        found = list(self.scripts_hazards())
        return [] if self.arguments.hidden.keys() - _LENGTHS - {part.source.key for part in job.parts} else found

    def scripts_hazards(self) -> Iterator[Hazard]:
        arguments = self.arguments
        for dtype in ("fp16", "bf16"):
            if self.is_on(f"full_{dtype}") and self.mixed != dtype and self.script != "train_textual_inversion":
                yield stops(f"full_{dtype} needs mixed_precision to be {dtype}", mixed_precision=dtype)
                break
        is_constant = arguments.text("lr_scheduler", "constant") == "constant" and not arguments.get(
            "lr_scheduler_type"
        )
        if is_constant and self._has_scheduler and arguments.warm_up:
            yield stops("the constant scheduler takes no warm-up", lr_scheduler="constant_with_warmup")
        for key in _OFTEN_IDLE if self.script else ():
            if key not in self.takes and arguments.get(key) not in (None, False, "0"):
                yield Hazard(Problem(None, f"{self.script}.py makes no use of {key}.", "Switch it off."))

    def widenings(self, job: Job) -> Sequence[Edit]:
        keys = {key: False for key in ("full_bf16", "full_fp16") if self.is_on(key)}
        return [Edit(keys, price="fp32 weights take twice the memory.")] if keys else []

    def optimizers_savings(self, job: Job, fusings: Sequence[Edit] = ()) -> list[Sequence[Edit]]:
        is_adamw = job.optimizer.entry.name == "ADAMW"
        eight_bit = Edit(settings={"optimizer": "ADAMW_8BIT"}, price="AdamW8bit needs bitsandbytes.")
        price = "The trained weights are then kept in bf16." + f" {BF16_PRICE}" * (self.mixed != "bf16")
        halved = {"full_bf16": True, "mixed_precision": "bf16"}
        return [
            [*[FUSED_BACK_PASS] * (FUSED in self.takes), *fusings],
            [EIGHT_BIT_STATE, *[eight_bit] * is_adamw, FACTORED_STATE],
            [Edit(halved, price=price), Edit(halved, {"stochastic_rounding": True}, price)]
            * ("full_bf16" in self.takes),
            [OFFLOADED_STATE],
        ]

    def swaps(self, contents: Sequence[Contents]) -> list[Edit]:
        """A swapped block that is trained must be stepped before it leaves the card."""
        main, price = contents[0], "Swapped blocks take RAM, and make a step slower."
        settings = FUSED_BACK_PASS.settings if main.part.trains else {}
        counts = self.blocks.allowed(main.own) if self.blocks and SWAP in self.takes else []
        return [Edit({SWAP: count}, settings, price) for count in counts if count > self.arguments.whole(SWAP)]
