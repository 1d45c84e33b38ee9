"""Finds our optimizers' state in whatever a trainer has saved."""

from collections.abc import Iterator, Mapping
from typing import Any

_DEEPEST = 3  # as in diffusion-pipe's content["optimizer"][0], with a level to spare


def is_ours(saved_group: Mapping[str, Any]) -> bool:
    """Whether stepforge saved the group."""
    return "stepforge_format" in saved_group


def is_optimizer_state(content: Any) -> bool:
    groups = content.get("param_groups") if isinstance(content, dict) else None
    has_groups = isinstance(groups, list | tuple) and all(isinstance(group, Mapping) for group in groups)
    return has_groups and isinstance(content.get("state"), Mapping)


def is_our_state(content: Any) -> bool:
    return is_optimizer_state(content) and any(map(is_ours, content["param_groups"]))


def optimizer_states(content: Any, depth: int = _DEEPEST) -> Iterator[dict[str, Any]]:
    """Each optimizer's state dict in a file's content. Lightning and DeepSpeed save them among other things."""
    if is_optimizer_state(content):
        yield content
    elif depth and isinstance(content, dict | list | tuple):
        for each in content.values() if isinstance(content, dict) else content:
            yield from optimizer_states(each, depth - 1)
