"""A whole run: progress, checkpoints, Ctrl-C and the final files."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tqdm import tqdm

from stepforge.checkpoint_files import load_checkpoint, save_checkpoint
from stepforge.errors import ConfigError
from stepforge.notices import note, warn
from stepforge.options.training import TRAIN_OPTIONS, TrainSettings
from stepforge.presets import Preset, write_preset
from stepforge.runs import RunFolder, new_run
from stepforge.trainer import pictures
from stepforge.trainer.data import generator_for
from stepforge.trainer.session import Session


@dataclass(frozen=True)
class Outcome:
    folder: Path
    losses: list[float]
    interrupted: bool


def train(preset: Preset, resume: RunFolder | None = None) -> Outcome:
    """Run to the end, or to a checkpoint after Ctrl-C. A resumed run stays in its folder."""
    _warn_of_idle_settings(preset.train_settings)
    saved = load_checkpoint(resume.checkpoint) if resume else None
    session = Session(preset)
    settings = session.settings
    if resume:
        session.load_state_dict(saved)
        del saved
        if session.steps_done > settings.steps:
            raise ConfigError(f"steps is {settings.steps}, but {resume.path} has already taken {session.steps_done}.")
    run = resume or new_run(settings.output_dir)
    for leftover in run.path.glob(f".{run.checkpoint.name}.*.partial"):  # from a run that was killed while saving
        leftover.unlink()
    write_preset(_resolved(preset), run.config)
    weights = sum(weight.numel() for weight in session.model.trained_weights().values())
    note(
        f"Training {weights:,} weights on {len(session.images.pixels):,} images with {preset.optimizer.optimizer}, "
        f"on {session.model.unet.device}, in {run.path}."
    )
    if preset.optimizer.compile:
        note("The first step compiles the optimizer, which can take half a minute.")

    with _stop_requests() as stop, tqdm(total=settings.steps, initial=session.steps_done, unit="step") as bar:
        while session.steps_done < settings.steps and not stop.is_set():
            bar.set_postfix(loss=f"{session.step():.4f}", refresh=False)
            bar.update()
            if (
                settings.save_every
                and session.steps_done % settings.save_every == 0
                and session.steps_done < settings.steps
            ):
                save_checkpoint(session.state_dict(), run.checkpoint)
        save_checkpoint(session.state_dict(), run.checkpoint)
    if session.losses:
        pictures.save_loss_plot(session.losses, preset.optimizer.optimizer, run.path / "loss.png")
    if session.steps_done < settings.steps:
        return Outcome(run.path, session.losses, interrupted=True)
    _write_results(session, run.path)
    return Outcome(run.path, session.losses, interrupted=False)


def _write_results(session: Session, folder: Path) -> None:
    settings, model = session.settings, session.model
    model.save(folder)
    count = (16 if settings.model else 50) if settings.samples is None else settings.samples
    if count:
        note(f"Drawing {count} samples.")
        samples = model.sample(count, settings.sample_steps, generator_for(settings.seed, "samples", 0))
        pictures.save_sample_grid(samples, model.classes or None, folder / "samples.png")


def _resolved(preset: Preset) -> Preset:
    """With absolute paths, so that the run resumes from any directory."""
    training = asdict(preset.train_settings)
    for key in ("model", "data"):
        if training[key] and Path(training[key]).expanduser().exists():
            training[key] = str(Path(training[key]).expanduser().resolve())
    return replace(preset, optimizer=preset.optimizer.resolved(), training=training)


def _warn_of_idle_settings(settings: TrainSettings) -> None:
    values, defaults = asdict(settings), asdict(TrainSettings())
    for name, option in TRAIN_OPTIONS.items():
        if values[name] != defaults[name] and not option.is_active(values):
            warn(f"{name} has no effect without {option.needs}.")


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM lets the step finish. The second acts as usual."""
    stop = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if on_main_thread}

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def request(*_: object) -> None:
        stop.set()
        restore()

    for number in earlier:
        signal.signal(number, request)
    try:
        yield stop
    finally:
        restore()
