"""Whether each container's cards, NICs and CPUs sit as close together as this host allows."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import msgspec

from device_plugin.model.cpus import format_list
from device_plugin.model.device import Device
from device_plugin.model.holds import Claim, Hold
from device_plugin.model.inventory import Inventory
from device_plugin.node.snapshot import Snapshot
from device_plugin.placement.score import island_of

Place = Callable[[Device], Hashable]


class Container(msgspec.Struct, frozen=True, kw_only=True):
    pod_uid: str
    name: str | None  # None: only the API server could say which of the pod's containers use a claim.
    cards: tuple[Device, ...]
    nics: tuple[Device, ...]
    cpus: frozenset[int]
    problems: tuple[str, ...]
    aligned: bool | None  # None: the firmware names no NUMA node for one of its devices.
    prepared: bool  # False while one of its claims is allocated but not yet prepared.


class _Holding(msgspec.Struct):
    keys: set[str] = set()
    cpus: set[int] = set()
    prepared: bool = True


def containers(snapshot: Snapshot) -> list[Container]:
    """Judge every container that holds a device or an exclusive CPU."""
    judge = Judge(snapshot.inventory, snapshot.cpus.online - snapshot.cpus.reserved)
    devices = snapshot.inventory.devices_by_key
    found = []
    for (pod_uid, name), holding in _holdings(snapshot).items():
        held = [devices[key] for key in sorted(holding.keys) if key in devices]
        cards = tuple(device for device in held if device.kind != "nic")
        nics = tuple(device for device in held if device.kind == "nic")
        problems = tuple(judge.problems(cards, nics, frozenset(holding.cpus)))
        knowable = len(snapshot.inventory.numa_nodes) < 2 or None not in map(_numa_node, held)
        found.append(
            Container(
                pod_uid=pod_uid,
                name=name,
                cards=cards,
                nics=nics,
                cpus=frozenset(holding.cpus),
                problems=problems,
                aligned=False if problems else knowable or None,
                prepared=holding.prepared,
            )
        )
    return found


def users_of(snapshot: Snapshot, hold: Hold, pod_uid: str) -> list[str | None]:
    """Return the pod's containers that have the device, or one None where they are not known."""
    return _claim_users(snapshot, hold.claim, pod_uid) if hold.claim else [hold.container]


def _claim_users(snapshot: Snapshot, claim: Claim, pod_uid: str) -> list[str | None]:
    pod = snapshot.pods.get(pod_uid)
    return [name for name, claims in (pod.claims if pod else {}).items() if claim.name in claims] or [None]


def _holdings(snapshot: Snapshot) -> dict[tuple[str, str | None], _Holding]:
    holdings: dict[tuple[str, str | None], _Holding] = {}
    for hold in snapshot.holds:
        for uid in hold.pod_uids:
            for name in users_of(snapshot, hold, uid):
                holding = holdings.setdefault((uid, name), _Holding())
                holding.keys.add(hold.key)
                holding.prepared &= hold.claim is None or hold.claim.uid in snapshot.claims
    for claim in snapshot.claims.values():
        for uid, cpus in itertools.product(claim.pods, claim.cpus.values()):
            for name in _claim_users(snapshot, claim, uid):
                holdings.setdefault((uid, name), _Holding()).cpus.update(cpus)
    for pin in snapshot.pins:
        holdings.setdefault((pin.pod_uid, pin.container), _Holding()).cpus.update(pin.cpus)
    return holdings


class Judge:
    """Compares a set with the best of its size on the empty host, so what cannot be helped is no problem."""

    def __init__(self, inventory: Inventory, offered_cpus: frozenset[int]) -> None:
        self._resources = {offer.device.key: offer.resource for offer in inventory.offers}
        self._pools: dict[str, list[Device]] = {}
        for offer in inventory.offers:
            self._pools.setdefault(offer.resource, []).append(offer.device)
        self._cpu_nodes = {cpu.id: cpu.numa_node for cpu in inventory.cpus}
        self._cpu_room = Counter(self._cpu_nodes.get(cpu) for cpu in offered_cpus)

    def problems(
        self, cards: Sequence[Device], nics: Sequence[Device], cpus: frozenset[int]
    ) -> Iterator[str]:
        for chosen, pool in self._by_pool(cards):
            yield from _scattered("cards", chosen, pool)
        for chosen, pool in self._by_pool(nics):
            if cards:
                yield from itertools.islice(_unpaired(cards, chosen, pool), 1)  # The worst tells enough.
            else:
                yield from _scattered("NICs", chosen, pool)
        yield from self._distant_cpus(cpus, cards or nics)

    def _by_pool(self, devices: Iterable[Device]) -> Iterator[tuple[list[Device], list[Device]]]:
        chosen: dict[str, list[Device]] = {}
        for device in devices:
            if device.key in self._resources:
                chosen.setdefault(self._resources[device.key], []).append(device)
        return ((devices, self._pools[resource]) for resource, devices in chosen.items())

    def _distant_cpus(self, cpus: frozenset[int], devices: Sequence[Device]) -> Iterator[str]:
        used = Counter(self._cpu_nodes.get(cpu) for cpu in cpus)
        near = set(map(_numa_node, devices))
        if None in used or None in near:
            return
        if not devices:
            if len(used) > (needed := _fewest(len(cpus), self._cpu_room.values())):
                yield f"its {len(cpus)} CPUs span {_nodes(used)}, and would fit in {needed}"
        elif sum(used[node] for node in near) < min(len(cpus), sum(self._cpu_room[node] for node in near)):
            far = format_list(cpu for cpu in cpus if self._cpu_nodes[cpu] not in near)
            yield f"CPUs {far} are on {_nodes(used.keys() - near)}, and its devices on {_nodes(near)}"


def _scattered(noun: str, chosen: Sequence[Device], pool: Sequence[Device]) -> Iterator[str]:
    islands = set(map(island_of, chosen))
    if any(device.island for device in pool):
        if len(islands) > (needed := _fewest(len(chosen), Counter(map(island_of, pool)).values())):
            yield f"its {len(chosen)} {noun} span {len(islands)} fabric islands, and would fit in {needed}"
        else:  # Staying on the fabric comes first, even where it crosses NUMA nodes.
            pool = [device for device in pool if island_of(device) in islands]
    nodes = set(map(_numa_node, chosen))
    room = Counter(device.location.numa_node for device in pool if device.location.numa_node is not None)
    if None not in nodes and len(nodes) > (needed := _fewest(len(chosen), room.values())):
        yield f"its {len(chosen)} {noun} span {_nodes(nodes)}, and would fit in {needed}"


def _unpaired(cards: Sequence[Device], nics: Sequence[Device], pool: Sequence[Device]) -> Iterator[str]:
    near = set(map(_numa_node, cards))
    if None not in near and None not in map(_numa_node, nics):
        far = [nic for nic in nics if _numa_node(nic) not in near]
        if len(far) > max(0, len(nics) - sum(_numa_node(nic) in near for nic in pool)):
            names = ", ".join(nic.address for nic in far)
            subject = f"NIC {names} is" if len(far) == 1 else f"NICs {names} are"
            yield f"{subject} on {_nodes(map(_numa_node, far))}, and its cards on {_nodes(near)}"
        yield from _too_few_pairs("NUMA node", _numa_node, cards, nics, pool)
    yield from _too_few_pairs("PCIe switch", lambda device: device.location.switch, cards, nics, pool)


def _too_few_pairs(
    noun: str, place: Place, cards: Sequence[Device], nics: Sequence[Device], pool: Sequence[Device]
) -> Iterator[str]:
    # The partitions of one card share its way to a NIC.
    wanted = Counter(filter(lambda name: name is not None, {c.address: place(c) for c in cards}.values()))
    pairs = (wanted & Counter(map(place, nics))).total()
    possible = min(len(nics), (wanted & Counter(map(place, pool))).total())
    if pairs < possible:
        yield f"{pairs} of {possible} possible card and NIC pairs share a {noun}"


def _fewest(count: int, rooms: Iterable[int]) -> int:
    """Return how many of the rooms it takes to hold `count`."""
    return 1 + sum(total < count for total in itertools.accumulate(sorted(rooms, reverse=True)))


def _numa_node(device: Device) -> int | None:
    return device.location.numa_node


def _nodes(nodes: Iterable[int | None]) -> str:
    numbers = sorted({node for node in nodes if node is not None})
    return f"NUMA node{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"
