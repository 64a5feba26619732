from collections import Counter

import pytest

from device_plugin.host.scan import read_host
from device_plugin.model.errors import UserError
from device_plugin.node.inventory import build
from device_plugin.simulate import hosts
from device_plugin.simulate.hosts import write_host
from device_plugin.vendors import FAMILIES
from tests.scanning import config_of, scan

INTEL = ("gpu.intel.com/i915", "gpu.intel.com/xe")
CAPACITY = {
    "reference": {"habana.ai/gaudi": 8, "rdma/nic": 8},
    "nvidia": {"nvidia.com/gpu": 8, "rdma/nic": 8},
    "amd": {"amd.com/gpu": 8, "rdma/nic": 8},
    "intel": dict.fromkeys(INTEL, 2),
    "mixed": {"habana.ai/gaudi": 2, "nvidia.com/gpu": 2, "amd.com/gpu": 3, "rdma/nic": 2}
    | dict.fromkeys(INTEL, 1),
    "large": {"nvidia.com/gpu": 64, "rdma/nic": 64},
    "empty": {},
}


@pytest.mark.parametrize("name", hosts.HOSTS)
def test_a_made_up_host_offers_healthy_devices_with_nodes_of_their_own(tmp_path, name):
    found, host = scan(write_host(name, tmp_path)), read_host(tmp_path, config_of())
    assert Counter(offer.resource for offer in found.offers) == CAPACITY[name]
    assert len(found.offers) + len(found.not_offered) == len(found.devices)
    assert found.notices == ()
    nodes = [node for device in found.devices for node in device.nodes]
    assert len(nodes) == len(set(nodes))
    assert all((tmp_path / node[1:]).exists() for node in nodes)
    assert not any(FAMILIES[o.device.family].health(host, o.device, {}).fault for o in found.offers)


def test_devices_that_left_the_bus_stay_in_their_pools(tmp_path):
    sysfs = write_host("mixed", tmp_path)
    before = scan(sysfs)
    for address in {device.address for device in before.devices}:
        sysfs.remove(address)
    assert build(read_host(tmp_path, config_of()), config_of(), before.devices).offers == before.offers


@pytest.mark.parametrize(("online", "cpus"), [({0}, [{0}, set()]), ({0, 1, 2, 5}, [{0, 2}, {1, 5}])])
def test_real_cpus_alternate_between_the_nodes(tmp_path, monkeypatch, online, cpus):
    monkeypatch.setattr(hosts, "read_list", lambda _: online)
    found = scan(write_host("reference", tmp_path, real_cpus=True))
    assert [node.cpus for node in found.numa_nodes] == cpus
    assert {offer.device.location.numa_node for offer in found.offers} == {n for n in (0, 1) if cpus[n]}


def test_an_edit_outlives_a_restart_but_not_a_change_of_host(tmp_path):
    status = tmp_path / "sys/class/accel/accel0/device/status"
    write_host("reference", tmp_path)
    status.write_text("Disabled")
    write_host("reference", tmp_path)
    assert status.read_text() == "Disabled"
    assert scan(write_host("empty", tmp_path)).devices == ()


def test_another_host_is_never_overwritten(sysfs):
    with pytest.raises(UserError, match="not made up here"):
        write_host("empty", sysfs.root)


def test_an_unknown_name_lists_the_hosts(tmp_path):
    with pytest.raises(UserError, match="reference, nvidia"):
        write_host("gaudi", tmp_path)
