"""The smallest change with which a run fits a card."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from stepforge.errors import ConfigError
from stepforge.factory.memory import Footprint
from stepforge.notices import silenced
from stepforge.presets.native import with_overrides
from stepforge.sizing.job import Job


class Change(NamedTuple):
    cost: float  # only orders the changes: one that can hurt the result weighs more than several that cannot
    overrides: tuple[str, ...] = ()
    frozen_bits: int | None = None
    price: str = ""

    @property
    def words(self) -> tuple[str, ...]:
        return (f"--frozen-bits {self.frozen_bits}",) if self.frozen_bits else self.overrides


_FUSED = Change(1, ("fused_back_pass=true",), price="The trainer can then neither clip nor accumulate gradients.")
_BF16 = Change(1.2, ("precision=bf16", "stochastic_rounding=true"), price="Set the trainer's own weight type to bf16.")
_STATE = (
    Change(1.4, ("state_precision=int8_sr",), price="8-bit state makes a step slower."),
    Change(5, ("state_precision=factored",), price="Factored state is less exact."),
)
_OFFLOAD = Change(4, ("offload_state=true",), price="The state then takes RAM, and crosses at every step.")
_FROZEN = (
    Change(0.8, frozen_bits=16, price="Have the trainer load the model in bf16."),
    Change(6, frozen_bits=8, price="Have the trainer quantise the model to 8 bits."),
    Change(12, frozen_bits=4, price="Have the trainer quantise the model to 4 bits, which takes some more for scales."),
)
_LORA = Change(30, ("lora_rank=16",), price="That trains a LoRA in place of the whole model.")


def smallest_change(job: Job, room: int) -> tuple[list[Change], Footprint] | None:
    """The changes that cost least, and what the run then takes. None if none of them fits it into `room` bytes."""
    for changes in sorted(_choices(job), key=lambda changes: sum(change.cost for change in changes)):
        bits = next((change.frozen_bits for change in changes if change.frozen_bits), job.frozen_bits)
        try:
            with silenced():
                preset = with_overrides(job.preset, [word for change in changes for word in change.overrides])
                size = replace(job, preset=preset, frozen_bits=bits).footprint()
        except ConfigError:  # this optimizer lacks the setting
            continue
        if size.on_card is not None and size.on_card <= room:
            return changes, size
    return None


def _choices(job: Job) -> Iterator[list[Change]]:
    for lora in (None,) if job.rank else (None, _LORA):
        frozen = _FROZEN if job.rank or lora else ()
        kinds = ((_FUSED,), (_BF16,), _STATE, (_OFFLOAD,), frozen)
        for chosen in product(*((None, *kind) for kind in kinds)):
            yield [change for change in (lora, *chosen) if change]
