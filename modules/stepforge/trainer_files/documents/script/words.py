"""Splits a script into statements and words, as sh, cmd or PowerShell would. Nothing is run.

tree-sitter does not serve: its grammars for bash and PowerShell fail on common training scripts.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple

from stepforge.errors import ConfigError

Shell = Literal["sh", "cmd", "powershell"]
_MAX_WORDS = 20_000


class Piece(NamedTuple):
    """Part of a word. `variable` is None for plain text, and empty for what only running the script could tell."""

    text: str
    variable: str | None = None
    is_quoted: bool = False


class Word(NamedTuple):
    """`start` and `end` are its place in the script, with its quotes. `items` are those of an array that it sets."""

    pieces: tuple[Piece, ...]
    start: int
    end: int
    items: "tuple[Word, ...] | None" = None

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)


@dataclass(eq=False)
class Statement:
    """`scope` numbers the blocks around it. `document` is its here-document, and `output` the file that it writes."""

    words: list[Word] = field(default_factory=list)
    scope: tuple[int, ...] = ()
    document: Word | None = None
    output: Word | None = None
    appends: bool = False

    @property
    def program(self) -> str:
        return self.words[0].text.casefold().lstrip("@")

    @property
    def span(self) -> tuple[int, int]:
        return self.words[0].start, self.words[-1].end

    def is_sure_for(self, later: "Statement") -> bool:
        """Whether this one has run whenever `later` does, as it lies in no block that the other is outside of."""
        return later.scope[: len(self.scope)] == self.scope


class _Grammar(NamedTuple):
    skipped: str  # spaces, continuation marks and comments
    mark: str  # what ends a statement, or opens or closes a block
    plain: str  # a run of letters outside quotes
    escaped: str  # its group is the letter that is meant
    in_quotes: str  # the same inside double quotes, or a run of letters there
    variable: str  # its last group is the name


_BRACKETS = r"(?<=[^\s$@=])\([^()\s]*\)|(?<==)\([^()\s]*,[^()\s]*\)"  # inside a word, where they start no block
_GRAMMARS: dict[Shell, _Grammar] = {
    "sh": _Grammar(
        skipped=r"[^\S\n]+|\\[ \t\r]*\n|\#[^\n]*|`\#[^`\n]*`",
        mark=r"\n|&&|\|\||;;|[;|&()]|[{}](?=[\s;]|\Z)",
        plain=rf"{_BRACKETS}|[^\s;|&<>()\\'\"$`]+",
        escaped=r"\\\r?\n()|\\(?![ \t\r]+\n)(.)",
        in_quotes=r"\\\r?\n()|\\([$`\"\\])|([^$`\"\\]+|\\)",
        variable=r"\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*(?:\[@\])?)\}|(?:\$[\d@*#?!$-]|\$\{(?:[^{}]|\{[^{}]*\})*\}|`[^`]*`)()",
    ),
    "cmd": _Grammar(
        skipped=r"[^\S\n]+|\^[ \t\r]*\n",
        mark=r"\n|&&|\|\||[|&()]",
        plain=rf"{_BRACKETS}|[^\s|&<>()^\"%!]+",
        escaped=r"\^\r?\n()|\^(?![ \t\r]+\n)([^%\"])|\^()(?=[%\"])|%(%)(?![A-Za-z~]\b|~)",
        in_quotes=r"%(%)(?![A-Za-z~]\b|~)|([^\"%!\n]+)",
        variable=r"%([^\W\d]\w*)%|!([^\W\d]\w*)!|(?:%[*\d]|%%?~\w+|%%\w|%\w+:[^%\n]*%|!\w+:[^!\n]*!)()",
    ),
    "powershell": _Grammar(
        skipped=r"[^\S\n]+|`[ \t\r]*\n|<\#[\s\S]*?(?:\#>|\Z)|\#[^\n]*|,(?=\s)|(?<=['\"]),",
        mark=r"\n|&&|\|\||[;|&(){}]",
        plain=r"(?:[^\s;|&<>(){}`'\"$,]|(?<!['\"]),(?!\s))+",
        escaped=r"`(?![ \t\r]*\n)(.)",
        in_quotes=r"`([^0abefnrtuv])|\"(\")|([^$`\"]+)",
        variable=r"(?<!\S)\$\w+[.\[][\w.\[\]]*()|\$((?:env:)?\w+)|\$\{((?:env:)?\w+)\}|(?<!\S)@(\w+)(?!\S)"
        r"|(?:@(['\"])[ \t\r]*\n[\s\S]*?\n\5@|`[0abefnrtuv])()",
    ),
}
_REMARK = re.compile(r"(?:::|@?rem\b|\#)[^\n]*", re.IGNORECASE)
_REDIRECTION = re.compile(r"(?P<here><<-?(?!<))[ \t]*|(?P<output>1?>>?(?![>&]))[ \t]*|[\d*&]?[<>]+&?[ \t]*")
_OPENS = ("if", "for", "while", "until", "case", "select")
_CLOSES, _DIVIDES, _LEADS = ("fi", "done", "esac"), ("else", "elif"), ("then", "do")


class _Reader:
    def __init__(self, text: str, shell: Shell) -> None:
        self.text, self.shell, self.place = text, shell, 0
        self._patterns = {name: re.compile(pattern) for name, pattern in _GRAMMARS[shell]._asdict().items()}
        self._words, self._blocks = count(), count()
        self._takes_brackets = False  # in PowerShell's arguments, they hold an expression

    def statements(self, *, is_nested: bool = False) -> Iterator[Statement]:
        """A nested call ends at the bracket that closes it."""
        blocks, statement, is_conditional = list[tuple[str, int]](), Statement(), False
        awaited: list[tuple[Statement, Word]] = []  # here-documents, which begin on the next line
        while self.place <= len(self.text):
            if self._take("skipped") or (self.shell == "cmd" and not statement.words and self._match(_REMARK)):
                continue
            if redirection := self._match(_REDIRECTION):
                target = self._word()
                if target and redirection["here"]:
                    awaited.append((statement, target))
                if redirection["output"]:
                    statement.output, statement.appends = target, ">>" in redirection["output"]
                continue
            self._takes_brackets = self.shell == "powershell" and bool(statement.words) and not _is_keyword(statement)
            is_argument = self._takes_brackets and self.text.startswith("(", self.place)
            mark = found[0] if not is_argument and (found := self._take("mark")) else ""
            if not mark and (word := self._word()):
                if statement.words or self.shell != "sh" or not self._follow_keyword(word.text, blocks):
                    statement.words.append(word)
                continue
            self.place += not mark
            if statement.words:
                statement.scope = (*(number for _, number in blocks), *[next(self._blocks)] * is_conditional)
                yield statement
            is_conditional = mark in ("&&", "||") or (is_conditional and not statement.words)
            statement = Statement()
            while mark == "\n" and awaited:
                owner, delimiter = awaited.pop(0)
                owner.document = self._document(delimiter)
            if mark in ("(", "{"):
                blocks.append((mark, next(self._blocks)))
            elif mark == ";;" and blocks:
                blocks[-1] = (blocks[-1][0], next(self._blocks))
            elif blocks and blocks[-1][0] + mark in ("()", "{}"):
                blocks.pop()
            elif mark == ")" and is_nested and not blocks:
                return

    def _follow_keyword(self, word: str, blocks: list[tuple[str, int]]) -> bool:
        """Whether it is one. The statement then starts after it."""
        if word in (*_CLOSES, *_DIVIDES) and blocks:
            blocks.pop()
        if word in (*_OPENS, *_DIVIDES):
            blocks.append((word, next(self._blocks)))
        return word in (*_OPENS, *_CLOSES, *_DIVIDES, *_LEADS)

    def _word(self) -> Word | None:
        start, pieces, items = self.place, list[Piece](), None
        while more := self._pieces():
            pieces += more
        is_array = self.shell == "sh" and bool(re.fullmatch(r"\w+\+?=", self.text[start : self.place]))
        if self.shell == "powershell" and pieces and pieces[-1].text.endswith("@"):
            is_array = True
        if is_array and self.text.startswith("(", self.place):
            self.place += 1
            items = tuple(word for each in self.statements(is_nested=True) for word in each.words)
        if next(self._words) > _MAX_WORDS:
            raise ConfigError(f"it has over {_MAX_WORDS} words, which no training script does.")
        return Word(tuple(pieces), start, self.place, items) if pieces else None

    def _pieces(self) -> list[Piece]:
        if escaped := self._take("escaped"):
            return [Piece(_meant(escaped), is_quoted=True)]
        if expansion := self._expansion(is_quoted=False):
            return [expansion]
        if plain := self._take("plain"):
            return [Piece(plain[0])]
        if self.shell != "cmd" and (single := self._match(re.compile(r"'([^']*)'"))):
            is_doubled = self.shell == "powershell" and self.text.startswith("'", self.place)
            return [Piece(single[1] + "'" * is_doubled, is_quoted=True)]
        if self._match(re.compile('"')):
            return [Piece("", is_quoted=True), *self._until('"\n' if self.shell == "cmd" else '"')]
        lone = self._match(re.compile(r"[$%!']|`(?![ \t\r]*\n)"))  # it begins nothing, so it is a letter
        return [Piece(lone[0])] if lone else []

    def _until(self, ends: str, limit: int | None = None) -> Iterator[Piece]:
        """The inside of double quotes, or of a here-document."""
        while self.place < (len(self.text) if limit is None else limit):
            if letters := self._take("in_quotes", limit):
                yield Piece(_meant(letters), is_quoted=True)
            elif (letter := self.text[self.place]) in ends:
                self.place += letter == '"'
                return
            elif expansion := self._expansion(is_quoted=True):
                yield expansion
            else:
                self.place += 1
                yield Piece(letter, is_quoted=True)

    def _expansion(self, *, is_quoted: bool) -> Piece | None:
        start = self.place
        opens = r"\$\(|(?<!@)\(" if self._takes_brackets and not is_quoted else r"\$\("
        if self.shell != "cmd" and self._match(re.compile(opens)):
            takes_brackets = self._takes_brackets
            list(self.statements(is_nested=True))
            self._takes_brackets = takes_brackets
            return Piece(self.text[start : self.place], "", is_quoted)
        found = self._take("variable")
        if not (found or is_quoted or self.shell != "sh"):
            found = self._match(re.compile(r"\$'(?:[^'\\]|\\.)*'()"))
        return Piece(found[0], _meant(found), is_quoted) if found else None

    def _document(self, delimiter: Word) -> Word:
        last = re.compile(rf"^\t*{re.escape(delimiter.text)}[ \t\r]*$|\Z", re.MULTILINE).search(self.text, self.place)
        assert last is not None
        start, is_literal = self.place, any(piece.is_quoted for piece in delimiter.pieces)
        pieces = [Piece(self.text[start : last.start()])] if is_literal else [*self._until("", last.start())]
        self.place = max(self.place, last.end())
        return Word(tuple(pieces), start, last.start())

    def _take(self, name: str, limit: int | None = None) -> re.Match[str] | None:
        return self._match(self._patterns[name], limit)

    def _match(self, pattern: re.Pattern[str], limit: int | None = None) -> re.Match[str] | None:
        found = pattern.match(self.text, self.place, len(self.text) if limit is None else limit)
        self.place = found.end() if found else self.place
        return found


def statements(text: str, shell: Shell) -> list[Statement]:
    return list(_Reader(text, shell).statements())


def _is_keyword(statement: Statement) -> bool:
    """One of PowerShell's, whose brackets may set a variable."""
    return statement.program in ("foreach", "for", "while", "if", "elseif", "switch", "param", "function")


def _meant(found: re.Match[str]) -> str:
    return found[found.lastindex or 0]
