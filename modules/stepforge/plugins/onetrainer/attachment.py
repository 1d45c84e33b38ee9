"""What the plugin has learnt about the OneTrainer that it is loaded into."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepforge import registry
from stepforge.diagnostics.length import Length
from stepforge.options.defaults import EXECUTION_DEFAULTS
from stepforge.plugins.attaching.seams import Attachment, BaseSeam
from stepforge.registry import Entry
from stepforge.trainer_files.onetrainer.keys import (
    ADDED,
    BLANKS,
    ITERATIVE,
    REPLACED,
    STOCK,
    TAKEOVER,
    can_take_over,
    plugin_settings,
    stock_settings,
    takeover_settings,
    their_name,
)

# OneTrainer is known to be adding this entry too, with the same meaning as ours.
_ALSO_THEIRS = ("SINKSGD_ADV",)
# Numeric settings that leave OneTrainer's window with adv_optm 2.5, together with their features.
_RETIRED = ("alpha", "alpha_grad", "beta3_ema", "clip_threshold")


class Seam(BaseSeam):
    """The places where the plugin attaches, each with what is lost without it."""

    ENTRIES = "stepforge's added optimizers are not offered"
    FUSED_BACK_PASS = "only the optimizers that have a fused back pass in OneTrainer can use one"
    RATE_LOG = "the logged rate of an added Prodigy leaves out d"
    SETTINGS = "configs lose stepforge's settings"
    CONFIG_LOADING = "a config needs its settings in both optimizer and optimizer_defaults"
    DEFAULTS = "stepforge's added optimizers are not offered, and the window shows none of stepforge's settings"
    FACTORY = "stepforge builds no optimizer"
    MUON_SPLIT = "stepforge builds no Muon"
    SCHEDULE = "Kourkoutas-beta cannot follow a warm-up that is a share of the run"
    STATE_PLACEMENT = "a run with offloaded state cannot be resumed"
    LAYER_OFFLOADING = "a fused back pass cannot run beside asynchronous layer offloading"
    EMA = "the EMA of 16-bit weights cannot be kept in fp32, and would stall"
    KEEP_BEST = "keep_best cannot follow a run"
    WINDOW = "the window shows none of stepforge's settings, which still act from a config"
    AUXILIARY_WINDOW = "the window of Muon's auxiliary Adam shows none of stepforge's settings, which still act"
    MAIN_WINDOW = "findings go only to the console, and not to the main window"
    CHECK = "the console does not show the check of a config before its run"
    RUN_START = "a run that stepforge cannot build is refused only once the model has loaded"
    MODEL_SETUP = "backups are checked only where the optimizer is built"


@dataclass
class Plugin(Attachment):
    """`types`, `blanks` and `windows` are OneTrainer's own, from before the plugin added to them."""

    names: tuple[str, ...] = STOCK
    types: dict[str, type] = field(default_factory=dict)
    blanks: dict[str, Any] = field(default_factory=lambda: dict(BLANKS))
    windows: dict[str, dict[str, Any]] = field(default_factory=dict)
    running: str | None = None  # the entry that we built last, unless OneTrainer has built one since
    fuses: bool = False  # whether that run has a fused back pass
    has_window: bool = False  # whether the main window shows each run's check
    refusal: str = ""  # why we refused the run that the main window started last
    length: Length | None = None  # what keep_best says of that run so far
    scores_file: Path | None = None  # its record, once it has a best model
    begin_best: Callable[[int], None] | None = None  # waits for the length of a run with keep_best
    enum: Any = None  # OneTrainer's enum of optimizers, once it has our entries

    @property
    def added(self) -> list[str]:
        """The entries that we add, with any of ours that OneTrainer has dropped."""
        return [name for name in (*ADDED, *REPLACED) if name not in self.names]

    @property
    def has_worded_orthograd(self) -> bool:
        return self.types.get("orthogonal_gradient") is str

    def entry(self, name: str) -> Entry | None:
        """The entry of that name, if our core can stand in for it here."""
        if name in (*REPLACED, *self.added, *_ALSO_THEIRS) or (name in STOCK and can_take_over(registry.get(name))):
            return registry.get(name)
        return None

    def entries(self) -> list[Entry]:
        return [entry for entry in map(self.entry, (*self.names, *self.added)) if entry]

    def builds(self, entry: Entry, switch: bool | None) -> bool:
        """Whether our core is to run the entry, given the config's `use_stepforge`."""
        if can_take_over(entry):
            return TAKEOVER.is_requested(entry.name, takes_all=self.takes_all, switch=switch)
        return entry.name in self.added or switch is not False

    def builds_by_default(self, entry: Entry) -> bool:
        return self.builds(entry, None)

    def own_window(self, entry: Entry) -> Mapping[str, Any]:
        """The keys that OneTrainer itself offers for the entry."""
        usual = {their_name(entry, name): None for name in stock_settings(entry)}
        return {} if entry.name in self.added else self.windows.get(entry.name, usual)

    def known_keys(self, entry: Entry) -> dict[str, str]:
        """Every key that acts while we build the entry, with its setting's name."""
        own = {their_name(entry, name): name for name in stock_settings(entry)}
        keys = own | {name: name for name in plugin_settings(entry)} | takeover_settings(entry)
        if "orthogonal_gradient" in keys:
            keys[ITERATIVE] = ITERATIVE
        # If OneTrainer takes up one of our own names, it may do that job itself.
        claimed = (self.blanks.keys() - BLANKS.keys()) & EXECUTION_DEFAULTS.keys()
        return {key: name for key, name in keys.items() if key not in claimed}

    def our_keys(self, entry: Entry) -> dict[str, str]:
        """The known keys that OneTrainer's own build would not read."""
        theirs = self.own_window(entry)
        return {key: name for key, name in self.known_keys(entry).items() if key not in theirs}

    def vanished_keys(self, entry: Entry) -> list[str]:
        """Settings that have left the entry's window, and that OneTrainer may now take from elsewhere."""
        if entry.name in self.added or entry.name not in self.windows:
            return []
        retired = _RETIRED if self.has_worded_orthograd and entry.name in REPLACED else ()
        keys = [their_name(entry, name) for name in stock_settings(entry)]
        return [key for key in keys if key not in (*self.windows[entry.name], *retired)]

    def vanished_numbers(self, entry: Entry) -> list[str]:
        """The vanished keys that hold numbers. Unlike a switch, a number cannot be assumed to be off."""
        return [key for key in self.vanished_keys(entry) if not isinstance(BLANKS[key], bool)]

    def unknown_settings(self) -> str | None:
        """A sentence about every entry's unknown settings, if there are any."""
        unknown = {
            entry.name: keys
            for entry in self.entries()
            if (keys := self.unknown_keys(entry) + self.vanished_numbers(entry))
        }
        if not (unknown and self.windows):
            return None
        keys = sorted({key for each in unknown.values() for key in each})
        names = "any optimizer" if len(unknown) == len(self.entries()) else ", ".join(unknown)
        return (
            f"OneTrainer has added or moved settings, which stepforge does not know: {', '.join(keys)}. "
            f"While one is in use, stepforge does not build {names}."
        )

    def unknown_keys(self, entry: Entry) -> list[str]:
        """OneTrainer's settings for the entry that we would ignore. A key that is in no window counts for all."""
        known = {*self.known_keys(entry), *entry.backend_keys, "optimizer"}
        offered = {key for window in self.windows.values() for key in window}
        loose = [key for key in self.blanks if key not in BLANKS and key not in offered]
        return [key for key in (*self.own_window(entry), *loose) if key not in known]
