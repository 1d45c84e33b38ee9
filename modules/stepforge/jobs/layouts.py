"""Gives the tensors of a single file the names and shapes that they have once diffusers has loaded them."""

import re
from collections.abc import Callable, Sequence

from stepforge.jobs.layers import Header, Stored

# Each rule rewrites the name in turn. Alternatives in braces split the tensor's rows among several names.
_Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]
_QKV, _ADDED_QKV = "{to_q,to_k,to_v}", "{add_q_proj,add_k_proj,add_v_proj}"


def _unet_block(found: re.Match[str]) -> str:
    """A level of a UNet has three places, and its way down starts with the first convolution."""
    is_down = found[1] == "input"
    level, place = divmod(int(found[2]) - is_down, 3)
    start = f"{'down' if is_down else 'up'}_blocks.{level}"
    if found[4]:
        return f"{start}.{'down' if is_down else 'up'}samplers.0.conv."
    return f"{start}.{'resnets' if found[3] == '0' else 'attentions'}.{place}."


_UNET: _Rules = (
    (r"^input_blocks\.0\.0", "conv_in"),
    (r"^(input|output)_blocks\.(\d+)\.(\d)\.(op\.|conv\.)?", _unet_block),
    (r"^middle_block\.1", "mid_block.attentions.0"),
    (r"^middle_block\.(\d)", lambda found: f"mid_block.resnets.{int(found[1]) // 2}"),
    (r"in_layers\.0", "norm1"),
    (r"in_layers\.2", "conv1"),
    (r"out_layers\.0", "norm2"),
    (r"out_layers\.3", "conv2"),
    (r"emb_layers\.1", "time_emb_proj"),
    ("skip_connection", "conv_shortcut"),
    (r"^time_embed\.(\d)", lambda found: f"time_embedding.linear_{int(found[1]) // 2 + 1}"),
    (r"^label_emb\.0\.(\d)", lambda found: f"add_embedding.linear_{int(found[1]) // 2 + 1}"),
    (r"^out\.0", "conv_norm_out"),
    (r"^out\.2", "conv_out"),
)
_OPEN_CLIP: _Rules = (
    (r"^(model\.)?transformer\.resblocks", "text_model.encoder.layers"),
    (r"\.attn\.", ".self_attn."),
    (r"in_proj_", "{q_proj,k_proj,v_proj}."),
    (r"^(model\.)?positional_embedding$", "text_model.embeddings.position_embedding.weight"),
    (r"^(model\.)?text_projection$", "text_projection.weight"),
)
_BLACK_FOREST: _Rules = (
    (r"^double_blocks", "transformer_blocks"),
    (r"^single_blocks", "single_transformer_blocks"),
    (r"img_attn\.qkv", f"attn.{_QKV}"),
    (r"txt_attn\.qkv", f"attn.{_ADDED_QKV}"),
    (r"img_attn\.proj", "attn.to_out.0"),
    (r"txt_attn\.proj", "attn.to_add_out"),
    (r"txt_attn\.norm\.(\w)\w+\.\w+$", r"attn.norm_added_\1.weight"),
    (r"(img_attn\.)?norm\.(q|k)\w+\.\w+$", r"attn.norm_\2.weight"),
    ("img_mlp", "ff"),
    ("txt_mlp", "ff_context"),
    ("^img_in", "x_embedder"),
    ("^txt_in", "context_embedder"),
    (r"^final_layer\.linear", "proj_out"),
    (r"^final_layer\.adaLN_modulation\.1", "norm_out.linear"),
    (r"^(\w+_in)\.in_layer", r"\1.linear_1"),
    (r"^(\w+_in)\.out_layer", r"\1.linear_2"),
    ("^time_in", "time_text_embed.timestep_embedder"),
    ("^vector_in", "time_text_embed.text_embedder"),
    ("^guidance_in", "time_text_embed.guidance_embedder"),
)
_FLUX: _Rules = (
    *_BLACK_FOREST,
    (r"(\.ff\w*)\.0", r"\1.net.0.proj"),
    (r"(\.ff\w*)\.2", r"\1.net.2"),
    (r"img_mod\.lin", "norm1.linear"),
    (r"txt_mod\.lin", "norm1_context.linear"),
    (r"modulation\.lin", "norm.linear"),
    ("linear1", "{attn.to_q,attn.to_k,attn.to_v,proj_mlp}"),
    ("linear2", "proj_out"),
    (r"(layers\.\d+)\.in_layer", r"\1.linear_1"),
    (r"(layers\.\d+)\.out_layer", r"\1.linear_2"),
    (r"\.scale$", ".weight"),
)
_FLUX_2: _Rules = (
    *_BLACK_FOREST,
    (r"(\.ff\w*)\.0", r"\1.linear_in"),
    (r"(\.ff\w*)\.2", r"\1.linear_out"),
    (r"\.lin\.", ".linear."),
    ("linear1", "attn.to_qkv_mlp_proj"),
    ("linear2", "attn.to_out"),
    ("^time_text_embed", "time_guidance_embed"),
)
_Z_IMAGE: _Rules = (
    (r"attention\.qkv", f"attention.{_QKV}"),
    (r"attention\.out", "attention.to_out.0"),
    (r"attention\.(q|k)_norm", r"attention.norm_\1"),
    (r"^(x_embedder|final_layer)", r"all_\1.2-1"),
)
# By a name that only that layout has. The first match wins.
_LAYOUTS = {
    r"input_blocks\.": _UNET,
    r"(model\.)?transformer\.resblocks\.": _OPEN_CLIP,
    r"double_stream_modulation_img\.lin\.": _FLUX_2,
    r"double_blocks\.": _FLUX,
    r"noise_refiner\.\d+\.attention\.qkv": _Z_IMAGE,
}
# The original layouts of HunyuanVideo, SD 3, Anima, Krea 2 and Stable Cascade, for which there are no rules.
_FOREIGN = re.compile(
    r"individual_token_refiner|^joint_blocks\.|adaln_modulation_self_attn|attn\.wq\.|\.attn\.in_proj_w"
)


def is_foreign(header: Header) -> bool:
    """Whether diffusers would rename the layers of this converted header in a way that is not known here."""
    return any(map(_FOREIGN.search, header))


def as_diffusers(header: Header) -> Header:
    """A header in any other layout is left as it is."""
    rules = next((rules for mark, rules in _LAYOUTS.items() if any(map(re.compile(mark).match, header))), ())
    if rules is _FLUX and is_foreign(header):
        return header
    converted: dict[str, Stored] = {}
    for old, stored in header.items():
        name = old
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        if rules and (found := re.fullmatch(r"(.*)\{(.*)\}(.*)", name)) and stored.size:
            *firsts, last = found[2].split(",")
            # A fourth piece is Flux's MLP, which is four times as tall as the others.
            rows = stored.shape[0] // (7 if firsts[2:] else 3)
            heights = dict.fromkeys(firsts, rows) | {last: stored.shape[0] - rows * len(firsts)}
            converted |= {found[1] + piece + found[3]: _rows_of(stored, height) for piece, height in heights.items()}
        else:
            converted[name] = stored
    return converted


def _rows_of(stored: Stored, rows: int) -> Stored:
    return stored._replace(shape=(rows, *stored.shape[1:]), nbytes=stored.nbytes * rows // stored.shape[0])
