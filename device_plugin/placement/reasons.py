"""Puts a choice of devices into words."""

from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter

from device_plugin.model.device import Device
from device_plugin.model.inventory import Offer
from device_plugin.placement.score import island_of

_PLACES = {"switch": "PCIe switch", "root": "root complex", "numa_node": "NUMA node"}


def explain(
    offers: Sequence[Offer],
    chosen: set[str],
    offered: set[str],
    *,
    got: Sequence[Device],
    spare: Sequence[Device],
    strategy: str,
) -> list[str]:
    picked = [offer for offer in offers if not chosen.isdisjoint(offer.ids)]
    devices = [offer.device for offer in picked]
    if not devices:
        return []
    room: Counter[int | None] = Counter()
    for offer in offers:
        room[offer.device.location.numa_node] += len(offered.intersection(offer.ids))
    partner = "card" if devices[0].kind == "nic" else "NIC"
    lines = []
    if any(offer.shared for offer in picked):
        busy = sum(len(set(offer.ids) - offered) for offer in picked)
        lines.append(f"On {count(len(devices), 'device')}, with {count(busy, 'other replica')} in use.")
    lines += _fabric(devices)
    lines.append(_numa_nodes(devices, room))
    lines += _group(devices)
    if got:
        lines.append(_pairs(devices, got, f"a {partner} of this container"))
    elif spare:
        lines.append(_pairs(devices, spare, f"a free {partner}"))
    if len(+room) > 1 and len(offered) > len(chosen):
        rule = "the fullest NUMA node that fits" if strategy == "pack" else "the emptiest NUMA node"
        free = ", ".join(f"{number} on {_node(node)}" for node, number in room.items())
        lines.append(f"Among equals, {strategy} takes {rule}. On offer: {free}.")
    return lines


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def name_nodes(nodes: Iterable[int]) -> str:
    *others, last = map(str, sorted(nodes))
    return f"NUMA nodes {', '.join(others)} and {last}" if others else f"NUMA node {last}"


def _node(node: int | None) -> str:
    return "no known node" if node is None else f"node {node}"


def _fabric(devices: Sequence[Device]) -> list[str]:
    cards = {device.address: device for device in devices}
    if len(cards) < 2 or not any(device.island or device.links for device in devices):
        return []
    islands = len({island_of(device) for device in devices})
    ends = sum(number for card in cards.values() for peer, number in card.links.items() if peer in cards)
    links = f", with {count(ends // 2, 'direct link')} between them" if ends > 1 else ""
    return [f"In {count(islands, 'fabric island')}{links}."]


def _numa_nodes(devices: Sequence[Device], room: Counter[int | None]) -> str:
    nodes = {device.location.numa_node for device in devices}
    known = {node for node in nodes if node is not None}
    if not known:
        return "The host reports no NUMA node for them."
    if len(nodes) == 1:
        return f"All on {name_nodes(known)}." if len(devices) > 1 else f"On {name_nodes(known)}."
    cause = f"no node has more than {max(room.values())} on offer"
    if max(room.values()) >= len(devices):
        cause = "one node would have lost on an earlier line of the order"
    return f"Across {name_nodes(known)}{' and an unknown one' if None in nodes else ''}: {cause}."


def _group(devices: Sequence[Device]) -> list[str]:
    if any(device.partition is not None for device in devices):
        return [f"Partitions of {count(len({device.address for device in devices}), 'card')}."]
    groups = {device.groups.get(len(devices)) for device in devices}
    if groups == {None}:
        return []
    if len(groups) == 1:
        return [f"A group that the vendor's collectives support: {groups.pop()}."]
    return ["Not a group that the vendor's collectives support."]


def _pairs(devices: Sequence[Device], partners: Sequence[Device], partner: str) -> str:
    shares, closer = [], 0
    for attribute, place in _PLACES.items():
        where = attrgetter(f"location.{attribute}")
        both = Counter(map(where, devices)) & Counter(map(where, partners))
        pairs = both.total() - both[None]
        if pairs > closer:
            shares.append(f"{pairs - closer} on the same {place}")
            closer = pairs
    return f"Paired with {partner}: {', '.join(shares)}." if shares else f"Not near {partner}."
