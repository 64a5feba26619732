"""Reads the NUMA nodes, and finds the node with CPUs that stands for a device."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from device_plugin.host.cpus import read_cpus, read_list, read_mask
from device_plugin.host.files import list_numbers, read_text
from device_plugin.model.cpus import Cpu, NumaNode

_DISTANCE = re.compile(r"[0-9]{1,9}")


def read_nodes_and_cpus(root: Path) -> tuple[tuple[NumaNode, ...], tuple[Cpu, ...]]:
    base = f"{root}/sys/devices/system/node"
    ids = sorted(read_list(f"{base}/online") or list_numbers(base, "node"))
    node_of = {
        cpu: node
        for node in ids
        for cpu in read_list(f"{base}/node{node}/cpulist") or read_mask(f"{base}/node{node}/cpumap") or ()
    }
    cpus = read_cpus(root, node_of)
    nodes = []
    for node in ids:
        own = [cpu for cpu in cpus if cpu.numa_node == node]  # A node's own list has offline CPUs too.
        sockets = {cpu.socket for cpu in own}
        # The columns are the online nodes in order, whatever their IDs.
        columns = zip(ids, (read_text(f"{base}/node{node}/distance") or "").split(), strict=False)
        nodes.append(
            NumaNode(
                id=node,
                cpus=frozenset(cpu.id for cpu in own),
                socket=sockets.pop() if len(sockets) == 1 else None,
                distances={other: int(text) for other, text in columns if _DISTANCE.fullmatch(text)},
            )
        )
    return tuple(nodes), cpus


def nearest_with_cpus(node: int, nodes: Mapping[int, NumaNode], hints: Iterable[int | None]) -> int | None:
    """Return the nearest node with CPUs, which may be itself. The first hint that fits breaks a tie."""
    with_cpus = [other.id for other in nodes.values() if other.cpus]
    if node in with_cpus or not with_cpus:
        return node
    known = nodes[node].distances if node in nodes else {}
    least = min((known[other] for other in with_cpus if other in known), default=None)
    nearest = [other for other in with_cpus if known.get(other) == least]
    fallback = None if least is None else nearest[0]
    return next((hint for hint in hints if hint in nearest), fallback)
