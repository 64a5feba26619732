"""The plugin's end of one connection: register, then answer the runtime's calls one at a time."""

import logging
import socket
import time
from collections.abc import Callable, Mapping

from google.protobuf.message import DecodeError

from device_plugin.model.errors import Refusal
from device_plugin.nri import frames
from device_plugin.wire.nri import ttrpc_pb2
from device_plugin.wire.nri.v1alpha1 import api_pb2 as api

log = logging.getLogger(__name__)

PLUGIN_SERVICE = "nri.pkg.api.v1alpha1.Plugin"
RUNTIME_SERVICE = "nri.pkg.api.v1alpha1.Runtime"
PLUGIN_NAME = "numa-device-plugin"
PLUGIN_INDEX = "10"  # Plugins are called in this order; early, so that others see our cpuset.

FAILED_PRECONDITION = 9
UNIMPLEMENTED = 12  # Makes a newer runtime fall back to the older call.

# The runtime hangs up when 256 frames lie unread, so a long reply goes out in bursts.
BURST_FRAMES = 128
BURST_PAUSE = 0.02

IN_TIME = 0.8  # Of a call's timeout. The rest may have passed on the way.

Methods = Mapping[str, Callable[[bytes], bytes]]


def serve(connection: socket.socket, methods: Methods, name: str = PLUGIN_NAME) -> None:
    """Return when the runtime hangs up. Raise ProtocolError or OSError when the connection breaks."""
    plugin = api.RegisterPluginRequest(plugin_name=name, plugin_idx=PLUGIN_INDEX)
    call = ttrpc_pb2.Request(
        service=RUNTIME_SERVICE, method="RegisterPlugin", payload=plugin.SerializeToString()
    )
    _send(connection, frames.Message(frames.RUNTIME_CHANNEL, 1, frames.REQUEST, call.SerializeToString()))
    parser = frames.Parser()
    while data := connection.recv(1 << 16):
        for message in parser.feed(data):
            try:
                _receive(connection, methods, message)
            except DecodeError as error:
                raise frames.ProtocolError(f"the runtime sent a damaged message: {error}") from error


def _receive(connection: socket.socket, methods: Methods, message: frames.Message) -> None:
    if (message.channel, message.kind) == (frames.PLUGIN_CHANNEL, frames.REQUEST):
        request, start = ttrpc_pb2.Request.FromString(message.body), time.monotonic_ns()
        reply = _answer(methods, request).SerializeToString()
        _send(connection, frames.Message(message.channel, message.stream, frames.RESPONSE, reply))
        # After a late Synchronize containerd 1.7 keeps the connection open, and never calls again.
        if 0 < request.timeout_nano * IN_TIME < time.monotonic_ns() - start:
            raise frames.ProtocolError(f"our reply to {request.method[:100]!r} may have come too late")
    elif (message.channel, message.kind) == (frames.RUNTIME_CHANNEL, frames.RESPONSE):
        status = ttrpc_pb2.Response.FromString(message.body).status
        if status.code:
            raise frames.ProtocolError(f"the runtime refused to register us: {status.message!r}")


def _answer(methods: Methods, request: ttrpc_pb2.Request) -> ttrpc_pb2.Response:
    if request.service != PLUGIN_SERVICE or request.method not in methods:
        return _failure(UNIMPLEMENTED, f"method {request.method[:100]}")
    try:
        return ttrpc_pb2.Response(status=ttrpc_pb2.Status(), payload=methods[request.method](request.payload))
    except Refusal as refusal:
        log.warning("Refused %s: %s.", request.method, refusal)
        return _failure(FAILED_PRECONDITION, f"{PLUGIN_NAME}: {refusal}")


def _failure(code: int, message: str) -> ttrpc_pb2.Response:
    return ttrpc_pb2.Response(status=ttrpc_pb2.Status(code=code, message=message))


def _send(connection: socket.socket, message: frames.Message) -> None:
    pieces = frames.encode(message)
    for start in range(0, len(pieces), BURST_FRAMES):
        if start:
            time.sleep(BURST_PAUSE)
        connection.sendall(b"".join(pieces[start : start + BURST_FRAMES]))
