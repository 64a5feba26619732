"""Plays a monitoring agent that calls the test kubelet's pod-resources `List`."""

import contextlib
import threading

import grpc

from device_plugin.host import sockets
from device_plugin.wire.podresources.v1 import api_pb2, api_pb2_grpc

PAUSE_SECONDS = 0.0125  # The kubelet allows 100 calls a second.


class Monitor:
    """Polls during a `with` block. `calls` counts those that were answered."""

    def __init__(self, kubelet):
        self.calls = 0
        self._socket = kubelet.root_dir / "pod-resources/kubelet.sock"
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._poll)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self._thread.join()

    def _poll(self):
        while not self._over.wait(0.1):
            # A new channel after each error, as the old one would back off from a restarting kubelet.
            with sockets.channel(self._socket) as channel, contextlib.suppress(grpc.RpcError):
                lister = api_pb2_grpc.PodResourcesListerStub(channel)
                while not self._over.wait(PAUSE_SECONDS):
                    lister.List(api_pb2.ListPodResourcesRequest(), timeout=5)
                    self.calls += 1
