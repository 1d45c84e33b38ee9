"""Which of an entry's two builds a trainer's file gets, and who does the jobs that both we and a trainer can do."""

import json

import pytest
import tomlkit

from stepforge import ConfigError, OptimizerConfig, load_preset
from stepforge.presets.export import export
from support import quietly
from trainer_files import (
    SAMPLES,
    easy,
    filled,
    gui,
    kohya,
    onetrainer,
    pipe,
    sample,
    settings_in,
    simple,
    toolkit,
    written,
)


def after_export(content, name, settings, folder):
    """The file's data, and the export's warnings."""
    path = written(content, folder)
    said = quietly(export, OptimizerConfig.from_settings(name, settings), path)
    return (tomlkit.parse if isinstance(content, str) else json.loads)(path.read_text()), " ".join(said)


@pytest.mark.parametrize(
    ("content", "uses_library"),
    [
        (kohya("AdamW8bit"), False),
        (kohya("bitsandbytes.optim.Lion8bit"), False),
        (kohya("stepforge.AdEMAMix8bit", "betas=(0.9,0.99,0.999) compiled_optimizer=True"), False),
        (kohya("schedulefree.AdamWScheduleFree"), False),
        (kohya("SGDScheduleFree", "foreach=False"), False),
        (kohya("prodigyplus.ProdigyPlusScheduleFree", "use_focus=True", learning_rate=1), False),
        (kohya("stepforge.Automagic", "eps=(1e-30,1e-3) lr_bump=1e-5"), False),
        (kohya("stepforge.AdamWScheduleFree", "ema_decay=0.9"), False),
        (kohya("stepforge.AdamW", "ema_decay=0.9 clip_grad_norm=1", dit="a", max_grad_norm=0), False),
        (toolkit(optimizer="automagic", optimizer_params={"eps": [1e-30, 1e-3]}), False),
        (toolkit(optimizer="adamw8bit", ema_config={"use_ema": True}), False),
        (simple("bnb-adamw8bit-paged"), False),
        (pipe("AdamW8bitKahan"), False),
        (filled("ADAMW_8BIT", block_wise=True, compile=True, fused_back_pass=True), False),
        (kohya("AdamW8bit", "percentile_clipping=5"), True),
        (kohya("RAdamScheduleFree", "foreach=True"), True),
        (filled("SCHEDULE_FREE_ADAMW", foreach=True), True),
        (toolkit(optimizer="lion8bit", optimizer_params={"block_wise": False}, ema_config={"use_ema": True}), True),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_file_reads_without_a_warning_and_needs_a_library_only_for_its_own_settings(content, uses_library, tmp_path):
    assert load_preset(written(content, tmp_path)).settings().get("use_library", False) == uses_library


@pytest.mark.parametrize(
    ("old", "name", "settings", "new", "arguments", "left_out"),
    [
        (kohya("Lion"), "ADAMW_8BIT", {}, "AdamW8bit", "", ""),
        (kohya("Lion"), "SCHEDULE_FREE_RADAM", {}, "schedulefree.RAdamScheduleFree", "", ""),
        (kohya("Lion"), "ADAMW_8BIT", dict(use_library=False), "stepforge.AdamW8bit", "", ""),
        (kohya("Lion"), "ADAMW_8BIT", dict(kahan_sum=True), "stepforge.AdamW8bit", "kahan_sum=True", ""),
        (kohya("AdamW8bit"), "ADAMW_8BIT", dict(stochastic_rounding=True), "stepforge.AdamW8bit", "", ""),
        (kohya("AdamW8bit"), "ADAMW_8BIT", dict(use_library=True), "AdamW8bit", "", ""),
        (
            kohya("PagedAdamW8bit"),
            "ADAMW_8BIT",
            dict(compile=True),
            "stepforge.AdamW8bit",
            "is_paged=True compiled_optimizer=True",
            "stochastic_rounding is now on",
        ),
        (
            kohya("stepforge.AdamW8bit", "eps=0.1 kahan_sum=True noise_seed=1"),
            "ADAMW_8BIT",
            dict(use_library=True),
            "AdamW8bit",
            "eps=0.1",
            "kahan_sum",
        ),
        (
            kohya("AdamW8bit", ["percentile_clipping=5"]),
            "ADAMW_8BIT",
            dict(compile=True),
            "AdamW8bit",
            "percentile_clipping=5",
            "compile",
        ),
        (
            kohya("RAdamScheduleFree"),
            "SCHEDULE_FREE_RADAM",
            dict(use_library=True, foreach=False),
            "RAdamScheduleFree",
            "foreach=False",
            "",
        ),
    ],
)
def test_kohya_gets_our_class_only_for_what_the_library_lacks(old, name, settings, new, arguments, left_out, tmp_path):
    data, said = after_export(old, name, settings, tmp_path)
    assert (data["optimizer_type"], {*data["optimizer_args"]}) == (new, {*arguments.split()})
    assert left_out in said and bool(said) == bool(left_out)


@pytest.mark.parametrize(
    ("content", "name", "settings"),
    [
        (toolkit(optimizer="adamw8bit"), "ADAMW_8BIT", dict(fused_back_pass=True)),
        (kohya("AdamWScheduleFree"), "SCHEDULE_FREE_ADAMW", dict(kahan_sum=True, use_library=True)),
        (filled("ADAMW_8BIT", block_wise=True), "ADAMW_8BIT", dict(stochastic_rounding=True)),
        (filled("SOAP"), "SOAP", dict(ema_decay=0.9)),
    ],
)
def test_what_the_trainers_build_lacks_is_named_and_changes_nothing(content, name, settings, tmp_path):
    _, said = after_export(content, name, settings, tmp_path)
    assert f"left out: {next(iter(settings))}." in said
    assert [path.name for path in tmp_path.iterdir()] == ["config"]


def test_onetrainer_says_when_a_switch_loses_the_rounding_that_was_asked_for(tmp_path):
    assert after_export(onetrainer(), "LION_8BIT", {}, tmp_path)[1] == ""
    assert "stochastic_rounding" in after_export(onetrainer(), "LION_8BIT", dict(stochastic_rounding=True), tmp_path)[1]


@pytest.mark.parametrize(
    ("old", "decay", "on", "new"),
    [
        ("adamw8bit", 0, True, {"type": "AdamW8bitKahan"}),
        (
            "adamw8bit",
            0.01,
            True,
            {"type": "stepforge-adamw_8bit", "kahan_sum": True, "weight_decay": 0.01, "lr": 1e-3},
        ),
        ("AdamW8bitKahan", 0.01, False, {"type": "adamw8bit", "weight_decay": 0}),
    ],
)
def test_kahan_sum_picks_diffusion_pipes_class_and_the_decay_that_acts_stays(old, decay, on, new, tmp_path):
    data, _ = after_export(pipe(old, f"weight_decay = {decay}"), "ADAMW_8BIT", dict(kahan_sum=on), tmp_path)
    assert data["optimizer"] == new


@pytest.mark.parametrize(
    ("content", "setting", "key"),
    [
        (kohya("AdamW"), "clip_grad_norm", "max_grad_norm"),
        (gui(unet_lr=1e-4, max_grad_norm=0), "clip_grad_norm", "max_grad_norm"),
        (toolkit(), "clip_grad_norm", "max_grad_norm"),
        (pipe("adamw"), "clip_grad_norm", "gradient_clipping"),
        (onetrainer(), "clip_grad_norm", "top-level clip_grad_norm"),
        (simple("torch-adamw", use_ema=True), "ema_decay", "use_ema"),
        (kohya("AdamW", network_args=["loraplus_unet_lr_ratio=4"]), "loraplus_ratio", "loraplus_unet_lr_ratio"),
        (gui(unet_lr=1e-4, loraplus_lr_ratio=4), "loraplus_ratio", "loraplus_lr_ratio"),
        (easy("", "[network_args.args.network_args]\nloraplus_lr_ratio = 4"), "loraplus_ratio", "loraplus_lr_ratio"),
    ],
)
def test_a_job_that_the_trainer_does_is_left_to_it(content, setting, key, tmp_path):
    _, said = after_export(content, "ADAMW", {setting: 0.5}, tmp_path)
    assert f"left out: {setting}." in said and f"has its own {key}." in said
    assert [path.name for path in tmp_path.iterdir()] == ["config"]


@pytest.mark.parametrize(
    ("content", "setting"),
    [
        (kohya("AdamW", max_grad_norm=0), "clip_grad_norm"),
        (gui(unet_lr=1e-4, additional_parameters="--max_grad_norm=0"), "clip_grad_norm"),
        (gui(unet_lr=1e-4, loraplus_lr_ratio=0), "loraplus_ratio"),
        (kohya("AdamW", dit="a"), "ema_decay"),
    ],
)
def test_a_job_that_the_trainer_does_not_do_goes_to_our_class(content, setting, tmp_path):
    data, said = after_export(content, "ADAMW", {setting: 0.5}, tmp_path)
    assert ("stepforge.AdamW" in data.values(), f"{setting}=0.5" in data["optimizer_args"]) == (True, True)
    assert said == "stochastic_rounding is now on, as stepforge.AdamW has it and AdamW did not."


def test_a_move_says_that_rounding_is_idle_beside_kahan_summation(tmp_path):
    path = written(simple("optimi-adamw"), tmp_path)
    (said,) = quietly(export, OptimizerConfig("ADAMW", diagnostics=True), path)
    assert said.startswith("stochastic_rounding is now on") and said.endswith("no effect while kahan_sum is on.")
    assert settings_in(path).items() >= {("kahan_sum", True), ("diagnostics", True)}


def test_sd_scripts_gets_a_class_that_refuses_to_lose_its_average(tmp_path, caplog):
    data, _ = after_export(kohya("AdamW8bit"), "ADAMW_8BIT", dict(ema_decay=0.5), tmp_path)
    assert data["optimizer_type"] == "stepforge.Optimizer" and "-m stepforge attach sd-scripts`" in caplog.text


ON = {"use_ema": True, "ema_decay": 0.9}


@pytest.mark.parametrize(
    ("old", "name", "settings", "new"),
    [
        (None, "ADAMW", dict(ema_decay=0.9), ON),
        (None, "LION", dict(ema_decay=0), None),
        ({"ema_decay": 0.9}, "ADAMW", dict(ema_decay=0.9), ON),
        (ON, "ADAMW", dict(ema_decay=0), {**ON, "use_ema": False}),
        (ON, "AUTOMAGIC", {}, ON),
        (ON, "ADAGRAD", {}, ON),
        (ON, "ADAMW_8BIT", dict(percentile_clipping=5), ON),
    ],
)
def test_ai_toolkits_average_changes_only_when_ema_decay_is_named(old, name, settings, new, tmp_path):
    data, said = after_export(toolkit(ema_config=old), name, settings, tmp_path)
    train = data["config"]["process"][0]["train"]
    assert (train["ema_config"], said) == (new, "")
    assert "ema_decay" not in train.get("optimizer_params", {})


def test_automagic_goes_into_a_job_with_its_own_start_and_comes_out_without_it(tmp_path):
    path = sample("ai-toolkit.yaml", tmp_path)
    export(OptimizerConfig("AUTOMAGIC", extra={"max_lr": 5e-4}), path)
    expected = OptimizerConfig("AUTOMAGIC", learning_rate=1e-6, ema_decay=0.999, extra={"max_lr": 5e-4})
    assert load_preset(path) == expected
    with pytest.raises(ConfigError, match=r"learning_rate=0.0005 \(set by ai-toolkit\)"):
        export(OptimizerConfig("AUTOMAGIC", learning_rate=1e-3), path)
    export(OptimizerConfig("ADAMW"), path)
    assert load_preset(path).learning_rate == OptimizerConfig("ADAMW").settings()["learning_rate"]
    assert SAMPLES["ai-toolkit.yaml"].text.partition("ema_config")[2] in path.read_text()


def test_a_run_without_a_scheduler_stays_so_until_its_optimizer_is_switched(tmp_path):
    data, said = after_export(kohya("AdamWScheduleFree"), "SCHEDULE_FREE_ADAMW", dict(orthograd=True), tmp_path)
    assert (data["optimizer_type"], data["optimizer_args"][-1]) == ("stepforge.Optimizer", "no_schedule=True")
    assert "no_schedule is now on" in said
    assert "no_schedule=True" not in after_export(data, "ADAMW", {}, tmp_path)[0]["optimizer_args"]
