"""Finding a misplaced pod and a broken card, as an operator would."""

import json
import urllib.request
from pathlib import Path

import pytest

from tests.e2e.harness import CHART, MANIFESTS, run, wait_until
from tests.e2e.harness.control_plane import AGENT_KUBECONFIG

GAUDI = "habana.ai/gaudi"
CARD = "0000:18:00.0"
SIMULATED = Path("/var/lib/kubelet/plugins/dra.numa/simulated")


def metrics():
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open("http://127.0.0.1:9479/metrics") as reply:
        return reply.read().decode()


def samples(name, *labels):
    lines = (line for line in metrics().splitlines() if line.startswith(f"numa_device_plugin_{name}{{"))
    return [float(line.split()[-1]) for line in lines if all(label in line for label in labels)]


def test_promtool_accepts_the_alert_rules():
    assert "SUCCESS" in run("promtool", "check", "rules", "--lint-fatal", CHART / "alerts.yaml").stdout


def test_new_user_finds_a_pod_and_a_broken_card_in_status_events_and_metrics(cluster, image, tmp_path):
    values = "--set=simulate=reference,labelNode=true"
    cluster.helm("install", "numa-device-plugin", CHART, "--namespace=kube-system", values)
    cluster.wait_for_allocatable(GAUDI, 8)
    (agent,) = cluster.pods("app.kubernetes.io/component=agent")
    cluster.apply(MANIFESTS / "examples/gaudi-pod.yaml")
    pod = cluster.pod("four-gaudi").wait_running()
    status_file = SIMULATED / "sys/class/accel/accel0/device/status"

    agent.exec("sh", "-c", f"echo Disabled > {status_file}")

    assert CARD in cluster.wait_for_event("DeviceUnhealthy", "Disabled", about=cluster.node_name)
    assert CARD in pod.wait_for_event("DeviceUnhealthy")
    status = " ".join(agent.exec("numa-device-plugin", "status").split())
    assert f"{CARD} {GAUDI} 0 unhealthy default/four-gaudi/" in status
    assert "its status is 'Disabled'" in status
    assert samples("device_healthy", CARD) == [0]
    assert samples("device_holder", 'pod="four-gaudi"') == [1] * 4
    assert samples("container_misaligned", 'pod="four-gaudi"') == [0]
    assert samples("rpc_duration_seconds_count", '"Allocate"') == [1]
    run("promtool", "check", "metrics", input=metrics())
    assert "four-gaudi" in agent.exec("numa-device-plugin", "topology", "-o", "svg")
    findings = json.loads(agent.exec("numa-device-plugin", "doctor", "-o", "json", check=False))["findings"]
    assert [each["check"] for each in findings if each["level"] in ("warning", "error")] == ["health"]
    assert cluster.node()["metadata"]["labels"]["dra.numa/gaudi.count"] == "8"
    archive = tmp_path / "host.tar.gz"
    exec_ = f"kubectl exec --namespace=kube-system {agent.name} --"
    run("sh", "-c", f"{exec_} numa-device-plugin capture -o - > {archive}")
    assert "Disabled" in run("tar", "xzOf", archive).stdout

    agent.exec("sh", "-c", f"echo Operational > {status_file}")

    assert CARD in cluster.wait_for_event("DeviceRecovered")
    assert samples("device_healthy", CARD) == [1]


@pytest.mark.every_version
@pytest.mark.kubelet(policy="none")
def test_under_policy_none_a_split_pod_gets_an_event_and_doctor_names_the_policy(cluster, agent):
    agent.start(simulate="reference", wait_for={GAUDI: 8})
    for name in ("first", "second"):
        cluster.create_pod(name, {GAUDI: 3})
    wait_until(lambda: [pod.phase for pod in cluster.pods()] == ["Running"] * 2, "both pods to run")

    split = cluster.run_pod("split", {GAUDI: 2})

    assert "span NUMA nodes 0, 1" in split.wait_for_event("DevicesMisaligned")
    aligned = {each["pod"]["name"]: each["aligned"] for each in agent.status()["containers"]}
    assert aligned == {"first": True, "second": True, "split": False}
    assert len(cluster.events("DevicesMisaligned")) == 1

    flags = ("--host-root=/", f"--kubeconfig={AGENT_KUBECONFIG}", "--output=json")
    result = agent.command("doctor", *flags, check=False)
    findings = {each["check"]: each for each in json.loads(result.stdout)["findings"]}
    assert result.returncode == 3, findings
    assert "The policy is none" in findings["topology-manager"]["message"]
    assert "restricted" in findings["topology-manager"]["fix"]
    assert findings["cpu-manager"]["level"] == findings["cdi"]["level"] == "ok"
    assert ("DRAConsumableCapacity gate is on" in findings["dra"]["message"]) == cluster.serves_dra
