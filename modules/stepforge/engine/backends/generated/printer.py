"""Prints each sweep as a function that works on one tile. C and CUDA C share this text, and differ in their headers.

A team of threads works on a tile, and each thread holds a vector of neighbours. A team is one thread on a CPU, and
one warp on a GPU. Every value is a vector, even one that holds for a whole tensor.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from importlib.resources import files
from typing import NamedTuple

import torch

from stepforge.engine.backends.generated.frame import Frame
from stepforge.engine.ir.graph import REDUCTIONS, Address, Domain, Node, Store, UntraceableError
from stepforge.engine.ir.schedule import Sweep
from stepforge.storage.specs import WORD

_TYPES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.int32: "i32",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "flag",
}
_LENGTHS = {Domain.ROW: "rows", Domain.COLUMN: "columns", Domain.SAMPLED: "samples", Domain.FULL: "rows * columns"}
_JOINS = {"sum": "add", "amax": "at_least"}
_LIBRARY_CALLS = ("pow", "exp", "expm1", "erfinv")
_BITWISE = ("where", "and", "xor", "not")  # these work on a narrow type in its wide register


def header(name: str) -> str:
    """The text of a file in `include/`."""
    return files(__package__).joinpath("include").joinpath(name).read_text(encoding="utf-8")


def source(frame: Frame, target_header: str, macros: Mapping[str, object]) -> str:
    """A kernel's source without its entry points. The function of sweep N is `tile_N`."""
    dtype = frame.program.dtype
    macros = {"REAL_BYTES": dtype.itemsize, "DUE": frame.columns["due"], **macros}
    lines = [f"#define {name} {value}" for name, value in macros.items()]
    lines += [header("types.h"), f"typedef {_TYPES[dtype]} real;", header(target_header), header("operations.h")]
    for number, sweep in enumerate(frame.program.sweeps):
        arguments = "TABLE_ARGUMENTS, const real *numbers, char *scratch, i64 tile, int member"
        lines += [f"TILE void tile_{number}({arguments}) {{", *_indented(_Tile(frame, sweep).lines()), "}"]
    return "\n".join(lines) + "\n"


class _Memory(NamedTuple):
    """Values of one type, `stride` apart."""

    pointer: str
    type: str
    stride: int = 1


class _Tile:
    """Prints one sweep. In its loops, `i` indexes a line, `at` the tensor, and `n` counts the live lanes."""

    def __init__(self, frame: Frame, sweep: Sweep) -> None:
        self._frame, self._sweep = frame, sweep
        self._places = {spec.key: place for place, spec in enumerate(frame.specs)}
        self._values = sorted([*sweep.imports, *sweep.nodes], key=lambda node: node.order)
        self._packs = [node for node in sweep.nodes if node.op == "pack"]
        self._whole = False  # whether the loop being printed fills every lane
        guards = {store.guard for store in sweep.stores}
        alone = len(guards) == 1 and not (sweep.reductions or sweep.keeps or sweep.domain is Domain.SCALAR)
        self._shared_guard = next(iter(guards)) if alone else None

    def lines(self) -> Iterator[str]:
        yield from self._opening()
        if self._sweep.domain is Domain.SCALAR:
            yield from self._single()
            return
        yield from (self._defined(node) for node in self._values if node.domain is Domain.SCALAR)
        if self._shared_guard is not None:
            yield f"if (!{_name(self._shared_guard)}[0]) return;"
        yield from (_begun(node) for node in self._reductions(Domain.SCALAR))
        yield from self._band() if self._sweep.by_rows else self._line()
        yield from (self._folded(node, "tile") for node in self._reductions(Domain.SCALAR))

    def _opening(self) -> Iterator[str]:
        frame, sweep = self._frame, self._sweep
        yield from (f"const i32 {name} = (i32){self._field(name)};" for name in ("rows", "columns", "samples"))
        yield f"numbers += {self._field('numbers')};"
        yield f"scratch += {self._field('scratch')};"
        for spec in frame.specs:
            pointer, stored, _ = self._input(Address(spec.key), spec.dtype)
            yield f"{stored} *const {pointer} = ({stored} *){self._field(('address', spec.key))}; /* {spec.key} */"
        for node in (*sweep.imports, *sweep.keeps):
            offset = frame.single_offsets[node] if node.domain is Domain.SCALAR else self._field(("kept", node))
            yield f"{_register(node)} *const {_kept(node).pointer} = ({_register(node)} *)(scratch + {offset});"
        for node in (*sweep.reductions, *(node for node in sweep.nodes if node.op in REDUCTIONS)):
            offset = self._field(("partials", node))
            yield f"{_register(node)} *const {_partials(node).pointer} = ({_register(node)} *)(scratch + {offset});"
            yield f"const i32 depth{node.order} = (i32){self._field(('depth', node))};"

    # The three kinds of tile

    def _single(self) -> Iterator[str]:
        joins = [node for node in self._values if node.op in REDUCTIONS and node not in self._sweep.imports]
        for node in joins:
            yield _begun(node)
            yield f"for (i32 i = member * LANES; i < depth{node.order}; i += STEP) {{"
            yield f"    const int n = LESSER(LANES, depth{node.order} - i);"
            yield f"    {self._gathering(node, _running(node), self._load(_partials(node), 'i'))}"
            yield "}"
            yield _definition(node, f"splat_{_register(node)}({_fold(node)})")
        yield "if (member) return;"
        yield "const int n = 1;"
        yield from (self._defined(node) for node in self._values if node not in joins)
        yield from (f"*{_kept(node).pointer} = {_name(node)}[0];" for node in self._sweep.keeps)
        for store in self._sweep.stores:
            pointer, stored, _ = self._input(store.address, store.value.dtype)
            value = f"{_name(store.value)}[0]{' & 1' if store.value.dtype is torch.bool else ''}"
            yield self._guarded(store, f"*({pointer}) = ({stored})({value});")

    def _line(self) -> Iterator[str]:
        length = self._frame.tile_length(self._sweep)
        yield f"const i32 start = (i32)tile * {length};"
        yield f"const i32 stop = LESSER(start + {length}, {_LENGTHS[self._sweep.domain]});"
        yield from self._loops("i", self._body)

    def _band(self) -> Iterator[str]:
        width, height = self._frame.tile_length(self._sweep), self._frame.band_height(self._sweep)
        by_column = [*self._reductions(Domain.COLUMN), *self._packs]
        yield f"const i32 strips = (columns + {width - 1}) / {width}, band = (i32)tile / strips;"
        yield f"const i32 strip = (i32)tile % strips, start = strip * {width}, stop = LESSER(start + {width}, columns);"
        for node in by_column:
            yield f"v{_register(node)} {_running(node)}[{width} / STEP];"
            yield f"for (i32 k = 0; k * STEP < stop - start; k++) {_running(node)}[k] = {_identity(node)};"
        yield f"for (i32 row = band * {height}; row < LESSER((band + 1) * {height}, rows); row++) {{"
        yield from _indented(self._row())
        yield "}"
        if by_column:
            yield from self._loops("band * columns + i", self._band_end)

    def _row(self) -> Iterator[str]:
        yield from (self._defined(node) for node in self._values if node.domain is Domain.ROW)
        yield from (_begun(node) for node in self._reductions(Domain.ROW))
        yield from self._loops("row * columns + i", self._body)
        yield from (self._folded(node, "strip * rows + row") for node in self._reductions(Domain.ROW))

    def _loops(self, place: str, body: Callable[[], Iterator[str]]) -> Iterator[str]:
        """Print the body twice: for whole vectors, and for the remainder. Both sum in the same order."""
        touched = {node.detail.key for node in self._values if node.op == "load" and node.domain is not Domain.SCALAR}
        touched |= {store.address.key for store in self._sweep.stores}
        starts = [f"(i64)in{place}" for place in sorted(self._places[key] for key in touched)]
        # Lines in scratch memory are aligned, but a row, or a layer of partial results, may begin anywhere.
        if self._sweep.by_rows or self._sweep.domain in (Domain.ROW, Domain.COLUMN):
            starts.append(f"(i64){'rows' if self._sweep.domain is Domain.ROW else 'columns'} * 4")
        addresses = " | ".join(["0", *starts])
        yield "{"
        yield "    i32 i = start + member * LANES, k = 0;"
        loops = [(False, "i < stop", "LESSER(LANES, stop - i)")]
        if self._frame.program.unrolled == 1:  # otherwise no load is whole, and the body is long
            loops.insert(0, (True, f"ALIGNED({addresses}) && i + LANES <= stop", "LANES"))
        for self._whole, condition, lanes in loops:
            yield f"    for (; {condition}; i += STEP, k++) {{"
            yield f"        const i32 at = {place}, n = {lanes};"
            yield from _indented(_indented(body()))
            yield "    }"
        yield "}"

    def _body(self) -> Iterator[str]:
        sweep = self._sweep
        domains = (Domain.FULL, Domain.COLUMN) if sweep.by_rows else (sweep.domain,)
        for node in self._values:
            if node.op == "pack":
                bit = f"(i32)(0x80000000u >> row % {WORD})"
                yield f"{_running_here(node)} = {_running_here(node)} | ({_name(node.args[0])} & {bit});"
            elif node.op in REDUCTIONS and node.domain in domains and node not in sweep.imports:
                partial = self._load(_partials(node), f"layer * {_LENGTHS[node.domain]} + i")
                yield f"v{_register(node)} {_name(node)} = {_identity(node)};"
                yield f"for (i32 layer = 0; layer < depth{node.order}; layer++)"
                yield f"    {_name(node)} = {_JOINS[node.op]}_{_register(node)}({_name(node)}, {partial});"
            elif node.domain in domains:
                yield self._defined(node)
        for node in sweep.reductions:
            target = _running_here(node) if node.domain is Domain.COLUMN else _running(node)
            yield self._gathering(node, target, _name(node.args[0]))
        yield from (self._store(_kept(node), "at", _name(node)) for node in sweep.keeps)
        for store in sweep.stores:
            if store.value not in self._packs:
                memory = self._input(store.address, store.value.dtype)
                yield self._guarded(store, self._store(memory, "at", _name(store.value)))

    def _band_end(self) -> Iterator[str]:
        yield from (self._store(_partials(node), "at", _running_here(node)) for node in self._reductions(Domain.COLUMN))
        for store in self._sweep.stores:
            if store.value in self._packs:
                memory = self._input(store.address, torch.int32)
                yield self._guarded(store, self._store(memory, "at", f"~{_running_here(store.value)}"))

    # Values

    def _defined(self, node: Node) -> str:
        return _definition(node, self._read(_kept(node), node) if node in self._sweep.imports else self._value(node))

    def _value(self, node: Node) -> str:
        match node.op:
            case "constant":
                return _constant(node.detail, node)
            case "number":
                return f"splat_{_register(node)}(numbers[{node.detail}])"
            case "length":
                return f"splat_i32({node.detail})"
            case "place":
                return "counting_from(at)"
            case "row_in_band":
                return f"splat_i32(row % {WORD})"
            case "load":
                value = self._read(self._input(node.detail, node.dtype), node, banded=node.detail.banded)
                return f"-{value}" if node.dtype is torch.bool else value
            case "gather":
                pointer, stored, _ = self._input(Address(node.detail), node.dtype)
                return f"gather_{stored}({pointer}, {_name(node.args[0])}, n)"
            case "pick":
                line, places = node.args
                pointer, stored, _ = (
                    _kept(line) if line in self._sweep.imports else self._input(line.detail, line.dtype)
                )
                return f"gather_{stored}({pointer}, {_name(places)}, n)"
        return _operation(node)

    def _read(self, memory: _Memory, node: Node, *, banded: bool = False) -> str:
        if node.domain is Domain.SCALAR:
            return f"splat_{_register(node)}(*({memory.pointer}))"
        if node.domain is Domain.ROW and self._sweep.by_rows:
            return f"splat_{_register(node)}(({memory.pointer})[row * {memory.stride}])"
        return self._load(memory, "band * columns + i" if banded else "i" if node.domain is Domain.COLUMN else "at")

    def _load(self, memory: _Memory, place: str) -> str:
        pointer, stored, stride = memory
        if stride > 1:
            return f"load_every_{stored}({pointer} + ({place}) * {stride}, {stride}, n)"
        return f"load_{stored}({pointer} + {place})" if self._whole else f"load_first_{stored}({pointer} + {place}, n)"

    def _store(self, memory: _Memory, place: str, value: str) -> str:
        pointer, stored, stride = memory
        if stride > 1:
            return f"store_every_{stored}({pointer} + ({place}) * {stride}, {stride}, n, {value});"
        if self._whole:
            return f"store_{stored}({pointer} + {place}, {value});"
        return f"store_first_{stored}({pointer} + {place}, n, {value});"

    def _guarded(self, store: Store, statement: str) -> str:
        guard = store.guard
        return statement if guard is None or guard is self._shared_guard else f"if ({_name(guard)}[0]) {statement}"

    def _gathering(self, node: Node, running: str, value: str) -> str:
        if not self._whole:
            value = f"where_{_register(node)}(less_i32(counting_from(0), splat_i32(n)), {value}, {_identity(node)})"
        return f"{running} = {_JOINS[node.op]}_{_register(node)}({running}, {value});"

    def _folded(self, node: Node, place: str) -> str:
        store = f"if (!member) {_partials(node).pointer}[{place}] = folded;"
        return f"{{ const {_register(node)} folded = {_fold(node)}; {store} }}"

    def _reductions(self, domain: Domain) -> list[Node]:
        return [node for node in self._sweep.reductions if node.domain is domain]

    def _field(self, name: object) -> str:
        return f"FIELD({self._frame.columns[name]})"

    def _input(self, address: Address, dtype: torch.dtype) -> _Memory:
        pointer = f"in{self._places[address.key]}{f' + {address.offset}' if address.offset else ''}"
        return _Memory(pointer, "u8" if dtype is torch.bool else _TYPES[dtype], address.stride)


def _operation(node: Node) -> str:
    source = node.args[-1]
    arguments = ", ".join([*map(_name, node.args), *["n"] * (node.op in _LIBRARY_CALLS)])
    if node.op == "cast":
        if node.dtype is torch.bfloat16 and (bits := _before_truncation(source)):
            return f"high_half({_name(bits)})"
        return f"{_TYPES[node.dtype]}_from_{_TYPES[source.dtype]}({arguments})"
    if node.op == "bitcast":
        return f"as_{_TYPES[node.dtype]}({arguments})"
    return f"{node.op}_{_register(source) if node.op in _BITWISE else _TYPES[source.dtype]}({arguments})"


def _before_truncation(node: Node) -> Node | None:
    """If `node` is `bits & ~0xFFFF` seen as a float, as after stochastic rounding, the node of `bits`."""
    if node.op != "bitcast" or node.args[0].op != "and":
        return None
    bits, mask = node.args[0].args
    return bits if mask.op == "constant" and mask.detail == ~0xFFFF else None


def _constant(value: float, node: Node) -> str:
    register = _register(node)
    if node.dtype is torch.bool:
        return f"splat_i32({-value})"
    if _TYPES[node.dtype] != register or math.isnan(value):
        raise UntraceableError(f"the constant {value} of {node.dtype} cannot be printed")
    if math.isinf(value):
        return f"{'-' if value < 0 else ''}infinity_{register}()"
    return f"splat_{register}(({register}){value!r})"


def _register(node: Node) -> str:
    return _TYPES[node.dtype] if node.dtype.itemsize >= 4 else "i32"


def _name(node: Node) -> str:
    return f"v{node.order}"


def _definition(node: Node, value: str) -> str:
    return f"const v{_register(node)} {_name(node)} = {value};"


def _kept(node: Node) -> _Memory:
    return _Memory(f"kept{node.order}", _register(node))


def _partials(node: Node) -> _Memory:
    return _Memory(f"partials{node.order}", _register(node))


def _running(node: Node) -> str:
    return f"running{node.order}"


def _running_here(node: Node) -> str:
    return f"{_running(node)}[k]"


def _identity(node: Node) -> str:
    return _constant(-math.inf if node.op == "amax" else 0, node)


def _begun(node: Node) -> str:
    return f"v{_register(node)} {_running(node)} = {_identity(node)};"


def _fold(node: Node) -> str:
    return f"fold_{_JOINS[node.op]}_{_register(node)}({_running(node)})"


def _indented(lines: Iterator[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)
