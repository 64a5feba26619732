"""The agent's way to the API server, which a test can cut while the kubelet's stays open."""

import contextlib
import json
import socket
import socketserver
import threading

from tests.e2e.harness.control_plane import AGENT_KUBECONFIG
from tests.e2e.harness.isolation import SERVICE_IP


def _copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    _hang_up(sink)


def _hang_up(link):
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), None)
        self._is_cut = False
        self._links = set()
        self.kubeconfig = folder / "relay.kubeconfig"
        kubeconfig = json.loads(AGENT_KUBECONFIG.read_text())
        kubeconfig["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{self.server_address[1]}"
        self.kubeconfig.write_text(json.dumps(kubeconfig))
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def cut(self):
        self._is_cut = True
        for link in self._links.copy():
            _hang_up(link)

    def mend(self):
        self._is_cut = False

    def finish_request(self, request, client_address):
        self._links.add(request)
        if not self._is_cut:
            with contextlib.suppress(OSError), socket.create_connection((SERVICE_IP, 443)) as server:
                threading.Thread(target=_copy, args=(server, request), daemon=True).start()
                _copy(request, server)
        self._links.discard(request)
