"""Offers for made-up hosts."""

from itertools import combinations

from device_plugin.model.device import Device, Location
from device_plugin.model.grant import Grant
from device_plugin.model.inventory import Offer

CARD, NIC = "example.com/card", "rdma/nic"


def address(bus, function=0):
    return f"{bus // 256:04x}:{bus % 256:02x}:{function // 8:02x}.{function % 8}"


def offer(
    bus, node=None, *, resource=CARD, replicas=1, function=0, socket=None, root=None, switches=(), **more
):
    where = Location(
        address=address(bus, function), numa_node=node, socket=socket, root=root, switches=switches
    )
    kind = "nic" if resource == NIC else "gpu"
    name = where.address + (f"/{more['partition']}" if more.get("partition") else "")
    device = Device(id=name, family=kind, kind=kind, location=where, model="made up", **more)
    ids = (name,) if replicas == 1 else tuple(f"{name}::{number}" for number in range(replicas))
    return Offer(device=device, resource=resource, ids=ids, grant=Grant())


def ids(offers, resource=CARD):
    return [id_ for each in offers if each.resource == resource for id_ in each.ids]


def module_groups(module):
    return {2: f"pair {module // 2}", 4: f"quad {module // 4}"}


def reference():
    """Eight cards whose modules disagree with their addresses, each with a NIC on its switch."""
    modules = {0x18: 6, 0x3C: 7, 0x4B: 4, 0x5D: 5, 0x9A: 2, 0xBB: 3, 0xCA: 0, 0xDB: 1}
    offers = []
    for bus, module in modules.items():
        node = int(bus > 0x80)
        where = {"socket": node, "root": f"root {bus}", "switches": (f"switch {bus}",)}
        offers.append(offer(bus, node, groups=module_groups(module), **where))
        offers.append(offer(bus + 1, node, resource=NIC, **where))
    return offers


def regular(cards, nodes, *, per_switch=1, partitions=0, replicas=1, vfs=1, island=0, groups=False):
    """Cards spread evenly over NUMA nodes and two sockets, with a NIC for each."""
    offers = []
    for card in range(cards):
        node = card * nodes // cards if nodes else None
        switch = card // per_switch
        socket = node * 2 // nodes if nodes else None
        where = {"socket": socket, "root": f"root {switch}", "switches": (f"switch {switch}",)}
        more = {"island": f"island {card // island}" if island else None}
        more["groups"] = module_groups(card) if groups else {}
        for partition in map(str, range(partitions)) if partitions else [None]:
            offers.append(offer(2 * card, node, partition=partition, replicas=replicas, **where, **more))
        offers += [offer(2 * card + 1, node, resource=NIC, function=vf, **where) for vf in range(vfs)]
    return offers


def random_host(rng, most_cards=9):
    """A small host on which anything may cross anything."""
    nodes = rng.choice([[None], [0], [0, 1], [0, 1], [0, 1, 2, 3], [0, 2, None]])
    tidy = rng.random() < 0.6

    def somewhere():
        node = rng.choice(nodes)
        root = f"{node if tidy else ''}/{rng.randrange(2)}"
        switches = tuple(f"{root}/{depth}/{rng.randrange(2)}" for depth in range(rng.choice([0, 1, 1, 2, 3])))
        socket = None if node is None else node // 2
        return {"node": node, "socket": socket, "root": rng.choice([root] * 5 + [None]), "switches": switches}

    kind = rng.choice(["plain", "groups", "islands", "mesh", "bridges", "partitions", "replicas", "all"])
    count = rng.randint(1, {"partitions": 4, "replicas": 5, "mesh": 8, "all": 5}.get(kind, most_cards))
    buses = rng.sample(range(200), count + rng.randint(0, 7))
    modules = rng.sample(range(count + 1), count)
    links = {bus: {} for bus in buses}
    if kind in ("mesh", "all"):
        for a, b in combinations(buses[:count], 2):
            if rng.random() < 0.5:
                links[a][address(b)] = rng.randint(1, 2)
                links[b][address(a)] = rng.choice([links[a][address(b)]] * 4 + [0])
    width = rng.choice([2, 4])
    offers = []
    for index, (bus, module) in enumerate(zip(buses, modules, strict=False)):
        more = somewhere() | {"links": links[bus]}
        if kind in ("groups", "all"):
            more["groups"] = module_groups(module)
        if kind in ("islands", "partitions", "all"):
            more["island"] = rng.choice([None, "a", "b", "c"]) if width == 2 else None
        if kind == "bridges":
            more["island"] = str(index // width)
            more["links"] = {address(buses[i]): 6 for i in range(count) if i // width == index // width}
        if kind in ("replicas", "all"):
            more["replicas"] = rng.randint(1, 3)
        parts = rng.randint(1, 3) if kind == "partitions" else 0
        offers += [offer(bus, partition=part, **more) for part in [*map(str, range(parts))] or [None]]
    replicas = rng.choice([1, 1, 1, 2])
    offers += [
        offer(bus, resource=NIC, replicas=replicas, **somewhere()) for bus in buses[count:][: 8 // replicas]
    ]
    rng.shuffle(offers)
    return offers
