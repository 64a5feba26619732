"""Damaged files, a bad disk, a reboot, and a kubelet that loses count, each with pods running."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from device_plugin.host.kubelet import pods_with_cgroups
from device_plugin.simulate.hosts import write_host
from device_plugin.simulate.sysfs import Sysfs
from tests.dra.claims import claim, request
from tests.e2e.harness import container, run, wait_until
from tests.e2e.harness.kubelet import CHECKPOINT
from tests.e2e.harness.monitor import Monitor
from tests.e2e.harness.runtime import CDI_DIR
from tests.e2e.harness.witness import Witness

GAUDI, NIC = "habana.ai/gaudi", "rdma/nic"
IGNORES_SIGTERM = "exec sleep 1d"


@pytest.fixture
def witness(cluster):
    with Witness() as witness:
        yield witness
    assert not witness.clashes


def cards(witness, *pods):
    running = witness.look()
    return {node for pod in pods for node in running[pod].devices if re.fullmatch(r"accel\d", node)}


def create_claim_pod(cluster, name, count, **spec):
    cluster.apply(claim(name, request("cards", count=count)))
    return cluster.create_pod(name, claims=[name], **spec)


def start(agent, **host):
    agent.start(**(host or {"simulate": "reference"}), wait_for={GAUDI: 8, NIC: 8})
    agent.wait_for_log("registered the DRA driver")


@pytest.mark.dra
@pytest.mark.kubelet(policy="none")
def test_cut_off_state_file_frees_nothing_that_is_in_use(agent, cluster, witness):
    start(agent)
    for pod in (create_claim_pod(cluster, "claim", 2), cluster.create_pod("limit", {GAUDI: 1})):
        pod.wait_running()
    before = witness.look()

    agent.kill()
    state = agent.state_dir / "state.json"
    os.truncate(state, state.stat().st_size // 2)
    agent.start(simulate="reference", kubeconfig=None, wait_for={GAUDI: 6})

    assert f"The state file {state} is damaged" in agent.log_since_start
    cluster.run_pod("rest", {GAUDI: 5})
    assert len(cards(witness, "claim", "limit", "rest")) == 8
    assert before.items() <= witness.look().items()


@pytest.mark.dra
@pytest.mark.kubelet(policy="none")
@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:60], lambda text: re.sub(r'"Checksum":\d+', '"Checksum":1', text)],
    ids=["cut-off", "wrong-checksum"],
)
def test_card_of_a_running_pod_is_withheld_once_the_kubelet_has_lost_it(agent, cluster, witness, damage):
    start(agent)
    cluster.run_pod("old", {GAUDI: 1})
    before = witness.look()

    cluster.kubelet.kill()
    CHECKPOINT.write_text(damage(CHECKPOINT.read_text()))
    cluster.kubelet.start()

    assert "Continue after failing to read checkpoint file" in cluster.kubelet.log_since_start
    cluster.wait_for_allocatable(GAUDI, 7)
    # The scheduler still counts the old pod against the seven, so the last card goes by claim.
    cluster.run_pod("limit", {GAUDI: 6})
    wait_until(lambda: len(cluster.slice_devices()) == 1 + 8, "one card and the NICs in the slices")
    create_claim_pod(cluster, "claim", 1).wait_running()
    assert len(cards(witness, "old", "limit", "claim")) == 8
    assert before.items() <= witness.look().items()


@pytest.mark.dra
@pytest.mark.kubelet(policy="none")
def test_bad_state_disk_refuses_claims_and_serves_limits(agent, cluster, witness, tmp_path):
    agent.state_dir.mkdir(parents=True)
    run("mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", agent.state_dir)
    start(agent, host_root=write_host("reference", tmp_path).root)
    cluster.mknod(*(f"/{node.relative_to(tmp_path)}" for node in tmp_path.glob("dev/*/*")))
    create_claim_pod(cluster, "before", 1).wait_running()

    run("cp", "/dev/zero", agent.state_dir / "filler", check=False)
    waiting = create_claim_pod(cluster, "waiting", 1)
    message = waiting.wait_for_event("FailedPrepareDynamicResources", "No space left on device")
    assert f"cannot write {agent.state_dir}/state.json" in message
    cluster.wait_for_allocatable(GAUDI, 6)  # Or both APIs might pick the waiting claim's card.
    cluster.run_pod("full", {GAUDI: 3})

    agent.kill()
    (agent.state_dir / "filler").unlink()
    run("mount", "-o", "remount,ro", agent.state_dir)
    agent.restart(wait_for={GAUDI: 6})
    agent.wait_for_log("state.json: Read-only file system")
    cluster.run_pod("read-only", {GAUDI: 3})

    run("mount", "-o", "remount,rw", agent.state_dir)
    agent.wait_for_log("registered the DRA driver")
    cluster.patch("Pod", waiting.name, {"metadata": {"annotations": {"retry": "now"}}})
    waiting.wait_running()
    assert len(cards(witness, "before", "full", "read-only", "waiting")) == 8
    assert "Traceback" not in agent.log


@pytest.mark.dra
@pytest.mark.kubelet(policy="none")
def test_kubelet_that_starts_before_the_agent_fails_only_the_pods_it_must_check(agent, cluster, witness):
    start(agent)
    claimed = create_claim_pod(cluster, "claim", 1, restartPolicy="Always")
    plain = cluster.create_pod("plain", {GAUDI: 1}, restartPolicy="Always")
    with_init = cluster.create_pod("init", {GAUDI: 1}, init=[container("first", {GAUDI: 1}, command="true")])
    for pod in (claimed, plain, with_init):
        pod.wait_running()
    before, card = witness.look(), cards(witness, "claim")

    agent.kill()
    cluster.kubelet.restart()
    with_init.wait_for_event("UnexpectedAdmissionError", "no healthy devices present")
    assert (plain.phase, witness.look()["plain"]) == ("Running", before["plain"])

    # A reboot: now no container runs.
    cluster.kubelet.kill()
    cluster.containerd.remove_pods()
    shutil.rmtree(CDI_DIR)
    Sysfs(agent.host_root).write("proc/sys/kernel/random", boot_id="another")
    cluster.kubelet.start()
    plain.wait_for_event("UnexpectedAdmissionError", "no healthy devices present")
    agent.restart(wait_for={GAUDI: 7})
    agent.wait_for_log("registered the DRA driver")
    cluster.patch("Pod", claimed.name, {"metadata": {"annotations": {"retry": "now"}}})

    cluster.run_pod("rest", {GAUDI: 7})
    wait_until(lambda: "claim" in witness.look(), "the claim's pod to run again")
    assert cards(witness, "claim") == card


@pytest.mark.every_version
@pytest.mark.kubelet(policy="none")
def test_container_waits_for_the_cards_of_a_pod_that_was_deleted_by_force(agent, cluster, witness):
    agent.start(simulate="reference", wait_for={GAUDI: 8})
    old = cluster.run_pod("old", {GAUDI: 8}, command=IGNORES_SIGTERM, terminationGracePeriodSeconds=3)
    new = cluster.create_pod("new", {GAUDI: 8})
    old.delete(force=True)

    new.wait_running()
    assert "old" not in witness.look()
    assert len(cards(witness, "new")) == 8


def test_card_that_a_list_call_frees_is_passed_over_or_refused(agent, cluster, witness):
    agent.start(simulate="reference", wait_for={GAUDI: 8})
    ending = cluster.run_pod("ending", {GAUDI: 1}, command=IGNORES_SIGTERM)
    card = cards(witness, "ending")

    # The kubelet sets the other three cards of the NUMA node aside, and waits in Allocate. Meanwhile a pod
    # ends, so that List works out the cards in use afresh, from records that lack those three.
    cluster.delete("Pod", ending.name, grace=600)
    cluster.kubelet.wait_for_log('"Killing container with a grace period" pod="default/ending"')
    agent.process.send_signal(signal.SIGSTOP)
    first = cluster.create_pod("first", {GAUDI: 3})
    cluster.kubelet.wait_for_log('"SyncLoop ADD" source="api" pods=["default/first"]')
    with Monitor(cluster.kubelet) as monitor:
        os.kill(witness.look()["ending"].pid, signal.SIGKILL)
        wait_until(lambda: ending.get() is None or ending.phase == "Failed", "the pod to end")
        calls = monitor.calls
        wait_until(lambda: monitor.calls > calls + 10, "more List calls")
    agent.process.send_signal(signal.SIGCONT)
    first.wait_running()

    cluster.run_pod("second", {GAUDI: 1})
    assert cards(witness, "second") == card
    assert "which a running pod holds" in agent.log
    message = cluster.create_pod("third", {GAUDI: 1}).wait_failed()["message"]
    assert "held by container main of pod default/first" in message
    assert "picked it twice" in message


def test_only_a_pod_that_runs_has_a_cgroup(cluster):
    running = cluster.run_pod("running")
    cluster.create_pod("finished", command="true").wait_succeeded()
    only = {running.get()["metadata"]["uid"]}
    wait_until(lambda: pods_with_cgroups(Path("/")) == only, "the finished pod's cgroup to go")
