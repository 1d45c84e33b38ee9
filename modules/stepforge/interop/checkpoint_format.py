"""The checkpoints of one class of another library: how to recognise them, read them and write them.

State keys are spelled out here and in the libraries' files, because they are part of the checkpoint format and the
modules that declare them import torch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from stepforge.errors import StateError

Values = Mapping[str, Any]
Shape = tuple[int, ...]

FROM_SCHEDULERS = frozenset(("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"))
# Our averages over rows and columns, and their names in the libraries' Adafactor and CAME.
LINE_KEYS = {
    "square_rows": "exp_avg_sq_row",
    "square_columns": "exp_avg_sq_col",
    "residual_rows": "exp_avg_res_row",
    "residual_columns": "exp_avg_res_col",
}


class Export(NamedTuple):
    """One of our saved groups, on its way to another library's class."""

    group: Values
    arguments: Values  # those that the class is built with, where they change what it saves


@dataclass(frozen=True)
class CheckpointFormat:
    """Keys are listed in texts, with spaces between them.

    A key that is not listed may belong to a fork of the library that steps in another way, so it is refused.
    """

    counts_by_group: ClassVar[bool] = False  # it has one step count for a group, where we have one for each tensor

    name: str  # for messages
    group_keys: str  # every group has these
    state_keys: str
    optional_keys: str = ""  # of a group
    dropped: str = ""  # further optional keys of a group, which mean nothing here

    def recognises(self, group: Values, states: Sequence[Values]) -> bool:
        """Whether this class saved the group, judging by its keys and by the state of its tensors."""
        return {"lr", *self.group_keys.split()} <= group.keys()

    def group(self, saved: Values, trainers_keys: set[Any]) -> dict[str, Any]:
        """A saved group under our names. `trainers_keys` are keys that the trainer has added to the groups."""
        known = {"lr", "params", "param_names", *f"{self.group_keys} {self.optional_keys} {self.dropped}".split()}
        if unknown := saved.keys() - known - FROM_SCHEDULERS - trainers_keys:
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

    # Reading. A library overrides what differs, and each method is given a copy.

    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        return group

    def flattened(self, state: Values) -> dict[str, Any]:
        return dict(state)

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        return state

    # Writing

    def export_group(self, export: Export, scalars: Sequence[Values]) -> dict[str, Any]:
        """Every key that the class reads in a group. `scalars` has the single numbers in each tensor's state."""
        return picked(export.group, self.group_keys)

    def export_state(self, export: Export, values: Values, shape: Shape) -> dict[str, Any] | None:
        """One tensor's state, from the dense values of our slots. None if the tensor must start afresh."""
        return present(values, self.state_keys)


def picked(state: Values, names: str) -> dict[str, Any]:
    """The named entries of `state`. Raises `KeyError` if one is missing."""
    return {name: state[name] for name in names.split()}


def present(state: Values, names: str) -> dict[str, Any]:
    """Those of the named entries that `state` has."""
    return {name: state[name] for name in names.split() if name in state}


def with_lines(values: Values) -> dict[str, Any]:
    """The state of an Adafactor or a CAME. Each of their steps works out "RMS" again."""
    lines = {theirs: values[ours] for ours, theirs in LINE_KEYS.items() if ours in values}
    return {**present(values, "step exp_avg exp_avg_sq"), **lines, "RMS": 0}


def momentum_or_zeros(values: Values, shape: Shape) -> dict[str, Any]:
    """The momentum, or zeros at a beta1 of 0, where other libraries keep one and we do not."""
    import torch

    return {"exp_avg": values["exp_avg"] if "exp_avg" in values else torch.zeros(shape, device="cpu")}
