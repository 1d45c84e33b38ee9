"""OneTrainer's jobs. The byte counts are those that its own classes gave in test_onetrainer_checkout_jobs.py."""

import json

import pytest

from headers import write_header
from stepforge.cli import main
from stepforge.errors import ConfigError
from stepforge.jobs.layers import Stored
from stepforge.jobs.layouts import as_diffusers
from stepforge.preflight import check
from stepforge.preflight.draft import Draft
from stepforge.trainer_files.documents import read_document

BF16 = {"weight_dtype": "BFLOAT_16"}
ADAFACTOR = dict(optimizer="ADAFACTOR", relative_step=False, scale_parameter=False, stochastic_rounding=True)
TUNE = dict(training_method="FINE_TUNE", transformer=BF16, optimizer=ADAFACTOR, learning_rate=1e-5)
FLUX = dict(model_type="FLUX_DEV_1")


def z_image():
    """The shapes of Z-Image's blocks, which hold 99.8% of it."""
    block = {f"attention.{name}": (3840, 3840) for name in ("to_q", "to_k", "to_v", "to_out.0")}
    block |= {"feed_forward.w1": (10240, 3840), "feed_forward.w2": (3840, 10240), "feed_forward.w3": (10240, 3840)}
    shapes = {}
    for kind, count in (("noise_refiner", 2), ("context_refiner", 2), ("layers", 30)):
        own = {f"{name}.weight": shape for name, shape in block.items()} | {"ffn_norm1.weight": (3840,)}
        if kind != "context_refiner":
            own |= {"adaLN_modulation.0.weight": (15360, 256), "adaLN_modulation.0.bias": (15360,)}
        shapes |= {f"{kind}.{number}.{name}": shape for number in range(count) for name, shape in own.items()}
    return shapes


@pytest.fixture
def config(tmp_path):
    write_header(tmp_path / "model/transformer/diffusion_pytorch_model.safetensors", z_image())
    (tmp_path / "model/model_index.json").write_text("{}")

    def write(**keys):
        job = dict(model_type="Z_IMAGE", training_method="LORA", base_model_name=str(tmp_path / "model"))
        job |= dict(train_dtype="BFLOAT_16", learning_rate=3e-4, offline_mode=True)
        keys = {key: value for key, value in ({"__version": 11} | job | keys).items() if value is not ...}
        (tmp_path / "job.json").write_text(json.dumps(keys))
        return read_document(tmp_path / "job.json")

    return write


def test_a_quantised_and_offloaded_z_image_fits_8_gb(config, capsys):
    keys = dict(layer_filter="^layers.*attention, ^layers.*feed_forward", layer_filter_regex=True)
    document = config(transformer={"weight_dtype": "FLOAT_8", "offload_fraction": 0.6}, **keys)
    assert main(["check", str(document.path), "--card", "8"]) == 0
    assert "job.json fits" in capsys.readouterr().out
    size = Draft(document).memory.footprint
    lora = 4 * 30 * 16 * (4 * 7680 + 3 * 14080)
    assert size.gradients == lora
    assert size.weights == pytest.approx(5175146496 / 2 + lora, rel=1e-3)


@pytest.mark.parametrize(
    ("share", "buffers"), [(0.1, 11640156160), (0.35, 8745840640), (0.85, 2044889088), (1, 802226176)]
)
def test_offloading_leaves_its_buffers_on_the_card(config, share, buffers):
    contents = Draft(config(transformer=BF16 | {"offload_fraction": share})).memory.contents[0]
    assert contents.swapped == 12285050880 - buffers


@pytest.mark.parametrize(
    ("keys", "on_card"),
    [
        ({}, "transformer"),
        (dict(latent_caching=False), "transformer, text encoder, VAE"),
        (FLUX, "transformer, text encoder, text encoder 2"),
        (FLUX | dict(text_encoder={"train": False}, text_encoder_2={"include": False}), "transformer"),
        (
            FLUX | dict(training_method="EMBEDDING", text_encoder_2={"train_embedding": False}),
            "transformer, text encoder",
        ),
        (
            dict(model_type="SANA", text_encoder={"train": False}, additional_embeddings=[{}]),
            "transformer, text encoder",
        ),
        (
            dict(model_type="SANA", text_encoder={"train": False}, additional_embeddings=[{"train": False}]),
            "transformer",
        ),
        (dict(model_type="STABLE_DIFFUSION_15", training_method="FINE_TUNE_VAE"), "VAE"),
        (dict(model_type="STABLE_CASCADE_1", latent_caching=False), "prior, text encoder, EfficientNet encoder"),
    ],
)
def test_the_parts_on_the_card(config, keys, on_card):
    assert ", ".join(part.name for part in Draft(config(**keys)).job.parts if part.is_on_card) == on_card


def test_the_run_and_its_sources(config):
    keys = dict(gradient_accumulation_steps="4", epochs=3, ema="CPU", huggingface_cache_dir="hub", lora_alpha="8")
    job = Draft(
        config(transformer={"model_name": "a.gguf", "learning_rate": 1e-4}, vae={"model_name": "v"}, **keys)
    ).job
    assert (job.accumulation, job.epochs, job.warmup_steps, job.average.is_on_card) == (4, 3, 50, False)
    assert (job.lookup.is_offline, job.lookup.cache) == (True, "hub")
    assert [part.source.key for part in job.parts] == ["transformer.model_name", "base_model_name", "vae.model_name"]
    assert (job.parts[0].rate, job.parts[0].adapters[0].alpha) == (1e-4, 8)
    assert "must be GGUF" in job.unknown[0]


def test_an_older_file_is_read_and_cured_in_its_own_keys(config):
    keys = {"__version": 6, "prior": {"weight_dtype": "NONE"}, "weight_dtype": "FLOAT_8", "lora_layers": "to_q"}
    document = config(**keys, gradient_checkpointing="ON", layer_offload_fraction=0.9)
    contents = Draft(document).memory.contents[0]
    assert (len(contents.adapted[0]), contents.swapped, contents.part.casts[0].dtype) == (34, 0, "fp8")
    cured = check(document, 6).cured.data
    assert (cured["gradient_checkpointing"], cured["dataloader_threads"]) == ("CPU_OFFLOADED", 1)
    assert 0 < cured["layer_offload_fraction"] < 0.9
    assert cured["prior"] == keys["prior"]


def test_trained_weights_are_narrowed_only_with_stochastic_rounding(config):
    cured = check(config(training_method="FINE_TUNE", learning_rate=1e-5), 48).cured.data
    assert (cured["transformer"], cured["optimizer"]["stochastic_rounding"]) == (BF16, True)


def test_a_fine_tune_is_offloaded_with_all_that_it_needs(config):
    document = config(**TUNE)
    cured = check(document, 8).cured
    assert cured.data["transformer"]["offload_fraction"] > 0.5
    assert (cured.data["optimizer"]["fused_back_pass"], cured.data["async_offloading"]) == (True, False)
    assert not check(cured, 8).findings


@pytest.mark.parametrize(
    ("keys", "key", "value"),
    [
        (dict(text_encoder={"offload_fraction": 0.5}), "dataloader_threads", 1),
        (
            dict(transformer={"activation_offloading": True, "gradient_checkpointing": False}),
            "transformer",
            {"activation_offloading": True, "gradient_checkpointing": True},
        ),
        (TUNE | dict(transformer={"weight_dtype": "FLOAT_8"}), "transformer", BF16),
        (dict(text_encoder={"weight_dtype": "INT_8"}), "text_encoder", {"weight_dtype": "FLOAT_8"}),
        (dict(ema="GPU", lora_weight_dtype="BFLOAT_16"), "lora_weight_dtype", "FLOAT_32"),
        (dict(output_model_format="SAFETENSORS"), "output_model_format", "DIFFUSERS_LORA"),
        (
            TUNE | dict(transformer=BF16 | {"offload_fraction": 0.5}, optimizer=ADAFACTOR | {"fused_back_pass": True}),
            "async_offloading",
            False,
        ),
    ],
)
def test_a_hazard_is_cured(config, keys, key, value):
    verdict = check(config(**keys))
    assert verdict.findings
    assert verdict.cured.data[key] == value
    assert not check(verdict.cured).findings


def test_an_encoder_cannot_be_both_trained_and_left_out(config):
    verdict = check(config(**FLUX, text_encoder_2={"include": False}))
    assert [problem.setting for problem in verdict.uncured] == ["text_encoder_2.include"]


@pytest.mark.parametrize(("switch", "is_mended"), [("on", True), ("off", False)])
def test_the_plugin_mends_only_the_runs_that_it_builds(config, monkeypatch, switch, is_mended):
    monkeypatch.setattr("stepforge.trainer_files.hook_file.attached", lambda: {"onetrainer": False})
    optimizer = dict(optimizer="ADAMW", use_stepforge=switch, fused_back_pass=True, stochastic_rounding=True)
    draft = Draft(config(**TUNE | dict(ema="CPU", optimizer=optimizer, transformer=BF16 | {"offload_fraction": 0.5})))
    assert {each.problem.setting for each in draft.hazards.values()} == (
        set() if is_mended else {"ema", "async_offloading"}
    )
    assert draft.job.average.dtype == ("fp32" if is_mended else None)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (dict(lora_rank=0), "lora_rank"),
        (dict(lora_alpha="much"), "lora_alpha"),
        (dict(training_method="EMBEDDING"), "training_method"),
        (dict(peft_type="lora"), "peft_type"),
        (dict(transformer={"weight_dtype": "FP8"}), "transformer.weight_dtype"),
        (dict(transformer={"offload_fraction": "half"}), "transformer.offload_fraction"),
        (dict(layer_filter="(", layer_filter_regex=True), "layer_filter"),
        (dict(quantization={"layer_filter": ["a"]}), "quantization.layer_filter"),
        (FLUX | dict(additional_embeddings=["a"]), "additional_embeddings"),
    ],
)
def test_an_invalid_value_is_named(config, keys, named):
    with pytest.raises(ConfigError, match=named):
        Draft(config(**keys))


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (dict(model_type="TOMORROW"), "TOMORROW"),
        (dict(transformer={"weight_dtype": "INT_W8A8_COMPRESSED"}), "depends on the values"),
        (dict(layer_filter="attention,attn1"), "'attn1' in layer_filter matches no layer"),
        (dict(base_model_name=...), "names no model"),
    ],
)
def test_what_cannot_be_sized_says_why(config, keys, reason):
    assert reason in str(Draft(config(**keys)).memory)


@pytest.mark.parametrize(
    ("name", "rows", "converted"),
    [
        ("input_blocks.4.1.proj_in.weight", 8, {"down_blocks.1.attentions.0.proj_in.weight": 8}),
        ("input_blocks.3.0.op.bias", 8, {"down_blocks.0.downsamplers.0.conv.bias": 8}),
        ("double_blocks.1.txt_mlp.2.weight", 8, {"transformer_blocks.1.ff_context.net.2.weight": 8}),
        ("noise_refiner.0.attention.qkv.weight", 6, {f"noise_refiner.0.attention.to_{x}.weight": 2 for x in "qkv"}),
        ("blocks.0.attn.qkv.weight", 6, {"blocks.0.attn.qkv.weight": 6}),
    ],
)
def test_a_single_file_gets_the_names_of_diffusers(name, rows, converted):
    expected = {name: Stored((rows, 2), "bf16", 4 * rows) for name, rows in converted.items()}
    assert as_diffusers({name: Stored((rows, 2), "bf16", 4 * rows)}) == expected
