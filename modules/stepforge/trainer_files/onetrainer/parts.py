"""The model parts that a OneTrainer config trains, and the rate that each of them gets."""

import math
from typing import Any

from stepforge.errors import ConfigError
from stepforge.trainer_files.common.rates import Rate, Rates, count_from
from stepforge.trainer_files.common.tables import one_table, table_at

_DEFAULT_RATE = 3e-6
# The number of text encoders, by the start of the model's type. Other models have one.
_TEXT_ENCODERS = {"STABLE_DIFFUSION_3": 3, "STABLE_DIFFUSION_XL": 2, "FLUX_DEV": 2, "FLUX_FILL": 2}
_TEXT_ENCODERS |= {"HUNYUAN_VIDEO": 2, "HI_DREAM": 4}
_BATCH, _ACCUMULATION = "batch_size", "gradient_accumulation_steps"
_SCALERS = {"NONE": (), "BATCH": (_BATCH,), "GRADIENT_ACCUMULATION": (_ACCUMULATION,), "BOTH": (_BATCH, _ACCUMULATION)}


def rates_in(data: dict[str, Any]) -> Rates:
    top, method = one_table(data), str(data.get("training_method")).upper()
    embedding = top.rate("embedding_learning_rate")
    parts: list[Rate | None] = [embedding] if method == "EMBEDDING" else []
    if method not in ("EMBEDDING", "FINE_TUNE_VAE"):
        parts = [_rate_of(data, part) for part in _parts(data) if _is_trained(data, part)]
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
    """Whether layer offloading is on. Older files have one share for all parts, which needs CPU_OFFLOADED."""
    shares = [table_at(data, part).get("offload_fraction") for part in _parts(data) if _is_trained(data, part)]
    shares += [data.get("layer_offload_fraction")] if data.get("gradient_checkpointing") == "CPU_OFFLOADED" else []
    return any(isinstance(share, int | float) and share > 0 for share in shares)


def averages_16_bits(data: dict[str, Any]) -> bool:
    """Whether OneTrainer's EMA is on, and follows weights that may be narrower than fp32."""
    return str(data.get("ema") or "OFF").upper() != "OFF" and trains_16_bits(data)


def trains_16_bits(data: dict[str, Any]) -> bool:
    """Whether a trained part is narrower than fp32. In older files, a dtype of NONE means the top-level one."""
    method, dtypes = str(data.get("training_method")).upper(), []
    if method == "LORA":
        dtypes.append(data.get("lora_weight_dtype"))
    elif method != "EMBEDDING":
        trained = ["vae"] if method == "FINE_TUNE_VAE" else [part for part in _parts(data) if _is_trained(data, part)]
        dtypes += [table_at(data, part).get("weight_dtype") for part in trained]
    if method == "EMBEDDING" or data.get("additional_embeddings"):
        dtypes.append(data.get("embedding_weight_dtype"))
    return any((data.get("weight_dtype") if each == "NONE" else each) not in (None, "FLOAT_32") for each in dtypes)


def _parts(data: dict[str, Any]) -> list[str]:
    """The parts that this model has, the main one first. A file also holds those of every other model."""
    model = str(data.get("model_type") or "STABLE_DIFFUSION_15").upper()
    if model.startswith(("WUERSTCHEN", "STABLE_CASCADE")):
        main = "prior"
    elif model.startswith("STABLE_DIFFUSION") and not model.startswith("STABLE_DIFFUSION_3"):
        main = "unet"
    else:
        main = "transformer" if "transformer" in data else "prior"  # its name in older files
    count = next((count for start, count in _TEXT_ENCODERS.items() if model.startswith(start)), 1)
    return [main, "text_encoder", *(f"text_encoder_{number}" for number in range(2, count + 1))]


def _is_trained(data: dict[str, Any], part: str) -> bool:
    table, key = (table_at(data, part), "train") if part in data else (data, f"train_{part}")
    return key not in table or one_table(table).is_on(key)


def _rate_of(data: dict[str, Any], part: str) -> Rate | None:
    if part in data:
        return one_table(table_at(data, part), f"{part}.{{}}").rate("learning_rate")
    return one_table(data).rate(f"{part}_learning_rate")


def _scale(data: dict[str, Any]) -> float:
    """The factor of `learning_rate_scaler` on one GPU. The file does not say how many GPUs there are."""
    scaler = str(data.get("learning_rate_scaler") or "NONE").upper().removeprefix("GLOBAL_")
    if scaler not in _SCALERS:
        raise ConfigError(f"learning_rate_scaler must be one of {', '.join(_SCALERS)}, not {scaler!r}.")
    return math.sqrt(math.prod(float(count_from(key, data.get(key))) for key in _SCALERS[scaler]))
