"""The adapters that kohya's network modules and LyCORIS put on a model."""

import ast
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from stepforge.errors import ConfigError
from stepforge.jobs.adapters import LYCORIS_METHODS, loha_shapes, lokr_shapes, lora_shapes, lycoris_shapes
from stepforge.jobs.job import Adapter
from stepforge.jobs.layers import Layer, Shape
from stepforge.jobs.trainers.kohya.arguments import Arguments
from stepforge.jobs.trainers.values import as_whole

# The layers inside the classes that the modules name. A UNet's have diffusers' names.
TRANSFORMERS, _ATTENTION, _RESNETS, _SAMPLERS = r"\.attentions\.", r"\.attn[12]\.", r"\.resnets\.", r"samplers\."
_TEXT = r"layers\.\d+\.(self_attn|mlp)\."
_T5 = r"^(transformer\.)?encoder\.block\."
NOTHING = "^$"
KOHYAS_LYCORIS = "networks.loha networks.lokr"
_BY_NAME = {"exclude_patterns", "network_reg_dims"}  # these modules match a UNet's own names, and not diffusers'


@dataclass(frozen=True)
class Targets:
    """What a model's own LoRA module adapts, and the arguments that change that."""

    module: str
    blocks: str  # a regex
    excluded: str = NOTHING  # a module that has this takes exclude_patterns and include_patterns
    dims: Mapping[str, str] = field(default_factory=dict)  # the first that is given and matches sets the rank
    indices: Mapping[str, str] = field(default_factory=dict)  # each picks from one list of blocks
    outer: tuple[str, str] = ("", "")  # an argument with a rank for each of these further layers
    subsets: Mapping[str, str] = field(default_factory=dict)  # by train_blocks


def _regex(pattern: Any) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ConfigError(f"network_args has the pattern {pattern!r}, which is not a valid regex: {error}.") from None


class Network:
    """`network_module` with its arguments, on the model whose own module has these targets."""

    def __init__(self, arguments: Arguments[Any], targets: Targets, model: str, dtype: str, default: str = "") -> None:
        self.targets, self.model, self.dtype, self.given = targets, model, dtype, arguments.network
        self.module = arguments.text("network_module", default).removeprefix("musubi_tuner.")
        self._is_kohyas_lycoris = self.module in KOHYAS_LYCORIS.split()
        if self._is_kohyas_lycoris:  # they have no settings by block
            self.given = {key: text for key, text in self.given.items() if not re.search("block_|_lr_weight", key)}
        self.rank, self.alpha = arguments.whole("network_dim", 4), arguments.real("network_alpha")
        self.is_lycoris, self.is_unet = self.module == "lycoris.kohya", model in ("sd", "sdxl")
        self.algo, self.preset = self.given.get("algo", "lora").lower(), self.given.get("preset", "full")
        self.rank_is_in_file = arguments.is_on("dim_from_weights")
        self.trains_t5 = self.given.get("train_t5xxl") == "True"

    def unknown(self, others: str) -> list[str]:
        """Why its size is not known. `others` are the modules that are known besides the model's own."""
        weights = " ".join(self.given.get(f"{side}_lr_weight", "1") for side in ("down", "mid", "up"))
        skips = re.search(r"[a-z]{3}|(?<![\d.])0(\.0*)?(?![\d.])", weights) or "block_lr_zero_threshold" in self.given
        reasons = {
            "its ranks come from network_weights": self.rank_is_in_file,
            f"stepforge does not know what {self.module} adds to this model": not self.is_lycoris
            and self.module not in (self.targets.module, *others.split()),
            "its blocks' rates may leave some blocks out": skips and not self.is_lycoris,
            f"stepforge does not know LyCORIS's algo {self.algo}": self.is_lycoris and self.algo not in LYCORIS_METHODS,
            f"stepforge does not read LyCORIS's preset {self.preset}": self.is_lycoris
            and self.preset not in self._presets,
            "stepforge does not know LyCORIS's targets here": self.is_lycoris and self.model == "krea2",
            "its patterns pick layers by names that stepforge does not follow": self._is_kohyas_lycoris
            and self.is_unet
            and not _BY_NAME.isdisjoint(self.given),
            "train_norm is known only for a UNet": self._trains_norms and not self.is_unet,
        }
        return [f"The network cannot be sized, since {why}." for why, holds in reasons.items() if holds]

    def on_denoiser(self) -> list[Adapter]:
        if self.module == "networks.oft":
            blocks = TRANSFORMERS if self.given.get("enable_all_linear") else _ATTENTION
            return self._adapter(f"{blocks}|{_RESNETS}|{_SAMPLERS}" if self.given.get("enable_conv") else blocks)
        if self.is_lycoris:
            return self._adapter(self._presets.get(self.preset, NOTHING))
        blocks = self.targets.blocks
        if self.targets.subsets and (subset := self.given.get("train_blocks", "all")) != "all":
            if subset not in self.targets.subsets:
                raise ConfigError(f"train_blocks must be all or {' or '.join(self.targets.subsets)}, not {subset!r}.")
            blocks = self.targets.subsets[subset]
        if self.is_unet and self.given.keys() & {"conv_dim", "conv_block_dims"}:
            blocks += f"|{_RESNETS}|{_SAMPLERS}"
        if self.given.get("train_llm_adapter", "").lower() == "true":
            blocks += r"|^llm_adapter\.blocks\."
        return self._adapter(blocks, "lora_unet_")

    def on_text(self, key: str) -> list[Adapter]:
        if key == "t5xxl":
            return self._adapter(_T5, "lora_te3_") if self.trains_t5 and not self.is_lycoris else []
        if not self.is_lycoris:
            return [] if self.module == "networks.oft" else self._adapter(_TEXT, "lora_te1_")
        return [] if "unet" in self.preset else self._adapter(r"\.self_attn\." if "only" in self.preset else _TEXT)

    @cached_property
    def _presets(self) -> dict[str, str]:
        """LyCORIS 4's. Only `full`, `unet-only` and `unet-convblock-only` adapt wider kernels."""
        time, ends = ("^time_embedding", "^conv_(in|out)") if self.model == "sd" else (NOTHING, NOTHING)
        blocks = self.targets.blocks
        return {
            **dict.fromkeys(
                ("full", "unet-only"), f"{blocks}|{time}|{ends}" + f"|{_RESNETS}|{_SAMPLERS}" * self.is_unet
            ),
            **dict.fromkeys(("attn-mlp", "unet-transformer-only"), f"{blocks}|{time}"),
            "full-lin": f"{blocks}|{time}" + f"|{_RESNETS}" * self.is_unet,
            **(
                {"attn-only": _ATTENTION, "unet-convblock-only": f"{_RESNETS}|{_SAMPLERS}|{ends}"}
                if self.is_unet
                else {}
            ),
            **({"attn-only": r"_attn\."} if self.model == "flux" else {}),
        }

    @property
    def _trains_norms(self) -> bool:
        return self.is_lycoris and self.given.get("train_norm", "false").lower() != "false"

    def _adapter(self, blocks: str, prefix: str = "") -> list[Adapter]:
        """`prefix` begins the names that kohya's own LoRA modules save."""
        inside = re.compile(blocks).search
        rank_of = (
            self._own_ranks(inside, prefix) if prefix else lambda layer: self._rank(layer) * bool(inside(layer.name))
        )

        def picks(layer: Layer) -> bool:
            if layer.kind == "other":
                return self._trains_norms and self.is_unet and bool(inside(layer.name))
            return layer.kind != "table" and rank_of(layer) > 0

        method = {"networks.loha": "LoHa", "networks.lokr": "LoKr", "networks.oft": "OFT"}.get(self.module, "LoRA")
        if self.is_lycoris:
            method = LYCORIS_METHODS.get(self.algo, self.algo)
            method = "DoRA" if method == "LoRA" and self.given.get("dora_wd", "false").lower() != "false" else method
        elif method == "LoRA" and self.module != self.targets.module:
            method = self.module or "network"
        is_plain = not (self.rank_is_in_file or method == "OFT" or self.given.keys() & {"block_dims", "block_alphas"})
        is_root = self.is_lycoris and self.given.get("rs_lora", "false").lower() != "false"
        alpha = (1.0 if self.alpha is None else self.alpha or self.rank) * (math.sqrt(self.rank) if is_root else 1)
        adapter = Adapter(method, self.dtype, picks, lambda layer: self._shapes(layer, rank_of(layer)))
        if is_plain:
            adapter = replace(adapter, rank=self.rank, alpha=alpha, alpha_key="" if is_root else "network_alpha")
        return [replace(adapter, targets_key="network_module and network_args")]

    def _rank(self, layer: Layer) -> int:
        if layer.is_pointwise or self.module == "networks.oft":
            return self.rank
        if self.is_lycoris and self.preset not in ("full", "unet-only", "unet-convblock-only"):
            return 0
        return as_whole(self.given.get("conv_dim") or self.rank * self.is_lycoris, "conv_dim")

    def _own_ranks(self, inside: Callable[[str], object], prefix: str) -> Callable[[Layer], int]:
        targets, given, is_denoiser = self.targets, self.given, prefix == "lora_unet_"
        outer = dict(zip(targets.outer[1].split(), self._numbers(targets.outer[0]), strict=False))
        dims = {regex: as_whole(given[key], key) for key, regex in targets.dims.items() if key in given}
        skipped = [self._skipped(key, name) for key, name in targets.indices.items() if key in given]
        pairs = (each.rpartition("=") for each in given.get("network_reg_dims", "").split(",") if "=" in each)
        by_regex = [(_regex(regex.strip()), as_whole(dim, "network_reg_dims")) for regex, _, dim in pairs]
        excluded, included = self._patterns("exclude_patterns"), self._patterns("include_patterns")
        by_block = {is_plain: self._numbers("conv_" * (not is_plain) + "block_dims") for is_plain in (True, False)}
        if self.is_unet and {len(each) for each in by_block.values()} - {0, count := 25 if self.model == "sd" else 23}:
            raise ConfigError(f"block_dims and conv_block_dims need {count} numbers for this model.")

        def rank_of(layer: Layer) -> int:
            name = layer.name
            if not inside(name):
                return next((rank for start, rank in outer.items() if is_denoiser and name.startswith(start)), 0)
            is_excluded = re.search(targets.excluded, name) or any(each.fullmatch(name) for each in excluded)
            if is_excluded and not any(each.fullmatch(name) for each in included):
                return 0
            for regex, rank in by_regex if self.model in ("flux", "hunyuan_image", "anima") else ():
                if regex.fullmatch(name) if self.model == "anima" else regex.search(prefix + name.replace(".", "_")):
                    return rank
            if not is_denoiser:
                return self.rank
            if self.is_unet and (ranks := by_block[layer.is_pointwise]):
                return ranks[_block_of(name, self.model == "sdxl")]
            rank = next((rank for regex, rank in dims.items() if re.search(regex, name)), self._rank(layer))
            return 0 if any(skips(name) for skips in skipped) else rank

        return rank_of

    def _shapes(self, layer: Layer, rank: int) -> Mapping[str, Shape]:
        outputs, *inputs = layer.shape
        if layer.kind == "other":
            return {"w_norm": layer.shape, "b_norm": layer.shape}
        if self.is_lycoris:
            return lycoris_shapes(layer, self.algo, rank, self.given)
        if self.module == "networks.oft":  # the rank is the number of blocks
            return {"oft_blocks": (rank, outputs // rank, outputs // rank)}
        tucker = self.given.get("use_tucker", "").lower() == "true"
        if self.module == "networks.lokr":
            return lokr_shapes(layer, rank, as_whole(self.given.get("factor", -1), "factor", -1), tucker=tucker)
        if (
            self.given.get("split_qkv") == "True"
            and self.model in ("flux", "sd3")
            and re.search(r"qkv$|\.linear1$", layer.name)
        ):
            rows = [*inputs * 3, *[outputs - 3 * inputs[0]] * layer.name.endswith("1")]
            pieces = [lora_shapes(layer._replace(shape=(each, *inputs)), rank) for each in rows]
            return {f"{at}.{name}": shape for at, piece in enumerate(pieces) for name, shape in piece.items()}
        return loha_shapes(layer, rank, tucker) if self.module == "networks.loha" else lora_shapes(layer, rank)

    def _numbers(self, key: str) -> list[int]:
        return [as_whole(each, key) for each in self.given.get(key, "").strip("[] ").split(",") if each]

    def _patterns(self, key: str) -> list[re.Pattern[str]]:
        try:
            given = ast.literal_eval(self.given.get(key, "[]")) if self.targets.excluded != NOTHING else []
            return [_regex(each) for each in ([given] if isinstance(given, str) else given)]
        except (SyntaxError, TypeError, ValueError) as error:
            raise ConfigError(
                f"{key} in network_args must be a list of regexes, such as ['.*mlp.*']. {error}"
            ) from None

    def _skipped(self, key: str, blocks: str) -> Callable[[str], bool]:
        """Whether a layer is in a block of this list that a text such as 0,2,5-8 leaves out."""
        text = {"all": "0-999", "none": ""}.get(self.given[key], self.given[key])
        spans = [[as_whole(end, key) for end in each.split("-")] for each in text.split(",") if each]
        return lambda name: name.startswith(blocks) and not any(s[0] <= int(name.split(".")[1]) <= s[-1] for s in spans)


def _block_of(name: str, is_sdxl: bool) -> int:
    """A layer's place in `block_dims`."""
    side, *steps = name.split(".")
    if side == "mid_block":
        return 10 + (1 if steps[0] == "attentions" else 2 * int(steps[1])) if is_sdxl else 12
    number = 3 * int(steps[0]) + (2 if "samplers" in name else int(steps[2]))
    return number + (13 if side == "up_blocks" else 1 + is_sdxl)
