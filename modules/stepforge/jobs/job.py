"""What a trainer's config asks for. Nothing here needs the model's files."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from stepforge.config import OptimizerConfig
from stepforge.interop.library_class import StateType
from stepforge.jobs.layers import BITS, Header, Layer, Pick, Shape, every_layer


class Source(NamedTuple):
    """Where the weights of one part are."""

    key: str  # the config's key that names them
    name: str  # a file, a folder, a name on the Hub, or the address of a file there. Empty if the config lacks it
    part: str = ""  # its folder in a pipeline, such as text_encoder_2, which also picks it out of a single file
    variant: str = ""  # such as fp16
    revision: str = ""


class Lookup(NamedTuple):
    """How the trainer looks for its models."""

    folders: Sequence[Path] = ()  # those that a relative path may start from, after the current one
    is_offline: bool = False  # by the config. HF_HUB_OFFLINE is always obeyed
    cache: str | None = None  # the Hub's cache, if the config moves it


class Weight(NamedTuple):
    """One tensor as a run holds it."""

    name: str
    shape: Shape
    dtype: str  # a key of `BITS`, or the name of a quantised format
    nbytes: int  # with a quantiser's scales
    is_trained: bool = False


@dataclass(frozen=True)
class Cast:
    """Some layers of a part are held in another format than the rest."""

    dtype: str  # a key of `BITS`, or a name for the user, such as nf4
    picks: Pick = every_layer
    nbytes: Callable[[Shape], int] | None = None  # a quantiser's, which leaves biases alone. None is a plain cast

    def bytes_of(self, shape: Shape) -> int:
        return self.nbytes(shape) if self.nbytes else math.prod(shape) * BITS[self.dtype] // 8


@dataclass(frozen=True)
class Adapter:
    """Trained tensors that the trainer adds to some layers. New tokens are an adapter of the table of tokens."""

    method: str  # LoRA, DoRA, LoHa, LoKr, OFT or embedding
    dtype: str
    picks: Pick
    shapes: Callable[[Layer], Mapping[str, Shape]]  # what it adds to one layer, by the end of each tensor's name
    rank: int | None = None
    alpha: float | None = None  # such that the scale is alpha / rank
    alpha_key: str = ""  # the config's key whose value is that alpha, if there is one
    targets_key: str = ""  # the config's key that picks the layers, if there is one


@dataclass(frozen=True)
class Swapping:
    """Block swapping or layer offloading."""

    words: str  # in the trainer's keys, such as blocks_to_swap=18
    saves: Callable[[Sequence[Weight]], int]  # how many bytes of the part's own weights are never on the card at once


@dataclass(frozen=True)
class Part:
    """A denoiser, a text encoder or a VAE."""

    name: str
    source: Source
    dtype: str | None = None  # what the trainer converts it to. None leaves it as it is stored
    casts: Sequence[Cast] = ()  # the last that picks a layer wins
    converts: Callable[[Header], Header] = dict  # how the trainer renames, splits or drops tensors as it loads them
    trains: Pick | None = None  # the layers whose own weights are trained
    adapters: Sequence[Adapter] = ()
    rate: float | None = None  # as the optimizer gets it, if it is not the main one
    is_on_card: bool = True  # during the steps. It is not where the trainer has cached its outputs
    swapping: Swapping | None = None

    @property
    def is_trained(self) -> bool:
        return self.trains is not None or bool(self.adapters)


class Average(NamedTuple):
    """The trainer's own EMA of the trained weights."""

    is_on_card: bool
    dtype: str | None = None  # None is that of each weight


@dataclass(frozen=True)
class Job:
    """One run of a trainer. The first part is the main one."""

    trainer: str  # its title
    parts: Sequence[Part]
    optimizer: OptimizerConfig
    lookup: Lookup = Lookup()  # noqa: RUF009
    state_type: StateType | None = None  # as the file's `Reading` gives it
    accumulation: int = 1
    average: Average | None = None
    steps: int | None = None  # of the optimizer, where the file gives them
    epochs: int | None = None
    warmup_steps: int = 0
    is_continued: bool = False  # it starts from trained weights or a backup, which some cures would not suit
    # The most bytes of gradients that exist at once, if the trainer frees them in its own way.
    held_gradients: Callable[[Sequence[Weight]], int] | None = None
    unknown: Sequence[str] = ()  # a sentence for each reason why its memory cannot be worked out

    def rate_of(self, part: Part) -> float:
        return float(self.optimizer.settings()["learning_rate"]) if part.rate is None else part.rate
