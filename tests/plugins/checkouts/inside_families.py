"""Gives a tiny model of each family to a trainer's own code for loading, quantising and adapting.

It runs in the trainer's environment: `inside_families.py TRAINER FOLDER`. FOLDER/jobs.json lists the jobs.
Each model is saved where its job names it, and FOLDER/bytes.json gets what the trainer then holds and trains.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from other_watch import weights_in
from safetensors.torch import save_file

HEADS = dict(num_attention_heads=2, attention_head_dim=128, num_layers=3)
FLUX = HEADS | dict(num_single_layers=8, joint_attention_dim=128)
BFL = dict(in_channels=64, context_in_dim=128, hidden_size=256, num_heads=2, depth=2, depth_single_blocks=2)
# Each of diffusers' classes, of which SimpleTuner has copies, with the arguments that make it tiny.
TINY = {
    "flux": ("FluxTransformer2DModel", FLUX),
    "flux2": ("Flux2Transformer2DModel", FLUX),
    "chroma": ("ChromaTransformer2DModel", FLUX | dict(approximator_hidden_dim=128)),
    "qwen_image": ("QwenImageTransformer2DModel", HEADS | dict(joint_attention_dim=128)),
    "z_image": ("ZImageTransformer2DModel", dict(dim=384, n_layers=2, n_heads=3, n_kv_heads=3, cap_feat_dim=128)),
    "wan": ("WanTransformer3DModel", HEADS | dict(text_dim=128, ffn_dim=512)),
    "hunyuanvideo": ("HunyuanVideo15Transformer3DModel", HEADS | dict(text_embed_dim=128)),
    "sd3": (
        "SD3Transformer2DModel",
        HEADS | dict(caption_projection_dim=256, joint_attention_dim=128, pos_embed_max_size=4),
    ),
    "lumina2": (
        "Lumina2Transformer2DModel",
        dict(hidden_size=384, num_layers=2, num_attention_heads=4, num_kv_heads=2),
    ),
}


def tiny(family, path, library=None):
    name, arguments = TINY[family]
    model = (library or getattr(import_module("diffusers"), name))(**arguments).to(torch.bfloat16)
    model.save_pretrained(Path(path, "transformer"))
    return model


def tiny_sdxl(path):
    from diffusers import UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

    clip = CLIPTextConfig(hidden_size=32, intermediate_size=64, num_hidden_layers=2)
    unet = UNet2DConditionModel(block_out_channels=(32,) * 4, cross_attention_dim=32, use_linear_projection=True)
    parts = dict(unet=unet, text_encoder=CLIPTextModel(clip), text_encoder_2=CLIPTextModelWithProjection(clip))
    for name, model in parts.items():
        model.to(torch.bfloat16).save_pretrained(path / name)
    return parts


def in_one_file(model, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file(model.to(torch.bfloat16).state_dict(), path)
    return model


def ai_toolkit(family, job):
    from optimum.quanto import freeze
    from toolkit.config_modules import ModelConfig, NetworkConfig
    from toolkit.lora_special import LoRASpecialNetwork
    from toolkit.util.get_model import get_model_class
    from toolkit.util.quantize import get_qtype, quantize, quantize_model

    (process,) = job["config"]["process"]
    config, network = ModelConfig(**process["model"]), NetworkConfig(**process["network"])
    base = get_model_class(config)("cpu", config, dtype="bf16")
    if family in ("flux2", "chroma"):
        own = import_module(f"extensions_built_in.diffusion_models.{family}.src.model")
        usual = own.Klein4BParams() if family == "flux2" else own.chroma_params
        vars(usual).update(BFL, approximator_hidden_size=128)
        model = in_one_file(getattr(own, family.title())(usual), config.name_or_path)
    else:
        model = tiny(family, config.name_or_path)
    if config.quantize and base.get_transformer_block_names():
        quantize_model(base, model)
    elif config.quantize:
        quantize(model, weights=get_qtype(config.qtype), **config.quantize_kwargs)
        freeze(model)
    more = {flag: getattr(config, flag) for flag in ("is_v3", "is_flux", "is_lumina2")} | network.network_kwargs
    more |= {"target_lin_modules": base.target_lora_modules} if hasattr(base, "target_lora_modules") else {}
    more |= dict(network_config=network, network_type=network.type, transformer_only=network.transformer_only)
    more |= dict(base_model=base, is_transformer=base.is_transformer, train_text_encoder=False)
    built = LoRASpecialNetwork(None, model, lora_dim=network.linear, alpha=network.linear_alpha, **more)
    trained = [param.float() for each in built.unet_loras for param in each.parameters()]
    return weights_in(model), trained, built.unet_loras[0].scale


def simpletuner(family, job):
    from simpletuner.helpers.configuration.cli_utils import mapping_to_cli_args
    from simpletuner.helpers.configuration.cmd_args import parse_cmdline_args
    from simpletuner.helpers.models.registry import ModelRegistry
    from simpletuner.helpers.training.quantisation import quantise_model
    from simpletuner.helpers.training.state_tracker import StateTracker
    from simpletuner.helpers.training.trainer import Trainer

    StateTracker.set_args(config := parse_cmdline_args(mapping_to_cli_args(job), exit_on_error=True))
    cls = ModelRegistry.get(family)
    base = object.__new__(cls.get_real_class() if hasattr(cls, "get_real_class") else cls)
    vars(base).update(config=config, accelerator=MagicMock(), controlnet=None)
    vars(base).update(_data_has_audio=False, _data_has_images=True, _data_has_video=False)
    base.model = tiny(family, config.pretrained_model_name_or_path, base.MODEL_CLASS).requires_grad_(False)
    quantise_model(model=base.model, args=config)
    frozen, trainer = weights_in(base.model), MagicMock(config=config, model=base)
    with patch.object(base, "unwrap_model", lambda model=None, **_: model or base.model):
        Trainer.init_trainable_peft_adapter(trainer)
        trained = [*Trainer._get_trainable_parameters(trainer)]
    scale = next((each.scaling["default"] for each in base.model.modules() if hasattr(each, "lora_A")), None)
    return frozen, [each.to(config.weight_dtype) if scale is None else each for each in trained], scale


def diffusion_pipe(family, job):
    from utils.common import DTYPE_MAP

    keys = {key: DTYPE_MAP.get(value, value) for key, value in job["model"].items()}
    module = import_module("models.wan.wan" if family == "wan" else f"models.{family}")
    cls = getattr(module, family.title().replace("_", "").replace("Sdxl", "SDXL") + "Pipeline")
    pipeline = object.__new__(cls)
    vars(pipeline).update(model_config=keys, config=job, diffusers_pipeline=SimpleNamespace())
    if family == "wan":
        pipeline.json_config = dict(dim=256, ffn_dim=512, num_heads=2, num_layers=3)
        pipeline.transformer_path = Path(keys["ckpt_path"])
        in_one_file(module.WanModel(**pipeline.json_config), pipeline.transformer_path / "model.safetensors")
    elif family == "sdxl":
        vars(pipeline.diffusers_pipeline).update(tiny_sdxl(Path(keys["checkpoint_path"])))
    else:
        model = tiny(family, keys["diffusers_path"])
        os.chdir(keys["diffusers_path"])
        model.save_config("configs/qwen_image/transformer")
    if family == "flux":
        with patch(
            "diffusers.FluxPipeline.from_pretrained",
            lambda _, transformer, **__: SimpleNamespace(transformer=transformer),
        ):
            pipeline.__init__(job | {"model": keys})
    pipeline.load_diffusion_model()
    parts = [pipeline.transformer] if family == "wan" else [*vars(pipeline.diffusers_pipeline).values()]
    frozen, usual = sum(map(weights_in, parts)), dict(dropout=0.0, rank_dropout=0.0, decompose_factor=-1)
    pipeline.configure_adapter(usual | job["adapter"] | dict(alpha=job["adapter"]["rank"], dtype=keys["dtype"]))
    return frozen, [param for part in parts for param in part.parameters() if param.requires_grad], 1.0


if __name__ == "__main__":
    name, folder = sys.argv[1].replace("-", "_"), Path(sys.argv[2])
    if name == "ai_toolkit":
        sys.modules[import_module("inside_ai_toolkit").NEEDS_A_CARD] = MagicMock()
    elif name == "diffusion_pipe":
        absent = "comfy comfy.sd comfy.sd1_clip comfy.utils comfy_api comfy_api.latest utils.offloading easydict"
        sys.modules.update({each: MagicMock() for each in absent.split()})
        torch.cuda.current_device = lambda: 0
        import_module("utils.common").is_main_process = lambda: False
    found = []
    for family, job in json.loads((folder / "jobs.json").read_text()):
        frozen, trained, scale = globals()[name](family, job)
        found.append(dict(frozen=frozen, tensors=len(trained), trained=sum(p.nbytes for p in trained), scale=scale))
    (folder / "bytes.json").write_text(json.dumps(found))
