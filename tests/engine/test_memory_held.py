"""What a step allocates, and what an optimizer holds on to."""

import gc
import pickle
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cases import CASES, REPEATS, build, every_entry, pair_for, tolerance
from needs import eager_and_compiled
from stepforge import AdamW, AdamW_adv
from stepforge.core.sharding import Sharding
from stepforge.engine import plans
from stepforge.engine.backends import compiler, inductor
from support import gap, make_params, run, set_grads, step_each

# A matrix product needs its whole matrix.
WITHOUT_PRODUCTS = [case for case in CASES if case not in REPEATS and tolerance(case) < 0.03 and "SOAP" not in case]


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = {each.untyped_storage().data_ptr() for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        storages = [each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)]
        self.made += [each for each in storages if each.data_ptr() not in given and each.nbytes() > 2**12]
        return result


@pytest.mark.parametrize(
    ("case", "backend"),
    [
        *((case, None) for case in WITHOUT_PRODUCTS),
        *(pytest.param(case, "generated", marks=pytest.mark.needs_c_compiler) for case in WITHOUT_PRODUCTS),
        *(pytest.param(case, "inductor", marks=pytest.mark.slow) for case in ("ADAMW_ADV", "ADAFACTOR")),
    ],
)
def test_temporaries_are_small_beside_the_tensor_and_the_result_is_the_whole_tensors(case, backend, monkeypatch):
    settings = dict(compile=True, compile_backend=backend) if backend else dict(compile=False)
    if backend == "inductor":
        monkeypatch.setattr(compiler, "_audited", {})
        monkeypatch.setattr(inductor, "compile_graph", lambda graph, inputs: graph.forward)
    whole, params, warming = (make_params([(250, 512)]) for _ in range(3))
    run(build(case, whole, compile=False), whole, 2)
    run(build(case, warming, **settings), warming, 1)
    monkeypatch.setattr(plans, "_CPU_BATCH", 2**13)
    monkeypatch.setattr("stepforge.engine.state._PIECE", 2**13)
    optimizer = build(case, params, **settings)
    set_grads(params, 0)
    with Allocations() as seen:
        optimizer.step()
    state = {each.data_ptr() for each in optimizer.state[params[0]].values()}
    assert max((each.nbytes() for each in seen.made if each.data_ptr() not in state), default=0) < params[0].nbytes / 5
    assert gap(run(optimizer, params, 1, start=1), whole) < tolerance(case)


@pytest.mark.parametrize("case", ["ADAFACTOR-scaled", "CAME", "PRODIGY_ADV-factored", "SIGNSGD_ADV-geometric"])
def test_tiles_follow_the_whole_tensor_on_any_shape(case, monkeypatch):
    shapes = [(3, 1000), (1000, 3), (2310,), (70, 6, 3, 3), (67, 45)]
    whole, tiled = make_params(shapes), make_params(shapes)
    run(build(case, whole, compile=False), whole, 2)
    monkeypatch.setattr(plans, "_CPU_BATCH", 900)
    assert gap(run(build(case, tiled, compile=False), tiled, 2), whole) < tolerance(case)


@every_entry
@eager_and_compiled
def test_deleting_an_optimizer_frees_its_state_at_once(case, compiled):
    params = make_params([*pair_for(case), (24, 16), (24, 16)])
    run(build(case, params, compile=compiled), params, 1)  # what torch imports on first use holds the caller's frames
    gc.disable()
    try:
        optimizer = build(case, params, compile=compiled)
        run(optimizer, params, 1)
        run(optimizer, params, 1, take_step=step_each)
        held = [weakref.ref(each) for each in optimizer.state[params[0]].values()]
        del optimizer
        assert {each() for each in held} == {None}
    finally:
        gc.enable()


@eager_and_compiled
def test_a_pickle_holds_each_value_once(compiled):
    params = make_params([(16, 320)] * 20)
    optimizer = AdamW_adv(params, compiled_optimizer=compiled)
    run(optimizer, params, 1)
    assert len(pickle.dumps(optimizer.state_dict())) < 2.2 * sum(param.nbytes for param in params)


@eager_and_compiled
@pytest.mark.parametrize(
    "spans", [[(0, 8), (4, 12)], [(0, 40000), (5, 9), (39990, 40020), (50000, 50008)], [(3, 9)] * 2]
)
def test_views_that_overlap_step_one_after_another_as_in_torch(spans, compiled):
    memories = []
    for cls, settings in ((torch.optim.AdamW, {}), (AdamW, dict(compiled_optimizer=compiled))):
        memories.append(torch.ones(50008))
        params = [torch.nn.Parameter(memories[-1][start:stop]) for start, stop in spans]
        groups = [{"params": params[:1]}, {"params": params[1:], "weight_decay": 0.5}]
        run(cls(groups, lr=0.1, weight_decay=0.0, **settings), params, 2)
    torch.testing.assert_close(*memories, rtol=0, atol=1e-5)


def test_each_parameter_is_listed_once_however_many_groups_there_are(monkeypatch):
    member, listed = Sharding.member, []
    monkeypatch.setattr(Sharding, "member", lambda *arguments: listed.append(arguments[2]) or member(*arguments))
    AdamW_adv([{"params": [param]} for param in make_params([(2,)] * 50)])
    assert listed == list(range(50))
