"""The compiled step: its results, its graph count, and its fallback."""

import os
import subprocess
import sys
import threading

import pytest
import torch
from torch._dynamo.utils import counters

from cases import CASES, REPEATS, build, tolerance
from stepforge import AdaMuon_adv, AdamW_adv, CompileFallbackWarning, Muon_adv, SkippedStepWarning
from stepforge.engine import compiler, inductor
from stepforge.engine.compiler import explain
from support import SHAPES, assert_same, clones, flat, gap, make_params, run, seeded, set_grads, step_each, through_file

ODD_SHAPES = [(), (1,), (1, 1), (2, 2), (101,), (1, 64), (64, 1), (2, 53), (4, 1, 1, 1), (5, 3, 2), (520, 520)]
ODD_SHAPES += [(3 + n, 70 - 3 * n) for n in range(20)] + [(2 + n, 3, 3, 3) for n in range(3)] + [(16, 16)] * 5


@pytest.fixture
def fresh_compiler(monkeypatch):
    monkeypatch.setattr(compiler, "_tracers", {})
    counters.clear()


@pytest.fixture
def traced_only(fresh_compiler, monkeypatch):
    """Dynamo makes the graphs, and Inductor's minutes are saved."""
    monkeypatch.setattr(inductor, "compile_graph", lambda graph, inputs: graph.forward)


# Inductor takes about ten seconds a graph, so by default the other cases stop after tracing.
THROUGH_INDUCTOR = {
    *("ADAMW_ADV", "ADAMW_ADV-factored", "ADAMW_ADV-int8", "PRODIGY_ADV-kourkoutas"),
    *("LION_ADV-kappa", "MUON_ADV", "ADAMUON_ADV", "ADAFACTOR"),
}
EVERYTHING = bool(os.environ.get("STEPFORGE_TEST_INDUCTOR"))


@pytest.mark.parametrize("case", [case for case in CASES if EVERYTHING or case not in REPEATS])
def test_compiled_follows_eager_skips_a_bad_gradient_and_resumes(case, request):
    if case not in THROUGH_INDUCTOR and not EVERYTHING:
        request.getfixturevalue("traced_only")

    def train(optimizer, params, start, stop):
        for step in range(start, stop):
            set_grads(params, step)
            if step == 1:
                params[1].grad[0, 0] = params[6].grad[3] = torch.nan
                with pytest.warns(SkippedStepWarning):
                    optimizer.step()
            else:
                optimizer.step()
        return params

    shapes = (*SHAPES, (300, 40))
    eager, fast = make_params(shapes), make_params(shapes)
    optimizer = build(case, fast, compile=True)
    train(optimizer, fast, 0, 4)
    later = clones(fast)
    resumed = build(case, later, compile=True)
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert gap(train(optimizer, fast, 4, 8), train(build(case, eager), eager, 0, 8)) < tolerance(case)
    assert_same(train(resumed, later, 4, 8), fast)
    assert optimizer.compiled_graphs > 0


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        *((case, torch.bfloat16) for case in ("ADAMW_ADV", "ADAMW_ADV-factored", "PRODIGY_ADV", "MUON_ADV")),
        ("ADAMW_ADV", torch.float16),
        ("ADAMW_ADV", torch.float64),
    ],
)
def test_compiled_rounds_as_eager_does_on_any_shape(case, dtype, request):
    if (case in ("ADAMW_ADV-factored", "MUON_ADV") or dtype == torch.float64) and not EVERYTHING:
        request.getfixturevalue("traced_only")
    eager, fast, hooked = (make_params(ODD_SHAPES, dtype) for _ in range(3))
    run(build(case, eager), eager, 3)
    assert gap(run(build(case, fast, compile=True), fast, 3), eager) < 0.03
    assert gap(run(build(case, hooked, compile=True), hooked, 3, take_step=step_each), eager) < 0.03
    if "MUON" not in case:
        assert torch.isclose(flat(fast), flat(eager), rtol=1e-9, atol=0).double().mean() > 0.99


@pytest.mark.parametrize(
    ("case", "settings", "most"),
    [
        ("ADAMW_ADV-kourkoutas", {}, 4),
        ("ADOPT_ADV-clipped", {}, 4),
        ("LION_PRODIGY_ADV", dict(prodigy_steps=2, cautious_mask=True), 4),
        ("LION_ADV-factored", {}, 12),
        ("ADAMUON_ADV", dict(nnmf_factor=True, normuon_variant=False, muon_adam_config=dict(nnmf_factor=True)), 12),
    ],
)
def test_graph_count_is_bounded_whatever_the_shapes_dtypes_and_schedules(case, settings, most, traced_only):
    params = make_params(ODD_SHAPES * 2, (torch.bfloat16, torch.float32, torch.bfloat16))
    optimizer = build(case, [{"params": params[:30]}, {"params": params[30:]}], compile=True, **settings)
    run(optimizer, params, 1)
    graphs = counters["stats"]["unique_graphs"]
    for step in range(1, 5):
        for number, group in enumerate(optimizer.param_groups):
            group.update(
                lr=group["lr"] * 0.9, weight_decay=0.01 * step * number, betas=(0.9 - step / 20, 0.99 - step / 100)
            )
        run(optimizer, params, 1, start=step, take_step=step_each if step == 3 else type(optimizer).step)
    assert 0 < graphs == counters["stats"]["unique_graphs"] == optimizer.compiled_graphs <= most


def test_more_configurations_than_dynamos_limit_from_other_threads_change_no_setting(traced_only):
    def settings():
        return torch._dynamo.config.get_config_copy(), torch._inductor.config.get_config_copy(), dict(os.environ)

    def work():
        for case in [case for case in CASES if "-" not in case][:5]:
            for dtype in (torch.float32, torch.bfloat16):
                params = make_params([(4, 4)], dtype)
                optimizer = build(case, params, compile=True, **({} if "MUON" not in case else dict(ns_steps=1)))
                with torch.autocast("cpu"):
                    run(optimizer, params, 1)
                graphs.append(optimizer.compiled_graphs)

    import torch._inductor.config

    before, graphs = settings(), []
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert len(graphs) == 10 > torch._dynamo.config.recompile_limit
    assert all(graphs)
    assert settings()[:2] == before[:2]


def test_inductor_is_left_as_it_was(fresh_compiler):
    from torch._inductor import config
    from torch._inductor.codegen.cpp import CppVecOverrides

    before = config.get_config_copy(), vars(CppVecOverrides)["to_dtype_bitcast"], torch.get_rng_state().tolist()
    params = make_params(dtype=torch.bfloat16)
    run(AdamW_adv(params, compiled_optimizer=True), params, 1)
    assert (
        config.get_config_copy(),
        vars(CppVecOverrides)["to_dtype_bitcast"],
        torch.get_rng_state().tolist(),
    ) == before


def test_a_graph_made_on_one_thread_still_shares_out_a_single_tensor(fresh_compiler):
    from torch._inductor.utils import run_and_get_code

    params, threads = make_params(), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        _, (code,) = run_and_get_code(run, AdamW_adv(params, compiled_optimizer=True), params, 1)
    finally:
        torch.set_num_threads(threads)
    assert code.rpartition("#pragma omp for")[2].startswith(" collapse(2)")


def test_a_step_inside_the_hosts_own_compiled_function():
    ours, plain = make_params(), make_params()
    optimizer = AdamW_adv(ours, compiled_optimizer=True)
    compiled_step = torch.compile(lambda optimizer: optimizer.step(), backend="eager")
    assert gap(run(optimizer, ours, 3, take_step=compiled_step), run(AdamW_adv(plain), plain, 3)) < 1e-4


def _raises(graph, inputs):
    raise RuntimeError("fatal error C1083: Cannot open include file: 'omp.h': No such file or directory")


def _fails_after_writing(graph, inputs):
    def call(*arguments):
        graph.forward(*arguments)
        raise RuntimeError("Triton Error [CUDA]: invalid device context")

    return call


def _miscompiles(graph, inputs):
    def call(*arguments):
        graph.forward(*arguments)
        return graph.forward(*arguments)

    return call


@pytest.mark.parametrize("case", ["ADAMW_ADV", "MUON_ADV"])
@pytest.mark.parametrize(
    ("backend", "told"),
    [(_raises, "omp.h.*vcvars64"), (_fails_after_writing, "pip install triton"), (_miscompiles, "disagrees")],
)
def test_a_failure_warns_once_and_gives_the_eager_result(case, backend, told, fresh_compiler, monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", backend)
    eager, fallen = (make_params(dtype=(torch.float32, torch.bfloat16)) for _ in range(2))
    optimizer = build(case, fallen, compile=True)
    with pytest.warns(CompileFallbackWarning, match=told) as caught:
        run(optimizer, fallen, 3)
    assert [each.category for each in caught].count(CompileFallbackWarning) == 1
    assert_same(fallen, run(build(case, eager), eager, 3))
    assert list(optimizer.compile_failures) == ["cpu"]


def test_doctor_on_a_machine_without_a_compiler(tmp_path):
    environment = {**os.environ, "CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "stepforge", "doctor"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "falls back to eager" in done.stdout
    assert "Install a C++ compiler" in done.stdout
    assert "Traceback" not in done.stderr


def test_an_unknown_failure_still_names_its_cause():
    assert "ValueError: strange" in explain(ValueError("strange"))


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
