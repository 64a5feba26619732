"""Where NVML comes from, and when it is open."""

import subprocess
import sys
import threading

import pytest

from device_plugin.host.nvidia import children, driver
from device_plugin.host.nvidia.driver import read_once
from device_plugin.model.grant import DeviceNode
from device_plugin.model.nvidia import NvidiaReport
from tests.rig import eventually
from tests.scanning import A, B, C, D, config_of

OPERATOR = "/run/nvidia/driver"


def test_importing_the_driver_loads_nothing_heavy():
    def loaded(module):
        code = f"import sys, device_plugin.host.nvidia.{module}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

    assert not loaded("driver") & {"pynvml", "grpc", "yaml", "subprocess"}
    assert not loaded("supervisor") & {"pynvml", "grpc"}
    assert not loaded("child") & {"grpc", "yaml"}


def test_nothing_runs_unless_it_is_wanted(node, nvml):
    def update(wanted):
        node.driver.update(config_of("nvidia: {imex: true}"), wanted=wanted, node_labels={})

    threads = set(threading.enumerate())
    update(False)
    assert node.driver.settle(0)
    assert set(threading.enumerate()) <= threads
    update(True)
    eventually(nvml.is_open)
    update(False)
    assert node.driver.report == NvidiaReport()
    eventually(lambda: not nvml.is_open() and set(threading.enumerate()) <= threads)


def test_a_missing_library_is_a_notice_and_is_loaded_when_it_comes(node, gpus, make_nvml):
    node.start()
    assert "NVML is not loaded: there is no libnvidia-ml.so.1" in node.notices()
    assert set(node.offers()) == {A, B, C, D}
    make_nvml(gpus.root)
    eventually(lambda: len(node.driver.report.cards) == 4)
    assert "NVML" not in node.notices()


@pytest.mark.parametrize(
    ("start", "reason"), [("18", "version mismatch"), ("crash", "crashes"), ("hang", "hangs")]
)
def test_a_library_that_fails_is_tried_until_it_loads(node, nvml, monkeypatch, start, reason):
    nvml.start = start
    nvml.save()
    with monkeypatch.context() as patch:
        if start == "hang":
            patch.setattr(children, "START_SECONDS", 0.2)
        node.start()
    assert reason in node.notices()
    assert (set(node.offers()), node.faults()) == ({A, B, C, D}, {})
    nvml.start = "ok"
    nvml.save()
    eventually(lambda: len(node.driver.report.cards) == 4)


def test_the_operators_driver_root_gives_the_library_and_the_nodes(node, gpus, make_nvml):
    make_nvml(gpus.root, version="535.104.05")  # Left over on the host.
    nvml = make_nvml(gpus.root, OPERATOR)
    link = nvml.folder / "libnvidia-ml.so.1"
    link.unlink()
    link.symlink_to(f"/usr/lib64/{nvml.library.name}")
    gpus.touch(f"{OPERATOR}/dev/nvidia2", f"{OPERATOR}/dev/nvidiactl")
    nodes = node.start().offers()[A].grant.nodes
    assert nvml.is_open()
    assert nodes[:3] == (
        DeviceNode("/dev/nvidia2", f"{OPERATOR}/dev/nvidia2"),
        DeviceNode("/dev/nvidiactl", f"{OPERATOR}/dev/nvidiactl"),
        DeviceNode("/dev/nvidia-uvm", "/dev/nvidia-uvm"),
    )


def test_the_root_whose_library_fits_the_kernels_driver_wins(node, gpus, make_nvml):
    make_nvml(gpus.root, OPERATOR, version="535.104.05")
    make_nvml(gpus.root)
    assert node.start().driver.report.driver_root == "/"


def test_the_config_names_another_driver_root(node, gpus, make_nvml):
    make_nvml(gpus.root, "/opt/nvidia")
    assert not node.start().driver.report.cards
    node.start("nvidia: {driverRoot: /opt/nvidia}")
    eventually(lambda: len(node.driver.report.cards) == 4)


@pytest.mark.parametrize("value", ["paused-for-driver-upgrade", "true_paused-for-mig-change"])
def test_nvml_closes_while_the_operator_pauses_the_node(node, nvml, value):
    nvml.bridge(A, B)
    nvml.mig(C, "3g.40gb")
    before = node.start(labels={"example.com/other": value}).offers()
    assert nvml.is_open()
    node.label({"nvidia.com/gpu.deploy.device-plugin": value})
    eventually(lambda: "paused" in node.notices() and not nvml.is_open())
    assert (node.offers(), node.faults()) == (before, {})
    node.label({"nvidia.com/gpu.deploy.device-plugin": "true"})
    eventually(nvml.is_open)


def test_the_report_stays_the_same_while_only_time_and_energy_pass(node, nvml):
    report = node.start().driver.report
    nvml.set(A, energy=2_000_000)
    nvml.set(B, ecc_errors=1)  # Shows that checkups have gone on.
    eventually(lambda: node.driver.report.checkups[B].ecc_errors)
    assert node.driver.report.cards == report.cards
    assert [node.driver.report.checkups[a] for a in (A, C, D)] == [report.checkups[a] for a in (A, C, D)]


def test_nvml_gives_the_attributes_and_a_uuid_that_procfs_lacks(node, nvml, gpus):
    gpus.write(f"proc/driver/nvidia/gpus/{C}", information="Device Minor: 3")
    assert node.start().offers()[C].device.attributes == {
        "uuid": "GPU-c",
        "productName": "NVIDIA H100 80GB HBM3",
        "brand": "Nvidia",
        "architecture": "Hopper",
        "cudaComputeCapability": "9.0.0",
        "driverVersion": "570.86.5",
        "cudaDriverVersion": "12.8.0",
        "index": 2,
        "minor": 3,
        "memoryBytes": 81559 << 20,
    }


def test_a_card_that_nvml_may_not_open_is_a_notice_and_no_fault(node, nvml):
    nvml.set(A, state="4")
    assert f"does not show the GPU {A}: Insufficient Permissions" in node.start().notices()
    assert (set(node.offers()), node.faults()) == ({A, B, C, D}, {})


def test_one_look_sees_mig_and_leaves_nothing_behind(nvml, tmp_path):
    uuids = nvml.mig(A, "3g.40gb", "1g.10gb")
    files = set(tmp_path.rglob("*"))
    report = read_once(nvml.root, config_of(), tmp_path / "cdi")
    assert [mig.uuid for mig in report.cards[A].slices] == uuids
    assert not nvml.is_open()
    assert set(tmp_path.rglob("*")) == files
    assert read_once(nvml.root, config_of("ignoreFamilies: [nvidia]"), tmp_path) == NvidiaReport()


def test_one_look_ends_although_a_card_hangs(nvml, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "READ_ONCE_SECONDS", 0.5)
    nvml.set(B, state="hang")
    notice = read_once(nvml.root, config_of(), tmp_path).notices[-1]
    assert "did not answer" in notice
    assert B in notice
