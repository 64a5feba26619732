import random

import pytest

from device_plugin.model.holds import Limits, Pod
from tests.rig import GAUDI, NIC, Rig, card


def switches(rig, allocation):
    by_id = {offer.ids[0]: offer.device.location.switch for offer in rig.node.snapshot().inventory.offers}
    return sorted(by_id[id] for id in allocation.ids)


@pytest.mark.parametrize(("host", "cards"), [("reference", GAUDI), ("nvidia", "nvidia.com/gpu")])
def test_cards_and_nics_pair_up_while_pods_come_and_go(host, cards):
    chance = random.Random(7)
    with Rig(host) as rig:
        kubelet, running = rig.start_agent(), []
        for number in range(60):
            size = chance.choice([1, 1, 2, 4])
            while len(kubelet.free(cards)) < size or (running and chance.random() < 0.3):
                kubelet.remove(running.pop(chance.randrange(len(running))))
            got = kubelet.admit(f"pod{number}", {cards: size, NIC: size})
            running.append(f"pod{number}")
            assert switches(rig, got[cards]) == switches(rig, got[NIC])


def test_a_pair_is_found_after_pods_that_took_only_one_side(rig):
    kubelet = rig.start_agent()
    kubelet.admit("cards", {GAUDI: 3})
    kubelet.admit("nics", {NIC: 2})
    for number in range(3):
        got = kubelet.admit(f"pair{number}", {GAUDI: 1, NIC: 1})
        assert switches(rig, got[GAUDI]) == switches(rig, got[NIC])


@pytest.mark.parametrize(("placement", "nodes"), [("pack", [0, 0, 0, 0]), ("spread", [0, 1, 0, 1])])
def test_small_pods_are_packed_or_spread(placement, nodes):
    with Rig(config={"placement": placement}) as rig:
        kubelet = rig.start_agent()
        ids = [kubelet.admit(f"pod{number}", {GAUDI: 1})[GAUDI].ids[0] for number in range(4)]
        assert [kubelet.lists[GAUDI][id].topology.nodes[0].ID for id in ids] == nodes


def test_it_says_when_the_kubelets_policy_rules_out_spreading():
    with Rig(config={"placement": "spread"}) as rig:
        rig.paths.kubelet_dir.mkdir()
        (rig.paths.kubelet_dir / "config.yaml").write_text("topologyManagerPolicy: restricted\n")
        (notice,) = rig.start_node().snapshot().notices
        assert notice.startswith("Cannot spread devices: under topologyManagerPolicy restricted")


@pytest.mark.parametrize("recorded_for", ["init", "main"], ids=["inherited", "recorded-half-way"])
def test_a_nic_goes_beside_a_card_that_only_the_pods_spec_ties_to_the_container(rig, recorded_for):
    kubelet = rig.start_agent()
    init = [Limits("init", (GAUDI,), hands_on=True)] if recorded_for == "init" else []
    rig.node.set_pods(
        [Pod(uid="pod", namespace="n", name="pod", limits=(*init, Limits("main", (GAUDI, NIC))))]
    )
    kubelet.record("pod", {GAUDI: kubelet.allocate(GAUDI, [card("ca")])}, container=recorded_for)
    (rig.paths.kubelet_dir / "pods/pod").rmdir()
    rig.node.refresh()
    assert kubelet.prefer(NIC, sorted(kubelet.free(NIC)), 1) == [card("cb")]


def test_pairs_are_kept_right_after_pods_with_cards_alone_have_gone(rig):
    kubelet, chance, running = rig.start_agent(), random.Random(3), []
    for number in range(80):
        size, name = chance.choice([1, 2, 4]), f"pod{number}"
        while len(kubelet.free(GAUDI)) < size:
            kubelet.remove(running.pop(chance.randrange(len(running))))
        got = kubelet.admit(name, dict.fromkeys([GAUDI, NIC][: chance.randint(1, 2)], size))
        running.append(name)
        rig.node.refresh()  # A real pod lives long enough for its folder to be seen.
        assert switches(rig, got[GAUDI]) == switches(rig, got.get(NIC, got[GAUDI]))
