"""Converted state, against the real classes that continue it."""

from pkgutil import resolve_name

import pytest
import torch

import stepforge
from going_back import ADAMW, BNB, OWN_CLASSES, TAKEOVERS, bound
from released import FIXTURES
from stepforge import load_checkpoint
from stepforge.errors import StateError
from stepforge.factory.following import mark_taken_over
from stepforge.interop.stock_classes import STOCK_CLASSES, classes_for, path_of
from stepforge.plugins.leaving.conversion import algorithm_of, convert_state
from stepforge.trainer_files.common import libraries
from support import SHAPES, assert_same, clones, gap, make_params, quietly, run, through_file

ELSEWHERE = ("simpletuner.AdamWBF16", "optimi.Lion")  # the real ones are in checkouts/test_leaving_checkouts.py
ARGUMENTS = {"ADAFACTOR": {"relative_step": False, "scale_parameter": False}, "PRODIGY": {"d0": 1e-3}}
ARGUMENTS["PRODIGY_PLUS_SCHEDULE_FREE"] = {"d0": 1e-3}
LARGE = (*SHAPES, (64, 80))  # the last is large enough for 8-bit state


def grouped(params):
    return [dict(params=params[:3], name="text"), dict(params=params[3:], name="unet", weight_decay=0.1)]


def ours(params, entry="ADAMW", **settings):
    rate = 1.0 if entry.startswith("PRODIGY") else 1e-2
    return quietly(stepforge.Optimizer, grouped(params), rate, optimizer=entry, **{**settings, "compile": False})


def saved_by(entry="ADAMW", dtype=torch.float32, **settings):
    params = make_params(dtype=dtype)
    run(optimizer := ours(params, entry, **settings), params, 3)
    return through_file(optimizer.state_dict())


def check_way_back(path, entry, settings, *, recorded=None, preferred=(), in_eval=True):
    """The class is built with its defaults, since a saved group replaces them."""
    params = make_params(LARGE)
    optimizer = ours(params, entry, **settings)
    if recorded is not None:
        mark_taken_over(optimizer, path, recorded)
    run(optimizer, params, 8)
    middle = clones(params)
    if in_eval:
        optimizer.eval()
    weights, saved = clones(params), through_file(optimizer.state_dict())
    optimizer.train()
    run(optimizer, params, 5, 8)
    done = convert_state(saved, None, preferred)
    assert done.path == (path if recorded is not None else path.replace("Paged", ""))
    assert [group["name"] for group in saved["param_groups"]] == ["text", "unet"]
    assert "stepforge" not in str(saved["param_groups"])
    builders = [lambda own: ours(own, entry, **settings)]
    if path not in ELSEWHERE:  # paging needs a card
        builders.append(lambda own: resolve_name(path.replace("Paged", ""))(grouped(own)))
    for build in builders:
        resumed = build(own := clones(weights))
        quietly(resumed.load_state_dict, through_file(saved))
        getattr(resumed, "train", lambda: None)()
        assert gap(run(resumed, own, 5, 8), params, middle) < bound(path)
    return done, saved


@pytest.mark.parametrize("trainer", TAKEOVERS)
def test_the_table_has_every_name_that_is_taken_over(trainer):
    assert OWN_CLASSES[trainer].keys() == set(TAKEOVERS[trainer][0].names.split())


@pytest.mark.parametrize(("trainer", "name"), [(trainer, name) for trainer, own in OWN_CLASSES.items() for name in own])
def test_the_trainers_class_goes_on_as_ours_would_and_we_take_it_back(trainer, name):
    takeover, find = TAKEOVERS[trainer]
    settings = quietly(takeover.our_arguments, name, built := find(name), ARGUMENTS.get(built.entry_name, {}))
    preferred = ("optimi.Lion",) * (trainer == "simpletuner" and "8bit" not in name)
    done, _ = check_way_back(OWN_CLASSES[trainer][name], settings.pop("optimizer"), settings, preferred=preferred)
    assert done.is_assumed and [each for each in done.lost if "to nearest" not in each] == []


@pytest.mark.parametrize("path", [path for path in STOCK_CLASSES if path not in ELSEWHERE])
def test_a_checkpoint_goes_to_the_class_that_it_records(path):
    entry = libraries.get(path).entry_name
    done, _ = check_way_back(path, entry, ARGUMENTS.get(entry, {}), recorded={}, in_eval=False)
    assert not done.is_assumed and path_of(resolve_name(path)) == path


@pytest.mark.parametrize(
    ("path", "entry", "settings"),
    [
        (ADAMW, "ADAMW", dict(amsgrad=True, beta1=0.0, maximize=True)),
        (ADAMW, "ADAMW_ADV", dict(weight_decay=0.1, beta2=0.9)),
        (f"{BNB}AdamW8bit", "ADAMW_8BIT", dict(min_8bit_size=100)),
        (f"{BNB}AdEMAMix", "AdEMAMix", dict(t_alpha=20, t_beta3=20)),
        ("transformers.optimization.Adafactor", "ADAFACTOR", dict(beta1=0.9, relative_step=True, scale_parameter=True)),
        ("prodigyopt.Prodigy", "PRODIGY", dict(d0=1e-3, slice_p=3, use_bias_correction=True)),
        ("schedulefree.RAdamScheduleFree", "SCHEDULE_FREE_RADAM", dict(r=1.0, silent_sgd_phase=False)),
    ],
    ids=str,
)
def test_settings_that_the_class_has_are_carried_over(path, entry, settings):
    done, _ = check_way_back(path, entry, settings)
    assert not [name for name in settings if name in " ".join(done.lost).replace(",", "").split()]


@pytest.mark.parametrize("path", STOCK_CLASSES)
def test_each_algorithm_converts_for_each_class_that_is_said_to_continue_it(path):
    for algorithm in STOCK_CLASSES[path].continues.split():
        params = make_params(LARGE, dtype=torch.bfloat16)
        run(optimizer := getattr(stepforge, algorithm)(params, compiled_optimizer=False), params, 1)
        assert convert_state(saved := through_file(optimizer.state_dict()), path).path == path
        assert len(saved["state"]) == len(params) and "stepforge" not in str(saved["param_groups"])


def test_an_ema_that_torch_has_carried_along_starts_again():
    params = make_params()
    run(first := ours(params, ema_decay=0.99), params, 2)
    first.eval()
    (stock := torch.optim.AdamW(grouped(params))).load_state_dict(through_file(first.state_dict()))
    run(stock, params, 30)
    (again := ours(params, ema_decay=0.99)).load_state_dict(through_file(stock.state_dict()))
    before = clones(params)
    run(again, params, 1)
    moved = clones(params)
    (third := ours(params, ema_decay=0.99)).load_state_dict(through_file(again.state_dict()))
    third.eval()
    assert gap(params, moved, before) == pytest.approx(0.99, abs=1e-3)


RELEASED = {
    f"{file} {name}": case
    for file in ("checkpoints-1.pt", "checkpoints-2.pt", "checkpoints-8bit.pt")
    for name, case in load_checkpoint(FIXTURES / file).items()
    if set(classes_for(algorithm_of(case["optimizer"]))) - set(ELSEWHERE)
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_checkpoint_of_an_earlier_release_converts(name):
    case, params = RELEASED[name], clones(RELEASED[name]["weights"])
    done, left = convert_state(saved := through_file(case["optimizer"])), iter(params)
    groups = [{"params": [next(left) for _ in group["params"]]} for group in saved["param_groups"]]
    (theirs := resolve_name(done.path)(groups)).load_state_dict(saved)
    found = gap(run(theirs, params, 3, 4), case["three steps on"], case["weights"])
    losses = (
        "trac",
        "cautious",
        "kourkoutas_beta",
        "nnmf_factor",
        "master_weights",
        *["state_precision"] * ("int8" in name),
    )
    steps_otherwise = any(setting in str(done.lost) for setting in losses)
    assert (found > bound(name)) == steps_otherwise


def test_arguments_that_shape_the_state_survive_a_resume():
    params = make_params(LARGE)
    run(first := ours(params), params, 1)
    mark_taken_over(resumed := ours(params), None, dict(fused=True, lr=1.0))
    resumed.load_state_dict(first.state_dict())
    convert_state(saved := through_file(resumed.state_dict()))
    assert [group["fused"] for group in saved["param_groups"]] == [True, True]
    mark_taken_over(resumed, f"{BNB}AdamW", dict(optim_bits=8))
    convert_state(saved := through_file(resumed.state_dict()))
    assert [saved["state"][key]["state1"].dtype for key in (0, 8)] == [torch.float32, torch.uint8]


@pytest.mark.parametrize(
    ("entry", "settings", "said"),
    [
        ("ADAMW", dict(master_weights=True), "without master_weights, so the weights keep only their own precision"),
        ("ADAMW", dict(kahan_sum=True), "without kahan_sum"),
        ("ADAMW", dict(ema_decay=0.9), "without ema_decay, so the average of the weights is dropped"),
        ("ADAMW", dict(state_precision="int8_sr"), "takes its usual size"),
        ("ADAMW", dict(offload_state=True), "must fit on the card"),
        ("ADAMW", dict(clip_grad_norm=1.0), "without clip_grad_norm"),
        ("ADAMW", dict(trac=True, lookahead=True, orthograd=True), "without orthograd, trac, lookahead"),
        ("ADAMW", dict(no_schedule=True), "without no_schedule"),
        ("ADAMW", dict(stochastic_rounding=True), "rounds them to nearest"),
        ("LION", dict(cautious=True, adanorm=True), "without adanorm, cautious"),
        ("ADAMW_8BIT", dict(kahan_sum=True), "without kahan_sum"),
    ],
    ids=str,
)
def test_what_is_lost_is_named_and_the_rest_runs(entry, settings, said):
    saved = saved_by(entry, torch.bfloat16, **{"stochastic_rounding": False, **settings})
    done = convert_state(saved)
    assert len(done.lost) == 1 and said in done.lost[0]
    params = make_params(dtype=torch.bfloat16)
    (theirs := resolve_name(done.path)(grouped(params))).load_state_dict(saved)
    fresh = resolve_name(done.path)(grouped(others := clones(params)))
    run(theirs, params, 1), run(fresh, others, 1)
    assert theirs.state[params[0]].keys() == fresh.state[others[0]].keys()
    assert theirs.param_groups[0].keys() <= fresh.param_groups[0].keys()


def test_lora_plus_is_named_as_lost():
    params = make_params()
    params[2]._is_lora_B = params[3]._is_lora_A = True
    run(optimizer := ours(params, loraplus_ratio=4.0), params, 2)
    assert convert_state(through_file(optimizer.state_dict())).lost == [f"{ADAMW} does without loraplus_ratio."]


def test_it_says_when_the_saved_model_holds_the_ema():
    params = make_params()
    run(optimizer := ours(params, ema_decay=0.9), params, 2)
    for mode, is_said in (("eval", True), ("train", False)):
        getattr(optimizer, mode)()
        assert ("goes on from that average" in str(convert_state(through_file(optimizer.state_dict())))) == is_said


@pytest.mark.parametrize(
    ("entry", "path", "key"), [("ADAMW_BF16", ELSEWHERE[0], "shift"), ("LION", ELSEWHERE[1], "kahan_comp")]
)
def test_kahans_remainders_go_to_a_class_that_has_them(entry, path, key):
    saved = saved_by(entry, torch.bfloat16, kahan_sum=True)
    short = saved["state"][0]["master_compensation"]
    assert short.any() and convert_state(saved, path).lost == []
    assert_same(saved["state"][0][key], short)


def test_tensors_that_never_stepped_get_no_state():
    params = make_params()
    run(optimizer := ours(params, "PRODIGY"), params[1:], 2)
    convert_state(saved := through_file(optimizer.state_dict()))
    assert sorted(saved["state"]) == list(range(1, len(params)))


def test_what_no_class_continues_is_refused():
    with pytest.raises(StateError, match="stepforge's SOAP, which no library"):
        convert_state(saved_by("SOAP"))
    with pytest.raises(StateError, match=r"torch.optim.Adam does not continue.*--for: torch.optim.AdamW"):
        convert_state(saved_by(), "torch.optim.Adam")
    mark_taken_over(lion := ours(make_params(), "LION"), ADAMW, {})  # as under `stepforge run` with a preset
    with pytest.raises(StateError, match=r"from Lion, which torch.optim.AdamW does not continue"):
        convert_state(lion.state_dict())
    model = torch.nn.Linear(3, 3)
    split = quietly(stepforge.Optimizer, model.parameters(), optimizer="ADAMW", wd_ban_list=["bias"])
    with pytest.raises(StateError, match="wd_ban_list has split"):
        convert_state(split.state_dict())


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda saved: saved["state"][0].pop("exp_avg"), "'exp_avg' is missing"),
        (lambda saved: saved["state"][0].pop("step"), "'step' is missing"),
        (lambda saved: saved["state"].pop(0), "is missing"),
        (lambda saved: saved["state"][0].update(exp_avg=torch.zeros(3)), "does not fit"),
        (lambda saved: saved["state"].update({0: 5}), "damaged"),
        (lambda saved: saved["param_groups"][1].update(stepforge_format=99), "Upgrade stepforge"),
        (lambda saved: saved["param_groups"][0]["stepforge_keys"].pop(), "do not cover"),
        (lambda saved: saved["param_groups"][0].pop("params"), "damaged"),
        (lambda saved: saved["param_groups"][0].pop("stepforge_shapes"), "shards"),
    ],
)
def test_damaged_state_is_refused(damage, said):
    damage(saved := saved_by())
    with pytest.raises(StateError, match=said):
        convert_state(saved)
