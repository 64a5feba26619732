"""The agent with DRA, NRI and metrics on, beside stand-ins for the API server and the runtime."""

import contextlib
import socket
import urllib.request

from benchmarks.stage import Stage, timed
from device_plugin.host import sockets
from device_plugin.simulate.runtime import Runtime
from device_plugin.wire.dra.v1 import api_pb2, api_pb2_grpc
from tests.dra.api_server import ApiServer
from tests.dra.driver import NODE, Driver, result
from tests.rig import eventually


class Cluster:
    """Use it in a `with` block."""

    def __init__(self, shape, config=None):
        with contextlib.ExitStack() as running:
            self.api = running.enter_context(ApiServer())
            self.stage = stage = running.enter_context(Stage(shape, config))
            self.driver = Driver(stage, self.api)
            self.runtime = Runtime(stage.paths)
            self.runtime.start()
            running.callback(self.runtime.stop)
            self._address = _free_address()
            kubeconfig = self.api.write_kubeconfig(stage.folder / "kubeconfig")
            flags = f"--kubeconfig={kubeconfig}", f"--node-name={NODE}", f"--http-address={self._address}"
            stage.serve([shape.resource], *flags)
            try:
                eventually(lambda: self.driver.devices() and self.runtime.connections)
                eventually(lambda: sockets.is_listening(self.driver.registry_socket))
            except AssertionError as error:
                raise SystemExit(
                    f"The agent did not bring up DRA and NRI. Its log:\n{stage.log()}"
                ) from error
            channel = running.enter_context(sockets.channel(stage.paths.state_dir / "dra.sock"))
            self._plugin = api_pb2_grpc.DRAPluginStub(channel)
            stage.rest()
            self._running = running.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._running.close()

    def prepare(self, name, devices):
        """Schedule a pod with one claim, and return the seconds that the claim's prepare takes."""
        self.driver.allocate(name, *map(result, devices))
        self.driver.bind(f"pod-{name}", name)
        return timed(_call, self._plugin.NodePrepareResources, api_pb2.NodePrepareResourcesRequest, name)

    def unprepare(self, name):
        """Return the seconds that it takes, and remove the pod and the claim."""
        call = self._plugin.NodeUnprepareResources
        seconds = timed(_call, call, api_pb2.NodeUnprepareResourcesRequest, name)
        self.driver.remove_folder(f"pod-{name}")
        self.api.remove("pods", f"pod-{name}", "ns")
        self.api.remove("resourceclaims", name, "ns")
        return seconds

    def scrape(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self._address}/metrics") as answer:
            return answer.read()


def _call(call, request_type, name):
    claim = api_pb2.Claim(namespace="ns", name=name, uid=f"uid-{name}")
    if error := dict(call(request_type(claims=[claim])).claims)[claim.uid].error:
        raise SystemExit(f"The agent refused claim {name}: {error}")


def _free_address():
    with socket.create_server(("127.0.0.1", 0)) as trial:
        return f"127.0.0.1:{trial.getsockname()[1]}"
