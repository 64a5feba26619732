import pytest

from device_plugin.host.files import below
from device_plugin.host.scan import read_host
from device_plugin.model.cpus import Cpu
from device_plugin.model.device import Location
from device_plugin.model.errors import UserError
from device_plugin.simulate.sysfs import Sysfs
from tests.scanning import A, B, config_of, offers, scan


def host_of(sysfs):
    return read_host(sysfs.root, config_of())


def test_a_folder_without_sys_is_refused(tmp_path):
    with pytest.raises(UserError, match="--host-root"):
        read_host(tmp_path, config_of())


def test_an_empty_sys_is_a_host_without_devices(tmp_path):
    (tmp_path / "sys").mkdir()
    assert read_host(tmp_path, config_of()).functions == ()


@pytest.mark.parametrize("text", ["-1", "junk", None])
def test_an_unknown_numa_node_is_never_node_0(sysfs, text):
    folder = sysfs.gaudi(A, index=0, module=0)
    (folder / "numa_node").unlink()
    sysfs.write(folder, numa_node=text)
    assert offers(sysfs)[A].device.location.numa_node is None


def test_sparse_nodes_keep_their_ids_and_distances(tmp_path):
    sysfs = Sysfs(tmp_path)
    sysfs.numa({0: [(0,)], 8: [(1,)]}, distances={0: (10, 40), 8: (40, 10)})
    sysfs.gaudi(A, index=0, module=0, numa_node=8)
    found = scan(sysfs)
    assert {node.id: node.distances for node in found.numa_nodes} == {0: {0: 10, 8: 40}, 8: {0: 40, 8: 10}}
    assert found.devices[0].location.numa_node == 8


@pytest.mark.parametrize(
    ("distances", "parent", "expected"),
    [
        pytest.param((120, 80, 10), 0, 1, id="the-nearest-beats-the-parent"),
        pytest.param((80, 80, 10), 1, 1, id="a-tie-goes-to-the-parent"),
        pytest.param((80, 80, 10), -1, 0, id="then-to-the-lowest"),
    ],
)
def test_a_device_on_a_memory_node_reports_a_node_with_cpus(tmp_path, distances, parent, expected):
    sysfs = Sysfs(tmp_path)
    sysfs.numa({0: [(0,)], 1: [(1,)], 10: []}, distances={10: distances})
    sysfs.write(sysfs.nvidia(A, minor=0, numa_node=parent), numa_node=10)
    location = scan(sysfs).devices[0].location
    assert (location.numa_node, location.socket) == (expected, expected)


def test_a_plain_folder_is_placed_by_its_local_cpus(sysfs):
    sysfs.write(sysfs.devices / A, local_cpus="00000000,000000cc", **{"class": "0x030200"})
    assert host_of(sysfs).functions[0].location == Location(address=A, numa_node=1, socket=1)


@pytest.mark.parametrize(
    ("address", "root", "switches", "expected_root"),
    [
        pytest.param(A, "pci0000:10", (), "pci0000:10", id="root-port"),
        pytest.param(A, "pci0000:10", ("0000:11:00.0", "0000:13:00.0"), "pci0000:10", id="nested-switches"),
        pytest.param(
            "10000:05:00.0", "pci0000:10/0000:10:05.5/pci10000:00", ("10000:01:00.0",), "pci0000:10", id="vmd"
        ),
        pytest.param(
            "0001:00:00.0", "LNXSYSTM:00/VMBUS:00/47505500-0001/pci0001:00", (), "pci0001:00", id="hyper-v"
        ),
    ],
)
def test_the_pci_path_gives_the_root_and_the_switches(sysfs, address, root, switches, expected_root):
    sysfs.gaudi(address, index=0, module=0, root=root, switches=switches)
    location = offers(sysfs)[address].device.location
    assert (location.root, location.switches) == (expected_root, switches)


def test_five_digit_domains_come_last(sysfs):
    for index, address in enumerate(("10000:01:00.0", "ffff:01:00.0")):
        sysfs.gaudi(address, index=index, module=index)
    assert list(offers(sysfs)) == ["ffff:01:00.0", "10000:01:00.0"]


def test_offline_cpus_are_left_out(sysfs):
    sysfs.write("sys/devices/system/cpu", online="0-6")
    host = host_of(sysfs)
    assert host.numa_nodes[1].cpus == {2, 3, 6}
    assert host.cpus[5] == Cpu(id=5, core=1, l3=0, numa_node=0, socket=0)
    assert host.cpus[-1] == Cpu(id=6, core=2, l3=2, numa_node=1, socket=1)


@pytest.mark.parametrize(
    "name", ["vendor", "device", "class", "numa_node", "device_type", "status", "module_id"]
)
def test_an_unreadable_attribute_takes_out_no_card(sysfs, name):
    broken = sysfs.gaudi(A, index=1, module=0) / name
    sysfs.gaudi(B, index=0, module=1)
    broken.unlink()
    broken.mkdir()  # Unreadable even for root.
    assert {key: offer.device.attributes["index"] for key, offer in offers(sysfs).items()} == {A: 1, B: 0}


@pytest.mark.parametrize("target", ["/run", "../run", "../../../../run"])
def test_a_link_on_the_host_stays_below_the_root(tmp_path, target):
    (tmp_path / "var").mkdir()
    (tmp_path / "var/run").symlink_to(target)
    assert below(tmp_path, "/var/run/file") == tmp_path / "run/file"


def test_a_link_loop_leads_nowhere(tmp_path):
    (tmp_path / "loop").symlink_to("/loop")
    assert not below(tmp_path, "/loop/file").exists()
