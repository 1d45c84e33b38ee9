"""OneTrainer's jobs against the real OneTrainer, in the checkout that STEPFORGE_ONETRAINER names."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from real_onetrainer import ON_A_CPU
from stepforge.cli import main
from stepforge.errors import ConfigError
from stepforge.jobs.job import Lookup, Source
from stepforge.jobs.layouts import as_diffusers, is_foreign
from stepforge.jobs.sources import read_header
from stepforge.preflight import check
from stepforge.preflight.draft import Draft
from stepforge.trainer_files.documents import read_document

CHECKOUT = os.environ.get("STEPFORGE_ONETRAINER")
PYTHON = os.environ.get("STEPFORGE_ONETRAINER_PYTHON", sys.executable)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHECKOUT, reason="STEPFORGE_ONETRAINER names no checkout")]
SIZED_PRESETS = sorted(Path(CHECKOUT).glob("training_presets/*/*GB.json")) if CHECKOUT else []

BF16, FROZEN = {"weight_dtype": "BFLOAT_16"}, {"train": False}
TUNE = dict(training_method="FINE_TUNE", output_model_format="DIFFUSERS")
HALF = dict(train_dtype="BFLOAT_16", unet=BF16, text_encoder=BF16)
ADAFACTOR = dict(optimizer="ADAFACTOR", relative_step=False, scale_parameter=False)
FLUX = dict(model_type="FLUX_DEV_1", base_model_name="flux", train_dtype="BFLOAT_16")
Z_IMAGE = dict(model_type="Z_IMAGE", base_model_name="z_image", train_dtype="BFLOAT_16")
EXPLICIT = dict(slice_p=11, factored=True, factored_fp32=True)  # its window and its command line differ without these
TOKENS = [{"token_count": 40, "placeholder": "a"}, {"token_count": 30, "placeholder": "b"}]
JOBS = {
    "lora": {},
    "lora_cached": dict(text_encoder=FROZEN, layer_filter="attentions,conv1", lora_rank=8, ema="GPU"),
    "lora_uncached": dict(text_encoder=FROZEN, latent_caching=False, layer_filter=r"attn\d", layer_filter_regex=True),
    "lora_bf16": HALF | dict(lora_weight_dtype="BFLOAT_16", ema="GPU"),
    "lora_fp8": HALF | dict(unet={"weight_dtype": "FLOAT_8"}, optimizer=ADAFACTOR),
    "dora": dict(lora_decompose=True, lora_rank=4),
    "dora_on_outputs": dict(lora_decompose=True, lora_decompose_output_axis=True, lora_rank=4),
    "loha": dict(peft_type="LOHA"),
    "lokr": dict(peft_type="LOKR", lokr_dim=2, lokr_use_tucker=True, lokr_weight_decompose=True),
    "lokr_whole": dict(peft_type="LOKR", lokr_dim=1, lokr_full_matrix=True, lokr_decompose_both=True),
    "oft": dict(peft_type="OFT_2", oft_block_size=14),
    "oft_shared": dict(peft_type="OFT_2", oft_block_share=True),
    "tune": TUNE | dict(ema="GPU"),
    "tune_bf16": TUNE | HALF | dict(text_encoder=FROZEN),
    "tune_filtered": TUNE | HALF | dict(layer_filter="attn1,norm", optimizer=ADAFACTOR),
    "embedding": dict(training_method="EMBEDDING", embedding={"token_count": 20}, output_model_format="SAFETENSORS"),
    "more_embeddings": FLUX | dict(text_encoder=BF16 | FROZEN, text_encoder_2=BF16, additional_embeddings=TOKENS),
    "vae": dict(training_method="FINE_TUNE_VAE", output_model_format="DIFFUSERS"),
    "flux_encoders": FLUX | dict(transformer=BF16, text_encoder_2={"weight_dtype": "FLOAT_8"}),
    "flux_fused": FLUX | dict(output_model_format="COMFY_LORA", text_encoder_2=FROZEN),
    "flux_embedding": FLUX | dict(training_method="EMBEDDING", text_encoder={"train_embedding": False}),
    "flux_nf4": FLUX | dict(transformer={"weight_dtype": "NFLOAT_4"}, text_encoder_2=FROZEN),
    "z_w8a8": Z_IMAGE | dict(transformer={"weight_dtype": "INT_W8A8"}, quantization={"layer_filter": "layers"}),
    "z_svd": Z_IMAGE | dict(transformer={"weight_dtype": "FLOAT_W8A8"}, quantization={"svd_dtype": "BFLOAT_16"}),
    "z_uncached": Z_IMAGE | dict(latent_caching=False, text_encoder={"weight_dtype": "FLOAT_8"}),
    "z_compiled": Z_IMAGE | TUNE | dict(compile=True, layer_filter="layers.0.attention,feed_forward"),
}
for name in ("ADAM", "LION", "CAME", "PRODIGY", "SCHEDULE_FREE_ADAMW", "PRODIGY_PLUS_SCHEDULE_FREE"):
    JOBS[f"z_{name.lower()}"] = Z_IMAGE | TUNE | dict(transformer=BF16, optimizer={"optimizer": name} | EXPLICIT)
# Each of these stops OneTrainer with this word, and `check` has a cure.
STOPPED = {
    "int_8": ("could not load", Z_IMAGE | dict(transformer={"weight_dtype": "INT_8"})),
    "threads": ("dataloader_threads", Z_IMAGE | dict(text_encoder={"offload_fraction": 0.5}, dataloader_threads=2)),
    "checkpointing": (
        "gradient checkpointing",
        Z_IMAGE | dict(transformer={"offload_fraction": 0.5, "gradient_checkpointing": False}),
    ),
    "quantised_tune": ("floating point", Z_IMAGE | TUNE | dict(transformer={"weight_dtype": "INT_W8A8"})),
}
REFUSED = {
    "unused_filter": ("no modules were matched", dict(layer_filter="attn1,nothing")),
    "partly_fused": ("requires fusing", FLUX | dict(output_model_format="KOHYA_LORA", layer_filter="attn")),
}


def inside(script, folder):
    command = [PYTHON, str(Path(__file__).with_name(f"inside_onetrainer_{script}.py")), str(folder)]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-4000:]


def write_job(folder, name, keys):
    workspace = folder / "work" / name
    job = dict(
        training_method="LORA",
        workspace_dir=str(workspace),
        cache_dir=str(workspace / "cache"),
        output_model_format="DIFFUSERS_LORA",
        concepts=[{"__version": 2, "path": str(folder / "images")}],
        **ON_A_CPU,
        batch_size=4,
        epochs=1,
    )
    model = {"base_model_name": str(folder / keys.get("base_model_name", "model"))}
    path = folder / "jobs" / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"__version": 11, **job, **keys, **model}))
    return path


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, keys in (JOBS | {name: keys for name, (_, keys) in (STOPPED | REFUSED).items()}).items():
        path = write_job(folder, name, keys)
        if name in STOPPED:
            path.with_stem(f"{name}_cured").write_bytes(check(read_document(path)).cured.to_bytes())
    inside("runs", folder)
    return folder / "jobs", json.loads((folder / "measured.json").read_text())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    inside("headers", folder)
    cached = folder / "hub/models--ostris--Z-Image-De-Turbo"
    (cached / "refs").mkdir(parents=True)
    (cached / "refs/main").write_text("0" * 40)
    (cached / "snapshots" / ("0" * 40)).mkdir(parents=True)
    os.link(folder / "Z_IMAGE.safetensors", cached / "snapshots" / ("0" * 40) / "z_image_de_turbo_v1_bf16.safetensors")
    return folder


@pytest.mark.parametrize("name", JOBS)
def test_bytes_are_those_of_a_run(runs, name):
    folder, measured = runs
    size = Draft(read_document(folder / f"{name}.json")).memory.footprint
    ours = {key: getattr(size, key) for key in ("weights", "gradients", "state", "average")}
    assert ours == pytest.approx(measured[name], rel=0.02)


@pytest.mark.parametrize("name", STOPPED)
def test_a_hazard_stops_the_run_and_its_cure_does_not(runs, name):
    _, measured = runs
    assert STOPPED[name][0] in measured[name]["error"]
    assert "error" not in measured[f"{name}_cured"]


def test_a_fine_tune_runs_on_the_adafactor_that_makes_it_fit(runs, tmp_path):
    folder = runs[0].parent
    document = read_document(write_job(tmp_path, "tight", TUNE | HALF | {"base_model_name": str(folder / "model")}))
    room = 2.3 * Draft(document).memory.footprint.weights  # Adafactor saves little on so small a model
    cured = check(document, room / 2**30, reserve=0).cured
    assert cured.data["optimizer"]["optimizer"] == "ADAFACTOR"
    document.path.write_bytes(cured.to_bytes())
    inside("runs", tmp_path)
    assert sum(json.loads((tmp_path / "measured.json").read_text())["tight"].values()) < room


@pytest.mark.parametrize("name", REFUSED)
def test_a_filter_that_stops_the_run_is_named(runs, name):
    folder, measured = runs
    assert REFUSED[name][0] in measured[name]["error"]
    memory = Draft(read_document(folder / f"{name}.json")).memory
    assert isinstance(memory, ConfigError)
    assert "OneTrainer will stop" in str(memory)


@pytest.mark.parametrize("preset", SIZED_PRESETS, ids=lambda path: path.stem)
def test_a_preset_fits_the_card_that_it_names(models, preset, monkeypatch, capsys):
    monkeypatch.chdir(models)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(models / "hub"))
    data, card = json.loads(preset.read_text()), re.search(r"(\d+)GB", preset.name)[1]
    model = "Z_IMAGE.safetensors" if "model_name" in data["transformer"] else data["base_model_name"]
    for command in (["check"], ["memory", model]):
        main([*command, str(preset), "--card", card])
        assert f"{preset.name} fits" in " ".join(capsys.readouterr().out.split())


def test_offloading_and_loras_are_those_of_its_classes(models):
    for model_type, facts in json.loads((models / "facts.json").read_text()).items():

        def main_part(model_type=model_type, name=facts["name"], **keys):
            keys |= dict(model_type=model_type, base_model_name=name, text_encoder=FROZEN, text_encoder_2=FROZEN)
            path = write_job(models, model_type, keys | dict(text_encoder_3=FROZEN))
            return Draft(read_document(path)).memory.contents[0]

        for share, (blocks, buffers) in facts["buffers"].items():
            saved = main_part(transformer=BF16 | {"offload_fraction": float(share)}).swapped
            assert saved == pytest.approx(blocks - buffers, abs=1e-3 * buffers), (model_type, share)
        for saved_as, count in zip(("DIFFUSERS_LORA", "KOHYA_LORA"), facts["loras"], strict=True):
            added = sum(each.nbytes for each in main_part(output_model_format=saved_as).added)
            assert added == pytest.approx(4 * count, rel=2e-3), model_type  # Ideogram has a table with a layer's name


def test_single_files_get_the_names_of_their_folders(models):
    def shapes(name, part):
        header = read_header(Source("", str(models / name), part), Lookup())
        return {name: stored.shape for name, stored in as_diffusers(header).items()}

    facts = json.loads((models / "facts.json").read_text())
    for model_type in ("Z_IMAGE", "FLUX_DEV_1", "FLUX_2", "CHROMA_1"):
        assert shapes(f"{model_type}.safetensors", "transformer") == shapes(facts[model_type]["name"], "transformer")
    for model_type in ("HUNYUAN_VIDEO", "KREA_2", "STABLE_DIFFUSION_35"):
        assert is_foreign(shapes(f"{model_type}.safetensors", "transformer"))
    single, folder = "STABLE_DIFFUSION_XL_10_BASE.safetensors", "stabilityai/stable-diffusion-xl-base-1.0"
    assert shapes(single, "unet") == shapes(folder, "unet")
    for part in ("text_encoder", "text_encoder_2"):  # no filter sees an encoder's names
        ours, theirs = ([shape for shape in shapes(name, part).values() if shape] for name in (single, folder))
        assert sorted(ours) == sorted(theirs)
