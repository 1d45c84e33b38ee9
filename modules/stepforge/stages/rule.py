"""A rule is the chain of stages that steps tensors of one shape."""

from typing import NamedTuple

from stepforge.stages.descent import Descend
from stepforge.stages.gradient import CoupledDecay, Negate
from stepforge.stages.settings import Settings
from stepforge.stages.stage import Stage


class Rule(NamedTuple):
    """`assemble` makes the usual kind. A rule that moves the weights in its own way lists its stages itself."""

    stages: tuple[Stage, ...]
    settings: Settings

    def then(self, *stages: Stage) -> "Rule":
        """With stages that see the new weights, as an average of them must."""
        return Rule((*self.stages, *stages), self.settings)


def assemble(
    settings: Settings, *stages: Stage | None, scale: float = 1.0, coupled: bool = False, has_rate: bool = False
) -> Rule:
    """Run the stages that are not None, then w = w - lr (weight_decay w + scale u).

    `coupled` decay goes into the gradient instead. With `has_rate`, the stages have put the rate into u.
    """
    decays = settings.decays
    first = (
        Negate() if settings.maximize else None,
        CoupledDecay(settings.weight_decay) if decays and coupled else None,
    )
    last = Descend(
        decay=settings.weight_decay,
        pull=settings.centered_wd,
        scale=scale,
        decays=decays and not coupled,
        cautious=settings.cautious_wd,
        centred=bool(settings.centered_wd),
        has_rate=has_rate,
    )
    return Rule((*filter(None, [*first, *stages]), last), settings)
