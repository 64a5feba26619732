import os

import pytest
from msgspec.structs import replace

from device_plugin.host.nvidia import children, xids
from device_plugin.host.nvidia.findings import Findings
from device_plugin.host.nvidia.messages import Answer
from device_plugin.model.nvidia import Checkup, Xid
from device_plugin.placement.devices import Layout
from tests.nvidia.conftest import PATIENCE
from tests.nvidia.mock import LOST
from tests.rig import eventually
from tests.scanning import A, B, C, D

OLD_DRIVER = {"recovery_action": -1}


@pytest.fixture
def kernel_log(gpus):
    os.mkfifo(gpus.root / "dev/kmsg")
    with open(gpus.root / "dev/kmsg", "r+b", buffering=0) as log:
        yield lambda line: log.write(f"{line}\n".encode())


def rebind(sysfs, address):
    link = sysfs.folder(address) / "driver"
    link.rename(link.with_name("old"))  # Keeps its inode number in use, which sysfs never gives twice.
    sysfs.bind(address, "nvidia")


def wait_for_a_checkup(node, nvml, address):
    count = nvml.gpus[address].ecc_errors + 1
    nvml.set(address, ecc_errors=count)
    eventually(lambda: node.driver.report.checkups.get(address, Checkup()).ecc_errors == count)


def test_errors_of_applications_and_mere_information_are_no_faults(node, nvml):
    nvml.set(A, **OLD_DRIVER)  # So that nothing could clear a fault before it is seen.
    node.start()
    for code in (13, 31, 43, 45, 68, 94, 109, 63, 92, 154):
        nvml.xid(A, code)
    nvml.xid(A, 74)  # Events come in order, so the others have been seen once this one has.
    eventually(node.faults)
    assert [xid.code for xid in node.driver.report.xids] == [74]


def test_an_xid_is_announced_without_waiting_for_a_checkup(node, nvml, monkeypatch):
    monkeypatch.setattr(children, "CHECKUP_SECONDS", 3600)
    node.start().changed.clear()
    nvml.xid(B, 119, recovery_action=1)
    assert node.changed.wait(PATIENCE)
    assert node.faults() == {B: "Xid 119 (GSP timeout): reset the GPU or reboot the node"}


def test_nvml_lets_go_for_a_reset_and_comes_back_to_find_the_card_well(node, nvml):
    nvml.bridge(A, B)
    nvml.mig(C, "3g.40gb")
    before = node.start().offers()
    nvml.xid(B, 95, recovery_action=1)
    eventually(lambda: "block the reset" in node.notices() and not nvml.is_open())
    assert (set(node.faults()), node.offers()) == ({B}, before)
    nvml.reset(B)
    eventually(lambda: not node.faults() and "reset" not in node.notices() and nvml.is_open())


def test_a_fault_outlives_the_agent_and_only_a_reset_clears_it_on_an_old_driver(node, nvml):
    nvml.set(A, **OLD_DRIVER)
    node.start()
    nvml.xid(A, 119)
    eventually(node.faults)
    node.restart()
    eventually(lambda: "block the reset" in node.notices() and not nvml.is_open())
    wait_for_a_checkup(node, nvml, A)
    assert set(node.faults()) == {A}
    nvml.reset(A)
    eventually(lambda: not node.faults())
    assert node.memories[A] == {}


def test_saved_memory_alone_keeps_a_fault_while_nvml_is_away(node, nvml):
    node.start()
    nvml.xid(A, 79, recovery_action=2)
    eventually(node.faults)
    node.driver.close()
    assert set(node.faults()) == {A}


def test_a_double_bit_error_lasts_until_the_memory_is_repaired(node, nvml):
    node.start()
    nvml.double_bit_error(C, repair_pending=1)
    eventually(lambda: "block the reset" in node.notices())
    assert "double-bit ECC" in node.faults()[C]
    nvml.reset(C)
    eventually(lambda: not node.faults())


def test_a_recovery_action_is_a_fault_although_its_xid_was_missed(node, nvml):
    nvml.set(D, recovery_action=1)
    assert node.start().faults() == {D: "NVIDIA's driver asks for a GPU reset"}


def test_an_xid_in_a_slice_hits_that_slice_and_one_in_the_card_hits_all(node, nvml):
    nvml.set(A, **OLD_DRIVER)
    nvml.set(B, **OLD_DRIVER)
    nvml.mig(A, "3g.40gb", "3g.40gb")
    nvml.mig(B, "3g.40gb", "3g.40gb")
    node.start()
    nvml.xid(A, 48, gi=2, ci=0, ecc_errors=1)
    nvml.xid(B, 120)
    eventually(lambda: len(node.driver.report.xids) == 2)
    assert set(node.faults()) == {f"{A}/gi2-ci0", f"{B}/gi1-ci0", f"{B}/gi2-ci0"}


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_lost_card_alone_is_unhealthy_and_the_rest_are_served(node, nvml, from_the_start):
    nvml.bridge(A, B)
    if not from_the_start:
        node.start()
    nvml.set(B, state=LOST)
    assert eventually(node.start().faults) == {B: "NVML cannot reach it: GPU is lost"}
    layout, well = Layout(node.scan().offers), {"GPU-a", "GPU-c", "GPU-d"}
    for size in (1, 2, 3):
        assert len(well & set(layout.choose("nvidia.com/gpu", size, well))) == size
    nvml.reset(B)
    eventually(lambda: not node.faults())


def test_a_card_that_stays_lost_is_no_news(tmp_path):
    findings, lost = Findings(tmp_path), Checkup(at=2, error="lost")
    for checkup in (Checkup(at=1, energy=5), lost, replace(lost, at=3)):
        findings.take(Answer(address=A, checkup=checkup))
    assert findings.checkups == {A: lost}


def test_a_hung_call_keeps_no_other_card_waiting(node, nvml):
    nvml.set(A, state="hang")
    nvml.mig(B, "7g.80gb")
    node.start(settle=False)
    eventually(lambda: set(node.driver.report.checkups) == {B, C, D})
    eventually(lambda: f"{B}/gi1-ci0" in node.offers())
    nvml.xid(C, 74, recovery_action=1)
    assert set(eventually(node.faults)) == {C}


def test_a_card_on_which_nvml_hangs_is_unhealthy_until_it_answers(node, nvml, monkeypatch):
    nvml.set(A, state="hang")
    node.start(settle=False)
    # Only A's time runs fast, so that a slow machine cannot make the others look hung.
    real = children._Child.silent

    def silent(child, now):
        return [A] if child.loaded and A in real(child, now + 99) else []

    with monkeypatch.context() as patch:
        patch.setattr(children._Child, "silent", silent)
        assert eventually(node.faults) == {A: "NVML hangs when it is asked about the card"}
    wait_for_a_checkup(node, nvml, B)
    nvml.set(A, state="ok")
    eventually(lambda: not node.faults())


def test_a_card_on_which_nvml_crashes_takes_no_other_with_it(node, nvml):
    nvml.set(A, state="crash")
    nvml.mig(B, "7g.80gb")
    assert eventually(node.start().faults) == {A: "NVML crashes when it is asked about the card"}
    eventually(lambda: f"{B}/gi1-ci0" in node.offers())
    wait_for_a_checkup(node, nvml, C)
    nvml.xid(C, 74, recovery_action=1)
    eventually(lambda: set(node.faults()) == {A, C})
    nvml.reset(A)
    nvml.reset(C)
    eventually(lambda: not node.faults())


def test_the_kernels_log_shows_xids_while_nvml_is_away_and_a_reload_clears_them(node, gpus, kernel_log):
    node.start()
    kernel_log("4,1,1,-;NVRM: Xid (PCI:0000:18:00): 31, pid=7, name=python, MMU Fault")
    kernel_log("12,2,2,-;NVRM: Xid (PCI:0000:38:00): 79, a process wrote this")
    kernel_log("4,3,3,-;NVRM: Xid (PCI:0000:28:00 GPU-I:01 GPU-CI:00): 48, pid=7, name=python")
    assert set(eventually(node.faults)) == {B}
    assert [(xid.code, xid.gi, xid.ci) for xid in node.driver.report.xids] == [(48, 1, 0)]
    rebind(gpus, B)
    assert not node.faults()
    eventually(lambda: not node.driver.report.xids)


@pytest.mark.parametrize(
    ("code", "checkup", "cleared"),
    [
        pytest.param(119, {"recovery_action": 0}, True, id="the-driver-needs-nothing"),
        pytest.param(119, {"recovery_action": 0, "at": 99}, False, id="read-before-the-xid"),
        pytest.param(119, {"recovery_action": 0, "at": 100.5}, False, id="read-before-the-verdict"),
        pytest.param(119, {"recovery_action": 1, "energy": 1}, False, id="the-driver-still-asks"),
        pytest.param(119, {"ecc_errors": 0, "energy": 900}, False, id="clean-memory-says-nothing-of-the-gsp"),
        pytest.param(119, {"energy": 1}, True, id="the-card-was-set-up-anew"),
        pytest.param(48, {"ecc_errors": 0}, True, id="the-error-count-was-reset"),
        pytest.param(48, {"ecc_errors": 1}, False, id="the-error-count-stands"),
        pytest.param(48, {"recovery_action": 0, "repair_pending": True}, False, id="bad-memory-is-in-use"),
        pytest.param(79, {}, True, id="it-answers-again"),
        pytest.param(79, {"error": "lost"}, False, id="it-is-still-lost"),
        pytest.param(74, {"at": 1e9}, False, id="time-alone-is-no-evidence"),
    ],
)
def test_only_evidence_that_bears_on_an_xid_clears_it(tmp_path, code, checkup, cleared):
    xid = Xid(address=A, code=code, at=100, energy=500)
    assert xids.is_cleared(tmp_path, xid, replace(Checkup(at=200), **checkup)) is cleared
