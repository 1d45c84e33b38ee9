"""The arguments of the classes that ours stand for, in terms of our own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from stepforge.errors import ConfigError
from stepforge.notices import note

# These choose how a library runs its step, and change no result. Each has the value that asks for nothing.
BACK_ENDS: dict[str, Any] = {
    "foreach": False,
    "fused": False,
    "capturable": False,
    "use_triton": False,
    "is_paged": False,
    "min_8bit_size": 4096,
    "quant_block_size": 2048,
}
_INSTEAD = {
    **dict.fromkeys(("foreach", "fused", "use_triton"), "The step is fused by default, as compiled_optimizer says."),
    **dict.fromkeys(("optim_bits", "min_8bit_size", "quant_block_size"), "state_precision chooses the state's format."),
    "is_paged": "offload_state=True keeps the state in host memory.",
    "capturable": "The step cannot be captured in a CUDA graph.",
}


@dataclass(frozen=True)
class Spellings:
    """What one class takes besides its signature."""

    names: Mapping[str, str] = field(default_factory=dict)  # theirs, and ours
    argument_names: Mapping[str, str] = field(default_factory=dict)  # the same, but not in a group
    group_names: Mapping[str, str] = field(default_factory=dict)  # the same, but only in a group
    # An argument that may hold one number more than ours: how many ours holds, and our name for the last.
    longer: Mapping[str, tuple[int, str]] = field(default_factory=dict)
    usual: Mapping[str, Any] = field(default_factory=dict)  # what we lack, and the value that we run as
    back_ends: tuple[str, ...] = ()
    positions: str = ""  # the names of those after our own. There are none where the references disagree
    other_defaults: Mapping[str, str] = field(default_factory=dict)  # a setting, and who has which default for it
    instead: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def in_groups(self) -> dict[str, str]:
        return {**self.names, **self.group_names}

    def respell_new(self, algorithm: str, group: dict[str, Any]) -> None:
        """In place, because the host may hold on to the group."""
        self.check_lacking(algorithm, group)
        ours = self.respelled(group, self.in_groups)
        group.clear()
        group.update(ours)

    def respell_edits(self, groups: Sequence[dict[str, Any]]) -> None:
        """What a host writes between steps replaces the setting, in either spelling."""
        for theirs, ours in self.in_groups.items():
            for group in groups:
                if theirs in group:
                    group[ours] = group.pop(theirs)
        for name in self.longer:
            for group in groups:
                if self.is_longer(name, group[name]):
                    group.update(self.split(name, group[name]))

    def respelled(self, given: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
        """`given` in our spelling."""
        ours: dict[str, Any] = {}
        sources: dict[str, str] = {}
        for key, value in given.items():
            for name, each in self.split(names.get(key, key), value).items():
                if name in ours:
                    raise ConfigError(f"{name} is given twice, by {sources[name]} and by {key}. Leave one out.")
                ours[name], sources[name] = each, key
        return ours

    def split(self, name: str, value: Any) -> dict[str, Any]:
        if not self.is_longer(name, value):
            return {name: value}
        count, last = self.longer[name]
        return {name: tuple(value[:count]) if count > 1 else value[0], last: value[count]}

    def is_longer(self, name: str, value: Any) -> bool:
        return name in self.longer and isinstance(value, tuple | list) and len(value) == self.longer[name][0] + 1

    def check_lacking(self, algorithm: str, given: Mapping[str, Any]) -> None:
        """Refuse what would change the result, and say which back ends are not followed."""
        instead = {**_INSTEAD, **self.instead}
        for name, usual in self.usual.items():
            if name in given and _differs(given[name], usual):
                raise ConfigError(
                    f"stepforge's {algorithm} has nothing like {name}={given[name]!r}, "
                    f"and runs only as with {usual!r}. {instead.get(name, '')}".strip()
                )
        for name in self.back_ends:
            if name in given and _differs(given[name], BACK_ENDS[name]):
                note(f"{name}={given[name]!r} is not followed, which changes no result. {instead[name]}")


def _differs(value: Any, usual: Any) -> bool:
    """None, 0 and False all mean off."""
    return bool(value != usual and (value or usual))
