"""Finds a parameter in groups that a trainer may edit or replace at any time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Position(NamedTuple):
    group: int
    in_group: int


class Positions:
    """A cache of positions. Each answer is checked against the groups, which are listed again only if it is wrong."""

    def __init__(self) -> None:
        self._known: dict[int, Position] = {}
        self._numbers: dict[int, int] = {}
        self._sizes: list[int] = []

    def find(self, param: Tensor, groups: Sequence[dict[str, Any]]) -> Position | None:
        """The parameter's first position, or None if it is in no group."""
        position = self._known.get(id(param))
        if position is not None and position.group < len(groups):
            params = groups[position.group]["params"]
            if position.in_group < len(params) and params[position.in_group] is param:
                return position
        self._list(groups)
        return self._known.get(id(param))

    def number(self, param: Tensor, groups: Sequence[dict[str, Any]]) -> int:
        """The parameter's index among all distinct parameters, which changes with the size of an earlier group."""
        self.find(param, groups)
        if self._sizes != [len(group["params"]) for group in groups]:
            self._list(groups)
        return self._numbers[id(param)]

    def _list(self, groups: Sequence[dict[str, Any]]) -> None:
        known: dict[int, Position] = {}
        for number, group in enumerate(groups):
            for in_group, param in enumerate(group["params"]):
                known.setdefault(id(param), Position(number, in_group))
        self._known, self._sizes = known, [len(group["params"]) for group in groups]
        self._numbers = {key: number for number, key in enumerate(known)}
