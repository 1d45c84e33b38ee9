"""The optimizer classes."""

from stepforge.optimizers.adam import AdamW_adv, Adopt_adv, Simplified_AdEMAMix
from stepforge.optimizers.muon import AdaMuon_adv, Muon_adv
from stepforge.optimizers.prodigy import Lion_Prodigy_adv, Prodigy_adv
from stepforge.optimizers.shell import CoreOptimizer
from stepforge.optimizers.sign import Lion_adv, SignSGD_adv

__all__ = [
    "AdaMuon_adv",
    "AdamW_adv",
    "Adopt_adv",
    "CoreOptimizer",
    "Lion_Prodigy_adv",
    "Lion_adv",
    "Muon_adv",
    "Prodigy_adv",
    "SignSGD_adv",
    "Simplified_AdEMAMix",
]
