"""The chart, the plain manifests, the examples and the image, used as an operator would."""

import json
import re
from pathlib import Path

import pytest

from tests.e2e.harness import CHART, MANIFESTS, render, run, stays, wait_until
from tests.e2e.harness.api import objects_in
from tests.e2e.harness.processes import CommandError

GAUDI = "habana.ai/gaudi"
AGENTS = "app.kubernetes.io/component=agent"
RELEASE = ("numa-device-plugin", "--namespace=kube-system")
EXAMPLES = MANIFESTS / "examples"
SIMULATED = Path("/var/lib/kubelet/plugins/dra.numa/simulated")
BUS_OF_CARD = ("18", "9a", "3c", "bb", "5d", "4b", "ca", "db")  # Of the reference host, by accel number.


def rendered(kind, *flags):
    objects = objects_in(render.template(*flags))
    return {each["metadata"]["name"]: each for each in objects if each["kind"] == kind}


def install(cluster, **values):
    cluster.helm("upgrade", "--install", *RELEASE, CHART, "--values=-", input=json.dumps(values))


def agent_pod(cluster, labels=AGENTS):
    return wait_until(lambda: cluster.pods(labels), f"a pod with {labels}")[0].wait_running()


def wait_until_ready(pod):
    wait_until(lambda: pod.status["containerStatuses"][0]["ready"], f"{pod} to pass its probe")


def complaints(pod):
    return [line for line in pod.logs().splitlines() if re.search(r"\b(ERROR|CRITICAL|Traceback)\b", line)]


def nodes_of_cards(numbers):
    nodes = set()
    for number in numbers:
        card = SIMULATED / f"sys/bus/pci/devices/0000:{BUS_OF_CARD[number]}:00.0"
        (verbs,) = card.glob("infiniband_verbs/uverbs*")
        nodes |= {f"/dev/accel/accel{number}", f"/dev/accel/accel_controlD{number}"}
        nodes.add(f"/dev/infiniband/{verbs.name}")
    return nodes


def test_plain_manifests_are_fresh():
    for path, text in render.plain_manifests().items():
        assert path.read_text() == text, "run python -m tests.e2e.harness.render"


def test_chart_passes_lint_with_every_option_on():
    options = "labelNode=true,deviceClasses.compatibility=true,imex.enabled=true,monitoring.podMonitor=true"
    flags = ("--strict", "--kube-version=1.34.0", f"--set={options},nodeConfigs.big.placement=spread")
    assert "0 chart(s) failed" in run("helm", "lint", CHART, *flags).stdout


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("kubeletdir=/data/kubelet", "kubeletdir"),
        ("kubeletDir=data/kubelet", "kubeletDir"),
        ("kubeletDir=/", "kubeletDir"),
        ("image.name=agent", "name"),
        ("logFormat=yaml", "logFormat"),
        ("httpPort=70000", "httpPort"),
        ("config=pack", "config"),
        ("nodeConfigs.Big_Nodes.placement=pack", "Big_Nodes"),
        ("imex.enabled=true", "needs DRA"),
    ],
)
def test_chart_refuses_a_wrong_value_and_names_it(setting, named):
    with pytest.raises(CommandError) as refusal:
        render.template(f"--set={setting}")
    assert named in str(refusal.value).split("\n", 1)[1]


@pytest.mark.parametrize(
    ("setting", "kubelet", "plugins"),
    [
        ("kubeletDir=/data/kubelet/", "/data/kubelet", "/var/lib/kubelet/device-plugins"),
        ("devicePluginDir=/data/plugins", "/var/lib/kubelet", "/data/plugins"),
    ],
)
def test_kubelet_and_device_plugin_folders_are_set_separately(setting, kubelet, plugins):
    pod = rendered("DaemonSet", f"--set={setting}")["numa-device-plugin"]["spec"]["template"]["spec"]
    variables = {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
    assert variables["NUMA_DEVICE_PLUGIN_KUBELET_DIR"] == kubelet
    assert variables["NUMA_DEVICE_PLUGIN_DEVICE_PLUGIN_DIR"] == plugins
    sources = {each["name"]: each.get("hostPath", {}).get("path") for each in pod["volumes"]}
    mounts = {each["mountPath"]: sources[each["name"]] for each in pod["containers"][0]["volumeMounts"]}
    assert (mounts[kubelet], mounts[plugins]) == (kubelet, plugins)


def test_imex_joins_every_config_and_keeps_the_rest():
    values = "--set=imex.enabled=true,config.nvidia.driverRoot=/opt,nodeConfigs.big.cpu.enabled=false"
    maps = rendered("ConfigMap", *render.DRA, values)
    assert {name: objects_in(each["data"]["config.yaml"]) for name, each in maps.items()} == {
        "numa-device-plugin": [{"nvidia": {"driverRoot": "/opt", "imex": True}}],
        "numa-device-plugin-big": [{"cpu": {"enabled": False}, "nvidia": {"imex": True}}],
    }


@pytest.mark.dra
def test_api_server_accepts_every_plain_manifest(cluster):
    for name, _, _ in render.FILES:
        cluster.kubectl("apply", "--warnings-as-errors", "--filename", MANIFESTS / name)
    assert len(cluster.list("deviceclasses")) == 9


@pytest.mark.dra
def test_each_device_class_selects_only_its_own_devices(cluster):
    def device(name, kind, **more):
        values = {key: {"bool" if key == "partition" else "string": each} for key, each in more.items()}
        return {"name": name, "attributes": {"type": {"string": kind}, **values}}

    devices = [
        *(device(kind, kind) for kind in ("gaudi", "nic", "cpu", "imex-channel")),
        device("amd", "gpu", family="amd", partition=False),
        device("mig", "gpu", family="nvidia", partition=True),
        device("nvidia", "gpu", family="nvidia", partition=False),
    ]
    expected = {f"{kind}.dra.numa": {kind} for kind in ("gaudi", "nic", "cpu", "imex-channel")} | {
        "gpu.dra.numa": {"amd", "mig", "nvidia"},
        "gpu.nvidia.com": {"nvidia"},
        "imex.nvidia.com": {"imex-channel"},
        "dra.cpu": {"cpu"},
        "dra.net": {"nic"},
    }
    cluster.apply(MANIFESTS / "device-classes.yaml", MANIFESTS / "compatibility-classes.yaml")
    for name in expected:  # A node each, because the classes overlap.
        header = {"apiVersion": "resource.k8s.io/v1", "metadata": {"name": name}}
        pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
        offer = {"driver": "dra.numa", "nodeName": name, "pool": pool, "devices": devices}
        request = {"name": "all", "exactly": {"deviceClassName": name, "allocationMode": "All"}}
        cluster.add_node(name)
        cluster.apply(
            header | {"kind": "ResourceSlice", "spec": offer},
            header | {"kind": "ResourceClaim", "spec": {"devices": {"requests": [request]}}},
        )
        sources = [{"name": "all", "resourceClaimName": name}]
        cluster.create_pod(name, resourceClaims=sources, nodeSelector={"kubernetes.io/hostname": name})

    def allocated(name):
        claim = wait_until(lambda: cluster.get("ResourceClaim", name)["status"].get("allocation"), name)
        return {each["device"] for each in claim["devices"]["results"]}

    assert {name: allocated(name) for name in expected} == expected


def test_labelled_node_gets_its_own_config_and_no_second_agent(cluster):
    for name, labels in {"big": {"dra.numa/config": "big"}, "typo": {"dra.numa/config": "bgi"}}.items():
        cluster.add_node(name, {"pool": "gpu", "kubernetes.io/os": "linux", **labels})
    cluster.add_node("plain", {"pool": "gpu", "kubernetes.io/os": "linux"})
    install(cluster, nodeSelector={"pool": "gpu"}, nodeConfigs={"big": {"placement": "spread"}})

    def configs():
        specs = [pod["spec"] for pod in cluster.list("pods", labels=AGENTS)]
        return sorted((spec.get("nodeName", ""), spec["volumes"][0]["configMap"]["name"]) for spec in specs)

    expected = [("big", "numa-device-plugin-big"), ("plain", RELEASE[0]), ("typo", RELEASE[0])]
    wait_until(lambda: configs() == expected, "one agent on each node")
    assert stays(lambda: configs() == expected, seconds=0.5)


@pytest.mark.dra
def test_agent_may_write_only_what_belongs_to_its_node(cluster):
    cluster.add_node("other")
    no_agents = "--set=labelNode=true,nodeSelector.pool=none"
    cluster.helm("install", "numa-device-plugin", CHART, no_agents)
    cluster.run_pod("stand-in", nodeName=cluster.node_name, serviceAccountName="numa-device-plugin")
    bound = ("--bound-object-kind=Pod", "--bound-object-name=stand-in")
    token = cluster.kubectl("create", "token", "numa-device-plugin", *bound).strip()

    def refusal(*command, **options):
        return run("kubectl", f"--token={token}", *command, check=False, **options).stderr

    def publish(node, driver="dra.numa"):
        pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": driver, "nodeName": node, "pool": pool}
        header = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice"}
        body = json.dumps(header | {"metadata": {"generateName": "slice-"}, "spec": spec})
        return refusal("create", "--validate=false", "--filename=-", input=body)

    wait_until(lambda: "its own node" in publish("other"), "the policy on slices to take effect")
    wait_until(lambda: "its own node" in refusal("label", "--overwrite", "node/other", "a=b"), "the other")
    assert "its own node" in publish(cluster.node_name, driver="gpu.example.com")
    assert "its own node" in refusal("taint", "node", cluster.node_name, "a=b:NoExecute")
    assert publish(cluster.node_name) == ""
    assert refusal("label", "node", cluster.node_name, "a=b") == ""


def test_image_is_byte_compiled_and_holds_no_build_tools_or_pip_settings(cluster, image):
    probe = """
        for tool in pip pip3 gcc make; do command -v $tool; done
        ls -d /etc/pip.conf /run/secrets/* /source 2>/dev/null
        python -c 'import pip' 2>/dev/null && echo pip
        find /opt/numa-device-plugin -path '*/device_plugin/__pycache__/__init__.*' -printf 'compiled\n'
    """
    container = {"name": "main", "image": image, "command": ["sh", "-c", probe]}
    assert cluster.create_pod("look", containers=[container]).wait_succeeded().logs() == "compiled\n"


@pytest.mark.every_version
def test_plain_manifest_idles_quietly_on_a_tainted_node_with_no_devices(cluster, image):
    taint = {"key": "nvidia.com/gpu", "value": "true", "effect": "NoSchedule"}
    cluster.patch("Node", cluster.node_name, {"spec": {"taints": [taint]}})
    cluster.kubectl("apply", "--warnings-as-errors", "--filename", MANIFESTS / "numa-device-plugin.yaml")

    agent = agent_pod(cluster)
    wait_until_ready(agent)
    # It is ready before its other parts have started.
    started = ["Connected to NRI", *(["registered the DRA driver"] if cluster.serves_dra else [])]
    wait_until(lambda: all(words in agent.logs() for words in started), "the agent's start to end")
    log = agent.logs()
    assert stays(lambda: agent.logs() == log, seconds=3)
    assert complaints(agent) == []
    assert agent.status["containerStatuses"][0]["restartCount"] == 0
    assert [name for name in cluster.node()["status"]["capacity"] if "/" in name] == []


@pytest.mark.every_version
def test_shipped_daemonset_gives_two_pods_one_numa_node_each(cluster, image):
    install(cluster, simulate="reference")
    cluster.wait_for_allocatable(GAUDI, 8)

    cluster.apply(EXAMPLES / "gaudi-pod.yaml")
    first = cluster.pod("four-gaudi").wait_running()
    second = cluster.run_pod("second", {GAUDI: 4})

    assert first.env()["HABANA_VISIBLE_DEVICES"] == "0,2,4,5"
    assert first.device_nodes() == nodes_of_cards([0, 2, 4, 5])
    assert second.env()["HABANA_VISIBLE_DEVICES"] == "1,3,6,7"
    assert second.device_nodes() == nodes_of_cards([1, 3, 6, 7])
    agent = agent_pod(cluster)
    assert "0000:18:00.0" in agent.exec("numa-device-plugin", "topology", "-o", "json")
    wait_until(lambda: "four-gaudi" in agent.exec("numa-device-plugin", "status", "-o", "json"), "the holder")
    assert complaints(agent) == []


@pytest.mark.kubelet(root_dir="/var/lib/k0s/kubelet")
def test_examples_run_under_a_kubelet_with_another_folder(cluster, image):
    install(cluster, simulate="reference", kubeletDir="/var/lib/k0s/kubelet")
    cluster.wait_for_allocatable(GAUDI, 8)
    cluster.wait_for_allocatable("rdma/nic", 8)

    cluster.apply(EXAMPLES / "card-and-nic-pod.yaml")
    paired = cluster.pod("card-and-nic").wait_running()
    variables = paired.env()
    card_bus = int(BUS_OF_CARD[int(variables["HABANA_VISIBLE_DEVICES"])], 16)
    assert variables["PCIDEVICE_RDMA_NIC"] == f"0000:{card_bus + 1:02x}:00.0"  # On the card's switch.
    paired.delete()

    cluster.apply(EXAMPLES / "gaudi-multi-node-job.yaml")
    # With one node, the second worker gets its turn when the first has ended.
    wait_until(lambda: cluster.get("Job", "gaudi-job")["status"].get("succeeded") == 2, "both workers")
    logs = [pod.logs() for pod in cluster.pods("batch.kubernetes.io/job-name=gaudi-job")]
    assert ["HABANA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7\n" in log for log in logs] == [True, True]


@pytest.mark.dra
def test_upgrade_disturbs_no_pod_and_uninstall_leaves_no_slices(cluster, image):
    install(cluster, simulate="reference")
    cluster.wait_for_allocatable(GAUDI, 8)
    job = cluster.run_pod("job", {GAUDI: 4})
    containers = job.container_ids()
    old_agent = agent_pod(cluster)

    cordon = {"cordon": ["0000:db:00.0"]}
    install(cluster, simulate="reference", config=cordon)
    cluster.wait_for_allocatable(GAUDI, 7)
    assert agent_pod(cluster).name == old_agent.name, "a new config needs no new agent"

    install(cluster, simulate="reference", config=cordon, podAnnotations={"release": "next"})
    wait_until(lambda: old_agent.get() is None, "the old agent to go")
    wait_until_ready(agent_pod(cluster))
    cluster.wait_for_allocatable(GAUDI, 7)
    assert cluster.run_pod("next", {GAUDI: 3}).env()["HABANA_VISIBLE_DEVICES"] == "1,3,6"
    cluster.pod("next").delete()
    wait_until(cluster.slice_devices, "the free cards to be published")

    cluster.helm("uninstall", *RELEASE)
    wait_until(lambda: not cluster.list("resourceslices"), "the kubelet to wipe the slices")
    assert cluster.list("deviceclasses") == cluster.pods(AGENTS) == []
    assert job.container_ids() == containers
