"""What the core gives a rule that it has never seen: derived state keys, a second set of weights, and clear errors."""

import pytest
import schedulefree
import torch

from needs import eager_and_compiled
from stepforge import ConfigError, StateError
from stepforge.engine.state_keys import own_keys
from stepforge.optimizers import CoreOptimizer
from stepforge.options import Option
from stepforge.registry.declaration import Declaration, EntrySpec
from stepforge.stages.bias import SecondMomentBias
from stepforge.stages.momentum import Momentum
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.second_moment import Normalise, SecondMoment
from stepforge.stages.settings import Settings
from stepforge.stages.slots import Kind, Slot
from stepforge.stages.stage import Number, Stage
from support import assert_same, clones, flat, gap, make_params, run, set_grads, through_file
from variants import both_back_ends

ITERATE = Slot("test_iterate", Kind.WEIGHTS)
AVERAGE = Slot("test_average", Kind.WEIGHTS)
TRAIL = Slot("test_trail", Kind.SIGNED)


class MomentumSettings(Settings):
    momentum: float


def declaration(**changes):
    usual = dict(name="Own", module="own", family="Test", positional={"lr": 0.05, "momentum": 0.9}, entries=())
    return Declaration(**usual | changes)


def class_of(rule, settings_type=MomentumSettings):
    return type("Own", (CoreOptimizer,), dict(settings_type=settings_type, rule=rule), declaration=declaration())


class ScheduleFreeStep(Stage):
    """The weights are y = beta x + (1 - beta) z, where x is the mean of the iterates z."""

    slots = (ITERATE,)

    beta: Number

    def apply(self, step):
        share, iterate = 1 / (step.steps_done + 1).to(step.grad.dtype), step[ITERATE]
        step.weight = step.weight.lerp(iterate, share) + step.grad * step.lr * (step.numbers["beta"] * (1 - share) - 1)
        step[ITERATE] = iterate - step.grad * step.lr


class FollowWeights(Stage):
    slots = (AVERAGE,)

    rate: Number

    def apply(self, step):
        step[AVERAGE].lerp_(step.weight, step.numbers["rate"])


ScheduleFree = class_of(lambda settings, shape: Rule((ScheduleFreeStep(settings.momentum),), settings))
Averaged = class_of(lambda settings, shape: assemble(settings).then(FollowWeights(1 - settings.momentum)))


@eager_and_compiled
def test_a_rule_with_a_second_set_of_weights_follows_schedulefree(compiled):
    ours, theirs = make_params(), make_params()
    reference = schedulefree.SGDScheduleFree(theirs, lr=0.05, momentum=0.9)
    reference.train()
    optimizer = ScheduleFree(ours, compiled_optimizer=compiled)
    assert gap(run(optimizer, ours, 10), run(reference, theirs, 10)) < 1e-5
    assert bool(optimizer.compiled_launches) == compiled


@eager_and_compiled
def test_a_stage_after_the_descent_sees_the_new_weights(compiled):
    params = make_params()
    optimizer, expected = Averaged(params, compiled_optimizer=compiled), flat(params)
    for step in range(5):
        expected = expected.lerp(flat(run(optimizer, params, 1, start=step)), 0.1)
    torch.testing.assert_close(flat(optimizer.state[p][AVERAGE.name] for p in params), expected, rtol=0, atol=1e-7)


@both_back_ends
def test_a_stage_may_replace_weights_that_have_a_master(compiles):
    short = make_params(dtype=torch.bfloat16)
    full = [torch.nn.Parameter(param.detach().float()) for param in short]
    optimizers = (
        ScheduleFree(short, master_weights=True, compiled_optimizer=compiles),
        ScheduleFree(full, compiled_optimizer=compiles),
    )
    for step in range(4):
        set_grads(short, step)
        for one, other in zip(short, full, strict=True):
            other.grad = one.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    assert_same([optimizers[0].local_state(param)["master"] for param in short], [param.detach() for param in full])


def test_a_second_set_of_weights_starts_as_an_exact_copy_in_every_type_and_format():
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        for precision in ("auto", "fp32", "bf16_sr", "int8_sr", "factored"):
            params = make_params(dtype=dtype)
            run(optimizer := ScheduleFree(params, lr=0, state_precision=precision), params, 1)
            assert_same(flat(optimizer.state[p][ITERATE.name] for p in params), flat(make_params(dtype=dtype)))


def test_a_new_slot_resumes_bit_for_bit_and_is_missed_if_it_is_lost():
    params = make_params(dtype=torch.bfloat16)
    run(optimizer := ScheduleFree(params), params, 3)
    saved, resumed = through_file(optimizer.state_dict()), clones(params)
    (twin := ScheduleFree(resumed)).load_state_dict(saved)
    assert_same(run(twin, resumed, 3, start=3), run(optimizer, params, 3, start=3))
    del saved["state"][0][ITERATE.name]
    with pytest.raises(StateError, match=f"{ITERATE.name!r} is missing"):
        twin.load_state_dict(saved)


def test_a_slot_owns_its_key_in_every_format():
    suffixes = {key.removeprefix(TRAIL.name) for key in own_keys() if key.startswith(TRAIL.name)}
    eight_bit = {f"{ratio}_{part}" for ratio in ("", "_ratio") for part in ("level", "knee", "steps")}
    assert suffixes == {"", "_row", "_col", "_sign", "_code", "_peak", *eight_bit}


class ReadsItsField(Stage):
    factor: Number = 2.0

    def apply(self, step):
        step.update = step.update * self.factor


class Misspells(Stage):
    def apply(self, step):
        step.updates = step.grad


class WritesUnlisted(Stage):
    def apply(self, step):
        step[TRAIL] = step.update


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([ReadsItsField()], "ReadsItsField.factor is a Number. In apply, read it from step.numbers"),
        ([Misspells()], "no attribute 'updates'"),
        ([SecondMoment(0.9), Normalise(1e-8), SecondMomentBias(0.9)], "must come after SecondMoment and before"),
        ([WritesUnlisted()], "'test_trail' is not among the `slots`"),
        ([Momentum(0.9), Momentum(0.9)], "Two stages keep the slot 'exp_avg'"),
        ([ScheduleFreeStep(0.9), ScheduleFreeStep(0.5)], "Two stages give the number 'beta' different values"),
    ],
)
def test_a_mistake_that_would_give_a_wrong_update_is_an_error(stages, message):
    params = make_params()
    with pytest.raises((AttributeError, KeyError, ValueError), match=message):
        run(class_of(lambda settings, shape: assemble(settings, *stages))(params), params, 1)
    assert_same(params, make_params())


def test_settings_hold_only_their_own_fields():
    seen = []
    cls = class_of(lambda settings, shape: seen.append(settings) or assemble(settings))
    run(cls([{"params": (params := make_params()), "name": "unet"}]), params, 1)
    assert (seen[0].lr, seen[0].momentum) == (0.05, 0.9)
    assert not {"name", "params", "offload_state"} & vars(seen[0]).keys()


def test_a_field_that_the_declaration_lacks_is_named():
    class Lacking(MomentumSettings):
        beta1: float

    with pytest.raises(TypeError, match=r"'beta1'.*in the class's declaration"):
        run(class_of(lambda settings, shape: assemble(settings), Lacking)(params := make_params()), params, 1)


def test_an_argument_that_no_field_reads_is_refused():
    class Misspelt(Settings):
        momentun: float = 0.9

    with pytest.raises(TypeError, match="Own takes 'momentum', but Misspelt has no field of that name"):
        class_of(lambda settings, shape: assemble(settings), Misspelt)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(keywords={"momentun": 0.5}), "undeclared 'momentun'. Did you mean 'momentum'"),
        (dict(options={"nu": Option("Nu", "New.")}), "declares 'nu', but gives it no default"),
        (dict(options={"eps": Option("Epsilon", "Again.")}), "declares 'eps', which the catalog already does"),
        (dict(entries=(EntrySpec("OWN", "", {"why": {"momentum": 0.9}}),)), "lists 'momentum', which is no default"),
        (dict(entries=(EntrySpec("OWN", "", {"why": {"beta2": 0.9}}),)), "lists 'beta2', which is no default"),
    ],
)
def test_a_faulty_declaration_is_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        made = declaration(**changes)
        made.entry(*made.entries)
