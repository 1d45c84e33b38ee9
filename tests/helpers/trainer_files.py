"""A small config in each trainer's form, and what that trainer's own code would run for it."""

import json
from typing import NamedTuple

from stepforge import load_preset
from stepforge.trainer_files.onetrainer.keys import BLANKS
from support import quietly


class Sample(NamedTuple):
    trainer: str
    optimizer: str
    settings: dict
    text: str


def sample(name, folder):
    (path := folder / name).write_text(SAMPLES[name].text, encoding="utf-8", newline="")
    return path


_WHOLE = {"__version": 0, **BLANKS, "optimizer": "PRODIGY_ADV", "beta1": 0.8, "d_coef": 2.0}

SAMPLES = {
    "onetrainer-short.json": Sample(
        "OneTrainer",
        "ADAMW",
        dict(learning_rate=3e-6, weight_decay=0.01, stochastic_rounding=False),
        '{\n\t"base_model_name": "keep-me",\n\t"model_type": "PIXART_SIGMA",\n\t"training_method": "LORA"\n}',
    ),
    "onetrainer-whole.json": Sample(
        "OneTrainer",
        "PRODIGY_ADV",
        dict(learning_rate=1.0, beta1=0.8, d_coef=2, slice_p=1),
        json.dumps(
            {
                "__version": 10,
                "base_model_name": "keep-me",
                "learning_rate": 0.5,
                "learning_rate_scaler": "BATCH",
                "batch_size": 4,
                "optimizer": _WHOLE,
                "optimizer_defaults": {"PRODIGY_ADV": _WHOLE},
                "text_encoder": {"train": True, "learning_rate": 0.5},
            },
            indent=4,
        ),
    ),
    "onetrainer-flat.json": Sample(
        "OneTrainer",
        "LION",
        dict(learning_rate=2e-5, beta2=0.9),
        '{\n"base_model_name": "keep-me", "optimizer": "LION", "optimizer_beta2": 0.9,\n"learning_rate": 1e-6,\n'
        '"unet_learning_rate": 2e-5\n}',
    ),
    "sd-scripts.toml": Sample(
        "sd-scripts",
        "ADAFACTOR",
        dict(learning_rate=1e-4, relative_step=False, scale_parameter=True, fused_back_pass=True),
        """# keep-me
[optimizer_arguments]
optimizer_type = "AdaFactor"  # the usual
learning_rate = 5e-4
unet_lr = 1e-4
text_encoder_lr = [5e-5, 2e-5]
optimizer_args = [
  "relative_step=False",  # or the rate is not used
  "weight_decay=1e-3",
]
fused_backward_pass = true

[network_arguments]
network_dim = 8
""",
    ),
    "musubi.toml": Sample(
        "musubi-tuner",
        "ADAMW_8BIT",
        dict(learning_rate=2e-6, weight_decay=0.01, eps=1e-8),
        "dit = 'keep-me'\r\nnetwork_module = 'networks.lora_wan'\r\noptimizer_type = 'adamw8bit'\r\nunet_lr = 1e-4\r\n",
    ),
    "gui.json": Sample(
        "kohya's GUI",
        "PRODIGY",
        dict(learning_rate=1.0, d_coef=0.5, beta2=0.98, weight_decay=0, slice_p=1),
        json.dumps(
            {
                "LoRA_type": "Standard",
                "additional_parameters": '--log_prefix=keep-me --optimizer_args "d_coef=0.5" "betas=0.9,0.98"',
                "learning_rate": 1,
                "optimizer": "Prodigy",
                "optimizer_args": "weight_decay=0.4",
                "text_encoder_lr": 1,
                "unet_lr": 1,
            },
            indent=2,
        ),
    ),
    "easy.toml": Sample(
        "Easy Training Scripts",
        "CAME",
        dict(learning_rate=7e-5, weight_decay=0.04, beta3=0.9995),
        """[[subsets]]
image_dir = "keep-me"

[optimizer_args.args]
optimizer_type = "Came"
lr_scheduler = "cosine"
learning_rate = 7e-5

[saving_args.args]
output_name = "test"

[optimizer_args.args.optimizer_args]
weight_decay = 0.04
betas = "0.9,0.999,0.9995"
""",
    ),
    "run.sh": Sample(
        "sd-scripts",
        "LION",
        dict(learning_rate=3e-5, beta1=0.95, beta2=0.98),
        """#!/bin/bash
OUT=keep-me  # --learning_rate 1
accelerate launch --config_file gpus.yaml sd-scripts/flux_train_network.py \\
  --output_dir "$OUT" --training_comment 'it; is | fine' \\
  --optimizer_type=Lion --learning_rate 1e-5 --unet_lr=3e-5 \\
  --optimizer_args "betas=(0.95, 0.98)" \\
  --network_train_unet_only 2>&1 | tee log
""",
    ),
    "run.bat": Sample(
        "musubi-tuner",
        "ADAMW",
        dict(learning_rate=2e-4, weight_decay=0.1),
        "@echo off\r\nrem don't: python wan_train_network.py --learning_rate 1\r\n"
        'venv\\Scripts\\python.exe wan_train_network.py --dit "C:\\keep-me\\" --output_dir %OUT%\\bob\'s ^\r\n'
        "  --optimizer_type adamw --optimizer_args weight_decay=0.1 ^\r\n  --learning_rate 2e-4\r\npause\r\n",
    ),
    "run.ps1": Sample(
        "sd-scripts",
        "ADAMW_8BIT",
        dict(learning_rate=1e-6),
        '$data = "D:\\keep-me"\naccelerate launch train_db.py `\n    --train_data_dir=$data `\n'
        "    --learning_rate='1e-6' `\n    --use_8bit_adam\n",
    ),
    "ai-toolkit.yaml": Sample(
        "ai-toolkit",
        "ADAMW",
        dict(learning_rate=2e-4, eps=1e-6, weight_decay=0.01, ema_decay=0.999),
        """---
job: extension
config:
  name: "${keep-me"
  process:
    - type: 'sd_trainer'
      train:
        optimizer: "adamw"  # or prodigy
        lr: 2e-4
        unet_lr: 1e-5
        ema_config:
          use_ema: true  # smooths

      # the model
      model:
        name_or_path: base
""",
    ),
    "simpletuner.json": Sample(
        "SimpleTuner",
        "LION",
        dict(learning_rate=1e-4, beta1=0.8, beta2=0.9, weight_decay=0.001, kahan_sum=True),
        """{
  "--model_family": "keep-me",
  "--optimizer": "optimi-lion",
  "--learning_rate": "1e-4",
  "--optimizer_config": "weight_decay=1e-3",
  "--optimizer_beta1": 0.8,
  "--optimizer_beta2": 0.9
}
""",
    ),
    "simpletuner-exported.json": Sample(
        "SimpleTuner",
        "LION",
        dict(learning_rate=2e-5, weight_decay=0.05),
        """{
  "_metadata": {"name": "keep-me", "tags": []},
  "config": {
    "--optimizer": "optimi-lion",
    "--learning_rate": 2e-5,
    "--optimizer_config": "weight_decay=0.05"
  }
}
""",
    ),
    "diffusion-pipe.toml": Sample(
        "diffusion-pipe",
        "ADAMW",
        dict(learning_rate=4e-5, beta2=0.99, eps=1e-6, weight_decay=0.01, kahan_sum=True),
        """output_dir = 'keep-me'

[model]
type = 'sdxl'
unet_lr = 4e-5
text_encoder_1_lr = 2e-5

[optimizer]
type = 'adamw_optimi'
lr = 1e-5

# [optimizer]
# type = 'automagic'

[monitoring]
enable_wandb = false
""",
    ),
}


def kohya(name, arguments="", **keys):
    return {"optimizer_type": name, "optimizer_args": arguments, **keys}


def gui(**keys):
    return {"LoRA_type": "Standard", "optimizer": "AdamW", "learning_rate": 5e-4, **keys}


def onetrainer(model="STABLE_DIFFUSION_15", **keys):
    return {"model_type": model, "training_method": "LORA", "learning_rate": 1e-4, **keys}


def toolkit(process=(), **train):
    return {"job": "extension", "config": {"process": [{"network": {"type": "lora"}, **dict(process), "train": train}]}}


def simple(name, **keys):
    return {"model_family": "flux", "optimizer": name, **keys}


def pipe(name, lines="lr = 1e-4", top=""):
    return f"{top}\n[optimizer]\ntype = '{name}'\n{lines}\n"


def easy(lines, more=""):
    return f"[optimizer_args.args]\n{lines}\n{more}"


def written(content, folder):
    (path := folder / "config").write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def settings_in(path):
    return quietly(load_preset, path).settings()


def saved_as(name, encoding, newline, folder):
    text = SAMPLES[name].text.replace("\r\n", "\n").replace("\n", newline).replace("keep-me", "keep-mé")
    (path := folder / name).write_bytes(text.encode(encoding))
    return path, text


def filled(name, **values):
    """As OneTrainer saves it."""
    return {
        "__version": 10,
        "learning_rate": 1e-4,
        "optimizer": {"__version": 0, **BLANKS, "optimizer": name, **values},
    }
