"""Hands some of OneTrainer's modules to the plugin just after they are imported.

Once the plugin is enabled, every Python program in the environment imports this. So it imports nothing itself until
OneTrainer's own `modules.util` or `modules.ui` is asked for.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class Finder:
    def __init__(self) -> None:
        self.patches: Mapping[str, Callable[[ModuleType], None]] = {}

    def find_spec(self, name: str, path: "Sequence[str] | None", target: object = None) -> "ModuleSpec | None":
        if name in ("modules.util", "modules.ui"):
            from stepforge.hosts.onetrainer import patches

            self.patches = patches.for_folders(list(path or ()))
        if name not in self.patches:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        execute, patch = spec.loader.exec_module, self.patches[name]

        def exec_module(module: "ModuleType") -> None:
            execute(module)
            patch(module)

        spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]


sys.meta_path.insert(0, Finder())
