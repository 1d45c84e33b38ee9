"""The rows of SimpleTuner's table of optimizers (commit bc8e6ab) whose algorithm has an entry."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from stepforge.interop import simpletuner
from stepforge.interop.library_class import taking
from stepforge.trainer_files.common import libraries
from stepforge.trainer_files.common.optimizer_class import OptimizerClass, is_alike
from stepforge.trainer_files.common.takeover import Keys, Takeover

PREFIXES = ("torch-", "ao-", "optimi-", "bnb-", "sdnq-", "adamw_bf16", "adamw_schedulefree")
_TORCH = ("Adam", "AdamW", "SGD", "RAdam", "NAdam", "RMSprop", "Adagrad", "Adadelta", "Adafactor", "Adamax", "ASGD")
_ADAM = "betas eps weight_decay"
BF16, RELEASE = "adamw_bf16", "optimizer_release_gradients"
_SHRINKS = "It keeps no average, and at every step it takes weight_decay of each weight, whatever the rate."
_CLAMPS = "It has no eps, and limits each weight's update to the rate."
# The rows that are named like one of our algorithms but step differently, each with the difference.
UNLIKE = {
    **{f"adamw_schedulefree{ending}": _SHRINKS for ending in ("", "+aggressive", "+no_kahan")},
    **dict.fromkeys(("sdnq-adamw", "sdnq-adamw+no_quant"), _CLAMPS),
    "muon": "On bf16 weights, its stochastic rounding puts the update in the place of each weight.",
    "optimi-radam": "It adds eps at another point than torch's RAdam, and sums as Kahan does.",
}


def clashing_key(keys: Keys) -> str | None:
    """A key that is set and that our optimizers cannot run with, with the reason, or None."""
    if is_alike(keys(RELEASE), True):
        return f"{RELEASE}, under which SimpleTuner steps only optimi's optimizers"
    if keys("optimizer_cpu_offload_method") not in (None, "", "none"):
        return "optimizer_cpu_offload_method, whose job offload_state does"
    return None


def _takeover_objection(_entry_name: str, _settings: Mapping[str, Any], keys: Keys) -> str | None:
    return f"Ours cannot run with {cause}." if (cause := clashing_key(keys)) else None


TAKEOVER = Takeover(
    "adamw_bf16 optimi-lion torch-adamw torch-adam bnb-adamw8bit bnb-adam8bit bnb-lion8bit", _takeover_objection
)


@cache
def rows() -> dict[str, OptimizerClass]:
    """The class that SimpleTuner builds for each optimizer name."""
    torch = {f"torch-{name.casefold()}": libraries.get(f"torch.optim.{name}") for name in _TORCH}
    return torch | _own() | _optimi() | _bitsandbytes() | _quantised()


def _own() -> dict[str, OptimizerClass]:
    return {
        BF16: OptimizerClass.from_library(simpletuner.ADAMW_BF16),
        "soap": OptimizerClass.from_library(simpletuner.SOAP),
        "prodigy": libraries.library_class("PRODIGY_PLUS_SCHEDULE_FREE").but(split_groups_mean=True),
    }


def _optimi() -> dict[str, OptimizerClass]:
    return {
        "optimi-adamw": libraries.get("optimi.AdamW").but(weight_decay=0.0),
        "optimi-adam": libraries.get("optimi.Adam"),
        "optimi-lion": libraries.get("optimi.Lion"),
        "optimi-sgd": OptimizerClass(
            **taking("SGD", "momentum weight_decay"),
            usual={"decouple_lr": False, "max_lr": None, "kahan_sum": True}
            | dict.fromkeys(("dampening", "decouple_wd", "torch_init"), False),
            remark="On 16-bit weights it also sums as Kahan does, for which SGD has no setting.",
            compensates=True,
        ),
    }


def _bitsandbytes() -> dict[str, OptimizerClass]:
    found = {}
    for name in ("Adagrad", "Adam", "AdamW", "Lion", "AdEMAMix"):
        for bits in ("", "8bit"):
            for paged in ("", "Paged") if name not in ("Adagrad", "Adam") else ("",):
                built = libraries.get(f"bitsandbytes.optim.{paged}{name}{bits}")
                if name == "AdEMAMix":  # a file has no way to give three betas
                    built = built.without(["betas"])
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
    coarser = replace(ao, is_faithful=False, remark=f"{ao.remark} Its own is coarser, and so are its steps.")
    return {
        "ao-adamw8bit": ao,
        "ao-adamw4bit": replace(coarser, state_type="unknown"),
        "ao-adamwfp8": coarser,
        "ao-adamfp8": replace(coarser, entry_name="ADAM").but(weight_decay=0.01),
        "sdnq-lion": OptimizerClass(
            **taking("LION", "betas weight_decay", use_stochastic_rounding="stochastic_rounding"),
            defaults={"weight_decay": 0.01, "stochastic_rounding": True, **small},
            remark="It also limits each value of a gradient to 1, and steps alike below that.",
            is_faithful=False,
            state_type="unknown",
        ),
    }
