"""The DevicePlugin service of one resource: translates each call for the node."""

import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

import grpc

from device_plugin.kubelet import companions
from device_plugin.model.errors import Refusal, UserError
from device_plugin.model.grant import DeviceNode, Grant
from device_plugin.node.node import Node
from device_plugin.node.snapshot import Listed
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2 as api
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2_grpc

log = logging.getLogger(__name__)

OPTIONS = api.DevicePluginOptions(pre_start_required=True, get_preferred_allocation_available=True)


class Service(api_pb2_grpc.DevicePluginServicer):
    def __init__(
        self, resource: str, node: Node, scan_now: Callable[[], bool], on_stream: Callable[[], None]
    ) -> None:
        self.open_streams = 0
        self.streams_opened = 0
        self._resource = resource
        self._node = node
        self._scan_now = scan_now
        self._on_stream = on_stream
        self._changed = threading.Condition()
        self._shown: tuple[tuple[Listed, ...], int] | None = None
        self._list = api.ListAndWatchResponse()
        self._closing = False

    def show(self, lines: tuple[Listed, ...], resends: int) -> None:
        """Send only what is new, since every list makes the kubelet rewrite its checkpoint."""
        if (lines, resends) != self._shown:
            with self._changed:
                self._shown = lines, resends
                self._list = api.ListAndWatchResponse(devices=[_device(line) for line in lines])
                self._changed.notify_all()

    def end_streams(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()

    def GetDevicePluginOptions(
        self, request: api.Empty, context: grpc.ServicerContext
    ) -> api.DevicePluginOptions:
        return OPTIONS

    def ListAndWatch(
        self, request: api.Empty, context: grpc.ServicerContext
    ) -> Iterator[api.ListAndWatchResponse]:
        self._count_stream(+1)
        if not context.add_callback(lambda: self._count_stream(-1)):
            self._count_stream(-1)
        sent = None
        while True:
            with self._changed:
                while self._list is sent and context.is_active() and not self._closing:
                    self._changed.wait()
                if self._list is sent:
                    return
                sent = self._list
            yield sent

    def GetPreferredAllocation(
        self, request: api.PreferredAllocationRequest, context: grpc.ServicerContext
    ) -> api.PreferredAllocationResponse:
        response = api.PreferredAllocationResponse()
        try:
            for each in request.container_requests:
                ids = self._node.prefer(
                    self._resource,
                    each.available_deviceIDs[:],
                    each.must_include_deviceIDs[:],
                    each.allocation_size,
                )
                response.container_responses.add(deviceIDs=ids)
        except UserError as error:
            _abort(context, error)
        return response

    def Allocate(self, request: api.AllocateRequest, context: grpc.ServicerContext) -> api.AllocateResponse:
        try:
            grants = self._node.allocate(
                self._resource, [each.devices_ids[:] for each in request.container_requests]
            )
        except (UserError, Refusal) as error:
            _abort(context, error)
        response = api.AllocateResponse()
        for grant in grants:
            _render(grant, response.container_responses.add())
        return response

    def PreStartContainer(
        self, request: api.PreStartContainerRequest, context: grpc.ServicerContext
    ) -> api.PreStartContainerResponse:
        try:
            if not self._scan_now():
                raise Refusal("the host could not be read in time, so the devices' numbers are unconfirmed.")
            self._node.check_start(self._resource, request.devices_ids[:])
        except Refusal as error:
            _abort(context, error)
        return api.PreStartContainerResponse()

    def _count_stream(self, change: int) -> None:
        with self._changed:
            self.open_streams += change
            self.streams_opened += change > 0
            self._changed.notify_all()
        self._on_stream()


def _device(line: Listed) -> api.Device:
    device = api.Device(ID=line.id, health="Healthy" if line.healthy else "Unhealthy")
    if line.numa_node is not None:  # Even an empty topology would make the kubelet try to align the device.
        device.topology.nodes.add(ID=line.numa_node)
    return device


def _render(grant: Grant, answer: api.ContainerAllocateResponse) -> None:
    answer.MergeFromString(b"".join(map(_encoded, grant.nodes)))
    for name, value in grant.env.items():
        answer.envs[name] = value
    for mount in grant.mounts:
        answer.mounts.add(container_path=mount.path, host_path=mount.host_path, read_only=True)
    for name in (*grant.cdi_devices, *map(companions.hook_device, grant.hooks)):
        answer.cdi_devices.add(name=name)


@functools.lru_cache(maxsize=4096)
def _encoded(node: DeviceNode) -> bytes:
    """Encoded messages join into one, several times faster than adding each node to the answer."""
    answer = api.ContainerAllocateResponse()
    answer.devices.add(container_path=node.path, host_path=node.host_path, permissions="rw")
    return answer.SerializeToString()


def _abort(context: grpc.ServicerContext, error: Exception) -> NoReturn:
    log.warning("Refused: %s", error)
    bad_input = isinstance(error, UserError)
    context.abort(
        grpc.StatusCode.INVALID_ARGUMENT if bad_input else grpc.StatusCode.FAILED_PRECONDITION, str(error)
    )
