"""Through torch.distributed.checkpoint, in one process. It reads a folder into the keys of a fresh checkpoint."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from cases import CASES, CORE, build
from released import SAVED
from stepforge import load_checkpoint
from support import assert_same, clones, gap, make_params, quietly, run

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def as_model(params):
    return torch.nn.ParameterDict({f"w{index}": param for index, param in enumerate(params)})


def load(folder, model, optimizer):
    content = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.load(content, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, content["optimizer"])


NEW_KEYS = ["wrapped", "ADAMW_ADV-int8"]  # TRAC has gained one, and int8 state has others


@pytest.mark.parametrize("case", [case for case in SAVED if case not in NEW_KEYS])
def test_a_checkpoint_has_no_key_that_the_releases_folder_would_lack(case):
    saved = SAVED[case]
    params = clones(saved["weights"])
    optimizer = build(saved["case"], params, **saved["settings"])
    run(optimizer, params, 4)
    now, then = optimizer.state_dict(), saved["optimizer"]
    assert all(now["state"][index].keys() <= state.keys() for index, state in then["state"].items())
    assert all(new.keys() <= old.keys() for new, old in zip(now["param_groups"], then["param_groups"], strict=True))


@pytest.mark.parametrize("case", NEW_KEYS)
def test_the_releases_folder_that_lacks_a_key_continues_once_it_is_a_file(case, tmp_path):
    saved = SAVED[case]
    params = clones(saved["weights"])
    state = {f"w{index}": each for index, each in saved["optimizer"]["state"].items()}
    groups = [{**group, "params": [f"w{i}" for i in group["params"]]} for group in saved["optimizer"]["param_groups"]]
    dcp.save({"optimizer": {"state": state, "param_groups": groups}}, checkpoint_id=tmp_path / "folder")
    dcp_to_torch_save(tmp_path / "folder", tmp_path / "file.pt")
    optimizer = build(saved["case"], params, **saved["settings"])
    set_optimizer_state_dict(as_model(params), optimizer, load_checkpoint(tmp_path / "file.pt")["optimizer"])
    assert gap(run(optimizer, params, 3, start=4), saved["three steps on"], saved["weights"]) < 0.03


@pytest.mark.parametrize("wrappers", [{}, dict(lookahead=True)])
@pytest.mark.parametrize("by_torch", [True, False])
def test_reordered_parameters_get_their_own_state(wrappers, by_torch, tmp_path):
    params = make_params([(4, 4), (4, 4), (3,)])
    model = as_model(params)
    optimizer = build("ADAMW", list(model.named_parameters()), **wrappers)
    later = clones(run(optimizer, params, 3))
    saved = get_optimizer_state_dict(model, optimizer)
    resumed = build("ADAMW", list(as_model(later).named_parameters())[::-1], **wrappers)
    if by_torch:
        dcp.save({"optimizer": saved}, checkpoint_id=tmp_path)
        load(tmp_path, as_model(later), resumed)
    else:
        resumed.load_state_dict(saved)
    assert_same(run(resumed, later, 3, start=3), run(optimizer, params, 3, start=3))


@pytest.mark.parametrize("case", ["PRODIGY", "PRODIGY_ADV"])
def test_prodigy_resumes_bit_for_bit_while_a_tensor_sits_out(case, tmp_path):
    params = make_params([(8, 8), (8, 8), (5,)])
    optimizer = build(case, params, beta3=0.9)
    run(optimizer, params, 4)
    optimizer.zero_grad()
    run(optimizer, params[:1], 2, start=4)
    later = clones(params)
    dcp.save({"optimizer": get_optimizer_state_dict(as_model(params), optimizer)}, checkpoint_id=tmp_path)
    resumed = build(case, later)
    load(tmp_path, as_model(later), resumed)
    assert_same(run(resumed, later, 3, start=6), run(optimizer, params, 3, start=6))
    assert resumed.param_groups[0]["d_numerator"] == optimizer.param_groups[0]["d_numerator"]


@pytest.mark.parametrize("case", CASES)
def test_a_new_optimizer_has_every_key_that_a_run_saves(case):
    """torch would pass over the others without a word."""

    def keys(steps):
        optimizer = quietly(build, case, params := make_params(), compile=False)
        run(optimizer, params, steps)
        optimizer.zero_grad()
        saved = get_optimizer_state_dict(as_model(params), optimizer)
        owners = [*saved["state"].items(), *enumerate(saved["param_groups"])]
        return {(owner, key) for owner, each in owners for key in each}

    assert keys(0) >= keys(3)


DECAYS_AT_RATE_ZERO = [
    ("PRODIGY_PLUS_SCHEDULE_FREE", dict(weight_decay_by_lr=False)),
    ("ADAFACTOR", dict(relative_step=True, learning_rate=None)),
]


@pytest.mark.parametrize(("case", "settings"), [*((entry.name, {}) for entry in CORE), *DECAYS_AT_RATE_ZERO])
def test_the_step_with_which_torch_makes_the_state_leaves_no_trace(case, settings):
    params = make_params([(2, 8), (8, 2), (5,)])
    alone = clones(params)
    optimizer, unasked = (build(case, own, weight_decay=0.1, compile=False, **settings) for own in (params, alone))
    assert get_optimizer_state_dict(as_model(params), optimizer)["state"]
    assert_same(params, alone)
    assert_same(run(optimizer, params, 3), run(unasked, alone, 3))
