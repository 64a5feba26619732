"""The shipped image and DaemonSet on a node whose NVIDIA driver is where the GPU Operator puts it."""

import contextlib
import json
import os
import shutil
import stat
from pathlib import Path

import pytest

from device_plugin.simulate.sysfs import Sysfs
from tests.e2e.harness import MANIFESTS, container, wait_until
from tests.e2e.harness.runtime import CDI_DIR
from tests.e2e.test_families import GPU, install, mounted, writable
from tests.nvidia.mock import VERSION, MockNvml
from tests.rig import card

HOST = Path("/run/nvidia/host")
DRIVER_ROOT = Path("/run/nvidia/driver")
CTK = Path("/usr/local/nvidia/toolkit/nvidia-ctk")
LIBRARY = f"/usr/lib64/libcuda.so.{VERSION}"
# /dev/kmsg's number. Every kernel has it, and like NVIDIA's numbers it is not among those that runc allows.
DENIED_BY_DEFAULT = os.makedev(1, 11)


@pytest.fixture
def nvml(cluster):
    """Two GPUs in the node's own /sys and /proc, with their nodes and libraries below the driver's root."""
    host = Sysfs(HOST)
    for bus, minor in (("18", 1), ("9a", 0)):
        host.nvidia(card(bus), minor=minor, numa_node=1 - minor)
    (HOST / "run/nvidia").mkdir(parents=True)
    (DRIVER_ROOT / "dev").mkdir(parents=True)
    (HOST / "run/nvidia/driver").symlink_to(DRIVER_ROOT)
    for node in (HOST / "dev").iterdir():
        os.mknod(DRIVER_ROOT / "dev" / node.name, stat.S_IFCHR | 0o666, DENIED_BY_DEFAULT)
    mock = MockNvml(HOST, driver_root=str(DRIVER_ROOT))
    for link in list(host.devices.iterdir()):  # So that they still lead to the tree from /sys.
        target = link.resolve()
        link.unlink()
        link.symlink_to(f"../../../..{target}")
    with contextlib.ExitStack() as mounts:
        for folder in ("sys/bus/pci/devices", "proc/driver"):
            mounts.enter_context(mounted(f"/{folder}", "--bind", HOST / folder))
        mounts.enter_context(writable("/usr/local"))
        yield mock
    shutil.rmtree(DRIVER_ROOT.parent)


def spec(nvml, kind):
    """Return a CDI spec of the shape that nvidia-ctk makes."""

    def nodes(name):
        return [{"path": f"/dev/{name}", "hostPath": f"{DRIVER_ROOT}/dev/{name}"}]

    library = {"hostPath": f"{DRIVER_ROOT}{LIBRARY}", "containerPath": LIBRARY, "options": ["ro", "bind"]}
    devices = [
        {"name": gpu.uuid, "containerEdits": {"deviceNodes": nodes(f"nvidia{gpu.minor}")}}
        for gpu in nvml.gpus.values()
    ]
    edits = {"env": [f"SPEC={kind}"], "deviceNodes": nodes("nvidiactl"), "mounts": [library]}
    return json.dumps({"cdiVersion": "0.5.0", "kind": kind, "devices": devices, "containerEdits": edits})


def deploy(cluster):
    cluster.apply(MANIFESTS / "numa-device-plugin.yaml")
    cluster.wait_for_allocatable(GPU, 2)
    (agent,) = cluster.pods("app.kubernetes.io/component=agent")
    return agent.wait_running()


def opens(pod, path):
    return pod.exec("sh", "-c", f"(true >{path}) 2>&1 && echo opened", check=False).strip()


def check_has_the_driver(pod, kind):
    assert pod.env()["SPEC"] == kind
    assert pod.exec("stat", "-c", "%s", LIBRARY) == f"{Path(f'{DRIVER_ROOT}{LIBRARY}').stat().st_size}\n"
    assert {node for node in pod.device_nodes() if node[-1].isdigit()} == {"/dev/nvidia1"}
    assert opens(pod, "/dev/nvidia1") == "opened"


def test_the_agent_uses_the_hosts_driver_and_a_container_gets_it_through_the_toolkits_spec(
    cluster, image, nvml
):
    (CDI_DIR / "nvidia.json").write_text(spec(nvml, GPU))
    agent = deploy(cluster)

    assert nvml.is_open()
    assert f"/host{DRIVER_ROOT}/usr/lib64/libnvidia-ml.so" in agent.exec(
        "sh", "-c", "cat /proc/[0-9]*/maps", check=False
    )
    assert opens(agent, f"/host{DRIVER_ROOT}/dev/nvidiactl") == "opened"
    ordinary = cluster.create_pod(
        "ordinary",
        containers=[container(volumeMounts=[{"name": "nodes", "mountPath": "/nodes"}])],
        volumes=[{"name": "nodes", "hostPath": {"path": f"{DRIVER_ROOT}/dev"}}],
    )
    check_has_the_driver(cluster.run_pod("job", {GPU: 1}), GPU)
    assert opens(ordinary.wait_running(), "/nodes/nvidiactl").endswith("Operation not permitted")

    nvml.xid(card("9a"), 119, recovery_action=1)
    cluster.wait_for_allocatable(GPU, 1)
    wait_until(lambda: not nvml.is_open(), "NVML to let go of the card that awaits its reset")


def test_the_agent_makes_a_spec_with_the_hosts_toolkit_where_there_is_none(cluster, image, nvml):
    install(
        CTK,
        f"""#!/bin/sh -e
        case " $* " in *" --driver-root={DRIVER_ROOT} "*) ;; *) exit 1 ;; esac
        touch "$TMPDIR/spec"  # The real one needs a temporary file too.
        echo '{spec(nvml, "nvidia.numa/gpu")}'
        """,
    )
    deploy(cluster)
    check_has_the_driver(cluster.run_pod("job", {GPU: 1}), "nvidia.numa/gpu")
