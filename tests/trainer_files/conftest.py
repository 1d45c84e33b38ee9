"""Fixtures for the tests of trainers' files."""

import json

import pytest

from stepforge import load_preset


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "config").write_text(content if isinstance(content, str) else json.dumps(content))
        return load_preset(path)

    return read
