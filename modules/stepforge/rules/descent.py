"""The last stage of every rule."""

import math
from dataclasses import dataclass

from stepforge.rules.stage import Settings, Shape, Stage, Work, hoisted


@dataclass(frozen=True)
class Descend(Stage):
    """w = w - lr (decay w + u). Cautious decay acts only where u and w do not differ in sign."""

    decays: bool
    cautious: bool

    def numbers(self, settings: Settings, shape: Shape) -> dict[str, float]:
        # atan2(x, x) is pi / 4 where x / x is 1.
        scale = 4 / math.pi if settings.get("use_atan2") else 1.0
        return {"minus_decay": -settings["weight_decay"], "minus_scale": -scale}

    def apply(self, work: Work) -> None:
        weight = work.weight
        if self.decays:
            shrinking = weight * (work.update * weight >= 0) if self.cautious else weight
            weight.addcmul_(shrinking, hoisted(work.lr * work.numbers["minus_decay"]))
        size = work.lr * work.numbers["minus_scale"]
        weight.addcmul_(work.update, hoisted(size if work.gain is None else size * work.gain))
