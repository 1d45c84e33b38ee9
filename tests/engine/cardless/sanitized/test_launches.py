"""The launch code, against the stand-in driver. That refuses a call out of order, context, stream or limits."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from cardless.sanitized.launches import ADAMW, SHAPES, STREAMS, fresh, steps_on_two_streams
from generated_runs import EAGER, GENERATED
from stepforge import CompileFallbackWarning
from stepforge.engine.backends.generated import driver
from stepforge.engine.backends.generated.target import ToolchainError
from stepforge.errors import StepError
from support import assert_same, gradient, make_params, run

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


def test_an_unchanged_table_is_uploaded_once(card):
    optimizer, params = fresh(**GENERATED)
    run(optimizer, params, 1)
    uploads = card.uploads
    optimizer.step()
    assert card.uploads == uploads > 0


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
