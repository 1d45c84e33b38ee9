"""The plugin's side of its contract with OneTrainer, in a miniature of it. test_checkout.py runs the real one."""

import re
from copy import deepcopy

import adv_optm
import pytest
import torch

from cases import params_for
from miniature_onetrainer import OFFLOADED, ON, WINDOWS, backup_of
from needs import no_c_compiler
from simulated.streams import Streams
from stepforge import ConfigError, StepforgeWarning, registry
from stepforge.options.defaults import ADDITION_DEFAULTS
from stepforge.plugins.onetrainer import fields, form
from stepforge.plugins.onetrainer.run import Run
from stepforge.trainer_files.onetrainer.keys import ADDED, BLANKS, REPLACED, STOCK, can_take_over
from support import assert_same, clones, gap, make_params, run, state_bytes, step_each, tag_pairs

BY_DEFAULT = "eager" if no_c_compiler() else "compiled to generated kernels"
ON_REQUEST = [name for name in STOCK if can_take_over(registry.get(name))]


@pytest.mark.parametrize("name", [*REPLACED, *ADDED, *ON_REQUEST])
def test_an_entry_is_ours_keeps_its_groups_and_resumes_under_hooks(name, onetrainer, caplog):
    params, block = params_for(name, dtype=torch.bfloat16), ON if name in ON_REQUEST else {}
    block = block | ({"data": {"learning_rate": 0.02}} if name == "POLORA" else {})
    optimizer = onetrainer.create(name, params, **block)
    (line,) = [line for line in caplog.messages if not re.search(" gets |AdamW's steps|^Steps on|cannot read", line)]
    assert [group["name"] for group in optimizer.param_groups] == ["te", "unet"]
    assert ("optim_type" in optimizer.param_groups[0]) == ("MUON" in name)
    run(optimizer, params, 3, take_step=step_each)
    back_end = BY_DEFAULT if name in ADDED else "eager"
    assert line == f"{name} was built by stepforge, {back_end}, with {state_bytes(optimizer) / 2**20:.2f} MB of state."
    later = tag_pairs(clones(params)) if name == "POLORA" else clones(params)
    resumed = onetrainer.create(name, later, backup_of(optimizer, name), **block)
    assert_same(run(resumed, later, 3, 3, step_each), run(optimizer, params, 3, 3, step_each))


def test_without_the_request_an_entry_and_its_data_are_untouched(onetrainer, caplog):
    for name in sorted({*STOCK} - {*REPLACED}):
        assert onetrainer.create(name, make_params()).stock == name
        assert onetrainer.Optimizer[name].supports_fused_back_pass() == (name in ("ADAMW", "ADAFACTOR"))
    for name in ON_REQUEST:
        for block in ({"optimizer": name}, {**BLANKS, "optimizer": name, "use_stepforge": "default"}):
            for remembered in ({}, {"optimizer_defaults": {name: {"weight_decay": 0.5}}}):
                data = {"optimizer": block, **remembered}
                assert fields.with_both_blocks(onetrainer.plugin, deepcopy(data), registry.get(name), {}, {}) == data
    assert not caplog.messages


@pytest.mark.parametrize("takes_all", [False, True])
def test_the_switch_overrules_the_default(takes_all, updated, caplog):
    onetrainer = updated(takes_all=takes_all)

    def is_ours(name, switch):
        return not hasattr(onetrainer.create(name, make_params(), use_stepforge=switch), "stock")

    assert [is_ours("ADAMW", switch) for switch in ("default", "off", "False", True)] == [takes_all, False, False, True]
    assert f"ADAMW was built by stepforge, {BY_DEFAULT}, with 0.02 MB of state." in caplog.messages
    assert [is_ours("ADAMW_ADV", switch) for switch in ("default", "off")] == [True, False]
    assert not is_ours("YOGI", "default") and ("YOGI is not on stepforge's core" in caplog.text) == takes_all
    with pytest.raises(ConfigError, match="cannot stand in for OneTrainer's YOGI"):
        is_ours("YOGI", "on")
    with pytest.raises(ConfigError, match="must be on, off or default, not 'maybe'"):
        is_ours("ADAMW", "maybe")
    onetrainer.create("ADAMW", make_params(), use_stepforge="off", offload_state=True)
    assert caplog.messages[-1] == "use_stepforge is off, so OneTrainer's own ADAMW runs without offload_state."


def test_our_keys_in_either_block_reach_both_and_move_no_other(onetrainer):
    config = onetrainer.TrainConfig().from_dict({"optimizer": {"optimizer": "CAME", "use_stepforge": "on"}})
    remembered = config.optimizer_defaults["CAME"]
    assert (remembered.use_stepforge, remembered.weight_decay, config.optimizer.weight_decay) == ("on", 0.01, None)
    data = {"optimizer": {"optimizer": "CAME"}, "optimizer_defaults": {"CAME": {"use_stepforge": "on", "beta1": 0.5}}}
    config = onetrainer.TrainConfig().from_dict(data)
    assert (config.optimizer.use_stepforge, config.optimizer.beta1) == ("on", None)


@pytest.mark.parametrize(
    ("name", "block", "data", "meant"),
    [
        ("ADAM_8BIT", {}, {}, dict(state_precision="fp32")),
        ("ADAMW_8BIT", dict(block_wise=False, amsgrad=True, optim_bits=32), {}, dict(state_precision="int8_sr")),
        (
            "AdEMAMix",
            dict(optim_bits=8, is_paged=True),
            {},
            dict(state_precision="int8_sr", is_paged=True),
        ),
        ("AdEMAMix", dict(decoupled_decay=False, cautious=True), {}, dict(decoupled_decay=True, cautious=False)),
        ("CAME_8BIT", dict(use_cautious=True), {}, dict(factor_matrices_only=True, cautious_mask=False)),
        ("CAME", dict(weight_decay=None, use_cautious=True), {}, dict(weight_decay=0, cautious_mask=True)),
        ("PRODIGY", dict(slice_p=None, decouple=False), {}, dict(slice_p=1, decouple=False)),
        ("ADAFACTOR", dict(relative_step=True), {}, dict(relative_step=True, stochastic_rounding=True)),
        ("SCHEDULE_FREE_ADAMW", {}, dict(gradient_accumulation_steps=4), dict(warmup_steps=200)),
        ("SCHEDULE_FREE_ADAMW", {}, dict(learning_rate_warmup_steps=0.1), dict(warmup_steps=0)),
    ],
)
def test_settings_mean_what_they_do_in_its_own_build(name, block, data, meant, onetrainer):
    settings = Run(onetrainer.plugin, onetrainer.config(name, data, **ON, **block).to_dict()).config().settings()
    assert {key: settings[key] for key in meant} == meant and not settings.get("use_library")


@pytest.mark.parametrize(
    ("name", "block", "data", "cause"),
    [
        ("ADAMW_8BIT", dict(percentile_clipping=5), {}, "only bitsandbytes has percentile_clipping.*use_stepforge off"),
        ("SCHEDULE_FREE_SGD", dict(momentum=None), {}, "momentum to be above 0"),
        ("SCHEDULE_FREE_ADAMW", {}, dict(model_type="STABLE_CASCADE_1"), "cannot train STABLE_CASCADE_1"),
        ("ADAMW", {}, OFFLOADED, "needs the optimizer's fused back pass"),
        ("ADAMW", dict(beta1=1.5), {}, "beta1 must be"),
    ],
)
@pytest.mark.filterwarnings("ignore::stepforge.StepforgeWarning")
def test_what_cannot_run_as_it_is_meant_is_refused(name, block, data, cause, onetrainer):
    with pytest.raises(ConfigError, match=cause):
        onetrainer.create(name, make_params(), None, data, **ON, **block)


def test_an_entry_has_a_fused_back_pass_only_while_we_run_it(onetrainer):
    member = onetrainer.Optimizer.ADAMW_8BIT
    onetrainer.create("ADAMW_8BIT", make_params(), None, OFFLOADED, **ON, fused_back_pass=True)
    assert member.supports_fused_back_pass()
    onetrainer.create("ADAMW_8BIT", make_params(), fused_back_pass=True)
    assert not member.supports_fused_back_pass()


@pytest.mark.parametrize(
    ("data", "switch", "fuses"), [(OFFLOADED, "on", True), (OFFLOADED, "off", False), ({}, "on", False)]
)
def test_a_preset_that_its_command_line_would_refuse_gets_its_fused_back_pass(data, switch, fuses, onetrainer):
    data = {**data, "optimizer_defaults": {"ADAFACTOR": {"fused_back_pass": True}}}
    config = onetrainer.config("ADAFACTOR", data, **{**ON, "use_stepforge": switch})
    onetrainer.start(config, make_params())
    assert config.optimizer.fused_back_pass == fuses


@pytest.mark.parametrize("switch", ["on", "off"])
def test_a_layer_leaves_the_card_only_after_our_fused_step(switch, onetrainer):
    params, streams = make_params(), Streams()
    onetrainer.create("ADAMW", params, None, OFFLOADED, **{**ON, "use_stepforge": switch}, fused_back_pass=True)
    conductor, weight = onetrainer.LayerOffloadConductor(streams), params[0]
    conductor.after_layer(weight)
    streams.queue_write(weight)
    weight.data.fill_(7)
    conductor.before_layer(0)
    assert (weight == 7).all() == (switch == "on")


def test_the_plugin_offers_the_additions_that_the_trainer_lacks(onetrainer):
    """Its own EMA and clipping would run beside ours, and it never asks these entries for their average."""
    assert fields.added(onetrainer.plugin).keys() & ADDITION_DEFAULTS.keys() == {"kahan_sum", "loraplus_ratio"}
    optimizer = onetrainer.create("MUON_ADV", make_params(), kahan_sum=True, loraplus_ratio=4.0, polar_express=True)
    assert [optimizer.param_groups[0][key] for key in ("kahan_sum", "loraplus_ratio", "polar_express")] == [
        True,
        4,
        True,
    ]
    assert onetrainer.create("MUON_ADV", make_params(), loraplus_ratio=None).param_groups[0]["loraplus_ratio"] == 1


def test_a_backup_from_before_the_plugin_continues_and_edits_are_applied_and_logged(onetrainer, caplog):
    theirs = make_params()
    groups = [dict(name="te", params=theirs[:3]), dict(name="unet", params=theirs[3:])]
    stock = adv_optm.AdamW_adv(groups, lr=0.01, betas=(0.9, 0.99))
    run(stock, theirs, 3)
    ours, start = clones(theirs), clones(theirs)
    optimizer = onetrainer.create("ADAMW_ADV", ours, backup_of(stock, "ADAMW_ADV"), beta1=0.5)
    assert "and now apply: betas (0.9, 0.99) -> (0.5, 0.99)." in caplog.text
    for group in stock.param_groups:
        group["betas"] = (0.5, 0.99)
    assert gap(run(optimizer, ours, 3, 3), run(stock, theirs, 3, 3), start) < 1e-4


def test_with_the_switch_off_its_own_build_gets_our_state_in_its_own_form(onetrainer, caplog):
    params = make_params()
    optimizer = onetrainer.create("ADAMW", params, **ON, state_precision="int8_sr")
    run(optimizer, params, 3)
    handed = onetrainer.create("ADAMW", params, backup_of(optimizer, "ADAMW"), use_stepforge="off").backup
    assert "stepforge_format" not in handed["param_groups"][0] and "does without state_precision" in caplog.text
    assert_same(handed["state"][0]["exp_avg"], optimizer.local_state(params[0])["exp_avg"])


def test_a_new_part_starts_afresh_beside_prodigys_saved_estimate(onetrainer):
    params = make_params()
    optimizer = onetrainer.create("PRODIGY_ADV", params)
    run(optimizer, params, 8)
    with pytest.warns(StepforgeWarning, match="no PRODIGY_ADV state for new"):
        backup = backup_of(optimizer, "PRODIGY_ADV")
        resumed = onetrainer.start(onetrainer.config("PRODIGY_ADV"), params, backup, parts=("new", "unet"))
    assert len(resumed.state) == 5
    assert [group["d"] for group in resumed.param_groups] == [optimizer.param_groups[0]["d"]] * 2


def test_the_trainers_faults_are_mended(onetrainer):
    for warm_up, steps in ((0.1, 25), (30, 15)):
        data = dict(learning_rate_warmup_steps=warm_up, gradient_accumulation_steps=2)
        block = dict(use_AdEMAMix=True, beta3_ema=0.5, kourkoutas_beta=True)
        optimizer = onetrainer.create("ADOPT_ADV", make_params(), None, data, **block)
        onetrainer.create_lr_scheduler(None, optimizer, warm_up, 10, 50, 2)
        assert (optimizer.param_groups[0]["beta3_ema"], optimizer.param_groups[1]["k_warmup_steps"]) == (0.5, steps)
    groups = onetrainer.create("MUON_ADV", make_params(), muon_adam_config={"stochastic_rounding": False}).param_groups
    assert [group["stochastic_rounding"] for group in groups] == [True, False]
    sparse = {
        "optimizer": {"optimizer": "soap", "beta1": 0.1},
        "optimizer_defaults": {"SOAP": {"beta1": 0.2, "beta2": 0.3}},
    }
    config = onetrainer.TrainConfig().from_dict(sparse)
    block = config.optimizer.to_dict()
    assert block == config.optimizer_defaults["SOAP"].to_dict()
    assert [block[key] for key in ("optimizer", "beta1", "beta2", "use_bias_correction")] == ["SOAP", 0.1, 0.3, True]


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        (dict(name="SOUP"), "'SOUP', which OneTrainer does not have. Did you mean 'SOAP'.*train with ADAMW"),
        (dict(name="ADAMW", loraplus_ratio="sixteen", **ON), "loraplus_ratio must be a number"),
    ],
)
def test_what_a_config_loses_refuses_its_run_and_that_of_its_copies_but_no_other(block, cause, onetrainer):
    lossy = onetrainer.config(**block)
    in_window = onetrainer.TrainConfig().from_dict(lossy.to_dict())
    assert onetrainer.create("ADAMW", make_params()).stock == "ADAMW"
    with pytest.raises(ConfigError, match=f"{cause}.*Mend the config"):
        onetrainer.start(in_window, make_params())
    assert onetrainer.start(lossy.from_dict(onetrainer.config("ADAMW").to_dict()), make_params()).stock == "ADAMW"


def test_a_slip_in_one_of_our_keys_is_pointed_out(onetrainer, caplog):
    onetrainer.config("ADAMW_ADV", master_weight="fp32", use_muon_pp=False)
    assert caplog.messages == [
        "ADAMW_ADV has no setting 'master_weight', so it has no effect. Did you mean 'master_weights'?"
    ]


def test_an_added_entry_that_is_named_alone_gets_its_defaults(onetrainer):
    block = onetrainer.TrainOptimizerConfig.default_values().from_dict({"beta1": 0.5}).from_dict({"optimizer": "SOAP"})
    assert (block.beta1, block.use_bias_correction) == (0.5, True) and "stepforge" in repr(block.optimizer)
    config = onetrainer.config("ADAMW")
    config.optimizer.from_dict({"optimizer": "SOAPP"})
    with pytest.raises(ConfigError, match="Did you mean 'SOAP'"):
        onetrainer.start(config, make_params())


def test_an_adv_entry_that_is_switched_off_is_read_as_onetrainer_reads_it(onetrainer):
    remembered = {"optimizer_defaults": {"MUON_ADV": {"weight_decay": 0.5}}}
    config = onetrainer.TrainConfig().from_dict(
        {"optimizer": {"optimizer": "MUON_ADV", "use_stepforge": "off"}, **remembered}
    )
    assert (config.optimizer.nesterov, config.optimizer.weight_decay) == (False, None)


def shown(onetrainer, name, **block):
    offered = form.specs_of(onetrainer.plugin, registry.get(name))
    return offered, form.form_of(Run(onetrainer.plugin, onetrainer.config(name, **block).to_dict()), offered)


def enabled(view):
    return {key for key, field in view.fields.items() if field.enabled}


@pytest.mark.parametrize("name", [*REPLACED, *ADDED, *ON_REQUEST])
def test_the_form_has_each_section_once_and_stores_what_it_shows(name, onetrainer):
    offered, view = shown(onetrainer, name, use_stepforge="on")
    sections = [field.option.section for field in offered.values()]
    assert sections == sorted(sections, key=sections.index) and enabled(view).isdisjoint(WINDOWS.get(name, ()))
    assert offered.keys() & WINDOWS.get(name, {}).keys() == {*form.moved_keys(onetrainer.plugin, registry.get(name))}
    assert not view.problems and "offload_state" in enabled(view) and "offload_budget_mb" not in enabled(view)
    assert not any(field.problem for field in view.fields.values())
    block = onetrainer.config(name, use_stepforge="on").optimizer.to_dict()
    stored = {key: field.stored(field.show(block[key])) for key, field in offered.items()}
    configs = [
        onetrainer.config(name, **each) for each in (block, block | {k: v for k, v in stored.items() if v != ""})
    ]
    before, after = (Run(onetrainer.plugin, each.to_dict()).config().settings() for each in configs)
    assert before == after


def test_the_form_hides_what_does_not_act_and_names_what_is_wrong(onetrainer):
    _, view = shown(onetrainer, "ADAMW")
    assert (enabled(view), view.problems, view.is_refused) == ({"use_stepforge", "stochastic_rounding"}, (), False)
    assert "compile_backend" in enabled(shown(onetrainer, "ADAMW", use_stepforge="on")[1])
    assert "compile_backend" not in enabled(shown(onetrainer, "ADAMW", **ON)[1])
    assert "mars_gamma" in enabled(shown(onetrainer, "MARS")[1])
    assert "beta2_min" not in enabled(shown(onetrainer, "ADAMW_ADV")[1])
    offered, view = shown(onetrainer, "ADAMW_ADV", kourkoutas_beta=True, beta2_min=0.995)
    assert view.is_refused and "beta2_min" in enabled(view) and "to be above beta2_min" in view.remarks[0]
    with pytest.raises(ConfigError, match=re.escape("Lowest beta 2 must be a number in [0, 1), not '0,9'")):
        offered["beta2_min"].stored("0,9")
