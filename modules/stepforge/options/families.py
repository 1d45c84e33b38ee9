"""The options that only one family on our core has. They go in a config's `extra`, as in released presets."""

from dataclasses import dataclass

from stepforge.options.option import NON_NEGATIVE, POSITIVE, declared, option


@dataclass(kw_only=True)
class _EightBit:
    """8-bit state"""

    min_8bit_size: int = option("Least 8-bit size", "Smaller tensors keep 32-bit state.", NON_NEGATIVE)
    is_paged: bool = option(
        "Paged", "Keeps the state of tensors with 100,000 weights or more in RAM, once the card is nearly full."
    )


@dataclass(kw_only=True)
class _ScheduleFree:
    """Schedule-free"""

    warmup_steps: int = option("Own warm-up", "Steps over which it raises its rate by itself.", NON_NEGATIVE)
    r: float = option("Weighting power", "Weights step t by t^r in the average of the weights.")
    weight_lr_power: float = option(
        "Rate power", "Weights each step by its rate to this power, if the rate varies.", NON_NEGATIVE
    )
    silent_sgd_phase: bool = option("Wait at first", "Moves no weight until the variance is trusted.")


@dataclass(kw_only=True)
class _ProdigyPlus:
    """Prodigy + Schedule-Free"""

    use_schedulefree: bool = option("Schedule-free", "When off, it is Prodigy with momentum.")
    schedulefree_c: float = option(
        "Averaging factor", "Higher values favour recent weights. 0 is off.", NON_NEGATIVE, needs="use_schedulefree"
    )
    split_groups: bool = option("d for each group", "Estimates d apart for each parameter group.")
    split_groups_mean: bool = option("Mean of the groups' d", "Steps all groups by it.", needs="split_groups")
    use_speed: bool = option("SPEED", "Estimates d in a simpler way, with less state.")
    weight_decay_by_lr: bool = option("Decay follows d", "Multiplies the decay by the adapted rate.")
    factored: bool = option("Factored", "Keeps the second moment as rows and columns.", needs="not use_focus")
    factored_fp32: bool = option("Factors in fp32", "Keeps those rows and columns in fp32.", needs="factored")
    use_stableadamw: bool = option("StableAdamW", "Limits each update's RMS.", needs="eps")
    use_adopt: bool = option("ADOPT", "Divides by the second moment from before this gradient.")
    use_cautious: bool = option("Cautious", "Drops the parts of the update that oppose the gradient.")
    use_grams: bool = option("Grams", "Takes the update's sign from the gradient.", needs="not use_cautious")
    use_orthograd: bool = option("OrthoGrad", "Removes the part of the update that only scales the weights.")
    use_focus: bool = option("FOCUS", "Steps by signs, with a pull towards a running mean of the weights.")


@dataclass(kw_only=True)
class _Automagic:
    """Automagic"""

    min_lr: float = option("Lowest rate", "The least that a weight's own rate may fall to.", POSITIVE)
    max_lr: float = option("Highest rate", "The most that a weight's own rate may rise to.", POSITIVE)
    lr_bump: float = option("Rate step", "What a weight's rate gains or loses in a step.", NON_NEGATIVE)


FAMILY_OPTIONS = {
    name: each
    for family in (_EightBit, _ScheduleFree, _ProdigyPlus, _Automagic)
    for name, each in declared(family, family.__doc__ or "").items()
}
