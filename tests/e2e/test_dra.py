"""Claims, on the real scheduler and kubelet. The agent has only the rights of the shipped role."""

import json
import re
import shutil
from pathlib import Path

import pytest

from device_plugin.simulate.sysfs import Sysfs
from tests.dra.claims import NUMA_NODE, at, claim, request
from tests.e2e.harness import MANIFESTS, container, control_plane, pod_manifest, stays, wait_until
from tests.e2e.harness.api import objects_in
from tests.e2e.harness.control_plane import AGENT_KUBECONFIG
from tests.e2e.harness.runtime import CDI_DIR

GAUDI = "habana.ai/gaudi"
EXAMPLES = MANIFESTS / "examples/claims"
BUS_OF_CARD = ("18", "9a", "3c", "bb", "5d", "4b", "ca", "db")  # Of the reference host, by accel number.
REFUSED = "FailedPrepareDynamicResources"


def address(card):
    return f"0000:{BUS_OF_CARD[card]}:00.0"


def nodes_of(*cards):
    names = ("accel/accel{0}", "accel/accel_controlD{0}", "infiniband/uverbs{1}")
    return {"/dev/" + name.format(card, (card + 3) % 8) for card in cards for name in names}


def cards_in(pod, name=None):
    found = (re.fullmatch(r"/dev/accel/accel(\d+)", node) for node in pod.device_nodes(name))
    return {int(match[1]) for match in found if match}


def published(cluster, kind="gaudi"):
    return [each["name"] for each in cluster.slice_devices() if each["attributes"]["type"]["string"] == kind]


def wait_for_published(cluster, count, kind="gaudi"):
    wait_until(lambda: len(published(cluster, kind)) == count, f"{count} of {kind} in the slices")


def start(agent, cluster, config=None, **details):
    agent.start(config, simulate="reference", wait_for={GAUDI: 8}, **details)
    agent.wait_for_log("registered the DRA driver")
    wait_for_published(cluster, 8)


def example(cluster, name, replace=("", "")):
    objects = objects_in((EXAMPLES / f"{name}.yaml").read_text().replace(*replace))
    objects[-1]["spec"]["terminationGracePeriodSeconds"] = 0
    cluster.apply(objects)
    return cluster.pod(name)


def nudge(cluster, pod):
    """A changed pod is synced at once, which saves waiting for the kubelet's next retry."""
    count = len(pod.get()["metadata"].get("annotations", {}))
    cluster.patch("Pod", pod.name, {"metadata": {"annotations": {f"nudge-{count}": ""}}})


def complaints(agent):
    return [line for line in agent.log.splitlines() if re.search(r"\b(ERROR|CRITICAL|Traceback)\b", line)]


def service_account_kubeconfig(cluster, folder):
    """Return credentials of the shipped account, with the token that its pod on this node would have."""
    shipped = [
        each for each in objects_in(MANIFESTS / "numa-device-plugin.yaml") if each["kind"] != "DaemonSet"
    ]
    cluster.apply(shipped, *([MANIFESTS / "admission-policy.yaml"] if cluster.serves_dra else []))
    holder = pod_manifest("holder", nodeName=cluster.node_name, serviceAccountName="numa-device-plugin")
    holder["metadata"]["namespace"] = "kube-system"
    cluster.apply(holder)
    binding = ("--namespace=kube-system", "--bound-object-kind=Pod", "--bound-object-name=holder")
    kubeconfig = json.loads(AGENT_KUBECONFIG.read_text())
    kubeconfig["users"][0]["user"]["token"] = cluster.kubectl(
        "create", "token", "numa-device-plugin", *binding
    ).strip()
    file = folder / "kubeconfig"
    file.write_text(json.dumps(kubeconfig))
    return file


@pytest.mark.every_version
def test_shipped_account_serves_whatever_the_cluster_has_without_complaint(agent, cluster, tmp_path):
    agent.start(
        simulate="reference", kubeconfig=service_account_kubeconfig(cluster, tmp_path), wait_for={GAUDI: 8}
    )

    assert cluster.run_pod("limit", {GAUDI: 4}).env()["HABANA_VISIBLE_DEVICES"] == "0,2,4,5"
    if cluster.serves_dra:
        four = example(cluster, "four-on-one-node").wait_running()
        assert four.env()["HABANA_VISIBLE_DEVICES"] == "1,3,6,7"
        assert four.env()["HABANA_VISIBLE_MODULES"] == "2,3,0,1"
        assert four.device_nodes() == nodes_of(1, 3, 6, 7)
    else:
        assert list((cluster.kubelet.root_dir / "plugins_registry").iterdir()) == []
    assert [line for line in agent.log.splitlines() if " INFO " not in line] == []


@pytest.mark.dra
def test_claims_get_exactly_their_devices_and_an_idle_agent_writes_nothing(agent, cluster):
    start(agent, cluster)
    alternatives = [
        {"name": "gpu", "deviceClassName": "gpu.dra.numa"},
        {"name": "gaudi", **request("", where=at(address(2)))["exactly"]},
    ]
    cluster.apply(
        claim(
            "two", request("first", where=at(address(0))), {"name": "second", "firstAvailable": alternatives}
        ),
        claim("other", request("card", where=at(address(4)))),
    )
    narrow = container("narrow", resources={"claims": [{"name": "two", "request": "second"}]})
    containers = [container("whole", claims=["two"]), narrow, container("both", claims=["two", "other"])]
    pod = cluster.create_pod("several", claims=["two", "other"], containers=containers)
    paired = example(cluster, "card-with-its-nic")

    pod.wait_running()
    assert (pod.device_nodes("whole"), pod.env("whole")["HABANA_VISIBLE_DEVICES"]) == (nodes_of(0, 2), "0,2")
    assert (pod.device_nodes("narrow"), pod.env("narrow")["HABANA_VISIBLE_DEVICES"]) == (nodes_of(2), "2")
    assert pod.device_nodes("both") == nodes_of(0, 2, 4)
    variables = paired.wait_running().env()
    assert (variables["HABANA_VISIBLE_DEVICES"], variables["PCIDEVICE_RDMA_NIC"]) == ("7", "0000:dc:00.0")
    assert paired.device_nodes() == nodes_of(7) | {
        f"/dev/infiniband/{n}" for n in ("uverbs15", "umad15", "rdma_cm")
    }

    sharer = cluster.create_pod("sharer", claims=["other"])
    cluster.patch(
        "Namespace", "default", {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}
    )
    try:
        cluster.apply(claim("admin", request("all", allocationMode="All", adminAccess=True)))
        admin = cluster.run_pod("admin", claims=["admin"])
    finally:
        cluster.patch(
            "Namespace", "default", {"metadata": {"labels": {"resource.kubernetes.io/admin-access": None}}}
        )
    assert cards_in(sharer.wait_running()) == {4}
    assert cards_in(admin) == set(range(8))
    cluster.wait_for_allocatable(GAUDI, 4)

    requests = agent.api_requests()
    assert stays(lambda: agent.api_requests() == requests, seconds=3)
    assert [url for _, url, _ in agent.api_writes() if "resourceslices" in url] == [
        "/apis/resource.k8s.io/v1/resourceslices"
    ]
    assert complaints(agent) == []


@pytest.mark.dra
def test_cards_held_by_claims_stay_listed_so_restricted_refuses_a_set_across_nodes(agent, cluster):
    start(agent, cluster)
    cluster.apply(claim("one-each", request("a", where=at(address(0))), request("b", where=at(address(1)))))
    cluster.run_pod("holder", claims=["one-each"])
    cluster.wait_for_allocatable(GAUDI, 6)
    assert cluster.create_pod("four", {GAUDI: 4}).wait_failed()["reason"] == "TopologyAffinityError"

    # Both cards are on node 0. The scheduler of 1.34 allocates them all the same; later ones do not.
    apart = [{"distinctAttribute": NUMA_NODE}]
    cluster.apply(
        claim(
            "apart", request("a", where=at(address(2))), request("b", where=at(address(4))), constraints=apart
        )
    )
    pod = cluster.create_pod("apart", claims=["apart"])
    if cluster.version.startswith("1.34"):
        assert "has 0 and" in pod.wait_for_event(REFUSED, f"breaks its distinctAttribute on {NUMA_NODE}")
    else:
        pod.wait_for_event("FailedScheduling")

    (agent.host_root / f"sys/bus/pci/devices/{address(3)}/status").write_text("needs reset\n")
    agent.write_config({"cordon": [address(5)]})
    wait_for_published(cluster, 6)
    assert {"pci-0000-bb-00-0", "pci-0000-4b-00-0"}.isdisjoint(published(cluster))


@pytest.mark.dra
def test_claim_outlives_damaged_state_a_kubelet_restart_and_a_reboot(agent, cluster):
    start(agent, cluster)
    cluster.apply(claim("card", request("card", where=at(address(3)))))
    pod = cluster.run_pod("user", claims=["card"], restartPolicy="Always")
    running = pod.container_ids()

    agent.kill()
    state = agent.state_dir / "state.json"
    state.write_bytes(state.read_bytes()[:50])
    # With no API server, only the CDI spec can tell it of the claim.
    agent.start(simulate="reference", kubeconfig=None, wait_for={GAUDI: 7})
    assert "is damaged" in agent.log_since_start
    assert address(3) not in cluster.kubelet.healthy_devices(GAUDI)
    agent.start(simulate="reference", wait_for={GAUDI: 7})

    (before,) = cluster.list("resourceslices")
    cluster.kubelet.restart()
    wait_until(
        lambda: [
            each
            for each in cluster.list("resourceslices")
            if each["metadata"]["uid"] != before["metadata"]["uid"]
        ],
        "a new slice in place of the one that the kubelet wiped",
    )
    assert cluster.slice_devices() == before["spec"]["devices"]
    assert pod.container_ids() == running

    agent.kill()
    cluster.kubelet.kill()
    cluster.containerd.remove_pods()
    shutil.rmtree(CDI_DIR)
    agent.restart()
    cluster.kubelet.start()
    wait_until(lambda: pod.container_ids() not in ({}, running), "the pod to run again")
    assert pod.device_nodes() == nodes_of(3)
    assert "Prepared claim default/card" in agent.log_since_start


@pytest.mark.dra
@pytest.mark.kubelet(syncFrequency="1s")
def test_claim_waits_for_the_card_of_a_pod_that_was_deleted_by_force(agent, cluster):
    start(agent, cluster)
    cluster.apply(*(claim(name, request("card", where=at(address(0)))) for name in ("first", "second")))
    # It ignores SIGTERM, so it holds the card for the whole grace period.
    slow = cluster.run_pod(
        "slow", claims=["first"], command="trap '' TERM; sleep 1d", terminationGracePeriodSeconds=6
    )
    waiting = cluster.create_pod("waiting", claims=["second"])
    cluster.delete("Pod", slow.name, grace=6)
    slow.delete(force=True)
    cluster.delete("ResourceClaim", "first")

    assert "held by claim default/first" in waiting.wait_for_event(REFUSED)
    agent.wait_for_log("Released claim default/first")
    nudge(cluster, waiting)
    assert waiting.wait_running().device_nodes() == nodes_of(0)


@pytest.mark.dra
@pytest.mark.kubelet(policy="none", syncFrequency="1s")
def test_no_card_is_in_two_containers_while_both_apis_race_and_daemons_are_killed(agent, cluster):
    start(agent, cluster)
    cluster.apply(claim("steady", request("card")))
    steady = [
        cluster.create_pod("steady-limit", {GAUDI: 1}),
        cluster.create_pod("steady-claim", claims=["steady"]),
    ]
    undisturbed = [pod.wait_running().container_ids() for pod in steady]
    wait_for_published(cluster, 7)

    # The worst case, made certain: the scheduler allocates a card from a slice that is out of date.
    (stale,) = cluster.list("resourceslices")
    winner = cluster.run_pod("winner", {GAUDI: 1})
    (card,) = cards_in(winner)
    agent.kill()
    cluster.patch("ResourceSlice", stale["metadata"]["name"], {"spec": {"devices": stale["spec"]["devices"]}})
    cluster.apply(claim("loser", request("card", where=at(address(card)))))
    loser = cluster.create_pod("loser", claims=["loser"])
    wait_until(lambda: loser.get()["spec"].get("nodeName"), "the loser to be scheduled")
    agent.restart(wait_for={GAUDI: 7})

    racers = []
    for number, kill in enumerate((agent.restart, cluster.kubelet.restart, agent.restart)):
        cluster.apply(claim(f"claim-{number}", request("cards", count=1 + number % 2)))
        racers.append(cluster.create_pod(f"claim-{number}", claims=[f"claim-{number}"]))
        racers.append(cluster.create_pod(f"limit-{number}", {GAUDI: 1}))
        kill()
        agent.wait_for_log("registered the DRA driver")

    def is_decided(pod):
        refusals = [each["message"] for each in cluster.events(REFUSED, pod.name)]
        unscheduled = not pod.get()["spec"].get("nodeName") and cluster.events("FailedScheduling", pod.name)
        if pod.phase in ("Running", "Failed") or unscheduled or any("held by" in text for text in refusals):
            return True
        nudge(cluster, pod)
        return False

    for pod in (*racers, loser):
        wait_until(lambda pod=pod: is_decided(pod), f"{pod} to win or lose")
    wait_until(lambda: any(pod.phase == "Running" for pod in racers), "one of the racers to run")
    everyone = [*steady, winner, loser, *racers]
    held = [card for pod in everyone if pod.phase == "Running" for card in cards_in(pod)]
    assert len(held) == len(set(held)) > 3
    assert "container main of pod default/winner" in loser.wait_for_event(REFUSED, "held by")
    assert [pod.container_ids() for pod in steady] == undisturbed

    for pod in everyone:
        cluster.delete("Pod", pod.name, grace=1)
    wait_until(lambda: not cluster.pods(), "the pods to go")
    cluster.wait_for_allocatable(GAUDI, 8)
    wait_for_published(cluster, 8)
    assert list(Path(CDI_DIR).glob("*claim*")) == []
    assert complaints(agent) == []


@pytest.mark.dra
def test_existing_cpu_and_nic_claim_runs_on_the_cpus_beside_its_nic(agent, cluster):
    cluster.apply(MANIFESTS / "compatibility-classes.yaml")
    start(agent, cluster, {"cpu": {"enabled": True, "reserved": "0"}})
    wait_until(lambda: published(cluster, "cpu"), "CPUs in the slices")

    # The made-up host has this machine's CPUs, the odd ones on node 1, and there may be only two.
    objects = objects_in((EXAMPLES / "cpus-beside-nic.yaml").read_text().replace('"5"', '"1"'))
    objects[-1]["spec"]["containers"][0]["resources"]["requests"]["cpu"] = "10m"
    cluster.apply(objects)
    pod = cluster.pod("cpus-beside-nic").wait_running()

    (cpu,) = pod.cpus()
    nic = Sysfs(agent.host_root).folder(pod.env()["PCIDEVICE_RDMA_NIC"])
    assert cpu != 0
    assert cpu % 2 == int((nic / "numa_node").read_text())


@pytest.fixture
def no_consumable_capacity(cluster, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(control_plane, "feature_gates", lambda _: "--feature-gates=DRAConsumableCapacity=false")
        cluster.apiserver.restart()
    yield
    cluster.apiserver.restart()


@pytest.mark.dra
def test_cluster_without_consumable_capacity_gets_single_cpus(agent, cluster, no_consumable_capacity):
    start(agent, cluster, {"cpu": {"enabled": True, "reserved": "0"}})
    agent.wait_for_log("CPUs are offered one by one")
    cluster.apply(claim("cpu", request("cpu", "cpu", where='device.attributes["dra.cpu"].cpuID == 1')))

    assert cluster.run_pod("pinned", claims=["cpu"]).cpus() == {1}
    assert [name for name in published(cluster, "cpu") if not name.startswith("cpu-")] == []
