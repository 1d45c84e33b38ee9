"""With no settings, steps are compiled and keep small updates. No format hides a NaN."""

import logging

import pytest
import torch

import stepforge
from cases import CORE, build, every_entry, pair_for
from stepforge import CompileFallbackWarning, OptimizerConfig, create_optimizer, list_presets, load_preset
from stepforge.engine.backends import compiler, inductor
from stepforge.engine.backends.generated.target import ToolchainError
from stepforge.storage import rounding
from stepforge.storage.weights import Compensated, Master, Remainder
from support import make_params, quietly, run, seeded, tag_pairs

SHORT = (torch.bfloat16, torch.float16)
EXACT = [{}, dict(master_weights="fp32"), dict(master_weights="24bit"), dict(kahan_sum=True)]


def state_formats(entry):
    choices = entry.options["state_precision"].choices if "state_precision" in entry.options else ()
    formats = [dict(state_precision=each) for each in choices] or [{}]
    return formats + [{name: True} for name in ("factored_2nd",) if name in entry.options]


FORMATS = [(entry.name, settings) for entry in CORE for settings in state_formats(entry)]


@pytest.mark.needs_c_compiler
@pytest.mark.slow
@pytest.mark.parametrize(("case", "settings"), FORMATS, ids=str)
def test_every_entry_has_a_generated_kernel_in_every_state_format(case, settings):
    params = make_params(pair_for(case) or [(16, 256)], torch.bfloat16)
    optimizer = quietly(build, case, params, **settings)
    run(optimizer, params, 2)
    assert (optimizer.compile_failures, optimizer.compile_backends["cpu"].name) == ({}, "generated")
    assert optimizer.compiled_launches


@pytest.mark.parametrize("name", stepforge.registry.DECLARATIONS)
def test_every_class_and_entry_compiles_and_rounds_stochastically(name):
    record = stepforge.registry.DECLARATIONS[name]
    defaults = getattr(stepforge, name)(tag_pairs(make_params())).defaults
    assert (defaults["compiled_optimizer"], defaults["stochastic_rounding"]) == ("auto", True)
    for settings in (OptimizerConfig(each.name).settings() for each in record.entries):
        assert (settings["compile"], settings["stochastic_rounding"]) == ("auto", True)


def test_no_preset_asks_for_torch_compile():
    assert {load_preset(name).settings()["compile"] for name in list_presets()} == {"auto"}


@pytest.fixture
def asked_of_inductor(monkeypatch):
    """On a machine where nothing can be built."""
    asked = []

    def refuse(*arguments):
        raise ToolchainError("There is no compiler.", "Get one.")

    monkeypatch.setattr(compiler, "_audited", {})
    monkeypatch.setattr(compiler, "target_for", refuse)
    monkeypatch.setattr(inductor, "build", lambda *arguments: (asked.append(arguments), refuse()))
    return asked


@pytest.mark.parametrize("settings", [{}, dict(compiled_optimizer=None)])
def test_without_a_compiler_it_runs_eagerly_with_one_note(settings, asked_of_inductor, caplog):
    params = make_params(dtype=(torch.float32, torch.bfloat16))
    with caplog.at_level(logging.INFO):
        run(optimizer := stepforge.AdamW(params, **settings), params, 2)
    assert (asked_of_inductor, optimizer.compile_backends["cpu"].name) == ([], "eager")
    assert [each.getMessage().count("There is no compiler") for each in caplog.records] == [1]


@pytest.mark.parametrize("settings", [dict(compiled_optimizer=True), dict(compile_backend="inductor")])
def test_torch_compile_is_tried_on_request(settings, asked_of_inductor):
    params = make_params()
    with pytest.warns(CompileFallbackWarning):
        run(stepforge.AdamW(params, **settings), params, 1)
    assert asked_of_inductor


@pytest.mark.parametrize("name", ["ADAMW", "ADAM", "CAME", "CAME_8BIT"])
def test_bf16_weights_get_as_far_as_fp32_weights(name):
    def moved(dtype, **settings):
        start, signal = ((torch.randn(64, 128, generator=seeded(each)) * 0.02).bfloat16() for each in (1, 2))
        param = torch.nn.Parameter(start.to(dtype, copy=True))
        optimizer = create_optimizer([param], OptimizerConfig(name, learning_rate=3e-6, **settings))
        for step in range(100):
            param.grad = (signal + 0.02 * torch.randn(64, 128, generator=seeded(3, step))).to(dtype)
            optimizer.step()
        return param.detach().float() - start.float()

    full = moved(torch.float32, compile=False)
    assert (moved(torch.bfloat16) * full).sum() / full.square().sum() == pytest.approx(1, abs=0.05)


# CUDA's NaN, its negative, x86's two, and the infinities
NON_FINITE = torch.tensor([0x7FFFFFFF, -1, 0x7FC00000, -0x400000, 0x7F800000, -0x800000], dtype=torch.int32)


@pytest.mark.parametrize("dtype", SHORT, ids=str)
@pytest.mark.parametrize("dither", [0, 1, 0x1FFF])
def test_rounding_keeps_every_nan_and_inf(dither, dtype):
    def values():
        return NON_FINITE.clone().view(torch.float32)

    bits = torch.full((6,), dither, dtype=torch.int32)
    results = [rounding.round_stochastically(values(), bits, dtype), rounding.round_to_nearest(values(), dtype)]
    for format in (Master("master"), Remainder("master", dtype), Compensated("master", dtype)):
        stored = format.encode(values(), bits.clone())
        stored = {"weight": stored["weight"].to(dtype), **{s.key: stored[s.key].to(s.dtype) for s in format.specs}}
        results += [stored["weight"], format.decode(stored, torch.float32, copy=True)]
    for result in results:
        torch.testing.assert_close(result.float(), values(), equal_nan=True)


@pytest.mark.parametrize("compiled", [False, "auto"])
@pytest.mark.parametrize("dtype", SHORT, ids=str)
@pytest.mark.parametrize("settings", EXACT, ids=str)
def test_weights_that_are_not_finite_stay_so_and_so_does_their_average(settings, dtype, compiled):
    (param,) = params = make_params([(300,)], dtype)
    optimizer = stepforge.AdamW(params, compiled_optimizer=compiled, ema_decay=0.9, **settings)
    for step in range(5):
        if step == 2:
            param.data[:50], param.data[50:100], param.data[100:150] = torch.nan, torch.inf, -torch.inf
        param.grad = torch.randn(300, generator=seeded(step)).to(dtype)
        optimizer.step()
    with optimizer.averaged_weights():
        average = param.detach().clone()
    for values in (param, average):
        assert values.isfinite().tolist() == [False] * 150 + [True] * 150


@every_entry
def test_no_entry_turns_a_nan_weight_into_a_number(case):
    param, *_ = params = make_params(pair_for(case) or [(16, 256)], torch.bfloat16)
    optimizer = quietly(build, case, params)
    run(optimizer, params, 2)
    param.data[0, :2] = torch.tensor([torch.nan, torch.inf])
    for _ in range(3):
        param.grad = torch.ones_like(param)
        optimizer.step()
    assert not param[0, :2].isfinite().any()
