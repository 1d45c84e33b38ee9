"""What the stages of a rule read and write during one step."""

from collections.abc import Callable, Mapping

from torch import Tensor

from stepforge.stages.slots import Slot

_FIELDS = """weight grad update root steps_done lr state numbers given tally as_stored normal uniform gain root_bias
variance decay_scale decay_along rate_factor active adapted_rate"""


class StepContext:
    """One batch of parameters on its way through the stages. `step[slot]` is a slot's value.

    Tensors are [batch, rows, columns], and values that hold for a whole tensor are [batch, 1, 1]. A stage may
    change `weight`, its slots and its own temporaries in place. `grad` and `update` may share memory with the
    user's gradient or with a slot, so a stage replaces them instead.
    """

    __slots__ = tuple(_FIELDS.split())  # so that assigning to a misspelt name is an error

    weight: Tensor
    grad: Tensor
    update: Tensor  # starts as the gradient; the last stage subtracts lr times `gain` times it from the weights
    root: Tensor  # set by SecondMoment, until Normalise divides by it
    steps_done: Tensor  # 0 in a tensor's first step
    lr: Tensor  # scales the update and the decay
    state: dict[str, Tensor]  # the slots' values by name
    numbers: Mapping[str, Tensor]  # what the stages' `numbers` returned
    given: Mapping[str, Tensor]  # per-tensor values that the optimizer's trackers supply
    tally: dict[str, Tensor]  # per-tensor sums for those trackers
    as_stored: Callable[[Slot, Tensor], Tensor]  # what a slot would give back for a value
    normal: Callable[[int, int], Tensor]  # standard normal draws, [batch, rows, columns]
    uniform: Callable[[int], Tensor]  # the numbered draw from (-1, 1), one value a weight

    def __init__(self) -> None:
        self.gain: Tensor | None = None  # scales the update alone
        self.root_bias: Tensor | None = None  # what `root` falls short by
        self.variance: tuple[Tensor, ...] = ()  # the momentum's: an element's, or a row's and a column's
        self.decay_scale: Tensor | None = None
        self.decay_along: dict[str, Tensor] = {}  # what decay subtracts, in place of the "weight" or its "drift"
        self.rate_factor: Tensor | None = None  # what the group's rate has been multiplied by for this tensor
        self.active: Tensor | None = None  # false in a step that only fills the averages
        self.adapted_rate: Tensor | None = None  # 1 - beta2, where Kourkoutas-beta sets it
        self.tally = {}

    def __getitem__(self, slot: Slot) -> Tensor:
        return self.state[self._listed(slot)]

    def __setitem__(self, slot: Slot, values: Tensor) -> None:
        self.state[self._listed(slot)] = values

    def __contains__(self, slot: Slot) -> bool:
        return slot.name in self.state

    def _listed(self, slot: Slot) -> str:
        if slot.name not in self.state:
            raise KeyError(f"{slot.name!r} is not among the `slots` of this pass's stages. List it there.")
        return slot.name

    def release_temporaries(self) -> None:
        for name in ("grad", "update"):
            if hasattr(self, name):
                delattr(self, name)

    def replace_rate(self, rate: Tensor) -> None:
        """For a rule that has its own in place of the group's."""
        self.lr = rate if self.rate_factor is None else rate * self.rate_factor

    def unless_idle(self, factor: Tensor) -> Tensor:
        return factor if self.active is None else factor * self.active

    def amplify(self, factor: Tensor) -> None:
        """Scale the final step without a pass over the update."""
        self.gain = factor if self.gain is None else self.gain * factor

    def apply_gain(self) -> None:
        """For a stage that needs the update at its true size."""
        if self.gain is not None:
            self.update, self.gain = self.update * self.gain, None
