"""Faults, cordons and renumbered cards, as the real kubelet and its containers meet them."""

from device_plugin.simulate.sysfs import Sysfs
from tests.e2e.harness import wait_until
from tests.e2e.test_allocation import ADDRESS, cards, nodes_of_cards, restart_kubelet_under
from tests.rig import GAUDI


def test_a_cordon_spares_a_running_pod_and_never_lets_a_set_cross_numa_nodes(cluster, agent):
    agent.start(simulate="reference", wait_for={GAUDI: 8})
    running = cluster.run_pod("running", {GAUDI: 1})
    (held,) = cards(running)

    agent.write_config({"cordon": [ADDRESS[held], ADDRESS[7]]})
    cluster.wait_for_allocatable(GAUDI, 7)
    restart_kubelet_under(cluster, running, {GAUDI: 7})
    assert running.device_nodes() == nodes_of_cards(held)

    running.delete()
    cluster.wait_for_allocatable(GAUDI, 6)
    assert cluster.create_pod("four", {GAUDI: 4}).wait_failed()["reason"] == "TopologyAffinityError"
    assert set(cards(cluster.run_pod("three", {GAUDI: 3}))) == {0, 2, 4, 5} - {held}


def test_a_card_returns_after_a_fault_and_its_container_is_refused_after_a_renumbering(cluster, agent):
    agent.start(simulate="reference", wait_for={GAUDI: 8})
    host = Sysfs(agent.host_root)
    status = host.folder(ADDRESS[0]) / "status"
    restarting = {"command": "until [ -e /stop ]; do sleep 0.1; done", "restartPolicy": "Always"}

    status.write_text("Needs reset\n")
    cluster.wait_for_allocatable(GAUDI, 7)
    assert cluster.node()["status"]["capacity"][GAUDI] == "8"
    unmoved = cluster.run_pod("unmoved", {GAUDI: 4}, **restarting)
    assert cards(unmoved) == [1, 3, 6, 7]

    status.write_text("Operational\n")
    cluster.wait_for_allocatable(GAUDI, 8)
    moved = cluster.run_pod("moved", {GAUDI: 4}, **restarting)
    assert cards(moved) == [0, 2, 4, 5]

    before = unmoved.container_ids()
    host.unbind(ADDRESS[0])
    host.gaudi(ADDRESS[0], index=8, module=6, verbs=3)

    for pod in (moved, unmoved):
        pod.exec("touch", "/stop", check=False)

    assert "/dev/accel/accel0 is no longer its own" in moved.wait_for_event("Failed", "renumbered")
    wait_until(lambda: unmoved.container_ids() not in ({}, before), "the other pod's restart")
    assert unmoved.device_nodes() == nodes_of_cards(1, 3, 6, 7)
    assert moved.container_ids() == {}
