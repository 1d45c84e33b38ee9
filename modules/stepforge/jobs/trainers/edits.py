"""Hazards and savings that several trainers have alike."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from stepforge.errors import Problem
from stepforge.jobs.reader import EIGHT_BIT_STATE, Edit, Fatal, Hazard
from stepforge.trainer_files.common.class_file import ClassFile

Stop = tuple[object, str, str, Mapping[str, Any]]  # whether it holds, the key, the reason, and the keys that cure it


def stopping(trainer: str, stops: Iterable[Stop]) -> Iterator[Hazard]:
    for holds, key, why, cure in stops:
        if holds:
            yield Fatal(Problem(key, f"{trainer} will stop at {key}: it {why}."), [Edit(cure)] if cure else [])


def smaller_state(file: ClassFile) -> list[Edit]:
    """stepforge's own 8-bit state is offered only where the trainer is known to be able to build it."""
    if file.is_ours or file.is_attached:
        return [EIGHT_BIT_STATE]
    is_adamw = file.entry().name == "ADAMW"
    return [Edit(settings={"optimizer": "ADAMW_8BIT"}, price="8-bit state is less exact.")] if is_adamw else []
