"""Picks the class that a trainer's file is to name, among those of the requested algorithm."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stepforge.registry.library_choice import USE_LIBRARY
from stepforge.trainer_files.common.optimizer_class import OptimizerClass
from stepforge.trainer_files.common.own_names import FUSED, OwnClass
from stepforge.trainer_files.common.trainer_file import RATE, Request, keeps_small_updates

# These settings must hold even if the config names only the entry. Otherwise a class could run Muon on every
# matrix, or quantise its state.
_ALWAYS_MEANT = ("MuonWithAuxAdam", "state_precision")


class Choice(NamedTuple):
    """A class that the file could name."""

    name: str
    built: OptimizerClass
    is_present: bool = False  # the file names it already
    adds_hook: bool = False  # the trainer would have to be attached
    selectors: Mapping[str, Any] = {}

    def settings(self, request: Request) -> dict[str, Any]:
        """The settings that this class would run with. If it uses Kahan summation by default, that stays on."""
        if self.is_present:
            wanted = {name: request.settings[name] for name in request.changed}
            return {**request.settings, **{name: self._with(name, value) for name, value in wanted.items()}}
        unasked = {"kahan_sum"} - {*request.required} if request.is_switch else set()
        return self.built.bare_settings() | {
            name: value
            for name, value in request.settings.items()
            if self.built.carries(name, value) and name not in unasked
        }

    def _with(self, name: str, value: Any) -> Any:
        return value if self.built.carries(name, value) else self.built.bare_settings()[name]


def best_choice(
    choices: Sequence[Choice], request: Request, has_key_for: Callable[[str, str], bool]
) -> tuple[Choice, list[str]]:
    """The best class, and the settings that it cannot take.

    Keeping small updates comes first where the request needs that, then the fewest missing settings, then needing no
    hook. Of equals, the earliest wins.
    """
    wanted = request.wants_library
    fitting = [each for each in choices if isinstance(each.built, OwnClass) or wanted in (None, each.built.is_library)]
    scored = [
        (each, _missing(each, request, has_key_for) + [USE_LIBRARY] * (not fitting)) for each in fitting or choices
    ]
    return min(scored, key=lambda pair: (_loses_updates(pair[0], request), len(pair[1]), pair[0].adds_hook))


def eager_anyway(built: OptimizerClass, request: Request) -> set[str]:
    """`{"compile"}` if `compile=false` is asked of a class that never compiles, so nothing need be written."""
    is_eager = "compile" not in built.takes and not built.is_taken_over
    return {"compile"} if is_eager and request.settings.get("compile") is False else set()


def _loses_updates(choice: Choice, request: Request) -> bool:
    keeps = choice.built.compensates or keeps_small_updates(choice.settings(request))
    return request.keeps_small_updates and not keeps


def _missing(choice: Choice, request: Request, has_key_for: Callable[[str, str], bool]) -> list[str]:
    """The settings that the class cannot take. In an edit, those include the present class's defaults."""
    built = choice.built
    bare = built.bare_settings() | ({FUSED: False} if isinstance(built, OwnClass) else {})
    # Kahan summation takes the place of the rounding that a class has by default.
    replaced = {"stochastic_rounding"} - {*request.required} if "kahan_sum" in request.changed else set()
    return [
        setting
        for setting, value in request.settings.items()
        if setting not in (RATE, USE_LIBRARY, *replaced, *eager_anyway(built, request))
        and (setting in (*request.required, *built.ignored, *_ALWAYS_MEANT) or not request.is_switch)
        and value != bare[setting]
        and not (built.carries(setting, value) or has_key_for(choice.name, setting))
        and (setting in request.changed or not choice.is_present)
    ]
