"""The host and the config change under a running agent."""

import json
import os

import grpc
import pytest

from device_plugin.vendors.gaudi import HOOK
from tests.rig import GAUDI, NIC, Rig, card, eventually


def unhealthy(kubelet, resource=GAUDI):
    return set(kubelet.lists.get(resource, ())) - kubelet.healthy(resource)


def test_a_broken_card_alone_is_unhealthy_and_returns_by_itself(rig):
    kubelet = rig.start_agent()
    rig.set_status(card("3c"), "Needs reset")
    kubelet.wait(lambda: unhealthy(kubelet) == {card("3c")})
    with pytest.raises(grpc.RpcError, match="is unhealthy: its status is 'Needs reset'"):
        kubelet.allocate(GAUDI, [card("3c")])
    rig.set_status(card("3c"), "Operational")
    kubelet.wait(lambda: not unhealthy(kubelet))


def test_a_card_off_the_bus_stays_listed_over_our_restart_and_the_rest_are_served(rig):
    kubelet = rig.start_agent()
    rig.scanner.scan_now()
    rig.sysfs.remove(card("bb"))
    kubelet.wait(lambda: unhealthy(kubelet) == {card("bb")})
    rig.stop_agent()
    rig.start_agent()
    assert unhealthy(kubelet) == {card("bb")}
    assert kubelet.lists[GAUDI][card("bb")].topology.nodes[0].ID == 1
    for size in range(1, 8):
        assert len(set(kubelet.prefer(GAUDI, sorted(kubelet.free(GAUDI)), size))) == size


def test_a_hung_read_stalls_no_other_card_and_no_call(rig):
    kubelet = rig.start_agent()
    status = rig.sysfs.folder(card("18")) / "status"
    os.mkfifo(status.with_name("hang"))
    hang = os.open(status.with_name("hang"), os.O_RDWR)
    status.with_name("hang").replace(status)
    try:
        rig.set_status(card("db"), "Disabled")
        kubelet.wait(lambda: card("db") in unhealthy(kubelet))
        kubelet.pre_start(GAUDI, kubelet.admit("pod", {GAUDI: 1})[GAUDI].ids)
        kubelet.wait(lambda: unhealthy(kubelet) == {card("18"), card("db")})
    finally:
        status.unlink()
        os.close(hang)


def test_a_card_that_is_plugged_in_is_offered(rig):
    kubelet = rig.start_agent()
    rig.sysfs.gaudi(card("f0"), index=8, module=8, numa_node=1)
    kubelet.wait(lambda: card("f0") in kubelet.healthy(GAUDI))


def test_after_a_renumbering_a_container_gets_its_own_card_or_is_refused(rig):
    kubelet = rig.start_agent()
    moved, unmoved = kubelet.allocate(GAUDI, [card("18")]), kubelet.allocate(GAUDI, [card("3c")])
    kubelet.record("moved", {GAUDI: moved})
    kubelet.record("unmoved", {GAUDI: unmoved})
    for address in (card("18"), card("9a")):
        rig.sysfs.unbind(address)
    rig.sysfs.gaudi(card("18"), index=1, module=6, verbs=3)
    rig.sysfs.gaudi(card("9a"), index=0, module=2, verbs=4)
    kubelet.pre_start(GAUDI, unmoved.ids)
    with pytest.raises(grpc.RpcError, match=r"renumbered.*/dev/accel/accel0 is no longer its own"):
        kubelet.pre_start(GAUDI, moved.ids)


def test_a_cordon_withholds_a_free_card_and_leaves_a_held_one_until_its_pod_ends(rig):
    kubelet = rig.start_agent()
    kubelet.record("pod", {GAUDI: kubelet.allocate(GAUDI, [card("18")])})
    rig.reconfigure({"cordon": [card("18"), "0000:9A:00.0"]})
    kubelet.wait(lambda: unhealthy(kubelet) == {card("9a")})
    assert len(kubelet.lists[GAUDI]) == 8
    kubelet.pre_start(GAUDI, [card("18")])
    kubelet.remove("pod")
    kubelet.wait(lambda: unhealthy(kubelet) == {card("18"), card("9a")})


def test_a_held_card_keeps_its_old_name_through_a_change_of_pools(rig):
    kubelet = rig.start_agent()
    kubelet.record("pod", {GAUDI: kubelet.allocate(GAUDI, [card("18")])})
    rig.reconfigure({"pools": [{"resource": "example.com/card", "family": "gaudi"}]})
    kubelet.wait(lambda: len(kubelet.lists[GAUDI]) == 1 and len(kubelet.healthy("example.com/card")) == 7)
    with pytest.raises(grpc.RpcError, match="held by container main of pod pod"):
        kubelet.allocate("example.com/card", [card("18")])
    rig.stop_agent()
    assert rig.start_agent().healthy(GAUDI) == {card("18")}
    kubelet.remove("pod")
    kubelet.wait(lambda: GAUDI not in kubelet.lists and len(kubelet.healthy("example.com/card")) == 8)


def test_a_card_that_a_pod_has_whole_is_not_shared_under_it():
    gpu = "nvidia.com/gpu"
    with Rig("nvidia") as rig:
        kubelet = rig.start_agent()
        (whole,) = kubelet.admit("pod", {gpu: 1})[gpu].ids
        rig.reconfigure({"sharing": {"timeSlicing": {"resources": [{"name": gpu, "replicas": 2}]}}})
        kubelet.wait(lambda: len(kubelet.free(gpu)) == 14)
        assert {id for id in kubelet.healthy(gpu) if id.startswith(whole)} == {whole}


def test_a_configmap_swap_is_followed_and_a_bad_edit_keeps_the_last_good_config(rig):
    def publish(version, text):
        (rig.folder / version).mkdir()
        (rig.folder / version / "config.yaml").write_text(text)
        (rig.folder / "..data_tmp").symlink_to(version)
        (rig.folder / "..data_tmp").replace(rig.folder / "..data")

    publish("1", "")
    rig.config_file.unlink()
    rig.config_file.symlink_to("..data/config.yaml")
    kubelet = rig.start_agent()
    publish("2", "cordon: [0000:18:00.0]")
    kubelet.wait(lambda: unhealthy(kubelet) == {card("18")})
    for version, text, words in (("3", "cordn: []", "'cordon'"), ("4", "topologyFile: /no.xml", "no.xml")):
        publish(version, text)
        eventually(lambda words=words: words in " ".join(rig.node.snapshot().notices))
        assert rig.node.snapshot().config.cordon == (card("18"),)
    publish("5", "")
    kubelet.wait(lambda: not unhealthy(kubelet))
    eventually(lambda: not rig.node.snapshot().notices)


def test_pools_follow_virtual_functions_and_multus_gets_their_files():
    entries = [{"resourceName": name, "selectors": {"drivers": [name]}} for name in ("iavf", "vfio-pci")]
    with Rig("empty", {"resourceList": entries}) as rig:
        rig.sysfs.nic(card("60"), name="pf0")
        kubelet = rig.start_agent()
        vfs = [f"0000:60:02.{number}" for number in range(8)]
        for vf in vfs:
            rig.sysfs.vf(vf, parent=card("60"), name=f"v{vf[-1]}")
        kubelet.wait(lambda: kubelet.healthy("intel.com/iavf") == set(vfs))
        for group, vf in enumerate(vfs[:2]):
            rig.sysfs.vfio(vf, group=group)
        kubelet.wait(lambda: set(kubelet.lists["intel.com/iavf"]) == set(vfs[2:]))
        kubelet.wait(lambda: kubelet.healthy("intel.com/vfio-pci") == set(vfs[:2]))
        info = json.loads((rig.paths.device_info_dir / f"intel.com-iavf-{vfs[5]}-device.json").read_text())
        assert info == {"type": "pci", "version": "1.1.0", "pci": {"pci-address": vfs[5]}}


def test_the_gaudi_hook_reaches_the_runtime_through_cdi(rig):
    rig.sysfs.touch(HOOK)
    got = rig.start_agent().admit("pod", {GAUDI: 2, NIC: 1})
    (named,) = got[GAUDI].answer.cdi_devices
    spec = json.loads((rig.paths.cdi_dir / "dra.numa-hooks.json").read_text())
    (device,) = spec["devices"]
    assert named.name == f"{spec['kind']}={device['name']}"
    assert device["containerEdits"]["hooks"][0]["path"] == HOOK
    assert not got[NIC].answer.cdi_devices


def test_one_unit_gives_every_working_nic_and_holds_them_all():
    nics = [card("19"), card("3d"), card("9b")]
    pool = {"resource": "rdma/all", "family": "nic", "addresses": nics, "replicas": 2, "everyDevice": True}
    with Rig(config={"pools": [pool], "cordon": nics[2:]}) as rig:
        kubelet = rig.start_agent()
        got = kubelet.admit("pod", {"rdma/all": 1})["rdma/all"]
        assert got.answer.envs["PCIDEVICE_RDMA_ALL"] == ",".join(nics[:2])
        assert len(kubelet.admit("second", {"rdma/all": 1})["rdma/all"].answer.devices) == 5
        rig.node.refresh()
        rig.reconfigure({})
        kubelet.wait(lambda: len(kubelet.lists[NIC]) == 8 and unhealthy(kubelet, NIC) == set(nics[:2]))
        kubelet.pre_start("rdma/all", got.ids)


def test_one_unit_leaves_out_a_nic_that_an_older_pod_has_to_itself(rig):
    kubelet, nics = rig.start_agent(), [card("19"), card("3d")]
    kubelet.record("old", {NIC: kubelet.allocate(NIC, nics[:1])})
    pool = {"resource": "rdma/all", "family": "nic", "addresses": nics, "replicas": 2, "everyDevice": True}
    rig.reconfigure({"pools": [pool]})
    kubelet.wait(lambda: len(kubelet.healthy("rdma/all")) == 2)
    assert kubelet.admit("new", {"rdma/all": 1})["rdma/all"].answer.envs["PCIDEVICE_RDMA_ALL"] == nics[1]


@pytest.mark.parametrize("every_device", [False, True])
def test_a_share_of_a_nic_never_becomes_another_pools_nic_by_a_renumbering(every_device):
    pool = {"resource": "rdma/all", "family": "nic", "addresses": [card("19")], "replicas": 2}
    with Rig(config={"pools": [pool | {"everyDevice": every_device}]}) as rig:
        kubelet = rig.start_agent()
        ids = kubelet.admit("pod", {"rdma/all": 1})["rdma/all"].ids
        kubelet.pre_start("rdma/all", ids)
        for address in (card("19"), card("3d")):
            rig.sysfs.unbind(address)
        rig.sysfs.nic(card("19"), name="rail0", verbs=9)
        rig.sysfs.nic(card("3d"), name="rail1", verbs=8)
        with pytest.raises(grpc.RpcError, match="renumbered"):
            kubelet.pre_start("rdma/all", ids)


def test_a_cordoned_card_of_a_pod_that_ended_unseen_fails_one_pod_at_most(rig):
    kubelet = rig.start_agent()
    kubelet.record("job", {GAUDI: kubelet.allocate(GAUDI, [card("18")])})
    rig.reconfigure({"cordon": [card("18"), card("db")]})
    kubelet.wait(lambda: unhealthy(kubelet) == {card("db")})
    kubelet.allocations.clear()
    with pytest.raises(grpc.RpcError, match="is cordoned"):
        kubelet.allocate(GAUDI, [card("18")])
    kubelet.wait(lambda: unhealthy(kubelet) == {card("18"), card("db")})
