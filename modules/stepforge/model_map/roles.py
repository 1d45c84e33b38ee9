"""What a tensor is for, and what its name says about that."""

import re
from enum import Enum
from typing import NamedTuple


class Role(str, Enum):
    DOWN = "down"  # a LoRA's A
    UP = "up"  # its B
    FACTOR = "factor"  # of a LoHa or LoKr, or the middle of a LoRA in Tucker form
    ROTATION = "rotation"
    MAGNITUDE = "magnitude"
    ADDED = "added"  # a matrix of an adapter whose method is not known
    EMBEDDING = "embedding"
    WEIGHT = "weight"
    VECTOR = "vector"  # a norm's, a bias or a single number


_LORA = r"lora(?:[._]embedding|_linear_layer|_layer)?[._]"
# Each part of an adapter: its spellings in PEFT, kohya's scripts, LyCORIS, OneTrainer, ai-toolkit and diffusers,
# its role, and the method that it proves. A part that proves none counts only beside one that does.
PARTS = {
    "down": (_LORA + "(?:a|down)", Role.DOWN, "lora"),
    "up": (_LORA + "(?:b|up)", Role.UP, "lora"),
    "mid": ("lora_mid", Role.FACTOR, "lora"),
    **{f"hada_{end}": (f"hada_{end}", Role.FACTOR, "loha") for end in ("w1_a", "w1_b", "w2_a", "w2_b", "t1", "t2")},
    **{
        f"lokr_{end}": (f"lokr_{end}", Role.FACTOR, "lokr")
        for end in ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b", "t2")
    },
    "triangles": ("oft_(?:embedding_)?r", Role.ROTATION, "oft"),
    "blocks": ("oft_blocks", Role.ROTATION, "oft"),
    "dora_scale": ("dora_scale", Role.MAGNITUDE, ""),
    "magnitude_vector": ("lora_magnitude_vector", Role.MAGNITUDE, ""),
    "magnitude": ("magnitude", Role.MAGNITUDE, ""),
    "rescale": ("rescale", Role.MAGNITUDE, ""),
    "scalar": ("scalar", Role.VECTOR, ""),
}
_PART = re.compile(
    "(?:^|[._])(?:" + "|".join(f"(?P<{part}>{row[0]})" for part, row in PARTS.items()) + r")(?=$|\.)", re.IGNORECASE
)
# What DDP, torch.compile, FSDP and activation checkpointing put into a name, at any depth.
_WRAPPER_PARTS = frozenset(("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"))


class Spelling(NamedTuple):
    """A name such as "to_q.lora_B.default.weight", taken apart."""

    layer: str
    part: str
    key: str  # PEFT's name for the adapter, or a place in one of kohya's lists
    is_bias: bool
    depth: int  # how many modules lie between the one that holds the adapter and the tensor
    is_attribute: bool  # the part is a whole attribute of that module, and not the end of one such as q_lora_b


def unwrapped(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in _WRAPPER_PARTS)


def spelling_of(name: str) -> Spelling | None:
    """None unless the name is that of an adapter's part."""
    if not (matches := list(_PART.finditer(name))):
        return None
    found = matches[-1]
    rest = name[found.end() :].split(".")[1:]
    return Spelling(
        unwrapped(name[: found.start()]),
        str(found.lastgroup),
        ".".join(word for word in rest if word not in ("weight", "bias", *_WRAPPER_PARTS)),
        rest[-1:] == ["bias"],
        name.count(".", found.start() + 1),
        not found[0].startswith("_"),
    )
