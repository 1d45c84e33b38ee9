"""`stepforge bench`."""

import argparse
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stepforge.errors import ConfigError, nearest
from stepforge.lab.bench import cases
from stepforge.lab.bench.targets import TARGETS
from stepforge.notices import note
from stepforge.trainer_files.documents.json_text import to_json
from stepforge.utils.commands import pip_command, without_paths
from stepforge.utils.files import write_text
from stepforge.utils.packages import require
from stepforge.utils.tables import cell, table

_DEFAULT_WORKLOADS = "sdxl-lora-r16,sd15-down-full"


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("bench", help="time the step beside adv_optm, torch and HeavyBall")
    lists = parser.add_argument_group("what to measure (comma-separated lists, or all)")
    lists.add_argument("--workloads", help=f"of {', '.join(cases.workloads())} (default: {_DEFAULT_WORKLOADS})")
    lists.add_argument("--cases", default="adamw", help=f"of {', '.join(cases.CASES)} (default: adamw)")
    lists.add_argument(
        "--contenders",
        default=",".join(name for name in cases.CONTENDERS if name != cases.OURS_INDUCTOR),  # it is slow to compile
        help=f"of {', '.join(cases.CONTENDERS)} (default: those installed, without {cases.OURS_INDUCTOR})",
    )
    lists.add_argument(
        "--studies",
        help="of fused-back-pass, scaling, sharding, lora-training, 8bit-accuracy, diagnostics, keep-best; "
        "alone, no workload runs",
    )
    lists.add_argument(
        "--targets",
        nargs="?",
        const="all",
        metavar="ROWS",
        help=f"the speed targets, met or missed: all, or some of {', '.join(TARGETS)}. Each row has its own workload, "
        "case and contenders; alone, no other workload runs",
    )
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1 and so on (default: a GPU if there is one)")
    parser.add_argument("--steps", type=int, default=9, help="timed steps for each contender (default: 9)")
    parser.add_argument(
        "--compile-times", action="store_true", help="also time cold and warm compiles, which takes minutes"
    )
    parser.add_argument("--no-memory", action="store_true", help="skip the extra step that measures memory")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the step times as a PNG")
    parser.set_defaults(run=_bench)


def _chosen(text: str | None, valid: Collection[str], what: str) -> list[str]:
    names = list(valid) if text == "all" else [name.strip() for name in (text or "").split(",") if name.strip()]
    for name in names:
        if name not in valid:
            raise ConfigError(f"There is no {what} {name!r}. {nearest(name, valid)}")
    return names


def _check_outputs(arguments: argparse.Namespace) -> None:
    if arguments.steps < 1:
        raise ConfigError(f"--steps must be at least 1, not {arguments.steps}.")
    for path in filter(None, (arguments.json, arguments.chart)):
        if path.is_dir() or not path.parent.is_dir():
            raise ConfigError(f"{path} cannot be written: it must be a file in a folder that exists.")
    if arguments.chart:
        require("--chart", {"matplotlib": "matplotlib"})


def _bench(arguments: argparse.Namespace) -> None:
    shape_sets = cases.workloads()
    usual = "" if arguments.studies or arguments.targets else _DEFAULT_WORKLOADS
    workloads = _chosen(arguments.workloads or usual, shape_sets, "workload")
    rows = _chosen(arguments.targets, TARGETS, "target")
    case_names = _chosen(arguments.cases, cases.CASES, "case")
    wanted = _chosen(arguments.contenders, cases.CONTENDERS, "contender")
    _check_outputs(arguments)

    from stepforge.lab.bench import cold, contenders, race, report, scoring
    from stepforge.lab.bench.studies import STUDIES
    from stepforge.utils.devices import choose_device

    study_names = _chosen(arguments.studies, STUDIES, "study")
    names = [name for name in wanted if contenders.is_installed_for(name)]
    missed = [
        name
        for name in wanted
        if name not in names and any(cases.enters(name, cases.CASES[case]) for case in case_names)
    ]
    if missed and (workloads or study_names):
        command = pip_command("adv_optm==2.2.3", "heavyball", "transformers", *cases.LIBRARIES)
        note(f"Left out, as not installed: {', '.join(missed)}. The peers come with: {command}")
    device = choose_device(arguments.device)
    machine = report.describe_machine(device)
    print(machine, flush=True)
    results: list[race.Result] = []
    studies: dict[str, Any] = {}
    scores: list[scoring.Score] = []

    def save() -> None:
        if arguments.json:
            content = {
                "machine": machine,
                "steps": arguments.steps,
                "results": list(map(asdict, results)),
                "studies": studies,
                "targets": [asdict(each) | {"why": each.why and without_paths(each.why)} for each in scores],
            }
            write_text(arguments.json, to_json(content))

    for workload in workloads:
        for case in case_names:
            if cases.CASES[case].takes_pairs and not cases.lora_pairs(shape_sets[workload]):
                note(f"{case} is left out on {workload}, which is not a LoRA.")
                continue
            latest = race.race(
                workload, shape_sets[workload], case, names, device, arguments.steps, memory=not arguments.no_memory
            )
            for result in latest:
                if arguments.compile_times and result.contender in cases.COMPILING and not result.failure:
                    cold.time_compiles(result, shape_sets[workload], device)
            results += latest
            print(f"\n{workload}, {case}\n\n{table(report.race_rows(latest, device))}", flush=True)
            save()
    scorer = scoring.Scorer(device, arguments.steps)
    for place, row in enumerate(rows, 1):
        scores.append(score := scorer.score(row))
        figure = "" if score.measured is None else f" with {cell(score.measured)}"
        note(f"Target {place} of {len(rows)}, {row}: {score.verdict}{figure}")
        save()
    if scores:
        print(f"\n{table(report.target_rows(scores))}", flush=True)
    for name in study_names:
        studies[name] = STUDIES[name](names, device, arguments.steps)
        print(f"\n{STUDIES[name].__doc__}\n\n{table(studies[name])}", flush=True)
        save()
    if arguments.chart and any(result.median_ms for result in results):
        report.save_chart(results, machine, arguments.chart)
