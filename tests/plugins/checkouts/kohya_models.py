"""Tiny random models and one picture, for sd-scripts and musubi-tuner. Runs in their environment."""

import json
import string

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

WIDTHS = (32, 32, 64, 64)
WORDS = [
    *(letter + end for letter in string.ascii_lowercase for end in ("", "</w>")),
    "<|startoftext|>",
    "<|endoftext|>",
]


def text_encoder(cls, layers):
    sizes = dict(hidden_size=32, intermediate_size=32, projection_dim=32, num_attention_heads=2)
    ends = dict(bos_token_id=len(WORDS) - 2, eos_token_id=len(WORDS) - 1)
    model = cls(CLIPTextConfig(vocab_size=len(WORDS), num_hidden_layers=layers, **sizes, **ends))
    torch.nn.init.constant_(model.text_model.final_layer_norm.bias, 0.1)  # sampling divides by the output's mean
    return model


def autoencoder():
    blocks = dict(down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4)
    return AutoencoderKL(block_out_channels=[32] * 4, **blocks)


def sdxl(path, *_):
    """In place of the loader, which knows only the full size. A file that exists supplies the U-Net's weights."""
    from library.sdxl_original_unet import SdxlUNet2DConditionModel

    torch.manual_seed(0)
    encoders = text_encoder(CLIPTextModel, 12), text_encoder(CLIPTextModelWithProjection, 2)
    vae, unet, prefix = autoencoder(), SdxlUNet2DConditionModel(), "model.diffusion_model."
    if path.endswith(".safetensors"):
        unet.load_state_dict({k.removeprefix(prefix): v for k, v in load_file(path).items() if k.startswith(prefix)})
    return True, *encoders, vae, unet, None, None


def shrink_sd_scripts():
    from library import model_util, original_unet, sdxl_original_unet, sdxl_train_util

    vars(original_unet).update(BLOCK_OUT_CHANNELS=WIDTHS, TIMESTEP_INPUT_DIM=32, TIME_EMBED_DIM=128)
    vars(sdxl_original_unet).update(MODEL_CHANNELS=32, TIME_EMBED_DIM=32, ADM_IN_CHANNELS=32 + 6 * 256)
    block = sdxl_original_unet.Transformer2DModel
    build = block.__init__
    block.__init__ = lambda self, **sizes: build(self, **sizes | dict(num_transformer_layers=1, cross_attention_dim=64))
    sdxl_train_util._load_target_model = sdxl
    if expand := getattr(model_util, "expand_unet_to_inpainting", None):  # whose zeros would hide the mask
        model_util.expand_unet_to_inpainting = lambda unet: (expand(unet), unet.conv_in.weight.data[:, 4:].fill_(0.1))


def shrink_musubi_tuner():
    from musubi_tuner.zimage import zimage_config

    sizes = dict(DIM=128, N_LAYERS=2, N_REFINER_LAYERS=1, N_HEADS=1, N_KV_HEADS=1, CAP_FEAT_DIM=32)
    vars(zimage_config).update({f"DEFAULT_TRANSFORMER_{name}": size for name, size in sizes.items()})


def write_sd_scripts(folder):
    (words := folder / "words").mkdir()
    (words / "vocab.json").write_text(json.dumps({word: number for number, word in enumerate(WORDS)}))
    (words / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = CLIPTokenizer.from_pretrained(words, model_max_length=77)
    for name in ("openai_clip-vit-large-patch14", "laion_CLIP-ViT-bigG-14-laion2B-39B-b160k"):
        tokenizer.save_pretrained(folder / "tokenizers" / name)
    unet = UNet2DConditionModel(sample_size=8, block_out_channels=WIDTHS, cross_attention_dim=32)
    parts = autoencoder(), text_encoder(CLIPTextModel, 2), tokenizer, unet
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    StableDiffusionPipeline(*parts, scheduler, None, None, requires_safety_checker=False).save_pretrained(folder / "sd")
    (images := folder / "images/2_noise").mkdir(parents=True)
    Image.fromarray(torch.randint(256, (128, 128, 3), dtype=torch.uint8).numpy()).save(images / "0.png")
    (folder / "prompts.txt").write_text("noise --w 64 --h 64 --s 2 --d 1\n")
    (folder / "leco.toml").write_text('[[prompts]]\ntarget = "noise"\nresolution = 64\n')


def write_musubi_tuner(folder):
    from musubi_tuner.zimage.zimage_model import create_model

    shapes = create_model("torch", False, None).state_dict()
    weights = {name: torch.randn(p.shape) * 0.05 + ("norm" in name) for name, p in shapes.items()}
    save_file(weights, folder / "zimage.safetensors")
    (cache := folder / "cache").mkdir()
    latents = torch.randn(16, 16, 16) + 3  # an offset is soon learnt, so Prodigy's d grows within a few steps
    save_file({"latents_1x16x16_float32": latents}, cache / "0_0128x0128_zi.safetensors")
    save_file({"varlen_llm_embed_float32": torch.randn(8, 32)}, cache / "0_zi_te.safetensors")
    dataset = dict(image_directory=str(cache), cache_directory=str(cache), resolution=[128, 128], num_repeats=2)
    (folder / "dataset.json").write_text(json.dumps({"general": {}, "datasets": [dataset]}))
