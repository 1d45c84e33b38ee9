"""Hands some of OneTrainer's modules to the plugin just after they are imported.

Once the plugin is enabled, every Python program in the environment imports this. So it imports nothing itself until
something is asked for from a package named `modules`, as OneTrainer's is.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from stepforge.hosts.onetrainer.host import Host


class Finder:
    def __init__(self) -> None:
        self.takes_all = False  # set by the line that `stepforge onetrainer enable --all` writes
        self.host: Host | None = None
        self.patches: Mapping[str, Callable[[ModuleType], None]] = {}

    def find_spec(self, name: str, path: "Sequence[str] | None", target: object = None) -> "ModuleSpec | None":
        if name in ("modules.util", "modules.ui", "modules.trainer") and not self.patches:
            self._look(list(path or ()))
        if name not in self.patches:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        if spec is None:
            return None
        execute, patch = spec.loader.exec_module, self.patches[name]

        def exec_module(module: "ModuleType") -> None:
            execute(module)
            patch(module)

        spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]

    def _look(self, folders: "Sequence[str]") -> None:
        try:
            from stepforge.hosts.onetrainer import host, patches

            self.host = host.Host(self.takes_all)
            self.patches = patches.for_folders(folders, self.host)
        except Exception as error:  # such as a package that an update has removed
            sys.meta_path.remove(self)
            print(
                f"stepforge: the plugin could not be loaded, so it builds no optimizer and none of its settings act. "
                f"{error!r}. Install stepforge again, or run `stepforge onetrainer disable`.",
                file=sys.stderr,
            )


finder = Finder()
sys.meta_path.insert(0, finder)
