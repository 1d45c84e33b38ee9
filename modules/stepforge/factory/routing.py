"""Splits parameters between Muon and its auxiliary AdamW."""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from stepforge.errors import ConfigError
from stepforge.factory.parameters import Inventory
from stepforge.notices import note, warn
from stepforge.optimizers.muon import following_share, is_matrix

_LOOKUP_OR_NORM = re.compile(r"embed|norm|(^|[._])(emb|wte|wpe|bias)(\.|$)", re.IGNORECASE)
# Inside a numbered block the same names are hidden layers.
_OUTER_LAYER = re.compile(
    r"(^|[._])(conv_in|conv_out|proj_in|proj_out|img_in|txt_in|final_layer|head|classifier|input|output|stem)\."
)
_NUMBERED_BLOCK = re.compile(r"(^|[._])\d+[._]")
_WITHIN_LAYER = re.compile(r"(^|\.)(base_layer|lora_\w+)\..*$|(^|\.)[^.]+$")
_TEXT_ENCODER_RATES = {
    re.compile(r"text_encoder(_1)?(_lora)?"): "muon_te1_adam_lr",
    re.compile(r"text_encoder_2(_lora)?"): "muon_te2_adam_lr",
}


def split_for_muon(inventory: Inventory, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Split each group into a Muon part and an AdamW part, labelled by `optim_type`. A labelled group stays whole."""
    auxiliary = settings["MuonWithAuxAdam"]
    if not auxiliary:
        is_hidden: Callable[[Tensor], bool] = lambda _: True  # noqa: E731
    elif (settings["muon_hidden_layers"] or "").strip(", "):
        is_hidden = _by_patterns(inventory, settings["muon_hidden_layers"], regex=settings["muon_adam_regex"])
    else:
        is_hidden = _by_structure(inventory)

    groups, for_adam = list[dict[str, Any]](), list[dict[str, Any]]()
    for group in inventory.groups:
        if group.get("use_muon") is not None or "optim_type" in group:
            groups.append(group)
            continue
        hidden = {id(param) for param in group["params"] if is_matrix(param.shape) and is_hidden(param)}
        for role, params in (
            ("muon", [param for param in group["params"] if id(param) in hidden]),
            ("adam", [param for param in group["params"] if id(param) not in hidden]),
        ):
            if params:
                groups.append({**group, "params": params, "optim_type": role})
                for_adam += groups[-1:] * (role == "adam")
    share = following_share(settings, [param.shape for group in groups for param in _for_muon(group)])
    for group in for_adam:
        rate = _given_rate(group, settings) if auxiliary else None
        if rate is None:
            group.setdefault("lr", settings["learning_rate"])
            inventory.following.update(map(id, group["params"]))
        group |= {key: group[key] * share if rate is None else rate for key in ("lr", "initial_lr") if key in group}
        group.setdefault("lr", rate)
    has_matrices = any(is_matrix(param.shape) and not _is_embedding(inventory, param) for param in inventory.params)
    _report(groups, settings["learning_rate"], has_matrices=has_matrices)
    return groups


def _for_muon(group: Mapping[str, Any]) -> list[Tensor]:
    is_muons = group["optim_type"] == "muon" if group.get("use_muon") is None else group["use_muon"]
    return [param for param in group["params"] if is_muons and is_matrix(param.shape)]


def _given_rate(group: Mapping[str, Any], settings: Mapping[str, Any]) -> float | None:
    """The rate that the settings give AdamW in this group, or None if it is to follow Muon's."""
    if group.get("lr") == 0 and not group.get("initial_lr"):  # the group is frozen
        return None
    own = [settings[key] for name, key in _TEXT_ENCODER_RATES.items() if name.fullmatch(str(group.get("name")))]
    return next((rate for rate in [*own, settings["muon_adam_lr"]] if rate is not None), None)


def _by_patterns(inventory: Inventory, text: str, *, regex: bool) -> Callable[[Tensor], bool]:
    if not inventory.is_named:
        raise ConfigError("muon_hidden_layers matches names, so pass the module or its named_parameters().")
    chosen = set()
    # A comma inside {2,3} belongs to the regex.
    for pattern in filter(None, map(str.strip, re.split(r",(?!\d*\})", text))):
        try:
            matches = re.compile(pattern).search if regex else _glob(pattern)
        except re.error as error:
            raise ConfigError(f"muon_hidden_layers: {pattern!r} is not a valid regex: {error}.") from None
        found = {id(p) for p in inventory.params if is_matrix(p.shape) and any(map(matches, inventory.names[id(p)]))}
        if not found:
            example = next((inventory.names[id(p)][0] for p in inventory.params if is_matrix(p.shape)), None)
            warn(f"The muon_hidden_layers pattern {pattern!r} matches no trained matrix. Names look like {example!r}.")
        chosen |= found
    return lambda param: id(param) in chosen and not _is_embedding(inventory, param)


def _glob(pattern: str) -> Callable[[str], bool]:
    return lambda name: fnmatchcase(name, f"*{pattern}*")


def _is_embedding(inventory: Inventory, param: Tensor) -> bool:
    return any(isinstance(owner, nn.Embedding | nn.EmbeddingBag) for owner in inventory.owners[id(param)])


def _by_structure(inventory: Inventory) -> Callable[[Tensor], bool]:
    """Choose every layer but embeddings, norms and those at the two ends of the model. A LoRA goes with its layer."""
    layers = [name for name, param in inventory.in_order if param.dim() > 1 and "lora" not in name]
    ends = {_WITHIN_LAYER.sub("", name) for name in (*layers[:1], *layers[-1:])}

    def is_outer(name: str) -> bool:
        return (
            _WITHIN_LAYER.sub("", name) in ends
            or bool(_LOOKUP_OR_NORM.search(name))
            or bool(_OUTER_LAYER.search(name) and not _NUMBERED_BLOCK.search(name))
        )

    def is_hidden(param: Tensor) -> bool:
        in_norm = any("Norm" in type(owner).__name__ for owner in inventory.owners[id(param)])
        return not (in_norm or _is_embedding(inventory, param) or any(map(is_outer, inventory.names[id(param)])))

    return is_hidden


def _report(groups: list[dict[str, Any]], learning_rate: float, *, has_matrices: bool) -> None:
    shares: dict[str, list[tuple[Tensor, float]]] = {"Muon": [], "AdamW": []}
    for group in groups:
        to_muon = set(map(id, _for_muon(group)))
        for param in group["params"]:
            shares["Muon" if id(param) in to_muon else "AdamW"].append((param, group.get("lr", learning_rate)))
    parts = []
    for role, share in shares.items():
        rates = ", ".join(f"{rate:g}" for rate in sorted({float(rate) for _, rate in share}))
        weights = sum(param.numel() for param, _ in share)
        parts.append(f"{role} gets {len(share)} tensors" + (f" ({weights:,} weights) at rate {rates}" if share else ""))
    note("; ".join(parts) + ".")
    if not shares["Muon"]:
        cure = (
            "Name the hidden matrices in muon_hidden_layers." if has_matrices else "Muon takes only layers' matrices."
        )
        warn(f"No tensor goes to Muon, so all of them train with AdamW. {cure}")
