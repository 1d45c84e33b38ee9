"""keep_best in the real OneTrainer, on the CPU. See test_checkout.py for the variables."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from real_onetrainer import ON_A_CPU
from stepforge.diagnostics.length import difference, judge_length
from stepforge.diagnostics.scores import OUT_OF_PATIENCE, Scores
from support import assert_same

CHECKOUT = os.environ.get("STEPFORGE_ONETRAINER")
PYTHON = os.environ.get("STEPFORGE_ONETRAINER_PYTHON", sys.executable)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHECKOUT, reason="STEPFORGE_ONETRAINER names no checkout")]
KEEP = dict(keep_best=True, keep_best_every=2)


def inside(action, folder):
    command = [PYTHON, "-B", Path(__file__).with_name("inside_best.py"), action, folder]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0 and "keep_best failed" not in done.stderr, done.stdout[-3000:] + done.stderr[-4000:]
    return done.stderr


def job(folder, name, steps, optimizer, **keys):
    """Two training images make one batch, so their repeats are the steps of an epoch."""
    concepts = [
        dict(path=str(folder / "train"), balancing=steps),
        dict(path=str(folder / "held-out"), type="VALIDATION"),
    ]
    return {
        "__version": 11,
        **ON_A_CPU,
        **dict(training_method="LORA", lora_rank=8, lora_alpha=8, layer_filter="conv_in,conv_out,conv1,conv2"),
        **dict(
            base_model_name=str(folder / "model"), workspace_dir=str(folder / name), cache_dir=str(folder / "cache")
        ),
        **dict(output_model_destination=str(folder / name / "out.safetensors"), output_model_format="KOHYA_LORA"),
        **dict(epochs=1, batch_size=2, learning_rate=0.02, learning_rate_warmup_steps=0, optimizer=optimizer),
        **dict(clear_cache_before_training=False, continue_last_backup=True, backup_before_save=True),
        **dict(text_encoder={"train": False}, unet={"gradient_checkpointing": False}),
        "concepts": [{"__version": 2, "seed": 1, **each} for each in concepts],
        **keys,
    }


def train(folder, runs):
    (folder / "runs.json").write_text(json.dumps(runs))
    return inside("runs", folder), json.loads((folder / "logs.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    inside("images", folder := tmp_path_factory.mktemp("best"))
    return folder


def test_an_overfitted_run_leaves_a_best_lora_that_loads_and_beats_the_last(folder):
    block = dict(optimizer="ADAMW", keep_best=True, keep_best_every=20)
    runs = [job(folder, "patient", 600, block | {"patience": 2}), job(folder, "long", 200, block)]
    for name in ("out-best", "out"):  # a step that changes nothing, after which OneTrainer validates by itself
        loaded = dict(lora_model_name=str(folder / f"long/{name}.safetensors"), validation=True, learning_rate=1e-30)
        runs.append(job(folder, name, 1, block, **loaded))
    _, logs = train(folder, [{"job": each} for each in runs])
    patient, long, best, last = (
        Scores.read(folder / name / "out-best.scores.json") for name in ("patient", "long", "out-best", "out")
    )
    assert patient.ended == OUT_OF_PATIENCE and (folder / "patient/out.safetensors").is_file()
    assert len(logs[0]["loss/train_step"]) == patient.steps == patient.best.step + 40
    assert (long.steps, judge_length(long).kind) == (200, "long")
    assert (best.scores[0].losses, last.scores[0].losses) == (long.best.losses, long.last.losses)
    lead = difference(long.best, long.last)
    assert lead.share < -lead.noise
    own_best, own_last = (log["loss/validation_step/held-out"][0] for log in logs[2:])
    assert own_best < own_last


SETUPS = {
    "dropout": (
        dict(optimizer="YOGI"),
        dict(dropout_probability=0.2, gradient_accumulation_steps=2, ema="CPU", ema_update_step_interval=1)
        | dict(validation=True, text_encoder={"train": True}, layer_filter="conv_out,to_v", latent_caching=False),
    ),
    "schedule-free": (dict(optimizer="SCHEDULE_FREE_ADAMW"), {}),
    "fine-tune": (
        dict(optimizer="SCHEDULE_FREE_ADAMW", use_stepforge="on", stepforge_compile=False, fused_back_pass=True),
        dict(training_method="FINE_TUNE", output_model_format="DIFFUSERS", learning_rate=1e-3),
    ),
}


def test_it_changes_no_bit_of_a_run_and_is_resumed_with_it(folder):
    runs = [
        {"job": job(folder, f"{name}-{is_on}", 8, block | (KEEP if is_on else {}), **keys), "stop_at": stop_at}
        for name, (block, keys) in SETUPS.items()
        for is_on in (False, True)
        for stop_at in (4, None)
    ]
    said, _ = train(folder, runs)
    assert said.count("The best so far is step") == len(SETUPS) and "has no average" not in said
    for name, (_, keys) in SETUPS.items():
        plain, kept = (folder / f"{name}-{is_on}" for is_on in (False, True))
        files = sorted(plain.glob("out.safetensors/unet/*.safetensors")) or [plain / "out.safetensors"]
        assert_same(load_file(kept / files[0].relative_to(plain)), load_file(files[0]), name)
        scores = Scores.read(next(kept.glob("*-best.scores.json")))
        steps = 8 // keys.get("gradient_accumulation_steps", 1)
        assert [each.step for each in scores.scores] == list(range(0, steps + 1, 2)) and scores.planned == steps
        assert (kept / scores.model).exists() and all(each.training for each in scores.scores[1:])
