"""What a OneTrainer user gets without choosing: rounding, compiling, Muon's auxiliary rate, the EMA and refusals."""

import json
import logging
import warnings

import pytest
import torch

from miniature_onetrainer import ON, WINDOWS, backup_of
from stepforge import ConfigError, OptimizerConfig, StepforgeWarning, export_onetrainer, load_preset, registry
from stepforge.cli import main
from stepforge.plugins.onetrainer import form
from stepforge.plugins.onetrainer.run import Run
from stepforge.trainer_files.onetrainer.keys import BLANKS, ROUND_TO_NEAREST, STOCK, can_take_over
from support import assert_same, clones, gap, make_params, quietly, run, through_file
from trainer_files import settings_in

TAKEN_OVER = [name for name in STOCK if can_take_over(registry.get(name))]


@pytest.fixture
def file_of(tmp_path):
    """Writes a config as OneTrainer's window saves it, or with only the keys that are given."""

    def write(name, data=None, *, is_short=False, **block):
        block = {**({} if is_short else BLANKS | WINDOWS.get(name, {})), "optimizer": name, **block}
        content = {"__version": 11, "training_method": "LORA", "learning_rate": 3e-4, **(data or {})}
        content |= {"optimizer": block} | ({} if is_short else {"optimizer_defaults": {name: block}})
        (path := tmp_path / "config.json").write_text(json.dumps(content))
        return path

    return write


def blocks_in(path):
    data = json.loads(path.read_text())
    return data["optimizer"], data["optimizer_defaults"][data["optimizer"]["optimizer"]]


def settings_of_run(onetrainer, path):
    config = onetrainer.TrainConfig().from_dict(json.loads(path.read_text()))
    return Run(onetrainer.plugin, config.to_dict()).config().settings()


def rounds(optimizer):
    (value,) = {group["stochastic_rounding"] for group in optimizer.param_groups}
    return value


# Rounding


@pytest.mark.parametrize("name", TAKEN_OVER)
def test_a_takeover_rounds_stochastically_and_its_window_has_one_switch_for_that(name, onetrainer):
    key = "stepforge_rounding" if name in ROUND_TO_NEAREST else "stochastic_rounding"
    assert rounds(onetrainer.create(name, make_params(), **ON))
    assert not rounds(onetrainer.create(name, make_params(), **ON, **{key: False}))
    entry, switches = registry.get(name), {"stepforge_rounding", "stochastic_rounding"}
    offered, theirs = (
        form.specs_of(onetrainer.plugin, entry),
        {*WINDOWS[name]} - {*form.moved_keys(onetrainer.plugin, entry)},
    )
    for switch, acting in (("on", {key}), ("off", switches & WINDOWS[name].keys())):
        view = form.form_of(Run(onetrainer.plugin, onetrainer.config(name, use_stepforge=switch).to_dict()), offered)
        assert switches & ({key for key, field in view.fields.items() if field.enabled} | theirs) == acting


@pytest.mark.parametrize("name", ROUND_TO_NEAREST)
@pytest.mark.parametrize("is_short", [False, True])
def test_a_file_rounds_to_nearest_unless_it_is_taken_over(name, is_short, file_of):
    def reads(**block):
        return settings_in(file_of(name, is_short=is_short, **block))["stochastic_rounding"]

    assert not reads() and not reads(stepforge_rounding="on") and reads(stochastic_rounding=True)
    assert reads(use_stepforge="on") and not reads(
        use_stepforge="on", stepforge_rounding="off", stochastic_rounding=True
    )


@pytest.mark.parametrize("name", [name for name in TAKEN_OVER if "stochastic_rounding" not in WINDOWS[name]])
def test_so_does_one_whose_own_build_has_no_such_switch(name, file_of):
    assert not settings_in(file_of(name))["stochastic_rounding"]
    assert settings_in(file_of(name, use_stepforge="on"))["stochastic_rounding"]


@pytest.mark.parametrize("asked", [dict(stepforge_rounding="on"), dict(stochastic_rounding=True)], ids=str)
def test_a_run_that_rounded_to_nearest_goes_on_so_until_it_is_asked(asked, onetrainer, caplog):
    params = make_params(dtype=torch.bfloat16)
    whole = onetrainer.create("ADAMW", params, **ON, stepforge_rounding="off")
    run(latest := whole, params, 2)
    for start in (2, 4):
        caplog.clear()
        own = clones(params)
        latest = onetrainer.create("ADAMW", own, backup_of(latest, "ADAMW"), **ON)
        assert 'set stepforge_rounding to "on"' in caplog.text and "differ" not in caplog.text
        assert_same(run(latest, own, 2, start), run(whole, params, 2, start))
    latest = onetrainer.create("ADAMW", own, backup_of(latest, "ADAMW"), **ON, **asked)
    assert rounds(latest) and "stochastic_rounding False -> True" in caplog.text
    assert rounds(onetrainer.create("ADAMW", own, backup_of(latest, "ADAMW"), **ON))


def test_a_bad_word_for_rounding_is_refused(onetrainer):
    with pytest.raises(ConfigError, match="stepforge_rounding must be on, off or default, not 'maybe'"):
        onetrainer.create("ADAMW", make_params(), **ON, stepforge_rounding="maybe")


def test_an_export_writes_the_rounding_key_that_acts(file_of, updated):
    path = file_of("ADAMW", use_stepforge="on", fused=True)
    export_onetrainer(OptimizerConfig("ADAMW", beta1=0.5), path)
    assert all(block["fused"] and "stepforge_rounding" not in block for block in blocks_in(path))
    for wanted, word in ((False, "off"), (True, "on")):
        export_onetrainer(OptimizerConfig("ADAMW", stochastic_rounding=wanted), path)
        assert [block["stepforge_rounding"] for block in blocks_in(path)] == [word] * 2
    export_onetrainer(OptimizerConfig("CAME", stochastic_rounding=False), path := file_of("ADAMW_ADV"))
    assert not settings_in(path)["stochastic_rounding"]
    assert not settings_of_run(updated(takes_all=True), path)["stochastic_rounding"]


# Compiling


@pytest.mark.parametrize(
    ("name", "block", "meant"),
    [
        ("ADAMW", {}, "auto"),
        ("ADAMW", dict(stepforge_compile=False), False),
        ("SOAP", {}, "auto"),
        ("SOAP", dict(compile=False), False),
        ("ADAMW_ADV", {}, False),
        ("ADAMW_ADV", dict(compile=True), True),  # OneTrainer's own switch asks for torch.compile
    ],
)
def test_a_compile_switch_of_ours_means_auto(name, block, meant, onetrainer, file_of):
    path = file_of(name, is_short=True, use_stepforge="on", **block)
    assert settings_of_run(onetrainer, path)["compile"] == settings_in(path)["compile"] == meant
    offered = form.specs_of(onetrainer.plugin, registry.get(name))
    assert all(field.is_switch for field in offered.values() if field.option.name == "compile")


@pytest.mark.parametrize("before", ["ADAMW", "LION_ADV"])
@pytest.mark.parametrize("preset", ["lora-adamw", "lora-muon", "lora-prodigy", "full-bf16"])
def test_an_exported_preset_inherits_none_of_its_windows_defaults(preset, before, onetrainer, file_of):
    remembered = {name: {**BLANKS, **WINDOWS[name], "optimizer": name} for name in ("ADAMW_ADV", "MUON_ADV")}
    data = json.loads((path := file_of(before)).read_text())
    path.write_text(json.dumps({**data, "optimizer_defaults": remembered}))
    quietly(export_onetrainer, load_preset(preset), path)
    assert [block["compile"] for block in blocks_in(path)] == [True, True]
    for settings in (settings_in(path), settings_of_run(onetrainer, path)):
        assert (settings["compile"], settings["stochastic_rounding"]) == ("auto", True)
        assert settings.get("muon_adam_lr") is None


def test_an_edit_of_the_same_optimizer_keeps_its_windows_defaults_unless_it_names_them(file_of, caplog):
    caplog.set_level(logging.INFO, "stepforge")
    export_onetrainer(OptimizerConfig("MUON_ADV", beta1=0.5), path := file_of("MUON_ADV"))
    assert "add compile=auto muon_adam_lr=null" in caplog.text
    assert [(block["compile"], block["muon_adam_lr"]) for block in blocks_in(path)] == [(False, 1e-6)] * 2
    assert main(["export", "lora-muon", "compile=auto", "muon_adam_lr=null", "--onetrainer", str(path)]) == 0
    assert [(block["compile"], block["muon_adam_lr"]) for block in blocks_in(path)] == [(True, None)] * 2


def test_each_value_of_compile_can_follow_each_other(file_of):
    path = file_of("ADAMW_ADV")
    for value in ("auto", True, "auto", False, True, False):
        export_onetrainer(OptimizerConfig("ADAMW_ADV", compile=value), path)
        assert settings_in(path)["compile"] == value
    with pytest.warns(StepforgeWarning, match="reads as compile=auto"):
        export_onetrainer(OptimizerConfig("ADAMW", compile=True), path := file_of("ADAMW", **ON))
    assert [block["stepforge_compile"] for block in blocks_in(path)] == [True, True]


@pytest.mark.parametrize("name", [name for name in TAKEN_OVER if "warmup_only" in registry.get(name).options])
def test_a_schedule_free_takeover_follows_the_schedule(name, onetrainer, file_of):
    path = file_of(name, {"learning_rate": 1.0}, use_stepforge="on")
    assert not settings_in(path)["warmup_only"] and not settings_of_run(onetrainer, path)["warmup_only"]
    assert "warmup_only" in " ".join(quietly(export_onetrainer, OptimizerConfig(name, warmup_only=True), path))


# Muon's auxiliary rate


@pytest.mark.parametrize(
    ("name", "block", "data", "meant"),
    [
        ("MUON", {}, {}, 3e-4),
        ("MUON_ADV", {}, {}, 1e-6),
        ("ADAMUON_ADV", dict(muon_adam_lr=None), {}, None),
        ("MUON", dict(muon_adam_lr=None), dict(learning_rate=0.02), 0.02),
        ("MUON", dict(muon_adam_lr=None, use_stepforge="on"), dict(learning_rate=0.02), 0.02),
        ("MUON_ADV", dict(muon_adam_lr=None, rms_rescaling=False), {}, 3e-4),
        ("MUON_ADV", dict(muon_adam_lr=None), dict(unet={"learning_rate": 1e-5}), 3e-4),
    ],
)
def test_the_auxiliary_rate_reads_as_onetrainer_runs_it(name, block, data, meant, file_of):
    path = file_of(name, data, is_short=True, **block)
    assert settings_in(path)["muon_adam_lr"] == meant
    quietly(export_onetrainer, OptimizerConfig(name, learning_rate=1e-3, weight_decay=0.5), path)
    assert json.loads(path.read_text())["optimizer"].get("muon_adam_lr", "none") == block.get("muon_adam_lr", "none")


@pytest.mark.parametrize(
    ("name", "rate", "data", "written"),
    [
        ("MUON", 0.02, {}, 0.00125),
        ("MUON_ADV", 1e-3, {}, None),
        ("ADAMUON_ADV", 1e-3, dict(unet={"learning_rate": 1e-5}), 1e-3),
    ],
)
def test_an_export_writes_an_auxiliary_rate_that_suits_muons(name, rate, data, written, file_of):
    said = quietly(export_onetrainer, OptimizerConfig(name, learning_rate=rate), path := file_of("ADAMW", data))
    assert [block["muon_adam_lr"] for block in blocks_in(path)] == [written] * 2
    assert ("muon_adam_lr cannot follow" in " ".join(said)) == (written is not None)


def test_picking_an_adv_muon_leaves_its_auxiliary_rate_empty_and_a_config_keeps_its_own(onetrainer):
    picked = {member.name: window for member, window in onetrainer.OPTIMIZER_DEFAULT_PARAMETERS.items()}
    assert [picked[name]["muon_adam_lr"] for name in ("MUON_ADV", "ADAMUON_ADV", "MUON")] == [None, None, 3e-4]
    config = onetrainer.TrainConfig().from_dict({"optimizer": {"optimizer": "MUON_ADV"}})
    assert config.optimizer.muon_adam_lr == config.optimizer_defaults["MUON_ADV"].muon_adam_lr == 1e-6


def test_its_default_auxiliary_rate_is_refused_far_above_muons_and_named_far_below(onetrainer, caplog):
    slow, params = {"learning_rate": 1e-5}, make_params()
    with pytest.raises(ConfigError, match=r"default of 0\.0003.*Set muon_adam_lr"):
        quietly(onetrainer.create, "MUON", params, None, slow, **ON)
    run(chosen := quietly(onetrainer.create, "MUON", params, None, slow, **ON, muon_adam_lr=4e-4), params, 1)
    assert "Set muon_adam_lr" not in caplog.text
    assert (
        quietly(onetrainer.create, "MUON", params, backup_of(chosen, "MUON"), slow, **ON).param_groups[1]["lr"] == 3e-4
    )
    assert onetrainer.create("MUON_ADV", params).param_groups[1]["lr"] == 1e-6
    assert caplog.text.count("Set muon_adam_lr") == 2


# The EMA


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_ema_follows_an_exact_average_also_from_a_16_bit_backup(dtype, onetrainer, caplog):
    params = make_params(dtype=dtype)
    stock = onetrainer.EMAModuleWrapper(params, 0.9999)
    optimizer, start = onetrainer.create("ADAMW", params, **ON), clones(params)
    ema, exact = onetrainer.EMAModuleWrapper(params, 0.9999, 2), [param.detach().double() for param in params]
    assert "The EMA is kept in fp32" in caplog.text
    ema.load_state_dict(through_file(stock.state_dict()))
    for step in range(20):
        run(optimizer, params, 1, step)
        for each in (stock, ema):
            each.step(params, step)
        for mean, param in zip(exact, params, strict=True):
            mean.lerp_(param.detach().double(), 1e-4 * (step % 2))
    assert gap(ema.state_dict()["ema_parameters"], exact, start) < 0.01 < 0.5 < gap(stock.ema_parameters, exact, start)
    trained = clones(params)
    ema.copy_ema_to(iter(params))
    assert_same([param.detach() for param in params], [each.to(dtype) for each in ema.ema_parameters])
    ema.copy_temp_to(params)
    assert_same(params, trained)


def test_the_ema_of_a_run_that_onetrainer_builds_is_left_alone(onetrainer):
    params = make_params(dtype=torch.bfloat16)
    onetrainer.create("ADAMW", params, **ON)
    onetrainer.create("ADAMW", params)
    (ema := onetrainer.EMAModuleWrapper(params, 0.999)).step(params, 0)
    assert ema.ema_parameters[0].dtype is torch.bfloat16


# Warnings and refusals


def test_each_run_shows_a_warning_once(onetrainer):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        unstepped = [onetrainer.create("ADAMW_ADV", make_params(), iterative_orthograd=True) for _ in range(2)]
    assert ["iterative_orthograd has no effect" in str(each.message) for each in shown] == [True] * len(unstepped)


@pytest.mark.parametrize("name", ["PRODIGY", "PRODIGY_ADV", "PRODIGY_PLUS_SCHEDULE_FREE", "LION_PRODIGY_ADV"])
def test_a_prodigy_at_adamws_rate_is_refused(name, onetrainer):
    with pytest.raises(ConfigError, match=r"0\.0003\. Set every learning rate .* to 1"):
        onetrainer.create(name, make_params(), None, {"learning_rate": 3e-4}, **ON)


def test_only_the_rates_of_the_parts_that_train_count_for_prodigy(onetrainer):
    config, params = onetrainer.config("PRODIGY_ADV", {"learning_rate": 3e-4}), make_params()
    assert quietly(onetrainer.start, config, params, rates=(1.0, 1.0))
    with pytest.raises(ConfigError, match="next to nothing"):
        onetrainer.start(config, params, rates=(1e-5, 1.0))
    for param in params[:3]:
        param.requires_grad_(False)
    assert quietly(onetrainer.start, config, params, rates=(1e-5, 1.0))
