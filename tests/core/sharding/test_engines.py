"""Engines that flatten, copy or swap the parameters. The checks on real ranks are in engine_faults_worker.py."""

import ast
import os
import re
import subprocess
import sys

import pytest
import torch

import engine_faults_worker
from cases import CASES, CORE, build, config_for
from ranks import assert_checks_pass
from stepforge import AdamW, ConfigError, Prodigy, create_optimizer
from stepforge.trainer_files.common.takeover import works_on_flat_weights
from support import assert_same, clones, gap, make_params, quietly, run, set_grads, through_file

SHAPES = ((24, 16), (7, 6, 3, 3), (35,), (4, 32), (20, 4))
on_posix = pytest.mark.skipif(sys.platform == "win32", reason="it forks, or uses FSDP")


@pytest.mark.slow
@on_posix
@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP on a CPU needs torch 2.7")
def test_every_check_passes_on_two_ranks(tmp_path):
    assert_checks_pass(engine_faults_worker, 2, tmp_path)


def run_flattened(optimizer, params):
    """As a trainer that gives the optimizer one vector for each group."""
    groups = [list(group["params"]) for group in optimizer.param_groups]
    for group, own in zip(optimizer.param_groups, groups, strict=True):
        group["params"] = [torch.nn.utils.parameters_to_vector(own).detach().requires_grad_()]
    for step in range(4):
        set_grads(params, step)
        for group, own in zip(optimizer.param_groups, groups, strict=True):
            group["params"][0].grad = torch.cat([param.grad.flatten() for param in own])
        optimizer.step()
        for group, own in zip(optimizer.param_groups, groups, strict=True):
            torch.nn.utils.vector_to_parameters(group["params"][0].detach().clone(), own)
    return params


@pytest.mark.parametrize("case", CASES)
def test_a_flat_copy_steps_as_its_tensors_would_or_is_refused_with_a_cure_that_works(case, small_heap):
    def flattened(**settings):
        params = make_params(SHAPES)
        return run_flattened(quietly(build, case, params, compile=False, **settings), params)

    cure = {}
    try:
        result = flattened()
    except ConfigError as error:
        if "Choose another optimizer" in str(error):
            return
        cure = {name: ast.literal_eval(text) for name, text in re.findall(r"(\w+)=([^,]+),", error.problems[0].cure)}
        result = flattened(**cure)
    plain = make_params(SHAPES)
    assert gap(result, run(quietly(build, case, plain, compile=False, **cure), plain, 4)) < 1e-4


def test_what_a_takeover_allows_under_deepspeed_is_not_refused():
    variants = [{}, dict(slice_p=1), dict(cautious=True), dict(use_gc=True), dict(state_precision="int8_sr")]
    configs = [config_for(e.name, compile=False, **v) for e in CORE for v in variants if v.keys() <= e.defaults.keys()]
    allowed = [config for config in configs if works_on_flat_weights(config.optimizer, config.settings())]
    assert {"ADAMW", "LION", "PRODIGY"} <= {config.optimizer for config in allowed}
    for config in allowed:
        params = make_params(SHAPES)
        run_flattened(create_optimizer(params, config), params)


def in_turns(optimizer):
    groups = optimizer.param_groups
    for group in groups:
        optimizer.param_groups = [group]
        optimizer.step()
    optimizer.param_groups = groups


@pytest.mark.parametrize("case", ["PRODIGY", "PRODIGY_PLUS_SCHEDULE_FREE", "ADAMW_ADV-kourkoutas"])
def test_groups_that_step_in_turn_give_the_result_of_one_step_and_resume(case):
    def begun(params):
        return build(case, [{"params": params[:2]}, {"params": params[2:]}], compile=False), params

    whole = run(*begun(make_params(SHAPES, torch.bfloat16)), 8)
    optimizer, params = begun(make_params(SHAPES, torch.bfloat16))
    resumed, later = begun(clones(run(optimizer, params, 4, take_step=in_turns)))
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert_same(run(resumed, later, 4, 4, in_turns), whole)


def test_a_list_of_one_group_that_stays_is_not_a_turn():
    params = make_params(SHAPES)
    optimizer = Prodigy([{"params": params[:2]}, {"params": params[2:]}], d0=1e-3)
    optimizer.param_groups = optimizer.param_groups[:1]
    run(optimizer, params, 6)
    plain = make_params(SHAPES)
    run(alone := Prodigy(plain[:2], d0=1e-3), plain, 6)
    assert_same(params, plain)
    assert optimizer.param_groups[0]["d"] == alone.param_groups[0]["d"] > 1e-3


def test_the_defaults_stay_loadable_where_deepspeed_is_installed():
    optimizer = AdamW(make_params())
    assert through_file(optimizer.defaults) == optimizer.defaults


@pytest.mark.slow
@on_posix
def test_a_rank_that_is_forked_after_the_import_can_use_its_threads():
    script = """import os, torch
from stepforge import AdamW
if os.fork(): os._exit(os.wait()[1])
__import__("signal").alarm(60)
torch.ones(2**22).sqrt()"""
    environment = {**os.environ, "OMP_NUM_THREADS": "2"}
    assert subprocess.run([sys.executable, "-c", script], env=environment, check=False).returncode == 0
