import pytest


@pytest.fixture(autouse=True)
def _on_a_small_heap(small_heap):
    """Nearly every test here looks for a model."""
