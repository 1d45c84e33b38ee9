"""One adapter on one layer, and how much it changes that layer's weight."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from stepforge.model_map import changes
from stepforge.model_map.bases import adapted_layer, await_transfers, is_readable, norm_of, own, weight_of
from stepforge.model_map.roles import PARTS, Role

Handle = Callable[[], Tensor | None]  # gives the tensor while it lives, without keeping it alive

_STACKED_ELEMENTS = 2**22
_MOST_RANK_ABOVE_WIDTH = 64  # a larger number is a layer's width, and not a rank that exceeds it
# PEFT's AdaLoRA, and its LoRAs on attention modules or stacks of experts, are not B times A on one weight.
_OTHER_MATHS = ("lora_E", "parameter_name")


class Adapter:
    """It keeps neither its module nor its tensors alive, and reads both as they are at each call.

    `holder` is the module that runs it, and `key` is its name among the adapters of a PEFT layer.
    """

    def __init__(
        self, name: str, parts: Mapping[str, Sequence[Handle]], holder: nn.Module | None = None, key: str = ""
    ) -> None:
        self.name, self._parts, self._key = name, parts, key
        self._holder: Callable[[], nn.Module | None] = (lambda: None) if holder is None else weakref.ref(holder)
        known = [PARTS[part] for part in parts if part in PARTS]
        self._has_magnitude = any(role is Role.MAGNITUDE for _, role, _ in known)
        method = next(method for _, _, method in known if method)
        self.method = "dora" if method == "lora" and self._has_magnitude else method
        self._base_norm: float | None = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """All of them, also those that are frozen or belong to another optimizer."""
        return tuple(tensor for part in self._parts for tensor in self._part(part))

    @property
    def layer(self) -> nn.Module | None:
        """The layer that it adapts."""
        return adapted_layer(self._holder())

    @property
    def rank(self) -> int | None:
        if self.method == "oft" or self._setting("full_rank"):
            return None
        if self.method == "lokr" and not self._parts.keys() & {"lokr_w1_b", "lokr_w2_b"}:
            return None
        if stated := self._setting("lora_dim"):  # DyLoRA keeps each rank in a tensor of its own
            return int(stated)
        rows = (len(each) for part in ("down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b") for each in self._part(part))
        return next(rows, None)

    @property
    def alpha(self) -> float | None:
        """As the user gave it. Under rsLoRA the scale is this over the root of the rank."""
        if self.rank is None or self.fixed_scale is None:
            return None
        if (stated := self._setting("lora_alpha")) is not None:
            return float(stated)
        return round(self.fixed_scale * (math.sqrt(self.rank) if self._setting("rs_lora") else self.rank), 9)

    @property
    def scale(self) -> float | None:
        """What the forward pass multiplies the product of the factors by."""
        if self.fixed_scale is None:
            return None
        scalar = self._setting("scalar")
        return self.fixed_scale * self._multiplier * (1.0 if scalar is None else float(scalar.detach()))

    @property
    def lacks_a_matrix(self) -> bool:
        """Whether it has only one of a LoRA's A and B, because the other is not among the tensors that were mapped."""
        return self._holder() is None and len(self._parts.keys() & {"down", "up"}) == 1

    def pairs(self) -> list[tuple[Tensor, Tensor, bool]]:
        """Each A, its B and whether they are transposed, where the adapter adds a multiple of their product.

        A LoRA in Tucker form, a DyLoRA and a grouped convolution's LoRA have none.
        """
        downs, ups = self._part("down"), self._part("up")
        is_one_product = len(downs) == 1 or self._setting("split_dims")
        if "mid" in self._parts or len(downs) != len(ups) or not (is_one_product and self._has_known_maths):
            return []
        found = [(down, up, self._is_transposed(down, up)) for down, up in zip(downs, ups, strict=True)]
        return [(down, up, is_transposed) for down, up, is_transposed in found if is_transposed or _fit(down, up)]

    def base_norm(self) -> float | None:
        """The Frobenius norm of the adapted weight. It is measured once."""
        if self._base_norm is None and (layer := self.layer) is not None:
            with _measuring(next(layer.parameters(), torch.empty(0)).device):
                await_transfers()
                before = _addresses(layer)
                weight = weight_of(layer)
                norm = math.nan if weight is None else float(norm_of(weight))
                if math.isfinite(norm) and before == _addresses(layer):  # or another thread has just swapped it out
                    self._base_norm = norm
        return self._base_norm

    def change_norm(self) -> Tensor | None:
        """The Frobenius norm of its whole effect on the adapted weight, as a number on its device."""
        tensors = self.tensors
        if tensors and self._is_known and all(map(is_readable, tensors)):
            with _measuring(tensors[0].device):
                return self._rotation_norm() if self.method == "oft" else self._addition_norm()
        return None

    def _is_transposed(self, down: Tensor, up: Tensor) -> bool:
        """Whether a LoRA of someone's own making computes x A B. On a square layer, only the sizes can tell."""
        if self._holder() is not None or down.dim() != 2 or not _fit(up, down):
            return False
        return not _fit(down, up) or len(down) > max(len(up), _MOST_RANK_ABOVE_WIDTH)

    def _addition_norm(self) -> Tensor | None:
        scalar = self._setting("scalar")
        scale = (self.fixed_scale or 0.0) * self._multiplier * (1.0 if scalar is None else scalar.float())
        parts = {part: self._part(part)[0].float() for part in self._parts}
        if self._setting("cp") and "hada_t1" in parts:  # LyCORIS 1.8 uses the first core twice
            parts["hada_t2"] = parts["hada_t1"]
        if self._has_magnitude:
            weight = self._weight()
            if weight is None or self._multiplier != 1:
                return None
            return norm_of(changes.with_magnitude(weight, changes.whole_change(self.method, parts), scale, parts))
        if self.method == "loha":
            norm = norm_of(changes.whole_change(self.method, parts))
        elif self.method == "lokr":
            norm = changes.lokr_norm(parts)
        elif self._setting("full_rank"):  # ai-toolkit's A is then the whole change
            norm = norm_of(parts["down"])
        elif self._setting("split_dims"):  # each pair adapts some of the outputs
            pairs = zip(self._part("up"), self._part("down"), strict=True)
            norm = torch.cat([changes.product_norms([up], [down]) for up, down in pairs]).norm()
        else:
            joined = {"up": torch.cat(self._part("up"), 1).float(), "down": torch.cat(self._part("down")).float()}
            up, down = changes.lora_pair(parts | joined)
            norm = changes.product_norms([up], [down])[0]
        return (norm * scale).abs()

    def _rotation_norm(self) -> Tensor | None:
        if (weight := self._weight()) is None:
            return None
        if "triangles" in self._parts:
            if self._key and weight[0, 0].numel() > 1:  # PEFT turns patches and adds them up, which no weight does
                return None
            rotation = self._setting("oft_R")
            return norm_of(changes.turned_inputs(weight, self._part("triangles")[0].float(), rotation))
        blocks, limits = self._part("blocks"), self._setting("constraint")
        if blocks[0].dim() != 3:  # butterflies
            return None
        if not isinstance(limits, list):  # LyCORIS takes 0 for no limit, and kohya's scripts for no rotation
            limits = [math.inf if not limits and self._setting("rescaled") is not None else limits]
        pieces = zip(weight.split([len(each) * each.shape[1] for each in blocks]), blocks, limits, strict=True)
        turned = [changes.turned_outputs(piece, each.float(), float(limit)) for piece, each, limit in pieces]
        change = torch.cat(turned) * self._multiplier
        for length in self._part("rescale"):
            change = change * length.float() + weight * (length.float() - 1)
        return norm_of(change)

    def _weight(self) -> Tensor | None:
        """The adapted weight as fp32 [outputs, ...], beside the adapter's tensors."""
        layer = self.layer
        if (weight := weight_of(layer)) is None:
            return None
        is_flipped = self._setting("fan_in_fan_out") or isinstance(layer, nn.Embedding)
        return (weight.T if is_flipped else weight).to(self.tensors[0].device).float()

    def _plain_pair(self) -> tuple[Tensor, Tensor] | None:
        """B and A, if the change is just a number times their product."""
        if self._parts.keys() - {"scalar", "bias"} != {"up", "down"} or not self._is_known:
            return None
        pair = [*self._part("up"), *self._part("down")]
        return (pair[0], pair[1]) if len(pair) == 2 and all(map(is_readable, pair)) else None

    def _part(self, part: str) -> list[Tensor]:
        return [tensor for handle in self._parts.get(part, ()) if (tensor := handle()) is not None]

    def _setting(self, name: str) -> Any:
        value = own(self._holder(), name)
        if self._key and isinstance(value, dict | nn.ModuleDict):
            return value[self._key] if self._key in value else None  # noqa: SIM401  a ModuleDict has no `get`
        return value

    @property
    def _multiplier(self) -> float:
        """Trainers set it to 0 for a moment, to run the model without its adapters."""
        value = self._setting("multiplier")
        return float(value) if isinstance(value, int | float) and value else 1.0

    @property
    def fixed_scale(self) -> float | None:
        """The `scale` without what changes during a run: a trainer's multiplier, and a learnt number."""
        if self.method == "oft":
            return None
        for name in ("scaling", "scale"):
            if isinstance(value := self._setting(name), Tensor):
                return None
            if value is not None:
                return float(value)
        return self._onetrainers_scale

    @cached_property
    def _onetrainers_scale(self) -> float | None:
        """Its alpha is on the card, so it is read once."""
        alpha, rank = self._setting("alpha"), self._setting("rank") or self._setting("dim")
        return float(alpha) / rank if self._setting("_orig_module") and alpha is not None and rank else None

    @cached_property
    def _has_known_maths(self) -> bool:
        variant = self._setting("lora_variant")
        is_plain = variant is None or type(variant).__name__.startswith("Dora")
        return is_plain and all(own(self._holder(), name) is None for name in _OTHER_MATHS)

    @property
    def _is_known(self) -> bool:
        return self._has_known_maths and (self.method == "oft" or self.fixed_scale is not None)


def change_norms(adapters: Sequence[Adapter]) -> list[float | None]:
    """Each one's `change_norm`, with LoRAs of equal shapes measured together and one read-back for each device."""
    await_transfers()
    norms: dict[torch.device, list[tuple[list[int], Tensor]]] = defaultdict(list)
    alike: dict[Any, list[tuple[int, Tensor, Tensor, Tensor | None]]] = defaultdict(list)
    factors = [1.0] * len(adapters)
    for place, adapter in enumerate(adapters):
        if pair := adapter._plain_pair():
            (up, down), scalar = pair, adapter._setting("scalar")
            alike[up.device, up.shape, down.shape, scalar is None].append((place, up, down, scalar))
            factors[place] = (adapter.fixed_scale or 0.0) * adapter._multiplier
        elif (norm := adapter.change_norm()) is not None:
            norms[norm.device].append(([place], norm.view(1)))
    for (device, up_shape, down_shape, is_unscaled), rows in alike.items():
        count = max(1, _STACKED_ELEMENTS // (up_shape.numel() + down_shape.numel()))
        for start in range(0, len(rows), count):
            places, ups, downs, scalars = zip(*rows[start : start + count], strict=True)
            with _measuring(device):
                stack = changes.product_norms(ups, downs)
                norms[device].append((list(places), stack if is_unscaled else stack * torch.stack(scalars).float()))
    results: list[float | None] = [None] * len(adapters)
    for found in norms.values():
        values = torch.cat([stack for _, stack in found]).tolist()
        for place, value in zip((place for places, _ in found for place in places), values, strict=True):
            results[place] = abs(value * factors[place])
    return results


def _fit(down: Tensor, up: Tensor) -> bool:
    """Whether their shapes are [rank, ...] and [outputs, rank]."""
    return min(down.dim(), up.dim()) > 1 and len(down) == up.shape[1] == math.prod(up.shape[1:])


@contextmanager
def _measuring(device: torch.device) -> Iterator[None]:
    """Another library's layer may fail in any way, and a card may be full. That must not end a run."""
    kind = device.type if torch.amp.autocast_mode.is_autocast_available(device.type) else "cpu"
    with torch.no_grad(), torch.autocast(kind, enabled=False), suppress(Exception):
        yield


def _addresses(layer: nn.Module) -> list[int]:
    return [param.data_ptr() for param in layer.parameters() if not hasattr(param, "__tensor_flatten__")]
