"""`is_paged` moves what bitsandbytes would: the state of large tensors, off a card that is full."""

import pytest
import torch

from cases import build
from stepforge.core.trackers import paging
from support import DRIVES, assert_same, clones, make_params, run, snapshot

SHAPES = [(400, 250), (399, 250)]  # on either side of bitsandbytes' 100,000
GB = 2**30


@pytest.fixture
def free(monkeypatch):
    """The free bytes of a card of 8 GB."""
    memory = [8 * GB, 8 * GB]
    monkeypatch.setattr(paging, "card_memory", lambda _: tuple(memory))
    return lambda size: memory.__setitem__(0, size)


def on_host(optimizer, params):
    return [{value.is_cpu for value in optimizer.state[param].values()} for param in params]


@pytest.mark.parametrize("case", ["ADAMW_8BIT", "AdEMAMix"])
@pytest.mark.parametrize("take_step", DRIVES.values(), ids=DRIVES)
def test_large_tensors_leave_for_good_once_the_card_is_nearly_full(case, take_step, free, device):
    params = make_params(SHAPES, torch.bfloat16, (device,))
    plain, optimizer, found = clones(params), build(case, params, is_paged=True), []
    for step, size in enumerate((3 * GB, 2 * GB, 2 * GB - 1, 8 * GB)):
        free(size)
        run(optimizer, params, 1, step, take_step)
        found.append(on_host(optimizer, params))
    assert found == [[{False}, {False}]] * 2 + [[{True}, {False}]] * 2
    assert_same(params, run(build(case, plain), plain, 4))


@pytest.mark.parametrize("resumes", [False, True])
def test_state_that_would_fill_the_card_never_goes_there(resumes, free, device):
    params = make_params(SHAPES, torch.bfloat16, (device,))
    optimizer = build("ADAMW_8BIT", params, is_paged=True)
    if resumes:
        run(earlier := build("ADAMW_8BIT", params), params, 1)
        optimizer.load_state_dict(snapshot(earlier, params)["optimizer"])
        assert on_host(optimizer, params) == [{True}, {False}]
    free(2 * GB + optimizer.planned_state_bytes(params[0]) - 1)
    run(optimizer, params, 1)
    assert on_host(optimizer, params) == [{True}, {False}]


def test_only_a_real_card_tells_how_full_it_is(device):
    params = make_params(SHAPES, torch.bfloat16, (device,))
    run(optimizer := build("ADAMW_8BIT", params, is_paged=True), params, 1)
    memory = paging.card_memory(device)
    assert on_host(optimizer, params) == [{memory is None or memory[0] < memory[1] / 4}, {False}]
