"""A trainer's Python environment, in which a hook can be installed."""

import os
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import stepforge


class Environment:
    """It sees the packages of this one and runs none of its .pth files."""

    def __init__(self, root):
        self.root = root
        venv.create(root / "venv", symlinks=os.name != "nt")
        paths = sysconfig.get_paths(
            "venv" if "venv" in sysconfig.get_scheme_names() else sysconfig.get_default_scheme(),
            {"base": root / "venv"},
        )
        self.packages, self.executable = Path(paths["purelib"]), Path(paths["scripts"]) / "python"
        seen = [str(Path(stepforge.__file__).parents[1]), *site.getsitepackages()]
        (self.packages / "seen.pth").write_text("\n".join(seen))

    def python(self, *arguments, status=0):
        variables = {**os.environ, "PYTHONPATH": ""}
        done = subprocess.run(
            [self.executable, *arguments], cwd=self.root, env=variables, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done

    def run(self, *arguments):
        return self.stepforge("onetrainer", *arguments)

    def stepforge(self, *arguments, status=0):
        lines = self.python("-m", "stepforge", *arguments, status=status).stdout.splitlines()
        return [" ".join(line.split()) for line in lines]
