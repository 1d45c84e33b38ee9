"""The best model and its record on disk, which stay whole and true to each other through a kill.

A new best is written into a hidden folder, with its record last. Only then is anything moved, and again the record
comes last. So a record in that folder means that the move can be completed, and none means that it had not begun.
"""

import os
import shutil
from pathlib import Path

from stepforge.diagnostics.scores import Scores, scores_path
from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.utils.files import backup_name, flush_to_disk, move, write_text

_REPLACED = ".replaced"


class BestFiles:
    def __init__(self, model: Path) -> None:
        self.model, self.record = model, scores_path(model)
        self._staging = model.with_name(f".{model.name}.staged")
        self._is_ours = False  # whether what is on disk belongs to this run

    @property
    def staged_model(self) -> Path:
        return self._staging / self.model.name

    def open(self) -> Scores | None:
        """Complete or undo a save that was killed, and return the record on disk, if it can be read."""
        self.model.parent.mkdir(parents=True, exist_ok=True)
        self.settle()
        self._refuse_foreign_folder()
        try:
            return Scores.read(self.record)
        except ConfigError:
            return None

    def adopt(self) -> None:
        """The run continues the one that wrote these files."""
        self._is_ours = True

    def write(self, scores: Scores) -> None:
        """Put any new best into place, and write the record.

        An earlier run's record stays beside its model until this run has a best too, or ends.
        """
        self.settle()
        if not self._is_ours and os.path.lexists(self.model):
            if not scores.ended:
                return
            self._set_aside([self.model.name])
        write_text(self.record, scores.to_text())

    def stage(self) -> None:
        """Make room for `staged_model`."""
        self.settle()
        self._staging.mkdir()

    def commit(self, scores: Scores) -> None:
        """Make what was staged the best. `write` moves it, and tries again if a viewer holds the old one open."""
        if not self.staged_model.exists():
            raise ConfigError(f"The function that saves wrote nothing to {self.staged_model}, the path that it got.")
        flush_to_disk(self._staging)
        if not self._is_ours:
            self._set_aside([each.name for each in self._staging.iterdir()])
        write_text(self._staging / self.record.name, scores.to_text())
        self._is_ours = True

    def settle(self) -> None:
        """Complete a save that has its record, and discard any other."""
        if (record := self._staging / self.record.name).exists():
            for staged in sorted(self._staging.iterdir(), key=lambda each: each == record):
                target = self.model.with_name(staged.name)
                if staged.name.endswith(_REPLACED):
                    continue
                if staged == record:
                    self._bring_back_others_files()
                try:
                    if target.is_dir():  # no system replaces a full folder in one step
                        move(target, staged.with_name(staged.name + _REPLACED))
                    move(staged, target)
                except OSError as error:
                    cause = f"{target} cannot be replaced: {error.strerror}"
                    raise ConfigError(f"{cause}. Close what has it open. The newer one waits in {staged}.") from None
        if self._staging.exists():
            shutil.rmtree(self._staging)

    def _bring_back_others_files(self) -> None:
        """A user may have put samples or notes into the folder of the earlier best."""
        for old in self._staging.glob(f"*{_REPLACED}"):
            for path in list(filter(Path.is_file, old.rglob("*"))):
                target = self.model.with_name(old.name.removesuffix(_REPLACED)) / path.relative_to(old)
                if not os.path.lexists(target):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    move(path, target)

    def _refuse_foreign_folder(self) -> None:
        if self.model.is_dir() and any(self.model.iterdir()) and not self.record.exists():
            raise ConfigError(
                f"keep_best would save into {self.model}, which holds files that it did not write. "
                "Move them away, or give the best model a folder of its own."
            )

    def _set_aside(self, names: list[str]) -> None:
        self._refuse_foreign_folder()
        if not (earlier := [path for path in map(self.model.with_name, names) if os.path.lexists(path)]):
            return
        backups = {path: backup_name(path) for path in (*earlier, self.record) if os.path.lexists(path)}
        for path, backup in backups.items():
            move(path, backup)
        note(f"The best model of an earlier run is now {backups.get(self.model) or backups[earlier[0]]}.")
