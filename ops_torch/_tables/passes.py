"""Collects the gradients that one backward pass gives some tables, for one step at its end."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

from torch import Tensor

from ops_torch import _private
from ops_torch._tables.gradient import Contents, RowGradient, nonzero_rows
from ops_torch._tables.terms import SavedLookup, Term


class BackwardPass:
    """Only autograd's engine refers to one, so a backward pass that fails drops its gradients."""

    def __init__(
        self, running: MutableMapping[int, BackwardPass], finish: Callable[[BackwardPass], None]
    ) -> None:
        self._running, self._finish = running, finish
        # With each lookup: which of its tables require a gradient, and its cotangent's version.
        self._lookups: list[tuple[SavedLookup, Sequence[bool], int | None]] = []
        self._others: list[tuple[int, Contents | Tensor]] = []
        self.first_count: Tensor | None = None

    @staticmethod
    def current(
        running: MutableMapping[int, BackwardPass], finish: Callable[[BackwardPass], None]
    ) -> BackwardPass:
        key = _private.backward_pass_id()
        if (found := running.get(key)) is None:
            found = running[key] = BackwardPass(running, finish)
            _private.after_backward_pass(found._end)
        return found

    def add_lookup(self, lookup: SavedLookup, wanted: Sequence[bool]) -> None:
        self._lookups.append((lookup, wanted, _private.version_of(lookup.cotangent)))

    def add(self, table: int, gradient: Contents | Tensor) -> None:
        self._others.append((table, gradient))

    def clear(self) -> None:
        self._lookups, self._others = [], []

    @_private.untraced
    def _end(self) -> None:
        if (node := _private.running_node()) is None:
            for lookup, _, version in self._lookups:
                if _private.version_of(lookup.cotangent) != version:
                    raise RuntimeError(
                        f"{lookup.bags.op}: the gradient of a lookup's result was changed in place "
                        "later in the backward pass. Have the hook that does so work on a copy"
                    )
            self._finish(self)
            return

        # This pass ran inside a node of another, as for a reentrant checkpoint, and is part of it.
        def hand_over(*_: Any) -> None:
            hook.remove()
            outer = BackwardPass.current(self._running, self._finish)
            outer._lookups += self._lookups
            outer._others += self._others

        hook = node.register_hook(hand_over)

    def only_lookup(self) -> SavedLookup | None:
        """The lookup, if there was just one and all its tables need a gradient, as is usual."""
        if self._others or len(self._lookups) != 1 or not all(self._lookups[0][1]):
            return None
        return self._lookups[0][0]

    def gradients(self, tables: Sequence[Tensor]) -> tuple[dict[int, Contents | Tensor], bool]:
        """Each table's summed gradient, by its number, and whether all of those are finite."""
        parts = list(self._others)
        for lookup, wanted, _ in self._lookups:
            used = [number for number in set(lookup.bags.tables()) if wanted[number]]
            parts += [(number, Contents([Term(lookup, number)])) for number in used]
        # Two names may be tied to one table.
        firsts = {id(x): number for number, x in reversed(list(enumerate(tables)))}
        terms: dict[int, list[Term]] = {}
        tensors: dict[int, Tensor] = {}
        for number, part in parts:
            number = firsts[id(tables[number])]
            if isinstance(part, Tensor):
                tensors[number] = _sum(tensors[number], part) if number in tensors else part
            elif used_terms := [term for term in part.terms if term.lookup.is_used]:
                terms.setdefault(number, []).extend(used_terms)
        for number in tensors.keys() & terms.keys():
            x = tables[number]
            lazy = RowGradient(Contents(terms.pop(number)), x.shape, x.dtype, x.device)
            tensors[number] = _sum(lazy.to_dense(), tensors[number])
        tensors = {number: g if g.is_sparse else nonzero_rows(g) for number, g in tensors.items()}
        values = [g.coalesce().values() if g.is_sparse else g for g in tensors.values()]
        is_finite = all(term.is_finite() for each in terms.values() for term in each)
        is_finite = is_finite and all(g.isfinite().all() for g in values)
        return {number: Contents(each) for number, each in terms.items()} | tensors, is_finite


def _sum(x: Tensor, y: Tensor) -> Tensor:
    """torch adds a sparse tensor to a dense one, but not the other way round."""
    return y + x if x.is_sparse else x + y
