"""The import hook that hands a trainer's modules to stepforge just after they are imported.

Once a trainer is attached, every Python program in the environment imports this module. It therefore imports nothing
until a program imports from a package that is named like one of that trainer's.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from stepforge.plugins.attaching.seams import Attachment

PACKAGES = {
    "onetrainer": ("modules",),
    "sd-scripts": ("library",),
    "musubi-tuner": ("musubi_tuner",),
    "ai-toolkit": ("toolkit", "jobs"),
    "simpletuner": ("simpletuner",),
    "diffusion-pipe": ("utils",),
}
ALL = ":all"


class Finder:
    """Watches imports for one trainer, and loads its plugin when the first of its modules is imported."""

    def __init__(self, trainer: str) -> None:
        self.trainer, self.takes_all = trainer, False
        self.plugin: Attachment | None = None
        self.patches: Mapping[str, Callable[[ModuleType], None]] = {}
        self._has_failed = False

    def find_spec(self, name: str, path: "Sequence[str] | None", target: object = None) -> "ModuleSpec | None":
        if name.rpartition(".")[0] in PACKAGES[self.trainer] and self.plugin is None and not self._has_failed:
            self._look(list(path or ()))
        if name not in self.patches:
            return None
        from importlib.machinery import PathFinder

        return _patching(PathFinder.find_spec(name, path), self.patches[name])

    def _look(self, folders: "Sequence[str]") -> None:
        try:
            from stepforge.plugins.attaching import seams

            self.plugin, self.patches = seams.attach_in(folders, self.trainer, takes_all=self.takes_all)
        except Exception as error:  # such as a package that an update has removed
            self._has_failed = True
            print(
                f"stepforge: the plugin could not be loaded, so it builds no optimizer and none of its settings act. "
                f"{error!r}. Run stepforge's installer again, or its uninstaller.",
                file=sys.stderr,
            )


class TorchFinder:
    """Starts `stepforge run` once the script imports torch. Scripts set torch's environment variables before that."""

    def find_spec(self, name: str, path: "Sequence[str] | None", target: object = None) -> "ModuleSpec | None":
        if name != "torch":
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if not isinstance(finder, TorchFinder))
        return _patching(next(filter(None, specs), None), self._start)

    @staticmethod
    def _start(_: "ModuleType") -> None:
        from stepforge.plugins.scripts.interception import intercept_optimizers

        intercept_optimizers()


def _patching(spec: "Any", patch: "Callable[[ModuleType], None]") -> "ModuleSpec | None":
    """The spec, changed so that its module is patched once it has run."""
    if spec is None:
        return None
    execute = spec.loader.exec_module

    def exec_module(module: "ModuleType") -> None:
        execute(module)
        patch(module)

    spec.loader.exec_module = exec_module
    return spec  # type: ignore[no-any-return]


finders: "dict[str, Finder]" = {}


def attach(trainers: str) -> None:
    """Install a finder for each name in a text such as "sd-scripts onetrainer:all". ":all" stands for `--all`."""
    for word in trainers.split():
        if (name := word.removesuffix(ALL)) in PACKAGES:
            if name not in finders:
                finders[name] = Finder(name)
                sys.meta_path.insert(0, finders[name])
            finders[name].takes_all |= word.endswith(ALL)
