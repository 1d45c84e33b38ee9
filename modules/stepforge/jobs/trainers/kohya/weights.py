"""How kohya's trainers rename, quantise and swap a model's weights."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from stepforge.errors import ConfigError
from stepforge.jobs.contents import blocks_of
from stepforge.jobs.job import Cast, Swapping, Weight
from stepforge.jobs.layers import BITS, Header, Shape, Stored, matching
from stepforge.jobs.layouts import as_diffusers
from stepforge.jobs.reader import Edit, WillStopError

# What turns diffusers' names for Flux into those of its single file, in turn.
_FLUX_NAMES = {
    r"^single_transformer_blocks(\.\d+)": r"single_blocks\1",
    r"^transformer_blocks": "double_blocks",
    r"(single_blocks\.\d+)\.(attn\.to_[qkv]|proj_mlp)\.": r"\1.linear1.",
    r"(\d)\.proj_out\.": r"\1.linear2.",
    r"(\d)\.norm\.linear\.": r"\1.modulation.lin.",
    r"\.attn\.(norm_\w+)\.weight": r".\1.scale",
    r"\.attn\.to_[qkv]\.": ".img_attn.qkv.",
    r"\.attn\.add_[qkv]_proj\.": ".txt_attn.qkv.",
    r"\.attn\.to_out\.0\.": ".img_attn.proj.",
    r"\.attn\.to_add_out\.": ".txt_attn.proj.",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"\.norm1\.": ".img_mod.",
    r"\.norm1_context\.": ".txt_mod.",
    r"^x_embedder": "img_in",
    r"^context_embedder": "txt_in",
    r"^time_text_embed\.(time|guidance)\w*": r"\1_in",
    r"^time_text_embed\.text_embedder": "vector_in",
}
_UNUSED_TEXT = r"logit_scale|position_ids|encoder\.embed_tokens\."  # the last is T5's table again


def as_flux(header: Header) -> Header:
    """The tensors that get the same name are joined by their rows."""
    joined: dict[str, Stored] = {}
    for name, tensor in header.items():
        for pattern, replacement in _FLUX_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if before := joined.get(name):
            shape = (before.shape[0] + tensor.shape[0], *tensor.shape[1:])
            tensor = tensor._replace(shape=shape, nbytes=before.nbytes + tensor.nbytes)
        joined[name] = tensor
    return joined


def as_anima(header: Header) -> Header:
    return {name.removeprefix("net."): tensor for name, tensor in header.items()}


def without_time(header: Header) -> Header:
    """Qwen-Image's VAE for single images keeps one frame of each kernel, and none of the layers that mix frames."""

    def one_frame(tensor: Stored) -> Stored:
        if len(shape := tensor.shape) != 5:
            return tensor
        return tensor._replace(shape=(*shape[:2], *shape[3:]), nbytes=tensor.nbytes // shape[2])

    return {name: one_frame(tensor) for name, tensor in header.items() if ".time_conv." not in name}


def as_text_encoder(header: Header, is_sd: bool) -> Header:
    """SD 2's single file has a last layer that the model never uses."""
    unused = re.compile(_UNUSED_TEXT + r"|layers\.23\.|text_projection" * is_sd)
    return {name: tensor for name, tensor in as_diffusers(header).items() if not unused.search(name)}


def scaled_fp8(pattern: str) -> Cast:
    """Each 64 weights of a row get a 16-bit scale, or the whole row does if they do not divide it."""

    def nbytes(shape: Shape) -> int:
        return math.prod(shape) + 2 * shape[0] * (1 if shape[1] % 64 else shape[1] // 64)

    return Cast("scaled fp8", matching(pattern, "linear"), nbytes)


def unquantised(header: Header) -> Header:
    if any(each.dtype == "fp8" for each in header.values()):
        message = "The run will stop, since fp8_scaled needs a model in 16 or 32 bits, and this one is in fp8 already."
        raise WillStopError(message, Edit({"fp8_scaled": False}))
    return header


def in_halves(count: int, lengths: Sequence[int], more: int = 0) -> Sequence[int]:
    """Half of the count goes to the double blocks. The rest buys twice as many single ones."""
    return count // 2, (count - count // 2) * 2 + more


@dataclass(frozen=True)
class Blocks:
    """A model's lists of blocks, the last of which wait in RAM."""

    lists: str
    spare: int  # how many of each list must stay on the card
    shares: Callable[[int, Sequence[int]], Sequence[int]] = lambda count, lengths: [count]
    moves_norms: bool = True

    def allowed(self, weights: Sequence[Weight]) -> list[int]:
        lengths = [len(blocks_of(weights, name)) for name in self.lists.split()]
        counts = range(1, sum(lengths)) if all(lengths) else ()
        return [
            count
            for count in counts
            if all(n <= length - self.spare for n, length in zip(self.shares(count, lengths), lengths, strict=True))
        ]

    def swapping(self, count: int) -> Swapping | None:
        return Swapping(f"blocks_to_swap={count}", partial(self._saved, count)) if count else None

    def _saved(self, count: int, weights: Sequence[Weight]) -> int:
        """Biases and a quantiser's scales stay on the card."""
        if not (allowed := self.allowed(weights)):
            raise ConfigError(f"The model lacks the blocks that blocks_to_swap moves: {self.lists}.")
        if count not in allowed:
            message = f"The run will stop, since this model can swap at most {allowed[-1]} blocks, and not {count}."
            raise WillStopError(message, Edit({"blocks_to_swap": allowed[-1]}))
        moved = [
            each._replace(nbytes=math.prod(each.shape) * BITS.get(each.dtype, 8) // 8)
            for each in weights
            if each.name.endswith(".weight") and (self.moves_norms or len(each.shape) == 2)
        ]
        sizes = [blocks_of(moved, name) for name in self.lists.split()]
        shares = self.shares(count, [len(each) for each in sizes])
        return sum(sum(each[len(each) - share :]) for each, share in zip(sizes, shares, strict=True))
