"""PoLoRA in trainers' configs: what `export` writes on the way there and back, and what `check` then says."""

import json
from pathlib import Path

import pytest

from stepforge import load_preset
from stepforge.cli import main
from stepforge.preflight import check
from stepforge.trainer_files.documents import read_document
from stepforge_ui.estimate import describe
from support import quietly
from trainer_files import onetrainer, pipe

pytestmark = pytest.mark.filterwarnings("ignore::stepforge.errors.StepforgeWarning")
TOKEN = dict(additional_embeddings=[dict(placeholder="<x>", train=True, token_count=1)])


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def written(name, content):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return name


def exported(preset, name):
    assert main(["export", preset, "--into", name]) == 0
    return Path(name).read_text()


def findings(name):
    return " ".join(each.message for each in check(read_document(Path(name)), None).findings)


@pytest.mark.parametrize("rate", [3e-3, 1e-4])
def test_an_embedding_keeps_its_rate_while_the_loras_change_theirs(rate):
    job = onetrainer(embedding_learning_rate=rate, text_encoder={"train": True, "learning_rate": 5e-5}, **TOKEN)
    name = written("job.json", job)
    for preset, main_rate in (("lora-polora", 0.02), ("lora-adamw", 3e-4)):
        data = json.loads(exported(preset, name))
        rates = data["learning_rate"], data["text_encoder"]["learning_rate"], data["embedding_learning_rate"]
        assert rates == pytest.approx((main_rate, main_rate / 2, rate))
        assert "implausible" not in findings(name)


def test_fix_raises_adamws_rate_to_poloras_and_leaves_the_embeddings():
    name = written("job.json", onetrainer(embedding_learning_rate=5e-4, optimizer={"optimizer": "POLORA"}, **TOKEN))
    assert "0.0001 is implausible for POLORA, where 0.02 is usual" in findings(name)
    main(["check", name, "--fix"])
    data = json.loads(Path(name).read_text())
    assert (data["learning_rate"], data["embedding_learning_rate"]) == (0.02, 5e-4)


def test_a_switch_leaves_decay_and_gradient_release_behind():
    name = written("job.toml", pipe("adamw", "lr = 1e-4\nweight_decay = 0.1\ngradient_release = true"))
    exported("lora-polora", name)
    settings = quietly(load_preset, name).settings()
    assert (settings["weight_decay"], settings["fused_back_pass"]) == (0, False)


def test_gradient_release_is_a_stop():
    top = "save_every_n_epochs = 1\n[model]\ntype = 'flux'\ndtype = 'bfloat16'\n[adapter]\ntype = 'lora'\nrank = 8"
    name = written("job.toml", pipe("stepforge-polora", "lr = 0.02\ngradient_release = true", top))
    assert "POLORA needs both" in findings(name)


@pytest.mark.parametrize(
    ("network", "stops"),
    [
        ("networks.lora", False),
        ("networks.lora --network_weights a.safetensors --dim_from_weights", False),
        ("someones.module", False),
        ("lycoris.kohya --network_args algo=loha", True),
        ("networks.dylora", True),
        ("networks.lora_fa", True),
    ],
)
def test_a_network_without_pairs_is_a_stop(network, stops):
    flags = "--pretrained_model_name_or_path model --optimizer_type stepforge.PoLoRA --learning_rate 0.02"
    name = written("job.sh", f"accelerate launch sdxl_train_network.py {flags} --network_module {network}\n")
    assert ("needs a plain LoRA or DoRA" in findings(name)) == stops


def test_the_panel_estimates_its_state_on_a_usual_lora():
    ((_, line),) = describe({"optimizer": "POLORA"}, "sdxl-lora-r16", "bf16")
    assert "2.13 bytes a weight" in line
