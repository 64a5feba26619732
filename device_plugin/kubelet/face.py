"""Keeps one endpoint served and registered for each resource that the node lists."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import grpc

from device_plugin.host import files, sockets
from device_plugin.kubelet.companions import Companions
from device_plugin.kubelet.endpoint import Endpoint
from device_plugin.kubelet.service import Service
from device_plugin.kubelet.standby import Standby
from device_plugin.model.errors import UserError
from device_plugin.node.loop import Loop
from device_plugin.node.node import Node
from device_plugin.node.snapshot import Snapshot

if TYPE_CHECKING:
    from device_plugin.kubelet.folder_watch import FolderWatch

PERIOD = 1.0
FIRST_RETRY = 0.005  # A new kubelet.sock exists a moment before it listens.


class KubeletFace:
    def __init__(
        self, node: Node, scan_now: Callable[[], bool], interceptors: Sequence[grpc.ServerInterceptor] = ()
    ) -> None:
        self.settled = threading.Event()  # The first lists are out, or cannot be yet.
        self._node = node
        self._scan_now = scan_now
        self._interceptors = interceptors
        self._folder = node.paths.device_plugin_dir
        self._loop = Loop("kubelet", self._step, PERIOD)
        self._endpoints: dict[str, Endpoint] = {}
        self._listed_ids: dict[str, set[str]] = {}
        self._standby = Standby(node)
        self._rivals_due = 0.0
        self._companions = Companions(node.paths)
        self._watch: FolderWatch | None = None
        self._kubelet: object = None
        self._retry = FIRST_RETRY
        self._ready = False

    def start(self) -> None:
        sockets.check_length(self._node.paths.kubelet_socket)
        self._node.subscribe(self._loop.wake)
        self._loop.start()

    def stop(self) -> None:
        self._loop.stop()
        for endpoint in list(self._endpoints.values()):
            endpoint.stop()
        if self._watch:
            self._watch.stop()

    def is_ready(self) -> bool:
        return self._ready

    def _step(self) -> None:
        self._node.refresh()
        self._look_for_rivals()
        snapshot = self._node.snapshot()
        try:
            self._companions.write(snapshot.inventory.offers, snapshot.standby)
            self._node.set_notice("companions", None)
        except OSError as error:
            self._node.set_notice("companions", f"Cannot write {error.filename}: {error.strerror}.")
        problem = self._serve(snapshot) or self._register()
        self._node.set_notice("kubelet", problem)
        self._ready = problem is None
        self._loop.period = self._retry if problem else PERIOD
        self._retry = min(2 * self._retry, PERIOD) if problem else FIRST_RETRY
        if problem or all(endpoint.service.streams_opened for endpoint in self._endpoints.values()):
            self.settled.set()
        if self.settled.is_set():
            self._keep_watching()

    def _look_for_rivals(self) -> None:
        now = time.monotonic()
        if now < self._rivals_due:
            return
        self._rivals_due = now + PERIOD / 2
        streamed = {
            name: self._listed_ids[name]
            for name, each in self._endpoints.items()
            # A stream that is still awaited may open, and bring our list, before the kubelet is asked.
            if each.service.open_streams or each.is_registered(self._kubelet)
        }
        for resource in self._standby.review(streamed, now) & self._endpoints.keys():
            self._endpoints.pop(resource).stop()

    def _serve(self, snapshot: Snapshot) -> str | None:
        """A muted stream is left open and silent: were it to end, the kubelet would cut off the rival."""
        problem = None
        for resource, endpoint in list(self._endpoints.items()):
            unwanted = resource not in snapshot.listings and resource not in self._standby.muted
            if unwanted:
                endpoint.service.show((), 0)
            if unwanted or not endpoint.server.in_place:
                self._endpoints.pop(resource).stop()
        for resource, lines in snapshot.listings.items():
            if resource in self._standby.muted:
                continue
            self._listed_ids.setdefault(resource, set()).update(line.id for line in lines)
            try:
                endpoint = self._endpoints.get(resource) or self._open(resource)
            except (OSError, UserError) as error:
                cause = error.strerror if isinstance(error, OSError) else error
                problem = f"Waiting for the kubelet's --device-plugin-dir {self._folder}: {cause}."
                continue
            endpoint.service.show(lines, snapshot.resends.get(resource, 0))
        return problem

    def _open(self, resource: str) -> Endpoint:
        service = Service(resource, self._node, self._scan_now, self._loop.wake.set)
        snapshot = self._node.snapshot()
        service.show(snapshot.listings.get(resource, ()), snapshot.resends.get(resource, 0))
        self._endpoints[resource] = Endpoint(resource, service, self._folder, self._interceptors)
        return self._endpoints[resource]

    def _register(self) -> str | None:
        path = self._node.paths.kubelet_socket
        kubelet = files.stamp(path)
        if kubelet != self._kubelet:
            self._kubelet, self._retry = kubelet, FIRST_RETRY
        due = [
            endpoint
            for resource, endpoint in self._endpoints.items()
            if resource not in self._standby.muted and not endpoint.is_registered(kubelet)
        ]
        if not due:
            return None
        waiting = f"Waiting for the kubelet to listen on {path}."
        # A starting kubelet removes our sockets and then listens. It would dial a missing one for 10 s.
        if not sockets.is_listening(path) or not all(endpoint.server.in_place for endpoint in due):
            return waiting
        problem = None
        with contextlib.closing(sockets.channel(path)) as channel:
            for endpoint in due:
                try:
                    endpoint.register(channel, kubelet)
                except grpc.RpcError as error:
                    gone = error.code() == grpc.StatusCode.UNAVAILABLE
                    problem = (
                        waiting if gone else f"The kubelet refused {endpoint.resource}: {error.details()}"
                    )
        return problem

    def _keep_watching(self) -> None:
        if self._watch is None:
            from device_plugin.kubelet.folder_watch import FolderWatch  # The first list does not wait for it.

            self._watch = FolderWatch(self._folder, self._loop.wake)
        self._watch.renew()
