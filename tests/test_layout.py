"""The rules of the source tree that docs/architecture.md states."""

import ast
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import stepforge
from support import make_params, tag_pairs

ROOT = Path(stepforge.__file__).parent
TREES = {path.relative_to(ROOT): ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.rglob("*.py")}
FOLDERS = sorted({path.parent for path in TREES})
# A folder imports only from itself and from the rows below its own.
LAYERS = [
    "__main__ reference stub",
    "cli installer",
    "lab",
    "plugins",
    "preflight",
    "sizing",
    "jobs",
    "presets",
    "trainer_files factory forms",
    "config wrappers optimizers best",
    "core",
    "registry engine diagnostics model_map",
    "interop",
    "options stages",
    "storage utils",
    "notices",
    "errors",
]
DEPTH = {name: depth for depth, row in enumerate(LAYERS) for name in row.split()}


def file_of(*parts):
    return next((path for path in (Path(*parts, "__init__.py"), Path(f"{Path(*parts)}.py")) if path in TREES), None)


def imported_files(tree):
    """Wherever the import stands, so those in functions and those for types count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "Imports are absolute."
            for alias in node.names:
                package, *parts = ".".join(filter(None, [getattr(node, "module", ""), alias.name])).split(".")
                if package == "stepforge":
                    yield file_of(*parts) or file_of(*parts[:-1])


IMPORTS = [(path, other) for path, tree in TREES.items() for other in imported_files(tree)]


def test_at_most_six_modules_stand_loose():
    assert len([path for path in TREES if len(path.parts) == 1]) <= 6


def test_imports_point_one_way():
    depth = {**DEPTH, "__init__": -1}
    folders = [(path, *(each.parts[0].removesuffix(".py") for each in (path, other))) for path, other in IMPORTS]
    assert not {f"{path} imports {to}" for path, own, to in folders if to != own and depth[to] <= depth[own]}


@pytest.mark.parametrize("folder", FOLDERS, ids=Path.as_posix)
def test_nothing_in_a_folder_imports_in_a_circle(folder):
    """Its files count one by one, and each of its subfolders counts as one."""
    graph = defaultdict(set)
    for pair in IMPORTS:
        if all(each.is_relative_to(folder) for each in pair):
            own, other = (each.relative_to(folder).parts[0] for each in pair)
            graph[own] |= {other} - {own}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as circle:
        pytest.fail(" imports ".join(reversed(circle.args[1])))


def test_nothing_reaches_into_a_core_optimizer():
    optimizers = [getattr(stepforge, name)(tag_pairs(make_params())) for name in stepforge.registry.DECLARATIONS]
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
