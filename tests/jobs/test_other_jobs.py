"""The jobs of ai-toolkit, SimpleTuner and diffusion-pipe. tests/plugins/checkouts compares them with real runs."""

import json

import pytest
import tomlkit

from headers import write_header
from stepforge.errors import ConfigError
from stepforge.preflight.draft import Draft
from stepforge.preflight.verdict import check
from stepforge.trainer_files.documents import read_document

WIDE, BLOCKS = 1024, 6
LAYER = WIDE * WIDE
INSIDE = ("attn.to_q", "attn.add_k_proj", "ff.net.2")
NAMES = ["proj_out", *(f"transformer_blocks.{n}.{name}" for n in range(BLOCKS) for name in INSIDE)]
PLAIN, IN_BLOCKS = 2 * LAYER * len(NAMES), len(NAMES) - 1
AIT, TUNER, PIPE = "ai-toolkit", "simpletuner", "diffusion-pipe"


@pytest.fixture
def config(tmp_path):
    """Writes a LoRA's job for a small stand-in for Qwen-Image. A key with dots is one inside a table."""
    model = tmp_path / "model"
    write_header(model / "transformer/model.safetensors", {f"{name}.weight": (WIDE, WIDE) for name in NAMES})
    encoder = {"model.embed_tokens.weight": (8, WIDE), "model.q.weight": (WIDE, WIDE), "visual.q.weight": (WIDE, WIDE)}
    write_header(model / "text_encoder/model.safetensors", encoder)
    write_header(model / "vae/model.safetensors", {"conv.weight": (8, 8, 3, 3)})

    def write(trainer, changes=()):
        job = {
            AIT: dict(
                type="sd_trainer",
                model=dict(name_or_path=str(model), arch="qwen_image"),
                network=dict(type="lora", linear=8),
                train=dict(dtype="bf16", lr=1e-4),
                datasets=[dict(cache_latents_to_disk=True)],
            ),
            TUNER: dict(
                model_family="qwen_image",
                model_type="lora",
                pretrained_model_name_or_path=str(model),
                learning_rate=1e-4,
            ),
            PIPE: dict(
                save_every_n_epochs=1,
                model=dict(type="qwen_image", diffusers_path=str(model), dtype="bfloat16"),
                adapter=dict(type="lora", rank=8),
                optimizer=dict(type="adamw_optimi", lr=1e-4),
            ),
        }[trainer]
        for key, value in dict(changes).items():
            *tables, name = key.split(".")
            table = job
            for each in tables:
                table = table.setdefault(each, {})
            table[name] = value
        path = tmp_path / ("job.toml" if trainer == PIPE else "job.json")
        job = dict(job="extension", config=dict(process=[job])) if trainer == AIT else job
        path.write_text((tomlkit if trainer == PIPE else json).dumps(job))
        return read_document(path)

    return write


@pytest.mark.parametrize(
    "trainer, changes, frozen, trained",
    [
        (AIT, {}, PLAIN, IN_BLOCKS * 16 * WIDE * 4),
        (AIT, {"network.transformer_only": False, "network.rank": "2"}, PLAIN, len(NAMES) * 4 * WIDE * 4),
        (AIT, {"network.network_kwargs.only_if_contains": ["transformer_blocks$$1$$"]}, PLAIN, 3 * 16 * WIDE * 4),
        (AIT, {"network.network_kwargs.ignore_if_contains": [".attn."]}, PLAIN, BLOCKS * 16 * WIDE * 4),
        (AIT, {"network.type": "lokr", "network.lokr_factor": 64}, PLAIN, IN_BLOCKS * (64**2 + 16**2) * 4),
        (AIT, {"network": None, "model.only_if_contains": ["transformer.proj_out"]}, PLAIN, 2 * LAYER),
        (AIT, {"model.quantize": True}, len(NAMES) * (LAYER + 2 * WIDE), None),
        (AIT, {"model.quantize": True, "model.qtype": "uint3"}, len(NAMES) * (LAYER * 3 // 8 + LAYER // 64 * 3), None),
        (AIT, {"model.quantize": True, "model.qtype": "uint8"}, PLAIN, None),
        (TUNER, {}, PLAIN, BLOCKS * 32 * WIDE * 2),
        (TUNER, {"mixed_precision": "no", "use_dora": "true", "lora_rank": "4"}, 2 * PLAIN, BLOCKS * 9 * WIDE * 4),
        (TUNER, {"model_family": "flux", "flux_lora_target": "all+ffs"}, PLAIN, len(NAMES) * 32 * WIDE * 2),
        (TUNER, {"peft_lora_target_modules": '["1.ff.net.2", "q"]'}, PLAIN, 32 * WIDE * 2),
        (TUNER, {"model_type": "full"}, PLAIN, PLAIN),
        (TUNER, {"base_model_precision": "int4-quanto"}, len(NAMES) * (LAYER // 2 + LAYER // 128 * 4), None),
        (PIPE, {"model.transformer_dtype": "float8"}, (IN_BLOCKS + 2) * LAYER, IN_BLOCKS * 16 * WIDE * 2),
        (PIPE, {"adapter.exclude_modules": ["to_q"], "adapter.dtype": "float32"}, PLAIN, 2 * BLOCKS * 16 * WIDE * 4),
        (PIPE, {"adapter.type": "lokr"}, PLAIN, IN_BLOCKS * (32**2 + 2 * 32 * 8) * 2),
    ],
)
def test_what_is_held_and_trained(config, trainer, changes, frozen, trained):
    memory = Draft(config(trainer, changes)).memory
    assert sum(each.nbytes for each in memory.contents[0].own) == frozen
    assert trained in (None, sum(each.nbytes for each in memory.trained))


@pytest.mark.parametrize(
    "trainer, changes, in_ram",
    [
        (PIPE, {"blocks_to_swap": 4}, 4 * 3),
        (TUNER, {"musubi_blocks_to_swap": 99}, (BLOCKS - 2) * 3),
        (TUNER, {"enable_group_offload": True, "group_offload_blocks_per_group": 2}, (BLOCKS - 2) * 3),
        (TUNER, {"ramtorch": True, "ramtorch_target_modules": "*.ff,proj_out"}, BLOCKS + 1 - 2),
        (AIT, {"model.layer_offloading": True}, len(NAMES) - 8),
    ],
)
def test_how_many_layers_stay_in_ram(config, trainer, changes, in_ram):
    assert Draft(config(trainer, changes)).memory.contents[0].swapped == in_ram * 2 * LAYER


@pytest.mark.parametrize(
    "trainer, changes, others",
    [
        (AIT, {}, [2 * (LAYER + 8 * WIDE)]),
        (AIT, {"model.arch": "qwen_image_edit", "datasets": [{}]}, [2 * (2 * LAYER + 8 * WIDE), 2 * 576]),
        (AIT, {"train.cache_text_embeddings": True}, []),
        (TUNER, {}, []),
        (TUNER, {"text_cache_ondemand": True, "text_encoder_1_precision": "int8-quanto"}, [2 * LAYER + 20 * WIDE]),
    ],
)
def test_the_other_parts_on_the_card(config, trainer, changes, others):
    assert [each.nbytes for each in Draft(config(trainer, changes)).memory.contents[1:]] == others


def test_ai_toolkits_average_counts_once(config):
    plain, averaged = (Draft(config(AIT, {"train.ema_config.use_ema": on})).memory.footprint for on in (False, True))
    assert (averaged.state, averaged.average) == (plain.state, plain.gradients)


@pytest.mark.parametrize(
    "trainer, changes",
    [
        (AIT, {"train.optimizer": "automagic"}),
        (TUNER, {"optimizer": "ao-adamw4bit"}),
        (PIPE, {"optimizer.type": "AdamW8bitKahan", "adapter.dtype": "float32"}),
    ],
)
def test_state_that_is_unlike_ours_is_not_guessed(config, trainer, changes):
    assert Draft(config(trainer, changes)).memory.footprint.state is None


def test_only_the_layers_of_a_recovery_adapter_are_quantised(config, tmp_path):
    write_header(path := tmp_path / "a.safetensors", {"diffusion_model.proj_out.lora_A.weight": (4, WIDE)})
    first, *_, adapter = Draft(config(AIT, {"model.quantize": True, "model.qtype": f"uint4|{path}"})).memory.contents
    assert ([each.name for each in first.own if each.dtype == "uint4"], adapter.nbytes) == (
        ["proj_out.weight"],
        8 * WIDE,
    )


def test_lycoris_gives_each_class_its_own_factor(config, tmp_path):
    preset = dict(target_module=["Attention", "FeedForward"], module_algo_map=dict(FeedForward=dict(factor=8)))
    (tmp_path / "lokr.json").write_text(json.dumps(dict(algo="lokr", full_matrix=True, factor=16, apply_preset=preset)))
    memory = Draft(config(TUNER, {"lora_type": "lycoris", "lycoris_config": "config/lokr.json"})).memory
    assert sum(each.nbytes for each in memory.trained) == 2 * BLOCKS * (2 * (16**2 + 64**2) + 8**2 + 128**2)


@pytest.mark.parametrize(
    "trainer, changes, alpha, steps, warmup, accumulation",
    [
        (AIT, {"network.linear_alpha": 1, "train.gradient_accumulation": 4}, 8, 1000, 0, 4),
        (AIT, {"model.arch": "sdxl", "train.lr_scheduler": "constant_with_warmup", "train.steps": 50}, 1, 50, 1000, 1),
        (TUNER, {"lora_alpha": "4", "max_train_steps": 9, "lr_warmup_steps": 5}, 4, 9, 5, 1),
        (TUNER, {"lr_scheduler": "cosine", "lr_warmup_steps": 5, "gradient_accumulation_steps": 2}, 16, None, 0, 2),
        (PIPE, {"max_steps": 7, "warmup_steps": 3, "gradient_accumulation_steps": 4}, 8, 7, 3, 4),
    ],
)
def test_alpha_and_length(config, trainer, changes, alpha, steps, warmup, accumulation):
    job = Draft(config(trainer, changes)).job
    assert (job.parts[0].adapters[0].alpha, job.steps) == (alpha, steps)
    assert (job.warmup_steps, job.accumulation) == (warmup, accumulation)


@pytest.mark.parametrize(
    "trainer, changes, cure",
    [
        (AIT, {"train.gradient_accumulation_steps": 4}, "gradient_accumulation=4"),
        (AIT, {"network.linear_alpha": 1}, "linear_alpha=8"),
        (AIT, {"model.arch": "flux", "model.layer_offloading": True}, "layer_offloading=false"),
        (TUNER, {"max_train_steps": 9}, "num_train_epochs=0"),
        (TUNER, {"model_family": "wan", "base_model_precision": "fp8-quanto"}, "int8-quanto"),
        (TUNER, {"ramtorch": True, "musubi_blocks_to_swap": 2}, "musubi_blocks_to_swap=0"),
        (PIPE, {"blocks_to_swap": 5}, "blocks_to_swap=4"),
        (PIPE, {"adapter.alpha": 4}, "Remove "),
        (PIPE, {"optimizer.gradient_release": True}, "gradient_release=false"),
        (PIPE, {"model.diffusion_model_dtype": "float8"}, "transformer_dtype=float8"),
    ],
)
def test_a_hazard_is_cured_in_the_trainers_keys(config, trainer, changes, cure):
    assert not check(config(trainer)).findings
    verdict = check(config(trainer, changes))
    (finding,) = verdict.findings
    assert cure in finding.cure and not check(verdict.cured).findings


@pytest.mark.parametrize("trainer, key", [(AIT, "quantize=true"), (TUNER, "musubi_blocks"), (PIPE, "blocks_to_swap")])
def test_a_job_is_made_to_fit(config, trainer, key):
    card = 0.45 * PLAIN / 2**30 if trainer != AIT else 0.7 * PLAIN / 2**30
    verdict = check(config(trainer), card, reserve=0)
    assert key in verdict.findings[0].cure and not check(verdict.cured, card, reserve=0).findings


@pytest.mark.parametrize(
    "trainer, changes, words",
    [
        (AIT, {"model.arch": "hidream"}, "hidream"),
        (AIT, {"adapter.type": "redux"}, "adapter"),
        (AIT, {"model.quantize": True, "model.qtype": "convrot8"}, "convrot8"),
        (TUNER, {"model_family": "cosmos3"}, "cosmos3"),
        (TUNER, {"base_model_precision": "int8-sdnq"}, "int8-sdnq"),
        (TUNER, {"lora_type": "lycoris", "lycoris_config": "gone.json"}, "gone.json"),
        (PIPE, {"pipeline_stages": 2}, "pipeline_stages"),
        (PIPE, {"blocks_to_swap": 5}, "at most 4"),
    ],
)
def test_what_cannot_be_sized_says_why(config, trainer, changes, words):
    memory = Draft(config(trainer, changes)).memory
    assert isinstance(memory, ConfigError) and words in str(memory)


@pytest.mark.parametrize(
    "trainer, key, value",
    [
        (AIT, "network.linear", "many"),
        (AIT, "train.dtype", "bf17"),
        (AIT, "network.network_kwargs.only_if_contains", "attn"),
        (TUNER, "lora_rank", 0),
        (TUNER, "peft_lora_target_modules", "[to_q"),
        (PIPE, "adapter.exclude_modules", "("),
        (PIPE, "blocks_to_swap", -1),
    ],
)
def test_an_invalid_value_names_its_key(config, trainer, key, value):
    with pytest.raises(ConfigError, match=key):
        Draft(config(trainer, {key: value}))
