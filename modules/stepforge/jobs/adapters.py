"""The tensors that each kind of adapter adds to a layer. All but the LoRA's have LyCORIS's shapes and names."""

import math
from collections.abc import Mapping
from typing import Any

from stepforge.errors import ConfigError
from stepforge.jobs.layers import Layer, Shape

LYCORIS_METHODS = {"lora": "LoRA", "locon": "LoRA", "loha": "LoHa", "lokr": "LoKr", "diag-oft": "OFT"}


def lora_shapes(layer: Layer, rank: int, tucker: bool = False) -> dict[str, Shape]:
    """`tucker` moves a convolution's kernel into a small core between the two factors."""
    outputs, inputs, *kernel = layer.shape
    point = (1,) * len(kernel)
    up = {"lora_B.weight": (outputs, rank, *point)}
    if tucker and not layer.is_pointwise:
        return {"lora_A.weight": (rank, inputs, *point), "lora_mid.weight": (rank, rank, *kernel), **up}
    return {"lora_A.weight": (rank, inputs, *kernel), **up}


def dora_shapes(layer: Layer, on_output: bool = True) -> dict[str, Shape]:
    """The magnitudes that DoRA adds to another adapter."""
    kept = 0 if on_output else 1
    return {"dora_scale": tuple(size if axis == kept else 1 for axis, size in enumerate(layer.shape))}


def loha_shapes(layer: Layer, rank: int, tucker: bool = False) -> dict[str, Shape]:
    return {**_factors("hada_{}1", layer.shape, rank, tucker), **_factors("hada_{}2", layer.shape, rank, tucker)}


def lokr_shapes(
    layer: Layer,
    rank: int,
    factor: int = -1,
    *,
    tucker: bool = False,
    decompose_both: bool = False,
    full_matrix: bool = False,
    unbalanced: bool = False,
) -> dict[str, Shape]:
    """A Kronecker product of two matrices. Each stays whole unless the rank is small enough to pay off."""
    outputs, inputs, *kernel = layer.shape
    rows, columns = factorised(outputs, factor)[:: -1 if unbalanced else 1], factorised(inputs, factor)

    def matrix(name: str, shape: Shape, may_split: bool) -> dict[str, Shape]:
        splits = may_split and not full_matrix and 2 * rank < max(shape[:2])
        return _factors(name, shape, rank, tucker) if splits else {name.format("w"): shape}

    small, large = (rows[0], columns[0]), (rows[1], columns[1], *kernel)
    return {**matrix("lokr_{}1", small, decompose_both), **matrix("lokr_{}2", large, True)}


def oft_shapes(layer: Layer, block_size: int) -> dict[str, Shape]:
    """Square blocks that rotate the outputs."""
    size, count = factorised(layer.shape[0], block_size)
    return {"oft_blocks": (count, size, size)}


def factorised(size: int, factor: int = -1) -> tuple[int, int]:
    """Two whole numbers whose product is `size`, the smaller first. It is as near to `factor` as it can be."""
    if factor > 0 and size % factor == 0:
        small = min(factor, size // factor)
    else:
        most = math.isqrt(size) if factor < 0 else min(factor, math.isqrt(size))
        small = next((each for each in range(most, 1, -1) if size % each == 0), 1)
    return small, size // small


def lycoris_shapes(layer: Layer, algo: str, rank: int, options: Mapping[str, Any]) -> dict[str, Shape]:
    """What LyCORIS adds for one of `LYCORIS_METHODS`. `options` are the arguments of its `create_network`."""

    def is_on(*keys: str) -> bool:
        return any(str(options.get(key, False)).lower() != "false" for key in keys)

    tucker = is_on("use_tucker", "use_cp", "use_conv_cp")
    if algo == "diag-oft":
        return oft_shapes(layer, rank) | ({"rescale": dora_shapes(layer)["dora_scale"]} if is_on("rescaled") else {})
    if algo == "lokr":
        try:
            factor = int(options.get("factor", -1))
        except (TypeError, ValueError):
            raise ConfigError(f"LyCORIS's factor must be a whole number, not {options['factor']!r}.") from None
        both = bool(options.get("decompose_both"))  # LyCORIS takes even the text False for on here
        whole, unbalanced = is_on("full_matrix"), is_on("unbalanced_factorization")
        shapes = lokr_shapes(
            layer, rank, factor, tucker=tucker, decompose_both=both, full_matrix=whole, unbalanced=unbalanced
        )
    else:
        shapes = (loha_shapes if algo == "loha" else lora_shapes)(layer, rank, tucker)
    if is_on("dora_wd"):
        shapes |= dora_shapes(layer, "wd_on_output" not in options or is_on("wd_on_output"))
    return shapes | ({"scalar": ()} if is_on("use_scalar") else {})


def _factors(name: str, shape: Shape, rank: int, tucker: bool) -> dict[str, Shape]:
    """A low-rank product for a matrix or a kernel of this shape."""
    rows, columns, *kernel = shape
    first, second = f"{name.format('w')}_a", f"{name.format('w')}_b"
    if tucker and math.prod(kernel) > 1:
        return {name.format("t"): (rank, rank, *kernel), first: (rank, rows), second: (rank, columns)}
    return {first: (rows, rank), second: (rank, columns * math.prod(kernel))}
