"""The text that `help()` shows for a class: its own docstring, its file's, and its arguments from the declaration."""

import textwrap
from collections.abc import Iterator
from inspect import cleandoc
from typing import Any

from stepforge.options.arguments import FUNCTIONS, OPTION_NAMES, PAIRS
from stepforge.options.auxiliary import AUXILIARY
from stepforge.options.defaults import EXECUTION_DEFAULTS
from stepforge.registry.declaration import Declaration

_NOTATION = "In the equations, w is the weights, g their gradient and t the step, counted from 1."
_PARAMS = "params: The parameters to train, (name, parameter) pairs, or parameter groups."


def help_text(declaration: Declaration, of_class: str | None, of_file: str | None) -> str:
    """Join the class's docstring, its file's without the title line, and a line for each argument."""
    equations = cleandoc(of_file or "").partition("\n")[2].strip()
    rows = [_PARAMS, *(_row(declaration, *each) for each in {**declaration.defaults, **EXECUTION_DEFAULTS}.items())]
    arguments = [textwrap.fill(row, 112, initial_indent=" " * 4, subsequent_indent=" " * 8) for row in rows]
    paragraphs = [cleandoc(of_class or ""), equations, _NOTATION, "\n".join(["Arguments:", *arguments])]
    return "\n\n".join(filter(None, [*paragraphs, *_other_spellings(declaration)]))


def _row(declaration: Declaration, name: str, default: Any) -> str:
    lead = "For the auxiliary AdamW. " if name.startswith(AUXILIARY) else ""
    return f"{name}={getattr(default, '__name__', None) or repr(default)}: {lead}{_meaning(declaration, name)}"


def _meaning(declaration: Declaration, name: str) -> str:
    if name in FUNCTIONS:
        expected, purpose = FUNCTIONS[name]
        return f"{purpose} It must be {expected}."
    if name in PAIRS:
        first, second = (_meaning(declaration, each) for each in PAIRS[name])
        return f"A pair. First: {first} Second: {second}"
    option = declaration.redefined.get(OPTION_NAMES.get(name, name)) or declaration.option_for(name)
    assert option is not None
    meaning = option.help.replace("null", "None")
    return f"{meaning} It must be {option.expects}." if option.words else meaning


def _other_spellings(declaration: Declaration) -> Iterator[str]:
    if names := {**declaration.spellings.names, **declaration.spellings.argument_names}:
        yield f"It also takes {', '.join(f'{theirs} for {ours}' for theirs, ours in names.items())}."
