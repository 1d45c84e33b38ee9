"""Runs in a new process, in OneTrainer's folder: imports each seam's module, and writes down what held.

`python -m stepforge.hosts.onetrainer.probe REPORT`
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

_HOOK = "stepforge_onetrainer_hook"


def examine() -> dict[str, Any]:
    """Without the hook, it is imported here, so that the seams can be checked before it is enabled."""
    report: dict[str, Any] = {"hook_loaded": _HOOK in sys.modules, "held": [], "faults": {}, "unknown": ""}
    finder = import_module(_HOOK).finder
    if not Path("modules").is_dir():
        return report
    sys.path.insert(0, str(Path.cwd()))
    errors = []
    try:
        import_module("modules.util")
    except Exception as error:
        errors.append(error)
    for name in sorted(finder.patches, key=lambda name: not name.endswith(".create")):  # as its own scripts begin
        try:
            import_module(name)
        except Exception as error:
            errors.append(error)
    if errors:
        report["import_error"] = f"{type(errors[0]).__name__}: {errors[0]}"
    if (host := finder.host) is not None:
        report["held"] = [seam.name for seam in host.held - host.faults.keys()]
        report["faults"] = {seam.name: cause for seam, cause in host.faults.items()}
        report["unknown"] = host.unknown_settings() if host.windows else ""
    return report


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(examine()), encoding="utf-8")
