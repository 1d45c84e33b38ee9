"""Each algorithm as a chain of stages, chosen by its settings."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from stepforge.rules import adaptive, gradient, momentum, muon, prodigy, sign
from stepforge.rules.descent import Descend
from stepforge.rules.stage import Settings, Shape, Stage, matrix_shape


@dataclass(frozen=True)
class Rule:
    """A tensor's stages, and the settings that their numbers come from."""

    stages: tuple[Stage, ...]
    settings: Settings


def _rule(settings: Settings, *stages: Stage | None) -> Rule:
    # A compiled step always decays, so that a schedule which leaves zero needs no new graph.
    decays = bool(settings["compiled_optimizer"] or settings["weight_decay"])
    return Rule((*filter(None, stages), Descend(decays, settings["cautious_wd"])), settings)


def _gradient_stages(settings: Settings) -> Iterable[Stage]:
    if settings.get("approx_mars"):
        yield gradient.MarsCorrection()
    if settings.get("clip_threshold"):
        yield gradient.ClipGradient()
    if settings["orthogonal_gradient"]:
        yield gradient.OrthoGrad()


def _adam_momentum(settings: Settings) -> tuple[Stage, ...]:
    if settings.get("Simplified_AdEMAMix"):
        return (momentum.SummedMomentum(shrinks_lr=True),)
    fast: tuple[Stage, ...] = ()
    if settings["beta1"] > 0:
        fast = (momentum.Momentum(),)
        if settings["grams_moment"]:
            fast += (momentum.Grams(),)
        elif settings["cautious_mask"]:
            fast += (momentum.Cautious(),)
    return (momentum.AdEMAMix(fast),) if settings["use_AdEMAMix"] else fast


def _lion_k(settings: Settings, shape: Shape) -> Stage:
    return sign.LionK(sign.automatic_kappa(shape) if settings["auto_kappa_p"] else settings["kappa_p"])


def _probe(settings: Settings) -> Stage | None:
    # Once d is frozen a compiled step probes one scratch element, which keeps it on the same graph.
    if settings["frozen"] and not settings["compiled_optimizer"]:
        return None
    return prodigy.DistanceProbe(settings["slice_p"], settings["safeguard_warmup"])


def adamw(settings: Settings, shape: Shape) -> Rule:
    return _rule(
        settings,
        *_gradient_stages(settings),
        adaptive.SecondMoment(kourkoutas=settings["kourkoutas_beta"]),
        *_adam_momentum(settings),
        adaptive.BiasCorrection() if settings["use_bias_correction"] else None,
        adaptive.Normalise(settings["use_atan2"]),
    )


def adopt(settings: Settings, shape: Shape) -> Rule:
    atan2 = settings["use_atan2"]
    return _rule(
        settings,
        adaptive.SeedSecondMoment(),
        *_gradient_stages(settings),
        adaptive.DelayedSecondMoment(kourkoutas=settings["kourkoutas_beta"], waits=not atan2),
        adaptive.Normalise(atan2),
        None if atan2 else adaptive.ClipUpdate(),
        *_adam_momentum(settings),
    )


def simplified_ademamix(settings: Settings, shape: Shape) -> Rule:
    corrected = settings["use_bias_correction"]
    return _rule(
        settings,
        *_gradient_stages(settings),
        adaptive.SecondMoment(kourkoutas=settings["kourkoutas_beta"]),
        momentum.SummedMomentum(shrinks_lr=True, warms_up=bool(settings["beta1_warmup"]), corrected=corrected),
        adaptive.RunningBiasCorrection() if corrected else None,
        adaptive.Normalise(),
    )


def prodigy_adam(settings: Settings, shape: Shape) -> Rule:
    return _rule(
        {**settings, "eps": settings["eps"] * settings["d"]},
        *_gradient_stages(settings),
        prodigy.ScaleByDistance(),
        adaptive.SecondMoment(kourkoutas=settings["kourkoutas_beta"]),
        *_adam_momentum(settings),
        adaptive.Normalise(settings["use_atan2"]),
        _probe(settings),
    )


def lion(settings: Settings, shape: Shape) -> Rule:
    estimates = "d" in settings
    return _rule(
        settings,
        *_gradient_stages(settings),
        prodigy.ScaleByDistance() if estimates else None,
        momentum.LionMomentum(),
        _lion_k(settings, shape),
        momentum.Cautious() if settings["cautious_mask"] else None,
        _probe(settings) if estimates else None,
    )


def sign_sgd(settings: Settings, shape: Shape) -> Rule:
    return _rule(
        {**settings, "beta1": settings["momentum"]},
        *_gradient_stages(settings),
        momentum.SummedMomentum(adds_gradient=settings["Simplified_AdEMAMix"]) if settings["momentum"] else None,
        _lion_k(settings, shape),
    )


def _orthogonal_rule(settings: Settings, shape: Shape, before: Stage | None, *after: Stage | None) -> Rule:
    spectral = settings["spectral_normalization"]
    if spectral:
        # Decay follows the schedule but not the rate's size, and the epsilons follow the layer's size.
        (rows, columns), depth = matrix_shape(shape), settings["n_layers"]
        settings = {
            **settings,
            "weight_decay": settings["weight_decay"] / columns / (settings["spectral_base_lr"] or 1),
            "ns_eps": math.sqrt(columns / rows) / depth,
            "eps": 1 / math.sqrt(rows * columns) / depth,
        }
    summed = settings["Simplified_AdEMAMix"]
    slot = "momentum_buffer"
    return _rule(
        settings,
        *_gradient_stages(settings),
        momentum.SummedMomentum(slot) if summed else momentum.Momentum(slot, settings["nesterov"]),
        before,
        muon.Orthogonalise(
            steps=settings["ns_steps"],
            coefficients=None if settings["accelerated_ns"] else tuple(settings["ns_coeffs"]),
            least=settings["cns_a_bound"],
            eps=settings["ns_eps"],
            damped=spectral,
            rank=settings["ortho_rank"] if settings["low_rank_ortho"] else 0,
        ),
        *after,
        muon.SpectralRescale() if spectral else muon.Rescale(settings["rms_rescaling"]),
    )


def plain_muon(settings: Settings, shape: Shape) -> Rule:
    return _orthogonal_rule(settings, shape, None, muon.NorMuon() if settings["normuon_variant"] else None)


def adamuon(settings: Settings, shape: Shape) -> Rule:
    project = sign.ProjectByShape() if settings["auto_projection"] else sign.Project(settings["kappa_p"])
    if settings["normuon_variant"]:
        by_rows = {**settings, "beta2_normuon": settings["beta2"], "normuon_eps": settings["eps"]}
        return _orthogonal_rule(by_rows, shape, project, muon.NorMuon())
    second_moment = adaptive.SecondMoment("second_momentum_buffer")
    return _orthogonal_rule(settings, shape, project, second_moment, adaptive.Normalise(settings["use_atan2"]))
