"""A few compiled steps against the same steps run eagerly."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stepforge.lab.bench import cases
from stepforge.lab.bench.contenders import Contender, Tensors

# Odd sizes, a convolution, and tensors that several threads or blocks share.
_SHAPES: cases.Shapes = [(1,), (7,), (1021,), (16, 640), (640, 16), (33, 5, 3, 3), (521, 509), (131_075,)]
_STEPS = 5
# In bf16 a last-digit difference flips a rounding here and there.
_LIMITS = {"float32": 0.001, "bfloat16": 0.03}


@dataclass(frozen=True)
class Agreement:
    case: str
    backend: str | None
    gap: float  # the distance between the two runs' weights, over the distance that the eager ones travelled
    at_most: float
    passed: bool


def compare_with_eager(case: str, device: torch.device) -> Agreement:
    start, eager, _ = _train(cases.OURS_EAGER, cases.CASES[case], device)
    _, compiled, backend = _train(cases.OURS_COMPILED, cases.CASES[case], device)
    gap, limit = ((compiled - eager).norm() / (eager - start).norm()).item(), _LIMITS[cases.CASES[case].dtype]
    return Agreement(case, backend, gap, limit, passed=gap <= limit and backend != "eager")


def _train(name: str, case: cases.Case, device: torch.device) -> tuple[Tensor, Tensor, str | None]:
    tensors, generator = Tensors(_SHAPES, case, device), torch.Generator().manual_seed(1)
    start, contender = _flat(tensors), Contender(name, case, tensors.params)
    for _ in range(_STEPS):
        for param in tensors.params:  # a gradient that stayed the same would hide a fault in the averages
            param.grad = torch.randn(param.shape, generator=generator).mul_(0.01).to(device, param.dtype)
        contender.step()
    return start, _flat(tensors), contender.backend


def _flat(tensors: Tensors) -> Tensor:
    return torch.cat([param.detach().flatten() for param in tensors.params]).cpu().double()
