"""A device, and where it sits."""

from typing import Literal

import msgspec

Kind = Literal["gaudi", "gpu", "nic"]


class Location(msgspec.Struct, frozen=True, kw_only=True):
    """Where a PCI function sits. Unknown is None, which is never node 0."""

    address: str  # Lower case, as sysfs spells it: 0000:18:00.0.
    numa_node: int | None = None  # Always a node with CPUs.
    socket: int | None = None
    root: str | None = None  # The root complex: pci0000:17.
    switches: tuple[str, ...] = ()  # The upstream port of each PCIe switch above it, outermost first.

    @property
    def switch(self) -> str | None:
        """Functions with the same switch reach each other without passing a root port."""
        return self.switches[0] if self.switches else None


class Device(msgspec.Struct, frozen=True, kw_only=True):
    """A card, a partition of a card or a NIC function, as the last scan saw it."""

    id: str  # What the kubelet calls it.
    family: str
    kind: Kind
    location: Location
    model: str
    pci_id: str | None = None  # Vendor and device: 1da3:1020.
    driver: str | None = None
    partition: str | None = None  # Which part of the card. None: all of it.
    virtual: bool = False  # A virtual function, which may come and go without being a fault.
    resource: str | None = None  # Its resource when no pool selects it. None: it needs a pool.
    unusable: str | None = None  # Why no pool can offer it now, such as a missing driver.
    uplink: bool = False  # It carries the node's own traffic, so only a pool with its address offers it.
    replica_prefix: str | None = None  # Replica IDs are this and a number. None: the ID and "::".
    nodes: tuple[str, ...] = ()  # The device nodes that are its alone, as a container sees them.
    attributes: dict[str, int | str | bool] = {}  # Every other number and name, read from the kernel.
    island: str | None = None  # Cards in one island share a fabric. None: no fabric is known.
    links: dict[str, int] = {}  # Direct fabric links, by the peer's PCI address. May be one-sided.
    groups: dict[int, str] = {}  # For each job size, the group that the vendor's collectives support.

    @property
    def address(self) -> str:
        return self.location.address

    @property
    def key(self) -> str:
        """The physical identity, whichever API, pool or ID names the device."""
        return self.address if self.partition is None else f"{self.address}/{self.partition}"

    @property
    def replica_stem(self) -> str:
        """What each replica's ID starts with."""
        return self.replica_prefix or f"{self.id}::"


def card_of(key: str) -> str:
    """Return the PCI address in a device's key."""
    return key.partition("/")[0]


def address_order(address: str) -> tuple[int, str]:
    """Sort PCI addresses as numbers; a five-digit domain comes after every four-digit one."""
    return len(address), address


class Reading(msgspec.Struct, frozen=True, kw_only=True):
    """One look at a device's health."""

    fault: str | None = None
    grace: float = 0  # Seconds for which the fault may be routine, as a short reset is.
    # What the family wants back at its next look, such as a fatal Xid or an error count.
    # It is saved, and forgotten at a reboot.
    memory: dict[str, int | str] = {}
