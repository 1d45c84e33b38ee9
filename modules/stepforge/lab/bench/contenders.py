"""The optimizers that take turns, behind one interface."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from stepforge.factory.memory import state_bytes
from stepforge.lab.bench import cases
from stepforge.lab.bench.cases import Case, Shapes
from stepforge.utils.packages import is_installed

_WEIGHT_DECAY = 0.01
_MODULES = {
    cases.ADV_COMPILED: "adv_optm",
    cases.ADV_EAGER: "adv_optm",
    cases.HEAVYBALL: "heavyball",
    cases.TRANSFORMERS: "transformers",
    cases.BITSANDBYTES: "bitsandbytes",
    cases.SCHEDULEFREE: "schedulefree",
    cases.PRODIGY_PLUS: "prodigyplus",
}
_COPY_BUFFER_BYTES = 2**29  # far beyond a cache, so that going over it again costs as much as fresh memory


class Tensors:
    """A workload's weights, and the values that each step's gradients are copied from. `spread` may shard them."""

    def __init__(
        self, shapes: Shapes, case: Case, device: torch.device, spread: Callable[[Tensor], Tensor] = Tensor.detach
    ) -> None:
        generator = torch.Generator().manual_seed(0)

        def draw(shape: tuple[int, ...], scale: float) -> Tensor:
            return spread(torch.randn(shape, generator=generator).mul_(scale).to(device, getattr(torch, case.dtype)))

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
        self.name = name
        self._one_by_one = case.one_by_one and name != cases.TORCH_FUSED  # which has no step_parameter
        self._params, self._limit = params, case.arguments.get("clip_grad_norm") if name == cases.TORCH_FUSED else None
        self.optimizer = build_optimizer(name, case, params)

    def step(self) -> None:
        if self._limit:
            torch.nn.utils.clip_grad_norm_(self._params, self._limit)
        with room_to_compile(self.name):
            if not self._one_by_one:
                self.optimizer.step()
                return
            for group in self.optimizer.param_groups:
                for place, param in enumerate(group["params"]):
                    self.optimizer.step_parameter(param, group, place)
                    param.grad = None

    def count_launches(self) -> int:
        """Take a step, and return how many sweeps of generated kernels it launched."""
        before = self.optimizer.compiled_launches
        self.step()
        return int(self.optimizer.compiled_launches - before)

    @property
    def state_bytes(self) -> int:
        return state_bytes(self.optimizer)

    @property
    def backend(self) -> str | None:
        """The back end that stepforge used, or None for a peer."""
        if self.name not in cases.OURS:
            return None
        return str(next((choice.name for choice in self.optimizer.compile_backends.values()), "eager"))


class Copy:
    """Moves as many bytes as a step must: weights and state in and out, and gradients in."""

    name = cases.COPY

    def __init__(self, tensors: Tensors, state_bytes: int) -> None:
        traffic = 3 * sum(param.nbytes for param in tensors.params) + 2 * state_bytes
        self._passes = math.ceil(traffic / 2 / _COPY_BUFFER_BYTES)
        self._source, self._target = (torch.ones(traffic // 8 // self._passes, device=tensors.device) for _ in range(2))

    def step(self) -> None:
        for _ in range(self._passes):
            self._target.copy_(self._source)


def is_installed_for(name: str) -> bool:
    return is_installed(_MODULES.get(name, "torch"))


def build_optimizer(name: str, case: Case, params: list[torch.nn.Parameter]) -> Any:
    if name == cases.TORCH_FUSED:
        return torch.optim.AdamW(params, weight_decay=_WEIGHT_DECAY, fused=True)
    if name == cases.HEAVYBALL:
        # By default it compiles one graph over all tensors, which had not finished a LoRA set after 20 minutes.
        settings = {"weight_decay": _WEIGHT_DECAY, "storage_dtype": case.dtype, "multi_tensor": False}
        return import_module("heavyball").AdamW(params, lr=1e-3, **settings)
    if name == cases.TRANSFORMERS:
        settings = {"weight_decay": _WEIGHT_DECAY, "scale_parameter": False, "relative_step": False}  # as ours
        return import_module("transformers").Adafactor(params, lr=1e-4, **settings)
    if name in cases.LIBRARIES:
        with redirect_stdout(sys.stderr):  # they print, and the results may be going there
            library = import_module(_MODULES[name])
            optimizer = getattr(getattr(library, "optim", library), case.class_name)(params, weight_decay=_WEIGHT_DECAY)
        getattr(optimizer, "train", lambda: None)()
        return optimizer
    if name in cases.OTHER_RULES:
        return build_optimizer(cases.OURS_COMPILED, cases.OTHER_RULES[name], params)
    groups: list[dict[str, Any]] = [{"params": params}]
    if case.takes_pairs:
        names = cases.lora_names([param.shape for param in params])
        groups = [{"params": [(name, params[place]) for name, place in names.items()]}]
    if "Muon" in case.class_name:  # labelled, because adv_optm would send LoRA's matrices to Adam
        groups = [{"params": [p for p in params if (p.dim() > 1) == muon], "use_muon": muon} for muon in (True, False)]
    cls = getattr(import_module(_MODULES.get(name, "stepforge")), case.class_name)
    return cls(
        [group for group in groups if group["params"]],
        weight_decay=_WEIGHT_DECAY,
        compiled_optimizer=name in cases.COMPILING,
        **({"compile_backend": "inductor"} if name == cases.OURS_INDUCTOR else {}),
        **case.arguments,
    )


@contextmanager
def room_to_compile(name: str) -> Iterator[None]:
    """Raise Dynamo's recompile limit for the peers, which need a graph for each shape."""
    if name in (cases.ADV_COMPILED, cases.HEAVYBALL):
        with torch._dynamo.config.patch(recompile_limit=4096, accumulated_recompile_limit=65536):
            yield
    else:
        yield
