"""What the real kubelet gives a container, under each policy and across restarts."""

import json
import os
import re

import pytest

from device_plugin.simulate.hosts import REFERENCE_CARDS
from device_plugin.simulate.sysfs import Sysfs
from tests.e2e.harness import container, wait_until
from tests.rig import GAUDI, NIC

ADDRESS = {index: f"0000:{bus:02x}:00.0" for bus, index, _, _ in REFERENCE_CARDS}
NUMA_NODE = {index: node for _, index, _, node in REFERENCE_CARDS}
EVERYTHING = {GAUDI: 8, NIC: 8}
EVEN_CPUS = ",".join(map(str, range(0, os.cpu_count(), 2)))  # All of NUMA node 0.


def cards(pod, name=None):
    return [int(index) for index in pod.env(name)["HABANA_VISIBLE_DEVICES"].split(",")]


def nodes_of_cards(*indexes):
    names = ("accel/accel{0}", "accel/accel_controlD{0}", "infiniband/uverbs{1}")
    return {f"/dev/{name.format(index, (index + 3) % 8)}" for index in indexes for name in names}


def first_lists(cluster):
    """Return the healthy IDs as soon as the kubelet has some of each resource."""
    return [wait_until(lambda each=each: cluster.kubelet.healthy_devices(each), each) for each in EVERYTHING]


def restart_kubelet_under(cluster, pod, offered):
    """Restart the kubelet, and check that it admits `pod` again and leaves its containers alone."""
    containers = pod.container_ids()
    cluster.kubelet.kill()
    # So that the next phase is the new kubelet's word, and not what the old one left.
    cluster.patch("Pod", pod.name, {"status": {"phase": "Unknown"}}, subresource="status")
    cluster.kubelet.start()
    for resource, count in offered.items():
        cluster.wait_for_allocatable(resource, count)
    assert pod.wait_running().container_ids() == containers


@pytest.mark.every_version
def test_two_pods_get_one_numa_node_each_and_kubelet_restarts_change_nothing(cluster, agent):
    agent.start(simulate="reference", wait_for=EVERYTHING)
    first = cluster.run_pod("first", {GAUDI: 4})
    listed = first_lists(cluster)

    for _ in range(2):
        cluster.kubelet.restart()
        assert first_lists(cluster) == listed
    restart_kubelet_under(cluster, first, EVERYTHING)
    assert first_lists(cluster) == listed

    second = cluster.run_pod("second", {GAUDI: 4})
    assert (cards(first), first.device_nodes()) == ([0, 2, 4, 5], nodes_of_cards(0, 2, 4, 5))
    assert (cards(second), second.device_nodes()) == ([1, 3, 6, 7], nodes_of_cards(1, 3, 6, 7))
    assert agent.stop() == 0


@pytest.mark.kubelet(policy="single-numa-node")
def test_a_card_with_no_numa_node_is_admitted_under_single_numa_node(cluster, agent, tmp_path):
    host = Sysfs(tmp_path)
    host.cpus()
    host.gaudi(ADDRESS[3], index=3, module=0, verbs=6, numa_node=-1)
    cluster.mknod(*nodes_of_cards(3))
    agent.start(host_root=host.root, wait_for={GAUDI: 1})

    pod = cluster.run_pod("pod", {GAUDI: 1})

    assert (cards(pod), pod.device_nodes()) == ([3], nodes_of_cards(3))
    (entry,) = cluster.kubelet.checkpoint()["PodDeviceEntries"]
    assert entry["DeviceIDs"] == {"-1": [ADDRESS[3]]}  # How the kubelet files a device with no topology.


def test_the_agent_registers_every_device_while_the_api_server_is_down(cluster, agent):
    agent.start(simulate="reference", wait_for=EVERYTHING)
    listed = first_lists(cluster)
    agent.kill()
    cluster.apiserver.kill()

    agent.restart()

    assert first_lists(cluster) == listed
    cluster.apiserver.start()
    assert cards(cluster.run_pod("pod", {GAUDI: 4})) == [0, 2, 4, 5]


@pytest.mark.kubelet(policy="none")
def test_small_pods_are_packed_so_that_a_large_one_gets_a_whole_numa_node(cluster, agent):
    agent.start(simulate="reference", wait_for=EVERYTHING)
    small = [cluster.create_pod(f"small-{number}", {GAUDI: 1}) for number in range(4)]
    assert sorted(index for pod in small for index in cards(pod.wait_running())) == [0, 2, 4, 5]
    assert cards(cluster.run_pod("large", {GAUDI: 4})) == [1, 3, 6, 7]


@pytest.mark.kubelet(policy="none")
def test_a_container_keeps_its_init_containers_card_and_gets_its_neighbour(cluster, agent):
    # With these gone, two cards that owe nothing to the init container's would be 1 and 3.
    cordon = [ADDRESS[index] for index in (0, 2, 6, 7)]
    agent.start({"cordon": cordon}, simulate="reference", wait_for={GAUDI: 4})
    init = container("init", {GAUDI: 1}, command="echo $HABANA_VISIBLE_DEVICES")

    pod = cluster.run_pod("pod", {GAUDI: 2}, init=[init])

    assert pod.logs("init") == "5\n"
    assert (cards(pod), pod.device_nodes()) == ([4, 5], nodes_of_cards(4, 5))


@pytest.mark.kubelet(policy="none")
def test_spread_loads_the_numa_nodes_evenly_and_says_when_the_kubelet_prevents_it(cluster, agent):
    agent.start({"placement": "spread"}, simulate="reference", wait_for=EVERYTHING)
    pod = cluster.run_pod("pod", containers=[container(name, {GAUDI: 1}) for name in "abcd"])
    assert [NUMA_NODE[index] for name in "abcd" for index in cards(pod, name)] == [0, 1, 0, 1]
    assert "Cannot spread" not in agent.log

    cluster.kubelet.configure(policy="restricted")
    agent.wait_for_log("Cannot spread devices: under topologyManagerPolicy restricted")


@pytest.mark.kubelet(cpu_manager="static", reservedSystemCPUs=EVEN_CPUS)
def test_plan_foretells_the_kubelet_under_restricted_with_the_static_cpu_manager(cluster, agent):
    agent.start({"cpu": {"reserved": EVEN_CPUS}}, simulate="reference", wait_for=EVERYTHING)
    in_use = []

    def admitted(name, request):
        flags = ("--policy=restricted", "--cpu-manager=static", f"--in-use={','.join(in_use)}", "-o", "json")
        planned = agent.command("plan", *(f"{k}={n}" for k, n in request.items()), *flags, check=False)
        pod = cluster.create_pod(name, request | {"memory": "64Mi"})
        status = pod.wait_for_phase("Running", "Failed")
        if status["phase"] == "Failed":
            assert status["reason"] == "TopologyAffinityError"
            assert (planned.returncode, "TopologyAffinityError" in planned.stderr) == (1, True)
            pod.delete()
            return False
        assert planned.returncode == 0, planned.stderr
        plan = json.loads(planned.stdout)
        assert plan["env"].items() <= pod.env().items()
        if "cpu" in request:
            assert [cpu % 2 for cpu in pod.cpus()] == plan["kubeletNumaNodes"]
        in_use.extend(re.findall(r'"id": "(.*)"', planned.stdout))
        return True

    assert not admitted("cards-wider-than-cpus", {GAUDI: 8, "cpu": 1})
    assert not admitted("cards-wider-than-nics", {GAUDI: 5, NIC: 1})
    assert admitted("follows-the-free-cpu", {GAUDI: 2, NIC: 2, "cpu": 1})
    assert admitted("lowest-node", {GAUDI: 1})
    assert not admitted("no-node-has-four", {GAUDI: 4})
    assert admitted("both-nodes", {GAUDI: 5, NIC: 5})
