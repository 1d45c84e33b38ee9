"""What is known about one library's checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stepforge.errors import StateError
from stepforge.stages.slots import Shape

Values = Mapping[str, Any]

FROM_SCHEDULERS = frozenset(("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"))


@dataclass(frozen=True)
class Layout:
    """Keys are listed in texts, with spaces between them. A key that is not listed may belong to a fork of the
    library that steps in another way, so it is refused.
    """

    name: str  # as the classes' `continues` and messages have it
    group_keys: str  # every group has these
    state_keys: str
    optional_keys: str = ""  # of a group
    dropped: str = ""  # further optional keys of a group, which mean nothing here

    def recognises(self, group: Values, states: Sequence[Values]) -> bool:
        return {"lr", *self.group_keys.split()} <= group.keys()

    def group(self, saved: Values, hosts_keys: set[Any]) -> dict[str, Any]:
        """The group as we would hold it."""
        known = {"lr", "params", "param_names", *f"{self.group_keys} {self.optional_keys} {self.dropped}".split()}
        if unknown := saved.keys() - known - FROM_SCHEDULERS - hosts_keys:
            raise StateError(
                f"The checkpoint's groups have {min(unknown, key=str)!r}, which is not known from {self.name}. "
                "If the trainer put it there, give this optimizer's groups that key too."
            )
        try:
            settings = self.settings(dict(saved))
        except (TypeError, ValueError) as error:
            raise StateError(f"The checkpoint's settings are not those of {self.name}: {error}") from None
        return {key: value for key, value in settings.items() if key not in self.dropped.split()}

    def state(self, saved: Values, group: Values, shape: Shape) -> dict[str, Any]:
        """One tensor's state, with its averages dense. `group` is the saved one."""
        state = self.flattened(saved)
        if unknown := state.keys() - set(self.state_keys.split()):
            raise StateError(f"it has {min(unknown, key=str)!r}, which is not known from {self.name}")
        try:
            return self.slots(state, group, shape) if state else {}
        except KeyError as error:
            raise StateError(f"its {error} is missing") from None
        except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise StateError(f"it is not as {self.name} saves it ({error})") from None

    # What a library refines. Each is given a copy.

    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        return group

    def flattened(self, state: Values) -> dict[str, Any]:
        return dict(state)

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        return state


def picked(state: Values, names: str) -> dict[str, Any]:
    """Raises `KeyError` for one that is missing."""
    return {name: state[name] for name in names.split()}
