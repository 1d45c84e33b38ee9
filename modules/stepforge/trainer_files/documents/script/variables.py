"""The variables that a script sets once, to a literal, and its words with those filled in."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from stepforge.errors import ConfigError
from stepforge.trainer_files.documents.limits import MAX_SLOW_TEXT
from stepforge.trainer_files.documents.script.words import Piece, Shell, Statement, Word, statements

PRINTS = ("echo", "echo.", "printf", "write-host", "write-output", "title")
_DECLARES = ("export", "readonly", "local", "declare", "typeset")
_SETS = ("set", "read", "unset", "getopts", "mapfile", "readarray", "let", "-v")  # the last as in printf -v
_INCLUDES = ("source", ".", "call", "eval")
# Including one of these sets up an environment, and leaves a script's own variables alone. A label is in the script.
_HARMLESS = re.compile(
    r":.*|\$\(.*(conda|mamba|pyenv).*"
    r"|(.*[/\\])?((de)?activate|conda|accelerate|python3?|vcvars\w*|\.bashrc|\.profile)(\.\w+)?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)


class Unknown(str):
    """A text that holds `variable`, whose value the script does not show."""

    variable: str

    @classmethod
    def of(cls, text: str, variable: str) -> "Unknown":
        unknown = cls(text)
        unknown.variable = variable
        return unknown


class Value(NamedTuple):
    """What the program gets from `word`, which may give several. `array` is the variable that has it as an item."""

    text: str
    word: Word
    variables: frozenset[str] = frozenset()
    array: str = ""


class Assignment(NamedTuple):
    name: str
    statement: Statement
    value: Word


class Variables:
    """`lines` are the script's statements, each with its words' values. `literals` are those that are filled in."""

    def __init__(self, text: str, shell: Shell) -> None:
        self.text, self.shell = text, shell
        self.literals: dict[str, Assignment] = {}
        self.lines: list[tuple[Statement, list[Value]]] = []
        self.outputs: dict[Statement, str] = {}  # the files that statements write
        self.documents: dict[Statement, str] = {}
        self.includes_others = False  # it takes in another script, which may set or use any variable
        self._known: dict[str, tuple[Assignment, list[Value]]] = {}
        self._size = 0
        every = statements(text, shell)
        times_set = Counter(self.key(name) for statement in every for name in self._may_set(statement))
        for statement in every:
            values = [value for word in statement.words for value in self.values_of(word, statement)]
            self.lines.append((statement, values))
            if statement.output:
                self.outputs[statement] = self._joined(statement.output, statement)
            if statement.document:
                self.documents[statement] = self._joined(statement.document, statement)
            for each in (each for each in self._assignments(statement) if times_set[each.name] == 1):
                self._learn(each)
            if statement.program in _INCLUDES and not _HARMLESS.fullmatch("".join(each.text for each in values[1:2])):
                self.includes_others |= bool(self._known)
                self._known.clear()

    def key(self, name: str) -> str:
        return name if self.shell == "sh" else name.casefold()

    def values_of(self, word: Word, statement: Statement) -> list[Value]:
        named = [piece.variable for piece in word.pieces if piece.text]
        if len(named) == 1 and (array := self._look_up((named[0] or "").removesuffix("[@]"), statement)):
            assignment, items = array
            if assignment.value.items is not None and (self.shell != "sh" or str(named[0]).endswith("[@]")):
                own = {assignment.name}
                return [self._counted(Value(*each[:2], each.variables | own, assignment.name)) for each in items]
        texts, used, unknown = [""], set[str](), ""
        for piece in word.pieces:
            if (known := self._scalar(piece, statement)) is None:
                texts[-1] += piece.text
                unknown = unknown or piece.text * (piece.variable is not None)
                continue
            first, *rest = [known.text] if piece.is_quoted else self._split(known.text)
            texts[-1] += first.replace('"', "") if self.shell == "cmd" else first
            texts += rest
            used |= known.variables
        is_quoted = any(piece.is_quoted for piece in word.pieces)
        values = [Value(_marked(text, unknown), word, frozenset(used)) for text in texts if text or is_quoted]
        return [*map(self._counted, values)]

    def _counted(self, value: Value) -> Value:
        self._size += len(value.text) + 1
        if self._size > 4 * MAX_SLOW_TEXT:
            raise ConfigError("its variables expand to more than any training script holds.")
        return value

    def _split(self, text: str) -> list[str]:
        """cmd still heeds the quotes in a variable, sh does not, and PowerShell passes it whole."""
        if self.shell == "powershell":
            return [text]
        if self.shell == "sh":
            return re.split(r"\s+", text)
        return [""] * text[:1].isspace() + [
            each.replace('"', "") for each in re.findall(r'(?:"[^"]*"?|[^\s"])+|$^', text)
        ]

    def _joined(self, word: Word, statement: Statement) -> str:
        """As one text, which is how an assignment takes it."""
        quoted = word._replace(pieces=tuple(piece._replace(is_quoted=True) for piece in word.pieces))
        return next((value.text for value in self.values_of(quoted, statement)), "")

    def _scalar(self, piece: Piece, statement: Statement) -> Value | None:
        found = self._look_up(piece.variable or "", statement)
        return found[1][0] if found and found[0].value.items is None else None

    def _look_up(self, name: str, statement: Statement) -> tuple[Assignment, list[Value]] | None:
        """An assignment counts only if it has surely run before the statement."""
        found = self._known.get(self.key(name))
        return found if found and found[0].statement.is_sure_for(statement) else None

    def _learn(self, assignment: Assignment) -> None:
        name, statement, word = assignment
        if word.items is not None:
            values = [value for item in word.items for value in self.values_of(item, statement)]
        else:
            used = (known.variables for piece in word.pieces if (known := self._scalar(piece, statement)))
            values = [Value(self._joined(word, statement), word, frozenset([name]).union(*used))]
            if isinstance(values[0].text, Unknown):
                return
        self.literals[name], self._known[name] = assignment, (assignment, values)

    def _may_set(self, statement: Statement) -> Iterator[str]:
        """The names that it may give a value, in any way."""
        texts, source = [word.text for word in statement.words], self.text[slice(*statement.span)]
        if self.shell == "powershell":
            changed = r"^\$\{?(?:script:|global:)?((?:env:)?\w+)\}?\s*(?:[-+*/%]?=|\+\+|--(?!\w)|in\b|\[|\.\w)"
            yield from re.findall(r"\$(\w+)" if source.startswith("[") else changed, source)
            several = re.match(r"\$\w+(\s*,\s*\$\w+)+(?=\s*=)", source)
            yield from re.findall(r"\w+", several[0] if several else source * statement.program.endswith("-variable"))
            return
        yield from re.findall(r"\$\{(\w+):?=", source)
        if statement.program in _DECLARES:
            texts = [text for text in texts if "=" in text]
        elif {text.casefold().lstrip("@") for text in texts}.isdisjoint(_SETS):
            texts = [*takewhile(lambda text: "=" in text, texts)] or texts[:1]  # the first is a `for` loop's name
        yield from (name[0] for text in texts if (name := re.match(r"\w+(?=$|[-+*/]?=|\[|\+\+|--)", text)))

    def _ends_line(self, statement: Statement) -> bool:
        return bool(re.compile(r"[ \t\r]*(?:[;&#}\n]|\Z)").match(self.text, statement.words[-1].end))

    def _assignments(self, statement: Statement) -> Iterator[Assignment]:
        words = statement.words
        if self.shell == "sh":
            declared = statement.program in _DECLARES
            rest = [word for word in words[declared:] if not (declared and word.text.startswith("-"))]
            names = [re.match(r"([A-Za-z_]\w*)=", self.text[word.start : word.end]) for word in rest]
            for word, name in zip(rest, names, strict=True) if declared or all(names) else ():
                if name:
                    yield Assignment(name[1], statement, _after(word, name.end()))
        elif self.shell == "cmd" and statement.program == "set" and words[1:] and not statement.scope:
            source = self.text[words[1].start : words[-1].end]
            if self._ends_line(statement) and (found := re.fullmatch(r'"(\w+)=(.*)"|(\w+)=([\s\S]*)', source)):
                group = found.lastindex or 0
                start, end = (words[1].start + place for place in found.span(group))
                text = found[group] if group == 2 else re.sub(r"\^[ \t\r]*\n", "", found[group])
                value = Word(_cmd_pieces(text), start, end)
                yield Assignment(self.key(found[group - 1]), statement, value)
        elif self.shell == "powershell":
            yield from self._powershell_assignment(statement)

    def _powershell_assignment(self, statement: Statement) -> Iterator[Assignment]:
        start, end = statement.span
        if not (found := re.compile(r"\$((?:env:)?\w+)\s*=\s*").match(self.text, start, end)):
            return
        word = statement.words[-1]
        if word.start > found.end() or not self._ends_line(statement):
            return  # an expression
        value = _after(word, found.end() - word.start) if word.start < found.end() else word
        is_text = self.text[value.start : value.start + 1] in ("'", '"', "$")
        if is_text or value.items is not None or _NUMBER.fullmatch(value.text):
            yield Assignment(self.key(found[1]), statement, value)


def _after(word: Word, length: int) -> Word:
    """The word without its first letters, which stand outside quotes."""
    pieces, left = list[Piece](), length
    for piece in word.pieces:
        if not left or len(piece.text) > left:
            pieces.append(piece._replace(text=piece.text[left:]))
        left = max(left - len(piece.text), 0)
    return word._replace(pieces=tuple(pieces), start=word.start + length)


def _cmd_pieces(text: str) -> tuple[Piece, ...]:
    """`set` keeps quotes and spaces, and only fills in variables."""
    parts = re.split(r"(%\w+%|!\w+!|[%^]\S*)", text)
    return tuple(
        Piece(part, (part[1:-1] if part[0] == part[-1] else "") if place % 2 else None)
        for place, part in enumerate(parts)
    )


def _marked(text: str, variable: str) -> str:
    return Unknown.of(text, variable) if variable and variable in text else text


def first_unknown(texts: Sequence[str]) -> str | None:
    return next((text.variable for text in texts if isinstance(text, Unknown)), None)
