"""Defaults that the classes and the registry share."""

from typing import Any

EXECUTION_DEFAULTS: dict[str, Any] = {
    "noise_seed": 0,
    "on_nonfinite": "skip",
    "offload_state": False,
    "offload_budget_mb": 256.0,
    "fused_back_pass": False,
}
