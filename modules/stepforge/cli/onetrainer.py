"""`stepforge onetrainer`."""

import argparse
from typing import Any

from stepforge.hosts.onetrainer import switch

_AFTER_DISABLING = """OneTrainer is as it was from its next start. What was made meanwhile:
- Models and LoRAs are unaffected.
- Configs open, without stepforge's extra settings. One that names an entry which stepforge added falls back to
  ADAMW with only a line in the console, so choose another optimizer in it.
- Backups hold stepforge's optimizer state, which adv_optm cannot be relied on to read. Enable stepforge again to
  resume one, or delete its optimizer/optimizer.pt to go on with fresh state."""


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("onetrainer", help="attach stepforge to the OneTrainer in this Python environment")
    parser.add_argument("action", choices=("enable", "disable", "status"))
    parser.set_defaults(run=_onetrainer)


def _onetrainer(arguments: argparse.Namespace) -> None:
    if arguments.action == "enable":
        print(f"Enabled, through {switch.enable()}. Start OneTrainer as usual, from this environment.")
    elif arguments.action == "disable":
        print(f"Disabled. {_AFTER_DISABLING}" if switch.disable() else "It was not enabled.")
    else:
        print(f"Enabled, through {switch.hook_file()}." if switch.is_enabled() else "Disabled.")
