"""Python imports this as it starts. It attaches stepforge in the processes of a sweep or of `stepforge run`.

Unlike a script around the trainer's, it also reaches the ranks that the trainer spawns.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_HERE = Path(__file__).parent


class Lender:
    """Gives an environment that lacks stepforge the starter's own, and none of the packages beside it."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_ours = name.startswith("stepforge") and path is None
        return PathFinder.find_spec(name, [str(_HERE.parents[3])]) if is_ours else None


if __name__ == "sitecustomize":
    sys.meta_path.append(Lender)
    if trainer := os.environ.get("STEPFORGE_SWEEP_ATTACHES"):
        import stepforge_hook

        stepforge_hook.attach(trainer)
    if os.environ.get("STEPFORGE_RUN"):
        import stepforge_hook

        sys.meta_path.insert(0, stepforge_hook.TorchFinder())
    hidden = PathFinder.find_spec(__name__, [folder for folder in sys.path if Path(folder) != _HERE])
    if hidden and hidden.loader:  # the environment's own, which must still run
        hidden.loader.exec_module(module_from_spec(hidden))
