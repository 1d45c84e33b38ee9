"""Finds bad gradients before a step, or counts the steps that were skipped for them."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepforge.engine.ambient import lasting_tensors
from stepforge.engine.backends.generated.built import lies_plainly
from stepforge.engine.batch import Member
from stepforge.engine.freed import require_memory
from stepforge.engine.kernel import GRAD_SQ_LIMIT, working_dtype
from stepforge.errors import NonFiniteGradientError, SkippedStepWarning
from stepforge.notices import warn

POLL_INTERVAL = 100  # steps between looks at an accelerator's counts
_PIECE = 2**19
_FAULT = "NaN, Inf or values too large to square"


def require_good_gradients(members: Sequence[Member]) -> None:
    """Costs one read from each device."""
    bad = [
        member
        for measured, norms in gradient_norms(members)
        for member, norm in zip(measured, norms.tolist(), strict=True)
        if not norm * norm < GRAD_SQ_LIMIT
    ]
    if bad:
        bad.sort(key=lambda member: member.index)
        raise NonFiniteGradientError(f"The gradient of {_listed(bad)} holds {_FAULT}. No step was taken.")


def gradient_norms(members: Sequence[Member]) -> Iterator[tuple[list[Member], Tensor]]:
    """The members that have a dense gradient, in sets of one device and type, with the norms in fp32."""
    alike: dict[tuple[torch.device, torch.dtype], list[Member]] = {}
    for member in members:
        grad = member.param.grad
        if grad is not None and grad.layout is torch.strided and grad.is_floating_point() and grad.numel():
            alike.setdefault((grad.device, grad.dtype), []).append(member)
    for (device, dtype), measured in alike.items():
        grads: list[Any] = [member.param.grad for member in measured]
        require_memory("grad", grads, list(map(Tensor.data_ptr, grads)), measured)
        if device.type == "cuda" and all(map(lies_plainly, grads)):
            norms = torch._foreach_norm(grads, 2, working_dtype(dtype))
        else:
            norms = tuple(map(_norm, grads))
        yield measured, torch.stack(norms).float()


def _norm(grad: Tensor) -> Tensor:
    dtype, flat = working_dtype(grad.dtype), grad.reshape(-1)  # the order of the sum must not follow the strides
    if grad.is_cpu and len(flat) > _PIECE:  # the CPU converts all of it first
        flat = torch.stack([torch.linalg.vector_norm(piece, dtype=dtype) for piece in flat.split(_PIECE)])
    norm: Tensor = torch.linalg.vector_norm(flat, dtype=dtype)
    return norm


def _listed(members: Sequence[Member]) -> str:
    more = f" and {len(members) - 3} more" if len(members) > 3 else ""
    return ", ".join(member.label for member in members[:3]) + more


class SkipCounter:
    """Counts stay on their device until a poll. Warnings come at the first skip, and then as the total doubles."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self._unread: dict[Hashable, Tensor] = {}
        self._steps = 0
        self._told = 0

    def counter(self, device: torch.device, count: int) -> Tensor:
        """Where kernels on `device` count the skips of `count` parameters."""
        for unread in self._unread.values():
            if (unread.device, len(unread)) == (device, count):
                return unread
        with lasting_tensors():  # it is read and cleared outside steps too
            return self._unread.setdefault(len(self._unread), torch.zeros(count, dtype=torch.int32, device=device))

    def close_step(self, members: Sequence[Member]) -> None:
        self._steps += 1
        for unread in self._unread.values():
            if unread.any() if unread.is_cpu else self._steps % POLL_INTERVAL == 0:
                self._read(unread)
        self._tell(members)

    def poll(self, members: Sequence[Member]) -> None:
        for unread in self._unread.values():
            self._read(unread)
        self._tell(members)

    def renumber(self, moves: Mapping[int, int]) -> None:
        """Give each count its parameter's new place. Those of parameters that have left are dropped."""
        for unread in self._unread.values():
            self._read(unread)
        self.counts = Counter({moves[index]: count for index, count in self.counts.items() if index in moves})
        self._told = min(self._told, self.counts.total())

    def _read(self, unread: Tensor) -> None:
        self.counts.update({index: count for index, count in enumerate(unread.tolist()) if count})
        unread.zero_()

    def _tell(self, members: Sequence[Member]) -> None:
        skips = self.counts.total()
        if skips and skips >= 2 * self._told:
            self._told = skips
            warn(
                f"The gradient of {_listed([members[index] for index, _ in self.counts.most_common()])} held {_FAULT}, "
                f"so its step was skipped and nothing was lost. Skips so far: {skips}. See optimizer.skipped_steps.",
                SkippedStepWarning,
            )
