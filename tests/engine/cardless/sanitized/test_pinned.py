"""Offloaded state that kernels use where it lies. The stand-in's tensors are all in host memory, so it is told that
the state is away from the card."""

import gc
import logging

import pytest
import torch

from cardless.sanitized.launches import ADAMW, SHAPES, fresh
from generated_runs import GENERATED
from stepforge.engine import multi_tensor, pinned
from stepforge.engine.plans import Execution
from stepforge.engine.state import Homes
from stepforge.engine.state_keys import own_keys
from stepforge.lab.bench.meters import host_copies
from support import DRIVES, assert_same, clones, make_params, run, set_grads, snapshot, through_file
from variants import HEADLINES, Variant, each_of

OFFLOADED = dict(offload_state=True, **GENERATED)
OUT_OF_MEMORY = 2


@pytest.fixture(autouse=True)
def blocks(card, monkeypatch):
    def homes(execution, device, weights):
        return Homes(device, tuple(sorted(own_keys())) if execution.offload_state else ())

    monkeypatch.setattr(Execution, "homes", homes)
    monkeypatch.setattr(pinned, "_by_device", {})
    gc.collect()
    return card.variable("pinned_blocks")


def is_pinned(optimizer):
    (memory,) = pinned._by_device.values()
    return {memory.holds([tensor]) for state in optimizer.state.values() for tensor in state.values()}


@each_of([*HEADLINES, Variant("ADOPT_ADV-clipped")])
@pytest.mark.parametrize("take_step", DRIVES.values(), ids=DRIVES)
def test_it_takes_the_same_steps_with_no_copy(variant, take_step):
    runs = []
    for settings in (GENERATED, {**OFFLOADED, "offload_budget_mb": 0.001}):  # far too small for the buffers
        params = make_params([(64, 96), (40, 128), (7,)], variant.dtype)
        optimizer = variant.build(params, **settings)
        run(optimizer, params, 3, take_step=take_step)
        set_grads(params, 3)
        assert host_copies(lambda: take_step(optimizer)) == 0  # noqa: B023
        runs.append((params, optimizer.state_dict()["state"]))
    assert_same(*runs)
    assert is_pinned(optimizer) == {True}


def test_state_that_is_read_in_an_open_step_waits_for_the_card(card):
    found = []
    for settings, waits in ((GENERATED, True), (OFFLOADED, False)):
        optimizer, params = fresh(**settings)
        run(optimizer, params, 1)
        set_grads(params, 1)
        card.waits = waits
        optimizer.step_parameter(params[0])
        found.append(through_file(optimizer.state[params[0]]))
    assert_same(*found)


def test_state_that_a_trainer_has_moved_or_loaded_is_pinned_again():
    optimizer, params = fresh(**OFFLOADED)
    run(optimizer, params, 2)
    for state in optimizer.state.values():
        state["exp_avg"].data = state["exp_avg"].clone()
    run(optimizer, params, 1, start=2)
    assert is_pinned(optimizer) == {True}
    saved, later = snapshot(optimizer, params)["optimizer"], clones(params)
    assert all(
        each.untyped_storage().nbytes() == each.nbytes for state in saved["state"].values() for each in state.values()
    )
    resumed = ADAMW.build(later, **OFFLOADED)
    resumed.load_state_dict(saved)
    assert_same(run(resumed, later, 2, start=3), run(*fresh(**GENERATED), 5))
    assert is_pinned(resumed) == {True}


def test_memory_is_freed_with_the_state_but_not_under_a_queued_kernel(card, blocks):
    optimizer, params = fresh(**OFFLOADED)
    state = optimizer.state
    run(optimizer, params, 1)
    assert blocks.value == 1  # which they share
    card.waits = False
    optimizer.step_parameter(params[0])
    state.clear()
    assert blocks.value == 0
    card.synchronize()


def test_one_launch_takes_only_so_much_over_the_bus(monkeypatch):
    params = make_params([(32, 32)] * 5, ADAMW.dtype)
    optimizer = ADAMW.build(params, **OFFLOADED)
    monkeypatch.setattr(multi_tensor, "_MOST_PINNED", 2 * optimizer.planned_state_bytes(params[0]))
    run(optimizer, params, 1)
    assert optimizer.compiled_launches == 3 * 3


def test_a_large_tensor_wastes_no_pinned_memory(monkeypatch, card):
    sizes, new_block = [], pinned.PinnedMemory._new_block
    monkeypatch.setattr(pinned.PinnedMemory, "_new_block", lambda own, size: sizes.append(size) or new_block(own, size))
    monkeypatch.setattr(pinned, "_LARGEST_SHARER", 100)
    params = make_params([(32, 33)], torch.float32)
    run(ADAMW.build(params, **OFFLOADED), params, 1)
    assert sorted(sizes) == [params[0].nbytes, params[0].nbytes, pinned._SHARED_BLOCK]


@pytest.mark.parametrize("take_step", DRIVES.values(), ids=DRIVES)
def test_if_pinning_fails_all_of_it_is_given_back_and_the_run_goes_on(take_step, card, blocks, monkeypatch, caplog):
    monkeypatch.setattr(pinned, "_LARGEST_SHARER", 0)
    params, expected = make_params(SHAPES * 2, ADAMW.dtype), make_params(SHAPES * 2, ADAMW.dtype)
    optimizer, reference = ADAMW.build(params, **OFFLOADED), ADAMW.build(expected, **GENERATED)
    for step in range(4):
        for each, own in ((optimizer, params), (reference, expected)):
            set_grads(own, step)
            own[1].grad = own[1].grad if step > 1 else None  # its state comes later
            with card.failing("cuMemHostAlloc", OUT_OF_MEMORY * (step > 1)), caplog.at_level(logging.INFO, "stepforge"):
                take_step(each)
            each.finish_step()
        assert bool(blocks.value) == (step < 2)
    assert_same([params, [optimizer.state[p] for p in params]], [expected, [reference.state[p] for p in expected]])
    assert is_pinned(optimizer) == {False}


def test_one_optimizers_failure_to_pin_unpins_the_others_state_too(card, blocks, monkeypatch):
    monkeypatch.setattr(pinned, "_LARGEST_SHARER", 0)
    optimizer, params = fresh(**OFFLOADED)
    run(optimizer, params, 4)
    with card.failing("cuMemHostAlloc", OUT_OF_MEMORY):
        run(*fresh(**OFFLOADED), 1)
    assert blocks.value == 0
    assert_same(run(optimizer, params, 2, start=4), run(*fresh(**GENERATED), 6))
    assert blocks.value == 0
