"""Every setting of another library's entry acts, or is refused before the first step. Its checkpoints resume."""

from contextlib import suppress
from functools import cache

import pytest
import torch

from library_entries import LIBRARIES, installed, starting
from stepforge import (
    ConfigError,
    OptimizerConfig,
    StepforgeWarning,
    create_optimizer,
    load_preset,
    registry,
    save_preset,
)
from stepforge.options.defaults import UNIVERSAL_DEFAULTS
from support import assert_same, clones, flat, make_params, quietly, run, state_bytes, through_file

STEPPING = [entry for entry in LIBRARIES if entry.name not in ("LAMB_8BIT", "LARS_8BIT")]  # these come with a warning
SHAPES = [(64, 64), (36,)]
NOT_NUMERICAL = {*UNIVERSAL_DEFAULTS, "foreach", "is_paged", "log_every", "fused_back_pass"}
OTHER_VALUES = dict(
    eps=0.05, eps2=0.5, xi=1.0, t0=2, optim_bits=8, min_8bit_size=5000, growth_rate=1.01, clip_threshold=2.0
)
OTHER_VALUES |= dict(step_sizes=[2e-4, 3e-4], n_sma_threshold=7, momentum=0.7, t_alpha=5, t_beta3=5)
# What must be set for a setting to have anything to act on, besides the switch that it declares.
CONTEXT = dict(
    weight_lr_power=dict(warmup_steps=6),
    adanorm=dict(adanorm_r=0.5),
    nesterov=dict(momentum=0.5),
    dampening=dict(momentum=0.5),
    use_stableadamw=dict(eps=1e-8),
    growth_rate=dict(eps=1e-6),
)


def built(name, params, **settings):
    entry = registry.get(name)
    installed(entry.library or entry)
    lively = dict(weight_decay=0.1, d0=1e-3) | starting(entry)
    settings = {key: value for key, value in (lively | settings).items() if key in entry.defaults}
    config = OptimizerConfig.from_dict(dict(optimizer=name, **settings))
    optimizer = quietly(create_optimizer, [{"params": [param]} for param in params], config)
    getattr(optimizer, "train", lambda: None)()
    return optimizer


@cache
def outcome(name, dtype, **settings):
    """The weights with ASGD's average of them, and the size of the state."""
    torch.manual_seed(0)
    params = make_params(SHAPES, dtype)
    optimizer = built(name, params, **settings)
    run(optimizer, params, 12)
    return flat([*params, *(state["ax"] for state in optimizer.state.values() if "ax" in state)]).tolist(), state_bytes(
        optimizer
    )


def other_value(option, current):
    if option.name in OTHER_VALUES:
        value = OTHER_VALUES[option.name]
        return tuple(value) if isinstance(value, list) else value
    if isinstance(current, tuple):
        return tuple(each * 0.9 for each in current)
    return not current if option.type is bool else current // 2 or 3 if option.type is int else (current or 1) / 2


@pytest.mark.parametrize("entry", STEPPING, ids=lambda entry: entry.name)
def test_each_setting_changes_the_run_or_is_refused(entry):
    idle = []
    for name in entry.options.keys() - NOT_NUMERICAL:
        option, context = entry.options[name], dict(CONTEXT.get(name, {}))
        if option.needs:
            context.setdefault(option.switches[0], not option.needs.startswith("not "))
        dtype = torch.bfloat16 if name in ("stochastic_rounding", "factored_fp32") else torch.float32
        value = other_value(option, entry.defaults[name])
        try:
            changed = outcome(entry.name, dtype, **context, **{name: value})
        except ConfigError:
            continue
        shown = 1 if name in ("optim_bits", "min_8bit_size") else 0  # Lion's signs hide the rounding of its state
        if changed[shown] == outcome(entry.name, dtype, **context)[shown]:
            idle.append(name)
    assert idle == []


@pytest.mark.parametrize(
    ("entry", "name"),
    [(entry, name) for entry in STEPPING for name in entry.ignored],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_setting_that_the_library_ignores_is_refused_and_its_preset_still_opens(entry, name, tmp_path, monkeypatch):
    changed = {name: other_value(entry.options[name], entry.defaults[name])}
    config = OptimizerConfig.from_dict(dict(optimizer=entry.name, **changed))
    quietly(save_preset, config, tmp_path / "saved.yaml")
    assert quietly(load_preset, tmp_path / "saved.yaml").settings() == config.settings()
    with pytest.raises(ConfigError, match=f"until {name} is .* does not act on it"):
        built(entry.name, make_params(SHAPES), **changed)
    usual = outcome(entry.name, torch.float32)
    monkeypatch.setattr(registry.library_choice, "objections", lambda *_: [])
    with suppress(ConfigError):  # some of its classes refuse it themselves
        assert outcome.__wrapped__(entry.name, torch.float32, **changed) == usual


@pytest.mark.parametrize(
    ("name", "settings", "told"),
    [
        ("ADAGRAD", dict(optim_bits=16), "must be 8 or 32"),
        ("RMSPROP", dict(min_8bit_size=10), "does nothing while optim_bits is 32"),
        ("DADAPT_ADAM", dict(fsdp_in_use=True), "over the ranks"),
        ("SGD", dict(differentiable=True), "leaves of the graph"),
    ],
)
def test_what_would_fail_at_the_first_step_or_be_left_out_is_refused(name, settings, told):
    with pytest.raises(ConfigError, match=told):
        built(name, make_params(SHAPES), **settings)


@pytest.mark.parametrize(
    ("name", "settings"), [("LAMB_8BIT", {}), ("LARS_8BIT", {}), ("LAMB", dict(extra={"optim_bits": 8}))]
)
def test_a_trust_ratio_on_8_bit_state_warns_on_a_cpu_and_is_refused_elsewhere(name, settings):
    pytest.importorskip("bitsandbytes")
    config = OptimizerConfig(name, **settings, **dict.fromkeys(registry.get(name).above_zero, 0.5))
    with pytest.warns(StepforgeWarning, match="leaves out the limit"):
        create_optimizer(make_params(SHAPES), config)
    with pytest.raises(ConfigError, match=f"cannot step on a GPU.*Use {name[:4]}"):
        create_optimizer(make_params(SHAPES, devices=("meta",)), config)


def test_a_release_that_replaces_max_unorm_is_found_out(monkeypatch):
    """bitsandbytes did so before 0.50."""
    lamb = pytest.importorskip("bitsandbytes.optim").LAMB
    parent = lamb.__base__.__init__
    monkeypatch.setattr(lamb.__base__, "__init__", lambda *args, **given: parent(*args, **given | {"max_unorm": 1.0}))
    built("LAMB", make_params(SHAPES))
    with pytest.raises(ConfigError, match="replaces max_unorm by 1"):
        built("LAMB", make_params(SHAPES), max_unorm=0.5)


def test_a_release_that_has_block_wise_can_step_lars_only_in_8_bits(monkeypatch):
    held = pytest.importorskip("bitsandbytes.optim.optimizer").MockArgs
    monkeypatch.setattr(held, "block_wise", False, raising=False)
    built("LARS_8BIT", make_params(SHAPES[:1]))
    for name in ("LARS", "LARS_8BIT"):
        with pytest.raises(ConfigError, match="no kernel for tensors with 32-bit state"):
            built(name, make_params(SHAPES))


@pytest.mark.parametrize(
    "settings",
    [
        dict(optimizer="SGD", dampening=0.5),
        dict(optimizer="ADOPT", fixed_decay=True),
        dict(optimizer="ADABELIEF", amsgrad=True),
        dict(optimizer="PRODIGY_PLUS_SCHEDULE_FREE", use_cautious=True, use_grams=True),
        dict(optimizer="PRODIGY_PLUS_SCHEDULE_FREE", use_speed=True, d_limiter=False),
        dict(optimizer="PRODIGY_PLUS_SCHEDULE_FREE", use_schedulefree=False, schedulefree_c=5),
    ],
    ids=lambda settings: list(settings)[-1],
)
def test_a_setting_that_another_keeps_from_acting_is_told(settings):
    (advice,) = OptimizerConfig.from_dict(settings).advice()
    assert advice.startswith(f"{list(settings)[-1]} has no effect while")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("entry", STEPPING, ids=lambda entry: entry.name)
@pytest.mark.filterwarnings("ignore:.*rounded to the nearest")
def test_a_checkpoint_of_plain_data_resumes_the_same_run(entry, dtype):
    params = make_params(SHAPES, dtype)
    rate = {"learning_rate": max(entry.defaults["learning_rate"], 1e-2)}  # one that bf16 weights can follow
    optimizer = built(entry.name, params, **rate)
    later = clones(run(optimizer, params, 7))
    resumed = built(entry.name, later, **rate)
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    ends = []
    for each, own in ((optimizer, params), (resumed, later)):
        torch.manual_seed(0)  # prodigy-plus rounds with torch's generator
        ends.append((run(each, own, 3, start=7), each.state_dict()["state"]))
    assert_same(*ends)
