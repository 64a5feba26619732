"""Discovery and grants with no NVIDIA library at all."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from device_plugin.model.grant import DeviceNode, Mount, merge
from device_plugin.simulate.sysfs import Sysfs
from tests.scanning import A, B, C, D, look, offers, paths, scan

SHARED = {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}


def information(sysfs, address):
    return sysfs.root / "proc/driver/nvidia/gpus" / address / "information"


@settings(max_examples=10)
@given(st.permutations(range(4)), st.permutations("abcd"))
def test_each_uuid_leads_to_its_own_minor(tmp_path_factory, minors, names):
    sysfs = Sysfs(tmp_path_factory.mktemp("host"))
    sysfs.cpus()
    cards = list(zip((A, B, C, D), minors, names, strict=True))
    for address, minor, name in cards:
        sysfs.nvidia(address, minor=minor, uuid=f"GPU-{name}")
    found = offers(sysfs)
    for address, minor, name in cards:
        offer = found[address]
        assert (offer.resource, offer.ids) == ("nvidia.com/gpu", (f"GPU-{name}",))
        assert paths(offer.grant) == {f"/dev/nvidia{minor}", *SHARED}
        assert offer.grant.env == {"NVIDIA_VISIBLE_DEVICES": f"GPU-{name}"}
        assert look(sysfs, offer.device).fault is None


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        pytest.param("GPU UUID", "Video BIOS", "nvidia-persistenced", id="no-uuid"),
        pytest.param("GPU-a", "GPU-????????-????", "nvidia-persistenced", id="question-marks"),
        pytest.param("GPU-a", "GPU-a,GPU-b", "nvidia-persistenced", id="not-a-uuid"),
        pytest.param("Excluded:\t No", "Excluded:\t Yes", "NVreg_ExcludedGpus", id="excluded"),
        pytest.param("Minor: \t 2", "Minor: \t two", "no device minor", id="no-minor"),
    ],
)
def test_a_card_that_cannot_be_named_says_why_and_the_rest_are_offered(gpus, old, new, reason):
    file = information(gpus, A)
    file.write_text(file.read_text().replace(old, new))
    assert set(offers(gpus)) == {B, C, D}
    assert reason in scan(gpus).not_offered[A]


def test_cards_without_the_driver_say_what_they_wait_for(gpus):
    gpus.unbind(A)
    gpus.vfio(B, group=7)
    reasons = scan(gpus).not_offered
    assert "load the nvidia module" in reasons[A]
    assert "bound to vfio-pci" in reasons[B]
    assert set(offers(gpus)) == {C, D}


def test_switches_and_audio_functions_are_no_gpus(gpus):
    gpus.function("0000:05:00.0", "10de:22a3", 0x068000, driver="nvidia-nvswitch")
    gpus.function("0000:18:00.1", "10de:1aef", 0x040300)
    assert [device.address for device in scan(gpus).devices] == [A, B, C, D]
    assert set(offers(gpus)) == {A, B, C, D}


def test_a_gpu_that_only_procfs_names_is_shown(sysfs):
    sysfs.write("sys/bus/pci/devices/0004:05:00.0", **{"class": "0x030200"})
    sysfs.write("proc/driver/nvidia/gpus/0004:05:00.0", numa_status="Node: 255")
    (device,) = scan(sysfs).devices
    assert (device.address, device.family, device.kind) == ("0004:05:00.0", "nvidia", "gpu")
    assert device.unusable


def test_a_split_card_is_not_offered_whole_without_nvml(gpus):
    gpus.write("proc/driver/nvidia/capabilities/gpu2/mig/gi1/ci0", access="DeviceFileMinor: 283")
    gpus.write("proc/driver/nvidia/capabilities/gpu0/mig")  # Every card has this folder.
    assert set(offers(gpus)) == {B, C, D}
    assert "waiting for NVML" in scan(gpus).not_offered[A]


def test_shared_nodes_are_given_only_where_they_exist(gpus):
    (gpus.root / "dev/nvidia-uvm-tools").unlink()
    gpus.touch("/dev/nvidia-modeset")
    assert set(offers(gpus)[B].grant.nodes) == {
        DeviceNode(f"/dev/nvidia{name}", f"/dev/nvidia{name}") for name in ("0", "ctl", "-uvm", "-modeset")
    }


def test_volume_mounts_name_the_cards_by_mounts(gpus):
    found = offers(gpus, "nvidia: {deviceListStrategy: volume-mounts}")
    grant, folder = merge([found[A].grant, found[B].grant]), "/var/run/nvidia-container-devices"
    assert grant.env == {"NVIDIA_VISIBLE_DEVICES": folder}
    assert grant.mounts == (Mount(f"{folder}/GPU-b", "/dev/null"), Mount(f"{folder}/GPU-a", "/dev/null"))
