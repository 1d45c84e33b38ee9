"""The rules of the source tree that docs/architecture.md states."""

import ast
from pathlib import Path

import stepforge

ROOT = Path(stepforge.__file__).parent
TREES = {path.relative_to(ROOT): ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.rglob("*.py")}
# A folder imports only from itself and from the rows below its own.
LAYERS = [
    "__main__ reference",
    "cli",
    "doctor",
    "bench",
    "trainer sizing",
    "adapters",
    "hosted",
    "presets",
    "hosts",
    "documents factory",
    "config wrappers optimizers",
    "core",
    "registry engine diagnostics",
    "options stages",
    "storage utils",
    "notices",
    "errors moved",
]
DEPTH = {name: depth for depth, row in enumerate(LAYERS) for name in row.split()}


def imported_folders(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "stepforge":
            yield from node.module.split(".")[1:2] or (alias.name for alias in node.names if alias.name in DEPTH)


def test_at_most_seven_modules_stand_loose():
    assert len([path for path in TREES if len(path.parts) == 1]) <= 7


def test_imports_point_one_way():
    upwards = [
        f"{path} imports {folder}"
        for path, tree in TREES.items()
        if (own := "adapters" if path.name == "adapter.py" else path.parts[0].removesuffix(".py")) != "__init__"
        for folder in imported_folders(tree)
        if folder != own and DEPTH[folder] <= DEPTH[own]
    ]
    assert not upwards


def test_nothing_reaches_into_a_core_optimizer():
    optimizers = [getattr(stepforge, name)([{"params": []}]) for name in stepforge.registry.RECORDS]
    ours = [vars(kind) for each in optimizers for kind in type(each).__mro__ if kind.__module__.startswith("stepforge")]
    names = {"_core", *(name for each in ours for name in each)}
    assert "_core" in vars(optimizers[0])
    reaches = [
        f"{path}:{node.lineno}"
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in names and node.attr[0] == "_" != node.attr[1]
        if ast.unparse(node.value) != "self"
    ]
    assert not reaches


def test_tests_mirror_the_source():
    folders = {path.parent.name for path in Path(__file__).parent.glob("*/test_*.py")}
    assert {name for name in folders if not (ROOT / name).is_dir()} == {"ui", "device", "defaults"}
