"""The declaration of an optimizer class on our core, from which its signature, its help and its entries are made."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pkgutil import resolve_name
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from stepforge.errors import ConfigError, nearest
from stepforge.interop.checkpoint_format import CheckpointFormat
from stepforge.interop.library_class import LibraryClass
from stepforge.interop.spellings import Spellings
from stepforge.options import OPTIONS, Option
from stepforge.options.arguments import ARGUMENT_NAMES, FUNCTIONS, as_arguments, as_settings, is_argument, option_for
from stepforge.options.auxiliary import has_auxiliary
from stepforge.options.constraints import Clash, Constraint
from stepforge.options.defaults import EXECUTION_DEFAULTS, ROUTING_DEFAULTS
from stepforge.options.families import FAMILY_OPTIONS
from stepforge.options.option import AUTO
from stepforge.registry.entry import Entry

if TYPE_CHECKING:
    from torch.optim import Optimizer

# Every class takes these, by keyword unless its declaration lists them.
_EVERY_CLASS = {
    "weight_decay": 0.0,
    "state_precision": "auto",
    "stochastic_rounding": True,
    "compiled_optimizer": AUTO,
}

# The usual reasons for an entry to differ from its class.
AS_ONETRAINER = "as in OneTrainer"
FOR_FINE_TUNING = "as a starting point for fine-tuning"


@dataclass(frozen=True)
class EntrySpec:
    """A name under which configs offer the class.

    `differs` maps each reason to the defaults, by their names in a config, that it changes from the class's.
    `details` holds further fields of the `Entry`.
    """

    name: str
    summary: str
    differs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, kw_only=True)
class Declaration:
    """Describes an optimizer class on our core, without importing it.

    `positional` and `keywords` together are the class's one table of defaults, under its arguments' names.

    `clashes` and `constraints` are the algorithm's own rules between settings. They apply to its entries' configs and
    to its parameter groups, where the rate is called `lr` and each beta has a name of its own.
    """

    name: str  # of the class
    module: str  # its file in stepforge/optimizers
    family: str
    positional: Mapping[str, Any]  # in order, after `params`
    keywords: Mapping[str, Any] = field(default_factory=dict)
    without: tuple[str, ...] = ()  # the arguments that every other class takes and this one does not
    entries: tuple[EntrySpec, ...]
    options: Mapping[str, Option] = field(default_factory=dict)  # its own options, which the catalog lacks
    redefined: Mapping[str, Option] = field(default_factory=dict)  # catalog options with another meaning here
    clashes: tuple[Clash, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    stands_for: tuple[LibraryClass, ...] = ()  # other libraries' classes whose calls it takes
    continues: tuple[CheckpointFormat, ...] = ()  # other libraries' checkpoints that it loads
    closed_betas: bool = False  # its rule never divides by 1 - beta, so a beta may be 1
    shardable: bool = True  # its rule needs no whole row or column
    takes_pairs: bool = False  # its rule has a `PairStage` for the tensors whose tags say `is_paired`

    def __post_init__(self) -> None:
        for name in self.options:
            if is_argument(name):
                raise ConfigError(f"The declaration {self.name} declares {name!r}, which the catalog already does.")
            if name not in self.defaults:
                raise ConfigError(f"The declaration {self.name} declares {name!r}, but gives it no default.")
        for name in self.defaults:
            if not (self.has_setting(name) or name in FUNCTIONS):
                hint = nearest(name, [*OPTIONS, *self.options, "lr", "betas"])
                fault = f"The declaration {self.name} has a default for the undeclared {name!r}."
                raise ConfigError(f"{fault} {hint} A new option goes in the declaration's `options`.")

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        """The default of each argument in the signature, in order."""
        listed = {**self.positional, **self.keywords}
        rest = {name: value for name, value in _EVERY_CLASS.items() if name not in (*listed, *self.without)}
        return MappingProxyType(listed | rest)

    @cached_property
    def spellings(self) -> Spellings:
        """How the classes that it stands for name their arguments."""
        return Spellings.of(self.stands_for, self.defaults)

    @cached_property
    def own_options(self) -> dict[str, Option]:
        """Its options that a config keeps in `extra`: its own and its family's."""
        own = {name: replace(each, name=name, section=each.section or self.name) for name, each in self.options.items()}
        return {name: each for name, each in FAMILY_OPTIONS.items() if name in self.defaults} | own

    def option_for(self, argument: str) -> Option | None:
        """The option that checks this argument, or None if it has none."""
        own = self.own_options.get(argument) or self.redefined.get(argument)
        return own or option_for(argument, closed_betas=self.closed_betas)

    def has_setting(self, key: str) -> bool:
        """Whether a key of a parameter group is one of this class's settings."""
        return (key in self.defaults or key in EXECUTION_DEFAULTS) and (key in self.own_options or is_argument(key))

    @cached_property
    def config_defaults(self) -> Mapping[str, Any]:
        """The class's defaults, under their names in a config."""
        settings = as_settings({**self.defaults, **EXECUTION_DEFAULTS})
        return {**settings, **ROUTING_DEFAULTS} if has_auxiliary(settings) else settings

    def entry(self, spec: EntrySpec) -> Entry:
        """Make one of the class's entries."""
        changes = {name: value for changed in spec.differs.values() for name, value in changed.items()}
        for name, value in changes.items():
            if self.config_defaults.get(name, value) == value:
                raise ConfigError(
                    f"The entry {spec.name} lists {name!r}, which is no default of {self.name} to change."
                )
        aliases = {**self.spellings.names, **self.spellings.argument_names}
        return Entry(
            spec.name,
            self.family,
            spec.summary,
            CoreFactory(self, spec),
            {**self.config_defaults, **changes},
            extra_options=self.own_options,
            redefined=self.redefined,
            aliases={theirs: ours for theirs, ours in aliases.items() if ours in self.config_defaults},
            closed_betas=self.closed_betas,
            sharding=self.shardable,
            takes_pairs=self.takes_pairs,
            clashes=self.clashes,
            constraints=self.constraints,
            **spec.details,
        )


@dataclass(frozen=True, eq=False)
class CoreFactory:
    """Builds a declared class from an entry's settings. The class is imported on the first call."""

    declaration: Declaration
    spec: EntrySpec

    def __call__(self, groups: list[dict[str, Any]], settings: dict[str, Any]) -> "Optimizer":
        optimizer: Optimizer = resolve_name(f"stepforge.optimizers:{self.class_name}")(
            groups, **self.arguments(settings)
        )
        return optimizer

    @property
    def class_name(self) -> str:
        return self.declaration.name

    @property
    def path(self) -> str:
        return f"stepforge.{self.class_name}"

    def arguments(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The constructor's arguments for these settings."""
        arguments = {ARGUMENT_NAMES.get(key, key): value for key, value in settings.items()}
        return as_arguments({key: value for key, value in arguments.items() if key not in ROUTING_DEFAULTS})
