"""The PTX that NVRTC really emits does what eager code does, with a card's NaN, casts and alignment."""

import pytest
import torch

from cardless import ptx
from generated_runs import EAGER, GENERATED, assert_follows_eager, train
from stepforge.engine.backends import compiler
from stepforge.engine.backends.generated import built, cuda
from stepforge.engine.ir.trace import trace
from stepforge.storage import rounding
from support import assert_same, make_params, quietly, run, set_grads, step_each
from variants import EVERYTHING, FORMATS, HEADLINES, TABLE, each_of

BF16, FP32 = HEADLINES[0], HEADLINES[0]._replace(dtype=torch.float32)
SAMPLE = [*HEADLINES, FP32, *(FORMATS if EVERYTHING else FORMATS[:2])]
SHAPE = (32, 160)  # large enough for 8-bit state
# Of 8-bit state. A kernel's amax passes over a NaN, and torch's does not, so only the weights are compared there.
SCALES = ("_high", "_span", "_unit")

_audited = {}  # apart from the shim's kernels


@pytest.fixture(autouse=True)
def _real_ptx(card, monkeypatch):
    card.run_ptx(monkeypatch)
    monkeypatch.setattr(compiler, "_audited", _audited)


@each_of([*SAMPLE, *(TABLE if EVERYTHING else ())])
def test_ptx_follows_eager_from_a_table_and_from_a_row(variant):
    params, optimizer = train(variant, **GENERATED)
    assert "NVRTC" in optimizer.compile_backends["cpu"].why
    assert_follows_eager(variant, params, train(variant)[0])
    assert_same(train(variant, take_step=step_each, misaligned=True, **GENERATED)[0], params)


def odd_values(kind, dtype):
    if kind == "NaN":  # as a card's arithmetic makes it, and its negative
        integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
        return torch.tensor([torch.iinfo(integer).max, -1], dtype=integer).view(dtype)
    size = torch.inf if kind == "Inf" else torch.finfo(dtype).smallest_normal / 4
    return torch.tensor([size, -size], dtype=dtype)


def after_odd_values(variant, kind, **settings):
    """One step, in which each tensor has odd values in one place: its weights, its gradient, or a part of its state.

    The gradient is otherwise zero there, so that nothing hides a subnormal value.
    """
    probe = make_params([SHAPE], variant.dtype)
    run(optimizer := variant.build(probe, **EAGER), probe, 1)
    state = [key for key, each in optimizer.state[probe[0]].items() if each.is_floating_point()]
    places = ["weight", "grad", *(key for key in state if not key.endswith("_span"))]  # a span is made of integers
    params = dict(zip(places, make_params([SHAPE] * len(places), variant.dtype), strict=True))
    optimizer = variant.build(params.values(), **settings)
    for step in range(2):
        set_grads(params.values(), step)
        for place, param in params.items():
            param.grad.view(-1)[:2] = 0
            if step:
                tensor = {"weight": param.data, "grad": param.grad, **optimizer.state[param]}[place].view(-1)
                tensor[:2] = odd_values(kind, tensor.dtype)[: len(tensor)]
        quietly(optimizer.step)
    assert bool(optimizer.compiled_graphs) == settings["compile"]
    return {
        (place, key): tensor.double().view(-1)
        for place, param in params.items()
        for key, tensor in {"weight": param.data, **optimizer.state[param]}.items()
        if (tensor.is_floating_point() or key == "step") and not key.endswith(SCALES)
    }


def disagreements(variant, kind):
    """Pairs of the place of the odd values, and a tensor that then differs from eager code's.

    NaN and Inf count as one, since a kernel multiplies an infinite weight by a decay of 0 that eager code leaves out.
    """
    found, expected = (after_odd_values(variant, kind, **settings) for settings in (GENERATED, EAGER))

    def agree(got, wanted):
        close = torch.isclose(got, wanted, rtol=0.02, atol=0) | ~wanted.isfinite()
        return torch.equal(got.isfinite(), wanted.isfinite()) and close[:2].all()

    return [key for key in expected if not agree(found[key], expected[key])]


@pytest.mark.parametrize("kind", ["NaN", "Inf", "subnormal"])
@each_of(SAMPLE)
def test_odd_values_in_weights_gradients_and_state(variant, kind):
    assert not disagreements(variant, kind)


def test_a_dither_that_carries_into_the_sign_of_a_nan_is_caught(monkeypatch, nothing_loaded):
    def careless(values, dither, dtype):
        return ((values.view(torch.int32) + dither) & -0x10000).view(torch.float32)

    monkeypatch.setattr(rounding, "round_stochastically", careless)
    monkeypatch.setattr(built, "trace", trace.__wrapped__)
    assert ("exp_avg", "weight") in disagreements(BF16, "NaN")


def test_flushing_subnormal_values_is_caught(card, monkeypatch, nothing_loaded):
    card.run_ptx(monkeypatch, "--ftz=true")
    assert ("weight", "weight") in disagreements(FP32, "subnormal")


def test_a_misaligned_vector_is_caught(report_of, monkeypatch):
    source = cuda.source
    monkeypatch.setattr(cuda, "source", lambda frame: source(frame).replace("(addresses) & 15", "(addresses) & 1"))
    assert "PTX: misaligned address" in report_of(lambda: train(FP32, misaligned=True, **GENERATED))


@pytest.mark.parametrize("statement", ["add.rz.f32 %f1, %f2, %f3;", "popc.b32 %r1, %r2;", "mov.u32 %r1, %tid.y;"])
def test_what_the_translator_does_not_know_is_refused(statement):
    with pytest.raises(ptx.UnknownPtxError):
        ptx.translated(f".visible .entry k(.param .align 8 .b8 row[8]) .maxntid 32 {{\n{statement}\n}}")
