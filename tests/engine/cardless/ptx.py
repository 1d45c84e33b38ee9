"""Translates the PTX that NVRTC emits to C, one statement for each instruction.

The C has a card's NaN, its saturating casts and its demand for alignment. An approximate instruction gives the exact
result. Anything that is not known here raises, so a new NVRTC cannot be misread in silence.
"""

import re
from pathlib import Path

HEADER = Path(__file__).with_name("ptx.h").read_text()

_ENTRY = re.compile(r"\.visible \.entry (\w+)\((.*?)\)\s*\.maxntid (\d+)[^{]*\{(.*?)^\}", re.DOTALL | re.MULTILINE)
_STATEMENT = re.compile(r"\$\w+:|[@.\w][^;]*;")
_ARRAY = re.compile(r"\.(?:param|local) \.align (\d+) \.b8\s+(\w+)\[(\d+)\]")
_SPECIAL_REGISTERS = {"%tid.x": "threadIdx.x", "%ctaid.x": "blockIdx.x"}

# {0}, {1} and so on are the sources. {f} makes the name of a function of math.h fit the type.
_ARITHMETIC = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}"}
_FLOAT_FORMULAS = _ARITHMETIC | {
    "div": "{0} / {1}",
    "fma": "fma{f}({0}, {1}, {2})",
    "min": "fmin{f}({0}, {1})",
    "max": "fmax{f}({0}, {1})",
    "rcp": "1 / {0}",
    "sqrt": "sqrt{f}({0})",
    "rsqrt": "1 / sqrt({0})",
    "ex2": "exp2({0})",
    "lg2": "log2({0})",
    "abs": "fabs{f}({0})",
    "neg": "-{0}",
}
_INTEGER_FORMULAS = _ARITHMETIC | {
    "div": "{1} ? {0} / {1} : -1",  # a card does not trap
    "rem": "{1} ? {0} % {1} : -1",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "neg": "-{0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "prmt": "permuted({0}, {1}, {2})",
}
_ORDERED = {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _ORDERED.items()},
    **{f"{name}u": f"isunordered({{0}}, {{1}}) || {{0}} {sign} {{1}}" for name, sign in _ORDERED.items()},
    "ne": "{0} < {1} || {0} > {1}",
    "neu": "{0} != {1}",
    "nan": "isunordered({0}, {1})",
    "num": "!isunordered({0}, {1})",
}
_TO_WHOLE_NUMBERS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
# These change nothing here. Each other modifier must be taken by the code that gives it its effect.
_HARMLESS = {"rn", "approx", "full", "uni", "sync", "to", "global", "local", "param", "nc", "lo"}


class UnknownPtxError(NotImplementedError):
    pass


def translated(ptx):
    """A module for the stand-in driver, with a function for each kernel that runs one of its threads."""
    ptx = re.sub(r"//.*", "", ptx)
    if unknown := re.search(r"^\.(?!version|target|address_size).*", _ENTRY.sub("", ptx), re.MULTILINE):
        raise UnknownPtxError(unknown[0])
    entries = _ENTRY.findall(ptx)
    _, parameters, threads, _ = entries[0]
    sizes = f"const unsigned launch_bound = {threads}, row_cells = {_ARRAY.search(parameters)[3]} / 8;"
    return "\n".join([HEADER, sizes, *(_function(name, parameters, body) for name, parameters, _, body in entries)])


def _function(name, parameters, body):
    """The driver gives the last parameter, which is a row of the table, by its address."""
    words, row = re.findall(r"\.param \.[ub]64 (?:\.\w+ |\d+ )*(\w+)", parameters), _ARRAY.search(parameters)
    registers = sorted(set(re.findall(r"%(\w+)\b(?![.<])", body)))
    return "\n".join(
        [
            f"void enter_{name}({''.join(f'u64 {word}, ' for word in words)}const void *row) {{",
            f"Bits {', '.join(registers)};",
            f"{_declared(row[0])} memcpy(&{row[2]}, row, {row[3]});",
            *map(_statement, _STATEMENT.findall(body)),
            "}",
        ]
    )


def _declared(text):
    if not (array := _ARRAY.match(text)):
        raise UnknownPtxError(text)
    alignment, name, size = array.groups()
    return f"_Alignas({alignment}) char {name}[{size}];"


def _statement(text):
    if text.startswith("$"):
        return f"{text[1:]};"
    if text.startswith((".reg", ".pragma")):
        return ""
    if text.startswith("."):
        return _declared(text)
    guard, opcode, operands = re.fullmatch(r"(?:@(\S+)\s+)?([\w.]+)(.*);", text, re.DOTALL).groups()
    code = _Instruction(opcode, re.findall(r"\{.*?\}|[^,\s]+", operands)).code()
    return f"if ({_read(guard, 'pred')}) {{ {code} }}" if guard else code


def _read(operand, kind):
    if operand.startswith("!"):
        return f"!{_read(operand[1:], kind)}"
    if operand in _SPECIAL_REGISTERS:
        return _SPECIAL_REGISTERS[operand]
    if re.fullmatch(r"%\w+", operand):
        return f"{operand[1:]}.{kind}"
    if re.fullmatch(r"0[fd][0-9A-F]+", operand):
        return f"(Bits){{.u64 = 0x{operand[2:]}}}.{kind}"
    if re.fullmatch(r"-?\d\w*", operand):
        return f"({kind})({operand.removesuffix('U')}ull{' != 0' * (kind == 'pred')})"
    if re.fullmatch(r"\w+", operand):  # a parameter, or local memory
        return f"(u64)&{operand}"
    raise UnknownPtxError(operand)


def _write(register, kind, value):
    """A narrow integer is extended, since a load may fill a wider register."""
    if register == "_":
        return ""
    cast = f"result_{kind}" if kind.startswith("f") else "1 & " if kind == "pred" else f"({kind})"
    return f"{register[1:]}.u64 = {cast}({value});"


def _parts(operand):
    return re.findall(r"[^{},\s]+", operand)


class _Instruction:
    def __init__(self, opcode, operands):
        self.opcode, self.operands = opcode, operands
        self.name, *modifiers = opcode.split(".")
        kinds = [each for each in modifiers if re.fullmatch(r"[bus](8|16|32|64)|f(32|64)|pred", each)]
        self.modifiers = set(modifiers) - set(kinds) - _HARMLESS
        # Only a conversion has two types: its result's, and then its source's.
        self.result, self.kind = (each.replace("b", "u") for each in (kinds[:1] + kinds[-1:] or ["u64"] * 2))
        self.width = 8 if self.kind == "pred" else int(self.kind[1:])
        self.bits = "pred" if self.kind == "pred" else f"u{self.width}"  # for what is moved, and not computed
        self.is_float = self.kind.startswith("f")
        self.flushes = bool(self.take("ftz"))

    def code(self):
        code = getattr(self, f"_{self.name}", self._formula)()
        if self.modifiers:
            raise UnknownPtxError(self.opcode)
        return code

    def take(self, *modifiers):
        """Whichever of them it has."""
        found = next((each for each in modifiers if each in self.modifiers), None)
        self.modifiers.discard(found)
        return found

    def sources(self, kind=None):
        values = [_read(each, kind or self.kind) for each in self.operands[1:]]
        return [f"flushed_{self.kind}({each})" for each in values] if self.flushes else values

    def gives(self, value, kind=None):
        kind = kind or self.result
        flushes = self.flushes and kind.startswith("f")
        return _write(self.operands[0], kind, f"flushed_{kind}({value})" if flushes else value)

    # Control and memory

    def _bra(self):
        return f"goto {self.operands[0][1:]};"

    def _ret(self):
        return "return;"

    def _ld(self):
        kind = self.bits if self.is_float else self.kind
        registers, address = self.operands
        return self._access(address, kind, [_write(each, kind, f"at[{n}]") for n, each in enumerate(_parts(registers))])

    def _st(self):
        address, values = self.operands
        moves = [f"at[{n}] = {_read(each, self.bits)};" for n, each in enumerate(_parts(values))]
        return self._access(address, self.bits, moves)

    def _access(self, address, kind, moves):
        self.take(f"v{len(moves)}")
        base, _, offset = address.strip("[]").partition("+")
        pointer = f"aligned({_read(base, 'u64')} + {offset or 0}, {len(moves) * self.width // 8})"
        return f"{{ {kind} *at = {pointer}; {' '.join(moves)} }}"

    def _shfl(self):
        self.take("down")
        register = self.operands[0].partition("|")[0]
        return _write(register, "u32", f"shuffled({', '.join(self.sources())})")

    # Moves

    def _mov(self):
        targets, sources = map(_parts, self.operands)
        if len(targets) == len(sources):
            return self.gives(*self.sources(self.bits), self.bits)
        width = self.width // max(len(targets), len(sources))
        if len(sources) > 1:
            return self.gives(" | ".join(f"(u64){_read(x, f'u{width}')} << {n * width}" for n, x in enumerate(sources)))
        whole = _read(sources[0], self.bits)
        return " ".join(_write(each, f"u{width}", f"{whole} >> {n * width}") for n, each in enumerate(targets))

    _cvta = _mov

    def _selp(self):
        chosen, other, _ = self.sources(self.bits)
        return self.gives(f"{_read(self.operands[3], 'pred')} ? {chosen} : {other}", self.bits)

    def _copysign(self):
        sign, size = self.sources(self.bits)
        mask = f"low_bits({self.width - 1})"
        return self.gives(f"({sign} & ~{mask}) | ({size} & {mask})", self.bits)

    def _cvt(self):
        (value,) = self.sources()
        if rounding := self.take(*_TO_WHOLE_NUMBERS):
            value = f"{_TO_WHOLE_NUMBERS[rounding]}({value})"
        if self.is_float and not self.result.startswith("f"):
            signed = self.result.startswith("s")
            count = 2 ** (int(self.result[1:]) - signed)
            value = f"saturated({value}, {-count * signed}.0L, {count - 1}.0L)"
        elif self.is_float and self.take("sat"):
            value = f"saturated({value}, 0, 1)"
        return self.gives(value)

    # Arithmetic

    def _formula(self):
        formulas = _FLOAT_FORMULAS if self.is_float else _INTEGER_FORMULAS
        if self.name not in formulas:
            raise UnknownPtxError(self.opcode)
        return self.gives(formulas[self.name].format(*self.sources(), f="f" * (self.kind == "f32")))

    def _setp(self):
        comparison = self.take(*_COMPARISONS)
        if comparison is None:
            raise UnknownPtxError(self.opcode)
        return self.gives(_COMPARISONS[comparison].format(*self.sources()), "pred")

    def _fma(self):
        if self.kind == "f32" and self.take("rm"):
            return self.gives("rounded_down((f64){} * {} + {})".format(*self.sources()))
        return self._formula()

    def _mul(self):
        if self.is_float:
            return self._formula()
        twice = f"{self.kind[0]}{2 * self.width}"
        left, right, *_ = self.sources()
        product = f"(({twice}){left} * {right} >> {self.width if self.take('hi') else 0})"
        kind = twice if self.take("wide") else self.kind
        return self.gives(" + ".join([product, *self.sources(kind)[2:]]), kind)

    def _mad(self):
        return self._formula() if self.is_float else self._mul()

    def _shl(self):
        return self._shifted("<<")

    def _shr(self):
        return self._shifted(">>")

    def _shifted(self, sign):
        """A card takes any count, where C would wrap one that is too large."""
        value, count = self.sources()[0], self.sources("u32")[1]
        return self.gives(f"({self.kind[0]}128){value} {sign} ({count} < 64 ? {count} : 64)")

    def _bfi(self):
        (field, rest, *_), (*_, start, length) = self.sources(), self.sources("u8")
        mask = f"(low_bits({length}) << {start})"
        return self.gives(f"((u64){field} << {start} & {mask}) | ({rest} & ~{mask})")

    def _bfe(self):
        value, (_, start, length) = self.sources()[0], self.sources("u8")
        return self.gives(f"({self.kind[0]}64)((u64){value} << (64 - {start} - {length})) >> (64 - {length})")
