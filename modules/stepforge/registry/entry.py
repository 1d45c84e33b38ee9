"""`Entry`: an optimizer that a config can name, with its settings and their defaults."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pkgutil import resolve_name
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from stepforge.errors import ConfigError, Problem, nearest
from stepforge.options import OPTIONS, Option
from stepforge.options.arguments import option_for
from stepforge.options.auxiliary import AUXILIARY_OPTIONS, NESTED
from stepforge.options.constraints import Clash, Constraint
from stepforge.options.defaults import UNIVERSAL_DEFAULTS
from stepforge.utils.packages import is_installed, require

if TYPE_CHECKING:
    from torch.optim import Optimizer

Factory = Callable[[list[dict[str, Any]], dict[str, Any]], "Optimizer"]

_LEAST_MULTIPLIER, _USUAL_D0 = 0.01, 1e-6
_MOST_USUAL_FOR_ADAMW = 5e-4  # on a LoRA. PoLoRA at this rate is like AdamW at 1e-5
# Fields for an entry whose rate only multiplies a step size that it finds itself. `SELF_TUNING` is for one that
# estimates that size as d.
RATE_NEAR_ONE: dict[str, Any] = {"plausible_rates": (_LEAST_MULTIPLIER, 10.0)}
SELF_TUNING: dict[str, Any] = {"learning_rate_free": True, **RATE_NEAR_ONE}


@dataclass(frozen=True)
class Package:
    """A package that an entry needs, by the name of its module and by its name for pip."""

    module: str
    requirement: str


@dataclass(frozen=True, eq=False)
class Entry:
    """An optimizer that a config can name.

    `factory(groups, settings)` builds it from parameter groups and a value for every key of `defaults`; a
    "module:name" text is imported when needed. A key that `OptimizerConfig` has no field for is declared in
    `extra_options`, and users set it in the config's `extra`. `null_means` is for nulls that are not the default.

    `redefined` gives a field another range or meaning here, and `aliases` are other programs' names for settings.
    `backend_keys` only choose another library's back end, and are dropped with a note.

    `clashes` and `constraints` are its own rules between settings, beside those of `options.constraints`. A config that
    breaks a constraint is refused. One that breaks only `soft_constraints` opens, and gets their problems as advice.
    """

    name: str
    family: str
    summary: str
    factory: Factory | str
    defaults: Mapping[str, Any]
    null_means: Mapping[str, Any] = field(default_factory=dict)
    extra_options: Mapping[str, Option] = field(default_factory=dict)
    redefined: Mapping[str, Option] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    backend_keys: tuple[str, ...] = ()
    above_zero: tuple[str, ...] = ()  # settings whose default of 0 the library refuses
    package: Package | None = None
    plausible_rates: tuple[float, float] = (1e-8, 0.1)
    closed_betas: bool = False
    learning_rate_free: bool = False
    schedule_free: bool = False
    holds_rate: bool = False  # no schedule acts on it, so `no_schedule` is on by default
    sharding: bool = False  # it works under FSDP2, and a library's class that does so works on flat pieces too
    works_under_zero: bool = False  # for any other class of a library. The core tries its rules as it starts
    counts_by_group: bool = False  # each `step()` counts for every group, and ZeRO 3 calls it once for each
    takes_pairs: bool = False  # it steps a LoRA's two matrices together, at a rate that does not depend on alpha
    ignored: tuple[str, ...] = ()  # settings that the library takes and does not act on
    # An entry that has two builds holds a plain entry for each. `library_choice` chooses between them.
    core: "Entry | None" = None
    library: "Entry | None" = None
    has_core_twin: bool = False  # it is the `library` of such an entry
    clashes: tuple[Clash, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    soft_constraints: tuple[Constraint, ...] = ()

    def __post_init__(self) -> None:
        universal = {**UNIVERSAL_DEFAULTS, "no_schedule": self.holds_rate}
        object.__setattr__(self, "defaults", {**self.defaults, **universal, **self.defaults})
        for name in ("defaults", "null_means", "extra_options", "redefined", "aliases"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))
        if "learning_rate" not in self.defaults:
            raise ConfigError(f"The entry {self.name} needs a default learning_rate.")
        for key in self.defaults:
            if not (key in OPTIONS or key in AUXILIARY_OPTIONS or key in self.extra_options):
                raise ConfigError(
                    f"The entry {self.name} has a default for the undeclared {key!r}. {nearest(key, OPTIONS)}"
                )

    @cached_property
    def options(self) -> Mapping[str, Option]:
        """Its options, in the order of their sections."""
        shared = {name: option_for(name, closed_betas=self.closed_betas) for name in OPTIONS if name in self.defaults}
        fields = {name: option for name, option in shared.items() if option} | dict(self.redefined)
        auxiliary = {name: option for name, option in AUXILIARY_OPTIONS.items() if name in self.defaults}
        sections = ["Common", *(each.section for each in (*self.extra_options.values(), *OPTIONS.values()))]

        def place(item: tuple[str, Option]) -> tuple[int, bool]:
            name, option = item
            return sections.index(
                (OPTIONS[NESTED] if name in auxiliary else option).section
            ), name in UNIVERSAL_DEFAULTS

        return MappingProxyType(dict(sorted({**fields, **auxiliary, **self.extra_options}.items(), key=place)))

    @property
    def fused_back_pass(self) -> bool:
        """Whether it can step each tensor during the backward pass."""
        return "fused_back_pass" in self.defaults

    @property
    def on_core(self) -> bool:
        """Whether it can run on our core."""
        return "offload_state" in self.defaults

    @property
    def is_available(self) -> bool:
        """Whether the package that it needs, if any, is installed."""
        return self.package is None or is_installed(self.package.module)

    def keeps_average(self, settings: Mapping[str, Any]) -> bool:
        """Whether it keeps an average of the weights, which `eval()` must swap in for sampling and saving."""
        return bool(settings.get("ema_decay") or (self.schedule_free and settings.get("use_schedulefree", True)))

    def refuse_idle_rates(self, rates: Iterable[float], settings: Mapping[str, Any]) -> None:
        """Raise `ConfigError` if the entry needs a far higher rate than AdamW, and a trainer gives it AdamW's."""
        trained = list(filter(None, map(float, rates))) or [1.0]  # a rate of 0 freezes a group
        lowest, highest = min(trained), max(trained)
        if self.takes_pairs and highest <= _MOST_USUAL_FOR_ADAMW:  # an embedding's group may well be that low
            harm = f"would learn next to nothing at a learning rate of {highest:g}, which suits AdamW"
            cure = f"Set the LoRA's learning rates in the trainer's config to about {self.defaults['learning_rate']:g}."
            raise ConfigError(Problem("learning_rate", f"{self.name} {harm}.", cure))
        gain = max(1.0, settings.get("d_coef", 1.0), settings.get("d0", 0.0) / _USUAL_D0)
        if self.plausible_rates[0] >= _LEAST_MULTIPLIER > lowest * gain:
            harm = f"would learn next to nothing at a learning rate of {lowest:g}"
            cure = "Set every learning rate in the trainer's config to 1."
            raise ConfigError(Problem("learning_rate", f"{self.name} finds its own step size, and {harm}.", cure))

    def build(self, groups: list[dict[str, Any]], settings: dict[str, Any]) -> "Optimizer":
        """Build the optimizer. Call this on the plain entry of a config's `resolution()`, with its `settings`."""
        if self.package is not None:
            require(self.name, {self.package.module: self.package.requirement})
        factory: Factory = resolve_name(self.factory) if isinstance(self.factory, str) else self.factory
        return factory(groups, {key: value for key, value in settings.items() if key not in UNIVERSAL_DEFAULTS})


def off(*switches: str) -> dict[str, Any]:
    """Defaults with each of these switches off."""
    return dict.fromkeys(switches, False)


def redefine(**changes: dict[str, Any]) -> dict[str, Option]:
    """Copies of the catalog's options with some fields changed, as in `redefine(eps={"help": "..."})`."""
    return {name: replace(OPTIONS[name], **changed) for name, changed in changes.items()}


# What beta3 means throughout the Prodigy family.
PRODIGYS_BETA3: dict[str, Any] = {
    "help": "How much of d's sums is kept at each step. null is the root of beta 2.",
    "optional": True,
    "section": "Prodigy",
}
