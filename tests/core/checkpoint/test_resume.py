"""Checkpoints: exact resume, and refusal of what does not fit."""

import logging
import subprocess
import sys
from itertools import cycle, product
from pathlib import Path

import adv_optm
import pytest
import torch

import resume_worker
import stepforge
from cases import CASES, REPEATS, UNCLIPPED, build
from stepforge import AdamW, AdamW_adv, StateError, load_checkpoint, save_checkpoint
from stepforge.options.defaults import EXECUTION_DEFAULTS
from support import SHAPES, assert_same, clones, gap, make_params, run, snapshot, step_each, through_file
from variants import BACK_ENDS, EVERYTHING, both_back_ends, rotated

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@pytest.mark.slow
def test_every_case_continues_bit_for_bit_in_a_new_process(tmp_path):
    halfway, finished = {}, {}
    runs = list(zip(CASES, cycle(DTYPES), cycle([False])))
    runs += [(case, torch.bfloat16, "auto") for case in CASES if case not in REPEATS]
    for case, dtype, compiles in product(CASES, DTYPES, BACK_ENDS.values()) if EVERYTHING else runs:
        saving, unbroken = make_params(dtype=dtype), make_params(dtype=dtype)
        for results, params, steps in ((halfway, saving, 3), (finished, unbroken, 7)):
            optimizer = build(case, params, compile=compiles)
            results[case, str(dtype), compiles] = snapshot(optimizer, run(optimizer, params, steps))
    save_checkpoint(halfway, tmp_path / "in.pt")
    subprocess.run([sys.executable, resume_worker.__file__, tmp_path / "in.pt", tmp_path / "out.pt"], check=True)
    assert_same(load_checkpoint(tmp_path / "out.pt"), finished)


def as_onetrainer_would(saved, optimizer):
    """Only the groups and per-parameter state survive, and the rates are the new run's."""
    groups = [
        {**old, "lr": new["lr"], "initial_lr": new["lr"]}
        for old, new in zip(saved["param_groups"], optimizer.param_groups, strict=True)
    ]
    state = {key: saved["state"][key] for group in groups for key in group["params"] if key in saved["state"]}
    optimizer.load_state_dict({"state": state, "param_groups": groups, "param_group_mapping": ["unet"]})
    for entries in optimizer.state_dict()["state"].values():
        for value in entries.values():
            value.data = value.data.clone()


@rotated(UNCLIPPED)
def test_resume_through_a_trainers_remapping_under_hooks_alone(case, compiles):
    def named(params):
        return [
            {"params": params[:4], "name": "unet"},
            {"params": [*params[4:], torch.nn.Parameter(torch.ones(36))], "name": "te"},
        ]

    params = make_params(dtype=torch.bfloat16)
    optimizer = build(case, named(params), compile=compiles)
    run(optimizer, params, 3, take_step=step_each)
    later = clones(params)
    resumed = build(case, named(later), compile=compiles)
    as_onetrainer_would(through_file(optimizer.state_dict()), resumed)
    assert_same(run(resumed, later, 4, 3, step_each), run(optimizer, params, 4, 3, step_each))


@rotated()
def test_replicas_stay_equal_whatever_their_global_seeds(case, compiles):
    replicas = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        params = make_params(dtype=torch.bfloat16)
        replicas.append(run(build(case, params, compile=compiles), params, 3))
    assert_same(*replicas)


@both_back_ends
def test_loading_does_not_share_memory_with_the_source(compiles):
    params = make_params()
    optimizer = AdamW_adv(params, compiled_optimizer=compiles)
    run(optimizer, params, 2)
    before, later = snapshot(optimizer, params), clones(params)
    other = AdamW_adv(later, compiled_optimizer=compiles)
    other.load_state_dict(optimizer.state_dict())
    run(other, later, 2)
    assert_same(snapshot(optimizer, params), before)


def trained(cls=AdamW_adv, shapes=SHAPES, **options):
    params = make_params(shapes)
    optimizer = cls(params, **options)
    run(optimizer, params, 3)
    return optimizer, params


def saved_with(edit=lambda saved: None, **options):
    saved = through_file(trained(**options)[0].state_dict())
    edit(saved)
    return saved


TRANSPOSED = (*SHAPES[:3], (40, 12), *SHAPES[4:])
MISFITS = {
    "parameter 3 of group 0.*saved for shape": lambda: saved_with(shapes=TRANSPOSED, nnmf_factor=True),
    "parameter 3 of group 0.*has shape": lambda: saved_with(shapes=TRANSPOSED, cls=adv_optm.AdamW_adv),
    r"hold \[7\] parameters": lambda: saved_with(shapes=SHAPES[1:]),
    "from Adopt_adv": lambda: saved_with(cls=stepforge.Adopt_adv),
    "from Prodigy_adv": lambda: saved_with(cls=adv_optm.Prodigy_adv),
    "unknown algorithm": lambda: saved_with(cls=torch.optim.SGD),
    "with lookahead on": lambda: saved_with(lambda saved: saved["param_groups"][0].update(lookahead_in_use=True)),
    "amsgrad": lambda: saved_with(cls=torch.optim.AdamW, amsgrad=True),
    "format 5, which is newer": lambda: saved_with(lambda saved: saved["param_groups"][0].update(stepforge_format=5)),
    "beta1 must be": lambda: saved_with(lambda saved: saved["param_groups"][0].update(betas=(2, 0.9))),
    "parameter 7 of group 0.*'exp_avg_sq' is missing": lambda: saved_with(
        lambda saved: saved["state"][7].pop("exp_avg_sq")
    ),
    "parameter 6 of group 0.*is missing": lambda: saved_with(lambda saved: saved["state"].pop(6)),
    "parameter 7 of group 0.*not a tensor": lambda: saved_with(lambda saved: saved["state"][7].update(exp_avg="x")),
    "parameter 7 of group 0.*step count": lambda: saved_with(lambda saved: saved["state"][7].update(step="x")),
    "not an optimizer checkpoint": lambda: torch.nn.Linear(2, 2).state_dict(),
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_misfit_is_refused_and_changes_nothing(message):
    optimizer, params = trained(lr=0.5)
    before = snapshot(optimizer, params)
    with pytest.raises(StateError, match=message):
        optimizer.load_state_dict(MISFITS[message]())
    assert_same(snapshot(optimizer, params), before)


def test_saved_settings_win_and_say_so_unless_the_edits_are_kept(caplog):
    edited = dict(weight_decay=0.2, betas=(0.8, 0.9), use_AdEMAMix=True, kourkoutas_beta=False)
    optimizer = AdamW_adv(make_params(), offload_state=True, **edited)
    with caplog.at_level(logging.INFO, "stepforge"):
        optimizer.load_state_dict(saved_with(compiled_optimizer=False), keep_settings=True)
        assert {key: optimizer.param_groups[0][key] for key in edited} == edited
        assert not caplog.text
        optimizer.load_state_dict(saved_with())
    assert "weight_decay 0.2 -> 0.0" in caplog.text
    assert optimizer.param_groups[0]["weight_decay"] == 0
    assert optimizer.param_groups[0]["offload_state"] is True


def test_the_compile_back_end_stays_with_the_machine():
    saving, loading = (AdamW_adv(make_params(), compile_backend=name) for name in ("generated", "inductor"))
    loading.load_state_dict(saving.state_dict())
    loading.load_local_record(saving.local_record())
    assert loading.param_groups[0]["compile_backend"] == "inductor"


@pytest.mark.parametrize("factored", [False, True])
def test_switching_the_state_format_on_resume_keeps_the_averages(factored):
    optimizer, params = trained(nnmf_factor=factored)
    later, start = clones(params), clones(params)
    switched = AdamW_adv(later, nnmf_factor=not factored)
    switched.load_state_dict(optimizer.state_dict(), keep_settings=True)
    run(switched, later, 1, start=3)
    assert ("exp_avg" in switched.state[later[0]]) == factored
    assert gap(later, run(optimizer, params, 1, start=3), start) < (1e-5 if factored else 0.6)


@pytest.mark.parametrize("damage", ["truncated", "flipped bit", "code", "absent"])
def test_a_damaged_file_is_refused_by_name(damage, tmp_path):
    path = tmp_path / "optimizer.pt"
    save_checkpoint({"x": Path("code")} if damage == "code" else {"x": torch.ones(10_000)}, path)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= damage == "flipped bit"
    path.write_bytes(content[:-100] if damage == "truncated" else content)
    if damage == "absent":
        path.unlink()
    with pytest.raises(StateError, match=r"optimizer\.pt"):
        load_checkpoint(path)


def test_a_failed_save_leaves_the_earlier_file(tmp_path):
    save_checkpoint({"step": 1}, tmp_path / "a.pt")
    with pytest.raises(Exception, match="pickle"):
        save_checkpoint({"step": lambda: 2}, tmp_path / "a.pt")
    assert load_checkpoint(tmp_path / "a.pt") == {"step": 1}
    assert [path.name for path in tmp_path.iterdir()] == ["a.pt"]


def test_how_a_run_is_executed_never_comes_from_a_checkpoint():
    here = dict(on_nonfinite="raise", offload_state=True, offload_budget_mb=8.0, fused_back_pass=True)
    here |= dict(compiled_optimizer=True, compile_backend="generated", ema_offload=True, ema_decay=0.9)
    here |= dict(diagnostics=True, diagnostics_every=7, diagnostics_dir="records")
    change_the_result = {"master_weights", "noise_seed", "kahan_sum", "clip_grad_norm", "loraplus_ratio", "ema_warmup"}
    assert EXECUTION_DEFAULTS.keys() - here.keys() == change_the_result
    optimizer = AdamW(make_params(), **here)
    optimizer.load_state_dict(AdamW(make_params(), noise_seed=5).state_dict())
    assert (here | dict(noise_seed=5)).items() <= optimizer.param_groups[0].items()


def test_torchs_own_load_keeps_the_base_rate():
    params = make_params()
    saved = stepforge.MARS(params, lr=0.01).state_dict()
    optimizer = stepforge.MARS(params, lr=0.5)
    torch.optim.Optimizer.load_state_dict(optimizer, saved)
    run(optimizer, params, 1)
    assert optimizer.param_groups[0]["stepforge_base_lr"] == 0.01
