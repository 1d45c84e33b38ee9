"""A parameter group's checked values, as typed objects that hold only what their reader uses."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, ClassVar, get_type_hints

from typing_extensions import Self, dataclass_transform

from stepforge.stages.slots import Shape
from stepforge.stages.tags import UNTAGGED, Tags, oft_block_size


@dataclass_transform(frozen_default=True, kw_only_default=True)
class TypedValues:
    """Every subclass is a frozen dataclass, whose fields have the names of options.

    Defaults live in the registry's declarations. A default here only means "off", for the classes that lack the option.
    """

    _names: ClassVar[tuple[str, ...]]
    _required: ClassVar[set[str]]
    _sections: ClassVar[dict[str, type["TypedValues"]]]

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or "Typed settings."  # or help() would list the fields' defaults as if they were real
        made: Any = dataclass(frozen=True, kw_only=True)(cls)
        hints = get_type_hints(cls)
        cls._names = tuple(each.name for each in fields(made))
        cls._required = {each.name for each in fields(made) if each.default is MISSING}
        cls._sections = {name: hints[name] for name in cls._names if hasattr(hints[name], "_sections")}

    @classmethod
    def reads(cls, name: str) -> bool:
        return name in cls._names or any(kind.reads(name) for kind in cls._sections.values())

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        """Pick out its own fields. One that is a `TypedValues` itself is read from the same values."""
        made = object.__new__(cls)  # a schedule has this run for each group at each step, and __init__ is slow
        own = vars(made)
        own |= {name: values[name] for name in cls._names if name in values}
        own |= {name: kind.read(values) for name, kind in cls._sections.items() if name not in own}
        if not cls._required <= own.keys():
            name = min(cls._required - own.keys())
            raise TypeError(
                f"{cls.__name__} has the field {name!r}, which needs an argument in the class's declaration."
            )
        return made


class StorageSettings(TypedValues):
    """How weights and slots are stored. The engine acts on these, and stages see only fp32 values."""

    stochastic_rounding: bool
    master_weights: bool | str
    kahan_sum: bool = False
    state_precision: str = "auto"
    min_8bit_size: int = 0
    nnmf_factor: bool = False
    factored_2nd: bool = False
    vector_reshape: bool = False
    centered_wd_mode: str = "full"
    slice_p: int = 1


class Settings(TypedValues):
    """What `assemble` acts on for every rule. An algorithm's subclass adds its own."""

    lr: float
    weight_decay: float
    cautious_wd: bool = False
    centered_wd: float = 0.0
    maximize: bool = False
    compiled_optimizer: bool | str
    storage: StorageSettings

    @property
    def decays(self) -> bool:
        """A compiled step always does, so that a schedule which leaves zero needs no new kernel."""
        return bool(self.compiled_optimizer or self.weight_decay)

    def for_tensor(self, shape: Shape, tags: Tags) -> Self:
        """The settings that one tensor's rule is made from."""
        return self


class ShapingSettings(Settings):
    """With what adv_optm's classes have for fitting the gradient, the update and the decay to each tensor."""

    orthogonal_gradient: bool | str = False
    spectral_normalization: bool = False
    scaled_wd: bool = False
    decay_lr: float = 1.0  # the rate that scaled decay is relative to
    tags: Tags = UNTAGGED

    @property
    def base_step(self) -> float:
        """What a step's rate is before any schedule."""
        return self.decay_lr

    def is_vector(self, shape: Shape) -> bool:
        return self.tags.counts_as_vector(shape)

    def for_tensor(self, shape: Shape, tags: Tags) -> Self:
        if tags == UNTAGGED and not self.scaled_wd:
            return self
        decay, pull = self.weight_decay, 0.0 if tags.is_offset else self.centered_wd
        if self.scaled_wd:
            if tags.is_oft:
                width = (oft_block_size(shape[-1]) - 1) / 2
            elif tags.counts_as_vector(shape):
                width, decay = 1, 0.0
            else:
                width = math.prod(shape[1:])
            decay, pull = (each / (width or 1) / self.base_step for each in (decay, pull))
        return replace(self, tags=tags, weight_decay=decay, centered_wd=pull)
