"""`stepforge compare` and `stepforge sweep`."""

import argparse
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stepforge.cli.arguments import DEFAULT_PRESET, add_config_arguments, split_config_arguments
from stepforge.cli.configs import combinations, is_config, key_of, read_config, read_configs, source_of, values_of
from stepforge.cli.describe import read_named
from stepforge.errors import ConfigError
from stepforge.notices import note, silenced
from stepforge.options.training import TrainSettings
from stepforge.presets import Preset
from stepforge.trainer_files import hook_file
from stepforge.utils.files import user_path

if TYPE_CHECKING:
    from stepforge.lab.studies.plan import OwnTrainer, Plan
    from stepforge.lab.studies.study import Study

_CHECKS_IN_TRAINER = 16  # more, since a run is ranked by its lowest
# Each flag's type, least value, default and help.
_FLAGS: dict[str, tuple[type, float, Any, str]] = {
    "seeds": (int, 1, 1, "how many seeds each one runs on"),
    "checks": (
        int,
        1,
        8,
        f"how often in a run the held-out loss is taken, which is {_CHECKS_IN_TRAINER} with --trainer",
    ),
    "draws": (int, 1, 512, "how many noisy images make one held-out loss"),
    "factor": (float, 1.2, 3, "the ratio of neighbouring rates in a search"),
    "most_rates": (int, 1, 12, "the most rates that a search tries for one config"),
    "hang_minutes": (float, 0.01, 30, "with --trainer, how long a run may show no progress before it is ended"),
}


def add_commands(commands: Any) -> None:
    compare = commands.add_parser(
        "compare",
        help="train several presets on the same data and noise",
        description="Examples: stepforge compare lora-adamw lr=1e-4,1e-3 weight_decay=0,0.1 steps=300, or "
        "stepforge compare lora-adamw lora-muon --best-rate, or in your own trainer: "
        "stepforge compare my_lora.toml lora-prodigy --trainer sd-scripts. "
        "To continue one: stepforge compare resume=latest",
    )
    compare.add_argument(
        "words",
        nargs="+",
        metavar="CONFIG|key=value",
        help="presets, files or optimizers, each with any +key=value of its own, and overrides for all",
    )
    compare.add_argument("--best-rate", action="store_true", help="first find each one's best rate, on the first seed")
    compare.set_defaults(run=_compare)
    sweep = commands.add_parser(
        "sweep",
        help="find the best learning rate, in your own trainer or the built-in one",
        description="It starts from the config's rate, or from a list such as lr=1e-4,1e-3, and goes further until "
        "the best has a worse rate on either side. Without --trainer, it runs stepforge's small built-in trainer. "
        "Example: stepforge sweep my_lora.json --trainer OneTrainer. To continue one: stepforge sweep resume=latest",
    )
    add_config_arguments(sweep, f"a preset's name, a file, or an optimizer's name (default: {DEFAULT_PRESET})")
    sweep.set_defaults(run=_sweep, best_rate=False)
    for parser in (compare, sweep):
        parser.add_argument(
            "--trainer", type=user_path, metavar="FOLDER", help="run copies of the first CONFIG in this trainer"
        )
        parser.add_argument(
            "--python", type=user_path, metavar="FILE", help="the trainer's (default: that in its folder, or this one)"
        )
        for name, (kind, _, default, help) in _FLAGS.items():
            parser.add_argument(_flag(name), type=kind, metavar="N", help=f"{help} (default: {default})")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in _FLAGS if (value := getattr(arguments, name)) is not None}
    for name, value in given.items():
        if not _FLAGS[name][1] <= value < float("inf"):
            raise ConfigError(f"{_flag(name)} must be at least {_FLAGS[name][1]}, not {value}.")
    return given


def _compare(arguments: argparse.Namespace) -> int:
    if any(word.startswith("resume=") for word in arguments.words):
        return _resume(arguments.words, arguments)
    words = arguments.words
    trainer = _own_trainer(next((word for word in words if is_config(word)), None), arguments)
    with _as_read_by(trainer):
        presets, varied = read_configs(words, takes_jobs=trainer is not None)
    if len(presets) < 2:
        raise ConfigError("At least two different configs are needed, or a list of values such as lr=1e-4,1e-3.")
    return _start(presets, arguments, trainer, varied=varied)


def _sweep(arguments: argparse.Namespace) -> int:
    source, overrides = split_config_arguments(arguments)
    if any(word.startswith("resume=") for word in overrides):
        return _resume([source, *overrides] if source else overrides, arguments)
    name, trainer = source or DEFAULT_PRESET, _own_trainer(source, arguments)
    with _as_read_by(trainer):
        presets = [(read_named if trainer else read_config)(name, [*chosen]) for chosen in combinations(overrides)]

    from stepforge.lab.studies.rate_search import rate_key

    key = rate_key(presets[0].optimizer)
    if others := [word for word in overrides if len(values_of(word)) > 1 and key_of(word) != key]:
        raise ConfigError(f"This sweep varies {key} alone. For {others[0]}, use stepforge compare --best-rate.")
    rates = [preset.optimizer.settings()[rate_key(preset.optimizer)] for preset in presets]
    if trainer:  # at its own rate, to which its other rates are in proportion
        with _as_read_by(trainer):
            presets = [read_named(name, [word for word in overrides if key_of(word) != key])]
    return _start({name: presets[0]}, arguments, trainer, first_rates=rates)


def _own_trainer(config: str | None, arguments: argparse.Namespace) -> "OwnTrainer | None":
    given = _given_flags(arguments)
    if arguments.trainer is None:
        if arguments.python or "hang_minutes" in given:
            raise ConfigError(f"{'--python' if arguments.python else '--hang-minutes'} goes with --trainer.")
        return None
    if "draws" in given:
        raise ConfigError("--draws is the built-in trainer's. With --trainer, every held-out image is scored.")
    if given.get("checks", 2) < 2:
        raise ConfigError("With --trainer, --checks must be at least 2.")
    if config is None or not user_path(config := source_of(config)).is_file():
        raise ConfigError(
            f"--trainer needs the file of that trainer's config first{f', not {config!r}' * bool(config)}."
        )

    from stepforge.lab.studies.preparing import located

    minutes = given.get("hang_minutes", _FLAGS["hang_minutes"][2])
    return located(user_path(config), arguments.trainer, arguments.python, minutes)


@contextmanager
def _as_read_by(trainer: "OwnTrainer | None") -> Iterator[None]:
    """What a config means depends on what is attached where it runs. Its warnings are given once, later."""
    if trainer is None:
        yield
    else:
        with hook_file.assuming(trainer.attached), silenced():
            yield


def _start(
    presets: dict[str, Preset],
    arguments: argparse.Namespace,
    trainer: "OwnTrainer | None",
    *,
    varied: Collection[str] = (),
    first_rates: Sequence[float] = (),
) -> int:
    from stepforge.lab.runs import claimed
    from stepforge.lab.studies.plan import Plan, Search
    from stepforge.lab.studies.rate_search import rate_key
    from stepforge.lab.studies.trial import Measure

    given = _given_flags(arguments)
    flags = {name: default for name, (_, _, default, _) in _FLAGS.items()} | given
    search = None
    if first_rates or arguments.best_rate:
        search = Search(flags["factor"], flags["most_rates"], bool(first_rates), first_rates)
        if listed := {rate_key(preset.optimizer) for preset in presets.values()}.intersection(varied):
            raise ConfigError(f"--best-rate searches {listed.pop()}, so give that one value to start from.")
    elif idle := given.keys() & {"factor", "most_rates"}:
        raise ConfigError(f"{_flag(min(idle))} goes with --best-rate.")
    if "seed" in varied:
        raise ConfigError("seed takes no list, because the losses would not compare. Use --seeds.")
    measure = Measure(given.get("checks", _CHECKS_IN_TRAINER) if trainer else flags["checks"], flags["draws"])
    plan = Plan(presets, flags["seeds"], measure, search, trainer=trainer)
    study = _kind_of(plan).begin(plan, varied)
    with claimed(study.folder):
        return _run(study)


def _kind_of(plan: "Plan") -> "type[Study]":
    """Only the built-in trainer needs diffusers."""
    if plan.trainer:
        from stepforge.lab.studies.own_trainer import OwnTrainerStudy

        return OwnTrainerStudy
    from stepforge.lab.studies.built_in import BuiltInStudy

    return BuiltInStudy


def _resume(words: Sequence[str], arguments: argparse.Namespace) -> int:
    from stepforge.lab.runs import claimed, find_study
    from stepforge.lab.studies.plan import Plan

    given = _given_flags(arguments)
    values = {key: value for key, _, value in (word.partition("=") for word in words)}
    refused = [key for key in values if key not in ("resume", "output_dir")]
    refused += [_flag(name) for name in given if name not in ("seeds", "most_rates", "hang_minutes")]
    refused += [_flag(name) for name in ("trainer", "python") if getattr(arguments, name)]
    if refused:
        raise ConfigError(f"A resumed run keeps its own settings, so leave out {refused[0]}.")
    folder = find_study(values["resume"], values.get("output_dir", TrainSettings().output_dir))
    plan = Plan.load(folder.plan)
    for name, earlier in (("seeds", plan.seeds), ("most_rates", plan.search.most_rates if plan.search else 0)):
        if given.get(name, earlier) < earlier:
            raise ConfigError(f"{_flag(name)} was {earlier}, and can only be raised.")
    if plan.search:
        plan = replace(plan, search=replace(plan.search, most_rates=given.get("most_rates", plan.search.most_rates)))
    elif arguments.best_rate or "most_rates" in given:
        raise ConfigError(f"{folder.path} searches no rates. Start a new comparison with --best-rate.")
    if "hang_minutes" in given:
        if not plan.trainer:
            raise ConfigError("--hang-minutes goes with --trainer.")
        plan = replace(plan, trainer=replace(plan.trainer, hang_minutes=given["hang_minutes"]))
    with claimed(folder):
        return _run(_kind_of(plan).resume(replace(plan, seeds=given.get("seeds", plan.seeds)), folder))


def _run(study: "Study") -> int:
    from stepforge.lab.studies.summary import publish

    again = f'stepforge {"sweep" if study.plan.is_sweep else "compare"} "resume={study.folder.path}"'
    note(f"The results go to {study.folder.path}. After an interruption, continue with: {again}")
    try:
        trials = study.run()
    except KeyboardInterrupt:
        note(f"Stopped{', and the finished runs are' if study.plan.trainer else ' and'} saved. To continue: {again}")
        return 130
    publish(study, trials)
    return 2 if all(trial.diverged for trial in trials) else int(any(trial.has_failed for trial in study.trials))
