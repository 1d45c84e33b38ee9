"""The classes that stand for other libraries', against those libraries."""

import pytest

from library_classes import CASES, PLUS, SHAPES, every_case, library, ours
from support import gap, make_params, run


@every_case
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_forty_steps_follow_the_library(case, compiled):
    theirs, own = make_params(SHAPES), make_params(SHAPES)
    reference, optimizer = library(case, theirs), ours(case, own, compiled_optimizer=compiled)
    run(reference, theirs, 40), run(optimizer, own, 40)
    assert gap(own, theirs) < CASES[case][2]
    assert not optimizer.compile_failures
    if hasattr(reference, "eval"):
        reference.eval(), optimizer.eval()
        assert gap(own, theirs) < CASES[case][2]
    if CASES[case][0] == PLUS:
        for mine, other in zip(optimizer.param_groups, reference.param_groups, strict=True):
            assert other["d"] > 3 * other["d0"]
            for key in ("d", "effective_lr", "k"):
                assert mine[key] == pytest.approx(other[key], rel=1e-2), key
