"""One thing that went wrong in a run."""

from collections.abc import Sequence
from dataclasses import dataclass

from stepforge.diagnostics.history import Layer


@dataclass(frozen=True)
class Finding:
    kind: str
    title: str
    evidence: str
    cure: str
    overrides: tuple[str, ...] = ()  # the cure as settings, where they are sure to act on the right layers
    layers: Sequence[Layer] = ()

    @property
    def advice(self) -> list[str]:
        """The cure, and its settings if it has some, each with its label."""
        return [f"Cure: {self.cure}", *[f"Setting: {' '.join(self.overrides)}"] * bool(self.overrides)]
