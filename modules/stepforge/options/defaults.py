"""Defaults that the classes and the registry share."""

from typing import Any

from stepforge.options.best import BEST_DEFAULTS

# The options that the core adds to any rule.
ADDITION_DEFAULTS: dict[str, Any] = {
    "clip_grad_norm": 0.0,
    "loraplus_ratio": 1.0,
    "kahan_sum": False,
    "ema_decay": 0.0,
    "ema_warmup": False,
    "ema_offload": False,
}

DIAGNOSTICS_DEFAULTS: dict[str, Any] = {"diagnostics": False, "diagnostics_every": 50, "diagnostics_dir": None}

# Every class on our core takes these by keyword.
EXECUTION_DEFAULTS: dict[str, Any] = {
    "master_weights": False,
    "noise_seed": 0,
    "on_nonfinite": "skip",
    "offload_state": False,
    "offload_budget_mb": 256.0,
    "fused_back_pass": False,
    "compile_backend": "auto",
    **ADDITION_DEFAULTS,
    **DIAGNOSTICS_DEFAULTS,
}

# `create_optimizer` splits the parameters between Muon and AdamW by these, so Muon's entries have them, not its class.
ROUTING_DEFAULTS: dict[str, Any] = {
    "MuonWithAuxAdam": True,
    "muon_hidden_layers": None,
    "muon_adam_regex": False,
    "muon_adam_lr": None,
    "muon_te1_adam_lr": None,
    "muon_te2_adam_lr": None,
}

# `create_optimizer` and the trainer act on these, so every entry has them.
UNIVERSAL_DEFAULTS: dict[str, Any] = {
    "no_schedule": False,
    "wd_ban_list": (),
    "trac": False,
    "trac_num_coefs": 128,
    "orthograd": False,
    "lookahead": False,
    "lookahead_k": 5,
    "lookahead_alpha": 0.5,
    **BEST_DEFAULTS,
}

# Defaults that were off before 0.2. A saved run keeps its own value of these, unless the user chooses one.
NEW_DEFAULTS = ("stochastic_rounding", "warmup_only")

# These settings only give state its first value, so changing one has no effect on a resumed run.
FIRST_VALUES = ("d0", "initial_accumulator", "initial_accumulator_value")

# Features that any optimizer can go without. A config may switch one off even if its entry does not have it.
ABILITIES = (
    "compile",
    "fused_back_pass",
    "offload_state",
    "stochastic_rounding",
    "master_weights",
    "kahan_sum",
    "diagnostics",
    "warmup_only",
)
