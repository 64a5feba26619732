"""Prepare, unprepare, and the specs in between."""

import json
import shutil

import msgspec
import pytest

from device_plugin.dra import specs
from device_plugin.model.marks import mark, marked
from device_plugin.vendors import gaudi
from tests.dra.claims import NUMA_NODE
from tests.dra.conftest import settle
from tests.dra.driver import card, result
from tests.dra.test_slices import shared
from tests.rig import GAUDI, eventually

VISIBLE = "HABANA_VISIBLE_DEVICES"
CHANNEL = result("imex-channel-7", "channel", "imex/a")


def held(driver):
    return {hold.key: hold.pod_uids for hold in driver.node.snapshot().holds}


def test_whole_claim_lists_all_its_cards_and_one_request_only_its_own(driver, host):
    host.touch(gaudi.HOOK)
    answer = driver.start().prepare(
        "a", result(card("4b"), "x"), result(card("3c"), "y/sub"), result(card("18"), "x")
    )
    whole, narrow = driver.container(answer), driver.container(answer, "y")
    assert (whole.env[VISIBLE], driver.container(answer, "x").env[VISIBLE]) == ("0,2,5", "0,5")
    assert narrow.env[VISIBLE] == "2"
    assert narrow.nodes == {"/dev/accel/accel2", "/dev/accel/accel_controlD2", "/dev/infiniband/uverbs5"}
    assert (len(whole.nodes), whole.hooks) == (9, [gaudi.HOOK])
    assert marked(f"{name}={value}" for name, value in narrow.env.items()) == [("uid-a", "y")]
    assert mark("uid-a", "x").name in whole.env


def test_vendors_cdi_devices_are_passed_on_before_ours(driver, monkeypatch):
    grant = gaudi.grant
    monkeypatch.setattr(
        gaudi, "grant", lambda *a: msgspec.structs.replace(grant(*a), cdi_devices=("v.com/c=0",))
    )
    (device,) = driver.start().prepare("a", result(card("18"))).devices
    assert device.cdi_device_ids == ["v.com/c=0", "dra.numa/claim=uid-a_0"]


def test_prepare_and_unprepare_may_be_repeated_and_each_prepare_writes_the_spec(driver, rig):
    first = driver.start().prepare("a", result(card("18")), result(card("19"), "nic"))
    assert [(d.request_names, d.device_name) for d in first.devices] == [
        (["cards"], card("18")),
        (["nic"], card("19")),
    ]
    specs.path_of(rig.paths.cdi_dir, "uid-a").write_text("")
    assert driver.prepare("a") == first
    assert driver.container(first).env["PCIDEVICE_RDMA_NIC"] == "0000:19:00.0"
    assert [driver.unprepare(name) for name in ("a", "a", "unknown")] == [""] * 3
    assert (held(driver), list(rig.paths.cdi_dir.iterdir())) == ({}, [])


@pytest.mark.parametrize(
    ("results", "reason"),
    [
        ([result(card("77"))], "is not on this node"),
        ([result(card("05"))], "is not offered"),
        ([result(card("3c") + "-replica-1")], "fewer replicas"),
        ([result(card("3c"), pool="node1")], "not on node node0"),
        ([result(card("3c")), result("../x")], "no device named"),
        ([result(card("3c"), driver="other")], "no device of dra.numa"),
        ([{"driver": "dra.numa"}], "cannot be read"),
        ([CHANNEL], "no IMEX channels"),
    ],
)
def test_bad_claim_fails_alone_with_its_reason(driver, results, reason):
    driver.start().allocate("bad", *results)
    driver.allocate("good", result(card("18")))
    answers = driver.prepare_all({"bad": "uid-bad", "gone": "uid-gone", "good": "uid-good"})
    assert reason in answers["uid-bad"].error
    assert "deleted" in answers["uid-gone"].error
    assert driver.container(answers["uid-good"]).env[VISIBLE] == "0"
    assert held(driver).keys() == {"0000:18:00.0"}


def test_uid_must_be_the_claims_and_never_leaves_the_cdi_folder(driver, rig):
    driver.start().allocate("a", result(card("18")), uid="/../../x")
    assert "another has its name" in driver.prepare("a").error
    assert "not the UID" in driver.prepare_all({"a": "/../../x"})["/../../x"].error
    assert driver.unprepare("a", uid="/../../x") == ""
    assert (held(driver), list(rig.folder.rglob("*x.json"))) == ({}, [])


def test_outage_and_full_disk_fail_the_claim_with_the_cause(driver, api, rig):
    driver.start().allocate("a", result(card("18")))
    api.refusals["resourceclaims"] = 503
    assert "cannot read it from the API server" in driver.prepare("a").error
    api.refusals.clear()
    rig.paths.cdi_dir.write_text("not a folder")
    assert "cannot write" in driver.prepare("a").error
    rig.paths.cdi_dir.unlink()
    assert driver.container(driver.prepare("a"))


def test_second_taker_is_told_the_holder_and_gets_the_card_after_it(driver):
    driver.start(kubelet=True).prepare("a", result(card("18")))
    assert "held by claim ns/a" in driver.prepare("b", result(card("18"))).error
    assert driver.container(driver.prepare("admin", result(card("18"), adminAccess=True))).env[VISIBLE] == "0"
    driver.unprepare("a")
    assert not driver.prepare("b").error
    kubelet = driver.rig.kubelet
    kubelet.record("pod", {GAUDI: kubelet.allocate(GAUDI, ["0000:3c:00.0"])})
    assert "held by container main" in driver.prepare("c", result(card("3c"))).error


def test_replicas_of_one_device_go_to_different_claims(driver):
    driver.start(shared(2))
    errors = [
        driver.prepare(name, result(f"{card('19')}-replica-{n}")).error
        for name, n in zip("abc", "010", strict=True)
    ]
    assert [bool(error) for error in errors] == [False, False, True]
    driver.rescan({})
    assert driver.container(driver.prepare("b")).env["PCIDEVICE_RDMA_NIC"] == "0000:19:00.0"


@pytest.mark.parametrize(
    ("constraint", "second", "is_kept"),
    [
        ({"distinctAttribute": NUMA_NODE}, "3c", False),
        ({"distinctAttribute": NUMA_NODE}, "9a", True),
        ({"distinctAttribute": NUMA_NODE, "requests": ["x"]}, "3c", True),
        ({"distinctAttribute": NUMA_NODE, "requests": ["x", "y"]}, "3c", False),
        ({"matchAttribute": "dra.numa/pcieSwitch"}, "19", True),
        ({"matchAttribute": "dra.numa/pcieSwitch"}, "3d", False),
    ],
)
def test_allocation_that_breaks_its_constraint_is_refused(driver, constraint, second, is_kept):
    answer = driver.start().prepare(
        "a", result(card("18"), "x"), result(card(second), "y/sub"), constraints=[constraint]
    )
    assert ("breaks its" not in answer.error, bool(held(driver))) == (is_kept, is_kept)


def test_restarting_container_gets_its_own_card_or_fails(driver, rig, host):
    answer = driver.start().prepare("a", result(card("18")))
    rig.stop_agent()
    shutil.rmtree(rig.paths.cdi_dir)
    assert driver.start().container(answer).env[VISIBLE] == "0"

    # A reload of the driver gives its number to another card.
    for address in ("0000:18:00.0", "0000:3c:00.0"):
        host.unbind(address)
    host.gaudi("0000:3c:00.0", index=0, module=7, verbs=3)
    driver.rescan()
    eventually(lambda: driver.container(answer) is None)
    host.gaudi("0000:18:00.0", index=2, module=6, verbs=5)
    driver.rescan()
    assert eventually(lambda: driver.container(answer)).env[VISIBLE] == "2"

    driver.rescan({"ignoreFamilies": ["gaudi"]})
    eventually(lambda: driver.container(answer) is None)
    assert [claim.uid for claim in specs.recover_claims(rig.paths.cdi_dir)] == ["uid-a"]


def test_claims_are_recovered_from_the_specs_that_can_be_read(driver, rig):
    driver.start().prepare("a", result(card("18")), result(card("3c"), adminAccess=True))
    whole = specs.path_of(rig.paths.cdi_dir, "uid-a").read_bytes()
    booked = list(driver.node.snapshot().claims.values())
    rig.stop_agent()
    for uid, content in {"cut": whole[:90], "other": whole, "list": b"[]"}.items():
        specs.path_of(rig.paths.cdi_dir, uid).write_bytes(content)
    assert list(specs.recover_claims(rig.paths.cdi_dir)) == booked
    driver.start()
    assert specs.on_disk(rig.paths.cdi_dir).keys() == {"uid-a"}


def test_channel_node_is_made_from_its_numbers(driver, rig, host):
    host.nvidia("0000:70:00.0", minor=0)
    host.write("proc", devices="Character devices:\n234 nvidia-caps-imex-channels")
    driver.start({"nvidia": {"imex": True}})
    eventually(lambda: driver.node.snapshot().inventory.imex_major)
    assert not driver.prepare("a", CHANNEL, pods=["here", "elsewhere"]).error
    spec = json.loads(specs.path_of(rig.paths.cdi_dir, "uid-a").read_bytes())
    path = "/dev/nvidia-caps-imex-channels/channel7"
    assert spec["devices"][0]["containerEdits"]["deviceNodes"] == [
        {"path": path, "type": "c", "major": 234, "minor": 7, "permissions": "rw"}
    ]


def test_allocated_claim_counts_before_its_prepare_and_is_read_once(driver, api):
    driver.start().allocate("a", result(card("18")))
    driver.bind("pod-a", "a")
    eventually(lambda: held(driver) == {"0000:18:00.0": ("pod-a",)})
    driver.bind("pod-a", "a", phase="Running")
    settle()
    assert api.requests.count(("GET", "resourceclaims")) == 1
    driver.bind("pod-a", "a", phase="Failed")
    eventually(lambda: not held(driver))


def test_pod_that_names_a_claim_which_is_not_reserved_for_it_holds_nothing(driver, api):
    driver.start().allocate("a", result(card("18")), pods=["another"])
    driver.bind("pod-a", "a")
    eventually(lambda: api.requests.count(("GET", "resourceclaims")) > 1)
    assert held(driver) == {}


def test_claim_that_is_never_unprepared_is_freed_once_it_and_all_its_pods_are_gone(driver, api, rig):
    driver.start().prepare("a", result(card("18")))
    driver.bind("pod-a", "a")
    driver.allocate("a", result(card("18")), pods=["pod-a", "second"])
    driver.bind("second", "a")
    eventually(lambda: driver.node.snapshot().claims["uid-a"].pods == ("pod-a", "second"))

    for kind, name in (("pods", "pod-a"), ("pods", "second"), ("resourceclaims", "a")):
        api.remove(kind, name, "ns")
    driver.remove_folder("pod-a")
    settle()
    assert held(driver)
    driver.remove_folder("second")
    eventually(lambda: not held(driver))
    assert specs.on_disk(rig.paths.cdi_dir) == {}


def test_claim_that_is_allocated_anew_waits_for_its_earlier_pod(driver):
    driver.start().prepare("a", result(card("18")))
    driver.bind("pod-a", "a")
    assert "pod pod-a still has" in driver.prepare("a", result(card("3c")), pods=["next"]).error
    driver.remove_folder("pod-a")
    assert driver.container(driver.prepare("a")).env[VISIBLE] == "2"
    assert held(driver).keys() == {"0000:3c:00.0"}
