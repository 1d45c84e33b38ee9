"""Fixtures for the tests of the plugin."""

import itertools
import logging

import pytest

from miniature_onetrainer import Miniature
from stand_ins import forget


@pytest.fixture
def updated(tmp_path, monkeypatch, caplog):
    """Makes a miniature OneTrainer with some edits, and the plugin loaded into it."""
    caplog.set_level(logging.INFO, "stepforge")
    numbers = itertools.count()
    yield lambda *edits, **details: Miniature(tmp_path / str(next(numbers)), monkeypatch, *edits, **details)
    forget()


@pytest.fixture
def onetrainer(updated):
    return updated()
