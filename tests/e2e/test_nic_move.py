"""A claimed NIC goes into its pod and back, on the real runtime. A veth stands in for the card."""

import json
from pathlib import Path

import pytest
import yaml

from tests.e2e.harness import MANIFESTS, run, wait_until
from tests.e2e.test_cpus import create_claim, wait_for_both_faces

pytestmark = pytest.mark.dra

NAME, ADDRESS = "storage0", "0000:e5:00.0"  # As on the reference host.
POOL = {"resource": "example.com/rail", "family": "nic", "addresses": [ADDRESS], "moveIntoPod": True}
EXAMPLE = MANIFESTS / "examples/claims/nic-in-pod.yaml"


def ip(*arguments):
    return json.loads(run("ip", "-json", *arguments, check=False).stdout or "[]")


def on_host():
    """Return what must be the same afterwards, or None while the host has no such interface."""
    for link in ip("address", "show", NAME):
        addresses = {
            (a["local"], a["prefixlen"], a.get("broadcast"))
            for a in link["addr_info"]
            if a["scope"] == "global"
        }
        routes = ip("route", "show", "table", "all", "dev", NAME, "root", "10.0.0.0/8")
        return link["address"], link["mtu"], "UP" in link["flags"], addresses, routes
    return None


@pytest.fixture
def before(cluster, agent):
    commands = f"""
        link add {NAME} mtu 1400 up type veth peer name switch mtu 9000
        link set switch up
        address add 10.6.0.2/24 broadcast + dev {NAME}
        address add fd00:6::2/64 dev {NAME}
        route add 10.8.0.0/16 via 10.6.0.1 dev {NAME} metric 7
        route add default via 10.6.0.1 dev {NAME} table 1000
    """
    run("ip", "-batch", "-", input=commands.strip())
    wait_for_both_faces(agent.start({"pools": [POOL]}, simulate="reference"))
    return on_host()


def pod_with_nic(cluster, name, interface=(), **spec):
    devices = yaml.safe_load(EXAMPLE.read_text())["spec"]["spec"]["devices"]
    devices["config"][0]["opaque"]["parameters"]["interface"].update(interface)
    claim = create_claim(cluster, name, *devices["requests"], config=devices["config"])
    return cluster.create_pod(name, claims=[claim], **spec)


def assert_inside(pod):
    shown = pod.exec("ip", "address", "show", "net1")
    for expected in ("mtu 9000", ",UP", "inet 10.7.0.2/24", "inet6 fd00:7::2/64"):
        assert expected in shown
    assert "10.6.0.2" not in shown
    assert on_host() is None


def netns_of_the_only_pod():
    (path,) = Path("/run/netns").iterdir()
    return path.name


def test_a_nic_goes_in_as_the_claim_says_and_comes_back_as_it_was_also_after_a_crash(cluster, agent, before):
    first = pod_with_nic(cluster, "first").wait_running()
    assert_inside(first)
    wait_for_both_faces(agent.restart())
    assert_inside(first)
    namespaces = Path(f"/proc/{agent.process.pid}/task").glob("*/ns/net")
    assert {path.readlink() for path in namespaces} == {Path("/proc/self/ns/net").readlink()}
    first.delete()
    assert on_host() == before

    pod_with_nic(cluster, "second").wait_running()
    agent.kill()
    # The kernel destroys a veth with its namespace, so do what it does with a real NIC.
    run("ip", "-netns", netns_of_the_only_pod(), "link", "set", "net1", "netns", "1", "name", "dev9")
    cluster.delete("Pod", "second", grace=1)
    wait_until(lambda: not any(Path("/run/netns").iterdir()), "the pod's namespace to go")
    agent.restart()
    wait_until(lambda: on_host() == before, "the NIC to be as it was")


def test_a_sandbox_that_started_while_the_agent_was_away_gets_its_nic(cluster, agent, before):
    pod = pod_with_nic(cluster, "pod", restartPolicy="Always").wait_running()
    first, old_netns = pod.container_ids(), netns_of_the_only_pod()
    agent.kill()
    run("ip", "-netns", old_netns, "link", "set", "net1", "netns", "1")
    is_pod = 'labels."io.cri-containerd.kind"==sandbox'
    sandbox = cluster.containerd.ctr("containers", "list", "--quiet", is_pod).strip()
    cluster.containerd.ctr("tasks", "kill", "--signal=KILL", sandbox)
    wait_until(lambda: pod.container_ids() not in ({}, first), "a new sandbox")
    agent.restart()
    pod.wait_for_event("NICMovedLate")
    assert_inside(pod)
    cluster.delete("Pod", "pod", grace=1)
    wait_until(lambda: on_host() == before, "the NIC to be as it was")


def test_a_move_that_cannot_be_made_fails_the_sandbox_and_leaves_the_nic_as_it_was(cluster, before):
    for name, interface, spec, reason in (
        ("on-host", {}, {"hostNetwork": True}, "the pod uses the host's network"),
        ("bad-mtu", {"mtu": 600}, {}, "the kernel refused the address fd00:7::2/64"),
    ):
        pod = pod_with_nic(cluster, name, interface, **spec)
        pod.wait_for_event("FailedCreatePodSandBox", reason)
        pod.delete()
        assert on_host() == before
