"""Runs `stepforge check` on the config that OneTrainer holds, without ever holding up a run for long."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Any, TypeVar

from stepforge.errors import StepforgeError, one_line
from stepforge.notices import note, silenced
from stepforge.plugins.attaching.wrapping import Call, wrap
from stepforge.plugins.onetrainer.attachment import Plugin, Seam
from stepforge.trainer_files.documents import new_document

if TYPE_CHECKING:
    from stepforge.preflight import Verdict

Result = TypeVar("Result")
PATIENCE = 20  # seconds that a run waits for its check


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Unlike an executor's, this thread does not keep OneTrainer from closing."""
    future = Future[Result]()

    def run() -> None:
        try:
            with silenced():
                future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def cause_of(error: BaseException) -> str:
    return one_line(error) if isinstance(error, StepforgeError | OSError) else f"{type(error).__name__}: {error}"


def data_of(config: Any) -> dict[str, Any]:
    return {key: value for key, value in config.to_dict().items() if key != "secrets"}


def is_remote(data: Mapping[str, Any]) -> bool:
    return bool((data.get("cloud") or {}).get("enabled"))


def verdict_on(data: Mapping[str, Any]) -> "Verdict":
    from stepforge import preflight

    return preflight.check(new_document(Path()).edited(data), _card_of(data))


def _card_of(data: Mapping[str, Any]) -> float | None:
    """The size of the run's smallest card. Each of several holds the whole model."""
    from stepforge.sizing.cards import card_size

    if is_remote(data):
        return None
    device = data.get("train_device") or "cuda"
    numbers = (data.get("device_indexes") or "").replace(",", " ").split() if data.get("multi_gpu") else []
    return min(filter(None, map(card_size, [f"{device}:{number}" for number in numbers] or [device])), default=None)


def log_before_runs(plugin: Plugin, module: Any) -> None:
    """Log the check where no window shows it. A multi-GPU run makes its trainer here once, in its first process."""

    def create_trainer(call: Call) -> Any:
        if not plugin.has_window or Seam.MAIN_WINDOW in plugin.faults:
            check = in_background(lambda: verdict_on(data_of(call["config"])))
            if wait([check], PATIENCE).done:
                _log(check)
            else:
                note(f"The check of this config has taken over {PATIENCE} s, so the run starts without it.")
        return call()

    wrap(module, "create_trainer", "config", create_trainer)


def _log(check: "Future[Verdict]") -> None:
    if error := check.exception():
        note(f"This config could not be checked, and the run starts all the same. {cause_of(error)}")
        return
    verdict = check.result()
    for line in (*verdict.summary, *verdict.memory, *(f"Finding: {each}" for each in verdict.findings)):
        note(line)
