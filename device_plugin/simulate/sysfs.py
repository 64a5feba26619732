"""Writes made-up devices as their drivers show them in sysfs, procfs and /dev.

A method that writes a device returns its PCI folder. Called again after `unbind`, it loads the driver anew.
"""

import ipaddress
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypedDict, Unpack

from device_plugin.host.files import list_numbers
from device_plugin.simulate.tree import Tree

_KFD = "sys/devices/virtual/kfd/kfd"
_ROUTE_HEADER = "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT"


class Place(TypedDict, total=False):
    """As `Tree.function` takes it."""

    numa_node: int
    root: str | None
    switches: Sequence[str]


class Sysfs(Tree):
    def gaudi(
        self,
        address: str,
        *,
        index: int,
        module: int,
        verbs: int | None = None,
        hbl: int | None = None,
        layout: Literal["A", "B"] = "A",
        model: str = "GAUDI2",
        **place: Unpack[Place],
    ) -> Path:
        """Layout A has the accel device below the PCI function, and the older B among the virtual devices."""
        folder = self._bound(address, "1da3:1020", 0x120000, "habanalabs", place)
        parent = folder if layout == "A" else self.root / "sys/devices/virtual"
        accel = self.class_device(parent, "accel", f"accel{index}")
        self.class_device(parent, "accel", f"accel_controlD{index}")
        self.write(
            accel / "device", pci_addr=address, module_id=module, device_type=model, status="Operational"
        )
        self.touch(f"/dev/accel/accel{index}", f"/dev/accel/accel_controlD{index}")
        if verbs is not None:
            self._rdma(folder, f"hbl_{verbs if hbl is None else hbl}", verbs, None, "Ethernet")
        return folder

    def nvidia(
        self,
        address: str,
        *,
        minor: int,
        uuid: str | None = None,
        model: str = "NVIDIA H100 80GB HBM3",
        **place: Unpack[Place],
    ) -> Path:
        folder = self._bound(address, "10de:2330", 0x030200, "nvidia", place)
        uuid = uuid or f"GPU-{zlib.crc32(address.encode()):08x}-0000-4000-8000-{_number(address):012x}"
        lines = {"Model": model, "GPU UUID": uuid, "Bus Location": address, "Device Minor": minor}
        text = "".join(f"{key}: \t {value}\n" for key, value in lines.items())
        self.write(f"proc/driver/nvidia/gpus/{address}", information=f"{text}GPU Excluded:\t No")
        self.touch(f"/dev/nvidia{minor}", "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
        return folder

    def amd(
        self,
        address: str,
        *,
        card: int,
        render: int,
        hive: int = 0,
        partitions: int = 1,
        **place: Unpack[Place],
    ) -> Path:
        """Partitions take the card and render numbers that follow the card's own."""
        folder = self._bound(address, "1002:74a1", 0x120000, "amdgpu", place)
        self.write(
            folder,
            product_name="AMD Instinct MI300X",
            mem_info_vram_total=192 << 30,
            current_compute_partition={1: "SPX", 2: "DPX", 3: "TPX", 4: "QPX"}.get(partitions, "CPX"),
            current_memory_partition="NPS1",
        )
        self.write(folder / "ras", umc_err_count="ue: 0\nce: 0", gfx_err_count="ue: 0\nce: 0")
        self.link("sys/class/kfd/kfd", self.write(_KFD))
        self.write(
            f"{_KFD}/topology/nodes/0", properties="cpu_cores_count 8\nsimd_count 0\ndrm_render_minor 0"
        )
        self.touch("/dev/kfd")
        for partition in range(partitions):
            minor = render + partition
            parent = self.root / f"sys/devices/platform/amdgpu_xcp_{minor - 129}" if partition else folder
            self.drm(parent, card + partition, minor)
            properties = {
                "cpu_cores_count": 0,
                "simd_count": 1216 // partitions,
                "gfx_target_version": 90402,
                "location_id": _number(address) & 0xFFFF | partition,
                "domain": _number(address) >> 16,
                "drm_render_minor": minor,
                "hive_id": hive,
            }
            text = "\n".join(f"{name} {value}" for name, value in properties.items())
            self.write(f"{_KFD}/topology/nodes/{minor - 127}", properties=text)
        return folder

    def intel(
        self, address: str, *, card: int, render: int, driver: str = "i915", **place: Unpack[Place]
    ) -> Path:
        folder = self._bound(
            address, "8086:0bd5" if driver == "i915" else "8086:e20b", 0x038000, driver, place
        )
        self.drm(folder, card, render)
        self.write(folder / f"drm/card{card}", lmem_total_bytes=48 << 30 if driver == "i915" else None)
        self.link(f"dev/dri/by-path/pci-{address}-card", f"dev/dri/card{card}")
        self.link(f"dev/dri/by-path/pci-{address}-render", f"dev/dri/renderD{render}")
        return folder

    def drm(self, parent: Path, card: int, render: int) -> None:
        for name in (f"card{card}", f"renderD{render}"):
            self.class_device(parent, "drm", name)
            self.touch(f"/dev/dri/{name}")

    def nic(
        self,
        address: str,
        *,
        name: str | None,
        verbs: int | None = None,
        rdma_device: str | None = None,
        link_layer: str = "Ethernet",
        **place: Unpack[Place],
    ) -> Path:
        """Write a ConnectX adapter if it has a `verbs` number, else a plain Ethernet one."""
        pci_id, driver = ("8086:1572", "i40e") if verbs is None else ("15b3:1021", "mlx5_core")
        infiniband = link_layer == "InfiniBand"
        folder = self._bound(address, pci_id, 0x020700 if infiniband else 0x020000, driver, place)
        if name:
            mac = (2 << 40 | _number(address)).to_bytes(6).hex(":")
            files = {"address": mac, "mtu": 1500, "flags": "0x1003", "carrier": 1, "operstate": "up"}
            self.class_device(folder, "net", name, type=32 if infiniband else 1, **files)
        if verbs is not None:
            self._rdma(folder, rdma_device or f"mlx5_{verbs}", verbs, verbs, link_layer)
        return folder

    def vf(self, address: str, *, parent: str, name: str | None = None, verbs: int | None = None) -> Path:
        """Write the next virtual function of the NIC `parent`."""
        physical = self.folder(parent)
        index = len(list_numbers(physical, "virtfn"))
        pci_id, driver = ("8086:154c", "iavf") if verbs is None else ("15b3:101e", "mlx5_core")
        node = int((physical / "numa_node").read_text())
        folder = self.endpoint(physical.parent, address, pci_id, 0x020000, None, node)
        self.link(folder / "physfn", physical)
        self.link(physical / f"virtfn{index}", folder)
        self.write(physical, sriov_totalvfs=64, sriov_numvfs=index + 1)
        self.nic(address, name=name, verbs=verbs)
        (folder / "driver" / address).unlink()
        self.bind(address, driver)
        return folder

    def vfio(self, address: str, *, group: int, no_iommu: bool = False) -> None:
        """Move a function to vfio-pci."""
        self.unbind(address)
        self.bind(address, "vfio-pci")
        self.iommu_group(address, group)
        self.write(f"sys/kernel/iommu_groups/{group}", name="vfio-noiommu" if no_iommu else None)
        self.touch("/dev/vfio/vfio", f"/dev/vfio/{'noiommu-' if no_iommu else ''}{group}")

    def iommu_group(self, address: str, group: int) -> None:
        self.link(f"sys/kernel/iommu_groups/{group}/devices/{address}", self.folder(address))
        self.link(self.folder(address) / "iommu_group", f"sys/kernel/iommu_groups/{group}")

    def bond(self, name: str, *members: str) -> None:
        """Write a bond or a bridge."""
        folder = self.vlan(name, *members)
        for member in members:
            self.link(self.interface(member) / "master", folder)

    def vlan(self, name: str, *lower: str) -> Path:
        folder = self.class_device(self.root / "sys/devices/virtual", "net", name, flags="0x1003")
        for other in lower:
            self.link(folder / f"lower_{other}", self.interface(other))
        return folder

    def interface(self, name: str) -> Path:
        return (self.root / "sys/class/net" / name).resolve(strict=True)

    def route(self, name: str, network: str = "0.0.0.0/0") -> None:
        """Add a default route, or a connected route to `network`."""
        net = ipaddress.ip_network(network)
        if net.version == 6:
            start, zero = net.network_address.packed.hex(), "0" * 32
            line = f"{start} {net.prefixlen:02x} {zero} 00 {zero} 00000400 00000001 00000000 00000003 {name}"
            self.append("proc/net/ipv6_route", line)
            return
        if not (self.root / "proc/net/route").exists():
            self.append("proc/net/route", _ROUTE_HEADER)
        gateway = ipaddress.ip_address("0.0.0.0" if net.prefixlen else "192.0.2.1")
        start, via, mask = (
            f"{int.from_bytes(address.packed, sys.byteorder):08X}"
            for address in (net.network_address, gateway, net.netmask)
        )
        flags = "0001" if net.prefixlen else "0003"
        self.append("proc/net/route", f"{name}\t{start}\t{via}\t{flags}\t0\t0\t0\t{mask}\t0\t0\t0")

    def _bound(self, address: str, pci_id: str, class_code: int, driver: str, place: Place) -> Path:
        if not (self.devices / address).exists():
            self.function(address, pci_id, class_code, **place)
        self.bind(address, driver)
        return self.folder(address)

    def _rdma(self, folder: Path, name: str, verbs: int, umad: int | None, link_layer: str) -> None:
        device = self.class_device(folder, "infiniband", name)
        self.write(device / "ports/1", state="4: ACTIVE", phys_state="5: LinkUp", link_layer=link_layer)
        self.class_device(folder, "infiniband_verbs", f"uverbs{verbs}", ibdev=name)
        self.touch(f"/dev/infiniband/uverbs{verbs}", "/dev/infiniband/rdma_cm")
        for node in () if umad is None else (f"umad{umad}", f"issm{umad}"):
            self.class_device(folder, "infiniband_mad", node, ibdev=name, port=1)
            self.touch(f"/dev/infiniband/{node}")


def _number(address: str) -> int:
    """Pack an address as the kernel does: domain, bus, then slot and function in one byte."""
    domain, bus, slot, function = (int(part, 16) for part in address.replace(".", ":").split(":"))
    return domain << 16 | bus << 8 | slot << 3 | function
