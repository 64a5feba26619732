"""What one container would get: the kubelet's part of the choice, and then the agent's."""

from collections import Counter
from collections.abc import Mapping, Sequence

import msgspec

from device_plugin.model.cpus import format_list
from device_plugin.model.grant import merge
from device_plugin.model.inventory import Inventory, Offer
from device_plugin.placement.admission import Demand, Policy, Rejection, admit, kubelet_offer
from device_plugin.placement.cpus import choose_cpus
from device_plugin.placement.devices import Layout, Strategy
from device_plugin.placement.reasons import count, name_nodes


class Request(msgspec.Struct, frozen=True, kw_only=True):
    devices: Mapping[str, int]  # By a resource that the host offers.
    cpus: int = 0
    in_use: frozenset[str] = frozenset()  # IDs.
    reserved_cpus: frozenset[int] = frozenset()
    static_cpus: bool = False  # The kubelet's CPU manager picks the CPUs.
    policy: Policy = "none"
    strategy: Strategy = "pack"


class PlannedDevice(msgspec.Struct, frozen=True, rename="camel"):
    id: str
    address: str
    numa_node: int | None


class PlannedResource(msgspec.Struct, frozen=True):
    resource: str
    devices: list[PlannedDevice]
    why: list[str]


class PlannedCpus(msgspec.Struct, frozen=True):
    count: int
    cpus: str | None  # None: the kubelet picks them.
    why: list[str]


class Plan(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    policy: Policy
    kubelet_numa_nodes: list[int] | None  # What the kubelet keeps the container to.
    resources: list[PlannedResource]
    cpu: PlannedCpus | None
    env: dict[str, str]


def plan(inventory: Inventory, request: Request) -> Plan | Rejection:
    offer_of = {(offer.resource, id_): offer for offer in inventory.offers for id_ in offer.ids}
    free: dict[str, dict[str, int | None]] = {offer.resource: {} for offer in inventory.offers}
    taken = {offer.device.key for offer in inventory.offers}
    for (resource, id_), offer in offer_of.items():
        if id_ not in request.in_use and offer.device.key not in inventory.cordoned:
            free[resource][id_] = _hint(offer)
            taken.discard(offer.device.key)
        if offer.one_per_container and request.devices.get(resource, 0) > 1:
            return Rejection(
                f"the config allows a container only one {resource}",
                "Ask for 1, or turn off sharing.timeSlicing.failRequestsGreaterThanOne",
            )
    nodes = admit(
        _demands(inventory, request, free), [node.id for node in inventory.numa_nodes], request.policy
    )
    if isinstance(nodes, Rejection):
        return nodes

    layout = Layout(inventory.offers)
    nics = {offer.resource for offer in inventory.offers if offer.device.kind == "nic"}
    granted: list[Offer] = []
    resources = []
    for resource in sorted(request.devices, key=lambda resource: (resource in nics, resource)):
        size, strategy, held = request.devices[resource], request.strategy, frozenset(taken)
        offered = kubelet_offer(nodes, free[resource], size)
        got = {offer.device.key for offer in granted}
        ids = layout.choose(
            resource, size, offered.available, offered.must_include, got=got, taken=held, strategy=strategy
        )
        why = layout.explain(resource, ids, offered.available, got=got, taken=held, strategy=strategy)
        if nodes and ids and not offered.asks:
            why.insert(
                0, f"Exactly enough are free on {name_nodes(nodes)}, so the kubelet does not ask the agent."
            )
        elif nodes and offered.must_include:
            why.insert(
                0, f"The kubelet insists on the {len(offered.must_include)} free on {name_nodes(nodes)}."
            )
        devices = [offer_of[resource, id_].device for id_ in ids]
        planned = [
            PlannedDevice(i, d.address, d.location.numa_node) for i, d in zip(ids, devices, strict=True)
        ]
        resources.append(PlannedResource(resource, planned, why))
        granted += (offer_of[resource, id_] for id_ in ids)
    return Plan(
        policy=request.policy,
        kubelet_numa_nodes=None if nodes is None else sorted(nodes),
        resources=resources,
        cpu=_cpus(inventory, request, granted, nodes) if request.cpus else None,
        env=merge(offer.grant for offer in granted).env,
    )


def _hint(offer: Offer) -> int | None:
    return None if offer.hide_topology else offer.device.location.numa_node


def _demands(
    inventory: Inventory, request: Request, free: Mapping[str, Mapping[str, int | None]]
) -> list[Demand]:
    demands = []
    for resource, size in request.devices.items():
        listed = Counter(
            _hint(offer) for offer in inventory.offers if offer.resource == resource for _ in offer.ids
        )
        demands.append(
            Demand(resource=resource, count=size, listed=listed, free=Counter(free[resource].values()))
        )
    # The kubelet aligns CPUs only when it assigns them.
    node_of = {cpu.id: cpu.numa_node if request.static_cpus else None for cpu in inventory.cpus}
    unreserved = Counter(node for cpu, node in node_of.items() if cpu not in request.reserved_cpus)
    cpus = Demand(
        resource="cpu", count=request.cpus, listed=Counter(node_of.values()), free=unreserved, cpus=True
    )
    return [*demands, cpus]


def _cpus(
    inventory: Inventory, request: Request, granted: Sequence[Offer], nodes: frozenset[int] | None
) -> PlannedCpus:
    if request.static_cpus:
        where = f"from {name_nodes(nodes)} first" if nodes else "without regard to the devices"
        return PlannedCpus(request.cpus, None, [f"The kubelet's static CPU manager picks them, {where}."])
    near = {node for offer in granted if (node := offer.device.location.numa_node) is not None}
    free = frozenset(cpu.id for cpu in inventory.cpus) - request.reserved_cpus
    chosen = choose_cpus(
        inventory.cpus, inventory.numa_nodes, free, request.cpus, near=near, strategy=request.strategy
    )
    cpus = [cpu for cpu in inventory.cpus if cpu.id in (chosen or ())]
    used = {cpu.numa_node for cpu in cpus if cpu.numa_node is not None}
    if not near:
        reason = f"chosen by {request.strategy}"
    else:
        reason = "beside the devices" if used <= near else "as too few are free beside the devices"
    why = [f"On {name_nodes(used)}, {reason}."] if used else []
    cores = count(len({cpu.core for cpu in cpus}), "core")
    why.append(f"They are on {cores}. Reserved: {format_list(request.reserved_cpus) or 'none'}.")
    return PlannedCpus(request.cpus, format_list(cpu.id for cpu in cpus), why)
