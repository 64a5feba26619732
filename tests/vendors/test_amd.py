import shutil
import types

import pytest

from device_plugin.vendors import amd
from tests.scanning import A, B, C, look, offers, paths, resources, scan


def test_a_card_waits_for_its_driver_and_is_then_offered(sysfs):
    sysfs.function(A, "1002:74a1", 0x120000)
    waiting = scan(sysfs)
    assert waiting.offers == ()
    assert "waits for the amdgpu driver" in waiting.notices[0]
    sysfs.amd(A, card=3, render=136)
    offer = offers(sysfs)[A]
    assert (offer.resource, offer.ids, offer.grant.env) == ("amd.com/gpu", (A,), {})
    assert paths(offer.grant) == {"/dev/dri/renderD136", "/dev/dri/card3", "/dev/kfd"}
    assert scan(sysfs).notices == ()


def test_each_of_64_partitions_has_its_own_render_node_and_its_cards_numa_node(sysfs):
    expected = {}
    for card in range(8):
        address, first = f"0000:{0x20 + 8 * card:02x}:00.0", (card + 3) % 8 * 8
        sysfs.amd(address, card=first, render=128 + first, partitions=8, numa_node=card // 4)
        expected |= {f"{address}/{n}": (f"/dev/dri/renderD{128 + first + n}", card // 4) for n in range(8)}
    found = offers(sysfs)
    assert {key: (o.device.nodes[0], o.device.location.numa_node) for key, o in found.items()} == expected
    assert len({offer.ids for offer in found.values()}) == 64


def test_a_platform_device_that_kfd_does_not_list_is_no_partition(sysfs):
    sysfs.amd(A, card=0, render=128)
    sysfs.drm(sysfs.root / "sys/devices/platform/amdgpu_xcp_0", 1, 129)
    assert list(offers(sysfs)) == [A]


def test_without_kfd_a_whole_card_is_offered_and_a_split_one_says_why_not(sysfs):
    sysfs.amd(A, card=0, render=128)
    sysfs.amd(B, card=8, render=136, partitions=2)
    shutil.rmtree(sysfs.root / "sys/devices/virtual/kfd")
    assert list(offers(sysfs)) == [A]
    assert "KFD" in scan(sysfs).not_offered[B]


def test_cards_of_one_hive_are_one_island(sysfs):
    for n, (address, hive) in enumerate({A: 2**63 + 1, B: 0, C: 2**63 + 1}.items()):
        sysfs.amd(address, card=n, render=128 + n, hive=hive)
    a, b, c = (device.island for device in scan(sysfs).devices)
    assert a == c != b is None


def test_a_pool_can_select_a_partition_mode(sysfs):
    sysfs.amd(A, card=0, render=128)
    sysfs.amd(B, card=8, render=136, partitions=2)
    config = "pools: [{resource: amd.com/dpx_nps1, family: amd, models: ['*dpx_nps1']}]"
    assert resources(sysfs, config) == {
        A: "amd.com/gpu",
        f"{B}/0": "amd.com/dpx_nps1",
        f"{B}/1": "amd.com/dpx_nps1",
    }


@pytest.mark.parametrize(
    ("texts", "faults"),
    [
        pytest.param(["ue: 2\nce: 0", "ue: 2\nce: 90"], [False, False], id="old-and-corrected-errors"),
        pytest.param(
            ["ue: 2", "ue: 3", "ue: 3", "ue: 0", "ue: 1"], [False, True, True, False, True], id="rise"
        ),
        pytest.param(["ue: 0", "ue: 1", "Query currently inaccessible"], [False, True, True], id="no-answer"),
    ],
)
def test_only_a_rise_in_uncorrectable_errors_is_a_fault(sysfs, texts, faults):
    folder = sysfs.amd(A, card=0, render=128)
    device, memory, seen = offers(sysfs)[A].device, {}, []
    for text in texts:
        sysfs.write(folder / "ras", umc_err_count=text)
        reading = look(sysfs, device, memory)
        memory = reading.memory
        seen.append(bool(reading.fault))
    assert seen == faults


def test_a_lost_driver_takes_out_every_partition_of_that_card_alone(sysfs):
    sysfs.amd(A, card=0, render=128, partitions=2)
    sysfs.amd(B, card=8, render=136, partitions=2)
    devices = scan(sysfs).devices
    sysfs.unbind(A)
    assert [bool(look(sysfs, device).fault) for device in devices] == [True, True, False, False]


@pytest.mark.parametrize(
    ("target", "integrated"),
    [(90402, False), (100304, False), (120001, False), (100306, True), (110003, True), (110503, True)],
)
def test_a_processors_own_graphics_need_a_pool(sysfs, target, integrated):
    sysfs.amd(A, card=0, render=128)
    properties = sysfs.root / "sys/class/kfd/kfd/topology/nodes/1/properties"
    properties.write_text(properties.read_text().replace("90402", str(target)))
    assert resources(sysfs) == ({} if integrated else {A: "amd.com/gpu"})
    assert resources(sysfs, "pools: [{resource: a.io/gpu, family: amd}]") == {A: "a.io/gpu"}


def test_a_cards_partitions_share_one_reading_of_its_error_counts(sysfs, monkeypatch):
    now = 0.0
    monkeypatch.setattr(amd, "time", types.SimpleNamespace(monotonic=lambda: now))
    folder = sysfs.amd(A, card=0, render=128, partitions=8)
    first, *others = (offer.device for offer in offers(sysfs).values())
    memory = look(sysfs, first).memory
    sysfs.write(folder / "ras", umc_err_count="ue: 1\nce: 0")
    assert [look(sysfs, device, memory).fault for device in others] == [None] * 7
    now += amd.SHARING_SECONDS
    assert all("1 in umc" in look(sysfs, device, memory).fault for device in (first, *others))
