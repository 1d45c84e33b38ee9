"""The rows of the table of engines: every entry, every option, and every shipped preset."""

from importlib.util import find_spec
from typing import NamedTuple

import torch

import stepforge
from cases import CORE, config_for, tolerance
from library_entries import LIBRARIES, starting
from option_values import MORE_VALUES, ONLY_IN_16_BITS, context_for, numerical, other_value
from stepforge import create_optimizer, install_fused_back_pass, load_preset
from stepforge.presets.locating import shipped_presets

# An option is tried on the first entry that has it. These come first, since the most engines take them.
_PLAIN = dict(
    ADAMW={},
    ADAMW_ADV={},
    PRODIGY=dict(slice_p=1),
    LION={},
    PRODIGY_ADV=dict(slice_p=1),
    LION_ADV=dict(auto_kappa_p=False),
    SIGNSGD_ADV=dict(auto_kappa_p=False),
    LION_PRODIGY_ADV=dict(auto_kappa_p=False, slice_p=1),
)
_OTHER_OPTIONS = [
    dict(compile=True, compile_backend="generated"),
    dict(offload_state=True),
    dict(is_paged=True),
    dict(on_nonfinite="raise"),
    dict(no_schedule=True),
    dict(diagnostics=True, diagnostics_every=2),
    dict(ema_decay=0.9, ema_offload=True),
    dict(fused_back_pass=True),
    dict(slice_p=1, fsdp_in_use=True),
]


class Case(NamedTuple):
    entry: str
    settings: dict
    dtype: torch.dtype = torch.float32
    preset: str | None = None

    @property
    def config(self):
        if self.preset:
            return load_preset(self.preset)
        return config_for(self.entry, **self.settings)

    @property
    def tolerance(self):
        if self.dtype is not torch.float32:  # DeepSpeed keeps fp32 copies, and flat pieces draw other noise
            return 0.1
        is_rounded = {"int8_sr", "bf16_sr", "shampoo"} & set(map(str, self.settings.values()))
        return max(tolerance(self.entry), 0.03 * bool(is_rounded))

    def build(self, model, compiles, folder):
        """With a group for each block. A preset is built as trainers do it, from bare parameters."""
        if self.preset:
            return stepforge.Optimizer([{"params": list(block.parameters())} for block in model], preset=self.preset)
        named = [block.named_parameters(prefix=str(number)) for number, block in enumerate(model)]
        own = dict(compile=compiles) if self.config.resolution().entry.on_core else {}
        own |= dict(diagnostics_dir=str(folder)) if self.settings.get("diagnostics") else {}
        optimizer = create_optimizer(
            [{"params": each} for each in named], config_for(self.entry, **own | self.settings)
        )
        if self.settings.get("fused_back_pass"):
            install_fused_back_pass(optimizer)
        return optimizer


def _option_cases():
    entries = sorted(CORE, key=lambda entry: [*_PLAIN, entry.name].index(entry.name))
    for name in dict.fromkeys(name for entry in entries for name in numerical(entry)):
        entry = next(entry for entry in entries if name in numerical(entry))
        context = _PLAIN.get(entry.name, {}) | context_for(name, entry.defaults, entry.options)
        usual = config_for(entry.name, **context).settings()[name]
        for value in (other_value(name, usual, entry.options), *MORE_VALUES.get(name, ())):
            dtype = torch.bfloat16 if name in ONLY_IN_16_BITS else torch.float32
            yield f"{name}={value}", Case(entry.name, context | {name: value}, dtype)
    for settings in _OTHER_OPTIONS:
        entry = next(entry for entry in entries if settings.keys() <= entry.defaults.keys())
        yield list(settings)[-1], Case(entry.name, settings)


CASES = {entry.name: Case(entry.name, {}) for entry in CORE}
CASES |= {
    f"library-{entry.name}": Case(
        entry.name, starting(entry) | (dict(min_8bit_size=4096) if "optim_bits" in entry.defaults else {})
    )
    for entry in LIBRARIES
    if entry.is_available and (entry.name != "ADABELIEF" or find_spec("torchvision"))
}
CASES |= dict(_option_cases())
CASES |= {f"{name}-plain": Case(name, settings) for name, settings in _PLAIN.items() if settings}
CASES["library-ADOPT-cautious"] = Case("ADOPT", dict(cautious=True))
CASES |= {f"preset-{name}": Case(load_preset(name).entry.name, {}, preset=name) for name in shipped_presets()}
