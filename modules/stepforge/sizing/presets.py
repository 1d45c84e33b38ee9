"""A preset on a model, and the overrides with which it fits a card."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stepforge.errors import ConfigError
from stepforge.jobs.built_in import job_for
from stepforge.jobs.reader import EIGHT_BIT_STATE, FACTORED_STATE, FUSED_BACK_PASS, OFFLOADED_STATE, Edit
from stepforge.notices import silenced
from stepforge.presets import Preset
from stepforge.presets.native import with_overrides
from stepforge.sizing.cards import Card
from stepforge.sizing.fitting import smallest_change
from stepforge.sizing.memory import Memory, memory_of
from stepforge.utils.tables import amount

_BITS = "--frozen-bits"
_WAYS = (
    [Edit({_BITS: 16}, price="Have the trainer load the model in bf16.")],
    [FUSED_BACK_PASS],
    [Edit(settings={"precision": "bf16", "stochastic_rounding": True}, price="Set the trainer's weight type to bf16.")],
    [EIGHT_BIT_STATE],
    [OFFLOADED_STATE],
    [FACTORED_STATE],
)
_LORA = [Edit(settings={"lora_rank": 16}, price="That trains a LoRA in place of the whole model.")]
_QUANTISED = [
    Edit({_BITS: 8}, price="Have the trainer quantise the model to 8 bits."),
    Edit({_BITS: 4}, price="Have the trainer quantise the model to 4 bits, which takes some more for scales."),
]


@dataclass(frozen=True)
class PresetRun:
    """What `stepforge memory` is told, where no trainer's config describes the job."""

    preset: Preset
    model: str
    parts: Sequence[str] = ()
    frozen_bits: int | None = None

    def memory(self) -> Memory:
        return memory_of(job_for(self.preset, self.model, self.parts, self.frozen_bits))

    def cure(self, card: Card) -> str:
        lora = [] if self.preset.train_settings.lora_rank else _LORA
        edits, size = smallest_change([*_WAYS, lora, _QUANTISED], self._size_with, card.room)
        if size > card.room:
            return "No setting makes it fit. The trainer would have to offload layers or swap blocks."
        words = [*_overrides(edits), *(f"{_BITS} {bits}" for bits in _bits(edits))]
        return f"It takes {amount(size)} with: {' '.join(words)}\n{' '.join(edit.price for edit in edits)}"

    def _size_with(self, edits: Sequence[Edit]) -> int | None:
        try:
            with silenced():
                preset = with_overrides(self.preset, _overrides(edits))
                size = (
                    replace(self, preset=preset, frozen_bits=[self.frozen_bits, *_bits(edits)][-1]).memory().footprint
                )
        except ConfigError:  # this optimizer lacks the setting
            return None
        return size.on_card if edits else size.at_least


def _overrides(edits: Sequence[Edit]) -> list[str]:
    settings = {name: value for edit in edits for name, value in edit.settings.items()}
    return [f"{name}={str(value).lower()}" for name, value in settings.items()]


def _bits(edits: Sequence[Edit]) -> list[int]:
    return [edit.keys[_BITS] for edit in edits if edit.keys][-1:]
