"""Changes a training command's flags, or the variables that give them their values."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.trainer_files.documents.changes import ABSENT, Change
from stepforge.trainer_files.documents.script.commands import Command, Flag, Script, bare_command, read
from stepforge.trainer_files.documents.script.words import Shell, Word

# Inside double quotes, sh, cmd and PowerShell agree on all other letters. cmd does not read a file as UTF-8.
UNSAFE = r"""[^ -~]|[$`"%!^]"""
_PLAIN = re.compile(r"[\w.+-]+", re.ASCII)
_READS_AGAIN = ("eval", "ssh", "iex", "invoke-expression", "start-process")


def quoted(value: str) -> str:
    """As one word that means the same to every shell."""
    if found := re.search(rf"{UNSAFE}|\\(?=\\|$)", value):
        raise ConfigError(f"a command line cannot hold the {found[0]!r} in {value!r}.")
    return value if _PLAIN.fullmatch(value) else f'"{value}"'


def edit(text: str, changes: Sequence[Change], shell: Shell) -> str:
    wanted = {change.path[0]: change.new for change in changes}
    for name, new in wanted.items():
        while (edited := next(_with_new_assignment(read(text, shell), name, wanted), None)) is not None:
            text = edited
        command = read(text, shell).commands[0]
        if command.data.get(name, ABSENT) != new:
            _tell_of_variables(command, name, new)
            text = _with_flag(text, command, name, new)
    return text


def edit_bare(text: str, changes: Sequence[Change]) -> str:
    for change in changes:
        text = _with_flag(text, bare_command(text), change.path[0], change.new)
    return text


def _with_new_assignment(script: Script, name: str, wanted: Mapping[str, Any]) -> Iterator[str]:
    """Each text in which a variable gives the flag one more of its new values, and nothing else changes."""
    flag = next((flag for flag in reversed(script.commands[0].flags) if flag.name == name), None)
    if flag is None or wanted[name] is ABSENT:
        return
    variables = sorted({variable for part in flag.parts for variable in part.variables})
    for variable in (variable for variable in variables if script.serves_only_flags(variable)):
        word = script.variables.literals[variable].value
        for old, new in _replacements(flag.texts, wanted[name]):
            pattern = re.compile(rf"(?<![\w.+-]){re.escape(old)}(?![\w.+-])")
            for found in pattern.finditer(script.text, word.start, word.end):
                text = script.text[: found.start()] + new + script.text[found.end() :]
                if _changes_only(script, read(text, script.variables.shell), name, wanted):
                    yield text


def _replacements(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The values that differ, without the key that stands before both. Only plain ones fit any quotes."""
    was, now = ({text.rpartition("=")[0]: text.rpartition("=")[2] for text in texts} for texts in (old, new))
    for key in was.keys() & now.keys():
        if was[key] and was[key] != now[key] and _PLAIN.fullmatch(now[key]):
            yield was[key], now[key]


def _changes_only(old: Script, new: Script, name: str, wanted: Mapping[str, Any]) -> bool:
    """Whether the flag has come closer, and no flag has got a value that it should not."""
    before, after = old.commands[0].data, new.commands[0].data if new.commands else {}
    if [(flag, len(texts)) for flag, texts in before.items()] != [(flag, len(texts)) for flag, texts in after.items()]:
        return False
    moved = [(flag, now) for flag in before for was, now in zip(before[flag], after[flag], strict=True) if was != now]
    is_wanted = all(isinstance(wanted.get(flag), list) and text in wanted[flag] for flag, text in moved)
    return is_wanted and name in dict(moved)


def _tell_of_variables(command: Command, name: str, new: Any) -> None:
    parts = [part for flag in command.flags if flag.name == name for part in flag.parts]
    gone = (part for part in parts if new is ABSENT or part.text not in new)
    if names := sorted({variable for part in gone for variable in part.variables}):
        note(f"{name} no longer follows the variable {names[0]}, which could not take the change by itself.")


def _with_flag(text: str, command: Command, name: str, new: Any) -> str:
    """A flag that shares a variable with others is given again at the end, where it wins."""
    if command.statement.words and command.statement.program in _READS_AGAIN:
        raise ConfigError("its command is read twice, which would take the quotes away.")
    flags = [flag for flag in command.flags if flag.name == name]
    if new is ABSENT:
        for flag in (flag for flag in reversed(flags) if _stands_alone(flag, command)):
            first = flag.first.word
            text = text[: first.start - len(_gap_before(text, first))] + text[flag.parts[-1].word.end :]
        return text
    if flags and _stands_alone(last := flags[-1], command):
        return text[: last.first.word.start] + _rewritten(text, last, new) + text[last.parts[-1].word.end :]
    own = [flag.first.word for flag in command.flags if not flag.first.array]
    gap = _gap_before(text, own[-1]) if own else ""
    end = command.statement.span[1] if command.statement.words else 0
    return text[:end] + (gap or " ") + " ".join([name, *map(quoted, new)]) + text[end:]


def _stands_alone(flag: Flag, command: Command) -> bool:
    others = {part.word.start for other in command.flags if other is not flag for part in other.parts}
    array, *more = {part.array for part in flag.parts}
    return not more and array in ("", *command.own_arrays) and others.isdisjoint(part.word.start for part in flag.parts)


def _rewritten(text: str, flag: Flag, values: Sequence[str]) -> str:
    starts = [part.word.start for part in flag.parts]
    whole = [value for value in flag.values if starts.count(value.word.start) == 1]
    spelled = {value.text: text[value.word.start : value.word.end] for value in whole}
    words = [spelled.get(value) or quoted(value) for value in values]
    is_joined = "=" in flag.first.text and len(values) == 1
    return f"{flag.name}={words[0]}" if is_joined else " ".join([flag.name, *words])


def _gap_before(text: str, word: Word) -> str:
    """The spaces and continuation marks that lead up to it."""
    backwards = re.findall(r"^(?:\n[ \t\r]*[\\^`]|[ \t])*", text[: word.start][::-1])[0]
    return str(backwards[::-1])
