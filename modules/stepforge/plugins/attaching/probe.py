"""Runs in a new process, in a trainer's folder: imports each seam's module, and writes down what held.

`python -m stepforge.plugins.attaching.probe TRAINER REPORT`
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import stepforge_hook
from stepforge.trainer_files.trainers import TRAINERS


def examine(name: str) -> dict[str, Any]:
    """Report on the hook and the seams. An unattached trainer is attached in this process only."""
    report: dict[str, Any] = {"hook_loaded": name in stepforge_hook.finders, "held": [], "faults": {}, "unknown": None}
    stepforge_hook.attach(name)
    finder, package = stepforge_hook.finders[name], stepforge_hook.PACKAGES[name][0]
    if not TRAINERS[name].is_in(Path.cwd()):
        return report
    sys.path.insert(0, str(Path.cwd()))
    finder.find_spec(f"{package}.anything", [str(Path.cwd() / package)])
    errors = []
    for module in sorted(finder.patches, key=lambda each: not each.endswith(".create")):  # OneTrainer's own order
        try:
            import_module(module)
        except Exception as error:
            errors.append(error)
    if errors:
        report["import_error"] = f"{type(errors[0]).__name__}: {errors[0]}"
    if (plugin := finder.plugin) is not None:
        report["held"] = [seam.name for seam in plugin.held - plugin.faults.keys()]
        report["faults"] = {seam.name: cause for seam, cause in plugin.faults.items()}
        report["unknown"] = plugin.unknown_settings()
    return report


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(examine(sys.argv[1])), encoding="utf-8")
