"""The service alone, on pytest-grpc's server."""

import grpc
import pytest

from device_plugin.kubelet.service import Service
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2 as api
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2_grpc
from tests.rig import GAUDI, Rig, card

ALL = [card(bus) for bus in ("db", "18", "9a", "3c", "bb", "5d", "4b", "ca")]


@pytest.fixture(scope="module")
def node():
    with Rig() as rig:
        yield rig.start_node()


@pytest.fixture(scope="module")
def grpc_add_to_server():
    return api_pb2_grpc.add_DevicePluginServicer_to_server


@pytest.fixture(scope="module")
def grpc_servicer(node):
    return Service(GAUDI, node, scan_now=lambda: True, on_stream=lambda: None)


@pytest.fixture(scope="module")
def grpc_stub_cls():
    return api_pb2_grpc.DevicePluginStub


def prefer(stub, available, size, must_include=()):
    request = api.PreferredAllocationRequest()
    request.container_requests.add(
        available_deviceIDs=available, must_include_deviceIDs=must_include, allocation_size=size
    )
    return list(stub.GetPreferredAllocation(request).container_responses[0].deviceIDs)


def allocate(stub, *containers):
    requests = [api.ContainerAllocateRequest(devices_ids=ids) for ids in containers]
    return stub.Allocate(api.AllocateRequest(container_requests=requests)).container_responses


def test_the_kubelet_is_asked_to_consult_us_and_to_check_each_start(grpc_stub):
    options = grpc_stub.GetDevicePluginOptions(api.Empty())
    assert (options.get_preferred_allocation_available, options.pre_start_required) == (True, True)


def test_every_variable_and_node_names_the_card_that_the_kubelet_chose(grpc_stub):
    (answer,) = allocate(grpc_stub, [card("bb")])
    assert dict(answer.envs) == {
        "HABANA_VISIBLE_DEVICES": "3",
        "HABANA_VISIBLE_MODULES": "3",
        "HL_VISIBLE_DEVICES": "/dev/accel/accel3",
    }
    nodes = ["/dev/accel/accel3", "/dev/accel/accel_controlD3", "/dev/infiniband/uverbs6"]
    assert [(d.container_path, d.host_path, d.permissions) for d in answer.devices] == [
        (node, node, "rw") for node in nodes
    ]


def test_lists_are_in_the_order_of_the_accel_numbers(grpc_stub):
    (answer,) = allocate(grpc_stub, [card("4b"), card("18"), card("5d"), card("3c")])
    assert (answer.envs["HABANA_VISIBLE_DEVICES"], answer.envs["HABANA_VISIBLE_MODULES"]) == (
        "0,2,4,5",
        "6,7,5,4",
    )


def test_an_init_containers_card_is_kept_and_given_again(grpc_stub):
    allocate(grpc_stub, [card("4b")])
    chosen = prefer(grpc_stub, ALL, 2, must_include=[card("4b")])
    assert sorted(chosen) == [card("4b"), card("5d")]
    assert allocate(grpc_stub, chosen)[0].envs["HABANA_VISIBLE_DEVICES"] == "4,5"


@pytest.mark.parametrize(
    ("ids", "words"),
    [([card("ca"), "nonsense"], "has no device 'nonsense'"), ([card("ca"), card("ca")], "is repeated")],
)
def test_a_bad_id_is_refused_and_changes_nothing(grpc_stub, node, ids, words):
    before = node.snapshot().holds
    for call in (lambda: allocate(grpc_stub, [card("db")], ids), lambda: prefer(grpc_stub, ids, 1)):
        with pytest.raises(grpc.RpcError) as refusal:
            call()
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert words in refusal.value.details()
    assert node.snapshot().holds == before


@pytest.mark.parametrize("size", [-1, 9])
def test_an_impossible_size_is_refused(grpc_stub, size):
    with pytest.raises(grpc.RpcError, match=f"cannot choose {size} of"):
        prefer(grpc_stub, ALL, size)
