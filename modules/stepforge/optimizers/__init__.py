"""The optimizer classes. Each declaration in `stepforge.registry` names its class and its file."""

from importlib import import_module
from typing import TYPE_CHECKING

from stepforge.core.optimizer import CoreOptimizer as CoreOptimizer
from stepforge.registry import DECLARATIONS

if TYPE_CHECKING:  # for editors and type checkers only
    from stepforge.optimizers.adafactor import Adafactor as Adafactor
    from stepforge.optimizers.adamuon import AdaMuon_adv as AdaMuon_adv
    from stepforge.optimizers.adamw import (
        Adam as Adam,
        Adam8bit as Adam8bit,
        AdamW as AdamW,
        AdamW8bit as AdamW8bit,
        AdamW_adv as AdamW_adv,
    )
    from stepforge.optimizers.adamw_bf16 import AdamWBF16 as AdamWBF16
    from stepforge.optimizers.ademamix import AdEMAMix as AdEMAMix, AdEMAMix8bit as AdEMAMix8bit
    from stepforge.optimizers.adopt import Adopt_adv as Adopt_adv
    from stepforge.optimizers.automagic import Automagic as Automagic
    from stepforge.optimizers.came import CAME as CAME
    from stepforge.optimizers.lion import Lion as Lion, Lion8bit as Lion8bit, Lion_adv as Lion_adv
    from stepforge.optimizers.mars import MARS as MARS
    from stepforge.optimizers.muon import Muon as Muon, Muon_adv as Muon_adv
    from stepforge.optimizers.prodigy.classes import (
        Lion_Prodigy_adv as Lion_Prodigy_adv,
        Prodigy as Prodigy,
        Prodigy_adv as Prodigy_adv,
    )
    from stepforge.optimizers.prodigy.plus import ProdigyPlusScheduleFree as ProdigyPlusScheduleFree
    from stepforge.optimizers.schedule_free.classes import (
        AdamWScheduleFree as AdamWScheduleFree,
        RAdamScheduleFree as RAdamScheduleFree,
        SGDScheduleFree as SGDScheduleFree,
    )
    from stepforge.optimizers.sign_sgd import SignSGD_adv as SignSGD_adv
    from stepforge.optimizers.simplified_ademamix import Simplified_AdEMAMix as Simplified_AdEMAMix
    from stepforge.optimizers.sink_sgd import SinkSGD_adv as SinkSGD_adv
    from stepforge.optimizers.soap import SOAP as SOAP
else:
    # All at once, so that every slot is declared before any state is read.
    globals().update(
        {name: getattr(import_module(f"{__name__}.{each.module}"), name) for name, each in DECLARATIONS.items()}
    )
    __all__ = sorted(["CoreOptimizer", *DECLARATIONS])
