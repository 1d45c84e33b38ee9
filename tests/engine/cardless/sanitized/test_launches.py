"""The launch code, against the stand-in driver. That refuses a call out of order, context, stream or limits."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from cardless.card import DEVICE
from cardless.sanitized.launches import ADAMW, SHAPES, STREAMS, fresh, steps_on_two_streams
from generated_runs import EAGER, GENERATED
from stepforge import CompileFallbackWarning
from stepforge.engine.backends.generated import driver
from stepforge.engine.backends.generated.target import ToolchainError
from stepforge.errors import StepError
from support import DRIVES, assert_same, gap, gradient, make_params, run, set_grads, step_each
from variants import HEADLINES, each_of

OUT_OF_MEMORY, INVALID_IMAGE, NOT_FOUND, ILLEGAL_ADDRESS, UNNAMED = 2, 200, 500, 700, 12345


def trained(steps=2, **settings):
    return run(*fresh(**settings), steps)


@pytest.mark.parametrize("count", [1, 200])
def test_an_adamw_step_takes_at_most_three_launches(count, card):
    params = make_params([(1 + n % 7, 1 + n) if n % 3 else (1 + n,) for n in range(count)], ADAMW.dtype)
    groups = [{"params": params[n::5], "lr": 0.01 / (1 + n), "weight_decay": n / 10} for n in range(min(5, count))]
    optimizer, launches = ADAMW.build(groups, **GENERATED), card.variable("launches")
    run(optimizer, params, 1)
    launches.value = 0
    run(optimizer, params, 1, start=1)
    assert 0 < launches.value <= 3


@pytest.mark.parametrize("callers_card", [None, 0, 1])
@pytest.mark.parametrize("fault", [None, "cuModuleLoadData", "cuLaunchKernel"])
def test_another_thread_keeps_its_context(callers_card, fault, card, nothing_loaded):
    def work():
        with nullcontext() if callers_card is None else driver.Driver(callers_card).current():
            before = card.library.context_depth(), card.library.current_card()
            optimizer, params = fresh(**GENERATED)
            run(optimizer, params, 1)
            assert (card.library.context_depth(), card.library.current_card()) == before
        return optimizer.compiled_graphs

    with (
        card.failing(fault, ILLEGAL_ADDRESS) if fault else nullcontext(),
        pytest.warns(CompileFallbackWarning, match=fault) if fault else nullcontext(),
        ThreadPoolExecutor(1) as pool,
    ):
        assert pool.submit(work).result() == (0 if fault else 1)


def test_a_kernel_loaded_by_one_thread_is_launched_by_another(card):
    optimizer, params = fresh(**GENERATED)
    run(optimizer, params, 1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run, optimizer, params, 1, start=1).result()
    assert_same(params, trained(**GENERATED))


def test_queued_launches_keep_their_tables_and_scratch(card):
    """Each step has its gradients elsewhere, so the table changes while earlier launches wait."""
    (optimizer, params), (waiting, expected) = fresh(**GENERATED), fresh(**GENERATED)
    grads = [[gradient(param, index, step) for index, param in enumerate(params)] for step in range(3)]

    def take_steps(optimizer, params):
        for own in grads:
            for param, grad in zip(params, own, strict=True):
                param.grad = grad
            optimizer.step()

    take_steps(waiting, expected)
    card.waits = False
    with card.on_stream(STREAMS[0]):
        take_steps(optimizer, params)
    card.synchronize()
    assert_same(params, make_params(SHAPES, ADAMW.dtype))  # nothing went to the default stream
    card.synchronize(STREAMS[0])
    assert_same(params, expected)


def test_a_stream_does_not_read_another_streams_upload(card):
    optimizer, expected = fresh(**GENERATED)
    run(optimizer, expected, 2)
    optimizer.step()
    assert_same(steps_on_two_streams(card), expected)


def test_only_the_cells_that_have_changed_are_uploaded(card):
    optimizer, params = fresh(**GENERATED)
    run(optimizer, params, 1)
    card.uploads.clear()
    optimizer.step()
    assert not card.uploads
    params[1].grad = params[1].grad.clone()
    optimizer.step()
    assert card.uploads == [8 * len(params)]


@each_of([HEADLINES[0], *HEADLINES[2:]])
def test_hooks_need_no_upload_allocation_or_context_switch(variant, card):
    params = make_params([(64, 64)] * 6, variant.dtype)
    optimizer, pushes = variant.build(params, **GENERATED), card.variable("pushes")
    with driver.Driver(DEVICE.index).current():  # as torch leaves it on autograd's thread
        run(optimizer, params, 1, take_step=step_each)
        card.uploads.clear()
        card.allocations = pushes.value = 0
        for param in params[::2]:
            param.data = param.data.clone()
        run(optimizer, params, 1, start=1, take_step=step_each)
    assert (card.uploads, card.allocations, pushes.value) == ([], 1, 0)  # the step's scratch memory
    together = make_params([(64, 64)] * 6, variant.dtype)
    assert_same(params, run(variant.build(together, **GENERATED), together, 2))


@pytest.mark.parametrize("count", [1, 200])
def test_clipping_adds_one_launch_and_reads_each_gradient_no_more_often(count, card):
    params = make_params([(1 + n % 7, 1 + n) for n in range(count)], ADAMW.dtype)
    optimizer, launches = ADAMW.build(params, clip_grad_norm=0.1, **GENERATED), card.variable("launches")
    run(optimizer, params, 1)
    launches.value = 0
    run(optimizer, params, 1, start=1)
    assert launches.value == 4  # the norms and their join, then each tensor's numbers and its update
    exact = torch.cat([param.grad.double().flatten() for param in params]).norm()
    assert optimizer.grad_norm.item() == pytest.approx(exact.item(), rel=1e-6)


def test_rows_that_are_not_due_are_passed_over(card):
    (optimizer, params), (alone, expected) = fresh(**GENERATED), fresh(**GENERATED)
    for step in range(4):
        for own in (params, expected):
            set_grads(own, step)
            own[step % 3].grad = None
        optimizer.step()
        step_each(alone)
        alone.finish_step()
    assert_same(params, expected)


def test_torchs_cache_is_emptied_when_the_driver_finds_no_memory(card, nothing_loaded, monkeypatch):
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: card.library.fail(b"cuModuleLoadData", 0))
    with card.failing("cuModuleLoadData", OUT_OF_MEMORY):
        params = trained(**GENERATED)
    assert_same(params, trained(**GENERATED))


@pytest.mark.parametrize("take_step", DRIVES.values(), ids=DRIVES)
def test_a_card_that_was_full_gets_its_kernels_later(take_step, card, nothing_loaded):
    optimizer, params = fresh(compile=True)
    with card.failing("cuModuleLoadData", OUT_OF_MEMORY), pytest.warns(CompileFallbackWarning, match="again") as told:
        run(optimizer, params, 3, take_step=take_step)
    assert (len(told), optimizer.compiled_launches, list(optimizer.compile_failures)) == (1, 0, ["cpu"])
    run(optimizer, params, 2, start=3, take_step=take_step)
    assert optimizer.compiled_launches > 0
    assert (optimizer.compile_backends["cpu"].name, optimizer.compile_failures) == ("generated", {})
    assert gap(params, trained(5, **EAGER)) < 0.03


@pytest.mark.parametrize(
    ("function", "result", "told"),
    [
        ("cuInit", UNNAMED, "cuInit gave error 12345.*Update NVIDIA's driver"),
        ("cuModuleLoadData", INVALID_IMAGE, "cuModuleLoadData gave CUDA_ERROR_INVALID_IMAGE.*Update NVIDIA's driver"),
        ("cuModuleLoadData", OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY.*Free some of the card's memory"),
        ("cuModuleGetFunction", NOT_FOUND, "cuModuleGetFunction gave CUDA_ERROR_NOT_FOUND"),
    ],
)
def test_a_driver_error_at_load_falls_back_and_says_why(function, result, told, card, nothing_loaded):
    with card.failing(function, result), pytest.warns(CompileFallbackWarning, match=told):
        params = trained(**GENERATED)
    assert_same(params, trained(**EAGER))
    assert card.library.context_depth() == 0


def test_a_missing_driver_falls_back_and_says_why(nothing_loaded, monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "LIBRARY", str(tmp_path / "absent.so"))
    with pytest.warns(CompileFallbackWarning, match=r"driver cannot be loaded.*absent\.so"):
        params = trained(**GENERATED)
    assert_same(params, trained(**EAGER))


def test_a_launch_that_fails_in_training_raises_and_restores_the_context(card):
    optimizer, params = fresh(**GENERATED)
    run(optimizer, params, 1)
    with card.failing("cuLaunchKernel", ILLEGAL_ADDRESS), pytest.raises(ToolchainError, match="ILLEGAL_ADDRESS"):
        optimizer.step()
    assert card.library.context_depth() == 0
    assert_same(run(optimizer, params, 1, start=1), trained(**GENERATED))


def test_capture_in_a_cuda_graph_is_refused(card):
    optimizer, params = fresh(**GENERATED)
    run(optimizer, params, 1)
    before, card.capturing = [param.detach().clone() for param in params], True
    with card.on_stream(STREAMS[0]), pytest.raises(StepError, match="CUDA graph"):
        optimizer.step()
    assert all(map(torch.equal, params, before))
