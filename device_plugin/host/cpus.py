"""Reads the online CPUs, with their cores, caches and sockets."""

from collections.abc import Mapping
from pathlib import Path

from device_plugin.host.files import list_numbers, read_int, read_text
from device_plugin.model.cpus import Cpu, parse_list


def read_list(path: Path | str) -> frozenset[int] | None:
    """Read a list such as `0-7,16`."""
    text = read_text(path)
    try:
        return None if text is None else parse_list(text)
    except ValueError:
        return None


def read_mask(path: Path | str) -> frozenset[int] | None:
    """Read a mask such as `00ff,00000000`."""
    try:
        mask = int((read_text(path) or "").replace(",", ""), 16)
    except ValueError:
        return None
    return frozenset(bit for bit in range(mask.bit_length()) if mask >> bit & 1)


def read_cpus(root: Path, node_of: Mapping[int, int]) -> tuple[Cpu, ...]:
    """Each core and each cache is read once, through its lowest CPU."""
    base = f"{root}/sys/devices/system/cpu"
    cores: dict[int, tuple[int, int | None]] = {}
    caches: dict[int, int] = {}
    cpus = []
    for cpu in sorted(read_list(f"{base}/online") or node_of):
        folder = f"{base}/cpu{cpu}"
        if cpu not in cores:
            siblings = (
                read_list(f"{folder}/topology/thread_siblings_list")
                or read_list(f"{folder}/topology/core_cpus_list")
                or ()
            )
            socket = read_int(f"{folder}/topology/physical_package_id")
            cores |= dict.fromkeys((cpu, *siblings), (cpu, None if socket == -1 else socket))
            if cpu not in caches:
                caches |= dict.fromkeys(_sharing_l3(folder), cpu)
        core, socket = cores[cpu]
        cpus.append(Cpu(id=cpu, core=core, l3=caches.get(cpu), numa_node=node_of.get(cpu), socket=socket))
    return tuple(cpus)


def _sharing_l3(folder: str) -> frozenset[int]:
    for index in reversed(list_numbers(f"{folder}/cache", "index")):
        if read_int(f"{folder}/cache/index{index}/level") == 3:
            return read_list(f"{folder}/cache/index{index}/shared_cpu_list") or frozenset()
    return frozenset()
