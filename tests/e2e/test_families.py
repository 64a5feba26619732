"""What a container of each device family sees. The hosts are made up, and their device nodes are real."""

import contextlib
import json
import tempfile
from pathlib import Path

import pytest

from device_plugin.simulate.hosts import write_host
from tests.e2e.harness import container, run
from tests.e2e.harness.isolation import RUN_DIR
from tests.e2e.harness.runtime import CDI_DIR
from tests.nvidia.mock import MockNvml
from tests.rig import GAUDI, NIC, card

GPU = "nvidia.com/gpu"
NVIDIA_NODES = {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}
VENDOR_PREFIXES = ("HABANA", "HL_", "NVIDIA", "CUDA", "ROCR", "HIP", "ZE_", "PCIDEVICE")
HOOK = "/usr/bin/habana-container-hook"
GAUDINET = "/etc/habanalabs/gaudinet.json"

pytestmark = pytest.mark.kubelet(policy="none")


@contextlib.contextmanager
def mounted(target, *arguments):
    run("mount", "--no-mtab", *arguments, target)
    try:
        yield
    finally:
        run("umount", "--no-mtab", "--lazy", target)


def writable(folder):
    """Let a test put files into a folder of the node, which is otherwise the real machine's."""
    upper, work = (tempfile.mkdtemp(dir=RUN_DIR) for _ in range(2))
    Path(upper).chmod(0o755)
    return mounted(
        folder, "-t", "overlay", "-o", f"lowerdir={folder},upperdir={upper},workdir={work}", "overlay"
    )


def install(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def make_device_nodes(cluster, host):
    """Give the node's /dev all that the made-up host's has."""
    for entry in (host.root / "dev").rglob("*"):
        path = Path("/", entry.relative_to(host.root))
        if entry.is_symlink():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(entry.readlink())
        elif entry.is_file():
            cluster.mknod(path)


def sight(pod, name=None):
    variables = {key: value for key, value in pod.env(name).items() if key.startswith(VENDOR_PREFIXES)}
    return pod.device_nodes(name), variables


def rdma_nodes(number):
    return {f"/dev/infiniband/{name}" for name in (f"uverbs{number}", f"umad{number}", "rdma_cm")}


def test_amd_intel_and_every_kind_of_nic_get_their_own_nodes_and_variables(cluster, agent, tmp_path):
    host = write_host("mixed", tmp_path)
    make_device_nodes(cluster, host)
    vf, vfio = "0000:60:00.2", "0000:60:00.4"
    config = {
        "pools": [
            {"resource": "amd.com/dpx_nps1", "family": "amd", "models": ["*dpx_nps1"]},
            {"resource": "rdma/shared", "family": "nic", "addresses": [card("99")], "replicas": 3},
        ],
        "resourceList": [
            {"resourceName": "vf", "selectors": {"pfNames": ["sriov0#1"], "isRdma": True}},
            {"resourceName": "dpdk", "selectors": {"drivers": ["vfio-pci"], "needVhostNet": True}},
        ],
    }
    offered = {"amd.com/gpu": 1, "amd.com/dpx_nps1": 2, "gpu.intel.com/i915": 1, "gpu.intel.com/xe": 1}
    offered |= {NIC: 1, "rdma/shared": 3, "intel.com/vf": 1, "intel.com/dpdk": 1}
    agent.start(config, host_root=host.root, wait_for=offered)
    wanted = {
        "amd": "amd.com/gpu",
        "partition-a": "amd.com/dpx_nps1",
        "partition-b": "amd.com/dpx_nps1",
        "i915": "gpu.intel.com/i915",
        "xe": "gpu.intel.com/xe",
        "rdma": NIC,
        "shared-a": "rdma/shared",
        "shared-b": "rdma/shared",
        "vf": "intel.com/vf",
        "dpdk": "intel.com/dpdk",
    }

    pod = cluster.run_pod("all", containers=[container(name, {each: 1}) for name, each in wanted.items()])

    def drm(number, render):
        return {f"/dev/dri/card{number}", f"/dev/dri/renderD{render}"}

    assert sight(pod, "amd") == (drm(1, 128) | {"/dev/kfd"}, {})
    assert sight(pod, "partition-a") == (drm(9, 136) | {"/dev/kfd"}, {})
    assert sight(pod, "partition-b") == (drm(10, 137) | {"/dev/kfd"}, {})
    for name, bus, nodes in (("i915", "48", drm(20, 150)), ("xe", "c8", drm(21, 151))):
        links = {f"/dev/dri/by-path/pci-{card(bus)}-{kind}" for kind in ("card", "render")}
        assert sight(pod, name) == (nodes | links, {})
    assert sight(pod, "rdma") == (rdma_nodes(8), {"PCIDEVICE_RDMA_NIC": card("19")})
    for name in ("shared-a", "shared-b"):
        assert sight(pod, name) == (rdma_nodes(9), {"PCIDEVICE_RDMA_SHARED": card("99")})

    nodes, variables = sight(pod, "vf")
    assert (nodes, variables["PCIDEVICE_INTEL_COM_VF"]) == (rdma_nodes(22), vf)
    assert json.loads(variables["PCIDEVICE_INTEL_COM_VF_INFO"])[vf]["rdma"]["rdma_dev"] == "mlx5_22"
    for_multus = Path(f"/var/run/k8s.cni.cncf.io/devinfo/dp/intel.com-vf-{vf}-device.json")
    assert json.loads(for_multus.read_text())["pci"]["pci-address"] == vf

    nodes, variables = sight(pod, "dpdk")
    assert nodes == {"/dev/vfio/44", "/dev/vfio/vfio", "/dev/vhost-net", "/dev/net/tun"}
    assert variables["PCIDEVICE_INTEL_COM_DPDK"] == vfio


def test_a_gaudi_container_gets_the_vendors_hook_and_network_file(cluster, agent, tmp_path):
    host = write_host("reference", tmp_path / "host")
    make_device_nodes(cluster, host)
    calls = tmp_path / "calls"
    with writable("/usr/bin"), writable("/etc"):
        for root in (host.root, Path("/")):
            install(root / HOOK[1:], f'#!/bin/sh\necho "$1 $(cat)" >>{calls}\n')
            install(root / GAUDINET[1:], '{"NIC_NET_CONFIG": []}')
        agent.start(host_root=host.root, wait_for={GAUDI: 8})

        pod = cluster.run_pod("pod", containers=[container("cards", {GAUDI: 2}), container("plain")])

    accel = {f"/dev/accel/accel{kind}{index}" for kind in ("", "_controlD") for index in (0, 2)}
    assert sight(pod) == (
        accel | {"/dev/infiniband/uverbs3", "/dev/infiniband/uverbs5"},
        {
            "HABANA_VISIBLE_DEVICES": "0,2",
            "HABANA_VISIBLE_MODULES": "6,7",
            "HL_VISIBLE_DEVICES": "/dev/accel/accel0,/dev/accel/accel2",
        },
    )
    assert pod.exec("cat", GAUDINET) == '{"NIC_NET_CONFIG": []}'
    assert sight(pod, "plain") == (set(), {})
    (call,) = calls.read_text().splitlines()
    stage, state = call.split(" ", 1)
    assert (stage, f"containerd://{json.loads(state)['id']}") == (
        "createRuntime",
        pod.container_ids()["cards"],
    )


def test_nvidia_cards_replicas_and_mig_slices_get_their_own_nodes(cluster, agent, tmp_path):
    host = write_host("nvidia", tmp_path)
    nvml = MockNvml(host.root)
    whole, sliced, split = (nvml.gpus[address] for address in nvml.addresses[:3])
    _, small = nvml.mig(nvml.addresses[2], "3g.40gb", "1g.10gb")
    make_device_nodes(cluster, host)
    time_slicing = {"name": GPU, "rename": f"{GPU}.shared", "replicas": 4, "devices": [sliced.uuid]}
    config = {
        "cordon": nvml.addresses[3:],
        "nvidia": {"migStrategy": "mixed"},
        "sharing": {"timeSlicing": {"resources": [time_slicing]}},
    }
    offered = {GPU: 1, f"{GPU}.shared": 4, "nvidia.com/mig-1g.10gb": 1, "nvidia.com/mig-3g.40gb": 1}
    agent.start(config, host_root=host.root, wait_for=offered)
    wanted = {
        "whole": {GPU: 1},
        "one-replica": {f"{GPU}.shared": 1},
        "two-replicas": {f"{GPU}.shared": 2},
        "mig": {"nvidia.com/mig-1g.10gb": 1},
    }

    pod = cluster.run_pod("all", containers=[container(name, limits) for name, limits in wanted.items()])

    def having(gpu, uuid, *more):
        return NVIDIA_NODES | {f"/dev/nvidia{gpu.minor}", *more}, {"NVIDIA_VISIBLE_DEVICES": uuid}

    assert sight(pod, "whole") == having(whole, whole.uuid)
    assert sight(pod, "one-replica") == sight(pod, "two-replicas") == having(sliced, sliced.uuid)
    caps = ("/dev/nvidia-caps/nvidia-cap561", "/dev/nvidia-caps/nvidia-cap562")
    assert sight(pod, "mig") == having(split, small, *caps)


def test_nvidias_three_ways_of_passing_a_gpu(cluster, agent, tmp_path):
    host = write_host("nvidia", tmp_path)
    gpus = MockNvml(host.root).gpus
    make_device_nodes(cluster, host)
    devices = [
        {
            "name": gpu.uuid,
            "containerEdits": {
                "deviceNodes": [{"path": f"/dev/nvidia{gpu.minor}"}],
                "env": [f"SPEC={gpu.uuid}"],
            },
        }
        for gpu in gpus.values()
    ]
    (CDI_DIR / "nvidia.json").write_text(json.dumps({"cdiVersion": "0.5.0", "kind": GPU, "devices": devices}))
    folder = "/var/run/nvidia-container-devices"

    for number, strategy in enumerate(("envvar", "cdi", "volume-mounts")):
        gpu = list(gpus.values())[number]
        config = {"cordon": list(gpus)[number + 1 :], "nvidia": {"deviceListStrategy": strategy}}
        agent.start(config, host_root=host.root, wait_for={GPU: number + 1})
        pod = cluster.run_pod(strategy, {GPU: 1})

        variables = pod.env()
        seen = variables["NVIDIA_VISIBLE_DEVICES"], variables.get("SPEC"), pod.exec("ls", folder, check=False)
        assert (
            seen
            == {
                "envvar": (gpu.uuid, None, ""),
                "cdi": ("void", gpu.uuid, ""),
                "volume-mounts": (folder, None, f"{gpu.uuid}\n"),
            }[strategy]
        )
        assert pod.device_nodes() == NVIDIA_NODES | {f"/dev/nvidia{gpu.minor}"}
