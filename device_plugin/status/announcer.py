"""Tells the cluster of faults, recoveries and misaligned containers as Events, and labels the Node."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Protocol

import msgspec

from device_plugin.host import atomic
from device_plugin.model.holds import Pod
from device_plugin.node import alignment
from device_plugin.node.loop import Loop
from device_plugin.node.node import Node
from device_plugin.node.snapshot import Snapshot
from device_plugin.status import labels

# A container gets its resources one by one, within milliseconds. Until the last, it may only look misaligned.
SETTLE_SECONDS = 1.0
# After a restart, a standing fault goes unreported until its grace has run out again. That is no recovery.
RESTART_SECONDS = 6.0

ContainerName = tuple[str, str]  # The pod's UID, and the container's name.


class Link(Protocol):
    def post_pod_event(self, pod: Pod, reason: str, message: str) -> None: ...

    def post_node_event(self, reason: str, message: str, *, warning: bool) -> None: ...

    def set_labels(self, labels: Mapping[str, str], owned_prefixes: Sequence[str]) -> None: ...


class _Told(msgspec.Struct, frozen=True):
    """Kept on disk, so that a restart repeats nothing."""

    faults: frozenset[str] = frozenset()  # Device keys.
    containers: frozenset[ContainerName] = frozenset()


class Announcer:
    def __init__(self, node: Node, link: Link, *, label_node: bool) -> None:
        self._node = node
        self._link = link
        self._label_node = label_node
        self._labels: dict[str, str] | None = None
        self._file = node.paths.state_dir / "announced.json"
        self._told = _Told()
        self._unconfirmed: frozenset[str] = frozenset()  # Faults from before the restart, not seen since.
        self._started = time.monotonic()
        self._suspects: dict[tuple[ContainerName, tuple[str, ...]], float] = {}  # When each was first seen.
        self._loop = Loop("announcer", self._step, None)

    def start(self) -> None:
        with contextlib.suppress(OSError, msgspec.DecodeError):  # At worst, an Event comes twice.
            self._told = msgspec.json.decode(self._file.read_bytes(), type=_Told)
        self._unconfirmed = self._told.faults
        self._node.subscribe(self._loop.wake)
        self._loop.start()

    def stop(self) -> None:
        self._node.unsubscribe(self._loop.wake)
        self._loop.stop()

    def _step(self) -> None:
        snapshot = self._node.snapshot()
        if self._label_node and (wanted := labels.node_labels(snapshot.inventory)) != self._labels:
            self._link.set_labels(wanted, labels.OWNED_PREFIXES)
            self._labels = wanted
        told = _Told(self._tell_faults(snapshot), self._tell_misaligned(snapshot))
        self._loop.period = SETTLE_SECONDS if self._suspects or self._unconfirmed else None
        if told != self._told:
            self._told = told
            with contextlib.suppress(OSError):  # The node has a notice for a failing disk.
                atomic.replace_file(self._file, msgspec.json.encode(told))

    def _tell_faults(self, snapshot: Snapshot) -> frozenset[str]:
        waiting = time.monotonic() - self._started < RESTART_SECONDS
        self._unconfirmed = self._unconfirmed.difference(snapshot.faults) if waiting else frozenset()
        for device in snapshot.inventory.devices:
            fault, name = snapshot.faults.get(device.key), f"{device.model} {device.key}"
            if fault and device.key not in self._told.faults:
                message = f"{name} is unhealthy: {fault}"
                self._link.post_node_event("DeviceUnhealthy", message, warning=True)
                holders = {uid for hold in snapshot.holds if hold.key == device.key for uid in hold.pod_uids}
                for uid in holders & snapshot.pods.keys():
                    self._link.post_pod_event(snapshot.pods[uid], "DeviceUnhealthy", message)
            elif not fault and device.key in self._told.faults - self._unconfirmed:
                self._link.post_node_event("DeviceRecovered", f"{name} is healthy again", warning=False)
        return self._unconfirmed.union(snapshot.faults)

    def _tell_misaligned(self, snapshot: Snapshot) -> frozenset[ContainerName]:
        containers, now = alignment.containers(snapshot), time.monotonic()
        holding = {container.pod_uid for container in containers}
        told = {name for name in self._told.containers if name[0] in holding}
        suspects = {}
        for container in containers:
            name, pod = (container.pod_uid, container.name or ""), snapshot.pods.get(container.pod_uid)
            if pod is None or name in told or not (container.problems and container.prepared):
                continue
            since = self._suspects.get((name, container.problems), now)
            if now - since < SETTLE_SECONDS:
                suspects[name, container.problems] = since
                continue
            subject = f"Container {container.name}" if container.name else "The pod"
            message = f"{subject} could not be aligned: {'; '.join(container.problems)}"
            self._link.post_pod_event(pod, "DevicesMisaligned", message)
            told.add(name)
        self._suspects = suspects
        return frozenset(told)
