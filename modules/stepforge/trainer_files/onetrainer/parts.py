"""The model parts of a OneTrainer config, where files of each age keep their keys, and the rate that each part gets."""

import math
from typing import Any

from stepforge.errors import ConfigError
from stepforge.options import Option
from stepforge.trainer_files.common.rates import Rate, Rates, count_from
from stepforge.trainer_files.common.tables import Layer, Tables, one_table, table_at

_DEFAULT_RATE = 3e-6
# The number of text encoders, by the start of the model's type. Other models have one.
_TEXT_ENCODERS = {"STABLE_DIFFUSION_3": 3, "STABLE_DIFFUSION_XL": 2, "FLUX_DEV": 2, "FLUX_FILL": 2}
_TEXT_ENCODERS |= {"HUNYUAN_VIDEO": 2, "HI_DREAM": 4}
_BATCH, _ACCUMULATION = "batch_size", "gradient_accumulation_steps"
_SCALERS = {"NONE": (), "BATCH": (_BATCH,), "GRADIENT_ACCUMULATION": (_ACCUMULATION,), "BOTH": (_BATCH, _ACCUMULATION)}
# The former names of keys, and the version of the file from which OneTrainer no longer reads them.
_FORMER = {
    "layer_filter": ("lora_layers", 8),
    "layer_filter_preset": ("lora_layer_preset", 8),
    "layer_filter_regex": ("lora_layers_regex", 8),
    "async_offloading": ("enable_async_offloading", 11),
    "embedding.token_count": ("token_count", 2),
}


def is_older(data: dict[str, Any], version: int) -> bool:
    """Whether the file says that it is from before this version. OneTrainer's own presets do not say."""
    return isinstance(own := data.get("__version"), int) and own < version


def key_in(data: dict[str, Any], key: str) -> str:
    """What this file calls one of today's keys, such as unet.train."""
    part, _, name = key.rpartition(".")
    former, until = _FORMER.get(key, ("", 0))
    if former in data and ("__version" not in data or is_older(data, until)):
        return former
    if name == "offload_fraction" and shares_offloading(data):
        return "layer_offload_fraction"
    flat = f"train_{part}" if name == "train" else f"{part}_{name}"
    return flat if part and part not in data and (flat in data or f"train_{part}" in data) else key


def place_of(data: dict[str, Any], key: str) -> tuple[Tables, str]:
    """The table that holds one of today's keys in this file, and the key's name there."""
    part, dot, name = key_in(data, key).rpartition(".")
    table = table_at(data, part) if part else data
    return Tables([Layer(table, f"{part}{dot}{{}}", takes_texts_for_on=True)], table), name


def shares_offloading(data: dict[str, Any]) -> bool:
    """Older files have one share for all parts, which acts only if gradient_checkpointing is CPU_OFFLOADED."""
    return is_older(data, 11) or ("__version" not in data and "gradient_checkpointing" in data)


def offloaded_share(data: dict[str, Any], part: str) -> float:
    if shares_offloading(data) and data.get("gradient_checkpointing") != "CPU_OFFLOADED":
        return 0
    table, name = place_of(data, f"{part}.offload_fraction")
    return max(0.0, float(Option("", "").check(table.get(name) or 0, table.where(name))))


def dtype_in(data: dict[str, Any], key: str) -> Any:
    """In older files, a dtype of NONE means the top-level one."""
    table, name = place_of(data, key)
    inherits = table.get(name) == "NONE" and ("__version" not in data or is_older(data, 10))
    return data.get("weight_dtype", "NONE") if inherits else table.get(name)


def rates_in(data: dict[str, Any]) -> Rates:
    top, method = one_table(data), str(data.get("training_method")).upper()
    embedding = top.rate("embedding_learning_rate")
    parts: list[Rate | None] = [embedding] if method == "EMBEDDING" else []
    if method not in ("EMBEDDING", "FINE_TUNE_VAE"):
        parts = [rate_of(data, part) for part in parts_of(data) if is_trained(data, part)]
        parts += [embedding] if data.get("additional_embeddings") else []
    own, *others = parts or [None]
    return Rates(
        top.rate_or("learning_rate", _DEFAULT_RATE),
        own,
        [rate for rate in others if rate],
        shares_base=None in others,
        scale=_scale(data),
        scaled_by="learning_rate_scaler",
    )


def offloads_layers(data: dict[str, Any]) -> bool:
    return any(offloaded_share(data, part) for part in parts_of(data) if is_trained(data, part))


def averages_16_bits(data: dict[str, Any]) -> bool:
    """Whether OneTrainer's EMA is on, and follows weights that may be narrower than fp32."""
    return str(data.get("ema") or "OFF").upper() != "OFF" and trains_16_bits(data)


def trains_16_bits(data: dict[str, Any]) -> bool:
    """Whether a trained part is narrower than fp32."""
    method, keys = str(data.get("training_method")).upper(), []
    if method == "LORA":
        keys.append("lora_weight_dtype")
    elif method != "EMBEDDING":
        trained = ["vae"] if method == "FINE_TUNE_VAE" else [part for part in parts_of(data) if is_trained(data, part)]
        keys += [f"{part}.weight_dtype" for part in trained]
    if method == "EMBEDDING" or data.get("additional_embeddings"):
        keys.append("embedding_weight_dtype")
    return any(dtype_in(data, key) not in (None, "NONE", "FLOAT_32", "TFLOAT_32") for key in keys)


def parts_of(data: dict[str, Any]) -> list[str]:
    """The parts that this model has, the main one first. A file also holds those of every other model."""
    model = str(data.get("model_type") or "STABLE_DIFFUSION_15").upper()
    if model.startswith(("WUERSTCHEN", "STABLE_CASCADE")):
        main = "prior"
    elif model.startswith("STABLE_DIFFUSION") and not model.startswith("STABLE_DIFFUSION_3"):
        main = "unet"
    else:
        is_old = is_older(data, 9) or ("__version" not in data and data.keys() & {"prior", "train_prior"})
        main = "prior" if is_old and "transformer" not in data else "transformer"
    count = next((count for start, count in _TEXT_ENCODERS.items() if model.startswith(start)), 1)
    return [main, "text_encoder", *(f"text_encoder_{number}" for number in range(2, count + 1))]


def is_trained(data: dict[str, Any], part: str) -> bool:
    table, name = place_of(data, f"{part}.train")
    return name not in table.home or table.is_on(name)


def rate_of(data: dict[str, Any], part: str) -> Rate | None:
    table, name = place_of(data, f"{part}.learning_rate")
    return table.rate(name)


def _scale(data: dict[str, Any]) -> float:
    """The factor of `learning_rate_scaler` on one GPU. The file does not say how many GPUs there are."""
    scaler = str(data.get("learning_rate_scaler") or "NONE").upper().removeprefix("GLOBAL_")
    if scaler not in _SCALERS:
        raise ConfigError(f"learning_rate_scaler must be one of {', '.join(_SCALERS)}, not {scaler!r}.")
    return math.sqrt(math.prod(float(count_from(key, data.get(key))) for key in _SCALERS[scaler]))
