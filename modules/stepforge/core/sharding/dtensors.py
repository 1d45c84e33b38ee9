"""Converts between DTensors and whole tensors."""

from typing import Any

from torch import Tensor

from stepforge.engine.shards import HOST, carrier


def is_dtensor(value: Any) -> bool:
    return hasattr(value, "device_mesh") and hasattr(value, "to_local")  # importing the class takes a second


def local_part(tensor: Any) -> Tensor:
    """This rank's rows of a DTensor, or all of a plain tensor, detached."""
    local: Tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()
    return local


def gathered(values: Any) -> Tensor:
    """The whole of a DTensor, on its shard's device.

    It goes through torch.distributed's CPU back end if there is one, because gloo cannot gather CUDA DTensors.
    """
    whole: Tensor = values.to(carrier(values.device_mesh.get_group(0), HOST, values.device)).full_tensor()
    return whole.to(values.device)


def own_part(whole: Tensor, mesh: Any, placements: Any) -> Tensor:
    """Shard a tensor that every rank already has whole. In torch 2.6, `distribute_tensor` always sends rank 0's."""
    from torch.distributed.tensor import DTensor, Replicate

    return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, placements)
