"""Splits a graph into sweeps. A sweep is one loop over a tensor's elements, samples, rows or columns.

A reduction ends a sweep. It leaves one partial result for each tile, and a later sweep combines those in a fixed order.
Elementwise values are never kept, but recomputed from the inputs, so only the last sweep over the elements may store.
Smaller values are computed once, and kept in scratch memory.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter

import torch

from stepforge.engine.ir.graph import FREE, REDUCTIONS, Domain, Node, Store
from stepforge.storage.specs import TensorSpec

_SMALL = (Domain.SCALAR, Domain.ROW, Domain.COLUMN)
_LARGE = (Domain.SAMPLED, Domain.FULL)  # in this order, as samples are taken of the old weights


@dataclass(eq=False)
class Sweep:
    """One loop, with what it reads, computes and writes."""

    domain: Domain
    imports: list[Node] = field(default_factory=list)  # read from scratch memory
    nodes: list[Node] = field(default_factory=list)  # computed here, in order; for a reduction, from its partials
    reductions: list[Node] = field(default_factory=list)  # whose partial results it leaves
    keeps: list[Node] = field(default_factory=list)  # written to scratch memory
    stores: list[Store] = field(default_factory=list)

    @property
    def by_rows(self) -> bool:
        """Whether it needs the tensor's rows and columns. If not, it treats the tensor as one long row."""
        touched = [*self.imports, *self.nodes, *self.reductions]
        return self.domain is Domain.FULL and any(
            node.domain in (Domain.ROW, Domain.COLUMN) or node.op in ("pack", "row_in_band") for node in touched
        )


@dataclass(frozen=True, eq=False)
class Program:
    """A kernel as a sequence of sweeps, which every compiled back end starts from."""

    sweeps: tuple[Sweep, ...]
    inputs: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    dtype: torch.dtype  # of its numbers and its scratch memory
    unrolled: int


def schedule(
    stores: list[Store],
    inputs: tuple[TensorSpec, ...],
    results: tuple[TensorSpec, ...],
    dtype: torch.dtype,
    unrolled: int,
) -> Program:
    """Order the work that `stores` need into sweeps."""
    return Program(tuple(_Scheduler(stores).sweeps), inputs, results, dtype, unrolled)


class _Scheduler:
    def __init__(self, stores: list[Store]) -> None:
        self.sweeps: list[Sweep] = []
        self._stored = {store.address.key for store in stores}
        self._loads = {node.detail: node for node in reachable(_operands(stores)) if node.op == "load"}
        self._homes: dict[Node, Sweep] = {}  # where each small value is worked out
        self._reduced: set[Node] = set()  # reductions whose partial results exist
        self._waiting = [store for store in stores if store.value.domain in _SMALL]

        rounds = _rounds(stores)
        for left in range(max(rounds.values(), default=0), -1, -1):
            large = [
                Sweep(
                    domain,
                    reductions=[node for node, at in rounds.items() if at == left and node.args[0].domain is domain],
                    stores=[store for store in stores if store.value.domain is domain and not left],
                )
                for domain in _LARGE
            ]
            self._work_out(node for sweep in large for node in self._needs(sweep) if node.domain in _SMALL)
            for sweep in large:
                if sweep.reductions or sweep.stores:
                    self._add(sweep, [])
        self._work_out(_operands(self._waiting), finish=True)

    def _is_free(self, node: Node) -> bool:
        """Whether any sweep may read it straight from its source."""
        return node.op in FREE or (node.op == "load" and node.detail.key not in self._stored)

    def _needs(self, sweep: Sweep, own: Iterable[Node] = ()) -> list[Node]:
        """All nodes that a sweep computes or reads, in order."""
        own = set(own)
        pending = [*own, *_operands(sweep.stores), *(node.args[0] for node in sweep.reductions)]
        found: set[Node] = set()
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                if (node in own or node.domain in _LARGE) and node.op not in REDUCTIONS:
                    pending += node.args
        return sorted(found, key=attrgetter("order"))

    def _add(self, sweep: Sweep, own: list[Node]) -> None:
        self._homes.update(dict.fromkeys(own, sweep))
        for node in self._needs(sweep, own):
            home = self._homes.get(node, sweep)
            (sweep.nodes if home is sweep else sweep.imports).append(node)
            if home is not sweep and node not in home.keeps:
                home.keeps.append(node)
        self._reduced.update(sweep.reductions)
        self.sweeps.append(sweep)

    def _work_out(self, wanted: Iterable[Node], *, finish: bool = False) -> None:
        """Add the small sweeps that compute `wanted`, and give them any stores that are ready by then."""
        missing = self._missing(wanted)
        while missing or (finish and self._waiting):
            for domain in _SMALL:
                own = self._ready(missing, domain)
                reductions = [
                    node
                    for node in missing
                    if node.op in REDUCTIONS and node not in self._reduced and node.args[0].domain is domain
                    if self._is_known(node.args[0], own)
                ]
                if not (own or reductions or finish):
                    continue
                stores = []
                for store in [store for store in self._waiting if store.value.domain is domain]:
                    needed = self._missing(_operands([store]))
                    if self._ready(needed, domain) == needed and not self._is_read_later(store, {*own, *needed}):
                        own = list(dict.fromkeys([*own, *needed]))
                        stores.append(store)
                        self._waiting.remove(store)
                if own or reductions or stores:
                    self._add(Sweep(domain, reductions=reductions, stores=stores), own)
                    missing = [node for node in missing if node not in self._homes]

    def _is_read_later(self, store: Store, own: set[Node]) -> bool:
        load = self._loads.get(store.address)
        return load is not None and not self._is_known(load, own)

    def _missing(self, wanted: Iterable[Node]) -> list[Node]:
        """The small values that `wanted` depends on and that no sweep computes yet, in order."""
        pending, found = list(wanted), set()
        while pending:
            node = pending.pop()
            if not (node in found or node in self._homes or node.domain in _LARGE or self._is_free(node)):
                found.add(node)
                pending += node.args
        return sorted(found, key=attrgetter("order"))

    def _ready(self, missing: list[Node], domain: Domain) -> list[Node]:
        """The missing values that one more sweep over `domain` can compute."""
        ready: dict[Node, None] = {}
        for node in missing:
            if node.domain is domain and (
                node in self._reduced if node.op in REDUCTIONS else all(self._is_known(arg, ready) for arg in node.args)
            ):
                ready[node] = None
        return list(ready)

    def _is_known(self, node: Node, own: Iterable[Node]) -> bool:
        return node in own or node in self._homes or self._is_free(node)


def _operands(stores: Iterable[Store]) -> list[Node]:
    return [node for store in stores for node in (store.value, store.guard) if node is not None]


def reachable(values: Iterable[Node]) -> list[Node]:
    """These values and all that they depend on, in order."""
    pending, found = list(values), set()
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.args
    return sorted(found, key=attrgetter("order"))


def _rounds(stores: list[Store]) -> dict[Node, int]:
    """For each reduction of a large value, how many rounds of large sweeps follow it. Each runs as late as it can."""
    # A value's deadline is the round that first needs it, counted from the end. -1 is after the last.
    deadlines: dict[Node, int] = {}
    for store in stores:
        for node in _operands([store]):
            deadlines[node] = max(deadlines.get(node, -1), 0 if store.value.domain in _LARGE else -1)
    rounds = {}
    for node in reversed(reachable(_operands(stores))):
        deadline = deadlines[node]
        if node.op in REDUCTIONS and node.args[0].domain in _LARGE:
            deadline = rounds[node] = deadline + 1
        for arg in node.args:
            deadlines[arg] = max(deadlines.get(arg, -1), deadline)
    return dict(reversed(rounds.items()))
