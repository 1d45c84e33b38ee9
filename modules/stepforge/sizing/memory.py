"""What a job keeps in memory from step to step."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.factory.memory import Footprint, footprint
from stepforge.interop.library_class import StateType
from stepforge.jobs.contents import Contents, contents_of
from stepforge.jobs.job import Job, Weight
from stepforge.jobs.layers import BITS
from stepforge.jobs.sources import MissingPartError, read_header
from stepforge.notices import silenced

_TYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_IN_BLOCK = re.compile(r"(^|\.)\d+(\.|$)")


class Memory(NamedTuple):
    contents: Sequence[Contents]  # of the parts that are on the card
    footprint: Footprint
    absent: Sequence[str] = ()  # the parts that the model lacks

    @property
    def trained(self) -> list[Weight]:
        return [weight for part in self.contents for weight in part.trained]


def memory_of(job: Job, *, may_lack_parts: bool = False) -> Memory:
    """Raises `ConfigError` if that cannot be known. The main part must be there even if the model `may_lack_parts`."""
    if job.unknown:
        raise ConfigError(*job.unknown)
    contents, absent, main = [], [], job.parts[0]
    for part in (part for part in job.parts if part.is_on_card):
        try:
            may_be_whole = part is main or part.source.name != main.source.name
            contents.append(contents_of(part, read_header(part.source, job.lookup, may_be_whole=may_be_whole)))
        except ConfigError as error:
            if part is main or not (may_lack_parts and (isinstance(error, MissingPartError) or not part.source.name)):
                raise
            absent.append(part.name)
    if empty := [each.part.name for each in contents if not each.own]:
        raise ConfigError(f"The {empty[0]} holds no weights.")
    return Memory(contents, _footprint(job, contents), absent)


def _footprint(job: Job, contents: Sequence[Contents]) -> Footprint:
    trained = [weight for part in contents for weight in part.trained]
    size = Footprint(0, 0, 0)
    if trained:
        named = tuple(
            weight._replace(name=f"{each.part.name}.{weight.name}") if contents[1:] else weight
            for each in contents
            for weight in _in_order(each.trained)
        )
        size = _optimizers_share(json.dumps(job.optimizer.to_dict()), named, job.accumulation > 1, job.state_type)
    swapped, average = sum(each.swapped for each in contents), 0
    if job.average:
        average = sum(math.prod(each.shape) * BITS[job.average.dtype or each.dtype] // 8 for each in trained)
    averaged_in_ram = average if job.average and not job.average.is_on_card else 0
    return replace(
        size,
        weights=sum(each.nbytes for each in contents) - swapped,
        gradients=job.held_gradients(trained) if job.held_gradients and trained else size.gradients,
        average=average - averaged_in_ram,
        offloaded=size.offloaded + swapped + averaged_in_ram,
    )


def _in_order(weights: Sequence[Weight]) -> list[Weight]:
    """Muon leaves out a model's first and last layer, and a header is in alphabetical order."""
    outer = [each for each in weights if len(each.shape) > 1 and not _IN_BLOCK.search(each.name)]
    return [*outer[:1], *sorted({*weights} - {*outer}), *outer[1:]]


@lru_cache(maxsize=16)  # most cures leave the optimizer as it is
def _optimizers_share(
    settings: str, trained: tuple[Weight, ...], accumulates: bool, state_type: StateType | None
) -> Footprint:
    shapes, dtypes = {each.name: each.shape for each in trained}, {each.name: _TYPES[each.dtype] for each in trained}
    with silenced():
        config = OptimizerConfig.from_dict(json.loads(settings))
        size = footprint(config, shapes, dtypes, accumulates=accumulates)
        if state_type == "unknown":
            return replace(size, state=None)
        if state_type is None or size.state is None or {*dtypes.values()} == {torch.float32}:
            return size
        wide = footprint(config, shapes, torch.float32)
    share = size.weights / wide.weights if state_type == "weights" else 1
    return replace(size, state=int((wide.state or 0) * share))
