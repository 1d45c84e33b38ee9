"""Decides which settings of a loaded group come from the checkpoint, and which stay the optimizer's."""

from stepforge.core.checkpoint import foreign
from stepforge.core.checkpoint.format import LABELS, LOCAL, SAVED_WHEN_ON, differences, is_setting, restore_base_rate
from stepforge.core.checkpoint.pairing import is_named
from stepforge.core.config_edits import ConfigEdits
from stepforge.core.group_keys import CONFIGURED
from stepforge.core.group_reader import Group, detached
from stepforge.core.groups import Groups
from stepforge.core.trackers.base_rate import BASE_RATE, DECAY_RATE
from stepforge.notices import note, note_once


def merged_group(groups: Groups, group: Group, saved: Group, edits: ConfigEdits, *, keep_settings: bool) -> Group:
    """The values that `group` will hold after the load. Edits to a trainer's config are noted in `edits`."""
    if "stepforge_format" not in saved:
        saved = foreign.translate_group(saved, group, decoupled=groups.algorithm.name != "Adam")
    else:
        restore_base_rate(groups, saved := dict(saved))
    settings = [key for key in group if is_setting(groups.declaration, key) and key not in LOCAL]
    chosen = [key for key in settings if key not in groups.unchosen]
    stay = {*LOCAL, *LABELS, "params", "param_names", CONFIGURED}
    stay |= {BASE_RATE, DECAY_RATE, *chosen} if keep_settings else set()
    merged = group | {key: detached(value) for key, value in saved.items() if key not in stay}
    if "param_names" not in group and is_named(saved, len(group["params"])):
        merged["param_names"] = list(saved["param_names"])
    if not group.get(CONFIGURED) or keep_settings:
        return merged
    as_saved = {key: off for key, off in SAVED_WHEN_ON.items() if key in settings and key not in saved}
    edited = edits.applied(group, {**merged, **as_saved, CONFIGURED: saved.get(CONFIGURED)}, settings)
    if edited["lr"] != merged["lr"]:  # what is relative to the rate follows it
        edited |= {key: group[key] for key in (BASE_RATE, DECAY_RATE) if key in group}
    return edited


def report_replaced(groups: Groups, loaded: list[Group], *, keep_settings: bool) -> None:
    """Tell the user which of their settings the checkpoint overrides."""
    pairs = list(zip(groups, loaded, strict=True))
    kept = {key for key in groups.unchosen for group, merged in pairs if group.get(key) and not merged.get(key)}
    for key in sorted(kept):
        cure = f"{key}=True" if keep_settings or groups.first.get(CONFIGURED) else f"{key}=True and keep_settings=True"
        note_once(f"The run was saved without {key}, and goes on so. To switch it on, give {cure}.")
    changes = {
        change
        for group, merged in pairs
        for change in differences(groups.declaration, group, {key: merged[key] for key in merged.keys() - kept})
    }
    if changes and not groups.first.get(CONFIGURED):
        note(
            f"The checkpoint's settings replace the optimizer's: {', '.join(sorted(changes))}. "
            "load_state_dict(..., keep_settings=True) keeps the optimizer's."
        )
