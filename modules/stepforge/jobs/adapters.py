"""The tensors that each kind of adapter adds to a layer."""

from stepforge.jobs.layers import Layer, Shape


def lora_shapes(layer: Layer, rank: int) -> dict[str, Shape]:
    outputs, inputs, *kernel = layer.shape
    return {"lora_A.weight": (rank, inputs, *kernel), "lora_B.weight": (outputs, rank, *(1 for _ in kernel))}
