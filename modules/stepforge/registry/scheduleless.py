"""The declarations of the optimizers that need no schedule, with the defaults of the libraries that they stand for."""

from collections.abc import Mapping
from typing import Any

from stepforge.errors import Problem
from stepforge.interop import ai_toolkit, prodigy_plus, schedulefree
from stepforge.registry.declaration import AS_ONETRAINER, FOR_FINE_TUNING, Declaration, EntrySpec
from stepforge.registry.entry import PRODIGYS_BETA3, SELF_TUNING, off, redefine

_ADAM = {"lr": 0.0025, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
_WEIGHTING = {"r": 0.0, "weight_lr_power": 2.0}
_FOLLOWS_SCHEDULE = {"warmup_only": False}
_HOLDS_PEAK = {"as a trainer's schedule usually decays": {"warmup_only": True}}
_LOWER_RATE: dict[str, Any] = {FOR_FINE_TUNING: {"learning_rate": 1e-4}, **_HOLDS_PEAK}
_DECAYS = {**_LOWER_RATE, AS_ONETRAINER: {"weight_decay": 0.01}}
_AVERAGES: dict[str, Any] = {"schedule_free": True}
_BLEND = {"help": "The average's share of the weights at which gradients are taken. It must be above 0."}

PRODIGY_PLUS = Declaration(
    name="ProdigyPlusScheduleFree",
    module="prodigy.plus",
    family="Schedule-free",
    positional={
        "lr": 1.0,
        "betas": (0.9, 0.99),
        "beta3": None,
        "weight_decay": 0.0,
        "weight_decay_by_lr": True,
        "d0": 1e-6,
        "d_coef": 1.0,
        "d_limiter": True,
        "prodigy_steps": 0,
        "schedulefree_c": 0.0,
        "eps": 1e-8,
    },
    keywords={
        **dict.fromkeys(("split_groups", "factored", "factored_fp32", "use_stableadamw", "use_schedulefree"), True),
        **off("split_groups_mean", "use_bias_correction", "use_speed"),
        **off("use_cautious", "use_grams", "use_adopt", "use_orthograd", "use_focus"),
        **_FOLLOWS_SCHEDULE,
    },
    without=("state_precision",),
    redefined=redefine(
        eps={"help": "Added to the divisor of the update. null uses atan2.", "optional": True},
        beta3=PRODIGYS_BETA3,
        d_limiter={"needs": "not use_speed"},
        use_bias_correction={"help": "Warms the rate up as RAdam does."},
    ),
    continues=(prodigy_plus.FORMAT,),
    entries=(
        EntrySpec(
            "PRODIGY_PLUS_SCHEDULE_FREE",
            "Prodigy that needs no schedule either. Leave the rate at 1.",
            _HOLDS_PEAK,
            {**_AVERAGES, **SELF_TUNING},
        ),
    ),
)

SCHEDULE_FREE_ADAMW = Declaration(
    name="AdamWScheduleFree",
    module="schedule_free.classes",
    family="Schedule-free",
    positional={**_ADAM, "warmup_steps": 0, **_WEIGHTING},
    keywords=_FOLLOWS_SCHEDULE,
    redefined=redefine(beta1=_BLEND),
    stands_for=(schedulefree.ADAMW,),
    continues=(schedulefree.ADAMW_FORMAT,),
    entries=(
        EntrySpec("SCHEDULE_FREE_ADAMW", "AdamW that averages its weights in place of a schedule.", _DECAYS, _AVERAGES),
    ),
)

SCHEDULE_FREE_SGD = Declaration(
    name="SGDScheduleFree",
    module="schedule_free.classes",
    family="Schedule-free",
    positional={"lr": 1.0, "momentum": 0.9, "weight_decay": 0.0, "warmup_steps": 0, **_WEIGHTING},
    keywords=_FOLLOWS_SCHEDULE,
    without=("state_precision",),
    redefined=redefine(momentum=_BLEND),
    stands_for=(schedulefree.SGD,),
    continues=(schedulefree.SGD_FORMAT,),
    entries=(
        EntrySpec(
            "SCHEDULE_FREE_SGD",
            "SGD that averages its weights in place of a schedule.",
            {**_DECAYS, FOR_FINE_TUNING: {"learning_rate": 0.01}},
            {**_AVERAGES, "above_zero": ("momentum",), "plausible_rates": (1e-8, 10.0)},
        ),
    ),
)

SCHEDULE_FREE_RADAM = Declaration(
    name="RAdamScheduleFree",
    module="schedule_free.classes",
    family="Schedule-free",
    positional={**_ADAM, **_WEIGHTING},
    keywords={"silent_sgd_phase": True, **_FOLLOWS_SCHEDULE},
    redefined=redefine(beta1=_BLEND),
    stands_for=(schedulefree.RADAM,),
    continues=(schedulefree.RADAM_FORMAT,),
    entries=(
        EntrySpec(
            "SCHEDULE_FREE_RADAM",
            "RAdam that averages its weights. It needs no warm-up either.",
            _LOWER_RATE,
            _AVERAGES,
        ),
    ),
)


def _rate_bounds_are_in_order(settings: Mapping[str, Any]) -> Problem | None:
    lowest, highest = settings["min_lr"], settings["max_lr"]
    if lowest > highest:
        return Problem("min_lr", f"min_lr ({lowest:g}) must not be above max_lr ({highest:g}).")
    return None


def _first_rate_is_within_bounds(settings: Mapping[str, Any]) -> Problem | None:
    if (rate := settings["learning_rate"]) > settings["max_lr"]:
        return Problem("max_lr", f"AUTOMAGIC will not start until max_lr is at least the learning rate, {rate:g}.")
    return None


AUTOMAGIC = Declaration(
    name="Automagic",
    module="automagic",
    family="Adafactor",
    positional={"lr": 1e-6, "min_lr": 1e-7, "max_lr": 1e-3, "lr_bump": 1e-6, "eps": 1e-30},
    keywords={"clip_threshold": 1.0, "beta2": 0.999},
    without=("state_precision",),
    redefined=redefine(
        learning_rate={"help": "The rate that every weight starts at."},
        eps={"help": "Added to each squared gradient."},
        clip_threshold={"help": "Limits each tensor's update to this RMS. 0 is off."},
    ),
    constraints=(_rate_bounds_are_in_order,),
    stands_for=(ai_toolkit.AUTOMAGIC,),
    entries=(
        EntrySpec(
            "AUTOMAGIC",
            "Adafactor with a rate for each weight, which rises while the update keeps its sign.",
            details={"holds_rate": True, "soft_constraints": (_first_rate_is_within_bounds,)},
        ),
    ),
)
