"""Stays connected to the runtime's NRI socket, and follows what changes between its calls."""

import contextlib
import logging
import socket
import time

from device_plugin.node.loop import Loop
from device_plugin.node.node import Node
from device_plugin.nri.frames import ProtocolError
from device_plugin.nri.hooks import Hooks
from device_plugin.nri.workloads import PostEvent

log = logging.getLogger(__name__)

RECONNECT_SECONDS = 0.5  # Containers start unpinned while we are away.
UNHURRIED_SECONDS = 5.0  # While the config has no CPUs and nothing is claimed.
HANDSHAKE_SECONDS = 30.0  # The runtime lists every container first, and drops a failed Synchronize silently.
TIDY_SECONDS = 1.0  # Nothing tells us when a pod's folder or its network namespace goes.
COURIER_DELAY = 1.0  # Most changes are followed by a hook at once, whose reply costs the runtime nothing.
COURIER_LINGER = 0.5  # The runtime may drop a reply that is followed at once by a hang-up.


class NriFace:
    def __init__(self, node: Node, post_event: PostEvent | None) -> None:
        self._node = node
        self._serving = Loop("nri", self._serve, RECONNECT_SECONDS)
        self._tidying = Loop("nri-tidy", self._tidy, None)
        self._hooks = Hooks(node, post_event, self._tidying.wake)
        self._connections: set[socket.socket] = set()
        self._stopping = False
        self._stale_since: float | None = None
        self._last_problem: str | None = None

    def start(self) -> None:
        self._node.subscribe(self._tidying.wake)
        self._tidying.start()
        self._serving.start()

    def stop(self) -> None:
        self._stopping = True
        self._node.unsubscribe(self._tidying.wake)
        self._hang_up()
        self._serving.stop()
        self._tidying.stop()
        self._hooks.nics.stop()

    def _serve(self) -> None:
        self._serving.period = RECONNECT_SECONDS if self._is_needed() else UNHURRIED_SECONDS
        if (connection := self._connect()) is None:
            self._node.set_nri_connected(False)
            return
        from device_plugin.nri import plugin, ttrpc

        def synchronized() -> None:
            connection.settimeout(None)
            self._last_problem = None
            log.info("Connected to NRI at %s.", self._node.paths.nri_socket)

        problem = "the runtime hung up"
        try:
            ttrpc.serve(connection, plugin.Plugin(self._hooks, synchronized).methods)
        except (OSError, ProtocolError) as error:
            problem = str(error)
        finally:
            self._close(connection)
            self._hooks.disconnect()
        if problem != self._last_problem and not self._stopping:
            log.warning("NRI is not connected: %s. Trying again.", problem)
        self._last_problem = problem

    def _is_needed(self) -> bool:
        snapshot = self._node.snapshot()
        return (
            snapshot.config.cpu.enabled or bool(snapshot.pins) or any(hold.claim for hold in snapshot.holds)
        )

    def _tidy(self) -> None:
        if self._serving.period == UNHURRIED_SECONDS and self._is_needed():
            self._serving.period = RECONNECT_SECONDS
            self._serving.wake.set()
        self._tidying.period = TIDY_SECONDS
        if not self._hooks.tidy():
            self._stale_since = None
            if not self._node.snapshot().pins and not self._hooks.nics.any_moved:
                self._tidying.period = None
        elif self._stale_since is None:
            self._stale_since = time.monotonic()
        elif time.monotonic() - self._stale_since >= COURIER_DELAY:
            self._stale_since = None
            self._send_courier()

    def _send_courier(self) -> None:
        """Get a reply to put updates in. Sending them unasked can deadlock runtimes before NRI 0.12.1."""
        if (connection := self._connect()) is None:
            return
        from device_plugin.nri import plugin, ttrpc

        methods = plugin.courier(self._hooks, lambda: connection.settimeout(COURIER_LINGER))
        try:
            with contextlib.suppress(TimeoutError):
                ttrpc.serve(connection, methods, f"{ttrpc.PLUGIN_NAME}-courier")
        except (OSError, ProtocolError):
            self._hang_up()  # The updates may be lost. A new Synchronize shows how things are.
        finally:
            self._close(connection)

    def _connect(self) -> socket.socket | None:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(HANDSHAKE_SECONDS)
        self._connections.add(connection)
        with contextlib.suppress(OSError):  # Where it matters, the ledger's notice says what to change.
            connection.connect(str(self._node.paths.nri_socket))
            if not self._stopping:
                return connection
        self._close(connection)
        return None

    def _close(self, connection: socket.socket) -> None:
        self._connections.discard(connection)
        connection.close()

    def _hang_up(self) -> None:
        for connection in self._connections.copy():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
