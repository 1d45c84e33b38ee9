"""Fixtures for the tests of the plugins."""

import sys
from collections import OrderedDict

import pytest
import torch

import miniature_trainers
from stand_ins import forget


@pytest.fixture
def attached(tmp_path, monkeypatch):
    """Makes a miniature trainer, and afterwards undoes what attaching did to this process."""
    from accelerate import Accelerator

    for method in ("accumulate", "init_trackers", "load_state"):
        monkeypatch.setattr(Accelerator, method, getattr(Accelerator, method))
    monkeypatch.setattr("stepforge.notices._prints_directly", False)
    monkeypatch.setattr(torch.nn.modules.module, "_global_forward_pre_hooks", OrderedDict())
    yield lambda spec, *edits, **more: miniature_trainers.Miniature(spec, tmp_path, monkeypatch, *edits, **more)
    forget()
    for name in [name for name in dir(sys.modules.get("pytorch_optimizer")) if name.startswith("stepforge")]:
        delattr(sys.modules["pytorch_optimizer"], name)


@pytest.fixture(autouse=True)
def _on_a_small_heap(small_heap):
    """Nearly every test here looks for a model."""
