"""Answers each connection to status.sock with the node's report, as JSON."""

import contextlib
import os
import socket
import socketserver

import msgspec

from device_plugin.host.listener import Listener
from device_plugin.node.node import Node


class StatusServer:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._path = node.paths.status_socket
        self._listener: Listener | None = None

    def start(self) -> None:
        node = self._node

        class Handler(socketserver.BaseRequestHandler):
            def handle(self) -> None:
                from device_plugin.node.reporting import report

                self.request.sendall(msgspec.json.encode(report(node.snapshot(), node.paths)))

        try:
            self._path.unlink(missing_ok=True)  # We hold the state folder's lock, so it is a dead agent's.
            self._listener = Listener(socket.AF_UNIX, str(self._path), Handler)
        except OSError as error:
            node.set_notice(
                "status",
                f"`status` cannot reach this agent: cannot listen on {self._path}: "
                f"{error.strerror or error}. Repair that folder, and restart the agent.",
            )
            return
        self._listener.start()

    def stop(self) -> None:
        if self._listener:
            self._listener.stop()
            self._listener = None
            with contextlib.suppress(OSError):
                os.unlink(self._path)
