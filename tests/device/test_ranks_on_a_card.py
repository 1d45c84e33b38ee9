"""The checks are in card_worker.py."""

import pytest
import torch

import card_worker
from ranks import assert_checks_pass, needs_ranks

pytestmark = [*needs_ranks, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card")]


@pytest.mark.parametrize("world", [1, 2], ids=["nccl", "gloo"])
def test_shards_and_replicas_give_the_result_of_one_process(world, tmp_path):
    assert_checks_pass(card_worker, world, tmp_path)
