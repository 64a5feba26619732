"""gRPC over Unix sockets, which is how the kubelet talks to every kind of plugin."""

import contextlib
import os
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import grpc

from device_plugin.host.files import stamp
from device_plugin.model.errors import UserError

MAX_PATH = 107  # sun_path, less its final NUL.
# Pings that estimate the bandwidth are no use on a Unix socket, and cost each call a tenth of its time.
_SERVER_OPTIONS = [("grpc.http2.bdp_probe", 0)]


def check_length(path: Path) -> None:
    if len(os.fsencode(path)) > MAX_PATH:
        raise UserError(
            f"the socket path {path} is past Linux's limit of {MAX_PATH} bytes. Use a shorter folder."
        )


def channel(path: Path) -> grpc.Channel:
    # A pool of its own, or a new channel would inherit the reconnect back-off of an old one.
    # Go servers refuse the percent-encoded path that grpcio would send as the authority.
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.default_authority", "localhost")]
    return grpc.insecure_channel(_target(path), options)


def is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(0.2)
        try:
            probe.connect(str(path))
        except (BlockingIOError, TimeoutError):  # Its backlog is full.
            return True
        except OSError:
            return False
        return True


class Server:
    """Serves on one socket that only its owner may use. Raises OSError if it cannot."""

    def __init__(
        self,
        path: Path,
        add_services: Callable[[grpc.Server], None],
        interceptors: Sequence[grpc.ServerInterceptor] = (),
    ) -> None:
        check_length(path)
        self.path = path
        # grpcio would report a bad folder as a bare RuntimeError, and log it on its own.
        path.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as trial:
            trial.bind(str(path))
        path.unlink(missing_ok=True)
        self._workers = ThreadPoolExecutor(16, thread_name_prefix="rpc")
        self._server = grpc.server(self._workers, interceptors=list(interceptors), options=_SERVER_OPTIONS)
        add_services(self._server)
        try:
            self._server.add_insecure_port(_target(path))
        except RuntimeError as error:
            raise OSError(0, "gRPC could not bind it", str(path)) from error
        self._server.start()
        with contextlib.suppress(FileNotFoundError):  # A starting kubelet removes it; `in_place` tells.
            path.chmod(0o600)
        self._stamp = stamp(path)

    @property
    def in_place(self) -> bool:
        return self._stamp is not None and stamp(self.path) == self._stamp

    def stop(self, grace: float | None = None) -> None:
        """Returns only once the socket is gone, since a stopping server would unlink its successor's."""
        self._server.stop(grace).wait()
        self._workers.shutdown(wait=False)


def _target(path: Path) -> str:
    return f"unix:{quote(str(path))}"
