"""The file that the scripts start. It makes this folder's stepforge importable without its dependencies."""

import sys
from pathlib import Path
from types import ModuleType

if __name__ == "__main__":
    modules = Path(__file__).absolute().parents[2]
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(modules))
    sys.modules.pop("stepforge_hook", None)  # an installed release's, which Python loads as it starts
    sys.modules["stepforge"] = package = ModuleType("stepforge")  # in place of __init__.py, which needs them
    package.__path__ = [str(modules / "stepforge")]

    from stepforge.installer.main import main

    raise SystemExit(main())
