"""Other people's code subclasses, wraps and inspects our classes."""

import inspect
from typing import get_type_hints

import pytest

from stepforge import AdamW_adv, Muon_adv
from stepforge.optimizers import CoreOptimizer
from stepforge.wrappers import OrthoGrad
from support import assert_same, make_params, run


def test_a_subclass_keeps_its_own_names_and_class_keywords():
    class Tagged:
        def __init_subclass__(cls, tag, **rest):
            super().__init_subclass__(**rest)
            cls.tag = tag

    class Logging(AdamW_adv, Tagged, tag="mine"):
        def __init__(self, params):
            self.trackers, self.pending, self._groups = ["tensorboard"], 0, []
            super().__init__(params, lr=0.01, kourkoutas_beta=True)

        def record(self, loss):
            pass

    ours, plain = make_params(), make_params()
    run(OrthoGrad(AdamW_adv(plain, lr=0.01, kourkoutas_beta=True)), plain, 4)
    assert_same(run(OrthoGrad(Logging(ours)), ours, 4), plain)
    assert Logging.tag == "mine"


def test_a_wrapper_that_copies_the_attributes_steps_by_its_own_groups():
    class Wrapper(AdamW_adv):
        def __init__(self, optimizer):
            vars(self).update(vars(optimizer))

    original = AdamW_adv(params := make_params(), lr=0.1)
    wrapper = Wrapper(original)
    wrapper.param_groups = [{**group, "lr": 0.0} for group in original.param_groups]
    run(wrapper, params, 1)
    del original
    assert_same(run(wrapper, params, 1), make_params())


def test_a_class_without_a_record_is_told_so():
    with pytest.raises(TypeError, match="Bare needs a declaration"):
        type("Bare", (CoreOptimizer,), {})(make_params())


def test_a_signature_has_types():
    hints = get_type_hints(Muon_adv.__init__)
    assert [hints[name] for name in ("lr", "ns_steps", "use_muon", "orthogonal_gradient", "ns_coeffs")] == [
        float,
        int,
        bool | None,
        bool | str,
        tuple[float, float, float],
    ]
    assert inspect.signature(Muon_adv).parameters["adam_betas"].annotation == tuple[float, float]
