"""Builds another library's optimizer class, and refuses any setting that the class would silently ignore."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from stepforge.errors import ConfigError, MissingPackageError
from stepforge.registry.library_faults import BuildCheck

if TYPE_CHECKING:
    from torch.optim import Optimizer


@dataclass(frozen=True)
class LibraryFactory:
    """Builds the class at `path` from an entry's settings.

    `renames` gives the library's name for a setting, and `keywords` are the arguments that it reads from `**kwargs`.
    `own_dtypes` are the keys of state that the library does not keep in the weights' type.
    """

    path: str
    defaults: Mapping[str, Any]
    renames: Mapping[str, str] = field(default_factory=dict)
    keywords: tuple[str, ...] = ()
    betas: int = 2
    checks: tuple[BuildCheck, ...] = ()
    own_dtypes: tuple[str, ...] = ()

    def arguments(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The constructor's arguments for these settings."""
        # fused_back_pass is only a request to the trainer. If prodigy-plus got it, its step() would do nothing.
        names = {"learning_rate": "lr", **self.renames}
        arguments = {names.get(key, key): value for key, value in settings.items() if key != "fused_back_pass"}
        if "beta1" in arguments:
            arguments["betas"] = tuple(arguments.pop(f"beta{number + 1}") for number in range(self.betas))
        if "eps2" in arguments:
            arguments["eps"] = (arguments["eps"], arguments.pop("eps2"))
        return arguments

    def __call__(self, groups: list[dict[str, Any]], settings: dict[str, Any]) -> "Optimizer":
        library = self.path.partition(".")[0]
        try:
            cls = resolve_name(self.path)
        except (ImportError, RuntimeError, AttributeError) as error:
            raise MissingPackageError(f"{library} is installed, but {self.path} cannot be imported: {error}") from error
        taken = {*inspect.signature(cls.__init__).parameters, *self.keywords}
        arguments, usual = self.arguments(settings), self.arguments(self.defaults)
        for name in arguments.keys() - taken:
            if arguments.pop(name) != usual[name]:
                raise ConfigError(
                    f"The installed {library} has no {name} for {cls.__name__}, so it must stay {usual[name]}."
                )
        try:
            optimizer: Optimizer = cls(groups, **arguments)
        except (ValueError, NotImplementedError, AssertionError) as error:
            raise ConfigError(f"{self.path} refuses these settings: {error}") from None
        changed = {name: value for name, value in arguments.items() if value != usual[name]}
        for check in self.checks:
            if fault := check(optimizer, changed):
                raise ConfigError(f"{self.path} cannot run these settings: {fault}")
        if self.own_dtypes:
            from stepforge.registry.library_state import keep_saved_dtypes

            keep_saved_dtypes(optimizer, self.own_dtypes)
        return optimizer
