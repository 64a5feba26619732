"""Arranges scopes as the tree that the search counts over. This runs once for each inventory."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from device_plugin.placement.score import Scope, Scoring, bits
from device_plugin.placement.search import SMALL, Branch, Knot

# What one knot may have to compare: enough for any 16 devices, and tens of milliseconds. With scopes that
# cross at will the problem is NP-hard, so past this the least important of them are judged piece by piece.
_MAX_COMBINATIONS = 2**16

Tree = Branch | Knot


class _TooTangled(Exception):
    pass


def build(scoring: Scoring, *, remember: bool) -> Tree:
    scopes = sorted(scoring.scopes, key=lambda scope: -scope.rank)
    while True:
        try:
            root = _Builder(scoring.everything, scopes).root()
            break
        except _TooTangled:
            scopes = _untangle(scopes)
    if remember:
        _let_small_parts_remember(root, scoring)
    return root


class _Builder:
    """Joins the devices scope by scope, smallest first."""

    def __init__(self, everything: int, scopes: Sequence[Scope]) -> None:
        self._everything = everything
        self._open = {scope.mask: scope for scope in scopes}
        within: dict[int, list[int]] = {bit: [] for bit in bits(everything)}
        for mask in self._open:
            for bit in bits(mask):
                within[bit].append(mask)
        cells: dict[tuple[int, ...], int] = {}  # Devices that are in the same scopes are interchangeable.
        for bit, masks in within.items():
            in_mesh = any(self._open[mask].mesh for mask in masks)
            name = (*masks, bit) if in_mesh else tuple(masks)
            cells[name] = cells.get(name, 0) | bit
        crossing = {a for masks in cells for a, b in itertools.permutations(masks, 2) if _cross(a, b)}

        # What a knot counts apart: each crossing scope, and each card of a mesh. As (scope, devices, field).
        counted = [(mask, mask) for mask in sorted(crossing)]
        counted += [(scope.mask, bit) for scope in scopes if scope.mesh for bit in bits(scope.mask)]
        self._width = everything.bit_length().bit_length()
        self._counted = [(*pair, 1 << self._width * index) for index, pair in enumerate(counted)]
        self._tree_of: dict[int, Tree] = {}
        for cell in cells.values():
            self._register(Branch(cell, [], self._tally(cell)))

    def root(self) -> Tree:
        for mask in sorted(self._open, key=lambda mask: (mask.bit_count(), -mask)):
            if mask in self._open:
                self._register(self._join(self._trees_in(mask)))
        parts = self._trees_in(self._everything)
        return parts[0] if len(parts) == 1 and isinstance(parts[0], Knot) else Branch(0, parts, 0)

    def _register(self, tree: Tree) -> None:
        self._tree_of.update(dict.fromkeys(bits(tree.mask), tree))

    def _trees_in(self, mask: int) -> list[Tree]:
        trees = []
        while mask:
            trees.append(self._tree_of[next(bits(mask))])
            mask &= ~trees[-1].mask
        return trees

    def _join(self, trees: list[Tree]) -> Tree:
        alike: dict[int | Tree, list[Tree]] = {}
        for tree in trees:
            alike.setdefault(tree if tree.tally is None else tree.tally, []).append(tree)
        return self._tie([self._branch(parts) for parts in alike.values()])

    def _branch(self, parts: list[Tree]) -> Tree:
        tree = parts[0] if len(parts) == 1 else Branch(0, parts, self._tally(sum(p.mask for p in parts)))
        if isinstance(tree, Branch) and tree.mask in self._open:
            tree.scopes.append(self._open.pop(tree.mask))
        return tree

    def _tie(self, parts: list[Tree]) -> Tree:
        if len(parts) == 1:
            return parts[0]
        left, right = self._tie(parts[: len(parts) // 2]), self._tie(parts[len(parts) // 2 :])
        if self._states(left.mask) * self._states(right.mask) > _MAX_COMBINATIONS:
            raise _TooTangled
        knot = Knot(left, right)
        knot.scopes = [self._open.pop(mask) for mask in list(self._open) if mask & knot.mask == mask]
        fields = self._fields(knot.mask)
        knot.still_open = sum(field for _, field in fields) * ((1 << self._width) - 1)
        if all(devices == knot.mask for devices, _ in fields):
            knot.tally = self._tally(knot.mask)
        return knot

    def _fields(self, mask: int) -> list[tuple[int, int]]:
        """Return the counts that a subtree passes up: those of the scopes that reach outside it."""
        return [
            (devices & mask, field)
            for scope, devices, field in self._counted
            if devices & mask and scope & ~mask
        ]

    def _tally(self, mask: int) -> int:
        return sum(field for _, field in self._fields(mask))

    def _states(self, mask: int) -> int:
        """Return a bound on the entries in a subtree's table."""
        counted = {devices for devices, _ in self._fields(mask)}
        kinds = Counter(tuple(bool(bit & devices) for devices in counted) for bit in bits(mask))
        by_scope = math.prod(devices.bit_count() + 1 for devices in counted | {mask})
        return min(by_scope, math.prod(count + 1 for count in kinds.values()))


def _cross(a: int, b: int) -> bool:
    return a & b not in (0, a, b)


def _untangle(scopes: list[Scope]) -> list[Scope]:
    """Cut the least important crossing scopes along those that they cross. Scopes come in order of rank."""
    losers = [(s, [o.mask for o in scopes[:i] if _cross(s.mask, o.mask)]) for i, s in enumerate(scopes)]
    lowest = min(scope.rank for scope, crossed in losers if crossed)
    losers = [(scope, crossed) for scope, crossed in losers if crossed and scope.rank == lowest]
    kept = {scope.mask: scope for scope in scopes}
    for scope, _ in losers:
        del kept[scope.mask]
    for scope, crossed in losers:
        pieces = [scope.mask]
        for other in crossed:
            pieces = [part for piece in pieces for part in (piece & other, piece & ~other) if part]
        for mask in pieces:
            piece = kept.setdefault(mask, Scope(mask=mask, rank=lowest))
            piece.charge += scope.charge
            piece.partners = scope.partners | piece.partners
    return sorted(kept.values(), key=lambda scope: -scope.rank)


def _let_small_parts_remember(tree: Tree, scoring: Scoring) -> list[Scope]:
    scopes = [*tree.scopes, *(s for part in tree.parts for s in _let_small_parts_remember(part, scoring))]
    if tree.mask.bit_count() <= SMALL:
        tree.reads = scoring.reads(tree.mask, scopes)
    return scopes
