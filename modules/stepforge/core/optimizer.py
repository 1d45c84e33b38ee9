"""The one `torch.optim.Optimizer` behind every class. Its work is done by `Groups`, `Stepper` and `checkpoint`."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, overload

import torch
from torch import Tensor

from stepforge.core.checkpoint import borrowed, rank_records, reading, writing
from stepforge.core.constructor import read_call, refuse_unread, signature_of
from stepforge.core.group_reader import Group
from stepforge.core.groups import Algorithm, Groups
from stepforge.core.help import help_text
from stepforge.core.nonfinite import SkipCounter
from stepforge.core.sharding.accelerate_offload import keep_under_offload
from stepforge.core.stalls import CoreWatch
from stepforge.core.stepper import Pickled, Stepper
from stepforge.core.trackers.averages import AverageAccess
from stepforge.core.trackers.base import Tracker
from stepforge.core.trackers.collection import Trackers
from stepforge.core.trackers.kourkoutas import Kourkoutas, KourkoutasHelper
from stepforge.engine.backends.compiler import BackendChoice
from stepforge.engine.freed import require_storage
from stepforge.engine.plans import DTYPES, ShapeKey
from stepforge.engine.state import decoded
from stepforge.engine.untouched import expose
from stepforge.errors import ConfigError, StateError
from stepforge.notices import await_first_step, building, note
from stepforge.options import OPTIONS
from stepforge.options.arguments import FUNCTIONS
from stepforge.options.defaults import NEW_DEFAULTS
from stepforge.registry.declaration import Declaration
from stepforge.stages.rule import Rule
from stepforge.stages.settings import Settings
from stepforge.stages.slots import Shape


class CoreOptimizer(torch.optim.Optimizer):
    """The base of every algorithm's class, which passes its `declaration` and sets `settings_type` and `rule`.

    A step is open from its first `step_parameter` until `step()`, `zero_grad()` or `state_dict()` is called, every
    parameter has stepped, or one steps again. Shared statistics advance once, as it closes.
    """

    declaration: ClassVar[Declaration]
    settings_type: ClassVar[type[Settings]]
    rule: ClassVar[Callable[[Any, Shape], Rule]]  # from the settings and a tensor's shape; called on the class

    # What an algorithm may refine
    trackers: ClassVar[tuple[Callable[[], Tracker], ...]] = ()  # each is called once for each optimizer
    stall_watch: ClassVar[type[CoreWatch[Any]]] = CoreWatch
    format_version: ClassVar[int] = 1  # of its checkpoints
    rests_at_rate_zero: ClassVar[bool] = False  # whether a group at that rate leaves its state unchanged too
    step_rates: ClassVar[tuple[str, ...]] = ()  # the fields of its settings that `try_step` takes as keywords

    # What trainers read
    algorithm: ClassVar[str]  # its name in checkpoints
    supports_fused_back_pass = True
    supports_memory_efficient_fp16 = True
    supports_flat_params = False
    layer_key_fn: Callable[[Tensor], Hashable] | None = None

    def __init_subclass__(cls, declaration: Declaration | None = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if declaration is None:
            return
        refuse_unread(declaration, cls.settings_type)
        inherited = cls.__init__

        def __init__(self: CoreOptimizer, *values: Any, **keywords: Any) -> None:
            """The class's help explains each argument."""
            inherited(self, *values, **keywords)

        __init__.__qualname__ = f"{cls.__qualname__}.__init__"
        vars(__init__)["__signature__"] = signature = signature_of(declaration)
        __init__.__annotations__ = {name: each.annotation for name, each in list(signature.parameters.items())[1:]}
        cls.__init__ = __init__  # type: ignore[method-assign]
        cls.declaration, cls.algorithm = declaration, declaration.name
        cls.__doc__ = help_text(declaration, cls.__doc__, sys.modules[cls.__module__].__doc__)

    def __init__(self, *values: Any, **keywords: Any) -> None:
        if not hasattr(self, "declaration"):
            raise TypeError(
                f"{type(self).__name__} needs a declaration. docs/adding-an-algorithm.md shows how to give one."
            )
        with building():
            call = read_call(self.declaration, values, keywords, self.complete_arguments)
            vars(self).update(call.functions)
            self._assemble(SkipCounter())
            super().__init__(call.params, call.defaults)
            self._core_groups.require_pairs()
        keep_under_offload(self)
        self.mark_chosen(call.named)
        await_first_step(self)
        for sentence in call.notes:
            note(sentence)

    def mark_chosen(self, names: Collection[str]) -> None:
        """Name the settings that the user gave. Where another has a new default, a resumed run keeps its value."""
        self._core_groups.unchosen = {name for name in NEW_DEFAULTS if name not in names}

    @classmethod
    def complete_arguments(cls, arguments: dict[str, Any]) -> None:
        """Override it to edit or refuse the constructor's arguments."""

    @classmethod
    def role(cls, settings: Any, shape: Shape) -> str:
        """The name of the rule that steps tensors of this shape. Override it in an algorithm that has several."""
        return cls.algorithm

    def _assemble(self, skips: SkipCounter) -> None:
        cls = type(self)
        algorithm = Algorithm(
            cls.algorithm,
            cls.declaration,
            cls.settings_type,
            cls.rule,
            cls.role,
            cls.format_version,
            cls.rests_at_rate_zero,
        )
        trackers = Trackers(make() for make in cls.trackers)
        groups = Groups(self, algorithm, trackers.group_keys, trackers.derive)
        self._core = Stepper(groups, trackers, cls.stall_watch(), skips)

    @property
    def _stepper(self) -> Stepper:
        core = self._core
        core.groups.optimizer_ref = weakref.ref(self)  # a trainer's wrapper may have copied our __dict__
        return core

    @property
    def _core_groups(self) -> Groups:
        return self._stepper.groups

    # Stepping

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    @torch.compiler.disable
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient which `step_parameter` has not used."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._stepper.step()
        self._opt_called = True
        return loss

    @torch.optim.Optimizer.profile_hook_step
    @torch.compiler.disable
    def try_step(self, **rates: float | None) -> None:
        """Take the whole step, or raise and leave weights, state and gradients as they were.

        The step is first rehearsed on copies, a batch at a time. `rates` are those that the class lists in
        `step_rates`, and hold for this step only. Under torch.distributed every rank must call it, and all of them
        take the step or none does.
        """

        def checked_rates() -> dict[str, float]:
            given = {name: rate for name, rate in rates.items() if rate is not None}
            if unknown := " or ".join(name for name in given if name not in self.step_rates):
                cure = f"It takes {' and '.join(self.step_rates)}" if self.step_rates else "Set the groups' lr instead"
                raise ConfigError(f"{self.algorithm}'s try_step takes no {unknown}. {cure}.")
            return {name: OPTIONS["learning_rate"].check(rate, name) for name, rate in given.items()}

        self._stepper.try_step(checked_rates)
        self._opt_called = True

    @torch.compiler.disable
    def step_parameter(self, p: Tensor, group: Group | None = None, i: int | None = None) -> None:
        """Update one parameter now, as from a gradient hook. `i` is its position in the group, and is not needed."""
        grad = p.grad
        if grad is not None:
            self._stepper.step_parameter(p, grad, group)
            self._opt_called = True  # torch's schedulers look for this, and watch only step()

    def finish_step(self) -> None:
        """Close a step that was driven by `step_parameter`. Does nothing if none is open."""
        self._stepper.finish_step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.finish_step()
        try:
            self._stepper.watch_withheld_steps()
        finally:
            super().zero_grad(set_to_none)

    def with_unused_gradients(self, params: Iterable[Tensor]) -> list[Tensor]:
        """Those of `params` whose present gradient `step_parameter` has not used."""
        results = self._stepper.results
        return [param for param in params if not results.has_used(param)]

    def compile(self) -> None:
        """Switch `compiled_optimizer` on."""
        for group in (self.defaults, *self.param_groups):
            group["compiled_optimizer"] = True

    def backend_on(self, device: torch.device | str) -> str:
        """Build now the kernels that steps on `device` will need, and return "generated", "inductor" or "eager"."""
        groups, shapes = self._core_groups, self._stepper.planner.shapes
        with self._stepper.lock:
            self.follow_groups()
            device = torch.empty(0, device=device).device  # with its index, as a parameter's has
            for member in (each for each in groups.index.members if each.param.numel() and each.param.dtype in DTYPES):
                key = ShapeKey.without_gradient(member.param, member.shard, groups.tags_of(member.owner))
                shapes.plan(key._replace(device=device), groups.plan_for(member.owner))
        return choice.name if (choice := self.compile_backends.get(device.type)) else "eager"

    # Averaged weights

    def eval(self) -> None:
        """Put the averaged weights into the model, for sampling or saving. Does nothing where there are none."""
        with self._stepper.lock, torch.no_grad():
            self._stepper.catch_up()
            self._stepper.trackers.averages.show(self._core_groups)

    def train(self) -> None:
        """Put the training weights back, bit for bit. Until then, a step raises `StepError` and changes nothing."""
        with self._stepper.lock, torch.no_grad():
            self._stepper.trackers.averages.hide(self._core_groups)

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """`eval()` for the length of a `with` block."""
        were_shown = self._stepper.trackers.averages.are_shown
        try:
            self.eval()
            yield
        finally:
            if not were_shown:
                self.train()

    @property
    def averages(self) -> AverageAccess:
        """What `save_averages` works through."""
        return AverageAccess(self._stepper.trackers.averages, self._core_groups)

    # Groups

    def add_param_group(self, param_group: Group) -> None:
        """Unlike in torch, parameters without names may join named ones."""
        with self._stepper.lock:
            self._stepper.close_step()
            if isinstance(param_group, dict):  # torch refuses the rest
                self.declaration.spellings.respell_new(self.algorithm, param_group)
                if self.param_groups and "param_names" in self.param_groups[0]:
                    param_group.setdefault("param_names", [])  # the index fills it
            super().add_param_group(param_group)
            try:
                self._stepper.admit(param_group)
            except BaseException:
                self.param_groups.pop()
                self.follow_groups()
                raise

    def follow_groups(self) -> None:
        """Take up edits to the groups' lists of parameters now. Steps, saves and loads do so by themselves."""
        self._stepper.follow_groups()

    # State

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """As in torch. Reading it waits for transfers of offloaded state, and makes the next step check all state."""
        with self._stepper.lock:
            self._stepper.executor.flush()
            expose()
            return self._core_groups.state_in_step

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        vars(self)["state"] = state
        expose()

    def local_state(self, param: Tensor) -> dict[str, Tensor]:
        """Decoded copies of this rank's state for `param`, such as its averages and "master". Empty before its step."""
        with self._stepper.lock, torch.no_grad():
            self.follow_groups()
            groups, state = self._core_groups, self.state.get(param, {})
            member, local = groups.index.member_of(param), groups.sharding.local(param, with_grad=False)
            require_storage(member.label, {"weight": local, **state})
            return decoded(local, state, groups.recipe_of(member))

    def planned_state_bytes(self, param: Tensor) -> int:
        """How much state this rank will keep for `param` with the present settings."""
        self.follow_groups()
        return self._core_groups.recipe_of(self._core_groups.index.member_of(param)).state_bytes

    def move_state(self, device: torch.device | str) -> None:
        """Move all state, as to free a card for sampling. The next step brings it back."""
        with self._stepper.lock:
            self._stepper.close_step()
            for state in (each for each in self.state.values() if isinstance(each, dict)):  # not a trainer's entry
                require_storage("a parameter", state)
                state.update({key: value.to(device) for key, value in state.items() if isinstance(value, Tensor)})

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only. As with torch's optimizers, the tensors are the live ones.

        Sharded state comes as DTensors, and every rank must ask for it.
        """
        if accelerator := borrowed.placing_accelerator():
            return self.state_dict_in_place(accelerator)
        packed = self._local_state_dict()
        return self._after_saving(writing.distributed(self._core_groups, self._stepper.trackers, packed))

    def load_state_dict(self, state_dict: dict[str, Any], *, keep_settings: bool = False) -> None:
        """Continue from our own checkpoint or a known library's, or raise `StateError` and change nothing.

        As in torch, the saved settings replace the current ones, unless `keep_settings` is set. Under
        `stepforge.Optimizer`, what has been edited in the trainer's config applies.
        """
        if borrowed.is_in_place(state_dict):
            return
        state_dict = dict(state_dict) if isinstance(state_dict, Mapping) else state_dict
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        with self._stepper.lock, torch.no_grad():
            self._stepper.executor.flush()
            self._stepper.follow_engine()
            loaded = reading.read(self._core_groups, self._stepper.trackers, state_dict, keep_settings=keep_settings)
            self.finish_step()
            self._stepper.borrowed.take(self, loaded.shared)
            for group, saved in zip(self.param_groups, loaded.groups, strict=True):
                self._stepper.stalls.follow_load(group, saved["lr"])
            reading.install(self._core_groups, self._stepper.trackers, loaded)
            self._stepper.follow_load(loaded.edits)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def mend_schedulers(self) -> None:
        """Give a reloaded scheduler the rate that was edited in the config. The next step or save does so by itself."""
        self._stepper.edits.mend_schedulers()

    def local_record(self) -> dict[str, Any]:
        """The rank record: this rank's state as plain tensors, for `load_local_record`. It needs no other rank."""
        return rank_records.write(self._core_groups, self._after_saving(self._local_state_dict()))

    def load_local_record(self, record: dict[str, Any]) -> None:
        """Continue exactly from a rank record. If the run differs at all, raise `StateError` and change nothing."""
        self.follow_groups()
        rank_records.check(self._core_groups, record)
        self.load_state_dict({key: record[key] for key in ("state", "param_groups")})

    def state_dict_in_place(self, accelerator: Any) -> dict[str, Any]:
        """What accelerate's `prepare` gets in place of the state, which it would only copy."""
        if getattr(accelerator, "is_fsdp2", False):
            self._stepper.let_go_of_parameters()
        return borrowed.in_place()

    def _local_state_dict(self) -> dict[str, Any]:
        self.mend_schedulers()  # they are saved next
        self._stepper.tidy_groups()
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        with self._stepper.lock:
            self._stepper.catch_up()
            self._stepper.follow_engine()
            self._stepper.borrowed.settle()  # it may be mapped from the very file that is about to be written
            self._stepper.skips.poll(self._core_groups.index.members)
            with self._stepper.trackers.averages.as_saved(self._core_groups):
                return writing.write(self._core_groups, self._stepper.trackers)

    def _after_saving(self, packed: dict[str, Any]) -> dict[str, Any]:
        for hook in self._optimizer_state_dict_post_hooks.values():
            packed = hook(self, packed) or packed
        return packed

    def __getstate__(self) -> dict[str, Any]:
        self._stepper.tidy_groups()
        self._stepper.catch_up()
        self._stepper.borrowed.settle()
        functions = {name: value for name, value in vars(self).items() if name in FUNCTIONS}
        return {**super().__getstate__(), **functions, "_pickled": self._stepper.pickled()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_load = "_pickled" not in state  # torch's own load_state_dict passes only a checkpoint's state and groups
        if is_load and "_core" not in vars(self):
            raise StateError(
                "This optimizer was pickled whole by an earlier release of stepforge. "
                "Load it with that release, and save its state_dict(), which every later release reads."
            )
        super().__setstate__(state)
        pickled: Pickled = self._stepper.pickled() if is_load else vars(self).pop("_pickled")
        self._assemble(pickled.skips)
        if is_load:
            reading.respell_loaded(self._core_groups)
        self._stepper.unpickle(pickled)

    # Reports

    def role_of(self, param: Tensor) -> str:
        """The name of the rule that steps `param`. Unless an algorithm has several, that is the algorithm's name."""
        self.follow_groups()
        return self._core_groups.role_of(param)

    @property
    def skipped_steps(self) -> dict[str, int]:
        """How many steps each parameter has skipped for a bad gradient. Reading it waits for the device."""
        self.follow_groups()
        skips, members = self._stepper.skips, self._core_groups.index.members
        skips.poll(members)
        return {members[index].label: count for index, count in skips.counts.items()}

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm that `clip_grad_norm` last found, before clipping. It stays on its device."""
        return self._stepper.trackers.global_norm.last

    @property
    def kourkoutas_helper(self) -> KourkoutasHelper | None:
        """Kourkoutas-beta's statistics, under adv_optm's name for them. None while it is off."""
        tracker = self._stepper.trackers.find(Kourkoutas)
        return tracker.helper if tracker and tracker.switched_on(self._core_groups) else None

    @property
    def traffic(self) -> dict[str, int]:
        """The collective calls that steps have made so far, and the bytes that this rank put into them."""
        made = self._core_groups.sharding.collectives
        return {"collectives": made.calls, "bytes": made.bytes_sent}

    @property
    def compiled_graphs(self) -> int:
        """How many kernels have been compiled for this optimizer."""
        return self._stepper.planner.shapes.compiler.kernels

    @property
    def compile_backends(self) -> dict[str, BackendChoice]:
        """The back end that compiled steps have taken on each device type, and why."""
        return dict(self._stepper.planner.shapes.compiler.choices)

    @property
    def compile_failures(self) -> dict[str, str]:
        """Cause and cure, for each device type on which the step fell back to eager."""
        return dict(self._stepper.planner.shapes.compiler.failures)

    @property
    def compiled_launches(self) -> int:
        """How many sweeps generated kernels have made so far. On a GPU, each is one launch."""
        return self._stepper.executor.launches + self._stepper.trackers.global_norm.norms.launches

    @property
    def buffer_bytes(self) -> int:
        """The working memory that is kept between steps, for the kernels' tables and for offloading."""
        return self._stepper.planner.table_bytes + self._stepper.executor.buffer_bytes
