"""A whole run: progress, checkpoints, Ctrl-C and the final files."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from tqdm import tqdm

from stepforge.best.keeper import KeepBest
from stepforge.core.checkpoint.files import load_checkpoint
from stepforge.diagnostics.journal import IN_RUN
from stepforge.errors import ConfigError, DivergedError, NonFiniteGradientError, one_line
from stepforge.lab.runs import RunFolder, claimed, new_run
from stepforge.lab.train import pictures, resuming
from stepforge.lab.train.best import keep_best
from stepforge.lab.train.checkpointer import Checkpointer
from stepforge.lab.train.data import generator_for
from stepforge.lab.train.earlier_defaults import with_earlier_defaults
from stepforge.lab.train.ranks import Ranks, join_ranks
from stepforge.lab.train.session import Session, check_format
from stepforge.lab.train.stopping import stop_requests
from stepforge.notices import note, silenced, warn
from stepforge.options.training import TRAIN_OPTIONS, TrainSettings
from stepforge.presets import Preset, read_preset, write_preset


@dataclass(frozen=True)
class RunResult:
    folder: Path
    losses: list[float]
    interrupted: bool
    leads: bool = True  # whether this rank speaks for the run


def train(preset: Preset, resume: RunFolder | None = None) -> RunResult:
    """Run to the end, or to a checkpoint after Ctrl-C. A resumed run stays in its folder."""
    _warn_of_idle_settings(preset)
    with join_ranks(preset.train_settings.device) as ranks, ExitStack() as claims:
        if resume:
            ranks.on_leader(lambda: claims.enter_context(claimed(resume)))
        session, is_saved = _resumed(preset, ranks, resume) if resume else (Session(preset, ranks), False)
        run = ranks.on_leader(lambda: _open_run(session, resume, claims))
        session.keep_diagnostics_in(run.path / IN_RUN)
        keeper = Checkpointer(run, resuming.resolved(session.preset), resumed=resume is not None)
        is_finished = is_saved or _take_steps(session, keeper, keep_best(session, run.path), resumed=resume is not None)
        with session.evaluating():
            _write_results(session, keeper, is_finished=is_finished)
        return RunResult(run.path, session.losses, interrupted=not is_finished, leads=ranks.leads)


def _resumed(preset: Preset, ranks: Ranks, run: RunFolder) -> tuple[Session, bool]:
    """The session, and whether its checkpoint is already that of the finished run."""
    saved = load_checkpoint(run.checkpoint)
    check_format(saved)
    earlier = saved.get("settings")
    if not earlier:  # from an earlier release
        preset = resuming.without_idle_settings(preset)
        with silenced():
            earlier = resuming.settings_of(
                with_earlier_defaults(resuming.without_idle_settings(read_preset(run.config)))
            )
    if saved["stepforge_format"] == 1:
        preset, earlier = with_earlier_defaults(preset), {"warmup_only": False, **earlier}
    resuming.check_changes(earlier, preset, steps_done=len(saved["losses"]))
    session = Session(preset, ranks)
    session.load_state_dict(saved | {"settings": earlier})
    return session, session.steps_done == session.settings.steps == earlier["steps"]


def _open_run(session: Session, resume: RunFolder | None, claims: ExitStack) -> RunFolder:
    preset, run = session.preset, resume or new_run(session.settings.output_dir)
    if not resume:
        claims.enter_context(claimed(run))
        write_preset(resuming.resolved(preset), run.config)
    if session.steps_done == session.settings.steps:
        note(f"{run.path} has taken all its steps. Raise steps to train on.")
        return run
    weights = sum(weight.numel() for weight in session.model.trained_weights().values())
    where = f"{session.ranks.world} ranks" if session.ranks.world > 1 else session.ranks.device
    note(
        f"Training {weights:,} weights on {len(session.images.pixels):,} images with {preset.optimizer.optimizer}, "
        f"on {where}, in {run.path}."
    )
    return run


def _take_steps(session: Session, keeper: Checkpointer, best: KeepBest | None, *, resumed: bool) -> bool:
    """Whether the run has come to its end."""
    settings, ranks = session.settings, session.ranks
    saved_at = session.steps_done if resumed else None

    def save() -> None:
        nonlocal saved_at
        content = session.state_dict()
        ranks.on_leader(lambda: session.check_finite(content))
        ranks.on_leader(lambda: keeper.save(content))
        saved_at = session.steps_done
        if best:
            best.back_up(keeper.run.path)

    def is_over() -> bool:
        return session.steps_done == settings.steps or bool(best and best.is_out_of_patience)

    bar = tqdm(total=settings.steps, initial=session.steps_done, unit="step", disable=not ranks.leads)
    try:
        with stop_requests() as stop, bar:
            bar.clear()  # the first step says which back end it takes
            while not (is_over() or ranks.mean(stop.is_set())):
                bar.set_postfix(loss=f"{session.step():.4f}", refresh=False)
                bar.update()
                if best:
                    best.step(session.losses[-1])
                is_due = settings.save_every and session.steps_done % settings.save_every == 0
                if is_due and not is_over():
                    bar.clear()  # a save may have something to say
                    if _is_worth_keeping(session):
                        save()
            bar.close()
            if best and is_over():
                best.finish()
            if session.steps_done != saved_at or session.steps_done == settings.steps:
                session.check_weights()
                save()
    except (DivergedError, NonFiniteGradientError, OSError) as error:
        kept = "no checkpoint" if saved_at is None else f"its checkpoint of step {saved_at}"
        if best and best.scores.best:
            kept += f", and its best weights, of step {best.scores.best.step}"
        if isinstance(error, OSError):
            raise ConfigError(f"Saving failed. {one_line(error)} {keeper.run.path} has {kept}.") from None
        raise type(error)(f"{error} {keeper.run.path} has {kept}. Try a lower learning_rate.") from None
    return is_over()


def _is_worth_keeping(session: Session) -> bool:
    try:
        session.check_weights()
    except DivergedError:
        note(f"The loss is far above an untrained model's, so step {session.steps_done} is not saved.")
        return False
    return True


def _write_results(session: Session, keeper: Checkpointer, *, is_finished: bool) -> None:
    """A run that had already finished keeps its model, and its samples unless others are asked for."""
    settings, run = session.settings, keeper.run
    model = session.whole_model() if is_finished else session.model
    if not (model and session.ranks.leads):  # no rank waits for the leader after this
        return
    folder, plot = run.path / ("lora" if settings.lora_rank else "model"), run.path / "loss.png"
    if is_finished and not folder.exists():
        model.save(folder)
    if session.losses:
        pictures.save_loss_plot(session.losses, session.preset.optimizer.optimizer, plot)
    if not is_finished:
        return
    recorded = read_preset(run.config).train_settings
    is_asked = (recorded.samples, recorded.sample_steps) != (settings.samples, settings.sample_steps)
    count = (16 if settings.model else 50) if settings.samples is None else settings.samples
    if count and (is_asked or not run.samples.exists()):
        note(f"Drawing {count} samples.")
        samples = model.sample(count, settings.sample_steps, generator_for(settings.seed, "samples", 0))
        pictures.save_sample_grid(samples, model.classes or None, run.samples)
    if is_asked:
        write_preset(resuming.resolved(session.preset), run.config)


def _warn_of_idle_settings(preset: Preset) -> None:
    values, defaults = asdict(preset.train_settings), asdict(TrainSettings())
    for name in ("schedule", "warmup_steps"):
        if preset.optimizer.settings()["no_schedule"] and values[name] not in (defaults[name], "constant", 0):
            warn(f"{name} has no effect while no_schedule is on.")
    for name, option in TRAIN_OPTIONS.items():
        if values[name] != defaults[name] and not option.is_active(values):
            warn(f"{name} has no effect without {option.needs}.")
