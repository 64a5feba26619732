"""Works out each container's cpuset from the ledger, and which containers must be told."""

import contextlib
import functools
import os
from collections.abc import Iterable

import msgspec

from device_plugin.host import kubelet
from device_plugin.host.cpus import read_list
from device_plugin.model.cpus import format_list
from device_plugin.node.cpus import DISABLED, STATIC_POLICY
from device_plugin.node.node import Node
from device_plugin.node.snapshot import Snapshot
from device_plugin.nri.workloads import Container, PostEvent, Workloads, claimed_cpus

_as_list = functools.lru_cache(maxsize=1024)(format_list)


class Cpuset(msgspec.Struct, frozen=True):
    cpus: str
    mems: str = ""  # Empty: leave as it is.
    exclusive: bool = False
    bound: bool = False


Changes = list[tuple[Container, Cpuset]]


class Cpusets:
    def __init__(self, node: Node, workloads: Workloads, post_event: PostEvent) -> None:
        self._node = node
        self._workloads = workloads
        self._post_event = post_event
        # While this file exists, some container may lack CPUs because of us, whatever the config says now.
        self._reminder = node.paths.state_dir / "cpusets-narrowed"
        self._narrowed = os.path.exists(self._reminder)

    def for_new(self, container: Container) -> Cpuset | None:
        """Return what a container must start with, or None to leave it alone."""
        for _, cpuset in self._changes([container]):
            self._record(container, cpuset)
            return cpuset
        return None

    def are_stale(self) -> bool:
        stale = bool(self._changes(self._workloads.containers.values()))
        if self._narrowed and not stale and not self._node.snapshot().cpus.exclusive:
            self._narrowed = False
            with contextlib.suppress(OSError):
                self._reminder.unlink()
        return stale

    def take_updates(self) -> Changes:
        """The caller must send these. Holders come last, so that the others have left their CPUs."""
        changes = self._changes(self._workloads.containers.values())
        for container, cpuset in changes:
            if cpuset.exclusive and not container.exclusive:
                message = f"Container {container.name} started unpinned, and now runs on CPUs {cpuset.cpus}."
                self._post_event(container.sandbox.pod, "CPUsPinnedLate", message)
            container.updated_early = not container.started
            self._record(container, cpuset)
        return sorted(changes, key=lambda change: change[1].exclusive)

    def _record(self, container: Container, cpuset: Cpuset) -> None:
        container.cpus, container.mems = cpuset.cpus, cpuset.mems or container.mems
        container.exclusive, container.bound = cpuset.exclusive, cpuset.bound
        if not self._narrowed and self._node.snapshot().cpus.exclusive:
            self._narrowed = True
            with contextlib.suppress(OSError):  # The ledger has just written here, and reports a bad disk.
                self._reminder.touch()

    def _are_ours(self, snapshot: Snapshot) -> bool:
        cpus = snapshot.cpus
        if cpus.blocker == DISABLED:
            unfinished = bool(cpus.exclusive) or self._narrowed
            return unfinished and kubelet.cpu_manager_policy(self._node.paths) != "static"
        return cpus.blocker != STATIC_POLICY

    def _changes(self, containers: Iterable[Container]) -> Changes:
        snapshot = self._node.snapshot()
        online = snapshot.cpus.online
        if not online or not self._are_ours(snapshot):
            return []
        everywhere, shared = _as_list(online), Cpuset(_as_list(snapshot.cpus.shared))
        pins = {(pin.pod_uid, pin.container): pin.cpus for pin in snapshot.pins}
        memory = _Memory(self._node, snapshot)
        changes = []
        for container in containers:
            own = (claimed_cpus(container, snapshot) or pins.get(container.key, frozenset())) & online
            wanted = Cpuset(_as_list(own), exclusive=True) if own else shared
            if own and snapshot.config.cpu.bind_memory and (mems := memory.beside(own)):
                wanted = Cpuset(wanted.cpus, mems, exclusive=True, bound=True)
            elif container.bound:
                wanted = Cpuset(wanted.cpus, _as_list(memory.nodes), wanted.exclusive)
            present = everywhere if container.cpus == "" else container.cpus
            if present != wanted.cpus or wanted.mems not in ("", container.mems):
                changes.append((container, wanted))
            else:
                container.exclusive, container.bound = wanted.exclusive, wanted.bound
        return changes


class _Memory:
    """The NUMA nodes that have memory, read only if some container is bound."""

    def __init__(self, node: Node, snapshot: Snapshot) -> None:
        self._root = node.paths.host_root
        self._numa_nodes = snapshot.inventory.numa_nodes

    @functools.cached_property
    def nodes(self) -> frozenset[int]:
        listed = read_list(f"{self._root}/sys/devices/system/node/has_memory")
        return frozenset(listed or (node.id for node in self._numa_nodes))

    def beside(self, cpus: frozenset[int]) -> str:
        """The kernel refuses a node without memory, and the container would not start."""
        return _as_list(self.nodes & {node.id for node in self._numa_nodes if not node.cpus.isdisjoint(cpus)})
