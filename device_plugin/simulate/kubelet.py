"""A stand-in for the kubelet's device manager under the policy `none`, for `demo`, tests and benchmarks."""

import base64
import contextlib
import json
import random
import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import grpc
import msgspec

from device_plugin.host import sockets
from device_plugin.host.atomic import replace_file
from device_plugin.model.paths import Paths
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2 as api
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2_grpc


class Allocation(msgspec.Struct, frozen=True):
    ids: list[str]
    answer: api.ContainerAllocateResponse


class Kubelet(api_pb2_grpc.RegistrationServicer):
    """It keeps its pods over `stop` and `start`, as the real one does through its checkpoint."""

    def __init__(self, paths: Paths, seed: int = 0) -> None:
        self.paths = paths
        self.plugins: dict[str, Any] = {}  # DevicePlugin stubs, by resource.
        self.lists: dict[str, dict[str, api.Device]] = {}
        self.allocations: dict[tuple[str, str, str], Allocation] = {}  # By pod, container and resource.
        self.registrations = 0
        self.messages = 0
        self._random = random.Random(seed)
        self._changed = threading.Condition()
        self._channels: list[grpc.Channel] = []
        self._server: sockets.Server | None = None

    def start(self) -> None:
        folder = self.paths.device_plugin_dir
        for each in (folder, self.paths.kubelet_dir / "pods"):
            each.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob("*.sock"):
            stale.unlink(missing_ok=True)
        self._server = sockets.Server(
            self.paths.kubelet_socket,
            lambda server: api_pb2_grpc.add_RegistrationServicer_to_server(self, server),
        )

    def stop(self) -> None:
        if self._server:
            self._server.stop()
            self._server = None
        self.hang_up()

    def hang_up(self) -> None:
        """End every stream, as the kubelet does to a plugin whose predecessor leaves."""
        with self._changed:
            channels, self._channels, self.plugins, self.lists = self._channels, [], {}, {}
        for channel in channels:
            channel.close()

    def Register(self, request: api.RegisterRequest, context: grpc.ServicerContext) -> api.Empty:
        channel = sockets.channel(self.paths.device_plugin_dir / request.endpoint)
        plugin = api_pb2_grpc.DevicePluginStub(channel)
        try:
            plugin.GetDevicePluginOptions(api.Empty(), timeout=10)
        except grpc.RpcError:
            channel.close()
            context.abort(grpc.StatusCode.UNAVAILABLE, "cannot dial the plugin")
        with self._changed:
            self._channels.append(channel)
            self.plugins[request.resource_name] = plugin
            self.registrations += 1
        threading.Thread(target=self._listen, args=(request.resource_name, plugin), daemon=True).start()
        return api.Empty()

    def wait(self, condition: Callable[[], object], timeout: float = 20) -> None:
        """Wait until the lists make the condition true."""
        with self._changed:
            if not self._changed.wait_for(condition, timeout):
                raise TimeoutError(f"the kubelet stand-in waited in vain; it has {sorted(self.lists)}")

    def healthy(self, resource: str) -> set[str]:
        return {id for id, device in self.lists.get(resource, {}).items() if device.health == "Healthy"}

    def free(self, resource: str) -> set[str]:
        held = {id for (_, _, name), each in self.allocations.items() if name == resource for id in each.ids}
        return self.healthy(resource) - held

    def prefer(
        self, resource: str, available: Sequence[str], size: int, must_include: Sequence[str] = ()
    ) -> list[str]:
        request = api.PreferredAllocationRequest()
        request.container_requests.add(
            available_deviceIDs=available, must_include_deviceIDs=must_include, allocation_size=size
        )
        return list(self.plugins[resource].GetPreferredAllocation(request).container_responses[0].deviceIDs)

    def allocate(self, resource: str, ids: Sequence[str]) -> Allocation:
        request = api.AllocateRequest(container_requests=[api.ContainerAllocateRequest(devices_ids=ids)])
        return Allocation(list(ids), self.plugins[resource].Allocate(request).container_responses[0])

    def pre_start(self, resource: str, ids: Sequence[str]) -> None:
        self.plugins[resource].PreStartContainer(api.PreStartContainerRequest(devices_ids=ids))

    def admit(self, pod: str, limits: Mapping[str, int], container: str = "main") -> dict[str, Allocation]:
        """Ask for each resource in random order, then record the container."""
        got = {}
        for resource in self._random.sample(sorted(limits), len(limits)):
            free = sorted(self.free(resource))
            self._random.shuffle(free)
            got[resource] = self.allocate(resource, self.prefer(resource, free, limits[resource]))
        self.record(pod, got, container)
        return got

    def record(self, pod: str, allocations: Mapping[str, Allocation], container: str = "main") -> None:
        with self._changed:
            self.allocations |= {(pod, container, resource): each for resource, each in allocations.items()}
            self._write_checkpoint()
        (self.paths.kubelet_dir / "pods" / pod).mkdir(exist_ok=True)

    def remove(self, pod: str) -> None:
        """The checkpoint keeps the pod until its next write, as the real one's does."""
        with self._changed:
            self.allocations = {name: each for name, each in self.allocations.items() if name[0] != pod}
        shutil.rmtree(self.paths.kubelet_dir / "pods" / pod)

    def _listen(self, resource: str, plugin: Any) -> None:
        with contextlib.suppress(grpc.RpcError, ValueError):  # ValueError: the channel is closed.
            for message in plugin.ListAndWatch(api.Empty()):
                with self._changed:
                    if self.plugins.get(resource) is plugin:
                        self.lists[resource] = {device.ID: device for device in message.devices}
                        self.messages += 1
                        self._write_checkpoint()
                        self._changed.notify_all()
        with self._changed:
            if self.plugins.get(resource) is plugin:
                self.lists.pop(resource, None)
                self._changed.notify_all()

    def _write_checkpoint(self) -> None:
        entries = []
        for (pod, container, resource), allocation in self.allocations.items():
            by_node: dict[int, list[str]] = {}
            for id in allocation.ids:
                nodes = self.lists.get(resource, {}).get(id, api.Device()).topology.nodes
                by_node.setdefault(nodes[0].ID if nodes else -1, []).append(id)
            answer = base64.b64encode(allocation.answer.SerializeToString()).decode()
            names = {"PodUID": pod, "ContainerName": container, "ResourceName": resource}
            entries.append({**names, "DeviceIDs": by_node, "AllocResp": answer})
        registered = {resource: sorted(self.healthy(resource)) for resource in self.lists}
        data = {"Data": {"PodDeviceEntries": entries or None, "RegisteredDevices": registered}, "Checksum": 0}
        replace_file(self.paths.checkpoint, json.dumps(data).encode())
