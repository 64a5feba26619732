import json
import shutil

import pytest

from device_plugin.host.scan import read_host
from device_plugin.model.grant import DeviceNode, merge
from device_plugin.node.discovery import discover_function
from device_plugin.node.inventory import build
from tests.scanning import A, B, C, config_of, look, offers, paths, resources, scan

VFS = [f"0000:18:01.{n}" for n in range(8)]


def listed(selectors, more=""):
    return f"resourceList: [{{resourceName: net_a, selectors: {selectors}, {more}}}]"


def add_vfs(sysfs):
    for n, address in enumerate(VFS):
        sysfs.vf(address, parent=A, name=f"vf{n}", verbs=10 + n if n < 2 else None)


@pytest.fixture(autouse=True)
def pf(sysfs):
    return sysfs.nic(A, name="eth1", verbs=5, rdma_device="mlx5_1")


def test_a_container_gets_verbs_umad_and_rdma_cm_but_not_issm(sysfs):
    sysfs.nic(B, name="eth2", verbs=0)
    grant = merge(offer.grant for offer in reversed(scan(sysfs).offers))
    assert grant.env == {"PCIDEVICE_RDMA_NIC": f"{A},{B}"}
    assert paths(grant) == {
        f"/dev/infiniband/{n}" for n in ("uverbs5", "umad5", "uverbs0", "umad0", "rdma_cm")
    }


def test_plain_ethernet_shows_only_when_the_config_could_select_it(sysfs):
    sysfs.nic(B, name="eth2")
    assert [device.address for device in scan(sysfs).devices] == [A]
    assert resources(sysfs, "pools: [{resource: a.io/eth, family: nic, rdma: false}]") == {
        A: "rdma/nic",
        B: "a.io/eth",
    }


def test_pools_follow_the_vf_count_and_the_drivers(sysfs):
    config = """resourceList:
      - {resourceName: kernel, selectors: {pfNames: [eth1], drivers: [iavf]}}
      - {resourceName: dpdk, selectors: {drivers: [vfio-pci]}}"""

    def sizes():
        names = list(resources(sysfs, config).values())
        return names.count("intel.com/kernel"), names.count("intel.com/dpdk")

    assert sizes() == (0, 0)
    for address in VFS:
        sysfs.vf(address, parent=A)
    assert sizes() == (8, 0)
    sysfs.vfio(VFS[2], group=2)
    sysfs.vfio(VFS[5], group=5)
    assert sizes() == (6, 2)


@pytest.mark.parametrize(
    ("selectors", "indexes"),
    [
        ("{pfNames: ['eth1#0,2-3']}", [0, 2, 3]),
        (f"{{rootDevices: ['{A}#7']}}", [7]),
        ("{vendors: ['8086'], pfNames: ['eth1#0-3']}", [2, 3]),
        ("[{devices: [101E]}, {pfNames: ['eth1#6']}]", [0, 1, 6]),
        ("{isRdma: true}", [0, 1]),
        ("{linkTypes: [ether]}", list(range(8))),
        ("{linkTypes: [infiniband]}", []),
        (f"{{pciAddresses: ['{A}', '{VFS[4]}']}}", [4]),
    ],
)
def test_selectors_mean_what_they_do_in_the_sriov_plugin(sysfs, selectors, indexes):
    add_vfs(sysfs)
    found = resources(sysfs, listed(selectors))
    assert [key for key in found if found[key] == "intel.com/net_a"] == [VFS[n] for n in indexes]


def test_multus_gets_its_variables_and_device_info(sysfs):
    add_vfs(sysfs)
    sysfs.touch("/dev/vhost-net", "/dev/net/tun")
    more = f"excludeTopology: true, additionalInfo: {{'*': {{a: x, b: y}}, '{VFS[0]}': {{b: z}}}}"
    found = offers(sysfs, listed("{isRdma: true, needVhostNet: true}", more))
    env = merge(found[address].grant for address in VFS[:2]).env
    assert env["PCIDEVICE_INTEL_COM_NET_A"] == ",".join(VFS[:2])
    assert json.loads(env["PCIDEVICE_INTEL_COM_NET_A_INFO"])[VFS[0]] == {
        "generic": {"deviceID": VFS[0]},
        "rdma": {
            "uverbs": "/dev/infiniband/uverbs10",
            "umad": "/dev/infiniband/umad10",
            "rdma_cm": "/dev/infiniband/rdma_cm",
            "rdma_dev": "mlx5_10",
        },
        "vhost": {"net-mount": "/dev/vhost-net", "tun-mount": "/dev/net/tun"},
        "extra": {"a": "x", "b": "z"},
    }
    assert found[VFS[0]].grant.device_info == {"pci-address": VFS[0], "rdma-device": "mlx5_10"}
    assert found[VFS[0]].hide_topology


def test_rdma_nodes_come_only_with_is_rdma(sysfs):
    assert offers(sysfs, listed("{vendors: [15b3]}"))[A].grant.nodes == ()


@pytest.mark.parametrize(("no_iommu", "on_host"), [(False, "/dev/vfio/9"), (True, "/dev/vfio/noiommu-9")])
def test_a_vfio_function_comes_with_its_group(sysfs, no_iommu, on_host):
    sysfs.vfio(A, group=9, no_iommu=no_iommu)
    assert offers(sysfs, listed("{drivers: [vfio-pci]}"))[A].grant.nodes == (
        DeviceNode("/dev/vfio/9", on_host),
        DeviceNode("/dev/vfio/vfio", "/dev/vfio/vfio"),
    )


def test_an_iommu_group_is_offered_once_and_cordoned_whole(sysfs):
    config = listed("{drivers: [vfio-pci]}")
    sysfs.nic(B, name="eth2")
    sysfs.iommu_group(B, 9)
    sysfs.vfio(A, group=9)
    assert "Bind both" in scan(sysfs, config).not_offered[A]
    sysfs.vfio(B, group=9)
    assert list(offers(sysfs, config)) == [A]
    assert scan(sysfs, f"{config}\ncordon: ['{B}']").cordoned == {A, B}


def test_a_nic_inside_a_pod_stays_healthy_and_in_its_pool(sysfs, pf):
    text = listed("{pfNames: [eth1], isRdma: true, linkTypes: [ether]}")
    before, config = offers(sysfs, text)[A], config_of(text)
    sysfs.write(pf / "infiniband/mlx5_1/ports/1", state="1: DOWN")
    for moved in ("net/eth1", "infiniband/mlx5_1"):
        shutil.rmtree(pf / moved)
        host = read_host(sysfs.root, config)
        devices = discover_function(host, config, host.functions[0], [before.device])
        assert build(host, config, devices).offers == (before,)
        assert look(sysfs, before.device).fault is None
    assert resources(sysfs) == {A: "rdma/nic"}


def test_one_active_port_is_enough(sysfs, pf):
    device = offers(sysfs)[A].device
    sysfs.write(pf / "infiniband/mlx5_1/ports/1", state="1: DOWN")
    assert "DOWN" in look(sysfs, device).fault
    sysfs.write(pf / "infiniband/mlx5_1/ports/2", state="4: ACTIVE")
    assert look(sysfs, device).fault is None


def test_a_vf_is_judged_by_its_pfs_link(sysfs):
    parent = sysfs.nic(B, name="eth2")
    sysfs.write(sysfs.vf(C, parent=B, name="vf0") / "net/vf0", carrier=0)
    device = scan(sysfs).devices[-1]
    assert look(sysfs, device).fault is None
    sysfs.write(parent / "net/eth2", carrier=0)
    assert look(sysfs, device).fault == "its PF has no carrier"


def test_a_lost_or_reloaded_driver_is_a_fault(sysfs):
    device = offers(sysfs)[A].device
    sysfs.unbind(A)
    assert "mlx5_core" in look(sysfs, device).fault
    sysfs.nic(A, name="eth1", verbs=6)
    assert "uverbs5" in look(sysfs, device).fault


@pytest.mark.parametrize(
    "pci_id", ["15b3:1021", "1d0f:efa2", "14e4:1750", "14e4:1761", "8086:1592", "8086:159a", "1dd8:1002"]
)
def test_an_rdma_adapter_is_known_before_its_driver_loads(sysfs, pci_id):
    sysfs.function(A, pci_id, 0x020000)
    assert "waits for its driver" in scan(sysfs).not_offered[A]
