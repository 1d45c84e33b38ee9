"""A model's layers, as far as the names and shapes in its header show them."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

Shape = tuple[int, ...]

BITS = {"fp64": 64, "fp32": 32, "bf16": 16, "fp16": 16, "fp8": 8}
# A lookup table has the shape of a linear layer, and only its name tells it apart.
_TABLE = re.compile(
    r"(^|\.)(embed_tokens|(token|position|word|token_type)_embeddings?|shared|relative_attention_bias|pos_embedding"
    r"|wte|wpe|embedding_table)$"
)


class Stored(NamedTuple):
    """One tensor of a model's file."""

    shape: Shape
    dtype: str  # a key of `BITS`, or else the file's own name for a type of whole numbers or packed weights
    nbytes: int
    is_weight: bool = True  # and not an index or a mask

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Header = Mapping[str, Stored]  # the tensors of one part of a model, by name


class Layer(NamedTuple):
    """What a tensor belongs to. A bias has the layer of its weight, and "other" covers norms and loose tensors."""

    name: str
    shape: Shape  # of its weight
    kind: Literal["linear", "conv", "table", "other"]

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a linear layer or a convolution with a kernel of one position."""
        return self.kind in ("linear", "conv") and math.prod(self.shape[2:]) == 1


Pick = Callable[[Layer], bool]


def every_layer(layer: Layer) -> bool:
    return True


def matching(pattern: str, kinds: str = "linear conv") -> Pick:
    """Picks the layers of these kinds in whose names the regex is found."""
    search, wanted = re.compile(pattern).search, kinds.split()
    return lambda layer: layer.kind in wanted and bool(search(layer.name))


def layer_of(name: str, header: Header) -> Layer:
    """The layer that holds the tensor `name`."""
    stem, _, ending = name.rpartition(".")
    weight = header.get(f"{stem}.weight") if ending in ("weight", "bias") else None
    if weight is None:
        return Layer(name, header[name].shape, "other")
    if len(weight.shape) < 2:
        return Layer(stem, weight.shape, "other")
    return Layer(stem, weight.shape, "conv" if weight.shape[2:] else "table" if _TABLE.search(stem) else "linear")


def layers_of(header: Header) -> list[Layer]:
    return list(dict.fromkeys(layer_of(name, header) for name in header))
