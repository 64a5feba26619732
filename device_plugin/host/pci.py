"""Reads the PCI functions that a device family may want, and where each one sits."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from device_plugin.host.cpus import read_mask
from device_plugin.host.files import link_name, list_names, read_int
from device_plugin.host.numa import nearest_with_cpus
from device_plugin.model.cpus import NumaNode
from device_plugin.model.device import Location, address_order
from device_plugin.model.host import PciFunction

DEVICES = "sys/bus/pci/devices"
NETWORK, DISPLAY, ACCELERATOR = 0x02, 0x03, 0x12  # Base classes.
_OTHER_SUBCLASSES = (0x0680, 0x0B40, 0x0C06)  # NVSwitches, co-processors and early InfiniBand adapters.

_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_ROOT = re.compile(r"pci[0-9a-f]{4,8}:[0-9a-f]{2}")


def folder_of(root: Path, address: str) -> str:
    return f"{root}/{DEVICES}/{address}"


def base_class(function: PciFunction) -> int | None:
    return None if function.class_code is None else function.class_code >> 16


def driver_problem(driver: str | None, wanted: str) -> str:
    """Say why a function has none of the device nodes that the driver `wanted` makes."""
    if driver is None:
        return f"it waits for the {wanted} driver. Load that driver on the host"
    if driver in wanted.split(" or "):
        return f"it waits for the {driver} driver to create its device nodes. If that lasts, see dmesg"
    return f"it is bound to {driver}. Bind it to the {wanted} driver"


def read_functions(root: Path, nodes: Mapping[int, NumaNode]) -> tuple[PciFunction, ...]:
    functions = []
    for address in sorted(filter(_ADDRESS.fullmatch, list_names(f"{root}/{DEVICES}")), key=address_order):
        folder = folder_of(root, address)
        code = read_int(f"{folder}/class", 16)
        if code is None or code >> 16 in (NETWORK, DISPLAY, ACCELERATOR) or code >> 8 in _OTHER_SUBCLASSES:
            functions.append(
                PciFunction(
                    path=Path(folder),
                    location=_locate(folder, address, nodes),
                    vendor=read_int(f"{folder}/vendor", 16),
                    device=read_int(f"{folder}/device", 16),
                    class_code=code,
                    driver=link_name(f"{folder}/driver"),
                    physical_function=link_name(f"{folder}/physfn"),
                )
            )
    return tuple(functions)


def _locate(folder: str, address: str, nodes: Mapping[int, NumaNode]) -> Location:
    try:
        above = os.readlink(folder).split("/")[:-1]
    except OSError:
        above = []
    # Hyper-V puts the root deep in the path, and VMD nests a second one below the first.
    roots = [depth for depth, part in enumerate(above) if _ROOT.fullmatch(part)]
    bridges = above[roots[-1] + 1 :] if roots else []
    node = _numa_node(folder, len(above) - roots[0] if roots else 0, nodes)
    return Location(
        address=address,
        numa_node=node,
        socket=nodes[node].socket if node is not None and node in nodes else None,
        root=above[roots[0]] if roots else None,
        # After the root port, each switch adds its upstream port and then a downstream port.
        switches=tuple(bridges[1::2]),
    )


def _numa_node(folder: str, ancestors: int, nodes: Mapping[int, NumaNode]) -> int | None:
    def hints() -> Iterator[int | None]:
        for steps in range(1, ancestors + 1):
            yield read_int(f"{folder}/{'../' * steps}numa_node")
        yield _node_of_local_cpus(folder, nodes)

    node = read_int(f"{folder}/numa_node")
    if node is None:
        return _node_of_local_cpus(folder, nodes)
    # Linux reports -1 when firmware names no node. Calling that node 0 would promise what nobody knows.
    return None if node < 0 else nearest_with_cpus(node, nodes, hints())


def _node_of_local_cpus(folder: str, nodes: Mapping[int, NumaNode]) -> int | None:
    local = read_mask(f"{folder}/local_cpus") or frozenset()
    touched = [node.id for node in nodes.values() if node.cpus & local]
    return touched[0] if len(touched) == 1 and len(nodes) > 1 else None
