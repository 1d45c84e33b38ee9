"""A job that the tiny model of `kohya_models` soon overfits.

It learns to take all detail for noise, since its pictures are nearly flat. The held-out ones are not.
"""

import json
import random
import re

from PIL import Image
from safetensors.torch import load_file, save_file

CONTRASTS = {"train": [2, 2], "held": [256] * 4}
SILENCED = "bias|conv2|to_out"  # the VAE is linear without these
LAST_BLOCK = ",".join("0" * 24 + "8")


def write(folder):
    """Write the pictures, and return the config's keys. `folder` has the model, whose VAE is changed."""
    vae = folder / "sd/vae/diffusion_pytorch_model.safetensors"
    weights = {name: each * (not re.search(SILENCED, name)) for name, each in load_file(vae).items()}
    weights["encoder.conv_in.weight"] *= 1e-3  # far below the last norm's eps, so that it keeps the contrast
    weights["quant_conv.weight"][:4] *= 1.6e4
    save_file(weights, vae, {"format": "pt"})
    datasets = []
    for name, contrasts in CONTRASTS.items():
        (folder / name).mkdir()
        for number, contrast in enumerate(contrasts):
            dots = bytes(random.Random(number).choices(range(128 - contrast // 2, 128 + contrast // 2), k=8 * 8 * 3))
            Image.frombytes("RGB", (8, 8), dots).resize((64, 64)).save(folder / name / f"{number}.png")
        subset = dict(image_dir=str(folder / name), class_tokens="a", num_repeats=20)
        datasets.append(dict(validation_split=float(name == "held"), validation_seed=1, subsets=[subset]))
    (folder / "pictures.json").write_text(json.dumps({"datasets": datasets}))
    return dict(
        pretrained_model_name_or_path=str(folder / "sd"),
        tokenizer_cache_dir=str(folder / "tokenizers"),
        dataset_config=str(folder / "pictures.json"),
        resolution="64",
        train_batch_size=4,
        cache_latents=True,
        max_data_loader_n_workers=0,
        network_module="networks.lora",
        network_train_unet_only=True,
        network_args=[f"{kind}block_{what}={LAST_BLOCK}" for kind in ("", "conv_") for what in ("dims", "alphas")],
        optimizer_type="AdamW",
        learning_rate=1e-2,
        max_train_steps=100,
        seed=1,
        output_name="out",
    )
