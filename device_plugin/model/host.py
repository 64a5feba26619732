"""A host's PCI functions, CPUs and NUMA nodes, before any family has looked at them."""

from pathlib import Path

import msgspec

from device_plugin.model.cpus import Cpu, NumaNode
from device_plugin.model.device import Location
from device_plugin.model.nvidia import NvidiaReport


class PciFunction(msgspec.Struct, frozen=True, kw_only=True):
    """An attribute that cannot be read is None."""

    path: Path  # Its sysfs folder, below the host root.
    location: Location
    vendor: int | None = None
    device: int | None = None
    class_code: int | None = None  # Class, subclass and interface: 0x030200.
    driver: str | None = None
    physical_function: str | None = None  # For a virtual function, its parent's address.

    @property
    def address(self) -> str:
        return self.location.address

    @property
    def pci_id(self) -> str | None:
        return None if None in (self.vendor, self.device) else f"{self.vendor:04x}:{self.device:04x}"


class Host(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """One scan. It is hashed by identity, so a family can cache what it reads once per scan."""

    root: Path
    numa_nodes: tuple[NumaNode, ...] = ()
    cpus: tuple[Cpu, ...] = ()
    functions: tuple[PciFunction, ...] = ()  # Those that some family may want, in order of address.
    uplinks: frozenset[str] = frozenset()  # The PCI addresses that carry the node's own traffic.
    nvidia: NvidiaReport = NvidiaReport()
    notices: tuple[str, ...] = ()
