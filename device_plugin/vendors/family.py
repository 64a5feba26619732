"""What every device family provides. A family is one module in this package."""

from collections.abc import Mapping
from typing import Protocol

from device_plugin.config.schema import Config
from device_plugin.model.device import Device, Reading
from device_plugin.model.grant import Grant
from device_plugin.model.host import Host, PciFunction


class Family(Protocol):
    # Matches in full the resource names, DRA driver names and socket names of the plugins that it replaces.
    RIVALS: str
    # Folders below the host root whose entries change when one of its devices comes, goes or is renumbered.
    WATCHED: tuple[str, ...]

    def discover(self, host: Host, config: Config, function: PciFunction) -> tuple[Device, ...]:
        """Return the function's devices, or none if it is not this family's.

        A card of this family that cannot be used yet, as with no driver, is one device that says why.
        """

    def health(self, host: Host, device: Device, memory: Mapping[str, int | str]) -> Reading:
        """Look at a usable device. Called every second, so it reads little. It may hang or raise OSError."""

    def grant(self, host: Host, config: Config, device: Device, resource: str) -> Grant:
        """Return what a container needs to use the device. Called once per scan, never in an RPC."""
