"""A file means what its own trainer would do with it. The expected values come from each trainer's source."""

import inspect
import json
import logging
import subprocess
import sys
import warnings
from importlib.util import find_spec
from pkgutil import resolve_name

import pytest
import torch
from hypothesis import given, settings, strategies as st

from stepforge import ConfigError, OptimizerConfig, load_preset
from stepforge.cli import main
from stepforge.presets import format_at, read_preset, write_back
from stepforge.trainer_files.common import libraries
from strategies import SEEDED
from support import quietly
from trainer_files import SAMPLES, easy, gui, kohya, onetrainer, pipe, sample, simple, toolkit, written


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_is_read_as_its_trainer_would_whatever_it_is_called(name, tmp_path):
    preset, expected = read_preset(sample(name, tmp_path).rename(tmp_path / "config.txt")), SAMPLES[name]
    assert (preset.origin.trainer, preset.optimizer.optimizer) == (expected.trainer, expected.optimizer)
    assert {key: preset.optimizer.settings()[key] for key in expected.settings} == expected.settings


def rate(value):
    return {"learning_rate": value}


OLD_BLOCK = {"optimizer": "ADAMW_ADV", "momentum": None}
FP32_BASE = dict(model_type="lora", base_model_precision="int8-quanto", base_model_default_dtype="fp32")
SCALED = dict(batch_size=4, gradient_accumulation_steps=9)
# The file, the entry, some settings, and words that the user must be told.
READINGS = [
    (kohya(""), "ADAMW", rate(2e-6), ""),
    (kohya("adamw8BIT", "min_8bit_size=10"), "ADAMW_8BIT", dict(min_8bit_size=10), ""),
    (kohya("PagedLion8bit"), "LION_8BIT", dict(is_paged=True, beta2=0.99), ""),
    (kohya("PagedAdamW32bit"), "ADAMW", {}, "Paging"),
    (kohya("SGDNesterov"), "SGD", dict(nesterov=True, momentum=0.9), ""),
    (kohya("DAdaptation"), "DADAPT_ADAM_PREPRINT", {}, ""),
    (kohya("DAdaptAdanIP"), "DADAPT_ADAN_IP", {}, ""),
    (kohya("RAdamScheduleFree"), "SCHEDULE_FREE_RADAM", dict(stochastic_rounding=False, use_library=False), ""),
    (kohya("NAdam", "decoupled_weight_decay=True"), "NADAM", dict(decoupled_decay=True), ""),
    (kohya("torch.optim.Adafactor", "eps=(None,0.1)"), "TORCH_ADAFACTOR", dict(eps=None, eps2=0.1), ""),
    (kohya("Adafactor"), "ADAFACTOR", dict(relative_step=True, scale_parameter=True), ""),
    (kohya("Adafactor", "relative_step=False warmup_init=True"), "ADAFACTOR", dict(relative_step=True), "warmup_init"),
    (kohya("Adafactor", "eps=(1e-20,0.1)"), "ADAFACTOR", dict(eps=1e-20, eps2=0.1), ""),
    (kohya("stepforge.Adafactor"), "ADAFACTOR", dict(relative_step=False, scale_parameter=False), ""),
    (kohya("adv_optm.AdamW_adv", "compiled_optimizer=True"), "ADAMW_ADV", dict(compile=True, beta2=0.999), ""),
    (kohya("Muon_adv", "adam_betas=0.5,0.6"), "MUON_ADV", dict(MuonWithAuxAdam=False), "whole path"),
    (kohya("came_pytorch.CAME", "betas=.5,.6,.7"), "CAME", dict(beta3=0.7, weight_decay=0), ""),
    (kohya("prodigyplus.ProdigyPlusScheduleFree", "eps=None"), "PRODIGY_PLUS_SCHEDULE_FREE", dict(eps=None), ""),
    (kohya("pytorch_optimizer.AdEMAMix"), "AdEMAMix", dict(weight_decay=0, decoupled_decay=False), ""),
    (kohya("bitsandbytes.optim.AdEMAMix8bit", "t_alpha=90"), "AdEMAMix_8BIT", dict(t_alpha=90, t_beta3=None), ""),
    (simple("bnb-ademamix", optimizer_config="t_beta3=90"), "AdEMAMix", dict(t_alpha=None, t_beta3=90), ""),
    (kohya("pytorch_optimizer.Lion", "weight_decouple=False"), "LION", {}, "nothing like weight_decouple"),
    (kohya("bitsandbytes.optim.Adam", "weight_decay=0.1"), "ADAMW", dict(weight_decay=0.1), "decouples"),
    (kohya("AdamW", "eps=1 eps=2"), "ADAMW", dict(eps=2), "twice"),
    ('[a]\noptimizer_type = "Lion"\n[b]\noptimizer_type = "AdamW"', "ADAMW", {}, "twice"),
    ("[optimizer]\nuse_lion_optimizer = true\nlearning_rate = 1e-5", "LION", rate(1e-5), ""),
    (kohya("AdamW", unet_lr=1e-4, text_encoder_lr=1e-5), "ADAMW", rate(1e-4), "text_encoder_lr = 1e-05"),
    (kohya("AdamW", unet_lr=0, text_encoder_lr=1e-5), "ADAMW", rate(1e-5), ""),
    (kohya("AdamW", unet_lr=1e-4, learning_rate=1e-3, network_train_text_encoder_only=True), "ADAMW", rate(1e-3), ""),
    (kohya("AdamW", learning_rate=0, learning_rate_te1=1e-5), "ADAMW", rate(1e-5), ""),
    (kohya("AdamW", block_lr="1e-3,1e-4"), "ADAMW", {}, "block_lr"),
    (kohya("Prodigy", dit="a", unet_lr=1.0), "PRODIGY", rate(2e-6), "ignores unet_lr"),
    (gui(unet_lr=0, text_encoder_lr=0), "ADAMW", rate(5e-4), ""),
    (gui(unet_lr=0, text_encoder_lr=1e-5), "ADAMW", rate(1e-5), ""),
    (gui(), "ADAMW", rate(5e-4), "no unet_lr"),
    (gui(unet_lr=1e-4, additional_parameters="--unet_lr=2e-4 --optimizer_type Lion"), "LION", rate(2e-4), "twice"),
    (gui(use_8bit_adam=True), "ADAMW", {}, ""),
    ({"use_8bit_adam": True}, "ADAMW_8BIT", rate(1e-5), ""),
    (
        dict(optimizer="Adafactor", optimizer_args="", flux1_checkbox=True, flux_fused_backward_pass=True),
        "ADAFACTOR",
        dict(fused_back_pass=True),
        "",
    ),
    (easy("lr_scheduler = 'cosine'"), "ADAMW", rate(1e-4), ""),
    (easy("optimizer_type = 'a.Lion'"), "CAME", {}, "turns every class path"),
    (easy("optimizer_type = 'Lion'", "[extra_args.args]\noptimizer_type = 'stepforge.SOAP'"), "SOAP", {}, ""),
    (easy("unet_lr = 1e-5", "[train_mode]\ntrain_mode = 'textual_inversion'"), "ADAMW", rate(1e-4), ""),
    ('--optimizer_type Lion --learning_rate 1e-5 --optimizer_args "betas=(0.8,0.9)"', "LION", dict(beta1=0.8), ""),
    ('python train_network.py --learning_rate 1e-5 "$@"', "ADAMW", rate(1e-5), r"$@"),
    ("python train_network.py --unet_lr 1e-5 \\\n# --sdpa \\\n  --optimizer_type Lion", "ADAMW", {}, "continuation"),
    ("python train_network.py `# fast` \\\n --unet_lr 1e-5 --unet_lr 2e-5", "ADAMW", rate(2e-5), ""),
    ("python train_db.py --learning_rate 1e-5\npython train_db.py --learning_rate 1e-6", "ADAMW", rate(1e-5), "first"),
    (
        "python make_train_data.py --size 1\ncp train_db.py a\npython train_db.py --learning_rate 1e-5",
        "ADAMW",
        rate(1e-5),
        "",
    ),
    (kohya("dadaptation.DAdaptAdam"), "DADAPT_ADAM", {}, "would not run"),
    (
        gui(optimizer="Adafactor", flux1_checkbox=True, flux_fused_backward_pass=True),
        "ADAFACTOR",
        dict(fused_back_pass=False),
        "",
    ),
    (onetrainer(unet=rate(8e-5)), "ADAMW", rate(8e-5), "learning_rate = 0.0001"),
    (onetrainer("FLUX_DEV_1", unet=rate(8e-5), transformer=rate(2e-5)), "ADAMW", rate(2e-5), ""),
    (onetrainer("FLUX_DEV_1", prior=rate(2e-5)), "ADAMW", rate(2e-5), ""),
    (onetrainer("STABLE_CASCADE_1", prior=rate(2e-5), transformer=rate(1)), "ADAMW", rate(2e-5), ""),
    (onetrainer(unet={"train": False, **rate(1)}, text_encoder=rate(2e-5)), "ADAMW", rate(2e-5), ""),
    (onetrainer(training_method="EMBEDDING", unet=rate(1), embedding_learning_rate=1e-3), "ADAMW", rate(1e-3), ""),
    (onetrainer(learning_rate_scaler="GLOBAL_BOTH", **SCALED), "ADAMW", rate(6e-4), "learning_rate_scaler"),
    (onetrainer(learning_rate_scaler="GRADIENT_ACCUMULATION", **SCALED), "ADAMW", rate(3e-4), ""),
    (onetrainer(optimizer={"optimizer": "ADAMW_ADV"}), "ADAMW_ADV", dict(beta1=0.9), ""),
    (onetrainer(optimizer=OLD_BLOCK), "ADAMW_ADV", dict(beta1=0, use_bias_correction=True), ""),
    (onetrainer(optimizer={"optimizer": "LION", "cautious": True}), "LION", dict(cautious=False), "do not apply"),
    (onetrainer(optimizer={"optimizer": "LION", **rate(1)}), "LION", rate(1e-4), "no rate from"),
    (onetrainer(optimizer={"optimizer": "SCHEDULE_FREE_ADAMW"}), "SCHEDULE_FREE_ADAMW", dict(warmup_steps=200), ""),
    (toolkit(), "ADAMW", dict(learning_rate=1e-6, eps=1e-6), ""),
    (toolkit(optimizer="PRODIGY_ADV", lr=1e-4), "PRODIGY", dict(learning_rate=1, eps=1e-6, slice_p=1), "start of"),
    (toolkit(optimizer="lion8bit"), "LION_8BIT", dict(beta2=0.99), ""),
    (toolkit(optimizer="adafactor"), "ADAFACTOR", dict(relative_step=False, scale_parameter=False), ""),
    (toolkit(optimizer="dadaptation", lr=1), "DADAPT_ADAM", dict(eps=1e-6), ""),
    (toolkit(optimizer="dadaptationadam", lr=1), "DADAPT_LION", {}, "DAdaptLion"),
    (toolkit(optimizer_params={"eps": 1e-8}), "ADAMW", dict(eps=1e-6), "refuses another"),
    (toolkit(lr=1e-4, unet_lr=1e-3), "ADAMW", rate(1e-4), "ignores unet_lr"),
    (toolkit({"network": None, "embedding": {"tokens": 1}}, lr=1e-4, embedding_lr=1e-3), "ADAMW", rate(1e-3), ""),
    ({"model_family": "flux"}, "ADAMW_BF16", dict(learning_rate=4e-7, eps=1e-6, beta1=0.9), "of its momentum"),
    (simple("adamw_bf16", **FP32_BASE), "ADAMW", dict(beta2=0.99, weight_decay=0), "builds optimi-adamw"),
    (simple("adamw_bf16", **FP32_BASE | {"base_model_precision": "nf4-bnb"}), "ADAMW_BF16", {}, ""),
    (simple("prodigy", model_type="lora"), "PRODIGY_PLUS_SCHEDULE_FREE", {}, "without the averaged weights"),
    (pipe("ScheduleFreeAdamW"), "SCHEDULE_FREE_ADAMW", {}, "name stepforge-schedule_free_adamw"),
    (kohya("AdamWScheduleFree", pretrained_model_name_or_path="a"), "SCHEDULE_FREE_ADAMW", {}, "without the averaged"),
    (pipe("AdamW8bitKahan", "weight_decay = 0.01"), "ADAMW_8BIT", dict(weight_decay=0), "does nothing with"),
    (kohya("SGDNesterov8bit"), "SGD_8BIT", dict(nesterov=False, momentum=0.9), "nothing with nesterov"),
    (kohya("LoraEasyCustomOptimizer.came.CAME"), "CAME", dict(stochastic_rounding=True, weight_decay=0), "vectors"),
    (kohya("LoraEasyCustomOptimizer.rmsprop.RMSProp", ["betas=0.5"]), "ADAMW", dict(beta1=0, beta2=0.5), "momentum"),
    # Values that the trainer reads otherwise than they look.
    (kohya("Adafactor", ["relative_step=False,"]), "ADAFACTOR", dict(relative_step=True), "the comma after it"),
    (gui(optimizer_args='"amsgrad=False", "eps=0.1"', unet_lr=1e-4), "ADAMW", dict(amsgrad=True), "the comma after"),
    ("python train_db.py --optimizer_args amsgrad=False, eps=1", "ADAMW", dict(amsgrad=True), "the comma after it"),
    (easy("", "[optimizer_args.args.optimizer_args]\namsgrad = 'False,'"), "ADAMW", dict(amsgrad=True), "the comma"),
    (kohya("AdamW", ["amsgrad='False'"]), "ADAMW", dict(amsgrad=True), "is a text"),
    (toolkit(optimizer_params={"amsgrad": "false"}), "ADAMW", dict(amsgrad=True), "is a text"),
    (pipe("adamw", "amsgrad = 'false'"), "ADAMW", dict(amsgrad=True), "is a text"),
    (simple("torch-adamw", optimizer_config="amsgrad=no"), "ADAMW", dict(amsgrad=True), "is a text"),
    (
        simple("adamw_bf16", optimizer_config="eps=0.1, weight_decay=0.5"),
        "ADAMW_BF16",
        dict(weight_decay=0.01),
        "space",
    ),
    (pipe("stepforge-adamw", "amsgrad = 'false'"), "ADAMW", dict(amsgrad=False), ""),
    (kohya("AdamW", ["weight_decay=0.1,"]), "ADAMW", dict(weight_decay=0.1), "makes a list of it"),
    (kohya("Adafactor", fused_backward_pass="false"), "ADAFACTOR", dict(fused_back_pass=True), "is a text"),
    (kohya("AdamW", ["eps=0.1 weight_decay=0.5"]), "ADAMW", dict(eps=0.1), "exactly one ="),
    (kohya("AdamW", ["amsgrad=true"]), "ADAMW", dict(amsgrad=True), "not written as Python"),
    (
        kohya("stepforge.AdamW", ["diagnostics=True", "diagnostics_dir='C:\\new'"]),
        "ADAMW",
        dict(diagnostics_dir="C:\new"),
        "two backslashes",
    ),
    # Keys that other trainers have too.
    (kohya("adamw8bit", model_family="Klein", dit="a"), "ADAMW_8BIT", dict(eps=1e-8), ""),
    (gui(optimizer="AdamW8bit", unet_lr=1e-4, model_family="a"), "ADAMW_8BIT", rate(1e-4), ""),
    (onetrainer(optimizer={"optimizer": "LION"}, model_family="a"), "LION", {}, ""),
    (simple("optimi-lion", network_dim=4, optimizer_type="AdamW"), "LION", {}, ""),
    ({"optimizer": "ADAMW_BF16", "learning_rate": 1e-4}, "ADAMW_BF16", dict(kahan_sum=False), ""),  # a preset of ours
    ({"optimizer": "adamw_bf16", "weight_decay": 0.5}, "ADAMW_BF16", dict(weight_decay=0.5), ""),
    ('"\\ufeffnote" = ""\n\'größe\' = 1\noptimizer_type = "Lion"', "LION", {}, ""),
    (simple("prodigy", **rate(1e-4)), "PRODIGY_PLUS_SCHEDULE_FREE", dict(learning_rate=1, split_groups_mean=True), ""),
    (
        simple("prodigy", prodigy_steps=9, optimizer_config="lr=0.5"),
        "PRODIGY_PLUS_SCHEDULE_FREE",
        dict(learning_rate=0.5, prodigy_steps=9),
        "",
    ),
    (simple("torch-adamw", optimizer_beta1=0.5), "ADAMW", dict(beta1=0.9), "only together"),
    (simple("torch-adamw", lr_scale=True, **rate(1e-4)), "ADAMW", rate(4e-4), "lr_scale"),
    (simple("torch-adamw", lr_scale=True, lr_scale_sqrt=True, **rate(1e-4)), "ADAMW", rate(2e-4), ""),
    (simple("bnb-adamw8bit-paged"), "ADAMW_8BIT", dict(eps=1e-6, is_paged=True), ""),
    (
        simple("optimi-adamw", optimizer_config="kahan_sum=false"),
        "ADAMW",
        dict(kahan_sum=False, weight_decay=0),
        "",
    ),
    (simple("optimi-lion", optimizer_release_gradients=True), "LION", dict(fused_back_pass=True), ""),
    (
        simple("soap", optimizer_config="shampoo_beta=-1,max_precond_dim=9"),
        "SOAP",
        dict(shampoo_beta=None, max_precondition_dim=9),
        "",
    ),
    ("model_family = 'flux'\noptimizer = 'ao-adamw8bit'", "ADAMW", dict(state_precision="int8_sr"), "torchao"),
    (pipe("adamw", ""), "ADAMW", rate(1e-3), "no bias"),
    (pipe("AdamW8bitKahan"), "ADAMW_8BIT", dict(kahan_sum=True), ""),
    (pipe("automagic", "weight_decay = 0.01"), "AUTOMAGIC", dict(learning_rate=1e-6, kahan_sum=True), ""),
    (pipe("Automagic", "lr = 1.0"), "AUTOMAGIC", rate(1e-6), "starts at 1e-06"),
    (toolkit(optimizer="automagic", lr=1e-4), "AUTOMAGIC", dict(learning_rate=1e-4, kahan_sum=False), ""),
    (toolkit(optimizer="automagic", lr=1e-3, optimizer_params={"max_lr": 1e-4}), "AUTOMAGIC", rate(1e-4), "max_lr"),
    (toolkit(ema_config={"use_ema": True, "ema_decay": 0.9}), "ADAMW", dict(ema_decay=0.9, ema_warmup=False), ""),
    (toolkit(ema_config={"ema_decay": 0.9}), "ADAMW", dict(ema_decay=0), ""),
    (toolkit(ema_config={"use_ema": True, "use_feedback": True}), "ADAMW", dict(ema_decay=0.999), "use_feedback"),
    (toolkit(optimizer="adagrad", ema_config={"use_ema": True}), "ADAGRAD", {}, "ema_config is left out"),
    (simple("soap", use_ema="true", ema_decay=0.9), "SOAP", dict(ema_decay=0), "applies use_ema itself"),
    (
        onetrainer(ema="CPU", ema_decay=0.9, clip_grad_norm=2),
        "ADAMW",
        dict(ema_decay=0, clip_grad_norm=0),
        "ema itself",
    ),
    (onetrainer(optimizer={"optimizer": "SOAP", "ema_decay": 0.9}), "SOAP", dict(ema_decay=0), "do not apply"),
    (onetrainer(optimizer={"optimizer": "SCHEDULE_FREE_SGD"}), "SCHEDULE_FREE_SGD", dict(momentum=0), ""),
    (kohya("AdamW", network_args=["loraplus_lr_ratio=4"]), "ADAMW", dict(loraplus_ratio=1), "loraplus_lr_ratio itself"),
    (gui(unet_lr=1e-4, loraplus_unet_lr_ratio=4), "ADAMW", dict(loraplus_ratio=1), "loraplus_unet_lr_ratio itself"),
    (kohya("stepforge.AdamW", "clip_grad_norm=2"), "ADAMW", dict(clip_grad_norm=2), "on top of max_grad_norm"),
    (kohya("stepforge.Lion8bit", "ema_decay=0.9"), "LION_8BIT", dict(ema_decay=0.9, beta2=0.99), "no saved model"),
    ("python train_db.py --learning_rate 1e-5 --max_grad_norm $CLIP", "ADAMW", rate(1e-5), ""),
    (pipe("offload"), "ADAMW", dict(offload_state=True), ""),
    (pipe("Prodigy", "bias_correction = true"), "PRODIGY", dict(learning_rate=1, use_bias_correction=True), ""),
    (pipe("adamw", top="force_constant_lr = 1e-5"), "ADAMW", rate(1e-5), ""),
    (
        pipe("adamw", "betas = [0.9, 0.9]\nbeta2_half_life = 4", "micro_batch_size_per_gpu = 2"),
        "ADAMW",
        dict(beta2=0.5**0.5),
        "",
    ),
    (
        pipe("adamw", "betas = [0.25, 0.81]\ngradient_release = true", "gradient_accumulation_steps = 2"),
        "ADAMW",
        dict(beta1=0.5, beta2=0.9, fused_back_pass=True),
        "",
    ),
    ({"optimizer": {"optimizer": "PRODIGY"}}, "PRODIGY", dict(learning_rate=1, slice_p=11), ""),  # a preset of ours
]


@pytest.mark.parametrize(("content", "entry", "expected", "words"), READINGS)
def test_a_trainers_rule_is_followed_and_an_unedited_write_changes_nothing(
    content, entry, expected, words, tmp_path, caplog
):
    path = written(content, tmp_path)
    with caplog.at_level(logging.INFO, "stepforge"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        preset = read_preset(path)
    assert preset.optimizer.optimizer == entry
    assert {key: preset.optimizer.settings()[key] for key in expected} == pytest.approx(expected)
    assert words in " ".join([*caplog.messages, *(str(each.message) for each in caught)])
    before = path.read_bytes()
    write_back(preset, path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (kohya("LBFGS"), "'LBFGS' in stepforge"),
        (kohya("LoraEasyCustomOptimizer.compass.Compass"), "no optimizer that steps like.*amplified"),
        (simple("optimi-lion", fsdp_enable=True), "FSDP2, SimpleTuner builds adamw_schedulefree"),
        ({"nodes": [{"widgets_values": {"optimizer_type": "Lion"}}], "links": []}, "ComfyUI workflow.*does not read"),
        ({"7": {"class_type": "OptimizerConfig", "inputs": kohya("Lion")}}, "ComfyUI workflow.*does not read"),
        ({"cells": [], "nbformat": 4}, "notebook, which stepforge does not read"),
        ("[[datasets]]\nresolution = 512", "stepforge does not read"),
        ("import torch\ndef main(rate):\n    return {1: 2}\nx: y: z", "stepforge does not read"),
        ("#!/bin/sh\necho hello", "script with no command.*does not read"),
        (toolkit(optimizer="automagic2"), "'automagic2' in stepforge"),
        (toolkit(optimizer="adamw8bt"), "'adamw8bit'"),
        (toolkit(lr="${RATE}"), r"lr must be .*\$\{RATE\}"),
        ({"config": {"process": [{"type": "generate"}]}}, "no train section"),
        (simple("optimi-stableadamw"), "'optimi-stableadamw' in stepforge"),
        (simple("soap", optimizer_config="betas=0.9,0.9"), "key=value"),
        (pipe("GenericOptim"), "'GenericOptim' in stepforge"),
        (pipe("adamw_optimi", ""), "lr is missing"),
        (onetrainer(learning_rate_scaler="TWICE"), "learning_rate_scaler"),
        (onetrainer(unet=rate(-1)), r"unet\.learning_rate must be"),
        ("python train_network.py --learning_rate=${LR:-1e-4}", r"--learning_rate .*\$\{LR:-1e-4\}"),
        ("@echo off\npython train_network.py --optimizer_type %OPT%", "%OPT%"),
        ("python train_db.py" + " --a" * 30_000, "over 20000 words"),
        ("python train_network.py --config_file absent", r"absent\.toml"),
        ("python train_dreambooth_lora.py --optimizer prodigy --learning_rate 1", "which trainer"),
        ('lr_scheduler = "cosine"\n[optimizer]\nname = "lion"', "which trainer"),
        ({"__version": 10}, "which trainer"),
    ],
)
def test_what_cannot_be_read_is_named(content, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        load_preset(written(content, tmp_path))


def test_a_command_line_wins_over_its_config_file_and_only_the_script_is_edited(tmp_path):
    toml = sample("sd-scripts.toml", tmp_path)
    script = written("python sdxl_train_network.py --config_file sd-scripts --unet_lr 2e-4\n", tmp_path)
    assert (load_preset(script).learning_rate, load_preset(script).weight_decay) == (2e-4, 1e-3)
    write_back(read_preset(script, ["weight_decay=0.5"]), script)
    assert script.read_text().endswith('2e-4 --optimizer_args "relative_step=False" "weight_decay=0.5"\n')
    assert toml.read_text() == SAMPLES["sd-scripts.toml"].text


def test_a_config_file_is_found_where_the_script_goes_and_only_a_network_has_unet_lr(tmp_path):
    (tmp_path / "sub").mkdir()
    sample("sd-scripts.toml", tmp_path / "sub")
    script = written('cd "$(dirname "$0")"\n(cd sub && python sdxl_train.py --config_file sd-scripts.toml)\n', tmp_path)
    assert load_preset(script).learning_rate == 5e-4
    write_back(read_preset(script, ["lr=2e-6"]), script)
    assert script.read_text().endswith("sd-scripts.toml --learning_rate 2e-06)\n")
    with pytest.raises(ConfigError, match=r"fused_backward_pass in sd-scripts\.toml needs its own Adafactor"):
        write_back(read_preset(script, ["optimizer=RADAM"]), script)


def test_show_names_the_trainer_and_each_values_source(tmp_path, capsys):
    assert main(["show", str(sample("ai-toolkit.yaml", tmp_path)), "beta1=0.5"]) == 0
    out = capsys.readouterr().out
    rows = {
        line[2:].split()[0]: (line[0], " ".join(line[2:].split()[3:])) for line in out.splitlines() if " = " in line
    }
    assert "Read as a config for ai-toolkit." in out
    assert [rows[name] for name in ("learning_rate", "beta1", "beta2", "eps", "compile")] == [
        ("*", "the file: lr"),
        ("*", "an override"),
        (" ", "default in ai-toolkit"),
        (" ", "set by ai-toolkit"),
        (" ", "default in stepforge"),
    ]


def test_an_override_of_the_optimizer_drops_what_was_the_old_ones(tmp_path):
    path = sample("gui.json", tmp_path)
    assert load_preset(path, ["optimizer=ADAMW"]) == OptimizerConfig("ADAMW", beta2=0.98)


def test_the_released_names_of_the_formats_hold(tmp_path):
    names = ("gui.json", "easy.toml", "musubi.toml", "onetrainer-flat.json")
    assert [format_at(sample(name, tmp_path)) for name in names] == ["kohya"] * 3 + ["onetrainer"]


def test_reading_imports_no_torch(tmp_path):
    paths = [str(sample(name, tmp_path)) for name in SAMPLES]
    code = f"import sys, stepforge; [*map(stepforge.load_preset, {paths})]; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.parametrize("path", [path for path in libraries.classes() if not path.startswith("stepforge.")])
def test_the_table_of_classes_is_true_to_their_signatures(path):
    if not find_spec(path.partition(".")[0]) or path.startswith("timm") or path == "adv_optm.SinkSGD_adv":
        pytest.skip("it is not installed")
    if path == "torch.optim.Muon" and not hasattr(torch.optim, "Muon"):
        pytest.skip("torch.optim.Muon needs torch 2.9")
    built, signature = libraries.get(path), inspect.signature(resolve_name(path).__init__).parameters
    defaults = {name: each.default for name, each in signature.items() if each.default is not each.empty}
    # bitsandbytes has dropped two arguments, and pytorch_optimizer takes some as **kwargs.
    assert "kwargs" in signature or built.arguments.keys() - {"percentile_clipping", "block_wise"} <= defaults.keys()
    # adv_optm's own cns_a_bound is one of its corrected faults.
    for key in built.arguments.keys() & defaults.keys() - {"foreach", "cns_a_bound"}:
        theirs = list(defaults[key]) if isinstance(defaults[key], tuple) else defaults[key]
        assert built.argument(key, built.bare_settings()) == theirs, key
    assert all(defaults.get(key, value) == value for key, value in built.usual.items())
    assert built.rate in (None, defaults.get("lr"))


JUNK = st.sampled_from([None, True, -1, 0, 1e308, 10**300, "", "x", "$x", "a=b=c", [], [[]], ["x", 1], {}, {"a": {}}])


@pytest.mark.slow
@settings(SEEDED, max_examples=250)
@given(content=st.sampled_from([row[0] for row in READINGS if isinstance(row[0], dict)]), junk=JUNK, data=st.data())
def test_a_wrong_value_anywhere_is_at_worst_an_error(content, junk, data, tmp_path_factory):
    node = content = json.loads(json.dumps(content))
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 3))):
            break
        node = node[key]
    node[key] = junk
    assert_no_traceback(written(content, tmp_path_factory.mktemp("junk")))


@pytest.mark.slow
@settings(SEEDED, max_examples=250)
@given(
    name=st.sampled_from(list(SAMPLES)),
    place=st.floats(0, 1),
    cut=st.integers(0, 12),
    junk=st.text("\"'\\`^$#[]{}:,=-*& \n", max_size=2),
)
def test_damaged_text_is_at_worst_an_error(name, place, cut, junk, tmp_path_factory):
    text = SAMPLES[name].text
    at = int(place * len(text))
    assert_no_traceback(written(text[:at] + junk + text[at + cut :], tmp_path_factory.mktemp("damaged")))


def assert_no_traceback(path):
    before = path.read_bytes()
    assert main(["show", str(path)]) in (0, 2)
    status = main(["export", "ADAMW", "weight_decay=0.5", "lr=1e-3", "--into", str(path)])
    assert path.read_bytes() == before if status == 2 else quietly(load_preset, path).settings()["weight_decay"] == 0.5
