"""How ai-toolkit loads and quantises each of its models."""

import math
from functools import partial
from typing import NamedTuple

from stepforge.jobs.layers import Shape
from stepforge.jobs.trainers.libraries import (
    Quantiser,
    by_rows,
    quanto_groups,
)


class Arch(NamedTuple):
    blocks: str  # a regex for the layers that an adapter is limited to. A UNet has none
    encoders: int = 1
    clips: int = 0  # how many of the first text encoders are CLIP's, which it adapts and never quantises
    offloads: bool = False  # these also quantise by its newer rules
    kept: str = "^$"  # a regex for the layers that are not quantised
    encoder: str = ""  # where the text encoder comes from, if not from the model's folder
    file: str = ""  # the model's file, if it does not come as a pipeline
    vae: str = ""
    reads_qtype_te: bool = False  # the others quantise the text encoder to qtype


def on_hub(repository: str, file: str) -> str:
    return f"https://huggingface.co/{repository}/resolve/main/{file}"


BFL = "double_blocks|single_blocks"
_QWEN = Arch("transformer_blocks", offloads=True, reads_qtype_te=True)
WAN = Arch("blocks", offloads=True, encoder="ai-toolkit/umt5_xxl_encoder")
_KLEIN = Arch(BFL, offloads=True, vae=on_hub("ai-toolkit/flux2_vae", "ae.safetensors"), reads_qtype_te=True)
_MISTRAL, _WAN_22_KEPT = "mistralai/Mistral-Small-3.1-24B-Instruct-2503", "^(condition_embedder|proj_out)"
ARCHS = {
    "sd1": Arch("", 1, 1),
    "sdxl": Arch("", 2, 2),
    "sd3": Arch("transformer_blocks", 3, 2),
    "flux": Arch("transformer_blocks", 2, 1),
    "lumina2": Arch("layers|noise_refiner|context_refiner"),
    "chroma": Arch(BFL, encoder="ostris/Flex.1-alpha", vae="ostris/Flex.1-alpha"),
    "flux2": Arch(BFL, offloads=True, encoder=_MISTRAL, file="flux2-dev.safetensors"),
    "flux2_klein_4b": _KLEIN._replace(encoder="Qwen/Qwen3-4B", file="flux-2-klein-base-4b.safetensors"),
    "flux2_klein_9b": _KLEIN._replace(encoder="Qwen/Qwen3-8B", file="flux-2-klein-base-9b.safetensors"),
    "qwen_image": _QWEN,
    "qwen_image_edit": _QWEN,
    "zimage": _QWEN._replace(blocks="layers", kept="^((t|cap|all_x|siglip)_embedder|all_final_layer)"),
    "wan21": WAN,
    "wan22_5b": WAN._replace(kept=_WAN_22_KEPT),
    "wan22_14b": WAN._replace(kept=_WAN_22_KEPT, vae="ai-toolkit/wan2.1-vae"),
}
BESIDE_A_FILE = {"qwen_image": "Qwen/Qwen-Image", "qwen_image_edit": "Qwen/Qwen-Image"}
BESIDE_A_FILE["zimage"] = "Tongyi-MAI/Z-Image-Turbo"


def _packed(bits: int, shape: Shape, width: int) -> int:
    """Groups of 64 have a scale and a byte each. A layer that they do not divide, or of 8 bits, is left as it is."""
    size = math.prod(shape)
    return size * width if shape[1] % 64 or bits == 8 else size * bits // 8 + size // 64 * (width + 1)


QUANTISERS: dict[str, Quantiser] = {
    "qfloat8": by_rows,
    "qint8": by_rows,
    "qint4": quanto_groups(4),
    "qint2": quanto_groups(2),
    "float8": by_rows,
    "int8": lambda shape, width: by_rows(shape, width + 8),
    **{f"uint{bits}": partial(_packed, bits) for bits in range(2, 9)},
}
