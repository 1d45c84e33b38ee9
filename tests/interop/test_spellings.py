"""A class takes the argument forms of the class that it stands for, and works with that class's scheduler."""

import ast
import copy
import inspect
import json
import logging

import lion_pytorch
import muon
import prodigyopt
import pytest
import pytorch_optimizer
import tomlkit
import torch
import transformers
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR
from transformers.optimization import AdafactorSchedule

import stepforge
from stepforge import ConfigError, OptimizerConfig, StepforgeWarning, load_preset, registry
from stepforge.interop.spellings import Spellings
from stepforge.presets.export import export
from stepforge.registry import DECLARATIONS
from support import assert_same, clones, gap, make_params, run, set_grads, through_file

SHAPES = ((24, 8), (24, 8), (36,))
STEPS = 8
REFERENCES = [
    ("Adam", torch.optim.Adam),
    ("AdamW", torch.optim.AdamW),
    ("AdEMAMix", pytorch_optimizer.AdEMAMix),
    ("Lion", lion_pytorch.Lion),
    ("Lion", pytorch_optimizer.Lion),
    ("CAME", pytorch_optimizer.CAME),
    ("MARS", pytorch_optimizer.MARS),
    ("SOAP", pytorch_optimizer.SOAP),
    ("Prodigy", prodigyopt.Prodigy),
    ("Muon", muon.SingleDeviceMuon),
    ("Adafactor", transformers.Adafactor),
]
_UNEVEN = {"SOAP": dict(max_precondition_dim=8), "Prodigy": dict(d0=1e-4)}  # SOAP's 24 x 24 basis would be arbitrary


def pair_of_runs(name):
    return [make_params([(24, 16)] if name == "Muon" else SHAPES) for _ in range(2)]


def assert_follows(name, ours, theirs):
    assert gap(ours, theirs) < (0.03 if name == "Muon" else 2e-3)


def defaults_of(cls):
    return {
        key: each.default for key, each in inspect.signature(cls).parameters.items() if each.default is not each.empty
    }


def saved_groups(optimizer):
    return through_file(optimizer.state_dict())["param_groups"]


@pytest.mark.parametrize(("name", "reference"), REFERENCES)
def test_the_references_defaults_spelled_out_give_its_run(name, reference):
    (ours, theirs), arguments = pair_of_runs(name), defaults_of(reference) | _UNEVEN.get(name, {})
    run(getattr(stepforge, name)(ours, **arguments), ours, STEPS)
    assert_follows(name, ours, run(reference(theirs, **arguments), theirs, STEPS))


@pytest.mark.parametrize(
    ("name", "reference"), [each for each in REFERENCES if DECLARATIONS[each[0]].spellings != Spellings()]
)
def test_positions_are_the_references(name, reference):
    ours, theirs = (
        [key for key, each in inspect.signature(cls).parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        for cls in (getattr(stepforge, name), reference)
    )
    ours += DECLARATIONS[name].spellings.positions.split()
    assert ours == theirs[: len(ours)]
    values = [defaults_of(reference)[key] for key in theirs[1:]]
    if name in ("AdEMAMix", "Lion", "CAME"):  # their references disagree
        with pytest.raises(TypeError, match="Name the rest"):
            getattr(stepforge, name)(make_params(SHAPES), *values)
    else:
        by_name = getattr(stepforge, name)(make_params(SHAPES), **dict(zip(theirs[1:], values, strict=True)))
        assert saved_groups(getattr(stepforge, name)(make_params(SHAPES), *values)) == saved_groups(by_name)


SAME = [
    ("CAME", dict(betas=(0.5, 0.6, 0.7)), dict(betas=(0.5, 0.6), beta3=0.7)),
    ("CAME", dict(eps=[0.1, 0.2], use_cautious=True), dict(eps=0.1, eps2=0.2, cautious_mask=True)),
    ("CAME", dict(eps1=0.1), dict(eps=0.1)),
    (
        "AdEMAMix",
        dict(betas=[0.5, 0.6, 0.7], weight_decouple=False),
        dict(betas=(0.5, 0.6), beta3=0.7, decoupled_decay=False),
    ),
    ("Adafactor", dict(eps=(0.1, 0.2), beta1=None), dict(eps=0.1, eps2=0.2, beta1=0.0)),
    ("MARS", dict(gamma=0.5), dict(mars_gamma=0.5)),
    ("SOAP", dict(correct_bias=False), dict(use_bias_correction=False)),
]


@pytest.mark.parametrize(("name", "theirs", "ours"), SAME)
@pytest.mark.parametrize("where", ["constructor", "group", "added group", "edit", "edit and step"])
def test_either_spelling_gives_the_same_checkpoint(name, theirs, ours, where):
    def checkpoint(settings):
        cls, params = getattr(stepforge, name), make_params(SHAPES)
        optimizer = cls(
            [dict(params=params[:2], **(settings if where == "group" else {}))],
            **(settings if where == "constructor" else {}),
        )
        optimizer.add_param_group(dict(params=params[2:], **(settings if where == "added group" else {})))
        if "edit" in where:
            optimizer.param_groups[0].update(settings)
        run(optimizer, params, 0 if where == "edit" else 2)
        return through_file([params, optimizer.state_dict()])

    assert_same(checkpoint(theirs), checkpoint(ours))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("CAME", dict(betas=(0.5, 0.6, 0.7), beta3=0.9999)),
        ("CAME", dict(eps1=0.1, eps=0.1)),
        ("Adafactor", dict(eps2=1e-3, eps=(0.1, 0.2))),
        ("MARS", dict(gamma=0.5, mars_gamma=0.025)),
    ],
)
def test_two_spellings_of_one_setting_are_refused(name, settings):
    cls = getattr(stepforge, name)
    with pytest.raises(ConfigError, match="given twice"):
        cls(make_params(SHAPES), **settings)
    optimizer = cls(make_params(SHAPES))
    with pytest.raises(ConfigError, match="given twice"):
        optimizer.add_param_group(dict(params=make_params(SHAPES), **settings))
    assert len(optimizer.param_groups) == 1


def test_positions_that_would_be_misread_are_refused():
    with pytest.raises(ConfigError, match="looks like eps"):
        stepforge.CAME(make_params(SHAPES), 1e-4, (1e-30, 1e-16))
    with pytest.raises(TypeError, match="eps is given twice"):
        stepforge.Adafactor(make_params(SHAPES), 1e-4, (1e-30, 1e-3), eps=1e-3)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("Adam", "decoupled_weight_decay", True),
        ("AdamW", "differentiable", True),
        ("AdEMAMix", "t_alpha_beta3", 100),
        ("AdEMAMix", "optim_bits", 8),
        ("Lion", "decoupled_weight_decay", True),
        ("Lion", "weight_decouple", False),
        ("CAME", "ams_bound", True),
        ("MARS", "fixed_decay", True),
        ("SOAP", "maximize", True),
        ("SOAP", "data_format", "channels_last"),
    ],
)
def test_what_would_change_the_result_and_is_lacking_is_refused(name, key, value):
    for groups, arguments in ((make_params(SHAPES), {key: value}), ([{"params": make_params(SHAPES), key: value}], {})):
        with pytest.raises(ConfigError, match=f"nothing like {key}="):
            getattr(stepforge, name)(groups, **arguments)


def test_a_back_end_that_is_asked_for_and_a_default_that_differs_are_reported(caplog):
    caplog.set_level(logging.INFO, "stepforge")
    plain = stepforge.AdamW(make_params(SHAPES), foreach=None, fused=False)
    stepforge.Adafactor(make_params(SHAPES), lr=1e-3, relative_step=False)
    assert not caplog.messages
    assert saved_groups(stepforge.AdamW(make_params(SHAPES), fused=True)) == saved_groups(plain)
    stepforge.Adafactor(make_params(SHAPES), lr=1e-3, eps=(1e-30, 1e-3), relative_step=False)
    assert [message.split(",")[0] for message in caplog.messages] == [
        "fused=True is not followed",
        "scale_parameter is not given",
    ]


def test_bitsandbytes_arguments_and_a_loras_rank():
    arguments = dict(t_alpha=None, t_beta3=None, optim_bits=32, min_8bit_size=4096, is_paged=False)
    assert stepforge.AdEMAMix(make_params(SHAPES), **arguments).defaults == stepforge.AdEMAMix(make_params()).defaults
    (group,) = stepforge.Lion([dict(params=make_params(SHAPES), r=16)], r=0.5).param_groups
    assert (group["r"], group["adanorm_r"]) == (16, 0.5)


@pytest.mark.parametrize("entry", [e for e in registry.entries() if e.on_core and e.aliases and "_ADV" not in e.name])
def test_a_class_takes_the_names_that_files_use(entry):
    for theirs, ours in entry.aliases.items():
        value = not usual if isinstance(usual := entry.defaults[ours], bool) else usual / 2
        assert getattr(stepforge, entry.factory.class_name)(make_params(), **{theirs: value}).defaults[ours] == value


def test_a_key_that_the_saving_release_did_not_read_stays_unread():
    optimizer = stepforge.MARS(params := make_params(SHAPES))
    saved = through_file(optimizer.state_dict())
    saved["param_groups"][0]["gamma"] = 0.5
    optimizer.load_state_dict(saved)
    run(optimizer, params, 1)
    assert optimizer.param_groups[0]["mars_gamma"] == 0.025


def test_muon_takes_the_groups_of_muon_with_aux_adam():
    def groups(params):
        auxiliary = dict(lr=3e-3, betas=(0.5, 0.6), eps=0.1, weight_decay=3.0)
        return [dict(params=params[:2], use_muon=True), dict(params=params[2:], use_muon=False, **auxiliary)]

    ours, theirs = make_params(SHAPES), make_params(SHAPES)
    run(stepforge.Muon(param_groups=groups(ours)), ours, STEPS)
    run(muon.SingleDeviceMuonWithAuxAdam(groups(theirs)), theirs, STEPS)
    assert gap(ours[:2], theirs[:2]) < 0.03
    assert gap(ours[2:], theirs[2:], make_params(SHAPES)[2:]) < 1e-4
    without_a_rate = stepforge.Muon([dict(params=ours[:2], use_muon=True), dict(params=ours[2:], use_muon=False)])
    assert 0 < without_a_rate.param_groups[1]["lr"] < without_a_rate.param_groups[0]["lr"]


@pytest.mark.parametrize(("name", "reference"), REFERENCES[:-1])  # Adafactor has no momentum that they know
@pytest.mark.parametrize("kind", [OneCycleLR, CyclicLR])
def test_cycled_momentum(name, reference, kind):
    runs, top = pair_of_runs(name), 1.0 if name == "Prodigy" else 3e-3
    arguments = defaults_of(reference) | _UNEVEN.get(name, {})
    shape = dict(total_steps=STEPS + 1) if kind is OneCycleLR else dict(base_lr=top / 10, step_size_up=3)
    for cls, params in zip((getattr(stepforge, name), reference), runs, strict=True):
        optimizer = cls(params, **arguments)
        schedule = kind(optimizer, max_lr=top, base_momentum=0.3, max_momentum=0.9, **shape)
        run(
            optimizer, params, STEPS, take_step=lambda optimizer, schedule=schedule: (optimizer.step(), schedule.step())
        )
    assert_follows(name, *runs)


def scheduled_adafactor(cls, initial_lr, arguments, *, resumes):
    def build(params):
        optimizer = cls([dict(params=params[:2]), dict(params=params[2:], lr=None)], lr=None, **arguments)
        return optimizer, AdafactorSchedule(optimizer, initial_lr)

    params, rates = make_params(SHAPES), []
    optimizer, schedule = build(params)
    first_rates = schedule.get_last_lr()
    for step in range(STEPS):
        if resumes and step in (0, 3):
            saved, position = through_file(optimizer.state_dict()), copy.deepcopy(schedule.state_dict())
            optimizer, schedule = build(params := clones(params))
            optimizer.load_state_dict(saved)
            schedule.load_state_dict(position)
        set_grads(params, step)
        optimizer.step()
        schedule.step()
        rates += [float(rate) for rate in (*schedule.get_last_lr(), *(group["lr"] for group in optimizer.param_groups))]
    return params, first_rates, rates


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize(
    ("initial_lr", "arguments"),
    [
        (0.0, dict(weight_decay=0.3, beta1=0.9)),
        (None, dict(eps=(1e-30, 0.5))),
        (1e-4, dict(warmup_init=True, scale_parameter=False)),
    ],
)
def test_adafactors_own_schedule(initial_lr, arguments, resumes):
    ours, theirs = (
        scheduled_adafactor(library.Adafactor, initial_lr, arguments, resumes=resumes)
        for library in (stepforge, transformers)
    )
    assert ours[1] == theirs[1]
    assert ours[2] == pytest.approx(theirs[2], rel=1e-5)
    assert gap(ours[0], theirs[0]) < 2e-3


def test_adafactor_without_a_rate_or_a_relative_step_needs_one_in_each_group():
    with pytest.raises(ConfigError, match="an lr in every group"):
        stepforge.Adafactor(make_params(SHAPES), lr=None, relative_step=False)
    ours, theirs = make_params(SHAPES), make_params(SHAPES)
    for library, params in ((stepforge, ours), (transformers, theirs)):
        run(library.Adafactor(iter([dict(params=params, lr=0.01)]), lr=None, relative_step=False), params, STEPS)
    assert gap(ours, theirs) < 2e-3


@pytest.mark.parametrize("edit", [dict(beta1=0.4), dict(beta3=0.4), dict(eps=0.4), dict(eps2=0.4)])
def test_an_edited_kohya_file_still_builds_our_class(edit, tmp_path):
    arguments = ["betas=(0.5,0.6,0.7)", "eps=(0.1,0.2)", "fixed_decay=False"]
    (path := tmp_path / "kohya.toml").write_text(
        f'optimizer_type = "stepforge.CAME"\nlearning_rate = 1e-4\noptimizer_args = {json.dumps(arguments)}\n'
    )
    export(OptimizerConfig("CAME", **edit), path)
    lines = tomlkit.loads(path.read_text())["optimizer_args"].unwrap()
    written = {key: ast.literal_eval(value) for key, value in (line.split("=") for line in lines)}
    (group,) = stepforge.CAME(make_params(SHAPES), **written).param_groups
    built = dict(zip(("beta1", "beta2"), group["betas"], strict=True)) | group
    expected = dict(beta1=0.5, beta2=0.6, beta3=0.7, eps=0.1, eps2=0.2) | edit
    for settings in (built, load_preset(path).settings()):
        assert {key: settings[key] for key in expected} == expected


def test_a_file_that_gives_a_setting_twice_is_reported(tmp_path):
    (path := tmp_path / "kohya.toml").write_text(
        'optimizer_type = "stepforge.MARS"\nlearning_rate = 1e-3\noptimizer_args = ["gamma=0.1", "mars_gamma=0.2"]\n'
    )
    with pytest.warns(StepforgeWarning, match="given twice"):
        assert load_preset(path).mars_gamma == 0.2


def test_constructors_name_a_bad_argument():
    with pytest.raises(TypeError, match=r"'kourkoutas'.*'kourkoutas_beta'"):
        stepforge.AdamW_adv(make_params(), kourkoutas=True)
    with pytest.raises(ValueError, match="betas must be a pair"):
        stepforge.AdamW_adv(make_params(), betas=0.9)
    with pytest.raises(ValueError, match="adam_beta2 must be"):
        stepforge.Muon_adv(make_params(), adam_betas=(0.9, 1))
