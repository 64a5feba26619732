"""What the scheduler is shown."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from device_plugin.dra import attributes, names
from device_plugin.host import sockets
from device_plugin.model.device import Device, Location
from device_plugin.model.grant import Grant
from device_plugin.model.inventory import Offer
from device_plugin.wire.pluginregistration.v1 import api_pb2, api_pb2_grpc
from tests.dra.conftest import settle
from tests.dra.driver import NODE, card, result
from tests.rig import GAUDI, NIC, eventually

DNS_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"


def values(device):
    return {name: next(iter(value.values())) for name, value in device["attributes"].items()}


def shared(replicas):
    rails = [f"{bus}:00.0" for bus in ("19", "3d", "4c", "5e", "9b", "bc", "cb", "dc")]
    return {"pools": [{"resource": NIC, "family": "nic", "addresses": rails, "replicas": replicas}]}


def test_card_carries_its_place_and_numbers(driver):
    assert values(driver.start().devices()[card("9a")]) == {
        "type": "gaudi",
        "family": "gaudi",
        "partition": False,
        "resource": GAUDI,
        "model": driver.node.snapshot().inventory.offers[0].device.model,
        "resource.kubernetes.io/numaNode": 1,
        "resource.kubernetes.io/pcieRoot": "pci0000:96",
        "resource.kubernetes.io/pciBusID": "0000:9a:00.0",
        "dra.net/numaNode": 1,
        "pcieSwitch": "0000:97:00.0",
        "group2": "modules-2-3",
        "group4": "modules-0-3",
        "index": 1,
        "module": 2,
    }


def test_first_fit_is_one_numa_node_with_its_nics_and_the_kubelet_starts_at_the_other_end(driver):
    driver.start(kubelet=True)
    cards, nics = ([values(each) for each in driver.devices(kind).values()] for kind in ("gaudi", "nic"))
    assert [each[attributes.NUMA_NODE] for each in cards] == [1] * 4 + [0] * 4
    assert [each["pcieSwitch"] for each in cards] == [each["pcieSwitch"] for each in nics]
    assert [each["dra.net/rdma"] for each in nics] == [True] * 8

    driver.rig.kubelet.admit("pod", {GAUDI: 4})
    eventually(lambda: [values(each) for each in driver.devices("gaudi").values()] == cards[:4])
    driver.rig.kubelet.remove("pod")
    eventually(lambda: len(driver.devices("gaudi")) == 8)


def test_nothing_is_asked_at_rest_and_nothing_is_written_by_a_restart(driver, api):
    driver.start()
    eventually(lambda: [method for method, _ in api.requests].count("WATCH") == 3)
    asked = list(api.requests)
    driver.rescan()
    settle()
    assert api.requests == asked
    driver.start()
    settle()
    assert api.writes == [("POST", "resourceslices")]


def test_slice_returns_after_a_wipe_or_an_edit(driver, api):
    devices = driver.start().devices()
    (stored,) = api.items("resourceslices")
    api.remove("resourceslices", stored["metadata"]["name"])
    eventually(lambda: driver.devices() == devices)
    (stored,) = api.items("resourceslices")
    api.put("resourceslices", stored | {"spec": stored["spec"] | {"devices": []}})
    eventually(lambda: driver.devices() == devices)


def test_large_pool_is_split_and_one_withdrawn_replica_takes_one_write(driver, api):
    driver.start(shared(40), kubelet=True)
    eventually(lambda: len(driver.devices("nic")) == 320)
    assert [len(each["devices"]) for each in driver.slices()] == [128, 128, 72]
    assert [each["pool"] for each in driver.slices()] == [
        {"name": NODE, "generation": 1, "resourceSliceCount": 3}
    ] * 3

    driver.rig.kubelet.admit("pod", {NIC: 1})
    eventually(lambda: len(driver.devices("nic")) == 319)
    assert api.writes[3:] == [("PUT", "resourceslices")]

    driver.rescan(shared(20))
    smaller = [{"name": NODE, "generation": 2, "resourceSliceCount": 2}] * 2
    eventually(lambda: [each["pool"] for each in driver.slices()] == smaller)


def test_device_that_a_claim_holds_whole_is_not_shown_as_free_replicas(driver):
    assert not driver.start().prepare("a", result(card("19"))).error
    driver.rescan(shared(2))
    eventually(lambda: len(driver.devices("nic")) == 14)
    assert not [name for name in driver.devices() if name.startswith(card("19"))]


def test_dropped_field_is_noticed_and_not_written_for_ever(driver, api):
    api.dropped_fields = {"attributes"}
    driver.start()
    eventually(lambda: "drops attributes" in driver.notices())
    settle()
    assert len(api.writes) == 1


def test_cluster_without_dra_is_left_alone_until_it_is_upgraded(driver, api, caplog):
    api.serves_dra = False
    driver.start(wait=False)
    eventually(lambda: api.requests.count(("GET", None)) > 1)
    assert (driver.notices(), api.writes, driver.registry_socket.exists()) == ("", [], False)
    assert [record for record in caplog.records if record.levelname != "INFO"] == []
    driver.rescan({"api": "dra"})
    eventually(lambda: "does not serve" in driver.notices())
    api.serves_dra = True
    eventually(lambda: driver.devices() and driver.registry_socket.exists() and not driver.notices())


def test_turning_dra_off_withdraws_the_slices_and_still_releases_claims(driver):
    driver.start().prepare("a", result(card("18")))
    driver.rescan({"api": "device-plugin"})
    eventually(lambda: not driver.slices())
    settle()
    assert driver.unprepare("a") == ""
    eventually(lambda: not driver.registry_socket.exists())
    driver.rescan({"api": "auto"})
    eventually(lambda: driver.slices() and driver.registry_socket.exists())


def test_kubelet_that_refuses_the_driver_is_sent_no_pods(driver):
    with sockets.channel(driver.start().registry_socket) as channel:
        kubelet = api_pb2_grpc.RegistrationStub(channel)
        info = kubelet.GetInfo(api_pb2.InfoRequest())
        assert (info.type, info.name, list(info.supported_versions)) == (
            "DRAPlugin",
            "dra.numa",
            ["v1.DRAPlugin"],
        )
        kubelet.NotifyRegistrationStatus(api_pb2.RegistrationStatus(error="no handler"))
        eventually(lambda: not driver.slices() and "no handler" in driver.notices())
        kubelet.NotifyRegistrationStatus(api_pb2.RegistrationStatus(plugin_registered=True))
        eventually(lambda: driver.slices() and not driver.notices())


def test_removed_socket_comes_back(driver):
    driver.start().registry_socket.unlink()
    eventually(lambda: sockets.is_listening(driver.registry_socket))


@given(
    st.from_regex(r"[0-9a-f]{4,5}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", fullmatch=True),
    st.sampled_from(["", "/0", "/7", "/gi13-ci0"]),
    st.none() | st.integers(0, 1023),
)
def test_name_is_legal_and_leads_back_to_its_device(address, partition, replica):
    name = names.device_name(address + partition, replica)
    assert re.fullmatch(DNS_LABEL, name)
    assert names.device_of(name) == (address + partition, replica)


@pytest.mark.parametrize("partition", ["A", "a-replica-1", "a-", "x" * 60])
def test_key_that_no_name_leads_back_to_has_none(partition):
    assert names.device_name(f"0000:18:00.0/{partition}", None) is None


@given(st.text(max_size=300), st.text(max_size=300))
def test_any_label_values_give_a_legal_pool_and_slice_name(cluster, clique):
    pool = names.domain_pool(cluster, clique)
    assert re.fullmatch(f"imex/{DNS_LABEL}", pool)
    assert re.fullmatch(f"dra-numa-{DNS_LABEL}-0", names.slice_name(pool, 0))


@given(
    st.sampled_from([("nvidia", "gpu"), ("nic", "nic"), ("gaudi", "gaudi")]),
    st.text(max_size=100),
    st.dictionaries(
        st.text("abc-_1", max_size=40) | st.sampled_from(["type", "driverVersion", "memoryBytes", "mac"]),
        st.text(max_size=100) | st.integers() | st.booleans(),
        max_size=50,
    ),
)
def test_odd_device_stays_within_every_limit_and_keeps_what_classes_read(family, model, facts):
    where = Location(address="0000:18:00.0")
    device = Device(id="a", family=family[0], kind=family[1], location=where, model=model, attributes=facts)
    described = attributes.of_offer(Offer(device=device, resource="a/b", ids=("a",), grant=Grant()))
    found = values(described)
    assert len(found) + len(described.get("capacity", ())) <= 32
    assert (found["type"], found["family"], found["partition"]) == (family[1], family[0], False)
    assert found.keys().isdisjoint({"pcieSwitch", "island", attributes.NUMA_NODE})
    for name, value in found.items():
        assert re.fullmatch(r"[A-Za-z_]\w{0,31}", name.rpartition("/")[2])
        assert len(value.encode()) <= 64 if isinstance(value, str) else -(2**63) <= value < 2**63


def test_slices_go_when_the_agent_restarts_with_dra_off_and_a_claim_prepared(driver):
    driver.start().prepare("a", result(card("18")))
    driver.start({"api": "device-plugin"}, wait=False)
    eventually(lambda: not driver.slices() and sockets.is_listening(driver.registry_socket))
    assert driver.unprepare("a") == ""
