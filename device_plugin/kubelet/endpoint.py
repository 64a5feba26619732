"""One resource's socket, and its registration with the kubelet."""

import logging
import os
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

import grpc

from device_plugin.host import sockets
from device_plugin.kubelet.service import OPTIONS, Service
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2 as api
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2_grpc

log = logging.getLogger(__name__)

SOCKET_PREFIX = "numa-"
REGISTER_SECONDS = 12  # The kubelet dials us back inside the call, for up to 10 s.
STREAM_SECONDS = 5  # It opens its stream right after the call; if none has come by then, none will.
DRAIN_SECONDS = 1  # For an Allocate in flight, whose loss would fail a pod.


class Endpoint:
    """Raises OSError if it cannot serve in the folder."""

    def __init__(
        self, resource: str, service: Service, folder: Path, interceptors: Sequence[grpc.ServerInterceptor]
    ) -> None:
        self.resource = resource
        self.service = service
        self.server = sockets.Server(
            _socket_path(folder, resource),
            lambda server: api_pb2_grpc.add_DevicePluginServicer_to_server(service, server),
            interceptors,
        )
        self._kubelet: object = None
        self._registered_at = 0.0
        self._streams_before = 0

    def is_registered(self, kubelet: object) -> bool:
        """The kubelet never dials again, so a stream that has ended needs a new registration."""
        if kubelet is None or kubelet != self._kubelet:
            return False
        awaited = self.service.streams_opened == self._streams_before
        return self.service.open_streams > 0 or (
            awaited and time.monotonic() - self._registered_at < STREAM_SECONDS
        )

    def register(self, channel: grpc.Channel, kubelet: object) -> None:
        """Raise grpc.RpcError if the kubelet refuses or is gone."""
        streams = self.service.streams_opened
        request = api.RegisterRequest(
            version="v1beta1", endpoint=self.server.path.name, resource_name=self.resource, options=OPTIONS
        )
        api_pb2_grpc.RegistrationStub(channel).Register(request, timeout=REGISTER_SECONDS)
        self._kubelet, self._registered_at, self._streams_before = kubelet, time.monotonic(), streams
        log.info("Registered %s with the kubelet.", self.resource)

    def stop(self) -> None:
        self.service.end_streams()
        self.server.stop(DRAIN_SECONDS)


def _socket_path(folder: Path, resource: str) -> Path:
    """In a deep folder the name is no longer than `kubelet.sock`, which is known to fit."""
    digest = f"{zlib.crc32(resource.encode()):08x}"
    path = folder / f"{SOCKET_PREFIX}{resource.rpartition('/')[2][:12]}-{digest}.sock"
    return path if len(os.fsencode(path)) <= sockets.MAX_PATH else folder / f"{SOCKET_PREFIX}{digest[:7]}"
