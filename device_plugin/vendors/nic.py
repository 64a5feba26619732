"""NICs: RDMA adapters, SR-IOV virtual functions, and functions that are bound to VFIO."""

import functools
import json
import os
import re
from collections.abc import Mapping

from device_plugin.config.schema import Config
from device_plugin.config.sriov import matching_selectors
from device_plugin.host import pci
from device_plugin.host.files import link_name, list_names, list_numbers, read_int, read_text
from device_plugin.host.net import interface_folders
from device_plugin.model.device import Device, Reading
from device_plugin.model.grant import DeviceNode, Grant, Variable, plain_nodes
from device_plugin.model.host import Host, PciFunction

RIVALS = (
    r"rdma/.*|vpc\.amazonaws\.com/efa|(intel\.com|mellanox\.com|openshift\.io)[/_].*"
    r"|dra\.net|sriovnetwork\.k8snetworkplumbingwg\.io|.*(sriov|rdma|\befa\b).*\.sock"
)
WATCHED: tuple[str, ...] = (
    "sys/class/infiniband_verbs",
    "sys/class/infiniband_mad",
    "sys/bus/pci/drivers/vfio-pci",
)

RDMA_CM = "/dev/infiniband/rdma_cm"
VFIO = "/dev/vfio/vfio"
VHOST = {"net-mount": "/dev/vhost-net", "tun-mount": "/dev/net/tun"}
LINK_GRACE = 1.0  # Seconds. A link drops for a moment when its MTU changes or it enters a pod.

# Adapters that do RDMA, known before their driver loads. Any other counts once it has a verbs device.
_RDMA_MODELS = {
    r"15b3:.*": "ConnectX",
    r"1d0f:efa.": "EFA",
    r"14e4:17(5[012]|6[0-3])": "NetXtreme-E",
    r"8086:159[1239ab]": "E810",
    r"1dd8:1002": "Pensando",
}
_INFINIBAND_CLASSES = (0x0207, 0x0C06)
_GAUDI_VENDOR = 0x1DA3  # Its ports and its RDMA device belong to the card.
_ARPHRD_INFINIBAND = 32
_IFF_UP = 1


def discover(host: Host, config: Config, function: PciFunction) -> tuple[Device, ...]:
    infiniband = (function.class_code or 0) >> 8 in _INFINIBAND_CLASSES
    if function.vendor == _GAUDI_VENDOR or function.driver == "habanalabs":
        return ()
    if pci.base_class(function) not in (pci.NETWORK, None) and not infiniband:
        return ()
    folder = str(function.path)
    verbs = list_numbers(f"{folder}/infiniband_verbs", "uverbs")
    model = next((name for ids, name in _RDMA_MODELS.items() if re.match(ids, function.pci_id or "")), None)
    does_rdma = bool(verbs or model or infiniband or list_names(f"{folder}/infiniband"))
    virtual = function.physical_function is not None
    selectable = virtual or config.resource_list or any(pool.family == "nic" for pool in config.pools)
    if not does_rdma and not (selectable and function.class_code):
        return ()
    attributes = _attributes(host, function, verbs, infiniband)
    nodes = [f"/dev/infiniband/uverbs{number}" for number in verbs]
    # Never issm, which would let the container act as the fabric's subnet manager.
    nodes += [f"/dev/infiniband/umad{n}" for n in list_numbers(f"{folder}/infiniband_mad", "umad")]
    unusable = None if function.driver or verbs else "it waits for its driver. Load that driver on the host"
    if attributes.get("vfio"):
        if "iommuGroup" in attributes:
            nodes = [f"/dev/vfio/{attributes['iommuGroup']}"]
        else:
            unusable = "it is bound to VFIO but has no IOMMU group. Turn the IOMMU on"
    device = Device(
        id=function.address,
        family="nic",
        kind="nic",
        location=function.location,
        model=model or ("RDMA NIC" if does_rdma else "Ethernet NIC"),
        pci_id=function.pci_id,
        driver=function.driver,
        virtual=virtual,
        resource="rdma/nic" if does_rdma and not virtual else None,
        unusable=unusable,
        uplink=function.address in host.uplinks,
        nodes=tuple(nodes),
        attributes=attributes,
    )
    return (device,)


def health(host: Host, device: Device, memory: Mapping[str, int | str]) -> Reading:
    folder = pci.folder_of(host.root, device.address)
    if device.driver and link_name(f"{folder}/driver") != device.driver:
        return Reading(fault=f"it is no longer bound to {device.driver}")
    # The verbs device stays in the host's sysfs while the RDMA device is in a pod.
    if device.attributes.get("rdma"):
        verbs = os.path.basename(device.nodes[0])
        if not os.path.exists(f"{folder}/infiniband_verbs/{verbs}"):
            return Reading(fault=f"it is no longer {verbs}: its RDMA driver was unloaded or reloaded")
    # A VF's own link is down until a CNI plugin sets it up, so its PF speaks for it.
    fault = _link_fault(f"{folder}/physfn" if device.virtual else folder)
    if fault is None:
        return Reading()
    return Reading(fault=f"{'its PF has' if device.virtual else 'it has'} {fault}", grace=LINK_GRACE)


def grant(host: Host, config: Config, device: Device, resource: str) -> Grant:
    listed = [
        (entry, selectors)
        for entry in config.resource_list
        if entry.resource == resource and (selectors := matching_selectors(entry, device))
    ]
    entry, selectors = listed[0] if listed else (None, None)
    name = "PCIDEVICE_" + re.sub("[./]", "_", resource).upper()
    nodes: tuple[DeviceNode, ...] = ()
    info: dict[str, dict[str, str]] = {"generic": {"deviceID": device.address}}
    device_info = {"pci-address": device.address}
    if device.attributes.get("vfio"):
        group = device.nodes[0]
        on_host = group.replace("vfio/", "vfio/noiommu-") if device.attributes.get("noIommu") else group
        nodes += (DeviceNode(group, on_host), *plain_nodes(VFIO))
        info["vfio"] = {"mount": VFIO, "dev-mount": group}
    elif device.attributes.get("rdma") and (selectors is None or selectors.is_rdma):
        paths = (*device.nodes, *_existing(host, RDMA_CM))
        nodes += plain_nodes(*paths)
        info["rdma"] = {os.path.basename(path).rstrip("0123456789"): path for path in paths}
        if rdma_device := device.attributes.get("rdmaDevice"):
            info["rdma"]["rdma_dev"] = device_info["rdma-device"] = str(rdma_device)
    if selectors and selectors.need_vhost_net:
        info["vhost"] = {key: path for key, path in VHOST.items() if _existing(host, path)}
        nodes += plain_nodes(*info["vhost"].values())
    variables = [Variable(name, device.address)]
    if entry:
        if extra := entry.additional_info.get("*", {}) | entry.additional_info.get(device.address, {}):
            info["extra"] = extra
        member = json.dumps({device.address: info}, separators=(",", ":"))[1:-1]
        variables.append(Variable(f"{name}_INFO", member, json_object=True))
    order = int(re.sub("[:.]", "", device.address), 16)
    return Grant(order=order, nodes=nodes, variables=tuple(variables), device_info=device_info)


def _attributes(
    host: Host, function: PciFunction, verbs: list[int], infiniband: bool
) -> dict[str, int | str | bool]:
    folder, parent = str(function.path), function.physical_function
    facts: dict[str, int | str | bool | None] = {"rdma": bool(verbs)}
    name, interface = _main_interface(folder)
    if interface:
        facts |= {
            "ifName": name,
            "mac": read_text(f"{interface}/address"),
            "mtu": read_int(f"{interface}/mtu"),
        }
    if rdma_devices := list_names(f"{folder}/infiniband"):
        facts["rdmaDevice"] = rdma_devices[0]
        facts["linkLayer"] = read_text(f"{folder}/infiniband/{rdma_devices[0]}/ports/1/link_layer")
    if parent:
        name, parent_interface, indexes = _parent(host, parent)
        facts |= {"pfAddress": parent, "vfIndex": indexes.get(function.address)}
        interface = interface or parent_interface
    else:
        facts["vfCount"] = read_int(f"{folder}/sriov_numvfs")
    facts["pfName"] = name
    if not facts.get("linkLayer"):
        infiniband = read_int(f"{interface}/type") == _ARPHRD_INFINIBAND if interface else infiniband
        facts["linkLayer"] = "InfiniBand" if infiniband else "Ethernet"
    facts["acpiIndex"] = read_text(f"{folder}/acpi_index")
    group = link_name(f"{folder}/iommu_group") or ""
    facts["iommuGroup"] = int(group) if group.isdecimal() else None
    if "vfio" in (function.driver or ""):  # vfio-pci, or a variant such as mlx5_vfio_pci.
        facts |= {"vfio": True, "noIommu": read_text(f"{folder}/iommu_group/name") == "vfio-noiommu"}
    return {key: value for key, value in facts.items() if value not in (None, "")}


def _main_interface(folder: str) -> tuple[str | None, str | None]:
    """Return its name and folder. In switchdev mode a PF also lists one representor for each VF."""
    interfaces = interface_folders(folder)
    for name, interface in interfaces.items():
        if len(interfaces) == 1 or not re.search("pf[0-9]", read_text(f"{interface}/phys_port_name") or ""):
            return name, interface
    return None, None


@functools.lru_cache(maxsize=1)  # A PF's VFs are neighbours on the bus.
def _parent(host: Host, address: str) -> tuple[str | None, str | None, dict[str | None, int]]:
    """Return a PF's main interface, and the index of each of its VFs."""
    folder = pci.folder_of(host.root, address)
    indexes = {link_name(f"{folder}/virtfn{index}"): index for index in list_numbers(folder, "virtfn")}
    return *_main_interface(folder), indexes


def _link_fault(folder: str) -> str | None:
    """One live port is enough. A link that is switched off, or is inside a pod, shows no fault."""
    ports = [
        f"{folder}/infiniband/{name}/ports/{port}"
        for name in list_names(f"{folder}/infiniband")
        for port in list_names(f"{folder}/infiniband/{name}/ports")
    ]
    states = []
    for port in ports:
        state = read_text(f"{port}/state") or ""
        if "ACTIVE" in state:
            return None
        states += state.split()[-1:]
    _, interface = _main_interface(folder)
    flags = read_int(f"{interface}/flags", 16) if interface else None
    switched_off = flags is not None and not flags & _IFF_UP
    if states:
        # A RoCE port follows its interface. The kernel leaves an empty `net` when that moves into a pod.
        in_pod = interface is None and os.path.exists(f"{folder}/net")
        if (switched_off or in_pod) and read_text(f"{ports[0]}/link_layer") == "Ethernet":
            return None
        return f"no active port ({', '.join(states)[:80]})"
    if interface and not switched_off and read_int(f"{interface}/carrier") == 0:
        return "no carrier"
    return None


def _existing(host: Host, path: str) -> tuple[str, ...]:
    """A node that the host lacks would stop the container from starting."""
    return (path,) if os.path.lexists(f"{host.root}{path}") else ()
