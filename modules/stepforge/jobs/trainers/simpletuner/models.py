"""How SimpleTuner finds, adapts and quantises each of its models."""

import math
from typing import NamedTuple

from stepforge.jobs.layers import Shape
from stepforge.jobs.trainers.libraries import (
    Quantiser,
    by_rows,
    quanto_groups,
)

_ATTENTION, _CONTEXT = "to_q to_k to_v to_out.0", "add_q_proj add_k_proj add_v_proj to_add_out"
_CONTEXT_FFS = "ff_context.net.0.proj ff_context.net.2"
_ALL_FFS = f"{_ATTENTION} {_CONTEXT} ff.net.0.proj ff.net.2 {_CONTEXT_FFS} proj_mlp proj_out"
_FLUX_TARGETS = {
    "all": f"{_ATTENTION} {_CONTEXT}",
    "context": _CONTEXT,
    "context+ffs": f"{_CONTEXT} {_CONTEXT_FFS}",
    "all+ffs": _ALL_FFS,
    "all+ffs+embedder": f"{_ALL_FFS} x_embedder",
    "ai-toolkit": f"{_ALL_FFS} norm.linear norm1.linear norm1_context.linear",
}
_NANO = "single_transformer_blocks.7.proj_out"
TARGETS_BY_FAMILY = {
    "flux": _FLUX_TARGETS | {"nano": _NANO, "tiny": f"{_NANO} single_transformer_blocks.20.proj_out"},
    "chroma": _FLUX_TARGETS | {"tiny": f"{_ATTENTION} ff.net.0.proj"},
}
# LyCORIS picks layers by the classes around them, which these regexes stand for.
_FEED_FORWARD = r"\.(ff|ff_context|ffn|img_mlp|txt_mlp|feed_forward)\."
_CLASSES = {"Attention": r"\.(attn\d?|attention)\.", "FeedForward": _FEED_FORWARD}
_FLUX2_CLASSES = {"Flux2Attention": r"^transformer_blocks.*\.attn\.", "Flux2FeedForward": _FEED_FORWARD}
_FLUX2_CLASSES |= {"Flux2ParallelSelfAttention": r"^single_.*\.attn\.", "Flux2SingleTransformerBlock": "^single_tr"}
_FLUX2_CLASSES["Flux2TransformerBlock"] = "^transformer_blocks"


class Family(NamedTuple):
    address: str  # on the Hub, with a gap for the flavour's part
    flavours: str  # each with its part of the address, the default first
    encoders: int = 1  # none stands for encoders that are not in the model's folder
    swaps: bool = True
    targets: str = _ATTENTION
    classes: dict[str, str] = _CLASSES
    kept: str = "^$"  # a regex for the layers that quanto leaves alone
    part: str = "transformer"


_MOST_KEPT = "norm|^proj_out|pos_embed|patch_embedding|ffn|context_embedder|time_text_embed|time_proj|condition_emb"
FAMILIES = {
    "sd1x": Family(
        "{}",
        "dreamshaper:Lykon/dreamshaper-8 1.5:stable-diffusion-v1-5/stable-diffusion-v1-5",
        swaps=False,
        part="unet",
    ),
    "sdxl": Family(
        "stabilityai/stable-diffusion-xl-{}", "base-1.0 base-0.9 refiner-1.0 refiner-0.9", 2, False, part="unet"
    ),
    "sd3": Family("stabilityai/stable-diffusion-3.5-{}", "medium large", 3, False, kept=_MOST_KEPT),
    "flux": Family(
        "black-forest-labs/flux.1-{}",
        "krea:krea-dev dev schnell kontext:kontext-dev",
        2,
        kept="^(proj_out|x_embedder|context_embedder)$",
    ),
    "flux2": Family(
        "black-forest-labs/FLUX.2-{}",
        "klein-9b:klein-base-9B klein-4b:klein-base-4B dev",
        0,
        targets="attn.to_q attn.to_k attn.to_v attn.to_out.0 attn.to_qkv_mlp_proj",
        classes=_FLUX2_CLASSES,
    ),
    "chroma": Family(
        "lodestones/Chroma1-{}",
        "base:Base hd:HD flash:Flash",
        swaps=False,
        classes={"FluxAttention": _CLASSES["Attention"], "FeedForward": _FEED_FORWARD},
    ),
    "qwen_image": Family(
        "Qwen/Qwen-{}",
        """v2.0:Image-2512 v1.0:Image edit-v1:Image-Edit edit-v2:Image-Edit-2509 edit-v2+:Image-Edit-2509
        edit-v3:Image-Edit-2511""",
    ),
    "z_image": Family(
        "TONGYI-MAI/Z-{}",
        "turbo-ostris-v2:Image-Turbo turbo:Image-Turbo ostris-de-turbo:Image-Turbo base:Image",
        swaps=False,
    ),
    "wan": Family(
        "Wan-AI/Wan{}-Diffusers",
        """t2v-480p-1.3b-2.1:2.1-T2V-1.3B t2v-480p-14b-2.1:2.1-T2V-14B i2v-14b-2.1:2.1-I2V-14B-480P
        i2v-14b-2.1-720p:2.1-I2V-14B-720P i2v-14b-2.2-high:2.2-I2V-A14B i2v-14b-2.2-low:2.2-I2V-A14B
        ti2v-5b-2.2:2.2-TI2V-5B""",
        kept=_MOST_KEPT,
    ),
    "hunyuanvideo": Family(
        "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-{}",
        "t2v-480p:480p_t2v t2v-720p:720p_t2v i2v-480p:480p_i2v i2v-720p:720p_i2v",
        0,
        targets=f"{_ATTENTION} {_CONTEXT}",
    ),
}
_TURBO = "https://huggingface.co/ostris/zimage_turbo_training_adapter/resolve/main/zimage_turbo_training_adapter_v{}.safetensors"
# The flavours that keep a frozen LoRA beside the trained one.
ASSISTANTS = {
    ("z_image", "turbo"): _TURBO.format(1),
    ("z_image", "turbo-ostris-v2"): _TURBO.format(2),
    ("flux", "schnell"): "ostris/FLUX.1-schnell-training-adapter",
    ("qwen_image", "v2.0"): "",
}


def _fp8_rows(shape: Shape, width: int) -> int:
    """A layer whose sides are not multiples of 16 is left as it is."""
    return math.prod(shape) * width if shape[0] % 16 or shape[1] % 16 else by_rows(shape, 4)


QUANTISERS: dict[str, Quantiser] = {
    **dict.fromkeys(("int8-quanto", "fp8-quanto", "fp8uz-quanto", "int8-torchao"), by_rows),
    "int4-quanto": quanto_groups(4),
    "int2-quanto": quanto_groups(2),
    **dict.fromkeys(("fp8-torchao", "fp8wo-torchao"), _fp8_rows),
    "nf4-bnb": lambda shape, _: math.ceil(math.prod(shape) * (1 / 2 + 1 / 64 + 4 / 64 / 256)),
}
