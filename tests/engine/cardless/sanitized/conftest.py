"""These tests need a process of their own, with AddressSanitizer loaded first."""

import multiprocessing
import os

import pytest

from cardless.card import Card
from stepforge.engine.backends import compiler

if os.environ.get("STEPFORGE_TEST_DEVICE") != "stand-in":
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def built_card(tmp_path_factory):
    return Card(tmp_path_factory.mktemp("card"))


@pytest.fixture(autouse=True)
def card(built_card, monkeypatch):
    built_card.install(monkeypatch)
    built_card.waits, built_card.capturing = True, False
    return built_card


@pytest.fixture
def nothing_loaded(monkeypatch):
    monkeypatch.setattr(compiler, "_audited", {})


@pytest.fixture
def report_of(capfd, nothing_loaded):
    """What a copy of this process says as it dies."""

    def report(work):
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        assert child.exitcode
        return capfd.readouterr().err

    return report
