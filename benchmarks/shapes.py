"""Made-up hosts of any size. Every card has a NIC on its PCIe switch."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from device_plugin.simulate.hosts import HOSTS
from tests.nvidia.mock import MockNvml
from tests.rig import GAUDI

NVIDIA = "nvidia.com/gpu"
AMD = "amd.com/gpu"
_NVSWITCH = "0000:05:00.0"


class Shape(NamedTuple):
    name: str
    resource: str
    devices: int
    write: Callable

    def __call__(self, sysfs):
        return self.write(sysfs)


def gaudi():
    def write(sysfs):
        sysfs.cpus(2, 8)
        HOSTS["reference"](sysfs)

    return Shape("Gaudi", GAUDI, 8, write)


def plain(cards, *, cores_per_node=8):
    """NVIDIA GPUs, two to a switch, without NVML."""

    def write(sysfs):
        _nvidia(sysfs, cards, nodes=2 if cards <= 16 else 4, per_switch=2, cores_per_node=cores_per_node)

    return Shape("no fabric", NVIDIA, cards, write)


def switch_fabric(cards):
    def write(sysfs):
        plain(cards)(sysfs)
        sysfs.function(_NVSWITCH, "10de:22a3", 0x068000, driver="nvidia-nvswitch")
        nvml = MockNvml(sysfs.root)
        for gpu in nvml.gpus.values():
            gpu.links, gpu.fabric = (_NVSWITCH,) * 18, 3
        nvml.save()
        return nvml

    return Shape("NVSwitch", NVIDIA, cards, write)


def mesh(cards):
    """Boards of eight, each a hybrid cube mesh: two full quads, with links of one or two lanes."""

    def write(sysfs):
        plain(cards)(sysfs)
        nvml = MockNvml(sysfs.root)
        for board in range(0, cards, 8):
            gpus = nvml.addresses[board : board + 8]
            for a, b in itertools.combinations(range(8), 2):
                if lanes := {1: 1, 2: 1, 3: 2, 4: 2}.get(a ^ b):
                    nvml.gpus[gpus[a]].links += (gpus[b],) * lanes
                    nvml.gpus[gpus[b]].links += (gpus[a],) * lanes
        nvml.save()
        return nvml

    return Shape("NVLink mesh", NVIDIA, cards, write)


def sub_numa(cards):
    def write(sysfs):
        _nvidia(sysfs, cards, nodes=4 if cards == 8 else 8, per_switch=1, cores_per_node=4)

    return Shape("sub-NUMA", NVIDIA, cards, write)


def hives(cards):
    return Shape("AMD hives of 4", AMD, cards, lambda sysfs: _amd(sysfs, cards, per_hive=4, partitions=1))


def cpx(cards):
    """One hive, with eight partitions to a card."""
    return Shape("AMD CPX", AMD, 8 * cards, lambda sysfs: _amd(sysfs, cards, per_hive=8, partitions=8))


def replicas(count):
    """Return the config that gives eight NVIDIA GPUs this many replicas in all."""
    return {"sharing": {"timeSlicing": {"resources": [{"name": NVIDIA, "replicas": count // 8}]}}}


def _nvidia(sysfs, cards, **layout):
    for number, address, place in _slots(sysfs, cards, **layout):
        sysfs.nvidia(address, minor=(number + 2) % cards, **place)


def _amd(sysfs, cards, per_hive, partitions):
    for number, address, place in _slots(sysfs, cards, nodes=2, per_switch=1, cores_per_node=8):
        first, hive = number * partitions, 1 + number // per_hive
        sysfs.amd(address, card=first + 1, render=128 + first, hive=hive, partitions=partitions, **place)


def _slots(sysfs, cards, nodes, per_switch, cores_per_node):
    """Write the CPUs and the NICs, and yield where each card goes. Each switch has its own PCI domain."""
    sysfs.cpus(nodes, cores_per_node, nodes_per_socket=nodes // 2)
    for number in range(cards):
        domain, bus = f"{1 + number // per_switch:04x}", 0x18 + number % per_switch * 2
        place = {
            "numa_node": number * nodes // cards,
            "root": f"pci{domain}:14",
            "switches": (f"{domain}:15:00.0",),
        }
        sysfs.nic(f"{domain}:{bus + 1:02x}:00.0", name=f"rail{number}", verbs=number, **place)
        yield number, f"{domain}:{bus:02x}:00.0", place
