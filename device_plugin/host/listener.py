"""Runs a socketserver with no polling: it sleeps until a client comes or it is stopped."""

import contextlib
import os
import socket
import socketserver
import threading

CLIENT_SECONDS = 10  # A client that stalls for this long loses its thread. Prometheus gives up then too.


class Listener(socketserver.ThreadingTCPServer):
    """Each client has its own thread, so a stuck one blocks nobody. Raises OSError if it cannot bind."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(
        self,
        family: socket.AddressFamily,
        address: str | tuple[str, int],
        handler: type[socketserver.BaseRequestHandler],
    ) -> None:
        self.address_family = family
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="listener", daemon=True)
        super().__init__(address, handler)  # type: ignore[arg-type]

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        super().server_bind()
        if self.address_family == socket.AF_UNIX:
            os.chmod(self.socket.getsockname(), 0o600)  # Before it listens, so nobody else ever gets in.

    def finish_request(self, request: socket.socket, client_address: str) -> None:  # type: ignore[override]
        request.settimeout(CLIENT_SECONDS)
        with contextlib.suppress(OSError):  # A client that left is its own business.
            super().finish_request(request, client_address)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self.socket.shutdown(socket.SHUT_RDWR)  # Wakes the thread.
        self._thread.join()
        self.server_close()

    def _serve(self) -> None:
        while not self._stopping:
            self.handle_request()
