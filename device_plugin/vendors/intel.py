"""Intel GPUs, under the i915 or the xe driver."""

import os
from collections.abc import Mapping

from device_plugin.config.schema import Config
from device_plugin.host import drm, pci
from device_plugin.host.files import list_numbers, read_int
from device_plugin.model.device import Device, Reading
from device_plugin.model.grant import Grant, Mount, plain_nodes
from device_plugin.model.host import Host, PciFunction

RIVALS = r"gpu\.intel\.com([/-].*)?"
WATCHED: tuple[str, ...] = ("sys/class/drm",)

VENDOR = 0x8086
_INTEGRATED = "0000:00:02."  # Where every Intel processor has its graphics.
_NEEDS_FIRMWARE = "it is in survivability mode. Flash its firmware"


def discover(host: Host, config: Config, function: PciFunction) -> tuple[Device, ...]:
    bound = function.driver in ("i915", "xe")
    if not bound and (function.vendor != VENDOR or pci.base_class(function) != pci.DISPLAY):
        return ()
    folder = function.path
    nodes, cards = drm.read_nodes(folder), list_numbers(folder / "drm", "card")
    unusable = None
    if not (bound and nodes and cards):
        nodes, cards, unusable = (), [], pci.driver_problem(function.driver, "i915 or xe")
        if os.path.exists(folder / "survivability_mode"):
            unusable = _NEEDS_FIRMWARE
    elif read_int(folder / "sriov_numvfs"):
        unusable = "its virtual functions are enabled. Offer those in a pool, or set sriov_numvfs to 0"
    attributes: dict[str, int | str | bool] = {}
    if cards and (memory := read_int(folder / f"drm/card{cards[0]}/lmem_total_bytes")):
        attributes["memoryBytes"] = memory
    virtual = function.physical_function is not None
    needs_pool = virtual or function.address.startswith(_INTEGRATED)
    device = Device(
        id=f"card{cards[0]}-0" if cards else function.address,
        family="intel",
        kind="gpu",
        location=function.location,
        model="Intel GPU",
        pci_id=function.pci_id,
        driver=function.driver,
        virtual=virtual,
        resource=None if needs_pool else f"gpu.intel.com/{'xe' if function.driver == 'xe' else 'i915'}",
        unusable=unusable,
        replica_prefix=f"card{cards[0]}-" if cards else None,
        nodes=nodes,
        attributes=attributes,
    )
    return (device,)


def health(host: Host, device: Device, memory: Mapping[str, int | str]) -> Reading:
    folder = pci.folder_of(host.root, device.address)
    if os.path.exists(f"{folder}/survivability_mode"):
        return Reading(fault=_NEEDS_FIRMWARE)
    return Reading(fault=drm.lost_node(folder, device.nodes))


def grant(host: Host, config: Config, device: Device, resource: str) -> Grant:
    # Intel's libraries find a card's nodes through these links.
    links = (f"/dev/dri/by-path/pci-{device.address}-{kind}" for kind in ("card", "render"))
    return Grant(
        order=drm.render_minor(device.nodes),
        nodes=plain_nodes(*device.nodes),
        mounts=tuple(Mount(link, link) for link in links if os.path.lexists(f"{host.root}{link}")),
    )
