"""Which resource each device belongs to: `pools` first, then `resourceList`, then its default."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

import msgspec

from device_plugin.config.schema import Config, Pool, SlicedResource
from device_plugin.config.sriov import matching_selectors
from device_plugin.model.device import Device
from device_plugin.model.errors import UserError

MAX_IDS = 32_768  # Of one resource: its list must fit the 4 MiB that the kubelet accepts as one message.

_ONE_PROCESS = "A Gaudi card admits one process at a time."
_ONE_OWNER = "A VFIO device has one owner at a time."


class Membership(msgspec.Struct, frozen=True, kw_only=True):
    resource: str
    replicas: int = 1
    one_per_container: bool = False
    every_device: bool = False
    hide_topology: bool = False
    move_into_pod: bool = False


def assign(config: Config, devices: Sequence[Device]) -> dict[str, Membership | str]:
    """Return, by device key, its pool or the reason why it has none. The devices are in PCI order."""
    _check(config)
    rails = _rail_switches(devices)
    result = {device.key: _membership(config, device, rails) for device in devices}
    for sliced in config.sharing.time_slicing.resources:
        result |= _time_slice(config, sliced, devices, result)
    _check_one_family_each(
        (pool.resource, device.family)
        for device in devices
        if isinstance(pool := result[device.key], Membership)
    )
    _check_sizes(pool for pool in result.values() if isinstance(pool, Membership))
    return result


def idle_entries(config: Config, devices: Sequence[Device]) -> Iterator[str]:
    """Return a notice for each entry of the config that takes no device."""
    taken = {_first_pool(config, device) for device in devices}
    for pool in config.pools:
        if pool not in taken:
            yield f"The pool {pool.resource} matches no device. Check its selectors and the pools above."
    for entry in config.resource_list:
        if not any(matching_selectors(entry, device) for device in devices):
            yield f"The resourceList entry {entry.resource} matches no device. Check its selectors."
    addresses = {device.address for device in devices}
    for address in config.cordon:
        if address not in addresses:
            yield f"The cordon address {address} matches no device. `topology` lists the addresses."


def _membership(config: Config, device: Device, rails: set[str]) -> Membership | str:
    if device.family in config.ignore_families:
        return f"ignoreFamilies leaves the {device.family} family to its own plugin"
    if pool := _first_pool(config, device):
        if pool.replicas > 1 and device.attributes.get("vfio"):
            if device.address in pool.addresses:
                raise _cannot_share(pool.resource, _ONE_OWNER)
            return f"the pool {pool.resource} has replicas, which VFIO rules out. Give it a pool without them"
        return Membership(
            resource=pool.resource,
            replicas=pool.replicas,
            every_device=pool.every_device,
            hide_topology=pool.every_device,
            move_into_pod=pool.move_into_pod,
        )
    for entry in config.resource_list:
        if matching_selectors(entry, device):
            return Membership(resource=entry.resource, hide_topology=entry.exclude_topology)
    if device.uplink:
        return "it is the node's uplink. To offer it, name its address in a pool"
    if device.virtual and device.resource is None:
        return "it is a virtual function. To offer it, add a pool with virtualFunctions: true"
    if device.resource is None:
        if device.kind == "nic":
            return "it is not an RDMA NIC. To offer it, add a pool"
        return device.unusable or "it is an integrated GPU. To offer it, add a pool"
    if device.kind == "nic":
        if device.attributes.get("vfio"):
            return "it is bound to VFIO. To offer it, add a pool"
        if rails and device.location.switch not in rails:
            return "it shares no PCIe switch with an accelerator. To offer it, add a pool"
    return Membership(resource=device.resource)


def _rail_switches(devices: Sequence[Device]) -> set[str]:
    """Return the switches with both an accelerator and an RDMA NIC, whether or not they have drivers yet."""
    cards = {device.location.switch for device in devices if device.kind != "nic"}
    nics = {device.location.switch for device in devices if device.kind == "nic" and device.resource}
    return {switch for switch in cards & nics if switch}


def _first_pool(config: Config, device: Device) -> Pool | None:
    return next((pool for pool in config.pools if _selects(pool, device)), None)


def _selects(pool: Pool, device: Device) -> bool:
    named = device.address in pool.addresses
    if pool.family != device.family or (not named and (pool.addresses or device.uplink)):
        return False
    names = (device.model.lower(), device.pci_id or "")
    if pool.virtual_functions is None:
        is_its_kind = named or not device.virtual
    else:
        is_its_kind = pool.virtual_functions == device.virtual
    return (
        is_its_kind
        and (not pool.drivers or device.driver in pool.drivers)
        and pool.rdma in (None, bool(device.attributes.get("rdma")))
        and (
            not pool.models
            or any(fnmatchcase(name, model.lower()) for model in pool.models for name in names)
        )
    )


def _time_slice(
    config: Config, sliced: SlicedResource, devices: Sequence[Device], pools: dict[str, Membership | str]
) -> dict[str, Membership]:
    settings, resource = config.sharing.time_slicing, _nvidia_name(sliced.name)
    members = [
        device
        for device in devices
        if isinstance(pool := pools[device.key], Membership)
        and (pool.resource, pool.replicas) == (resource, 1)
    ]
    if any(device.family != "nvidia" for device in members):
        raise UserError(
            f"sharing.timeSlicing is for NVIDIA GPUs. To share {resource}, give its pool replicas."
        )
    if isinstance(sliced.devices, tuple):
        gpus = [device for device in devices if device.family == "nvidia"]
        members = [device for device in members if _names(device, gpus).intersection(sliced.devices)]
    elif sliced.devices != "all":
        members = members[: int(sliced.devices)]
    if sliced.rename:
        resource = _nvidia_name(sliced.rename)
    elif settings.rename_by_default:
        resource += ".shared"
    shared = Membership(
        resource=resource, replicas=sliced.replicas, one_per_container=settings.fail_requests_greater_than_one
    )
    return {device.key: shared for device in members}


def _names(device: Device, gpus: Sequence[Device]) -> set[str]:
    """NVIDIA's config names a GPU by UUID or index, and a MIG instance by UUID or `gpu:instance`."""
    index = list(dict.fromkeys(gpu.address for gpu in gpus)).index(device.address)
    if device.partition is None:
        return {device.id, str(index)}
    instances = [gpu.key for gpu in gpus if gpu.address == device.address and gpu.partition is not None]
    return {device.id, f"{index}:{instances.index(device.key)}"}


def _nvidia_name(name: str) -> str:
    return name if "/" in name else f"nvidia.com/{name}"


def _check(config: Config) -> None:
    """Refuse what is wrong whatever devices the host has now."""
    for pool in config.pools:
        if pool.replicas > 1 and pool.family == "gaudi":
            raise _cannot_share(pool.resource, _ONE_PROCESS)
        if pool.replicas > 1 and any("vfio" in driver for driver in pool.drivers):
            raise _cannot_share(pool.resource, _ONE_OWNER)
    for sliced in config.sharing.time_slicing.resources:
        if sliced.name.startswith("habana.ai/"):
            raise _cannot_share(sliced.name, _ONE_PROCESS)
    _check_one_family_each(
        [(pool.resource, pool.family) for pool in config.pools]
        + [(entry.resource, "nic") for entry in config.resource_list]
    )


def _check_sizes(members: Iterable[Membership]) -> None:
    sizes: Counter[str] = Counter()
    for member in members:
        sizes[member.resource] += member.replicas
    for resource, size in sizes.items():
        if size > MAX_IDS:
            raise UserError(
                f"{resource} would have {size} IDs, past the limit of {MAX_IDS}. Lower its replicas."
            )


def _check_one_family_each(pairs: Iterable[tuple[str, str]]) -> None:
    families: dict[str, str] = {}
    for resource, family in pairs:
        if families.setdefault(resource, family) != family:
            raise UserError(
                f"{resource} would hold devices of both the {families[resource]} and the {family} family. "
                "Give each family a resource name of its own."
            )


def _cannot_share(resource: str, reason: str) -> UserError:
    return UserError(f"{resource} cannot be shared. {reason} Remove its replicas.")
