"""The example in docs/adding-an-algorithm.md works as it is printed, in a copy of the package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import stepforge

PAGE = Path(__file__).parents[2] / "docs/adding-an-algorithm.md"
TRIAL = """
import pytorch_optimizer
from stepforge import ConfigError, create_optimizer, export_onetrainer, load_preset
from stepforge.cli import main
from stepforge_ui.model import PanelModel
from support import gap, make_params, run

assert main(["show", "QHM", "nu=0.5", "beta1=0.9", "compile=true", "--save", "mine.json"]) == 0
config, ours, theirs = load_preset("mine.json"), make_params(), make_params()
optimizer = create_optimizer(ours, config)
reference = pytorch_optimizer.QHM(theirs, lr=0.01, momentum=0.9, nu=0.5)
assert gap(run(optimizer, ours, 10), run(reference, theirs, 10)) < 1e-5
assert optimizer.compile_backends["cpu"].name == "generated"
(panel := PanelModel(config)).edit("nu", "0.25")
assert panel.config().settings()["nu"] == 0.25
try:
    export_onetrainer(config, "onetrainer.json")
except ConfigError as error:
    print(error)
"""


@pytest.mark.needs_c_compiler
@pytest.mark.slow
def test_a_file_and_a_declaration_are_enough(tmp_path):
    declaration, file, _ = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    package = shutil.copytree(Path(stepforge.__file__).parent, tmp_path / "stepforge")
    with (package / "registry/classic.py").open("a", encoding="utf-8") as declarations:
        declarations.write(declaration)
    (package / "optimizers/qhm.py").write_text(file, encoding="utf-8")
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", TRIAL],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "OneTrainer has no optimizer QHM" in done.stdout
