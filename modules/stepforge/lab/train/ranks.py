"""The processes that torchrun starts. On its own, a process is the only rank."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map

from stepforge.core.sharding import gathered, is_dtensor, own_part
from stepforge.errors import ConfigError
from stepforge.notices import logger, warn
from stepforge.utils.devices import choose_device
from stepforge.utils.ranks import by_leader

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    world: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def shard(self, unet: Any) -> None:
        if self.world == 1:
            return
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.device.type, (self.world,))
        for module in filter(None, (*unet.down_blocks, unet.mid_block, *unet.up_blocks, unet)):
            fully_shard(module, mesh=mesh)

    def reshard(self, unet: Any) -> None:
        """After a forward pass with no backward one, FSDP leaves the outermost module's weights gathered."""
        if self.world > 1:
            unet.reshard()

    def mean(self, value: float) -> float:
        if self.world == 1:
            return value
        total = torch.tensor(value, dtype=torch.float64, device=self.device)
        dist.all_reduce(total)
        return total.item() / self.world

    def on_leader(self, work: Callable[[], Result]) -> Result:
        """Every rank gets the result, or the error."""
        return work() if self.world == 1 else by_leader(work, self.rank)

    def whole(self, content: Any) -> Any:
        """With each sharded tensor joined, in the leader's host memory. Every rank must call it."""

        def join(value: Any) -> Any:
            if not is_dtensor(value):
                return value
            joined = gathered(value)
            return joined.cpu() if self.leads else None

        return content if self.world == 1 else tree_map(join, content)


def copy_into(weight: Any, whole: Tensor) -> None:
    weight.copy_(own_part(whole, weight.device_mesh, weight.placements) if is_dtensor(weight) else whole)


@contextmanager
def join_ranks(device_name: str) -> Iterator[Ranks]:
    device, world = choose_device(device_name), int(os.environ.get("WORLD_SIZE", 1))
    if world == 1:
        yield Ranks(device)
        return
    if device.type == "cpu" and torch.__version__ < "2.7":  # its FSDP2 fails in the first forward pass
        raise ConfigError(f"Training on several CPU processes needs torch 2.7, and this is torch {torch.__version__}.")
    if device.type == "cuda":
        if ":" in device_name:
            warn(f"Under torchrun each rank takes the card of its number, and not {device_name}.")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    # torch is built without NCCL on Windows. Gloo also takes CUDA tensors.
    dist.init_process_group("nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")
    logger.disabled = dist.get_rank() > 0
    try:
        yield Ranks(device, dist.get_rank(), world)
    finally:
        logger.disabled = False
        dist.destroy_process_group()
