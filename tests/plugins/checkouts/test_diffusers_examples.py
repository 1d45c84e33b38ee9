"""diffusers' real example scripts under `stepforge run`, with tiny models.

STEPFORGE_DIFFUSERS names a checkout, and STEPFORGE_DIFFUSERS_PYTHON a Python with the scripts' packages and stepforge.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from other_trainers import CPU, HERE, QUIET
from safetensors.torch import load_file

pytestmark = [pytest.mark.slow, pytest.mark.skipif("STEPFORGE_DIFFUSERS" not in os.environ, reason="needs a checkout")]
PYTHON = os.environ.get("STEPFORGE_DIFFUSERS_PYTHON", sys.executable)
USUAL = "--resolution 64 --train_batch_size 1 --max_train_steps 6 --checkpointing_steps 3 --seed 0 --learning_rate 1e-3"
DREAMBOOTH = "--instance_data_dir images --instance_prompt noise"
LORA, UNET = "pytorch_lora_weights.safetensors", "unet/diffusion_pytorch_model.safetensors"
SCRIPTS = {
    "dreambooth/train_dreambooth_lora.py": (f"{DREAMBOOTH} --train_text_encoder", LORA),
    "dreambooth/train_dreambooth.py": (DREAMBOOTH, UNET),
    "text_to_image/train_text_to_image.py": ("--train_data_dir captioned", UNET),
    "text_to_image/train_text_to_image_lora.py": ("--train_data_dir captioned", LORA),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One image, as the scripts do not resume their data's order."""
    folder = tmp_path_factory.mktemp("diffusers")
    subprocess.run([PYTHON, HERE.parent / "onetrainer/inside.py", "model", folder], check=True)
    for path in (folder / "images").iterdir():
        if path.name != "0.png":
            path.unlink()
    shutil.copytree(folder / "images", folder / "captioned")
    (folder / "captioned/metadata.jsonl").write_text('{"file_name": "0.png", "text": "noise"}\n')
    return folder


def train(folder, output, script, ours, more=""):
    """The final weights, and the log. `ours` is None for a run without stepforge."""
    path = Path(os.environ["STEPFORGE_DIFFUSERS"], "examples", script)
    start = [] if ours is None else ["-m", "stepforge", "run", *ours.split()]
    words = f"--pretrained_model_name_or_path model {USUAL} {SCRIPTS[script][0]} {more}".split()
    variables = {**os.environ, **QUIET, **CPU, "HF_HOME": str(folder / "hub")}
    done = subprocess.run(
        [PYTHON, *start, path, *words, "--output_dir", output],
        cwd=folder,
        env=variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return load_file(output / SCRIPTS[script][1]), done.stderr


def saved_states(output, key):
    state = torch.load(output / "checkpoint-6/optimizer.bin", weights_only=True)["state"]
    return [each[key] for each in state.values()]


def fingerprints(tensors):
    return {tensor.numpy().tobytes() for tensor in tensors}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_saves_the_average_and_resumes_exactly(folder, tmp_path, script):
    final, log = train(folder, tmp_path / "whole", script, "ema_decay=0.8")
    assert log.count("torch's AdamW runs on stepforge's core") == 1 and "nothing used" not in log
    assert fingerprints(saved_states(tmp_path / "whole", "weight_average")) <= fingerprints(final.values())
    stock, _ = train(folder, tmp_path / "stock", script, None)
    ours, theirs = saved_states(tmp_path / "whole", "exp_avg"), saved_states(tmp_path / "stock", "exp_avg")
    ours, theirs = (torch.cat([each.flatten() for each in side]) for side in (ours, theirs))
    assert (ours - theirs).norm() < 1e-2 * theirs.norm()
    assert any(not torch.equal(final[key], stock[key]) for key in stock)
    shutil.copytree(tmp_path / "whole/checkpoint-3", tmp_path / "resumed/checkpoint-3")
    resumed, _ = train(folder, tmp_path / "resumed", script, "ema_decay=0.8", "--resume_from_checkpoint latest")
    torch.testing.assert_close(resumed, final, rtol=0, atol=0)


def test_a_scripts_own_ema_is_what_it_saves(folder, tmp_path):
    script = "text_to_image/train_text_to_image.py"
    final, log = train(folder, tmp_path, script, "--preset lora-schedule-free warmup_steps=0", "--use_ema")
    assert "has changed weights since" in log
    torch.testing.assert_close(
        final, load_file(tmp_path / "checkpoint-6" / UNET.replace("unet", "unet_ema")), rtol=0, atol=0
    )


def test_the_8_bit_switch_is_taken_over_and_validation_changes_nothing(folder, tmp_path):
    script, ours = "dreambooth/train_dreambooth_lora.py", "ema_decay=0.8"
    looks = "--validation_prompt noise --num_validation_images 1 --validation_epochs 5"
    final, log = train(folder, tmp_path / "looking", script, ours, f"--use_8bit_adam {looks}")
    assert "bitsandbytes' AdamW8bit runs on stepforge's core" in log
    torch.testing.assert_close(
        final, train(folder, tmp_path / "plain", script, ours, "--use_8bit_adam")[0], rtol=0, atol=0
    )
