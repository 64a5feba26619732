"""Turns a scan and a config into offers."""

import os
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from device_plugin.config.schema import Config
from device_plugin.model.cpus import format_list, parse_list
from device_plugin.model.device import Device, address_order
from device_plugin.model.grant import DeviceNode, Grant
from device_plugin.model.host import Host
from device_plugin.model.inventory import Inventory, Offer
from device_plugin.node import pools
from device_plugin.node.discovery import discover_function
from device_plugin.vendors import FAMILIES


def inventory(host: Host, config: Config) -> Inventory:
    found = (device for function in host.functions for device in discover_function(host, config, function))
    return build(host, config, found)


def build(host: Host, config: Config, devices: Iterable[Device], *, simulated: bool = False) -> Inventory:
    """Pool the devices, which may include some that have left the bus."""
    ordered = sorted(devices, key=lambda device: address_order(device.address))
    memberships = pools.assign(config, ordered)
    on_bus = {function.address for function in host.functions}
    offers: dict[str, Offer] = {}
    not_offered: dict[str, str] = {}
    owners: dict[tuple[str, str], str] = {}
    notices = [*host.notices, *host.nvidia.notices]
    # A card that has left may have had an ID that the kernel has since given to another, which wins.
    for device in sorted(ordered, key=lambda device: device.address not in on_bus):
        pool = memberships[device.key]
        if isinstance(pool, str):
            not_offered[device.key] = pool
        elif reason := device.unusable or _missing_rdma(device, pool) or _group_conflict(device, ordered):
            not_offered[device.key] = reason
            if device.unusable or not device.nodes:
                notices.append(f"{device.address} is not offered: {reason.rstrip('.')}.")
        elif (owner := owners.setdefault((pool.resource, device.id), device.key)) != device.key:
            not_offered[device.key] = f"{owner} has the same ID, {device.id}. Reload the driver"
        else:
            try:
                offers[device.key] = _offer(host, config, device, pool, simulated)
            except OSError as error:
                not_offered[device.key] = f"its files cannot be read: {error}"
    return Inventory(
        numa_nodes=host.numa_nodes,
        cpus=host.cpus,
        devices=tuple(ordered),
        offers=tuple(offers[device.key] for device in ordered if device.key in offers),
        not_offered=not_offered,
        cordoned=_cordoned(config, ordered),
        notices=(*notices, *pools.idle_entries(config, ordered), *_absent_reserved_cpus(host, config)),
        labels=host.nvidia.labels,
        imex_major=host.nvidia.imex_major,
    )


def _offer(host: Host, config: Config, device: Device, pool: pools.Membership, simulated: bool) -> Offer:
    grant = FAMILIES[device.family].grant(host, config, device, pool.resource)
    return Offer(
        device=device,
        resource=pool.resource,
        ids=tuple(f"{device.replica_stem}{n}" for n in range(pool.replicas))
        if pool.replicas > 1
        else (device.id,),
        grant=_harmless(grant) if simulated else grant,
        one_per_container=pool.one_per_container,
        every_device=pool.every_device,
        hide_topology=pool.hide_topology,
        move_into_pod=pool.move_into_pod,
    )


def _harmless(grant: Grant) -> Grant:
    """Return a made-up device's grant, with nothing in it that the real host would have to have."""
    nodes = tuple(DeviceNode(node.path, os.devnull) for node in grant.nodes)
    return msgspec.structs.replace(grant, nodes=nodes, mounts=(), hooks=(), cdi_devices=())


def _missing_rdma(device: Device, pool: pools.Membership) -> str | None:
    if device.kind == "nic" and pool.resource == device.resource and not device.nodes:
        return "it waits for its RDMA driver. Load that driver and ib_uverbs on the host"
    return None


def _group_conflict(device: Device, devices: Sequence[Device]) -> str | None:
    """A VFIO node opens a whole IOMMU group, so only the group's first function is ever offered.

    That does not depend on pools or drivers, which could change while a container has the group.
    """
    if not device.attributes.get("vfio"):
        return None
    group = device.attributes["iommuGroup"]
    members = [other for other in devices if other.attributes.get("iommuGroup") == group]
    if members[0].key != device.key:
        return (
            f"it is in IOMMU group {group}, which goes whole to the container that gets {members[0].address}"
        )
    for other in members:
        if other.driver and not other.attributes.get("vfio"):
            return f"{other.address} is in its IOMMU group and bound to {other.driver}. Bind both to vfio-pci"
    return None


def _absent_reserved_cpus(host: Host, config: Config) -> Iterator[str]:
    online = {cpu.id for cpu in host.cpus}
    if config.cpu.enabled and (absent := parse_list(config.cpu.reserved or "") - online):
        yield (
            f"cpu.reserved names {format_list(absent)}, but the online CPUs are {format_list(online)}. "
            "Name CPUs of this host."
        )


def _cordoned(config: Config, devices: Sequence[Device]) -> frozenset[str]:
    named = [device for device in devices if device.address in config.cordon]
    groups = {device.attributes["iommuGroup"] for device in named if "iommuGroup" in device.attributes}
    opening_them = [
        device
        for device in devices
        if device.attributes.get("vfio") and device.attributes.get("iommuGroup") in groups
    ]
    return frozenset(device.key for device in (*named, *opening_them))
