"""pytorch_optimizer. stepforge reads none of its checkpoints."""

from functools import partial
from typing import Any

from stepforge.interop import torch_optim
from stepforge.interop.library_class import LibraryClass, taking

_class = partial(LibraryClass, library="pytorch_optimizer", state_type="weights")
_PLAIN = {"fixed_decay": False, "maximize": False}
_DECOUPLED, _UNBOUNDED = {**_PLAIN, "weight_decouple": True}, {"ams_bound": False}
_THREE = ("beta1", "beta2", "beta3")
_MARS = "betas mars_type optimize_1d lr_1d weight_decay weight_decay_1d cautious eps"
_SOAP = """betas shampoo_beta weight_decay precondition_frequency max_precondition_dim merge_dims precondition_1d
normalize_gradient eps"""
_DISTANCE = "betas d0 growth_rate weight_decay eps"
_CORRECTED: dict[str, Any] = {"weight_decouple": "decouple", "bias_correction": "use_bias_correction"}
CLASSES = {
    "CAME": _class(
        **taking("CAME", "weight_decay clip_threshold eps2", betas=_THREE, eps1="eps"),
        defaults={"weight_decay": 0.0},
        usual=_DECOUPLED | _UNBOUNDED,
        rate=2e-4,
        back_ends=("foreach",),
    ),
    "Lion": _class(
        **taking("LION", "betas weight_decay use_gc adanorm adanorm_r cautious"),
        usual=_DECOUPLED,
        rate=1e-4,
        back_ends=("foreach",),
        call_names={"r": "adanorm_r"},  # in a group, r is more likely a LoRA's rank
    ),
    "MARS": _class(
        **taking("MARS", _MARS, gamma="mars_gamma", betas_1d=("beta1_1d", "beta2_1d")),
        usual=_DECOUPLED | _UNBOUNDED,
        rate=3e-3,
        back_ends=("foreach",),
        positions="gamma mars_type optimize_1d lr_1d betas_1d weight_decay weight_decay_1d weight_decouple fixed_decay "
        "ams_bound cautious eps maximize foreach",
    ),
    "SOAP": _class(
        **taking("SOAP", _SOAP, correct_bias="use_bias_correction"),
        usual={"data_format": "channels_first", "maximize": False},
        rate=3e-3,
        positions="shampoo_beta weight_decay precondition_frequency max_precondition_dim merge_dims precondition_1d "
        "correct_bias normalize_gradient data_format eps maximize",
    ),
    "AdEMAMix": _class(
        **taking("AdEMAMix", "weight_decay alpha eps cautious", betas=_THREE, weight_decouple="decoupled_decay"),
        defaults={"weight_decay": 0.0, "decoupled_decay": False},
        usual={**_PLAIN, "t_alpha_beta3": None, "stable_adamw": False},
        instead={"t_alpha_beta3": "Give that number to both t_alpha and t_beta3."},
        back_ends=("foreach",),
        rate=1e-3,
    ),
    "Prodigy": _class(
        **taking("PRODIGY", f"{_DISTANCE} beta3 d_coef safeguard_warmup", bias_correction="use_bias_correction"),
        defaults={"slice_p": 1},
        usual=_DECOUPLED,  # before 4.1.2, its coupled decay does not act
        rate=1.0,
    ),
    "DAdaptAdam": _class(**taking("DADAPT_ADAM", _DISTANCE, **_CORRECTED), usual=_PLAIN, rate=1.0),
    "AdaBelief": _class(
        **taking(
            "ADABELIEF",
            "betas weight_decay fixed_decay rectify degenerated_to_sgd eps",
            weight_decouple="decoupled_decay",
            ams_bound="amsgrad",
        ),
        defaults={"rectify": False},
        rate=1e-3,
    ),
    "ScheduleFreeAdamW": _class(
        **taking("SCHEDULE_FREE_ADAMW", "betas weight_decay r weight_lr_power warmup_steps eps"),
        defaults={"weight_decay": 0.0},
        usual=_UNBOUNDED,
        rate=2.5e-3,
        remark="It adds eps before it corrects the bias, which shortens its first steps on gradients near eps.",
        is_faithful=False,
    ),
    "ADOPT": _class("ADOPT", rate=1e-3),
    "Aida": _class("AIDA", rate=1e-3),
    "Tiger": _class("TIGER", rate=1e-3),
    "Yogi": _class("YOGI", rate=1e-2),
    **{name: torch_optim.CLASSES[name] for name in ("Adam", "AdamW", "NAdam", "SGD", "RMSprop")},  # it exports torch's
}
