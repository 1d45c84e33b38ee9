"""Where a collective call is made, for each form in which a trainer may name torch.distributed's back ends."""

import pytest
import torch
import torch.distributed as dist

from cases import build
from stepforge import ConfigError
from stepforge.engine.shards import HOST, carrier
from stepforge.lab.bench.sharded import sharding
from support import assert_same, make_params, run

CARD = torch.device("cuda", 1)


@pytest.mark.parametrize(
    ("back_end", "for_host", "for_card", "for_either"),
    [
        ("nccl", "cuda", "cuda:1", "cuda:1"),
        ("cuda:nccl", "cuda", "cuda:1", "cuda:1"),
        ("gloo", "cpu", "cuda:1", "cpu"),
        ("cpu:gloo", "cpu", "cpu", "cpu"),
        ("cpu:gloo,cuda:nccl", "cpu", "cuda:1", "cpu"),
        ("cuda:nccl,cpu:gloo", "cpu", "cuda:1", "cpu"),
    ],
)
def test_a_tensor_travels_from_a_device_that_the_group_serves(back_end, for_host, for_card, for_either, monkeypatch):
    monkeypatch.setattr(dist, "get_backend_config", lambda _: str(dist.BackendConfig(back_end)))
    found = [str(carrier(None, *choices)) for choices in ([HOST], [CARD], [HOST, CARD])]
    assert found == [for_host, for_card, for_either]


def test_a_build_without_torch_distributed(monkeypatch):
    def trained(**settings):
        params = make_params()
        optimizer = build("PRODIGY_ADV", params, **settings)
        return run(optimizer, params, 2, take_step=lambda each: each.try_step()), optimizer.state_dict()["state"]

    expected = trained()
    for name in ("is_initialized", "is_gloo_available", "get_backend_config", "all_reduce", "ReduceOp"):
        monkeypatch.delattr(dist, name)
    monkeypatch.setattr(dist, "is_available", lambda: False)
    assert_same(trained(fsdp_in_use=True), expected)
    with pytest.raises(ConfigError, match=r"needs torch\.distributed"):
        sharding([], HOST, 1)
