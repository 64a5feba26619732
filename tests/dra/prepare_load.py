"""Times prepare and unprepare of a claim for four cards: `python -m tests.dra.prepare_load`."""

import json
import statistics
import time

from device_plugin.host import sockets
from device_plugin.wire.dra.v1 import api_pb2, api_pb2_grpc
from tests.dra.api_server import ApiServer
from tests.dra.driver import NODE, Driver, card, result
from tests.rig import Rig, eventually


def measure(rounds=100):
    """Run the real command against the API stand-in. A prepare includes its one read and its synced save."""
    with ApiServer() as api, Rig() as rig:
        driver = Driver(rig, api)
        driver.allocate("a", *(result(card(bus)) for bus in ("18", "3c", "4b", "5d")))
        rig.spawn(f"--kubeconfig={api.write_kubeconfig(rig.folder / 'kubeconfig')}", f"--node-name={NODE}")
        eventually(lambda: driver.slices() and sockets.is_listening(driver.registry_socket))
        claims = [api_pb2.Claim(namespace="ns", name="a", uid="uid-a")]
        times = {"prepare": [], "unprepare": []}
        with sockets.channel(rig.paths.state_dir / "dra.sock") as channel:
            stub = api_pb2_grpc.DRAPluginStub(channel)
            calls = {
                "prepare": (stub.NodePrepareResources, api_pb2.NodePrepareResourcesRequest(claims=claims)),
                "unprepare": (
                    stub.NodeUnprepareResources,
                    api_pb2.NodeUnprepareResourcesRequest(claims=claims),
                ),
            }
            for _ in range(rounds):
                for name, (call, request) in calls.items():
                    began = time.perf_counter()
                    reply = call(request)
                    times[name].append(time.perf_counter() - began)
                    assert not reply.claims["uid-a"].error
    return {f"{name}_median_ms": round(statistics.median(each) * 1000, 2) for name, each in times.items()}


if __name__ == "__main__":
    print(json.dumps(measure()))
