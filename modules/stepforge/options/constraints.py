"""Rules that involve more than one option."""

from collections.abc import Mapping
from typing import Any

from stepforge.errors import ConfigError

# (kept, switched off), as adv_optm settles them.
CLASHES = (
    ("Simplified_AdEMAMix", "use_AdEMAMix"),
    ("Simplified_AdEMAMix", "grams_moment"),
    ("Simplified_AdEMAMix", "cautious_mask"),
    ("Simplified_AdEMAMix", "nesterov"),
    ("grams_moment", "cautious_mask"),
    ("adam_grams_moment", "adam_cautious_mask"),
    ("normuon_variant", "use_atan2"),
    ("spectral_normalization", "rms_rescaling"),
)
# In AdaMuon atan2 acts after the orthogonalisation, where summed momentum does it no harm.
ELEMENTWISE_CLASHES = (*CLASHES, ("Simplified_AdEMAMix", "use_atan2"))


def overruled(settings: Mapping[str, Any]) -> dict[str, str]:
    """The switches that must go off, each with the sentence that tells the user."""
    losers: dict[str, str] = {}
    for kept, lost in CLASHES if "ns_steps" in settings else ELEMENTWISE_CLASHES:
        if settings.get(kept) and settings.get(lost) and kept not in losers:
            losers.setdefault(lost, f"{lost} does not work with {kept}, so {lost} is switched off.")
    return losers


def check_together(settings: Mapping[str, Any]) -> None:
    for prefix in ("", "adam_"):
        if settings.get(f"{prefix}kourkoutas_beta"):
            highest, lowest = settings[f"{prefix}beta2"], settings[f"{prefix}beta2_min"]
            if highest <= lowest:
                raise ConfigError(
                    f"{prefix}kourkoutas_beta needs beta2 ({highest}) to be above {prefix}beta2_min ({lowest})."
                )
    if settings.get("Simplified_AdEMAMix") and settings.get("beta1") == 0 and "ns_steps" not in settings:
        raise ConfigError("Simplified_AdEMAMix needs beta1 to be above 0.")
    if settings.get("beta1_warmup") and settings["min_beta1"] is None:
        raise ConfigError("beta1_warmup needs a min_beta1 to start from.")
