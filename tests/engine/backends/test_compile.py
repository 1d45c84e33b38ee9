"""The compiled step gives the eager result, and gives it bit for bit however it is driven."""

import pytest
import torch

from cases import CASES, REPEATS, build, tolerance
from stepforge import AdaMuon_adv, AdamW_adv, Muon_adv, SkippedStepWarning
from stepforge.engine.backends import compiler, inductor
from support import SHAPES, assert_same, clones, flat, gap, make_params, run, seeded, set_grads, step_each, through_file
from variants import EVERYTHING

ODD_SHAPES = [(), (1,), (1, 1), (2, 2), (101,), (1, 64), (64, 1), (2, 53), (4, 1, 1, 1), (5, 3, 2), (520, 520)]
ODD_SHAPES += [(3 + n, 70 - 3 * n) for n in range(20)] + [(2 + n, 3, 3, 3) for n in range(3)] + [(16, 16)] * 5


DISTINCT = [case for case in CASES if EVERYTHING or case not in REPEATS]
# Inductor takes about twenty seconds a graph, so by default most cases stop after tracing.
THROUGH_INDUCTOR = ("ADAMW_ADV-factored", "PRODIGY_ADV-kourkoutas")
TRACED = ("ADAMW_ADV-int8", "ADOPT_ADV", "ADAMUON_ADV", "ADAFACTOR", "PRODIGY_ADV-int8", "LION_ADV-kappa")


def train(optimizer, params, start, stop, take_step=lambda optimizer: optimizer.step()):
    for step in range(start, stop):
        set_grads(params, step)
        if step == 1:
            params[1].grad[0, 0] = params[6].grad[3] = torch.nan
            with pytest.warns(SkippedStepWarning):
                take_step(optimizer)
        else:
            take_step(optimizer)
    return params


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *(pytest.param("generated", case, marks=pytest.mark.needs_c_compiler) for case in CASES),
        *(
            pytest.param("inductor", case, marks=[pytest.mark.slow, pytest.mark.needs_cpp_compiler])
            for case in (CASES if EVERYTHING else THROUGH_INDUCTOR)
        ),
        *(pytest.param("inductor", case, marks=pytest.mark.slow) for case in (() if EVERYTHING else TRACED)),
    ],
)
def test_compiled_follows_eager_skips_a_bad_gradient_and_resumes(backend, case, monkeypatch):
    if backend == "inductor" and case.endswith("-factored") and torch.__version__ < "2.7":
        pytest.skip("the Inductor of torch 2.6 cannot build the packing of signs for a CPU")
    if backend == "inductor" and case not in THROUGH_INDUCTOR and not EVERYTHING:
        monkeypatch.setattr(compiler, "_audited", {})
        monkeypatch.setattr(inductor, "compile_graph", lambda graph, inputs: graph.forward)
    shapes = (*SHAPES, (300, 40))
    eager, fast = make_params(shapes), make_params(shapes)
    optimizer = build(case, fast, compile=True, compile_backend=backend)
    train(optimizer, fast, 0, 4)
    later = clones(fast)
    resumed = build(case, later, compile=True, compile_backend=backend)
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert gap(train(optimizer, fast, 4, 8), train(build(case, eager, compile=False), eager, 0, 8)) < tolerance(case)
    assert_same(train(resumed, later, 4, 8), fast)
    assert list(optimizer.skipped_steps.values()) == [1, 1]
    assert optimizer.compiled_graphs > 0
    assert optimizer.compile_backends["cpu"].name == backend


@pytest.mark.needs_c_compiler
@pytest.mark.parametrize("case", [case for case in DISTINCT if tolerance(case) < 0.03 and "SOAP" not in case])
def test_a_result_is_the_same_on_any_number_of_threads_and_from_hooks(case):
    """Matrix products are left out, since those are the library's."""
    shapes, threads, runs = (*SHAPES, (70, 2100), (5000,), (333, 47)), torch.get_num_threads(), []
    try:
        for count, take_step in (
            (1, lambda optimizer: optimizer.step()),
            (3, lambda each: each.step()),
            (2, step_each),
        ):
            torch.set_num_threads(count)
            params = make_params(shapes)
            optimizer = build(case, params, compile=True)
            runs.append((train(optimizer, params, 0, 3, take_step), optimizer.state_dict()))
    finally:
        torch.set_num_threads(threads)
    assert_same(runs[1], runs[0])
    assert_same(runs[2], runs[0])


@pytest.mark.needs_c_compiler
@pytest.mark.parametrize(
    ("case", "dtype", "settings"),
    [
        *((case, torch.bfloat16, {}) for case in ("ADAMW_ADV", "ADAMW_ADV-factored", "PRODIGY_ADV", "MUON_ADV")),
        ("ADAMW_ADV", torch.bfloat16, dict(master_weights="24bit")),
        ("ADAMW_ADV", torch.bfloat16, dict(stochastic_rounding=False, centered_wd=0.5, centered_wd_mode="float8")),
        ("ADAMW_ADV-int8", torch.float16, {}),
        ("ADAMW_ADV", torch.float16, {}),
        ("ADOPT_ADV-clipped", torch.float64, {}),
        ("ADAMW_ADV-factored", torch.float64, {}),
    ],
)
def test_compiled_rounds_as_eager_does_on_any_shape(case, dtype, settings):
    eager, fast = (make_params(ODD_SHAPES, dtype) for _ in range(2))
    run(build(case, eager, compile=False, **settings), eager, 3)
    assert gap(run(build(case, fast, compile=True, **settings), fast, 3), eager) < 0.03
    if "MUON" not in case:
        assert torch.isclose(flat(fast), flat(eager), rtol=1e-6, atol=1e-9).double().mean() > 0.99


@pytest.mark.needs_c_compiler
@pytest.mark.parametrize(
    ("case", "settings", "most"),
    [
        ("ADAMW_ADV-kourkoutas", {}, 4),
        ("ADOPT_ADV-clipped", {}, 4),
        ("LION_PRODIGY_ADV", dict(cautious_mask=True), 4),
        ("LION_ADV-factored", {}, 12),
        ("ADAMUON_ADV", dict(nnmf_factor=True, normuon_variant=False, muon_adam_config=dict(nnmf_factor=True)), 12),
    ],
)
def test_kernel_count_is_bounded_whatever_the_shapes_dtypes_and_schedules(case, settings, most):
    params = make_params(ODD_SHAPES * 2, (torch.bfloat16, torch.float32, torch.bfloat16))
    optimizer = build(case, [{"params": params[:30]}, {"params": params[30:]}], compile=True, **settings)
    run(optimizer, params, 1)
    graphs = optimizer.compiled_graphs
    for step in range(1, 5):
        for number, group in enumerate(optimizer.param_groups):
            group.update(
                lr=group["lr"] * 0.9, weight_decay=0.01 * step * number, betas=(0.9 - step / 20, 0.99 - step / 100)
            )
        run(optimizer, params, 1, start=step, take_step=step_each if step == 3 else type(optimizer).step)
    assert 0 < graphs == optimizer.compiled_graphs <= most


@pytest.mark.needs_c_compiler
def test_adamw_takes_three_sweeps_whatever_the_shapes_and_groups():
    eager, fast = make_params(ODD_SHAPES), make_params(ODD_SHAPES)
    optimizers = [
        AdamW_adv(
            [{"params": [p], "lr": 1e-3 * (1 + n % 7)} for n, p in enumerate(params)], compiled_optimizer=compiled
        )
        for params, compiled in ((eager, False), (fast, True))
    ]
    assert gap(run(optimizers[1], fast, 2), run(optimizers[0], eager, 2)) < 1e-4
    assert optimizers[1].compiled_launches == 2 * 3


@pytest.mark.needs_c_compiler
@pytest.mark.slow
def test_a_step_inside_the_trainers_own_compiled_function():
    ours, plain = make_params(), make_params()
    optimizer = AdamW_adv(ours, compiled_optimizer=True)
    compiled_step = torch.compile(lambda optimizer: optimizer.step(), backend="eager")
    assert (
        gap(run(optimizer, ours, 3, take_step=compiled_step), run(AdamW_adv(plain, compiled_optimizer=False), plain, 3))
        < 1e-4
    )


def _hard_gradients():
    noise = torch.randn(96, 96, generator=seeded(1))
    return {
        "tall": torch.randn(640, 16, generator=seeded(2)),
        "wide": torch.randn(16, 640, generator=seeded(3)),
        "conv": torch.randn(32, 16, 3, 3, generator=seeded(4)),
        "square": noise,
        "rank one": torch.outer(noise[0, :24], noise[1]),
        "rank three": noise[:, :3] @ noise[:3, :32],
        "constant": torch.ones(16, 256),
        "zero": torch.zeros(16, 64),
        "tiny": noise * 1e-30,
        "huge": noise * 1e15,
    }.items()


@pytest.mark.needs_c_compiler
@pytest.mark.parametrize("cls", [Muon_adv, AdaMuon_adv])
@pytest.mark.parametrize(
    "ns", [{}, dict(ns_steps=12), dict(accelerated_ns=True), dict(accelerated_ns=True, cns_a_bound=1e-4, ns_steps=10)]
)
@pytest.mark.parametrize(
    ("name", "grad"), list(_hard_gradients()), ids=lambda value: value if isinstance(value, str) else ""
)
def test_compiled_muon_is_bounded_and_equals_eager(cls, ns, name, grad):
    updates = []
    for compiled in (False, True):
        param = torch.nn.Parameter(torch.zeros_like(grad))
        param.grad = grad
        plain = dict(betas=(0.95, 0.0), eps=1e3) if cls is AdaMuon_adv else {}  # only divides by 1000
        cls([param], lr=1.0, rms_rescaling=False, compiled_optimizer=compiled, **ns, **plain).step()
        matrix = param.detach().flatten(1) * plain.get("eps", 1)
        updates.append(matrix / max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5)
    size = torch.linalg.matrix_norm(updates[1], 2)
    assert size < (2.1 if "accelerated_ns" in ns else 1.35)
    assert size == 0 if name == "zero" else size > 0.5 or name == "tiny"
    assert (updates[1] - updates[0]).norm() <= 0.03 * updates[0].norm()
