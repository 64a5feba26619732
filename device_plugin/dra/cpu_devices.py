"""CPUs as DRA devices: a group whose capacity claims share, or one device for each CPU."""

import re
from collections.abc import Iterable, Sequence

from device_plugin.cluster.client import Json
from device_plugin.dra import attributes, names
from device_plugin.dra.publisher import Pools, in_slices
from device_plugin.model.cpus import Cpu
from device_plugin.node.snapshot import Snapshot

CAPACITY = "dra.cpu/cpu"

_NAME = re.compile(r"cpu-[0-9]{1,4}|cpus-machine|cpus-(numa|socket)-([0-9]{1,9}|unknown)")


def pools(snapshot: Snapshot, node_name: str, *, grouped: bool) -> Pools:
    config, offered = snapshot.config.cpu, snapshot.cpus.offered
    if config.source != "claims":
        return {}
    # The scheduler counts only what it allocated under a device's present name.
    held_as: dict[int, set[str]] = {
        cpu: {share.name for share in claim.shares if share.request == request}
        for claim in snapshot.claims.values()
        for request, cpus in claim.cpus.items()
        for cpu in cpus
    } | {cpu: set() for pin in snapshot.pins for cpu in pin.cpus}
    members: dict[str, list[Cpu]] = {}
    # Threads of a core, then cores of a cache, stand together, so that the scheduler's first fit is good.
    for cpu in sorted(snapshot.inventory.cpus, key=lambda c: (c.numa_node or 0, c.l3 or 0, c.core, c.id)):
        name = _names(cpu)[config.group_by if grouped else "cpu"]
        if cpu.id in offered and name in held_as.get(cpu.id, [name]):
            members.setdefault(name, []).append(cpu)
    has_smt = any(cpu.id != cpu.core for cpu in snapshot.inventory.cpus)
    devices = [_device(name, cpus, has_smt) for name, cpus in members.items()]
    if grouped:
        # The scheduler of 1.34 checks a request's capacity against the first device of the slice.
        return {names.node_pool(node_name, device["name"]): [[device]] for device in devices}
    return {names.node_pool(node_name, "cpus"): in_slices(devices)} if devices else {}


def is_cpu_device(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def is_group(name: str) -> bool:
    return name.startswith("cpus-")


def cpus_of(name: str, cpus: Iterable[Cpu]) -> list[Cpu]:
    """Return the CPUs behind a name, however they are grouped now."""
    return [cpu for cpu in cpus if name in _names(cpu).values()]


def attributes_of(name: str, cpus: Sequence[Cpu], has_smt: bool = False) -> Json:
    numa_node = _common(cpu.numa_node for cpu in cpus)
    values: dict[str, attributes.Value] = {
        "type": "cpu",
        "family": "cpu",
        "partition": False,
        attributes.NUMA_NODE: numa_node,
        "dra.net/numaNode": numa_node,
        "dra.cpu/numaNodeID": numa_node,
        "dra.cpu/socketID": _common(cpu.socket for cpu in cpus),
        "dra.cpu/numCPUs": len(cpus),
        "dra.cpu/smtEnabled": has_smt,
    }
    if cpus and not is_group(name):
        values |= {
            "dra.cpu/cpuID": cpus[0].id,
            "dra.cpu/coreID": cpus[0].core,
            "dra.cpu/cacheL3ID": cpus[0].l3,
        }
    return attributes.typed(values)


def _device(name: str, cpus: Sequence[Cpu], has_smt: bool) -> Json:
    capacity: Json = {"value": str(len(cpus))}
    device = {
        "name": name,
        "attributes": attributes_of(name, cpus, has_smt),
        "capacity": {CAPACITY: capacity},
    }
    if not is_group(name):
        return device
    # The API server refuses a range whose first step is past the capacity.
    whole = {"validRange": {"min": "1", "step": "1"}} if len(cpus) > 1 else {"validValues": ["1"]}
    capacity["requestPolicy"] = {"default": "1", **whole}
    return device | {"allowMultipleAllocations": True}


def _names(cpu: Cpu) -> dict[str, str]:
    """Return the name of the CPU's device under each way of grouping."""
    return {
        "cpu": f"cpu-{cpu.id}",
        "numa": f"cpus-numa-{'unknown' if cpu.numa_node is None else cpu.numa_node}",
        "socket": f"cpus-socket-{'unknown' if cpu.socket is None else cpu.socket}",
        "machine": "cpus-machine",
    }


def _common(values: Iterable[int | None]) -> int | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None
