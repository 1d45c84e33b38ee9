"""Generated kernels work on bare addresses, and are kept on disk. Neither may ever cost a user a weight."""

import os
import platform
import subprocess
import sys

import pytest
import torch

from cases import build
from needs import eager_and_compiled
from stepforge import AdamW_adv, StateError, StepError
from stepforge.engine.backends import compiler
from stepforge.engine.backends.generated import cache
from stepforge.engine.backends.generated.c import CTarget
from stepforge.engine.backends.generated.frame import Frame, Sizes
from stepforge.engine.backends.generated.launch_table import LaunchTable
from stepforge.engine.backends.generated.target import Scratch
from stepforge.engine.ir.graph import Address, Domain, Graph, Store
from stepforge.engine.ir.schedule import schedule
from stepforge.engine.ir.symbol import Symbol
from stepforge.storage.specs import Extent, TensorSpec
from support import assert_same, flat, gap, make_params, run, seeded, set_grads, step_each

# Each vector width has loads and stores of its own.
COMPILERS = ["cc", "cc -mno-avx512f", "g++ -mno-avx"] if platform.machine() == "x86_64" else ["cc"]


def generated(function, *inputs):
    """`function`, traced and built, on flat tensors."""
    graph = Graph(1)
    parts = tuple(TensorSpec(f"in {place}", Extent.FULL, each.dtype) for place, each in enumerate(inputs))
    loads = [graph.node("load", part.dtype, domain=Domain.FULL, detail=Address(part.key)) for part in parts]
    value = function(*(Symbol(graph, [load]) for load in loads))
    result, out = TensorSpec("out", Extent.FULL, value.dtype), torch.empty(len(inputs[0]), dtype=value.dtype)
    target = CTarget()
    program = schedule([Store(Address("out"), value.values[0], None)], parts, (result,), torch.float32, 1)
    frame = Frame(program, target.tiling(None))
    table = LaunchTable(frame, [Sizes((1, len(out)), 0)], [0])
    for part, tensor in zip(frame.specs, (*inputs, out), strict=True):
        table.point_along(part.key, tensor)
    target.build(frame)(table, torch.zeros(1), Scratch())
    return out


def assert_exact(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.needs_c_compiler
@pytest.mark.parametrize("command", COMPILERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8, torch.uint8])
def test_every_narrow_value_converts_as_in_torch(dtype, command, monkeypatch):
    monkeypatch.setenv("CC", command)
    every = torch.arange(-(2**15), 2**15 + 3, dtype=torch.int32).to(torch.int16).view(dtype)
    assert_exact(generated(lambda values: values.float(), every), every.float())
    wide = every.float()
    if dtype.is_floating_point:  # ties, their neighbours, and values of any size
        ties = ((wide[1:].double() + wide[:-1].double()) / 2).float()
        anything = torch.randint(-(2**31), 2**31, (2**16,), generator=seeded(0)).int().view(torch.float32)
        edges = torch.tensor([65519.99, 65520.0, 3.4e38])
        wide = torch.cat([wide, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), anything, edges])
    assert_exact(generated(lambda values: values.to(dtype), wide), wide.to(dtype))


@pytest.mark.needs_c_compiler
def test_atan2_and_erfinv_are_as_exact_as_fp32():
    edges = torch.tensor([0.0, -0.0, 1.0, -1.0, 1e-30, 1e30, torch.inf, -torch.inf, torch.nan])
    sizes = 10 ** (6 * torch.rand(2, 50000, generator=seeded(1)) - 3) * torch.randn(2, 50000, generator=seeded(2))
    y, x = torch.cat([torch.cartesian_prod(edges, edges).T, sizes], 1)
    wanted = torch.atan2(y.double(), x.double()).float()
    torch.testing.assert_close(generated(torch.atan2, y, x), wanted, rtol=4e-7, atol=0, equal_nan=True)
    shares = torch.linspace(-1 + 2**-23, 1 - 2**-23, 10001)
    torch.testing.assert_close(generated(torch.erfinv, shares), shares.double().erfinv().float(), rtol=2e-7, atol=0)


@pytest.mark.needs_c_compiler
@pytest.mark.parametrize("command", COMPILERS[1:])
def test_narrower_vector_units_follow_eager(command, monkeypatch):
    monkeypatch.setenv("CC", command)
    monkeypatch.setattr(compiler, "_audited", {})
    fast, eager = (make_params([(70, 45), (3, 2100)], torch.bfloat16) for _ in range(2))
    run(build("ADAMW_ADV-factored", fast, compile=True), fast, 3)
    assert gap(fast, run(build("ADAMW_ADV-factored", eager, compile=False), eager, 3)) < 0.01


@pytest.mark.needs_c_compiler
@pytest.mark.parametrize("case", ["ADAMW_ADV", "ADAMW_ADV-factored", "ADAMW_ADV-int8", "PRODIGY_ADV"])
def test_misaligned_views_step_alike_and_their_neighbours_are_untouched(case):
    plain, memory, views, start = make_params([(37, 21), (5,), (2, 4099)]), torch.full((10000,), 7.0), [], 1
    for param in plain:
        views.append(torch.nn.Parameter(memory[start : start + param.numel()].view_as(param).copy_(param.detach())))
        start += param.numel() + 3
    assert_same(run(build(case, views, compile=True), views, 3), run(build(case, plain, compile=True), plain, 3))
    assert (memory == 7).sum() == len(memory) - len(flat(plain))


def _transposed(tensor):
    return tensor.detach().T.contiguous().T


EDITS = {
    "weights replaced": lambda p, state: setattr(p, "data", p.data.clone()),
    "weights transposed": lambda p, state: setattr(p, "data", _transposed(p)),
    "weights and gradient converted": lambda p, state: (
        setattr(p, "data", p.data.double()),
        setattr(p.grad, "data", p.grad.double()),
    ),
    "gradient converted": lambda p, state: setattr(p.grad, "data", p.grad.bfloat16()),
    "gradient transposed": lambda p, state: setattr(p, "grad", _transposed(p.grad)),
    "gradient negated by a flag": lambda p, state: setattr(p, "grad", torch._neg_view(p.grad)),
    "gradient expanded": lambda p, state: setattr(p, "grad", p.grad[:1].expand_as(p)),
    "gradient without memory": lambda p, state: setattr(p, "grad", torch._efficientzerotensor(p.shape)),
    "state replaced": lambda p, state: state.update(exp_avg=state["exp_avg"] * 2),
    "state converted": lambda p, state: state.update(exp_avg=state["exp_avg"].bfloat16(), step=7),
    "state transposed in place": lambda p, state: state["exp_avg"].t_(),
    "state cleared": lambda p, state: state.clear(),
}


@pytest.mark.needs_c_compiler
@pytest.mark.parametrize("take_step", [AdamW_adv.step, step_each])
@pytest.mark.parametrize("edit", EDITS)
def test_what_a_trainer_does_between_steps_is_noticed(edit, take_step):
    runs = []
    for compiled in (False, True):
        params = make_params([(24, 24)] * 3)
        optimizer = AdamW_adv(params, lr=0.01, compiled_optimizer=compiled)
        run(optimizer, params, 2, take_step=take_step)
        set_grads(params, 2)
        EDITS[edit](params[1], optimizer.state[params[1]])
        take_step(optimizer)
        runs.append(flat(params))
    torch.testing.assert_close(runs[1], runs[0], rtol=0, atol=1e-6)


@pytest.mark.needs_c_compiler
@pytest.mark.parametrize("take_step", [AdamW_adv.step, step_each])
@pytest.mark.parametrize(
    ("edit", "error", "told"),
    [
        (lambda p, state: state.update(exp_avg=state["exp_avg"][:2]), StateError, "has shape"),
        (lambda p, state: setattr(p.grad, "data", p.grad[:2]), StepError, "gradient of shape"),
        (lambda p, state: setattr(p, "grad", p.grad.to_sparse()), StepError, "sparse"),
        (lambda p, state: p.untyped_storage().resize_(0), StepError, "has been freed"),
        (lambda p, state: p.grad.untyped_storage().resize_(0), StepError, "has been freed"),
        (lambda p, state: state["exp_avg"].untyped_storage().resize_(0), StepError, "exp_avg"),
    ],
)
def test_a_tensor_that_has_shrunk_is_refused(edit, error, told, take_step):
    params = make_params([(24, 24)])
    optimizer = AdamW_adv(params, compiled_optimizer=True)
    run(optimizer, params, 1, take_step=take_step)
    set_grads(params, 1)
    edit(params[0], optimizer.state[params[0]])
    with pytest.raises(error, match=told):
        take_step(optimizer)


@eager_and_compiled
def test_a_run_that_steps_in_inference_mode_can_be_saved(compiled):
    params = make_params([(4, 4)])
    optimizer = AdamW_adv(params, compiled_optimizer=compiled)
    run(optimizer, params, 2, take_step=torch.inference_mode()(AdamW_adv.step))
    assert (optimizer.state_dict()["state"][0]["step"], optimizer.skipped_steps) == (2, {})


@pytest.mark.needs_c_compiler
def test_autograd_sees_that_the_weights_changed():
    params = make_params([(4, 4)])
    loss = params[0].square().sum()
    run(AdamW_adv(params, compiled_optimizer=True), params, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?", lambda data: bytes(len(data))]
)
def test_a_kernel_is_built_once_and_again_when_its_file_is_damaged(damage, monkeypatch, tmp_path):
    monkeypatch.setenv("STEPFORGE_CACHE_DIR", str(tmp_path))
    builds = iter([b"first", b"second"])
    assert [cache.cached("recipe", builds.__next__) for _ in range(2)] == [b"first"] * 2
    (path,) = cache.folder().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [cache.cached("recipe", builds.__next__) for _ in range(2)] == [b"second"] * 2


def test_a_cache_that_cannot_be_written_only_costs_time(monkeypatch, tmp_path):
    (tmp_path / "file").write_text("mine")
    monkeypatch.setenv("STEPFORGE_CACHE_DIR", str(tmp_path / "file"))
    assert cache.cached("recipe", lambda: b"built") == b"built"
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.needs_c_compiler
@pytest.mark.slow
def test_processes_that_start_together_share_one_cache(tmp_path):
    script = """if True:
        import sys, torch, stepforge
        p = torch.nn.Parameter(torch.ones(40)); p.grad = torch.ones(40)
        optimizer = stepforge.AdamW_adv([p], lr=0.5, compiled_optimizer=True)
        print(flush=True); sys.stdin.readline()
        optimizer.step()
        print(optimizer.compile_backends["cpu"].name, round(p[0].item(), 3))
    """
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    environment = {**os.environ, "STEPFORGE_CACHE_DIR": str(tmp_path)}
    processes = [subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [process.communicate()[0] for process in processes] == ["generated 0.5\n"] * 2
    assert len(list((tmp_path / "kernels").iterdir())) == 1
