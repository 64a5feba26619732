"""Chooses exclusive CPUs: first the NUMA nodes, then whole cores, then as few L3 caches as will do."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, TypeVar

from device_plugin.model.cpus import Cpu, NumaNode

K = TypeVar("K")
_FAR = 255  # The distance that ACPI gives an unreachable node.


def choose_cpus(
    cpus: Sequence[Cpu],
    numa_nodes: Sequence[NumaNode],
    free: frozenset[int],
    count: int,
    *,
    near: Collection[int] = (),
    strategy: Literal["pack", "spread"] = "pack",
) -> frozenset[int] | None:
    """Return `count` of the free CPUs, or None if there are too few.

    `near` holds the NUMA nodes of the container's devices.
    """
    by_node: dict[int, list[Cpu]] = {}
    threads: dict[int, int] = {}
    for cpu in cpus:
        threads[cpu.core] = threads.get(cpu.core, 0) + 1
        if cpu.id in free:
            by_node.setdefault(-1 if cpu.numa_node is None else cpu.numa_node, []).append(cpu)
    room = {node: len(by_node[node]) for node in sorted(by_node)}
    if count > sum(room.values()):
        return None
    if count <= 0:
        return frozenset()
    nodes = {node.id: node for node in numa_nodes}
    if near:
        shares = _shares_near(room, count, set(near), nodes, max(threads.values()), strategy)
    else:
        shares = _shares_anywhere(room, count, nodes, strategy)
    return frozenset(cpu for node, share in shares.items() for cpu in _take(by_node[node], share, threads))


def _shares_near(
    room: dict[int, int], count: int, near: set[int], nodes: Mapping[int, NumaNode], core: int, strategy: str
) -> dict[int, int]:
    """Share evenly over the devices' nodes, as each device needs CPUs. The nearest give the rest."""
    shares = {node: 0 for node in room if node in near}
    while count and (unfilled := [node for node in shares if shares[node] < room[node]]):
        each = max(1, count // core // len(unfilled)) * core
        for node in unfilled:
            more = min(each, count, room[node] - shares[node])
            shares[node] += more
            count -= more
    rings: dict[int, dict[int, int]] = {}
    for node in room:
        if node not in near:
            distances = (nodes[home].distances.get(node, _FAR) for home in near if home in nodes)
            rings.setdefault(min(distances, default=_FAR), {})[node] = room[node]
    for _, ring in sorted(rings.items()):
        more = min(count, sum(ring.values()))
        shares |= _fewest(ring, more, strategy)
        count -= more
    return shares


def _shares_anywhere(
    room: dict[int, int], count: int, nodes: Mapping[int, NumaNode], strategy: str
) -> dict[int, int]:
    """Use the fewest nodes, and keep them in one socket if that takes no more."""
    anywhere = _fewest(room, count, strategy)
    sockets: dict[int | None, dict[int, int]] = {}
    for node in room:
        sockets.setdefault(nodes[node].socket if node in nodes else None, {})[node] = room[node]
    options = [_fewest(part, count, strategy) for part in sockets.values() if sum(part.values()) >= count]
    sign = 1 if strategy == "pack" else -1
    return min(
        (shares for shares in options if len(shares) == len(anywhere)),
        key=lambda shares: (sign * sum(room[node] for node in shares), min(shares)),
        default=anywhere,
    )


def _fewest(room: Mapping[K, int], count: int, strategy: str) -> dict[K, int]:
    """Empty the largest bins until one can hold the rest. `pack` then takes the smallest that can."""
    left, shares = dict(room), {}
    while count:
        fitting = [name for name in left if left[name] >= count]
        if fitting and strategy == "pack":
            name = min(fitting, key=left.__getitem__)
        else:
            name = max(left, key=left.__getitem__)
        shares[name] = min(count, left.pop(name))
        count -= shares[name]
    return shares


def _take(free: Sequence[Cpu], count: int, threads: Mapping[int, int]) -> list[int]:
    """Choose within one NUMA node."""
    cores: dict[int, list[Cpu]] = {}
    for cpu in sorted(free, key=lambda cpu: (cpu.core, cpu.id)):
        cores.setdefault(cpu.core, []).append(cpu)
    caches: dict[int | None, list[list[Cpu]]] = {}
    for name, core in cores.items():
        if len(core) == threads[name]:
            caches.setdefault(core[0].l3, []).append(core)
    room = {cache: sum(map(len, whole)) for cache, whole in caches.items()}
    narrowest = min((len(core) for whole in caches.values() for core in whole), default=1)
    in_whole_cores = min(count - count % narrowest, sum(room.values()))

    # One cache for everything, with the odd threads, if there is one.
    totals: dict[int | None, int] = {}
    for cpu in free:
        totals[cpu.l3] = totals.get(cpu.l3, 0) + 1
    roomy = {cache: size for cache, size in room.items() if size >= in_whole_cores and totals[cache] >= count}
    chosen: list[Cpu] = []
    for cache in _fewest(roomy or room, in_whole_cores, "pack"):
        for core in sorted(caches[cache], key=len, reverse=True):
            if len(chosen) + len(core) <= count:
                chosen += cores.pop(core[0].core)

    # The rest comes from the same caches if it can, and from cores that are split already.
    used = {cpu.l3 for cpu in chosen}
    rest = sorted(cores.values(), key=lambda c: (c[0].l3 not in used, len(c) == threads[c[0].core]))
    chosen += [cpu for core in rest for cpu in core][: count - len(chosen)]
    return [cpu.id for cpu in chosen]
