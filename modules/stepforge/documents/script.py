"""The training command in a shell, batch or PowerShell script. Its data is each flag's list of values."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from stepforge.documents.changes import ABSENT, Change
from stepforge.errors import ConfigError

VARIABLE = re.compile(r"\$\{[^{}]*\}|\$\([^()]*\)|\$(?:env:)?\w+|\$[@*(]|%\w+%|%[*\d]|%[%~]\w+|!\w+!|`[^`]+`|^@\w+$")
_ALL_ARGUMENTS = re.compile(r"\$[@*]|%\*|\[[@*]\]|^@")
_TRAINING_SCRIPT = re.compile(r"(?:train|fine_tune)[^/\\]{0,80}\.py$")
SETTING_FLAGS = "--(?:optimizer_type|optimizer_args|learning_rate|unet_lr)"
_TRAINING_FLAG = re.compile(rf"{SETTING_FLAGS}(?:=|$)")
_FLAG = re.compile(r"--[A-Za-z]")
_MOVES = ("cd", "pushd", "set-location")
_MAX_WORDS = 20_000
_PRINTS = ("echo", "@echo", "printf", "write-host", "write-output")

_END = r"(?P<end>\n|\d?[<>]|[;|&()])"
_BRACKETS = r"(?<=\S)\([^()\s]*\)"  # inside a word, where they start no subshell
_POSIX = re.compile(
    rf"""\\[ \t\r]*\n|\#[^\n]*|`\#[^`\n]*`|{_END}
    |(?P<word>(?:'[^'\n]*'|"(?:[^"\\]|\\[\s\S])*"|\$\([^()\n]*\)|`[^`\n]*`|\\[^\r\n]|{_BRACKETS}
    |[^\s;|&<>()\\])+)""",
    re.VERBOSE,
)
# cmd has no single quotes, so an apostrophe inside a word is a letter.
_WINDOWS = re.compile(
    rf"""[\^`][ \t\r]*\n|<\#[\s\S]*?(?:\#>|\Z)|(?:\#|::|@?rem\s)[^\n]*|{_END}
    |(?P<word>(?:(?<![^\s=])'[^'\n]*'|"[^"\n]*"|\$\([^()\n]*\)|{_BRACKETS}|(?![\^`][ \t\r]*\n)[^\s;|&<>()])+)""",
    re.VERBOSE | re.IGNORECASE,
)


class Word(NamedTuple):
    """`start` and `end` are its place in the script, with its quotes."""

    text: str
    start: int
    end: int


@dataclass
class Flag:
    word: Word
    values: list[Word] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.word.text.partition("=")[0]

    @property
    def texts(self) -> list[str]:
        _, equals, joined = self.word.text.partition("=")
        return [joined] * bool(equals) + [value.text for value in self.values]

    @property
    def end(self) -> int:
        return (self.values or [self.word])[-1].end


@dataclass
class Command:
    """`program` is the Python script that it runs. `variables` stand where they may hold further flags."""

    program: str
    flags: list[Flag]
    variables: list[str]
    start: int
    end: int

    @property
    def data(self) -> dict[str, list[str]]:
        return {flag.name: flag.texts for flag in self.flags}


@lru_cache(maxsize=2)
def commands(text: str) -> list[Command]:
    """Those that run a training script. The ones that give it a trainer's flags or a config crowd out the rest."""
    statements = [words for words in _statements(text) if words[0].text.casefold() not in _PRINTS]
    found = []
    for words in statements:
        # What stands before the script belongs to its launcher, which has a --config_file of its own.
        place = next((place for place, word in enumerate(words) if _TRAINING_SCRIPT.search(word.text)), None)
        if place is not None:
            found.append(_command(text, re.split(r"[/\\]", words[place].text)[-1], words[place + 1 :]))
    found = [command for command in found if command.flags or command.variables]
    telling = [
        each for each in found if any(_TRAINING_FLAG.match(name) or name == "--config_file" for name in each.data)
    ]
    flagged = (words for words in statements if any(_TRAINING_FLAG.match(word.text) for word in words))
    return telling or found or [_command(text, "", words) for words in flagged]


def folders_entered(text: str) -> list[str]:
    """One that a variable names is left out, since that is most often the script's own."""
    moves = (words[-1].text for words in _statements(text) if words[1:] and words[0].text.casefold() in _MOVES)
    return [folder for folder in moves if not re.search(r"[$%`]", folder)]


def stray_flags(text: str) -> list[str]:
    """Those that begin a statement of their own, as after a line that lacks its continuation mark."""
    return [words[0].text for words in _statements(text) if _FLAG.match(words[0].text)]


def parse(text: str, _repeats: list[str]) -> dict[str, list[str]]:
    found = commands(text)
    return (found[0].data or {name: [] for name in found[0].variables}) if found else {}


def bare_flags(text: str) -> Command:
    """A text that holds nothing but flags, as a text box does."""
    return _command(text, "", [word for words in _statements(text) for word in words])


def edit(text: str, changes: Sequence[Change], *, is_bare: bool = False) -> str:
    for change in changes:
        command, name = bare_flags(text) if is_bare else commands(text)[0], change.path[0]
        flags = [flag for flag in command.flags if flag.name == name]
        if change.new is ABSENT:
            for flag in reversed(flags):
                text = text[: flag.word.start - len(_gap_before(text, flag.word))] + text[flag.end :]
        elif flags:
            text = text[: flags[-1].word.start] + _rewritten(text, flags[-1], change.new) + text[flags[-1].end :]
        else:
            gap = _gap_before(text, command.flags[-1].word) if command.flags else ""
            text = text[: command.end] + (gap or " ") + " ".join([name, *map(quoted, change.new)]) + text[command.end :]
    return text


def quoted(value: str) -> str:
    """Double quotes mean the same to cmd, PowerShell and sh."""
    return value if re.fullmatch(r"[\w.+-]+", value) else f'"{value}"'


def _rewritten(text: str, flag: Flag, values: Sequence[str]) -> str:
    spelled = {value.text: text[value.start : value.end] for value in flag.values}
    words = [spelled.get(value) or quoted(value) for value in values]
    is_joined = "=" in flag.word.text and len(values) == 1
    return f"{flag.name}={words[0]}" if is_joined else " ".join([flag.name, *words])


def _gap_before(text: str, word: Word) -> str:
    """The spaces and continuation marks that lead up to it."""
    backwards = re.findall(r"^(?:\n[ \t\r]*[\\^`]|[ \t])*", text[: word.start][::-1])[0]
    return str(backwards[::-1])


def _command(text: str, program: str, words: Sequence[Word]) -> Command:
    flags, variables = list[Flag](), list[str]()
    for word in words:
        if _FLAG.match(word.text):
            flags.append(Flag(word))
        elif flags:
            flags[-1].values.append(word)
        elif VARIABLE.fullmatch(word.text):
            variables.append(word.text)
    for flag in flags:
        while flag.values and VARIABLE.fullmatch((last := flag.values[-1]).text):
            is_value = len(flag.values) == 1 and "=" not in flag.word.text
            holds_flags = _ALL_ARGUMENTS.search(last.text) or last.text.strip("${}%!") in _flag_variables(text)
            if is_value and "\n" not in text[flag.word.end : last.start] and not holds_flags:
                break
            variables.append(flag.values.pop().text)
    return Command(program, flags, variables, *((words[0].start, words[-1].end) if words else (0, 0)))


@lru_cache(maxsize=2)
def _flag_variables(text: str) -> set[str]:
    """Those that the script fills with flags."""
    return set(re.findall(r"""\b(\w+) ?\+?=[ "'(@]{0,4}(?:[$%][\w{}%]{1,40} )?--""", text))


def _statements(text: str) -> Iterator[list[Word]]:
    is_windows = _is_windows(text)
    words: list[Word] = []
    for count, token in enumerate((_WINDOWS if is_windows else _POSIX).finditer(text + "\n\n")):
        if count > _MAX_WORDS:
            raise ConfigError(f"it has over {_MAX_WORDS} words, which no training script does.")
        if token["word"]:
            words.append(Word(_unquoted(token["word"], is_windows=is_windows), *token.span()))
        elif token["end"] and words:
            yield words
            words = []


def _is_windows(text: str) -> bool:
    if re.search(r" [\^`][ \t\r]*$|^\$\w+ *=|^@echo ", text, re.MULTILINE | re.IGNORECASE):
        return True
    return not re.search(r"\A#!|\s\\\r?\n", text) and bool(re.search(r"[\w:.%]\\\w|%\w+%", text))


def _unquoted(word: str, *, is_windows: bool) -> str:
    if is_windows:
        return re.sub(r"""(?<![^=])'([^']*)'$|"([^"]*)\"""", lambda quote: quote[1] or quote[2] or "", word)
    if len(word) > 10_000 or not re.search(r"""['"\\]""", word):  # shlex is slow, and no setting is that long
        return word
    try:
        return " ".join(shlex.split(word))
    except ValueError:
        return word
