"""The launch code on stand-ins for AMD's runtime and for ZLUDA."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest

from cardless.card import DEVICE
from cardless.sanitized.launches import ADAMW, fresh
from generated_runs import GENERATED, assert_follows_eager, train
from stepforge import CompileFallbackWarning
from stepforge.engine.backends.generated import cuda, rocm
from stepforge.engine.backends.generated.target import CardFullError
from support import assert_same, run, step_each

OUT_OF_MEMORY, INVALID_IMAGE, NOT_SUPPORTED = 2, 200, 801


@pytest.fixture
def runtime(card, monkeypatch, nothing_loaded):
    card.become_amds(monkeypatch)
    return ctypes.CDLL(rocm.library_path("amdhip64", cuda.torch.version.hip))


def test_kernels_for_rocm_follow_eager(runtime):
    params, _ = train(ADAMW, **GENERATED)
    assert_follows_eager(ADAMW, params, train(ADAMW)[0])
    assert_same(train(ADAMW, take_step=step_each, **GENERATED)[0], params)


@pytest.mark.parametrize("callers_card", [0, 1])
def test_a_thread_stays_on_its_amd_card(callers_card, runtime):
    def work():
        runtime.hipSetDevice(callers_card)
        optimizer, params = fresh(**GENERATED)
        run(optimizer, params, 1)
        runtime.hipGetDevice(ctypes.byref(after := ctypes.c_int(-1)))
        return optimizer.compiled_graphs, after.value

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == (1, callers_card)


def test_rocm_pins_memory_and_frees_it(runtime, card):
    blocks = card.variable("pinned_blocks")
    before, block = blocks.value, cuda.CudaTarget(DEVICE).pinned(5000)
    block[-1] = 1
    assert blocks.value == before + 1
    del block
    assert blocks.value == before


def test_an_error_of_rocm_is_named_and_not_left_for_torch_to_find(runtime, card):
    target = cuda.CudaTarget(DEVICE)
    told = "hipHostMalloc gave hipErrorOutOfMemory"
    with card.failing("cuMemHostAlloc", OUT_OF_MEMORY), pytest.raises(CardFullError, match=told):
        target.pinned(5000)
    assert runtime.hipGetLastError() == 0


def test_zluda_describes_the_errors_that_it_cannot_name(card, nothing_loaded):
    with (
        card.failing("cuGetErrorName", NOT_SUPPORTED),
        card.failing("cuModuleLoadData", INVALID_IMAGE),
        pytest.warns(CompileFallbackWarning, match="cuModuleLoadData gave invalid kernel image"),
    ):
        run(*fresh(**GENERATED), 1)
