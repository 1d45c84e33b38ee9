"""Rewrites other libraries' checkpoints in our terms. They name no algorithm, so they are known by their keys."""

from collections.abc import Mapping, Sequence
from typing import Any

from stepforge.core.checkpoint.foreign.bitsandbytes import (
    BNB_ADAM as BNB_ADAM,
    BNB_ADEMAMIX as BNB_ADEMAMIX,
    BNB_LION as BNB_LION,
)
from stepforge.core.checkpoint.foreign.came import ONETRAINER_CAME as ONETRAINER_CAME
from stepforge.core.checkpoint.foreign.compensated import (
    OPTIMI_LION as OPTIMI_LION,
    SIMPLETUNER_BF16 as SIMPLETUNER_BF16,
)
from stepforge.core.checkpoint.foreign.layout import Layout
from stepforge.core.checkpoint.foreign.schedule_free import (
    FREE_ADAMW as FREE_ADAMW,
    FREE_RADAM as FREE_RADAM,
    FREE_SGD as FREE_SGD,
    PRODIGY_PLUS as PRODIGY_PLUS,
)
from stepforge.core.checkpoint.foreign.simple import (
    JORDAN_MUON as JORDAN_MUON,
    LION_PYTORCH as LION_PYTORCH,
    PRODIGYOPT as PRODIGYOPT,
    TORCH_MUON as TORCH_MUON,
    TRANSFORMERS_ADAFACTOR as TRANSFORMERS_ADAFACTOR,
)

# The first match holds, so those with the fewest keys come last.
_LAYOUTS = (
    *(PRODIGY_PLUS, PRODIGYOPT, FREE_RADAM, FREE_ADAMW, FREE_SGD, TRANSFORMERS_ADAFACTOR, TORCH_MUON),
    *(ONETRAINER_CAME, JORDAN_MUON, OPTIMI_LION, SIMPLETUNER_BF16, BNB_ADEMAMIX, BNB_LION, BNB_ADAM, LION_PYTORCH),
)


def layout_of(group: Mapping[str, Any], states: Sequence[Any]) -> Layout | None:
    held = [state for state in states if isinstance(state, Mapping) and state]
    return next((layout for layout in _LAYOUTS if layout.recognises(group, held)), None)
