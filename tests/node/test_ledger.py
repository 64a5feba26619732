"""One ledger for both APIs."""

import grpc
import pytest

from device_plugin.model.errors import Refusal
from device_plugin.model.holds import Limits, Pod
from device_plugin.node import kubelet_holds
from device_plugin.simulate.kubelet import Allocation
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2 as api
from tests.rig import GAUDI, Clock, Rig, card, claim_of, eventually

ONE = card("18")


def claimable(node):
    return {id for _, id in node.snapshot().claimable}


def pod(uid, **state):
    return Pod(uid=uid, namespace="default", name=uid, **state)


def test_a_claimed_card_stays_listed_as_unhealthy_and_is_refused_with_its_holder(rig):
    kubelet = rig.start_agent()
    rig.node.prepare(claim_of("a", ONE))
    kubelet.wait(lambda: ONE not in kubelet.healthy(GAUDI))
    assert kubelet.lists[GAUDI][ONE].topology.nodes[0].ID == 0
    assert ONE in claimable(rig.node)
    with pytest.raises(grpc.RpcError, match="held by claim default/a"):
        kubelet.allocate(GAUDI, [ONE])
    rig.node.unprepare("a")
    kubelet.wait(lambda: ONE in kubelet.healthy(GAUDI))


def test_a_second_claim_waits_for_the_first_ones_unprepare(rig):
    node = rig.start_node()
    node.prepare(claim_of("a", ONE))
    node.prepare(claim_of("a", ONE))
    node.prepare(claim_of("admin", ONE, admin=True))
    with pytest.raises(Refusal, match="held by claim default/a"):
        node.prepare(claim_of("b", ONE))
    node.unprepare("a")
    assert node.prepare(claim_of("b", ONE)).uid == "b"


def test_a_claim_counts_before_its_prepare_but_yields_to_a_running_pod(rig):
    kubelet = rig.start_agent()
    kubelet.record("pod", {GAUDI: kubelet.allocate(GAUDI, [card("3c")])})
    rig.node.set_expected_claims([claim_of("a", ONE, card("3c"))])
    kubelet.wait(lambda: ONE not in kubelet.healthy(GAUDI))
    assert card("3c") in kubelet.healthy(GAUDI)
    kubelet.pre_start(GAUDI, [card("3c")])
    with pytest.raises(Refusal, match="held by container main of pod pod"):
        rig.node.prepare(claim_of("a", ONE, card("3c")))


def test_a_grant_counts_at_once_and_a_failed_admissions_is_dropped_after_a_new_list(rig):
    clock = Clock()
    kubelet = rig.start_agent(clock)
    kubelet.allocate(GAUDI, [ONE])
    with pytest.raises(Refusal, match="a pod that the kubelet is admitting"):
        rig.node.prepare(claim_of("a", ONE))
    messages = kubelet.messages
    clock.ahead += kubelet_holds.CONFIRM_SECONDS + 1
    rig.node.refresh()
    kubelet.wait(lambda: kubelet.messages == messages + 1)
    clock.ahead += kubelet_holds.REWRITE_SECONDS + 1
    rig.node.refresh()
    assert ONE in claimable(rig.node)


def test_a_grant_ends_with_its_pod_even_if_that_was_over_before_the_checkpoint_was_read(rig):
    node = rig.start_node()
    kubelet = rig.start_kubelet()
    node.allocate(GAUDI, [[ONE]])
    node.set_pods([pod("brief", finished=True)])
    kubelet.record("brief", {GAUDI: Allocation([ONE], api.ContainerAllocateResponse())})
    node.refresh()
    assert ONE in claimable(node)


def test_a_hold_ends_with_a_terminal_phase_or_its_folder_and_not_with_absence_from_the_api(rig):
    clock = Clock()
    kubelet = rig.start_agent(clock)
    for name, bus in (("finished", "18"), ("removed", "3c"), ("unknown", "4b")):
        kubelet.record(name, {GAUDI: kubelet.allocate(GAUDI, [card(bus)])})
    rig.node.refresh()
    rig.node.set_pods([pod("finished", finished=True)])
    kubelet.remove("removed")
    clock.ahead += 3600
    rig.node.refresh()
    assert {hold.key for hold in rig.node.snapshot().holds} == {card("4b")}


def test_a_pod_that_has_no_folder_yet_still_holds(rig):
    clock = Clock()
    kubelet = rig.start_kubelet()
    rig.start_agent(clock)
    rig.node.set_pods([pod("new")])
    kubelet.record("new", {GAUDI: kubelet.allocate(GAUDI, [ONE])})
    (rig.paths.kubelet_dir / "pods/new").rmdir()
    clock.ahead += 3600
    with pytest.raises(Refusal, match="pod default/new"):
        rig.node.prepare(claim_of("a", ONE))


def test_holds_are_back_before_anything_is_offered(rig):
    kubelet = rig.start_agent()
    kubelet.record("pod", {GAUDI: kubelet.allocate(GAUDI, [ONE])})
    rig.node.prepare(claim_of("a", card("3c")))
    rig.stop_agent()
    first = rig.start_node().snapshot()
    assert ONE not in {id for _, id in first.claimable}
    assert [line.id for line in first.listings[GAUDI] if not line.healthy] == [card("3c")]


def test_a_card_that_the_kubelet_picks_twice_is_avoided_or_refused(rig):
    kubelet = rig.start_agent()
    kubelet.record("first", {GAUDI: kubelet.allocate(GAUDI, [ONE])})
    rig.node.set_pods([pod("first")])
    assert kubelet.prefer(GAUDI, [ONE, card("db")], 1) == [card("db")]
    with pytest.raises(grpc.RpcError, match="picked it twice"):
        kubelet.allocate(GAUDI, [ONE])


def test_a_card_whose_pod_ended_unseen_is_given_again(rig):
    kubelet = rig.start_agent()
    kubelet.record("first", {GAUDI: kubelet.allocate(GAUDI, [ONE])})
    rig.node.set_pods([pod("first")])
    kubelet.allocations.clear()
    assert kubelet.allocate(GAUDI, [ONE]).answer.envs["HABANA_VISIBLE_DEVICES"] == "0"


def test_without_an_api_server_a_card_given_twice_starts_no_second_container(rig):
    kubelet = rig.start_agent()
    for name in ("first", "second"):
        kubelet.record(name, {GAUDI: kubelet.allocate(GAUDI, [ONE])})
    with pytest.raises(grpc.RpcError, match="is also held by"):
        kubelet.pre_start(GAUDI, [ONE])


def test_a_damaged_checkpoint_gives_claims_nothing_until_the_kubelet_rewrites_it(rig):
    node = rig.start_node()
    rig.paths.device_plugin_dir.mkdir()
    rig.paths.checkpoint.write_text('{"Data": {"PodDev')
    with pytest.raises(Refusal, match="is damaged"):
        node.prepare(claim_of("a", ONE))
    assert claimable(node) == set()
    rig.start_kubelet().record("pod", {})
    assert node.prepare(claim_of("a", ONE)).uid == "a"


@pytest.mark.parametrize("loss", [lambda path: path.write_text("{"), lambda path: path.unlink()])
def test_a_running_pod_keeps_its_card_when_the_kubelet_loses_its_checkpoint(rig, loss):
    kubelet = rig.start_agent()
    kubelet.record("pod", {GAUDI: kubelet.allocate(GAUDI, [ONE])})
    rig.node.refresh()
    rig.scanner.scan_now()
    rig.stop_agent()
    kubelet.allocations.clear()
    loss(rig.paths.checkpoint)
    rig.start_agent()
    with pytest.raises(grpc.RpcError, match="held by container main of pod pod"):
        kubelet.allocate(GAUDI, [ONE])
    kubelet.wait(lambda: ONE not in kubelet.healthy(GAUDI))
    kubelet.remove("pod")
    kubelet.wait(lambda: ONE in kubelet.healthy(GAUDI))


def test_replicas_are_shared_between_the_apis_one_by_one():
    pool = {"resource": "amd.com/gpu", "family": "amd", "replicas": 2}
    with Rig("amd", {"pools": [pool]}) as rig:
        kubelet = rig.start_agent()
        kubelet.record("pod", {"amd.com/gpu": kubelet.allocate("amd.com/gpu", [f"{ONE}::0"])})
        eventually(lambda: {id for id in claimable(rig.node) if id.startswith(ONE)} == {f"{ONE}::1"})


def test_a_finished_pod_stays_ended_between_the_removal_of_its_object_and_of_its_folder(rig):
    kubelet = rig.start_agent()
    kubelet.record("done", {GAUDI: kubelet.allocate(GAUDI, [ONE])})
    rig.node.refresh()
    rig.node.set_pods([pod("done", finished=True)])
    rig.node.set_pods([])
    assert rig.node.snapshot().holds == ()


def test_an_init_containers_card_is_handed_on_even_if_its_pod_has_a_folder_already(rig):
    kubelet = rig.start_agent()
    rig.node.set_pods([pod("p", limits=(Limits("init", (GAUDI,), hands_on=True), Limits("main", (GAUDI,))))])
    kubelet.record("p", {GAUDI: kubelet.allocate(GAUDI, [ONE])}, container="init")
    assert kubelet.allocate(GAUDI, [ONE]).answer.envs["HABANA_VISIBLE_DEVICES"] == "0"


@pytest.mark.parametrize(
    "cgroup",
    [
        "cpu/kubepods/burstable/poda-1/container",
        "kubepods.slice/kubepods-poda_1.slice",
        "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-poda_1.slice",
    ],
)
def test_of_the_pods_that_a_new_kubelet_drops_only_those_with_a_cgroup_still_hold(rig, cgroup):
    rig.sysfs.write(f"sys/fs/cgroup/{cgroup}")
    kubelet = rig.start_agent()
    kubelet.record("a-1", {GAUDI: kubelet.allocate(GAUDI, [card("db")])})
    kubelet.record("job", {GAUDI: kubelet.allocate(GAUDI, [ONE])})
    rig.node.refresh()
    rig.stop_agent()
    kubelet.stop()
    kubelet.allocations.clear()
    kubelet.start()
    rig.start_agent().wait(lambda: len(kubelet.healthy(GAUDI)) == 7)
    eventually(lambda: [hold.pod_uids for hold in rig.node.snapshot().holds] == [("a-1",)])
