"""Configurations, as a case with a weight dtype and further settings, and the tables that rotate them."""

import os
import zlib
from itertools import product
from typing import NamedTuple

import pytest
import torch

from cases import CASES, build

EVERYTHING = bool(os.environ.get("STEPFORGE_TEST_EVERYTHING"))
# The values of `compile` that a test's `compiles` takes. The default runs eagerly too where there is no C compiler.
BACK_ENDS = {"default": "auto", "eager": False}


class Variant(NamedTuple):
    case: str
    dtype: torch.dtype = torch.float32
    settings: tuple = ()

    def __str__(self):
        return "-".join([self.case, str(self.dtype).removeprefix("torch."), *(str(each) for _, each in self.settings)])

    def build(self, params, **settings):
        return build(self.case, params, **dict(self.settings), **settings)


def _adamw(dtype, **settings):
    return Variant("ADAMW_ADV", dtype, tuple(settings.items()))


TABLE = [Variant(case) for case in CASES]
HEADLINES = [
    *(Variant(case, torch.bfloat16) for case in ("ADAMW_ADV", "PRODIGY_ADV", "ADAMW_ADV-factored", "ADAFACTOR")),
    _adamw(torch.bfloat16, state_precision="int8_sr"),
]
# The weight dtypes and formats that the others leave out.
FORMATS = [
    _adamw(torch.float16),
    _adamw(torch.float16, master_weights="24bit"),
    _adamw(torch.float64),
    Variant("ADAMW_ADV-factored", torch.float64),
    Variant("ADAMW_ADV-int8", torch.float16),
    _adamw(torch.bfloat16, master_weights=True, centered_wd=0.5, centered_wd_mode="float8"),
    _adamw(torch.bfloat16, master_weights="24bit", centered_wd=0.5, centered_wd_mode="int8"),
]


def each_of(variants):
    return pytest.mark.parametrize("variant", variants, ids=str)


both_back_ends = pytest.mark.parametrize("compiles", BACK_ENDS.values(), ids=BACK_ENDS)


def rotated(cases=CASES, *, rows=1, **axes):
    """Each case on the default back end, `rows` times, and every other case eagerly too.

    The combinations of the axes take turns over those rows, from a start that differs between tests. An axis is a list
    of values, or a dict of them by name. STEPFORGE_TEST_EVERYTHING crosses them all.
    """
    named = [axis if isinstance(axis, dict) else {str(each): each for each in axis} for axis in axes.values()]
    mixes = list(product(*(axis.items() for axis in named)))

    def decorate(test):
        start = zlib.crc32(test.__name__.encode())
        if EVERYTHING:
            table = list(product(cases, mixes, BACK_ENDS))
        else:
            chosen = {"default": [case for case in cases for _ in range(rows)], "eager": list(cases)[start % 2 :: 2]}
            table = [
                (case, mixes[turn % len(mixes)], back_end)
                for back_end, own in chosen.items()
                for turn, case in enumerate(own, start // 2)
            ]
        params = [
            pytest.param(
                case,
                *(value for _, value in mix),
                BACK_ENDS[back_end],
                id="-".join([case, *(name.removeprefix("torch.") for name, _ in mix), back_end]),
            )
            for case, mix, back_end in table
        ]
        return pytest.mark.parametrize(["case", *axes, "compiles"], params)(test)

    return decorate


def mostly_eager(names, rows, *, one_in=5, **options):
    """For a table whose rows each need a kernel of their own, as that takes as long to build as ten eager runs."""
    rows = [row if isinstance(row, tuple) else (row,) for row in rows]
    table = [
        (*row, compiles)
        for place, row in enumerate(rows)
        for compiles in BACK_ENDS.values()
        if EVERYTHING or bool(compiles) == (place % one_in == 0)
    ]
    return pytest.mark.parametrize([*names.split(), "compiles"], table, **options)
