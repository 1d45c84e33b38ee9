"""What the whole suite shares: a kernel cache of its own, a check of the default back end, and the `--quick` tier.

`--quick` leaves out the tests that are marked `slow`, and shortens the tables. A parametrised test runs its first row
for each core entry, and the first of its other rows on each back end. A row belongs to an entry if its `case` or
`entry` is that entry, so a newly registered algorithm joins the tier by itself. The folders in `WHOLE_TABLES` run every
row.
"""

import gc
import os
import tempfile
from pathlib import Path

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# Workers and the programs that tests start share one cache of kernels, which is not the user's.
_KERNELS = tempfile.TemporaryDirectory(prefix="stepforge-tests-")
os.environ.setdefault("STEPFORGE_CACHE_DIR", _KERNELS.name)

pytest.register_assert_rewrite("adv_optm_cases", "interleaving")

# These read and write settings, so a row takes milliseconds.
WHOLE_TABLES = [
    Path(__file__).parent / name for name in ("cli", "config", "interop", "plugins", "presets", "trainer_files")
]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out slow tests, and run a few rows of each table")


@pytest.hookimpl(trylast=True)  # after -k and -m, so that a table's first row is the first that was asked for
def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    from cases import CORE

    core, kept = {entry.name for entry in CORE}, {}
    for item in items:
        if not item.get_closest_marker("slow"):
            kept.setdefault(_sample_key(item, core), item)
    chosen = set(kept.values())
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = kept.values()


@pytest.fixture
def small_heap():
    """Finding a tensor's model walks every live object, and a long test session has millions."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _small_heap_for_pairs(request):
    """PoLoRA looks for the model whenever it is built."""
    if "polora" in request.node.nodeid.casefold():
        request.getfixturevalue("small_heap")


def _sample_key(item, core):
    """Of the rows that share a key, only the first runs."""
    if not hasattr(item, "callspec") or any(map(item.path.is_relative_to, WHOLE_TABLES)):
        return item.nodeid
    row = item.callspec.params
    name = row["entry"].name if hasattr(row.get("entry"), "name") else row.get("case")
    is_entry = isinstance(name, str) and name in core and row.get("compiles") is not False
    return item.parent.nodeid, item.originalname, name if is_entry else row.get("compiles") is False


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    from needs import NEEDS

    for mark in item.iter_markers():
        if mark.name in NEEDS and (reason := NEEDS[mark.name]()):
            pytest.skip(reason)


@pytest.fixture
def attach(tmp_path, monkeypatch):
    """Attaches a trainer, as far as the file tools can tell."""
    from stepforge.trainer_files import hook_file
    from stepforge.trainer_files.trainers import TRAINERS

    (packages := tmp_path / "packages").mkdir()
    monkeypatch.setattr(hook_file, "hook_file", lambda trainer=None: packages / "hook.pth")
    return lambda name, takes_all=True: hook_file.attach(TRAINERS[name], takes_all=takes_all)


@pytest.fixture(autouse=True)
def _default_takes_generated_kernels(request):
    """A kernel that cannot be built leaves only a note, so a row for the default would pass on eager code."""
    from needs import no_c_compiler

    caplog = request.getfixturevalue("caplog") if "compiles" in request.fixturenames else None
    yield
    for record in caplog.get_records("call") if caplog else ():
        assert "on cpu run eagerly" not in record.getMessage() or no_c_compiler()
