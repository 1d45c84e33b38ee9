"""An optimizer class of another library, described in terms of the stepforge entry that runs the same algorithm."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from typing_extensions import Self

# A class's state is in fp32 or in the type of the weights, whatever stepforge's is. Or its size is not known.
StateType = Literal["fp32", "weights", "unknown"]

# The arguments that only choose how a library runs its step, each with the value that asks for nothing special.
BACK_ENDS: dict[str, Any] = {
    "foreach": False,
    "fused": False,
    "capturable": False,
    "use_triton": False,
    "is_paged": False,
    "min_8bit_size": 4096,
    "quant_block_size": 2048,
}


@dataclass(frozen=True)
class LibraryClass:
    """Both the readers of trainers' files and the constructors of stepforge's classes work from this description.

    If a library entry builds the class, that entry already lists its arguments, so `arguments` may be left empty.
    """

    entry_name: str
    arguments: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)  # the settings that each one gives
    defaults: Mapping[str, Any] = field(default_factory=dict)  # where they are not the entry's
    rate: float | None = None  # its default learning rate, if it has one
    usual: Mapping[str, Any] = field(default_factory=dict)  # arguments that the entry matches only at this value
    values: Mapping[str, Mapping[Any, Any]] = field(default_factory=dict)  # an argument's values, and ours for them
    forced: Mapping[str, Any] = field(default_factory=dict)  # settings that no argument can change
    ignored: Mapping[str, Any] = field(default_factory=dict)  # settings that act as this value, whatever is given
    unused: tuple[str, ...] = ()  # settings that it takes and never looks at
    lacking: tuple[str, ...] = ()  # for a variant of a library entry's class: the arguments that it does not take
    remark: str = ""
    is_faithful: bool = True  # if not, `remark` says how it differs from its entry, and no export chooses it
    compensates: bool = False  # it keeps small updates in a way that its entry has no setting for
    state_type: StateType | None = None  # None if its state takes as much as the entry's

    # For a stepforge class that takes this one's calls
    library: str = ""  # as messages name it
    back_ends: tuple[str, ...] = ()  # the keys of `BACK_ENDS` that it takes
    positions: str = ""  # its positional arguments after those of our class. Empty if libraries disagree on them
    group_names: Mapping[str, str] = field(default_factory=dict)  # keys that only its groups have, and our names
    call_names: Mapping[str, str] = field(default_factory=dict)  # names that are translated in a call, not in a group
    also_usual: Mapping[str, Any] = field(default_factory=dict)  # as `usual`, but not looked for in trainers' files
    instead: Mapping[str, str] = field(default_factory=dict)  # advice for a call that changes one of `usual`

    def but(self, remark: str = "", **defaults: Any) -> Self:
        """A copy with other defaults, and perhaps another remark."""
        return replace(self, defaults={**self.defaults, **defaults}, remark=remark or self.remark)

    def forcing(self, **settings: Any) -> Self:
        """A copy in which these settings cannot be changed."""
        return replace(self, forced={**self.forced, **settings})

    def without(self, keys: Iterable[str]) -> Self:
        """A copy that does not take these arguments."""
        dropped = set(keys)
        return replace(self, arguments={key: names for key, names in self.arguments.items() if key not in dropped})


def taking(entry: str, same: str, **renamed: str | tuple[str, ...]) -> dict[str, Any]:
    """The first two fields of a class. `same` lists the arguments that have stepforge's names."""
    arguments = {key: ("beta1", "beta2") if key == "betas" else key for key in same.split()}
    return {"entry_name": entry, "arguments": {**arguments, **renamed}}
