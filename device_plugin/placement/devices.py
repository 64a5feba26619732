"""Chooses the best-connected devices. `score` holds the order of preference, and `search` applies it."""

import heapq
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property
from itertools import repeat, zip_longest
from operator import attrgetter
from typing import Literal

from device_plugin.model.device import Device
from device_plugin.model.inventory import Offer
from device_plugin.placement import reasons, tree
from device_plugin.placement.score import Ask, Scoring, bits, island_of, masks_by, preference

Strategy = Literal["pack", "spread"]
_NOT_SHARED: dict[int, int] = {}


class Layout:
    """Every offer on a node. A resource is compiled when it is first asked for."""

    def __init__(self, offers: Sequence[Offer]) -> None:
        self._offers = sorted(offers, key=lambda offer: preference(offer.device))
        self._resources: dict[str, _Resource] = {}

    def choose(
        self,
        resource: str,
        size: int,
        available: Collection[str],
        must_include: Collection[str] = (),
        *,
        got: Collection[str] = (),
        taken: frozenset[str] = frozenset(),
        strategy: Strategy = "pack",
    ) -> list[str]:
        """Return `size` IDs, with every one of `must_include` even if those are more.

        `got` holds the keys of the devices that the container has of other resources, and `taken` the keys of
        those that are not free to be partners.
        """
        pool = self._resource(resource)
        choose = pool.choose_replicas if pool.shared else pool.choose_devices
        return choose(size, set(available), set(must_include), got, taken, strategy == "spread")

    def order(self, resource: str) -> list[str]:
        """Return all IDs, so that the first few that are free make a good set."""
        pool = self._resource(resource)
        devices = _neighbours_together(pool.devices)
        if pool.nics:  # They follow their cards, so that the first of each make a pair.
            cards = _neighbours_together(pool.partners)
            switches = list(dict.fromkeys(card.location.switch for card in cards if card.location.switch))
            places: dict[str | None, int] = {switch: place for place, switch in enumerate(switches)}
            devices.sort(key=lambda nic: places.get(nic.location.switch, len(places)))
        ids = {offer.device.key: offer.ids for offer in pool.offers}
        rounds = zip_longest(*(ids[device.key] for device in devices))
        return [id_ for replicas in rounds for id_ in replicas if id_ is not None]

    def explain(
        self,
        resource: str,
        chosen: Collection[str],
        available: Collection[str],
        *,
        got: Collection[str] = (),
        taken: frozenset[str] = frozenset(),
        strategy: Strategy = "pack",
    ) -> list[str]:
        """Say in a few lines how a set does on each line of the order that applies to it."""
        pool = self._resource(resource)
        return reasons.explain(
            pool.offers,
            set(chosen),
            {*available, *chosen},
            got=[device for device in pool.partners if device.key in got],
            spare=[device for device in pool.partners if device.key not in got and device.key not in taken],
            strategy=strategy,
        )

    def _resource(self, name: str) -> "_Resource":
        if name not in self._resources:
            offers = [offer for offer in self._offers if offer.resource == name]
            nics = all(offer.device.kind == "nic" for offer in offers)
            others = [offer.device for offer in self._offers if offer.resource != name]
            self._resources[name] = _Resource(offers, [d for d in others if (d.kind == "nic") != nics])
        return self._resources[name]


class _Chooser:
    """The choice among some devices, in bit masks."""

    def __init__(self, devices: Sequence[Device], partners: Sequence[Device], id_count: int) -> None:
        self.scoring = Scoring(devices, partners, id_count)
        self._root = tree.build(self.scoring, remember=id_count == len(devices))

    def best(
        self,
        size: int,
        free: int,
        must: int,
        got: int,
        spare: int,
        spread: bool,
        offered_ids: dict[int, int] = _NOT_SHARED,
        cost: dict[int, int] = _NOT_SHARED,
    ) -> int:
        need = size - must.bit_count()
        if need <= 0:
            return must
        if need >= free.bit_count():
            return must | free
        key = self.scoring.key(size, free, must, got, spare, spread)
        ask = Ask(size, free, must, got, spare, spread, key, offered_ids, cost)
        return must | self._root.best(ask, need) & free


class _Resource:
    """Translates between one resource's IDs and bit masks."""

    def __init__(self, offers: Sequence[Offer], partners: Sequence[Device]) -> None:
        self.offers, self.partners = offers, partners
        self.devices = [offer.device for offer in offers]
        self.shared = any(offer.shared for offer in offers)
        self.nics = all(device.kind == "nic" for device in self.devices)
        self._ids = {1 << index: offer.ids for index, offer in enumerate(reversed(offers))}
        self._bit = {id_: bit for bit, ids in self._ids.items() for id_ in ids}
        self._partner_bit = {device.key: 1 << index for index, device in enumerate(reversed(partners))}
        self._all_partners = (1 << len(partners)) - 1

    def choose_devices(
        self,
        size: int,
        available: set[str],
        included: set[str],
        got: Collection[str],
        taken: frozenset[str],
        spread: bool,
    ) -> list[str]:
        must = sum(map(self._bit.__getitem__, included))
        free = sum(map(self._bit.__getitem__, available)) & ~must
        paired, spare = self._partner_masks(got, taken)
        if self.nics and spare and not paired:
            paired = self._likely_cards(size, free, must, spare, spread)
        if self.nics and paired:
            must |= self._certain_nics(size, free, must, paired)
        chosen = self._chooser.best(size, free & ~must, must, paired, spare & ~paired, spread)
        return [self._ids[bit][0] for bit in bits(chosen)]

    def choose_replicas(
        self,
        size: int,
        available: set[str],
        included: set[str],
        got: Collection[str],
        taken: frozenset[str],
        spread: bool,
    ) -> list[str]:
        available -= included
        left = Counter(map(self._bit.__getitem__, available))
        held = Counter(map(self._bit.__getitem__, included))
        load = {bit: len(self._ids[bit]) - count for bit, count in left.items()}
        must = sum(held)
        free = sum(left) & ~must
        need = max(0, min(size - len(included), len(available)))
        distinct = len(held) + min(need, free.bit_count())

        paired, spare = self._partner_masks(got, taken)
        scoring = self._chooser.scoring
        weight = scoring.load_after_pairing if self.nics and paired else scoring.load_first
        if self.nics and spare and not paired:
            paired = self._likely_cards(distinct, free, must, spare, spread)
        cost = {bit: weight * count for bit, count in load.items()}
        chosen = self._chooser.best(distinct, free, must, paired, spare & ~paired, spread, left + held, cost)

        counts = Counter(bits(chosen & free))
        if further := need - len(counts):  # Every device is in already: level their loads.
            slots = (zip(range(load[b] + counts[b], len(self._ids[b])), repeat(-b)) for b in left)
            counts.update(-bit for (_, bit), _ in zip(heapq.merge(*slots), range(further), strict=False))
        ids: list[str] = []
        for bit in bits(chosen):
            if bit in held:
                ids += filter(included.__contains__, self._ids[bit])
            offered = filter(available.__contains__, self._ids[bit])
            ids += [next(offered) for _ in range(counts[bit])]
        return ids

    def _partner_masks(self, got: Collection[str], taken: frozenset[str]) -> tuple[int, int]:
        if not self.partners:
            return 0, 0
        paired = _mask(self._partner_bit, set(got)) if got else 0
        return paired, self._all_partners & ~(paired | _mask(self._partner_bit, taken))

    def _likely_cards(self, size: int, free: int, must: int, spare: int, spread: bool) -> int:
        """Return the cards that the container would get, had it asked for as many of them before its NICs."""
        near = sum(cards for nics, cards in self._by_numa_node if nics & (free | must))
        return self._card_chooser.best(size, spare & near, 0, must, free, spread)

    def _certain_nics(self, size: int, free: int, must: int, cards: int) -> int:
        """A shortcut: if the request has room for every pair, NICs with no rival on their switch are in."""
        certain, room = 0, size - must.bit_count()
        for nics, reach in self._by_switch:
            if reach & cards and (rivals := nics & free):
                unpaired = (reach & cards).bit_count() - (nics & must).bit_count()
                if rivals.bit_count() <= unpaired:
                    certain |= rivals
                elif unpaired > 0:
                    room -= unpaired
        return certain if certain.bit_count() <= room else 0

    @cached_property
    def _chooser(self) -> _Chooser:
        return _Chooser(self.devices, self.partners, len(self._bit))

    @cached_property
    def _card_chooser(self) -> _Chooser:
        return _Chooser(self.partners, self.devices, len(self.partners))

    @cached_property
    def _by_numa_node(self) -> list[tuple[int, int]]:
        return list(self._with_partners("location.numa_node").values())

    @cached_property
    def _by_switch(self) -> list[tuple[int, int]]:
        return [masks for switch, masks in self._with_partners("location.switch").items() if switch]

    def _with_partners(self, place: str) -> dict[Hashable, tuple[int, int]]:
        own, partners = (masks_by(devices, attrgetter(place)) for devices in (self.devices, self.partners))
        return {name: (mask, partners.get(name, 0)) for name, mask in own.items()}


def _mask(bit_of: Mapping[str, int], keys: Collection[str]) -> int:
    return sum(filter(None, map(bit_of.get, keys)))


def _neighbours_together(devices: Sequence[Device]) -> list[Device]:
    """Sort so that each island, NUMA node, group and switch is in one run, as far as they nest."""
    has_islands = any(device.island for device in devices)
    first_seen: dict[tuple[object, ...], int] = {}

    def place(device: Device) -> list[int]:
        where = device.location
        groups = [name for _, name in sorted(device.groups.items(), reverse=True)]
        path = (has_islands and island_of(device), where.socket, where.numa_node, *groups, where.switch)
        return [first_seen.setdefault(path[: end + 1], len(first_seen)) for end in range(len(path))]

    return sorted(devices, key=place)
