"""`stepforge compare` and `stepforge sweep`."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stepforge.cli.arguments import DEFAULT_PRESET, add_config_arguments, split_config_arguments
from stepforge.cli.configs import combinations, key_of, read_config, read_configs, values_of
from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.options.training import TrainSettings
from stepforge.presets import Preset

if TYPE_CHECKING:
    from stepforge.lab.studies.study import Study

# Each flag's type, least value, default and help.
_FLAGS: dict[str, tuple[type, float, Any, str]] = {
    "seeds": (int, 1, 1, "how many seeds each one runs on"),
    "checks": (int, 1, 8, "how often in a run the held-out loss is taken"),
    "draws": (int, 1, 512, "how many noisy images make one held-out loss"),
    "factor": (float, 1.2, 3, "the ratio of neighbouring rates in a search"),
    "most_rates": (int, 1, 12, "the most rates that a search tries for one config"),
}


def add_commands(commands: Any) -> None:
    compare = commands.add_parser(
        "compare",
        help="train several presets on the same data and noise",
        description="Examples: stepforge compare lora-adamw lr=1e-4,1e-3 weight_decay=0,0.1 steps=300, or "
        "stepforge compare lora-adamw lora-muon --best-rate. To continue one: stepforge compare resume=latest",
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
        help="find a preset's best learning rate",
        description="It starts from the config's rate, or from a list such as lr=1e-4,1e-3, and goes further until "
        "the best has a worse rate on either side. To continue one: stepforge sweep resume=latest",
    )
    add_config_arguments(sweep, f"a preset's name, a file, or an optimizer's name (default: {DEFAULT_PRESET})")
    sweep.set_defaults(run=_sweep, best_rate=False)
    for parser in (compare, sweep):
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
    presets, varied = read_configs(arguments.words)
    if len(presets) < 2:
        raise ConfigError("At least two different configs are needed, or a list of values such as lr=1e-4,1e-3.")
    return _start(presets, arguments, varied=varied)


def _sweep(arguments: argparse.Namespace) -> int:
    source, overrides = split_config_arguments(arguments)
    if any(word.startswith("resume=") for word in overrides):
        return _resume([source, *overrides] if source else overrides, arguments)
    name = source or DEFAULT_PRESET
    presets = [read_config(name, chosen) for chosen in combinations(overrides)]

    from stepforge.lab.studies.rate_search import rate_key

    key = rate_key(presets[0].optimizer)
    if others := [word for word in overrides if len(values_of(word)) > 1 and key_of(word) != key]:
        raise ConfigError(f"This sweep varies {key} alone. For {others[0]}, use stepforge compare --best-rate.")
    rates = [preset.optimizer.settings()[rate_key(preset.optimizer)] for preset in presets]
    return _start({name: presets[0]}, arguments, first_rates=rates)


def _start(
    presets: dict[str, Preset],
    arguments: argparse.Namespace,
    *,
    varied: set[str] | None = None,
    first_rates: Sequence[float] = (),
) -> int:
    from stepforge.lab.studies.held_out import Measure
    from stepforge.lab.studies.plan import Plan, Search, check_comparable
    from stepforge.lab.studies.rate_search import rate_key
    from stepforge.lab.studies.study import Study
    from stepforge.lab.train.runs import claimed

    given = _given_flags(arguments)
    flags = {name: default for name, (_, _, default, _) in _FLAGS.items()} | given
    search = None
    if first_rates or arguments.best_rate:
        search = Search(flags["factor"], flags["most_rates"], bool(first_rates), first_rates)
        if listed := {rate_key(preset.optimizer) for preset in presets.values()}.intersection(varied or ()):
            raise ConfigError(f"--best-rate searches {listed.pop()}, so give that one value to start from.")
    elif idle := given.keys() & {"factor", "most_rates"}:
        raise ConfigError(f"{_flag(min(idle))} goes with --best-rate.")
    check_comparable(presets, varied or ())
    # Without a backward pass, a larger batch takes no more memory.
    batch_size = 4 * min(preset.train_settings.batch_size for preset in presets.values())
    study = Study.start(Plan(presets, flags["seeds"], Measure(flags["checks"], flags["draws"], batch_size), search))
    with claimed(study.folder):
        return _run(study)


def _resume(words: Sequence[str], arguments: argparse.Namespace) -> int:
    from stepforge.lab.studies.plan import Plan
    from stepforge.lab.studies.study import Study
    from stepforge.lab.train.runs import claimed, find_study

    given = _given_flags(arguments)
    values = {key: value for key, _, value in (word.partition("=") for word in words)}
    refused = [key for key in values if key not in ("resume", "output_dir")]
    refused += [_flag(name) for name in given if name not in ("seeds", "most_rates")]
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
    with claimed(folder):
        return _run(Study.resume(replace(plan, seeds=given.get("seeds", plan.seeds)), folder))


def _run(study: "Study") -> int:
    from stepforge.lab.studies.summary import publish

    again = f'stepforge {"sweep" if study.plan.is_sweep else "compare"} "resume={study.folder.path}"'
    note(f"The results go to {study.folder.path}. After an interruption, continue with: {again}")
    try:
        trials = study.run()
    except KeyboardInterrupt:
        note(f"Stopped and saved. To continue: {again}")
        return 130
    publish(study, trials)
    return 2 if all(trial.diverged for trial in trials) else 0
