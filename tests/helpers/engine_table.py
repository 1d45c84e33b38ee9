"""What works under which engine. Run this file to print the table in docs/sharding.md."""

from collections.abc import Callable
from typing import NamedTuple

from engine_cases import Case
from engines import ENGINES

COLUMNS = {
    "FSDP2": ["FSDP2"],
    "Older FSDP": ["FSDP", "FSDP-orig"],
    "ZeRO 1, 2": ["ZeRO-1", "ZeRO-2", "ZeRO-2-offload"],
    "ZeRO 3": ["ZeRO-3"],
}
FSDP2, OLDER, ZERO, ZERO_3 = map(set, COLUMNS.values())


class Row(NamedTuple):
    text: str
    covers: Callable[[Case], bool]
    refused_under: set


def _quoted(names):
    return ", ".join(f"`{name}`" for name in names.split())


def _entries(names, refused_under, *, on_core=True):
    def covers(case):
        return case.entry in names.split() and case.config.resolution().entry.on_core == on_core

    return Row(_quoted(names), covers, refused_under)


def _options(names, refused_under, **values):
    """Those in `names` when they are on, and the others when they have one of the given values."""

    def covers(case):
        settings = case.config.settings()
        if not settings.get("centered_wd"):
            settings.pop("centered_wd_mode", None)
        is_on = any(settings.get(name) not in (None, False, [], ()) for name in names.split())
        return is_on or any(settings.get(name) in own for name, own in values.items())

    named = [f"`{name}` of {' or '.join(own)}" for name, own in values.items()]
    return Row(", ".join(filter(None, [_quoted(names), *named])), covers, refused_under)


def _other_entries(text, refused_under, *, on_core):
    def covers(case):
        return case.config.resolution().entry.on_core == on_core and not any(row.covers(case) for row in _ENTRIES)

    return Row(text, covers, refused_under)


def _not_one(names, refused_under):
    def covers(case):
        return any(case.config.settings().get(name, 1) != 1 for name in names.split())

    return Row(f"{_quoted(names)}, unless 1", covers, refused_under)


_PLAIN = "ADAM ADAMW ADAMW_ADV ADAMW_BF16 AdEMAMix ADOPT_ADV LION LION_ADV SIGNSGD_ADV SIMPLIFIED_AdEMAMix"
_ENTRIES = [
    _entries(_PLAIN, set()),
    _entries("PRODIGY PRODIGY_ADV LION_PRODIGY_ADV", ZERO_3),
    _entries("ADADELTA ADAMAX ASGD NADAM RADAM SGD TIGER", set(), on_core=False),
    _entries("YOGI", ZERO_3, on_core=False),
    _entries("ADABELIEF ADAGRAD RMSPROP RPROP", FSDP2 | OLDER, on_core=False),
    _entries("ADOPT", FSDP2 | OLDER | ZERO_3, on_core=False),
]
_FLAT = OLDER | ZERO | ZERO_3
_BY_TENSOR = """adanorm auto_kappa_p cautious cautious_mask clip_threshold diagnostics ema_decay factored_2nd fisher_wd
fused_back_pass geometric_wd kourkoutas_beta nnmf_factor orthogonal_gradient scaled_wd spectral_normalization
stochastic_sign use_gc"""
ROWS = [
    *_ENTRIES[:2],
    _other_entries("Other core entries, such as Muon, Adafactor and the 8-bit ones", _FLAT, on_core=True),
    *_ENTRIES[2:],
    _other_entries("Other library entries, and `use_library`", FSDP2 | _FLAT, on_core=False),
    _options(_BY_TENSOR, _FLAT, state_precision=("int8_sr", "factored")),
    _not_one("kappa_p loraplus_ratio slice_p", _FLAT),
    _options("clip_grad_norm", ZERO | ZERO_3),
    _options("master_weights", OLDER, centered_wd_mode=("float8",)),
    _options("lookahead orthograd trac", FSDP2 | _FLAT, centered_wd_mode=("int8", "int4")),
    _options("wd_ban_list", {"FSDP"}),
    Row(
        "`wd_ban_list` or `no_schedule` in `stepforge.Optimizer`",
        lambda case: bool(case.preset) and _options("wd_ban_list no_schedule", set()).covers(case),
        ZERO | ZERO_3,
    ),
]


def is_refused(engine, case):
    return any(engine in row.refused_under and row.covers(case) for row in ROWS)


def markdown():
    def cell(row, engines):
        refused = row.refused_under & set(engines)
        return "No" if len(refused) == len(engines) else "With `use_orig_params`" if refused else "Yes"

    assert set(ENGINES) == {"DDP", *(engine for each in COLUMNS.values() for engine in each)}
    cells = [
        ["Entry or setting", *COLUMNS],
        *([row.text, *(cell(row, each) for each in COLUMNS.values())] for row in ROWS),
    ]
    head, *body = (f"| {' | '.join(line)} |\n" for line in cells)
    return "".join([head, "|---" * len(cells[0]) + "|\n", *body])


if __name__ == "__main__":
    print(markdown(), end="")
