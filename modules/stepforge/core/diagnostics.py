"""Measures every Nth step for `stepforge report`. In between, it only counts."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepforge.core.figures import figures_of
from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.model_change import described
from stepforge.core.nonfinite import SkipCounter
from stepforge.core.recording import Recording, Survey
from stepforge.core.results import StepResults
from stepforge.core.trackers.collection import Trackers
from stepforge.diagnostics.journal import Journal
from stepforge.engine import dry
from stepforge.engine.batch import Member, State
from stepforge.engine.executor import Executor
from stepforge.engine.planner import BatchStep, Planner
from stepforge.engine.plans import Execution, GroupPlan
from stepforge.model_map import ModelMap
from stepforge.notices import note, silenced

_FOR_FINDINGS = ("d0", "d_coef", "lr_bump", "relative_step", "warmup_steps")  # settings that the report reads


class Recorder:
    """Records the first step that it sees, and then each step whose number is a multiple of the interval.

    A recorded step reads seven values a tensor back from the GPU.
    """

    def __init__(self, groups: Groups, trackers: Trackers, skips: SkipCounter, executor: Executor) -> None:
        self.recording = Recording.joined_by(groups)
        self.is_due = False
        self._groups, self._trackers, self._skips, self._executor = groups, trackers, skips, executor
        self._planner = Planner(groups, skips.counter)
        self._results = StepResults()
        self._open: Execution | None = None  # the settings of the open step, if diagnostics are on
        self._rates: list[dict[str, Any]] = []  # each group's, as the open step began
        self._survey: Survey | None = None  # the model, as the recorded step began
        self._steps_done: int | None = None
        self._has_stepped = False
        self._part: int | None = None
        self._described: tuple[Any, ...] = ()
        self._listed: list[Member] = []
        self._members: list[Member] = []

    def forget_count(self) -> None:
        """Read the number of steps from the state again, as after a load."""
        self._steps_done = None

    def begin_step(self) -> None:
        """Decide whether this step is recorded."""
        groups, self._results = self._groups, StepResults()
        self._open, self.is_due = None, False
        if self._part in self.recording.pending:  # another optimizer of the run has left that step out
            self.recording.end_round()
        switched_on = (groups.plan_of(group).execution for group in groups if group.get("diagnostics"))
        self._open = next((execution for execution in switched_on if execution.diagnostics), None)
        if self._open is None:
            self._steps_done = None
            return
        self.is_due = self._steps_done is None or (self._steps_done + 1) % self._open.diagnostics_every == 0
        if self._steps_done is None:
            self._steps_done = _steps_taken(groups)
        if self.is_due:
            if self._part is None and self.recording.rounds > 1:  # built early, but trained after the others
                del self.recording.optimizers[id(groups)]
                self.recording = Recording(groups)
            self._rates = [self._rates_of(group) for group in groups]
            self._survey = self.recording.survey(groups)

    def measure(
        self,
        params: Sequence[Sequence[Tensor]],
        plans: Sequence[GroupPlan],
        states: Mapping[Tensor, State],
        name: Hashable,
    ) -> None:
        """Run the dry kernels for these groups' parameters."""
        watched = [own if plan.execution.diagnostics else [] for own, plan in zip(params, plans, strict=True)]
        self._run_dry(lambda: self._planner.plan(watched, [plan.dry for plan in plans], states, name))

    def measure_single(self, param: Tensor, plan: GroupPlan, states: Mapping[Tensor, State]) -> None:
        """Run the dry kernel for one parameter."""
        if plan.execution.diagnostics:
            self._run_dry(lambda: [self._planner.plan_single(param, plan.dry, states)])

    def close_step(self, *, has_stepped: bool) -> None:
        """Count the step, and write its record if one is due.

        Trainers also call `step()` after their hooks have done the work, so an empty step is not counted. The
        exception is a run in which nothing has stepped yet, which the report must be able to show.
        """
        settings, self._open = self._open, None
        is_due, self.is_due = self.is_due, False
        if settings is None or self._steps_done is None or (self._has_stepped and not has_stepped):
            return
        self._has_stepped |= has_stepped
        self._steps_done += 1
        if is_due and self._survey:
            self._record(self.recording.journal(settings.diagnostics_dir), self._steps_done, self._survey)

    def _run_dry(self, plan: Callable[[], list[BatchStep]]) -> None:
        recording = self.recording
        self._planner.shapes = recording.shapes
        try:
            with silenced():  # planning the real step gave the same notices
                batch_steps = plan()
            self._results.entries.extend(self._executor.run_all(batch_steps))
        except torch.OutOfMemoryError:
            if self._groups.sharding.group is not None:  # the other ranks are waiting for this one
                raise
            self.is_due = False
            note("There is too little memory for diagnostics, so this step is not recorded.")
        if recording.shapes.compiler.failures and not recording.has_told_of_eager:
            recording.has_told_of_eager = True
            note("Diagnostics could not be compiled, so recorded steps are slow. Raise diagnostics_every if need be.")

    def _rates_of(self, group: Group) -> dict[str, Any]:
        groups = self._groups
        rates = {"lr": groups.settings_of(group).lr}
        rates |= {key: float(group[key]) for key in _FOR_FINDINGS if key in groups.defaults and group.get(key)}
        for tracker in self._trackers.all:
            rates |= tracker.diagnostics(groups, group)
        return rates

    def _record(self, journal: Journal, step: int, survey: Survey) -> None:
        groups, results = self._groups, self._results
        self._results = StepResults()
        members = self._describe(journal, survey.model_map)
        count = len(groups.index.members)
        names = ("ok", *dry.TALLIES)
        tables = results.tables(names, count) if results.entries else torch.zeros(len(names), count, device="cpu")
        self._skips.poll(groups.index.members)
        sizes = [member.param.numel() for member in members]
        columns = figures_of(tables.cpu()[:, [member.index for member in members]], sizes)
        columns["change"] = [survey.changes.get(id(each.owner)) for each in members]
        states, skips = groups.state_in_step, self._skips.counts
        journal.record(
            {
                "part": self._part,
                "step": step,
                "groups": self._rates,
                **{name: column for name, column in columns.items() if column.count(None) < len(column)},
                "skipped": [[row, skips[each.index]] for row, each in enumerate(members) if each.index in skips],
                "unused": [[row, n] for row, each in enumerate(members) if (n := survey.unused.get(id(each.owner)))],
                "unreached": [
                    row
                    for row, each in enumerate(members)
                    if each.owner.requires_grad and "step" not in states.get(each.owner, ())
                ],
            }
        )
        self.recording.add(self._part)

    def _describe(self, journal: Journal, model_map: ModelMap) -> list[Member]:
        """The members that are recorded. The journal is told of them again whenever they change."""
        groups, index = self._groups, self._groups.index
        if self._part is None:
            self._part, self.recording.parts = self.recording.parts, self.recording.parts + 1
        switches = [groups.plan_of(group).execution.diagnostics for group in groups]
        listing = (journal, id(index.members), switches)
        if listing != self._described:
            self._listed = index.members  # kept, so that no other list gets its id
            self._described = listing
            numbered = [(number, group) for number, group in enumerate(groups) if switches[number]]
            listed = {id(p): (number, group, p) for number, group in numbered for p in group["params"] if p.numel()}
            self._members = [index.member_of(param) for _, _, param in listed.values()]
            layers = [_layer(*row, model_map) for row in listed.values()]
            labels = [" ".join(str(group[key]) for key in ("name", "optim_type") if group.get(key)) for group in groups]
            rule = {"algorithm": groups.algorithm.name, **({"takes_pairs": True} if groups.takes_pairs else {})}
            journal.describe({"part": self._part, **rule, "groups": labels, "layers": layers})
        return self._members


def _steps_taken(groups: Groups) -> int:
    """How many steps a resumed run has taken. It costs a read from each device."""
    counts: dict[torch.device, list[Tensor]] = {}
    for state in groups.optimizer.state.values():
        if isinstance(state, dict) and isinstance(count := state.get("step"), Tensor) and count.numel() == 1:
            counts.setdefault(count.device, []).append(count.reshape(()))
    return max((int(max(torch.stack(each).tolist())) for each in counts.values()), default=0)


def _layer(number: int, group: Group, param: Tensor, model_map: ModelMap) -> dict[str, Any]:
    return {
        "name": model_map.name_of(param),
        "shape": list(param.shape),
        "dtype": str(param.dtype).removeprefix("torch."),
        "group": number,
        "is_stochastic": bool(group.get("stochastic_rounding")),
        "role": model_map.role_of(param).value,
        "adapter": described(model_map.adapter_of(param)),
    }
