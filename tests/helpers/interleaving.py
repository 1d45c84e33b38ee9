"""State machines that mix drivers, bad gradients, edits, moves, saves and loads, beside an unbroken plain run."""

import copy

import numpy
import torch
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import library_entries
from cases import CASES, build, tolerance
from stepforge import OptimizerConfig, create_optimizer, install_fused_back_pass, registry
from stepforge.core.fused import can_step_alone
from support import clones, flat, gradient, make_params, quietly, step_each, tag_pairs, through_file
from variants import EVERYTHING

SHAPES = ((12, 8), (8, 12), (12, 8), (4, 3, 2, 2), (9,), (9,), (12, 8), (9,), (5, 16))
AT_FIRST = 6  # the rest join later
WRAPPERS = [{}] * 5 + [dict(lookahead=True, lookahead_k=2), dict(orthograd=True), dict(trac=True)]
LIBRARIES = [entry for entry in library_entries.LIBRARIES if entry.is_available]

any_param = st.integers(0, len(SHAPES) - 1)
some_params = st.sets(any_param, max_size=3)
RATE_FORMS = {"float": float, "numpy": numpy.float64, "tensor": lambda rate: torch.tensor(rate, dtype=torch.float64)}


def place_of(param, params):
    return next(place for place, each in enumerate(params) if each is param)


class Run(RuleBasedStateMachine):
    """What every entry must bear. The plain run gets the same gradients and rates, and only calls an eager `step()`."""

    devices = ("cpu",)
    wrappers = None
    has_pair = False  # if so, it is the first two parameters

    def begin(self, **options):
        self.steps, self.joined = 0, AT_FIRST
        self.params, self.plain = make_params(SHAPES, devices=self.devices), make_params(SHAPES)
        self.optimizer = self.built(self.tagged(self.params)[:AT_FIRST], **options)
        self.reference = self.built(self.tagged(self.plain)[:AT_FIRST])

    def tagged(self, params):
        return [*tag_pairs(params[:2]), *params[2:]] if self.has_pair else params

    def both(self):
        return (self.optimizer, self.params), (self.reference, self.plain)

    def members(self):
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def take_step(self, driver, missing, bad):
        """To the plain run, a bad gradient is none."""
        for optimizer, params in self.both():
            for index, param in enumerate(params):
                is_absent = index in missing or (index in bad and optimizer is self.reference)
                param.grad = None if is_absent else gradient(param, index, self.steps)
        for index in bad - missing:
            self.params[index].grad.view(-1)[:1].fill_(torch.nan)
        self.steps += 1
        self.reference.step()
        if self.wrappers and (driver == "try_step" or not can_step_alone(self.optimizer)):
            driver = "step"
        quietly(DRIVERS[driver], self.optimizer)

    def resume(self, **options):
        saved, later = through_file(quietly(self.optimizer.state_dict), "cpu"), self.tagged(clones(self.params))
        groups = [
            {key: group[key] for key in ("optim_type",) if key in group}
            | {"params": [later[place_of(param, self.params)] for param in group["params"]]}
            for group in self.optimizer.param_groups
        ]
        self.optimizer, self.params = self.built(groups, **options), later
        self.optimizer.load_state_dict(saved)

    @rule()
    def load_in_place(self):
        self.optimizer.load_state_dict(through_file(quietly(self.optimizer.state_dict), "cpu"))

    @rule(factor=st.sampled_from([0.8, 1.25]))
    def schedule(self, factor):
        for optimizer, _ in self.both():
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] * factor

    @invariant()
    def equals_the_plain_run(self):
        travelled = (flat(self.plain) - flat(make_params(SHAPES))).norm()
        assert (flat(self.params) - flat(self.plain)).norm() <= tolerance(self.case) * travelled


def by_backward(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
    grads = [param.grad for param in params]
    optimizer.zero_grad()
    with install_fused_back_pass(optimizer):
        if params:
            torch.autograd.backward([param * 1 for param in params], grads)


DRIVERS = {
    "step": lambda optimizer: optimizer.step(),
    "hooks": lambda optimizer: (step_each(optimizer), optimizer.zero_grad()),
    "hooks, step": lambda optimizer: (step_each(optimizer), optimizer.step()),
    "fused back pass": by_backward,
    "try_step": lambda optimizer: optimizer.try_step(),
}


class OnTheCore(Run):
    @initialize(
        case=st.sampled_from(sorted(CASES)),
        offload=st.booleans(),
        compiles=st.booleans(),
        wrappers=st.sampled_from(WRAPPERS),
    )
    def start(self, case, offload, compiles, wrappers):
        name, settings = CASES[case]
        is_averaged = registry.get(name).schedule_free or "ema_decay" in settings  # which some wrappers refuse
        self.case, self.wrappers = case, {} if is_averaged and "orthograd" not in wrappers else wrappers
        self.has_pair = registry.get(name).takes_pairs
        self.begin(offload_state=offload, compiles=compiles)
        self.take_step("step", set(), set())  # most faults need some state

    def built(self, params, compiles=False, **options):
        return quietly(build, self.case, params, compile=compiles and "auto", **self.wrappers, **options)

    @rule(driver=st.sampled_from(sorted(DRIVERS)), missing=some_params, bad=some_params)
    def step(self, driver, missing, bad):
        self.take_step(driver, missing, set() if driver == "try_step" or self.wrappers else bad)
        quietly(getattr, self.optimizer, "skipped_steps")

    @rule(driver=st.sampled_from(["step", "hooks"]), form=st.sampled_from(sorted(RATE_FORMS)), first_only=st.booleans())
    def step_at_a_rate_of_0(self, driver, form, first_only):
        count = 1 if first_only else None
        pairs = list(zip(self.optimizer.param_groups, self.reference.param_groups, strict=True))[:count]
        rates = [plain["lr"] for _, plain in pairs]
        for group, plain in pairs:
            group["lr"], plain["lr"] = RATE_FORMS[form](-1e-21), 0.0
        self.take_step(driver, set(), set())
        for (group, plain), rate in zip(pairs, rates, strict=True):
            group["lr"], plain["lr"] = RATE_FORMS[form](rate), rate

    @precondition(lambda self: self.joined < len(SHAPES))
    @rule(as_group=st.booleans())
    def add(self, as_group):
        for optimizer, params in self.both():
            if as_group:
                optimizer.add_param_group({"params": [params[self.joined]]})
            else:
                optimizer.param_groups[0]["params"].insert(0, params[self.joined])
        self.joined += 1

    @precondition(lambda self: len(self.optimizer.param_groups[0]["params"]) > 1)
    @rule(edit=st.sampled_from(["pop", "reverse"]))
    def edit_a_list(self, edit):
        if self.has_pair and place_of(self.optimizer.param_groups[0]["params"][-1], self.params) < 2:
            edit = "reverse"  # half of a pair is refused
        for optimizer, _ in self.both():
            getattr(optimizer.param_groups[0]["params"], edit)()

    @rule()
    def replace_the_groups(self):
        self.optimizer.param_groups[:] = [{**group, "step_scale": 9} for group in self.optimizer.param_groups]

    @rule(indices=some_params, place=st.integers(0, 1))
    def move_weights(self, indices, place):
        for index in indices:
            self.params[index].grad = None
            self.params[index].data = self.params[index].data.to(self.devices[place % len(self.devices)], copy=True)

    @rule(place=st.integers(0, 1))
    def move_state(self, place):
        for state in quietly(self.optimizer.state_dict)["state"].values():
            for value in filter(torch.is_tensor, state.values()):
                value.data = value.data.to(self.devices[place % len(self.devices)], copy=True)

    @rule(offload=st.booleans(), compiles=st.booleans())
    def save_and_load(self, offload, compiles):
        self.resume(offload_state=offload, compiles=compiles)

    @rule()
    def duplicate(self):
        self.optimizer, self.params = copy.deepcopy((self.optimizer, self.params))


class InALibrary(Run):
    @initialize(entry=st.sampled_from(LIBRARIES))
    def start(self, entry):
        self.case, self.options = entry.name, library_entries.starting(entry)
        if "stochastic_rounding" in entry.defaults:
            self.options["stochastic_rounding"] = False
        self.begin()
        self.take_step("step", set(), set())

    def built(self, params):
        optimizer = quietly(create_optimizer, params, OptimizerConfig(self.case, **self.options))
        getattr(optimizer, "train", lambda: None)()
        return optimizer

    @rule(by_hooks=st.booleans())
    def step(self, by_hooks):
        self.take_step("fused back pass" if by_hooks and can_step_alone(self.optimizer) else "step", set(), set())

    @rule()
    def save_and_load(self):
        self.resume()


def seeded_runs(examples, steps):
    examples *= 20 if EVERYTHING else 1
    return settings(max_examples=examples, stateful_step_count=steps, derandomize=True, deadline=None, database=None)
