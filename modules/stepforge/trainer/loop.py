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
from stepforge.files import user_path
from stepforge.notices import note, warn
from stepforge.options.training import TRAIN_OPTIONS, TrainSettings
from stepforge.presets import Preset, write_preset
from stepforge.runs import RunFolder, new_run
from stepforge.trainer import diffusion, pictures
from stepforge.trainer.data import generator_for
from stepforge.trainer.ranks import join_ranks
from stepforge.trainer.session import Session


@dataclass(frozen=True)
class Outcome:
    folder: Path
    losses: list[float]
    interrupted: bool
    leads: bool = True  # whether this rank speaks for the run


def train(preset: Preset, resume: RunFolder | None = None) -> Outcome:
    """Run to the end, or to a checkpoint after Ctrl-C. A resumed run stays in its folder."""
    _warn_of_idle_settings(preset)
    with join_ranks(preset.train_settings.device) as ranks:
        saved = load_checkpoint(resume.checkpoint) if resume else None
        session = Session(preset, ranks)
        steps = session.settings.steps
        if resume:
            session.load_state_dict(saved)
            del saved
            if session.steps_done > steps:
                raise ConfigError(f"steps is {steps}, but {resume.path} has already taken {session.steps_done}.")
        run = ranks.from_leader(_open_run(preset, session, resume) if ranks.leads else None)
        _take_steps(session, run)
        if session.losses and ranks.leads:
            pictures.save_loss_plot(session.losses, preset.optimizer.optimizer, run.path / "loss.png")
        if session.steps_done == steps:
            with session.evaluating():
                _write_results(session, run.path)
        return Outcome(run.path, session.losses, interrupted=session.steps_done < steps, leads=ranks.leads)


def _open_run(preset: Preset, session: Session, resume: RunFolder | None) -> RunFolder:
    run = resume or new_run(session.settings.output_dir)
    for leftover in run.path.glob(f".{run.checkpoint.name}.*.partial"):  # from a run that was killed while saving
        leftover.unlink()
    write_preset(_resolved(preset), run.config)
    weights = sum(weight.numel() for weight in session.model.trained_weights().values())
    where = f"{session.ranks.world} ranks" if session.ranks.world > 1 else session.ranks.device
    note(
        f"Training {weights:,} weights on {len(session.images.pixels):,} images with {preset.optimizer.optimizer}, "
        f"on {where}, in {run.path}."
    )
    if preset.optimizer.compile:
        note("The first step compiles the optimizer, which takes about a second, or longer on torch.compile.")
    return run


def _take_steps(session: Session, run: RunFolder) -> None:
    settings, ranks = session.settings, session.ranks

    def save() -> None:
        content = session.state_dict()
        if ranks.leads:
            save_checkpoint(content, run.checkpoint)

    bar = tqdm(total=settings.steps, initial=session.steps_done, unit="step", disable=not ranks.leads)
    with _stop_requests() as stop, bar:
        bar.clear()  # the first step says which back end it takes
        while session.steps_done < settings.steps and not ranks.mean(stop.is_set()):
            bar.set_postfix(loss=f"{session.step():.4f}", refresh=False)
            bar.update()
            is_due = settings.save_every and session.steps_done % settings.save_every == 0
            if is_due and session.steps_done < settings.steps:
                save()
        save()


def _write_results(session: Session, folder: Path) -> None:
    settings, model, ranks = session.settings, session.model, session.ranks
    if ranks.world > 1:
        weights = ranks.whole(model.trained_weights())
        if not ranks.leads:
            return
        model = diffusion.build(settings, ranks.device)
        model.unet.load_state_dict(weights, strict=False)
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
        if training[key] and user_path(training[key]).exists():
            training[key] = str(user_path(training[key]).resolve())
    return replace(preset, optimizer=preset.optimizer.resolved(), training=training)


def _warn_of_idle_settings(preset: Preset) -> None:
    values, defaults = asdict(preset.train_settings), asdict(TrainSettings())
    for name in ("schedule", "warmup_steps"):
        if preset.optimizer.no_schedule and values[name] not in (defaults[name], "constant", 0):
            warn(f"{name} has no effect while no_schedule is on.")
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
