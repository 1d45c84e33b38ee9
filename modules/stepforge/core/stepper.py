"""Takes an optimizer's steps, whole or one parameter at a time."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepforge.core.backward import is_in_backward
from stepforge.core.checkpoint.borrowed import BorrowedState, is_asked_only_for_state
from stepforge.core.config_edits import ConfigEdits
from stepforge.core.diagnostics import Recorder
from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.held import HeldGradients
from stepforge.core.hooked import HookedBatches
from stepforge.core.nonfinite import SkipCounter, require_good_gradients
from stepforge.core.pairs import Pair, Pairs
from stepforge.core.results import StepResults
from stepforge.core.sharding.flat_rules import OTHER_ENGINES
from stepforge.core.sharding.flattening import find_flattening, flat_copy, refuse_left_behind
from stepforge.core.sharding.replicas import refuse_own_hooks
from stepforge.core.sharding.voting import together
from stepforge.core.stalls import StallWatch
from stepforge.core.trackers.collection import Trackers
from stepforge.core.trackers.siblings import Family
from stepforge.core.turns import Turns
from stepforge.engine.batch import Member, State
from stepforge.engine.executor import Executor
from stepforge.engine.pinned import PinningError
from stepforge.engine.planner import HELD, REHEARSAL, STEP, BatchStep, Planner
from stepforge.engine.plans import GroupPlan
from stepforge.engine.untouched import expose_if_held
from stepforge.errors import ConfigError, StepError, StepforgeError
from stepforge.notices import warn


class Pickled(NamedTuple):
    """What a pickle or a copy of an optimizer keeps of its stepper."""

    skips: SkipCounter
    trackers: list[Any]
    pairs: Sequence[Pair] = ()  # the copies of the tensors may be in no model


class Stepper:
    """Runs the engine over the groups, and calls the trackers.

    A step is open from its first parameter until `close_step`. The trackers advance once, as it closes.
    """

    def __init__(self, groups: Groups, trackers: Trackers, stalls: StallWatch[Any], skips: SkipCounter) -> None:
        self.lock = threading.RLock()  # autograd has a thread for each device
        self.groups, self.trackers, self.stalls, self.skips = groups, trackers, stalls, skips
        self.results = StepResults()
        self.borrowed, self.edits = BorrowedState(), ConfigEdits()
        self._held, self._hooked = HeldGradients(), HookedBatches()
        self.planner = Planner(groups, skips.counter)
        self.executor = Executor(partial(trackers.supply, groups), groups.sharding.collectives)
        self.recorder = Recorder(groups, trackers, skips, self.executor)
        self._index, self._sharding = groups.index, groups.sharding
        self._rests_at_rate_zero = groups.algorithm.rests_at_rate_zero
        self._only_makes_state = False
        self._build_attempts = 0
        self._turns = Turns()
        self._surveyed: list[Member] | None = None  # the members when a step last looked for an engine
        self._has_checked_hooks = False
        self._ranks_await_close = False  # other ranks step their flat pieces, even if this one has no gradient
        for tracker in trackers.all:
            tracker.start(groups)

    def step(self) -> None:
        """Update every parameter whose gradient is unused, and close the step."""
        with self.lock, torch.no_grad():
            if not self.trackers.siblings.has_joined and is_in_backward():
                self._join_siblings()
            self._only_makes_state = not self.groups.state_in_step and is_asked_only_for_state()
            try:
                if (group := self._turns.group_of_turn(self.groups.optimizer)) is not None and self._can_take_turns():
                    self._take_turn(group)
                else:
                    self._commit(self._plan(*self._prepare({}, strict=False)))
            finally:
                self._only_makes_state = False
                self._sharding.release()

    def _can_take_turns(self) -> bool:
        """A turn's weights must be complete when it ends, so they cannot wait for later groups' gradients."""
        with self._turns.all_groups(self.groups.optimizer):
            if not any(group.get("clip_grad_norm") for group in self.groups):
                return not self.groups.takes_pairs
            self.follow_engine()
        if self._sharding.flattening:
            raise ConfigError(
                "The trainer steps one group at a time, as DeepSpeed's ZeRO does, so clip_grad_norm cannot cover them "
                "all. Set it to 0, and use the trainer's own clipping, such as DeepSpeed's gradient_clipping."
            )
        return False

    def _take_turn(self, group: Group) -> None:
        """Step one group, and close the step if it was the last."""
        results, ids = self.results, set(map(id, group["params"]))
        with self._turns.all_groups(self.groups.optimizer):
            if not results.turns.isdisjoint(ids):
                self.close_step()
            due = self._prepare({}, strict=False, only=group)
            results.entries.extend(self.executor.run_all(self._plan(*due, (STEP, id(group)))))
            results.turns |= ids
            self.executor.flush()
            if len(results.turns) == self._index.distinct:
                self.close_step()

    def try_step(self, checked_rates: Callable[[], Mapping[str, float]]) -> None:
        """Rehearse the step on copies, and take it only if that succeeds on every rank.

        The rates are checked inside the ranks' vote, so that a bad rate on one rank stops them all.
        """
        with self.lock, torch.no_grad():
            self.follow_groups()
            self.borrowed.settle()  # or the line below would keep the checkpoint's tensors alive
            optimizer = self.groups.optimizer
            earlier = {key: copy(state) for key, state in optimizer.state.items()}  # preparing writes to no tensor
            self.follow_engine()
            alike = [] if self._sharding.flattening else self._index.members  # flat pieces differ between the ranks
            graded = "".join("01"[member.owner.grad is not None] for member in alike)
            try:
                with together(self._sharding, self._index.members[0].param.device, graded):
                    due = self._prepare(checked_rates(), strict=True)
                    batch_steps = self._plan(*due)
                    list(self.executor.run_all(self.planner.plan(*due, REHEARSAL), rehearsal=True))
            except BaseException as error:
                optimizer.state.clear()
                optimizer.state.update(earlier)
                if isinstance(error, StepforgeError) or not isinstance(error, Exception):
                    raise
                raise StepError(f"The step failed, and nothing was changed. {type(error).__name__}: {error}") from error
            else:
                self._commit(batch_steps)
            finally:
                self._sharding.release()

    def step_parameter(self, param: Tensor, grad: Tensor, group: Group | None) -> None:
        """Update one parameter, and close the step if it was the last."""
        with self.lock:  # the engine switches autograd off where it needs to, which a generated kernel does not
            # The fast path is inlined, because each call would add 1% to a hook's time.
            results, hooked, groups, key = self.results, self._hooked, self.groups, id(param)
            batch, numbers, followed = hooked.batches.get(key), None, None
            if batch and hooked.numbers and key not in results.turns:
                plan = groups.plan_of(self._index.group_of(param) if group is None else group)
                numbers = hooked.numbers.get((plan, batch.kind_number))
            if batch and numbers:
                state = groups.state_in_step
                try:
                    if (followed := batch.follow(state)) is not None:
                        results.entries.append((batch, self.executor.run_in_place(batch, numbers, state)))
                except PinningError:
                    pass
            if followed is None:
                self._step_in_full(param, grad, group)
            results.mark(param, grad)
            if len(results.turns) == self._index.distinct:
                self.close_step()

    def _step_in_full(self, param: Tensor, grad: Tensor, group: Group | None) -> None:
        results, index, groups = self.results, self._index, self.groups
        if id(param) in results.turns and self._held:
            waiter = "A LoRA's matrix or clip_grad_norm" if groups.takes_pairs else "clip_grad_norm"
            warn(
                f"{waiter} waited for a gradient that did not come, so the last step is taken only now. "
                "Call optimizer.step() or zero_grad() after each backward pass."
            )
        if id(param) in results.turns or not index.holds(param):
            self.close_step()
        if not results.is_open:
            self.follow_groups()
            self._begin_step()
        if flattening := self._sharding.flattening:
            raise ConfigError(
                f"{flattening.engine.value}, so they cannot step one by one in the backward pass. Switch the fused "
                f"back pass off, or {OTHER_ENGINES}."
            )
        member = index.member_of(param)
        if not param.numel():  # it still counts as stepped, or the step would never close
            return
        plan = groups.plan_of(index.group_of(param) if group is None else group)
        local = self._sharding.local(param)
        try:
            if checks_first := plan.execution.on_nonfinite == "raise":
                self._require_good_gradients([member])
            if (partner := groups.partner_of(param)) is not None:
                self._hold_or_step_pair(param, grad, plan, partner)
                return
            states = self._sharding.states(groups.state_in_step)
            batch_step = self.planner.plan_single(local, plan, states)
            if plan.execution.clip_grad_norm:
                self._held.hold(param, grad, plan)
            elif not self._rests(plan):
                if self.recorder.is_due:
                    self.recorder.measure_single(local, plan, states)
                elif local is param and not checks_first:
                    self._hooked.remember(param, plan, batch_step.batch, batch_step.numbers)
                results.entries.extend(self.executor.run_all([batch_step]))
        finally:
            self._sharding.release()

    def _hold_or_step_pair(self, param: Tensor, grad: Tensor, plan: GroupPlan, partner: Tensor) -> None:
        """The first of a pair's gradients waits for the second. If either is clipped, both wait for the norm."""
        self._held.hold(param, grad, plan)
        partners = self._held.plan_of(partner)
        is_whole = partners is not None or not partner.requires_grad
        if is_whole and not any(each and each.execution.clip_grad_norm for each in (plan, partners)):
            self._step_held(self._held.split_off(param, partner), min(id(param), id(partner)), measured=True)

    def finish_step(self) -> None:
        """Close the open step, and forget which gradients it used."""
        with self.lock:
            self.catch_up()
            self.results.stepped_alone.clear()

    def watch_withheld_steps(self) -> None:
        """Notice a step that the trainer left out for a bad gradient. Call it before the gradients are cleared."""
        members = self._index.members
        with self.lock:
            if self.skips.count_withheld(members):
                try:
                    for member in members:
                        self._sharding.local(member.owner)
                    self.skips.judge_withheld(members)
                finally:
                    self._sharding.release()

    def close_step(self) -> None:
        """Complete the open step, if there is one, and wait for offloaded state."""
        self._hooked.numbers.clear()
        self._step_all_held(measured=False)
        self.executor.flush()
        self.executor.scratch.release()
        closed = StepResults()
        closed.entries, self.results.entries = self.results.entries, []
        self.results.turns.clear()
        is_awaited, self._ranks_await_close = self._ranks_await_close, False
        if closed.entries or is_awaited:
            with torch.no_grad():
                for tracker in self.trackers.all:
                    tracker.end_step(self.groups, closed)
                self.skips.close_step(self._index.members)
        self.recorder.close_step(has_stepped=bool(closed.entries))

    def admit(self, group: Group) -> None:
        """Check and set up a group that has just been appended. Raises if it is refused."""
        for tracker in self.trackers.all:
            tracker.tidy(self.groups, [group])
        self.groups.admit(group)
        self._turns.follow(self.groups.optimizer)
        self._hooked = HookedBatches()  # a tensor may have gained a partner
        for tracker in self.trackers.all:
            tracker.admit(self.groups, group)
        self.stalls.admit(group)

    def tidy_groups(self) -> None:
        """Rewrite the trainer's edits in our spelling, so that a checkpoint does not depend on the one that it used."""
        groups = self.groups
        groups.declaration.spellings.respell_edits(groups.optimizer.param_groups)
        for tracker in self.trackers.all:
            tracker.tidy(groups, groups)

    def follow_groups(self) -> None:
        """Catch up with edits to which parameters the groups hold."""
        index, groups = self._index, self.groups.optimizer.param_groups
        self._turns.follow(self.groups.optimizer)
        if index.matches(groups):
            return
        with self.lock:
            self.close_step()  # its results are numbered by the old indices
            if not (self._sharding.flattening or any(self.groups.state_in_step.values())):
                self.groups.follow_flattening(flat_copy(index.edits()))
            self.groups.forget_plans()  # new parameters may be shards, which not all settings suit
            earlier, self._hooked = index.members, HookedBatches()
            index.list_again(groups)
            kept = [each for each in earlier if index.holds(each.owner)]
            moves = {each.index: index.member_of(each.owner).index for each in reversed(kept)}
            self.skips.renumber(moves, len(index.members))
            for tracker in self.trackers.all:
                tracker.renumber(moves, len(index.members))

    def follow_engine(self) -> None:
        """Follow the groups, and find out if an engine has flattened them. It may do so at any time before a step."""
        self.follow_groups()
        if self._surveyed is not self._index.members:
            self.groups.follow_flattening(find_flattening([member.owner for member in self._index.members]))

    def let_go_of_parameters(self) -> None:
        """Drop our references before an engine swaps the parameters for shards, so that the whole ones are freed."""
        if any(self.groups.state_in_step.values()) and self._sharding.group is None:
            raise ConfigError(
                "accelerate is about to swap the parameters for FSDP2's, which would lose this optimizer's state. Load "
                "the state after accelerator.prepare."
            )
        self._index.list_again([])
        self.groups.pairs = Pairs()

    def catch_up(self) -> None:
        """Close the open step, and follow the groups."""
        self.close_step()
        self.follow_groups()

    def follow_load(self, edits: ConfigEdits) -> None:
        """Carry on from a checkpoint that has just been installed."""
        self.edits = edits.after(self.edits)
        self.skips.end_streaks()
        self.recorder.forget_count()

    def pickled(self) -> Pickled:
        return Pickled(self.skips, [tracker.pickled() for tracker in self.trackers.all], self.groups.pairs.all)

    def unpickle(self, pickled: Pickled) -> None:
        self._index.list_again(list(self.groups))
        self.groups.pairs.adopt(pickled.pairs)
        for tracker, own in zip(self.trackers.all, pickled.trackers, strict=True):
            tracker.unpickle(self.groups, own)

    def _join_siblings(self) -> None:
        """Share kernels and warnings with the other optimizers that step in this backward pass."""
        own = Family(self.planner.shapes)
        family = self.trackers.siblings.join(self.groups, own, self.trackers.not_shared)
        self.planner.shapes, self.stalls.told = family.shapes, family.told

    def _begin_step(self) -> None:
        """Catch up with edits to the groups' settings."""
        groups, members = self.groups, self._index.members
        if self._surveyed is not members:
            self.follow_engine()
            refuse_left_behind([member.owner for member in members])
            self._surveyed = members
        if not self._has_checked_hooks and torch._C._current_autograd_node() is not None:
            refuse_own_hooks(member.owner for member in members)
            self._has_checked_hooks = True
        for group in groups if self._sharding.flattening else ():
            groups.plan_of(group)  # its refusal names the true cause
        expose_if_held(groups.optimizer)
        groups.require_pairs()
        self.skips.refuse_long_streaks(self._index.members)
        self.borrowed.settle()
        self.edits.begin_step(groups)
        self.tidy_groups()
        self.planner.shapes.retry_building()
        if self._build_attempts != self.planner.shapes.attempts:  # siblings share the count
            self._build_attempts = self.planner.shapes.attempts
            groups.forget_plans()
        for tracker in self.trackers.all:
            tracker.begin_step(groups)
        self.stalls.look(groups.optimizer.param_groups, groups.settings_of, groups.settings_for)
        self.recorder.begin_step()

    def _prepare(
        self, rates: Mapping[str, Any], *, strict: bool, only: Group | None = None
    ) -> tuple[list[list[Tensor]], list[GroupPlan], Mapping[Tensor, State]]:
        """What the planner needs: each group's parameters that are due, its plan, and the state."""
        self.follow_groups()
        results, groups = self.results, self.groups
        pending = [[p for p in group["params"] if p.grad is not None] for group in groups]
        if only is not None:
            pending = [params if group is only else [] for group, params in zip(groups, pending, strict=True)]
        if results.stepped_alone:
            pending = [[p for p in params if not results.has_used(p)] for params in pending]
            if any(id(p) in results.turns for params in pending for p in params):
                self.close_step()  # these gradients belong to the next step
        if not results.is_open:
            self._begin_step()
        plans = [groups.plan_of(group) for group in groups]
        if rates:
            plans = [GroupPlan(replace(plan.settings, **rates), plan.execution, plan.rule) for plan in plans]
        if self._sharding.owners:
            pending = [[self._sharding.local(p) for p in params] for params in pending]
        pairs = list(zip(plans, pending, strict=True))
        if checked := [p for plan, own in pairs if strict or plan.execution.on_nonfinite == "raise" for p in own]:
            self._require_good_gradients(self._index.members_of(checked))
        if self._sharding.flat_group is not None:
            self._measure_all(pairs)
            self._ranks_await_close = True
        elif any(plan.execution.clip_grad_norm for plan in plans):
            with self._held.attached() as held:
                self._measure([*pairs, *((plan, list(map(self._sharding.local, own))) for plan, own in held.items())])
        if self._held and not strict:
            self._hold_partners(pairs)
        self.executor.flush()
        states = self._sharding.states(groups.state_in_step)
        for plan, params in pairs:
            if self._rests(plan):
                for p in params:  # this makes the state
                    self.planner.plan_single(p, plan, states)
                params.clear()
        return pending, plans, states

    def _hold_partners(self, due: Sequence[tuple[GroupPlan, list[Tensor]]]) -> None:
        """Move each tensor whose partner's gradient a hook has delivered from `due` to the held ones."""
        owners, plan_of = self._sharding.owners, self._held.plan_of
        for plan, params in due:
            for param in params:
                if (owner := owners.get(id(param), param)).grad is not None and plan_of(self.groups.partner_of(owner)):
                    self._held.hold(owner, owner.grad, plan)
            params[:] = [param for param in params if not plan_of(owners.get(id(param), param))]

    def _plan(
        self,
        params: Sequence[Sequence[Tensor]],
        plans: Sequence[GroupPlan],
        states: Mapping[Tensor, State],
        name: Hashable = STEP,
    ) -> list[BatchStep]:
        batch_steps = self.planner.plan(params, plans, states, name)
        if self.recorder.is_due:
            self.recorder.measure(params, plans, states, name)
        return batch_steps

    def _commit(self, batch_steps: list[BatchStep]) -> None:
        try:
            self.results.entries.extend(self.executor.run_all(batch_steps))
            self._step_all_held(measured=True)
        finally:
            self.close_step()
            self.results.stepped_alone.clear()

    def _measure(self, due: Sequence[tuple[GroupPlan, Sequence[Tensor]]]) -> None:
        if clipped := [(plan, params) for plan, params in due if plan.execution.clip_grad_norm and params]:
            self._measure_all(clipped)

    def _measure_all(self, due: Sequence[tuple[GroupPlan, Sequence[Tensor]]]) -> None:
        members = self._index.members_of(chain.from_iterable(params for _, params in due))
        generates = all(plan.execution.may_generate for plan, _ in due)
        self.trackers.global_norm.measure(self.groups, members, self.planner.shapes.compiler if generates else None)

    def _step_all_held(self, *, measured: bool) -> None:
        """Step the parameters that waited for the norm of all gradients, or for a partner's gradient."""
        if self._held:
            held, self._held = self._held, HeldGradients()
            self._step_held(held, HELD, measured=measured)

    def _step_held(self, held: HeldGradients, name: Hashable, *, measured: bool) -> None:
        with torch.no_grad(), held.attached() as by_plan:
            try:
                due = {
                    plan: sorted(map(self._sharding.local, params), key=self._order) for plan, params in by_plan.items()
                }
                if not measured:
                    self._measure(list(due.items()))
                due = {plan: params for plan, params in due.items() if not self._rests(plan)}
                states = self._sharding.states(self.groups.state_in_step)
                batch_steps = self._plan(list(due.values()), list(due), states, name)
                self.results.entries.extend(self.executor.run_all(batch_steps))
            finally:
                self._sharding.release()

    def _order(self, param: Tensor) -> int:
        return self._index.member_of(param).index

    def _rests(self, plan: GroupPlan) -> bool:
        return self._only_makes_state or (self._rests_at_rate_zero and not plan.settings.lr)

    def _require_good_gradients(self, members: list[Member]) -> None:
        if any(member.shard for member in members):
            with together(self._sharding, members[0].param.device):
                require_good_gradients(members)
        else:
            require_good_gradients(members)
