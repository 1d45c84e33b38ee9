"""One process of the trainer that a test file names as `TRAINER` serves all of that file's tests."""

import pytest


@pytest.fixture(scope="module")
def opened(request, tmp_path_factory):
    yield (trainer := request.module.TRAINER(tmp_path_factory.mktemp(request.module.TRAINER.name)))
    trainer.close()


@pytest.fixture
def trainer(opened, tmp_path):
    opened.runs = tmp_path
    return opened
