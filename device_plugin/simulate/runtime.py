"""A stand-in for the NRI side of a container runtime. It keeps each container's cpuset, and runs nothing."""

import contextlib
import itertools
import shutil
import socket
import threading
from collections.abc import Iterable, Mapping

from google.protobuf.message import Message

from device_plugin.model.cpus import parse_list
from device_plugin.model.paths import Paths
from device_plugin.nri import frames
from device_plugin.nri.plugin import NOTIFICATIONS
from device_plugin.nri.ttrpc import PLUGIN_SERVICE
from device_plugin.nri.workloads import MAX_SHARES, SHARES_PER_CPU
from device_plugin.wire.nri import ttrpc_pb2
from device_plugin.wire.nri.v1alpha1 import api_pb2 as api

PATIENCE_SECONDS = 20.0  # A real runtime waits 2 s, but a test must not depend on the machine's speed.
PERIOD = 100_000
SYNC_PART = 200  # Containers in each part of a Synchronize.


class PluginError(Exception):
    """A plugin answered with an error, which fails the operation."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Connection:
    """The runtime's end of one plugin's connection."""

    def __init__(self, link: socket.socket) -> None:
        link.settimeout(PATIENCE_SECONDS)
        self.link = link
        self.events = 0
        self._parser = frames.Parser(frames.MAX_SENT_FRAME)
        self._streams = itertools.count(1, 2)

    def register(self) -> None:
        call = self._receive()
        self._send(frames.Message(call.channel, call.stream, frames.RESPONSE, b""))
        self.events = api.ConfigureResponse.FromString(self.call("Configure", api.ConfigureRequest())).events

    def call(self, method: str, request: Message) -> bytes:
        body = ttrpc_pb2.Request(service=PLUGIN_SERVICE, method=method, payload=request.SerializeToString())
        stream = next(self._streams)
        self._send(frames.Message(frames.PLUGIN_CHANNEL, stream, frames.REQUEST, body.SerializeToString()))
        reply = ttrpc_pb2.Response.FromString(self._receive().body)
        if reply.status.code:
            raise PluginError(reply.status.code, reply.status.message)
        return reply.payload

    def _send(self, message: frames.Message) -> None:
        self.link.sendall(b"".join(frames.encode(message, frames.MAX_FRAME)))

    def _receive(self) -> frames.Message:
        while data := self.link.recv(1 << 16):
            for message in self._parser.feed(data):
                return message
        raise ConnectionResetError


class Runtime:
    """Like a real one it fails open: without a plugin, containers start unchanged."""

    def __init__(self, paths: Paths, *, state_change: bool = True) -> None:
        """`state_change` sends events as runtimes before NRI 0.12 do."""
        self.pods: dict[str, api.PodSandbox] = {}
        self.containers: dict[str, api.Container] = {}
        self.updated: list[str] = []  # The container's ID, for each update so far.
        self.connections: list[Connection] = []
        self._paths = paths
        self._state_change = state_change
        self._ids = (f"{number:064x}" for number in itertools.count(1))
        self._lock = threading.RLock()
        self._listener: socket.socket | None = None

    def start(self) -> None:
        self._paths.nri_socket.parent.mkdir(parents=True, exist_ok=True)
        self._paths.nri_socket.unlink(missing_ok=True)
        self._listener = listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._paths.nri_socket))
        listener.listen()
        threading.Thread(target=self._accept, args=(listener,), name="runtime", daemon=True).start()

    def stop(self) -> None:
        """Stop serving NRI. Pods and containers stay, and more can be started."""
        with self._lock:
            if self._listener:
                self._listener.shutdown(socket.SHUT_RDWR)
            for connection in self.connections:
                connection.link.close()
            self._listener, self.connections = None, []

    def run_pod(
        self, uid: str, *, cpus: float = 0, guaranteed: bool = False, netns: str | None = None
    ) -> api.PodSandbox:
        """`cpus` is the request of the whole pod. A UID that is known gets a further sandbox."""
        pod = api.PodSandbox(id=next(self._ids), uid=uid, name=uid, namespace="default", pid=1)
        pod.linux.cgroup_parent = f"/kubepods/pod{uid}" if guaranteed else f"/kubepods/burstable/pod{uid}"
        pod.linux.pod_resources.CopyFrom(_resources(cpus))
        if netns:
            pod.linux.namespaces.add(type="network", path=netns)
        (self._paths.kubelet_dir / "pods" / uid).mkdir(parents=True, exist_ok=True)
        with self._lock:
            self._notify("RunPodSandbox", pod)
            self.pods[pod.id] = pod
        return pod

    def stop_pod(self, pod: api.PodSandbox) -> None:
        with self._lock:
            for container in [each for each in self.containers.values() if each.pod_sandbox_id == pod.id]:
                self.stop_container(container)
            pod.pid = 0
            pod.linux.ClearField("namespaces")
            self._notify("StopPodSandbox", pod)

    def delete_pod(self, pod: api.PodSandbox) -> None:
        with self._lock:
            self.stop_pod(pod)
            shutil.rmtree(self._paths.kubelet_dir / "pods" / pod.uid, ignore_errors=True)
            self._notify("RemovePodSandbox", self.pods.pop(pod.id))

    def create_container(
        self,
        pod: api.PodSandbox,
        name: str = "main",
        *,
        cpus: float = 0,
        quota: bool = True,
        env: Mapping[str, str] = {},
        cdi_env: Mapping[str, str] = {},
    ) -> api.Container:
        """Return the container, which later updates change in place, or raise PluginError."""
        container = api.Container(id=next(self._ids), pod_sandbox_id=pod.id, name=name)
        container.linux.resources.CopyFrom(_resources(cpus, quota))
        container.env[:] = _entries(env) + _entries(cdi_env)
        with self._lock:
            request = api.HookRequest(pod=pod, container=container)
            for payload in self._call(api.CREATE_CONTAINER, "CreateContainer", request):
                reply = api.CreateContainerResponse.FromString(payload)
                container.linux.resources.MergeFrom(reply.adjust.linux.resources)
                adjusted = {each.key: each.value for each in reply.adjust.env}
                repeated = {name: value for name, value in cdi_env.items() if name in env}  # These still win.
                container.env[:] = _entries({**env, **cdi_env, **adjusted, **repeated})
                self._apply(reply.update)
            container.state = api.CONTAINER_CREATED
            self.containers[container.id] = container
        return container

    def start_container(self, container: api.Container) -> api.Container:
        with self._lock:
            container.state = api.CONTAINER_RUNNING
            self._notify("PostStartContainer", self.pods[container.pod_sandbox_id], container)
        return container

    def resize(self, container: api.Container, cpus: float, cpuset: str = "") -> None:
        resources = _resources(cpus)
        resources.cpu.cpus = cpuset
        with self._lock:
            pod = self.pods[container.pod_sandbox_id]
            request = api.HookRequest(pod=pod, container=container, linux_resources=resources)
            replies = self._call(api.UPDATE_CONTAINER, "UpdateContainer", request)
            container.linux.resources.MergeFrom(resources)
            for payload in replies:
                self._apply(api.UpdatesResponse.FromString(payload).update)

    def stop_container(self, container: api.Container) -> None:
        with self._lock:
            del self.containers[container.id]
            request = api.HookRequest(pod=self.pods[container.pod_sandbox_id], container=container)
            for payload in self._call(api.STOP_CONTAINER, "StopContainer", request):
                self._apply(api.UpdatesResponse.FromString(payload).update)

    def _accept(self, listener: socket.socket) -> None:
        with listener, contextlib.suppress(OSError):
            while True:
                connection = Connection(listener.accept()[0])
                try:
                    connection.register()
                    with self._lock:
                        if self._listener is not listener:
                            raise ConnectionAbortedError
                        self._synchronize(connection)
                        self.connections.append(connection)
                except OSError:
                    connection.link.close()

    def _synchronize(self, connection: Connection) -> None:
        containers = list(self.containers.values())
        for start in range(0, len(containers), SYNC_PART):
            part = api.SynchronizeRequest(containers=containers[start : start + SYNC_PART], more=True)
            reply = api.SynchronizeResponse.FromString(connection.call("Synchronize", part))
            if reply.update or not reply.more:
                raise ConnectionAbortedError
        last = api.SynchronizeRequest(pods=self.pods.values())
        self._apply(api.SynchronizeResponse.FromString(connection.call("Synchronize", last)).update)

    def _notify(self, method: str, pod: api.PodSandbox, container: api.Container | None = None) -> None:
        event = NOTIFICATIONS[method]
        if self._state_change:
            self._call(event, "StateChange", api.StateChangeEvent(event=event, pod=pod, container=container))
        else:
            self._call(event, method, api.HookRequest(pod=pod, container=container))

    def _call(self, event: int, method: str, request: Message) -> list[bytes]:
        replies = []
        for connection in [each for each in self.connections if each.events >> (event - 1) & 1]:
            try:
                replies.append(connection.call(method, request))
            except OSError:
                self.connections.remove(connection)
                connection.link.close()
        return replies

    def _apply(self, updates: Iterable[api.ContainerUpdate]) -> None:
        for update in updates:
            self.updated.append(update.container_id)
            if container := self.containers.get(update.container_id):
                container.linux.resources.MergeFrom(update.linux.resources)


def cpus_of(container: api.Container) -> frozenset[int]:
    """Empty means no limit."""
    return parse_list(container.linux.resources.cpu.cpus)


def env_of(container: api.Container) -> dict[str, str]:
    return dict(entry.decode().partition("=")[::2] for entry in container.env)


def _entries(env: Mapping[str, str]) -> list[bytes]:
    return [f"{name}={value}".encode() for name, value in env.items()]


def _resources(cpus: float, quota: bool = True) -> api.LinuxResources:
    """As the kubelet writes equal requests and limits."""
    resources = api.LinuxResources()
    resources.cpu.shares.value = min(max(2, int(cpus * SHARES_PER_CPU)), MAX_SHARES)
    if cpus and quota:
        resources.cpu.quota.value, resources.cpu.period.value = int(cpus * PERIOD), PERIOD
    return resources
