"""Taking a live node over from a vendor's plugin whose IDs are serial numbers, and giving it back."""

import threading

import pytest

from device_plugin.host import sockets
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2 as api
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2_grpc
from tests.e2e.harness import stays, wait_until
from tests.e2e.harness.kubelet import DEVICE_PLUGIN_DIR
from tests.e2e.test_allocation import ADDRESS, EVERYTHING, cards, restart_kubelet_under
from tests.rig import GAUDI, NIC
from tests.vendor_plugin import VendorPlugin

OURS = sorted(ADDRESS.values())
SERIALS = [f"SERIAL{index}" for index in range(8)]
STANDING_BY = "Standing by on gaudi devices"
FPGA = "example.com/fpga"


class UnrelatedPlugin(api_pb2_grpc.DevicePluginServicer):
    """Serves one device of no family that the agent knows, inside a `with` block."""

    def __enter__(self):
        self._stopping = threading.Event()
        self._server = sockets.Server(
            DEVICE_PLUGIN_DIR / "fpga.sock",
            lambda server: api_pb2_grpc.add_DevicePluginServicer_to_server(self, server),
        )
        request = api.RegisterRequest(version="v1beta1", endpoint="fpga.sock", resource_name=FPGA)
        with sockets.channel(DEVICE_PLUGIN_DIR / "kubelet.sock") as channel:
            api_pb2_grpc.RegistrationStub(channel).Register(request, timeout=20)

    def __exit__(self, *_):
        self._stopping.set()
        self._server.stop()

    def GetDevicePluginOptions(self, request, context):
        return api.DevicePluginOptions()

    def ListAndWatch(self, request, context):
        yield api.ListAndWatchResponse(devices=[api.Device(ID="fpga0", health="Healthy")])
        self._stopping.wait()


class PluginWithOurIds(VendorPlugin):
    """Names the cards as the agent does, like NVIDIA's and AMD's plugins."""

    def ListAndWatch(self, request, context):
        for response in super().ListAndWatch(request, context):
            for device in response.devices:
                device.ID = ADDRESS[SERIALS.index(device.ID)]
            yield response

    def Allocate(self, request, context):
        serials = {address: SERIALS[index] for index, address in ADDRESS.items()}
        for each in request.container_requests:
            each.devices_ids[:] = [serials[address] for address in each.devices_ids]
        return super().Allocate(request, context)


def lists(cluster, ids):
    return cluster.kubelet.healthy_devices(GAUDI) == sorted(ids) and cluster.allocatable(GAUDI) == len(ids)


def wait_for_list(cluster, ids):
    wait_until(lambda: lists(cluster, ids), f"the kubelet to list {ids}")


def claimable_types(cluster):
    return {each["attributes"]["type"]["string"] for each in cluster.slice_devices()}


def vendors_cards(pod):
    return {int(node.removeprefix("/dev/accel/accel")) for node in pod.device_nodes()}


@pytest.mark.every_version
def test_a_vendors_pods_keep_their_cards_through_a_takeover_and_a_kubelet_restart(cluster, agent):
    with VendorPlugin(DEVICE_PLUGIN_DIR):
        wait_for_list(cluster, SERIALS)
        old = cluster.run_pod("old", {GAUDI: 3})
        held = vendors_cards(old)
        agent.start(simulate="reference", wait_for={NIC: 8})
        agent.wait_for_log(STANDING_BY)
        assert lists(cluster, SERIALS)

    adopted = [f"SERIAL{index}" if index in held else address for index, address in ADDRESS.items()]
    wait_for_list(cluster, adopted)
    restart_kubelet_under(cluster, old, EVERYTHING)
    assert lists(cluster, adopted)

    new = [cluster.create_pod(name, {GAUDI: count}) for name, count in (("four", 4), ("one", 1))]
    given = [index for pod in new for index in cards(pod.wait_running())]
    assert sorted([*given, *held]) == list(range(8))
    assert vendors_cards(old) == held

    # The kubelet may give an old ID to the next pod before it hears that ours is back.
    old.delete(force=True)
    assert set(cards(cluster.run_pod("heir", {GAUDI: 3}))) == held
    cluster.pod("heir").delete()
    wait_for_list(cluster, OURS)


def test_it_gives_way_to_a_later_plugin_and_returns_after_it(cluster, agent):
    agent.start(simulate="reference", wait_for=EVERYTHING)
    with VendorPlugin(DEVICE_PLUGIN_DIR, "unheard-of.sock"):
        agent.wait_for_log(STANDING_BY)
        wait_for_list(cluster, SERIALS)
        theirs = cluster.run_pod("theirs", {GAUDI: 4})
        assert len(vendors_cards(theirs)) == 4
        theirs.delete()
        assert lists(cluster, SERIALS)
        if cluster.serves_dra:
            wait_until(lambda: claimable_types(cluster) == {"nic"}, "the cards to leave the slices")
    wait_for_list(cluster, OURS)


def test_a_family_goes_back_to_a_plugin_with_the_same_ids_under_a_running_pod(cluster, agent):
    agent.start(simulate="reference", wait_for=EVERYTHING)
    ours = cluster.run_pod("ours", {GAUDI: 4})
    agent.write_config({"ignoreFamilies": ["gaudi"]})
    wait_for_list(cluster, [ADDRESS[index] for index in cards(ours)])

    with PluginWithOurIds(DEVICE_PLUGIN_DIR):
        wait_for_list(cluster, OURS)
        agent.wait_for_log(STANDING_BY)
        assert vendors_cards(cluster.run_pod("theirs", {GAUDI: 4})) == {1, 3, 6, 7}
        assert stays(lambda: lists(cluster, OURS), seconds=1)
        assert cards(ours) == [0, 2, 4, 5]


def test_an_unrelated_plugin_causes_no_stand_by_whoever_restarts(cluster, agent):
    with UnrelatedPlugin():
        cluster.wait_for_allocatable(FPGA, 1)
        agent.start(simulate="reference", wait_for=EVERYTHING)
        agent.restart(wait_for=EVERYTHING)
        cluster.kubelet.kill()
        agent.restart()  # Now only the checkpoint tells who served the cards.
        agent.wait_for_log("Waiting for the kubelet")
        cluster.kubelet.start()
    with UnrelatedPlugin():
        for resource, count in (EVERYTHING | {FPGA: 1}).items():
            cluster.wait_for_allocatable(resource, count)
        assert stays(lambda: "Standing by" not in agent.log, seconds=1.5)
