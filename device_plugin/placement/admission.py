"""A model of the kubelet's Topology Manager, with no policy options and no memory manager."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import msgspec

from device_plugin.placement.reasons import count, name_nodes

Policy = Literal["none", "best-effort", "restricted", "single-numa-node"]
MAX_NUMA_NODES = 8  # The kubelet does not start on more, unless the policy is none.


class Demand(msgspec.Struct, frozen=True, kw_only=True):
    """A request for one resource. Counts are by NUMA node, and None is for devices that report none."""

    resource: str
    count: int
    listed: Mapping[int | None, int]  # Busy, unhealthy and reserved ones too.
    free: Mapping[int | None, int]
    cpus: bool = False  # From the static CPU manager, which looks only at nodes that have CPUs.


class Rejection(msgspec.Struct, frozen=True):
    cause: str
    fix: str


class KubeletOffer(msgspec.Struct, frozen=True):
    """The arguments of GetPreferredAllocation."""

    available: frozenset[str]
    must_include: frozenset[str] = frozenset()
    asks: bool = True  # False: there is no call, and the container gets all that are available.


class _Hints(msgspec.Struct, frozen=True):
    demand: Demand
    masks: list[int]  # Every set of nodes with enough free.
    width: int  # The fewest nodes that would do if nothing were in use.

    @property
    def preferred(self) -> set[int]:
        return {mask for mask in self.masks if mask.bit_count() == self.width}


def admit(
    demands: Sequence[Demand], nodes: Collection[int], policy: Policy
) -> frozenset[int] | Rejection | None:
    """Return the NUMA nodes that the kubelet would keep a container to. None: it keeps it to none."""
    if policy != "none" and len(nodes) > MAX_NUMA_NODES:
        return Rejection(
            f"the kubelet does not start with the policy {policy} on {len(nodes)} NUMA nodes",
            f"Use the policy none, or bring the host to {MAX_NUMA_NODES} nodes or fewer in its firmware",
        )
    for demand in demands:
        if demand.count > (free := sum(demand.free.values())):
            return Rejection(
                f"{_name(demand)} does not fit: {free} of {sum(demand.listed.values())} are free",
                f"Ask for at most {free}, or use another node" if free else "Free some, or use another node",
            )
    hints = [_hints(d, nodes) for d in demands if d.count and any(node is not None for node in d.listed)]
    if policy == "none" or not hints:
        return None
    agreed = set.intersection(*(each.preferred for each in hints))
    if agreed and (policy != "single-numa-node" or hints[0].width == 1):
        return _nodes(min(agreed))
    if policy == "best-effort":
        return _nodes(_best_not_preferred(hints, _mask(nodes)))
    cause, fix = _disagreement(hints, policy)
    return Rejection(
        f"the kubelet would reject the pod with TopologyAffinityError. Under {policy}, {cause}", fix
    )


def kubelet_offer(nodes: Collection[int] | None, free: Mapping[str, int | None], size: int) -> KubeletOffer:
    """Return what the kubelet lets a plugin choose from. `free` holds the NUMA node of each free ID."""
    aligned = frozenset(id_ for id_, node in free.items() if node in (nodes or ()))
    if size <= len(aligned):
        return KubeletOffer(aligned, asks=size < len(aligned))
    return KubeletOffer(frozenset(free), aligned)


def _hints(demand: Demand, nodes: Collection[int]) -> _Hints:
    among = [node for node in nodes if not demand.cpus or demand.listed.get(node)]
    totals = {0: (0, 0)}
    for node in among:
        listed, free = demand.listed.get(node, 0), demand.free.get(node, 0)
        totals |= {mask | 1 << node: (a + listed, b + free) for mask, (a, b) in totals.items()}
    widths = (mask.bit_count() for mask, (listed, _) in totals.items() if listed >= demand.count)
    masks = [mask for mask, (_, free) in totals.items() if free >= demand.count]
    return _Hints(demand, masks, min(widths, default=len(among)))


def _best_not_preferred(hints: Sequence[_Hints], everywhere: int) -> int:
    """Of all intersections, take the widest that the most demanding resource needs, else the narrowest."""
    merged, wanted = {everywhere}, 0
    for each in hints:
        if each.masks:
            merged = {a & b for a in merged for b in each.masks} - {0}
            wanted = max(wanted, min(mask.bit_count() for mask in each.masks))
    return min(
        merged, key=lambda m: (m.bit_count() > wanted, abs(m.bit_count() - wanted), m), default=everywhere
    )


def _disagreement(hints: Sequence[_Hints], policy: Policy) -> tuple[str, str]:
    relax = "or set the kubelet's topologyManagerPolicy to best-effort"
    widest = max(hints, key=lambda each: each.width)
    narrowest = min(hints, key=lambda each: each.width)
    if policy == "single-numa-node" and widest.width > 1:
        most = _most(widest.demand.free, 1)
        return (
            f"{_name(widest.demand)} must fit one NUMA node, and needs {widest.width}",
            f"Ask for at most {most}, {relax}",
        )
    if narrowest.width < widest.width:
        fewer, more = (
            _most(widest.demand.free, narrowest.width),
            _most(narrowest.demand.listed, widest.width - 1),
        )
        advice = f"Ask for at most {widest.demand.resource}={fewer}"
        if more < _most(narrowest.demand.free, widest.width):
            advice += f" or at least {narrowest.demand.resource}={more + 1}"
        return (
            f"every resource must need the same number of NUMA nodes, but {_name(narrowest.demand)} needs "
            f"{narrowest.width} and {_name(widest.demand)} needs {widest.width}",
            f"{advice}, {relax}",
        )
    for each in hints:
        if not each.preferred:
            most = _most(each.demand.free, each.width)
            return (
                f"{_name(each.demand)} must fit {count(each.width, 'NUMA node')}, "
                f"where at most {most} are free",
                f"Ask for at most {most}, free some, {relax}",
            )
    places = "; ".join(
        f"{_name(each.demand)} fits {' or '.join(name_nodes(_nodes(m)) for m in sorted(each.preferred)[:8])}"
        for each in hints
    )
    return (
        f"every resource must fit the same NUMA nodes, but {places}",
        f"Free some on the same nodes, {relax}",
    )


def _most(counts: Mapping[int | None, int], width: int) -> int:
    return sum(sorted((number for node, number in counts.items() if node is not None), reverse=True)[:width])


def _name(demand: Demand) -> str:
    return f"{demand.resource}={demand.count}"


def _mask(nodes: Collection[int]) -> int:
    return sum(1 << node for node in nodes)


def _nodes(mask: int) -> frozenset[int]:
    return frozenset(node for node in range(mask.bit_length()) if mask >> node & 1)
