"""Lets a stepforge class take the calls and the parameter groups that were written for another library's class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from typing_extensions import Self

from stepforge.errors import ConfigError
from stepforge.interop.library_class import BACK_ENDS, LibraryClass
from stepforge.notices import note

_INSTEAD = {
    **dict.fromkeys(("foreach", "fused", "use_triton"), "The step is fused by default, as compiled_optimizer says."),
    **dict.fromkeys(("optim_bits", "min_8bit_size", "quant_block_size"), "state_precision chooses the state's format."),
    "is_paged": "offload_state=True keeps the state in RAM.",
    "capturable": "The step cannot be captured in a CUDA graph.",
}


@dataclass(frozen=True)
class Spellings:
    """What one class takes besides its own signature. `of` works it out from the classes that it stands for."""

    names: Mapping[str, str] = field(default_factory=dict)  # their name, and ours
    argument_names: Mapping[str, str] = field(default_factory=dict)  # the same, but not in a group
    group_names: Mapping[str, str] = field(default_factory=dict)  # the same, but only in a group
    # An argument that may hold one number more than ours: how many ours holds, and our name for the last.
    longer: Mapping[str, tuple[int, str]] = field(default_factory=dict)
    usual: Mapping[str, Any] = field(default_factory=dict)  # arguments that we lack, and the value that we run as
    back_ends: tuple[str, ...] = ()
    positions: str = ""
    other_defaults: Mapping[str, str] = field(default_factory=dict)  # a setting, and who has which default for it
    instead: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, theirs: Sequence[LibraryClass], ours: Mapping[str, Any]) -> Self:
        """`ours` has each argument of the stepforge class, with its default."""

        def merged(name: str) -> dict[str, Any]:
            return {key: value for each in theirs for key, value in getattr(each, name).items()}

        given = [pair for each in theirs for pair in each.arguments.items()]
        in_calls, usual = merged("call_names"), merged("usual") | merged("also_usual")
        back_ends = tuple(dict.fromkeys(name for each in theirs for name in each.back_ends if name not in ours))
        return cls(
            names={key: to for key, to in given if isinstance(to, str) and key not in (*ours, *in_calls)},
            argument_names=in_calls,
            group_names=merged("group_names"),
            longer={key: (len(to) - 1, to[-1]) for key, to in given if isinstance(to, tuple) and to[-1] in ours},
            usual={key: value for key, value in usual.items() if key not in (*ours, *back_ends)},
            back_ends=back_ends,
            positions=next((each.positions for each in theirs if each.positions), ""),
            other_defaults={
                name: f"{value if isinstance(value, bool) else format(value, 'g')} in {each.library}"
                for each in theirs
                for name, value in {**each.defaults, "lr": each.rate}.items()
                if each.library and value is not None and value != ours.get(name, value)
            },
            instead=merged("instead"),
        )

    @cached_property
    def in_groups(self) -> dict[str, str]:
        return {**self.names, **self.group_names}

    def respell_new(self, algorithm: str, group: dict[str, Any]) -> None:
        """Give a new group our names, in place, because the trainer may keep a reference to it."""
        self.check_lacking(algorithm, group)
        ours = self.respelled(group, self.in_groups)
        group.clear()
        group.update(ours)

    def respell_edits(self, groups: Sequence[dict[str, Any]]) -> None:
        """Take up what a trainer has written into the groups between steps, under either name."""
        for theirs, ours in self.in_groups.items():
            for group in groups:
                if theirs in group:
                    group[ours] = group.pop(theirs)
        for name in self.longer:
            for group in groups:
                if self.is_longer(name, group[name]):
                    group.update(self.split(name, group[name]))

    def respelled(self, given: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
        """`given` under our names. Raises if two keys name one setting."""
        ours: dict[str, Any] = {}
        sources: dict[str, str] = {}
        for key, value in given.items():
            for name, each in self.split(names.get(key, key), value).items():
                if name in ours:
                    raise ConfigError(f"{name} is given twice, by {sources[name]} and by {key}. Leave one out.")
                ours[name], sources[name] = each, key
        return ours

    def split(self, name: str, value: Any) -> dict[str, Any]:
        """Split off the last number of an argument such as three betas, which we take under a name of its own."""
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
    """Whether two values differ, given that None, 0 and False all mean off."""
    return bool(value != usual and (value or usual))
