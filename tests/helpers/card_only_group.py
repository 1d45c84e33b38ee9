"""A process group that serves one device and no other, as NCCL does. Its values travel over gloo."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from simulated import simdev


class CardOnlyGroup(dist.ProcessGroup):
    def __init__(self, store, rank, world, timeout):
        super().__init__(rank, world)
        self.gloo = dist.ProcessGroupGloo(store, rank, world, timeout)

    def getBackendName(self):
        return "card"

    def _set_group_name(self, name):
        self.known_as = name

    @property
    def group_name(self):
        return self.known_as

    def allreduce(self, tensors, options):
        return _done(self.gloo.allreduce(_on_host(*tensors), options))

    def allgather(self, arrived, sent, options):
        return _done(self.gloo.allgather([_on_host(*arrived[0])], _on_host(*sent), options))

    def broadcast(self, tensors, options):
        return _done(self.gloo.broadcast(_on_host(*tensors), options))

    def all_to_all_single(self, arrived, values, *rest):
        return _done(self.gloo.alltoall_base(*_on_host(arrived, values), *rest))

    def all_gather_single_coalesced(self, wholes, parts, options):
        return _done(self.gloo._allgather_base(*_on_host(*wholes, *parts), options))

    alltoall_base, allgather_into_tensor_coalesced = all_to_all_single, all_gather_single_coalesced


def _on_host(*tensors):
    if any(tensor.is_cpu for tensor in tensors):
        raise RuntimeError("No backend type associated with device type cpu")
    return [simdev._host(tensor) for tensor in tensors]


def _done(work):
    work.wait()
    future = torch.futures.Future()
    future.set_result(None)
    return _create_work_from_future(future)


def install():
    """Gives the group, over all ranks. The simulated device stays for the life of the process."""
    device = simdev.install("sim")
    dist.Backend.register_backend("card", CardOnlyGroup, devices=[device.type])
    return dist.new_group(backend="card")
