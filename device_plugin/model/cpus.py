"""CPUs, NUMA nodes, and the kernel's notation for sets of them."""

import itertools
import re
from collections.abc import Iterable

import msgspec

MAX_CPUS = 8192  # The kernel's own largest NR_CPUS.
_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")


class Cpu(msgspec.Struct, frozen=True, kw_only=True):
    """An online CPU. A core and a cache are named by their lowest CPU, as the kernel's IDs are not unique."""

    id: int
    core: int
    l3: int | None = None
    numa_node: int | None = None
    socket: int | None = None


class NumaNode(msgspec.Struct, frozen=True, kw_only=True):
    id: int
    cpus: frozenset[int] = frozenset()  # Online ones. Empty for a node that is only memory.
    socket: int | None = None
    distances: dict[int, int] = {}  # By node ID.


def parse_list(text: str) -> frozenset[int]:
    """Read a list such as `0-7,16`. Blank text is the empty set."""
    spans = []
    for part in text.split(",") if text.strip() else ():
        match = _RANGE.fullmatch(part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"{part.strip()[:40]!r} is neither a number nor a rising range such as 0-3")
        spans.append((int(match[1]), int(match[2] or match[1])))
    numbers: set[int] = set()
    unseen = 0  # Overlapping ranges cost no more than their union.
    for first, last in sorted(spans):
        if last >= MAX_CPUS:
            raise ValueError(f"{last} is past the limit of {MAX_CPUS - 1}")
        numbers.update(range(max(first, unseen), last + 1))
        unseen = max(unseen, last + 1)
    return frozenset(numbers)


def format_list(numbers: Iterable[int]) -> str:
    parts = []
    for _, run in itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(parts)
