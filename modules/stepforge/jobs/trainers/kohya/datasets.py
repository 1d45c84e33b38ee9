"""The settings of sd-scripts' datasets that do not go with its caches."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from stepforge.errors import ConfigError, Problem
from stepforge.jobs.job import Lookup
from stepforge.jobs.reader import Hazard
from stepforge.jobs.sources import local_path
from stepforge.jobs.trainers.kohya.arguments import CACHE_TEXT, Arguments
from stepforge.jobs.trainers.kohya.reader import stops
from stepforge.trainer_files.common.optimizer_class import is_alike
from stepforge.trainer_files.documents import read_document

CACHE_LATENTS, INPAINTING = "cache_latents", "train_inpainting"
_REFUSED = {
    CACHE_LATENTS: "color_aug random_crop",
    CACHE_TEXT: "shuffle_caption caption_dropout_rate caption_tag_dropout_rate token_warmup_step",
}
# The cache is made from the captions as they are in their files.
_IGNORED = "caption_prefix caption_suffix enable_wildcard caption_dropout_every_n_epochs"
_MAY_MATTER = "weighted_captions secondary_separator keep_tokens_separator"


class Datasets:
    """The command's own settings count where its dataset_config does not give them."""

    def __init__(self, arguments: Arguments[Any], lookup: Lookup) -> None:
        self._arguments, name = arguments, arguments.text("dataset_config")
        self.data: Any = (
            None if name or "dataset_config" in arguments.hidden else arguments.file.data.get("subsets", [])
        )
        if name and (path := local_path(name, lookup)):
            with suppress(ConfigError):
                self.data = read_document(path).data

    def allows(self, cache: str) -> bool:
        """Whether the cache is known to change nothing that is trained."""
        keys = (
            f"{_REFUSED[cache]} {_IGNORED} {_MAY_MATTER}" if cache == CACHE_TEXT else f"{_REFUSED[cache]} {INPAINTING}"
        )
        return self.data is not None and not self._on(keys)

    def clashes(self, cache: str, *, takes_dropout: bool = False) -> Iterator[Hazard]:
        """What goes wrong with a cache that is on."""
        refused = [key for key in self._on(_REFUSED[cache]) if not (takes_dropout and key == "caption_dropout_rate")]
        if refused:
            off = dict.fromkeys(filter(self._arguments.is_on, (cache, f"{cache}_to_disk")), False)
            yield stops(f"{refused[0]} does not work with {cache}", **off)
        elif cache == CACHE_TEXT and (ignored := self._on(_IGNORED)):
            message = f"The outputs that {cache} keeps are made without {' and '.join(ignored)}."
            yield Hazard(Problem(cache, message, f"Write the final captions into their files, or switch {cache} off."))

    def _on(self, keys: str) -> list[str]:
        if self.data is None:
            return []
        values = {key: list(values_of(self.data, key)) or [self._arguments.get(key)] for key in keys.split()}
        return [key for key, given in values.items() if any(each and not is_alike(each, 0) for each in given)]


def values_of(data: Any, key: str) -> Iterator[Any]:
    if isinstance(data, dict) and key in data:
        yield data[key]
    for inner in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        yield from values_of(inner, key)
