import pytest

from tests.rig import eventually
from tests.scanning import A, B, C, D, paths

MIXED = "nvidia: {migStrategy: mixed}"


def ids(node, address):
    return [offer.device.id for offer in node.offers().values() if offer.device.address == address]


def test_a_card_with_mig_on_and_no_instances_offers_nothing_and_says_why(node, nvml):
    nvml.mig(A)
    uuids = nvml.mig(B, "2g.20gb", "2g.20gb", "2g.20gb")
    node.start()
    assert (ids(node, A), ids(node, B)) == ([], uuids)
    assert "MIG is on and it has no instances" in node.scan().not_offered[A]
    assert {offer.resource for offer in node.offers().values()} == {"nvidia.com/gpu"}


@pytest.mark.parametrize(
    ("profile", "resource"),
    [
        ("1g.10gb", "nvidia.com/mig-1g.10gb"),
        ("1g.10gb+me", "nvidia.com/mig-1g.10gb.me"),
        ("3g.40gb", "nvidia.com/mig-3g.40gb"),
        ("1c.3g.40gb", "nvidia.com/mig-1c.3g.40gb"),
        ("7g.80gb", "nvidia.com/mig-7g.80gb"),
    ],
)
def test_mixed_names_are_nvidias(node, nvml, profile, resource):
    nvml.mig(A, profile)
    found = node.start(MIXED).offers()
    assert found[f"{A}/gi1-ci0"].resource == resource
    assert found[f"{A}/gi1-ci0"].device.attributes["profile"] == profile
    assert found[B].resource == "nvidia.com/gpu"


def test_a_slice_gets_its_own_two_nodes_and_its_cards(node, nvml):
    _, uuid = nvml.mig(D, "3g.40gb", "1g.10gb")
    offer = node.start().offers()[f"{D}/gi2-ci0"]
    caps = ("/dev/nvidia-caps/nvidia-cap156", "/dev/nvidia-caps/nvidia-cap157")
    assert (offer.device.nodes, offer.device.location.numa_node) == (caps, 1)
    shared = {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}
    assert paths(offer.grant) == {*caps, "/dev/nvidia1", *shared}
    assert offer.grant.env == {"NVIDIA_VISIBLE_DEVICES": uuid}
    attributes = offer.device.attributes
    assert (attributes["uuid"], attributes["parentUUID"]) == (uuid, "GPU-d")
    assert attributes["memoryBytes"] == 9984 << 20


def test_the_strategy_none_ignores_mig(node, nvml):
    nvml.mig(A, "3g.40gb")
    assert set(node.start("nvidia: {migStrategy: none}").offers()) == {A, B, C, D}


def test_changes_are_followed_without_a_restart(node, nvml):
    node.start()
    for profiles in (("3g.40gb", "3g.40gb"), ("1g.10gb", "2g.20gb"), ()):
        uuids = nvml.mig(A, *profiles)
        eventually(lambda uuids=uuids: ids(node, A) == uuids)
    nvml.mig(A, on=False)
    eventually(lambda: ids(node, A) == ["GPU-a"])


def test_a_change_while_nvml_is_closed_offers_nothing_stale(node, nvml):
    nvml.mig(A, "3g.40gb")
    node.start().label({"nvidia.com/gpu.deploy.device-plugin": "paused-for-mig-change"})
    eventually(lambda: not nvml.is_open())
    nvml.mig(A)
    eventually(lambda: not node.driver.report.cards[A].slices)
    first, second = nvml.mig(A, "7g.80gb"), nvml.mig(B, "7g.80gb")
    assert set(node.offers()) == {C, D}
    node.label({})
    eventually(lambda: (ids(node, A), ids(node, B)) == (first, second))
