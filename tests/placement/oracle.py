"""The order of preference, written out plainly and applied to every subset."""

from collections import Counter
from itertools import combinations


def choose(offers, resource, size, available, must=(), *, got=(), taken=frozenset(), strategy="pack"):
    """Return how many IDs the best set has of each device."""
    own = [offer for offer in offers if offer.resource == resource]
    nics = own[0].device.kind == "nic"
    partners = [offer.device for offer in offers if (offer.device.kind == "nic") != nics]
    has = [device for device in partners if device.key in got]
    spare = [device for device in partners if device.key not in got and device.key not in taken]
    ids = {offer.device.key: offer.ids for offer in own}
    devices = [offer.device for offer in own]
    offered = {*available, *must}
    pairing_first = nics and bool(has)

    if nics and not has:
        included = [device for device in devices if set(ids[device.key]) & set(must)]
        others = [device for device in devices if set(ids[device.key]) & offered and device not in included]
        nodes = {device.location.numa_node for device in included + others}
        near = {card.key for card in spare if card.location.numa_node in nodes}
        wanted = min(len(near), len(included) + min(len(others), max(0, size - len(must))))
        as_ids = {card.key: (card.key,) for card in partners}
        cards = _best(partners, as_ids, wanted, near, (), included, others, strategy, False)
        has = [card for card in spare if card.key in cards]
        spare = [card for card in spare if card.key not in cards]
    return _best(devices, ids, size, offered, must, has, spare, strategy, pairing_first)


def _best(devices, ids, size, offered, must, has, spare, strategy, pairing_first):
    device_of = {id_: device for device in devices for id_ in ids[device.key]}
    shared = len(device_of) > len(devices)
    room = Counter(device_of[id_].location.numa_node for id_ in offered)
    intact = [] if shared else [g for g in _groups(devices) if all(ids[key][0] in offered for key in g)]

    def rank(added):
        chosen = [*must, *added]
        keys = {device_of[id_].key for id_ in chosen}
        picked = [device for device in devices if device.key in keys]
        loads = [sum(id_ in chosen or id_ not in offered for id_ in ids[device.key]) for device in devices]
        replicas = (-len(picked), sum(load * load for load in loads))
        islands = {d.island or d.address for d in picked} if any(d.island for d in devices) else ()
        links = sum(a.links.get(b.address, 0) for a in picked for b in picked if a.address != b.address)
        if len({device.address for device in devices}) < len(devices):
            links = 0
        nodes = Counter(device.location.numa_node for device in picked)
        locality = (len(islands), -links, len(nodes), len({device.location.socket for device in picked}))
        pairs = _pairs(picked, has)
        supported = keys in _vendor_groups(devices)
        cards = len({d.address for d in picked}) if any(d.partition is not None for d in devices) else 0
        if strategy == "pack":
            fit = (sum(room[node] for node in nodes), sum(bool(group & keys) for group in intact))
        else:
            fit = (-sum(room[node] for node in nodes), sum((room[node] - nodes[node]) ** 2 for node in room))
        if pairing_first:
            first = (pairs, replicas, locality)
        elif devices[0].kind == "nic":
            first = (replicas, pairs, locality)
        else:
            first = (replicas, locality, pairs)
        last = sorted(_position(device_of[id_]) for id_ in chosen)
        return first, not supported, cards, _pairs(picked, spare), fit, last

    options = combinations(sorted(set(offered) - set(must)), max(0, size - len(must)))
    best = min(options, key=rank) if devices else ()
    return Counter(device_of[id_].key for id_ in (*must, *best))


def _position(device):
    node = device.location.numa_node
    return 1000 if node is None else node, device.address, int(device.partition or 0)


def _pairs(devices, partners):
    """Pair one to one at each level, and return the counts negated, so that less is better."""
    levels = [lambda at: at.switch, lambda at: at.root, lambda at: at.numa_node]
    levels += [lambda at, n=n: at.switches[:n] if len(at.switches) >= n else None for n in (2, 3)]
    counts = []
    for level in levels:
        unpaired = [level(partner.location) for partner in partners]
        for device in devices:
            if level(device.location) is not None and level(device.location) in unpaired:
                unpaired.remove(level(device.location))
        counts.append(len(unpaired) - len(partners))
    return counts


def _vendor_groups(devices):
    members = {}
    for device in devices:
        for group in device.groups.items():
            members.setdefault(group, set()).add(device.key)
    return [keys for (size, _), keys in members.items() if len(keys) == size]


def _groups(devices):
    groups = _vendor_groups(devices)
    groups += [{d.key for d in devices if d.island == device.island} for device in devices if device.island]
    groups += [{d.key for d in devices if d.address == device.address} for device in devices]
    return {frozenset(group) for group in groups if len(group) > 1}
