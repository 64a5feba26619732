"""The kubelet frees a device under a container that still runs."""

import grpc
import pytest

from device_plugin.model.errors import Refusal
from device_plugin.model.holds import Pod
from device_plugin.node import follower, leavers
from tests.rig import GAUDI, Clock, card, claim_of, eventually

ONE = card("18")


@pytest.fixture
def clock(rig, monkeypatch):
    """The pod `old` has a card, and the agent has saved that."""
    monkeypatch.setattr(follower, "LEAVER_WAIT", 0.2)
    clock = Clock()
    kubelet = rig.start_agent(clock)
    kubelet.record("old", {GAUDI: kubelet.allocate(GAUDI, [ONE])})
    rig.node.refresh()
    eventually(lambda: b'"old"' in (rig.scanner.scan_now() and saved(rig)))
    return clock


def saved(rig):
    file = rig.paths.state_dir / "state.json"
    return file.read_bytes() if file.exists() else b""


def give_it_to_a_new_pod(kubelet):
    kubelet.allocations.clear()
    kubelet.record("new", {GAUDI: kubelet.allocate(GAUDI, [ONE])})


@pytest.mark.parametrize("ending", ["folder goes", "finishes", "folder is stuck"])
def test_a_container_waits_for_a_pod_that_was_deleted_by_force(rig, clock, ending):
    rig.node.set_pods([])
    give_it_to_a_new_pod(rig.kubelet)
    rig.node.refresh()
    rig.stop_agent()
    kubelet = rig.start_agent(clock)
    with pytest.raises(grpc.RpcError, match="still stopping: container main of pod old"):
        kubelet.pre_start(GAUDI, [ONE])
    if ending == "folder goes":
        kubelet.remove("old")
    elif ending == "finishes":
        rig.node.set_pods([Pod(uid="old", namespace="default", name="old", finished=True)])
    else:
        clock.ahead += leavers.LEAVE_SECONDS
    kubelet.pre_start(GAUDI, [ONE])


def test_a_claim_waits_for_a_pod_that_was_deleted_by_force(rig, clock):
    rig.node.set_pods([])
    rig.kubelet.allocations.clear()
    rig.kubelet.record("other", {})
    rig.node.prepare(claim_of("elsewhere", card("3c")))
    with pytest.raises(Refusal, match="still stopping"):
        rig.node.prepare(claim_of("a", ONE))
    rig.kubelet.remove("old")
    assert rig.node.prepare(claim_of("a", ONE)).uid == "a"


def test_with_no_api_server_a_finished_pods_folder_delays_nobody(rig, clock):
    give_it_to_a_new_pod(rig.kubelet)
    rig.kubelet.pre_start(GAUDI, [ONE])
    assert [hold.pod_uids for hold in rig.node.snapshot().holds] == [("new",)]


@pytest.mark.parametrize("agent_is_away", [False, True])
def test_a_pod_keeps_its_card_when_a_new_kubelet_discards_a_readable_checkpoint(rig, clock, agent_is_away):
    kubelet = rig.kubelet
    if agent_is_away:
        rig.stop_agent()
    kubelet.stop()
    kubelet.allocations.clear()
    kubelet.start()
    kubelet.record("other", {})
    if agent_is_away:
        rig.start_agent(clock)
    kubelet.wait(lambda: len(kubelet.healthy(GAUDI)) == 7)
    with pytest.raises(grpc.RpcError, match="held by container main of pod old"):
        kubelet.allocate(GAUDI, [ONE])
    kubelet.remove("old")
    kubelet.wait(lambda: ONE in kubelet.healthy(GAUDI))
