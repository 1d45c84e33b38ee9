"""Patches accelerate, which all of kohya's scripts use, instead of each script's own loop and logging."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from stepforge.core.optimizer import CoreOptimizer
from stepforge.errors import StateError
from stepforge.notices import note
from stepforge.plugins.attaching.wrapping import Call, wrap
from stepforge.plugins.kohya.run import Run
from stepforge.wrappers import innermost


def patch_accelerator(current: Callable[[], Run | None], *, switches_averages: bool) -> None:
    """Patch loading, accumulation and logging. `current` gives the run, if its optimizer is ours."""
    stock_init_trackers = Accelerator.init_trackers

    def load_state(call: Call) -> None:
        call()
        run = current()
        if run and isinstance(first := innermost(run.optimizers[0]), CoreOptimizer):
            first.mend_schedulers()  # under accumulation, the scripts log the rate before the first step
        if run and run.optimizers[1:] and call["input_dir"]:
            run.resumes_from = Path(call["input_dir"]).expanduser()

    @contextmanager
    def accumulate(call: Call) -> Iterator[None]:
        run = current()
        if run and run.resumes_from:
            _load_later_blocks(call["self"], run.resumes_from)
            run.resumes_from = None
        if run:
            run.averaging.before_forward()
        with run.averages.set_aside() if run and switches_averages else nullcontext(), call():
            yield

    def log(call: Call) -> Any:
        if run := current():
            call.arguments["values"] = run.with_step_sizes(call["values"])
        return call()

    def init_trackers(accelerator: Any, *values: Any, **keywords: Any) -> None:
        stock_init_trackers(accelerator, *values, **keywords)
        for tracker in accelerator.trackers:
            wrap(tracker, "log", "values", log)

    wrap(Accelerator, "load_state", "input_dir", load_state)
    wrap(Accelerator, "accumulate", "self", accumulate)
    Accelerator.init_trackers = init_trackers  # its decorator hides its signature


def _load_later_blocks(accelerator: Any, folder: Path) -> None:
    """Load the other blocks' optimizers and schedulers. When the scripts load, accelerate knows only the first."""
    for kind, prepared in (("optimizer", accelerator._optimizers), ("scheduler", accelerator._schedulers)):
        for number, each in enumerate(prepared[1:], 1):
            if not (path := folder / f"{kind}_{number}.bin").is_file():
                raise StateError(f"{path} is missing, so the state was not saved with these blocks.")
            each.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
    note(f"The state of all {len(accelerator._optimizers)} optimizers is loaded. The script loads only the first's.")
