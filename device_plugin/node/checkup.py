"""Asks each device's family how the device is."""

import functools
from collections.abc import Collection, Mapping

from device_plugin.model.device import Device, Reading
from device_plugin.model.host import Host
from device_plugin.model.inventory import Inventory
from device_plugin.node.guard import Guard
from device_plugin.node.health import Verdicts
from device_plugin.vendors import FAMILIES

READING_SECONDS = 0.3  # With the polling period, another device's fault still arrives within 2 s.
_HUNG = Reading(fault="its driver does not answer", grace=3)  # A starved agent is no faulty device.


class Checkup:
    def __init__(self, memories: Mapping[str, dict[str, int | str]]) -> None:
        self.memories = dict(memories)
        self.suspects: frozenset[str] = frozenset()  # Devices whose last reading was bad, however briefly.
        self._guard: Guard[Reading] = Guard(READING_SECONDS)
        self._verdicts = Verdicts()

    def run(self, host: Host, inventory: Inventory, held: Collection[str], now: float) -> dict[str, str]:
        """Return the faults of the devices that are offered or held, by key."""
        keys = {offer.device.key for offer in inventory.offers}.union(held) - inventory.absent.keys()
        calls = {
            device.key: functools.partial(_read, host, device, self.memories.get(device.key, {}))
            for device in inventory.devices
            if device.key in keys and not device.unusable
        }
        readings = self._guard.run(calls)
        memories = self.memories | {key: reading.memory for key, reading in readings.items()}
        self.memories = {key: memory for key, memory in memories.items() if memory}
        self.suspects = frozenset(key for key, reading in readings.items() if reading.fault)
        absent = {key: Reading(fault=reason) for key, reason in inventory.absent.items()}
        return self._verdicts.judge(dict.fromkeys(calls, _HUNG) | readings | absent, now)


def _read(host: Host, device: Device, memory: dict[str, int | str]) -> Reading:
    try:
        return FAMILIES[device.family].health(host, device, memory)
    except OSError as error:
        return Reading(fault=f"it cannot be read: {error.strerror}", memory=memory)
