"""First moments, and the stages that reshape them."""

import torch
from torch import Tensor

from stepforge.stages.context import StepContext
from stepforge.stages.maths import TINY, log_of, size, total
from stepforge.stages.slots import Kind, Slot
from stepforge.stages.stage import Number, Stage, WholeTensorStage

EXP_AVG = Slot("exp_avg", Kind.SIGNED)
EXP_AVG_SLOW = Slot("exp_avg_slow", Kind.SIGNED)
MOMENTUM_BUFFER = Slot("momentum_buffer", Kind.SIGNED)
_SUM_OF_WEIGHTS = Slot("num_sum", Kind.SCALAR)


class Momentum(Stage):
    """m = beta m + (1 - beta) u. The update is m, or with Nesterov c m + (1 - c) u, where c is `share`.

    If u is `normed`, Nesterov scales it by the old |m|, to the size that the momentum has. With `waits`, a tensor's
    first step leaves m as it is.
    """

    beta: Number
    slot: Slot = EXP_AVG
    nesterov: bool = False
    share: Number = 0.0
    normed: bool = False
    waits: bool = False

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (self.slot,)

    def numbers(self) -> dict[str, float]:
        numbers = {f"{self.slot.name}_rate": 1 - self.beta}
        return {**numbers, "ahead": 1 - self.share} if self.nesterov else numbers

    def apply(self, step: StepContext) -> None:
        average, rate = step[self.slot], step.numbers[f"{self.slot.name}_rate"]
        fresh = average.abs().mul_(step.update) if self.nesterov and self.normed else step.update
        average.lerp_(step.update, rate * (step.steps_done > 0) if self.waits else rate)
        step.update = average.lerp(fresh, step.numbers["ahead"]) if self.nesterov else average


def momentum(
    beta: float, *, nesterov: bool, share: float | None = None, slot: Slot = EXP_AVG, normed: bool = False
) -> Momentum:
    """Plain or Nesterov momentum. In the latter, m's share of the update is beta unless another is given."""
    return Momentum(beta, slot, nesterov, beta if share is None else share, normed)


def _progress(step: StepContext, length: str) -> Tensor:
    """How much of a warm-up is over with this step. It counts the tensor's own steps, so a skipped one adds nothing."""
    return ((step.steps_done + 1) / step.numbers[length]).clamp(max=1)


def _log_beta_between(first: Tensor, last: Tensor, progress: Tensor) -> Tensor:
    """The log of the beta whose half-life lies that far between those of two others, which are given as logs."""
    return 1 / ((1 - progress) / first + progress / last)


class SummedMomentum(Stage):
    """m = beta m + u. With `adds_gradient` the update is m + alpha_grad u, as in Simplified AdEMAMix.

    `shrinks_lr` divides the rate by those weights' sum, (1 - beta^t) / (1 - beta) + alpha_grad. `warms_up` raises
    beta's half-life linearly from that of `first_beta`. `corrected` divides by the root of the momentum's weight.
    """

    beta: Number
    alpha_grad: Number
    slot: Slot = EXP_AVG
    adds_gradient: bool = True
    shrinks_lr: bool = False
    corrected: bool = False
    warms_up: bool = False
    first_beta: Number = 0.0
    warmup_steps: Number = 0.0

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (self.slot, _SUM_OF_WEIGHTS) if self.corrected else (self.slot,)

    def numbers(self) -> dict[str, float]:
        numbers = {"beta1": self.beta, "log_sum_beta": log_of(self.beta), "alpha_grad": self.alpha_grad}
        if self.warms_up:
            numbers |= {"first_log_beta1": log_of(self.first_beta), "beta1_warmup": self.warmup_steps}
        return numbers

    def apply(self, step: StepContext) -> None:
        numbers, count = step.numbers, step.steps_done + 1
        beta, log_beta = numbers["beta1"], numbers["log_sum_beta"]
        if self.warms_up:
            log_beta = _log_beta_between(numbers["first_log_beta1"], log_beta, _progress(step, "beta1_warmup"))
            beta = log_beta.exp()
        summed = step[self.slot].mul_(beta).add_(step.update)
        step.update = torch.addcmul(summed, step.update, numbers["alpha_grad"]) if self.adds_gradient else summed
        if self.shrinks_lr:
            step.lr = step.lr / (torch.expm1(count * log_beta) / torch.expm1(log_beta) + numbers["alpha_grad"])
        if self.corrected:
            step.amplify(step[_SUM_OF_WEIGHTS].mul_(beta).add_(1).rsqrt())


class AddSlowMomentum(Stage):
    """AdEMAMix: run the `fast` stages on u, and add alpha s, where s = beta s + (1 - beta) u.

    `raises_alpha` takes alpha linearly from 0 to its value, over `alpha_steps`. `raises_beta` does that for beta's
    half-life, from that of `first_beta`, over `beta_steps`.
    """

    fast: tuple[Stage, ...]
    beta: Number
    alpha: Number
    raises_alpha: bool = False
    alpha_steps: Number = 0.0
    raises_beta: bool = False
    beta_steps: Number = 0.0
    first_beta: Number = 0.0

    @property
    def elementwise(self) -> bool:
        return all(stage.elementwise for stage in self.fast)

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (EXP_AVG_SLOW, *(slot for stage in self.fast for slot in stage.slots))

    def numbers(self) -> dict[str, float]:
        numbers = {"slow_rate": 1 - self.beta, "slow_weight": self.alpha}
        if self.raises_alpha:
            numbers["t_alpha"] = self.alpha_steps
        if self.raises_beta:
            first, last = (min(log_of(beta), -TINY) for beta in (min(self.first_beta, self.beta), self.beta))
            numbers |= {"t_beta3": self.beta_steps, "first_log_beta3": first, "log_beta3": last}
        for stage in self.fast:
            numbers |= stage.numbers()
        return numbers

    def apply(self, step: StepContext) -> None:
        numbers = step.numbers
        rate, alpha = numbers["slow_rate"], numbers["slow_weight"]
        if self.raises_alpha:
            alpha = alpha * _progress(step, "t_alpha")
        if self.raises_beta:
            log_beta = _log_beta_between(numbers["first_log_beta3"], numbers["log_beta3"], _progress(step, "t_beta3"))
            rate = torch.expm1(log_beta).neg()
        slow = step[EXP_AVG_SLOW].lerp_(step.update, rate)
        for stage in self.fast:
            stage.apply(step)
        step.update = torch.addcmul(step.update, slow, alpha)


class Cautious(WholeTensorStage):
    """Keep the update where it agrees with the gradient, and divide by the share kept (arXiv 2411.16085).

    The share is k / n in adv_optm, and (k + 1) / n in pytorch_optimizer.
    """

    extra_kept: int = 0

    def apply(self, step: StepContext) -> None:
        step.update = cautious_part(step.update, step.grad, self.extra_kept)


def cautious_part(values: Tensor, guide: Tensor, extra_kept: int = 0) -> Tensor:
    """The values that agree with `guide` in sign, over their share of all."""
    kept = values.sign().mul_(guide.sign()).clamp_(min=0)  # the product of two small numbers underflows
    share = ((total(kept) + extra_kept) / size(kept)).clamp(min=0 if extra_kept else 1e-3)
    return kept.mul_(values).div_(share)


class Grams(Stage):
    """sign(g) |u| (arXiv 2412.17107)"""

    def apply(self, step: StepContext) -> None:
        step.update = step.update.abs().mul_(step.grad.sign())
