"""Rules that use Python's operators, for the tests of each back end."""

import torch

from stepforge.optimizers import CoreOptimizer
from stepforge.registry.declaration import Declaration
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.settings import Settings
from stepforge.stages.slots import Kind, Slot
from stepforge.stages.stage import Number, Stage

BETA = 0.875

# In these, x is the weights, t the count of steps, and beta a hyperparameter. Each gives one value for each weight.
ELEMENTWISE = [
    *(f"x ** {exponent}" for exponent in (2, 3, 4, -1, -2, -3, 0, 1, 2.0, -1.0, 0.0, 0.5, -0.5, 1.5)),
    *("x ** beta", "x ** t", "x ** x", "2 ** x", "(-2.0) ** x", "0 ** x", "beta ** x", "x ** torch.tensor(3.0)"),
    *("x.pow(2)", "x.pow(exponent=1.5)", "torch.pow(x, 0.5)", "torch.pow(2.0, x)", "(x * 1).pow_(3)"),
    *("abs(x)", "-x", "+x", "1 + x", "1 - x", "2 * x", "2 / x", "torch.tensor(3.0) - x", "torch.tensor(0.5) < x"),
    *(f"x {sign} 1" for sign in ("<", "<=", ">", ">=", "==", "!=")),
    *("1 < x", "x != x", "~(x > 0)", "(x > 0) * 2", "1 - (x > 0) * 1", "torch.where(x > 0, 1.0, -1.0)"),
    *(f"(x > 0) {sign} (abs(x) > 1)" for sign in ("&", "|", "^", "*", "+", "==", "!=", "<")),
]
# Each gives one value for a tensor.
PER_TENSOR = [
    *("beta ** t", "0.5 ** t", "0.0 ** t", "(-beta) ** t", "torch.tensor(0.9, dtype=torch.float64) ** t", "t ** beta"),
    *("2 ** t", "0 ** t", "(-1) ** (t - 2)", "3 ** (t - 2)", "3 ** (t + 30)", "t ** 2", "t ** 5", "t ** t", "t ** 0"),
    *("(t * t) ** 0.5", "(t * t).sqrt()", "abs(t - 2)", "t | 2", "2 & t", "3 ^ t", "1 << (t & 7)", "64 >> (t & 7)"),
    *(f"(t - 2) {sign} {divisor}" for sign in ("//", "%") for divisor in (1, 2, 3)),
]
SLOTS = {
    **{text: Slot(f"test_element_{number}", Kind.COPY) for number, text in enumerate(ELEMENTWISE)},
    **{text: Slot(f"test_tensor_{number}", Kind.SCALAR) for number, text in enumerate(PER_TENSOR)},
}
AVERAGE = Slot("test_fourth_powers", Kind.POSITIVE)


def evaluated(text, x, t, beta):
    return eval(text, {"torch": torch, "x": x, "t": t, "beta": beta})


def class_of(rule):
    declaration = Declaration(name="Own", module="own", family="Test", positional={"lr": 0.05}, entries=())
    return type("Own", (CoreOptimizer,), dict(settings_type=Settings, rule=rule), declaration=declaration)


class Evaluate(Stage):
    """Keep the value of every expression above in its slot."""

    slots = tuple(SLOTS.values())

    beta: Number

    def apply(self, step):
        for text, slot in SLOTS.items():
            step[slot].copy_(evaluated(text, step.weight, step.steps_done, step.numbers["beta"]))


class FourthRoot(Stage):
    """v = beta v + (1 - beta) g^4, and u = g / (v / (1 - beta^t))^(1/4), with augmented assignments to the slot."""

    slots = (AVERAGE,)

    beta: Number

    def apply(self, step):
        beta, average, powers = step.numbers["beta"], step[AVERAGE], step.grad**2
        powers **= 2
        average *= beta
        average += (1 - beta) * powers
        step.update = step.grad * (average / (1 - beta ** (step.steps_done + 1))) ** -0.25


Evaluating = class_of(lambda settings, shape: Rule((Evaluate(BETA),), settings))
FourthRootSgd = class_of(lambda settings, shape: assemble(settings, FourthRoot(BETA)))
