"""NVLink, NVSwitch fabrics and IMEX."""

import pytest

from device_plugin.placement.devices import Layout
from tests.nvidia.conftest import MINORS
from tests.rig import eventually
from tests.scanning import A, B, C, D

SWITCH = "0000:05:00.0"
CLUSTER = "0123456789abcdef0123456789abcdef"


@pytest.fixture
def switched(gpus, nvml):
    gpus.function(SWITCH, "10de:22a3", 0x068000, driver="nvidia-nvswitch")
    for address in nvml.addresses:
        nvml.set(address, links=(SWITCH,) * 18, fabric=3)
    return nvml


def fabric(node):
    return {key: (offer.device.island, offer.device.links) for key, offer in node.offers().items()}


def test_bridged_cards_share_an_island_and_are_chosen_together(node, sysfs, make_nvml):
    sysfs.cpus(nodes=4, cores_per_node=1)
    for number, (address, minor) in enumerate(MINORS.items()):
        sysfs.nvidia(address, minor=minor, uuid=f"GPU-{number}", numa_node=number)
    nvml = make_nvml(sysfs.root)
    nvml.bridge(A, B)
    nvml.bridge(C, D, 4)
    assert fabric(node.start()) == {
        A: (f"nvlink-{A}", {B: 12}),
        B: (f"nvlink-{A}", {A: 12}),
        C: (f"nvlink-{C}", {D: 4}),
        D: (f"nvlink-{C}", {C: 4}),
    }
    chosen = Layout(node.scan().offers).choose("nvidia.com/gpu", 2, ["GPU-1", "GPU-2", "GPU-3"])
    assert set(chosen) == {"GPU-2", "GPU-3"}


def test_a_mesh_is_one_island(node, nvml):
    nvml.bridge(B, D, 2)
    nvml.bridge(D, C, 1)
    nvml.set(A, links=("-",) * 12)  # It could take a bridge, and has none.
    assert fabric(node.start()) == {
        A: (None, {}),
        B: (f"nvlink-{B}", {D: 2}),
        C: (f"nvlink-{B}", {D: 1}),
        D: (f"nvlink-{B}", {B: 2, C: 1}),
    }


def test_a_link_that_only_one_end_reports_still_gives_a_pair(node, nvml):
    nvml.set(A, links=(B,))
    found = fabric(node.start())
    assert (found[A], found[B]) == ((f"nvlink-{A}", {B: 1}), (f"nvlink-{A}", {}))
    chosen = Layout(node.scan().offers).choose("nvidia.com/gpu", 2, [f"GPU-{name}" for name in "abcd"])
    assert set(chosen) == {"GPU-a", "GPU-b"}


def test_a_switch_fabric_favours_no_pair(node, switched):
    assert fabric(node.start()) == {address: (None, {}) for address in (A, B, C, D)}
    assert node.scan().labels == {}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        pytest.param({"fabric": 1}, "not ready", id="not-started"),
        pytest.param({"fabric": 2}, "not ready", id="in-progress"),
        pytest.param({"fabric_status": 999}, "could not join", id="failed"),
        pytest.param({"fabric": 0, "links": ("-",) * 12}, "start nvidia-fabricmanager", id="before-hopper"),
    ],
)
def test_a_card_is_offered_once_its_fabric_is_ready(node, switched, fields, reason):
    switched.set(A, **fields)
    assert set(node.start().offers()) == {B, C, D}
    assert reason in node.scan().not_offered[A]
    switched.set(A, fabric=3, fabric_status=0, links=(SWITCH,) * 18)
    eventually(lambda: A in node.offers())


def test_cards_behind_a_switch_wait_for_an_installed_nvml(node, switched):
    switched.start = "9"
    switched.save()
    assert not node.start().offers()
    assert "whether its NVSwitch fabric is ready" in node.scan().not_offered[A]


def test_the_nvlink_domain_becomes_labels_only_if_the_cards_agree(node, switched):
    for address in switched.addresses:
        switched.set(address, cluster=CLUSTER, clique=7)
    assert node.start().scan().labels == {
        "nvidia.com/gpu.clusteruuid": "01234567-89ab-cdef-0123-456789abcdef",
        "nvidia.com/gpu.cliqueid": "7",
    }
    switched.set(D, clique=8)
    eventually(lambda: "different NVLink domains" in node.notices())
    assert node.scan().labels == {}


def test_imex_without_its_device_says_why_and_gpus_are_served(node, gpus):
    gpus.write(
        "proc", devices="Character devices:\n195 nvidia\n\nBlock devices:\n7 nvidia-caps-imex-channels"
    )
    found = node.start("nvidia: {imex: true}").scan()
    assert (found.imex_major, len(found.offers)) == (None, 4)
    assert "no IMEX channel is offered" in node.notices()
    gpus.write("proc", devices="Character devices:\n195 nvidia\n234 nvidia-caps-imex-channels")
    eventually(lambda: node.scan().imex_major == 234)
    assert "IMEX" not in node.notices()
    node.start("nvidia: {imex: false}")
    eventually(lambda: node.scan().imex_major is None)
