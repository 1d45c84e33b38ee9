"""Diagnostics in TensorBoard, where that is installed.

Each figure gets its median and its histogram over the layers. A chart for each layer would make thousands.
"""

import math
import statistics
import weakref
from collections import defaultdict
from pathlib import Path
from typing import Any

from stepforge.notices import logger
from stepforge.utils.packages import is_installed

_TAGS = {
    "change": "change_to_model",
    "grad": "gradient_norm",
    "ratio": "update_over_weight",
    "lost": "lost_to_rounding",
    "beta2": "beta2",
}
_BINS = 30


class Board:
    def __init__(self, file: Path) -> None:
        self._folder, self._is_on = file.with_suffix(""), is_installed("tensorboard")
        self._writer: Any = None
        self._records: list[dict[str, Any]] = []

    def add(self, entry: dict[str, Any]) -> None:
        if self._is_on and "step" in entry:
            self._records.append(entry)

    def publish(self) -> None:
        records, self._records = self._records, []
        if not records:
            return
        try:
            self._write(records)
        except Exception as error:  # trainers' environments often hold one that cannot be imported
            self._is_on = False
            logger.warning(
                f"TensorBoard failed, so diagnostics go to their file alone. {type(error).__name__}: {error}"
            )

    def _write(self, records: list[dict[str, Any]]) -> None:
        import numpy as np
        from torch.utils.tensorboard import SummaryWriter

        if self._writer is None:
            self._writer = SummaryWriter(str(self._folder))
            weakref.finalize(self, self._writer.close)
        writer, step, columns = self._writer, records[0]["step"], defaultdict[str, list[float]](list)
        for record in records:
            pairs = zip(record.get("update", ()), record.get("weight", ()), strict=True)
            columns["ratio"] += [update / weight for update, weight in pairs if weight]
            for name in ("change", "grad", "lost", "beta2"):
                columns[name] += [value for value in record.get(name, ()) if value is not None]
        for name, values in columns.items():
            if values:
                writer.add_scalar(f"stepforge/median_{_TAGS[name]}", statistics.median(values), step)
            is_log = name in ("change", "grad", "ratio")
            if shown := [math.log10(value) for value in values if value] if is_log else values:
                writer.add_histogram(f"stepforge/{'log10_' * is_log}{_TAGS[name]}", np.array(shown), step, bins=_BINS)
        skipped = max((count for record in records for _, count in record["skipped"]), default=0)
        writer.add_scalar("stepforge/skipped_steps", skipped, step)
        for number, group in enumerate(records[0]["groups"]):
            for key in ("lr", "d") if "d" in group else ("lr",):
                writer.add_scalar(f"stepforge/{key}/group_{number}", group[key], step)
        writer.flush()
