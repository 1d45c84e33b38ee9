"""The models of sd-scripts: how each is recognised and adapted, and which keys its scripts take."""

from collections.abc import Callable
from typing import NamedTuple

from stepforge.jobs.layers import Header
from stepforge.jobs.layouts import as_diffusers
from stepforge.jobs.trainers.kohya.arguments import CACHE_TEXT
from stepforge.jobs.trainers.kohya.networks import TRANSFORMERS, Targets
from stepforge.jobs.trainers.kohya.reader import SWAP
from stepforge.jobs.trainers.kohya.weights import Blocks, as_anima, as_flux, in_halves
from stepforge.trainer_files.kohya.names import FUSED

GROUPS, BLOCKWISE, TO_DISK = "fused_optimizer_groups", "blockwise_fused_optimizers", f"{CACHE_TEXT}_to_disk"
FULL, FP8 = "full_fp16 full_bf16", "fp8_base fp8_base_unet"


class Model(NamedTuple):
    sign: str  # a regex that its header matches, and no later model's
    encoders: str  # the key of each text encoder's own file, or - if it has none
    targets: Targets
    networks_take: str
    fine_tunes_take: str
    vae: str = "vae"
    blocks: Blocks | None = None
    converts: Callable[[Header], Header] = as_diffusers


STREAMS, _BOTH = r"^(double|single)_blocks\.", Blocks("double_blocks single_blocks", 2, in_halves)
_FLUX_DIMS = {f"{side}_{kind}_dim": f"{side}_{kind}" for side in ("img", "txt") for kind in ("attn", "mlp", "mod")}
_FLUX = Targets(
    "networks.lora_flux",
    STREAMS,
    dims=_FLUX_DIMS | {"single_dim": r"\.linear[12]$", "single_mod_dim": "modulation"},
    indices={f"train_{kind}_block_indices": f"{kind}_blocks" for kind in ("double", "single")},
    outer=("in_dims", "img_in time_in vector_in guidance_in txt_in"),
    subsets={"double": "^double_blocks", "single": "^single_blocks"},
)
_SD3 = Targets(
    "networks.lora_sd3",
    r"^joint_blocks\.",
    dims={
        f"{side}_{kind}_dim": f"{side}_block.*{kind}" for side in ("context", "x") for kind in ("attn", "mlp", "mod")
    },
    indices={"train_block_indices": "joint_blocks"},
    outer=("emb_dims", "context_embedder t_embedder x_embedder y_embedder final_layer.adaLN final_layer.linear"),
)
_LUMINA = Targets(
    "networks.lora_lumina",
    r"^(layers|\w+_refiner|final_layer)\.",
    dims={"attn_dim": "attention", "mod_dim": "modulation", "refiner_dim": "refiner"},
    outer=("embedder_dims", "x_embedder t_embedder cap_embedder"),
    subsets={"transformer": "^layers", "refiners": "_refiner"}
    | {f"{n}_refiner": f"^{n}" for n in ("noise", "context")},
)
_ANIMA = Targets("networks.lora_anima", r"^(blocks|final_layer|[xt]_embedder)\.", "_modulation|_embedder|final_layer")
_UNET, _CACHING = Targets("networks.lora", TRANSFORMERS), f"{FULL} {CACHE_TEXT}"
_NETWORKS, _TUNES = f"{_CACHING} {FP8} {SWAP}", f"{_CACHING} {FUSED} {SWAP} {BLOCKWISE}"
_SD3_BLOCKS, _LAYERS, _BLOCKS = (Blocks(name, 2) for name in ("joint_blocks", "layers", "blocks"))
_HUNYUAN, _STEPPED = Targets("networks.lora_hunyuan_image", STREAMS), f"{_CACHING} {FUSED}"
_SDXL_SIGN = r"^(label_emb|add_embedding)\.|\.transformer_blocks\.1\."
MODELS = {
    "sd3": Model("^joint_blocks", "clip_l clip_g t5xxl", _SD3, _NETWORKS, _TUNES, "vae", _SD3_BLOCKS, dict),
    "hunyuan_image": Model(
        "^byt5_in", "text_encoder byt5", _HUNYUAN, f"{_NETWORKS} fp8_scaled", "", "vae", _BOTH, dict
    ),
    "flux": Model(r"^single_\w*blocks", "clip_l t5xxl", _FLUX, _NETWORKS, _TUNES, "ae", _BOTH, as_flux),
    "lumina": Model("^noise_refiner", "gemma2", _LUMINA, _NETWORKS, _STEPPED, "ae", _LAYERS, dict),
    "anima": Model(
        "llm_adapter", "qwen3", _ANIMA, f"{_CACHING} {SWAP}", f"{_STEPPED} {SWAP}", "vae", _BLOCKS, as_anima
    ),
    "sdxl": Model(_SDXL_SIGN, "- -", _UNET, f"{_CACHING} {FP8}", f"{_STEPPED} {GROUPS}"),
    "sd": Model(r"^(input|down)_blocks\.", "-", _UNET, f"{FULL} {FP8}", "full_fp16"),
}
TELLING_KEYS = {"clip_g": "sd3", "byt5": "hunyuan_image", "gemma2": "lumina", "qwen3": "anima", "ae": "flux"}
ANIMA_RATES = {"llm_adapter_lr": "llm_adapter", "self_attn_lr": r"^blocks.*\.self_attn", "mlp_lr": r"^blocks.*\.mlp"}
ANIMA_RATES |= {"cross_attn_lr": r"^blocks.*\.cross_attn", "mod_lr": r"^(?!llm_adapter).*\.adaln_modulation"}
