"""Finds bad gradients before a step, or counts the steps that were skipped for them."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from stepforge.engine.ambient import lasting_tensors
from stepforge.engine.batch import Member
from stepforge.engine.kernel import GRAD_SQ_LIMIT, STREAK_UNIT
from stepforge.engine.norms import GradientNorms
from stepforge.errors import NonFiniteGradientError, SkippedStepWarning
from stepforge.notices import warn

POLL_INTERVAL = 100  # steps between looks at an accelerator's counts
LONGEST_STREAK = 100  # of one tensor's skipped steps
_WITHHELD_LOOKS = 10  # how many steps at the end of a withheld streak are checked. Each waits for the device
_FAULT = "NaN, Inf or values too large to square"
_CAUSES = (
    "The usual causes are fp16 overflowing in the model or its VAE (use bf16), a damaged model or cached latent, a "
    "learning rate that is far too high, and a loss with no finite slope, such as a root of 0."
)


def require_good_gradients(members: Sequence[Member]) -> None:
    """Raise `NonFiniteGradientError` if any of these parameters has a bad gradient."""
    if bad := _with_bad_gradients(members):
        raise NonFiniteGradientError(f"The gradient of {_listed(bad)} holds {_FAULT}. No step was taken.")


def _with_bad_gradients(members: Sequence[Member]) -> list[Member]:
    """Costs one read from each device."""
    bad = [
        member
        for measured, squares in GradientNorms().squares(members)
        for member, square in zip(measured, squares.tolist(), strict=True)
        if not square < GRAD_SQ_LIMIT
    ]
    return sorted(bad, key=lambda member: member.index)


def _listed(members: Sequence[Member]) -> str:
    more = f" and {len(members) - 3} more" if len(members) > 3 else ""
    return ", ".join(member.label for member in members[:3]) + more


class SkipCounter:
    """Counts the steps that kernels skip, and warns at the first and whenever the total has doubled.

    The counts stay on their device until a poll. One number holds two of them: the skips since the last poll in its
    low bits, and the skips in a row in its high bits.
    """

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()  # by parameter index
        self._unread: dict[Hashable, Tensor] = {}
        self._steps, self._next_poll = 0, POLL_INTERVAL
        self._told = 0  # the total at the last warning
        self._stuck: list[int] = []  # the parameters whose streak has reached the limit
        self._withheld = self._steps_when_cleared = 0

    def counter(self, device: torch.device, count: int) -> Tensor:
        """Where kernels on `device` count the skips of `count` parameters."""
        for unread in self._unread.values():
            if (unread.device, len(unread)) == (device, count):
                return unread
        with lasting_tensors():  # it is read and cleared outside steps too
            return self._unread.setdefault(len(self._unread), torch.zeros(count, dtype=torch.int32, device=device))

    def close_step(self, members: Sequence[Member]) -> None:
        """Count a step. Counts on the CPU are read at once, and the others when a poll is due."""
        self._steps += 1
        if is_due := self._steps >= self._next_poll:
            self._next_poll = self._steps + POLL_INTERVAL
        for unread in self._unread.values():
            if unread.any() if unread.is_cpu else is_due:
                self._read(unread)
        self._tell(members)

    def poll(self, members: Sequence[Member]) -> None:
        """Read all counts now, which waits for the device."""
        for unread in self._unread.values():
            self._read(unread)
        self._tell(members)

    def refuse_long_streaks(self, members: Sequence[Member]) -> None:
        """Raise if a streak has reached the limit. It raises once, so a trainer that fixes the cause can go on."""
        if stuck := [members[index] for index in self._stuck]:
            self.end_streaks()
            raise NonFiniteGradientError(
                f"The gradient of {_listed(stuck)} has held {_FAULT} for {LONGEST_STREAK} steps in a row, so nothing "
                f"was learned there, and the run is stopped. {_CAUSES}"
            )

    def count_withheld(self, members: Sequence[Member]) -> bool:
        """Count gradients that are cleared unused, as GradScaler does with bad ones. Returns whether to judge them."""
        if self._steps != self._steps_when_cleared:
            self._steps_when_cleared, self._withheld = self._steps, 0
        elif any(member.owner.grad is not None for member in members):
            self._withheld += 1
            return self._withheld > LONGEST_STREAK - _WITHHELD_LOOKS
        return False

    def judge_withheld(self, members: Sequence[Member]) -> None:
        """Raise after too many withheld steps in a row. Good gradients end the streak, as a trainer may drop those."""
        if not (bad := _with_bad_gradients(members)):
            self._withheld = 0
        elif self._withheld >= LONGEST_STREAK:
            self._withheld = 0
            raise NonFiniteGradientError(
                f"The trainer has left out {LONGEST_STREAK} steps in a row, and the gradient of {_listed(bad)} still "
                f"holds {_FAULT}. Nothing was learned, so the run is stopped. {_CAUSES}"
            )

    def end_streaks(self) -> None:
        self._stuck, self._withheld = [], 0
        for unread in self._unread.values():
            unread.bitwise_and_(STREAK_UNIT - 1)

    def renumber(self, moves: Mapping[int, int], count: int) -> None:
        """Move each count to its parameter's new index. Those of parameters that have left are dropped."""
        streaks: dict[torch.device, dict[int, int]] = {}
        for unread in self._unread.values():
            found = self._read(unread)
            streaks.setdefault(unread.device, {}).update(
                {moves[old]: found[old] for old in found.keys() & moves.keys()}
            )
            unread.zero_()
        for device, found in streaks.items():
            if found:
                values = [found.get(index, 0) * STREAK_UNIT for index in range(count)]
                self.counter(device, count).copy_(torch.tensor(values, dtype=torch.int32, device="cpu"))
        self.counts = Counter({moves[index]: total for index, total in self.counts.items() if index in moves})
        self._stuck = [moves[index] for index in self._stuck if index in moves]
        self._told = min(self._told, self.counts.total())

    def _read(self, unread: Tensor) -> dict[int, int]:
        """Take in one device's counts, and return its streaks. Polls again by the time one could reach the limit."""
        found = {index: divmod(both, STREAK_UNIT) for index, both in enumerate(unread.tolist()) if both}
        unread.bitwise_and_(-STREAK_UNIT)
        self.counts.update({index: skips for index, (_, skips) in found.items() if skips})
        growing = {index: streak for index, (streak, skips) in found.items() if skips and streak}
        self._stuck = sorted({*self._stuck, *(index for index in growing if growing[index] >= LONGEST_STREAK)})
        if growing:
            self._next_poll = min(self._next_poll, self._steps + max(1, LONGEST_STREAK - max(growing.values())))
        return {index: streak for index, (streak, _) in found.items() if streak}

    def _tell(self, members: Sequence[Member]) -> None:
        skips = self.counts.total()
        if skips and skips >= 2 * self._told:
            self._told = skips
            warn(
                f"The gradient of {_listed([members[index] for index, _ in self.counts.most_common()])} held {_FAULT}, "
                f"so its step was skipped. Skips so far: {skips}, which optimizer.skipped_steps lists. "
                f"{LONGEST_STREAK} in a row stop the run.",
                SkippedStepWarning,
            )
