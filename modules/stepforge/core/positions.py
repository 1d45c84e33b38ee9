"""Where a parameter stands in groups that a host may edit or replace at any time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Position(NamedTuple):
    group: int
    in_group: int


class Positions:
    """Each answer is checked against the groups, which are listed again only when it proves wrong."""

    def __init__(self) -> None:
        self._known: dict[int, Position] = {}
        self._numbers: dict[int, int] = {}
        self._sizes: list[int] = []

    def find(self, param: Tensor, groups: Sequence[dict[str, Any]]) -> Position | None:
        place = self._known.get(id(param))
        if place is not None and place.group < len(groups):
            params = groups[place.group]["params"]
            if place.in_group < len(params) and params[place.in_group] is param:
                return place
        self._list(groups)
        return self._known.get(id(param))

    def number(self, param: Tensor, groups: Sequence[dict[str, Any]]) -> int:
        """Its place among all the distinct parameters, which also moves when an earlier group changes its size."""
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
