"""Adam's two moments with adv_optm's options, from which AdamW, ADOPT and Prodigy are put together."""

from stepforge.stages.descent import ATAN_SCALE
from stepforge.stages.momentum import AddSlowMomentum, Cautious, Grams, SummedMomentum, momentum
from stepforge.stages.second_moment import Normalise, SecondMoment
from stepforge.stages.settings import ShapingSettings
from stepforge.stages.spikes import LineSpikes
from stepforge.stages.stage import Stage


class KourkoutasSettings(ShapingSettings):
    """A second moment whose beta may follow each layer's gradient spikes (arXiv 2508.12996)."""

    beta2: float
    kourkoutas_beta: bool = False
    beta2_min: float = 0.0
    ema_alpha: float = 0.0
    tiny_spike: float = 0.0
    k_warmup_steps: float = 0
    k_gradual_warmup: bool = False
    k_logging: int = 0


class MomentSettings(KourkoutasSettings):
    beta1: float
    eps: float
    use_atan2: bool = False
    fisher_wd: bool = False
    nesterov: bool = False
    nesterov_coef: float | None = None
    grams_moment: bool = False
    cautious_mask: bool = False
    use_AdEMAMix: bool = False
    beta3_ema: float = 0.0
    alpha: float = 0.0
    Simplified_AdEMAMix: bool = False
    alpha_grad: float = 0.0


def first_moment(settings: MomentSettings) -> tuple[Stage, ...]:
    if settings.Simplified_AdEMAMix:
        return (SummedMomentum(settings.beta1, settings.alpha_grad, shrinks_lr=True),)
    fast: tuple[Stage, ...] = ()
    if settings.beta1 > 0:
        fast = (momentum(settings.beta1, nesterov=settings.nesterov, share=settings.nesterov_coef),)
        if settings.grams_moment:
            fast += (Grams(),)
        elif settings.cautious_mask:
            fast += (Cautious(),)
    return (AddSlowMomentum(fast, settings.beta3_ema, settings.alpha),) if settings.use_AdEMAMix else fast


def second_moment(settings: KourkoutasSettings, *, amsgrad: bool = False, waits: bool = False) -> SecondMoment:
    adapts, lines = settings.kourkoutas_beta, None
    if adapts and settings.tags.is_offset:
        tuning = (settings.ema_alpha, settings.tiny_spike, settings.k_warmup_steps)
        lines = LineSpikes(not settings.tags.is_lora_b, float(settings.k_gradual_warmup), *tuning)
    return SecondMoment(
        settings.beta2, kourkoutas=adapts, beta_min=settings.beta2_min, amsgrad=amsgrad, waits=waits, lines=lines
    )


def normalise(settings: MomentSettings, eps_scale: float = 1.0) -> Normalise:
    return Normalise(settings.eps * eps_scale, settings.use_atan2, settings.fisher_wd)


def step_scale(settings: MomentSettings) -> float:
    """Spectral scaling sets the step's size by itself."""
    return ATAN_SCALE if settings.use_atan2 and not settings.spectral_normalization else 1.0
