import gc

import pytest


@pytest.fixture(autouse=True)
def _small_heap():
    """Finding a tensor's model walks every live object, and a long test session has millions."""
    gc.freeze()
    yield
    gc.unfreeze()
