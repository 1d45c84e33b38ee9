"""A stage that takes a LoRA's two matrices together. Each of them is called a factor."""

from collections.abc import Callable, Generator
from typing import NamedTuple, Protocol

from torch import Tensor

from stepforge.stages.context import StepContext
from stepforge.stages.stage import WholeTensorStage


class Joint(NamedTuple):
    """A request to call `function` once for all the factors of a rank. It is answered with the asker's own rows."""

    function: Callable[..., Tensor]
    stacks: tuple[Tensor, ...]  # a row a factor, in a shape that depends on the rank alone


def jointly(function: Callable[..., Tensor], *stacks: Tensor) -> Joint:
    return Joint(function, stacks)


class Factors(Protocol):
    """One batch of factors, as it is before the step. Each call stacks new copies, so drop them once they are used."""

    def stored(self) -> StepContext:
        """With the `weight`, the stage's slots, `steps_done` and the `numbers`."""

    def incoming(self) -> StepContext:
        """With the `update` that the earlier stages give, and the `grad` after any clipping."""

    def partners(self, stack: Tensor) -> Joint:
        """A request for the rows that each factor's partner passes at this point."""


Preparation = Generator[Joint, Tensor, tuple[Tensor, dict[str, Tensor]]]


class PairStage(WholeTensorStage):
    """Works in two parts, so that a pair is read whole before any of it is written.

    `prepare` is a generator. The engine runs one for each batch side by side, and answers their requests together, so
    all must make the same requests in the same order. It calls `incoming` once, and returns the new update and the
    values that `apply` then finds in `step.given`. Some other stage, such as a momentum, must come first.

    A factor whose gradient is bad or missing takes part too, and its result is dropped. So a partner may be given only
    what follows from `stored`.
    """

    multiplies_matrices = True
    needs_rows = True

    def prepare(self, factors: Factors) -> Preparation:
        raise NotImplementedError
