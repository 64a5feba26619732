"""Writes the parts of sysfs that every made-up host has: CPUs, NUMA nodes and the PCI tree."""

import itertools
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from device_plugin.model.cpus import format_list

_BRIDGE = 0x060400


class Tree:
    """Keeps no state of its own, so a new one can edit a tree that another wrote."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.devices = self.root / "sys/bus/pci/devices"
        self.devices.mkdir(parents=True, exist_ok=True)

    def write(self, folder: Path | str, **files: object) -> Path:
        """Write one-line files into a folder below the root. None leaves a file out."""
        path = self.root / folder
        path.mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            if value is not None:
                (path / name).write_text(f"{value}\n")
        return path

    def link(self, path: Path | str, target: Path | str) -> None:
        link = self.root / path
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(self.root / target, link.parent))

    def touch(self, *host_paths: str) -> None:
        """Write empty files, which also stand for device nodes."""
        for host_path in host_paths:
            folder, name = os.path.split(host_path.lstrip("/"))
            (self.write(folder) / name).touch()

    def append(self, path: str, line: str) -> None:
        self.touch(path)
        with (self.root / path).open("a") as file:
            file.write(f"{line}\n")

    def folder(self, address: str) -> Path:
        return (self.devices / address).resolve(strict=True)

    def numa(
        self,
        nodes: Mapping[int, Sequence[Sequence[int]]],
        *,
        sockets: Mapping[int, int] | None = None,
        distances: Mapping[int, Sequence[int]] | None = None,
    ) -> None:
        """Write NUMA nodes, each with its cores' CPUs and one L3. By default each node is a socket."""
        socket = sockets or {node: node for node in nodes}
        for node, cores in nodes.items():
            cpus = format_list(cpu for core in cores for cpu in core)
            usual = [10 if n == node else 12 if socket[n] == socket[node] else 21 for n in sorted(nodes)]
            row = " ".join(map(str, (distances or {}).get(node, usual)))
            self.write(f"sys/devices/system/node/node{node}", cpulist=cpus, distance=row)
            for core_id, core in enumerate(cores):
                for cpu in core:
                    folder = f"sys/devices/system/cpu/cpu{cpu}"
                    self.write(
                        f"{folder}/topology",
                        core_id=core_id,
                        core_cpus_list=format_list(core),
                        thread_siblings_list=format_list(core),
                        physical_package_id=socket[node],
                    )
                    self.write(f"{folder}/cache/index3", level=3, type="Unified", shared_cpu_list=cpus)
        self.write("sys/devices/system/node", online=format_list(nodes))
        online = format_list(cpu for cores in nodes.values() for core in cores for cpu in core)
        self.write("sys/devices/system/cpu", online=online)

    def cpus(self, nodes: int = 2, cores_per_node: int = 4, *, nodes_per_socket: int = 1) -> None:
        """Write an even machine with two threads to a core, numbered as x86 does."""
        total = nodes * cores_per_node
        cores = [(cpu, cpu + total) for cpu in range(total)]
        self.numa(
            {node: cores[node * cores_per_node : (node + 1) * cores_per_node] for node in range(nodes)},
            sockets={node: node // nodes_per_socket for node in range(nodes)},
        )

    def function(
        self,
        address: str,
        pci_id: str,
        class_code: int,
        *,
        driver: str | None = None,
        numa_node: int = 0,
        root: str | None = None,
        switches: Sequence[str] = (),
    ) -> Path:
        """Write a PCI function below a root port and `switches`, the addresses of their upstream ports.

        `root` is the root complex's path below sys/devices. By default each NUMA node has one.
        """
        root = root or f"pci{address.split(':')[0]}:{max(numa_node, 0):02x}"
        parent, port_bus = self.write(f"sys/devices/{root}"), root.rpartition("pci")[2]
        for switch in switches:
            if not (self.devices / switch).exists():
                port = self._port(parent, port_bus, numa_node)
                self.endpoint(port, switch, "1000:c030", _BRIDGE, "pcieport", numa_node)
            domain, bus, _ = switch.split(":")
            parent, port_bus = self.folder(switch), f"{domain}:{int(bus, 16) + 1:02x}"
        if address.rpartition(":")[0] != port_bus:  # Else it sits on the root bus, as in a VM.
            parent = self._port(parent, port_bus, numa_node)
        return self.endpoint(parent, address, pci_id, class_code, driver, numa_node)

    def endpoint(
        self, parent: Path, address: str, pci_id: str, class_code: int, driver: str | None, numa_node: int
    ) -> Path:
        """Write a PCI function straight into its parent's folder."""
        vendor, device = pci_id.split(":")
        files = {"vendor": f"0x{vendor}", "device": f"0x{device}", "class": f"0x{class_code:06x}"}
        folder = self.write(parent / address, numa_node=numa_node, **files)
        self.link(self.devices / address, folder)
        if driver:
            self.bind(address, driver)
        return folder

    def bind(self, address: str, driver: str) -> None:
        folder, drivers = self.folder(address), self.write(f"sys/bus/pci/drivers/{driver}")
        self.link(folder / "driver", drivers)
        self.link(drivers / address, folder)

    def class_device(self, parent: Path, kind: str, name: str, **files: object) -> Path:
        """Write a device of a class, such as `net`, below its parent and link it from sys/class."""
        folder = self.write(parent / kind / name, **files)
        self.link(f"sys/class/{kind}/{name}", folder)
        if parent.name != "virtual":
            self.link(folder / "device", parent)
        return folder

    def unbind(self, address: str) -> None:
        """Take away the function's driver, and all that the driver made."""
        folder = self.folder(address)
        for entry in list(folder.iterdir()):
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
        for virtual in self.root.glob("sys/devices/virtual/accel/*/device/pci_addr"):
            if virtual.read_text().strip() == address:
                shutil.rmtree(virtual.parent.parent)
        shutil.rmtree(self.root / "proc/driver/nvidia/gpus" / address, ignore_errors=True)
        (folder / "driver" / address).unlink(missing_ok=True)
        for name in ("driver", "status", "pci_addr", "module_id", "device_type"):
            (folder / name).unlink(missing_ok=True)
        for link in list(self.root.glob("sys/class/*/*")):
            if not link.exists():
                link.unlink()

    def remove(self, address: str) -> None:
        """Take the function off the bus."""
        self.unbind(address)
        folder = self.folder(address)
        (self.devices / address).unlink()
        shutil.rmtree(folder)

    def _port(self, parent: Path, bus: str, numa_node: int) -> Path:
        addresses = (f"{bus}:{slot:02x}.{function}" for function in range(8) for slot in range(8, 32))
        free = next(itertools.filterfalse(lambda address: (self.devices / address).exists(), addresses))
        return self.endpoint(parent, free, "1000:c030", _BRIDGE, None, numa_node)
