"""The fused back pass under real DDP. The checks are in replica_worker.py."""

import pytest

import replica_worker
from ranks import assert_checks_pass, needs_ranks

pytestmark = needs_ranks


@pytest.mark.parametrize("world", [2, 3])
def test_hooks_take_the_steps_that_step_takes(world, tmp_path):
    assert_checks_pass(replica_worker, world, tmp_path)
