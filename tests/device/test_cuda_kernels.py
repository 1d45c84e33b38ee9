"""Generated kernels on a real card. tests/engine/cardless has the same comparison without one."""

import pytest
import torch

from generated_runs import GENERATED, SHAPES, assert_follows_eager, train
from stepforge.lab.bench.meters import host_copies
from support import DRIVES, assert_same, make_params, run, set_grads, step_each
from variants import FORMATS, HEADLINES, TABLE, Variant, each_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card"),
]


@each_of([*HEADLINES, *FORMATS, *TABLE])
def test_generated_kernels_follow_eager_and_repeat_on_another_stream(variant, device):
    shapes = [*SHAPES, (515, 521)]
    params, _ = train(variant, shapes, device, **GENERATED)
    # Among so many elements, a last digit may flip a sign or a mask.
    assert_follows_eager(variant, params, train(variant, shapes, device)[0], least_limit=0.01)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        hooked, _ = train(variant, shapes, device, take_step=step_each, misaligned=True, **GENERATED)
    torch.cuda.synchronize(device)
    assert_same(hooked, params)


@each_of([*HEADLINES, Variant("ADOPT_ADV-clipped"), Variant("ADAMW-additions")])
def test_offloaded_state_steps_where_it_is_pinned(variant, device):
    shapes = [*SHAPES, (1030, 521)]
    params, _ = train(variant, shapes, device, **GENERATED)
    offloaded, optimizer = train(variant, shapes, device, offload_state=True, **GENERATED)
    assert_same(offloaded, params)
    assert all(value.is_pinned() for state in optimizer.state.values() for value in state.values())
    assert host_copies(optimizer.step) == 0


@each_of(HEADLINES)
def test_missing_gradients_and_moved_weights_give_what_hooks_give(variant, device):
    runs = []
    for take_step in DRIVES.values():
        params = make_params(SHAPES, variant.dtype, (device,))
        optimizer = variant.build(params, **GENERATED)
        for step in range(8):
            set_grads(params, step)
            for param in params[step % 3 :: 3]:
                param.grad, param.data = None, param.data.clone()
            take_step(optimizer)
            optimizer.finish_step()
        runs.append(params)
    assert_same(*runs)


@pytest.mark.parametrize("settings", [{}, dict(clip_grad_norm=0.1)], ids=["plain", "clipped"])
@pytest.mark.parametrize("take_step", DRIVES.values(), ids=DRIVES)
def test_a_steady_step_does_not_wait_for_the_card(take_step, settings, device):
    params = make_params(SHAPES, torch.bfloat16, (device,))
    optimizer = HEADLINES[0].build(params, **settings, **GENERATED)
    run(optimizer, params, 2, take_step=lambda own: (take_step(own), own.finish_step()))
    set_grads(params, 2)
    optimizer.param_groups[0]["lr"] *= 0.9
    torch.cuda.set_sync_debug_mode("error")
    try:
        take_step(optimizer)
        optimizer.finish_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[params[0]]["step"] == 3
