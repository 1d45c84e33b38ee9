"""The keys that groups have gained with format 4.

torch.distributed.checkpoint refuses a folder that lacks any key of the optimizer's `state_dict()`. So these are not
saved as keys, but as JSON after the algorithm's name, and earlier folders go on loading.
"""

import json
from collections.abc import Mapping
from typing import Any

from stepforge.errors import StateError

FORMAT = 4

CONFIGURED = "stepforge_configured"  # the settings that a trainer's config gave the group
PEAK = "stepforge_peak_lr"
ADAM_SHARE = "stepforge_adam_share"  # of a Muon group's rate, for its vectors

# Each with the value that means how a run went before it existed.
ABSENT_MEANS: dict[str, Any] = {"warmup_only": False, CONFIGURED: None, PEAK: None, ADAM_SHARE: None}


def packed(saved: Mapping[str, Any]) -> dict[str, Any]:
    group = {key: value for key, value in saved.items() if key not in ABSENT_MEANS}
    if newer := {key: saved[key] for key in ABSENT_MEANS if saved.get(key)}:
        group["stepforge_format"] = FORMAT
        group["stepforge_algorithm"] += f" {json.dumps(newer)}"
    return group


def unpacked(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """`own` is the optimizer's group. Another library's group is left as it is."""
    if "stepforge_format" not in saved:
        return dict(saved)
    name, _, text = str(saved.get("stepforge_algorithm", "")).partition(" ")
    try:
        newer = dict(json.loads(text or "{}"))
    except (ValueError, TypeError):
        raise StateError("The checkpoint's stepforge_algorithm is damaged.") from None
    absent = {key: value for key, value in ABSENT_MEANS.items() if key in own}
    return {**absent, **saved, **newer, "stepforge_algorithm": name}
