"""NVIDIA GPUs and their MIG slices. procfs is enough for whole cards; `Host.nvidia` adds the rest."""

import functools
import os
from collections.abc import Mapping

from msgspec.structs import replace

from device_plugin.config.schema import Config
from device_plugin.host import pci
from device_plugin.host.files import below
from device_plugin.host.nvidia import procfs, xids
from device_plugin.model.device import Device, Reading, address_order
from device_plugin.model.grant import DeviceNode, Grant, Mount, Variable
from device_plugin.model.host import Host, PciFunction
from device_plugin.model.nvidia import Card, MigSlice, Xid

RIVALS = r"nvidia\.com/(gpu|mig-).*|gpu\.nvidia\.com|nvidia-(gpu|mig-).*\.sock"
WATCHED = (procfs.GPUS, "dev", "run/nvidia/driver/dev")

_VENDOR = 0x10DE
_NVSWITCH_CLASS = 0x0680
_RESOURCE = "nvidia.com/gpu"
_VARIABLE = "NVIDIA_VISIBLE_DEVICES"
_MOUNT_FOLDER = "/var/run/nvidia-container-devices"
_SHARED_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")


def discover(host: Host, config: Config, function: PciFunction) -> tuple[Device, ...]:
    if function.vendor not in (_VENDOR, None):
        return ()
    gpu = procfs.read_gpu(host.root, function.address)
    if gpu is None and (function.vendor is None or pci.base_class(function) != pci.DISPLAY):
        return ()
    card = host.nvidia.cards.get(function.address)
    if card and (gpu is None or gpu.uuid not in (None, card.uuid)):
        card = None  # NVML spoke of a card that has left this slot.
    whole = _whole_card(host, function, gpu or procfs.Gpu(), card)
    if gpu is None:
        return (replace(whole, unusable=_why_no_driver(function)),)
    if reason := _why_unusable(host, gpu, card):
        return (replace(whole, unusable=reason),)
    devices = (whole,) if config.nvidia.mig_strategy == "none" else _by_mig(host, config, whole, gpu, card)
    return tuple(_with_libraries(host, config, device) for device in devices)


def health(host: Host, device: Device, memory: Mapping[str, int | str]) -> Reading:
    checkup = host.nvidia.checkups.get(device.address)
    known = [*xids.from_memory(memory), *(xid for xid in host.nvidia.xids if _hits(xid, device))]
    standing = [xid for xid in known if not xids.is_cleared(host.root, xid, checkup)]
    if standing:
        first = min(standing, key=lambda xid: xid.at)
        return Reading(fault=xids.describe(first), memory=xids.to_memory(standing))
    return Reading(fault=xids.complaint(checkup))


def grant(host: Host, config: Config, device: Device, resource: str) -> Grant:
    strategy = config.nvidia.device_list_strategy
    minor = int(device.attributes["minor"])
    own = dict.fromkeys((f"/dev/nvidia{minor}", *device.nodes))
    nodes = [_find_node(host, path) or DeviceNode(path, path) for path in own]
    nodes += filter(None, (_find_node(host, path) for path in _SHARED_NODES))
    cdi_name = host.nvidia.cdi_devices.get(device.id) if config.nvidia.uses_cdi else None
    # `void` keeps NVIDIA's runtime from acting on an image's own NVIDIA_VISIBLE_DEVICES=all.
    value = {"cdi": "void", "volume-mounts": _MOUNT_FOLDER}.get(strategy, device.id)
    return Grant(
        order=minor,
        nodes=tuple(nodes),
        variables=(Variable(_VARIABLE, value),),
        mounts=(Mount(f"{_MOUNT_FOLDER}/{device.id}", "/dev/null"),) if strategy == "volume-mounts" else (),
        cdi_devices=(cdi_name,) if cdi_name else (),
    )


def _whole_card(host: Host, function: PciFunction, gpu: procfs.Gpu, card: Card | None) -> Device:
    uuid = card.uuid if card else gpu.uuid
    from_procfs = {"uuid": uuid, "minor": gpu.minor, "productName": gpu.model}
    attributes = {name: value for name, value in from_procfs.items() if value is not None}
    attributes |= card.attributes if card else {}
    # Links to an NVSwitch or a CPU favour no peer.
    links = {peer: count for peer, count in card.links.items() if peer in host.nvidia.cards} if card else {}
    return Device(
        id=uuid or function.address,
        family="nvidia",
        kind="gpu",
        location=function.location,
        model=str(attributes.get("productName", "NVIDIA GPU")),
        pci_id=function.pci_id,
        driver=function.driver,
        virtual=function.physical_function is not None,
        resource=_RESOURCE,
        nodes=() if gpu.minor is None else (f"/dev/nvidia{gpu.minor}",),
        attributes=attributes,
        island=_island(host.nvidia.cards, function.address),
        links=links,
    )


def _island(cards: Mapping[str, Card], address: str) -> str | None:
    """Name the GPUs that NVLinks join to this one, whichever end reports the link."""
    pairs = [{one, peer} for one, card in cards.items() for peer in card.links if peer in cards]
    island = {address}
    while joined := {member for pair in pairs if pair & island for member in pair} - island:
        island |= joined
    return f"nvlink-{min(island, key=address_order)}" if len(island) > 1 else None


def _why_no_driver(function: PciFunction) -> str:
    if function.driver in (None, "nvidia"):
        return "waiting for NVIDIA's driver to take the card: install or load the nvidia module"
    return f"it is bound to {function.driver}: bind it to the nvidia driver to offer it"


def _why_unusable(host: Host, gpu: procfs.Gpu, card: Card | None) -> str | None:
    if gpu.excluded:
        return "the driver excludes it: take it out of NVreg_ExcludedGpus to offer it"
    if gpu.minor is None:
        return f"its information file in /{procfs.GPUS} has no device minor: check the kernel's log"
    if gpu.uuid is None and card is None:
        return "the driver has not read its UUID yet: start nvidia-persistenced, or run nvidia-smi once"
    if card and card.has_fabric:
        return card.fabric_problem
    if not _has_nvswitch(host):
        return None
    if card is None and host.nvidia.driver_root:
        return "waiting for NVML to say whether its NVSwitch fabric is ready"
    # Before Hopper a card has no fabric state; its links come up when the fabric manager trains them.
    if card and card.links_down and not card.mig:
        return "its links to the NVSwitches are down: start nvidia-fabricmanager"
    return None


@functools.lru_cache(maxsize=1)
def _has_nvswitch(host: Host) -> bool:
    return any(f.vendor == _VENDOR and (f.class_code or 0) >> 8 == _NVSWITCH_CLASS for f in host.functions)


def _by_mig(
    host: Host, config: Config, whole: Device, gpu: procfs.Gpu, card: Card | None
) -> tuple[Device, ...]:
    slices = [_slice(host, config, whole, mig) for mig in card.slices] if card else []
    # A slice that procfs lacks has been destroyed since NVML was asked.
    if present := tuple(device for device in slices if device.nodes):
        return present
    instances = procfs.mig_instances(host.root, gpu.minor)
    if any("/" in instance for instance in instances):
        return (replace(whole, unusable="it is split by MIG: waiting for NVML to name its slices"),)
    if instances or (card and card.mig):
        reason = "MIG is on and it has no instances: create some with nvidia-smi mig -C, or turn MIG off"
        return (replace(whole, unusable=reason),)
    return (whole,)


def _slice(host: Host, config: Config, whole: Device, mig: MigSlice) -> Device:
    mixed = config.nvidia.mig_strategy == "mixed"
    own = {"uuid": mig.uuid, "parentUUID": whole.id, "profile": mig.profile, "memoryBytes": mig.memory_bytes}
    return replace(
        whole,
        id=mig.uuid,
        model=f"{whole.model} MIG {mig.profile}",
        partition=f"gi{mig.gi}-ci{mig.ci}",
        resource=f"nvidia.com/mig-{mig.profile.replace('+', '.')}" if mixed else _RESOURCE,
        nodes=procfs.slice_nodes(host.root, int(whole.attributes["minor"]), mig.gi, mig.ci),
        attributes=whole.attributes | own,
        island=None,  # Slices cannot use NVLink.
        links={},
    )


def _with_libraries(host: Host, config: Config, device: Device) -> Device:
    """The kubelet replays an answer for its pod's whole life, so none may lack a CDI name that is to come."""
    if device.unusable or device.id in host.nvidia.cdi_devices:
        return device
    searched = host.nvidia.cdi_searched
    if config.nvidia.uses_cdi and searched is not None and device.id not in searched:
        return replace(
            device, unusable="waiting for NVIDIA's container toolkit to name the driver's libraries"
        )
    if config.nvidia.device_list_strategy == "cdi":
        reason = (
            "nvidia.deviceListStrategy is cdi, and no CDI spec fits it: install NVIDIA's container toolkit"
        )
        return replace(device, unusable=reason)
    return device


def _hits(xid: Xid, device: Device) -> bool:
    if xid.address != device.address:
        return False
    if xid.gi is None or device.partition is None:
        return True
    gi, _, ci = device.partition.partition("-")
    return gi == f"gi{xid.gi}" and (xid.ci is None or ci == f"ci{xid.ci}")


def _find_node(host: Host, path: str) -> DeviceNode | None:
    """A driver in a container, as the GPU Operator runs it, makes its nodes below its own root."""
    for host_path in ((host.nvidia.driver_root or "").rstrip("/") + path, path):
        if os.path.exists(below(host.root, host_path)):
            return DeviceNode(path, host_path)
    return None
