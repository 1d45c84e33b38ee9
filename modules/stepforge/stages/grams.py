"""Functions of stacks of small Gram matrices, by matrix products alone. A decomposition would wait for the device."""

import torch
from torch import Tensor

from stepforge.stages.maths import TINY
from stepforge.stages.newton_schulz import polar_express

DAMPING = 1e-4  # as a share of the largest eigenvalue. Far less would drown in fp32's rounding

_ROUNDS, _SQUARINGS = 3, 3  # a 512th power, which finds an eigenvalue to 0.5% however close the others are
# The damping leaves singular values within a ratio of 100, which the first of these quintics is there to reach.
_QUINTICS = polar_express(8)[1:]
_REACH = 1.9  # the largest singular value that they are given. They diverge from about 2


def gram(wide: Tensor) -> Tensor:
    return wide @ wide.mT


def over_trace(grams: Tensor) -> Tensor:
    return grams / grams.diagonal(dim1=1, dim2=2).sum(1).clamp_(min=TINY).view(-1, 1, 1)


def largest_eigenvalue(grams: Tensor) -> Tensor:
    """The mean of the eigenvalues, each weighted by a high power of itself. It is [batch, 1, 1]."""
    power = over_trace(grams)
    for _ in range(_ROUNDS):
        for _ in range(_SQUARINGS):
            power = power @ power
        power = over_trace(power)
    return power.mul_(grams).sum((1, 2), keepdim=True)


def spectral_norm(grams: Tensor) -> Tensor:
    """The largest singular value of the matrices that have these Gram matrices."""
    return largest_eigenvalue(grams).clamp_(min=0).sqrt_()


def inverse_root(grams: Tensor, least_damping: float = TINY) -> Tensor:
    """(G + d I)^(-1/2), where d is `DAMPING` times G's largest eigenvalue, or `least_damping` if that is more."""
    largest = largest_eigenvalue(grams)
    damping = (largest * DAMPING).clamp_(min=least_damping)
    size = (largest + damping) / _REACH**2
    identity = torch.eye(grams.shape[1], dtype=grams.dtype, device=grams.device)
    left = torch.addcmul(grams, identity, damping).div_(size)  # root G root, which tends to I
    root = identity * size.rsqrt()
    for a, b, c in _QUINTICS:
        factor = torch.baddbmm(left, left, left, beta=b, alpha=c).add_(identity, alpha=a)
        root, left = factor @ root, factor @ left @ factor
    return root
