"""In a stage, Python's operators mean what they do in torch on every back end, or are refused with a cure."""

import math
import re

import pytest
import torch

from operator_rules import AVERAGE, BETA, SLOTS, Evaluating, FourthRootSgd, class_of, evaluated
from stepforge import CompileFallbackWarning
from stepforge.engine import plans
from stepforge.engine.ir.graph import Domain, Graph, UntraceableError
from stepforge.engine.ir.symbol import Symbol
from stepforge.stages.rule import assemble
from stepforge.stages.stage import Stage
from support import assert_same, make_params, run, set_grads

VALUES = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 0.3, -1.7, 1e-20, math.inf, -math.inf, math.nan]


@pytest.fixture(
    params=[
        "eager",
        "interpreter",
        pytest.param("generated", marks=pytest.mark.needs_c_compiler),
        pytest.param("inductor", marks=[pytest.mark.needs_cpp_compiler, pytest.mark.slow]),
    ]
)
def back_end(request, monkeypatch):
    """The settings that select it. A fallback from a compiled one is a warning, and so fails the test."""
    if request.param == "interpreter":  # which eager code takes for a large tensor that it cannot cut into pieces
        monkeypatch.setattr(plans, "_CPU_BATCH", 8)
        monkeypatch.setattr("stepforge.engine.executor.piece_size", lambda batch, rehearsal: None)
    is_compiled = request.param in ("generated", "inductor")
    return dict(compiled_optimizer=is_compiled, compile_backend=request.param if is_compiled else "auto")


def test_every_expression_gives_what_torch_gives(back_end):
    x = torch.tensor(VALUES, dtype=torch.float64)
    param = torch.nn.Parameter(x.clone())
    param.grad = torch.ones_like(param)
    optimizer = Evaluating([param], **back_end)
    for step in range(5):
        optimizer.step()
        for text, slot in SLOTS.items():
            wanted = evaluated(text, x, torch.tensor([step], dtype=torch.int32), torch.tensor(BETA, dtype=x.dtype))
            found, told = optimizer.state[param][slot.name].view(-1), f"{text} in step {step}: {{}}".format
            torch.testing.assert_close(found, wanted.double(), rtol=1e-14, atol=0, equal_nan=True, msg=told)


def test_an_algorithm_written_with_powers_follows_torch(back_end):
    ours, (theirs,) = make_params([(24, 16)], torch.float64), make_params([(24, 16)], torch.float64)
    optimizer, average = FourthRootSgd(ours, **back_end), 0
    run(optimizer, ours, 5)
    for step in range(5):
        set_grads([theirs], step)
        average = BETA * average + (1 - BETA) * theirs.grad**4
        theirs.data -= 0.05 * theirs.grad / (average / (1 - BETA ** (step + 1))) ** 0.25
    torch.testing.assert_close((ours[0], optimizer.state[ours[0]][AVERAGE.name]), (theirs, average), rtol=1e-12, atol=0)


def symbols():
    graph = Graph(1)
    kinds = (torch.float32, Domain.FULL), (torch.int32, Domain.SCALAR), (torch.float32, Domain.SCALAR)
    return [Symbol(graph, [graph.node("load", dtype, domain=domain)]) for dtype, domain in kinds]


@pytest.mark.parametrize("sign", ["+", "-", "*", "/", "**", "//", "%", "&", "|", "^", "<<", ">>"])
def test_an_augmented_assignment_writes_to_the_tensor(sign):
    x, t, _ = symbols()
    target = x if sign == "/" else t
    wanted = evaluated(f"x {sign} 3", target, None, None).values
    exec(f"alias {sign}= 3", {"alias": target})
    assert target.values == wanted


@pytest.mark.parametrize(
    ("text", "named", "cure"),
    [
        ("x // 2", "`//`", "(a / b).floor()"),
        ("7 // t", "`//`", "(a / b).floor()"),
        ("t // 0", "`//`", "(a / b).floor()"),
        ("t % 0.5", "`%`", "a - b * (a / b).floor()"),
        ("7 % t", "`%`", "a - b * (a / b).floor()"),
        ("t ** -1", "integers to the power -1", "-1.0"),
        ("x @ x", "`@`", "multiplies_matrices"),
        ("max(x, 1)", "branches", "torch.where"),
        ("float(beta)", "Python number", "methods"),
        ("int(t)", "Python number", "methods"),
        ("x.tanh()", "'tanh'", "Build it from"),
        ("torch.tanh(x)", "'tanh'", "Build it from"),
    ],
)
def test_what_cannot_be_traced_is_named_with_its_cure(text, named, cure):
    with pytest.raises(UntraceableError, match=f"{re.escape(named)}.* Cure: .*{re.escape(cure)}.*runs_eagerly"):
        evaluated(text, *symbols())


class Wrap(Stage):
    def apply(self, step):
        step.update = step.update % 0.25


class WrapEagerly(Wrap):
    runs_eagerly = True


@pytest.mark.needs_c_compiler
def test_such_a_stage_runs_eagerly_and_the_cure_ends_the_warning():
    def trained(stage):
        params, cls = make_params(), class_of(lambda settings, shape: assemble(settings, stage))
        return run(cls(params, compiled_optimizer=True, compile_backend="generated"), params, 2)

    with pytest.warns(CompileFallbackWarning, match=r"failed\. Cause: `%` needs .* on the stage\.$"):
        fallen = trained(Wrap())
    assert_same(fallen, trained(WrapEagerly()))
