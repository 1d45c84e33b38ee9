"""Each of the system's ways to ask for a stop lets the run save."""

import signal

import pytest

from stepforge.lab.train.stopping import stop_requests


@pytest.mark.parametrize("name", [name for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)])
def test_the_first_signal_is_a_request_and_the_second_acts_as_usual(name):
    usual = signal.getsignal(number := getattr(signal, name))
    with stop_requests() as stop:
        assert signal.getsignal(number) != usual  # or the signal would end the test run
        signal.raise_signal(number)
        assert stop.is_set() and signal.getsignal(number) == usual
