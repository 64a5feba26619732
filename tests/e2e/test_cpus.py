"""Exclusive CPUs and merged variables, seen from inside containers on the real runtime.

Even CPUs are on NUMA node 0 and odd ones on node 1. Two CPUs are enough.
"""

import json
import os

import pytest

from device_plugin.simulate.hosts import REFERENCE_CARDS
from tests.e2e.harness import MANIFESTS, container, wait_until
from tests.rig import GAUDI

EVERY_CPU = set(range(os.cpu_count()))
CLAIMS = {"enabled": True, "reserved": "0"}
ONE_CPU = {"cpu": "1", "memory": "32Mi"}
NODE_0_CARDS = [f"0000:{bus:02x}:00.0" for bus, _, _, node in REFERENCE_CARDS if node == 0]
CPU = {
    "name": "cpu",
    "exactly": {"deviceClassName": "dra.cpu", "capacity": {"requests": {"dra.cpu/cpu": "1"}}},
}
CARD = {"name": "card", "exactly": {"deviceClassName": "gaudi.dra.numa"}}
RDMA = 'device.attributes["dra.net"].rdma == true'
SHOW_CPUS = "grep Cpus_allowed_list /proc/self/status"


def nic(expression=RDMA):
    return {
        "name": "nic",
        "exactly": {"deviceClassName": "dra.net", "selectors": [{"cel": {"expression": expression}}]},
    }


def create_claim(cluster, name, *requests, **fields):
    header = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name}}
    cluster.apply(header | {"spec": {"devices": {"requests": list(requests), **fields}}})
    return name


def cpu_devices(cluster):
    return [device for device in cluster.slice_devices() if device["attributes"]["type"]["string"] == "cpu"]


def wait_for_both_faces(agent):
    """A prepare or unprepare that comes too early costs the kubelet's whole back-off."""
    agent.wait_for_log("Connected to NRI")
    agent.wait_for_log("registered the DRA driver")


def start_for_claims(cluster, agent):
    cluster.apply(MANIFESTS / "compatibility-classes.yaml")
    agent.start({"cpu": CLAIMS}, simulate="reference", wait_for={GAUDI: 8})
    wait_for_both_faces(agent)
    wait_until(lambda: cpu_devices(cluster), "CPUs to be offered")


def resize(cluster, pod, cpu):
    main = {"name": "main", "resources": {"requests": {"cpu": cpu}, "limits": {"cpu": cpu}}}
    patch = json.dumps({"spec": {"containers": [main]}})
    cluster.kubectl("patch", "pod", pod.name, "--subresource=resize", f"--patch={patch}")
    wait_until(
        lambda: pod.status["containerStatuses"][0]["resources"]["limits"]["cpu"] == cpu, f"a limit of {cpu}"
    )


def the_odd_cpu(pod):
    (cpu,) = pod.cpus()
    assert cpu % 2 == 1
    return cpu


@pytest.mark.every_version
def test_a_guaranteed_pod_has_a_cpu_beside_its_card_alone(cluster, agent):
    config = {"cpu": CLAIMS | {"source": "guaranteed-pods"}, "cordon": NODE_0_CARDS}
    earlier = cluster.create_pod("earlier")
    agent.start(config, simulate="reference", wait_for={GAUDI: 4}).wait_for_log("Connected to NRI")
    earlier.wait_running()
    init = [container("init", ONE_CPU, command=SHOW_CPUS)]
    holder = cluster.run_pod("holder", ONE_CPU | {GAUDI: 1}, init=init)
    cpu = the_odd_cpu(holder)
    assert holder.logs("init").split()[1].isdecimal()
    assert earlier.cpus() == EVERY_CPU - {cpu}
    if cluster.serves_dra:  # As new as that, it resizes pods in place too.
        resize(cluster, holder, "500m")
        wait_until(lambda: holder.cpus() == earlier.cpus() == EVERY_CPU, "a fraction to be unpinned")
        resize(cluster, holder, "1")
        wait_until(lambda: holder.cpus() == {cpu} == EVERY_CPU - earlier.cpus(), "it to be pinned again")

    agent.kill()
    holder.delete()
    late = cluster.run_pod("late", ONE_CPU)
    assert late.cpus() == EVERY_CPU
    agent.restart()
    late.wait_for_event("CPUsPinnedLate")
    wait_until(lambda: len(late.cpus()) == 1, "the late pod to be pinned")
    assert earlier.cpus() == EVERY_CPU - late.cpus()

    # A runtime that has restarted reports no end for the sandboxes that it found.
    cluster.containerd.restart()
    wait_until(lambda: agent.log.count("Connected to NRI") >= 2, "the agent to connect again")
    late.delete()
    wait_until(lambda: earlier.cpus() == EVERY_CPU, "the CPU to come back")


@pytest.mark.dra
def test_a_claim_has_a_cpu_beside_its_nic_over_a_restart_whatever_others_set(cluster, agent):
    earlier = cluster.create_pod("earlier")
    start_for_claims(cluster, agent)
    on_node_1 = nic(f'{RDMA} && device.attributes["dra.net"].numaNode == 1')
    create_claim(cluster, "pair", on_node_1, CPU, constraints=[{"matchAttribute": "dra.net/numaNode"}])
    earlier.wait_running()
    holder = cluster.run_pod("holder", claims=["pair"], restartPolicy="Always")
    cpu = the_odd_cpu(holder)
    env = holder.env()
    assert env["PCIDEVICE_RDMA_NIC"] > "0000:80"
    assert earlier.cpus() == EVERY_CPU - {cpu}

    first = holder.container_ids()
    holder.exec("kill", "1", check=False)
    copied = [{"name": name, "value": value} for name, value in env.items() if name.startswith("DRA_")]
    assert copied
    copier = cluster.run_pod("copier", containers=[container(env=copied)])
    assert copier.cpus() == earlier.cpus() == EVERY_CPU - {cpu}
    wait_until(lambda: holder.container_ids() not in ({}, first), "the container to restart")
    assert holder.cpus() == {cpu}

    holder.delete()
    wait_until(lambda: earlier.cpus() == copier.cpus() == EVERY_CPU, "the CPU to come back")


@pytest.mark.dra
def test_a_broken_distinct_attribute_is_refused_and_several_grants_give_one_list(cluster, agent):
    start_for_claims(cluster, agent)
    cpu_on_node_1 = {"selectors": [{"cel": {"expression": 'device.attributes["dra.net"].numaNode == 1'}}]}
    requests = (
        nic('device.attributes["dra.net"].numaNode == 1'),
        CPU | {"exactly": CPU["exactly"] | cpu_on_node_1},
    )
    create_claim(cluster, "apart", *requests, constraints=[{"distinctAttribute": "dra.net/numaNode"}])
    apart = cluster.create_pod("apart", claims=["apart"])
    two = cluster.run_pod("two", claims=[create_claim(cluster, name, CARD) for name in ("a", "b")])
    mixed = cluster.run_pod("mixed", {GAUDI: 2}, claims=[create_claim(cluster, "c", CARD)])

    modules = {index: str(module) for _, index, module, _ in REFERENCE_CARDS}
    for pod, count in ((two, 2), (mixed, 3)):
        names = (path.removeprefix("/dev/accel/accel") for path in pod.device_nodes())
        cards, env = sorted(int(name) for name in names if name.isdecimal()), pod.env()
        assert len(cards) == count
        assert env["HABANA_VISIBLE_DEVICES"] == ",".join(map(str, cards))
        assert env["HABANA_VISIBLE_MODULES"] == ",".join(modules[card] for card in cards)
    apart.wait_for_event("FailedPrepareDynamicResources", "breaks its distinctAttribute on dra.net/numaNode")
    assert apart.phase == "Pending"


@pytest.mark.dra
@pytest.mark.parametrize(
    ("nri", "cpu_manager", "setting"),
    [
        pytest.param(False, "none", "disable = false", id="nri-off"),
        pytest.param(True, "static", "cpuManagerPolicy: none", id="static-cpu-manager"),
    ],
)
def test_cpus_that_cannot_be_pinned_are_refused_and_cards_are_served(
    cluster, agent, nri, cpu_manager, setting
):
    start_for_claims(cluster, agent)
    cluster.kubelet.kill()  # So that the claim is allocated before the change, and prepared after it.
    refused = cluster.create_pod("refused", claims=[create_claim(cluster, "early", CPU)])
    wait_until(lambda: refused.get()["spec"].get("nodeName"), "the pod to be bound")
    if not nri:
        cluster.containerd.restart(nri=False)
    cluster.kubelet.configure(cpu_manager=cpu_manager)

    agent.wait_for_log(setting)
    cluster.wait_for_allocatable(GAUDI, 8)
    cards = cluster.create_pod("cards", {GAUDI: 1})
    refused.wait_for_event("FailedPrepareDynamicResources", setting)
    assert cards.wait_running().env()["HABANA_VISIBLE_DEVICES"].isdecimal()
    wait_until(lambda: cluster.slice_devices() and not cpu_devices(cluster), "cards alone to be offered")
    assert refused.phase == "Pending"
