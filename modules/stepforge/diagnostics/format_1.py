"""Guesses the roles that files of format 1 do not hold."""

from collections.abc import Sequence

from stepforge.diagnostics.history import Layer


def is_adapter(matrices: Sequence[Layer]) -> bool:
    """By their names, or by how many of them start at zero."""
    from_zero = sum(not (layer.weight and layer.weight[min(layer.weight)]) for layer in matrices)
    return 4 * max(sum(layer.is_adapter for layer in matrices), from_zero) > len(matrices)


def is_embedding(layer: Layer) -> bool:
    """Textual inversion trains a table of tokens, or a few of its rows."""
    return not layer.is_adapter and (layer.has_few_rows or "token" in layer.name or "embedding" in layer.name)
