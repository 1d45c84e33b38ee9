"""Undoes what `save_averages` leaves in this process."""

import pytest
import torch

from stepforge.plugins.scripts import averages


@pytest.fixture(autouse=True)
def _no_savers_left(monkeypatch):
    monkeypatch.setattr(averages, "Finalize", lambda *_, **__: None)
    for name in ("state_dict", "load_state_dict"):
        monkeypatch.setattr(torch.nn.Module, name, getattr(torch.nn.Module, name))
    yield
    averages._savers.clear()
    averages._patch_modules.cache_clear()
