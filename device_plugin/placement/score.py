"""The order of preference, as one integer that adds up over sets of devices.

A set of devices is a bit mask, and the most preferred device has the highest bit. Each line of the order
has its own field in the score, so comparing two scores compares the lines in turn. The lowest field is the
mask itself: it breaks every tie, and the best score spells out the best set.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import attrgetter

import msgspec

from device_plugin.model.device import Device, Location, address_order

MAX_MESH = 8  # Cards. Uneven links are scored subset by subset.

Place = Callable[[Location], Hashable]


class Ask(msgspec.Struct, frozen=True, gc=False):
    """One request, in bit masks."""

    size: int  # Distinct devices, with those that it must include.
    free: int  # What it may add.
    must: int
    got: int  # Partners that the container has.
    spare: int  # Partners that are free.
    spread: bool
    key: int  # All of the above in one number, from `Scoring.key`.
    offered_ids: dict[int, int]  # By device bit. This and `cost` are empty unless devices are shared.
    cost: dict[int, int]


class Scope(msgspec.Struct, kw_only=True):
    """Devices that have something in common, and the score for taking some. Zero: the line does not apply."""

    mask: int
    rank: int  # The weight of its most important line.
    charge: int = 0  # For using it at all: an island, a NUMA node, a socket or a partitioned card.
    links: int = 0  # For each pair, where all pairs have the same links.
    mesh: dict[int, int] = {}  # For each subset, where they do not.
    partners: dict[int, tuple[int, int]] = {}  # By mask of partners: for pairing with one got, one spare.
    supported: int = 0  # For being exactly this set.
    fullness: int = 0  # For each ID that is offered in it.
    evenness: int = 0
    intact: int = 0

    def add_gains(self, gains: list[int], ask: Ask) -> None:
        """Add to `gains[i]` what one more device from here scores, after i others and the must-includes."""
        mask, most = self.mask, len(gains)
        held = (ask.must & mask).bit_count()
        for reach, (for_got, for_spare) in self.partners.items():
            if got := ask.got & reach:
                for i in range(min(most, got.bit_count() - held)):
                    gains[i] += for_got
            if spare := ask.spare & reach:
                for i in range(min(most, spare.bit_count() - held)):
                    gains[i] += for_spare
        if self.links:
            for i in range(most):
                gains[i] += self.links * (held + i)
        if self.supported and held < ask.size == mask.bit_count() <= held + most:
            gains[ask.size - held - 1] += self.supported
        charge = self.charge
        if self.fullness:
            if ask.offered_ids:
                room = sum(count for bit, count in ask.offered_ids.items() if bit & mask)
            else:
                room = (ask.free & mask).bit_count() + held
            if ask.spread:
                charge -= self.fullness * room
                for i in range(most):
                    gains[i] += self.evenness * (room - held - i)
            else:
                charge += self.fullness * room
        if self.intact and not ask.spread and ask.free & mask == mask:
            charge += self.intact
        if charge and most and not held:
            gains[0] -= charge


class Scoring:
    """The scopes of some devices and their possible partners, both given in order of `preference`."""

    def __init__(self, devices: Sequence[Device], partners: Sequence[Device], id_count: int) -> None:
        self._devices, self._partners = devices, partners
        self._shared = id_count > len(devices)
        self._scopes: dict[int, Scope] = {}
        self._group_sizes = {size for device in devices for size in device.groups}
        self.everything = (1 << len(devices)) - 1

        depth = max((len(device.location.switches) for device in devices), default=0)
        places: list[Place] = [attrgetter("switch"), attrgetter("root"), attrgetter("numa_node")]
        places += map(_inner_switch, range(1, depth))
        largest_total = max(id_count * len(devices), sum(sum(device.links.values()) for device in devices))
        width = largest_total.bit_length() + 2
        weights = (1 << len(devices) + width * line for line in itertools.count())

        # From the least important line to the most.
        intact, evenness, fullness = itertools.islice(weights, 3)
        for_spare = [next(weights) for _ in places][::-1]
        fewest_cards, supported = itertools.islice(weights, 2)
        nics = all(device.kind == "nic" for device in devices)
        for_got = [] if nics else [next(weights) for _ in places][::-1]
        sockets, nodes, links, islands, self.load_after_pairing = itertools.islice(weights, 5)
        for_got = for_got or [next(weights) for _ in places][::-1]
        self.load_first = next(weights)

        self._add_islands(islands, intact)
        self._add_links(links)
        self._add_numa_nodes(nodes, sockets, fullness, evenness)
        self._add_groups(supported, fewest_cards, intact)
        for place, got, spare in zip(places, for_got, for_spare, strict=True):
            self._add_partners(place, got, spare)
        # Every set takes the same number from the whole, so the whole decides nothing.
        self.scopes = [
            scope for scope in self._scopes.values() if scope.mask != self.everything or scope.mesh
        ]

    def key(self, size: int, free: int, must: int, got: int, spare: int, spread: bool) -> int:
        return self._pack(size if size in self._group_sizes else 0, free, must, got, spare, spread)

    def reads(self, mask: int, scopes: Sequence[Scope]) -> int:
        """Return the bits of a request's key on which these devices' score depends."""
        size, reach, spread = 0, 0, False
        for scope in scopes:
            size |= -1 if scope.supported else 0
            spread |= bool(scope.fullness or scope.intact)
            for partners in scope.partners:
                reach |= partners
        return self._pack(size, mask, mask, reach, reach, spread)

    def _pack(self, size: int, free: int, must: int, got: int, spare: int, spread: bool) -> int:
        own, other = len(self._devices), len(self._partners)
        return ((((size << 1 | spread) << own | must) << other | got) << other | spare) << own | free

    def _scope(self, mask: int, weight: int) -> Scope:
        if mask not in self._scopes:
            self._scopes[mask] = Scope(mask=mask, rank=weight)
        scope = self._scopes[mask]
        scope.rank = max(scope.rank, weight)
        return scope

    def _keep_intact(self, mask: int, weight: int) -> None:
        if mask.bit_count() > 1 and not self._shared:
            self._scope(mask, weight).intact = weight

    def _add_islands(self, weight: int, intact: int) -> None:
        if any(device.island for device in self._devices):
            for mask in masks_by(self._devices, island_of).values():
                self._scope(mask, weight).charge += weight
                self._keep_intact(mask, intact)

    def _add_links(self, weight: int) -> None:
        cards = masks_by(self._devices, attrgetter("address"))
        if len(cards) < len(self._devices):
            return  # Partitions do not use their card's links.
        # Both ends report a link, so one that only one end reports counts half.
        between: dict[int, int] = {}
        for device in self._devices:
            for peer, count in device.links.items():
                if count > 0 and peer in cards and peer != device.address:
                    pair = cards[device.address] | cards[peer]
                    between[pair] = between.get(pair, 0) + count
        meshes: list[int] = []
        for pair in between:
            joined = pair | sum(mesh for mesh in meshes if mesh & pair)
            meshes = [joined, *(mesh for mesh in meshes if not mesh & pair)]
        for mesh in meshes:
            counts = {between.get(a | b, 0) for a, b in itertools.combinations(bits(mesh), 2)}
            if len(counts) == 1:
                self._scope(mesh, weight).links = weight * counts.pop()
            elif mesh.bit_count() <= MAX_MESH:
                totals = {0: 0}
                for card in bits(mesh):
                    for subset, total in list(totals.items()):
                        added = sum(between.get(card | other, 0) for other in bits(subset))
                        totals[subset | card] = total + weight * added
                self._scope(mesh, weight).mesh = totals

    def _add_numa_nodes(self, nodes: int, sockets: int, fullness: int, evenness: int) -> None:
        for mask in masks_by(self._devices, attrgetter("location.numa_node")).values():
            scope = self._scope(mask, nodes)
            scope.charge += nodes
            scope.fullness, scope.evenness = fullness, evenness
        for mask in masks_by(self._devices, attrgetter("location.socket")).values():
            self._scope(mask, sockets).charge += sockets

    def _add_groups(self, supported: int, fewest_cards: int, intact: int) -> None:
        for size in self._group_sizes:
            for name, mask in masks_by(self._devices, _group_of(size)).items():
                if name is not None and mask.bit_count() == size:
                    self._scope(mask, supported).supported = supported
                    self._keep_intact(mask, intact)
        if any(device.partition is not None for device in self._devices):
            for mask in masks_by(self._devices, attrgetter("address")).values():
                self._scope(mask, fewest_cards).charge += fewest_cards
                self._keep_intact(mask, intact)

    def _add_partners(self, place: Place, for_got: int, for_spare: int) -> None:
        reaches = masks_by(self._partners, lambda device: place(device.location))
        for name, mask in masks_by(self._devices, lambda device: place(device.location)).items():
            if name is not None and name in reaches:
                partners = self._scope(mask, for_got).partners
                got, spare = partners.get(reaches[name], (0, 0))
                partners[reaches[name]] = got + for_got, spare + for_spare


def preference(device: Device) -> tuple[object, ...]:
    """Sort by the last line of the order: the lowest NUMA node, then the lowest address."""
    node, partition = device.location.numa_node, device.partition or ""
    return node is None, node, address_order(device.address), len(partition), partition


def island_of(device: Device) -> str:
    """A card outside every fabric is an island by itself."""
    return device.island or device.address


def masks_by(devices: Sequence[Device], name_of: Callable[[Device], Hashable]) -> dict[Hashable, int]:
    masks: dict[Hashable, int] = {}
    for index, device in enumerate(reversed(devices)):
        name = name_of(device)
        masks[name] = masks.get(name, 0) | 1 << index
    return masks


def bits(mask: int) -> Iterator[int]:
    """Yield the set bits, highest first."""
    while mask:
        bit = 1 << mask.bit_length() - 1
        yield bit
        mask ^= bit


def _inner_switch(depth: int) -> Place:
    return lambda location: location.switches[: depth + 1] if len(location.switches) > depth else None


def _group_of(size: int) -> Callable[[Device], Hashable]:
    return lambda device: (device.family, device.groups[size]) if size in device.groups else None
