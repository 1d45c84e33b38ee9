"""Full-sized models on the meta device, in OneTrainer's folder and environment: `SCRIPT FOLDER`.

It writes each model's headers under its name on the Hub, single files as OneTrainer saves them, and in facts.json what
OneTrainer's own classes offload and adapt.
"""

import json
import sys
from pathlib import Path

import diffusers
import torch
import transformers

sys.path.insert(0, str(Path.cwd()))
sys.path.insert(0, str(Path(__file__).parents[1] / "helpers"))

from modules.module.LoRAModule import LoRAModuleWrapper
from modules.util import checkpointing_util, create  # noqa: F401  the second imports the models
from modules.util.config.TrainConfig import TrainConfig
from modules.util.convert.convert_sdxl_diffusers_to_ckpt import convert_sdxl_diffusers_to_ckpt
from modules.util.convert_util import convert
from modules.util.LayerOffloadConductor import LayerOffloadStrategy, StaticLayerAllocator

from headers import write_header

FOLDER, SDXL = Path(sys.argv[1]), "stabilityai/stable-diffusion-xl-base-1.0"
# The model's type, OneTrainer's two names for it, and its transformer. The defaults are the released models' sizes.
TRANSFORMERS = {
    "Tongyi-MAI/Z-Image": ("Z_IMAGE", "ZImage", "z_image", diffusers.ZImageTransformer2DModel),
    "lodestones/Chroma1-HD": ("CHROMA_1", "Chroma", "chroma", diffusers.ChromaTransformer2DModel),
    "Qwen/Qwen-Image": ("QWEN", "Qwen", "qwen", diffusers.QwenImageTransformer2DModel),
    "krea/Krea-2-Raw": ("KREA_2", "Krea2", "krea2", diffusers.Krea2Transformer2DModel),
    "CalamitousFelicitousness/Ideogram-4-bf16-Diffusers": (
        *("IDEOGRAM_4", "Ideogram", "ideogram"),
        diffusers.Ideogram4Transformer2DModel,
    ),
    "black-forest-labs/FLUX.1-dev": (
        *("FLUX_DEV_1", "Flux", "flux"),
        lambda: diffusers.FluxTransformer2DModel(guidance_embeds=True),
    ),
    "black-forest-labs/FLUX.2-klein-base-9B": (
        *("FLUX_2", "Flux2", "flux2"),
        lambda: diffusers.Flux2Transformer2DModel(
            num_single_layers=24, num_attention_heads=32, joint_attention_dim=12288, guidance_embeds=False
        ),
    ),
    "baidu/ERNIE-Image": (
        *("ERNIE", "Ernie", "ernie"),
        lambda: diffusers.ErnieImageTransformer2DModel(4096, 32, 36, 12288, text_in_dim=3072),
    ),
    "hunyuan": ("HUNYUAN_VIDEO", "HunyuanVideo", "hunyuan_video", diffusers.HunyuanVideoTransformer3DModel),
    "sana": ("SANA", "Sana", "sana", diffusers.SanaTransformer2DModel),
    "sd3": (
        *("STABLE_DIFFUSION_35", "StableDiffusion3", "stable_diffusion_3"),
        lambda: diffusers.SD3Transformer2DModel(dual_attention_layers=(0, 1), qk_norm="rms_norm"),
    ),
    "pixart": ("PIXART_SIGMA", "PixArtAlpha", "", lambda: diffusers.PixArtTransformer2DModel(caption_channels=4096)),
}


def clip(width, layers, kind=transformers.CLIPTextModel):
    sizes = dict(hidden_size=width, intermediate_size=4 * width, projection_dim=width, num_hidden_layers=layers)
    return kind(transformers.CLIPTextConfig(num_attention_heads=width // 64, **sizes))


def vae(channels):
    blocks = dict(down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4)
    return diffusers.AutoencoderKL(
        block_out_channels=[128, 256, 512, 512], layers_per_block=2, latent_channels=channels, **blocks
    )


def sdxl():
    unet = diffusers.UNet2DConditionModel(
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
        block_out_channels=[320, 640, 1280],
        transformer_layers_per_block=[1, 2, 10],
        attention_head_dim=[5, 10, 20],
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    second = clip(1280, 32, transformers.CLIPTextModelWithProjection)
    return dict(vae=vae(4), unet=unet, text_encoder=clip(768, 12), text_encoder_2=second)


def described(kind):
    return getattr(sys.modules[f"modules.model.{kind}Model"], f"{kind}Model")


def buffers(transformer, name):
    """By the offloaded share, the bytes of the blocks, and those of the buffers for them on the card."""
    config = TrainConfig.default_values()
    config.train_device, config.transformer.offload_fraction = "cpu", 0.5
    name = f"{name}_transformer" if name else "basic_transformer_blocks"
    conductor = getattr(checkpointing_util, f"enable_checkpointing_for_{name}")(transformer, config, config.transformer)
    layers, found = conductor._LayerOffloadConductor__layers, {}
    for share in (0.1, 0.35, 0.6, 0.85, 1.0):
        card = StaticLayerAllocator(torch.device("meta"))
        card.allocate_cache(layers, LayerOffloadStrategy(layers, share).max_loaded_bytes)
        found[share] = sum(card._StaticLayerAllocator__layer_bytes), len(card.cache_tensors) * card.cache_tensor_size
    return found


def adapted(transformer, groups):
    """The weights of a LoRA in an output format that stores attention layers apart, and in one that fuses them."""
    config = TrainConfig.default_values()
    loras = [LoRAModuleWrapper(transformer, "", config, [""], groups, fuse) for fuse in (False, bool(groups))]
    return [sum(each.numel() for each in lora.parameters()) for lora in loras]


def write_folder(name, parts):
    for part, module in parts.items():
        stem = "model" if part.startswith("text") else "diffusion_pytorch_model"
        write_header(FOLDER / name / part / f"{stem}.safetensors", dict(module.bfloat16().named_parameters()))
    (FOLDER / name / "model_index.json").write_text("{}")


facts = {}
with torch.device("meta"):
    parts = sdxl()
write_folder(SDXL, parts)
states = [part.state_dict() for part in parts.values()]
model = described("StableDiffusionXL")(None)
model.unet = parts["unet"]
whole = convert_sdxl_diffusers_to_ckpt(*states, diffusers.DDIMScheduler(), model.checkpoint_diffusers_to_original())
write_header(FOLDER / "STABLE_DIFFUSION_XL_10_BASE.safetensors", whole)
for name, (model_type, kind, short, build) in TRANSFORMERS.items():
    model = described(kind)(None)
    with torch.device("meta"):
        model.transformer = build()
    write_folder(name, {"transformer": model.transformer})
    if model_type == "Z_IMAGE":
        original = convert(model.transformer.state_dict(), model.checkpoint_diffusers_to_comfy(), strict=False)
        write_header(FOLDER / f"{model_type}.safetensors", original)
    elif model_type.startswith(("FLUX", "CHROMA", "HUNYUAN", "KREA", "STABLE")):
        original = convert(model.transformer.state_dict(), model.checkpoint_diffusers_to_original())
        write_header(FOLDER / f"{model_type}.safetensors", original)
    loras = adapted(model.transformer, model.fusion_groups())
    facts[model_type] = dict(name=name, loras=loras, buffers=buffers(model.transformer, short))
(FOLDER / "facts.json").write_text(json.dumps(facts))
