"""Second moments: Adam's, ADOPT's, and the division by their root."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stepforge.rules.stage import TINY, Kind, Settings, Shape, Slot, Stage, Work, blend_, hoisted, log_of


@dataclass(frozen=True)
class SecondMoment(Stage):
    """v = beta2 v + (1 - beta2) u^2. Kourkoutas-beta moves beta2 towards its minimum by the layer's spike."""

    slot: str = "exp_avg_sq"
    kourkoutas: bool = False

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot(self.slot, Kind.POSITIVE),)

    @property
    def tallies_gradient(self) -> bool:
        return self.kourkoutas

    @property
    def wants(self) -> tuple[str, ...]:
        return ("spike",) if self.kourkoutas else ()

    def numbers(self, settings: Settings, shape: Shape) -> dict[str, float]:
        numbers = {"rate2": 1 - settings["beta2"]}
        if self.kourkoutas:
            numbers["beta2_span"] = settings["beta2"] - settings["beta2_min"]
        return numbers

    def rate(self, work: Work) -> Tensor:
        if self.kourkoutas:
            return work.numbers["rate2"] + work.numbers["beta2_span"] * work.given["spike"]
        return work.numbers["rate2"]

    def apply(self, work: Work) -> None:
        work.root = blend_(work.state[self.slot], work.update * work.update, self.rate(work)).sqrt()


@dataclass(frozen=True)
class SeedSecondMoment(Stage):
    """ADOPT starts v at the first gradient's square."""

    def apply(self, work: Work) -> None:
        seed = work.as_stored("exp_avg_sq", work.grad * work.grad)
        work.state["exp_avg_sq"] = torch.where(work.steps_done == 0, seed, work.state["exp_avg_sq"])


@dataclass(frozen=True)
class DelayedSecondMoment(SecondMoment):
    """ADOPT divides by the v from before this gradient. With `waits`, its first step only seeds v."""

    waits: bool = True

    def apply(self, work: Work) -> None:
        average, rate = work.state[self.slot], self.rate(work)
        if self.waits:
            started = work.steps_done > 0
            rate, work.lr = rate * started, work.lr * started
            if self.kourkoutas:
                work.tally["grad_sq"] = work.tally["grad_sq"] * started
        work.root = average.sqrt()
        blend_(average, work.update * work.update, rate)


@dataclass(frozen=True)
class ClipUpdate(Stage):
    """Clamp each element to ADOPT's bound for this step."""

    @property
    def wants(self) -> tuple[str, ...]:
        return ("bound",)

    def apply(self, work: Work) -> None:
        bound = work.given["bound"]
        work.update = torch.minimum(work.update, bound).clamp_(min=-bound)


@dataclass(frozen=True)
class BiasCorrection(Stage):
    """Divide m by 1 - beta1^t and v by 1 - beta2^t."""

    def numbers(self, settings: Settings, shape: Shape) -> dict[str, float]:
        return {"log_beta1": log_of(settings["beta1"]), "log_beta2": log_of(settings["beta2"])}

    def apply(self, work: Work) -> None:
        step = work.steps_done + 1
        work.amplify(-1 / torch.expm1(step * work.numbers["log_beta1"]))
        work.root_bias = torch.expm1(step * work.numbers["log_beta2"]).neg().sqrt()


@dataclass(frozen=True)
class RunningBiasCorrection(Stage):
    """Divide v by the sum of the weights that went into it, which follows a scheduled beta2."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("den_sum", Kind.SCALAR),)

    def apply(self, work: Work) -> None:
        weights = work.state["den_sum"]
        work.root_bias = weights.add_((1 - weights) * work.numbers["rate2"]).sqrt()


@dataclass(frozen=True)
class Normalise(Stage):
    """u / (root(v) + eps), or atan2(u, root(v))."""

    atan2: bool = False

    def numbers(self, settings: Settings, shape: Shape) -> dict[str, float]:
        return {"eps": max(settings["eps"], TINY)}

    def apply(self, work: Work) -> None:
        root, bias, eps = work.root, work.root_bias, work.numbers["eps"]
        del work.root
        if self.atan2:
            work.update = torch.atan2(work.update, root if bias is None else root.div_(hoisted(bias)))
            return
        if bias is not None:  # moving the bias out of the divisor saves a pass
            eps = hoisted((eps * bias).clamp(min=TINY))
            work.amplify(bias)
        work.update = work.update / root.add_(eps)
