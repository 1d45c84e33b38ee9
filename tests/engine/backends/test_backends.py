"""Which back end a compiled step takes, what it says of that, and how it falls back."""

import os
import sys
import threading

import pytest
import torch

from cases import build
from stepforge import AdamW_adv, CompileFallbackWarning
from stepforge.engine.backends import compiler, inductor
from stepforge.engine.backends.generated import c
from stepforge.engine.backends.inductor import explain
from support import assert_same, gap, make_params, run

NOT_ON_WINDOWS = sys.platform == "win32" and "not generated on Windows"  # whatever CC says


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setattr(compiler, "_audited", {})


@pytest.fixture
def traced_only(monkeypatch):
    """Dynamo makes the graphs, and Inductor's minutes are saved."""
    monkeypatch.setattr(inductor, "compile_graph", lambda graph, inputs: graph.forward)


@pytest.fixture
def no_c_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))


@pytest.mark.needs_c_compiler
def test_generated_kernels_come_first_and_that_is_said_once(caplog):
    params = make_params(dtype=(torch.float32, torch.bfloat16))
    optimizer = AdamW_adv(params, compiled_optimizer=True)
    assert optimizer.compile_backends == {}
    run(optimizer, params, 2)
    ((name, why),) = optimizer.compile_backends.values()
    assert (name, optimizer.compiled_graphs, optimizer.compile_failures) == ("generated", 2, {})
    assert caplog.messages == [f"Steps on cpu use generated kernels. {why}"]


@pytest.mark.slow
def test_without_a_c_compiler_torch_compile_takes_over(no_c_compiler, traced_only, caplog):
    params, eager = make_params(), make_params()
    optimizer = AdamW_adv(params, compiled_optimizer=True)
    assert gap(run(optimizer, params, 2), run(AdamW_adv(eager, compiled_optimizer=False), eager, 2)) < 1e-4
    assert (optimizer.compile_backends["cpu"].name, optimizer.compile_failures) == ("inductor", {})
    assert "use torch.compile" in caplog.text
    assert (NOT_ON_WINDOWS or "absent' cannot be run") in caplog.text


def test_a_picked_back_end_is_not_replaced_by_the_other(no_c_compiler, traced_only):
    params = make_params()
    optimizer = AdamW_adv(params, compiled_optimizer=True, compile_backend="generated")
    with pytest.warns(CompileFallbackWarning, match=NOT_ON_WINDOWS or "Install GCC"):
        run(optimizer, params, 1)
    assert (optimizer.compile_backends["cpu"].name, optimizer.compiled_graphs) == ("eager", 0)


@pytest.mark.needs_c_compiler
@pytest.mark.parametrize(
    ("right", "wrong", "told"),
    [
        ("{ return a / b; }", "{ return a / b / 2; }", "disagrees with the eager one about 'weight'"),
        ("{ return a & 1; }", "{ return a & 2; }", "disagrees with the eager one about 'step'"),
        ("{ return a + b; }", "{ return a + ; }", "The C compiler failed.*error"),
    ],
)
def test_a_faulty_generated_kernel_never_sees_a_weight(right, wrong, told, monkeypatch):
    source = c.source
    monkeypatch.setattr(c, "source", lambda frame: source(frame).replace(right, wrong))
    params, eager = make_params(), make_params()
    with pytest.warns(CompileFallbackWarning, match=told):
        run(AdamW_adv(params, compiled_optimizer=True, compile_backend="generated"), params, 2)
    assert_same(params, run(AdamW_adv(eager, compiled_optimizer=False), eager, 2))


@pytest.mark.slow
def test_more_configurations_than_dynamos_limit_from_other_threads_change_no_setting(traced_only):
    def settings():
        return torch._dynamo.config.get_config_copy(), torch._inductor.config.get_config_copy(), dict(os.environ)

    def work():
        for case in ("ADAMW_ADV", "ADOPT_ADV", "SIMPLIFIED_AdEMAMix", "PRODIGY_ADV", "LION_PRODIGY_ADV"):
            for dtype in (torch.float32, torch.bfloat16):
                params = make_params([(4, 4)], dtype)
                optimizer = build(case, params, compile=True, compile_backend="inductor")
                with torch.autocast("cpu"):
                    run(optimizer, params, 1)
                graphs.append(optimizer.compiled_graphs)

    import torch._inductor.config

    before, graphs = settings(), []
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert len(graphs) == 10 > torch._dynamo.config.cache_size_limit
    assert all(graphs)
    assert settings()[:2] == before[:2]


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


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ADAMW_ADV", "MUON_ADV"])
@pytest.mark.parametrize(
    ("backend", "told"),
    [(_raises, "omp.h.*vcvars64"), (_fails_after_writing, "pip install triton"), (_miscompiles, "disagrees")],
)
def test_the_failure_of_both_warns_once_and_gives_the_eager_result(case, backend, told, no_c_compiler, monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", backend)
    eager, fallen = (make_params(dtype=(torch.float32, torch.bfloat16)) for _ in range(2))
    optimizer = build(case, fallen, compile=True)
    with pytest.warns(CompileFallbackWarning, match=told) as caught:
        run(optimizer, fallen, 3)
    assert [each.category for each in caught].count(CompileFallbackWarning) == 1
    assert_same(fallen, run(build(case, eager, compile=False), eager, 3))
    assert list(optimizer.compile_failures) == ["cpu"]


@pytest.mark.parametrize(("version", "is_told"), [("2.6.0+cu124", True), ("2.7.1", False), ("2.13.0+cpu", False)])
def test_a_failure_of_torch_compile_on_an_older_torch_names_the_version_to_get(version, is_told, monkeypatch):
    params = make_params()
    optimizer = AdamW_adv(params, compiled_optimizer=True, compile_backend="inductor")
    monkeypatch.setattr(inductor, "build", _raises)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    with pytest.warns(CompileFallbackWarning) as caught:
        run(optimizer, params, 1)
    told = f"This is torch {version}, and torch.compile may need torch 2.7"
    assert (told in str(caught.pop(CompileFallbackWarning).message)) == is_told


def test_an_unknown_failure_still_names_its_cause():
    assert "ValueError: strange" in explain(ValueError("strange"))
