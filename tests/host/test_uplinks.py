import struct

import pytest

from device_plugin.host.multipath import hop_indexes
from device_plugin.host.scan import read_host
from tests.scanning import A, B, C, D, config_of, resources, scan


@pytest.fixture(autouse=True)
def three_nics(sysfs):
    for number, address in enumerate((A, B, C)):
        sysfs.nic(address, name=f"eth{number}", verbs=number)


def uplinks(sysfs, *addresses):
    return read_host(sysfs.root, config_of(), node_addresses=addresses).uplinks


def test_every_default_route_counts_and_no_other(sysfs):
    sysfs.route("eth0")
    sysfs.route("eth1", "::/0")
    sysfs.route("lo", "::/0")
    sysfs.route("eth2", "10.0.0.0/8")
    sysfs.route("eth2", "fd00::/64")
    assert uplinks(sysfs) == {A, B}


def test_the_route_is_followed_through_a_bridge_a_vlan_and_a_bond(sysfs):
    sysfs.bond("bond0", "eth0", "eth2")
    sysfs.vlan("bond0.7", "bond0")
    sysfs.bond("br0", "bond0.7")
    sysfs.route("br0")
    assert uplinks(sysfs) == {A, C}


def test_an_open_vswitch_bridge_takes_its_ports(sysfs):
    sysfs.vlan("br-ex")
    sysfs.bond("ovs-system", "br-ex", "eth1")
    sysfs.route("br-ex")
    assert uplinks(sysfs) == {B}


def test_the_nodes_addresses_find_their_interfaces(sysfs):
    sysfs.route("eth0", "10.0.0.0/8")
    sysfs.route("eth1", "10.1.0.0/24")
    sysfs.append("proc/net/if_inet6", f"fd00{'0' * 27}5 04 40 00 80     eth2")
    assert uplinks(sysfs, "10.1.0.5", "fd00::5", "node-1") == {B, C}


def test_rails_on_the_nodes_own_subnet_are_not_uplinks(sysfs):
    for name in ("eth0", "eth1", "eth2"):
        sysfs.route(name, "10.1.0.0/24")
    sysfs.route("eth1")
    assert uplinks(sysfs, "10.1.0.5") == {B}


def test_a_function_whose_master_is_the_uplink_is_withheld_with_it(sysfs):
    sysfs.vf(D, parent=B, name="vf0", verbs=7)
    sysfs.link(sysfs.interface("vf0") / "master", sysfs.interface("eth0"))
    sysfs.route("eth0")
    config = "{pools: [{resource: a.io/vf, family: nic, virtualFunctions: true}], resourceList: [%s]}"
    config %= "{resourceName: vf, selectors: {pfNames: [eth0, eth1]}}"
    assert resources(sysfs, config) == {B: "rdma/nic", C: "rdma/nic"}
    assert all("uplink" in scan(sysfs, config).not_offered[address] for address in (A, D))


def test_a_pool_offers_the_uplink_only_by_its_address(sysfs):
    sysfs.route("eth0")
    assert A not in resources(sysfs, "pools: [{resource: a.io/nic, family: nic}]")
    assert A in resources(sysfs, f"pools: [{{resource: a.io/nic, family: nic, addresses: ['{A}']}}]")


@pytest.mark.parametrize(
    ("kind", "prefix_length", "expected"),
    [
        pytest.param(24, 0, [3, 7], id="default-route"),
        pytest.param(24, 4, [], id="another-route"),
        pytest.param(2, 0, [], id="error"),
    ],
)
def test_every_hop_of_the_kernels_multipath_default_route_counts(kind, prefix_length, expected):
    hops = b"".join(struct.pack("=HBBi HH4x", 16, 0, 0, index, 8, 5) for index in (3, 7))
    attributes = struct.pack("=HHB3x HH", 5, 20, 1, 4 + len(hops), 9) + hops
    headers = struct.pack("=IHHII BB10x", 28 + len(attributes), kind, 0, 0, 0, 2, prefix_length)
    assert hop_indexes(headers + attributes) == expected
