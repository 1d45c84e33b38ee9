"""Checks a trainer's config, and finds the cures in that trainer's own keys."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError, Problem
from stepforge.jobs.reader import Edit, WillStopError
from stepforge.preflight.describing import about_job, about_memory, about_model
from stepforge.preflight.draft import Draft
from stepforge.sizing.cards import RESERVE, Card
from stepforge.sizing.memory import Memory
from stepforge.trainer_files.documents import Document
from stepforge.utils.tables import amount


@dataclass(frozen=True)
class Verdict:
    """`summary` and `memory` are lines for the user. A finding's cure names the keys that `cured` changes."""

    summary: Sequence[str]
    memory: Sequence[str]
    findings: Sequence[Problem]
    uncured: Sequence[Problem]  # the findings that no edit is sure to cure
    is_sized: bool  # whether the job's weights could be worked out, at least after the cures
    _checked: Document
    _cured: Draft

    @property
    def cured(self) -> Document:
        """The config with all cures. Nothing has been written."""
        data, script = self._cured.document.data, self._checked.script
        if script and script.commands[1:] and data != self._checked.data:
            raise ConfigError(f"it has {len(script.commands)} training commands, so it was left as it is.")
        return self._checked.edited(data, for_others=True)


def check(
    document: Document, card: float | None = None, *, optimizer: OptimizerConfig | None = None, reserve: float = RESERVE
) -> Verdict:
    """Check a config for a card of so many GB, as it would be once any edited `optimizer` is saved into it."""
    draft = Draft(document)
    if optimizer is not None:
        was, now, is_same = draft.reading.settings, optimizer.settings(), optimizer.entry is draft.job.optimizer.entry
        draft = draft.with_optimizer(optimizer, [name for name in was if was[name] != now[name]] if is_same else None)
    memory = draft.memory if isinstance(draft.memory, Memory) else None
    cured, findings, uncured = _cure_hazards(draft)
    cause = "See the findings." if isinstance(draft.memory, WillStopError) else draft.memory
    lines = [about_memory(memory)] if memory else [f"Memory: not known. {cause}", *about_model(draft.job)]
    if card is not None:
        on, start = Card(card, reserve), f"On a card of {card:g} GB, {document.path.name or 'the job'}"
        lines += [f"{start} {on.verdict(memory.footprint)}"] if memory else []
        if isinstance(cured.memory, Memory) and on.fits(cured.memory.footprint) is False:
            was_over = memory and on.fits(memory.footprint) is False
            verdict = lines[-1] if was_over else f"With the cures above, it {on.verdict(cured.memory.footprint)}"
            fitted, cure = cure_memory(cured, on)
            findings.append(Problem(None, verdict, cure))
            uncured += findings[-1:] * (fitted is cured)
            cured = fitted
    summary = [*about_job(draft.job, draft.reading, memory), *dict.fromkeys(draft.warnings)]
    return Verdict(summary, lines, findings, uncured, isinstance(cured.memory, Memory), document, cured)


def cure_memory(draft: Draft, card: Card) -> tuple[Draft, str]:
    """The draft that fits the card, or the same one if none does, and the cure in words."""
    fitted, edits, size = draft.fitted(card)
    if size > card.room:
        least = f" The least that they reach is {amount(size)}." * bool(edits)
        file = draft.reader.file
        is_fine_tune = draft.job.parts[0].trains is not None  # only then is the optimizer's share large
        more = f" There are more after {file.attach_command}." * (is_fine_tune and not file.is_attached)
        return draft, f"None of the settings that stepforge knows of makes it fit.{least}{more}"
    return fitted, f"It takes {amount(size)} with: {_in_words(draft, fitted, edits)}"


def _cure_hazards(draft: Draft) -> tuple[Draft, list[Problem], list[Problem]]:
    """The draft after all cures, the findings, and those of them that are left."""
    cured, findings, uncured = draft, [], []
    for kind, hazard in draft.hazards.items():
        if kind not in cured.hazards:
            findings.append(replace(hazard.problem, cure="The cure above mends this too."))
        elif found := cured.cured(kind):
            words = _in_words(cured, found[0], found[1:])
            cure = f"Remove {words.removeprefix('no ')}" if words.startswith("no ") else f"Set {words}"
            findings.append(replace(hazard.problem, cure=cure))
            cured = found[0]
        else:
            findings.append(hazard.problem)
            uncured.append(hazard.problem)
    return cured, findings, uncured


def _in_words(before: Draft, after: Draft, edits: Sequence[Edit]) -> str:
    """The keys, and then what they cost. That has a line of its own, so that no full stop is taken for a value."""
    prices, runner = [edit.price for edit in edits], after.reading.runner
    file = after.reader.file
    if runner != before.reading.runner and file.runs_on_core(after.job.optimizer.entry) and not file.is_attached:
        prices += [runner, "Its environment needs stepforge for that."]
    return f"{before.keys_of(after)}\n{' '.join(dict.fromkeys(filter(None, prices)))}".rstrip()
