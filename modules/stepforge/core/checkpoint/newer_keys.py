"""Saves and reads the group keys that came with format 4.

torch.distributed.checkpoint refuses a folder that lacks any key of the optimizer's `state_dict()`. So these are not
saved as keys, but as JSON after the algorithm's name, and earlier folders go on loading.
"""

import json
from collections.abc import Mapping
from typing import Any

from stepforge.core.group_keys import ADAM_SHARE, BY_SAVER, CONFIGURED, PEAK
from stepforge.errors import StateError

FORMAT = 4

_TYPES = {"warmup_only": bool, CONFIGURED: dict, PEAK: list, ADAM_SHARE: float, BY_SAVER: bool}


def packed(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The saved group, with its newer keys moved into "stepforge_algorithm"."""
    # A value of another type is the trainer's, under the same name.
    ours = [key for key, kind in _TYPES.items() if isinstance(saved.get(key), kind | None)]
    group = {key: value for key, value in saved.items() if key not in ours}
    if newer := {key: saved[key] for key in ours if saved.get(key)}:
        group["stepforge_format"] = FORMAT
        group["stepforge_algorithm"] += f" {json.dumps(newer)}"
    return group


def unpacked(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `packed`. `own` is the optimizer's group. Another library's group, or a later release's, is not unpacked."""
    if not isinstance(saved.get("stepforge_format"), int) or saved["stepforge_format"] > FORMAT:
        return {key: value for key, value in saved.items() if key != CONFIGURED}  # it has that library's names
    name, _, text = str(saved.get("stepforge_algorithm", "")).partition(" ")
    try:
        newer = dict(json.loads(text or "{}"))
        if not all(isinstance(value, _TYPES[key]) for key, value in newer.items()):
            raise TypeError
    except (ValueError, TypeError, KeyError):
        raise StateError("The checkpoint's stepforge_algorithm is damaged.") from None
    absent = {key: False if kind is bool else None for key, kind in _TYPES.items() if key in own}  # absent means off
    return {**absent, **saved, **newer, "stepforge_algorithm": name}
