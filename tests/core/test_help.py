"""`help()` on a class gives its update rule, its arguments, its state's size and its paper."""

import inspect
import pydoc
import re

import pytest
import torch

import stepforge
from cases import CORE
from support import make_params, state_bytes, tag_pairs

every_class = pytest.mark.parametrize("entry", CORE, ids=lambda entry: entry.name)


@every_class
def test_help_has_the_rule_the_paper_and_every_argument(entry):
    cls = getattr(stepforge, entry.factory.class_name)
    text = pydoc.render_doc(cls, renderer=pydoc.plaintext)
    assert re.search(r"Update rule.*\bw = ", text, re.DOTALL)
    assert re.search(r"Papers?:.*?(arXiv|https://)", text, re.DOTALL)
    for name, parameter in inspect.signature(cls).parameters.items():
        if parameter.default is not parameter.empty:
            assert re.search(rf" {name}=[^:]+: \w", text), name


@every_class
def test_the_stated_size_of_the_state_is_the_measured_one(entry):
    cls = getattr(stepforge, entry.factory.class_name)
    stated = re.search(r"State:.*?([\d.]+) bytes a weight in fp32 and ([\d.]+) in bf16", " ".join(cls.__doc__.split()))
    assert stated, "The class's docstring needs: State: ... N bytes a weight in fp32 and M in bf16"
    for dtype, size in zip((torch.float32, torch.bfloat16), stated.groups(), strict=True):
        params = make_params([(256, 256)] * (1 + entry.takes_pairs), dtype)
        for param in tag_pairs(params):
            param.grad = torch.ones_like(param)
        (optimizer := cls(params)).step()
        assert state_bytes(optimizer) / 256**2 / len(params) == pytest.approx(float(size), abs=0.08)
        assert sum(map(optimizer.planned_state_bytes, params)) == state_bytes(optimizer)
