"""Approximate orthogonalisation of a batch of matrices, in bf16."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from stepforge.stages.context import StepContext
from stepforge.stages.maths import TINY, orthonormal
from stepforge.stages.stage import WholeTensorStage

Polynomial = tuple[float, float, float]  # a, b, c of a x + b x^3 + c x^5

# From this aspect ratio on, two iterations on the small Gram matrix cost less than two on the matrix itself.
_GRAM_ASPECT = 2

# From Amsel, Persson, Musco and Gower, "The Polar Express", arXiv 2505.16932. Later iterations repeat the last.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
_POLAR_MARGIN = 1.01  # each quintic is steep just beyond its interval, where rounding may leave a singular value


class Orthogonalise(WholeTensorStage):
    """Move the update's singular values towards 1. With a `rank`, only within a random sketch of its range."""

    multiplies_matrices = True
    needs_rows = True
    input_is_bf16 = True

    steps: int
    coefficients: Polynomial | None  # None is the accelerated iteration
    eps: float
    damped: bool
    least: float | None = None  # the least singular value that the accelerated iteration assumes
    rank: int = 0
    polar_express: bool = False  # in place of either

    def apply(self, step: StepContext) -> None:
        matrices = step.update
        del step.update
        rows, columns = matrices.shape[1:]
        if self.polar_express:
            polynomials = polar_express(self.steps)
        elif self.coefficients is None:
            polynomials = chebyshev_cubics(self.steps, self.least or least_singular_value(rows, columns))
        else:
            polynomials = [self.coefficients] * self.steps
        if not self.rank:
            step.update = orthogonalise(matrices, polynomials, self.eps, damped=self.damped)
            return
        matrices = matrices.float().nan_to_num_(0, 0, 0)  # QR must not see a skipped tensor's NaNs
        basis = orthonormal(matrices @ step.normal(columns, min(self.rank, rows, columns)))
        inner = orthogonalise(basis.mT @ matrices, polynomials, self.eps, damped=self.damped)
        step.update = basis.bfloat16() @ inner


def jordan_iteration(eps: float, *, damped: bool, polar_express: bool = False) -> Orthogonalise:
    """The five quintic steps of Keller Jordan's Muon."""
    return Orthogonalise(5, (3.4445, -4.775, 2.0315), eps, damped, polar_express=polar_express)


def polar_express(steps: int) -> list[Polynomial]:
    """The paper's quintics with its safety factors: one on the input, and one on each but the limit."""
    last = len(_POLAR_EXPRESS) - 1
    quintics = []
    for step in range(steps):
        a, b, c = _POLAR_EXPRESS[min(step, last)]
        shrink = _POLAR_MARGIN ** -((step == 0) + (step < last))
        quintics.append((a * shrink, b * shrink**3, c * shrink**5))
    return quintics


def aspect_scale(rows: int, columns: int) -> float:
    """Gives an orthogonal matrix of any height an RMS of 1 / root(columns)."""
    return math.sqrt(max(1, rows / columns))


def chebyshev_cubics(steps: int, least: float) -> list[Polynomial]:
    """Each cubic is the one closest to 1 on the interval that the singular values are known to lie in.

    From Grishina et al., "Accelerating Newton-Schulz Iteration for Orthogonalization via Chebyshev-type
    Polynomials": the error is equal and alternating at both ends and at the peak.
    """
    cubics, low, high = [], least, 1.0
    for _ in range(steps):
        peak_squared = (low * low + low * high + high * high) / 3
        at_peak, at_ends = 2 * peak_squared**1.5, low * high * (low + high)
        scale = 2 / (at_peak + at_ends)
        cubics.append((3 * peak_squared * scale, -scale, 0.0))
        low, high = at_ends * scale, at_peak * scale
    return cubics


def least_singular_value(rows: int, columns: int) -> float:
    """The Marchenko-Pastur edge of a random matrix of norm 1, with a floor for square ones."""
    return max(1 / math.sqrt(rows * columns), abs(rows**-0.5 - columns**-0.5))


def orthogonalise(matrices: Tensor, polynomials: Sequence[Polynomial], eps: float, *, damped: bool) -> Tensor:
    """Scale to norm 1, then apply each odd polynomial to the singular values. `damped` adds eps to the norm."""
    size = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x: Tensor = (matrices / (size + eps if damped else size.clamp(min=max(eps, TINY)))).bfloat16()
    short, long = sorted(x.shape[1:])
    tall = x.shape[1] > x.shape[2]
    # A longer run would amplify the Gram matrix's rounding errors until negative eigenvalues blew up.
    run = 2 if long >= _GRAM_ASPECT * short else 1
    for start in range(0, len(polynomials), run):
        linear, rest = _factor(_gram(x.mT if tall else x), polynomials[start : start + run])
        x = _multiply_add(x, x, rest.mT, beta=linear) if tall else _multiply_add(x, rest, x, beta=linear)
    return x


@cache
def cpu_multiplies_bf16() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _widened(values: Tensor) -> Tensor:
    """A bf16 product sums in fp32 and rounds once. Without AVX-512 it is far faster to do that by hand."""
    return values.float() if values.is_cpu and not cpu_multiplies_bf16() else values


def _multiply_add(base: Tensor, left: Tensor, right: Tensor, *, beta: float, alpha: float = 1) -> Tensor:
    wide = {id(each): _widened(each) for each in {id(each): each for each in (base, left, right)}.values()}
    return torch.baddbmm(wide[id(base)], wide[id(left)], wide[id(right)], beta=beta, alpha=alpha).bfloat16()


def _gram(x: Tensor) -> Tensor:
    x = _widened(x)
    # On the CPU a batched product copies its transposed operand first.
    return ((x[0] @ x[0].mT)[None] if len(x) == 1 else x @ x.mT).bfloat16()


def _factor(gram: Tensor, polynomials: Sequence[Polynomial]) -> tuple[float, Tensor]:
    """k and M such that the polynomials, in turn, take X to (k I + M) X.

    The multiple of the identity stays apart, as adding it would round away M's diagonal.
    """
    (a, b, c), *later = polynomials
    rest = _multiply_add(gram, gram, gram, beta=b, alpha=c) if c else gram * b
    if not later:
        return a, rest
    half = _multiply_add(gram, rest, gram, beta=a)
    later_linear, later_rest = _factor(_multiply_add(half, half, rest, beta=a), later)
    return a * later_linear, _multiply_add(rest, later_rest, rest, beta=later_linear).add_(later_rest, alpha=a)
