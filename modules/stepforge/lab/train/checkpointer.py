"""Saves a run's checkpoints, and keeps its config and results true to the newest one."""

from typing import Any

from stepforge.core.checkpoint.files import save_checkpoint
from stepforge.lab.runs import RunFolder
from stepforge.notices import note
from stepforge.presets import Preset, write_preset
from stepforge.utils.files import atomic_writer, backup_name, move, replacing


class Checkpointer:
    """Saves checkpoints. It changes a resumed run's folder only once it has a good checkpoint to put there."""

    def __init__(self, run: RunFolder, preset: Preset, *, resumed: bool) -> None:
        self.run, self._preset, self._is_recorded = run, preset, not resumed

    def save(self, content: dict[str, Any]) -> None:
        if self._is_recorded:
            save_checkpoint(content, self.run.checkpoint)
            return
        # The checkpoint comes into place last. After a kill before that, the old one resumes as was asked.
        config, earlier = self.run.config, self.run.config.read_bytes()
        moved = {path: backup_name(path) for path in self.run.results}
        try:
            with replacing(self.run.checkpoint) as staged:
                save_checkpoint(content, staged)
                for path, backup in moved.items():
                    move(path, backup)
                write_preset(self._preset, config)
        except Exception:
            for path, backup in moved.items():
                if backup.exists():
                    move(backup, path)
            if config.read_bytes() != earlier:
                with atomic_writer(config) as stream:
                    stream.write(earlier)
            raise
        self._is_recorded = True
        if moved:
            note(f"The run's earlier results are now {' and '.join(backup.name for backup in moved.values())}.")
