"""`stepforge memory` against the bytes that real models and optimizers hold."""

import re
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from cases import CASES, config_for, every_entry, every_entry_without_pairs
from headers import write_header
from stepforge import create_optimizer, install_fused_back_pass
from stepforge.cli import main
from stepforge.factory.memory import footprint, state_bytes
from stepforge.jobs.built_in import job_for
from stepforge.presets import Preset, read_preset
from stepforge.sizing.memory import memory_of
from support import SHAPES, make_params, run

GB = 2**30


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_in = torch.nn.Conv2d(3, 24, 3)
        layers = dict(norm=torch.nn.LayerNorm(24), to_q=torch.nn.Linear(24, 200), conv=torch.nn.Conv2d(24, 24, 3))
        self.blocks = torch.nn.ModuleList([torch.nn.ModuleDict(layers), torch.nn.Linear(200, 24, bias=False)])
        self.proj_out = torch.nn.Linear(24, 3)


def header_only(path, **shapes):
    write_header(path, shapes)


def sized(path, preset):
    return memory_of(job_for(preset, path)).footprint


def predicted_and_measured(model, config, training, adapt=lambda model: model):
    save_file(model.state_dict(), "model.safetensors")
    size = sized("model.safetensors", Preset(config, training))
    model = adapt(model)
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = create_optimizer(model, config)
    run(optimizer, trained, 2)
    weights, gradients = sum(param.nbytes for param in model.parameters()), sum(param.grad.nbytes for param in trained)
    return (size.weights, size.gradients, size.state), (weights, gradients, state_bytes(optimizer))


@pytest.mark.filterwarnings("ignore::stepforge.errors.StepforgeWarning")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@every_entry_without_pairs
def test_a_full_fine_tune_takes_what_was_said(case, dtype):
    predicted, measured = predicted_and_measured(Model().to(dtype), config_for(case), {})
    assert predicted == measured


@pytest.mark.parametrize("targets", [{}, {"lora_targets": "to_q,conv"}], ids=["usual", "named"])
@every_entry
def test_a_lora_of_pefts_takes_what_was_said(case, targets):
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(r=6, target_modules=["to_q", "conv" if targets else "blocks.1"])
    predicted, measured = predicted_and_measured(
        Model().bfloat16(), config_for(case), {"lora_rank": 6, **targets}, lambda model: get_peft_model(model, lora)
    )
    assert predicted == measured


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", [*(case for case in CASES if "-" in case), "wrapped"])
def test_the_state_of_every_format_takes_what_was_said(case, dtype):
    name, settings = CASES.get(case, ("ADAMW", dict(trac=True, lookahead=True)))
    config, params = config_for(name, **settings), make_params(dtype=dtype)
    names = ["q", "k", "v.lora_B", "v.lora_A", "conv1", "conv2", "bias", "gain"]
    optimizer = create_optimizer(zip(names, params, strict=True), config)
    run(optimizer, params, 2)
    assert footprint(config, dict(zip(names, SHAPES, strict=True)), dtype).state == state_bytes(optimizer)


@pytest.mark.parametrize("overrides", [[], ["accumulation=2"]])
def test_a_fused_back_pass_holds_the_gradients_that_were_said(overrides):
    model, held = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(3))), []
    save_file(model.state_dict(), "model.safetensors")
    preset = read_preset("quickstart", ["fused_back_pass=true", "compile=false", *overrides])
    optimizer = create_optimizer(model, preset.optimizer)
    seen = []

    def count_gradients(param):
        seen.append(weakref.ref(param.grad))
        held.append(sum(grad() is not None for grad in seen))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(count_gradients)
    with install_fused_back_pass(optimizer, preset.train_settings.accumulation):
        model(torch.ones(8)).sum().backward()
    size = sized("model.safetensors", preset)
    assert size.gradients == max(held) * 8 * 8 * 4


def test_offloaded_state_is_counted_apart():
    header_only("big.safetensors", weight=[2**15, 2**15])
    for overrides, expected in (
        (["offload_state=true"], (4.25, 4)),
        (["ema_decay=0.9", "ema_offload=true", "offload_budget_mb=512"], (8.5, 2)),
    ):
        size = sized("big.safetensors", read_preset("full-bf16", overrides))
        assert (size.on_card / GB, size.offloaded / GB) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("words", "ram"),
    [([], "6.00 GB"), (["keep_best_decay=0"], "2.00 GB"), (["offload_state=true"], "10.00 GB")],
)
def test_keep_best_takes_ram_alone(words, ram, capsys):
    header_only("big.safetensors", weight=[2**15, 2**15])
    assert main(["memory", "big.safetensors", "full-bf16", "keep_best=true", *words]) == 0
    assert f"| {ram} |\n" in capsys.readouterr().out
    off, on = (sized("big.safetensors", read_preset("full-bf16", [*words, f"keep_best={each}"])) for each in (0, 1))
    assert (off.best, off.on_card) == (0, on.on_card)


def test_a_pipeline_is_read_once_whatever_its_shards_and_variants(capsys):
    for name in ("model-00001-of-00002", "model-00002-of-00002", "model.fp16"):
        header_only(f"flux/transformer/{name}.safetensors", **{f"blocks.0.{name[-14:-9]}.weight": [1024, 512]})
    header_only("flux/text_encoder/model.safetensors", weight=[1024, 2048])
    header_only("flux/again.safetensors", weight=[4096, 4096])
    for name in ("model_index.json", "transformer/config.json", "text_encoder/config.json"):
        Path("flux", name).touch()
    assert main(["memory", "flux", "full-bf16"]) == 0
    said = capsys.readouterr().out
    assert "transformer: 1,048,576 weights in 2 tensors" in said
    assert "text_encoder (4.00 MB)" in said
    assert "Activations are not counted" in said
    assert main(["memory", "flux", "full-bf16", "--train", "transformer,text_encoder"]) == 0
    assert "3,145,728 weights" in capsys.readouterr().out
    Path("flux/transformer/model-00002-of-00002.safetensors").unlink()
    assert main(["memory", "flux", "full-bf16"]) == 2
    assert "model-00002-of-00002.safetensors is missing" in capsys.readouterr().err


def test_only_the_unet_of_a_single_file_checkpoint_is_trained(capsys):
    names = ("model.diffusion_model.a", "first_stage_model.a", "conditioner.embedders.1.a", "model_ema.a")
    header_only("sd.safetensors", **{name: [10, 10] for name in names})
    assert main(["memory", "sd.safetensors", "full-bf16"]) == 0
    assert capsys.readouterr().out.startswith("unet: 100 weights")


@pytest.mark.parametrize(
    ("words", "card", "verdict"),
    [
        (["full-bf16"], 8.1, "fits"),
        (["full-bf16"], 7, "fused_back_pass=true"),
        (["full-bf16"], 4.5, "fused_back_pass=true state_precision=int8_sr"),
        (["full-bf16+precision=fp32+fused_back_pass=true"], 7, "precision=bf16 stochastic_rounding=true"),
        (["full-bf16"], 2.6, "fused_back_pass=true offload_state=true"),
        (["lora-adamw", "lora_rank=4"], 1.5, "--frozen-bits 8"),
        (["full-bf16"], 1.5, "lora_rank=16 --frozen-bits 8"),
        (["lora-adamw", "lora_rank=4"], 0.4, "No setting"),
    ],
)
def test_the_change_that_is_named_fits(words, card, verdict, capsys):
    """2 GB of weights, and so 2 of gradients and 4 of state."""
    header_only("big.safetensors", **{f"blocks.{number}.weight": [2**13, 2**13] for number in range(16)})
    command = ["memory", "big.safetensors", "--card", str(card), "--reserve", "0"]
    assert main([*command, *words]) == 0
    said = capsys.readouterr().out.partition("On a card")[2]
    if verdict in ("fits", "No setting"):
        assert verdict in said
        return
    assert re.search("with: (.*)", said)[1] == verdict
    assert main([*command, *words[0].split("+"), *words[1:], *verdict.split()]) == 0
    assert " fits, " in capsys.readouterr().out


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[:30],
        lambda whole: whole[:-1],
        lambda whole: b"\xff" * 8 + whole[8:],
        lambda whole: whole.replace(b"[4, 4]", b"[4,-4]"),
        lambda whole: whole.replace(b"{", b"\xff", 1),
        lambda whole: b"version https://git-lfs.github.com/spec/v1\n",
    ],
)
def test_a_damaged_header_gets_a_clear_error(damage, capsys):
    header_only(path := Path("model.safetensors"), weight=[4, 4])
    path.write_bytes(damage(path.read_bytes()))
    assert main(["memory", str(path), "full-bf16"]) == 2
    assert "model.safetensors: it is cut off, damaged or not a safetensors file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nothing full-bf16", "no file or folder"),
        ("empty full-bf16", "no .safetensors file"),
        (". full-bf16", "several models"),
        ("a.safetensors lora-adamw lora_rank=4", "no linear layer"),
        ("a.safetensors lora-adamw lora_rank=4 lora_targets=to_q", "no layer's name ends in 'to_q'"),
        ("a.safetensors full-bf16 --train unet", "no part 'unet'"),
        ("a.safetensors full-bf16 --frozen-bits 8", "under a LoRA"),
        ("a.safetensors full-bf16 --card 1", "above --reserve"),
        ("a.safetensors steps=3", "Name a config"),
        ("packed.safetensors full-bf16", "quantised"),
    ],
)
def test_what_cannot_be_sized_says_why(words, message, capsys):
    header_only("a.safetensors", **{"head.weight": [4, 4]})
    save_file({"a.weight": torch.zeros(64, 1, dtype=torch.uint8), "a.absmax": torch.ones(2)}, "packed.safetensors")
    Path("empty").mkdir()
    assert main(["memory", *words.split()]) == 2
    assert message in capsys.readouterr().err
