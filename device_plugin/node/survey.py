"""Scans the host again and again, and remembers the cards that have gone missing."""

import functools
import os
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec

from device_plugin.config.schema import Config
from device_plugin.host import files
from device_plugin.host.scan import read_host
from device_plugin.model.device import Device, address_order
from device_plugin.model.host import Host
from device_plugin.model.inventory import Inventory
from device_plugin.model.nvidia import NvidiaReport
from device_plugin.node import inventory
from device_plugin.node.discovery import discover_function
from device_plugin.node.guard import Guard
from device_plugin.vendors import FAMILIES

DISCOVERY_SECONDS = 1.0  # For one function's few files, on a busy machine.

_FOLDERS = sorted({"sys/bus/pci/devices", *(folder for each in FAMILIES.values() for folder in each.WATCHED)})
_FILES = ("proc/net/route", "sys/devices/system/cpu/online")


class Survey:
    def __init__(self, root: Path, remembered: Iterable[Device], simulated: bool) -> None:
        self.remembered = tuple(remembered)
        self._root = root
        self._simulated = simulated
        self._guard: Guard[tuple[Device, ...]] = Guard(DISCOVERY_SECONDS)
        self._found: dict[str, tuple[Device, ...]] = {}  # By address, at the last scan.
        for device in self.remembered:
            self._found[device.address] = (*self._found.get(device.address, ()), device)

    def fingerprint(self) -> object:
        """Return a value that changes with most changes to the host, at a small part of a scan's cost."""
        folders = [_entries(f"{self._root}/{folder}") for folder in _FOLDERS]
        return folders, [files.read_text(f"{self._root}/{file}") for file in _FILES]

    def scan(
        self, config: Config, node_addresses: Collection[str], nvidia: NvidiaReport
    ) -> tuple[Host, Inventory]:
        """Raise UserError, and change nothing, if the config does not fit the host."""
        host = read_host(self._root, config, node_addresses=node_addresses, nvidia=nvidia)
        discover = functools.partial(discover_function, host, config)
        answers = self._guard.run(
            {
                each.address: functools.partial(discover, each, self._found.get(each.address, ()))
                for each in host.functions
            }
        )
        silent = {each.address for each in host.functions} - answers.keys()
        found = answers | {address: self._found[address] for address in silent & self._found.keys()}
        usable_ids = {device.id for devices in found.values() for device in devices if not device.unusable}
        absent = {
            device.key: (device, reason)
            for device in self.remembered
            if device.id not in usable_ids and (reason := _why_absent(device, found, silent))
        }
        gone = {device.address for device, _ in absent.values()}
        devices = [device for address, each in found.items() if address not in gone for device in each]
        devices += [device for device, _ in absent.values()]
        devices.sort(key=lambda device: address_order(device.address))
        built = inventory.build(host, config, devices, simulated=self._simulated)
        self._found = found
        self.remembered = tuple(offer.device for offer in built.offers if not offer.device.virtual)
        return host, msgspec.structs.replace(built, absent={key: why for key, (_, why) in absent.items()})


def _why_absent(device: Device, found: dict[str, tuple[Device, ...]], silent: set[str]) -> str | None:
    """Return None if the card is there, also in another partition mode, or was given to another driver."""
    successors = found.get(device.address)
    if not successors:
        return "its driver does not answer" if device.address in silent else "it is no longer on the PCI bus"
    if all(each.unusable and each.driver in (None, device.driver) for each in successors):
        return successors[0].unusable
    return None


def _entries(folder: str) -> set[tuple[str, int]]:
    try:
        with os.scandir(folder) as entries:
            return {(entry.name, entry.inode()) for entry in entries}
    except OSError:
        return set()
