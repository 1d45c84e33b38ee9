"""The arguments of the classes that ours stand for, in terms of our own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stepforge.errors import ConfigError
from stepforge.notices import note

# These choose how a library runs its step, and change no result. Each has the value that asks for nothing.
BACK_ENDS: dict[str, Any] = {
    "foreach": False,
    "fused": False,
    "capturable": False,
    "use_triton": False,
    "is_paged": False,
    "min_8bit_size": 4096,
    "quant_block_size": 2048,
}
_INSTEAD = {
    **dict.fromkeys(("foreach", "fused", "use_triton"), "compiled_optimizer=True gives a fused step."),
    **dict.fromkeys(("optim_bits", "min_8bit_size", "quant_block_size"), "state_precision chooses the state's format."),
    "is_paged": "offload_state=True keeps the state in host memory.",
    "capturable": "The step cannot be captured in a CUDA graph.",
}


@dataclass(frozen=True)
class Spellings:
    """What one class takes besides its signature."""

    names: Mapping[str, str] = field(default_factory=dict)  # theirs, and ours
    argument_names: Mapping[str, str] = field(default_factory=dict)  # the same, but not in a group
    group_names: Mapping[str, str] = field(default_factory=dict)  # the same, but only in a group
    # An argument that may hold one number more than ours: how many ours holds, and our name for the last.
    longer: Mapping[str, tuple[int, str]] = field(default_factory=dict)
    usual: Mapping[str, Any] = field(default_factory=dict)  # what we lack, and the value that we run as
    back_ends: tuple[str, ...] = ()
    positions: tuple[str, ...] = ()  # those after our own. There are none where the references disagree
    other_defaults: Mapping[str, str] = field(default_factory=dict)  # a setting, and who has which default for it
    instead: Mapping[str, str] = field(default_factory=dict)

    def respelled(self, given: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
        """`given` in our spelling."""
        ours: dict[str, Any] = {}
        sources: dict[str, str] = {}
        for key, value in given.items():
            for name, each in self.split(names.get(key, key), value).items():
                if name in ours:
                    raise ConfigError(f"{name} is given twice, by {sources[name]} and by {key}. Leave one out.")
                ours[name], sources[name] = each, key
        return ours

    def split(self, name: str, value: Any) -> dict[str, Any]:
        if not self.is_longer(name, value):
            return {name: value}
        count, last = self.longer[name]
        return {name: tuple(value[:count]) if count > 1 else value[0], last: value[count]}

    def is_longer(self, name: str, value: Any) -> bool:
        return name in self.longer and isinstance(value, tuple | list) and len(value) == self.longer[name][0] + 1

    def check_lacking(self, algorithm: str, given: Mapping[str, Any]) -> None:
        """Refuse what would change the result, and say which back ends are not followed."""
        instead = {**_INSTEAD, **self.instead}
        for name, usual in self.usual.items():
            if name in given and _differs(given[name], usual):
                raise ConfigError(
                    f"stepforge's {algorithm} has nothing like {name}={given[name]!r}, "
                    f"and runs only as with {usual!r}. {instead.get(name, '')}".strip()
                )
        for name in self.back_ends:
            if name in given and _differs(given[name], BACK_ENDS[name]):
                note(f"{name}={given[name]!r} is not followed, which changes no result. {instead[name]}")


def _differs(value: Any, usual: Any) -> bool:
    """None, 0 and False all mean off."""
    return bool(value != usual and (value or usual))


_TORCH = ("foreach", "fused", "capturable")
_THIRD_BETA = {"betas": (2, "beta3")}
_SECOND_EPS = {"eps": (1, "eps2")}
_PLAIN = {"fixed_decay": False, "maximize": False}
_DECOUPLED = {**_PLAIN, "weight_decouple": True}

SPELLINGS = {
    "Adam": Spellings(
        usual={"differentiable": False, "decoupled_weight_decay": False},
        back_ends=_TORCH,
        instead={"decoupled_weight_decay": "Use stepforge.AdamW."},
    ),
    "AdamW": Spellings(
        usual={"differentiable": False, "decoupled_weight_decay": True},
        back_ends=_TORCH,
        instead={"decoupled_weight_decay": "Use stepforge.Adam."},
    ),
    "AdEMAMix": Spellings(
        names={"weight_decouple": "decoupled_decay"},
        longer=_THIRD_BETA,
        usual={
            **_PLAIN,
            **dict.fromkeys(("t_alpha", "t_beta3", "t_alpha_beta3")),
            "stable_adamw": False,
            "optim_bits": 32,
        },
        back_ends=("foreach", "is_paged", "min_8bit_size"),
        other_defaults={"weight_decay": "0 in pytorch_optimizer", "decoupled_decay": "False in pytorch_optimizer"},
    ),
    "Lion": Spellings(
        argument_names={"r": "adanorm_r"},  # in a group, r is more likely a LoRA's rank
        usual={**_DECOUPLED, "decoupled_weight_decay": False},
        back_ends=("foreach", "use_triton"),
    ),
    "Adafactor": Spellings(
        longer=_SECOND_EPS,
        positions=(
            "eps",
            "clip_threshold",
            "decay_rate",
            "beta1",
            "weight_decay",
            "scale_parameter",
            "relative_step",
            "warmup_init",
        ),
        other_defaults=dict.fromkeys(("scale_parameter", "relative_step"), "True in transformers"),
    ),
    "CAME": Spellings(
        names={"eps1": "eps", "use_cautious": "cautious_mask"},
        longer=_THIRD_BETA | _SECOND_EPS,
        usual={**_DECOUPLED, "ams_bound": False},
        back_ends=("foreach", "min_8bit_size", "quant_block_size"),
        other_defaults={"lr": "0.0002 in pytorch_optimizer"},
    ),
    "MARS": Spellings(
        names={"gamma": "mars_gamma"},
        usual={**_DECOUPLED, "ams_bound": False},
        back_ends=("foreach",),
        positions=(
            "gamma",
            "mars_type",
            "optimize_1d",
            "lr_1d",
            "betas_1d",
            "weight_decay",
            "weight_decay_1d",
            "weight_decouple",
            "fixed_decay",
            "ams_bound",
            "cautious",
            "eps",
            "maximize",
            "foreach",
        ),
    ),
    "SOAP": Spellings(
        names={"correct_bias": "use_bias_correction"},
        usual={"data_format": "channels_first", "maximize": False},
        positions=(
            "shampoo_beta",
            "weight_decay",
            "precondition_frequency",
            "max_precondition_dim",
            "merge_dims",
            "precondition_1d",
            "correct_bias",
            "normalize_gradient",
            "data_format",
            "eps",
            "maximize",
        ),
    ),
    "Muon": Spellings(
        argument_names={"param_groups": "params"},
        group_names={"betas": "adam_betas", "eps": "adam_eps"},
    ),
}
