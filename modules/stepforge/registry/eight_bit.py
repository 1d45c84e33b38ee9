"""The records of the classes that stand for bitsandbytes' 8-bit optimizers, with its defaults."""

from typing import Any

from stepforge.options.spellings import Spellings
from stepforge.registry import classic
from stepforge.registry.algorithm import AS_ONETRAINER, FOR_FINE_TUNING, Algorithm, EntrySpec

_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
_STATE = {"min_8bit_size": 4096, "is_paged": False, "state_precision": "int8_sr"}
_LOWER_RATE = {FOR_FINE_TUNING: {"learning_rate": 1e-4}}
_LACKING: dict[str, Any] = {"args": None, "percentile_clipping": 100, "block_wise": True}
# bitsandbytes' own 8-bit Adams take optim_bits at 32 only, and keep 8 bits all the same.
_ADAM_SPELLINGS = Spellings(
    usual={**_LACKING, "amsgrad": False, "optim_bits": 32}, positions="amsgrad optim_bits args min_8bit_size"
)

ADAMW_8BIT = Algorithm(
    name="AdamW8bit",
    module="adamw",
    family="8-bit",
    positional={**_ADAM, "weight_decay": 0.01},
    keywords=_STATE,
    spellings=_ADAM_SPELLINGS,
    shardable=False,
    entries=(EntrySpec("ADAMW_8BIT", "AdamW with each average in one byte a weight.", _LOWER_RATE),),
)

ADAM_8BIT = Algorithm(
    name="Adam8bit",
    module="adamw",
    family="8-bit",
    positional={**_ADAM, "weight_decay": 0.0},
    keywords=_STATE,
    spellings=_ADAM_SPELLINGS,
    shardable=False,
    entries=(EntrySpec("ADAM_8BIT", "ADAMW_8BIT with no decay by default, as in bitsandbytes.", _LOWER_RATE),),
)

ADEMAMIX_8BIT = Algorithm(
    name="AdEMAMix8bit",
    module="ademamix",
    family="8-bit",
    positional={"lr": 1e-3, "betas": (0.9, 0.999)},
    keywords={"beta3": 0.9999, "alpha": 5.0, "eps": 1e-8, "weight_decay": 0.01, **_STATE},
    redefined=classic.ADEMAMIX.redefined,
    spellings=Spellings(longer=classic.ADEMAMIX.spellings.longer, usual={"t_alpha": None, "t_beta3": None}),
    shardable=False,
    entries=(EntrySpec("AdEMAMix_8BIT", "AdEMAMix with each average in one byte a weight.", _LOWER_RATE),),
)

LION_8BIT = Algorithm(
    name="Lion8bit",
    module="lion",
    family="8-bit",
    positional={"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.0},
    keywords=_STATE,
    spellings=Spellings(usual=_LACKING, positions="args min_8bit_size"),
    shardable=False,
    entries=(
        EntrySpec(
            "LION_8BIT",
            "Lion with its momentum in one byte a weight.",
            {FOR_FINE_TUNING: {"learning_rate": 3e-5}, AS_ONETRAINER: {"beta2": 0.999}},
        ),
    ),
)
