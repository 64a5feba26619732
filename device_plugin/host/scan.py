"""One scan of a host."""

import os
from collections.abc import Collection
from pathlib import Path

from device_plugin.config.schema import Config
from device_plugin.host import nccl, net, numa, pci
from device_plugin.host.files import below
from device_plugin.model.errors import UserError
from device_plugin.model.host import Host
from device_plugin.model.nvidia import NvidiaReport

_NO_REPORT = NvidiaReport()


def read_host(
    root: Path, config: Config, *, node_addresses: Collection[str] = (), nvidia: NvidiaReport = _NO_REPORT
) -> Host:
    if not os.path.isdir(root / "sys"):
        raise UserError(
            f"cannot read a host at {root}: it has no sys folder. "
            "Pass --host-root the folder where the host's / is mounted, or an unpacked capture."
        )
    numa_nodes, cpus = numa.read_nodes_and_cpus(root)
    nodes = {node.id: node for node in numa_nodes}
    functions = pci.read_functions(root, nodes)
    places, notices = _provider_places(root, config)
    if places and not any(function.address in places for function in functions):
        notices += (
            "The NCCL topology file names no device of this host. Use the one for this machine type.",
        )
    return Host(
        root=root,
        numa_nodes=numa_nodes,
        cpus=cpus,
        functions=tuple(nccl.relocate(function, places, nodes) for function in functions),
        uplinks=net.read_uplinks(root, functions, node_addresses),
        nvidia=nvidia,
        notices=notices,
    )


def _provider_places(root: Path, config: Config) -> tuple[dict[str, nccl.Place], tuple[str, ...]]:
    if config.topology_file:
        return nccl.read_places(root, config.topology_file), ()
    if not os.path.exists(below(root, nccl.DEFAULT_FILE)):
        return {}, ()
    try:
        return nccl.read_places(root, nccl.DEFAULT_FILE), ()
    except UserError as error:  # Nobody asked for this file, so it must not stop the agent.
        return {}, (str(error),)
