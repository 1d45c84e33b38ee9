"""The entries that other libraries build, with OneTrainer's defaults where it has them. Libraries load on demand."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stepforge.interop.bitsandbytes import NO_WARM_UPS
from stepforge.options import OPTIONS
from stepforge.options.library import LIBRARY_OPTIONS
from stepforge.options.option import UP_TO_ONE
from stepforge.registry import library_faults as faults
from stepforge.registry.entry import PRODIGYS_BETA3, RATE_NEAR_ONE, SELF_TUNING, Entry, Package, off, redefine
from stepforge.registry.library_factory import LibraryFactory

_REQUIREMENTS = {"prodigyplus": "prodigy-plus-schedule-free"}
_IGNORED = "The library does not act on it, so it must keep its default."


def _row(
    name: str,
    path: str,
    family: str,
    summary: str,
    defaults: Mapping[str, Any],
    *,
    renames: Mapping[str, str] | None = None,
    keywords: tuple[str, ...] = (),
    betas: int = 2,
    without: tuple[str, ...] = (),
    ignored: tuple[str, ...] = (),
    checks: tuple[faults.BuildCheck, ...] = (),
    own_dtypes: tuple[str, ...] = (),
    **rest: Any,
) -> Entry:
    """The entry for the class at `path`. `without` drops usual defaults, and `rest` holds fields of `Entry`."""
    module, renames = path.partition(".")[0], renames or {}
    defaults = {"learning_rate": 1.0 if rest.get("learning_rate_free") else 1e-4, "weight_decay": 0.0, **defaults}
    defaults = {key: value for key, value in defaults.items() if key not in without}
    extra = {key: LIBRARY_OPTIONS[key] for key in defaults if key in LIBRARY_OPTIONS}
    redefined = dict(rest.pop("redefined", {}))
    for key in ignored:
        (extra if key in extra else redefined)[key] = replace(extra.get(key) or OPTIONS[key], help=_IGNORED, needs=None)
    return Entry(
        name,
        family,
        summary,
        LibraryFactory(path, defaults, renames, keywords, betas, checks, own_dtypes),
        defaults,
        extra_options=extra,
        redefined=redefined,
        ignored=ignored,
        aliases={**{theirs: ours for ours, theirs in renames.items()}, **rest.pop("aliases", {})},
        package=None if module == "torch" else Package(module, _REQUIREMENTS.get(module, module)),
        **rest,
    )


def _bnb(name: str, class_name: str, summary: str, defaults: Mapping[str, Any], **rest: Any) -> Entry:
    rest["checks"] = (faults.bitsandbytes_bits, *rest.get("checks", ()))
    return _row(
        name, f"bitsandbytes.optim.{class_name}", "bitsandbytes", summary, {"min_8bit_size": 4096, **defaults}, **rest
    )


def _dadapt(name: str, class_name: str, defaults: Mapping[str, Any], **rest: Any) -> Entry:
    summary = f"{class_name} that finds its own step size. Leave the rate at 1."
    defaults = {"d0": 1e-6, "log_every": 0, **defaults}
    return _row(name, f"dadaptation.DAdapt{class_name}", "D-Adaptation", summary, defaults, **_FINDS_D, **rest)


def _early_dadapt(name: str, class_name: str, summary: str, defaults: Mapping[str, Any], **rest: Any) -> Entry:
    path, defaults = f"dadaptation.experimental.DAdapt{class_name}", {"d0": 1e-6, "log_every": 0, **defaults}
    return _row(name, path, "D-Adaptation", f"{summary} Leave the rate at 1.", defaults, **_FINDS_D, **rest)


def _torch(name: str, class_name: str, summary: str, defaults: Mapping[str, Any], **rest: Any) -> Entry:
    return _row(name, f"torch.optim.{class_name}", "torch", summary, {**defaults, "maximize": False}, **rest)


def _third_beta(help: str, **others: dict[str, Any]) -> dict[str, Any]:
    return {"betas": 3, "redefined": redefine(**others, beta3={"help": help})}


_BETAS = {"beta1": 0.9, "beta2": 0.999}
_ADAM = {**_BETAS, "eps": 1e-8}
_BLOCKS = {"percentile_clipping": 100, "block_wise": True}
_SGD = {"momentum": 0.0, "dampening": 0.0, "nesterov": False}
_ADAGRAD = {"eps": 1e-10, "lr_decay": 0.0, "initial_accumulator_value": 0.0, **_BLOCKS}
_ADAM_8BIT = {**_ADAM, **_BLOCKS, "amsgrad": False, "is_paged": False}
_LAMB = {
    **_ADAM,
    **_BLOCKS,
    "block_wise": False,
    "amsgrad": False,
    "bias_correction": True,
    "adam_w_mode": True,
    "max_unorm": 1.0,
}
_LARS = {**_SGD, "percentile_clipping": 100, "max_unorm": 0.02}
_RMSPROP = {"alpha": 0.99, "eps": 1e-8, "momentum": 0.0, "centered": False, **_BLOCKS}
_SMOOTHING = redefine(
    alpha={
        "label": "Alpha",
        "help": "How much of the squared-gradient average is kept.",
        "range": UP_TO_ONE,
        "section": "Common",
    }
)
_ALWAYS_8_BITS: dict[str, Any] = {"backend_keys": ("optim_bits",)}
_BNB_ADAM: dict[str, Any] = {"ignored": ("amsgrad",), **_ALWAYS_8_BITS}
_TRUST_RATIO: dict[str, Any] = {"checks": (faults.bitsandbytes_trust_ratio,)}
_BNB_LAMB: dict[str, Any] = {"ignored": ("amsgrad", "bias_correction", "adam_w_mode"), **_TRUST_RATIO}
_BNB_RMSPROP: dict[str, Any] = {"ignored": ("momentum",), "redefined": _SMOOTHING}
_FINDS_D: dict[str, Any] = {"checks": (faults.dadaptation_ranks,), **SELF_TUNING}
_SGD_RATES: dict[str, Any] = {"plausible_rates": (1e-8, 10.0)}
_NEEDS_MOMENTUM: dict[str, Any] = {"above_zero": ("momentum",), **_SGD_RATES}
_BNB_SGD: dict[str, Any] = {"ignored": ("dampening", "nesterov"), **_NEEDS_MOMENTUM}
_GROWS = {"growth_rate": math.inf}
_ADAN = {"beta1": 0.98, "beta2": 0.92, "beta3": 0.99, "eps": 1e-8, "weight_decay": 0.02, "no_prox": False, **_GROWS}
_ADAN_BETAS = _third_beta(
    "How much of the second moment is kept at each step.", beta2={"help": "The same for the gradient's change."}
)
_TORCH_DECOUPLE = {"decoupled_decay": "decoupled_weight_decay"}
_SCHEDULE_FREE = {"weight_decay": 0.01, "r": 0.0, "weight_lr_power": 2.0, "warmup_steps": 0, "foreach": False}
_DECOUPLE = {"decoupled_decay": "weight_decouple"}
_ADANORM = {"adanorm_r": 0.95, **off("adanorm", "adam_debias", "fixed_decay")}

# The libraries' own builds of entries on our core, for `use_library`.
OWN_BUILDS = (
    _row(
        "PRODIGY_PLUS_SCHEDULE_FREE",
        "prodigyplus.ProdigyPlusScheduleFree",
        "Schedule-free",
        "Prodigy that needs no schedule either. Leave the rate at 1.",
        {
            **_ADAM,
            "beta2": 0.99,
            "beta3": None,
            "d0": 1e-6,
            "d_coef": 1.0,
            "prodigy_steps": 0,
            "schedulefree_c": 0.0,
            **dict.fromkeys(("weight_decay_by_lr", "split_groups", "factored", "factored_fp32", "d_limiter"), True),
            **dict.fromkeys(("use_stableadamw", "use_schedulefree", "stochastic_rounding"), True),
            **off("use_bias_correction", "use_speed", "split_groups_mean", "fused_back_pass"),
            **off("use_cautious", "use_grams", "use_adopt", "use_orthograd", "use_focus"),
        },
        null_means={"split_groups_mean": True},
        redefined=redefine(
            eps={"help": "Added to the divisor of the update. null uses atan2.", "optional": True},
            beta3=PRODIGYS_BETA3,
            d_limiter={"needs": "not use_speed"},
        ),
        own_dtypes=("s", "p0", "exp_avg_sq_row", "exp_avg_sq_col"),
        schedule_free=True,
        **SELF_TUNING,
    ),
    _row(
        "SCHEDULE_FREE_ADAMW",
        "schedulefree.AdamWScheduleFree",
        "Schedule-free",
        "AdamW that averages its weights in place of a schedule.",
        {**_ADAM, **_SCHEDULE_FREE},
        schedule_free=True,
    ),
    _row(
        "SCHEDULE_FREE_SGD",
        "schedulefree.SGDScheduleFree",
        "Schedule-free",
        "SGD that averages its weights in place of a schedule.",
        {"momentum": 0.9, **_SCHEDULE_FREE},
        null_means={"weight_decay": 0.0},
        schedule_free=True,
        **_NEEDS_MOMENTUM,
    ),
    _row(
        "SCHEDULE_FREE_RADAM",
        "schedulefree.RAdamScheduleFree",
        "Schedule-free",
        "RAdam that averages its weights. It needs no warm-up either.",
        {**_ADAM, **_SCHEDULE_FREE, "weight_decay": 0.0, "silent_sgd_phase": True},
        without=("warmup_steps",),
        schedule_free=True,
    ),
    _bnb("ADAMW_8BIT", "AdamW8bit", "AdamW with 8-bit state.", {**_ADAM_8BIT, "weight_decay": 0.01}, **_BNB_ADAM),
    _bnb("ADAM_8BIT", "Adam8bit", "Adam with 8-bit state.", _ADAM_8BIT, **_BNB_ADAM),
    _bnb(
        "AdEMAMix_8BIT",
        "AdEMAMix8bit",
        "AdEMAMix with 8-bit state.",
        {**_ADAM, "beta3": 0.9999, "alpha": 5.0, **NO_WARM_UPS, "weight_decay": 0.01, "is_paged": False},
        **_third_beta("How much of the slow momentum is kept at each step."),
    ),
    _bnb(
        "LION_8BIT",
        "Lion8bit",
        "Lion with 8-bit state.",
        {"learning_rate": 3e-5, **_BETAS, **_BLOCKS, "is_paged": False},
    ),
)

ENTRIES = (
    _dadapt("DADAPT_ADAM", "Adam", {**_ADAM, **_GROWS, **off("decouple", "use_bias_correction", "fsdp_in_use")}),
    _dadapt("DADAPT_ADA_GRAD", "AdaGrad", {"momentum": 0.0, "eps": 0.0, **_GROWS}, above_zero=("eps",)),
    _early_dadapt(
        "DADAPT_ADAM_PREPRINT",
        "AdamPreprint",
        "DADAPT_ADAM as it was first published, and kohya's DAdaptation.",
        {**_ADAM, **_GROWS, **off("decouple", "fsdp_in_use")},
    ),
    _dadapt("DADAPT_ADAN", "Adan", _ADAN, **_ADAN_BETAS),
    _early_dadapt("DADAPT_ADAN_IP", "AdanIP", "DADAPT_ADAN with d from inner products.", _ADAN, **_ADAN_BETAS),
    _dadapt("DADAPT_LION", "Lion", {**_BETAS, "fsdp_in_use": False}),
    _dadapt("DADAPT_SGD", "SGD", {"momentum": 0.0, "fsdp_in_use": False, **_GROWS}),
    _bnb(
        "ADAGRAD",
        "Adagrad",
        "Divides by the root of all squared gradients so far.",
        {**_ADAGRAD, "optim_bits": 32},
        works_under_zero=True,
    ),
    _bnb("ADAGRAD_8BIT", "Adagrad8bit", "Adagrad with 8-bit state.", _ADAGRAD, **_ALWAYS_8_BITS),
    _bnb("LAMB", "LAMB", "Adam with a step that follows each layer's norm.", {**_LAMB, "optim_bits": 32}, **_BNB_LAMB),
    _bnb("LAMB_8BIT", "LAMB8bit", "LAMB with 8-bit state. Needs bitsandbytes before 0.50.", _LAMB, **_BNB_LAMB),
    _bnb(
        "LARS",
        "LARS",
        "SGD with a step that follows each layer's norm.",
        {**_LARS, "optim_bits": 32},
        **_BNB_SGD,
        **_TRUST_RATIO,
    ),
    _bnb(
        "LARS_8BIT",
        "LARS8bit",
        "LARS with 8-bit state. Needs bitsandbytes before 0.50.",
        _LARS,
        **_BNB_SGD,
        **_TRUST_RATIO,
    ),
    _bnb(
        "RMSPROP",
        "RMSprop",
        "Divides by the gradient's running RMS.",
        {**_RMSPROP, "optim_bits": 32},
        works_under_zero=True,
        **_BNB_RMSPROP,
    ),
    _bnb("RMSPROP_8BIT", "RMSprop8bit", "RMSprop with 8-bit state.", _RMSPROP, **_BNB_RMSPROP),
    _bnb("SGD_8BIT", "SGD8bit", "SGD with 8-bit momentum.", {**_SGD, **_BLOCKS}, **_BNB_SGD),
    _row(
        "SGD",
        "torch.optim.SGD",
        "Others",
        "Plain gradient descent, with optional momentum.",
        {"learning_rate": 0.01, **_SGD, **off("foreach", "maximize", "differentiable")},
        checks=(faults.torch_leaves,),
        sharding=True,
        **_SGD_RATES,
    ),
    _torch(
        "RADAM",
        "RAdam",
        "Adam that takes plain steps until its variance can be trusted.",
        {**_ADAM, "decoupled_decay": False},
        renames=_TORCH_DECOUPLE,
        sharding=True,
    ),
    _torch(
        "NADAM",
        "NAdam",
        "Adam with Nesterov momentum.",
        {**_ADAM, "momentum_decay": 4e-3, "decoupled_decay": False},
        own_dtypes=("mu_product",),
        renames=_TORCH_DECOUPLE,
        sharding=True,
    ),
    _torch("ADAMAX", "Adamax", "Adam that divides by the largest recent gradient.", _ADAM, sharding=True),
    _torch(
        "ADADELTA",
        "Adadelta",
        "Scales each gradient by the RMS of past updates over that of past gradients.",
        {"learning_rate": 1.0, "rho": 0.9, "eps": 1e-6},
        **RATE_NEAR_ONE,
        sharding=True,
    ),
    _torch(
        "ASGD",
        "ASGD",
        "SGD with a falling rate, which also keeps an average of the weights.",
        {"learning_rate": 0.01, "lambd": 1e-4, "alpha": 0.75, "t0": 1e6},
        own_dtypes=("eta", "mu"),
        sharding=True,
        redefined=redefine(alpha={"label": "Alpha", "help": "The power by which the rate falls.", "section": "Common"}),
        **_SGD_RATES,
    ),
    _torch(
        "RPROP",
        "Rprop",
        "Grows a weight's step while its gradient keeps its sign. Suits full batches.",
        {"etas": (0.5, 1.2), "step_sizes": (1e-6, 50.0)},
        without=("weight_decay",),
        works_under_zero=True,
    ),
    _torch(
        "TORCH_ADAFACTOR",
        "Adafactor",
        "torch's Adafactor, whose rate is the largest step relative to the weights.",
        {"learning_rate": 0.01, "decay_rate": -0.8, "eps": None, "eps2": 1e-3, "clip_threshold": 1.0},
        renames={"decay_rate": "beta2_decay", "clip_threshold": "d"},
        redefined=redefine(
            eps={"help": "The least divisor of the update. null is the weights' own precision.", "optional": True},
            clip_threshold={"help": "Limits each tensor's update to this RMS.", "section": "Adafactor"},
        ),
    ),
    _row(
        "ADABELIEF",
        "timm.optim.AdaBelief",
        "Others",
        "Adam that divides by how far gradients stray from the momentum.",
        {
            **_BETAS,
            "eps": 1e-16,
            "decoupled_decay": True,
            "rectify": True,
            "degenerated_to_sgd": True,
            **off("amsgrad", "fixed_decay"),
        },
        redefined=redefine(amsgrad={"needs": "not rectify"}),
        own_dtypes=("exp_avg", "exp_avg_var", "max_exp_avg_var"),
        works_under_zero=True,
    ),
    _row(
        "ADOPT",
        "pytorch_optimizer.ADOPT",
        "Others",
        "pytorch_optimizer's ADOPT. ADOPT_ADV runs on our core.",
        {**_BETAS, "beta2": 0.9999, "eps": 1e-6, **off("decoupled_decay", "fixed_decay", "cautious")},
        renames=_DECOUPLE,
        keywords=("cautious",),
        works_under_zero=True,
        counts_by_group=True,
    ),
    _row(
        "AIDA",
        "pytorch_optimizer.Aida",
        "Others",
        "AdaBelief with momentum and gradient projected onto each other.",
        {
            **_ADAM,
            **_ADANORM,
            "k": 2,
            "xi": 1e-20,
            "n_sma_threshold": 5,
            "degenerated_to_sgd": True,
            **off("decoupled_decay", "rectify", "ams_bound"),
        },
        renames=_DECOUPLE,
        keywords=("adanorm", "adanorm_r", "adam_debias"),
        aliases={"r": "adanorm_r"},
        null_means={"decoupled_decay": True},
    ),
    _row(
        "TIGER",
        "pytorch_optimizer.Tiger",
        "Others",
        "The sign of a single momentum.",
        {"learning_rate": 3e-5, "beta1": 0.965, "weight_decay": 0.01, "decoupled_decay": True, "fixed_decay": False},
        renames={**_DECOUPLE, "beta1": "beta"},
        null_means={"beta1": 0.9, "weight_decay": 0.0},
        sharding=True,
    ),
    _row(
        "YOGI",
        "pytorch_optimizer.Yogi",
        "Others",
        "Adam whose second moment changes by bounded amounts.",
        {**_BETAS, **_ADANORM, "eps": 1e-3, "decoupled_decay": True, "initial_accumulator": 1e-6},
        renames=_DECOUPLE,
        keywords=("adam_debias",),
        sharding=True,
        counts_by_group=True,
        aliases={"r": "adanorm_r"},
    ),
)
