import pytest

from device_plugin.host.scan import read_host
from device_plugin.model.errors import UserError
from device_plugin.node.inventory import build
from device_plugin.vendors import amd, gaudi
from tests.scanning import A, B, C, D, config_of, offers, paths, resources, scan

SWITCH = {"switches": ("0000:10:00.0",)}


def test_without_a_shared_switch_every_rdma_nic_is_offered(sysfs):
    sysfs.gaudi(A, index=0, module=0, **SWITCH)
    sysfs.nic(B, name="ib0", verbs=0)
    assert resources(sysfs)[B] == "rdma/nic"


@pytest.mark.parametrize("late", [A, B])
def test_a_late_driver_never_lets_the_storage_nic_in(sysfs, late):
    sysfs.gaudi(A, index=0, module=0, **SWITCH)
    sysfs.nic(B, name="ib0", verbs=0, **SWITCH)
    sysfs.nic(C, name="ib1", verbs=1)
    sysfs.unbind(late)
    found = scan(sysfs)
    assert found.not_offered.keys() == {late, C}
    assert [late in notice and "waits" in notice for notice in found.notices] == [True]


def test_an_ignored_family_is_shown_and_still_picks_the_nics(sysfs):
    sysfs.gaudi(A, index=0, module=0, **SWITCH)
    sysfs.nic(B, name="ib0", verbs=0, **SWITCH)
    sysfs.nic(C, name="ib1", verbs=1)
    assert resources(sysfs, "ignoreFamilies: [gaudi]") == {B: "rdma/nic"}
    assert "ignoreFamilies" in scan(sysfs, "ignoreFamilies: [gaudi]").not_offered[A]


def test_the_first_matching_pool_wins_and_the_rest_keep_their_default(sysfs):
    for n, (address, model) in enumerate({A: "NVIDIA L4", B: "NVIDIA L4", C: "NVIDIA H100"}.items()):
        sysfs.nvidia(address, minor=n, model=model, uuid=f"GPU-{n:08}-0000-0000-0000-000000000000")
    config = f"""pools:
      - {{resource: a.io/one, family: nvidia, addresses: ['{B}']}}
      - {{resource: a.io/l4, family: nvidia, models: ['*l4'], replicas: 2}}"""
    assert resources(sysfs, config) == {A: "a.io/l4", B: "a.io/one", C: "nvidia.com/gpu"}
    shared = offers(sysfs, config)[A]
    assert shared.ids == (f"{shared.device.id}::0", f"{shared.device.id}::1")


@pytest.mark.parametrize(
    ("settings", "entry", "expected"),
    [
        ("", "name: nvidia.com/gpu", [("gpu", 3), ("gpu", 3)]),
        ("renameByDefault: true,", "name: gpu, devices: 1", [("gpu.shared", 3), ("gpu", 1)]),
        ("", "name: gpu, rename: slice, devices: [1]", [("gpu", 1), ("slice", 3)]),
        ("", "name: gpu, devices: [GPU-00000001-0000-0000-0000-000000000000]", [("gpu", 3), ("gpu", 1)]),
    ],
)
def test_time_slicing_takes_nvidias_keys(sysfs, settings, entry, expected):
    for minor, address in enumerate((B, A)):
        sysfs.nvidia(address, minor=minor, uuid=f"GPU-{minor:08}-0000-0000-0000-000000000000")
    settings += f" failRequestsGreaterThanOne: true, resources: [{{{entry}, replicas: 3}}]"
    found = scan(sysfs, f"sharing: {{timeSlicing: {{{settings}}}}}").offers
    assert [(offer.resource.removeprefix("nvidia.com/"), len(offer.ids)) for offer in found] == expected
    assert all(offer.one_per_container == offer.shared for offer in found)


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ("pools: [{resource: a.io/x, family: gaudi, replicas: 2}]", "one process"),
        ("sharing: {timeSlicing: {resources: [{name: habana.ai/gaudi, replicas: 2}]}}", "one process"),
        ("sharing: {timeSlicing: {resources: [{name: amd.com/gpu, replicas: 2}]}}", "for NVIDIA"),
        ("pools: [{resource: a.io/x, family: nic, drivers: [vfio-pci], replicas: 2}]", "VFIO"),
        (f"pools: [{{resource: a.io/x, family: nic, addresses: ['{C}'], replicas: 2}}]", "VFIO"),
        ("pools: [{resource: a.io/x, family: intel}, {resource: a.io/x, family: nvidia}]", "both"),
        ("pools: [{resource: amd.com/gpu, family: gaudi}]", "both"),
    ],
)
def test_a_pool_that_cannot_work_is_refused(sysfs, config, problem):
    sysfs.gaudi(A, index=0, module=0)
    sysfs.amd(B, card=0, render=128)
    sysfs.nic(C, name="eth1")
    sysfs.vfio(C, group=1)
    with pytest.raises(UserError, match=problem):
        scan(sysfs, config)


def test_a_function_that_moves_to_vfio_leaves_a_shared_pool_alone(sysfs):
    sysfs.nic(A, name="ib0", verbs=0)
    sysfs.nic(B, name="ib1", verbs=1)
    sysfs.vfio(B, group=1)
    assert list(offers(sysfs, "pools: [{resource: rdma/shared, family: nic, replicas: 9}]")) == [A]


def test_a_cordoned_card_stays_offered_with_all_its_partitions(sysfs):
    sysfs.amd(A, card=0, render=128, partitions=2)
    found = scan(sysfs, f"cordon: ['{A}']")
    assert found.cordoned == {offer.device.key for offer in found.offers} == {f"{A}/0", f"{A}/1"}


def test_entries_that_match_nothing_get_a_notice(sysfs):
    config = f"""
      cordon: ['{D}']
      pools: [{{resource: a.io/x, family: amd}}]
      resourceList: [{{resourceName: y, selectors: {{vendors: [dead]}}}}]"""
    notices = scan(sysfs, config).notices
    assert [name in notice for name, notice in zip(("a.io/x", "intel.com/y", D), notices, strict=True)] == [
        True
    ] * 3


def test_a_family_that_fails_takes_out_no_other(sysfs, monkeypatch):
    sysfs.amd(A, card=0, render=128)
    sysfs.gaudi(B, index=0, module=0)
    monkeypatch.setattr(amd, "discover", lambda *_: 1 / 0)
    assert list(offers(sysfs)) == [B]


def test_a_card_that_left_the_bus_yields_its_id_to_the_card_that_has_it_now(sysfs):
    sysfs.intel(A, card=0, render=128)
    gone = scan(sysfs).devices
    sysfs.remove(A)
    sysfs.intel(B, card=0, render=128)
    found = build(read_host(sysfs.root, config_of()), config_of(), (*gone, *scan(sysfs).devices))
    assert [offer.device.address for offer in found.offers] == [B]


def test_a_simulated_grant_needs_nothing_of_the_real_host(sysfs):
    sysfs.gaudi(A, index=0, module=0)
    sysfs.touch(gaudi.HOOK, gaudi.NETWORK_FILE)
    real = scan(sysfs)
    grant = (
        build(read_host(sysfs.root, config_of()), config_of(), real.devices, simulated=True).offers[0].grant
    )
    assert paths(grant) == paths(real.offers[0].grant)
    assert ({node.host_path for node in grant.nodes}, grant.mounts, grant.hooks) == ({"/dev/null"}, (), ())


def test_a_card_that_has_nodes_but_cannot_be_used_gets_a_notice(sysfs):
    sysfs.nvidia(A, minor=0)
    (sysfs.root / f"proc/driver/nvidia/gpus/{A}/information").write_text("Device Minor: 0\n")
    [notice] = scan(sysfs).notices
    assert notice.startswith(f"{A} is not offered: the driver has not read its UUID yet")


def test_reserved_cpus_that_the_host_lacks_get_a_notice(sysfs):
    assert scan(sysfs, "cpu: {enabled: true, reserved: 0-1}").notices == ()
    [notice] = scan(sysfs, "cpu: {enabled: true, reserved: '1,500-501'}").notices
    assert notice.startswith("cpu.reserved names 500-501, but the online CPUs are 0-")
