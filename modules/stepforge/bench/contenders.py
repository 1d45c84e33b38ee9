"""The optimizers that take turns, behind one interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from stepforge.bench import cases
from stepforge.bench.cases import Case, Shapes
from stepforge.memory import state_bytes
from stepforge.packages import is_installed

_WEIGHT_DECAY = 0.01
_MODULES = {cases.ADV_COMPILED: "adv_optm", cases.ADV_EAGER: "adv_optm", cases.HEAVYBALL: "heavyball"}


class Tensors:
    """A workload's weights, and the values that each step's gradients are copied from."""

    def __init__(self, shapes: Shapes, case: Case, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)

        def draw(shape: tuple[int, ...], scale: float) -> Tensor:
            return torch.randn(shape, generator=generator).mul_(scale).to(device, getattr(torch, case.dtype))

        self.device = device
        self.params = [torch.nn.Parameter(draw(shape, 0.02)) for shape in shapes]
        self._grads = [draw(shape, 0.01) for shape in shapes]

    @property
    def count(self) -> int:
        return sum(param.numel() for param in self.params)

    def give_fresh_gradients(self) -> None:
        for param, grad in zip(self.params, self._grads, strict=True):
            param.grad = grad.clone()


class Contender:
    def __init__(self, name: str, case: Case, params: list[torch.nn.Parameter]) -> None:
        self.name, self._case = name, case
        self.optimizer = build_optimizer(name, case, params)

    def step(self) -> None:
        with room_to_compile(self.name):
            if not self._case.one_by_one:
                self.optimizer.step()
                return
            for group in self.optimizer.param_groups:
                for place, param in enumerate(group["params"]):
                    self.optimizer.step_parameter(param, group, place)
                    param.grad = None

    @property
    def state_bytes(self) -> int:
        return state_bytes(self.optimizer)


class Copy:
    """Moves as many bytes as a step must: weights and state in and out, and gradients in."""

    name = cases.COPY

    def __init__(self, tensors: Tensors, state_bytes: int) -> None:
        traffic = 3 * sum(param.nbytes for param in tensors.params) + 2 * state_bytes
        self._source, self._target = (torch.ones(traffic // 8, device=tensors.device) for _ in range(2))

    def step(self) -> None:
        self._target.copy_(self._source)


def is_installed_for(name: str) -> bool:
    return is_installed(_MODULES.get(name, "torch"))


def enters(name: str, case: Case) -> bool:
    return case.is_plain_adamw or name not in (cases.TORCH_FUSED, cases.HEAVYBALL)


def build_optimizer(name: str, case: Case, params: list[torch.nn.Parameter]) -> Any:
    if name == cases.TORCH_FUSED:
        return torch.optim.AdamW(params, weight_decay=_WEIGHT_DECAY, fused=True)
    if name == cases.HEAVYBALL:
        # By default it compiles one graph over all tensors, which had not finished a LoRA set after 20 minutes.
        settings = {"weight_decay": _WEIGHT_DECAY, "storage_dtype": case.dtype, "multi_tensor": False}
        return import_module("heavyball").AdamW(params, lr=1e-3, **settings)
    groups: list[dict[str, Any]] = [{"params": params}]
    if "Muon" in case.class_name:  # labelled, because adv_optm would send LoRA's matrices to Adam
        groups = [{"params": [p for p in params if (p.dim() > 1) == muon], "use_muon": muon} for muon in (True, False)]
    cls = getattr(import_module(_MODULES.get(name, "stepforge")), case.class_name)
    return cls(
        [group for group in groups if group["params"]],
        weight_decay=_WEIGHT_DECAY,
        compiled_optimizer=name in cases.COMPILING,
        **case.arguments,
    )


@contextmanager
def room_to_compile(name: str) -> Iterator[None]:
    """The peers need a graph a shape. stepforge runs under the stock limit."""
    if name in (cases.ADV_COMPILED, cases.HEAVYBALL):
        with torch._dynamo.config.patch(recompile_limit=4096, accumulated_recompile_limit=65536):
            yield
    else:
        yield
