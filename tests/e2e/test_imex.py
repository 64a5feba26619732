"""NVIDIA claims and IMEX channels, on the real scheduler and kubelet, with a mock NVML."""

import json
import uuid

import pytest

from device_plugin.dra.imex import LABELS
from device_plugin.simulate.sysfs import Sysfs
from tests.dra.claims import at, claim, request
from tests.e2e.harness import MANIFESTS, REPOSITORY, stays, wait_until
from tests.e2e.harness.agent import COMMAND
from tests.e2e.harness.api import objects_in
from tests.e2e.harness.control_plane import AGENT_KUBECONFIG
from tests.e2e.harness.isolation import LOG_DIR
from tests.e2e.harness.processes import Daemon
from tests.nvidia.mock import MockNvml

pytestmark = pytest.mark.dra

GPU = "nvidia.com/gpu"
EXAMPLES = MANIFESTS / "examples/claims"
CONTROLLER = "numa-device-plugin-controller"
CLUSTER_UUID = uuid.UUID(int=0xABC)
ADDRESSES = [f"0000:{bus:02x}:00.0" for bus in (0x18, 0x28, 0x98, 0xA8)]
MINORS = (2, 0, 3, 1)
SHARED_NODES = {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}
IMEX_MAJOR = 234


@pytest.fixture
def host(cluster, tmp_path):
    """Four GPUs, each on a NUMA node of its own."""
    sysfs = Sysfs(tmp_path / "host")
    sysfs.cpus(nodes=4, cores_per_node=1)
    for number, (address, minor) in enumerate(zip(ADDRESSES, MINORS, strict=True)):
        sysfs.nvidia(address, minor=minor, uuid=f"GPU-{number}", numa_node=number)
    cluster.mknod(*SHARED_NODES, *(f"/dev/nvidia{minor}" for minor in MINORS))
    return sysfs


@pytest.fixture
def controller(cluster, tmp_path):
    """The controller as a process, with the shipped account."""
    shipped = objects_in(MANIFESTS / "imex.yaml")
    cluster.apply(
        [each for each in shipped if each["metadata"]["name"] == CONTROLLER and each["kind"] != "Deployment"]
    )
    kubeconfig = json.loads(AGENT_KUBECONFIG.read_text())
    kubeconfig["users"][0]["user"]["token"] = cluster.kubectl(
        "create", "token", CONTROLLER, "--namespace=kube-system"
    ).strip()
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    daemon = Daemon(LOG_DIR / "controller.log")
    daemon.spawn(
        *COMMAND, "controller", f"--kubeconfig={tmp_path}/kubeconfig", f"--owner={CONTROLLER}", cwd=REPOSITORY
    )
    yield daemon
    daemon.kill()


def channel_slices(cluster):
    return cluster.list("resourceslices", fields="spec.nodeName=")


def join_domain(host):
    nvml = MockNvml(host.root)
    for address in ADDRESSES:
        nvml.set(address, fabric=3, cluster=CLUSTER_UUID.hex, clique=0)


def add_nodes_like_the_real_one(cluster, cliques):
    (real,) = cluster.list("resourceslices", fields=f"spec.nodeName={cluster.node_name}")
    for name, clique in cliques.items():
        cluster.add_node(name, dict(zip(LABELS, (str(CLUSTER_UUID), clique), strict=True)))
        spec = real["spec"] | {"nodeName": name, "pool": real["spec"]["pool"] | {"name": name}}
        cluster.apply(
            {
                "apiVersion": "resource.k8s.io/v1",
                "kind": "ResourceSlice",
                "metadata": {"name": name},
                "spec": spec,
            }
        )


def deploy(cluster, name):
    """Return the Deployment's pods by node, once all four have one."""
    cluster.apply((EXAMPLES / "imex-job.yaml").read_text().replace("imex-job", name))

    def placed():
        pods = {each["spec"].get("nodeName"): each for each in cluster.list("pods", labels=f"app={name}")}
        return len(pods) == 4 and None not in pods and pods

    return wait_until(placed, f"the pods of {name} to be scheduled")


def results(cluster, claim_name):
    return cluster.get("ResourceClaim", claim_name)["status"]["allocation"]["devices"]["results"]


def test_two_deployments_each_fill_one_domain(agent, cluster, controller, host):
    join_domain(host)
    host.write("proc", devices=f"Character devices:\n195 nvidia\n{IMEX_MAJOR} nvidia-caps-imex-channels")
    agent.start({"nvidia": {"imex": True}}, host_root=host.root, flags=["--label-node"], wait_for={GPU: 4})
    wait_until(lambda: len(channel_slices(cluster)) == 1 and len(cluster.slice_devices()) == 4, "the slices")
    cliques = {f"node{number}": str(number // 4) for number in range(1, 8)}
    add_nodes_like_the_real_one(cluster, cliques)
    wait_until(lambda: len(channel_slices(cluster)) == 2, "a pool for the second domain")
    cliques[cluster.node_name] = "0"

    jobs = {name: deploy(cluster, name) for name in ("first", "second")}

    assert sorted([cliques[node] for node in pods] for pods in jobs.values()) == [["0"] * 4, ["1"] * 4]
    for node, pod in (pair for pods in jobs.values() for pair in pods.items()):
        gpus = results(cluster, pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"])
        assert [each["pool"] for each in gpus] == [node] * 4
    name = next(name for name, pods in jobs.items() if cluster.node_name in pods)
    (channel,) = results(cluster, f"{name}-channel")
    number = int(channel["device"].removeprefix("imex-channel-"))
    path = f"/dev/nvidia-caps-imex-channels/channel{number}"
    pod = cluster.pod(jobs[name][cluster.node_name]["metadata"]["name"]).wait_running()
    assert pod.device_nodes() == {path, *SHARED_NODES, *(f"/dev/nvidia{minor}" for minor in MINORS)}
    assert pod.exec("stat", "-c", "%t %T", path).split() == [f"{IMEX_MAJOR:x}", f"{number:x}"]
    assert pod.env()["NVIDIA_VISIBLE_DEVICES"] == "GPU-1,GPU-3,GPU-0,GPU-2"

    for node in ("node4", "node5", "node6"):
        cluster.delete("Node", node)
    both = channel_slices(cluster)
    assert stays(lambda: channel_slices(cluster) == both, seconds=1)
    cluster.patch("Node", "node7", {"metadata": {"labels": {LABELS[1]: None}}})
    wait_until(lambda: len(channel_slices(cluster)) == 1, "the empty domain's pool to go")
    assert controller.stop() == 0
    assert [line for line in controller.log.splitlines() if " INFO " not in line] == []
    cluster.delete("ClusterRole", CONTROLLER)
    wait_until(lambda: not channel_slices(cluster), "the slices to go with their owner")


def test_node_without_the_channels_device_offers_no_channel_and_serves_its_gpus(
    agent, cluster, controller, host
):
    join_domain(host)
    host.write("proc", devices="Character devices:\n195 nvidia")
    cluster.apply(MANIFESTS / "compatibility-classes.yaml")
    agent.start({"nvidia": {"imex": True}}, host_root=host.root, flags=["--label-node"], wait_for={GPU: 4})

    written_for_nvidia = (
        'device.attributes["gpu.nvidia.com"].uuid == "GPU-2" && '
        'device.attributes["gpu.nvidia.com"].driverVersion.isGreaterThan(semver("550.0.0")) && '
        'device.capacity["gpu.nvidia.com"].memory.isGreaterThan(quantity("1Gi"))'
    )
    cluster.apply(claim("gpu", request("gpu", "gpu.nvidia.com", where=written_for_nvidia)))
    assert cluster.run_pod("gpu", claims=["gpu"]).device_nodes() == {"/dev/nvidia3", *SHARED_NODES}
    assert "no IMEX channel is offered" in agent.log
    assert channel_slices(cluster) == []


def test_claim_on_the_island_gets_the_free_bridged_pair(agent, cluster, host):
    nvml = MockNvml(host.root)
    nvml.bridge(*ADDRESSES[:2])
    nvml.bridge(*ADDRESSES[2:])
    agent.start(host_root=host.root, wait_for={GPU: 4})
    # The slice lists the last GPU first, so without the constraint the claim would get 2 and 1.
    cluster.apply(claim("busy", request("gpu", "gpu", where=at(ADDRESSES[3]))))
    cluster.run_pod("busy", claims=["busy"])

    cluster.apply(EXAMPLES / "bridged-gpus.yaml")

    assert cluster.pod("bridged-gpus").wait_running().env()["NVIDIA_VISIBLE_DEVICES"] == "GPU-1,GPU-0"
