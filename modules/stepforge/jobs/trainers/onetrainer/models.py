"""What differs between OneTrainer's models, and how it changes a part's layers as it loads them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from stepforge.jobs.layers import Header


class Model(NamedTuple):
    fallback: str = "text_encoder"  # the parts whose unquantised rest has fallback_train_dtype
    clips: str = ""  # the text encoders that are CLIPs, which cannot be offloaded
    offloads: bool = True
    trains_encoders: bool = True
    has_embeddings: bool = True
    obeys_include: bool = False
    overridden: str = "transformer vae"  # the parts whose own model_name is read
    fuses_attention: bool = False


_CLASSIC = Model("", offloads=False, overridden="vae")
_SEVERAL = Model("text_encoder_3", "text_encoder text_encoder_2", obeys_include=True, fuses_attention=True)
_RECENT = Model(trains_encoders=False, has_embeddings=False)
# By the start of model_type. The first match wins.
MODELS = {
    "STABLE_DIFFUSION_3": _SEVERAL._replace(overridden="vae"),
    "STABLE_DIFFUSION_XL": _CLASSIC._replace(fallback="vae"),
    "STABLE_DIFFUSION_": _CLASSIC,
    "WUERSTCHEN_2": Model("effnet_encoder", offloads=False, overridden=""),
    "STABLE_CASCADE_1": Model("prior effnet_encoder", offloads=False, overridden="prior"),
    "PIXART_": Model(overridden="vae", fuses_attention=True),
    "FLUX_2": _RECENT._replace(fuses_attention=True),
    "FLUX_": _SEVERAL._replace(fallback="text_encoder_2", clips="text_encoder"),
    "SANA": Model(overridden="vae"),
    "HUNYUAN_VIDEO": _SEVERAL._replace(fallback="text_encoder_2", clips="text_encoder_2"),
    "HI_DREAM_FULL": _SEVERAL._replace(overridden="text_encoder_4 vae", fuses_attention=False),
    "CHROMA_1": Model(fuses_attention=True),
    "QWEN": Model(has_embeddings=False),
    "IDEOGRAM_4": _RECENT._replace(overridden="vae", fuses_attention=True),
    **dict.fromkeys(("ANIMA", "KREA_2", "Z_IMAGE", "ERNIE"), _RECENT),
}
# The layers that share one adapter in the output formats that store them as one matrix. The first that fits wins.
_FUSED = (
    "attn.to_q attn.to_k attn.to_v proj_mlp",
    *(f"{each}.to_q {each}.to_k {each}.to_v" for each in ("attn", "attn1", "attention")),
    "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "attn2.to_q attn2.to_k attn2.to_v",
)
_JOINT = "+"


def with_untied_copies(header: Header, has_head: bool) -> Header:
    """A file holds tied weights once, and OneTrainer gives each layer its own."""
    ties = {"encoder.embed_tokens.weight": "shared.weight"}
    ties |= {"lm_head.weight": "model.embed_tokens.weight"} if has_head else {}
    return {copy: header[original] for copy, original in ties.items() if original in header} | dict(header)


def with_fused_attention(header: Header, is_cross_attention: bool) -> Header:
    """Stacks the layers that share an adapter into one, whose name lists theirs."""
    fused = dict(header)
    for group in (*_FUSED[:-1], "attn2.to_k attn2.to_v" if is_cross_attention else _FUSED[-1]):
        first, *others = group.split()
        for block in [name.removesuffix(f"{first}.weight") for name in fused if name.endswith(f".{first}.weight")]:
            layers = [block + each for each in (first, *others)]
            if _JOINT not in block and all(f"{layer}.weight" in fused for layer in layers):
                for ending in (".weight", ".bias"):
                    if pieces := [fused.pop(layer + ending) for layer in layers if layer + ending in fused]:
                        shape = (sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:])
                        nbytes = sum(piece.nbytes for piece in pieces)
                        fused[_JOINT.join(layers) + ending] = pieces[0]._replace(shape=shape, nbytes=nbytes)
    return fused


def names_in(layer: str) -> Sequence[str]:
    """The model's own layers that a layer stands for, which are several if it is fused."""
    return layer.split(_JOINT)


def is_token_table(layer: str) -> bool:
    return bool(re.fullmatch(r"(.*\.)?token_embedding|shared|(model\.)?embed_tokens", layer))
