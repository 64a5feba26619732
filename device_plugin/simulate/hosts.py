"""The made-up hosts that `--simulate` can name."""

import shutil
from collections.abc import Callable
from pathlib import Path

from device_plugin.host.cpus import read_list
from device_plugin.host.files import read_text
from device_plugin.model.errors import UserError
from device_plugin.simulate.sysfs import Place, Sysfs

# PCI bus, accel number, module and NUMA node. The three numberings all disagree.
REFERENCE_CARDS = (
    (0x18, 0, 6, 0),
    (0x9A, 1, 2, 1),
    (0x3C, 2, 7, 0),
    (0xBB, 3, 3, 1),
    (0x5D, 4, 5, 0),
    (0x4B, 5, 4, 0),
    (0xCA, 6, 0, 1),
    (0xDB, 7, 1, 1),
)
_BUSES = sorted((bus, node) for bus, _, _, node in REFERENCE_CARDS)
_MARKER = "made-up-host"


def _address(bus: int, domain: int = 0, function: int = 0) -> str:
    return f"{domain:04x}:{bus:02x}:00.{function}"


def _switch_above(bus: int, node: int, domain: int = 0) -> Place:
    return Place(numa_node=node, root=f"pci{domain:04x}:{bus - 4:02x}", switches=(_address(bus - 3, domain),))


def _rail(sysfs: Sysfs, address: str, number: int, place: Place) -> None:
    sysfs.nic(address, name=f"rail{number}", verbs=number + 8, rdma_device=f"mlx5_{number}", **place)


def _uplink(sysfs: Sysfs) -> None:
    sysfs.nic(_address(0x05), name="eth0", verbs=200, rdma_device="mlx5_200")
    sysfs.route("eth0")


def _reference(sysfs: Sysfs) -> None:
    for bus, index, module, node in REFERENCE_CARDS:
        place = _switch_above(bus, node)
        sysfs.gaudi(
            _address(bus), index=index, module=module, verbs=(index + 3) % 8, hbl=(index + 5) % 8, **place
        )
        _rail(sysfs, _address(bus + 1), _BUSES.index((bus, node)), place)
    sysfs.nic(_address(0xE5), name="storage0", verbs=16, rdma_device="mlx5_8", numa_node=1)
    _uplink(sysfs)


def _nvidia(sysfs: Sysfs) -> None:
    for number in range(8):
        bus, node = _BUSES[number - number % 2]
        place, bus = _switch_above(bus, node), bus + 2 * (number % 2)
        sysfs.nvidia(_address(bus), minor=(number + 2) % 8, **place)
        _rail(sysfs, _address(bus + 1), number, place)
    _uplink(sysfs)


def _amd(sysfs: Sysfs) -> None:
    for number, (bus, node) in enumerate(_BUSES):
        place, first = _switch_above(bus, node), (number + 3) % 8 * 8
        sysfs.amd(_address(bus), card=first + 1, render=128 + first, hive=2**63 + node, **place)
        _rail(sysfs, _address(bus + 1), number, place)
    _uplink(sysfs)


def _intel(sysfs: Sysfs) -> None:
    sysfs.intel("0000:00:02.0", card=0, render=128)
    for number, (bus, node) in enumerate(_BUSES[::2]):
        driver = "xe" if node else "i915"
        sysfs.intel(_address(bus), card=4 - number, render=132 - number, driver=driver, numa_node=node)
    _uplink(sysfs)


def _mixed(sysfs: Sysfs) -> None:
    for node in (0, 1):
        bus = 0x18 + 0x80 * node
        place = _switch_above(bus, node)
        sysfs.gaudi(_address(bus), index=1 - node, module=4 * node, verbs=2 + node, **place)
        _rail(sysfs, _address(bus + 1), node, place)
        sysfs.nvidia(_address(bus + 0x10), minor=1 - node, numa_node=node)
        first = 8 * node
        sysfs.amd(
            _address(bus + 0x20), card=first + 1, render=128 + first, partitions=1 + node, numa_node=node
        )
        driver = "xe" if node else "i915"
        sysfs.intel(_address(bus + 0x30), card=20 + node, render=150 + node, driver=driver, numa_node=node)
    parent = _address(0x60)
    sysfs.nic(parent, name="sriov0", verbs=20)
    for index in range(4):
        sysfs.vf(_address(0x60, function=index + 1), parent=parent, name=f"sriov0v{index}", verbs=21 + index)
    sysfs.vfio(_address(0x60, function=4), group=44)
    sysfs.touch("/dev/vhost-net", "/dev/net/tun")
    _uplink(sysfs)


def _large(sysfs: Sysfs) -> None:
    for number in range(64):
        node, bus = number // 16, 0x18 + number % 16 // 2 * 0x10
        place, bus = _switch_above(bus, node, domain=node), bus + 2 * (number % 2)
        sysfs.nvidia(_address(bus, node), minor=(number + 5) % 64, **place)
        _rail(sysfs, _address(bus + 1, node), number, place)
    _uplink(sysfs)


HOSTS: dict[str, Callable[[Sysfs], None]] = {
    "reference": _reference,
    "nvidia": _nvidia,
    "amd": _amd,
    "intel": _intel,
    "mixed": _mixed,
    "large": _large,
    "empty": lambda sysfs: None,
}


def write_host(name: str, root: Path, *, real_cpus: bool = False) -> Sysfs:
    """Write a host into `root`. If it is there already it stays, so that edits to it outlive a restart."""
    if name not in HOSTS:
        raise UserError(f"there is no made-up host {name[:80]!r}. Choose one of {', '.join(HOSTS)}.")
    online = sorted(read_list("/sys/devices/system/cpu/online") or {0}) if real_cpus else []
    wanted, found = f"{name} {online}", read_text(root / _MARKER)
    if found == wanted:
        return Sysfs(root)
    if found is not None:
        for folder in ("sys", "proc", "dev"):
            shutil.rmtree(root / folder, ignore_errors=True)
    elif (root / "sys").exists():
        raise UserError(f"{root} holds a host that was not made up here. Remove it, or use another folder.")
    root.mkdir(parents=True, exist_ok=True)
    (root / _MARKER).write_text("unfinished\n")
    sysfs = Sysfs(root)
    if real_cpus:
        # Further nodes have no CPUs, so their devices report the node with CPUs on their socket.
        nodes = {
            node: [(cpu,) for cpu in online if cpu % 2 == node] for node in range(4 if name == "large" else 2)
        }
        sysfs.numa(nodes, sockets={node: node % 2 for node in nodes})
    elif name == "large":
        sysfs.cpus(4, 8, nodes_per_socket=2)
    else:
        sysfs.cpus(2, 8)
    HOSTS[name](sysfs)
    (root / _MARKER).write_text(f"{wanted}\n")
    return sysfs
