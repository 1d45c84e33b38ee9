"""Turns a config, a trainer's folder and some optimizers into a plan, or refuses them before anything has run."""

from dataclasses import replace
from pathlib import Path

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError, naming
from stepforge.jobs.reader import Edit, Fatal
from stepforge.lab.studies import process
from stepforge.lab.studies.copies import file_of, inside, launcher_of, with_settings
from stepforge.lab.studies.launchers import LAUNCHERS
from stepforge.lab.studies.plan import OwnTrainer, Plan
from stepforge.lab.studies.rate_search import rate_key, rate_settings
from stepforge.notices import note, silenced, warn
from stepforge.preflight.draft import Draft
from stepforge.presets import Preset
from stepforge.presets.export import with_optimizer
from stepforge.trainer_files import hook_file
from stepforge.trainer_files.common.trainer_file import RATE
from stepforge.trainer_files.documents import Document, read_document
from stepforge.trainer_files.trainers import TRAINERS
from stepforge.utils.commands import command_line, own_command

_FOR_THE_STUDY = ("seed", "output_dir")


def located(config: Path, folder: Path, python: Path | None, hang_minutes: float) -> OwnTrainer:
    """`attached` is what the trainer's environment has, before the study attaches to it."""
    with naming(config):
        document = replace(read_document(config), path=config.absolute())
        with silenced():
            trainer = TRAINERS[file_of(document).trainer_name]
        if trainer.name not in LAUNCHERS:
            raise ConfigError(f"{trainer.title} has no held-out loss, so its runs cannot be ranked.")
    root = trainer.find(folder)
    assert root
    python, attached = process.find_python(trainer, root, python)
    with naming(config), silenced(), hook_file.assuming(attached):
        start = launcher_of(document, root, python).start_folder
    note(f"{trainer.title} runs with {python}, in {start}.")
    return OwnTrainer(str(document.path), str(root), str(python), str(start), attached, hang_minutes)


def prepared(plan: Plan) -> tuple[Plan, dict[str, Document]]:
    """The plan with its seed and first rates filled in, and each preset's copy of the config."""
    trainer, presets, copies = plan.trainer, {}, {}
    assert trainer
    with naming(trainer.config), inside(trainer.start_folder), hook_file.assuming(trainer.attached):
        document = read_document(Path(trainer.config))
        launcher = launcher_of(document, Path(trainer.root), Path(trainer.python))
        notes, seed, own = launcher.check(), launcher.seed, launcher.reader.reading.config
    attached = {launcher.reader.file.trainer_name: False, **trainer.attached}
    for name, preset in plan.presets.items():
        _check_overrides(name, preset)
        with naming(name), inside(trainer.start_folder):
            with hook_file.assuming(trainer.attached), silenced() as held:
                copy, warnings = with_optimizer(preset.optimizer, file_of(document), document.edited, keeps_ratios=True)
            # The runs are attached for their own length.
            notes += [each for each in (*held, *warnings) if launcher.reader.file.attach_command not in each]
            with hook_file.assuming(attached):
                draft = _cured(_scored(copy, plan, is_attached=attached == trainer.attached))
            copies[name] = copy.edited(draft.document.data, for_others=True)
            config, runs = preset.optimizer, draft.reading.config
            if plan.search:
                rates = rate_settings(runs, runs.settings()[rate_key(runs)])
                config = OptimizerConfig.from_settings(config.optimizer, config.named_settings() | rates)
                with silenced(), hook_file.assuming(attached):  # a file that takes no other rate is refused now
                    with_settings(copies[name], {key: 1.01 * rate for key, rate in rates.items()})
        given = {key: preset.training[key] for key in _FOR_THE_STUDY if key in preset.overridden}
        presets[name] = Preset(config, {"seed": 1 if seed is None else seed, **given})
    for sentence in dict.fromkeys(notes):
        note(sentence)
    unchanged = next(
        (name for name, preset in plan.presets.items() if preset.optimizer.to_dict() == own.to_dict()), None
    )
    return replace(plan, presets=presets, trainer=replace(trainer, attached=attached, unchanged=unchanged)), copies


def _check_overrides(name: str, preset: Preset) -> None:
    if refused := sorted(preset.overridden & preset.training.keys() - {*_FOR_THE_STUDY}):
        raise ConfigError(f"{refused[0]} is the built-in trainer's. With --trainer, change the config itself.")
    if fixed := sorted(preset.overridden & {"keep_best", "keep_best_every"}):
        raise ConfigError(f"Leave out {fixed[0]}. Every run keeps its best, and --checks says how often it is scored.")
    if preset.training.keys() - preset.overridden:
        warn(f"Of {name}, only the optimizer is taken. All else comes from the trainer's config.")


def _scored(document: Document, plan: Plan, *, is_attached: bool) -> Draft:
    """The copy with keep_best on. The hook that this needs must not change which optimizer is built."""
    draft = Draft(document)
    file, entry, own = draft.reader.file, draft.reading.config.entry, draft.reading.settings
    if not is_attached and (edit := LAUNCHERS[file.trainer_name].own_optimizer) and file.runs_on_core(entry):
        kept = draft.edited(edit)
        if kept is None or kept.reader.file.runs_on_core(entry):
            assert plan.trainer
            command = command_line(plan.trainer.python, "-m", "stepforge", "attach", file.trainer_name)
            raise ConfigError(f"{file.title} has {entry.name} only after `{command}`.")
        document = document.edited(kept.document.data, for_others=True)
    checks = plan.measure.checks
    settings = {
        "keep_best": True,
        "keep_best_every": 1 / checks,
        "patience": own["patience"] or max(checks // 3, 3),
    }
    with silenced():
        return Draft(with_settings(document, settings))


def _cured(draft: Draft) -> Draft:
    """The draft without what would stop a run. Other hazards stay, since the user's own run has them too."""
    for kind, hazard in draft.hazards.items():
        message = hazard.problem.message
        if not isinstance(hazard, Fatal):
            if hazard.problem.setting != RATE:
                warn(f"{message} The runs keep this, and `{own_command('check', draft.document.path)}` has the cure.")
        elif kind in draft.hazards:
            after, edit = draft.cured(kind) or (None, Edit())
            if after is None or not after.reading.settings["keep_best"]:
                needed = " A sweep needs keep_best, which ranks its runs." * ("keep_best" in str(hazard.problem))
                raise ConfigError(f"{hazard.problem}{needed}")
            note(f"{message} The copies therefore have: {draft.keys_of(after)}\n{edit.price}".strip())
            draft = after
    return draft
