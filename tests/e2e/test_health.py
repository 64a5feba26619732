"""Faults, cordons and renumbered cards, as the real kubelet and its containers meet them."""

from device_plugin.simulate.sysfs import Sysfs
from tests.e2e.harness import wait_until
from tests.e2e.test_allocation import ADDRESS, cards, nodes_of_cards, restart_kubelet_under
from tests.rig import GAUDI


def test_a_faulty_card_is_given_to_nobody_until_it_is_well_again(cluster, agent):
    agent.start(simulate="reference", wait_for={GAUDI: 8})
    status = Sysfs(agent.host_root).folder(ADDRESS[0]) / "status"

    status.write_text("Needs reset\n")
    cluster.wait_for_allocatable(GAUDI, 7)
    assert cluster.node()["status"]["capacity"][GAUDI] == "8"
    assert cards(cluster.run_pod("during", {GAUDI: 4})) == [1, 3, 6, 7]

    status.write_text("Operational\n")
    cluster.wait_for_allocatable(GAUDI, 8)
    assert cards(cluster.run_pod("after", {GAUDI: 4})) == [0, 2, 4, 5]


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


def test_a_container_that_restarts_after_a_renumbering_is_refused_with_the_reason(cluster, agent):
    agent.start(simulate="reference", wait_for={GAUDI: 8})
    until_told = "until [ -e /stop ]; do sleep 0.1; done"
    moved, unmoved = (
        cluster.run_pod(name, {GAUDI: 4}, command=until_told, restartPolicy="Always")
        for name in ("moved", "unmoved")
    )
    before = unmoved.container_ids()
    host = Sysfs(agent.host_root)
    host.unbind(ADDRESS[0])
    host.gaudi(ADDRESS[0], index=8, module=6, verbs=3)

    for pod in (moved, unmoved):
        pod.exec("touch", "/stop", check=False)

    assert "/dev/accel/accel0 is no longer its own" in moved.wait_for_event("Failed", "renumbered")
    wait_until(lambda: unmoved.container_ids() not in ({}, before), "the other pod's restart")
    assert unmoved.device_nodes() == nodes_of_cards(1, 3, 6, 7)
    assert moved.container_ids() == {}
