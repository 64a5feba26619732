"""CPUs for plain Guaranteed pods."""

import contextlib
import random

import pytest

from device_plugin.model.errors import Refusal
from device_plugin.model.holds import Pod
from device_plugin.nri import pins
from device_plugin.nri.workloads import is_guaranteed, whole_cpus
from device_plugin.simulate.runtime import PluginError, cpus_of
from tests.nri.rig import PODS, marks
from tests.rig import card, eventually


@pytest.mark.parametrize(
    ("parent", "expected"),
    [
        ("/kubepods/pod12-ab", True),
        ("/custom/kubepods/pod12-ab", True),
        ("/kubepods.slice/kubepods-pod12_ab.slice", True),
        ("kubepods-pod12_ab.slice", True),
        ("/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod12_ab.slice", True),
        ("/kubepods/burstable/pod12-ab", False),
        ("/kubepods/besteffort/pod12-ab", False),
        ("/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod12_ab.slice", False),
        ("kubepods-besteffort-pod12_ab.slice", False),
        ("", False),
    ],
)
def test_the_cgroup_parent_tells_a_guaranteed_pod(parent, expected):
    assert is_guaranteed(parent) is expected


@pytest.mark.parametrize(
    ("shares", "quota", "period", "expected"),
    [
        pytest.param(2048, 200_000, 100_000, 2, id="quota"),
        pytest.param(2048, 10_000, 5_000, 2, id="short-period"),
        pytest.param(2048, 0, 0, 2, id="quota-off"),
        pytest.param(2048, -1, 100_000, 2, id="quota-unlimited"),
        pytest.param(1536, 150_000, 100_000, 0, id="fraction"),
        pytest.param(1025, 0, 0, 0, id="one-millicore-over"),
        pytest.param(262144, 28_000_000, 100_000, 280, id="past-the-largest-shares"),
        pytest.param(2, 400_000, 100_000, 0, id="the-whole-pods-limit"),
    ],
)
def test_only_whole_cpus_count(shares, quota, period, expected):
    assert whole_cpus(shares, quota, period) == expected


@pytest.mark.parametrize("state_change", [True, False], ids=["older-runtime", "newer-runtime"])
def test_a_pod_has_its_cpus_alone_until_it_is_deleted(nri, state_change):
    rig = nri(PODS, state_change=state_change)
    others = [rig.run_plain("burstable", cpus=2), rig.run_guaranteed("fraction", 1.5)]
    holder = rig.run_guaranteed("a", 4, quota=False)
    assert len(cpus_of(holder)) == 4
    assert {cpus_of(other) for other in others} == {rig.cpus.online - cpus_of(holder)}
    rig.runtime.delete_pod(rig.pod_of(holder))
    rig.run_plain("next")
    assert {cpus_of(other) for other in others} == {rig.cpus.online}


@pytest.mark.parametrize(("bus", "numa_node"), [("18", 0), ("9a", 1)])
def test_cpus_come_from_the_node_of_the_pods_card(nri, bus, numa_node):
    rig = nri(PODS)
    holder = rig.run_guaranteed("a", 4, env=marks(rig.prepare("c", "a", card(bus))))
    assert len(cpus_of(holder) & rig.node_cpus(numa_node)) == 4


def test_eight_pods_spread_four_and_four_on_whole_cores(nri):
    rig = nri({"enabled": True, "source": "guaranteed-pods"}, cores=72, placement="spread")
    sets = [cpus_of(rig.run_guaranteed(uid, 16)) for uid in "abcdefgh"]
    assert [sum(cpus <= rig.node_cpus(node) for cpus in sets) for node in (0, 1)] == [4, 4]
    assert all(len(cpus) == 16 and len({cpu % 144 for cpu in cpus}) == 8 for cpus in sets)


def test_too_few_cpus_fail_the_container_with_the_reason(nri):
    rig = nri(PODS)
    rig.run_guaranteed("a", 30)
    with pytest.raises(PluginError, match="2 exclusive CPUs are wanted, and only 1 are free"):
        rig.run_guaranteed("b", 2)


def test_a_container_keeps_its_cpus_over_a_restart_a_new_sandbox_and_our_own_restart(nri):
    rig = nri(PODS)
    first = rig.run_guaranteed("a", 2)
    rig.runtime.stop_container(first)
    assert not cpus_of(rig.run_guaranteed("b", 2)) & cpus_of(first)
    assert cpus_of(rig.run(rig.pod_of(first), cpus=2)) == cpus_of(first)
    rig.runtime.stop_pod(rig.pod_of(first))
    rig.restart()
    assert not cpus_of(rig.run_guaranteed("c", 2)) & cpus_of(first)
    assert cpus_of(rig.run_guaranteed("a", 2)) == cpus_of(first)


@pytest.mark.parametrize(
    ("inits", "apps"), [([2], [2]), ([30], [20]), ([1], [2, 2]), ([8, 1], [2]), ([4], [0.5])], ids=str
)
def test_init_containers_give_their_cpus_back(nri, inits, apps):
    rig = nri(PODS)
    pod = rig.runtime.run_pod("a", cpus=max(*inits, sum(apps)), guaranteed=True)
    for number, cpus in enumerate(inits):
        rig.runtime.stop_container(rig.run(pod, f"init{number}", cpus=cpus))
    for number, cpus in enumerate(apps):
        rig.run(pod, f"app{number}", cpus=cpus)
    assert len(rig.cpus.exclusive) == int(sum(apps))


def test_an_init_container_whose_stop_is_told_before_its_start_gives_its_cpus_back(nri):
    rig = nri(PODS)
    pod = rig.runtime.run_pod("a", cpus=2, guaranteed=True)
    init = rig.run(pod, "init", cpus=2)
    rig.runtime.stop_container(init)
    rig.runtime.start_container(init)
    assert cpus_of(rig.run(pod, "app", cpus=2)) == rig.cpus.exclusive


def test_a_container_that_crashes_before_its_sibling_starts_keeps_its_cpus(nri):
    rig = nri(PODS)
    pod = rig.runtime.run_pod("a", cpus=4, guaranteed=True)
    first = rig.run(pod, "first", cpus=2)
    rig.runtime.stop_container(first)
    assert not cpus_of(rig.run(pod, "second", cpus=2)) & cpus_of(first)
    assert cpus_of(rig.run(pod, "first", cpus=2)) == cpus_of(first)


def test_a_pod_that_was_deleted_while_we_were_away_gives_its_cpus_back(nri):
    rig = nri(PODS)
    other, holder = rig.run_plain("other"), rig.run_guaranteed("a", 2)
    rig.stop_agent()
    rig.runtime.delete_pod(rig.pod_of(holder))
    rig.restart()
    assert cpus_of(other) == rig.cpus.online


def test_a_finished_pod_gives_its_cpus_back_when_the_api_server_says_so(nri):
    rig = nri(PODS)
    rig.runtime.stop_container(rig.run_guaranteed("a", 2))
    rig.node.set_pods([Pod(uid="a", namespace="default", name="a", finished=True)])
    eventually(lambda: not rig.cpus.exclusive)


def test_without_the_api_server_a_stopped_pod_yields_to_a_new_one_and_in_time(nri, monkeypatch):
    rig = nri(PODS)
    rig.runtime.stop_pod(rig.pod_of(rig.run_guaranteed("a", 30)))
    rig.runtime.stop_pod(rig.pod_of(rig.run_guaranteed("b", 20)))
    assert len(rig.cpus.exclusive) == 20
    monkeypatch.setattr(pins, "NEW_SANDBOX_SECONDS", 0)
    eventually(lambda: not rig.cpus.exclusive)


def test_a_resize_keeps_what_cpus_it_can(nri):
    rig = nri(PODS)
    other, holder = rig.run_plain("other"), rig.run_guaranteed("a", 4)
    four = cpus_of(holder)
    rig.runtime.resize(holder, 6)
    six = cpus_of(holder)
    assert (len(six), four < six, cpus_of(other)) == (6, True, rig.cpus.online - six)
    with pytest.raises(PluginError, match="40 exclusive CPUs"):
        rig.runtime.resize(holder, 40)
    assert rig.cpus.exclusive == cpus_of(holder) == six
    rig.runtime.resize(holder, 2)
    assert (len(cpus_of(holder)), cpus_of(holder) < six) == (2, True)
    rig.runtime.resize(holder, 1.5)
    assert cpus_of(holder) == cpus_of(other) == rig.cpus.online
    assert rig.events == []


def test_an_update_with_a_cpuset_of_its_own_does_not_undo_ours(nri):
    rig = nri(PODS)
    holder = rig.run_guaranteed("a", 2)
    before = cpus_of(holder)
    rig.runtime.resize(holder, 2, cpuset="0-31")
    assert cpus_of(holder) == before


def test_after_a_lost_state_file_containers_stay_where_they_run(nri):
    rig = nri(PODS, placement="spread")
    holders = [rig.run_guaranteed(uid, 2) for uid in "abc"]
    rig.runtime.delete_pod(rig.pod_of(holders.pop(0)))
    rig.stop_agent()
    (rig.paths.state_dir / "state.json").unlink()
    rig.restart()
    assert rig.cpus.exclusive == cpus_of(holders[0]) | cpus_of(holders[1])
    assert rig.runtime.updated == rig.events == []


def test_a_late_container_without_room_is_reported_once_and_pinned_when_there_is(nri):
    rig = nri(PODS)
    first = rig.run_guaranteed("a", 30)
    rig.stop_agent()
    late = rig.run_guaranteed("b", 4)
    rig.restart()
    rig.run_plain("other")
    assert cpus_of(late) == rig.cpus.online - cpus_of(first)
    rig.runtime.delete_pod(rig.pod_of(first))
    eventually(lambda: len(cpus_of(late)) == 4)
    assert [event[:2] for event in rig.events] == [("b", "CPUsNotPinned"), ("b", "CPUsPinnedLate")]


def test_cpus_that_are_off_touch_nothing_and_are_turned_on_live(nri):
    rig = nri()
    foreign, holder = rig.run_plain("foreign"), rig.run_guaranteed("a", 2)
    rig.runtime.resize(foreign, 1, cpuset="3")
    rig.restart()
    assert (cpus_of(foreign), cpus_of(holder), rig.runtime.updated) == ({3}, set(), [])
    rig.reconfigure({"cpu": PODS})
    eventually(lambda: len(cpus_of(holder)) == 2)


def test_after_cpus_are_turned_off_holders_stay_exclusive_until_they_end(nri):
    rig = nri(PODS)
    holder = rig.run_guaranteed("a", 2)
    rig.reconfigure({})
    other = rig.run_guaranteed("b", 2)
    assert cpus_of(other) == rig.cpus.online - cpus_of(holder)
    rig.runtime.stop()
    rig.runtime.delete_pod(rig.pod_of(holder))
    eventually(lambda: not rig.cpus.exclusive)
    rig.restart()
    assert cpus_of(other) == rig.cpus.online
    eventually(lambda: not (rig.paths.state_dir / "cpusets-narrowed").exists())


@pytest.mark.parametrize("cpu", [PODS, {}], ids=["cpus-on", "cpus-off"])
def test_the_static_cpu_managers_cpusets_are_left_alone(nri, cpu):
    rig = nri(PODS)
    holder = rig.run_guaranteed("a", 2)
    (rig.paths.kubelet_dir / "cpu_manager_state").write_text('{"policyName": "static"}')
    rig.configure({"cpu": cpu})
    rig.restart()
    rig.runtime.resize(holder, 2, cpuset="8-9")
    assert not cpus_of(rig.run_guaranteed("b", 2))
    assert (cpus_of(holder), rig.runtime.updated) == ({8, 9}, [])


def test_memory_is_bound_only_on_request_and_only_to_nodes_that_have_some(nri):
    rig = nri(PODS | {"bindMemory": True}, placement="spread")
    first, other = rig.run_guaranteed("a", 2), rig.run_plain("other")
    assert (first.linux.resources.cpu.mems, other.linux.resources.cpu.mems) == ("1", "")
    (rig.paths.host_root / "sys/devices/system/node/has_memory").write_text("1\n")
    assert rig.run_guaranteed("b", 2).linux.resources.cpu.mems == ""
    (rig.paths.host_root / "sys/devices/system/node/has_memory").write_text("0-1\n")
    rig.reconfigure({"cpu": PODS})
    eventually(lambda: first.linux.resources.cpu.mems == "0-1")


@pytest.mark.parametrize("seed", range(4))
def test_no_cpu_is_ever_given_twice(nri, seed):
    rig, chance = nri(PODS, cores=72, placement=("pack", "spread")[seed % 2]), random.Random(seed)
    running = {}  # By pod UID: its container, and how many CPUs it must have alone.
    for step in range(120):
        uid, count = f"pod{step}", chance.choice([1, 2, 3, 8, 33, 90])
        action = chance.choices(["plain", "pin", "claim", "end", "again", "crash"], [3, 6, 4, 6, 3, 1])[0]
        with contextlib.suppress(Refusal, PluginError):
            if action == "plain":
                running[uid] = rig.run_plain(uid), 0
            elif action == "pin":
                running[uid] = rig.run_guaranteed(uid, count), count
            elif action == "claim":
                running[uid] = rig.run_plain(uid, env=marks(rig.prepare(uid, uid, cpus=count))), count
            elif action == "crash":
                rig.restart()
            elif running:
                uid = chance.choice(sorted(running))
                container, _ = running[uid]
                if action == "end":
                    rig.runtime.delete_pod(rig.pod_of(running.pop(uid)[0]))
                    rig.node.unprepare(uid)
                elif container.linux.resources.cpu.quota.value:
                    rig.runtime.resize(container, count)
                    running[uid] = container, count
        own = [(rig.allowed(container), count) for container, count in running.values() if count]
        taken = frozenset().union(*(cpus for cpus, _ in own))
        assert [len(cpus) for cpus, _ in own] == [count for _, count in own]
        assert len(taken) == sum(count for _, count in own)
        assert 0 not in taken
        assert all(rig.allowed(each).isdisjoint(taken) for each, count in running.values() if not count)
