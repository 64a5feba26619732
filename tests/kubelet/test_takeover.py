import json

import grpc
import pytest

from device_plugin.host import sockets
from device_plugin.host.atomic import replace_file
from device_plugin.kubelet import rivals
from device_plugin.kubelet.face import KubeletFace
from device_plugin.model.errors import Refusal
from device_plugin.simulate.kubelet import Allocation
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2 as api
from device_plugin.wire.pluginregistration.v1 import api_pb2 as registration
from device_plugin.wire.pluginregistration.v1 import api_pb2_grpc as registration_grpc
from tests.rig import GAUDI, NIC, Rig, card, claim_of, eventually
from tests.vendor_plugin import VendorPlugin


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setattr(rivals, "GONE_SECONDS", 0.6)


@pytest.fixture
def taken_over(rig):
    """A pod that the vendor's plugin started holds accel0 and accel1, and that plugin is gone."""
    kubelet = rig.start_kubelet()
    with VendorPlugin(rig.paths.device_plugin_dir):
        kubelet.wait(lambda: kubelet.healthy(GAUDI))
        kubelet.record("old", {GAUDI: kubelet.allocate(GAUDI, ["SERIAL1", "SERIAL0"])})
    kubelet.wait(lambda: GAUDI not in kubelet.lists)
    return rig.start_agent()


def test_an_old_pods_cards_are_listed_once_under_their_old_ids(rig, taken_over):
    listed = {id: device.topology.nodes[0].ID for id, device in taken_over.lists[GAUDI].items()}
    assert (len(taken_over.healthy(GAUDI)), listed["SERIAL0"], listed["SERIAL1"]) == (8, 0, 1)
    assert not {card("18"), card("9a")} & listed.keys()
    taken_over.pre_start(GAUDI, ["SERIAL0", "SERIAL1"])


def test_an_old_pods_cards_go_to_nobody_else(rig, taken_over):
    with pytest.raises(grpc.RpcError, match="held by container main of pod old"):
        taken_over.allocate(GAUDI, [card("18")])
    with pytest.raises(Refusal, match="held by container main of pod old"):
        rig.node.prepare(claim_of("new", card("9a")))


def test_an_old_id_is_accepted_and_ours_return_when_its_pod_ends(rig, taken_over):
    assert taken_over.allocate(GAUDI, ["SERIAL1"]).answer.envs["HABANA_VISIBLE_DEVICES"] == "1"
    taken_over.record("old", {}, container="second")
    taken_over.remove("old")
    taken_over.wait(lambda: {card("18"), card("9a")} <= taken_over.healthy(GAUDI))
    assert len(taken_over.lists[GAUDI]) == 8


def test_an_old_id_keeps_its_card_when_the_cards_are_renumbered_while_we_are_away(rig, taken_over):
    rig.scanner.scan_now()
    rig.stop_agent()
    for address in (card("18"), card("3c")):
        rig.sysfs.unbind(address)
    rig.sysfs.gaudi(card("18"), index=2, module=6)
    rig.sysfs.gaudi(card("3c"), index=0, module=7)
    kubelet = rig.start_agent()
    assert card("3c") in kubelet.healthy(GAUDI)
    with pytest.raises(grpc.RpcError, match="renumbered"):
        kubelet.pre_start(GAUDI, ["SERIAL0", "SERIAL1"])


def test_a_share_of_every_nic_from_the_rdma_plugin_blocks_only_whole_grants():
    pool = {"resource": "rdma/shared", "family": "nic", "addresses": [card("19")], "replicas": 3}
    with Rig(config={"pools": [pool]}) as rig:
        nodes = [api.DeviceSpec(container_path=f"/dev/infiniband/uverbs{number}") for number in (8, 9)]
        old = Allocation(["0"], api.ContainerAllocateResponse(devices=nodes))
        rig.start_kubelet().record("old", {"rdma/shared": old})
        kubelet = rig.start_agent()
        assert len(kubelet.free("rdma/shared")) == 3
        assert set(kubelet.lists[NIC]) - kubelet.healthy(NIC) == {card("3d")}


@pytest.mark.parametrize("socket_name", ["habanalabs.sock", "anything.sock"])
def test_it_stands_by_on_one_family_while_the_vendors_plugin_runs(rig, socket_name):
    kubelet = rig.start_kubelet()
    with VendorPlugin(rig.paths.device_plugin_dir, socket_name):
        kubelet.wait(lambda: kubelet.healthy(GAUDI))
        snapshot = eventually(lambda: rig.start_agent().healthy(NIC) and rig.node.snapshot())
        assert "SERIAL0" in kubelet.healthy(GAUDI)
        assert {offer.resource for offer, _ in snapshot.claimable} == {NIC}
        assert any(notice.startswith("Standing by on gaudi") for notice in snapshot.notices)
    kubelet.wait(lambda: card("18") in kubelet.healthy(GAUDI))


def test_it_gives_way_to_a_plugin_that_comes_later_and_returns_after_it(rig):
    kubelet = rig.start_agent()
    with VendorPlugin(rig.paths.device_plugin_dir, "anything.sock"):
        eventually(lambda: "gaudi" in rig.node.snapshot().standby)
        assert "SERIAL0" in kubelet.healthy(GAUDI)
    kubelet.wait(lambda: card("18") in kubelet.healthy(GAUDI))


def test_its_own_last_list_is_not_taken_for_that_of_an_unrelated_plugin(rig, taken_over):
    unrelated = sockets.Server(rig.paths.device_plugin_dir / "fpga.sock", lambda server: None)
    try:
        rig.stop_agent()
        rig.start_agent()
        assert rig.node.snapshot().standby == {}
    finally:
        unrelated.stop()


def test_held_cards_of_an_ignored_family_are_not_listed_over_its_own_plugin(rig):
    kubelet = rig.start_agent()
    kubelet.admit("ours", {GAUDI: 1})
    rig.stop_agent()
    rig.configure({"ignoreFamilies": ["gaudi"]})
    vendor = sockets.Server(rig.paths.device_plugin_dir / "habanalabs.sock", lambda server: None)
    try:
        face = rig.attach(KubeletFace(rig.start_node(), rig.scanner.scan_now))
        eventually(face.is_ready)
        assert kubelet.plugins.keys() == {NIC}
    finally:
        vendor.stop()


def test_the_files_for_multus_are_written_after_the_sriov_plugin_has_removed_its_own(rig):
    info = rig.paths.device_info_dir / f"rdma-nic-{card('19')}-device.json"
    kubelet = rig.start_agent()
    vendor = sockets.Server(rig.paths.device_plugin_dir / "sriovdp.sock", lambda server: None)
    try:
        eventually(lambda: "nic" in rig.node.snapshot().standby)
        info.unlink()
    finally:
        vendor.stop()
    kubelet.wait(lambda: kubelet.registrations == 3)
    assert info.exists()


@pytest.mark.parametrize(
    ("kind", "name", "standby"),
    [
        ("DRAPlugin", "gaudi.intel.com", {"gaudi"}),
        ("DevicePlugin", GAUDI, {"gaudi"}),
        ("CSIPlugin", "habana.ai/disk", set()),
    ],
)
def test_it_stands_by_for_a_vendors_driver_in_the_registry_and_for_no_other_kind(rig, kind, name, standby):
    class Other(registration_grpc.RegistrationServicer):
        def GetInfo(self, request, context):
            return registration.PluginInfo(type=kind, name=name)

    rig.paths.registry_dir.mkdir(parents=True)
    other = sockets.Server(
        rig.paths.registry_dir / "other-reg.sock",
        lambda server: registration_grpc.add_RegistrationServicer_to_server(Other(), server),
    )
    try:
        kubelet = rig.start_agent()
        assert rig.node.snapshot().standby.keys() == standby
        assert (GAUDI in kubelet.lists) == (not standby)
    finally:
        other.stop()


def test_a_plugin_that_cannot_see_our_pods_cards_does_not_get_the_name(rig):
    kubelet = rig.start_agent()
    kubelet.admit("ours", {GAUDI: 1})
    with VendorPlugin(rig.paths.device_plugin_dir):
        kubelet.wait(lambda: kubelet.registrations == 4 and card("db") in kubelet.healthy(GAUDI))
        kubelet.remove("ours")
        eventually(lambda: not rig.node.snapshot().holds)
        assert len(kubelet.admit("next", {GAUDI: 8})[GAUDI].ids) == 8


def test_it_stands_by_until_the_claims_of_a_removed_dra_driver_are_gone(rig):
    def write_claims(*drivers):
        claims = [{"ClaimUID": "u", "DriverState": {driver: {"Devices": []}}} for driver in drivers]
        data = {"Data": json.dumps({"ClaimInfoStateList": claims}), "Checksum": 1}
        replace_file(rig.paths.kubelet_dir / "dra_manager_state", json.dumps(data).encode())

    write_claims("gaudi.intel.com", "dra.numa")
    kubelet = rig.start_agent()
    assert (list(rig.node.snapshot().standby), list(kubelet.lists)) == (["gaudi"], [NIC])
    write_claims("dra.numa")
    kubelet.wait(lambda: len(kubelet.healthy(GAUDI)) == 8)


def test_shares_of_a_single_nic_from_the_rdma_plugin_stay_shares():
    pool = {"resource": "rdma/shared", "family": "nic", "addresses": [card("19")], "replicas": 3}
    with Rig(config={"pools": [pool]}) as rig:
        answer = api.ContainerAllocateResponse(
            devices=[api.DeviceSpec(container_path="/dev/infiniband/uverbs8")]
        )
        for id in "37":
            rig.start_kubelet().record(f"old{id}", {"rdma/shared": Allocation([id], answer)})
        kubelet = rig.start_agent()
        assert len(kubelet.free("rdma/shared")) == 3
        kubelet.pre_start("rdma/shared", ["3"])


def test_a_plugin_with_our_ids_does_not_get_the_name_while_a_claim_holds_a_card(rig):
    kubelet = rig.start_agent()
    rig.node.prepare(claim_of("a", card("18")))
    vendor = sockets.Server(rig.paths.device_plugin_dir / "habanalabs.sock", lambda server: None)
    try:
        kubelet.wait(lambda: kubelet.registrations == 3 and len(kubelet.healthy(GAUDI)) == 7)
        assert rig.node.snapshot().standby == {}
    finally:
        vendor.stop()
