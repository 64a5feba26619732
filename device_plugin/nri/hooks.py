"""What the agent does at each step in the life of a pod. Any thread may call any method."""

import collections
import logging
import threading
from collections.abc import Sequence

from device_plugin.model.errors import Refusal
from device_plugin.model.holds import Pod
from device_plugin.node.node import Node
from device_plugin.nri.cpusets import Changes, Cpuset, Cpusets
from device_plugin.nri.nics import Nics
from device_plugin.nri.pins import Pins
from device_plugin.nri.variables import merged_variables
from device_plugin.nri.workloads import Container, PostEvent, Sandbox, Workloads, check_claims

log = logging.getLogger(__name__)


class Hooks:
    """A method that returns changes counts them as sent."""

    def __init__(self, node: Node, post_event: PostEvent | None, wake: threading.Event) -> None:
        self._node = node
        self._post_event = post_event
        self._wake = wake  # Asks for a call to `tidy`.
        self._lock = threading.Lock()
        self._workloads = Workloads()
        self._pins = Pins(node, self._workloads, self._report)
        self._cpusets = Cpusets(node, self._workloads, self._report)
        self._stopped: collections.deque[str] = collections.deque(maxlen=256)  # The latest ones.
        self.nics = Nics(node, self._report, wake)

    def synchronize(self, sandboxes: Sequence[Sandbox], containers: Sequence[Container]) -> Changes:
        with self._lock:
            self._workloads.known = True
            self._workloads.sandboxes = {sandbox.id: sandbox for sandbox in sandboxes}
            self._workloads.containers = {container.id: container for container in containers}
            self._node.refresh()
            self._pins.end_finished()
            for container in containers:
                self._pins.remember(container)
            self.nics.synchronize(sandboxes)
            self._node.set_nri_connected(True)
            self._wake.set()
            return self._updates()

    def disconnect(self) -> None:
        with self._lock:
            self._workloads.known = False
            self._workloads.sandboxes, self._workloads.containers = {}, {}
            self._node.set_nri_connected(False)

    def run_sandbox(self, sandbox: Sandbox) -> None:
        self.nics.move_in(sandbox)
        with self._lock:
            self._workloads.sandboxes[sandbox.id] = sandbox

    def stop_sandbox(self, id: str) -> None:
        with self._lock:
            self._workloads.sandboxes.pop(id, None)
            containers = self._workloads.containers
            self._workloads.containers = {c.id: c for c in containers.values() if c.sandbox.id != id}
            self._pins.end_finished()
        self.nics.move_out(id)

    def create(
        self, container: Container, env: Sequence[tuple[str, str]]
    ) -> tuple[Cpuset | None, dict[str, str], Changes]:
        """Return its cpuset, its variables to replace and the changes to others, or raise Refusal."""
        if not self.nics.move_in(container.sandbox):
            raise Refusal("the pod's NICs are still on their way in. The kubelet will try again")
        with self._lock:
            self._node.refresh()
            check_claims(container, self._node.snapshot())
            self._workloads.sandboxes[container.sandbox.id] = container.sandbox
            self._pins.remember(container)
            self._pins.assign(container)
            self._pins.catch_up()
            cpuset = self._cpusets.for_new(container)
            changes = self._cpusets.take_updates()  # Before it is listed: a reply may not update it.
            container.carried = tuple(other for other, _ in changes)
            self._workloads.containers[container.id] = container
            return cpuset, self._variables(container, env), changes

    def started(self, seen: Container) -> None:
        with self._lock:
            if seen.id in self._stopped:  # A brief container's stop can be told before its start.
                return
            if seen.id not in self._workloads.containers:  # Older runtimes miss one during Synchronize.
                self._workloads.sandboxes[seen.sandbox.id] = seen.sandbox
                self._workloads.containers[seen.id] = seen
                self._pins.remember(seen)
                self._wake.set()
            container = self._workloads.containers[seen.id]
            if container.updated_early:
                container.cpus = None
                self._wake.set()
            container.started, container.updated_early, container.carried = True, False, ()

    def resize(self, wanted: Container) -> Changes:
        """A Refusal fails the resize, and leaves the container as it was."""
        with self._lock:
            if container := self._workloads.containers.get(wanted.id):
                before = container.whole_cpus
                container.whole_cpus = wanted.whole_cpus
                try:
                    if wanted.whole_cpus != before:
                        self._pins.assign(container)
                        container.exclusive = True  # Its move is on time, and needs no event.
                except Refusal:
                    container.whole_cpus = before
                    raise
                if wanted.cpus != container.cpus:
                    container.cpus = None  # The request has a cpuset of its own.
            return self._updates()

    def stop(self, id: str) -> Changes:
        with self._lock:
            self._stopped.append(id)
            self._forget(id)
            return self._updates()

    def remove(self, id: str) -> None:
        with self._lock:
            self._forget(id)

    def updates(self) -> Changes:
        with self._lock:
            return self._updates()

    def tidy(self) -> bool:
        """Follow what changed without a hook. Return whether the runtime has something to be told."""
        self.nics.tidy()
        with self._lock:
            self._pins.end_finished()
            if not self._pins.catch_up():
                self._wake.set()
            return self._workloads.known and self._cpusets.are_stale()

    def _updates(self) -> Changes:
        self._pins.catch_up()
        return self._cpusets.take_updates()

    def _variables(self, container: Container, env: Sequence[tuple[str, str]]) -> dict[str, str]:
        merged = merged_variables(container, dict(env), self._node.snapshot())
        # Where a name comes twice, the runtime replaces the first, and the container gets the second.
        for name in merged:
            if sum(each == name for each, _ in env) > 1:
                message = (
                    f"Container {container.name} has all its devices, but the runtime may list only one "
                    f"claim's in {name}, which its image, its spec or a limit sets too. Use one claim."
                )
                self._report(container.sandbox.pod, "VariableNotMerged", message)
        return merged

    def _forget(self, id: str) -> None:
        container = self._workloads.containers.pop(id, None)
        # It never started. If another plugin failed its creation, the runtime dropped our whole reply.
        for other in container.carried if container else ():
            other.cpus = None

    def _report(self, pod: Pod, reason: str, message: str) -> None:
        log.warning("Pod %s: %s", pod, message)
        if self._post_event:
            self._post_event(pod, reason, message)
