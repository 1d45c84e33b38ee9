"""Our bytes against those that the real sd-scripts and musubi-tuner hold, on tiny models."""

import json
import os
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from stepforge.preflight.draft import Draft
from stepforge.sizing.cards import Card
from stepforge.trainer_files.documents import read_document

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="the launcher forks")]
WATCH = Path(__file__).with_name("kohya_watch.py")

IMAGES = "--train_data_dir images --resolution 128 --tokenizer_cache_dir tokenizers --pretrained_model_name_or_path"
MODELS = {
    "sdxl": f"{IMAGES} sdxl",
    "flux": f"{IMAGES} flux.safetensors --clip_l clip_l.safetensors --t5xxl t5xxl.safetensors --ae ae.safetensors"
    " --t5xxl_max_token_length 8",
    "zimage": "--dit zimage.safetensors --dataset_config dataset.json --sdpa --timestep_sampling shift",
}
BF16, CACHED = "--mixed_precision bf16", "--cache_latents --cache_text_encoder_outputs"
FULL = f"{BF16} --full_bf16"
LORA, FLUX_LORA, Z_LORA = (f"--network_module networks.lora{end} --network_dim 8" for end in ("", "_flux", "_zimage"))
LYCORIS = "--network_module lycoris.kohya --network_dim 2 --network_args"
EIGHT_BIT = "--optimizer_type AdamW8bit"
ADAFACTOR = "--optimizer_type Adafactor --optimizer_args relative_step=False scale_parameter=False"
TOKENS = "--token_string zq --init_word a --num_vectors_per_token 3"
JOBS = [
    f"train_network {LORA}",
    f"train_network {LORA} {FULL} --cache_latents --network_train_unet_only --network_args conv_dim=4",
    f"train_network {LORA} {BF16} --fp8_base --no_half_vae {ADAFACTOR}",
    f"sdxl_train_network {LYCORIS} algo=lokr factor=4 dora_wd=True train_norm=True",
    f"sdxl_train_network {LYCORIS} algo=loha conv_dim=4 use_tucker=True",
    "train_network --network_module networks.oft --network_dim 4",
    f"train_db {EIGHT_BIT} --cache_latents",
    f"train_db {FULL} --stop_text_encoder_training -1",
    f"train_textual_inversion {TOKENS} --cache_latents {BF16}",
    f"sdxl_train {BF16} {CACHED} {EIGHT_BIT}",
    f"sdxl_train {FULL} --train_text_encoder",
    f"sdxl_train {FULL} {CACHED} {ADAFACTOR} --fused_backward_pass",
    f"sdxl_train_network {LORA} {BF16} {CACHED} --network_train_unet_only",
    f"sdxl_train_network {LYCORIS} algo=locon preset=attn-mlp {BF16} --fp8_base",
    f"sdxl_train_textual_inversion {TOKENS}",
    f"flux_train_network {FLUX_LORA} {BF16} {CACHED}",
    f"flux_train_network {FLUX_LORA} {BF16} --fp8_base --network_args train_t5xxl=True single_dim=2",
    f"flux_train {BF16} {CACHED} {ADAFACTOR}",
    f"flux_train {FULL} --blockwise_fused_optimizers",
    f"zimage_train_network {Z_LORA} {BF16}",
    f"zimage_train_network {Z_LORA} {BF16} --fp8_base --fp8_scaled",
    f"zimage_train {FULL} {ADAFACTOR} --fused_backward_pass",
]


# The jobs of v0.11, each with a file that an older checkout lacks.
NEWER_JOBS = [
    ("networks/loha.py", "sdxl_train_network --network_module networks.loha --network_args conv_dim=4 use_tucker=True"),
    ("networks/lokr.py", "sdxl_train_network --network_module networks.lokr --network_dim 2 --network_args conv_dim=1"),
    ("train_leco.py", f"train_leco --max_denoising_steps 2 {FULL}"),
    ("train_leco.py", f"sdxl_train_leco --max_denoising_steps 2 {LORA} {EIGHT_BIT}"),
    ("library/mask_generator.py", f"train_network {LORA} --train_inpainting"),
]


@pytest.fixture(scope="module")
def trainers(tmp_path_factory):
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).syspath_prepend(WATCH.parents[1] / "plugins" / "checkouts")
        from test_kohya_checkouts import launched

        @cache
        def trainer(name):
            found = stack.enter_context(launched(name, tmp_path_factory.mktemp(name)))
            if name == "sd-scripts":
                found.run(WATCH, "- models", attach=None)
            return found

        yield trainer


def prepared(trainers, job):
    """The job's trainer, its script, and the draft of its command."""
    script, flags = job.split(" ", 1)
    trainer = trainers("musubi-tuner" if script.startswith("zimage") else "sd-scripts")
    model = MODELS.get(script.partition("_")[0], f"{IMAGES} sd")
    if "leco" in script:
        model = model.replace("--train_data_dir images --resolution 128", "--prompts_file leco.toml")
    flags += " --optimizer_type AdamW" * ("optimizer_type" not in flags)
    flags += " --learning_rate 1e-4 --max_data_loader_n_workers 0 --output_dir out --output_name out"
    (path := trainer.folder / "train.sh").write_text(f"python {script}.py {model} {flags}\n")
    return trainer, script, Draft(read_document(path))


def measured(trainer, script, draft, attach=None):
    flags = " ".join(word for flag, values in draft.document.data.items() for word in (flag, *values))
    run = trainer.run(WATCH, f"{{out}}/bytes.json {script}.py {flags}", attach=attach)
    return json.loads((run.folder / "bytes.json").read_text())


@pytest.mark.parametrize(("needs", "job"), [*((None, job) for job in JOBS), *NEWER_JOBS])
def test_bytes_are_those_of_the_real_trainer(trainers, needs, job):
    trainer, script, draft = prepared(trainers, job)
    if needs:
        trainer.require(needs)
    real = measured(trainer, script, draft)
    assert {key: getattr(draft.memory.footprint, key) for key in real} == pytest.approx(real, rel=0.02)


def test_fused_groups_hold_a_little_more_than_the_largest_group(trainers):
    """The backward pass begins the next group before it has finished one, by a few tensors."""
    trainer, script, draft = prepared(trainers, f"sdxl_train {CACHED} --fused_optimizer_groups 10")
    real, ours = measured(trainer, script, draft), draft.memory.footprint
    assert 0.9 * real["gradients"] < ours.gradients <= real["gradients"]
    assert ours.on_card == pytest.approx(sum(real.values()), rel=0.02)


@pytest.mark.parametrize(
    ("job", "keys"),
    [
        (f"flux_train_network {FLUX_LORA}", "--cache_text_encoder_outputs --fp8_base --blocks_to_swap"),
        (f"flux_train {BF16}", "--fused_backward_pass --blocks_to_swap"),
        (f"sdxl_train {BF16} {EIGHT_BIT}", "--fused_backward_pass --full_bf16"),
        (f"zimage_train_network {Z_LORA} {BF16}", "--fp8_base"),
    ],
)
def test_the_real_trainer_takes_all_savings_at_once(trainers, job, keys):
    trainer, script, draft = prepared(trainers, job)
    cured = draft.fitted(Card(0, 0))[0]
    assert cured.document.data.keys() >= {*keys.split()}
    assert measured(trainer, script, cured, attach="")["state"] > 0
