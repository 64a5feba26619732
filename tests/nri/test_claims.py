"""CPUs and variables that come from claims."""

import pytest

from device_plugin.kubelet.face import KubeletFace
from device_plugin.model.errors import Refusal
from device_plugin.model.holds import Pod
from device_plugin.node.claims import variables_left_to_nri
from device_plugin.simulate.runtime import PluginError, cpus_of, env_of
from tests.nri.rig import CLAIMS, marks
from tests.rig import GAUDI, card, eventually


def test_a_container_gets_its_claims_cpus_and_others_leave_them(nri):
    rig = nri(CLAIMS)
    earlier = rig.run_plain("earlier")
    claim = rig.prepare("c", "a", card("9a"), cpus=4)
    holder = rig.run_plain("a", env=marks(claim))
    later = rig.run_plain("later")
    assert cpus_of(holder) == claim.cpus["r"] <= rig.node_cpus(1)
    assert cpus_of(earlier) == cpus_of(later) == rig.cpus.online - claim.cpus["r"]
    assert rig.runtime.updated == [earlier.id]
    assert holder.linux.resources.cpu.mems == ""
    assert rig.events == []


def test_released_cpus_come_back_in_the_next_reply(nri):
    rig = nri(CLAIMS)
    other = rig.run_plain("other")
    holder = rig.run_plain("a", env=marks(rig.prepare("c", "a", cpus=4)))
    rig.runtime.delete_pod(rig.pod_of(holder))
    rig.node.unprepare("c")
    rig.run_plain("next")
    assert cpus_of(other) == rig.cpus.online


def test_released_cpus_come_back_on_a_node_where_nothing_else_happens(nri):
    rig = nri(CLAIMS)
    rig.prepare("c", "a", cpus=4)
    other = rig.run_plain("other")
    assert len(cpus_of(other)) == 28
    rig.node.unprepare("c")
    eventually(lambda: cpus_of(other) == rig.cpus.online)
    assert rig.node.snapshot().nri_connected


def test_a_restarted_container_gets_the_same_cpus_and_nobody_had_them_between(nri):
    rig = nri(CLAIMS)
    other = rig.run_plain("other")
    env = marks(rig.prepare("c", "a", cpus=2, among={4, 5}))
    first = rig.run_plain("a", env=env)
    rig.runtime.stop_container(first)
    between = rig.run_plain("between")
    assert not (rig.allowed(other) | rig.allowed(between)) & {4, 5}
    assert cpus_of(rig.run(rig.pod_of(first), env=env)) == {4, 5}
    assert rig.runtime.updated == [other.id]


@pytest.mark.parametrize("reserved", ["0", "", "4000"])
def test_a_claim_on_every_offered_cpu_leaves_the_others_some(nri, reserved):
    rig = nri(CLAIMS | {"reserved": reserved})
    other = rig.run_plain("other")
    holder = rig.run_plain("a", env=marks(rig.prepare("c", "a", cpus=len(rig.cpus.offered))))
    assert cpus_of(other) == {0} == rig.cpus.online - cpus_of(holder)


def test_the_last_shared_cpu_is_kept_after_the_reserved_ones_change(nri):
    rig = nri(CLAIMS)
    rig.prepare("c", "a", cpus=31)
    rig.reconfigure({"cpu": CLAIMS | {"reserved": "1"}})
    with pytest.raises(Refusal, match="no CPU would be left"):
        rig.prepare("d", "b", cpus=1)


def test_a_pod_that_copies_a_claims_variable_gets_nothing(nri):
    rig = nri(CLAIMS)
    claim = rig.prepare("c", "a", cpus=4)
    assert cpus_of(rig.run_plain("copier", env=marks(claim))) == rig.cpus.online - claim.cpus["r"]


def test_a_second_pod_of_a_claim_is_refused_rather_than_left_unpinned(nri):
    rig = nri(CLAIMS)
    claim = rig.prepare("c", "a", cpus=4)
    rig.node.set_pods([Pod(uid="b", namespace="default", name="b", claims={"main": ("c",)})])
    with pytest.raises(PluginError, match="claim default/c serves another pod"):
        rig.run_plain("b", env=marks(claim))


def test_a_container_that_started_while_we_were_away_is_pinned_and_reported(nri):
    rig = nri(CLAIMS)
    on_time = rig.run_plain("a", env=marks(rig.prepare("c", "a", cpus=2)))
    claim = rig.prepare("d", "b", cpus=2)
    rig.stop_agent()
    late = rig.run_plain("b", env=marks(claim))
    assert not cpus_of(late)
    rig.restart()
    assert cpus_of(late) == claim.cpus["r"]
    assert on_time.id not in rig.runtime.updated
    assert [event[:2] for event in rig.events] == [("b", "CPUsPinnedLate")]


def test_an_update_that_a_starting_container_lost_is_sent_again(nri):
    rig = nri(CLAIMS)
    starting = rig.runtime.create_container(rig.runtime.run_pod("slow"))
    holder = rig.run_plain("a", env=marks(rig.prepare("c", "a", cpus=4)))
    starting.linux.resources.cpu.cpus = ""
    rig.runtime.start_container(starting)
    eventually(lambda: cpus_of(starting) == rig.cpus.online - cpus_of(holder))


def test_a_prepare_is_refused_once_the_runtime_has_gone(nri):
    rig = nri(CLAIMS)
    rig.runtime.stop()
    eventually(lambda: not rig.cpus.offered)
    with pytest.raises(Refusal, match="disable = false"):
        rig.prepare("c", "a", cpus=1)


def test_a_container_does_not_start_on_fewer_cpus_than_its_claim_has(nri):
    rig = nri(CLAIMS)
    claim = rig.prepare("c", "a", cpus=2, among={30, 31})
    (rig.paths.host_root / "sys/devices/system/cpu/online").write_text("0-30\n")
    rig.restart()
    with pytest.raises(PluginError, match="CPUs 31 are offline"):
        rig.run_plain("a", env=marks(claim))


def test_eight_claims_on_the_whole_machine_spread_four_and_four(nri):
    rig = nri({"enabled": True, "groupBy": "machine"}, cores=72, placement="spread")
    assert len(rig.cpus.online) == 288
    sets = [cpus_of(rig.run_plain(uid, env=marks(rig.prepare(uid, uid, cpus=16)))) for uid in "abcdefgh"]
    assert [sum(cpus <= rig.node_cpus(node) for cpus in sets) for node in (0, 1)] == [4, 4]
    assert len(frozenset().union(*sets)) == 128


def test_two_claims_give_one_list_in_each_variable(nri):
    rig = nri()
    claims = rig.prepare("c", "a", card("5d")), rig.prepare("d", "a", card("18"), card("db"))
    env = env_of(rig.run_plain("a", env=marks(*claims) | {"HABANA_VISIBLE_DEVICES": "0,7"}))
    assert (env["HABANA_VISIBLE_DEVICES"], env["HABANA_VISIBLE_MODULES"]) == ("0,4,7", "6,5,1")


@pytest.mark.parametrize(
    ("owners", "given"),
    [
        pytest.param("a", "set-by-the-pod", id="one-source"),
        pytest.param("ab", "4", id="the-second-claim-is-another-pods"),
        pytest.param("aa", "void", id="void"),
    ],
)
def test_a_variable_is_left_alone(nri, owners, given):
    rig = nri()
    claims = [rig.prepare(bus, owner, card(bus)) for owner, bus in zip(owners, ("5d", "18"), strict=False)]
    container = rig.run_plain("a", env=marks(*claims) | {"HABANA_VISIBLE_DEVICES": given})
    assert env_of(container)["HABANA_VISIBLE_DEVICES"] == given


def test_a_claim_and_a_limit_give_one_list(nri):
    rig = nri()
    rig.attach(KubeletFace(rig.node, rig.scanner.scan_now))
    claim = rig.prepare("c", "a", card("db"))
    kubelet = rig.start_kubelet()
    kubelet.wait(lambda: len(kubelet.healthy(GAUDI)) == 7)
    kubelet.admit("a", {GAUDI: 4})
    env = env_of(rig.run_plain("a", env={"HABANA_VISIBLE_DEVICES": "0,2,4,5"}, cdi_env=marks(claim)))
    assert env["HABANA_VISIBLE_DEVICES"] == "0,2,4,5,7"

    for users, left_out in ((["main"], True), (["main", "without-a-limit"], False), ([], False)):
        rig.node.set_pods([Pod(uid="a", namespace="default", name="a", claims=dict.fromkeys(users, ("c",)))])
        assert ("HABANA_VISIBLE_DEVICES" in variables_left_to_nri(claim, rig.node.snapshot())) is left_out


def test_a_variable_that_the_runtime_does_not_let_us_merge_is_reported(nri):
    rig = nri()
    claims = rig.prepare("c", "a", card("5d")), rig.prepare("d", "a", card("18"))
    from_claims = marks(*claims) | {"HABANA_VISIBLE_DEVICES": "0"}
    rig.run_plain("a", env={"HABANA_VISIBLE_DEVICES": "all"}, cdi_env=from_claims)
    assert [event[:2] for event in rig.events] == [("a", "VariableNotMerged")]
