"""What OneTrainer (commit 23df383) stores for an optimizer, and which of it each entry uses there."""

from collections.abc import Mapping
from typing import Any

from stepforge.options.auxiliary import AUXILIARY_OPTIONS, NESTED
from stepforge.options.defaults import UNIVERSAL_DEFAULTS
from stepforge.registry import Entry
from stepforge.registry.library_choice import outside_core
from stepforge.trainer_files.common.takeover import Takeover

CONFIG_VERSION = 11

_NULL = """alpha alpha_grad beta1 beta1_warmup beta2 beta2_normuon beta3 beta3_ema clip_threshold d0 d_coef dampening
decay_rate eps eps2 growth_rate initial_accumulator initial_accumulator_value k log_every lr_decay max_unorm
min_8bit_size min_beta1 momentum muon_adam_config muon_adam_lr muon_hidden_layers muon_te1_adam_lr muon_te2_adam_lr
n_sma_threshold ns_steps optim_bits ortho_rank percentile_clipping prodigy_steps quant_block_size r schedulefree_c
slice_p weight_decay weight_lr_power xi"""
_FALSE = """MuonWithAuxAdam Simplified_AdEMAMix accelerated_ns adam_debias adam_w_mode adanorm ams_bound amsgrad
approx_mars auto_kappa_p bias_correction block_wise capturable cautious cautious_wd centered compile decouple
decoupled_decay degenerated_to_sgd differentiable fixed_decay foreach fsdp_in_use fused fused_back_pass is_paged
kourkoutas_beta low_rank_ortho maximize muon_adam_regex nesterov nnmf_factor no_prox normuon_variant
orthogonal_gradient rectify relative_step safeguard_warmup scale_parameter use_AdEMAMix use_adopt use_atan2
use_bias_correction use_cautious use_grams use_orthograd use_speed use_triton warmup_init"""
_TRUE = """d_limiter factored factored_fp32 rms_rescaling split_groups split_groups_mean stochastic_rounding
use_schedulefree use_stableadamw weight_decay_by_lr"""

# OneTrainer saves every key for every optimizer. These are the values of keys that were never set.
BLANKS: dict[str, Any] = {
    **dict.fromkeys(_NULL.split()),
    **dict.fromkeys(_FALSE.split(), False),
    **dict.fromkeys(_TRUE.split(), True),
}

# The entries that the plugin builds unless it is told not to, and those that it adds.
REPLACED = ("ADAMW_ADV", "ADOPT_ADV", "PRODIGY_ADV", "LION_ADV", "SIGNSGD_ADV", "MUON_ADV", "ADAMUON_ADV")
ADDED = ("LION_PRODIGY_ADV", "SIMPLIFIED_AdEMAMix", "SINKSGD_ADV", "MARS", "SOAP", "POLORA")

# OneTrainer's own entries.
_STOCK = """ADABELIEF ADAFACTOR ADAGRAD ADAGRAD_8BIT ADAM ADAMUON_ADV ADAMW ADAMW_8BIT ADAMW_ADV ADAM_8BIT ADOPT
ADOPT_ADV AIDA AdEMAMix AdEMAMix_8BIT CAME CAME_8BIT DADAPT_ADAM DADAPT_ADAN DADAPT_ADA_GRAD DADAPT_LION DADAPT_SGD
LAMB LAMB_8BIT LARS LARS_8BIT LION LION_8BIT LION_ADV MUON MUON_ADV PRODIGY PRODIGY_ADV PRODIGY_PLUS_SCHEDULE_FREE
RMSPROP RMSPROP_8BIT SCHEDULE_FREE_ADAMW SCHEDULE_FREE_SGD SGD SGD_8BIT SIGNSGD_ADV TIGER YOGI"""
STOCK = tuple(_STOCK.split())

# OneTrainer's builds of these keep their state in fp32 beside any weights. ADAM_8BIT does so despite its name.
KEEP_FP32 = ("ADAM_8BIT", "AdEMAMix", "ADAFACTOR", "CAME")
_SCHEDULE_FREE = ("SCHEDULE_FREE_ADAMW", "SCHEDULE_FREE_SGD", "PRODIGY_PLUS_SCHEDULE_FREE")
TAKEOVER = Takeover(
    """ADAM ADAM_8BIT ADAMW ADAMW_8BIT AdEMAMix AdEMAMix_8BIT LION LION_8BIT CAME CAME_8BIT ADAFACTOR MUON PRODIGY
    SCHEDULE_FREE_ADAMW SCHEDULE_FREE_SGD PRODIGY_PLUS_SCHEDULE_FREE""",
    keeps={
        **{name: {"state_precision": "fp32"} for name in KEEP_FP32},
        **{name: {"warmup_only": False} for name in _SCHEDULE_FREE},
        "CAME_8BIT": {"factor_matrices_only": True},
    },
)

# The plugin's keys that hold a word, with their values while they are unset.
WORD_BLANKS = {"master_weights": "off", "state_precision": "auto", "on_nonfinite": "skip"}
WORD_BLANKS |= {"centered_wd_mode": "float8", "mars_type": "adamw", "compile_backend": "auto"}
# OneTrainer's orthogonal_gradient is a switch, so "iterative" is stored in a second switch.
ITERATIVE = "iterative_orthograd"
# Whether our core runs the entry: "on", "off" or "default". It is a word, as OneTrainer's switches cannot be unset.
SWITCH, UNSWITCHED = "use_stepforge", "default"
# Whether a takeover compiles. OneTrainer's own `compile` cannot serve, as it is off in every existing file.
COMPILE = "stepforge_compile"
# Whether a takeover rounds stochastically, for the entries whose own `stochastic_rounding` is off by default.
ROUNDING, ROUND_TO_NEAREST = "stepforge_rounding", ("ADAM", "ADAMW", "CAME", "CAME_8BIT")
SWITCH_BLANKS = {SWITCH: UNSWITCHED, COMPILE: True, ROUNDING: UNSWITCHED}  # each entry has its own
AUXILIARY_RATE = "muon_adam_lr"

# Top-level keys of OneTrainer's config.
WARM_UP, ACCUMULATION = "learning_rate_warmup_steps", "gradient_accumulation_steps"
# Keys of a backup's optimizer state, with each group's name and each group's optimizer.
LABELS, OWNERS = "param_group_mapping", "param_group_optimizer_mapping"

_CORE = ("compile", "fused_back_pass", "stochastic_rounding")
# Keys that OneTrainer stores and our entry has, but that OneTrainer's build of the entry does not read.
_UNREAD = {
    "ADAMW_ADV": ("use_bias_correction", "nesterov"),
    "ADOPT_ADV": ("nesterov",),
    "PRODIGY_ADV": ("safeguard_warmup", "fsdp_in_use", "nesterov"),
    "SIGNSGD_ADV": ("auto_kappa_p", "nesterov"),
    "ADAM": ("compile",),
    "ADAMW": ("compile",),
    "ADAFACTOR": ("compile",),
    "CAME": ("compile", "clip_threshold"),
    "CAME_8BIT": ("compile", "clip_threshold", "use_cautious"),
    "AdEMAMix": (*_CORE, "decoupled_decay", "cautious"),
    "LION": (*_CORE, "adanorm", "r", "cautious"),
    "MUON": _CORE,
    "PRODIGY_PLUS_SCHEDULE_FREE": ("use_focus",),
    "PRODIGY": _CORE,
}
# OneTrainer clips and averages by itself, and would never swap our average in before it saves.
_ITS_OWN_JOBS = ("clip_grad_norm", "ema_decay", "ema_warmup", "ema_offload")
_AS_ITS_OWN_BUILD = ("warmup_steps", "warmup_only", "factor_matrices_only")
_SET_ELSEWHERE = ("learning_rate", *UNIVERSAL_DEFAULTS, *_ITS_OWN_JOBS)
# The defaults in OneTrainer's window that differ from the entry's.
OTHER_DEFAULTS: dict[str, dict[str, Any]] = {
    **{name: {"compile": False} for name in REPLACED},
    **{name: {"compile": False, AUXILIARY_RATE: 1e-6} for name in ("MUON_ADV", "ADAMUON_ADV")},
    **{name: {"stochastic_rounding": False} for name in ROUND_TO_NEAREST},
    "MUON": {AUXILIARY_RATE: 3e-4},
    "SCHEDULE_FREE_SGD": {"momentum": 0.0},
}


def is_absent(entry: Entry) -> bool:
    """Whether OneTrainer lacks the entry, even with the plugin."""
    return entry.name not in (*STOCK, *ADDED)


def their_name(entry: Entry, name: str) -> str:
    """OneTrainer's key for one of the entry's settings."""
    aliases = [alias for alias, ours in entry.aliases.items() if ours == name and alias in BLANKS]
    return name if name in BLANKS or not aliases else aliases[0]


def in_block(name: str) -> str:
    """The name under which a block holds a setting. Those of Muon's auxiliary AdamW share one mapping."""
    return NESTED if name in AUXILIARY_OPTIONS else name


def _block_settings(entry: Entry) -> list[str]:
    return list(dict.fromkeys(map(in_block, entry.options)))


def stock_settings(entry: Entry) -> list[str]:
    """The entry's settings that OneTrainer reads by itself."""
    keys = BLANKS.keys() - _unread(entry)
    return [] if entry.name in ADDED else [name for name in _block_settings(entry) if their_name(entry, name) in keys]


def unread_settings(entry: Entry) -> set[str]:
    """The entry's settings that OneTrainer stores, but that neither it nor the plugin acts on."""
    return _unread(entry) - set(plugin_settings(entry))


def plugin_settings(entry: Entry) -> list[str]:
    """The settings that the plugin adds to an *_ADV or added entry.

    A switch that is on by default cannot be added to one of OneTrainer's entries, because every existing file would
    switch it off.
    """
    if entry.name not in (*REPLACED, *ADDED):
        return []
    elsewhere = {*_SET_ELSEWHERE, *stock_settings(entry)}
    fitting = [
        name for name in _block_settings(entry) if name not in elsewhere and entry.options[name].type is not list
    ]
    return [name for name in fitting if entry.name in ADDED or entry.defaults[name] is not True]


def can_take_over(entry: Entry) -> bool:
    """Whether our core runs the entry on request, in place of OneTrainer's own build."""
    return TAKEOVER.covers(entry.name)


def takeover_settings(entry: Entry) -> dict[str, str]:
    """The settings that an entry gains while it is taken over, by their keys.

    Keys that OneTrainer stores for other entries are excluded, since a value left there was not meant for this one.
    """
    if not can_take_over(entry):
        return {}
    elsewhere = {*_SET_ELSEWHERE, *outside_core(entry), *stock_settings(entry), *_AS_ITS_OWN_BUILD}
    names = [name for name in _block_settings(entry) if name not in elsewhere]
    free = [name for name in names if name in _CORE or their_name(entry, name) not in BLANKS]
    keys = {COMPILE if name == "compile" else name: name for name in free}
    return keys | ({ROUNDING: "stochastic_rounding"} if entry.name in ROUND_TO_NEAREST else {})


def _unread(entry: Entry) -> set[str]:
    """The settings that OneTrainer's own build does not read. That is the library's build, if the entry has one."""
    core_only = entry.options.keys() - (entry.library or entry).options.keys()
    return {*_UNREAD.get(entry.name, ()), *_ITS_OWN_JOBS, *core_only}


def needs_plain_kernels(block: Mapping[str, Any]) -> bool:
    """Whether OneTrainer patches torch's Adam for this block, and so refuses `fused` and `foreach`."""
    return bool(block.get("stochastic_rounding") or block.get("fused_back_pass"))
