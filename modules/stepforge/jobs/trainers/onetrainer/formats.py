"""The tensors of OneTrainer's quantised layers and of its adapters."""

import math
from collections.abc import Callable, Mapping
from functools import partial

from stepforge.jobs.adapters import dora_shapes, loha_shapes, lokr_shapes, lora_shapes
from stepforge.jobs.job import Adapter, Cast
from stepforge.jobs.layers import BITS, Layer, Pick, Shape
from stepforge.jobs.trainers.onetrainer.settings import PLAIN, Settings

_Shapes = Callable[[Layer], Mapping[str, Shape]]


def _with_one_scale(shape: Shape) -> int:
    return math.prod(shape) + 4


def _nf4(shape: Shape) -> int:
    """A byte scales 64 weights, and an fp32 number 256 such bytes. Each layer has two code books and an offset."""
    scales = math.ceil(math.prod(shape) / 64)
    return math.ceil(math.prod(shape) / 2) + scales + 4 * (math.ceil(scales / 256) + 16 + 256 + 1)


QUANTISERS = {
    "FLOAT_8": ("fp8", _with_one_scale),
    "FLOAT_W8A8": ("fp8", _with_one_scale),
    "INT_W8A8": ("int8", _with_one_scale),
    "INT_8": ("int8", _with_one_scale),
    "NFLOAT_4": ("nf4", _nf4),
}
GGUF = ("GGUF", "GGUF_A8_FLOAT", "GGUF_A8_INT")
COMPRESSED = ("FLOAT_W8A8_COMPRESSED", "INT_W8A8_COMPRESSED")
DTYPES = (*PLAIN, *QUANTISERS, *GGUF, *COMPRESSED, "NONE")


def svd_dtype(settings: Settings) -> str | None:
    return PLAIN.get(settings.word("quantization.svd_dtype", "NONE", ("NONE", *PLAIN)))


def quantiser(dtype: str, picks: Pick, settings: Settings | None) -> Cast:
    """With `settings`, a layer also has the two thin matrices of SVDQuant, if that is on."""
    name, nbytes = QUANTISERS[dtype]
    if settings and (thin := svd_dtype(settings)):
        rank = settings.count("quantization.svd_rank", 16)
        return Cast(name, picks, lambda shape: nbytes(shape) + min(rank, *shape) * sum(shape) * BITS[thin] // 8)
    return Cast(name, picks, nbytes)


def adapter_of(settings: Settings, picks: Pick, targets_key: str = "") -> Adapter:
    kind = settings.word("peft_type", "LORA", ("LORA", "LOHA", "LOKR", "OFT_2"))
    dtype = settings.plain_dtype("lora_weight_dtype")
    if kind == "OFT_2":
        size, shares = settings.count("oft_block_size", 32), settings.is_on("oft_block_share")
        return Adapter("OFT", dtype, picks, partial(_oft_shapes, size=size, shares=shares), targets_key=targets_key)
    rank = settings.count("lokr_dim" if kind == "LOKR" else "lora_rank", 16)
    shapes: _Shapes
    if kind == "LOKR":
        method, shapes = "LoKr", _lokr(settings, rank)
        if settings.is_on("lokr_weight_decompose"):
            shapes = _with_dora(shapes, settings.is_on("lokr_dora_on_output", True))
    else:
        method, factors = ("LoHa", loha_shapes) if kind == "LOHA" else ("LoRA", lora_shapes)
        shapes = lambda layer: factors(_ungrouped(layer), rank)  # noqa: E731
        if kind == "LORA" and settings.is_on("lora_decompose"):
            method, shapes = "DoRA", _with_dora(shapes, settings.is_on("lora_decompose_output_axis"))
    return Adapter(method, dtype, picks, shapes, rank, settings.number("lora_alpha", 1), "lora_alpha", targets_key)


def _ungrouped(layer: Layer) -> Layer:
    """On a depthwise convolution, the first factor reads all channels and the second writes one."""
    is_depthwise = layer.kind == "conv" and layer.shape[1] == 1
    return layer._replace(shape=(1, layer.shape[0], *layer.shape[2:])) if is_depthwise else layer


def _with_dora(shapes: _Shapes, on_output: bool) -> _Shapes:
    return lambda layer: {**shapes(layer), **dora_shapes(layer, on_output)}


def _lokr(settings: Settings, rank: int) -> _Shapes:
    """Unlike in LyCORIS, lokr_full_matrix keeps only the second matrix whole."""
    factor = settings.count("lokr_decompose_factor", -1, least=-1)
    tucker, both, whole = (settings.is_on(f"lokr_{key}") for key in ("use_tucker", "decompose_both", "full_matrix"))

    def shapes(layer: Layer) -> dict[str, Shape]:
        first = lokr_shapes(layer, rank, factor, decompose_both=both)
        second = lokr_shapes(layer, rank, factor, tucker=tucker, full_matrix=whole)
        return {n: first[n] for n in first if "1" in n} | {n: second[n] for n in second if "2" in n}

    return shapes


def _oft_shapes(layer: Layer, size: int, shares: bool) -> dict[str, Shape]:
    """One triangle of each block that rotates the inputs. The size is the nearest one that divides them."""
    inputs = math.prod(layer.shape[1:])
    divisors = (each for each in range(1, min(inputs, 2 * size) + 1) if inputs % each == 0)
    size = min(divisors, key=lambda each: abs(each - size))
    return {"oft_R.weight": (1 if shares else inputs // size, size * (size - 1) // 2)}
