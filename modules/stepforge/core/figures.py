"""Turns the sums of a recorded step into the figures of a diagnostics file."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_POWERS_OF_TEN = [float(10**power) for power in range(64)]  # `pow` may be a digit off, which would print 17 of them


def figures_of(tallies: Tensor, sizes: Sequence[int]) -> dict[str, list[float | None]]:
    """`tallies` has a row for "ok" and for each of `dry.TALLIES`, and a column for each tensor, on the CPU.

    The figures are rounded to about four digits, which halves the file.
    """
    ok, grad_sq, weight_sq, update_sq, kept, beta_rate, along = tallies.double()
    count = ok.new_tensor(sizes)
    is_good = (ok != 0) & (count > 0) & (weight_sq + update_sq + kept + along).isfinite()
    shrunk_sq = torch.where((along < 0) & (weight_sq > 0) & (count > 1), along * along / weight_sq, 0)
    learnt = _to_digits(((update_sq - shrunk_sq).clamp(min=0) / count).sqrt(), 2)
    columns = {
        "grad": _to_digits(grad_sq.sqrt(), 4),
        "weight": _to_digits((weight_sq / count).sqrt(), 4),
        "update": _to_digits((update_sq / count).sqrt(), 4),
        "lost": torch.where(update_sq > 0, 1 - kept / update_sq, 0).round(decimals=4),
        "beta2": torch.where(beta_rate != 0, 1 - beta_rate / count, math.nan).round(decimals=6),
        "learnt": torch.where(shrunk_sq > update_sq / 2, learnt, math.nan),
    }
    rows = torch.where(is_good, torch.stack(list(columns.values())), math.nan).tolist()
    return {name: [None if math.isnan(each) else each for each in row] for name, row in zip(columns, rows, strict=True)}


def _to_digits(values: Tensor, digits: int) -> Tensor:
    places = (digits - 1 - values.log10().floor()).nan_to_num(0).clamp(0, len(_POWERS_OF_TEN) - 1)
    scale = values.new_tensor(_POWERS_OF_TEN)[places.long()]
    return (values * scale).round() / scale
