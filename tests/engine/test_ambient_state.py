"""Whatever a trainer has set on torch, a run is bit for bit the same."""

import random
from contextlib import ExitStack, contextmanager, nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode

from cases import CASES, REPEATS, build, pair_for
from stepforge import AdamW_adv
from stepforge.engine.ambient import PRECISION_BY_BACKEND, exact_products
from stepforge.engine.backends import compiler, inductor
from stepforge.engine.ir.trace import trace
from support import assert_same, make_params, run, set_grads, snapshot, step_each, through_file
from variants import both_back_ends, rotated

SHAPES = [(24, 16), (24, 16), (36,)]


@contextmanager
def setting(set_to, value, usual):
    set_to(value)
    try:
        yield
    finally:
        set_to(usual)


@contextmanager
def all_of(*managers):
    with ExitStack() as stack:
        for manager in managers:
            stack.enter_context(manager)
        yield


def default_dtype(dtype):
    return setting(torch.set_default_dtype, dtype, torch.float32)


@contextmanager
def loose_products(loosen=lambda: torch.set_float32_matmul_precision("medium")):
    loosen()
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        if PRECISION_BY_BACKEND:
            for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
                backend.fp32_precision = "none"


def is_exact(backend):
    if PRECISION_BY_BACKEND:
        return backend.matmul.fp32_precision == "ieee"
    return torch.get_float32_matmul_precision() == "highest" and not torch.backends.cuda.matmul.allow_tf32


TRAINERS = {
    "sampling": lambda: all_of(default_dtype(torch.bfloat16), torch.inference_mode(), torch.autocast("cpu")),
    "loading": lambda: all_of(default_dtype(torch.float16), torch.device("meta"), torch.no_grad(), loose_products()),
    "debugging": lambda: all_of(
        default_dtype(torch.float64),
        setting(torch.use_deterministic_algorithms, True, False),  # fills empty memory with NaN
        torch.autograd.set_detect_anomaly(True),
    ),
}


def trained(case, trainer, **settings):
    """Builds, steps and resumes under the trainer's settings, and takes a step without them after each."""
    params = make_params([*SHAPES, *pair_for(case)], (torch.bfloat16,))
    generators = torch.get_rng_state(), random.getstate()
    set_grads(params, 0)
    with trainer():
        optimizer = build(case, params, **settings)
        optimizer.step()
    run(optimizer, params, 1, start=1)
    set_grads(params, 2)
    with trainer():
        step_each(optimizer)
        saved, optimizer = through_file(optimizer.state_dict()), build(case, params, **settings)
        optimizer.load_state_dict(saved)
    run(optimizer, params, 1, start=3)
    assert_same((torch.get_rng_state(), random.getstate()), generators, "generators")
    return snapshot(optimizer, params)


@rotated([case for case in CASES if case not in REPEATS])
def test_a_run_is_the_same(case, compiles):
    runs = {name: trained(case, trainer, compile=compiles) for name, trainer in TRAINERS.items()}
    assert_same(runs, dict.fromkeys(TRAINERS, trained(case, nullcontext, compile=compiles)))


@pytest.mark.needs_c_compiler
@pytest.mark.parametrize("trainer", ["sampling", "loading"])
def test_kernels_that_were_generated_under_those_settings_are_the_same(trainer, monkeypatch):
    runs = []
    for each in (TRAINERS[trainer], nullcontext):
        monkeypatch.setattr(compiler, "_audited", {})
        trace.cache_clear()
        runs.append(trained("MUON_ADV-sketched", each, compile=True))
    assert_same(*runs)


@pytest.mark.slow
def test_so_is_a_graph_that_torch_compile_traced_under_them(monkeypatch):
    monkeypatch.setattr(compiler, "_audited", {})
    monkeypatch.setattr(inductor, "compile_graph", lambda graph, inputs: graph.forward)
    trainers = (lambda: all_of(TRAINERS["sampling"](), torch.device("meta")), nullcontext)
    assert_same(*(trained("LION", trainer, compile=True, compile_backend="inductor") for trainer in trainers))


@pytest.mark.parametrize("take_step", [AdamW_adv.step, step_each])
@both_back_ends
def test_weights_and_gradients_may_be_made_in_inference_mode(take_step, compiles):
    def train():
        params = make_params(SHAPES, torch.bfloat16)
        return run(build("ADAMW_ADV-int8", params, compile=compiles), params, 2, take_step=take_step)

    assert_same(torch.inference_mode()(train)(), train())


@both_back_ends
def test_state_that_comes_back_to_its_address_in_inference_mode_steps_on(compiles):
    params, plain = make_params(SHAPES), make_params(SHAPES)
    optimizer = AdamW_adv(params, compiled_optimizer=compiles)
    run(optimizer, params, 1)
    with torch.inference_mode():
        for state in optimizer.state.values():
            state.update({key: torch.from_dlpack(value) for key, value in state.items()})
    assert_same(run(optimizer, params, 1, start=1), run(AdamW_adv(plain, compiled_optimizer=compiles), plain, 2))


def test_numbers_in_a_checkpoint_load_exactly():
    params = make_params(SHAPES)
    optimizer = build("SIMPLIFIED_AdEMAMix", params, use_bias_correction=True)
    run(optimizer, params, 1)
    saved = optimizer.state_dict()
    saved["state"][0].update(step=1001.0, den_sum=0.5)
    with default_dtype(torch.bfloat16), torch.device("meta"):
        optimizer.load_state_dict(saved)
    assert (optimizer.state[params[0]]["step"], optimizer.state[params[0]]["den_sum"]) == (1001, 0.5)


@pytest.mark.parametrize("case", ["SOAP", "MUON_ADV-sketched", "ADAMUON_ADV-spectral"])
@both_back_ends
def test_matrix_products_are_asked_for_in_full_precision(case, compiles):
    """Most CPUs have nothing looser to offer, so the results alone would not show it."""
    seen = set()

    class Products(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("matmul", "baddbmm", "linalg_qr", "linalg_eigh"):
                seen.add(is_exact(torch.backends.mkldnn))
            return function(*args, **(kwargs or {}))

    params = make_params(SHAPES)
    with loose_products(), Products():
        run(build(case, params, compile=compiles), params, 4)
        assert torch.get_float32_matmul_precision() == "medium"
    assert seen == {True}


def test_the_trainers_tf32_comes_back_as_it_was_set():
    matmul = torch.backends.cuda.matmul
    with loose_products(lambda: setattr(matmul, "allow_tf32", True)):
        with pytest.raises(KeyboardInterrupt), exact_products(torch.device("cuda")):
            assert is_exact(torch.backends.cuda)
            raise KeyboardInterrupt
        assert matmul.allow_tf32


@pytest.mark.skipif(not PRECISION_BY_BACKEND, reason="fp32_precision needs torch 2.9")
def test_products_follow_torchs_general_precision_again_afterwards():
    matmul = torch.backends.cuda.matmul
    with loose_products(lambda: setattr(torch.backends, "fp32_precision", "tf32")):
        with exact_products(torch.device("cuda")):
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "tf32"
        torch.backends.fp32_precision = "ieee"
        assert matmul.fp32_precision == "ieee"
