"""Any mix of drivers, moves, saves and loads must equal a plain run."""

import copy

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from cases import CASES, build, tolerance
from support import clones, flat, make_params, quietly, set_grads, step_each, through_file

SHAPES = ((12, 8), (12, 8), (12, 8), (4, 3, 2, 2), (9,), (9,))
some_params = st.sets(st.integers(0, len(SHAPES) - 1), max_size=3)


class Interleaving(RuleBasedStateMachine):
    devices = ("cpu",)

    @initialize(case=st.sampled_from(sorted(CASES)), offload=st.booleans())
    def start(self, case, offload):
        self.case, self.steps = case, 0
        self.params, self.plain = make_params(SHAPES, devices=self.devices), make_params(SHAPES)
        self.optimizer, self.reference = build(case, self.params, offload_state=offload), build(case, self.plain)

    @rule(driver=st.sampled_from(["step", "hooks", "hooks, step", "try_step"]), missing=some_params, bad=some_params)
    def step(self, driver, missing, bad):
        for params in (self.params, self.plain):
            set_grads(params, self.steps)
            for index in missing:
                params[index].grad = None
        for index in bad - missing if driver != "try_step" else ():
            self.plain[index].grad = None
            self.params[index].grad.view(-1)[:1].fill_(torch.nan)
        self.steps += 1
        self.reference.step()
        if "hooks" in driver:
            quietly(step_each, self.optimizer)
        action = {"hooks": self.optimizer.zero_grad, "try_step": self.optimizer.try_step}.get(
            driver, self.optimizer.step
        )
        quietly(action)
        quietly(getattr, self.optimizer, "skipped_steps")

    @rule(indices=some_params, place=st.integers(0, 1))
    def move_weights(self, indices, place):
        for index in indices:
            self.params[index].grad = None
            self.params[index].data = self.params[index].data.to(self.devices[place % len(self.devices)], copy=True)

    @rule(place=st.integers(0, 1))
    def move_state(self, place):
        for state in self.optimizer.state_dict()["state"].values():
            for value in state.values():
                value.data = value.data.to(self.devices[place % len(self.devices)], copy=True)

    @rule(offload=st.booleans())
    def save_and_load(self, offload):
        saved = through_file(self.optimizer.state_dict(), "cpu")
        self.params = clones(self.params)
        self.optimizer = build(self.case, self.params, offload_state=offload)
        self.optimizer.load_state_dict(saved)

    @rule()
    def duplicate(self):
        self.optimizer, self.params = copy.deepcopy((self.optimizer, self.params))

    @rule()
    def schedule(self):
        for optimizer in (self.optimizer, self.reference):
            for group in optimizer.param_groups:
                group["lr"] *= 0.8

    @invariant()
    def equals_the_plain_run(self):
        travelled = (flat(self.plain) - flat(make_params(SHAPES))).norm()
        assert (flat(self.params) - flat(self.plain)).norm() <= tolerance(self.case) * travelled


QUICK = settings(max_examples=60, stateful_step_count=20, derandomize=True, deadline=None, database=None)
TestInterleaving = Interleaving.TestCase
TestInterleaving.settings = QUICK
