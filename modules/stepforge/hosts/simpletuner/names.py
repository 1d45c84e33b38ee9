"""The rows of SimpleTuner's table of optimizers (commit bc8e6ab) whose algorithm has an entry."""

from dataclasses import replace
from functools import cache

from stepforge.hosts.common import libraries
from stepforge.hosts.common.optimizer_class import OptimizerClass, taking

PREFIXES = ("torch-", "ao-", "optimi-", "bnb-", "sdnq-", "adamw_bf16", "adamw_schedulefree")
_TORCH = ("Adam", "AdamW", "SGD", "RAdam", "NAdam", "RMSprop", "Adagrad", "Adadelta", "Adafactor", "Adamax", "ASGD")
_ADAM = "betas eps weight_decay"


@cache
def rows() -> dict[str, OptimizerClass]:
    torch = {f"torch-{name.casefold()}": libraries.get(f"torch.optim.{name}") for name in _TORCH}
    return torch | _own() | _optimi() | _bitsandbytes() | _quantised()


def _own() -> dict[str, OptimizerClass]:
    schedule_free = OptimizerClass(
        **taking("SCHEDULE_FREE_ADAMW", f"{_ADAM} kahan_sum"),
        defaults={"kahan_sum": True},
        remark="SimpleTuner's own build keeps no average of the weights, and does not scale its decay by the rate.",
    )
    soap = "betas shampoo_beta eps weight_decay precondition_frequency merge_dims precondition_1d"
    renamed = {"max_precond_dim": "max_precondition_dim", "normalize_grads": "normalize_gradient"}
    return {
        "adamw_bf16": OptimizerClass(
            **taking("ADAMW", _ADAM),
            defaults={"eps": 1e-6, "stochastic_rounding": True},
            remark="Its way of keeping small updates in bf16 is stochastic_rounding here.",
        ),
        "adamw_schedulefree": schedule_free,
        "adamw_schedulefree+aggressive": schedule_free.but(weight_decay=1e-3, eps=1e-6),
        "adamw_schedulefree+no_kahan": schedule_free.without(["kahan_sum"]).but(
            weight_decay=1e-3, eps=1e-6, kahan_sum=False
        ),
        "soap": OptimizerClass(
            **taking("SOAP", soap, correct_bias="use_bias_correction", **renamed),
            usual={"data_format": "channels_first"},
            values={"shampoo_beta": {-1.0: None}},
        ),
        "muon": OptimizerClass(
            **taking(
                "MUON_ADV",
                "weight_decay ns_steps vector_reshape stochastic_rounding",
                momentum="beta1",
                eps="ns_eps",
                use_smmf="nnmf_factor",
                use_cans="accelerated_ns",
            ),
            defaults={"beta1": 0.95, "weight_decay": 0.1}
            | dict.fromkeys(("nesterov", "normuon_variant", "MuonWithAuxAdam"), False),
            usual={"rms_scale_factor": 0.2, "cans_a_bound": 1e-4, "qk_clip_threshold": 100.0, "qk_clip_alpha": 0.5},
            remark="SimpleTuner's own build also clips attention weights, and orthogonalises only 2-D tensors.",
        ),
        "prodigy": libraries.library_class("PRODIGY_PLUS_SCHEDULE_FREE").but(split_groups_mean=True),
    }


def _optimi() -> dict[str, OptimizerClass]:
    remark, usual = "optimi's Kahan summation is left out.", {"decouple_lr": False, "max_lr": None, "kahan_sum": True}
    return {
        "optimi-adamw": libraries.get("optimi.AdamW").but(weight_decay=0.0),
        "optimi-adam": libraries.get("optimi.Adam"),
        "optimi-lion": libraries.get("optimi.Lion"),
        "optimi-radam": OptimizerClass(
            **taking("RADAM", _ADAM, decouple_wd="decoupled_decay"),
            defaults={"beta2": 0.99, "eps": 1e-6, "decoupled_decay": True},
            usual=usual,
            remark=remark,
        ),
        "optimi-sgd": OptimizerClass(
            **taking("SGD", "momentum weight_decay"),
            usual={**usual, "dampening": False, "decouple_wd": False, "torch_init": False},
            remark=remark,
        ),
    }


def _bitsandbytes() -> dict[str, OptimizerClass]:
    found = {}
    for name in ("Adagrad", "Adam", "AdamW", "Lion", "AdEMAMix"):
        for bits in ("", "8bit"):
            for paged in ("", "Paged") if name not in ("Adagrad", "Adam") else ("",):
                built = libraries.get(f"bitsandbytes.optim.{paged}{name}{bits}")
                if name == "AdEMAMix":  # a file has no way to give three betas
                    built = replace(built.without(["betas"]), usual={**built.usual, "t_alpha": None, "t_beta3": None})
                row = f"bnb-{name.casefold()}{bits}{'-paged' if paged else ''}"
                found[row] = built.but(eps=1e-6) if name == "AdamW" else built
    return found


def _quantised() -> dict[str, OptimizerClass]:
    small = {"state_precision": "int8_sr"}
    ao = OptimizerClass(
        **taking("ADAMW", _ADAM, bf16_stochastic_round="stochastic_rounding"),
        defaults={"eps": 1e-6, **small},
        remark="torchao's quantised state is int8_sr here, the smallest that keeps a value for each weight.",
    )
    sdnq = OptimizerClass(
        **taking("ADAMW", "betas weight_decay", use_stochastic_rounding="stochastic_rounding"),
        defaults={"beta2": 0.95, "stochastic_rounding": True},
        remark="SDNQ's own build also clips each update.",
    )
    return {
        "ao-adamw8bit": ao,
        "ao-adamw4bit": ao,
        "ao-adamwfp8": ao,
        "ao-adamfp8": replace(ao, entry_name="ADAM").but(weight_decay=0.01),
        "sdnq-adamw": sdnq.but("", **small),
        "sdnq-adamw+no_quant": sdnq,
        "sdnq-lion": replace(sdnq, entry_name="LION").but("", beta2=0.99, weight_decay=0.01, **small),
    }
