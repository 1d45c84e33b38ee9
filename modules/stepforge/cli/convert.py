"""`stepforge convert`."""

from pathlib import Path
from typing import Any

from stepforge.errors import ConfigError, nearest
from stepforge.interop.stock_classes import STOCK_CLASSES
from stepforge.plugins.leaving.places import locate
from stepforge.trainer_files.onetrainer.keys import OWNERS
from stepforge.utils.files import user_path

_TRAIN_FIRST = (
    "Its model holds the schedule-free average, so optimizer.train() must be called after the load. kohya's scripts "
    "and the Trainer do that."
)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("convert", help="copy a saved state, so that the trainer goes on without stepforge")
    parser.add_argument("path", type=user_path, metavar="PATH", help="a trainer's saved state, or an optimizer's file")
    parser.add_argument("--output", type=user_path, metavar="PATH", help="the copy (default: beside the original)")
    parser.add_argument(
        "--for",
        dest="chosen",
        metavar="CLASS",
        help="the class to write for, such as bitsandbytes.optim.AdamW (default: the one that was taken over)",
    )
    parser.set_defaults(run=lambda arguments: run_convert(arguments.path, arguments.output, arguments.chosen))


def run_convert(path: Path, output: Path | None, chosen: str | None = None) -> int:
    if chosen is not None and chosen not in STOCK_CLASSES:
        raise ConfigError(f"convert does not write for {chosen!r}. {nearest(chosen, STOCK_CLASSES)}")
    saved = locate(path, has_output=output is not None)

    from stepforge.plugins.leaving.conversion import convert_state
    from stepforge.plugins.leaving.copying import write_copy
    from stepforge.plugins.onetrainer.convert import convert_backup

    output, lost, is_assumed = (output or saved.copy).absolute(), list[str](), dict[str, bool]()
    advice = set[str]()

    def convert(state: dict[str, Any]) -> None:
        if OWNERS in state:
            if chosen:
                raise ConfigError("A backup of OneTrainer's names its own optimizer. Leave --for out.")
            lost.extend(convert_backup(state, saved.root))
        else:
            done = convert_state(state, chosen, saved.preferred)
            is_assumed[done.path] = done.is_assumed
            lost.extend(done.lost)
            if not all(group.get("train_mode", True) for group in state["param_groups"]):
                advice.add(_TRAIN_FIRST)

    write_copy(saved, output, convert)
    print(f"Wrote {output}. The original is unchanged.")
    for name, assumed in is_assumed.items():
        print(f"It is for {name}.{' If the trainer builds another class, name that with --for.' * assumed}")
    everything = "All of the optimizer's state is carried over."
    print("\n- ".join(["Not carried over:", *dict.fromkeys(lost)]) if lost else everything)
    print(saved.advice.replace("{copy}", str(output)), *advice, sep="\n")
    return 0
