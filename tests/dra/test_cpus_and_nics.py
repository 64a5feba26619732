"""Claims for exclusive CPUs, and for NICs that move into the pod."""

import pytest

from device_plugin.host import netlink
from device_plugin.model.cpus import parse_list
from device_plugin.model.holds import NicMove
from tests.dra.conftest import settle
from tests.dra.driver import NODE, card, cpus, result
from tests.rig import NIC, eventually

CPUS = {"cpu": {"enabled": True}}
MOVING = {
    "pools": [
        {
            "resource": NIC,
            "family": "nic",
            "addresses": ["19:00.0", "3d:00.0", "05:00.0"],
            "moveIntoPod": True,
        }
    ]
}
RAIL = result(card("19"), "nic")


def capacities(driver):
    return {
        name: int(each["capacity"]["dra.cpu/cpu"]["value"]) for name, each in driver.devices("cpu").items()
    }


def cpus_of(driver, name):
    return driver.node.snapshot().claims[f"uid-{name}"].cpus["cpus"]


def setting(parameters, *requests, driver="dra.numa"):
    return {"requests": list(requests), "opaque": {"driver": driver, "parameters": parameters}}


@pytest.fixture
def links(monkeypatch):
    """The made-up host's interfaces are not this machine's."""
    monkeypatch.setattr(
        netlink, "describe", lambda key, name, rdma: NicMove(key=key, host_name=name, rdma_device=rdma)
    )


@pytest.mark.parametrize(
    ("group_by", "expected"),
    [
        ("numa", {"cpus-numa-0": 14, "cpus-numa-1": 14}),
        ("socket", {"cpus-socket-0": 14, "cpus-socket-1": 14}),
        ("machine", {"cpus-machine": 28}),
    ],
)
def test_each_group_has_its_own_pool_while_nri_is_connected(driver, group_by, expected):
    driver.start({"cpu": {"enabled": True, "groupBy": group_by}}, nri=True)
    eventually(lambda: capacities(driver) == expected)
    assert {each["pool"]["name"] for each in driver.slices()} == {
        NODE,
        *(f"{NODE}/{name}" for name in expected),
    }
    driver.node.set_nri_connected(False)
    eventually(lambda: len(driver.slices()) == 1)
    assert "NRI is not connected" in driver.prepare("a", cpus(1, min(expected))).error


def test_cluster_that_cannot_share_gets_single_cpus_and_never_a_group(driver, api):
    api.dropped_fields = {"allowMultipleAllocations"}
    driver.start(CPUS, nri=True)
    eventually(lambda: "one by one" in driver.notices())
    assert list(capacities(driver))[:4] == ["cpu-1", "cpu-17", "cpu-2", "cpu-18"]
    assert "cpus-numa" not in str(api.history)
    writes = api.writes
    settle()
    assert api.writes == writes

    singles = [result(f"cpu-{cpu}", "cpus", f"{NODE}/cpus") for cpu in (1, 17)]
    assert driver.container(driver.prepare("a", *singles)).env["DRA_CPUSET_uid-a"] == "1,17"

    api.dropped_fields = set()
    api.refusals[None] = 503
    api.end_watches()
    eventually(lambda: "does not answer" in driver.notices())
    settle()
    api.refusals.clear()
    eventually(lambda: capacities(driver) == {"cpus-numa-0": 12, "cpus-numa-1": 14})


def test_claims_get_separate_cpus_of_their_group_and_keep_them(driver):
    answer = driver.start(CPUS, nri=True).prepare("a", cpus(4, "cpus-numa-1"))
    driver.prepare("b", cpus(10, "cpus-numa-1"))
    assert parse_list(driver.container(answer).env["DRA_CPUSET_uid-a"]) == cpus_of(driver, "a")
    assert cpus_of(driver, "a") | cpus_of(driver, "b") == parse_list("9-15,25-31")
    assert "only 0 are free" in driver.prepare("c", cpus(1, "cpus-numa-1")).error
    before = cpus_of(driver, "a")
    assert driver.start(nri=True).prepare("a") == answer
    assert (cpus_of(driver, "a"), answer.devices[0].share_id) == (before, "s")


def test_machine_wide_claim_gets_cpus_beside_its_card(driver):
    driver.start({"cpu": {"enabled": True, "groupBy": "machine"}}, nri=True)
    driver.prepare("a", cpus(2, "cpus-machine"), result(card("9a")))
    assert cpus_of(driver, "a") <= parse_list("8-15,24-31")


@pytest.mark.parametrize(
    ("allocated", "reason"),
    [(cpus("1500m"), "whole number"), (result("cpus-numa-0", pool=f"{NODE}/x"), "DRAConsumableCapacity")],
)
def test_amount_that_is_no_whole_number_is_refused(driver, allocated, reason):
    assert reason in driver.start(CPUS, nri=True).prepare("a", allocated).error


def test_exclusive_claim_serves_one_pod_at_a_time(driver, api):
    driver.start(CPUS, nri=True)
    assert "reserved for 2" in driver.prepare("a", cpus(2), pods=["first", "second"]).error
    driver.prepare("a", cpus(2), pods=["first"])
    driver.bind("first", "a")
    driver.prepare("a", cpus(2), pods=["first", "second"])
    driver.bind("second", "a")
    settle()
    assert driver.node.snapshot().claims["uid-a"].pods == ("first",)
    api.remove("pods", "first", "ns")
    driver.remove_folder("first")
    eventually(lambda: driver.node.snapshot().claims["uid-a"].pods == ("second",))


@pytest.mark.parametrize("addressed_to", ["dra.numa", "dra.net"])
def test_move_has_the_claims_config_over_the_classs_and_outlives_the_interface(
    driver, links, monkeypatch, addressed_to
):
    config = [
        setting({"interface": {"name": "class0", "mtu": 9000}}),
        setting({"interface": {"name": "net1", "addresses": ["10.0.0.2/24"]}}, "nic", driver=addressed_to),
        setting({"anything": 1}, driver="another.example"),
    ]
    assert not driver.start(MOVING, nri=True).prepare("a", RAIL, result(card("18")), config=config).error
    monkeypatch.setattr(netlink, "describe", None)
    assert not driver.prepare("a").error
    wanted = {"name": "net1", "addresses": ("10.0.0.2/24",), "mtu": 9000}
    assert driver.node.snapshot().claims["uid-a"].nic_moves == (
        NicMove(key="0000:19:00.0", host_name="rail0", rdma_device="mlx5_0", **wanted),
    )


def test_move_that_cannot_be_honoured_is_refused_with_the_reason(driver, links):
    named = [setting({"interface": {"name": "net1"}})]
    wrong_interfaces = {
        "`dhcp`": {"dhcp": True},
        "interface.name": {"name": "../eth0"},
        "length <= 15": {"name": "a" * 16},
        "interface.mtu": {"mtu": 0},
        "prefix length": {"addresses": ["10.0.0.2"]},
        "300.0.0.2": {"addresses": ["300.0.0.2/24"]},
    }
    refusals = {
        **{
            reason: ([RAIL], {"config": [setting({"interface": it})]})
            for reason, it in wrong_interfaces.items()
        },
        "`routes`": ([RAIL], {"config": [setting({"routes": []})]}),
        "reserved for 2": ([RAIL], {"pods": ["a", "b"]}),
        "never moved": ([result(card("05"))], {}),
        "two NICs would have the name net1": ([RAIL, result(card("3d"), "nic")], {"config": named}),
        "Set moveIntoPod": ([result(card("4c"))], {"config": named}),
        "has no NIC to move": ([result(card("18"))], {"config": named}),
    }
    driver.start(MOVING, nri=True)
    for reason, (results, details) in refusals.items():
        assert reason in driver.prepare("a", *results, **details).error
    driver.node.set_nri_connected(False)
    assert "nothing could move the NIC" in driver.prepare("a", RAIL).error
    assert driver.node.snapshot().claims == {}
