"""The declarations of the classes that stand for bitsandbytes' 8-bit optimizers, with its defaults."""

from stepforge.interop import ADAM_FORMATS, LION_FORMATS, bitsandbytes
from stepforge.registry import classic
from stepforge.registry.declaration import AS_ONETRAINER, FOR_FINE_TUNING, Declaration, EntrySpec

_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
_STATE = {"min_8bit_size": 4096, "is_paged": False, "state_precision": "int8_sr"}
_LOWER_RATE = {FOR_FINE_TUNING: {"learning_rate": 1e-4}}

ADAMW_8BIT = Declaration(
    name="AdamW8bit",
    module="adamw",
    family="8-bit",
    positional={**_ADAM, "weight_decay": 0.01},
    keywords=_STATE,
    stands_for=(bitsandbytes.ADAMW_8BIT,),
    continues=ADAM_FORMATS,
    entries=(EntrySpec("ADAMW_8BIT", "AdamW with each average in one byte a weight.", _LOWER_RATE),),
)

ADAM_8BIT = Declaration(
    name="Adam8bit",
    module="adamw",
    family="8-bit",
    positional={**_ADAM, "weight_decay": 0.0},
    keywords=_STATE,
    stands_for=(bitsandbytes.ADAM_8BIT,),
    continues=ADAM_FORMATS,
    entries=(EntrySpec("ADAM_8BIT", "ADAMW_8BIT with no decay by default, as in bitsandbytes.", _LOWER_RATE),),
)

ADEMAMIX_8BIT = Declaration(
    name="AdEMAMix8bit",
    module="ademamix",
    family="8-bit",
    positional={"lr": 1e-3, "betas": (0.9, 0.999)},
    keywords={"beta3": 0.9999, "alpha": 5.0, **bitsandbytes.NO_WARM_UPS, "eps": 1e-8, "weight_decay": 0.01, **_STATE},
    redefined=classic.ADEMAMIX.redefined,
    stands_for=(bitsandbytes.ADEMAMIX_8BIT,),
    continues=(bitsandbytes.ADEMAMIX_FORMAT,),
    entries=(EntrySpec("AdEMAMix_8BIT", "AdEMAMix with each average in one byte a weight.", _LOWER_RATE),),
)

LION_8BIT = Declaration(
    name="Lion8bit",
    module="lion",
    family="8-bit",
    positional={"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.0},
    keywords=_STATE,
    stands_for=(bitsandbytes.LION_8BIT,),
    continues=LION_FORMATS,
    entries=(
        EntrySpec(
            "LION_8BIT",
            "Lion with its momentum in one byte a weight.",
            {FOR_FINE_TUNING: {"learning_rate": 3e-5}, AS_ONETRAINER: {"beta2": 0.999}},
        ),
    ),
)
