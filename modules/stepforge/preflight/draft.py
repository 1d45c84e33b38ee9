"""A trainer's config with some edits that have not been saved, and what it would then do."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError, StepforgeError
from stepforge.jobs.built_in import with_model
from stepforge.jobs.job import Job
from stepforge.jobs.reader import Edit, Hazard
from stepforge.jobs.trainers import reader_for
from stepforge.notices import silenced
from stepforge.preflight.hazards import hazards_of
from stepforge.presets.export import with_optimizer
from stepforge.presets.formats import preset_in, trainer_file
from stepforge.sizing.cards import Card
from stepforge.sizing.fitting import smallest_change
from stepforge.sizing.memory import Memory, memory_of
from stepforge.trainer_files.common.trainer_file import TrainerFile
from stepforge.trainer_files.documents import Document
from stepforge.trainer_files.documents.changes import ABSENT, changes_between, shown
from stepforge.utils.commands import own_command

Adjust = Callable[[Job], Job]


class Draft:
    """Only the document's data follows the edits, since rewriting its text is slow.

    A command line may name a `model` in place of the config's, which may lack some parts, and `adjust` the job.
    """

    def __init__(self, document: Document, model: str = "", adjust: Adjust = replace) -> None:
        self.document, self._model, self._adjust = document, model, adjust
        with silenced() as self.warnings:
            file = self._opened()
            self.reading = file.read()
            self.reader = reader_for(file, self.reading)
            self.reader.model = model
            job = self.reader.whole_job()
            self.job = adjust(with_model(job, model) if model else job)

    @cached_property
    def memory(self) -> Memory | StepforgeError:
        """What the job takes, or why that is not known."""
        try:
            return memory_of(self.job, may_lack_parts=bool(self._model))
        except StepforgeError as error:
            return error

    @cached_property
    def hazards(self) -> dict[str, Hazard]:
        """By the message without its numbers, so that a hazard is still the same one after an edit of those."""
        with silenced():
            found = hazards_of(self.reader, self.job, self.memory)
        return {re.sub(r"\b\d[\d.,e+%-]*", "", each.problem.message): each for each in found}

    def with_optimizer(self, config: OptimizerConfig, edits: Collection[str] | None = None) -> "Draft":
        with silenced():
            edited, _ = with_optimizer(config, self._opened(), self._holding, edits=edits)
        return Draft(edited, self._model, self._adjust)

    def edited(self, *edits: Edit) -> "Draft | None":
        """None if the file cannot take them."""
        try:
            draft = self
            for edit in edits:
                draft = draft._with_keys(edit)._with_settings(edit.settings)
        except ConfigError:
            return None
        return draft

    def cured(self, kind: str) -> "tuple[Draft, Edit] | None":
        """The first of a hazard's edits after which it is gone, and no other has come."""
        for edit in self.hazards[kind].edits:
            if (after := self.edited(edit)) and after.hazards.keys() <= self.hazards.keys() - {kind}:
                return after, edit
        return None

    def fitted(self, card: Card) -> "tuple[Draft, Sequence[Edit], int]":
        """The draft after the most harmless savings that fit the card, or after all of them, and its bytes."""
        assert isinstance(self.memory, Memory)
        known: dict[tuple[int, ...], Draft | None] = {(): self}

        def after(edits: Sequence[Edit]) -> Draft | None:
            if (key := tuple(map(id, edits))) not in known:
                known[key] = (before := after(edits[:-1])) and before.edited(edits[-1])
            return known[key]

        def size_with(edits: Sequence[Edit]) -> int | None:
            draft = after(edits)
            if draft is None or not isinstance(draft.memory, Memory) or draft.hazards.keys() - self.hazards.keys():
                return None
            return draft.memory.footprint.on_card if edits else draft.memory.footprint.at_least

        with silenced():
            ways = self.reader.savings(self.job, self.memory.contents)
        if self.job.is_continued:  # another optimizer could not load the saved state
            ways = [[edit for edit in ladder if "optimizer" not in edit.settings] for ladder in ways]
        edits, size = smallest_change(ways, size_with, card.room)
        return after(edits) or self, edits, size

    def keys_of(self, edited: "Draft") -> str:
        """What differs in the other draft, as the trainer's own keys, such as blocks_to_swap=18."""
        changes = changes_between(self.document.data, edited.document.data)
        # OneTrainer's window keeps a second copy of the optimizer's settings.
        changes = [change for change in changes if change.path[0] != "optimizer_defaults"]
        is_script = self.document.script is not None
        words = [word for each in changes if each.new is not ABSENT for word in _words(each.key, each.new, is_script)]
        removed = " and ".join(each.key for each in changes if each.new is ABSENT)
        return ", and ".join(filter(None, [" ".join(words), f"no {removed}" * bool(removed)]))

    def _with_keys(self, edit: Edit) -> "Draft":
        if not (edit.keys or edit.rates):
            return self
        with silenced():
            reader = reader_for(self._opened(), self.reading)
            for key, value in edit.keys.items():
                reader.set(key, value)
            if edit.rates:
                reader.file.convert_rates(edit.rates)
            return Draft(self._holding(reader.file.edited_data()), self._model, self._adjust)

    def _with_settings(self, settings: Mapping[str, Any]) -> "Draft":
        if not settings:
            return self
        return self.with_optimizer(OptimizerConfig.from_dict({"optimizer": self.reading.config.optimizer, **settings}))

    def _holding(self, data: Mapping[str, Any], **_: Any) -> Document:
        return replace(self.document, data=dict(data))

    def _opened(self) -> TrainerFile:
        if (file := trainer_file(self.document)) is None:
            preset_in(self.document)  # its error says what else the file is
            command = own_command("memory", "MODEL", self.document.path)
            raise ConfigError(f"it is a preset, which names no model. Use `{command}` for that.")
        return file


def _words(key: str, value: Any, is_script: bool) -> list[str]:
    if is_script:
        return [key, *value]
    if isinstance(value, dict):
        return [word for inner, each in value.items() for word in _words(f"{key}.{inner}", each, is_script)]
    return [f"{key}={value if isinstance(value, str) and value.isidentifier() else shown(value)}"]
