"""`doctor` on made-up nodes."""

import json
import socket

import pytest

from device_plugin.config.schema import Config, Cpu
from device_plugin.status.doctor import examine
from device_plugin.status.doctor.evidence import ClusterFacts, Evidence
from device_plugin.status.server import StatusServer
from tests.operating.commands import run, set_card_status
from tests.rig import Rig, eventually

CRI = '[plugins."io.containerd.grpc.v1.cri"'
CONTAINERD = "host/etc/containerd/config.toml"
SOUND = {
    "k/config.yaml": "topologyManagerPolicy: restricted",
    "k/cpu_manager_state": '{"policyName": "none"}',
    CONTAINERD: f'version = 2\nimports = ["conf.d/*.toml"]\n{CRI}]\nenable_cdi = true',
}
NVIDIA_DEFAULT = {"host/etc/containerd/conf.d/99.toml": f'{CRI}.containerd]\ndefault_runtime_name = "nvidia"'}
STATIC = {"k/cpu_manager_state": '{"policyName": "static"}'}
CPUS = {"cpu": {"enabled": True}}


def policy(name):
    return {"k/config.yaml": f"topologyManagerPolicy: {name}"}


def doctor(rig, files=None):
    """Return the exit status, and the level of each check that found a problem."""
    for name, text in (SOUND | (files or {})).items():
        (rig.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (rig.folder / name).write_text(text)
    result = run(rig.paths, "doctor", "--config", rig.config_file, "-o", "json")
    problems = [
        each for each in json.loads(result.stdout)["findings"] if each["level"] in ("warning", "error")
    ]
    assert all(each["fix"] for each in problems)
    return result.exit_code, {each["check"]: each["level"] for each in problems}


@pytest.mark.parametrize(
    ("config", "files", "expected"),
    [
        ({}, {}, (0, {})),
        ({}, policy("none"), (3, {"topology-manager": "warning"})),
        ({}, policy("single-numa-node"), (3, {"topology-manager": "warning"})),
        ({"placement": "spread"}, {}, (3, {"topology-manager": "warning"})),
        ({"placement": "spread"}, policy("none"), (0, {})),
        ({}, STATIC, (0, {})),
        (CPUS, STATIC | {"nri.sock": ""}, (1, {"cpu-manager": "error"})),
        (CPUS, {}, (1, {"nri": "error"})),
        ({"api": "dra"}, {}, (0, {})),
        ({"api": "dra"}, {CONTAINERD: f"{CRI}]\nenable_cdi = false"}, (1, {"cdi": "error"})),
        ({}, {CONTAINERD: "not = [toml"}, (0, {})),
        (
            {},
            {"host/sys/bus/pci/devices/0000:18:00.0/numa_node": "-1"},
            (3, {"firmware": "warning"}),
        ),
    ],
)
def test_set_up_is_judged_without_an_agent(config, files, expected):
    with Rig(config=config) as rig:
        assert doctor(rig, files) == expected


def test_missing_driver_is_one_error_for_all_its_cards(sysfs, tmp_path):
    for bus in ("18", "19"):
        sysfs.function(f"0000:{bus}:00.0", "1da3:1020", 0x120000)
    result = run(tmp_path, "doctor")
    assert result.exit_code == 1
    words = " ".join(result.stdout.split())
    assert "0000:18:00.0, 0000:19:00.0 cannot be offered: it waits for the habanalabs driver." in words
    assert "Fix: Load that driver on the host." in words
    assert words.endswith("1 error, 0 warnings.")


def test_nvidia_stack_is_checked_part_by_part():
    devices = {"host/proc/devices": "Character devices:\n234 nvidia-caps-imex-channels"}
    strict = "accept-nvidia-visible-devices-envvar-when-unprivileged = false"
    with Rig("nvidia", {"nvidia": {"imex": True}}) as rig:
        assert doctor(rig) == (1, {"nvml": "warning", "toolkit": "warning", "imex": "error"})
        found = doctor(rig, NVIDIA_DEFAULT | devices)
        assert found == (1, {"nvml": "warning", "default-runtime": "warning", "imex": "error"})
        cured = {"host/proc/77/comm": "nvidia-imex", "host/etc/nvidia-container-runtime/config.toml": strict}
        assert doctor(rig, cured) == (3, {"nvml": "warning"})


def test_rival_is_found_without_an_agent(rig):
    rig.paths.device_plugin_dir.mkdir()
    with socket.socket(socket.AF_UNIX) as rival:
        rival.bind(str(rig.paths.device_plugin_dir / "gaudi_habanalabs.sock"))
        rival.listen()
        assert doctor(rig) == (3, {"rivals": "warning"})


def test_running_agent_adds_its_faults_rivals_and_notices(rig):
    node = rig.start_node()
    rig.attach(StatusServer(node))
    assert doctor(rig) == (0, {})
    node.set_standby({"nic": "another plugin for rdma/nic"})
    node.set_notice("state", "The disk is full. Free it.")
    set_card_status(rig, "18", "Disabled")
    eventually(lambda: node.snapshot().faults)
    assert doctor(rig) == (1, {"rivals": "warning", "notice": "warning", "health": "error"})


@pytest.mark.parametrize(
    ("config", "cluster", "expected"),
    [
        (Config(), ClusterFacts(minor=29), {"dra": "ok"}),
        (Config(api="dra"), ClusterFacts(minor=33), {"dra": "error"}),
        (Config(cpu=Cpu(enabled=True)), ClusterFacts(minor=31), {"dra": "error"}),
        (Config(), ClusterFacts(minor=34, serves_dra=True), {"dra": "ok", "scheduler": "note"}),
        (
            Config(cpu=Cpu(enabled=True)),
            ClusterFacts(minor=37, serves_dra=True, consumable_capacity=False),
            {"dra": "warning"},
        ),
    ],
)
def test_cluster_is_judged_by_what_the_config_needs(config, cluster, expected):
    findings = examine(Evidence(config=config, cluster=cluster))
    assert {each.check: each.level for each in findings if each.check in ("dra", "scheduler")} == expected


def test_integrated_graphics_without_a_driver_need_no_fix(rig):
    rig.sysfs.function("0000:00:02.0", "8086:4680", 0x030000)
    assert doctor(rig) == (0, {})


def test_cdi_counts_as_on_under_cri_o():
    with Rig(config={"api": "dra"}) as rig:
        doctor(rig, {"host/proc/77/comm": "crio"})
        findings = json.loads(run(rig.paths, "doctor", "--config", rig.config_file, "-o", "json").stdout)
    assert [each["level"] for each in findings["findings"] if each["check"] == "cdi"] == ["ok"]
