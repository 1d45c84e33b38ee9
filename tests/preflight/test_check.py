"""`stepforge check` as a user runs it. What each trainer's keys mean is tested in tests/jobs."""

import json
import os
import re
from pathlib import Path

import pytest
import torch

from headers import write_header
from stepforge import OptimizerConfig, load_preset
from stepforge.cli import main
from stepforge.preflight import check
from stepforge.sizing import cards
from stepforge.trainer_files.documents import read_document
from stepforge.utils.tables import amount

# A transformer of 8 GB in bf16, with the names of Flux.
BLOCKS = [f"double_blocks.{n}.img_attn.qkv" for n in range(19)] + [f"single_blocks.{n}.linear1" for n in range(38)]
LORA = {
    "pretrained_model_name_or_path": "flux.safetensors",
    "clip_l": "clip.safetensors",
    "t5xxl": "t5.safetensors",
    "ae": "ae.safetensors",
    "network_module": "networks.lora_flux",
    "network_dim": 16,
    "network_alpha": 16,
    "network_train_unet_only": True,
    "cache_latents": True,
    "cache_text_encoder_outputs": True,
    "optimizer_type": "AdamW",
    "learning_rate": 1e-4,
    "mixed_precision": "bf16",
}
WITH_CLIP = {"network_train_unet_only": None, "text_encoder_lr": 5e-5}
LOKR = {"network_module": "lycoris.kohya", "network_args": ["algo=lokr"]}


@pytest.fixture(autouse=True)
def _with_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cards, "card_size", lambda: None)
    write_header("flux.safetensors", {f"{name}.weight": (18432, 4096) for name in BLOCKS})
    write_header("clip.safetensors", {"text_model.encoder.layers.0.self_attn.q_proj.weight": (8, 8)})
    for name in ("t5", "ae"):
        write_header(f"{name}.safetensors", {"weight": (8, 8)})


def toml(**changes):
    lines = [f"{key} = {json.dumps(value)}" for key, value in (LORA | changes).items() if value is not None]
    Path("mine.toml").write_text("# keep me\n" + "\n".join(lines) + "\n")
    return "mine.toml"


def run(capsys, *words):
    status = main(["check", *words])
    said = capsys.readouterr()
    return status, " ".join((said.out + said.err).split())


def test_a_sound_job_is_described_and_left_alone(capsys):
    before = Path(toml(max_train_steps=1200)).read_bytes()
    status, said = run(capsys, "mine.toml", "--card", "12GB", "--fix")
    adapters = 16 * (18432 + 4096) * len(BLOCKS)
    left = 12 - (2 * 18432 * 4096 * len(BLOCKS) + 16 * adapters) / 2**30
    assert status == 0
    for words in (f"trains {adapters:,}: rank-16 LoRA on 57 layers", "ADAMW, at a rate of 0.0001", "1,200 steps"):
        assert words in said
    assert f"mine.toml fits, with {left:.2f} GB left for activations." in said
    assert Path("mine.toml").read_bytes() == before
    assert [each.name for each in Path().glob("mine*")] == ["mine.toml"]


def test_the_cure_swaps_the_fewest_blocks_and_fix_writes_it(capsys):
    before = Path(toml()).read_bytes()
    status, said = run(capsys, "mine.toml", "--card", "5")
    blocks = int(re.search(r"fp8_base=true blocks_to_swap=(\d+)", said)[1])
    assert (status, Path("mine.toml").read_bytes()) == (1, before)
    assert run(capsys, "mine.toml", "--card", "5", "--fix", "--dry-run")[0] == 1
    assert Path("mine.toml").read_bytes() == before

    assert run(capsys, "mine.toml", "--card", "5", "--fix")[0] == 0
    added = f"fp8_base = true\nblocks_to_swap = {blocks}\n"
    assert Path("mine.toml").read_bytes() == before + added.replace("\n", os.linesep).encode()
    assert [each.read_bytes() for each in Path().glob("mine*.bak*")] == [before]
    assert run(capsys, "mine.toml", "--card", "5")[0] == 0
    assert run(capsys, toml(fp8_base=True, blocks_to_swap=blocks - 1), "--card", "5")[0] == 1


def test_keep_best_is_described_and_counted_and_outlasts_the_cures(capsys):
    keys = {"optimizer_type": "Prodigy", "validation_split": 0.1, "optimizer_args": ["keep_best=True", "patience=4"]}
    plain = run(capsys, toml(**keys | {"optimizer_args": None}))[1]
    said = run(capsys, toml(**keys), "--card", "5", "--fix")[1]
    adapters = 16 * (18432 + 4096) * len(BLOCKS)
    assert f"keep_best takes up to {amount((4 + 4) * adapters)} of RAM" in said
    assert "keep_best: saves" in said and "after 4 scores" in said and "keep_best" not in plain
    assert re.search(r"Memory: .*?state \S+ .B", plain)[0] in said
    settings = load_preset("mine.toml").settings()
    assert (settings["learning_rate"], settings["keep_best"], settings["patience"]) == (1, True, 4)
    assert "blocks_to_swap" in Path("mine.toml").read_text()


def test_a_script_gets_its_cure_as_flags(capsys):
    flags = " ".join(f"--{key}" if value is True else f"--{key} {value}" for key, value in LORA.items())
    Path("run.sh").write_text(command := f"python flux_train_network.py {flags}\n")
    assert "with: --fp8_base " in run(capsys, "run.sh", "--card", "8", "--fix")[1]
    assert run(capsys, "run.sh", "--card", "8")[0] == 0
    Path("run.sh").write_text(command * 2)
    status, said = run(capsys, "run.sh", "--card", "8", "--fix")
    assert (status, "2 training commands" in said, Path("run.sh").read_text()) == (2, True, command * 2)


def test_nothing_is_written_where_nothing_fits(capsys):
    before = Path(toml()).read_bytes()
    status, said = run(capsys, "mine.toml", "--card", "2.1", "--fix")
    assert (status, "None of the settings" in said, Path("mine.toml").read_bytes()) == (1, True, before)


@pytest.mark.parametrize(
    ("changes", "finding", "cure"),
    [
        ({"optimizer_type": "Prodigy"}, "implausible for PRODIGY", "learning_rate=1.0"),
        ({"learning_rate": 1.0}, "implausible for ADAMW", "learning_rate=0.0001"),
        (
            {**WITH_CLIP, "optimizer_type": "Prodigy", "unet_lr": 1, "learning_rate": 1},
            "implausible",
            "text_encoder_lr=1",
        ),
        (
            {**WITH_CLIP, "optimizer_type": "Prodigy", "learning_rate": 1, "text_encoder_lr": 0.5},
            "one rate",
            "text_enc",
        ),
        (
            {**WITH_CLIP, "learning_rate": 1, "text_encoder_lr": 1},
            "implausible",
            "learning_rate=0.0001 text_encoder_lr=",
        ),
        ({"shuffle_caption": True}, "shuffle_caption does not work", "cache_text_encoder_outputs=false"),
        ({"random_crop": True}, "random_crop does not work", "cache_latents=false"),
        ({"blocks_to_swap": 40}, "at most 35", "blocks_to_swap=35"),
        (
            {"optimizer_type": "Adafactor", "lr_warmup_steps": 9, "lr_scheduler": "cosine"},
            "relative",
            "optimizer_args=",
        ),
        (
            {"optimizer_type": "stepforge.AdamW", "optimizer_args": ["loraplus_ratio=4"], **LOKR},
            "no effect",
            "optimizer",
        ),
        ({"full_bf16": True}, "rounded to the nearest", "full_bf16=false"),
        ({"network_dim": 128, "network_alpha": 1, "learning_rate": 1e-5}, "too little", "network_alpha="),
        ({"network_dim": 4, "network_alpha": 128, "learning_rate": 3e-3}, "too much", "network_alpha="),
        ({"learning_rate": 1e-7}, "too little", "learning_rate="),
    ],
)
def test_a_hazard_is_cured_in_the_trainers_keys(changes, finding, cure, capsys):
    status, said = run(capsys, toml(**changes), "--fix")
    assert (status, finding in said, f"Cure: Set {cure}" in said) == (0, True, True), said
    assert "No findings." in run(capsys, "mine.toml")[1]


@pytest.mark.parametrize(
    ("changes", "finding"),
    [
        ({"max_train_steps": 100, "lr_warmup_steps": 500, "lr_scheduler": "cosine"}, "The warm-up takes 500 steps"),
        ({"t5xxl": "gone.safetensors"}, "no file or folder 'gone.safetensors', which t5xxl names"),
        ({**WITH_CLIP, "pretrained_model_name_or_path": "t5.safetensors"}, "transformer will not be trained"),
        ({"caption_prefix": "ohwx,"}, "made without caption_prefix"),
        ({"learning_rate": 0}, "Nothing will be trained"),
    ],
)
def test_a_finding_without_a_sure_cure_is_left(changes, finding, capsys):
    before = Path(toml(**changes)).read_bytes()
    status, said = run(capsys, "mine.toml", "--fix")
    assert (status, finding in said, Path("mine.toml").read_bytes()) == (1, True, before), said


def test_the_alpha_of_a_continued_lora_is_never_changed(capsys):
    said = run(capsys, toml(network_weights="old.safetensors", network_dim=128, network_alpha=1, learning_rate=1e-6))[1]
    assert "No findings." in said


@pytest.mark.parametrize(
    ("changes", "caches"),
    [
        ({}, True),
        ({"caption_tag_dropout_rate": 0.0}, True),
        ({"caption_prefix": "ohwx,"}, False),
        ({"dataset_config": "data.toml"}, False),
        ({"dataset_config": "gone.toml"}, False),
    ],
)
def test_captions_are_cached_only_if_that_changes_none(changes, caches, capsys):
    write_header("t5.safetensors", {"weight": (2**16, 2**15)})
    Path("data.toml").write_text("[[datasets]]\n[[datasets.subsets]]\nenable_wildcard = true\n")
    said = run(capsys, toml(cache_text_encoder_outputs=None, **changes), "--card", "12")[1]
    assert "It takes" in said and ("cache_text_encoder_outputs=true" in said) is caches


def test_ai_toolkits_prodigy_is_judged_by_the_rate_that_its_groups_get(capsys):
    process = {"type": "sd_trainer", "network": {"type": "lora"}, "train": {"optimizer": "prodigy", "lr": 1e-4}}
    Path("job.json").write_text(json.dumps({"job": "extension", "config": {"process": [process]}}))
    assert "train.lr=1.0" in run(capsys, "job.json")[1]


@pytest.mark.parametrize(
    ("changes", "cause", "expected"),
    [
        ({"pretrained_model_name_or_path": "gone.safetensors"}, "no file or folder 'gone.safetensors'", 2),
        ({"pretrained_model_name_or_path": "mine.toml"}, "cut off, damaged or not a safetensors file", 2),
        ({"pretrained_model_name_or_path": None}, "names no model in pretrained_model_name_or_path", 2),
        ({"network_dim": 1e308}, "network_dim must be a whole number", 2),
        ({"network_module": "my.own"}, "my.own", 2),
        ({"optimizer_type": "DAdaptAdam", "learning_rate": 1}, "size of its state is not known", 0),
    ],
)
def test_what_is_not_known_gets_no_verdict(changes, cause, expected, capsys):
    status, said = run(capsys, toml(**changes), "--card", "24")
    assert (status, cause in said, " fits" in said) == (expected, True, False), said


def test_weights_alone_can_be_too_much_for_a_card(capsys):
    assert "is at least " in run(capsys, toml(optimizer_type="DAdaptAdam", learning_rate=1), "--card", "6")[1]


def test_the_computers_own_card_is_the_default(capsys, monkeypatch):
    monkeypatch.setattr(cards, "card_size", lambda: 15.9)
    assert "On a card of 15.9 GB, mine.toml fits" in run(capsys, toml())[1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a card")
@pytest.mark.parametrize("device", ["cuda", "cuda:1", "cpu", "mps", "no device"])
def test_a_device_that_is_no_card_has_no_size(device, monkeypatch):
    monkeypatch.undo()
    assert cards.card_size(device) is None


def test_a_preset_is_sent_to_memory(capsys):
    Path("preset.json").write_text('{"optimizer": "ADAMW_ADV", "stepforge_format": 1}')
    status, said = run(capsys, "preset.json")
    assert (status, "-m stepforge memory MODEL " in said) == (2, True)


def test_unsaved_edits_of_the_optimizer_count():
    document, config = read_document(Path(toml())), load_preset("mine.toml")
    assert not check(document, optimizer=config).findings
    config.learning_rate = 1.0
    assert "implausible" in check(document, optimizer=config).findings[0].message
    assert "LION, at a rate of 0.0001" in " ".join(check(document, optimizer=OptimizerConfig("LION")).summary)


@pytest.mark.parametrize(
    ("words", "row"),
    [
        ([], "rank-16 LoRA on 57 layers, fp32 | 20,545,536 | 8.09 GB"),
        (["lora_rank=8", "precision=bf16"], "rank-8 LoRA on 57 layers, bf16 | 10,272,768 | 8.03 GB"),
        (["--frozen-bits", "8"], "20,545,536 | 4.08 GB"),
        (["beta1=0"], "78.38 MB | 78.38 MB"),
    ],
)
def test_memory_sizes_the_same_job_after_its_own_words(words, row, capsys):
    assert main(["memory", "flux.safetensors", toml(pretrained_model_name_or_path="elsewhere"), *words]) == 0
    assert row in " ".join(capsys.readouterr().out.split())


def test_a_job_that_is_not_known_still_gets_its_models_size_and_leaves_other_configs_theirs(capsys):
    said = run(capsys, toml(network_module="my.own"), "--card", "24")[1]
    assert "4,303,355,904 weights, which take 8.02 GB" in said
    command = ["memory", "flux.safetensors", "mine.toml", "lora-adamw+lora_rank=4", "--card", "24"]
    assert main(command) == 0
    said = capsys.readouterr().out
    assert "mine.toml gets no figures" in said and re.findall(r"(\S+) fits", said) == ["lora-adamw+lora_rank=4"]
    assert main([*command[:3], "lora_rank=4", *command[4:]]) == 0
    assert "mine.toml fits" in capsys.readouterr().out
    assert main(["memory", "gone.safetensors", "mine.toml"]) == 2
    assert "no file or folder 'gone.safetensors'" in capsys.readouterr().err


def test_a_job_that_can_be_sized_only_after_a_cure_is_then_fitted(capsys):
    said = run(capsys, toml(blocks_to_swap=40), "--card", "2.8", "--fix")[1]
    assert "With the cures above" in said
    assert run(capsys, "mine.toml", "--card", "2.8")[0] == 0


@pytest.mark.parametrize(
    ("keys", "remark"),
    [
        ({"layer_filter_preset": "attn-mlp"}, "Its command line needs layer_filter in the file"),
        (
            {"optimizer": {"optimizer": "ADAMW"}, "optimizer_defaults": {"ADAMW": {"fused_back_pass": True}}},
            "Its command line needs optimizer.fused_back_pass",
        ),
        ({"training_method": "EMBEDDING", "embedding": {"model_name": "old.safetensors"}}, "sized by its token_count"),
    ],
)
def test_what_onetrainers_reader_assumes_is_said(keys, remark, capsys):
    Path("job.json").write_text(json.dumps({"training_method": "LORA", "base_model_name": "gone", **keys}))
    assert remark in run(capsys, "job.json")[1]
