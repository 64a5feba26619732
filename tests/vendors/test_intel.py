import pytest

from tests.scanning import A, look, offers, paths, resources, scan


@pytest.mark.parametrize("driver", ["i915", "xe"])
def test_a_card_has_the_names_and_files_of_intels_plugin(sysfs, driver):
    sysfs.intel(A, card=2, render=131, driver=driver)
    offer = offers(sysfs)[A]
    assert (offer.resource, offer.ids) == (f"gpu.intel.com/{driver}", ("card2-0",))
    assert paths(offer.grant) == {"/dev/dri/card2", "/dev/dri/renderD131"}
    assert [mount.path for mount in offer.grant.mounts] == [
        f"/dev/dri/by-path/pci-{A}-{kind}" for kind in ("card", "render")
    ]


def test_an_integrated_gpu_needs_a_pool(sysfs):
    address = "0000:00:02.0"
    sysfs.intel(address, card=0, render=128)
    assert "pool" in scan(sysfs).not_offered[address]
    config = "pools: [{resource: gpu.intel.com/i915, family: intel, replicas: 2}]"
    assert offers(sysfs, config)[address].ids == ("card0-0", "card0-1")


def test_a_card_with_virtual_functions_is_not_offered_whole(sysfs):
    sysfs.write(sysfs.intel(A, card=0, render=128), sriov_numvfs=2)
    assert resources(sysfs) == {}


def test_survivability_mode_and_a_lost_driver_are_faults(sysfs):
    folder = sysfs.intel(A, card=0, render=128, driver="xe")
    device = offers(sysfs)[A].device
    assert look(sysfs, device).fault is None
    sysfs.unbind(A)
    assert "unloaded" in look(sysfs, device).fault
    sysfs.write(folder, survivability_mode="Boot")
    assert "firmware" in look(sysfs, device).fault
    assert "firmware" in scan(sysfs).not_offered[A]
