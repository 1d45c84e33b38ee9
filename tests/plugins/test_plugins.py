"""ai-toolkit, SimpleTuner and diffusion-pipe, attached: from what `export` writes to the optimizer that they build."""

import json
import logging
import sys
from argparse import Namespace
from contextlib import nullcontext

import pytest
import tomlkit
import torch

import stepforge
from cases import params_for
from stepforge import ConfigError, OptimizerConfig, StateError, StepforgeWarning, list_presets, load_preset, registry
from stepforge.diagnostics.history import read_history
from stepforge.notices import start_run
from stepforge.optimizers import CoreOptimizer
from stepforge.plugins.leaving.guard import ResumeStopped
from stepforge.presets.export import export
from stepforge.wrappers import innermost
from support import assert_same, clones, gap, make_params, quietly, run, through_file
from trainer_files import kohya, pipe, settings_in, simple, toolkit, written


def in_toolkit(trainer, params, data):
    train = data["config"]["process"][0]["train"]
    return trainer.get_optimizer(params, train["optimizer"], train["lr"], train.get("optimizer_params", {}))


def in_simpletuner(trainer, params, data, deepspeed=False):
    arguments, kind = trainer.determine_optimizer_class_with_config(
        Namespace(**{"optimizer_config": None, **data}), deepspeed
    )
    betas = {"betas": (data["optimizer_beta1"], data["optimizer_beta2"])} if "optimizer_beta1" in data else {}
    return kind(params, lr=data["learning_rate"], **arguments | betas)


def in_kohya(trainer, params, data):
    usual = dict(fused_backward_pass=False, gradient_accumulation_steps=1, mixed_precision="no")
    return trainer.get_optimizer(Namespace(**usual | data), params)[2]


TRAINERS = {
    "ai-toolkit": (toolkit(optimizer="adamw", lr=0.01), in_toolkit),
    "simpletuner": (simple("torch-adamw", learning_rate=0.01), in_simpletuner),
    "diffusion-pipe": (
        pipe("adamw", "lr = 0.01"),
        lambda trainer, params, data: trainer.start(params, **data["optimizer"]),
    ),
}
each_trainer = pytest.mark.parametrize("trainer_name", TRAINERS)


def data_in(path):
    text = path.read_text()
    return json.loads(text) if text.startswith("{") else tomlkit.parse(text).unwrap()


def with_name(trainer_name, name):
    content = TRAINERS[trainer_name][0]
    text = content if isinstance(content, str) else json.dumps(content)
    return text.replace("torch-adamw", "adamw").replace("adamw", name)


@pytest.mark.parametrize("trainer_name", [*TRAINERS, "sd-scripts"])
def test_every_preset_that_is_exported_is_what_the_trainer_then_builds(trainer_name, attached, tmp_path):
    trainer, build = attached(trainer_name), TRAINERS[trainer_name][1] if trainer_name in TRAINERS else in_kohya
    content = with_name(trainer_name, "stepforge-tiger") if trainer_name in TRAINERS else kohya("SGD")
    for preset in list_presets():
        config = quietly(load_preset, preset, ["fused_back_pass=false", "orthograd=true"])
        path = written(content, tmp_path)
        assert "left out" not in " ".join(quietly(export, config, path))
        assert settings_in(path) == config.settings(), preset
        built = quietly(build, trainer, params_for(config.optimizer), data_in(path))
        reference = quietly(stepforge.create_optimizer, params_for(config.optimizer), config)
        assert (type(innermost(built)), built.defaults) == (type(innermost(reference)), reference.defaults), preset


@pytest.mark.parametrize("trainer_name", [*TRAINERS, "sd-scripts"])
def test_diagnostics_that_are_exported_into_a_trainers_file_are_recorded(trainer_name, attached, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    trainer, build = attached(trainer_name), TRAINERS[trainer_name][1] if trainer_name in TRAINERS else in_kohya
    path, folder = (
        written(
            TRAINERS[trainer_name][0] if trainer_name in TRAINERS else kohya("AdamW8bit", learning_rate=1e-4), tmp_path
        ),
        tmp_path / "my records",
    )
    quietly(export, quietly(load_preset, path, ["diagnostics=true", f"diagnostics_dir={folder}"]), path)
    params = make_params()
    run(quietly(build, trainer, params, data_in(path)), params, 1)
    assert len(read_history(folder).layers) == len(params)


@each_trainer
def test_every_entry_and_preset_can_be_named(trainer_name, attached, tmp_path):
    trainer = attached(trainer_name)
    for name in (*list_presets(), *(entry.name for entry in registry.entries() if entry.on_core)):
        expected = quietly(load_preset, name).entry if name in list_presets() else registry.get(name)
        rate = 0.5 if expected.learning_rate_free or expected.takes_pairs else 2e-4
        path = written(with_name(trainer_name, f"stepforge-{name.lower()}").replace("0.01", str(rate)), tmp_path)
        built = quietly(TRAINERS[trainer_name][1], trainer, params_for(expected.name), data_in(path))
        assert quietly(load_preset, path).entry is expected
        assert (innermost(built).algorithm, built.defaults["lr"]) == (expected.factory.class_name, rate)


@each_trainer
def test_a_trainer_that_is_not_attached_builds_nothing_for_our_names(trainer_name, attached, tmp_path):
    data = data_in(written(with_name(trainer_name, "stepforge-prodigy_adv"), tmp_path))
    with pytest.raises((KeyError, AttributeError), match="stepforge-prodigy_adv"):
        TRAINERS[trainer_name][1](attached(trainer_name, attached=False), [], data)


@each_trainer
def test_its_own_adamw_is_taken_over_only_on_request(trainer_name, attached, tmp_path):
    content, build = TRAINERS[trainer_name]
    export(OptimizerConfig("ADAMW", weight_decay=0.2, beta2=0.9), path := written(content, tmp_path))
    theirs, ours = make_params(), make_params()
    stock, taken = (
        build(attached(trainer_name), theirs, data_in(path)),
        build(attached(f"{trainer_name}:all"), ours, data_in(path)),
    )
    assert (type(stock), type(taken)) == (torch.optim.AdamW, stepforge.AdamW)
    assert gap(run(taken, ours, 4), run(stock, theirs, 4)) < 1e-5


@pytest.mark.parametrize(
    ("trainer_name", "content"),
    [
        ("simpletuner", simple("adamw_bf16", learning_rate=0.01, optimizer_config="eps=0.1")),
        ("simpletuner", simple("optimi-lion", learning_rate=0.01)),
        ("ai-toolkit", toolkit(optimizer="prodigy", lr=1.0, optimizer_params={"d_coef": 2})),
        ("diffusion-pipe", pipe("adamw", "lr = 0.01\namsgrad = true")),
        ("sd-scripts", kohya("Adafactor", ["relative_step=False"], learning_rate=0.01)),
    ],
)
def test_a_takeover_builds_what_the_file_reads_as(trainer_name, content, attached, attach, tmp_path):
    attach(trainer_name)
    path, build = written(content, tmp_path), TRAINERS[trainer_name][1] if trainer_name in TRAINERS else in_kohya
    built = build(attached(f"{trainer_name}:all"), params := make_params(), data_in(path))
    reference = stepforge.create_optimizer(make_params(), load_preset(path))
    assert (type(built), built.defaults) == (type(reference), reference.defaults)
    assert params[0].dtype == (torch.bfloat16 if "adamw_bf16" in path.read_text() else torch.float32)  # as its own has


@pytest.mark.parametrize(
    ("trainer_name", "edit"),
    [
        ("ai-toolkit", ("setup_ema", "start_average")),
        ("simpletuner", ("use_deepspeed_optimizer", "by_deepspeed")),
        ("diffusion-pipe", ("client_optimizer", "factory")),
    ],
)
def test_an_unknown_version_runs_its_own_optimizers_and_none_of_ours(
    trainer_name, edit, attached, tmp_path, caplog, capsys
):
    trainer, (content, build) = attached(f"{trainer_name}:all", edit), TRAINERS[trainer_name]
    assert (caplog.text + capsys.readouterr().err).count("Until stepforge is upgraded") == 1
    assert not isinstance(build(trainer, make_params(), data_in(written(content, tmp_path))), CoreOptimizer)
    with pytest.raises((ConfigError, KeyError, AttributeError), match=r"stepforge-tiger|This run is refused"):
        build(trainer, make_params(), data_in(written(with_name(trainer_name, "stepforge-tiger"), tmp_path)))


@pytest.mark.parametrize(
    "content",
    [
        lambda file: toolkit(optimizer="stepforge", lr=1, optimizer_params={"preset": file, "d0": 0.5}),
        lambda file: simple("stepforge", learning_rate=1, optimizer_config=f"preset={file},d0=0.5"),
        lambda file: pipe("stepforge", f"preset = '{file}'\nd0 = 0.5"),
        lambda file: kohya("stepforge.Optimizer", [f"preset={file!r}", "d0=0.5"], learning_rate=1),
    ],
)
def test_a_file_that_names_a_preset_keeps_it_through_an_edit_and_drops_it_on_a_switch(content, tmp_path):
    stepforge.save_preset(OptimizerConfig("PRODIGY_ADV", d_coef=2, beta1=0.5), preset := tmp_path / "my set-1.json")
    path = written(content(str(preset)), tmp_path)
    export(OptimizerConfig("PRODIGY_ADV", d_coef=1, beta2=0.7), path)
    expected = OptimizerConfig("PRODIGY_ADV", d_coef=1, beta1=0.5, beta2=0.7, d0=0.5)
    assert settings_in(path) == expected.settings() and "my set-1.json" in path.read_text()
    export(OptimizerConfig("ADAMW"), path)
    assert load_preset(path).optimizer == "ADAMW" and "preset" not in path.read_text().replace(str(tmp_path), "")


def test_what_a_files_preset_sets_is_kept_and_named_as_its_own_settings_are(tmp_path, caplog):
    path = written(toolkit(optimizer="stepforge-lora-plus-ema", lr=1e-4), tmp_path)
    for config in (load_preset("lora-adamw"), OptimizerConfig("LION_ADV")):
        caplog.clear()
        export(config, path)
        assert load_preset(path).loraplus_ratio == 4 and "loraplus_ratio=4" in caplog.text


@pytest.mark.parametrize(
    ("content", "name", "clips"),
    [
        (toolkit(optimizer="adafactor", lr=1e-4), "ADAFACTOR", True),
        (toolkit(optimizer="prodigy", lr=1e-4), "PRODIGY", False),
        (simple("prodigy", learning_rate=1e-4), "PRODIGY_PLUS_SCHEDULE_FREE", True),
    ],
)
def test_what_a_trainer_did_for_its_own_name_is_kept_or_told(content, name, clips, tmp_path):
    before = settings_in(path := written(content, tmp_path))
    said = " ".join(quietly(export, OptimizerConfig(name, compile=True), path))
    assert settings_in(path) == {**before, "compile": True, "stochastic_rounding": True}
    assert ("now clips gradients" in said) == clips
    assert ("stochastic_rounding is now on" in said) != before["stochastic_rounding"]


def test_a_file_that_is_its_own_preset_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="leads back to the same file"):
        load_preset(written(pipe("stepforge", f"preset = '{tmp_path / 'config'}'"), tmp_path))


def test_ai_toolkit_is_not_left_to_match_our_entry_by_its_start(attached):
    trainer = attached("ai-toolkit")
    with pytest.raises(ConfigError, match="write stepforge-prodigy_adv"):
        trainer.get_optimizer([], "PRODIGY_ADV")
    assert trainer.get_optimizer([], "prodigy") == "its own Prodigy"
    optimizer = trainer.get_optimizer(make_params(), "stepforge-prodigy_adv", 0.5, {"d0": 0.1})
    assert optimizer.get_learning_rates() == [0.05]


@pytest.mark.filterwarnings("ignore")
def test_ai_toolkit_cannot_silence_us(attached, capsys):
    trainer = attached("ai-toolkit")
    logging.disable(logging.WARNING)
    try:
        start_run()
        for _ in range(2):
            trainer.get_optimizer(make_params(), "stepforge-lora-adamw", 0.5, {})
    finally:
        logging.disable(logging.NOTSET)
    said = capsys.readouterr().err
    assert (said.count("is implausible"), said.count("The rate is the trainer's")) == (1, 2)


def averages_after(steps):
    params = make_params()
    run(optimizer := stepforge.Optimizer(params, 0.01, optimizer="SCHEDULE_FREE_ADAMW"), params, steps)
    optimizer.eval()
    return params


def test_ai_toolkit_samples_and_saves_the_average_and_resumes_from_it(attached, tmp_path):
    start = attached("ai-toolkit").BaseSDTrainProcess
    process = start(make_params(), tmp_path, "stepforge-schedule_free_adamw")
    run(process.optimizer, process.params, 3)
    assert_same(process.sample(), averages_after(3))
    resumed = start(clones(process.save()), tmp_path, "stepforge-schedule_free_adamw")
    run(resumed.optimizer, resumed.params, 2, start=3)
    assert_same(resumed.save(), averages_after(5))


@pytest.mark.parametrize(("damaged", "cause"), [(False, "is from Lion"), (True, "cannot be read")])
def test_ai_toolkit_stops_when_its_state_does_not_load(damaged, cause, attached, tmp_path):
    start = attached("ai-toolkit").BaseSDTrainProcess
    start(make_params(), tmp_path, "stepforge-lion").save()
    if damaged:
        (tmp_path / "optimizer.pt").write_bytes(b"cut")
    with pytest.raises(StateError, match=f"did not load.*{cause}"):
        start(make_params(), tmp_path, "stepforge-adamw")
    with nullcontext() if damaged else pytest.raises(ResumeStopped):  # its own stop only for state that is ours
        start(make_params(), tmp_path, "adamw")


@pytest.mark.parametrize(
    ("keys", "deepspeed", "cause"),
    [
        (dict(optimizer_release_gradients=True), False, "steps only optimi's"),
        (dict(optimizer_cpu_offload_method="torchao"), False, "offload_state"),
        ({}, True, "DeepSpeed would build"),
    ],
)
def test_simpletuner_is_not_left_to_skip_or_replace_ours(keys, deepspeed, cause, attached):
    with pytest.raises(ConfigError, match=cause):
        in_simpletuner(attached("simpletuner"), [], simple("stepforge-adamw", **keys), deepspeed)


def test_simpletuner_is_given_the_average_where_it_marks_evaluation(attached):
    simpletuner, params = attached("simpletuner"), make_params()
    data = simple("stepforge-schedule_free_adamw", learning_rate=0.01)
    trainer = simpletuner.Trainer(Namespace(**data), in_simpletuner(simpletuner, params, data))
    for start, steps in ((0, 3), (3, 2)):
        trainer.mark_optimizer_train()
        run(trainer.optimizer, params, steps, start)
        trainer.mark_optimizer_eval()
        assert_same(params, averages_after(start + steps))
    trainer.mark_optimizer_train()
    assert_same(simpletuner.get_peft_model_state_dict(params), averages_after(5))
    trainer.mark_optimizer_train()
    trainer._fsdp2_full_export_failure_guard()  # the export of a whole model follows
    assert_same(params, averages_after(5))


def test_simpletuner_has_the_keys_of_eval_mode_when_it_loads_shards(attached):
    simpletuner, params, found = attached("simpletuner"), make_params(), []
    data = simple("stepforge-schedule_free_adamw", learning_rate=0.01, use_fsdp=True)
    optimizer = in_simpletuner(simpletuner, params, data)
    prepared = Namespace(optimizer=optimizer, eval=optimizer.eval, param_groups=optimizer.param_groups)
    trainer = simpletuner.Trainer(Namespace(**data), prepared)
    trainer.accelerator = Namespace(
        load_state=lambda input_dir="nowhere": found.extend(optimizer.state_dict()["state"][0]),
        register_load_state_pre_hook=lambda _: nullcontext(),
    )
    trainer.init_resume_checkpoint()
    assert "training_weights" in found
    assert_same(params, make_params())


def test_diffusion_pipe_evaluates_and_saves_the_average(attached):
    trainer, params = attached("diffusion-pipe"), make_params()
    optimizer = trainer.start(params, type="stepforge-schedule_free_adamw", lr=0.01)
    assert_same(trainer.evaluate(run(optimizer, params, 3)), averages_after(3))
    assert_same(trainer.Saver().save_model(run(optimizer, params, 2, start=3)), averages_after(5))


def test_gradient_release_steps_with_two_forward_passes_in_flight(attached):
    params = make_params([(4, 4)] * 2)
    attached("diffusion-pipe").start(params, type="stepforge-prodigy", d0=0.01, gradient_release=True)
    losses = [(params[0] @ params[1]).square().sum() for _ in range(2)]
    with pytest.warns(StepforgeWarning, match="do not share Prodigy's d"):
        losses[0].backward()
    once = clones(params)
    losses[1].backward()
    assert not any(map(torch.equal, params, once))


@pytest.mark.parametrize("name", ["adamw", "muon_adv", "radam"])
def test_reset_optimizer_params_takes_the_configs_settings_and_the_checkpoints_state(name, attached):
    trainer, params = attached("diffusion-pipe"), make_params()
    run(first := trainer.start(params, type=f"stepforge-{name}", lr=0.01, weight_decay=0.1), params, 2)
    second = trainer.start(params, resets=True, type=f"stepforge-{name}", lr=0.02, weight_decay=0.3)
    groups = second.param_groups.copy()
    second.load_state_dict(through_file(first.state_dict()))
    second.param_groups = groups
    assert [(group["lr"], group["weight_decay"]) for group in second.param_groups] == [(0.02, 0.3)]
    assert_same(second.state[params[0]], first.state[params[0]])


def test_diffusion_pipe_can_log_automagics_rates(attached):
    params = make_params([(4, 4)])
    run(optimizer := attached("diffusion-pipe").start(params, type="stepforge-automagic", lr=1e-6), params, 3)
    rate = optimizer._get_lr(optimizer.param_groups[0], optimizer.state[params[0]])
    assert rate.item() == optimizer.get_avg_learning_rate() > 1e-6
