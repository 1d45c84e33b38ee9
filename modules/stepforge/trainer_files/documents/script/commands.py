"""The training commands among a script's statements."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from stepforge.errors import ConfigError
from stepforge.trainer_files.documents.script.variables import PRINTS, Unknown, Value, Variables
from stepforge.trainer_files.documents.script.words import Piece, Shell, Statement, Word

_ALL_ARGUMENTS = re.compile(r"\$[@*]|%\*|\[[@*]\]|^@")
_TRAINING_SCRIPT = re.compile(r"(?:train|fine_tune)[^/\\]{0,80}\.py$")
_SETTING_FLAG = re.compile(r"--(?:optimizer_type|optimizer_args|learning_rate|unet_lr)\b")
_LAUNCH = re.compile(r"(accelerate\.commands\.)?launch")
_FLAG = re.compile(r"--[A-Za-z]")
_USE = re.compile(r"[$%!@]\{?[#!]?((?:env:)?\w+)", re.IGNORECASE)
_OTHER_SCRIPT = re.compile(r"(?<!activate)(?<!conda)\.(sh|bat|cmd|ps1)$", re.IGNORECASE)  # it may inherit variables
_BROKEN_LINE = re.compile(r"[\\^`][ \t]+\r?\n")
_WRITERS = ("tee", "sed", "cp", "mv", "copy", "move", "perl", "set-content", "add-content", "out-file", "copy-item")
# Common flags that take no value, so that a variable after one holds further flags.
_SWITCH = re.compile(
    r"--(xformers|sdpa|\w*_attn|gradient_checkpointing|(cache|fp8|full)_\w+|\w+_only|enable_bucket|\w+_pass)"
)
_MOVES = ("cd", "pushd", "set-location")


@dataclass
class Flag:
    first: Value
    values: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.first.text.partition("=")[0]

    @property
    def texts(self) -> list[str]:
        _, equals, joined = self.first.text.partition("=")
        if isinstance(self.first.text, Unknown):
            joined = Unknown.of(joined, self.first.text.variable)
        return [joined] * bool(equals) + [value.text for value in self.values]

    @property
    def parts(self) -> list[Value]:
        return [self.first, *self.values]


@dataclass
class Command:
    """`program` is the Python script that it runs. `variables` are unknown, and stand where they may hold flags."""

    statement: Statement
    program: str
    flags: list[Flag]
    variables: list[str]
    own_arrays: Collection[str] = ()  # those of sh that only this command is given

    @property
    def data(self) -> dict[str, list[str]]:
        return {flag.name: flag.texts for flag in self.flags}


class Script:
    def __init__(self, text: str, shell: Shell) -> None:
        self.text, self.variables = text, Variables(text, shell)
        self._lines = [(each, values) for each, values in self.variables.lines if values and each.program not in PRINTS]
        self._holding_flags = set(
            re.findall(r"""\b(\w+) ?\+?=[ "'(@]{0,4}(?:[$%][\w{}%]{1,40} |\$\{\w+:-["']?)?--""", text)
        )
        self._array_uses = Counter(name for _, values in self._lines for name in {each.array for each in values})
        self.commands = self._find_commands()

    def folders_entered(self) -> list[str]:
        """Before the first command. One that is unknown is left out, since that is most often the script's own."""
        moves = (values[-1].text for statement, values in self._earlier() if values[1:] and statement.program in _MOVES)
        return [folder for folder in moves if not isinstance(folder, Unknown)]

    def stray_flags(self) -> list[str]:
        """Those that begin a statement of their own, as after a line that lacks its continuation mark."""
        return [values[0].text for _, values in self._lines if _FLAG.match(values[0].text)]

    def may_hide_settings(self) -> bool:
        """Whether an optimizer or a rate stands before the first command, and not in a variable that it is given."""
        parts = [part for flag in self.commands[0].flags for part in flag.parts]
        used = {name for part in parts for name in part.variables}
        given = [each.statement for name, each in self.variables.literals.items() if name in used]
        others = (statement for statement, _ in self._earlier() if statement not in given)
        return any(_SETTING_FLAG.search(self.text, *statement.span) for statement in others)

    def serves_only_flags(self, variable: str) -> bool:
        """Whether nothing follows it but the first command's flags and what is printed, by way of any variables."""
        variables, reached = self.variables, {variable}
        in_flags = {id(part) for flag in self.commands[0].flags for part in flag.parts}
        if variables.includes_others or any(_OTHER_SCRIPT.search(v.text) for _, values in self._lines for v in values):
            return False
        for statement, values in variables.lines:
            is_printed = statement.program in PRINTS and not statement.output and "-v" not in [v.text for v in values]
            words = [word for word in (*statement.words, statement.output, statement.document) if word]
            if is_printed or reached.isdisjoint(self._uses(self.text[word.start : word.end] for word in words)):
                continue
            if own := {name for name, each in variables.literals.items() if each.statement is statement}:
                reached |= own
                continue
            elsewhere = [value.text for value in values if id(value) not in in_flags and value.variables & reached]
            unknown = [value.text for value in values if isinstance(value.text, Unknown)]
            others = [self.text[word.start : word.end] for word in (statement.output, statement.document) if word]
            if statement is not self.commands[0].statement or elsewhere or reached & self._uses(unknown + others):
                return False
        return True

    def _uses(self, texts: Iterable[str]) -> set[str]:
        return {self.variables.key(name) for text in texts for name in _USE.findall(text)}

    def written(self, name: str) -> str | None:
        """The text that the script puts into that file before its first command. None if it leaves the file alone."""
        outputs, command, name = self.variables.outputs, self.commands[0].statement, _last_part(name)
        writers = [
            statement
            for statement, values in self.variables.lines
            if statement.span < command.span
            if name == _last_part(outputs.get(statement, ""))
            or (statement.program in _WRITERS and name in (_last_part(value.text) for value in values))
        ]
        if not writers:
            return None
        first, *more = writers
        is_whole = first.program == "cat" and not first.words[1:] and not first.appends
        if more or not (is_whole and first in self.variables.documents and first.is_sure_for(command)):
            raise ConfigError(
                f"the script changes {name} before it trains, so only running it would show the settings."
            )
        return self.variables.documents[first]

    def has_broken_line(self) -> bool:
        """Whether a space follows a continuation mark in the first command. It is read as it was meant."""
        return bool(_BROKEN_LINE.search(self.text, *self.commands[0].statement.span))

    def _earlier(self) -> Iterator[tuple[Statement, list[Value]]]:
        return (line for line in self._lines if line[0].span < self.commands[0].statement.span)

    def _find_commands(self) -> list[Command]:
        """Those that run a training script. The ones that give it a trainer's flags or a config crowd out the rest."""
        found = []
        for statement, values in self._lines:
            # What stands before the script belongs to its launcher, which has a --config_file of its own.
            place = next((place for place, value in enumerate(values) if _TRAINING_SCRIPT.search(value.text)), None)
            if place is not None:
                found.append(self._command(statement, _last_part(values[place].text), values[place + 1 :]))
        found = [command for command in found if command.flags or command.variables]
        telling = [each for each in found if any(map(_SETTING_FLAG.match, each.data)) or "--config_file" in each.data]
        flagged = [
            (statement, values)
            for statement, values in self._lines
            if any(_SETTING_FLAG.match(value.text) for value in values) and statement.program != "set"
        ]
        # A launcher whose script is in a variable comes before a line that only gathers flags for it.
        launched = [line for line in self._lines if any(_LAUNCH.fullmatch(value.text) for value in line[1])]
        launched = launched if _SETTING_FLAG.search(self.text) else []
        unnamed = [line for line in flagged if line in launched] or launched or flagged
        return telling or found or [self._command(statement, "", values) for statement, values in unnamed]

    def _command(self, statement: Statement, program: str, values: Sequence[Value]) -> Command:
        flags = _flags_in(values)
        before = values[: next((place for place, value in enumerate(values) if _FLAG.match(value.text)), len(values))]
        variables = [value.text for value in before if _is_bare_variable(value)]
        for flag in flags:
            while flag.values and _is_bare_variable(last := flag.values[-1]):
                is_value = len(flag.values) == 1 and "=" not in flag.first.text and not _SWITCH.fullmatch(flag.name)
                holds_flags = _ALL_ARGUMENTS.search(last.text) or last.text.strip("${}%!") in self._holding_flags
                if is_value and "\n" not in self.text[flag.first.word.end : last.word.start] and not holds_flags:
                    break
                variables.append(flag.values.pop().text)
        own = {value.array for value in values if self._array_uses[value.array] == 1 and self.variables.shell == "sh"}
        return Command(statement, program, flags, variables, own)


@lru_cache(maxsize=4)
def read(text: str, shell: Shell) -> Script:
    return Script(text, shell)


def bare_command(text: str) -> Command:
    """A text box of flags, as kohya's GUI takes it: without its double quotes, and split at every space."""
    words = [Word((Piece(found[0].replace('"', "")),), *found.span()) for found in re.finditer(r"\S+", text)]
    return Command(Statement(words), "", _flags_in([Value(word.text, word) for word in words if word.text]), [])


def _flags_in(values: Sequence[Value]) -> list[Flag]:
    flags: list[Flag] = []
    for value in values:
        if _FLAG.match(value.text):
            flags.append(Flag(value))
        elif flags:
            flags[-1].values.append(value)
    return flags


def _last_part(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


def _is_bare_variable(value: Value) -> bool:
    return isinstance(value.text, Unknown) and value.text == value.text.variable
