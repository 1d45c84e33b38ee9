"""The CUDA source stays inside its tensors, and does what eager code does."""

import mmap
from unittest.mock import patch

import pytest
import torch

from generated_runs import GENERATED, assert_follows_eager, train
from stepforge.engine.backends.generated.built import MOST_ELEMENTS
from stepforge.engine.backends.generated.frame import Sizes
from stepforge.engine.backends.generated.launch_table import LaunchTable
from stepforge.engine.backends.generated.target import Scratch
from stepforge.engine.in_place import InPlaceBatch
from support import assert_same, make_params, run, step_each
from variants import EVERYTHING, FORMATS, HEADLINES, TABLE, Variant, each_of

# With the headlines and the formats, these have each kind of sweep.
SAMPLE = [Variant(case) for case in ("ADAMW_ADV-kourkoutas", "PRODIGY_ADV-int8", "MUON_ADV", "SIGNSGD_ADV-geometric")]


@each_of([*HEADLINES, *FORMATS, *(TABLE if EVERYTHING else SAMPLE)])
def test_kernels_follow_eager_whatever_the_alignment_and_the_order_of_warps(variant, card):
    params, optimizer = train(variant, **GENERATED)
    assert_follows_eager(variant, params, train(variant)[0])
    # A race between warps would show here. Alone in its table, each tensor also has red zones round its scratch.
    with card.switched_on("backwards"):
        hooked, other = train(variant, take_step=step_each, misaligned=True, **GENERATED)
    assert_same(hooked, params)
    assert_same(other.state_dict()["state"], optimizer.state_dict()["state"])


@each_of(HEADLINES if EVERYTHING else [HEADLINES[0], HEADLINES[2]])
def test_a_large_tensor(variant):
    """It has more tiles than a warp joins in one round."""
    shapes = [(3,), (515, 521)]
    params, _ = train(variant, shapes, steps=2, **GENERATED)
    assert_follows_eager(variant, params, train(variant, shapes, steps=2)[0])


def _step_by_hand(variant, matrices):
    """One step of ones, on tensors that the planner would leave out or that would not fit in memory.

    Returns the weights, as mappings whose pages exist only once they are touched.
    """
    params = make_params([(64, 64)], variant.dtype)
    with patch.object(InPlaceBatch, "run", autospec=True, side_effect=InPlaceBatch.run) as spy:
        run(variant.build(params, **GENERATED), params, 1)
    batch, numbers, *_ = spy.call_args.args
    kernel, sizes = batch.kernel, [Sizes(matrix, 0) for matrix in matrices]
    table, tensors = LaunchTable(kernel.frame, sizes, [0] * len(sizes)), {}
    for part in kernel.frame.specs:
        tensors[part.key] = [_untouched(each.of(part), part.dtype) for each in sizes]
        table.point(part.key, [each.data_ptr() for each in tensors[part.key]])
    for grad, total in zip(tensors["grad"], tensors["whole_grad_sq"], strict=True):
        grad[-100:], total[:] = 1, 100
    kernel.launch(table, numbers.vector, Scratch())
    return tensors["weight"]


def _untouched(count, dtype):
    if not count:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize), dtype=dtype)


@pytest.mark.parametrize("matrices", [[(1, 0)], [(1, 0), (1, 5), (1, 0), (1, 0), (1, 9), (1, 0)]])
def test_tensors_without_tiles_are_passed_over(matrices):
    """Their addresses are null, and a grid without blocks is an error."""
    assert all((weight < 0).all() for weight in _step_by_hand(HEADLINES[0], matrices))


@pytest.mark.parametrize(
    ("variant", "matrix"), [(HEADLINES[0], (1, MOST_ELEMENTS)), (HEADLINES[2], (2**15, MOST_ELEMENTS // 2**15))]
)
def test_the_end_of_the_largest_tensor_is_reached_without_overflow(variant, matrix, card, monkeypatch):
    synchronize = card.synchronize

    def run_the_last_blocks():
        with card.switched_on("last_block_only"):
            synchronize()

    _step_by_hand(variant, [(1, 1)])  # the audit needs every block
    monkeypatch.setattr(card, "synchronize", run_the_last_blocks)
    (weight,) = _step_by_hand(variant, [matrix])
    assert weight[-1] != 0
    assert weight[0] == 0
