"""Prodigy's part in a tensor's step. The estimate itself is a shared statistic."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from stepforge.rules.stage import Kind, Settings, Shape, Slot, Stage, Work, hoisted, total


def beta3_of(settings: Settings) -> float:
    return math.sqrt(settings["beta2"]) if settings["beta3"] is None else float(settings["beta3"])


@dataclass(frozen=True)
class ScaleByDistance(Stage):
    """The averages see d g, and the rate is d lr."""

    def numbers(self, settings: Settings, shape: Shape) -> dict[str, float]:
        return {"d": settings["d"]}

    def apply(self, work: Work) -> None:
        work.update = work.update * work.numbers["d"]
        work.lr = work.lr * work.numbers["d"]


@dataclass(frozen=True)
class DistanceProbe(Stage):
    """On every `stride`-th weight, with c = lr d / d0: tally c g.(w0 - w), and |s|_1 after s = beta3 s + c g."""

    stride: int
    safeguard: bool

    @property
    def slots(self) -> tuple[Slot, ...]:
        return Slot("s", Kind.SAMPLED_SUM), Slot("p0", Kind.SAMPLED_START)

    def numbers(self, settings: Settings, shape: Shape) -> dict[str, float]:
        return {"growth": settings["d"] / settings["d0"], "beta3": beta3_of(settings)}

    def apply(self, work: Work) -> None:
        numbers, summed = work.numbers, work.state["s"]
        grad, weight = (self._samples(values, summed.shape[2]) for values in (work.grad, work.weight))
        scale = hoisted(numbers["growth"] * work.lr)
        work.tally["d_numerator"] = scale * total((work.state["p0"] - weight).mul_(grad))
        summed.mul_(numbers["beta3"]).addcmul_(grad, numbers["growth"] * numbers["d"] if self.safeguard else scale)
        work.tally["d_denominator"] = total(summed.abs())

    def _samples(self, values: Tensor, count: int) -> Tensor:
        values = values.flatten(1)[:, None]
        if not torch.compiler.is_compiling():
            return values[:, :, : count * self.stride : self.stride].contiguous()
        # A slice would tie the graph to the example's length. Inductor's C++ tiles a fused strided read badly.
        picked = values[:, :, torch.arange(count, device=values.device) * self.stride]
        return hoisted(picked) if values.is_cpu else picked
