"""Finds the set with the best score, by counting over a tree of scopes.

A scope's score depends only on how many devices are taken from it. So where scopes nest, a `Branch` needs
only the best score for each count. Where they cross, as an island may cross NUMA nodes, a `Knot` keeps the
best score for each combination of counts, until both of the crossing scopes are complete.
"""

from itertools import accumulate, chain, compress, islice, pairwise, product
from operator import add, lt, sub

from device_plugin.placement.score import Ask, Scope, bits

SMALL = 4  # Devices. A subtree this small has few states, so it remembers its tables.
_REMEMBERED = 256  # Tables for each such subtree: every state of four devices and their four partners.
_LONG = 16  # Entries. Longer tables may be quicker to combine run by run than entry by entry.

# For each count: the best score, by the packed counts of the scopes that are not complete yet.
Tallies = list[dict[int, int]]


class Branch:
    """Devices that everything above treats alike: some of its own, and those of its parts."""

    def __init__(self, own: int, parts: "list[Branch | Knot]", tally: int) -> None:
        self.own, self.parts = own, parts
        self.mask: int = own | sum(part.mask for part in parts)
        self.tally: int | None = tally  # What each device adds to the packed counts.
        self.scopes: list[Scope] = []
        self.reads = 0  # The bits of a request's key that decide its table. Zero: it remembers nothing.
        self._memo: dict[int, list[int]] = {}

    def best(self, ask: Ask, need: int) -> int:
        """Return the best score for `need` more devices. Only for the root, which has no scope."""
        *others, last = self._tables(ask, need)
        if not others:
            return last[need]
        least = max(0, need + 1 - len(last))
        return max(map(add, others[0][least:], last[need - least :: -1]))  # type: ignore[no-any-return]

    def gains(self, ask: Ask, limit: int) -> list[int]:
        """Return by how much the best score grows with each further device, for at least `limit` of them."""
        if self.reads:
            gains = self._memo.get(ask.key & self.reads)
            if gains is not None:
                return gains
            limit = SMALL
        gains, uneven = self._collect(ask, limit)
        if len(uneven) == 1 and not gains:
            gains = uneven[0][:limit]
        elif uneven:
            (totals,) = _reduce(gains, uneven, limit, 1)
            gains = list(map(sub, totals[1:], totals))
        for scope in self.scopes:
            scope.add_gains(gains, ask)
        if self.reads:
            if len(self._memo) >= _REMEMBERED:
                self._memo.clear()
            self._memo[ask.key & self.reads] = gains
        return gains

    def tallies(self, ask: Ask, limit: int) -> Tallies:
        tally = self.tally or 0
        return [{n * tally: score} for n, score in enumerate(accumulate(self.gains(ask, limit), initial=0))]

    def _tables(self, ask: Ask, limit: int) -> list[list[int]]:
        return _reduce(*self._collect(ask, limit), limit, 2)

    def _collect(self, ask: Ask, limit: int) -> tuple[list[int], list[list[int]]]:
        """Pool the parts whose gains only fall, since taking their largest gains first is exact."""
        falling: list[int] = []
        free = ask.free
        if own := self.own & free:
            falling += (bit - ask.cost[bit] for bit in bits(own)) if ask.cost else islice(bits(own), limit)
        uneven = []
        for part in self.parts:
            if part.mask & free:
                gains = part.gains(ask, limit)
                if len(gains) == 1 or gains == sorted(gains, reverse=True):
                    falling += gains
                else:
                    uneven.append(gains)
        falling.sort(reverse=True)
        del falling[limit:]
        return falling, uneven


class Knot:
    """Two subtrees, of which some scope holds only a part."""

    def __init__(self, left: "Branch | Knot", right: "Branch | Knot") -> None:
        self.parts = [left, right]
        self.mask: int = left.mask | right.mask
        self.tally: int | None = None  # Set if everything above treats its devices alike.
        self.scopes: list[Scope] = []
        self.still_open = 0  # The fields of the packed counts that matter further up.
        self.reads = 0
        self._memo: dict[int, Tallies] = {}

    def best(self, ask: Ask, need: int) -> int:
        left, right = (part.tallies(ask, need) for part in self.parts)
        return max(_with_counts(self._with_meshes(_sums(left, right, need), ask), self.scopes, ask))

    def gains(self, ask: Ask, limit: int) -> list[int]:
        """Nothing above tells this knot's devices apart, so only the best set of each size is kept."""
        if self.reads:
            totals = [max(scores.values()) for scores in self.tallies(ask, limit)]
            return list(map(sub, totals[1:], totals))
        left, right = (part.tallies(ask, limit) for part in self.parts)
        by_count = [_sums(left, right, count) for count in range(min(limit + 1, len(left) + len(right) - 1))]
        inner = [scope for scope in self.scopes if scope.mask != self.mask]
        scores = iter(_with_counts(self._with_meshes(list(chain(*by_count)), ask), inner, ask))
        totals = [max(islice(scores, len(sums))) for sums in by_count]
        gains = list(map(sub, totals[1:], totals))
        for scope in self.scopes:
            if scope.mask == self.mask:
                scope.add_gains(gains, ask)
        return gains

    def tallies(self, ask: Ask, limit: int) -> Tallies:
        if self.reads:
            tallies = self._memo.get(ask.key & self.reads)
            if tallies is not None:
                return tallies
            limit = SMALL
        left, right = (part.tallies(ask, limit) for part in self.parts)
        places = [
            (m + n, a + b & self.still_open, score + other)
            for m, scores in enumerate(left[: limit + 1])
            for n, others in enumerate(right[: limit + 1 - m])
            for a, score in scores.items()
            for b, other in others.items()
        ]
        tallies = [{} for _ in range(min(limit + 1, len(left) + len(right) - 1))]
        totals = _with_counts(self._with_meshes([score for _, _, score in places], ask), self.scopes, ask)
        for (count, tally, _), score in zip(places, totals, strict=True):
            if tallies[count].setdefault(tally, score) < score:
                tallies[count][tally] = score
        if self.reads:
            if len(self._memo) >= _REMEMBERED:
                self._memo.clear()
            self._memo[ask.key & self.reads] = tallies
        return tallies

    def _with_meshes(self, scores: list[int], ask: Ask) -> list[int]:
        for scope in self.scopes:
            if mesh := scope.mesh:
                mask, must = scope.mask, ask.must & scope.mask  # A score's low bits are its set.
                scores = [score + mesh[score & mask | must] for score in scores]
        return scores


def _sums(left: Tallies, right: Tallies, count: int) -> list[int]:
    """Return the score of each way to take `count` devices from two subtrees."""
    return [
        a + b
        for n in range(max(0, count + 1 - len(right)), min(count + 1, len(left)))
        for a in left[n].values()
        for b in right[count - n].values()
    ]


def _with_counts(scores: list[int], scopes: list[Scope], ask: Ask) -> list[int]:
    """Add what each set scores for the number of devices that it takes from each scope."""
    for scope in scopes:
        mask = scope.mask
        gains = [0] * (ask.free & mask).bit_count()
        scope.add_gains(gains, ask)
        if any(gains):
            totals = [0, *accumulate(gains)]
            scores = [score + totals[(score & mask).bit_count()] for score in scores]
    return scores


def _reduce(falling: list[int], uneven: list[list[int]], limit: int, down_to: int) -> list[list[int]]:
    """Turn gains into totals, and combine them in pairs until `down_to` tables are left."""
    tables = [[0, *accumulate(gains[:limit])] for gains in uneven]
    if falling:
        tables.append([0, *accumulate(falling)])
    while len(tables) > down_to:
        tables.append(_combine(tables.pop(0), tables.pop(0), limit))
    return tables


def _combine(a: list[int], b: list[int], limit: int) -> list[int]:
    """Return the best total for each count, over every way to split it between two tables."""
    if len(a) < len(b):
        a, b = b, a
    best = a + [a[-1] + score for score in b[1 : limit + 2 - len(a)]]
    if len(b) > _LONG:
        a_runs, b_runs = _falling_runs(a), _falling_runs(b)
        if len(a_runs) * len(b_runs) * _LONG < len(a) * len(b) // 4:
            # Within two runs, taking the largest gains first is exact.
            for (i, a_gains), (j, b_gains) in product(a_runs, b_runs):
                totals = accumulate(sorted(a_gains + b_gains, reverse=True), initial=a[i] + b[j])
                for count, total in zip(range(i + j, len(best)), totals, strict=False):
                    if total > best[count]:
                        best[count] = total
            return best
    for taken in range(1, len(b)):
        score = b[taken]
        for count, other in enumerate(a[: limit + 1 - taken], taken):
            if (total := score + other) > best[count]:
                best[count] = total
    return best


def _falling_runs(totals: list[int]) -> list[tuple[int, list[int]]]:
    """Cut a table where its gains rise. Return the count at which each run starts, and its gains."""
    gains = list(map(sub, totals[1:], totals))
    starts = [0, *compress(range(1, len(gains)), map(lt, gains, gains[1:]))]
    return [(start, gains[start:end]) for start, end in pairwise([*starts, len(gains)])]
