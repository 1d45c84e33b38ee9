"""Tells our own presets from other trainers' configs."""

from stepforge.documents import Document
from stepforge.errors import ConfigError
from stepforge.hosts.common.trainer_file import TrainerFile
from stepforge.hosts.recognition import recognise
from stepforge.notices import silenced
from stepforge.presets import native

# Beside an `optimizer` block, these are OneTrainer's.
_AMBIGUOUS = {"learning_rate", "compile", "clip_grad_norm", "ema_decay"}


def trainer_file(document: Document) -> TrainerFile | None:
    """None for a preset, and for a file in which nothing shows whose it is."""
    if native.FORMAT_KEY in document.data:
        return None
    file = recognise(document)
    return None if file and file.format == "onetrainer" and _is_handwritten_preset(document) else file


def _is_handwritten_preset(document: Document) -> bool:
    """OneTrainer's block has the shape of ours, so a file with nothing of its own is ours."""
    keys, block = document.data.keys(), document.data.get("optimizer")
    if not keys <= {*native.KEYS} or not isinstance(block, dict):
        return False
    if "extra" in block or keys - {"optimizer", *_AMBIGUOUS, *native.ALSO_ONETRAINERS}:
        return True
    try:
        with silenced():
            native.from_data(document.data)
    except ConfigError:
        return False
    return keys.isdisjoint(_AMBIGUOUS)
