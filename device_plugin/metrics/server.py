"""Serves /metrics, /healthz and /readyz, from a thread that nothing else waits for."""

import contextlib
import ipaddress
import re
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from device_plugin.metrics.timing import RpcTimer
from device_plugin.model.errors import UserError
from device_plugin.node.loop import Loop
from device_plugin.node.node import Node

if TYPE_CHECKING:
    from device_plugin.host.listener import Listener

RETRY_SECONDS = 1.0  # In an upgrade, the old agent has the port for a moment longer.
_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class Metrics:
    def __init__(
        self, node: Node, address: str, *, alive: Callable[[], bool], ready: Callable[[], bool]
    ) -> None:
        self.interceptor = RpcTimer()
        self._node = node
        self._address = address
        self._host, self._port = parse_address(address)
        self._probes = {"/healthz": alive, "/readyz": ready}
        self._listener: Listener | None = None
        self._loop = Loop("metrics", self._listen, RETRY_SECONDS)

    def start(self) -> None:
        self._loop.start()

    def stop(self) -> None:
        self._loop.stop()
        if self._listener:
            self._listener.stop()
            self._listener = None

    def _listen(self) -> None:
        if self._listener:
            return
        try:
            self._listener = self._bind()
        except OSError as error:
            self._node.set_notice(
                "metrics",
                f"No metrics or probes are served: cannot listen on {self._address}: {error.strerror}. "
                "Free that port, or choose another --http-address. Devices are served all the same.",
            )
            return
        self._loop.period = None
        self._listener.start()
        self._node.set_notice("metrics", None)

    def _bind(self) -> "Listener":
        from http.server import BaseHTTPRequestHandler

        from device_plugin.host.listener import Listener

        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                status, body = answer(self.path.partition("?")[0])
                self.send_response(status)
                self.send_header("Content-Type", _TEXT)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, format: str, *args: object) -> None:
                """Probes would fill the log."""

        host = self._host or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
        return Listener(socket.AF_INET6 if ":" in host else socket.AF_INET, (host, self._port), Handler)

    def _answer(self, path: str) -> tuple[int, bytes]:
        if path == "/metrics":
            from device_plugin.metrics.families import exposition

            return 200, exposition(self._node, self.interceptor.tallies())
        if path in self._probes:
            return (200, b"ok\n") if self._probes[path]() else (503, b"not ok\n")
        return 404, b"Try /metrics, /healthz or /readyz.\n"


def parse_address(address: str) -> tuple[str, int]:
    """An empty host stands for every address."""
    match = re.fullmatch(r"(?:\[(.+)\]|((?:[A-Za-z0-9-]{1,63}\.)*[A-Za-z0-9-]{0,63})):([0-9]{1,5})", address)
    if match and 0 < int(match[3]) < 1 << 16:
        with contextlib.suppress(ValueError):
            return str(ipaddress.IPv6Address(match[1])) if match[1] else match[2], int(match[3])
    raise UserError(
        f"--http-address {address[:80]!r} is not an address. Write :PORT, HOST:PORT or [IPV6]:PORT, "
        "with a port from 1 to 65535."
    )
