"""Which of an optimizer's tensors are the two matrices of a LoRA, for an algorithm that steps them together."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from stepforge.core.param_index import ParamIndex
from stepforge.engine.batch import Member
from stepforge.errors import ConfigError
from stepforge.model_map import ModelMap, Role, map_of
from stepforge.model_map.bases import is_readable
from stepforge.model_map.changes import product_norms
from stepforge.stages.tags import Tags, tags_of

_CANCELLED = 0.02  # of the product that unrelated factors have. bf16's rounding leaves a tenth of that


class Pair(NamedTuple):
    down: Tensor
    up: Tensor
    scale: float | None  # None if the adapter does not tell
    is_transposed: bool  # A is [inputs, rank], and B is [rank, outputs]

    def other_than(self, param: Tensor) -> Tensor:
        return self.up if param is self.down else self.down

    def cancels(self) -> bool:
        """Whether B A is zero although neither is. It waits for the device."""
        down, up = (self.up, self.down) if self.is_transposed else (self.down, self.up)
        if not (is_readable(down) and is_readable(up)):
            return False
        first, second = up.detach().flatten(1).float().cpu(), down.detach().flatten(1).float().cpu()
        return bool(product_norms([first], [second]) < _CANCELLED * first.norm() * second.norm() / len(down) ** 0.5)


class Pairs:
    """A pair is kept for as long as the optimizer has both tensors, so its scale is read once."""

    def __init__(self) -> None:
        self.by_id: dict[int, Pair] = {}  # under each of its tensors
        self._listed: Sequence[Member] = ()
        self._split: Member | None = None

    @property
    def all(self) -> list[Pair]:
        return [pair for key, pair in self.by_id.items() if key == id(pair.down)]

    def adopt(self, pairs: Sequence[Pair]) -> None:
        self.by_id |= {id(each): pair for pair in pairs for each in (pair.down, pair.up)}

    def tags_of(self, param: Tensor) -> Tags:
        if (pair := self.by_id.get(id(param))) is None:
            return tags_of(param)
        is_up = param is pair.up
        axis = int(is_up != pair.is_transposed)
        return Tags(is_lora_a=not is_up, is_lora_b=is_up, rank_axis=axis, pair_scale=pair.scale)

    def is_behind(self, index: ParamIndex) -> bool:
        return self._listed is not index.members

    def find(self, index: ParamIndex, names: Mapping[int, str]) -> None:
        kept = [pair for pair in self.all if index.holds(pair.down) and index.holds(pair.up)]
        self.by_id, self._split = {}, None
        self.adopt(kept)
        others = [member for member in index.members if id(member.owner) not in self.by_id]
        model = map_of([member.owner for member in others], names)
        for member in others:
            if id(member.owner) not in self.by_id and model.role_of(member.owner) in (Role.DOWN, Role.UP):
                self._place(member, model, index)
        self._listed = index.members

    def require_whole(self, algorithm: str) -> None:
        """Raise `ConfigError` unless there are pairs, and the optimizer has all of each."""
        if self._split is not None:
            raise ConfigError(
                f"{algorithm} steps a LoRA's two matrices together, but this optimizer has {self._split.label} without "
                "its partner. Give both to one optimizer, or choose another, such as ADAMW. If your trainer builds an "
                "optimizer for each tensor, as with gradient_release, switch that off."
            )
        if not self.by_id:
            raise ConfigError(
                f"{algorithm} steps the two matrices of a LoRA or DoRA, and these parameters have no such pair. For "
                "a whole model, an embedding, or an adapter of another kind or with a frozen matrix, choose another "
                "optimizer, such as ADAMW. In a LoRA of your own making, name the matrices lora_A and lora_B. "
                "stepforge's own commands make a LoRA with a setting such as lora_rank=16."
            )

    def _place(self, member: Member, model: ModelMap, index: ParamIndex) -> None:
        """Pair a LoRA's matrix, or note that its partner is trained elsewhere. Otherwise it is an ordinary tensor."""
        param, adapter = member.owner, model.adapter_of(member.owner)
        if adapter is None or adapter.lacks_a_matrix:
            self._split = member
            return
        for down, up, is_transposed in adapter.pairs():
            if param is down or param is up:
                pair = Pair(down, up, abs(adapter.fixed_scale or 0.0) or None, is_transposed)
                partner = pair.other_than(param)
                if not index.holds(partner):
                    self._split = member if partner.requires_grad else self._split
                elif id(partner) not in self.by_id and down.numel() and up.numel():  # a tied one has a partner already
                    self.adopt([pair])
