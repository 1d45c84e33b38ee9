"""Gives each tensor its role and its adapter: from its modules, or else from its name or its tags."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from torch import Tensor, nn

from stepforge.model_map.adapter import Adapter, Handle
from stepforge.model_map.bases import adapted_layer, own
from stepforge.model_map.roles import PARTS, Role, Spelling, spelling_of
from stepforge.stages.tags import tags_of
from stepforge.utils.models import Place, placeholder_of, places_in, places_of

_TAGGED_ROLES = {
    "_is_lora_A": Role.DOWN,
    "_is_lora_B": Role.UP,
    "_is_oft": Role.ROTATION,
    "_is_dora_scale": Role.MAGNITUDE,
    "is_vector": Role.VECTOR,
}


class _Member(NamedTuple):
    spelling: Spelling
    adapter: Adapter
    handle: Handle


# By the module that holds them, so that sibling optimizers share each adapter and its base's norm.
_members: weakref.WeakKeyDictionary[nn.Module, dict[int, _Member]] = weakref.WeakKeyDictionary()


class ModelMap:
    """Answers for the tensors that it was made for. `places` says where they are in their models, by id."""

    def __init__(self, params: Sequence[Tensor], names: Mapping[int, str], places: Mapping[int, Place]) -> None:
        self._places = {id(p): places[id(p)] for p in params if id(p) in places}
        self._names = {id(p): names.get(id(p)) or self._found_name(p) for p in params}
        self._members = {id(p): member for p in params if (member := _member_in_model(p, places.get(id(p))))}
        others = {id(p): p for p in params if id(p) not in self._members}.values()
        spelled = [(p, spelling, self._handle(p)) for p in others if (spelling := spelling_of(self._names[id(p)]))]
        self._members |= _gathered(spelled)
        self._members |= self._paired_by_tags([p for p in others if id(p) not in self._members])
        self._roles = {id(p): self._role(p) for p in params}

    def name_of(self, param: Tensor) -> str:
        """The caller's name for it, or else its model's, or else an empty text."""
        return self._names.get(id(param), "")

    def role_of(self, param: Tensor) -> Role:
        return self._roles[id(param)]

    def adapter_of(self, param: Tensor) -> Adapter | None:
        member = self._members.get(id(param))
        return member.adapter if member else None

    def place_of(self, param: Tensor) -> Place | None:
        """None if no module holds it."""
        return self._places.get(id(param))

    def layer_under(self, param: Tensor) -> nn.Module | None:
        """The layer to which this tensor is an addition, even by a method that the map does not know."""
        place = self.place_of(param)
        modules = place.modules if place else []
        layer = next((found for each in reversed(modules) if (found := adapted_layer(each)) is not None), None)
        return None if layer in modules else layer

    def is_up(self, param: Tensor) -> bool:
        """Whether it is a LoRA's B, or the bias that goes with one."""
        member = self._members.get(id(param))
        return tags_of(param).is_lora_b or (member is not None and member.spelling.part == "up")

    def _found_name(self, param: Tensor) -> str:
        place = self.place_of(param)
        return place.name if place else placeholder_of(param)

    def _handle(self, param: Tensor) -> Handle:
        place = self.place_of(param)
        return place.tensor if place else weakref.ref(param)

    def _paired_by_tags(self, params: Sequence[Tensor]) -> dict[int, _Member]:
        """The nth A goes with the nth B, if that fits for all of them."""
        downs, ups = ([p for p in params if vars(p).get(tag) and p.dim() > 1] for tag in ("_is_lora_A", "_is_lora_B"))
        if [len(down) for down in downs] != [up.shape[1] for up in ups]:
            return {}
        members: dict[int, _Member] = {}
        for pair in zip(downs, ups, strict=True):
            parts = zip(pair, ("down", "up"), strict=True)
            members |= _gathered((p, Spelling("", part, "", False, 0, False), self._handle(p)) for p, part in parts)
        return members

    def _role(self, param: Tensor) -> Role:
        if member := self._members.get(id(param)):
            return Role.VECTOR if member.spelling.is_bias else PARTS[member.spelling.part][1]
        if tagged := [role for tag, role in _TAGGED_ROLES.items() if vars(param).get(tag)]:
            return tagged[0]
        place = self.place_of(param)
        owner = place.modules[-1] if place else None
        is_tokens = placeholder_of(param) or ".trainable_tokens_delta." in self._names[id(param)]  # PEFT's
        if is_tokens or (isinstance(owner, nn.Embedding | nn.EmbeddingBag) and param.dim() > 1):
            return Role.EMBEDDING
        if param.dim() < 2 or "Norm" in type(owner).__name__:
            return Role.VECTOR
        return Role.WEIGHT if self.layer_under(param) is None else Role.ADDED


def map_of(params: Sequence[Tensor], names: Mapping[int, str] = MappingProxyType({})) -> ModelMap:
    """Map these tensors, looking for their modules among the program's live objects. `names` is by id."""
    return ModelMap(params, names, places_of(params))


def _member_in_model(param: Tensor, place: Place | None) -> _Member | None:
    spelling = spelling_of(place.name) if place else None
    if place is None or spelling is None or spelling.depth >= len(place.path):
        return None
    holder = place.modules[-1 - spelling.depth]
    member = _members.get(holder, {}).get(id(param))
    if member is None or member.handle() is not param:
        _members[holder] = _members_of(holder, place.name.split(".")[: -1 - spelling.depth])
    return _members[holder].get(id(param))


def _members_of(holder: nn.Module, path: Sequence[str]) -> dict[int, _Member]:
    """The adapters whose parts are attributes of this module."""
    spelled = []
    for param, place in places_in(holder):
        spelling = spelling_of(".".join((*path, *place.path)))
        if spelling and spelling.depth == len(place.path) - 1:
            spelled.append((param, spelling, place.tensor))
    return _gathered(spelled, holder if adapted_layer(holder) is not None else None)


def _gathered(
    spelled: Iterable[tuple[Tensor, Spelling, Handle]], holder: nn.Module | None = None
) -> dict[int, _Member]:
    """Put parts together as adapters. PEFT's keys tell adapters apart, and kohya's count the pieces of one."""
    are_pieces = holder is not None and own(holder, "base_layer") is None
    rows_by_adapter = defaultdict(list)
    for row in spelled:
        rows_by_adapter[row[1].layer, "" if are_pieces else row[1].key].append(row)
    members: dict[int, _Member] = {}
    for (layer, key), rows in rows_by_adapter.items():
        parts = defaultdict(list)
        for _, spelling, handle in rows:
            parts["bias" if spelling.is_bias else spelling.part].append(handle)
        if any(PARTS[part][2] for part in parts.keys() & PARTS):
            adapter = Adapter(layer, dict(parts), holder if rows[0][1].is_attribute else None, key)
            members |= {id(param): _Member(spelling, adapter, handle) for param, spelling, handle in rows}
    return members
