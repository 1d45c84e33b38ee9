"""Warns, as a group takes its first step, of settings under which its weights cannot learn."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from stepforge.core.group_reader import Group
from stepforge.core.sharding import local_part
from stepforge.engine.freed import is_cut_short
from stepforge.errors import StepError
from stepforge.notices import await_first_step, warn
from stepforge.stages.maths import matrix_shape
from stepforge.stages.settings import Settings, ShapingSettings
from stepforge.storage.rounding import DROPPED_BITS, spacing

S = TypeVar("S")
CoreS = TypeVar("CoreS", bound=Settings)

_SAMPLES = 256  # from each tensor
_USUAL_STEP = 0.5  # of the rate, as noisy gradients shorten a normalised step
_MOST_STUCK = 0.25  # the share of the weights that may lose their steps
_MOST_STUCK_AT_FIRST = 0.95  # where the step is estimated, since it grows for as long as a few weights move
_HOPELESS_SHARE = 0.75
HOPELESS = "hopeless"  # the fault of a group that has so many stuck weights
_SHORT_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


class StallWatch(Generic[S]):
    """Checks each group once, on a sample of its weights, and warns once of each kind of fault.

    A weight is stuck if its step is below half of its dtype's spacing, so that rounding to nearest undoes it.
    """

    def __init__(self) -> None:
        self._built_with: dict[int, float] = {}  # by group, its rate before any warm-up
        self._rising: dict[int, float] = {}  # the latest rate, where the highest is not known
        self._judged: dict[int, int] = {}  # how many parameters the group had then
        self._frozen: dict[int, list[Tensor]] = {}  # those that were not trained then
        self.told: set[str] = set()

    def admit(self, group: Group) -> None:
        """Note a new group's rate, and have it checked at its next step."""
        self._built_with[id(group)] = float(group["lr"] or 0)
        self._judged.pop(id(group), None)

    def follow_load(self, group: Group, saved_rate: Any) -> None:
        """Forget the group's first rate if a checkpoint replaces it, since the saved rate may be from a warm-up."""
        if float(saved_rate or 0) != float(group["lr"] or 0):
            self._built_with[id(group)] = 0.0

    def _is_due(self, group: Group) -> bool:
        frozen = self._frozen.get(id(group), ())
        return self._judged.get(id(group)) != len(group["params"]) or any(param.requires_grad for param in frozen)

    def look(
        self,
        groups: Sequence[Group],
        settings_of: Callable[[Group], S],
        settings_for: Callable[[Tensor], S] | None = None,
    ) -> None:
        """Check the groups that are due. Call it before each step. A tensor's settings may differ from its group's."""
        await_first_step(None)
        due = [group for group in groups if self._is_due(group)]
        if due:
            for fault, message in self._faults([(group, settings_of(group)) for group in due], settings_for):
                if self.refuses(fault):
                    self._judged.clear()
                    raise StepError(message)
                if fault not in self.told:
                    self.told.add(fault)
                    warn(message)

    def _faults(
        self, due: list[tuple[Group, S]], settings_for: Callable[[Tensor], S] | None
    ) -> Iterator[tuple[str, str]]:
        # Groups of one rate count together, so that a small group of norm weights near 1 causes no warning by itself.
        by_rate: dict[float, list[tuple[Tensor, S]]] = defaultdict(list)
        for group, settings in due:
            trained = [p for p in group["params"] if p.requires_grad or p.grad is not None]
            self._frozen[id(group)] = [p for p in group["params"] if not p.requires_grad and p.grad is None]
            yield from self.blow_ups(trained, settings)
            if short := [p for p in trained if p.dtype in DROPPED_BITS and not self.keeps_steps(p, settings)]:
                rate = self._highest_rate(group, settings)
                if rate is None:
                    self._judged.pop(id(group), None)
                    continue
                by_rate[rate] += [(param, settings_for(param) if settings_for else settings) for param in short]
            self._judged[id(group)] = len(group["params"])
        for rate, tensors in by_rate.items():
            first, settings = tensors[0]
            share, estimates = self._stuck_share(rate, tensors), self.estimate(settings) is not None
            if share > (_MOST_STUCK_AT_FIRST if estimates else _MOST_STUCK):
                size = f"With lr times d at {rate:g}" if estimates else f"At a rate of {rate:g}"
                result = "d grows only while some move, so the run may stall" if estimates else "They will hardly learn"
                message = (
                    f"{size}, a step is too small to change about {share:.0%} of the {_SHORT_NAMES[first.dtype]} "
                    f"weights, which are rounded to the nearest. {result}. {self.cure(settings)}"
                )
                yield HOPELESS if share > _HOPELESS_SHARE and not estimates else "rounding", message

    def _highest_rate(self, group: Group, settings: S) -> float | None:
        """The rate after warm-up. None while a warm-up from 0 is still rising and no scheduler gives its end."""
        if (own := self.own_rate(settings)) is not None:
            return own
        now = self.rate(settings)
        highest = float(group.get("max_lr") or group.get("initial_lr") or self._built_with.get(id(group), now))
        if not highest or id(group) in self._rising:
            before, self._rising[id(group)] = self._rising.get(id(group), 0.0), now
            if not 0 < now <= before:
                return None
            highest = self._rising.pop(id(group))
        estimate = self.estimate(settings)
        return max(highest, now) * (1 if estimate is None else estimate)

    def _stuck_share(self, rate: float, tensors: list[tuple[Tensor, S]]) -> float:
        stuck = counted = 0.0
        for param, settings in tensors:
            weights = sample(param)
            if len(weights) and (step := _USUAL_STEP * rate * self.step_over_rate(param, weights, settings)):
                stuck += param.numel() * (spacing(weights, param.dtype) / 2 > step).float().mean().item()
                counted += param.numel()
        return stuck / counted if counted else 0.0

    # What differs between optimizers

    def rate(self, settings: S) -> float:
        raise NotImplementedError

    def keeps_steps(self, param: Tensor, settings: S) -> bool:
        """Whether steps below the spacing of 16-bit weights add up."""
        raise NotImplementedError

    def cure(self, settings: S) -> str:
        """The sentence that tells the user what to change."""
        raise NotImplementedError

    def refuses(self, fault: str) -> bool:
        """Whether the fault is an error, and not a warning. On our core it never is, as the user chose the rounding."""
        return False

    def own_rate(self, settings: S) -> float | None:
        """The optimizer's highest rate, if it ignores the group's."""
        return None

    def estimate(self, settings: S) -> float | None:
        """d, if the optimizer estimates its step size."""
        return None

    def step_over_rate(self, param: Tensor, weights: Tensor, settings: S) -> float:
        """How far a step moves a weight, compared with Adam's at the same rate. `weights` is a sample."""
        return 1.0

    def blow_ups(self, params: list[Tensor], settings: S) -> Iterator[tuple[str, str]]:
        """The name and message of each fault other than rounding."""
        yield from ()


class CoreWatch(StallWatch[CoreS]):
    """The watch of a class on our core. An algorithm whose step differs in size from Adam's has a subclass."""

    def rate(self, settings: CoreS) -> float:
        return settings.lr

    def keeps_steps(self, param: Tensor, settings: CoreS) -> bool:
        storage = settings.storage
        return bool(storage.stochastic_rounding or storage.master_weights or storage.kahan_sum)

    def cure(self, settings: CoreS) -> str:
        return "Switch on stochastic_rounding or master_weights, or train fp32 weights."

    def step_over_rate(self, param: Tensor, weights: Tensor, settings: CoreS) -> float:
        is_spectral = isinstance(settings, ShapingSettings) and settings.spectral_normalization
        return steady_step(matrix_shape(param.shape)[1] ** -0.5) if is_spectral and param.dim() > 1 else 1.0


def steady_step(rms: float) -> float:
    """`step_over_rate` for a step of this RMS, which noisy gradients do not shorten."""
    return rms / _USUAL_STEP


def sample(tensor: Any) -> Tensor:
    """Evenly spaced values of a tensor, in fp32 on the CPU. Empty if it is sparse or has no memory."""
    values = local_part(tensor)
    if values.layout is not torch.strided or not values.data_ptr() or is_cut_short(values):
        return torch.empty(0, dtype=torch.float32, device="cpu")
    return values.flatten()[:: values.numel() // _SAMPLES | 1].cpu().float()


def sample_rms(values: Tensor) -> float:
    return math.sqrt(values.square().sum().item() / max(1, len(values)))
