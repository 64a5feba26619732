"""Stays connected to the runtime's NRI socket."""

import contextlib
import socket
from collections.abc import Callable

from device_plugin.model.holds import Pod
from device_plugin.node.loop import Loop
from device_plugin.node.node import Node


class NriFace:
    def __init__(self, node: Node, post_event: Callable[[Pod, str, str], None] | None) -> None:
        self._node = node
        self._connection: socket.socket | None = None
        self._loop = Loop("nri", self._serve, 0.5)

    def start(self) -> None:
        self._loop.start()

    def stop(self) -> None:
        if self._connection:
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
        self._loop.stop()

    def _serve(self) -> None:
        with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(OSError):
            connection.connect(str(self._node.paths.nri_socket))
            from device_plugin.nri import ttrpc

            self._connection = connection
            try:
                calls = "Configure", "StateChange", "CreateContainer", "UpdateContainer", "StopContainer"
                ttrpc.serve(
                    connection, {"Synchronize": self._synchronize} | dict.fromkeys(calls, lambda _: b"")
                )
            finally:
                self._node.set_nri_connected(False)

    def _synchronize(self, _: bytes) -> bytes:
        self._node.set_nri_connected(True)
        return b""
