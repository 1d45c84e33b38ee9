"""The panel's trial run: `python -m stepforge.lab.train.trial PRESET`. It prints a line of JSON for each event."""

import json
import sys
from pathlib import Path

from stepforge.errors import StepforgeError, one_line
from stepforge.lab.train import pictures
from stepforge.lab.train.data import generator_for
from stepforge.lab.train.session import Session
from stepforge.presets import read_preset

_SAMPLE_INTERVAL = 100


def _report(**event: object) -> None:
    print(json.dumps(event), flush=True)


def run(preset_path: Path) -> None:
    session = Session(read_preset(preset_path))
    session.keep_diagnostics_in(preset_path.parent)
    steps, model = session.settings.steps, session.model
    while session.steps_done < steps:
        _report(loss=session.step())
        if session.steps_done % _SAMPLE_INTERVAL == 0 or session.steps_done == steps:
            with session.evaluating():
                samples = model.sample(20, 15, generator_for(0, "samples", 0))
            path = preset_path.with_name(f"samples-{session.steps_done}.png")
            pictures.save_sample_grid(samples, 5, path)
            _report(samples=str(path))
    session.check_weights()


if __name__ == "__main__":
    try:
        run(Path(sys.argv[1]))
    except (StepforgeError, OSError) as error:
        sys.exit(one_line(error))
