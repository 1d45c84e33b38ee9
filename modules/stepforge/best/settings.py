"""How the settings of keep_best get from a config, through its optimizer, to whatever scores the run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from stepforge.errors import ConfigError, Problem
from stepforge.notices import warn
from stepforge.options import OPTIONS
from stepforge.options.best import BEST_DEFAULTS, interval_problem
from stepforge.utils.commands import own_command

_ATTRIBUTE = "_stepforge_best"


class BestSettings(NamedTuple):
    keep_best: bool
    keep_best_every: float | None
    keep_best_decay: float
    patience: int


class _Request(NamedTuple):
    settings: dict[str, Any]
    guards: list[Callable[[], object]]  # each lifts one refusal


def _refuse(*_: object) -> None:
    cure = (
        f"In a trainer that has validation, run `{own_command('attach', 'TRAINER')}` with its name. In your own loop, "
        "hand the optimizer to stepforge.KeepBest. Otherwise switch keep_best off."
    )
    raise ConfigError(Problem("keep_best", "keep_best is on, but nothing here scores held-out images.", cure))


def leave_with(optimizer: Any, settings: Mapping[str, Any]) -> None:
    """Store a config's settings with its optimizer, which refuses to step until someone takes them up."""
    request = _Request({name: settings[name] for name in BEST_DEFAULTS}, [])
    if request.settings != BEST_DEFAULTS:
        vars(optimizer)[_ATTRIBUTE] = request
    if settings["keep_best"]:
        request.guards.append(optimizer.register_step_pre_hook(_refuse).remove)
        trained = (param for group in optimizer.param_groups for param in group["params"] if param.requires_grad)
        # A fused back pass may never call step().
        request.guards.extend(param.register_hook(_refuse).remove for param in islice(trained, 1))


def wanted(optimizers: Any, given: Mapping[str, Any] | None = None) -> BestSettings:
    """Take up the settings that one or several optimizers were built with. `given` overrides them."""
    settings = dict(BEST_DEFAULTS)
    for request in _requests(optimizers if isinstance(optimizers, list | tuple) else [optimizers]):
        while request.guards:
            request.guards.pop()()
        settings |= request.settings
    for name, value in (given or {}).items():
        settings[name] = BEST_DEFAULTS[name] if value is None else OPTIONS[name].check(value)
    if problem := interval_problem(settings):
        raise ConfigError(problem)
    for name in given or ():
        if settings[name] != BEST_DEFAULTS[name] and (cause := OPTIONS[name].idle_because(settings)):
            warn(f"{name} has no effect while {cause}.")
    return BestSettings(**settings)


def _requests(optimizers: Iterable[Any]) -> Iterator[_Request]:
    for optimizer in optimizers:
        while optimizer is not None:  # our wrappers and accelerate's hold the next under this name
            own = getattr(optimizer, "__dict__", {})
            if _ATTRIBUTE in own:
                yield own[_ATTRIBUTE]
            optimizer = own.get("optimizer")
