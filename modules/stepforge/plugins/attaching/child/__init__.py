"""This folder is on the PYTHONPATH of programs that stepforge starts, so it holds no module but `sitecustomize`."""

import os
from pathlib import Path


def python_path() -> str:
    """The PYTHONPATH for such a program."""
    return os.pathsep.join(dict.fromkeys(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])))
