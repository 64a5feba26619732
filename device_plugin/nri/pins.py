"""When a container of a Guaranteed pod gets its exclusive CPUs, and when they go back."""

import contextlib
import time
from collections.abc import Callable

from device_plugin.host import kubelet
from device_plugin.model.cpus import parse_list
from device_plugin.model.errors import Refusal
from device_plugin.model.holds import Pin
from device_plugin.node.node import Node
from device_plugin.node.snapshot import Snapshot
from device_plugin.nri.workloads import SHARES_PER_CPU, Container, PostEvent, Workloads, claimed_cpus

# Without the API server a finished pod looks like one whose sandbox is being replaced, which takes seconds.
NEW_SANDBOX_SECONDS = 30.0
CATCH_UP_SECONDS = 0.4  # Each pin waits for the disk, and the runtime waits 2 s. A later round does the rest.


class Pins:
    def __init__(self, node: Node, workloads: Workloads, post_event: PostEvent) -> None:
        self._node = node
        self._workloads = workloads
        self._post_event = post_event
        self._created: dict[str, dict[str, int]] = {}  # By sandbox: the shares of each container so far.
        self._idle_since: dict[str, float] = {}  # By UID: pods that have pins but no sandbox.

    def remember(self, container: Container) -> None:
        """Note a container that is new to us, and take back the CPUs of its pod's init containers."""
        sandbox = container.sandbox
        created = self._created.setdefault(sandbox.id, {})
        if container.name in created or not sandbox.guaranteed:
            return
        created[container.name] = container.shares
        self._release_init_containers(container)

    def _release_init_containers(self, container: Container) -> None:
        sandbox = container.sandbox
        own = [pin for pin in self._node.snapshot().pins if pin.pod_uid == sandbox.pod.uid]
        sizes = {pin.container: len(pin.cpus) * SHARES_PER_CPU for pin in own}
        sizes |= self._created.get(sandbox.id, {})
        # NRI does not say which containers are init containers. But only they take a pod's sum past its
        # size, and each has ended when a later container is first created.
        if sum(sizes.values()) > sandbox.shares:
            alive = {container.key, *(each.key for each in self._workloads.containers.values())}
            self._release(lambda pin: pin in own and (pin.pod_uid, pin.container) not in alive)

    def assign(self, container: Container) -> None:
        """Make the ledger's pin fit a new or resized container, or raise Refusal."""
        snapshot = self._node.snapshot()
        pin = next((pin for pin in snapshot.pins if (pin.pod_uid, pin.container) == container.key), None)
        if _fits(pin, container, snapshot):
            return
        try:
            self._change(container, pin, snapshot)
        except Refusal:
            # The scheduler has counted these pods as gone, or it would not have sent this one.
            idle = self._idle_pods()
            self._release(lambda pin: pin.pod_uid in idle)
            if pin is None:  # The end of an init container may have been told only after the first try.
                self._release_init_containers(container)
            self._change(container, pin, snapshot)

    def catch_up(self) -> bool:
        """Pin what started while we were away or CPUs were off. Return False if time ran out."""
        snapshot = self._node.snapshot()
        if not snapshot.pins and not _is_giving(snapshot):
            return True
        pins = {(pin.pod_uid, pin.container): pin for pin in snapshot.pins}
        containers = self._workloads.containers.values()
        wrong = [each for each in containers if not _fits(pins.get(each.key), each, snapshot)]
        free = len(snapshot.cpus.offered - snapshot.cpus.exclusive)
        deadline = time.monotonic() + CATCH_UP_SECONDS
        # First those that sit on CPUs of their own already, before others are given these.
        for container in sorted(wrong, key=lambda each: len(_running_on(each)) != each.whole_cpus):
            if time.monotonic() > deadline:
                return False
            pin = pins.get(container.key)
            if container.refused and container.whole_cpus > free + len(pin.cpus if pin else ()):
                continue
            try:
                self._change(container, pin, snapshot)
            except Refusal as refusal:
                if not container.refused:
                    message = f"Container {container.name} runs without its exclusive CPUs: {refusal}."
                    self._post_event(container.sandbox.pod, "CPUsNotPinned", message)
                container.refused = True
        return True

    def end_finished(self) -> None:
        """containerd reports no end for a sandbox that is older than itself, so events are not enough."""
        for id in self._created.keys() - self._workloads.sandboxes.keys():
            del self._created[id]
        snapshot, now = self._node.snapshot(), time.monotonic()
        self._idle_since = {uid: self._idle_since.get(uid, now) for uid in self._idle_pods()}
        running = {each.sandbox.pod.uid for each in self._workloads.containers.values()}
        quiet = {pin.pod_uid for pin in snapshot.pins} - running
        folders = kubelet.pod_folders(self._node.paths) if quiet else None

        def has_ended(uid: str) -> bool:
            pod = snapshot.pods.get(uid)
            return (
                (folders is not None and uid not in folders)
                or (pod is not None and (pod.finished or (pod.deleting and self._workloads.known)))
                or (pod is None and now - self._idle_since.get(uid, now) > NEW_SANDBOX_SECONDS)
            )

        ended = set(filter(has_ended, quiet))
        self._release(lambda pin: pin.pod_uid in ended)

    def _idle_pods(self) -> set[str]:
        if not self._workloads.known:
            return set()
        alive = {sandbox.pod.uid for sandbox in self._workloads.sandboxes.values()}
        return {pin.pod_uid for pin in self._node.snapshot().pins} - alive

    def _change(self, container: Container, pin: Pin | None, snapshot: Snapshot) -> None:
        if count := _wanted(container, snapshot):
            self._node.pin(*container.key, count, pin.cpus if pin else _running_on(container))
        else:
            self._release(lambda each: each == pin)

    def _release(self, is_over: Callable[[Pin], bool]) -> None:
        with contextlib.suppress(Refusal):  # The disk is full. A notice says so, and the pin stays.
            self._node.unpin(is_over)


def _is_giving(snapshot: Snapshot) -> bool:
    return snapshot.config.cpu.source == "guaranteed-pods" and not snapshot.cpus.blocker


def _wanted(container: Container, snapshot: Snapshot) -> int:
    qualifies = container.whole_cpus and _is_giving(snapshot) and not claimed_cpus(container, snapshot)
    return container.whole_cpus if qualifies else 0


def _fits(pin: Pin | None, container: Container, snapshot: Snapshot) -> bool:
    """A pin outlives the setting that it was given under."""
    if pin is None:
        return not _wanted(container, snapshot)
    return len(pin.cpus) == container.whole_cpus and pin.cpus <= snapshot.cpus.online


def _running_on(container: Container) -> frozenset[int]:
    return parse_list(container.cpus or "")
