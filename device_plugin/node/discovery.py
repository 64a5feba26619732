"""Asks each family what a PCI function is."""

import logging
from collections.abc import Iterable

import msgspec

from device_plugin.config.schema import Config
from device_plugin.model.device import Device
from device_plugin.model.host import Host, PciFunction
from device_plugin.vendors import FAMILIES

log = logging.getLogger(__name__)

# The host stops showing these while a NIC's interface or RDMA device is inside a pod.
_HIDDEN_WITH = {"ifName": ("ifName", "mac", "mtu"), "pfName": ("pfName",), "rdmaDevice": ("rdmaDevice",)}


def discover_function(
    host: Host, config: Config, function: PciFunction, previous: Iterable[Device] = ()
) -> tuple[Device, ...]:
    """Never raises. With the last scan's devices as `previous`, a NIC in a pod keeps its names."""
    for name, family in FAMILIES.items():
        try:
            devices = family.discover(host, config, function)
        except Exception as error:  # One broken device must not take out the others.
            log.warning("Cannot read %s as a device of the %s family: %r", function.address, name, error)
            continue
        if devices:
            known = {device.key: device for device in previous if device.address == function.address}
            return tuple(_with_hidden_names(device, known.get(device.key)) for device in devices)
    return ()


def _with_hidden_names(device: Device, before: Device | None) -> Device:
    if before is None or (before.driver, before.pci_id) != (device.driver, device.pci_id):
        return device
    hidden = [
        name
        for sign, names in _HIDDEN_WITH.items()
        if sign in before.attributes and sign not in device.attributes
        for name in (*names, "linkLayer")
    ]
    kept = {name: before.attributes[name] for name in hidden if name in before.attributes}
    return msgspec.structs.replace(device, attributes=device.attributes | kept) if kept else device
